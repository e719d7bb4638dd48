"""Reading one followed file, and recognising it after it has been renamed or copied."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import mmh3
import msgspec

from iceflow.io.files.compression import MAGIC_BYTES, compression_of
from iceflow.io.files.decoding.blocks import BLOCK_BYTES, ReadBlock, file_content
from iceflow.io.files.decoding.text import LinePosition, RecordReader, joined

T = TypeVar("T")

OpenReader: TypeAlias = Callable[[str, ReadBlock, LinePosition, Any], RecordReader[T]]

SAMPLE_BYTES = 1024

_FS_IOC_GETVERSION = 0x80087601


def sample(fd: int, size: int) -> tuple[int, int]:
    """Return digests of the start and of the end of a file's first `size` bytes."""
    length = min(size, SAMPLE_BYTES)
    return mmh3.hash64(os.pread(fd, length, 0))[0], mmh3.hash64(os.pread(fd, length, size - length))[0]


def file_id_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def generation_of(fd: int) -> bytes | None:
    """Return the inode's generation, if the system has one. It tells a file from an earlier one with that inode."""
    try:
        return fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))
    except OSError:
        return None


def is_compressed(fd: int) -> bool:
    return compression_of(os.pread(fd, MAGIC_BYTES, 0)) is not None


def decompressed_copy(name: str, fd: int) -> int:
    """Decompress a file into a temporary file, and return a descriptor of that. The caller must close it."""
    with tempfile.TemporaryFile() as copy:
        copy.writelines(file_content(name, fd))
        return os.dup(copy.fileno())


class SavedTail(msgspec.Struct, array_like=True, eq=False):
    """The part of a `Tail` that is stored in the source's position."""

    path: str
    original_name: str  # the name under which the file was written, before any rotation
    file_id: tuple[int, int] | None = None  # device and inode; None once the content cannot be found anywhere
    seen: int = 0  # how many of its bytes have been read
    digest: tuple[int, int] = (0, 0)  # the `sample` of those bytes
    carry: bytes = b""  # the start of its first line, which was written at the end of the previous file
    begin: int = 0  # the offset at which its text starts, after any leading zeros
    stop: int | None = None  # the offset at which it ends, once it is not expected to grow
    position: LinePosition = LinePosition()
    format_state: Any = None
    is_caught_up: bool = False  # all that it held at the last scan has become records
    is_compressed_copy: bool = False  # rotation has compressed it, so `fd` belongs to a temporary decompressed copy
    end_is_provisional: bool = False  # `stop` was set only because the file was quiet, so it may still grow
    stamp: tuple[int, int] | None = None  # its size and modification time at the last scan
    ended: bool = False  # it has been read up to `stop`, or abandoned
    generation: bytes | None = None  # see `generation_of`


