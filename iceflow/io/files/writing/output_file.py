"""Writing exactly once to a regular file that is named by its path, even if the file is rotated meanwhile."""

import contextlib
import logging
import os
import shlex
import zlib
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.writing.file_locks import LockedFile
from iceflow.io.files.writing.journal import Journal, JournalEntry, write_all
from iceflow.model.errors import ACCEPT_LOSS, THEN_DROP, ConfigError, InputError
from iceflow.store import disk

log = logging.getLogger("iceflow")

Existing: TypeAlias = Literal["replace", "append"] | None

SAMPLE_BYTES = 4096
_APPENDED = "user.iceflow.appended"  # an extended attribute that marks a file which any run has opened with "append"


class OutputPosition(NamedTuple):
    """The stored position of a file sink: how far it has written, and what it recognises its file by."""

    writes: int = 0  # the number of the last write, as in the journal
    begun: bool = False  # the run has written at least once, so any old content has been replaced already
    size: int = 0  # the offset at which the last write ended
    inode: int = 0
    modified: int = 0  # the file's time after that write, in nanoseconds
    sample: int = 0  # the CRC of the last bytes before `size`
    start: int = 0  # this sink wrote all bytes from this offset to `size`; before its first write, the file's size
    checksum: int = 0  # the CRC of those bytes
    path: bytes = b""  # set only if the sink writes through an inherited descriptor


def refuse_to_replace(path: str) -> ConfigError:
    return ConfigError(
        f'{path} is not empty, and a new run of an endless flow would replace it; give the sink existing="append" to '
        f'add to it or existing="replace" to overwrite it, or resume the run that wrote it with its --state'
    )


def cannot_resume(path: str, how: str) -> InputError:
    return InputError(
        f"{path} {how}, so the run cannot resume; put it back as it was {THEN_DROP}, "
        f"or start again with an empty state directory"
    )


