"""Progress inside a loop: knowing when a round is complete, by Naiad's pointstamp counts and with no central tracker.

A pointstamp is a time at the input or the output of one of the loop's actors. Its count says how many things could
still cause a record there. Those are the objects in flight to that input, once for each consumer, and the instances
that claim it. An instance claims its input for what may still enter from outside the loop, and its output for its
pending notifications.

Each instance publishes the net changes of its commits in a numbered log. Every member of the loop adds up all the logs,
each in its own order. A commit that removes a pointstamp adds its consequences in the same entry or an earlier one. So
however the logs interleave, a member never sees less outstanding work than there is.

An instance often takes the objects of one round in several turns. It keeps those changes back, as Naiad's accumulators
do, while work further upstream can still bring more of that round. That work holds up all that the objects would, so
nobody waits longer. Nor can two instances wait for each other, since each waits only for something strictly earlier.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from operator import add, itemgetter
from typing import TypeAlias, TypeVar

import msgspec

from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.model.tags import LogicalTime, Tag, at_or_before, earliest
from iceflow.stream.protocol.manifest import ENTRY_BYTES, chain_hash

K = TypeVar("K")
# The place is twice the actor's number in the loop, plus 1 for its output.
Pointstamp: TypeAlias = tuple[int, LogicalTime]
_Change: TypeAlias = tuple[Count, Count, tuple[Count, ...], Count]  # the place, the epoch, the loop counters, how many
# What a path does to a record's loop counters, which Naiad calls its summary: how many of the counters are kept, and
# what comes out if they are all 0.
_Path: TypeAlias = tuple[int, tuple[int, ...]]


class _ProgressEntry(Message):
    """One entry of a member's log, as it is sent. Entries are chained by hash, so that a rewritten log is noticed."""

    up: list[_Change]
    down: list[_Change]
    previous: bytes


class ProgressUpdate(msgspec.Struct):
    """An entry that has been read and checked."""

    changes: list[tuple[Pointstamp, int]]
    previous: bytes  # the hash of the entry before
    chain: bytes  # its own hash