class Tail(SavedTail, Generic[T], kw_only=True):
    """One followed file. Whatever its name, it is recognised by its inode and by a sample of the bytes that were read.

    Its `RecordReader` gets the blocks from `read`: first `carry`, and then the file from `begin` on. A block
    is passed on only if the sample still matches after the block was read. So text that has replaced the file's content
    is never mistaken for more of the same file.
    """

    open_reader: OpenReader[T]
    fd: int | None = None
    changed_at: float = 0.0  # when a scan last found a new size or time
    is_checked: bool = False  # its content has been compared with `digest` since the node started
    is_named: bool = True  # the last scan found it in its directory
    rewritten: tuple[int, float] | None = None  # while it is shorter than `seen`: its size, and since when
    may_have_more: bool = True  # `take` should be called
    has_records: bool = False  # it has given records since the node started
    unended_line: int | None = None  # see `LineReader`
    open_quote: int | None = None
    _records: RecordReader[T] | None = None
    _offset: int = 0  # of the next block, counted from the start of `carry`
    _found_nothing: bool = False  # the last `read` reached the present end of the file

    def __post_init__(self) -> None:
        self.may_have_more = not self.ended

    @property
    def split(self) -> str:
        """The name of its split for event time, which rotation does not change."""
        return os.path.join(os.path.dirname(self.path), self.original_name)

    @property
    def is_rotated(self) -> bool:
        return os.path.basename(self.path) != self.original_name

    @property
    def is_deleted(self) -> bool:
        """Whether the file has been deleted, and exists only because `fd` is still open."""
        may_be_deleted = not self.is_named and not self.is_compressed_copy
        return may_be_deleted and self.fd is not None and not os.fstat(self.fd).st_nlink

    def saved(self) -> SavedTail:
        return SavedTail(*msgspec.structs.astuple(self)[: len(SavedTail.__struct_fields__)])

    def has_stamp(self, status: os.stat_result) -> bool:
        return self.stamp == (status.st_size, status.st_mtime_ns)

    def observe(self, status: os.stat_result, now: float) -> None:
        """Record the size and time that a scan found. The caller has made sure that it is the same file."""
        if not self.has_stamp(status) or not self.is_checked:
            self.changed_at = now
        self.stamp, self.is_checked, self.rewritten = (status.st_size, status.st_mtime_ns), True, None
        self.is_caught_up = (self.is_caught_up or not status.st_size) and status.st_size <= self.seen
        self.may_have_more = not self.ended

    def open(self) -> bool:
        """Open the file if need be, and return whether it is open. That fails if `path` now names another file."""
        if self.fd is None and self.file_id is not None:
            try:
                fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                return False
            try:
                if file_id_of(os.fstat(fd)) == self.file_id and self.is_same_generation(fd):
                    self.generation = generation_of(fd)
                    self.fd = decompressed_copy(self.path, fd) if self.is_compressed_copy else os.dup(fd)
            finally:
                os.close(fd)
        return self.fd is not None

    def is_same_generation(self, fd: int) -> bool:
        return self.generation is None or generation_of(fd) in (None, self.generation)

    def is_prefix_of(self, fd: int) -> bool:
        """Return whether the file `fd` begins with what has been read from this one."""
        return not self.seen or (os.fstat(fd).st_size >= self.seen and sample(fd, self.seen) == self.digest)

    def is_shorter_copy(self, fd: int) -> bool:
        """Return whether the file `fd` is a copy that was made before the last of the bytes read here was written."""
        return os.fstat(fd).st_size < self.seen and sample(fd, self.seen)[0] == self.digest[0]

    def move_to(self, path: str, status: os.stat_result, fd: int, *, is_compressed_copy: bool) -> None:
        """Continue reading in a copy of the file. This takes ownership of `fd`."""
        if self.fd is not None:
            os.close(self.fd)
        self.path, self.file_id, self.fd, self.is_compressed_copy = path, file_id_of(status), fd, is_compressed_copy
        self.generation = None if is_compressed_copy else generation_of(fd)
        self.stamp, self.is_named, self.may_have_more = (status.st_size, status.st_mtime_ns), True, not self.ended
        self.is_caught_up &= os.fstat(fd).st_size <= self.seen

    def abandon(self) -> None:
        """Give up on a file whose content cannot be found. An unfinished last line is not passed on."""
        self.close()
        self.file_id = self.unended_line = self.open_quote = None
        self.ended, self.may_have_more = True, False

    def end_provisionally(self) -> None:
        """Take the file's present size for its end, so that a last line without a line end is passed on."""
        if self.open():
            assert self.fd is not None and self.stamp is not None
            self.stop = os.fstat(self.fd).st_size if self.is_compressed_copy else max(self.stamp[0], self.seen)
            self.end_is_provisional = self.may_have_more = True

    def resume_if_grown(self) -> bool:
        """Undo a provisional end if the file has grown. Return whether a line that was passed on has got longer."""
        can_grow = self.end_is_provisional
        if not can_grow or self.stop is None or self.fd is None or os.fstat(self.fd).st_size <= self.stop:
            return False
        passed_on = not self.position.transcoded and self._at(self.position.offset) == self.stop > self.begin
        last, following = os.pread(self.fd, 2, self.stop - 1) if passed_on else b"\n\n"
        self.stop = self._records = None
        self.end_is_provisional, self.ended, self.may_have_more = False, False, True
        if last in b"\r\n":
            return False
        # This skips the rest of the line.
        self.position = self.position._replace(lines=self.position.lines - 1, handled=self.position.lines)
        return following not in b"\r\n"

    def end_at_last_line(self) -> bytes:
        """End the file after its last whole line. Return the rest, which the writer will complete in the next file."""
        assert self.fd is not None
        size = os.fstat(self.fd).st_size
        start = max(self.begin, size - BLOCK_BYTES)
        last = (self.carry if start == self.begin else b"") + os.pread(self.fd, size - start, start)
        rest = last[max(last.rfind(b"\n"), last.rfind(b"\r")) + 1 :]
        if self.position.transcoded or len(rest) >= BLOCK_BYTES:
            rest = b""
        self.stop = size - len(rest)
        if self._offset > self._end():
            self._records = None  # the reader has buffered some of the rest, so it must start again from `position`
        return rest

    def take(self) -> tuple[list[T], int]:
        """Return the next records, and about how many bytes they took."""
        if self._records is None:
            if not self.open():
                self.may_have_more, self.is_checked, self.ended = False, False, self.file_id is None
                return [], 0
            self._offset = self.position.raw_offset
            self._records = self.open_reader(self.path, self.read, self.position, self.format_state)
        reader, self._found_nothing = self._records.reader, False
        reader.name, before = self.path, reader.taken
        records = self._records.read(wanted=True)
        if records is None:
            self.ended = True
        elif self._found_nothing:
            records = joined([records, self._records.release_held()])
        self.may_have_more = not self._found_nothing and not self.ended
        self.position, self.format_state = reader.position, self._records.format_state()
        self.unended_line, self.open_quote = reader.unended_line, reader.open_quote
        self.is_caught_up = self.ended or (self._found_nothing and not reader.holds_lines)
        return records or [], reader.taken - before

    def read(self) -> bytes | None:
        if self.fd is None or (self.stop is not None and self._offset >= self._end()):
            return None
        block = self.carry[self._offset :] or self._read_file(self.fd)
        self._offset += len(block)
        self._found_nothing = not block
        return block

    def close(self) -> None:
        """Release the descriptor. `open` and `take` can open the file again."""
        if self.fd is not None:
            os.close(self.fd)
        self.fd = self._records = None

    def _at(self, offset: int) -> int:
        """Convert an offset in the blocks that `read` gives into an offset in the file."""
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
            if not block or not self.is_prefix_of(fd):
                return b""
            self.seen, self.digest = seen, digest
            if at != self.begin or not block.startswith(b"\0" if at else b"\0\0\0\0"):
                return block
            # After a truncation, a writer without O_APPEND leaves a hole of zeros.
            self.begin += len(block) - len(block.lstrip(b"\0"))
