"""The real process around a `Node`: its state directory, its connection to a forwarder, its threads and signals."""

import asyncio
import contextlib
import gc
import importlib
import logging
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.membership.membership import Settings
from iceflow.io.host_flags import set_stop_event
from iceflow.migration import migrate_node
from iceflow.model.errors import ConfigError, FlowError, IceFlowError
from iceflow.model.graph import InstanceId
from iceflow.monitor.health import log_losses
from iceflow.net.security.keys import Keys
from iceflow.node.allocator import tune_allocator
from iceflow.node.leaving import LINGER_SECONDS, Leaving
from iceflow.node.live_page import serve_reports
from iceflow.node.node import Node
from iceflow.node.waiting import WaitingLog
from iceflow.runtime.actors import settings
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import SWITCH_SECONDS, ThreadWorker
from iceflow.runtime.callbacks.context import HostServices
from iceflow.runtime.diagnostics.trace import TraceFile
from iceflow.runtime.instance import InstanceResources
from iceflow.store import StateDirectory, open_store
from iceflow.store.layout import INSTANCE_STORE, NODE_STORE, RUN_FILE, carry_over, erase, instance_directory
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.pubsub.local_runs import LocalRun
from iceflow.stream.session import Session

log = logging.getLogger("iceflow")

_STOP_SECONDS = 5.0  # a callback that delays a stop for longer is abandoned, and runs again at the next start
_OPEN_FILES = 2**20  # no higher, since some programs that a step may start close every possible descriptor in turn


class Launch(msgspec.Struct, frozen=True):
    """Everything that a daemon is started with."""

    program: Program
    settings: Settings
    state: Path
    keys: Keys | None
    forwarder: str | None = None
    durable: bool = True
    encrypts: bool = True
    until_done: bool = False
    certificates: Sequence[bytes] = ()  # of other nodes, if they are known
    reports: bool = False  # a report is wanted, so the node asks the others for their counts even if stopped early
    http: socket.socket | None = None  # a listening socket for the live page
    trace: Path | None = None  # the node appends to it
    local_run: LocalRun | None = None
    listen: Sequence[str] = ()  # with these URIs or `peers`, the daemon does its own forwarding
    peers: Sequence[str] = ()
    on_starting: Callable[[int], None] = lambda earlier_starts: None  # is called before any of the flow's code


def tune_interpreter() -> None:
    """Tune a process that does nothing but run a node."""
    with contextlib.suppress(ValueError, OSError):  # each instance keeps several files open
        allowed, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most_files, _OPEN_FILES)), most_files))
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()
    gc.set_threshold(100_000, 20, 50)  # batches make many young tuples, and almost no cycles
    tune_allocator()


