"""Inspecting this process's threads through /proc, to find native thread pools and deadlocks. Linux only."""

import contextlib
import os
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from types import FrameType

from iceflow.local.script.heap import package_of

# No code in a fork waits for these threads: an allocator's housekeeping, and a notebook's connection to its server.
_HARMLESS = ("jemalloc_bg", "ZMQbg/")
_FUTEX_CALLS = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "armv7l": "240", "ppc64le": "221", "s390x": "238"}
_FUTEX_PRIVATE = 128
_DEADLOCK_SECONDS = 5.0


def has_native_pool() -> bool:
    """Return whether a native library, such as Polars or OpenMP, runs threads that it would lack in a fork."""
    before = _native_threads()
    if not before:
        return False
    # A library that is prepared for forks, such as NumPy's OpenBLAS, ends its threads at one. So try a fork.
    with contextlib.suppress(OSError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's warning about forks and threads
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    return bool(before & _native_threads())


class DeadlockWatch:
    """Finds users' code that waits, with no timeout, for a thread that does not exist in this process.

    It reports a deadlock when every thread outside IceFlow's own code has been in one such wait for several seconds.
    """

    def __init__(self) -> None:
        self._waits: dict[int, str] = {}
        self._since = time.monotonic()

    def look(self) -> str | None:
        """Return the name and the stack of a deadlocked thread, if any. Call it regularly from the event loop."""
        frames, in_users_code, in_iceflow = sys._current_frames(), {}, {threading.get_native_id()}
        for thread in threading.enumerate():
            stack = _without_standard_library(frames.get(thread.ident or 0))
            if thread.native_id is None or not stack or not _is_iceflows(stack[0]):
                continue
            if _is_iceflows(stack[-1]):
                in_iceflow.add(thread.native_id)
            else:
                in_users_code[thread.native_id] = (thread.name, [frame for frame in stack if not _is_iceflows(frame)])
        suspects = _tasks() - in_iceflow if in_users_code else ()
        waits = {task: _endless_wait(task) for task in suspects if not _is_harmless(task)}
        all_still_wait = waits and all(waits.values()) and waits == self._waits
        if not all_still_wait:
            self._waits, self._since = waits, time.monotonic()
        if time.monotonic() - self._since < _DEADLOCK_SECONDS:
            return None
        name, stack = next(iter(in_users_code.values()))
        lines = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in stack).format()
        return f"{name}, at\n{''.join(lines).rstrip()}"


def _tasks() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


def _read(task: int, name: str) -> str:
    try:
        return Path(f"/proc/self/task/{task}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _is_harmless(task: int) -> bool:
    return _read(task, "comm").startswith(_HARMLESS)


def _native_threads() -> set[int]:
    known = {os.getpid(), *(thread.native_id for thread in threading.enumerate())}
    return {task for task in _tasks() if task not in known and not _is_harmless(task)}


def _endless_wait(task: int) -> str:
    """Describe the thread's current wait, in text that changes whenever the thread wakes.

    Return "" unless the wait has no timeout, and only another thread of this process can end it.
    """
    call = _read(task, "syscall").split()
    if len(call) < 5 or call[0] != _FUTEX_CALLS.get(os.uname().machine):
        return ""
    operation, timeout = int(call[2], 16), int(call[4], 16)
    if timeout or not operation & _FUTEX_PRIVATE:
        return ""
    return " ".join([*call, *(line for line in _read(task, "status").splitlines() if "ctxt_switches" in line)])


def _without_standard_library(innermost: FrameType | None) -> list[FrameType]:
    """Return a thread's frames, outermost first, without those of the standard library."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    return [f for f in reversed(frames) if package_of(f.f_globals.get("__name__")) not in sys.stdlib_module_names]


def _is_iceflows(frame: FrameType) -> bool:
    return package_of(frame.f_globals.get("__name__")) == "iceflow"
