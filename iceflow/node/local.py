"""`iceflow run` and `Flow.run`: a whole application on this machine, one process for each node."""

import contextlib
import logging
import pickle
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from os import PathLike, getpid
from pathlib import Path
from typing import Any

from iceflow.cluster.flowgraph import Offer
from iceflow.cluster.placement import spread
from iceflow.cluster.report import make_report
from iceflow.engine.program import Program
from iceflow.model.errors import ConfigError, FlowError, IceFlowError
from iceflow.model.graph import InstanceId
from iceflow.net.name import to_uri
from iceflow.net.schema import load_checker
from iceflow.net.transport import parse_uri
from iceflow.node.children import Child, Leash, Main, forwarder_main, node_main
from iceflow.node.daemon import Launch
from iceflow.node.node import Settings
from iceflow.node.run_state import RunState
from iceflow.node.terminal import ProgressLine
from iceflow.store import StateDirectory
from iceflow.stream.names import app_prefix

log = logging.getLogger("iceflow")

MAX_WORKERS = 256
_FORWARDER = "the forwarder"
_STOP_SECONDS = 6.0
_KILLS_IN_VAIN = 20  # a process that is killed this often, with no record processed between, is not started again
_CRASHES_IN_VAIN = 3  # nor is one that crashes this often
_HEALTHY_SECONDS = 60.0


def run_locally(
    program: Program,
    *,
    workers: int = 1,
    state: str | PathLike[str] | None = None,
    timeout: float | None = None,
    forwarder: str | None = None,
    app: str | None = None,
    show_progress: bool = False,
    on_report: Callable[[dict[str, Any]], None] = lambda report: None,
) -> dict[str, Any]:
    """Run to the end and return the report, which `on_report` gets however the run ends.

    Without `state`, commits go to a temporary directory unflushed: enough to survive a killed node.
    """
    if type(workers) is not int or not 1 <= workers <= MAX_WORKERS:
        raise ConfigError(f"workers is a number from 1 to {MAX_WORKERS}, not {workers!r}")
    if forwarder is not None:
        parse_uri(forwarder)
    prefix = app_prefix(app or program.graph.name)

    def check() -> None:
        for actor in program.actors:
            program.check(actor)

    with contextlib.ExitStack() as stack:
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="iceflow-", ignore_cleanup_errors=True)))
        directory = stack.enter_context(StateDirectory(private / "state" if state is None else Path(state).absolute()))
        run = RunState(directory.path, prefix, program.graph, workers, state is not None, check)
        hosts = spread(program.graph, run.nodes, {})
        progress = stack.enter_context(contextlib.closing(ProgressLine())) if show_progress else None
        mains: dict[str, Main] = {}
        if forwarder is None:
            listener = stack.enter_context(_listen(private, stack))
            forwarder = f"unix://{listener.getsockname()}"
            mains[_FORWARDER] = partial(forwarder_main, listener)
        run.note_forwarder(forwarder)
        keys = {node: run.issue(node) for node in run.nodes}
        load_checker()  # once, rather than in every node

        async def start_node(node: str, leash: Leash) -> None:
            offer = Offer(tuple(instance for instance, host in hosts.items() if host == node))
            launch = Launch(
                program,
                Settings(prefix, node, offer, enrolled=True, pid=getpid()),
                run.node_directory(node),
                keys[node],
                forwarder,
                durable=state is not None,
                certificates=[other.certificate for other in keys.values()],
            )
            await node_main(launch, leash)

        mains |= {node: partial(start_node, node) for node in run.nodes}
        supervisor = _Supervisor(to_uri(prefix), hosts, mains, progress, directory.close, private)
        try:
            supervisor.supervise(timeout)
        finally:
            supervisor.stop()
            on_report(supervisor.report())
        return supervisor.report()


def _listen(private: Path, stack: contextlib.ExitStack) -> socket.socket:
    if len(bytes(private)) > 80:  # too long for a socket's path
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="iceflow-", dir="/tmp")))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(private / "nfd.sock"))
    listener.listen(MAX_WORKERS)
    return listener


@dataclass
class _Slot:
    main: Main
    child: Child | None = None
    status: dict[str, Any] | None = None
    started_at: float = 0.0
    restarts: int = 0
    in_vain: int = 0
    records_at_death: int = -1