class Daemon:
    """The `Shell` of a real node. It runs until a stop, a failure or, with `until_done`, the end of the flow."""

    def __init__(self, launch: Launch) -> None:
        self.node: Node | None = None
        self.error: IceFlowError | None = None
        self.report: dict[str, Any] | None = None  # is set when the node has stopped
        self.setting_values = settings.in_force
        self._launch = launch
        self._trace: TraceFile | None = None
        self._stop = asyncio.Event()
        self._halted = threading.Event()  # tells blocked connectors that their turn will not be committed
        self._ended = False
        self._open_faces: Callable[[RunNames], None] | None = None  # until the node has a run

    async def run(self) -> None:
        """Run the node to its end, and raise the error that ended it, if there was one."""
        launch, loop = self._launch, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop)
        loop.set_exception_handler(self._on_bug)
        # This import is slow. Later, it would silence the node for so long that others might take it for absent.
        if launch.http is not None:
            importlib.import_module("iceflow.monitor.http.server")
        if launch.keys is not None and launch.keys.node != launch.settings.name:
            raise ConfigError(
                f"these keys were issued to node {launch.keys.node!r}, not to {launch.settings.name!r}; "
                f"use that name, or issue keys for this one"
            )
        with StateDirectory(launch.state) as directory, contextlib.ExitStack() as network:
            session = await self._connect(network)
            if (launch.state / RUN_FILE).exists():
                raise ConfigError(f"{launch.state} is the state of an `iceflow run`; give the node its own directory")
            for certificate in launch.certificates:
                session.trust.learn(certificate)
            if launch.trace is not None:
                self._trace = TraceFile(launch.trace, launch.settings.name)
                network.callback(self._trace.close)
            migrate_node(directory, launch.settings.app, launch.settings.name, launch.program)
            store = open_store(launch.state / NODE_STORE, durable=launch.durable)
            with contextlib.closing(store):
                identity = NodeIdentity.load(store)
                self._open_faces = lambda names: self.open_direct_faces(session, names, network)
                self.note_run(identity.run if identity else None)
                launch.on_starting(identity.starts if identity else 0)
                self._leaving = Leaving(session.endpoint.clock, self.stop)
                node = self.node = Node(launch.program, launch.settings, session.endpoint, session.trust, store, self)
                waiting = WaitingLog(node)
                serving = None
                if launch.http is not None:
                    serving = loop.create_task(serve_reports(launch.http, node, lambda: self.error))
                try:
                    await self._stop.wait()
                    if launch.reports and not self._ended:
                        surveyed = asyncio.Event()
                        node.survey(lambda _: surveyed.set())
                        with contextlib.suppress(TimeoutError):  # a node that halts meanwhile never calls back
                            await asyncio.wait_for(surveyed.wait(), _STOP_SECONDS)
                finally:
                    if serving is not None:
                        serving.cancel()
                    waiting.close()
                    await self._stop_node(node)
                    self.report = node.report()
                    if not launch.settings.enrolled:  # `iceflow run` logs the losses of all its nodes itself
                        log_losses(self.report)
        if self.error is not None:
            raise self.error

    def note_run(self, run: int | None) -> None:
        if run is not None and (open_faces := self._open_faces) is not None:
            self._open_faces = None
            open_faces(RunNames(self._launch.settings.app, run))

    def open_direct_faces(self, session: Session, names: RunNames, cleanup: contextlib.ExitStack) -> None:
        """Join this node to those of its run that it can reach without a forwarder. A plain daemon knows of none."""

    def stop(self) -> None:
        self._stop.set()

    def new_worker(self, name: str) -> ThreadWorker:
        return ThreadWorker(name)

    def carry_over(self, edition: int, kept: Mapping[InstanceId, InstanceId]) -> None:
        carry_over(self._launch.state, edition, kept, durable=self._launch.durable)

    def resources(self, instance: InstanceId, edition: int) -> InstanceResources:
        launch = self._launch
        directory = instance_directory(launch.state, instance, edition)
        store = partial(open_store, directory / INSTANCE_STORE, durable=launch.durable)
        host = HostServices(
            launch.durable, directory / "files", launch.forwarder, launch.keys is not None, launch.local_run
        )
        worker = self.new_worker(str(instance))
        worker.submit(partial(set_stop_event, self._halted), lambda _: None, lambda _: None)
        new_flusher = partial(self.new_worker, f"flushing {instance}") if launch.durable else None
        erase_files = partial(erase, directory)
        return InstanceResources(store, worker, host, erase_files, new_flusher=new_flusher, trace=self._trace)

    def on_change(self) -> None:
        node = self.node
        assert node is not None
        ending = node.ending()
        if isinstance(ending, FlowError):
            self.error = self.error or ending
        elif (ending or node.is_stopped) and not self._ended:
            log.info("the flow is done" if ending else "the run has been stopped, and can be resumed")
        self._ended = ending is not False or node.is_stopped
        is_done = ending is True and self._launch.until_done
        self._leaving.review(node, is_over=self.error is not None or is_done or node.is_stopped)

    def on_error(self, error: IceFlowError, *, shared: bool) -> None:
        self.error = self.error or error
        stay = LINGER_SECONDS if shared and not self._launch.settings.enrolled else 0
        asyncio.get_running_loop().call_later(stay, self.stop)

    async def _connect(self, cleanup: contextlib.ExitStack) -> Session:
        launch, app, face = self._launch, self._launch.settings.app, None
        if launch.listen or launch.peers:
            from iceflow.node.forwarding import start_forwarder  # other nodes need not load the forwarder

            face, uri = await start_forwarder(app, launch.program, launch.listen, launch.peers, cleanup)
            launch = self._launch = replace(launch, forwarder=uri)
        return cleanup.enter_context(Session(app, launch.keys, launch.forwarder, encrypts=launch.encrypts, face=face))

    async def _stop_node(self, node: Node) -> None:
        stopped = asyncio.Event()
        node.stop(stopped.set)
        self._halted.set()
        try:
            await asyncio.wait_for(stopped.wait(), _STOP_SECONDS if self.error is None else 1.0)
        except TimeoutError:
            log.warning("a callback is still running; stopping without it. It will run again at the next start")

    def _on_bug(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        """Stop after an exception in protocol code. Going on could break an invariant; what is committed is safe."""
        error = context.get("exception")
        if not isinstance(error, IceFlowError):
            loop.default_exception_handler(context)
            error = IceFlowError(f"node {self._launch.settings.name!r} stopped on an internal error: {error!r}")
        self.error = self.error or error
        self.stop()
