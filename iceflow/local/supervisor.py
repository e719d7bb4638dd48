"""Keeps the processes of a local run going, and ends them. It takes no part in the dataflow."""

import logging
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.report import assumed_plan, make_report
from iceflow.cluster.status import ANSWER_SECONDS
from iceflow.local.progress_line import ProgressLine
from iceflow.local.workers.children import Child, Role, die_with_parent
from iceflow.local.workers.launcher import Workers
from iceflow.local.workers.process import Message, rebuilt_error
from iceflow.model.errors import FlowError, IceFlowError
from iceflow.model.graph import Graph, InstanceId
from iceflow.node.daemon import OBSERVER_SECONDS
from iceflow.node.live_page import ReportFile

log = logging.getLogger("iceflow")

_FORWARDER = "the forwarder"
_SERVER = "the server of --http"

_STOP_SECONDS = 6.0
_KILLS_IN_VAIN = 20  # a process that is killed this often, with no record processed between, is not started again
_CRASHES_IN_VAIN = 3  # nor is one that crashes this often
_HEALTHY_SECONDS = 60.0
_SLOW_EXIT_SECONDS = 10.0
_READ_SECONDS = 0.1  # a worker that keeps writing does not hold up the others for longer


@dataclass
class _Slot:
    name: str
    role: Callable[[], Role]
    child: Child | None = None
    status: dict[str, Any] | None = None
    started_at: float = 0.0
    heard_at: float = 0.0
    restarts: int = 0
    in_vain: int = 0
    records_at_death: int = -1
    has_ended_well: bool = False  # it said so: an exit code of 0 alone may come from `os._exit` in users' code


