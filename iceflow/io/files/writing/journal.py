"""A sink's write-ahead journal, with which a restart undoes the writes that were never committed.

Each write is recorded before it begins. The entry tells the sink's own uncommitted bytes from what others have
appended, and finds them even if the file has been rotated since.
"""

import mmap
import os
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgpack

from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import SinkInput
from iceflow.store import disk

_COMPLETED = msgpack.packb(True)  # is appended after an entry when its write has returned
_KEPT_BYTES = 2**18  # entries of committed writes are harmless, so they are dropped only at this size


class JournalEntry(NamedTuple):
    """One write to an output file."""

    number: int  # a sink counts its writes from 1, and commits the count
    inode: int
    offset: int
    length: int
    data: bytes  # the bytes of the write, or only the first of them
    path: bytes = b""  # set only if the sink writes through an inherited descriptor
    modified: int = 0  # the file's time before the write; a copy that has the write cannot be older
    completed: bool = False
    run: int = 0  # a snapshot brings along the journal of another run


class Journal:
    """The journal file of one sink.

    It records nothing for an instance without a directory. That is only so in a simulation, which never interrupts a
    turn.

    It also carries two facts for the sink's output files and streams: `input` says whether the sink's input is endless,
    piped or ended, and `durable` whether writes must be flushed to disk.
    """

    def __init__(self, context: Context, sink_input: SinkInput | None, name: str) -> None:
        self.input = sink_input or SinkInput()
        self._path: Path | None = None
        if sink_input is not None and context.directory is not None:
            self._path = context.directory / f"writes-{zlib.crc32(os.fsencode(name)):08x}"
        self.durable = context.durable
        self._fd: int | None = None
        self._size = 0
        self._commits = self.input.commits  # the number of commits at the time of the last write

    def uncommitted(self, committed: int) -> list[JournalEntry]:
        """Return this run's writes after the one that has the number `committed`, latest first."""
        writes: list[JournalEntry] = []
        if self._path is not None and self._path.exists():
            with self._path.open("rb") as file:
                for note in msgpack.Unpacker(file, max_buffer_size=0):
                    if isinstance(note, list):
                        writes.append(JournalEntry(*note))
                    elif note is True:
                        writes[-1] = writes[-1]._replace(completed=True)
                    else:  # garbage that a power cut has left
                        break
        return [write for write in reversed(writes) if write.number > committed and write.run == self.input.run]

    def undo(self, write: JournalEntry, path: str | bytes) -> bool:
        """Remove a write's bytes from a file, but not what others appended. Return whether they were there."""
        with open(path, "r+b") as file:
            status = os.fstat(file.fileno())
            if not status.st_size:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start, end = _find(write, content, same_file=status.st_ino == write.inode)
            if start == end:
                return False
            while block := os.pread(file.fileno(), BLOCK_BYTES, end):
                moved = os.pwrite(file.fileno(), block, start)
                start, end = start + moved, end + moved
            file.truncate(start)
            if self.durable:
                os.fsync(file.fileno())
        return True

    def truncate(self) -> None:
        """Drop all entries. Call this before the first write, because the uncommitted numbers are used again."""
        if self._path is not None and self._path.exists():
            os.truncate(self._path, 0)
            if self.durable:
                disk.flush(self._path)

    @contextmanager
    def recording(self, write: JournalEntry, *, sync: bool) -> Iterator[None]:
        """Record the write that the `with` block makes. With `sync`, a durable run's entry survives a power cut."""
        if self._path is None:
            yield
            return
        with blaming(self._path):
            fd = self._open(self._path) if self._fd is None else self._fd
            if self._size > _KEPT_BYTES and self.input.commits > self._commits:
                os.ftruncate(fd, 0)
                self._size = 0
            self._commits = self.input.commits
            note = msgpack.packb(write._replace(run=self.input.run))
            write_all(fd, note)
            self._size += len(note)
            if sync and self.durable:
                os.fsync(fd)
        yield
        with blaming(self._path):
            os.write(fd, _COMPLETED)

    def close(self) -> None:
        if self._fd is not None:
            self._fd = None
            self._close()

    def _open(self, path: Path) -> int:
        disk.make_directories(path.parent, durable=self.durable)
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._close = weakref.finalize(self, os.close, self._fd)
        if self.durable:
            disk.flush(path.parent)
        return self._fd


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name a file of the state directory in an error, since it may be on another disk than the sink's file."""
    try:
        yield
    except OSError as error:
        raise disk.unusable(path, error) from error


def write_all(fd: int, data: bytes) -> None:
    done = os.write(fd, data)
    while done < len(data):
        done += os.write(fd, memoryview(data)[done:])


def _find(write: JournalEntry, content: mmap.mmap, *, same_file: bool) -> tuple[int, int]:
    """Return the start and the end of the write's bytes in `content`. The two are equal if the bytes are not there."""
    start = write.offset
    there = content[start : start + len(write.data)]
    if write.data.startswith(there):
        end = max(start, min(start + write.length, len(content)))
        if end > start or not write.completed:
            return start, end
    if not write.completed:
        # A kill has cut the write off at a page boundary, and another writer has appended from there.
        differences = (n for n, (ours, found) in enumerate(zip(write.data, there, strict=False)) if ours != found)
        end = start + next(differences, 0)
        return start, max(start, end - end % mmap.PAGESIZE)
    if same_file and len(write.data) == write.length:
        # The write has moved: another writer appended just before it, or has undone an earlier write of its own.
        found = content.find(write.data, start)
        if found >= 0 or (found := content.rfind(write.data)) >= 0:
            return found, found + write.length
    return start, start
