"""What one simulated process has in place of an event loop, threads and files."""

import fcntl

from iceflow.io.files.writing import file_locks
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch
from iceflow.testing.clock import ProcessClock
from iceflow.testing.worker import Killed, VirtualWorker

__all__ = ["Killed", "OpenStore", "ProcessClock", "SimWorker", "Violation", "copy_of", "release_file_locks"]


class Violation(AssertionError):
    """An invariant does not hold."""


class SimWorker(VirtualWorker):
    fatal = (Violation, KeyboardInterrupt)


class OpenStore:
    """A process's handle on a `MemoryStore` that outlives it. `commit` does the committing, and may kill."""

    def __init__(self, disk, commit):
        self.get, self.scan, self.close = disk.get, disk.scan, disk.close
        self.commit = commit


def copy_of(disk):
    """A backup of a store."""
    batch, backup = WriteBatch(), MemoryStore()
    for key, value in disk.scan(b""):
        batch.put(key, value)
    backup.commit(batch)
    return backup


def release_file_locks():
    """A kernel releases a killed process's locks. Here all processes are one, so the living lose theirs too."""
    for file in list(file_locks._open_files):
        if file.close.alive:
            fcntl.flock(file.fd, fcntl.LOCK_UN)
