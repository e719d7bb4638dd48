"""The actors behind `reduce`, `distinct`, `count` and `consolidate`."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import filterfalse, repeat
from typing import Any, TypeAlias

from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.basic import KeyedReduce, Operator
from iceflow.operators.collections.changes import Changes, check_records
from iceflow.operators.collections.history import CollectionHistory, check_depth, minimal
from iceflow.operators.collections.log import CHUNK_CHANGES, Diffs, Loaded, Multiset, Rounds

Logic: TypeAlias = Callable[[Any, Diffs], Diffs]  # from a key and its values to the output records
Tallied: TypeAlias = Callable[[Iterable[tuple[Any, int]]], list[Any]]  # from records and multiplicities to the output

INPUT, OUTPUT, TOTALS, ARRIVED = "input history", "output history", "totals", "arrived"


class CollectionReduce(Operator):
    """Keeps each key's output equal to `logic` of its input, at every time. Its records are `(key, (value, diff))`.

    A key is evaluated when its input changes, and then at each later time at which its history has an entry. Between
    those times its input and output are constant, so no other round and no other key is visited.
    """

    may_lose_input = False

    def __init__(self, depth: int, kind: str, logic: Logic) -> None:
        self._depth, self._kind, self._logic = depth, kind, logic

    def describe(self) -> str:
        return f"{self._kind} of a collection"

    def on_start(self) -> None:
        self._inputs = Loaded(CollectionHistory, self.state, INPUT)
        self._outputs = Loaded(CollectionHistory, self.state, OUTPUT)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        check_depth(tag, self._depth)
        if tag.loops or self.context.is_first(tag):  # in a loop, `LoopVariable` has waited for the earlier epochs
            self._add_input(records, tag)
        else:
            self.state.as_list("waiting", tag=tag).extend(records)
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        if waiting := self.take_list("waiting", tag=tag):
            self._add_input(waiting, tag)
        inputs, outputs = self._inputs.of_dimensions(tag), self._outputs.of_dimensions(tag)
        now = tag.loops
        keys, records, diffs = [], [], []  # the changes to the output
        again: defaultdict[Rounds, list[Any]] = defaultdict(list)
        later: set[Rounds] = set()
        for key in self.state.by_key("due", tag=tag):
            values, had = inputs.at(key, now, later), outputs.at(key, now, later)
            wanted = self._logic(key, values) if values else {}
            for record in had | wanted if wanted != had else ():
                if diff := wanted.get(record, 0) - had.get(record, 0):
                    keys.append(key)
                    records.append(record)
                    diffs.append(diff)
            if later:
                for rounds in minimal(later):
                    again[rounds].append(key)
                later.clear()
        self.state.drop("due", tag=tag)
        check_records(records)
        outputs.add(now, keys, records, diffs)
        self.send_by("out", list(zip(records, diffs, strict=True)), tag)
        for rounds, keys in again.items():
            self._make_due(keys, tag.with_(loops=rounds))
            self.notify_at(tag.with_(loops=rounds))

    def _add_input(self, records: list[Any], tag: Tag) -> None:
        self._inputs.of_dimensions(tag).add_records(tag.loops, records)
        self._make_due(map(operator.itemgetter(0), records), tag)

    def _make_due(self, keys: Iterable[Any], tag: Tag) -> None:
        due = self.state.by_key("due", tag=tag)
        due.update(dict.fromkeys(filterfalse(due.__contains__, keys)))


class TallyInLoop(CollectionReduce):
    """`distinct` or `count` in a loop. It takes changes, and treats each record as a key whose only value is None."""

    def __init__(self, depth: int, kind: str, tallied: Tallied) -> None:
        super().__init__(depth, kind, lambda record, values: dict.fromkeys(tallied([(record, values[None])]), 1))

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        changes = zip(records, _diffs_of(records), strict=True)
        super().on_recv(port, [(change[0], (None, diff)) for change, diff in changes if diff], tag)


class Tally(Operator):
    """`distinct` or `count` outside loops. It takes changes, and keeps only each record's multiplicity."""

    may_lose_input = False

    def __init__(self, kind: str, tallied: Tallied) -> None:
        self._kind, self._tallied = kind, tallied

    def describe(self) -> str:
        return f"{self._kind} of a collection"

    def on_start(self) -> None:
        self._totals = Loaded(Multiset, self.state, TOTALS)  # of the complete epochs
        self._arrived = Loaded(Multiset, self.state, ARRIVED)  # for each of the others

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        check_depth(tag, 0)
        self._arrived.at(tag).add([record for record, _ in records], _diffs_of(records))
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        totals, arrived = self._totals.of_dimensions(tag), self._arrived.at(tag)
        records, had = arrived.counts, dict.fromkeys(self._output_for(arrived.counts, totals) if totals else ())
        is_all_new = not totals
        totals.absorb(arrived)
        wanted = self._tallied(records.items()) if is_all_new else self._output_for(records, totals)
        changes: Changes = list(zip(filterfalse(had.__contains__, wanted) if had else wanted, repeat(1)))
        if had:
            changes += zip(filterfalse(set(wanted).__contains__, had), repeat(-1))
        for start in range(0, len(changes), CHUNK_CHANGES):
            self.send_by("out", changes[start : start + CHUNK_CHANGES], tag)
        self._arrived.drop(tag)

    def _output_for(self, records: Diffs, totals: Multiset) -> list[Any]:
        return self._tallied(zip(records, map(totals.counts.get, records, repeat(0)), strict=True))


@stored_as("KeyedReduce")
class AlreadySummed(KeyedReduce):
    """Consolidates changes that name no record twice at one time. So it only has to keep their times in order."""

    def __init__(self) -> None:
        super().__init__(operator.add, None)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        if self.context.is_first(tag):
            self.send_by("out", records, tag)
        else:
            super().on_recv(port, records, tag)


def _diffs_of(changes: list[Any]) -> list[int]:
    """Signed packets of format 1, which cannot be converted, have `(None, diff)` in the place of the diff."""
    return [diff if type(diff) is int else diff[1] for _, diff in changes]
