"""Reading a pipe exactly once. Its bytes are kept on disk until the records that were made of them are committed."""

import errno
import os
import select
import stat
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from iceflow.codec.records import pack, unpack
from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.paths import os_errors_explained
from iceflow.model.errors import InputError
from iceflow.runtime.actors.actor import Context
from iceflow.store import disk

HEAD_BYTES = 4096

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_COMPARING = "being compared: "


class StreamDigest(NamedTuple):
    """Identifies the first `size` bytes of a stream by their checksum and the first `HEAD_BYTES` of them."""

    size: int = 0
    checksum: int = 0
    head: bytes = b""

    def extended(self, block: bytes) -> "StreamDigest":
        head = self.head + block[: HEAD_BYTES - len(self.head)]
        return StreamDigest(self.size + len(block), zlib.crc32(block, self.checksum), head)


class ReplayCheck:
    """Checks the new pipe of a resumed run against what was read from the old pipe.

    - Bounded input must be sent again from its start. The part that was read before is compared and skipped.
    - A `live` feed must continue, so it is refused if it begins as the old one did.
    - Input that had `ended` may be sent again or be empty.

    `old` is None if there is no digest of the old pipe.
    """

    def __init__(self, name: str, old: StreamDigest | None, *, live: bool, ended: bool) -> None:
        self._name = name
        self._old = old
        self._new = StreamDigest()
        self._live = live and not ended
        self._ended = ended

    def check(self, read: Callable[[int], bytes | None]) -> bytes | None:
        """Compare what `read` has ready. Return None while undecided, and then the bytes read that are new input."""
        if self._old is None:
            if self._live or self._ended:
                return b""
            raise self._refusal("cannot be compared with it")
        wanted = len(self._old.head) if self._live else self._old.size + self._ended  # one more byte shows the end
        block = read(min(BLOCK_BYTES, wanted - self._new.size))
        self._new = self._new.extended(block or b"")
        if self._live:
            if block is None or not self._old.head.startswith(self._new.head):
                return self._new.head
            if self._new.size == wanted:
                raise InputError(
                    f"{self._name} is a new pipe that begins as the interrupted run's did, so its lines might be "
                    f"counted twice; send only what is new, or start again with an empty state directory"
                )
            return None
        if block is not None and self._new.size < wanted and self._old.head.startswith(self._new.head):
            return None
        if self._new == self._old or (self._ended and not self._new.size):
            return b""
        raise self._refusal(f"does not repeat the {self._old.size} bytes that were read from that")

    def _refusal(self, fault: str) -> InputError:
        return InputError(
            f"{self._name} is another pipe than the interrupted run's, and {fault}; send the same input again from "
            f"its start, or start again with an empty state directory (and with follow=True, if it is a live feed)"
        )


