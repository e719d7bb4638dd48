"""`FileSink`: what all sinks that write lines to a file or a stream share."""

import fcntl
import os
import select
import stat
from pathlib import Path
from typing import Any, TypeVar

import mmh3

from iceflow.engine.actor import Context
from iceflow.engine.connectors import Sink
from iceflow.io.blocks import BLOCK_BYTES
from iceflow.io.paths import descriptor, explained
from iceflow.io.text import Charset
from iceflow.model.errors import ConfigError, InputError
from iceflow.model.tags import Tag
from iceflow.store import disk

T = TypeVar("T")

_VERSION = 1


class FileSink(Sink[T]):
    """Subclasses make text of the records.

    A regular file that is named by its path belongs to the sink: its position is the file's size and digest, and
    `open` cuts off what came later, so each record is there exactly once. Anything else, such as an inherited
    descriptor, a pipe or a device, is only ever added to, in whole lines and at least once.
    """

    splits = False

    def __init__(self, path: str, charset: Charset) -> None:
        self.path = path
        self.charset = charset
        self._name = "standard output" if path == "-" else path
        self._fd = -1

    def format(self, records: list[T]) -> str:
        """Whole lines, each with its end."""
        raise NotImplementedError

    def files(self) -> list[str | int]:
        fd = descriptor(self.path, 1)
        return [self.path if fd is None else fd]

    def check(self) -> None:
        if self.charset.errors == "skip":
            raise ConfigError('errors="skip" is for reading; a sink takes "replace" or "backslashreplace"')
        if (fd := descriptor(self.path, 1)) is not None:
            try:
                writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            except OSError:
                writable = False
            if not writable:
                raise ConfigError(f"{self._name} is not open for writing")
        elif os.path.isdir(self.path) or self.path.endswith(os.sep):
            raise ConfigError(f"{self.path} names a directory; name a file to write")
        elif os.path.exists(self.path):
            if not os.access(self.path, os.W_OK):
                raise ConfigError(f"cannot write {self.path}: it is read-only")
        elif not os.path.isdir(directory := os.path.dirname(self.path) or "."):
            raise ConfigError(f"cannot write {self.path}: there is no directory {directory}")
        elif not os.access(directory, os.W_OK | os.X_OK):
            raise ConfigError(f"cannot write {self.path}: the directory {directory} is not writable")

    def open(self, context: Context, position: Any) -> None:
        version, size, digest = position or (_VERSION, 0, b"")
        if version != _VERSION:
            raise InputError(f"the position in {self._name} was stored by a newer IceFlow; upgrade")
        self._durable = context.durable
        self._size, self._digest = 0, mmh3.mmh3_x64_128()
        inherited = descriptor(self.path, 1)
        self._owned = inherited is None and (os.path.isfile(self.path) or not os.path.exists(self.path))
        with explained(f"write {self._name}"):
            if self._owned:
                self._open_own_file(size, digest)
            else:
                self._fd = os.open(self.path, os.O_WRONLY) if inherited is None else os.dup(inherited)
            self._regular = stat.S_ISREG(os.fstat(self._fd).st_mode)

    def write(self, records: list[T], tag: Tag) -> None:
        if records:
            self.write_text(self.format(records))

    def write_text(self, text: str) -> None:
        try:
            data = text.encode(self.charset.encoding, self.charset.errors)
        except UnicodeEncodeError as error:
            raise InputError(
                f"cannot write {text[error.start]!a} to {self._name} in {self.charset.encoding.upper()}; "
                f'pass another encoding=, or errors="backslashreplace"'
            ) from None
        with explained(f"write {self._name}"):
            self._write(data)
        if self._owned:
            self._size += len(data)
            self._digest.update(data)

    def is_terminal(self) -> bool:
        return os.isatty(self._fd)

    def flush(self) -> Any:
        if self._durable and self._regular:
            with explained(f"write {self._name}"):
                os.fsync(self._fd)
        return (_VERSION, self._size, self._digest.digest()) if self._owned else None

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with explained(f"write {self._name}"):
                os.close(fd)

    def _open_own_file(self, size: int, digest: bytes) -> None:
        if size:
            self._verify(size, digest)
        self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if os.fstat(self._fd).st_size != size:
            os.ftruncate(self._fd, size)
        if self._durable:
            disk.flush(Path(self.path).resolve().parent)

    def _verify(self, size: int, digest: bytes) -> None:
        if not os.path.exists(self.path):
            raise self._altered("is gone")
        with open(self.path, "rb") as file:
            while block := file.read(min(BLOCK_BYTES, size - self._size)):
                self._size += len(block)
                self._digest.update(block)
        if self._size < size:
            raise self._altered(f"has only {self._size} of the {size} bytes that this run wrote")
        if self._digest.digest() != digest:
            raise self._altered("was altered after this run wrote it")

    def _altered(self, how: str) -> InputError:
        return InputError(
            f"{self.path} {how}, so the run cannot resume; put it back as it was, "
            f"or start again with an empty state directory"
        )

    def _write(self, data: bytes) -> None:
        """A pipe takes `PIPE_BUF` bytes whole or not at all, so neither a kill nor another writer breaks a line."""
        view, start = memoryview(data), 0
        while start < len(data):
            end = len(data)
            if not self._regular:
                end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or data.find(b"\n", start) + 1 or end
            try:
                start += os.write(self._fd, view[start:end])
            except BlockingIOError:  # whoever shares the descriptor made it non-blocking
                poll = select.poll()
                poll.register(self._fd, select.POLLOUT)
                poll.poll()
