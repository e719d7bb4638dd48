"""Opening a state directory: checking that it is IceFlow's and of a known format, making it private, and locking it."""

import contextlib
import fcntl
import os
import re
import stat
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from iceflow.model.errors import ConfigError, StoreError
from iceflow.store import disk
from iceflow.store.disk import refuse_network_file_system

FORMAT_VERSION = 2

_FORMAT = "iceflow-format"  # this file holds the number of the directory's format
_LOCK = "iceflow-lock"  # this file holds the pid of the process that has locked it
_CONVERTING = "iceflow-converting"  # this file exists from the start of a conversion to its end
_NO_CONTENT = {f"{_FORMAT}.new", _LOCK, "lost+found"}  # left by a crash during creation, or by mkfs
_LOCK_RETRY_SECONDS = 0.1  # longer than `is_in_use` holds the lock
_OTHER_USERS = stat.S_IRWXG | stat.S_IRWXO


class StateDirectory:
    """A state directory, created if need be, and locked until `close` or the death of the process.

    A process that this one starts or forks does not share the lock, so it cannot keep it by outliving this one.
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
            with self._explaining_errors():
                disk.make_directories(self.path, durable=durable)
                read_format(self.path)  # before the lock file is made, which a stranger's directory must not get
                close_to_others(self.path)
                self._take_lock()
                if (version := read_format(self.path)) is None:
                    self._write_format(durable)
                is_old = version not in (None, FORMAT_VERSION)
                self.needs_conversion = is_old or (self.path / _CONVERTING).exists()
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def converting(self, private: Iterable[str]) -> Iterator[None]:
        """Enclose the conversion of this directory to today's format. Earlier releases refuse it from the start on.

        Unless the block ends well, `needs_conversion` is still true at the next opening. `private` names the files and
        directories in this one that must be closed to other users.
        """
        with self._explaining_errors():
            disk.create_file(self.path / _CONVERTING)
            disk.flush(self.path)
            self._write_format(durable=True)
            for name in (_FORMAT, _LOCK, *private):
                _make_private(self.path / name)
            yield
            (self.path / _CONVERTING).unlink()
        self.needs_conversion = False

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise disk.unusable(self.path, error) from None

    def _take_lock(self) -> None:
        self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        if not try_lock(self._lock, fcntl.LOCK_EX):
            time.sleep(_LOCK_RETRY_SECONDS)
        if not try_lock(self._lock, fcntl.LOCK_EX):
            pid = os.pread(self._lock, 32, 0).strip()
            holder = f"pid {int(pid)}" if pid.isdigit() else "another process"
            raise StoreError(
                f"state directory {self.path} is in use by {holder}; stop that process, or use another directory"
            )
        os.pwrite(self._lock, b"%-15d\n" % os.getpid(), 0)

    def _write_format(self, durable: bool) -> None:
        disk.replace_file(self.path / _FORMAT, b"%d\n" % FORMAT_VERSION, durable=durable)


def read_format(path: Path) -> int | None:
    """Return None if the directory is empty, and raise if it holds anything that this release cannot read."""
    try:
        names = set(os.listdir(path))
        content = (path / _FORMAT).read_bytes() if _FORMAT in names else None
    except OSError as error:
        raise disk.unusable(path, error) from None
    if content is None:
        if others := names - _NO_CONTENT:
            raise StoreError(
                f"{path} is not an IceFlow state directory, and is not empty (it holds {min(others)!r}); "
                f"use a new or empty directory"
            )
        return None
    if not (found := re.fullmatch(rb"([1-9]\d{0,8})\s*", content)):
        raise disk.damaged(path, f"its file {_FORMAT} holds no version number")
    if int(found[1]) > FORMAT_VERSION:
        raise disk.too_new(path, int(found[1]), FORMAT_VERSION)
    return int(found[1])


def is_in_use(path: Path) -> bool:
    """Return whether some process has this state directory open, without changing anything in it."""
    try:
        with open(path / _LOCK, "rb") as lock:
            return not try_lock(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise disk.unusable(path, error) from None


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def close_to_others(directory: Path) -> None:
    """Make a directory private, unless it has other uses. What it holds is then private because each file is."""
    if not _has_other_uses(directory):
        _make_private(directory.resolve())


def _has_other_uses(directory: Path) -> bool:
    """Whether the directory belongs to another user, is sticky like /tmp, or is the working directory."""
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        return True
    try:
        return os.path.samestat(status, os.stat(os.curdir))
    except PermissionError:  # a service may be started in a directory that its user cannot enter
        return False


def _make_private(path: Path) -> None:
    """Take away all permissions of other users, unless `path` is missing or is a symbolic link."""
    with contextlib.suppress(FileNotFoundError, PermissionError):  # FAT and the like have one mode for all files
        mode = path.lstat().st_mode
        if mode & _OTHER_USERS and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(mode) & ~_OTHER_USERS)


_opened: "weakref.WeakSet[StateDirectory]" = weakref.WeakSet()


def _close_all() -> None:
    for directory in list(_opened):
        directory.close()


os.register_at_fork(after_in_child=_close_all)
