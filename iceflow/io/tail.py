"""One file that is being followed."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import mmh3

from iceflow.io.blocks import BLOCK_BYTES, Blocks
from iceflow.io.text import Mark, Records

T = TypeVar("T")

Start: TypeAlias = Callable[[str, Blocks, Mark, Any], Records[T]]

SAMPLE_BYTES = 1024


def sample(fd: int, size: int) -> tuple[int, int]:
    """Digests of both ends of a file's first `size` bytes."""
    length = min(size, SAMPLE_BYTES)
    return mmh3.hash64(os.pread(fd, length, 0))[0], mmh3.hash64(os.pread(fd, length, size - length))[0]


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class Tail(Generic[T]):
    """A file, known by its inode and by a sample of the `seen` bytes that were read, whatever it is called.

    It is also the `Blocks` of its own records: `carry`, and then the file from `begin` on. No block is given unless
    the sample still held after it was read, so text that replaced the file's is never mistaken for more of it.
    """

    def __init__(self, path: str, start: Start[T], *, carry: bytes = b"", notes: Any = None) -> None:
        self.path = path
        self.origin = os.path.basename(path)  # the name under which it was written
        self.key: tuple[int, int] | None = None  # None once its content is nowhere to be found
        self.seen, self.digest = 0, (0, 0)
        self.carry = carry  # the start of its first line, which is at the end of the file before
        self.begin = 0
        self.stop: int | None = None  # where it ends, once it is known to grow no more
        self.mark, self.notes = Mark(), notes
        self.fd: int | None = None
        self.stamp: tuple[int, int] | None = None  # its size and time when last looked at
        self.changed_at = 0.0
        self.due = True  # there may be something to read
        self.ended = False
        self._start = start
        self._records: Records[T] | None = None
        self._offset = 0
        self._dry = False

    @classmethod
    def restored(cls, saved: Any, start: Start[T]) -> "Tail[T]":
        tail = cls("", start)
        path, origin, tail.key, tail.seen, tail.digest, tail.carry, tail.begin, tail.stop, mark, tail.notes = saved
        tail.path, tail.origin, tail.mark = os.fsdecode(path), os.fsdecode(origin), Mark(*mark)
        return tail

    @property
    def split(self) -> str:
        """Its name for event time, which rotation does not change."""
        return os.path.join(os.path.dirname(self.path), self.origin)

    def saved(self) -> Any:
        names = os.fsencode(self.path), os.fsencode(self.origin)
        return (*names, self.key, self.seen, self.digest, self.carry, self.begin, self.stop, (*self.mark,), self.notes)

    def open(self) -> bool:
        """Whether it is open now: `path` may have come to name another file."""
        if self.fd is None and self.key is not None:
            try:
                fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                return False
            if identity(os.fstat(fd)) != self.key:
                os.close(fd)
                return False
            self.fd = fd
        return self.fd is not None

    def is_in(self, fd: int) -> bool:
        """Whether that file begins with what has been read."""
        return not self.seen or (os.fstat(fd).st_size >= self.seen and sample(fd, self.seen) == self.digest)

    def outran(self, fd: int) -> bool:
        """Whether that file is a copy which was made before the last of what has been read was written."""
        return os.fstat(fd).st_size < self.seen and sample(fd, self.seen)[0] == self.digest[0]

    def move_to(self, path: str, fd: int | None) -> None:
        """Go on in a copy; or, without one, end with what has been read."""
        if self.fd is not None:
            os.close(self.fd)
        self.path, self.fd, self.due = path, fd, True
        self.key = None if fd is None else identity(os.fstat(fd))

    def freeze(self) -> bytes:
        """End it with its last whole line. Returns the rest, which its writer will complete in the next file."""
        assert self.fd is not None
        size = os.fstat(self.fd).st_size
        start = max(self.begin, size - BLOCK_BYTES)
        last = (self.carry if start == self.begin else b"") + os.pread(self.fd, size - start, start)
        rest = last[max(last.rfind(b"\n"), last.rfind(b"\r")) + 1 :]
        if self.mark.packed or len(rest) >= BLOCK_BYTES:
            rest = b""
        self.stop = size - len(rest)
        if self._offset > self._end():
            self._records = None  # it has read some of the rest
        return rest

    def take(self) -> tuple[list[T], int]:
        """The next records, and about how many bytes they took."""
        if self._records is None:
            if not self.open():
                self.due, self.stamp, self.ended = False, None, self.key is None
                return [], 0
            self._offset = self.mark.raw_offset
            self._records = self._start(self.path, self, self.mark, self.notes)
        reader, self._dry = self._records.reader, False
        reader.name, before = self.path, reader.taken
        records = self._records.read(wanted=True)
        if records is None:
            self.ended = True
        elif self._dry:
            records += self._records.settle()
        self.due = not self._dry and not self.ended
        self.mark, self.notes = reader.mark, self._records.notes()
        return records or [], reader.taken - before

    def read(self) -> bytes | None:
        if self.fd is None or (self.stop is not None and self._offset >= self._end()):
            return None
        block = self.carry[self._offset :] or self._read_file(self.fd)
        self._offset += len(block)
        self._dry = not block
        return block

    def close(self) -> None:
        """It can be opened again."""
        if self.fd is not None:
            os.close(self.fd)
        self.fd = self._records = None

    def _end(self) -> int:
        assert self.stop is not None
        return len(self.carry) + self.stop - self.begin

    def _read_file(self, fd: int) -> bytes:
        while True:
            at = self.begin + self._offset - len(self.carry)
            block = os.pread(fd, BLOCK_BYTES if self.stop is None else min(BLOCK_BYTES, self.stop - at), at)
            seen = max(self.seen, at + len(block))
            digest = sample(fd, seen) if seen > self.seen else self.digest
            if not block or not self.is_in(fd):
                return b""
            self.seen, self.digest = seen, digest
            if at != self.begin or not block.startswith(b"\0" if at else b"\0\0\0\0"):
                return block
            self.begin += len(block) - len(block.lstrip(b"\0"))  # a writer that does not append leaves a hole
