"""One file that is being followed."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import mmh3

from iceflow.io.files.decoding.blocks import BLOCK_BYTES, Blocks, FileBlocks, Unpacked
from iceflow.io.files.decoding.text import Mark, Records
from iceflow.io.files.decoding.unpacking import MAGIC_BYTES, packing_of

T = TypeVar("T")

Start: TypeAlias = Callable[[str, Blocks, Mark, Any], Records[T]]

SAMPLE_BYTES = 1024

_FS_IOC_GETVERSION = 0x80087601


def sample(fd: int, size: int) -> tuple[int, int]:
    """Digests of both ends of a file's first `size` bytes."""
    length = min(size, SAMPLE_BYTES)
    return mmh3.hash64(os.pread(fd, length, 0))[0], mmh3.hash64(os.pread(fd, length, size - length))[0]


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def generation_of(fd: int) -> bytes | None:
    """What tells a file from an earlier one that had its inode, on the Linux file systems that say so."""
    try:
        return fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))
    except OSError:
        return None


def is_packed(fd: int) -> bool:
    return packing_of(os.pread(fd, MAGIC_BYTES, 0)) is not None


def unpacked_copy(name: str, fd: int) -> int:
    """A descriptor of a temporary file with what a packed file holds. The caller must close it."""
    blocks = Unpacked(name, FileBlocks(name, fd))
    with tempfile.TemporaryFile() as copy:
        while block := blocks.read():
            copy.write(block)
        return os.dup(copy.fileno())


