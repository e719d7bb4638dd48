"""Backpressure: whether an instance has room for output, and how many records a turn should take to fit that room."""

import math
from collections.abc import Mapping

from iceflow.model.graph import Graph, InstanceId
from iceflow.net.clock import Clock
from iceflow.stream.producing.backlog import AcknowledgedBacklog
from iceflow.stream.producing.pace import FIRST_RECORDS

_SHARE = 4  # a turn should fill about a quarter of what a consumer may have under way
_GROWTH = 16  # the most that a turn grows by, since a few records say little about their output


class Backpressure:
    """Watches the backlogs of one instance's consumers.

    Backlogs on feedback edges never count. So an instance only waits for actors further down an acyclic graph, and a
    loop cannot deadlock.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # For each edge: whether any one of its consumers will do, and their backlogs.
        self._edges: list[tuple[bool, list[AcknowledgedBacklog]]] = []
        self._allowance: float = FIRST_RECORDS
        self._before: list[tuple[AcknowledgedBacklog, int]] = []

    def rewire(self, graph: Graph, instance: InstanceId, backlogs: Mapping[InstanceId, AcknowledgedBacklog]) -> None:
        self._edges = [
            (
                edge.link == "partition",
                [backlogs[c] for c in graph.actors[edge.target].ids if edge.joins(instance.number, c.number)],
            )
            for edge in graph.edges_from(instance.actor).values()
            if not edge.feedback
        ]

    @property
    def full(self) -> bool:
        """Whether the instance must pause. A partition edge needs one consumer with room, and any other edge needs all.

        A consumer is `full` by bytes, or `behind` by time. Waiting for one that is down helps nobody, so then only the
        bytes count.
        """
        now = self._clock.now()
        for any_will_do, backlogs in self._edges:
            if not any_will_do:
                if any(backlog.full or (backlog.behind and not backlog.is_silent(now)) for backlog in backlogs):
                    return True
            elif all(backlog.full or backlog.behind for backlog in backlogs):
                can_buffer = all(backlog.is_silent(now) and not backlog.full for backlog in backlogs)
                if not can_buffer:
                    return True
        return False

    def begin_turn(self) -> float:
        """Return how many records the next turn should take."""
        now = self._clock.now()
        paced = (backlog for _, backlogs in self._edges for backlog in backlogs if backlog.pace is not None)
        self._before = [(backlog, backlog.records_added) for backlog in paced if not backlog.is_silent(now)]
        return self._allowance if self._before else math.inf

    def end_turn(self, taken: int) -> None:
        """Adjust that number, once the output of a turn that took `taken` records has been published."""
        if taken:
            fits = (
                backlog.pace.limit / _SHARE / (backlog.records_added - before)
                for backlog, before in self._before
                if backlog.pace is not None and backlog.records_added > before
            )
            wanted = taken * min(fits, default=math.inf)
            self._allowance = max(min(wanted, max(self._allowance, _GROWTH * taken)), 1)
