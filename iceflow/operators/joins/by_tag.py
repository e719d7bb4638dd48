"""The actors behind `join`, which matches the pairs of equal key within one tag."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.model.tags import Tag
from iceflow.model.times import BEFORE_ALL
from iceflow.operators.joins.portions import PortionedJoin
from iceflow.operators.joins.sides import LEFT, OTHER_SIDE, OUTER_SIDES, SIDES, kind_of_join, matches
from iceflow.runtime.actors.inspected import for_each_tag

_key_of = itemgetter(0)


class HashJoin(PortionedJoin):
    """A symmetric hash join: it keeps both sides, and sends a match as soon as its second half arrives.

    Neither input ever waits for the other, and once one is complete the other's values are kept only if they must be.

    A match has the later event time of its two halves. In a left or a right join it has the time of that half.
    Where times are needed, each value is kept as `(value, time)`.
    """

    inputs = SIDES
    state_is_keyed = True
    per_tag_step = "join"

    def __init__(self, how: str) -> None:
        self._how, self._outer = how, OUTER_SIDES[how]
        self.timed_inputs = self._outer or None  # an unmatched record has no other time than its own
        self.needs_times_on_all_inputs = bool(self._outer)

    def describe(self) -> str:
        return kind_of_join(self._how, "join")

    def match(self, side: str, batch: RecordBatch, matched: int | None) -> None:
        records, tag = batch.rows, batch.tag
        partners: list[Sequence[Any]] = []
        done = len(records)
        if theirs := self.state.by_key(OTHER_SIDE[side], tag=tag):
            partners, done = self.portion(side, batch, matched, theirs.peek_each(map(_key_of, records), ()))
            records = records[: len(partners)]
        if self.context.timed:
            times = batch.times or repeat(BEFORE_ALL)
            records = [(key, (value, time)) for (key, value), time in zip(records, times, strict=False)]
        self._send(matches(records, partners, is_left=side == LEFT), tag)
        if kept := self._still_needed(side, records[:done], tag):
            self.state.by_key(side, tag=tag).append_pairs(kept)
        self.notify_at(tag)

    def show_key(self, key: Any) -> Any:
        kept: dict[Tag, dict[str, list[Any]]] = {}
        for side in SIDES:
            for tag, values in self.entries_by_tag(side, key):
                sides = kept.setdefault(tag, {name: [] for name in SIDES})
                sides[side] = [value for value, _ in values] if self.context.timed else values
        return for_each_tag(kept.items())

    def _still_needed(self, side: str, pairs: list[Any], tag: Tag) -> list[Any]:
        """Return the pairs that may yet be matched, or that are needed to find the unmatched values of either side."""
        other = OTHER_SIDE[side]
        if other in self._outer or not self.context.has_had_all(other, tag):
            return pairs
        theirs = self.state.by_key(other, tag=tag)
        return [pair for pair in pairs if pair[0] not in theirs] if side in self._outer else []

    def unmatched_values(self, tag: Tag) -> Iterator[Any]:
        nothing = (None, BEFORE_ALL) if self.context.timed else None
        for side in self._outer:
            ours, theirs = self.state.by_key(side, tag=tag).peek_items(), self.state.by_key(OTHER_SIDE[side], tag=tag)
            for key, values in ours:
                if key not in theirs:
                    for value in values:
                        yield key, (value, nothing) if side == LEFT else (nothing, value)

    def send_unmatched(self, values: list[Any], tag: Tag) -> None:
        self._send(values, tag)

    def least_unmatched_time(self, tag: Tag) -> int | None:
        if not self.context.timed:
            return None
        return int(min(max(ours[1], theirs[1]) for _, (ours, theirs) in self.unmatched_values(tag)))

    def finish(self, tag: Tag) -> None:
        for side in SIDES:
            self.state.drop(side, tag=tag)

    def _send(self, results: list[Any], tag: Tag) -> None:
        times = None
        if self.context.timed:
            times = [max(ours[1], theirs[1]) for _, (ours, theirs) in results]
            results = [(key, (ours[0], theirs[0])) for key, (ours, theirs) in results]
        self.send_batch("out", RecordBatch(results, tag, times))


class ConstantJoin(PortionedJoin):
    """A join, inside a loop, with a TSet that is the same in every round. That side is shuffled and indexed once.

    The constant side all arrives in round 0. Records of the varying side wait until that round is complete, and after
    that are matched at once. If `swapped`, the constant side is the left one. `keep_unmatched` is about the
    varying side.
    """

    inputs = ("varying", "constant")
    per_tag_step = "join"

    def __init__(self, *, keep_unmatched: bool, swapped: bool) -> None:
        self._if_no_match = (None,) if keep_unmatched else ()  # the partners of a value that has none
        self._swapped = swapped

    def describe(self) -> str:
        varying, constant = reversed(SIDES) if self._swapped else SIDES
        return kind_of_join(varying if self._if_no_match else "inner", f"join with a constant {constant} side")

    def match(self, side: str, batch: RecordBatch, matched: int | None) -> None:
        tag, round_0 = batch.tag, batch.tag.in_round(0)
        self.notify_at(tag.after_rounds())
        if side == "constant":
            self.state.by_key("constant", tag=round_0).append_pairs(batch.rows)
        elif self.state.as_set("complete", tag=round_0):
            self._probe(batch, matched)
        else:
            self.state.as_list("waiting", tag=tag).extend(batch.rows)
            self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        round_0 = tag.in_round(0)
        if tag == tag.after_rounds():
            self.state.drop("constant", tag=round_0)
            self.state.drop("complete", tag=round_0)
        else:
            self.state.as_set("complete", tag=round_0).add(True)
            self._probe(RecordBatch(self.take_list("waiting", tag=tag), tag), None)

    def _probe(self, batch: RecordBatch, matched: int | None) -> None:
        constant = self.state.by_key("constant", tag=batch.tag.in_round(0))
        found = constant.peek_each(map(_key_of, batch.rows), self._if_no_match)
        partners, _ = self.portion("varying", batch, matched, found)
        self.send_batch("out", RecordBatch(matches(batch.rows, partners, is_left=not self._swapped), batch.tag))
