"""A node's state directory: ours, private, of a format that we know, and used by one process at a time."""

import fcntl
import os
import re
import time
import weakref
from pathlib import Path
from typing import Self

from iceflow.model.errors import ConfigError, StoreError
from iceflow.store import disk
from iceflow.store.mounts import refuse_network_file_system
from iceflow.store.privacy import make_private

FORMAT_VERSION = 2

_FORMAT, _LOCK = "iceflow-format", "iceflow-lock"
_NO_CONTENT = {f"{_FORMAT}.new", _LOCK, "lost+found"}  # left by a crash during creation, or by mkfs
_GLANCE_SECONDS = 0.1  # longer than `is_in_use` holds the lock


class StateDirectory:
    """Creates the directory if need be and holds its lock until `close` or the death of the process.

    No process that this one starts or forks shares the lock, so none can keep it by outliving this one.
    """

    def __init__(self, path: Path | str, *, durable: bool = True) -> None:
        self.path = Path(path)
        self._lock: int | None = None
        _opened.add(self)
        for place in (self.path, *self.path.parents):
            if os.path.exists(place) and not os.path.isdir(place):
                raise ConfigError(f"{place} is a file, not a directory; keep the state in a new or empty directory")
        refuse_network_file_system(self.path)
        try:
            disk.make_directories(self.path, durable=durable)
            self._check_format()  # before the lock file is made, so that nothing is left in a stranger's directory
            make_private(self.path)
            self._take_lock()
            if not self._check_format():
                disk.replace_file(self.path / _FORMAT, b"%d\n" % FORMAT_VERSION, durable=durable)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise disk.unusable(self.path, error) from None
            raise

    def mark_as_current(self) -> None:
        """Call this before writing to a directory of an earlier format, so that earlier releases then refuse it."""
        version = b"%d\n" % FORMAT_VERSION
        try:
            if (self.path / _FORMAT).read_bytes() != version:
                disk.replace_file(self.path / _FORMAT, version, durable=True)
        except OSError as error:
            raise disk.unusable(self.path, error) from None

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take_lock(self) -> None:
        self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        if not _locks(self._lock, fcntl.LOCK_EX):
            time.sleep(_GLANCE_SECONDS)
        if not _locks(self._lock, fcntl.LOCK_EX):
            pid = os.pread(self._lock, 32, 0).strip()
            holder = f"pid {int(pid)}" if pid.isdigit() else "another process"
            raise StoreError(
                f"state directory {self.path} is in use by {holder}; stop that process, or use another directory"
            )
        os.pwrite(self._lock, b"%-15d\n" % os.getpid(), 0)

    def _check_format(self) -> bool:
        """Whether the directory is already ours; False if it is empty."""
        names = set(os.listdir(self.path))
        if _FORMAT not in names:
            if others := names - _NO_CONTENT:
                raise StoreError(
                    f"{self.path} is not an IceFlow state directory, and is not empty (it holds {min(others)!r}); "
                    f"use a new or empty directory"
                )
            return False
        found = re.fullmatch(rb"([1-9]\d{0,8})\s*", (self.path / _FORMAT).read_bytes())
        if not found:
            raise disk.damaged(self.path, f"its file {_FORMAT} holds no version number")
        if int(found[1]) > FORMAT_VERSION:
            raise disk.too_new(self.path, int(found[1]), FORMAT_VERSION)
        return True


def is_in_use(path: Path) -> bool:
    """Whether some process has this state directory open. It changes nothing there."""
    try:
        with open(path / _LOCK, "rb") as lock:
            return not _locks(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise disk.unusable(path, error) from None


def _locks(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


_opened: "weakref.WeakSet[StateDirectory]" = weakref.WeakSet()


def _close_all() -> None:
    for directory in list(_opened):
        directory.close()


os.register_at_fork(after_in_child=_close_all)
