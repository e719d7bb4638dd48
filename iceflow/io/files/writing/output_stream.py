"""`OutputStream`: writing to a pipe, a device or an inherited descriptor, which others may write to as well."""

import contextlib
import os
import select
import stat

from iceflow.io.files.writing.file_locks import taking_turns
from iceflow.io.files.writing.journal import Journal, Write, take_back, write_all
from iceflow.io.files.writing.output_file import Place
from iceflow.model.errors import ConfigError
from iceflow.runtime.actors.connectors import SinkInput


class OutputStream:
    """Only ever adds to what is there, in whole lines.

    That is at least once, unless the descriptor is a regular file, as after `>` or `>>` in a shell. Then a restart
    takes back what was not committed. `place.size` counts the bytes that this sink has written to that file.
    """

    def __init__(self, fd: int, name: str, sink_input: SinkInput, journal: Journal, *, durable: bool) -> None:
        self.fd = fd
        self.place = Place()
        self._name = name
        self._input = sink_input
        self._journal = journal
        self._durable = durable
        status = os.fstat(fd)
        self._inode = status.st_ino if stat.S_ISREG(status.st_mode) else None
        self._path = os.fsencode(os.path.realpath(f"/dev/fd/{fd}"))

    def resume(self, place: Place, uncommitted: list[Write]) -> None:
        for write in uncommitted:
            # The file may be gone, or be one that this process can write only through the descriptor.
            with contextlib.suppress(FileNotFoundError, PermissionError), taking_turns(self.fd):
                if write.inode == self._inode:
                    take_back(write, f"/dev/fd/{self.fd}", durable=self._durable)
                    os.lseek(self.fd, 0, os.SEEK_END)
                elif os.stat(write.path).st_ino == write.inode:
                    take_back(write, write.path, durable=self._durable)
        same_file = (place.inode, place.path) == (self._inode, self._path)
        self.place = place if same_file else Place(place.writes, place.begun)
        if os.fstat(self.fd).st_size < self.place.size and not (self._input.endless or self._input.piped):
            raise ConfigError(
                f"{self._name} is a file that no longer has the {place.size} bytes that this run wrote to it, because "
                f"`>` empties a file; start again with an empty state directory, and resume with `>>` next time"
            )

    def has_text_of_others(self) -> bool:
        return False  # whatever they wrote, this sink's output begins with its own header

    def start_write(self) -> bool:
        """Returns whether the next write is the first."""
        return not self.place.begun

    def write(self, data: bytes) -> None:
        number = self.place.writes + 1
        if self._inode is None:
            self._write_lines(data)
            self.place = Place(number, begun=True)
            return
        with taking_turns(self.fd):
            write = Write(number, self._inode, os.fstat(self.fd).st_size, len(data), data, self._path)
            with self._journal.noting(write, sync=True):
                write_all(self.fd, data)
        self.place = Place(number, True, self.place.size + len(data), self._inode, path=self._path)

    def sync(self) -> None:
        if self._inode is not None:
            os.fsync(self.fd)

    def close(self) -> None:
        os.close(self.fd)

    def _write_lines(self, data: bytes) -> None:
        """A pipe takes `PIPE_BUF` bytes whole or not at all, so neither a kill nor another writer breaks a line."""
        view, start = memoryview(data), 0
        while start < len(data):
            end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or data.find(b"\n", start) + 1 or len(data)
            try:
                start += os.write(self.fd, view[start:end])
            except BlockingIOError:  # whoever shares the descriptor made it non-blocking
                poll = select.poll()
                poll.register(self.fd, select.POLLOUT)
                poll.poll()