class Tail(Generic[T]):
    """A file, known by its inode and by a sample of the `seen` bytes that were read, whatever it is called.

    It is also the `Blocks` of its own records: `carry`, and then the file from `begin` on. No block is given unless
    the sample still held after it was read, so text that replaced the file's is never mistaken for more of it.
    """

    def __init__(self, path: str, start: Start[T], *, carry: bytes = b"", notes: Any = None) -> None:
        self.path = path
        self.origin = os.path.basename(path)  # the name under which it was written
        self.key: tuple[int, int] | None = None  # None once its content is nowhere to be found
        self.generation: bytes | None = None
        self.seen, self.digest = 0, (0, 0)
        self.carry = carry  # the start of its first line, which is at the end of the file before
        self.begin = 0
        self.stop: int | None = None  # where it ends, once it is known to grow no more
        self.mark, self.notes = Mark(), notes
        self.unpacks = False  # rotation has packed it, so `fd` is that of an unpacked copy
        self.resting = False  # `stop` was set because it had been quiet, so it may yet grow
        self.is_read_out = False  # records have been made of all that it held when last looked at
        self.stamp: tuple[int, int] | None = None  # its size and time then
        self.ended = False
        # The rest is not saved.
        self.fd: int | None = None
        self.changed_at = 0.0
        self.is_checked = False  # its content has been compared since the node started
        self.is_named = True  # it was found in its directory
        self.rewritten: tuple[int, float] | None = None  # its size, and since when, while it is shorter than `seen`
        self.due = True  # there may be something to read
        self.has_given = False
        self.unended_line: int | None = None
        self.open_quote: int | None = None
        self._start = start
        self._records: Records[T] | None = None
        self._offset = 0
        self._dry = False

    @classmethod
    def restored(cls, saved: Any, start: Start[T]) -> "Tail[T]":
        tail = cls("", start)
        path, origin, tail.key, tail.seen, tail.digest, tail.carry, tail.begin, tail.stop, mark, tail.notes = saved[:10]
        tail.path, tail.origin, tail.mark = os.fsdecode(path), os.fsdecode(origin), Mark(*mark)
        if saved[10:]:
            tail.unpacks, tail.resting, tail.is_read_out, tail.stamp, tail.ended, tail.generation = saved[10:]
        else:  # release 0.1.0 stored no more
            tail.is_read_out = tail.mark.packed or tail._at(tail.mark.offset) >= (tail.stop or tail.seen)
        tail.due = not tail.ended
        return tail

    @property
    def split(self) -> str:
        """Its name for event time, which rotation does not change."""
        return os.path.join(os.path.dirname(self.path), self.origin)

    @property
    def is_rotated(self) -> bool:
        return os.path.basename(self.path) != self.origin

    @property
    def is_deleted(self) -> bool:
        """Whether only `fd` still holds it."""
        return not self.is_named and not self.unpacks and self.fd is not None and not os.fstat(self.fd).st_nlink

    def saved(self) -> Any:
        names = os.fsencode(self.path), os.fsencode(self.origin)
        place = self.key, self.seen, self.digest, self.carry, self.begin, self.stop, (*self.mark,), self.notes
        return (*names, *place, self.unpacks, self.resting, self.is_read_out, self.stamp, self.ended, self.generation)

    def has_stamp(self, status: os.stat_result) -> bool:
        return self.stamp == (status.st_size, status.st_mtime_ns)

    def observe(self, status: os.stat_result, now: float) -> None:
        """Note its size and time, now that it is known to be the same file."""
        if not self.has_stamp(status) or not self.is_checked:
            self.changed_at = now
        self.stamp, self.is_checked, self.rewritten = (status.st_size, status.st_mtime_ns), True, None
        self.is_read_out = (self.is_read_out or not status.st_size) and status.st_size <= self.seen
        self.due = not self.ended

    def open(self) -> bool:
        """Whether it is open now: `path` may have come to name another file."""
        if self.fd is None and self.key is not None:
            try:
                fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                return False
            try:
                if identity(os.fstat(fd)) == self.key and self.is_same_generation(fd):
                    self.generation = generation_of(fd)
                    self.fd = unpacked_copy(self.path, fd) if self.unpacks else os.dup(fd)
            finally:
                os.close(fd)
        return self.fd is not None

    def is_same_generation(self, fd: int) -> bool:
        return self.generation is None or generation_of(fd) in (None, self.generation)

    def is_in(self, fd: int) -> bool:
        """Whether that file begins with what has been read."""
        return not self.seen or (os.fstat(fd).st_size >= self.seen and sample(fd, self.seen) == self.digest)

    def outran(self, fd: int) -> bool:
        """Whether that file is a copy which was made before the last of what has been read was written."""
        return os.fstat(fd).st_size < self.seen and sample(fd, self.seen)[0] == self.digest[0]

    def move_to(self, path: str, status: os.stat_result, fd: int, *, unpacks: bool) -> None:
        """Go on in a copy."""
        if self.fd is not None:
            os.close(self.fd)
        self.path, self.key, self.fd, self.unpacks = path, identity(status), fd, unpacks
        self.generation = None if unpacks else generation_of(fd)
        self.stamp, self.is_named, self.due = (status.st_size, status.st_mtime_ns), True, not self.ended
        self.is_read_out &= os.fstat(fd).st_size <= self.seen

    def abandon(self) -> None:
        """Its content is nowhere to be found. A line that it had begun is not passed on."""
        self.close()
        self.key = self.unended_line = self.open_quote = None
        self.ended, self.due = True, False

    def rest(self) -> None:
        """End it where it ends now."""
        if self.open():
            assert self.fd is not None and self.stamp is not None
            self.stop = os.fstat(self.fd).st_size if self.unpacks else max(self.stamp[0], self.seen)
            self.resting = self.due = True

    def wake_if_grown(self) -> bool:
        """Go on in a resting file that has grown. Returns whether that continues a line which has been passed on."""
        if not self.resting or self.stop is None or self.fd is None or os.fstat(self.fd).st_size <= self.stop:
            return False
        passed_on = not self.mark.packed and self._at(self.mark.offset) == self.stop > self.begin
        last, following = os.pread(self.fd, 2, self.stop - 1) if passed_on else b"\n\n"
        self.stop, self._records, self.resting, self.ended, self.due = None, None, False, False, True
        if last in b"\r\n":
            return False
        self.mark = self.mark._replace(lines=self.mark.lines - 1, passed=self.mark.lines)  # the rest is passed over
        return following not in b"\r\n"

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
                self.due, self.is_checked, self.ended = False, False, self.key is None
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
        self.unended_line, self.open_quote = reader.unended_line, reader.open_quote
        self.is_read_out = self.ended or (self._dry and not reader.holds_lines)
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

    def _at(self, offset: int) -> int:
        """Where in the file that offset of its blocks is."""
        return self.begin + offset - len(self.carry)

    def _end(self) -> int:
        assert self.stop is not None
        return len(self.carry) + self.stop - self.begin

    def _read_file(self, fd: int) -> bytes:
        while True:
            at = self._at(self._offset)
            block = os.pread(fd, BLOCK_BYTES if self.stop is None else min(BLOCK_BYTES, self.stop - at), at)
            seen = max(self.seen, at + len(block))
            digest = sample(fd, seen) if seen > self.seen else self.digest
            if not block or not self.is_in(fd):
                return b""
            self.seen, self.digest = seen, digest
            if at != self.begin or not block.startswith(b"\0" if at else b"\0\0\0\0"):
                return block
            self.begin += len(block) - len(block.lstrip(b"\0"))  # a writer that does not append leaves a hole
