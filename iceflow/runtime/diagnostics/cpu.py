"""The CPU time of an instance's thread, as Linux counts it."""

import os
import threading
import weakref


class ThreadTimes:
    """Of the newest thread of this name. There is none in a simulation."""

    def __init__(self, name: str) -> None:
        thread = next((thread for thread in reversed(threading.enumerate()) if thread.name == name), None)
        self.exists = thread is not None
        self._file: int | None = None
        self._seconds: float | None = None
        if thread is not None:
            try:  # kept open, since each system call waits for the interpreter while a callback computes
                self._file = os.open(f"/proc/self/task/{thread.native_id}/schedstat", os.O_RDONLY)
            except OSError:
                return
            weakref.finalize(self, os.close, self._file)

    def read(self) -> float | None:
        """The seconds for which it has run or waited for a core, so that a crowded host does not pass for I/O.

        Once the thread has ended, the last reading stays.
        """
        if self._file is None:
            return None
        try:
            ran, waited, _ = map(int, os.pread(self._file, 128, 0).split())
        except (OSError, ValueError):
            return self._seconds
        if ran:
            self._seconds = (ran + waited) / 1e9
        return self._seconds
