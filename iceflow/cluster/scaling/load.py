"""What the autoscaler measures between two reports: the load of each actor, and whether any consumer has stalled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from iceflow.model.graph import InstanceId
from iceflow.monitor.analysis.rates import Rates, StreamRates
from iceflow.monitor.report_rows import Report

_FULL = 0.5  # a queue counts as full at this share of its limit, since an acknowledgement frees a quarter at once
_STANDING_SECONDS = 1.5  # a queue in which records wait longer than this counts as full, whatever its limit
_STALL_SECONDS = 2.0  # a consumer has stalled after at least this long without a commit
_STALL_FACTOR = 3  # and after at least this many times the wait for its previous commit


class ActorLoad(NamedTuple):
    """One actor's load over a span of time. `taken` and `arrived` are records a second; the rest are shares of time."""

    seconds: float
    busy: tuple[float, ...]  # for each instance, the share in which it was working
    taken: float  # what the actor consumed
    arrived: float  # what its producers added to its input queues
    full: float = 0.0  # at least one of its input queues was full
    held: float = 0.0  # the most blocked of its producers was waiting for room
    blocked: float = 0.0  # its instances were waiting for room, on average
    crowded: float = 0.0  # at least one of its output queues was full
    cpu: float = 0.0  # its instances' threads were on a CPU, on average


def together(loads: Sequence[ActorLoad]) -> ActorLoad:
    """Combine the loads of spans in which the actor had the same instances, weighted by their lengths."""
    seconds = sum(load.seconds for load in loads)

    def mean(values: Sequence[float]) -> float:
        return sum(value * load.seconds for value, load in zip(values, loads, strict=True)) / seconds

    busy = tuple(map(mean, zip(*(load.busy for load in loads), strict=True)))
    _, _, *others = zip(*loads, strict=True)
    return ActorLoad(seconds, busy, *map(mean, others))


def load_of(name: str, before: Report, after: Report, rates: Rates) -> ActorLoad | None:
    """Return an actor's load, or None if its producers have finished or one of its instances is not running.

    A rescale cannot help at the end of the input, because records that were sent to one instance never go to another.
    """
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
    """Detects a consumer that has records waiting, and has committed none for much longer than it usually takes."""

    def __init__(self) -> None:
        # By producer and consumer: the seconds that records have waited for a commit so far, and the previous wait.
        self._waits: dict[tuple[InstanceId, InstanceId], tuple[float, float]] = {}

    def find(self, rates: Rates) -> InstanceId | None:
        """Return a consumer that has stalled, if there is one. Call this with the rates of each span in turn."""
        stalled = None
        for stream in (stream for edge in rates.edges for stream in edge.streams):
            pair, producer = (stream.producer, stream.consumer), rates.instances.get(stream.producer)
            waited, last = self._waits.get(pair, (0.0, 0.0))
            if producer is not None and stream.delay == math.inf:
                waited += producer.seconds
            elif waited:
                waited, last = 0.0, waited
            elif stream.delay or stream.records:  # the consumer commits at least once in every span
                last = 0.0
            self._waits[pair] = (waited, last)
            if waited >= max(_STALL_SECONDS, _STALL_FACTOR * last):
                stalled = stream.consumer
        return stalled