class _Supervisor:
    """Starts the processes, starts again any that dies, and ends them all. It takes no part in the dataflow."""

    def __init__(
        self,
        app: str,
        hosts: dict[InstanceId, str],
        mains: dict[str, Main],
        progress: ProgressLine | None,
        unlock: Callable[[], None],
        private: Path,
    ) -> None:
        self._app = app
        self._hosts = hosts
        self._slots = {name: _Slot(main) for name, main in mains.items()}
        self._progress = progress
        self._unlock = unlock
        self._private = private
        self._error: IceFlowError | None = None

    def report(self) -> dict[str, Any]:
        nodes = {name: slot for name, slot in self._slots.items() if name != _FORWARDER}
        report = make_report(self._app, self._hosts, {name: slot.status for name, slot in nodes.items()})
        for name, slot in nodes.items():
            report["nodes"][name]["restarts"] = slot.restarts
        return report

    def supervise(self, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        for slot in self._slots.values():
            self._start(slot)
        while True:
            self._listen(0.1)
            if self._error is not None:
                raise self._error
            report = self.report()
            if report["done"] and all(node["alive"] for node in report["nodes"].values()):
                return
            if deadline is not None and time.monotonic() > deadline:
                raise FlowError(f"the flow did not finish within its timeout of {timeout} s") from TimeoutError()
            for name, slot in self._slots.items():
                assert slot.child is not None
                if (code := slot.child.poll(wait=slot.child.leash.closed)) is not None:
                    self._restart(name, slot, code, report)
            if self._progress is not None:
                self._progress.draw(report)

    def stop(self) -> None:
        """The forwarder goes last, so that no node complains of losing it."""
        nodes = [slot.child for name, slot in self._slots.items() if slot.child and name != _FORWARDER]
        try:
            for child in nodes:
                child.signal(signal.SIGTERM)
            deadline = time.monotonic() + _STOP_SECONDS
            while time.monotonic() < deadline and any(not c.leash.closed and c.poll() is None for c in nodes):
                self._listen(0.1)
            self._listen(0)
        finally:
            children = [slot.child for slot in self._slots.values() if slot.child]
            for child in children:
                child.signal(signal.SIGKILL)
            for child in children:
                child.poll(wait=True)
                child.leash.close()

    def _start(self, slot: _Slot) -> None:
        def prepare() -> None:
            self._unlock()
            for other in self._slots.values():
                if other.child is not None:
                    other.child.leash.close()
            if self._progress is not None:
                self._progress.adopt()

        slot.child = Child(slot.main, prepare, partial(shutil.rmtree, self._private, ignore_errors=True))
        slot.started_at = time.monotonic()

    def _listen(self, seconds: float) -> None:
        leashes = {s.child.leash: s for s in self._slots.values() if s.child and not s.child.leash.closed}
        ready = wait([*leashes, *([self._progress.fileno()] if self._progress else [])], seconds)
        if self._progress is not None:
            self._progress.relay()
        for leash, slot in leashes.items():
            if leash in ready:
                self._read(leash, slot)

    def _read(self, leash: Leash, slot: _Slot) -> None:
        try:
            while leash.poll():
                kind, content = leash.recv()
                if kind == "status":
                    slot.status = content
                elif self._error is None:
                    self._error, cause = content
                    assert self._error is not None
                    self._error.__cause__ = cause and pickle.loads(cause)
        except (EOFError, OSError):
            leash.close()

    def _restart(self, name: str, slot: _Slot, code: int, report: dict[str, Any]) -> None:
        assert slot.child is not None
        if not slot.child.leash.closed:
            self._read(slot.child.leash, slot)
            slot.child.leash.close()
        if self._error is not None:
            raise self._error
        rows = [row for actor in report["actors"].values() for row in actor["instances"]]
        records = sum(row["records_in"] + row["records_out"] for row in rows)
        healthy = records > slot.records_at_death or time.monotonic() - slot.started_at > _HEALTHY_SECONDS
        slot.in_vain = 1 if healthy else slot.in_vain + 1
        slot.records_at_death = max(records, slot.records_at_death)
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        who = name if name == _FORWARDER else f"node {name!r}"
        if slot.in_vain >= (_KILLS_IN_VAIN if code in (0, -signal.SIGKILL, -signal.SIGTERM) else _CRASHES_IN_VAIN):
            hosted = ", ".join(str(instance) for instance, host in self._hosts.items() if host == name)
            raise FlowError(
                f"{who} {how}, {slot.in_vain} times in a row with no progress between; it hosts {hosted or 'nothing'}. "
                f"Look for a crash in native code, or a lack of memory"
            )
        if self._progress is not None:
            self._progress.erase()
        log.warning("%s %s; starting it again", who, how)
        slot.restarts += 1
        self._start(slot)
