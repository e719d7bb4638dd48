"""The queue of messages that have come from a broker, and that the flow has not yet taken."""

import os
import tempfile
from collections import deque
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

from iceflow.codec.records import decode_records, encode_records
from iceflow.model.errors import InputError
from iceflow.store import disk

Received: TypeAlias = tuple[str, bytes, bool]  # topic, payload, and whether it was retained

MEMORY_BYTES = 4 * 2**20  # beyond this, messages wait in temporary files
TOTAL_BYTES = 2**30  # at this size `is_full` is true, and the subscriber stops reading or drops messages
TAKE_BYTES = 2**20

_FILE_BYTES = 32 * 2**20  # a file's space is freed when all of it has been taken


class _SpilledBurst(NamedTuple):
    """The place of a burst of messages in a temporary file."""

    file: IO[bytes]
    offset: int
    length: int


class MessageBacklog:
    """A queue of bursts of messages, which spills from memory to temporary files.

    A broker drops messages for a client that reads slowly, so they are read at once and wait here. None of them has
    been acknowledged, so the files need not survive the process.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._bursts: deque[tuple[list[Received] | _SpilledBurst, int]] = deque()  # each with its cost in bytes
        self._bytes = self._memory_bytes = 0
        self._file: IO[bytes] | None = None

    def __bool__(self) -> bool:
        return bool(self._bursts)

    def is_full(self) -> bool:
        return self._bytes >= TOTAL_BYTES

    def add(self, messages: list[Received], cost: int) -> None:
        if self._memory_bytes < MEMORY_BYTES:
            self._bursts.append((messages, cost))
            self._memory_bytes += cost
        else:
            self._bursts.append((self._store(encode_records(messages)), cost))
        self._bytes += cost

    def take(self) -> list[Received]:
        """Remove and return the oldest messages, about `TAKE_BYTES` of them at most."""
        messages: list[Received] = []
        enough = self._bytes - TAKE_BYTES
        while self._bursts and self._bytes > enough:
            burst, cost = self._bursts.popleft()
            self._bytes -= cost
            if isinstance(burst, _SpilledBurst):
                messages += self._load(burst)
            else:
                messages += burst
                self._memory_bytes -= cost
        return messages

    def close(self) -> None:
        for burst, _ in self._bursts:
            if isinstance(burst, _SpilledBurst):
                burst.file.close()
        self._bursts.clear()

    def _store(self, data: bytes) -> _SpilledBurst:
        try:
            if self._file is None or self._file.closed or self._file.tell() >= _FILE_BYTES:
                if self._directory is not None:
                    disk.make_directories(self._directory, durable=False)
                self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            stored = _SpilledBurst(self._file, self._file.tell(), len(data))
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep MQTT messages in {self._directory or tempfile.gettempdir()} until the flow takes them: "
                f"{error.strerror}; make room there"
            ) from None
        return stored

    def _load(self, stored: _SpilledBurst) -> list[Received]:
        data = os.pread(stored.file.fileno(), stored.length, stored.offset)
        if stored.offset + stored.length == stored.file.tell():
            stored.file.close()
        return decode_records(data)
