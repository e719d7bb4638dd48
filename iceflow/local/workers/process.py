"""What a worker process of a local run does, and what it tells the script that started it."""

import asyncio
import contextlib
import logging
import os
import pickle
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from iceflow.local.script import exiting
from iceflow.local.script.open_files import flush_standard_streams, mark_closed_standard_output
from iceflow.local.script.random_generators import NodeGenerators
from iceflow.local.workers.children import Leash
from iceflow.local.workers.threads import DeadlockWatch
from iceflow.model.errors import FlowError, IceFlowError
from iceflow.model.secrets.redaction import redact_quoted
from iceflow.node.daemon import Daemon, Launch
from iceflow.node.node import Node
from iceflow.runtime.actors.failure import headline

Message: TypeAlias = Literal["status", "error", "write", "log", "unloadable", "ended"]

START_IN_WORKER = "Start the thread, or make the object that has it, in the step or in an actor's on_start"

_STATUS_SECONDS = 0.2


class Uplink:
    """A worker's end of its leash, for all its threads. What is sent when the script has gone is dropped."""

    def __init__(self, leash: Leash) -> None:
        self._leash = leash
        self._lock = threading.RLock()

    def send(self, kind: Message, content: Any) -> None:
        if not self._leash.closed:  # it is in a process that users' code has forked
            with self._lock, contextlib.suppress(OSError):
                self._leash.send((kind, content))

    def send_error(self, error: IceFlowError) -> None:
        cause, pickled, likeness = error.__cause__, None, ""
        if cause is not None:
            likeness = redact_quoted(headline(cause))
            with contextlib.suppress(Exception):
                if likeness != headline(cause):  # the script's traceback would show the secret
                    cause.args = tuple(redact_quoted(part) if type(part) is str else part for part in cause.args)
                if likeness == headline(cause):
                    pickled = pickle.dumps(cause)
        self.send("error", (error, pickled, likeness))

    def relay(self, index: int, data: str | bytes) -> None:
        self.send("write", (index, data))


def rebuilt_error(error: IceFlowError, pickled: bytes | None, likeness: str) -> IceFlowError:
    """The cause is the user's exception, or one that reads the same if that cannot be rebuilt in this process."""
    if likeness:
        try:
            error.__cause__ = pickle.loads(pickled or b"")
        except Exception:
            error.__cause__ = RuntimeError(likeness)
    return error


class LogRelay(logging.Handler):
    """Passes records to the script's own handlers."""

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self._uplink = uplink

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # which fills in the message, and the text of the traceback
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            plain = (str, int, float, bool, type(None))
            self._uplink.send("log", {key: v if type(v) in plain else str(v) for key, v in fields.items()})
        except Exception:
            self.handleError(record)


class WorkerProcess:
    """Runs one node.

    `lost_threads` is given if this process lacks threads that the script has. It is the advice for code that waits
    for one of them.
    """

    def __init__(
        self,
        launch: Launch,
        uplink: Uplink,
        draws: NodeGenerators,
        files: Sequence[Any] = (),
        lost_threads: str | None = None,
    ) -> None:
        self._launch = replace(launch, settings=replace(launch.settings, pid=os.getpid()), on_starting=draws.begin)
        self._uplink = uplink
        self._draws = draws
        self._files = files
        self._lost_threads = lost_threads
        self._finished = 0

    async def run(self) -> None:
        mark_closed_standard_output()
        daemon = Daemon(self._launch, self._on_news)
        telling = asyncio.create_task(self._keep_telling(daemon))
        try:
            await daemon.run()
        except IceFlowError as error:
            self._uplink.send_error(error)
        finally:
            telling.cancel()
            if daemon.node is not None:
                self._tell(daemon.node)

    def end(self) -> None:
        try:
            exiting.finish(self._files)
        except FlowError as error:
            self._uplink.send_error(error)
        flush_standard_streams()
        self._uplink.send("ended", self._draws.advanced())

    def _tell(self, node: Node) -> None:
        status, membership = node.status() | {"observed": node.observed}, node.membership
        if membership is not None:
            status |= {"plan": membership.plan, "drained": membership.drained, "founder": membership.coordinator_node}
        self._uplink.send("status", status)

    def _on_news(self, node: Node) -> None:
        before, self._finished = self._finished, sum(one.checkpoint.finished for one in node.instances.values())
        if self._finished != before:
            self._tell(node)

    async def _keep_telling(self, daemon: Daemon) -> None:
        watch = DeadlockWatch()
        while True:
            await asyncio.sleep(_STATUS_SECONDS)
            if daemon.node is not None:
                self._tell(daemon.node)
            if self._lost_threads is not None and (place := watch.look()):
                self._uplink.send_error(
                    FlowError(
                        f"the flow's code waits for a thread that runs only in the script; a worker is another "
                        f"process. {self._lost_threads}. It waits in {place}"
                    )
                )