class OutputFile:
    """An output that is named by its path. It locks the file, and leaves it unchanged until the first write.

    Before each write it checks which file has the name. If its file has been renamed, deleted, truncated or appended
    to, it continues at the end of the file that has the name now.
    """

    def __init__(self, path: str, existing: Existing, journal: Journal) -> None:
        self.position = OutputPosition()
        self._path = str(Path(path).absolute())  # a step may change the working directory
        self._name = path
        self._existing = existing
        self._replaces = existing == "replace" or (existing is None and not journal.input.endless)
        self._journal = journal
        self._last_bytes = b""
        self._at_own_end = False  # the file ends where `position` says, so the next write follows this sink's last
        self._file: LockedFile | None = None
        if os.path.exists(path):  # a resume that is refused must not create it
            self._open()

    @property
    def fd(self) -> int:
        return (self._file or self._open()).fd

    def resume(self, position: OutputPosition, uncommitted: list[JournalEntry]) -> None:
        """Undo the writes after `position`. Raise if the file has changed in a way that rotation does not explain."""
        found = None if self._file is None else os.fstat(self.fd)
        self.position = position
        if self._journal.taken_over and not self._journal.input.restored:
            self._require_old_owners_file()
        for write in uncommitted:
            self._undo_write(write)
        if self._journal.input.restored:
            self._go_back_to_snapshot()
        elif position.size and found is not None and _ends_as(self.fd, position):
            edited = found.st_size == position.size and found.st_mtime_ns != position.modified
            if edited and _checksum(self.fd, position.start, position.size) != position.checksum:
                self._require_rotation()
            else:
                self._cut_back()
        elif position.size:
            self._require_rotation()
        if not position.begun:
            status = os.fstat(self.fd)
            if status.st_size and self._existing is None and self._journal.input.endless:
                raise refuse_to_replace(self._name)
            self.position = position._replace(inode=status.st_ino, start=status.st_size)

    def has_text_of_others(self) -> bool:
        """Return whether the next write would follow text that this sink did not write."""
        if self._at_own_end or (self._replaces and not self.position.begun):
            return False
        return os.fstat(self.fd).st_size > 0

    def start_write(self) -> bool:
        """Open the file that has the name now. Return False if the next write directly follows this sink's last one."""
        try:
            named = os.stat(self._path)
        except FileNotFoundError:
            named = None
        if named is None or not os.path.samestat(named, self._opened):
            if self._journal.durable:
                self.sync()
            self.close()
            self._open()
            self._at_own_end = False
        elif named.st_size != self.position.size or not named.st_size:
            self._at_own_end = False
        return not self._at_own_end

    def write(self, data: bytes) -> None:
        fd, shared, first = self.fd, self._existing == "append", not self._at_own_end
        if first:
            self._begin_at_end()
        old = self.position
        noted = data if shared else data[:SAMPLE_BYTES]
        write = JournalEntry(old.writes + 1, old.inode, old.size, len(data), noted, modified=old.modified)
        with self._journal.recording(write, sync=shared or first):
            write_all(fd, data)
        status = os.fstat(fd)
        self._last_bytes = (self._last_bytes + data[-SAMPLE_BYTES:])[-SAMPLE_BYTES:]
        sample, checksum = zlib.crc32(self._last_bytes), zlib.crc32(data, old.checksum)
        size = old.size + len(data)
        self.position = OutputPosition(
            write.number, True, size, old.inode, status.st_mtime_ns, sample, old.start, checksum
        )
        if status.st_size != size:  # someone truncated the file or appended to it during the write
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
        if self._journal.durable:
            disk.flush(Path(self._path).resolve().parent)
        return self._file

    def _begin_at_end(self) -> None:
        """Restart `position` at the end of the file. A run that replaces the file first empties it here."""
        if self._replaces and not self.position.begun and os.fstat(self.fd).st_size:
            os.ftruncate(self.fd, 0)
        status = os.fstat(self.fd)
        with contextlib.suppress(AttributeError, OSError):  # not every system has extended attributes
            if self._existing == "append":
                os.setxattr(self.fd, _APPENDED, b"1")
            elif not status.st_size:
                os.removexattr(self.fd, _APPENDED)
        size, self._last_bytes = status.st_size, _bytes_before(self.fd, status.st_size)
        sample = zlib.crc32(self._last_bytes)
        self.position = OutputPosition(
            self.position.writes, True, size, status.st_ino, status.st_mtime_ns, sample, start=size
        )
        self._at_own_end = True

    def _cut_back(self) -> None:
        """Truncate the file to `position`, unless it is shared. This works even if a power cut took the journal."""
        if os.fstat(self.fd).st_size > self.position.size and not self._is_shared():
            os.ftruncate(self.fd, self.position.size)
        self.position = self.position._replace(inode=self._opened.st_ino)  # it may have been replaced with a copy
        self._last_bytes = _bytes_before(self.fd, self.position.size)
        self._at_own_end = True

    def _require_old_owners_file(self) -> None:
        """Raise unless the file is here, and the writes that its old owner never committed can be taken out of it."""
        position, path, is_whole = self.position, shlex.quote(self._path), self._journal.is_whole
        if self._file is None:
            if position.size:
                if_rotated = f"or run `touch {path}` if it was rotated, " if is_whole else ""
                raise InputError(f"{self._name} is missing after a takeover; put it back, {if_rotated}or {ACCEPT_LOSS}")
        elif is_whole or (self._replaces and not position.begun):
            return
        elif position.size and not _ends_as(self.fd, position):
            raise InputError(
                f"{self._name} is not the file that was written before the takeover; put that back, or {ACCEPT_LOSS}"
            )
        elif os.fstat(self.fd).st_size > (end := position.size or position.start) and (
            self._is_shared() or not position.size
        ):
            raise InputError(
                f"{self._name} has grown since the last commit before the takeover, and others may have appended to "
                f"it; save what is theirs and cut it back with `truncate -s {end} {path}`, or {ACCEPT_LOSS}"
            )

    def _go_back_to_snapshot(self) -> None:
        """Take out what the old run wrote after the snapshot. Refuse if that cannot be told from the text of others."""
        position, size = self.position, 0 if self._file is None else os.fstat(self.fd).st_size
        may_never_end = self._journal.input.endless or self._journal.input.piped
        if self._replaces and not position.begun:
            os.ftruncate(self.fd, 0)
        elif not size and (may_never_end or not position.size):
            if position.size:
                log.warning("%s is missing or empty, so it gets only the records after the snapshot", self._name)
        elif not size or not self._begins_as_at_snapshot(size):
            remedy = "put that file here" if position.size else "move it away"
            if position.size and may_never_end:
                remedy += ", or move this one away to begin a new file"
            how = "is not the file that the sink had" if size else "lacks what the sink had written"
            raise InputError(f"{self._name} {how} when the snapshot was taken; {remedy}, and repeat the command")
        elif size > (end := position.size or position.start) and self._is_shared():
            raise InputError(
                f"{self._name} has grown since the snapshot was taken, and others may have appended to it. Save what "
                f"is theirs, cut it back with `truncate -s {end} {shlex.quote(self._path)}`, and repeat the command"
            )
        elif position.size:
            self._cut_back()
        elif not self._is_shared():
            os.ftruncate(self.fd, 0)

    def _begins_as_at_snapshot(self, size: int) -> bool:
        at = self.position
        if not at.size:
            return size <= at.start or self._opened.st_ino == at.inode
        return _ends_as(self.fd, at) and _checksum(self.fd, at.start, at.size) == at.checksum

    def _is_shared(self) -> bool:
        with contextlib.suppress(AttributeError, OSError):
            return self._existing == "append" or bool(os.getxattr(self.fd, _APPENDED))
        return False

    def _undo_write(self, write: JournalEntry) -> None:
        """Remove an uncommitted write from the file, or from the file that rotation has made of it."""
        if self._file is not None and self._journal.undo(write, self._path):
            return
        for path, status in self._rotated_files(write.inode):
            is_copy = write.completed and write.offset < status.st_size <= write.offset + write.length
            is_ours = status.st_ino == write.inode or (is_copy and status.st_mtime_ns >= write.modified)
            if is_ours and self._journal.undo(write, path):
                return

    def _rotated_files(self, inode: int) -> list[tuple[str, os.stat_result]]:
        """Return the siblings that may be this file under another name or a copy of it, the likeliest first."""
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
        """Raise unless rotation explains why the file at the path is not what this run wrote.

        The output of a run that may never end is expected to be rotated away. The output of any other run is useful
        only as a whole, so its first part must still be in the directory.
        """
        position, size = self.position, 0 if self._file is None else os.fstat(self.fd).st_size
        if (self._journal.input.endless or self._journal.input.piped) and (not size or self._existing == "append"):
            return
        for path, status in self._rotated_files(position.inode):
            if not size or status.st_ino == position.inode:
                with open(path, "rb") as file:
                    if _ends_as(file.fileno(), position):
                        return
        if self._file is None:
            how = "is gone"
        elif size < position.size:
            how = f"has only {size} of the {position.size} bytes that this run wrote"
        else:
            how = "was altered after this run wrote it"
        raise cannot_resume(self._name, how)


def _bytes_before(fd: int, offset: int) -> bytes:
    length = min(offset, SAMPLE_BYTES)
    return os.pread(fd, length, offset - length)


def _ends_as(fd: int, position: OutputPosition) -> bool:
    """Return whether the file has the last bytes that were written, at the offset where they were written."""
    return os.fstat(fd).st_size >= position.size and zlib.crc32(_bytes_before(fd, position.size)) == position.sample


def _checksum(fd: int, start: int, end: int) -> int:
    checksum = 0
    for offset in range(start, end, BLOCK_BYTES):
        checksum = zlib.crc32(os.pread(fd, min(BLOCK_BYTES, end - offset), offset), checksum)
    return checksum
