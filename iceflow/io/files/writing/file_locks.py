"""Keeping the writers of a file apart. The kernel drops these locks when their process dies."""

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator

from iceflow.model.errors import ConfigError

_PATIENCE_SECONDS = 1.0  # for a writer that is just ending, or a run that only looks whether the file is free

_open_files: "weakref.WeakSet[LockedFile]" = weakref.WeakSet()
_turns = threading.Lock()


class LockedFile:
    """An open file that no other sink, in any process, can have open at the same time."""

    def __init__(self, path: str, flags: int) -> None:
        self.fd = os.open(path, flags, 0o666)
        self.close = weakref.finalize(self, os.close, self.fd)
        _open_files.add(self)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._lock():
            if time.monotonic() > deadline:
                self.close()
                raise ConfigError(f"another run is writing {path}; stop that run, or write to another file")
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
def taking_turns(fd: int) -> Iterator[None]:
    """Keep other sinks off a file that they share through a descriptor, for the length of one change."""
    with _turns:  # a POSIX lock, unlike flock, tells apart processes that share a descriptor, but not threads
        with contextlib.suppress(OSError):
            fcntl.lockf(fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(fd, fcntl.LOCK_UN)


def _let_go_in_child() -> None:
    """A process that a step forks may outlive its worker, and must not keep the restarted worker from its file."""
    global _turns
    _turns = threading.Lock()
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_let_go_in_child)
