"""The processes of a local run. They are forked, so they have the flow's code, lambdas included, without pickling."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Coroutine
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeAlias

from iceflow.forwarder import serve
from iceflow.model.errors import IceFlowError
from iceflow.node.daemon import Daemon, Launch, tune_interpreter
from iceflow.node.node import Node

_STATUS_SECONDS = 0.2

# A private pipe between a child and its parent. It carries only what is shown: status, and a final error.
Leash: TypeAlias = "Connection[Any, Any]"
Main: TypeAlias = Callable[[Leash], Coroutine[Any, Any, None]]


class Child:
    """A process that runs `main`, and that ends if its parent does. `prepare` runs in it first."""

    def __init__(self, main: Main, prepare: Callable[[], None], on_orphaned: Callable[[], None]) -> None:
        self.leash, theirs = Pipe()
        _flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the child uses none of its parent's threads
            self.pid = os.fork()
        if self.pid == 0:
            self.leash.close()
            _live(main, theirs, prepare, on_orphaned)
        theirs.close()
        self._status: int | None = None

    def signal(self, number: int) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def poll(self, *, wait: bool = False) -> int | None:
        """The exit code, or minus the signal that ended it; None while it runs."""
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the program that runs the flow reaps all children itself
                self._status = -signal.SIGKILL
        return self._status


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _live(main: Main, leash: Leash, prepare: Callable[[], None], on_orphaned: Callable[[], None]) -> NoReturn:
    def orphaned() -> None:
        try:
            on_orphaned()
        finally:
            os._exit(1)

    async def leashed() -> None:
        asyncio.get_running_loop().add_reader(leash.fileno(), orphaned)  # the parent never writes
        await main(leash)

    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        prepare()
        tune_interpreter()
        asyncio.SelectorEventLoop().run_until_complete(leashed())
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)


async def forwarder_main(listener: socket.socket, leash: Leash) -> None:
    await serve([listener])


async def node_main(launch: Launch, leash: Leash) -> None:
    finished = 0

    def tell(node: Node) -> None:
        with contextlib.suppress(OSError):
            leash.send(("status", node.status()))

    def on_news(node: Node) -> None:
        nonlocal finished
        before, finished = finished, sum(instance.record.finished for instance in node.instances.values())
        if finished != before:
            tell(node)

    async def keep_telling() -> None:
        while True:
            await asyncio.sleep(_STATUS_SECONDS)
            if daemon.node is not None:
                tell(daemon.node)

    daemon = Daemon(launch, on_news)
    telling = asyncio.create_task(keep_telling())
    try:
        await daemon.run()
    except IceFlowError as error:
        leash.send(("error", (error, _pickled(error.__cause__))))
    finally:
        telling.cancel()
        if daemon.node is not None:
            tell(daemon.node)


def _pickled(cause: BaseException | None) -> bytes | None:
    """The user's exception, or one that reads the same if it cannot be rebuilt in the parent."""
    if cause is None:
        return None
    try:
        pickled = pickle.dumps(cause)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(cause).__name__}: {cause}"))
    return pickled