class PipeInput:
    """The blocks of a pipe, socket or terminal. They cannot be read again after a crash."""

    def __init__(self, name: str, fd: int) -> None:
        self._name = name
        self._fd = fd
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether `read` has bytes or the end to give."""
        return bool(self._poll.poll(seconds * 1000))

    def read(self) -> bytes | None:
        return self._take(BLOCK_BYTES)

    def sync(self) -> None:
        """Make all that was read durable."""

    def trim(self, offset: int) -> None:
        """Discard the bytes before `offset`, whose records have been committed."""

    def close(self) -> None:
        os.close(self._fd)

    def _take(self, most: int) -> bytes | None:
        try:
            return (os.read(self._fd, most) or None) if self._poll.poll(0) else b""
        except BlockingIOError:
            return b""


class Spool(PipeInput):
    """A pipe whose bytes are moved to files before they are parsed, so that a restart can read again from `offset`.

    Each file is named by the offset of its first byte. The files follow each other without a gap, and the last is being
    written. On Linux, `splice` moves bytes in one step, so each byte is in the pipe or in a file whenever the process
    dies. The spool holds what was read and not yet trimmed, and at most two blocks more.

    Three more files describe the stream: `origin` identifies the pipe, `trimmed` is a digest of the deleted bytes, and
    `ended` exists once the pipe has ended. A restart that finds another pipe checks it with a `ReplayCheck`. A named
    pipe has the same inode for every command, so `opening` is a token that differs each time it is opened.
    """

    def __init__(self, name: str, fd: int, offset: int, context: Context, *, follow: bool, opening: str) -> None:
        super().__init__(name, fd)
        assert context.directory is not None
        directory = self._directory = context.directory / "spool-v1"
        self._activity = f"keep {name} in {directory}"  # for error messages
        self._durable = context.durable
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
        self._replay_check = None
        if self._is_another_stream():
            live = follow or os.isatty(fd)
            self._replay_check = ReplayCheck(name, self._digest_up_to(self._end), live=live, ended=self._ended)
        self._note_origin(_COMPARING + self._origin if self._replay_check else self._origin)
        if self._durable:
            disk.flush(directory)
            disk.flush(directory.parent)

    def wait(self, seconds: float) -> bool:
        is_spooled = self._replay_check is None and (self._ended or self._offset < self._end)
        return is_spooled or super().wait(seconds)

    def read(self) -> bytes | None:
        if self._replay_check is not None:
            if (taken := self._replay_check.check(self._take)) is None:
                return b""
            with os_errors_explained(self._activity):
                self._end += self._write(taken)
                self._note_origin(self._origin)
            self._replay_check = None
        if self._offset == self._end and not self._ended:
            with os_errors_explained(self._activity):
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
            with os_errors_explained(self._activity):
                os.fsync(self._last)

    def trim(self, offset: int) -> None:
        kept = max(start for start in self._starts if start <= max(offset, self._starts[0]))
        with os_errors_explained(self._activity):
            if kept > self._starts[0] and (digest := self._digest_up_to(kept)) is not None:
                disk.replace_file(self._directory / "trimmed", pack(tuple(digest)), durable=self._durable)
            while self._starts[0] < kept:
                self._file(self._starts.pop(0)).unlink()

    def close(self) -> None:
        os.close(self._last)
        super().close()

    def _pull(self) -> None:
        """Move up to a block from the pipe into the last file, and record the end of the pipe if it has come."""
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
                if error.errno not in (errno.EINVAL, errno.ENOSYS):  # these two mean that the file system cannot splice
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
        if before == _COMPARING + self._origin:
            os.close(self._last)
            raise InputError(
                f"the node stopped while it compared {self._name} with the earlier pipe; run the command again"
            )
        if self._ended and os.isatty(self._fd):
            return False
        # Only the fields that both origins have are compared. That of an ended pipe has no `opening`.
        return any(old != new for old, new in zip(before.split(), self._origin.split(), strict=False))

    def _note_origin(self, origin: str) -> None:
        disk.replace_file(self._directory / "origin", origin.encode(), durable=self._durable)

    def _digest_up_to(self, size: int) -> StreamDigest | None:
        """Return the digest of the first `size` bytes, where a file ends. Return None if `trimmed` is missing."""
        note = self._directory / "trimmed"
        digest = StreamDigest(*unpack(note.read_bytes())) if note.exists() else StreamDigest()
        for start in self._starts:
            if start == digest.size < size:
                digest = digest.extended(self._file(start).read_bytes())
        return digest if digest.size == size else None

    def _file(self, start: int) -> Path:
        return self._directory / f"{start:020}"

    def _damaged(self) -> InputError:
        return InputError(
            f"the part of {self._name} that was kept in {self._directory} is missing; "
            f"start again with an empty state directory"
        )


def _origin_of(fd: int, opening: str) -> str:
    """Return text that identifies a pipe. It includes the boot id, because a reboot reuses the inodes of pipes."""
    status = os.fstat(fd)
    boot = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else "-"
    return f"{status.st_dev} {status.st_ino} {boot} {opening}"
