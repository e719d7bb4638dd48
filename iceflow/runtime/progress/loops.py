"""Progress inside a loop: knowing when a round is complete, by Naiad's pointstamp counts and with no central tracker.

A pointstamp is a time at the input or the output of one of the loop's actors. Its count says how many things could
still cause a record there. Those are the objects in flight to that input, once for each consumer, and the instances
that claim it. An instance claims its input for what may still enter from outside the loop, and its output for its
pending notifications.

Each instance publishes the net changes of each commit in a numbered log. Every member of the loop adds up all the logs,
each in its own order. A commit that removes a pointstamp adds its consequences in the same entry or an earlier one. So
however the logs interleave, a member never sees less outstanding work than there is.
"""

import heapq
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias, TypeVar

from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.model.tags import LogicalTime, earliest
from iceflow.stream.protocol.manifest import ENTRY_BYTES, chain_hash

K = TypeVar("K")
# The place is twice the actor's number in the loop, plus 1 for its output.
Pointstamp: TypeAlias = tuple[int, LogicalTime]


class _Change(NamedTuple):
    place: Count
    epoch: Count
    loops: tuple[Count, ...]
    amount: Count


class _ProgressEntry(Message):
    """One entry of a member's log, as it is sent. Entries are chained by hash, so that a rewritten log is noticed."""

    up: list[_Change]
    down: list[_Change]
    previous: bytes


class ProgressUpdate(NamedTuple):
    """An entry that has been read and checked."""

    changes: list[tuple[Pointstamp, int]]
    previous: bytes  # the hash of the entry before
    chain: bytes  # its own hash


class SavedLoop(NamedTuple):
    counts: list[tuple[Pointstamp, int]]
    claims: list[Pointstamp]
    chain: bytes  # the hash of this member's last entry


def parse_progress(depths: list[int], content: bytes) -> ProgressUpdate:
    """Read an entry, or raise `Malformed`. `depths` has the number of loop counters at each of the loop's actors."""
    entry, changes = decode(content, _ProgressEntry), []
    for sign, rows in ((1, entry.up), (-1, entry.down)):
        for place, epoch, loops, amount in rows:
            if place // 2 >= len(depths) or len(loops) != depths[place // 2]:
                raise Malformed("a pointstamp that is not in this loop")
            changes.append(((place, (epoch, loops)), sign * amount))
    return ProgressUpdate(changes, entry.previous, chain_hash(content))


