"""Input that can be read only once, such as a pipe, kept on disk until what was made of it is committed."""

import errno
import os
import select
import stat
from pathlib import Path

from iceflow.codec.records import pack, unpack
from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.paths import explained
from iceflow.io.files.reading.repetition import Repetition, Summary
from iceflow.model.errors import InputError
from iceflow.store import disk

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_UNFINISHED = "being compared: "


class Stream:
    """A pipe, socket or terminal, read as it comes. What was read is gone."""

    def __init__(self, name: str, fd: int) -> None:
        self._name = name
        self._fd = fd
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Whether there are bytes, or the end, to read."""
        return bool(self._poll.poll(seconds * 1000))

    def read(self) -> bytes | None:
        return self._take(BLOCK_BYTES)

    def sync(self) -> None:
        """Make all that was read safe."""

    def trim(self, offset: int) -> None:
        """Nothing before `offset` will be needed again."""

    def close(self) -> None:
        os.close(self._fd)

    def _take(self, most: int) -> bytes | None:
        try:
            return (os.read(self._fd, most) or None) if self._poll.poll(0) else b""
        except BlockingIOError:
            return b""


class Spool(Stream):
    """A stream whose bytes are moved to files before they are looked at, so that reading can start at `offset`.

    The files are named by the offset of their first byte and follow each other without a gap; the last is being
    written. From a pipe the kernel moves bytes in one step, so each is in the pipe or in a file whenever the process
    dies. The spool holds what was read and not trimmed, and at most two blocks more.

    A stream that is not the one of the last start is first compared with that one: see `Repetition`. A named pipe
    looks the same to every command, so `opening` tells apart the times that it was opened.
    """

    def __init__(
        self, name: str, fd: int, offset: int, directory: Path, *, durable: bool, live: bool, opening: str
    ) -> None:
        super().__init__(name, fd)
        self._directory = directory
        self._durable = durable
        self._offset = offset
        self._splices = hasattr(os, "splice") and stat.S_ISFIFO(os.fstat(fd).st_mode)
        self._ended = (directory / "ended").exists()
        disk.make_directories(directory, durable=False)
        self._starts = sorted(int(file.name) for file in directory.glob("[0-9]*")) or [0]
        self._last = os.open(self._file(self._starts[-1]), os.O_RDWR | os.O_CREAT, 0o600)
        self._end = self._starts[-1] + os.fstat(self._last).st_size
        if not self._starts[0] <= offset <= self._end:
            os.close(self._last)
            raise self._damaged()
        self._origin = _origin_of(fd, "" if self._ended else opening)
        self._repetition = None
        if self._is_another_stream():
            self._repetition = Repetition(name, self._summary(self._end), live=live, ended=self._ended)
        self._note_origin(_UNFINISHED + self._origin if self._repetition else self._origin)
        if durable:
            disk.flush(directory)
            disk.flush(directory.parent)

    def wait(self, seconds: float) -> bool:
        if self._repetition is not None:
            return super().wait(seconds)
        return self._ended or self._offset < self._end or super().wait(seconds)

    def read(self) -> bytes | None:
        if self._repetition is not None:
            if (taken := self._repetition.check(self._take)) is None:
                return b""
            with explained(f"keep {self._name} in {self._directory}"):
                self._end += self._write(taken)
                self._note_origin(self._origin)
            self._repetition = None
        if self._offset == self._end and not self._ended:
            with explained(f"keep {self._name} in {self._directory}"):
                self._pull()
        if self._offset == self._end:
            return None if self._ended else b""
        start = max(start for start in self._starts if start <= self._offset)
        with self._file(start).open("rb", buffering=0) as file:
            block = os.pread(file.fileno(), min(BLOCK_BYTES, self._end - self._offset), self._offset - start)
        if not block:
            raise self._damaged()
        self._offset += len(block)
        return block

    def sync(self) -> None:
        if self._durable:
            with explained(f"keep {self._name} in {self._directory}"):
                os.fsync(self._last)

    def trim(self, offset: int) -> None:
        kept = max(start for start in self._starts if start <= max(offset, self._starts[0]))
        with explained(f"keep {self._name} in {self._directory}"):
            if kept > self._starts[0] and (summary := self._summary(kept)) is not None:
                disk.replace_file(self._directory / "trimmed", pack(tuple(summary)), durable=self._durable)
            while self._starts[0] < kept:
                self._file(self._starts.pop(0)).unlink()

    def close(self) -> None:
        os.close(self._last)
        super().close()

    def _pull(self) -> None:
        if self._end - self._starts[-1] >= BLOCK_BYTES:
            self._start_file()
        while (room := BLOCK_BYTES - (self._end - self._offset)) and super().wait(0):
            try:
                moved = self._move(room)
            except BlockingIOError:
                return
            self._end += moved
            if not moved:
                self._start_file()
                disk.create_file(self._directory / "ended")
                self._ended = True
                return

    def _move(self, most: int) -> int:
        at = self._end - self._starts[-1]
        if self._splices:
            try:
                return os.splice(self._fd, self._last, most, offset_dst=at)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS):  # which say that this file system cannot
                    raise
                self._splices = False
        return self._write(os.read(self._fd, most))

    def _write(self, block: bytes) -> int:
        at, written = self._end - self._starts[-1], 0
        while written < len(block):
            written += os.pwrite(self._last, block[written:], at + written)
        return written

    def _start_file(self) -> None:
        if self._end > self._starts[-1]:
            self.sync()
            fd = os.open(self._file(self._end), os.O_RDWR | os.O_CREAT, 0o600)
            os.close(self._last)
            self._last = fd
            self._starts.append(self._end)
            if self._durable:
                disk.flush(self._directory)

    def _is_another_stream(self) -> bool:
        note = self._directory / "origin"
        before = note.read_text() if self._end and note.exists() else ""
        if before == _UNFINISHED + self._origin:
            os.close(self._last)
            raise InputError(
                f"the node stopped while it compared {self._name} with the earlier pipe; run the command again"
            )
        if self._ended and os.isatty(self._fd):
            return False
        # Only what both notes say is compared: an older IceFlow wrote less, and an ended pipe's opening is left out.
        return any(old != new for old, new in zip(before.split(), self._origin.split(), strict=False))

    def _note_origin(self, origin: str) -> None:
        disk.replace_file(self._directory / "origin", origin.encode(), durable=self._durable)

    def _summary(self, size: int) -> Summary | None:
        """Of the stream up to `size`, where a file ends. None if an older IceFlow has trimmed it and kept none."""
        note = self._directory / "trimmed"
        summary = Summary(*unpack(note.read_bytes())) if note.exists() else Summary()
        for start in self._starts:
            if start == summary.size < size:
                summary = summary.extended(self._file(start).read_bytes())
        return summary if summary.size == size else None

    def _file(self, start: int) -> Path:
        return self._directory / f"{start:020}"

    def _damaged(self) -> InputError:
        return InputError(
            f"the part of {self._name} that was kept in {self._directory} is missing; "
            f"start again with an empty state directory"
        )


def _origin_of(fd: int, opening: str) -> str:
    """What identifies a stream. Inodes of pipes are used again after the host has restarted."""
    status = os.fstat(fd)
    boot = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else "-"
    return f"{status.st_dev} {status.st_ino} {boot} {opening}"
