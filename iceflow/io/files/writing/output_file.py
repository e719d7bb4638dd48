"""`OutputFile`: writing exactly once to whichever regular file has a given name."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import mmh3

from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.writing.file_locks import LockedFile
from iceflow.io.files.writing.journal import Journal, Write, take_back, write_all
from iceflow.model.errors import ConfigError, InputError
from iceflow.runtime.actors.connectors import SinkInput
from iceflow.store import disk

Existing: TypeAlias = Literal["replace", "append"] | None

_SAMPLE_BYTES = 4096
_APPENDED = "user.iceflow.appended"  # an extended attribute of a file that some run has added to with "append"


class Place(NamedTuple):
    """How far a sink has written, and what it knows its file by."""

    writes: int = 0
    begun: bool = False  # the run has put something out, so a file that it replaces has been replaced
    size: int = 0  # where its last write ended
    inode: int = 0
    modified: int = 0  # the file's time after that write, in nanoseconds
    sample: int = 0  # the CRC of the last bytes before `size`
    start: int = 0  # all from here to `size` was written by this sink
    checksum: int = 0  # the CRC of that
    path: bytes = b""  # of a file that the sink knows only by a descriptor


def refuse_to_replace(path: str) -> ConfigError:
    return ConfigError(
        f'{path} is not empty, and a new run of an endless flow would replace it; give the sink existing="append" to '
        f'add to it or existing="replace" to overwrite it, or resume the run that wrote it with its --state'
    )


class OutputFile:
    """Holds the lock of the file, and leaves the file as it is until the first write.

    Before each write it looks at what the name stands for. If the file has been renamed, deleted, truncated or added
    to, it goes on at the end of the file that has the name now.
    """

    def __init__(
        self, path: str, existing: Existing, sink_input: SinkInput, journal: Journal, *, durable: bool
    ) -> None:
        self.place = Place()
        self._path = str(Path(path).absolute())  # a step may change the working directory
        self._name = path
        self._existing = existing
        self._replaces = existing == "replace" or (existing is None and not sink_input.endless)
        self._input = sink_input
        self._journal = journal
        self._durable = durable
        self._last_bytes = b""
        self._in_step = False  # the file is the one that `place` describes
        self._file: LockedFile | None = None
        if os.path.exists(path):  # a resume that is refused must not create it
            self._open()

    @property
    def fd(self) -> int:
        return (self._file or self._open()).fd

    def resume(self, place: Place, uncommitted: list[Write]) -> None:
        """Undo what came after `place`. Raises if the file has changed in a way that rotation does not explain."""
        found = None if self._file is None else os.fstat(self.fd)
        self.place = place
        for write in uncommitted:
            self._take_back(write)
        if place.size and found is not None and _ends_as(self.fd, place):
            edited = found.st_size == place.size and found.st_mtime_ns != place.modified
            if edited and _checksum(self.fd, place.start, place.size) != place.checksum:
                self._require_rotation()
            else:
                self._cut_back()
        elif place.size:
            self._require_rotation()
        size = os.fstat(self.fd).st_size
        if size and not place.begun and self._existing is None and self._input.endless:
            raise refuse_to_replace(self._name)

    def convert(self, size: int, digest: bytes, begun: bool) -> Place:
        """The place that a position of release 0.1.0 stands for. That has a digest of the whole file."""
        if not begun:
            os.ftruncate(self.fd, 0)  # that release had emptied it at the start
            return Place()
        ours, checksum = mmh3.mmh3_x64_128(), 0
        for block in _blocks(self.fd, 0, size) if self._file else ():
            ours.update(block)
            checksum = zlib.crc32(block, checksum)
        if ours.digest() != digest:
            return Place(begun=True, size=size, sample=-1)  # which no file matches
        status = os.fstat(self.fd)
        sample = zlib.crc32(_bytes_before(self.fd, size))
        return Place(0, True, size, status.st_ino, status.st_mtime_ns, sample, 0, checksum)

    def has_text_of_others(self) -> bool:
        """Whether the next write goes after something that this sink has not written."""
        if self._in_step or (self._replaces and not self.place.begun):
            return False
        return os.fstat(self.fd).st_size > 0

    def start_write(self) -> bool:
        """Get ready to write under the name. Returns False if the write simply follows this sink's last one."""
        try:
            named = os.stat(self._path)
        except FileNotFoundError:
            named = None
        if named is None or not os.path.samestat(named, self._opened):
            if self._durable:
                self.sync()
            self.close()
            self._open()
            self._in_step = False
        elif named.st_size != self.place.size or not named.st_size:
            self._in_step = False
        return not self._in_step

    def write(self, data: bytes) -> None:
        fd, shared, first = self.fd, self._existing == "append", not self._in_step
        if first:
            self._begin_at_end()
        place = self.place
        noted = data if shared else data[:_SAMPLE_BYTES]
        write = Write(place.writes + 1, place.inode, place.size, len(data), noted, modified=place.modified)
        with self._journal.noting(write, sync=shared or first):
            write_all(fd, data)
        status = os.fstat(fd)
        self._last_bytes = (self._last_bytes + data[-_SAMPLE_BYTES:])[-_SAMPLE_BYTES:]
        sample, checksum = zlib.crc32(self._last_bytes), zlib.crc32(data, place.checksum)
        size = place.size + len(data)
        self.place = Place(write.number, True, size, place.inode, status.st_mtime_ns, sample, place.start, checksum)
        if status.st_size != size:  # it was truncated or added to at this very moment
            self._begin_at_end()

    def sync(self) -> None:
        os.fsync(self.fd)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _open(self) -> LockedFile:
        self._file = LockedFile(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._opened = os.fstat(self._file.fd)
        if self._durable:
            disk.flush(Path(self._path).resolve().parent)
        return self._file

    def _begin_at_end(self) -> None:
        if self._replaces and not self.place.begun and os.fstat(self.fd).st_size:
            os.ftruncate(self.fd, 0)
        status = os.fstat(self.fd)
        with contextlib.suppress(AttributeError, OSError):  # not every system has extended attributes
            if self._existing == "append":
                os.setxattr(self.fd, _APPENDED, b"1")
            elif not status.st_size:
                os.removexattr(self.fd, _APPENDED)
        size, self._last_bytes = status.st_size, _bytes_before(self.fd, status.st_size)
        sample = zlib.crc32(self._last_bytes)
        self.place = Place(self.place.writes, True, size, status.st_ino, status.st_mtime_ns, sample, start=size)
        self._in_step = True

    def _cut_back(self) -> None:
        """All that follows the place in a file of this run's own is uncommitted, even if a power cut took the notes."""
        if os.fstat(self.fd).st_size > self.place.size and not self._is_shared():
            os.ftruncate(self.fd, self.place.size)
        self.place = self.place._replace(inode=self._opened.st_ino)  # it may have been replaced with a copy
        self._last_bytes = _bytes_before(self.fd, self.place.size)
        self._in_step = True

    def _is_shared(self) -> bool:
        with contextlib.suppress(AttributeError, OSError):
            return self._existing == "append" or bool(os.getxattr(self.fd, _APPENDED))
        return False

    def _take_back(self, write: Write) -> None:
        if self._file is not None and take_back(write, self._path, durable=self._durable):
            return
        for path, status in self._rotated_files(write.inode):
            is_copy = write.completed and write.offset < status.st_size <= write.offset + write.length
            is_ours = status.st_ino == write.inode or (is_copy and status.st_mtime_ns >= write.modified)
            if is_ours and take_back(write, path, durable=self._durable):
                return

    def _rotated_files(self, inode: int) -> list[tuple[str, os.stat_result]]:
        """The files beside this one that may be it under another name, or a copy of it, latest first."""
        directory, name = os.path.split(os.path.realpath(self._path))
        with os.scandir(directory) as entries:
            found = [
                (entry.path, entry.stat())
                for entry in entries
                if entry.name != name
                and (entry.name.startswith(name) or entry.inode() == inode)
                and entry.is_file(follow_symlinks=False)
            ]
        return sorted(found, key=lambda file: (file[1].st_ino == inode, file[1].st_mtime_ns), reverse=True)

    def _require_rotation(self) -> None:
        """The name no longer stands for what this run wrote. Raise, unless the run can go on all the same.

        The output of a run that may go on for ever is expected to be rotated away. That of any other is a whole, so
        its first part must still be at hand.
        """
        place, size = self.place, 0 if self._file is None else os.fstat(self.fd).st_size
        if (self._input.endless or self._input.piped) and (not size or self._existing == "append"):
            return
        for path, status in self._rotated_files(place.inode):
            if not size or status.st_ino == place.inode:
                with open(path, "rb") as file:
                    if _ends_as(file.fileno(), place):
                        return
        if self._file is None:
            how = "is gone"
        elif size < place.size:
            how = f"has only {size} of the {place.size} bytes that this run wrote"
        else:
            how = "was altered after this run wrote it"
        raise InputError(
            f"{self._name} {how}, so the run cannot resume; put it back as it was, "
            f"or start again with an empty state directory"
        )


def _bytes_before(fd: int, offset: int) -> bytes:
    length = min(offset, _SAMPLE_BYTES)
    return os.pread(fd, length, offset - length)


def _ends_as(fd: int, place: Place) -> bool:
    """Whether the file has what was written last, where it was written."""
    return os.fstat(fd).st_size >= place.size and zlib.crc32(_bytes_before(fd, place.size)) == place.sample


def _blocks(fd: int, start: int, end: int) -> Iterator[bytes]:
    while block := os.pread(fd, min(BLOCK_BYTES, end - start), start):
        start += len(block)
        yield block


def _checksum(fd: int, start: int, end: int) -> int:
    checksum = 0
    for block in _blocks(fd, start, end):
        checksum = zlib.crc32(block, checksum)
    return checksum
