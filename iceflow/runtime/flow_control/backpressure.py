"""Whether an instance has room for output, and how many records a turn should take so as to fit it."""

import math
from collections.abc import Mapping

from iceflow.model.graph import Graph, InstanceId
from iceflow.stream.producing.log import AcknowledgedLog
from iceflow.stream.producing.pace import FIRST_RECORDS

_SHARE = 4  # a turn makes about this part of what a consumer may have under way
_GROWTH = 16  # at most, from one turn to the next: a few records say little about what each makes


class Backpressure:
    """Backlogs on feedback edges never count, so an instance only waits for actors further down an acyclic graph."""

    def __init__(self) -> None:
        self._edges: list[tuple[bool, list[AcknowledgedLog]]] = []  # whether any one consumer will do, and the lanes
        self._allowance: float = FIRST_RECORDS
        self._before: list[tuple[AcknowledgedLog, int]] = []

    def rewire(self, graph: Graph, instance: InstanceId, lanes: Mapping[InstanceId, AcknowledgedLog]) -> None:
        self._edges = [
            (
                edge.link == "partition",
                [lanes[c] for c in graph.actors[edge.target].ids if edge.joins(instance.number, c.number)],
            )
            for edge in graph.edges_from(instance.actor).values()
            if not edge.feedback
        ]

    @property
    def full(self) -> bool:
        """Nobody's delay is shortened by waiting for a consumer that is down, so then only the bytes count."""
        for any_will_do, lanes in self._edges:
            if not any_will_do:
                if any(lane.full or (lane.behind and not lane.silent) for lane in lanes):
                    return True
            elif all(lane.full or lane.behind for lane in lanes) and not all(a.silent and not a.full for a in lanes):
                return True
        return False

    def begin_turn(self) -> float:
        """The records that it should take."""
        paced = (lane for _, lanes in self._edges for lane in lanes if lane.pace is not None and not lane.silent)
        self._before = [(lane, lane.records) for lane in paced]
        return self._allowance if self._before else math.inf

    def end_turn(self, taken: int) -> None:
        """It took this many, and what it made of them has been published."""
        if taken:
            fits = (
                lane.pace.limit / _SHARE / (lane.records - before)
                for lane, before in self._before
                if lane.pace is not None and lane.records > before
            )
            wanted = taken * min(fits, default=math.inf)
            self._allowance = max(min(wanted, max(self._allowance, _GROWTH * taken)), 1)