class SavedLoop(msgspec.Struct, array_like=True):
    counts: list[tuple[Pointstamp, int]]
    claims: list[Pointstamp]
    chain: bytes  # the hash of this member's last entry
    unpublished: list[tuple[Pointstamp, int]] = []  # changes that are in `counts`, and in no entry yet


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
            if edge.source in self._inputs and edge.target in self._inputs:
                self._leaving[self._inputs[edge.source] + 1].append((edge, self._inputs[edge.target]))
        self._per_entry = ENTRY_BYTES // (32 + 9 * max(len(spec.loops) for spec in members))
        self._has_readers = sum(spec.instances for spec in members) > 1
        self._unpublished: dict[Pointstamp, int] = {}
        self._counts: list[dict[LogicalTime, int]] = [{} for _ in range(2 * len(members))]  # by place
        self._earliest: list[list[LogicalTime]] = [[] for _ in self._counts]  # of each place's times
        self._arrivals = self._earliest.copy()  # the times at which those could reach this actor
        self._touched: set[int] = set()  # the places for which both have to be worked out again
        self._paths: dict[int, list[_Path]] = {}  # from a place to this actor's input
        self._frontier: list[LogicalTime] = []
        self._has_left = False
        self._claimed: tuple[object, ...] | None = None  # the last arguments of `claim`
        # Every member starts with a claim on its input at the earliest time, which all the others assume.
        counts = [((self._inputs[spec.name], (0, (0,) * len(spec.loops))), spec.instances) for spec in members]
        self._claims: list[Pointstamp] = [(self._input, (0, self._zeros))]
        self._chain = b""  # of the last entry that was taken
        if saved is not None:
            counts, self._claims, self._chain = saved.counts, saved.claims, saved.chain
            self._unpublished.update(saved.unpublished)
        self.learn(counts)

    def saved(self) -> SavedLoop:
        counts = [((place, time), n) for place, times in enumerate(self._counts) for time, n in times.items()]
        return SavedLoop(counts, self._claims, self._chain, list(self._unpublished.items()))

    def learn(self, changes: Iterable[tuple[Pointstamp, int]]) -> None:
        """Apply changes that another member has published."""
        for (place, time), change in changes:
            _add(self._counts[place], time, change)
            self._touched.add(place)

    def count_objects(self, edge: Edge, sent_at: LogicalTime, change: int) -> None:
        """Count objects that were sent on an edge or, with a negative `change`, taken from it."""
        if edge.source in self._inputs and edge.target in self._inputs:
            self._change((self._inputs[edge.target], edge.carry(sent_at)), change)

    def count_mixed_object(self, edge: Edge, tags: list[Tag], change: int) -> None:
        """Count an object with records of these tags at its earliest times, which hold up all that the others would."""
        for time in _earliest([(tag.epoch, tag.loops) for tag in tags]):
            self.count_objects(edge, time, change)

    def claim(self, entering: int | None, held: list[LogicalTime], waiting: Sequence[LogicalTime] = ()) -> None:
        """Replace this instance's claims.

        They are the earliest epoch that may still enter, the earliest times that it holds, and those of the input that
        it has taken and not yet processed.
        """
        if (entering, held, waiting) == self._claimed:
            return
        self._claimed = (entering, held, waiting)
        claims = [(self._input + 1, time) for time in held]
        if waiting:
            claims += [(self._input, time) for time in waiting]
        if entering is not None:
            claims.append((self._input, (entering, self._zeros)))
        for pointstamp in claims:
            self._change(pointstamp, 1)
        for pointstamp in self._claims:
            self._change(pointstamp, -1)
        self._claims = claims

    def leave(self) -> None:
        """Give up all claims. No change is kept back any more, since this member may hear no more of the others."""
        self._has_left = True
        self.claim(None, [])

    def frontier(self) -> list[LogicalTime]:
        """Return the earliest logical times at which a record could still reach this actor, by rising epoch.

        A count can be negative when a consumer's log is read ahead of its producer's. That is outstanding work too.
        """
        moved = False
        while self._touched:
            place = self._touched.pop()
            if (times := _earliest(self._counts[place])) != self._earliest[place]:
                self._earliest[place], self._arrivals[place], moved = times, self._arrivals_from(place, times), True
        if moved:
            self._frontier = earliest(chain.from_iterable(self._arrivals))
        return self._frontier

    def must_publish(self) -> bool:
        """Whether there are changes that another member may be waiting for."""
        taken_at = None
        for (place, time), change in self._unpublished.items():
            if place == self._input and change < 0 and taken_at is None:
                taken_at = time
            elif place != self._input + 1 or change < 0:  # anything but a new claim on its output
                return True
        if taken_at is None or self._has_left:
            return bool(self._unpublished)
        self.frontier()
        for place, arrivals in enumerate(self._arrivals):
            for time in arrivals:
                if place != self._input and at_or_before(time, taken_at):
                    return False
        return True

    def take_entries(self) -> list[bytes]:
        """Return the log entries that are due. If several are needed, the increases come first."""
        if self._has_readers and not self.must_publish():
            return []
        changes = sorted(self._unpublished.items(), key=itemgetter(1), reverse=True) if self._has_readers else []
        self._unpublished.clear()
        entries = []
        for at in range(0, len(changes), self._per_entry):
            entry = _ProgressEntry([], [], self._chain)
            for (place, (epoch, loops)), count in changes[at : at + self._per_entry]:
                (entry.up if count > 0 else entry.down).append((place, epoch, loops, abs(count)))
            entries.append(encode(entry))
            self._chain = chain_hash(entries[-1])
        return entries

    def _change(self, pointstamp: Pointstamp, change: int) -> None:
        place, time = pointstamp
        _add(self._counts[place], time, change)
        _add(self._unpublished, pointstamp, change)
        self._touched.add(place)

    def _arrivals_from(self, place: int, times: list[LogicalTime]) -> list[LogicalTime]:
        """Return the times that records would have at this actor's input if they set out from `place` at `times`."""
        arrivals = []
        for epoch, loops in times:
            if place not in self._paths:
                self._paths[place] = self._shortest_paths(place, len(loops))
            for kept, offsets in self._paths[place]:
                arrivals.append((epoch, (*map(add, loops[:kept], offsets), *offsets[kept:])))
        return arrivals

    def _shortest_paths(self, start: int, depth: int) -> list[_Path]:
        """Return the paths to this actor's input that add the least, one for each number of counters that are kept.

        The search ends because each lap of a cycle adds more than a path that has been seen.
        """
        least: dict[int, dict[int, tuple[int, ...]]] = {}  # by the place that is reached, and by the counters kept
        todo = [(start, depth, (0,) * depth)]
        for place, kept, offsets in todo:
            known = least.setdefault(place, {})
            if kept in known and known[kept] <= offsets:
                continue
            known[kept] = offsets
            if place % 2:
                todo += [(to, min(kept, edge.keep), edge.carry((0, offsets))[1]) for edge, to in self._leaving[place]]
            else:
                todo.append((place + 1, kept, offsets))
        return list(least.get(self._input, {}).items())


def _earliest(times: Collection[LogicalTime]) -> list[LogicalTime]:
    if not times:
        return []
    least = min(times)
    return [least] if least[0] == max(times)[0] else earliest(times)  # within one epoch, times are totally ordered


def _add(counts: dict[K, int], key: K, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)
