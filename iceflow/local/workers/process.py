"""A worker process's side of a local run: it runs one node, and keeps the script informed."""

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec.structs import replace

from iceflow.cluster.status import ANSWER_SECONDS
from iceflow.local.script import exiting
from iceflow.local.script.open_files import flush_standard_streams, mark_closed_standard_output
from iceflow.local.script.random_generators import NodeGenerators
from iceflow.local.workers.children import ParentPipe, no_forks
from iceflow.local.workers.sockets import WorkerSockets
from iceflow.local.workers.threads import DeadlockWatch
from iceflow.model.errors import FlowError, IceFlowError
from iceflow.model.secrets.redaction import redact_quoted
from iceflow.net.transport.connections import SocketFace
from iceflow.net.transport.direct import DirectFaces
from iceflow.node.daemon import Daemon, Launch
from iceflow.runtime.actors.failure import headline
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.session import Session

# What a worker sends to the script is a pair of one of these and its content.
Notice: TypeAlias = Literal[
    "status",  # the node's status
    "error",  # the arguments of `rebuilt_error`
    "write",  # the index of one of the script's streams, and what to write to it
    "log",  # the fields of a log record
    "unloadable",  # why a new interpreter could not load the program
    "ended",  # the worker has ended in good order; the states of the random number generators that it used
]

START_IN_WORKER = "Start the thread, or make the object that has it, in the step or in an actor's on_start"

_STATUS_SECONDS = 0.2
_STATUS_SHARE = 0.005  # of the CPU; a node with many streams has a long status, and sends it less often


class ScriptLink:
    """A worker's end of its pipe, which any thread may use. Once the script has gone, what is sent is dropped."""

    def __init__(self, pipe: ParentPipe) -> None:
        self._pipe = pipe
        self._lock = threading.RLock()

    def send(self, kind: Notice, content: Any) -> None:
        if not self._pipe.closed:  # it is closed in a process that users' code has forked
            with self._lock, contextlib.suppress(OSError):
                self._pipe.send((kind, content))

    def send_error(self, error: IceFlowError) -> None:
        """Send an error with its cause. The cause is pickled only if it no longer shows a secret."""
        cause, pickled, summary = error.__cause__, None, ""
        if cause is not None:
            summary = redact_quoted(headline(cause))
            with contextlib.suppress(Exception):
                if summary != headline(cause):  # the script's traceback would show the secret
                    cause.args = tuple(redact_quoted(part) if type(part) is str else part for part in cause.args)
                if summary == headline(cause):
                    pickled = pickle.dumps(cause)
        self.send("error", (error, pickled, summary))

    def relay(self, index: int, data: str | bytes) -> None:
        self.send("write", (index, data))


def rebuilt_error(error: IceFlowError, pickled: bytes | None, summary: str) -> IceFlowError:
    """Attach the cause to a worker's error: the user's exception, or else a `RuntimeError` that reads the same."""
    if summary:
        try:
            error.__cause__ = pickle.loads(pickled or b"")
        except Exception:
            error.__cause__ = RuntimeError(summary)
    return error


class LogRelay(logging.Handler):
    """Passes log records to the script's own handlers."""

    def __init__(self, script: ScriptLink) -> None:
        super().__init__()
        self._script = script

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # which fills in the message, and the text of the traceback
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            plain = (str, int, float, bool, type(None))
            self._script.send("log", {key: v if type(v) in plain else str(v) for key, v in fields.items()})
        except Exception:
            self.handleError(record)


class WorkerProcess(Daemon):
    """A daemon that reports to the script, and leaves it to the script to end the run.

    `files` are those that the worker inherited, and must flush when it ends.

    Give `deadlock_advice` if the script has threads that this process lacks. The worker then watches for code that
    waits for one of those, and fails the run with that advice.
    """

    def __init__(
        self,
        launch: Launch,
        sockets: WorkerSockets | None,
        script: ScriptLink,
        generators: NodeGenerators,
        files: Sequence[Any] = (),
        deadlock_advice: str | None = None,
    ) -> None:
        settings = replace(launch.settings, pid=os.getpid())
        super().__init__(replace(launch, settings=settings, on_starting=generators.begin))
        self._sockets = sockets
        self._script = script
        self._generators = generators
        self._files = files
        self._deadlock_advice = deadlock_advice
        self._finished = 0

    async def run(self) -> None:
        mark_closed_standard_output()
        watching = asyncio.create_task(self._watch())
        try:
            await super().run()
        except IceFlowError as error:
            self._script.send_error(error)
        finally:
            watching.cancel()
            self._send_status()

    def end(self) -> None:
        try:
            exiting.finish(self._files)
        except FlowError as error:
            self._script.send_error(error)
        flush_standard_streams()
        self._script.send("ended", self._generators.advanced())

    def open_direct_faces(self, session: Session, names: RunNames, cleanup: contextlib.ExitStack) -> None:
        if self._sockets is not None and isinstance(session.face, SocketFace):
            listener = cleanup.enter_context(socket.socket(fileno=self._sockets.listener))
            listener.set_inheritable(False)
            paths = {names.hint(node): path for node, path in self._sockets.paths.items()}
            cleanup.callback(DirectFaces(session.endpoint, session.face, listener, paths, no_forks).close)

    def on_change(self) -> None:
        assert self.node is not None and self.node.membership is not None
        self.note_run(self.node.membership.identity.run)  # a worker whose store was lost has joined anew
        instances = self.node.instances.values()
        finished = sum(instance.checkpoint.finished for instance in instances)
        if finished != self._finished and all(one.checkpoint.finished or not one.active for one in instances):
            self._finished = finished
            self._send_status()  # at once, since the run may be over

    def _send_status(self) -> None:
        if (node := self.node) is None:
            return
        status = node.status() | {"observed": node.observed, "is_stopped": False}
        if (membership := node.membership) is not None and membership.identity.proposal is None:
            status["is_stopped"] = node.is_stopped and membership.resumption.has_hosted
            status.update(plan=membership.plan, drained=membership.drained, coordinator=membership.identity.coordinator)
        self._script.send("status", status)

    async def _watch(self) -> None:
        deadlocks, cost = DeadlockWatch(), 0.0
        while True:
            await asyncio.sleep(min(max(_STATUS_SECONDS, cost / _STATUS_SHARE), ANSWER_SECONDS / 2))
            started = time.thread_time()
            self._send_status()
            cost = time.thread_time() - started
            if self._deadlock_advice is not None and (place := deadlocks.look()):
                self._script.send_error(
                    FlowError(
                        f"the flow's code waits for a thread that runs only in the script; a worker is another "
                        f"process. {self._deadlock_advice}. It waits in {place}"
                    )
                )
