"""What a series of reports shows: the present, and a bounded past."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from iceflow.monitor.analysis.diagnosis import Cause, Diagnosis, diagnose
from iceflow.monitor.analysis.rates import Rates, rates_between
from iceflow.monitor.figures import some
from iceflow.monitor.health import Problem
from iceflow.monitor.report_rows import Report

Reporter: TypeAlias = Callable[[], Awaitable[Report]]

SAMPLE_SECONDS = 1.0
POINTS = 300  # full: the oldest goes, as it does for changes
_CHANGES = 12
_SPAN_SAMPLES = 3  # rates and the diagnosis are over this many, since one may hold few turns


class Figures(NamedTuple):
    records: float  # a second: those taken in, or for a source those sent
    busy: float  # of its busiest instance
    instances: int


class Point(NamedTuple):
    wall: float
    cause: Cause
    actors: dict[str, Figures]  # those that were measured


class Change(NamedTuple):
    wall: float
    diagnosis: Diagnosis


class Snapshot(NamedTuple):
    """It never changes, so another thread may draw it."""

    report: Report
    rates: Rates
    diagnosis: Diagnosis
    points: tuple[Point, ...]
    changes: tuple[Change, ...]

    def as_json(self) -> dict[str, Any]:
        return {**self.report, "diagnosis": self.diagnosis.as_json()}

    @property
    def problems(self) -> list[Problem]:
        return list(self.report.get("problems", ()))

    @property
    def state(self) -> str:
        return "failed" if self.report.get("failures") else "done" if self.report["done"] else "running"

    @property
    def activity(self) -> str:
        change, activity = self.report.get("rescaling"), self.state
        if change and self.state == "running":
            activity = f"rescaling {change['actor']} from {change['from']} to {change['to']}"
        return f"{activity} with {some(len(self.problems), 'problem')}" if self.problems else activity


class History:
    def __init__(self) -> None:
        self._reports: deque[Report] = deque(maxlen=_SPAN_SAMPLES)
        self._points: deque[Point] = deque(maxlen=POINTS)
        self._changes: deque[Change] = deque(maxlen=_CHANGES)
        self._gist: tuple[object, ...] = ()

    def add(self, report: Report, wall: float) -> Snapshot:
        rates = self._rates(report)
        self._reports.append(report)
        diagnosis = diagnose(report, rates)
        self._note(diagnosis, wall)
        figures = {
            name: Figures(throughput(rates, name), max(i.busy for i in actor.instances), len(actor.instances))
            for name, actor in rates.actors.items()
            if any(i.measured for i in actor.instances)
        }
        self._points.append(Point(wall, diagnosis.cause, figures))
        return Snapshot(report, rates, diagnosis, tuple(self._points), tuple(self._changes))

    def _note(self, diagnosis: Diagnosis, wall: float) -> None:
        """What rests on rates counts as a change only once it has held for two samples."""
        gist, earlier = _gist(diagnosis), self._gist
        self._gist = gist
        settled = gist == earlier or diagnosis.cause in ("down", "unplaced", "failed", "done")
        if (
            settled
            and diagnosis.cause != "unknown"
            and not (self._changes and _gist(self._changes[-1].diagnosis) == gist)
        ):
            self._changes.append(Change(wall, diagnosis))

    def _rates(self, report: Report) -> Rates:
        """Over the longest span in which all that runs was measured, or else the shortest."""
        for before in self._reports or [report]:
            rates = rates_between(before, report)
            if all(i.measured for i in rates.instances.values() if i.state == "running"):
                break
        return rates


async def follow(report: Reporter, history: History, show: Callable[[Snapshot], None]) -> NoReturn:
    """Take a sample every second, or as often as the answers allow. The sums are done beside the event loop."""
    while True:
        due = time.monotonic() + SAMPLE_SECONDS
        show(await asyncio.to_thread(history.add, await report(), time.time()))
        await asyncio.sleep(max(due - time.monotonic(), SAMPLE_SECONDS / 4))


async def measure(report: Reporter, *, with_rates: bool = True) -> Snapshot:
    """From two reports a second apart. Without `with_rates`, one will do if the diagnosis needs no more."""
    history = History()
    first = history.add(await report(), time.time())
    if first.diagnosis.cause not in ("unknown", "problem") and not with_rates:
        return first
    await asyncio.sleep(SAMPLE_SECONDS)
    return history.add(await report(), time.time())


def throughput(rates: Rates, actor: str) -> float:
    return rates.actors[actor].records_in if rates.edges_into(actor) else rates.actors[actor].records_out


def _gist(diagnosis: Diagnosis) -> tuple[object, ...]:
    return diagnosis.cause, diagnosis.nodes if diagnosis.cause == "down" else diagnosis.actor, diagnosis.edge
