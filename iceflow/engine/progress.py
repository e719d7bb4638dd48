"""Progress inside a loop: Naiad's counts of pointstamps, with no central tracker.

A pointstamp is a time at the input or the output of one of the loop's actors. Its count says how many things could
still cause a record there: objects in flight to that input, once for each consumer, and instances that claim it. An
instance claims its input for what may still enter from outside the loop, and its output for its pending notifications.

Each instance publishes the net changes of each commit in a numbered log, and every member adds up all the logs, each in
its order. A commit that retires a pointstamp adds its consequences in the same entry or an earlier one, so however the
logs interleave, a member never sees less outstanding work than there is.
"""

import heapq
from collections.abc import Iterable
from typing import Any, TypeAlias

from iceflow.model.errors import Malformed
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.model.messages import read_message, write_message
from iceflow.model.tags import Time, at_or_before, earliest
from iceflow.stream.window import ENTRY_BYTES

Pointstamp: TypeAlias = tuple[int, Time]  # the place is twice the actor's number in the loop, plus 1 for its output
Changes: TypeAlias = list[tuple[Pointstamp, int]]


def parse_changes(depths: list[int], content: bytes) -> Changes:
    """`depths` is the number of loop counters at each of the loop's actors."""
    row = (int, int, [int], int)
    message = read_message(content, up=[row], down=[row])
    changes = []
    for sign, rows in ((1, message["up"]), (-1, message["down"])):
        for place, epoch, loops, count in rows:
            if place >= 2 * len(depths) or len(loops) != depths[place // 2]:
                raise Malformed("a pointstamp that is not in this loop")
            changes.append(((place, (epoch, tuple(loops))), sign * count))
    return changes


class LoopProgress:
    """One member's view of an outermost loop."""

    def __init__(self, graph: Graph, instance: InstanceId, saved: Any = None) -> None:
        members = graph.loop_members(instance.actor)
        self._inputs = {spec.name: 2 * number for number, spec in enumerate(members)}
        self._input = self._inputs[instance.actor]
        self._alone = sum(spec.instances for spec in members) == 1  # then nobody reads its log
        self._zeros = (0,) * len(graph.actors[instance.actor].loops)
        self._leaving: dict[int, list[tuple[Edge, int]]] = {place + 1: [] for place in self._inputs.values()}
        for edge in graph.edges:
            if self.within(edge):
                self._leaving[self._inputs[edge.source] + 1].append((edge, self._inputs[edge.target]))
        self._per_entry = ENTRY_BYTES // (32 + 9 * max(len(spec.loops) for spec in members))
        self._unpublished: dict[Pointstamp, int] = {}
        self._frontier: list[Time] | None = None
        # Every member starts with a claim on its input at the earliest time, which all the others assume.
        self._counts: dict[Pointstamp, int] = {
            (self._inputs[spec.name], (0, (0,) * len(spec.loops))): spec.instances for spec in members
        }
        self._claims: list[Pointstamp] = [(self._input, (0, self._zeros))]
        if saved is not None:
            self._counts, self._claims = dict(saved[0]), list(saved[1])

    @property
    def saved(self) -> Any:
        return list(self._counts.items()), self._claims

    def within(self, edge: Edge) -> bool:
        return edge.source in self._inputs and edge.target in self._inputs

    def learn(self, changes: Changes) -> None:
        for pointstamp, change in changes:
            _add(self._counts, pointstamp, change)
        self._frontier = None

    def count_objects(self, edge: Edge, sent_at: Time, change: int) -> None:
        """Objects were sent on, or with a negative `change` taken from, an edge `within` the loop."""
        self._change((self._inputs[edge.target], edge.carry(sent_at)), change)

    def claim(self, entering: int | None, held: Iterable[Time]) -> None:
        """Replace this instance's claims: the earliest epoch that may yet enter here, and the times it may send at."""
        claims = [(self._input + 1, time) for time in earliest(held)]
        if entering is not None:
            claims.append((self._input, (entering, self._zeros)))
        if claims != self._claims:
            for pointstamp in claims:
                self._change(pointstamp, 1)
            for pointstamp in self._claims:
                self._change(pointstamp, -1)
            self._claims = claims

    def frontier(self) -> list[Time]:
        """The earliest times at which a record could still reach this actor."""
        if self._frontier is None:
            self._frontier = self._propagate()
        return self._frontier

    def take_entries(self) -> list[bytes]:
        """The log entries for what changed here. If one is not enough, increases come first, which is always safe."""
        changes = sorted(self._unpublished.items(), key=lambda change: change[1] < 0)
        self._unpublished.clear()
        if self._alone:
            return []
        entries = []
        for at in range(0, len(changes), self._per_entry):
            part = changes[at : at + self._per_entry]
            up = [(place, *time, count) for (place, time), count in part if count > 0]
            down = [(place, *time, -count) for (place, time), count in part if count < 0]
            entries.append(write_message(up=up, down=down))
        return entries

    def _change(self, pointstamp: Pointstamp, change: int) -> None:
        _add(self._counts, pointstamp, change)
        _add(self._unpublished, pointstamp, change)
        self._frontier = None

    def _propagate(self) -> list[Time]:
        """Carry every pointstamp along the edges. A lap of a cycle gives a later time, which stops at the earlier one.

        A negative count, seen when a consumer's log is ahead of the producer's, is treated as outstanding too.
        """
        reached: dict[int, list[Time]] = {}
        todo = sorted((time, place) for place, time in self._counts)
        while todo:
            time, place = heapq.heappop(todo)
            known = reached.setdefault(place, [])
            if any(at_or_before(earlier, time) for earlier in known):
                continue
            known.append(time)
            if place % 2:
                for edge, target in self._leaving[place]:
                    heapq.heappush(todo, (edge.carry(time), target))
            else:
                heapq.heappush(todo, (time, place + 1))
        return earliest(reached.get(self._input, ()))


def _add(counts: dict[Pointstamp, int], pointstamp: Pointstamp, change: int) -> None:
    if total := counts.get(pointstamp, 0) + change:
        counts[pointstamp] = total
    else:
        counts.pop(pointstamp, None)
