"""What automatic scaling reads from the nodes' reports: each actor's load, and whether anything has stalled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from iceflow.model.graph import InstanceId
from iceflow.monitor.analysis.rates import Rates, StreamRates
from iceflow.monitor.report_rows import Report

_FULL = 0.5  # of its limit; a report frees about a quarter at once
_STANDING_SECONDS = 1.5  # a queue that takes longer counts as full, whatever its limit
_STALL_SECONDS = 2.0
_STALL_FACTOR = 3  # times as long as the consumer took for its commit before


@dataclass(frozen=True)
class ActorLoad:
    """One actor over a span of time. Rates are per second, and the rest are shares of the span."""

    seconds: float
    busy: tuple[float, ...]  # of each instance
    taken: float  # records
    arrived: float  # records that its producers added to its queues
    full: float = 0.0  # some queue of its input
    held: float = 0.0  # its producers were blocked
    blocked: float = 0.0  # its instances were, on average
    crowded: float = 0.0  # some queue of its output was full
    cpu: float = 0.0  # its instances' threads ran, on average


def together(loads: Sequence[ActorLoad]) -> ActorLoad:
    """Of spans with the same instances."""
    seconds = sum(load.seconds for load in loads)

    def mean(values: Sequence[float]) -> float:
        return sum(value * load.seconds for value, load in zip(values, loads, strict=True)) / seconds

    busy = tuple(map(mean, zip(*(load.busy for load in loads), strict=True)))
    others = ("taken", "arrived", "full", "held", "blocked", "crowded", "cpu")
    return ActorLoad(seconds, busy, **{name: mean([getattr(load, name) for load in loads]) for name in others})


def load_of(name: str, before: Report, after: Report, rates: Rates) -> ActorLoad | None:
    """None if the end of its input is in sight, since what has been sent to one instance never goes to another."""
    actor, edges = rates.actors[name], rates.edges_into(name)
    producers = [i for edge in edges for i in rates.actors[edge.source].instances if i.state == "running"]
    if not producers or any(instance.state != "running" for instance in actor.instances):
        return None
    seconds = max(instance.seconds for instance in actor.instances)
    return ActorLoad(
        seconds,
        tuple(instance.busy for instance in actor.instances),
        taken=actor.records_in,
        arrived=max(_sent_to(name, after) - _sent_to(name, before), 0) / seconds,
        full=any(_is_full(stream) for edge in edges for stream in edge.streams),
        held=max(producer.blocked for producer in producers),
        blocked=actor.blocked,
        crowded=any(stream.full for edge in rates.edges_from(name) for stream in edge.streams),
        cpu=sum(instance.cpu or 0.0 for instance in actor.instances) / len(actor.instances),
    )


def _is_full(stream: StreamRates) -> bool:
    return stream.fill >= _FULL or _STANDING_SECONDS + 4 * stream.round_trip < stream.delay < math.inf


def _sent_to(name: str, report: Report) -> int:
    rows = (row for actor in report["actors"].values() for row in actor["instances"])
    return sum(end["records"] for row in rows for end in row.get("outputs", ()) if end["actor"] == name)


class Stalls:
    """A consumer has stalled if records wait for it and it commits none, for much longer than it took before."""

    def __init__(self) -> None:
        self._waits: dict[tuple[InstanceId, InstanceId], tuple[float, float]] = {}  # this one so far, and the last

    def find(self, rates: Rates) -> InstanceId | None:
        """Given the rates of each span in turn, a consumer that has stalled."""
        stalled = None
        for stream in (stream for edge in rates.edges for stream in edge.streams):
            pair, producer = (stream.producer, stream.consumer), rates.instances.get(stream.producer)
            waited, last = self._waits.get(pair, (0.0, 0.0))
            if producer is not None and stream.delay == math.inf:
                waited += producer.seconds
            elif waited:
                waited, last = 0.0, waited
            elif stream.delay or stream.records:  # it commits more often than it is looked at
                last = 0.0
            self._waits[pair] = (waited, last)
            if waited >= max(_STALL_SECONDS, _STALL_FACTOR * last):
                stalled = stream.consumer
        return stalled
