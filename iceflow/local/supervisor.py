"""Keeping the processes of a local run going, and ending them. The supervisor takes no part in the dataflow."""

import logging
import math
import signal
import time
from collections.abc import Mapping
from multiprocessing.connection import wait
from typing import Any

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.status import ANSWER_SECONDS, assumed_plan, make_report
from iceflow.local.progress_line import ProgressLine
from iceflow.local.workers.children import Child, ChildWork, ParentPipe, die_with_parent
from iceflow.local.workers.launcher import WorkerLauncher
from iceflow.local.workers.process import Notice, rebuilt_error
from iceflow.model.errors import FlowError, IceFlowError
from iceflow.net.packets.name import to_uri
from iceflow.node.leaving import OBSERVER_SECONDS, STOP_REPLY_SECONDS
from iceflow.node.live_page import ReportFile

log = logging.getLogger("iceflow")

_FORWARDER = "the forwarder"
_SERVER = "the server of --http"

_STOP_SECONDS = 6.0
# A process is not started again after this many deaths in a row with no record processed between them.
_MOST_KILLS, _MOST_CRASHES = 20, 3
_HEALTHY_SECONDS = 60.0  # a process that has lived this long counts as having made progress
_SLOW_EXIT_SECONDS = 10.0
_READ_SECONDS = 0.1  # a worker that keeps writing does not hold up the others for longer


class _Supervised(Child):
    """One of the run's processes, across its restarts. `service` is its work, unless it is a worker."""

    status: dict[str, Any] | None = None
    started_at = heard_at = 0.0
    restarts = deaths_in_a_row = 0
    records_at_death = -1  # how many records the whole run had processed when this process last died
    farewell: Notice | None = None  # how the worker said that it ends; exit code 0 could be from users' `os._exit`

    def __init__(self, name: str, service: ChildWork | None = None) -> None:
        super().__init__()
        self.name = name
        self.service = service


