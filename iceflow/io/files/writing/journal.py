"""A sink's write-ahead journal, with which a restart undoes the writes that were never committed.

Each write is recorded before it begins. The entry tells the sink's own uncommitted bytes from what others have
appended, and finds them even if the file has been rotated since.

The journal lies in the instance's directory. If another node may take the instance over, it lies beside the output
instead, where that node finds it.
"""

import mmap
import os
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgpack

from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.writing.file_locks import LockedFile
from iceflow.model.errors import InputError
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import SinkInput
from iceflow.store import disk

_COMPLETED = msgpack.packb(True)  # is appended after an entry when its write has returned
_KEPT_BYTES = 2**18  # entries of committed writes are harmless, so they are dropped only at this size
_GENERATION_BYTES = 8  # with which a `SharedJournal` begins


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

    It also carries some facts for the sink's output files and streams: `input` says whether the sink's input is
    endless, piped or ended, `durable` whether writes must be flushed to disk, and `taken_over` whether the sink is
    being opened after a takeover. `is_whole` is false if a takeover has lost the entries of the old owner.
    """

    _first_entry = 0  # its offset in the file

    def __init__(self, context: Context, sink_input: SinkInput | None, name: str) -> None:
        self.input = sink_input or SinkInput()
        self._path: Path | None = None
        if sink_input is not None and context.scratch_directory is not None:
            self._path = context.scratch_directory / f"writes-{zlib.crc32(os.fsencode(name)):08x}"
        self.durable, self.taken_over = context.durable, context.taken_over
        self.is_whole = not context.taken_over
        self._fd: int | None = None
        self._size = 0
        self._commits = self.input.commits  # the number of commits at the time of the last write

    def entries(self) -> list[JournalEntry]:
        if self._path is None or not self._path.exists():
            return []
        with self._path.open("rb") as file:
            return _entries_in(file)

    def uncommitted(self, committed: int) -> list[JournalEntry]:
        """Return this run's writes after the one that has the number `committed`, latest first."""
        writes = reversed(self.entries())
        return [write for write in writes if write.number > committed and write.run == self.input.run]

    def require_owner(self) -> None:
        """Raise if the instance is known to have been taken over from this node."""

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
                os.ftruncate(fd, self._first_entry)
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


class SharedJournal(Journal):
    """A journal in a hidden file beside the output, so that a takeover can undo the same writes as a restart.

    It also keeps an old owner out. It is locked while the sink is open, which unlike the output's own lock outlasts a
    rotation. And it begins with the highest generation that has opened the sink, and refuses any lower one.
    """

    _first_entry = _GENERATION_BYTES

    def __init__(self, context: Context, sink_input: SinkInput, name: str, path: Path, *, is_new: bool) -> None:
        """`is_new` says that the sink has no position yet."""
        super().__init__(context, sink_input, name)
        self._private = Journal(context, sink_input, name)  # it has entries if the last start had no backups
        self._path = self._shared_path = path
        self._name, self._generation = name, context.generation
        self._undone: set[JournalEntry] = set()
        self._file = LockedFile(str(path), os.O_RDWR | os.O_APPEND, name)
        self.is_whole |= is_new or self._owner() > 0
        sink_input.after_last_commit.append(self._retire)

    def entries(self) -> list[JournalEntry]:
        with open(self._file.fd, "rb", closefd=False) as file:
            file.seek(self._first_entry)
            return self._private.entries() + _entries_in(file)

    def require_owner(self) -> None:
        if self._owner() > self._generation:
            raise InputError(f"another node has taken over the writing of {self._name}")

    def undo(self, write: JournalEntry, path: str | bytes) -> bool:
        if was_there := super().undo(write, path):
            self._undone.add(write)
        return was_there

    def truncate(self) -> None:
        self._private.truncate()
        self._rewrite(self._generation, [])
        if self.durable:
            disk.flush(self._shared_path.parent)

    def close(self) -> None:
        """If the sink could not be opened, leave the journal ready for another attempt, which must not undo twice."""
        try:
            if self._undone:
                self._rewrite(self._owner(), [write for write in self.entries() if write not in self._undone])
                self._private.truncate()
            elif not self._owner():
                self._shared_path.unlink(missing_ok=True)
        finally:
            self._file.close()

    def _owner(self) -> int:
        """Return the generation that has opened the sink last, or 0 if none has."""
        return int.from_bytes(os.pread(self._file.fd, _GENERATION_BYTES, 0))

    def _open(self, path: Path) -> int:
        return self._file.fd

    def _rewrite(self, generation: int, writes: list[JournalEntry]) -> None:
        os.ftruncate(self._file.fd, 0)
        write_all(self._file.fd, b"".join([generation.to_bytes(_GENERATION_BYTES), *map(msgpack.packb, writes)]))
        self._undone.clear()
        if self.durable:
            os.fsync(self._file.fd)

    def _retire(self) -> None:
        """Delete the journal of a finished sink. If the sink has had another owner, keep what shuts that one out."""
        with suppress(OSError):
            if self._generation == 1:
                self._shared_path.unlink()
            else:
                os.truncate(self._shared_path, _GENERATION_BYTES)


def journal_of_file(context: Context, sink_input: SinkInput | None, name: str, *, is_new: bool) -> Journal:
    """Return the journal for the regular file `name`. It is shared once the sink has had backups or a takeover.

    A directory in which no file can be created leaves the sink with a journal that a takeover loses.
    """
    if sink_input is None:
        return Journal(context, None, name)
    # Each action of a worker program has a directory of its own, and several may write one file.
    place = context.scratch_directory.name if context.scratch_directory else ""
    sink = zlib.crc32(os.fsencode(f"{os.path.basename(name)}/{context.name}/{context.instance}/{place}"))
    path = Path(os.path.realpath(name)).with_name(f".iceflow-writes-{sink_input.run:x}-{sink:08x}")
    if context.has_backups or context.taken_over:
        with suppress(PermissionError):
            disk.create_file(path)
    if os.path.exists(path):
        return SharedJournal(context, sink_input, name, path, is_new=is_new)
    return Journal(context, sink_input, name)


def _entries_in(file: IO[bytes]) -> list[JournalEntry]:
    writes: list[JournalEntry] = []
    for note in msgpack.Unpacker(file, max_buffer_size=0):
        if isinstance(note, list):
            writes.append(JournalEntry(*note))
        elif note is True:
            writes[-1] = writes[-1]._replace(completed=True)
        else:  # garbage that a power cut has left
            break
    return writes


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
