"""Locks that keep the writers of one file apart. The kernel releases them when their process dies."""

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator

from iceflow.model.errors import ConfigError

_PATIENCE_SECONDS = 1.0  # how long to wait for a writer that is just ending, or for another run's `check`

_open_files: "weakref.WeakSet[LockedFile]" = weakref.WeakSet()
_thread_lock = threading.Lock()


class LockedFile:
    """An open file that no other sink, in any process, can have open at the same time."""

    def __init__(self, path: str, flags: int, name: str = "") -> None:
        """`name` is the output that a message speaks of, if that is not `path`."""
        self.fd = os.open(path, flags, 0o666)
        self.close = weakref.finalize(self, os.close, self.fd)
        _open_files.add(self)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._lock():
            if time.monotonic() > deadline:
                self.close()
                message = f"another run is writing {name or path}; stop that run, or write to another file"
                raise ConfigError(message) from BlockingIOError()
            time.sleep(0.02)

    def _lock(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # the file system has no locks
            pass
        return True


@contextlib.contextmanager
def blaming_old_owner(name: str, *, taken_over: bool) -> Iterator[None]:
    """Explain a lock that is met right after a takeover. It is most likely that of a node which is only frozen."""
    try:
        yield
    except ConfigError as error:
        if not (taken_over and isinstance(error.__cause__, BlockingIOError)):
            raise
        raise ConfigError(
            f"{name} is still locked, probably by the node that wrote it before the takeover; "
            f"the sink goes on when that node has stopped, so end its process if it hangs"
        ) from None


@contextlib.contextmanager
def shared_file_lock(fd: int) -> Iterator[None]:
    """Exclude other sinks for the length of one change to a file that they share through an inherited descriptor."""
    # Unlike flock, lockf excludes processes that share a descriptor, but it does not exclude threads.
    with _thread_lock:
        with contextlib.suppress(OSError):
            fcntl.lockf(fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(fd, fcntl.LOCK_UN)


def _close_in_child() -> None:
    """Release the locks in a forked child, which may outlive its worker and would lock out the restarted worker."""
    global _thread_lock
    _thread_lock = threading.Lock()
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