class Supervisor:
    """Runs each of the `workers` in a process, and the `forwarder` if there is one.

    With `report_file`, one more process serves the live page from the reports that are written there. If this process
    dies, the others end too, and remove the run's scratch directories.
    """

    def __init__(
        self,
        workers: WorkerLauncher,
        forwarder: ChildWork | None,
        progress: ProgressLine | None,
        report_file: ReportFile | None,
    ) -> None:
        launch = next(iter(workers.launches.values()))
        self._app = to_uri(launch.settings.app)
        self._outline = GraphOutline.of(launch.program.graph)
        self._plan = assumed_plan(launch.program.graph, launch.settings.reserved)
        self._drained: list[str] = []
        self._workers = workers
        self._nodes = {name: _Supervised(name) for name in workers.launches}
        self._processes = ({_FORWARDER: _Supervised(_FORWARDER, forwarder)} if forwarder else {}) | self._nodes
        self._report_file = report_file
        if report_file is not None:
            self._processes[_SERVER] = _Supervised(_SERVER, ChildWork(report_file.serve))
        self._progress = progress
        self._error: IceFlowError | None = None
        self._report: dict[str, Any] | None = None  # kept until there is news

    def report(self) -> dict[str, Any]:
        if self._report is None:
            self._report = self._report_of({name: process.status for name, process in self._nodes.items()})
        return self._report

    def supervise(self, timeout: float | None) -> None:
        """Return when the flow is done or stopped, or raise a node's error. Either way, call `stop` afterwards."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for process in self._processes.values():
            self._start(process)
        while True:
            self._listen(0.1)
            self._raise_any_error()
            report = self.report()
            if report["done"] and all(node["alive"] for node in report["nodes"].values()):
                self._stay_for_observers()
                self._let_workers_exit(deadline)
                return
            if any(process.status and process.status["is_stopped"] for process in self._nodes.values()):
                self._listen_for(STOP_REPLY_SECONDS)
                self._let_workers_exit(deadline)
                return
            if deadline is not None and time.monotonic() > deadline:
                raise FlowError(f"the flow did not finish within its timeout of {timeout} s") from TimeoutError()
            for process in self._processes.values():
                if (code := process.poll(wait=process.pipe is None)) is not None:
                    self._restart(process, code, report)
            if self._progress is not None:
                self._progress.draw(report)
            if self._report_file is not None:
                self._report_file.post(self._live_report)

    def stop(self) -> None:
        """End all processes: the forwarder last, so that no node complains of losing it. Ctrl-C ends the wait."""
        try:
            self._ask_workers_to_stop()
            deadline = time.monotonic() + _STOP_SECONDS
            while time.monotonic() < deadline and self._running_workers():
                self._listen(0.1)
            for process in self._nodes.values():
                self._read(process)
        finally:
            for process in reversed(self._processes.values()):
                process.signal(signal.SIGKILL)
            for process in self._processes.values():
                process.poll(wait=True)
                process.close_pipe()

    def _ask_workers_to_stop(self) -> None:
        for process in self._nodes.values():
            process.signal(signal.SIGTERM)

    def _running_workers(self) -> list[str]:
        return [name for name, process in self._nodes.items() if process.pipe and process.poll() is None]

    def _stay_for_observers(self) -> None:
        """Give readers outside the flow time to fetch its last output, and to learn that it has ended."""
        if any(process.status and process.status["observed"] for process in self._nodes.values()):
            self._listen_for(OBSERVER_SECONDS)

    def _listen_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._listen(0.1)

    def _let_workers_exit(self, deadline: float | None) -> None:
        """Wait for the workers to exit. Running exit handlers and flushing files is part of the flow's work."""
        self._ask_workers_to_stop()
        slow_at, has_warned = time.monotonic() + _SLOW_EXIT_SECONDS, False
        while running := self._running_workers():
            if deadline is not None and time.monotonic() > max(deadline, slow_at):
                raise FlowError("the flow is done, but its exit handlers outlasted its timeout") from TimeoutError()
            if time.monotonic() > slow_at and not has_warned:
                has_warned = True
                log.warning("the flow is done; waiting for the exit handlers and pools of %s", ", ".join(running))
            self._listen(0.1)
        for process in self._nodes.values():
            self._read(process)
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _report_of(self, statuses: Mapping[str, dict[str, Any] | None]) -> dict[str, Any]:
        report = make_report(self._app, self._outline, self._plan, statuses, drained=self._drained)
        for name, process in self._nodes.items():
            report["nodes"][name]["restarts"] = process.restarts
        return report

    def _live_report(self) -> dict[str, Any]:
        """Return a report for the live page, without the stale figures of nodes that were killed or are silent."""
        statuses: dict[str, dict[str, Any] | None] = dict.fromkeys(self._nodes)
        for name, process in self._nodes.items():
            if process.heard_at > max(process.started_at, time.monotonic() - ANSWER_SECONDS):
                statuses[name] = process.status
            elif process.status is None and not process.restarts:  # it is still starting
                statuses[name] = {"pid": None, "clock": None, "instances": [], "drops": {}}
        coordinator = next((s["coordinator"] for s in statuses.values() if s and "coordinator" in s), None)
        return self._report_of(statuses) | {"founder": coordinator, "failures": []}

    def _start(self, process: _Supervised) -> None:
        service = process.service
        become = self._workers.setup_of(process.name) if service is None else lambda pipe: service

        def setup(pipe: ParentPipe) -> ChildWork:
            # One child must outlive the script, to clean up. The forwarder runs no users' code, so it can.
            if _FORWARDER in self._processes and process.name != _FORWARDER:
                die_with_parent()
            if self._progress is not None:
                self._progress.redirect_output()
            if self._report_file is not None and process.name != _SERVER:
                self._report_file.listener.close()
            return become(pipe)

        process.farewell = None
        process.start(setup, self._workers.scratch)
        process.started_at = time.monotonic()

    def _listen(self, seconds: float) -> None:
        pipes = {process.pipe: process for process in self._processes.values() if process.pipe}
        ready = wait([*pipes, *([self._progress.fileno()] if self._progress else [])], seconds)
        if self._progress is not None:
            self._progress.relay()
        for pipe, process in pipes.items():
            if pipe in ready:
                self._read(process, time.monotonic() + _READ_SECONDS)

    def _read(self, process: _Supervised, until: float | None = None) -> None:
        """Handle a child's notices. Without `until`, all the notices of a child that has ended are read."""
        if until is None:
            until = time.monotonic() + _READ_SECONDS if process.poll() is None else math.inf
        try:
            while process.pipe and process.pipe.poll() and time.monotonic() < until:
                self._on_notice(process, *process.pipe.recv())
        except (EOFError, OSError):
            process.close_pipe()

    def _on_notice(self, process: _Supervised, kind: Notice, content: Any) -> None:
        if kind == "status":
            process.status, process.heard_at = content, time.monotonic()
            self._note_plan(content)
            self._report = None
        elif kind == "error":
            self._error = self._error or rebuilt_error(*content)
        else:
            if kind in ("ended", "unloadable"):
                process.farewell = kind
            elif self._progress is not None:
                self._progress.erase()
            try:
                self._workers.on_notice(process.name, kind, content)
            except FlowError as error:
                self._error = self._error or error

    def _note_plan(self, status: dict[str, Any]) -> None:
        """Keep the latest plan that any node has. An instance that it has not placed yet is shown where it will go."""
        plan = status.get("plan")
        if plan is not None and plan.version >= self._plan.version:
            expected = {i: owner for i, owner in self._plan.owners.items() if i.number <= plan.counts[i.actor]}
            self._plan, self._drained = replace(plan, owners={**expected, **plan.owners}), status["drained"]

    def _restart(self, process: _Supervised, code: int, report: dict[str, Any]) -> None:
        """Start a process that has died again, or raise if it keeps dying without any progress."""
        name = process.name
        self._read(process)
        process.close_pipe()
        self._raise_any_error()
        if process.farewell == "unloadable":  # its next start is a fork
            self._start(process)
            return
        rows = [row for actor in report["actors"].values() for row in actor["instances"]]
        records = sum(row["records_in"] + row["records_out"] for row in rows)
        made_progress = records > process.records_at_death or time.monotonic() - process.started_at > _HEALTHY_SECONDS
        process.deaths_in_a_row = 1 if made_progress else process.deaths_in_a_row + 1
        process.records_at_death = max(records, process.records_at_death)
        who = f"node {name!r}" if name in self._nodes else name
        was_stopped = code in (-signal.SIGKILL, -signal.SIGTERM) or process.farewell == "ended"
        if process.deaths_in_a_row >= (_MOST_KILLS if was_stopped else _MOST_CRASHES):
            hosted = ", ".join(str(instance) for instance, owner in self._plan.owners.items() if owner.node == name)
            raise FlowError(
                f"{who} {_how_it_ended(code)}, {process.deaths_in_a_row} times in a row with no progress between; "
                f"it hosts {hosted or 'nothing'}. "
                "Look for a call of os._exit, a crash in native code, or a lack of memory"
            )
        if self._progress is not None:
            self._progress.erase()
        log.warning("%s %s; starting it again", who, _how_it_ended(code))
        process.restarts += 1
        self._report = None
        self._start(process)


def _how_it_ended(code: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"was ended by {names.get(code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
