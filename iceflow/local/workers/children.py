"""The processes of a local run. Each starts as a fork, so it has the flow's code and data without pickling."""

import asyncio
import contextlib
import ctypes
import os
import selectors
import signal
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Coroutine, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

from iceflow.local.script.open_files import flush_standard_streams
from iceflow.model.errors import IceFlowError
from iceflow.model.printable import harmless_message
from iceflow.node.daemon import tune_interpreter

# A private pipe between a child and its parent. It carries status, a final error, and what users' code writes.
Leash: TypeAlias = "Connection[Any, Any]"


class Role(NamedTuple):
    """What a child does: `main` runs on an event loop, after `begin` and before `end`."""

    main: Callable[[Leash], Coroutine[Any, Any, None]]
    begin: Callable[[Leash], None] = lambda leash: None
    end: Callable[[], None] = lambda: None


_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_PR_SET_PDEATHSIG = 1
_SWEEP = """
import shutil, sys, time
for pause in (0.05, 0):  # twice, for what a dying node still made
    for path in sys.argv[1:]:
        shutil.rmtree(path, ignore_errors=True)
    time.sleep(pause)
"""

# No thread forks while another holds this: a child would inherit that one's work half done, such as SQLite's locks.
no_forks = threading.RLock()

# Each end of a leash is open in one process only, so that its closing means that process's death. No fork keeps one:
# not a sibling, not another thread's run, and not a process that the user's code makes.
_leashes: "weakref.WeakSet[Leash]" = weakref.WeakSet()


def _after_fork() -> None:
    no_forks.release()
    for leash in list(_leashes):
        leash.close()


os.register_at_fork(before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=_after_fork)


class Child:
    """A process that plays `role`. If its parent dies it ends, and removes the directories in `scratch`."""

    def __init__(self, role: Role, scratch: Sequence[Path]) -> None:
        self._role = role
        self._scratch = scratch
        self._pid = 0
        self._status: int | None = 0
        with no_forks:
            self.leash, self._theirs = Pipe()
            _leashes.update((self.leash, self._theirs))

    def start(self, prepare: Callable[[], None]) -> None:
        """`prepare` runs in the process first. Signals wait until both sides know which they are."""
        flush_standard_streams()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
        try:
            with no_forks, warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # the child uses none of its parent's threads
                _leashes.discard(self._theirs)
                self._pid, self._status = os.fork(), None
                if self._pid:
                    self._theirs.close()
            if not self._pid:
                live(self._role, self._theirs, self._scratch, prepare)
        except OSError as error:
            raise IceFlowError(f"cannot start another process: {error.strerror}; use fewer workers") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def let_go(self) -> None:
        with no_forks:
            self.leash.close()

    def signal(self, number: int) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def poll(self, *, wait: bool = False) -> int | None:
        """The exit code, or minus the signal that ended it; None while it runs."""
        if self._status is None:
            try:
                pid, status = os.waitpid(self._pid, 0 if wait else os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the program that runs the flow reaps all children itself
                self._status = -signal.SIGKILL
        return self._status


def die_with_parent() -> None:
    """On Linux. Unlike the leash, this also ends a process that is stuck in native code; but it sweeps nothing up."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def unshared_loop() -> asyncio.AbstractEventLoop:
    """An event loop whose sockets and signals no fork of this process keeps, such as a user's `multiprocessing.Pool`.

    Otherwise a fork that outlives its node holds the node's face open, and the forwarder goes on sending Interests
    there; and a SIGTERM for the fork stops the node instead.
    """
    selector, inherited = selectors.DefaultSelector(), True

    def detach() -> None:
        nonlocal inherited
        if inherited:
            inherited = False
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            nothing, watched = os.open(os.devnull, os.O_RDWR), {key.fd for key in (selector.get_map() or {}).values()}
            for fd in watched - {nothing}:  # their numbers stay taken, since objects still refer to them
                os.dup2(nothing, fd, inheritable=False)

    os.register_at_fork(after_in_child=detach)
    return asyncio.SelectorEventLoop(selector)


def live(role: Role, leash: Leash, scratch: Sequence[Path], prepare: Callable[[], None] = lambda: None) -> NoReturn:
    """The whole life of a child, which begins with the signals that could end it blocked."""

    def orphaned() -> None:
        """A new program ends all threads at once. So the last child to get here sweeps up after every writer."""
        try:
            os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _SWEEP, *map(str, scratch)])
        finally:
            os._exit(1)

    async def leashed() -> None:
        asyncio.get_running_loop().add_reader(leash.fileno(), orphaned)  # the parent never writes
        await role.main(leash)

    code, parent = 1, os.getppid()
    try:
        _leashes.add(leash)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                # The parent decides what these do. Ignoring them would be inherited by the user's subprocesses.
                signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        prepare()
        role.begin(leash)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
        tune_interpreter()
        loop = unshared_loop()  # it is kept, and with it the handler that lets SIGTERM spare the exit handlers
        loop.run_until_complete(leashed())
        role.end()
        code = 0
    except BaseException:
        print(harmless_message(traceback.format_exc().rstrip()), file=sys.stderr)
    finally:
        flush_standard_streams()
        if os.getppid() != parent:
            orphaned()
        os._exit(code)