class Supervisor:
    """Runs each of the `workers` in a process, and the `forwarder` if there is one.

    With `board`, one more serves what is posted there. If this process dies, those end too, and remove the
    directories in `scratch`.
    """

    def __init__(
        self,
        app: str,
        graph: Graph,
        hosts: Mapping[InstanceId, str],
        forwarder: Role | None,
        workers: Workers,
        progress: ProgressLine | None,
        scratch: Sequence[Path],
        board: ReportFile | None = None,
    ) -> None:
        self._app = app
        self._run = GraphOutline.of(graph)
        self._plan = assumed_plan(graph, hosts)
        self._drained: list[str] = []
        self._workers = workers
        self._nodes = {name: _Slot(name, partial(workers.role_of, name)) for name in workers.names}
        self._slots = ({_FORWARDER: _Slot(_FORWARDER, lambda: forwarder)} if forwarder else {}) | self._nodes
        self._board = board
        if board is not None:
            self._slots[_SERVER] = _Slot(_SERVER, lambda: Role(board.serve))
        self._progress = progress
        self._scratch = scratch
        self._error: IceFlowError | None = None

    def report(self) -> dict[str, Any]:
        return self._report_of({name: slot.status for name, slot in self._nodes.items()})

    def supervise(self, timeout: float | None) -> None:
        """Return when the flow is done, and raise what a node stopped for. However it ends, call `stop`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for slot in self._slots.values():
            self._start(slot)
        while True:
            self._listen(0.1)
            if self._error is not None:
                raise self._error
            report = self.report()
            if report["done"] and all(node["alive"] for node in report["nodes"].values()):
                self._stay_for_observers()
                self._let_workers_exit(deadline)
                return
            if deadline is not None and time.monotonic() > deadline:
                raise FlowError(f"the flow did not finish within its timeout of {timeout} s") from TimeoutError()
            for name, slot in self._slots.items():
                assert slot.child is not None
                if (code := slot.child.poll(wait=slot.child.leash.closed)) is not None:
                    self._restart(name, slot, code, report)
            if self._progress is not None:
                self._progress.draw(report)
            if self._board is not None:
                self._board.post(self._live_report)

    def stop(self) -> None:
        """The forwarder goes last, so that no node complains of losing it. A second Ctrl-C ends the wait."""
        nodes = [slot.child for slot in self._nodes.values() if slot.child]
        try:
            for child in nodes:
                child.signal(signal.SIGTERM)
            deadline = time.monotonic() + _STOP_SECONDS
            while time.monotonic() < deadline and any(not c.leash.closed and c.poll() is None for c in nodes):
                self._listen(0.1)
            for slot in self._nodes.values():
                self._read(slot)
        finally:
            children = [slot.child for slot in reversed(self._slots.values()) if slot.child]
            for child in children:
                child.signal(signal.SIGKILL)
            for child in children:
                child.poll(wait=True)
                child.let_go()

    def _stay_for_observers(self) -> None:
        """Whoever reads this flow from outside would otherwise miss its last output, and never learn of its end."""
        if any(slot.status and slot.status["observed"] for slot in self._nodes.values()):
            deadline = time.monotonic() + OBSERVER_SECONDS
            while time.monotonic() < deadline:
                self._listen(0.1)

    def _let_workers_exit(self, deadline: float | None) -> None:
        """Exit handlers and unflushed files are part of a flow's work, so they get the time that they need."""
        running = {name: slot.child for name, slot in self._nodes.items() if slot.child}
        for child in running.values():
            child.signal(signal.SIGTERM)
        slow_at, has_said = time.monotonic() + _SLOW_EXIT_SECONDS, False
        while running := {name: c for name, c in running.items() if not c.leash.closed and c.poll() is None}:
            if deadline is not None and time.monotonic() > max(deadline, slow_at):
                raise FlowError("the flow is done, but its exit handlers outlasted its timeout") from TimeoutError()
            if time.monotonic() > slow_at and not has_said:
                has_said = True
                log.warning("the flow is done; waiting for the exit handlers and pools of %s", ", ".join(running))
            self._listen(0.1)
        for slot in self._nodes.values():
            self._read(slot)
        if self._error is not None:
            raise self._error

    def _report_of(self, statuses: Mapping[str, dict[str, Any] | None]) -> dict[str, Any]:
        report = make_report(self._app, self._run, self._plan, statuses, drained=self._drained)
        for name, slot in self._nodes.items():
            report["nodes"][name]["restarts"] = slot.restarts
        return report

    def _live_report(self) -> dict[str, Any]:
        """Unlike `report`, it has nothing of a node that was killed or has fallen silent."""
        statuses: dict[str, dict[str, Any] | None] = dict.fromkeys(self._nodes)
        for name, slot in self._nodes.items():
            if slot.heard_at > max(slot.started_at, time.monotonic() - ANSWER_SECONDS):
                statuses[name] = slot.status
            elif slot.status is None and not slot.restarts:  # it is still starting
                statuses[name] = {"pid": None, "clock": None, "instances": [], "drops": {}}
        founder = next((status["founder"] for status in statuses.values() if status and "founder" in status), None)
        return self._report_of(statuses) | {"founder": founder, "failures": []}

    def _start(self, slot: _Slot) -> None:
        def prepare() -> None:
            if self._slots.get(_FORWARDER, slot) is not slot:  # the forwarder runs no user code, and will sweep up
                die_with_parent()
            if self._progress is not None:
                self._progress.adopt()
            if self._board is not None and slot is not self._slots[_SERVER]:
                self._board.listener.close()

        slot.child, slot.has_ended_well = Child(slot.role(), self._scratch), False
        slot.child.start(prepare)
        slot.started_at = time.monotonic()

    def _listen(self, seconds: float) -> None:
        leashes = {s.child.leash: s for s in self._slots.values() if s.child and not s.child.leash.closed}
        ready = wait([*leashes, *([self._progress.fileno()] if self._progress else [])], seconds)
        if self._progress is not None:
            self._progress.relay()
        for leash, slot in leashes.items():
            if leash in ready:
                self._read(slot, time.monotonic() + _READ_SECONDS)

    def _read(self, slot: _Slot, until: float | None = None) -> None:
        """Without `until`, it reads to the end if the process has ended."""
        if slot.child is None:
            return
        leash = slot.child.leash
        if until is None:
            until = time.monotonic() + _READ_SECONDS if slot.child.poll() is None else math.inf
        try:
            while leash.poll() and time.monotonic() < until:
                self._hear(slot, *leash.recv())
        except (EOFError, OSError):
            slot.child.let_go()

    def _hear(self, slot: _Slot, kind: Message, content: Any) -> None:
        if kind == "status":
            slot.status, slot.heard_at = content, time.monotonic()
            self._learn(content)
        elif kind == "error":
            self._error = self._error or rebuilt_error(*content)
        else:
            slot.has_ended_well |= kind == "ended"
            if self._progress is not None and kind in ("write", "log"):
                self._progress.erase()
            try:
                self._workers.hear(slot.name, kind, content)
            except FlowError as error:
                self._error = self._error or error

    def _learn(self, status: dict[str, Any]) -> None:
        """Of the latest plan that any node has. Until that has placed everything, where it is meant to go stands in."""
        plan = status.get("plan")
        if plan is not None and plan.version >= self._plan.version:
            self._plan, self._drained = replace(plan, owners={**self._plan.owners, **plan.owners}), status["drained"]

    def _restart(self, name: str, slot: _Slot, code: int, report: dict[str, Any]) -> None:
        assert slot.child is not None
        self._read(slot)
        slot.child.let_go()
        if self._error is not None:
            raise self._error
        if self._workers.take_back(name):
            self._start(slot)
            return
        rows = [row for actor in report["actors"].values() for row in actor["instances"]]
        records = sum(row["records_in"] + row["records_out"] for row in rows)
        healthy = records > slot.records_at_death or time.monotonic() - slot.started_at > _HEALTHY_SECONDS
        slot.in_vain = 1 if healthy else slot.in_vain + 1
        slot.records_at_death = max(records, slot.records_at_death)
        who = f"node {name!r}" if name in self._nodes else name
        was_stopped = code in (-signal.SIGKILL, -signal.SIGTERM) or slot.has_ended_well
        if slot.in_vain >= (_KILLS_IN_VAIN if was_stopped else _CRASHES_IN_VAIN):
            hosted = ", ".join(str(instance) for instance, owner in self._plan.owners.items() if owner.node == name)
            raise FlowError(
                f"{who} {_how(code)}, {slot.in_vain} times in a row with no progress between; "
                f"it hosts {hosted or 'nothing'}. "
                "Look for a call of os._exit, a crash in native code, or a lack of memory"
            )
        if self._progress is not None:
            self._progress.erase()
        log.warning("%s %s; starting it again", who, _how(code))
        slot.restarts += 1
        self._start(slot)


def _how(code: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"was ended by {names.get(code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