class LoopProgress:
    """One instance's view of the pointstamps in its outermost loop."""

    def __init__(self, graph: Graph, instance: InstanceId, saved: SavedLoop | None = None) -> None:
        members = graph.loop_members(instance.actor)
        self._inputs = {spec.name: 2 * number for number, spec in enumerate(members)}
        self._input = self._inputs[instance.actor]
        self._zeros = (0,) * len(graph.actors[instance.actor].loops)
        self._leaving: dict[int, list[tuple[Edge, int]]] = {place + 1: [] for place in self._inputs.values()}
        for edge in graph.edges:
            if self.within(edge):
                self._leaving[self._inputs[edge.source] + 1].append((edge, self._inputs[edge.target]))
        self._per_entry = ENTRY_BYTES // (32 + 9 * max(len(spec.loops) for spec in members))
        self._has_readers = sum(spec.instances for spec in members) > 1
        self._unpublished: dict[Pointstamp, int] = {}
        self._counts: list[dict[LogicalTime, int]] = [{} for _ in range(2 * len(members))]  # by place
        self._earliest: list[list[LogicalTime]] = [[] for _ in self._counts]  # of each place's times
        self._touched: set[int] = set()  # the places for which that has to be worked out again
        self._frontier: list[LogicalTime] = []
        # Every member starts with a claim on its input at the earliest time, which all the others assume.
        counts = [((self._inputs[spec.name], (0, (0,) * len(spec.loops))), spec.instances) for spec in members]
        self._claims: list[Pointstamp] = [(self._input, (0, self._zeros))]
        self._chain = b""  # of the last entry that was taken
        if saved is not None:
            counts, self._claims, self._chain = saved
        self.learn(counts)

    def saved(self) -> SavedLoop:
        counts = [((place, time), n) for place, times in enumerate(self._counts) for time, n in times.items()]
        return SavedLoop(counts, self._claims, self._chain)

    def within(self, edge: Edge) -> bool:
        return edge.source in self._inputs and edge.target in self._inputs

    def learn(self, changes: Iterable[tuple[Pointstamp, int]]) -> None:
        """Apply changes that another member has published."""
        for (place, time), change in changes:
            _add(self._counts[place], time, change)
            self._touched.add(place)

    def count_objects(self, edge: Edge, sent_at: LogicalTime, change: int) -> None:
        """Count objects that were sent on an edge or, with a negative `change`, taken from it."""
        if self.within(edge):
            self._change((self._inputs[edge.target], edge.carry(sent_at)), change)

    def claim(self, entering: int | None, held: Iterable[LogicalTime]) -> None:
        """Replace this instance's claims: the earliest epoch that may still enter, and the times that it holds."""
        claims = [(self._input + 1, time) for time in earliest(held)]
        if entering is not None:
            claims.append((self._input, (entering, self._zeros)))
        if claims != self._claims:
            for pointstamp in claims:
                self._change(pointstamp, 1)
            for pointstamp in self._claims:
                self._change(pointstamp, -1)
            self._claims = claims

    def frontier(self) -> list[LogicalTime]:
        """Return the earliest logical times at which a record could still reach this actor."""
        moved = False
        while self._touched:
            place = self._touched.pop()
            times = _earliest(self._counts[place])
            moved |= times != self._earliest[place]
            self._earliest[place] = times
        if moved:
            self._frontier = self._propagate()
        return self._frontier

    def take_entries(self) -> list[bytes]:
        """Return the log entries for this turn's changes. If several are needed, the increases come first."""
        changes = sorted(self._unpublished.items(), key=lambda change: change[1] < 0) if self._has_readers else []
        self._unpublished.clear()
        entries = []
        for at in range(0, len(changes), self._per_entry):
            part = changes[at : at + self._per_entry]
            up = [_Change(place, *time, count) for (place, time), count in part if count > 0]
            down = [_Change(place, *time, -count) for (place, time), count in part if count < 0]
            entries.append(encode(_ProgressEntry(up, down, self._chain)))
            self._chain = chain_hash(entries[-1])
        return entries

    def _change(self, pointstamp: Pointstamp, change: int) -> None:
        place, time = pointstamp
        _add(self._counts[place], time, change)
        _add(self._unpublished, pointstamp, change)
        self._touched.add(place)

    def _propagate(self) -> list[LogicalTime]:
        """Follow every pointstamp along the edges, and return the earliest times that reach this actor's input.

        The search ends because each lap of a cycle gives a later time than one that has been seen. A count can be
        negative when a consumer's log is read ahead of its producer's, and that counts as outstanding work too.
        """
        reached: dict[int, list[LogicalTime]] = {}
        todo = sorted((time, place) for place, times in enumerate(self._earliest) for time in times)
        while todo:
            time, place = heapq.heappop(todo)
            known = reached.setdefault(place, [])
            if known and known[-1][1] <= time[1]:  # times come by rising epoch, so the last has the least counters
                continue
            known.append(time)
            if place % 2:
                for edge, target in self._leaving[place]:
                    heapq.heappush(todo, (edge.carry(time), target))
            else:
                heapq.heappush(todo, (time, place + 1))
        return earliest(reached.get(self._input, ()))


def _earliest(times: Collection[LogicalTime]) -> list[LogicalTime]:
    if times and (least := min(times))[0] == max(times)[0]:  # within one epoch, times are totally ordered
        return [least]
    return earliest(times)


def _add(counts: dict[K, int], key: K, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)
