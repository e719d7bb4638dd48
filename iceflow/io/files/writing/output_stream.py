"""Writing to a pipe, a device or an inherited descriptor, which other processes may write to as well."""

import contextlib
import os
import select
import stat

from iceflow.io.files.writing.file_locks import shared_file_lock
from iceflow.io.files.writing.journal import Journal, JournalEntry, write_all
from iceflow.io.files.writing.output_file import OutputPosition
from iceflow.model.errors import ConfigError


class OutputStream:
    """An output that is only ever appended to, in whole lines.

    Delivery is at least once, unless the descriptor is a regular file, as after `>` or `>>` in a shell. Then a restart
    undoes the uncommitted writes, and `position.size` counts the bytes that this sink has written to that file.
    """

    def __init__(self, fd: int, name: str, journal: Journal) -> None:
        self.fd = fd
        self.position = OutputPosition()
        self._name = name
        self._journal = journal
        status = os.fstat(fd)
        self._inode = status.st_ino if stat.S_ISREG(status.st_mode) else None
        self._path = os.fsencode(os.path.realpath(f"/dev/fd/{fd}"))

    def resume(self, position: OutputPosition, uncommitted: list[JournalEntry]) -> None:
        for write in uncommitted:
            # The file may be gone, or be one that this process can write only through the descriptor.
            with contextlib.suppress(FileNotFoundError, PermissionError), shared_file_lock(self.fd):
                if write.inode == self._inode:
                    self._journal.undo(write, f"/dev/fd/{self.fd}")
                    os.lseek(self.fd, 0, os.SEEK_END)
                elif os.stat(write.path).st_ino == write.inode:
                    self._journal.undo(write, write.path)
        same_file = (position.inode, position.path) == (self._inode, self._path)
        self.position = position if same_file else OutputPosition(position.writes, position.begun)
        may_never_end = self._journal.input.endless or self._journal.input.piped
        if os.fstat(self.fd).st_size < self.position.size and not may_never_end:
            raise ConfigError(
                f"{self._name} is a file that no longer has the {position.size} bytes that this run wrote to it, "
                f"because `>` empties a file; start again with an empty state directory, and resume with `>>` next time"
            )

    def has_text_of_others(self) -> bool:
        return False  # this sink begins with its own header, whatever others have written

    def start_write(self) -> bool:
        """Return whether the next write is the first."""
        return not self.position.begun

    def write(self, data: bytes) -> None:
        number = self.position.writes + 1
        if self._inode is None:
            self._write_lines(data)
            self.position = OutputPosition(number, begun=True)
            return
        with shared_file_lock(self.fd):
            write = JournalEntry(number, self._inode, os.fstat(self.fd).st_size, len(data), data, self._path)
            with self._journal.recording(write, sync=True):
                write_all(self.fd, data)
        self.position = OutputPosition(number, True, self.position.size + len(data), self._inode, path=self._path)

    def sync(self) -> None:
        if self._inode is not None:
            os.fsync(self.fd)

    def close(self) -> None:
        os.close(self.fd)

    def _write_lines(self, data: bytes) -> None:
        """Write whole lines, at most `PIPE_BUF` bytes at a time unless one line is longer.

        A pipe takes that many bytes atomically, so neither a kill nor another writer can tear such a line.
        """
        view, start = memoryview(data), 0
        while start < len(data):
            end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or data.find(b"\n", start) + 1 or len(data)
            try:
                start += os.write(self.fd, view[start:end])
            except BlockingIOError:  # whoever shares the descriptor made it non-blocking
                poll = select.poll()
                poll.register(self.fd, select.POLLOUT)
                poll.poll()
