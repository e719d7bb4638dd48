"""Collects the standard output of an application's nodes."""

import contextlib
import threading
from collections.abc import Sequence
from typing import IO

_CHUNK_BYTES = 1 << 16


class OutputCollector:
    """Copies the nodes' output to the same files. Lines of two nodes never mix, and a slow file slows the nodes."""

    def __init__(self, files: Sequence[IO[bytes]]) -> None:
        self.error: OSError | None = None  # the first failure to write; later output is discarded
        self._files = files
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def follow(self, pipe: IO[bytes]) -> None:
        """Start copying from an unbuffered pipe, and close the pipe when it ends."""
        self._threads.append(threading.Thread(target=self._copy, args=[pipe], daemon=True))
        self._threads[-1].start()

    def join(self, timeout: float | None = None) -> None:
        for thread in self._threads:
            thread.join(timeout)

    def _copy(self, pipe: IO[bytes]) -> None:
        held = bytearray()
        with contextlib.closing(pipe):
            while chunk := pipe.read(_CHUNK_BYTES):
                lines, newline, rest = chunk.rpartition(b"\n")
                if newline:
                    self._write(bytes(held) + lines + newline)
                    held.clear()
                held += rest
        self._write(bytes(held))

    def _write(self, data: bytes) -> None:
        with self._lock:
            try:
                for file in self._files if data and self.error is None else ():
                    file.write(data)
                    file.flush()
            except OSError as error:
                self.error = error
