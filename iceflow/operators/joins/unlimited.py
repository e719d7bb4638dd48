"""The actor behind `join(within=math.inf)`, which matches all pairs of equal key across epochs."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, TypeAlias

from iceflow.codec.batch import RecordBatch
from iceflow.model.tags import MAX_EPOCH, Tag
from iceflow.model.times import LateTime
from iceflow.operators.joins.portions import PortionedJoin
from iceflow.operators.joins.sides import LEFT, OTHER_SIDE, OUTER_SIDES, SIDES, kind_of_join, unmatched
from iceflow.operators.timed import Results
from iceflow.runtime.actors.inspected import for_each_scope

_Row: TypeAlias = tuple[Any, Any, int, Any]  # a key, a value, its epoch, and its event time or None


class UnlimitedJoin(PortionedJoin):
    """Keeps every value for ever, and sends a match as soon as its second half arrives. It needs no event times.

    A match has the later time and the later epoch of its two halves. A value is known to be unmatched only when the
    input ends, and until then the actor holds that value's epoch.
    """

    inputs = SIDES
    state_is_keyed = needs_times_on_all_inputs = True

    def __init__(self, how: str, *, has_live_epochs: bool) -> None:
        """Live epochs only say when records came. None of them is held, and unmatched values get the last one."""
        self._how, self._outer, self._has_live_epochs = how, OUTER_SIDES[how], has_live_epochs
        self.timed_inputs = () if self._outer else None

    def describe(self) -> str:
        return kind_of_join(self._how, "unlimited join")

    def on_start(self) -> None:
        self._rows: dict[tuple[str, Tag], dict[Any, list[_Row]]] = {}  # those of the state, by side, scope and key
        self._held_epoch = MAX_EPOCH + 1
        for side in SIDES:
            for scope in self.state.tags(side):
                rows = list(self.state.as_rows(side, tag=scope).peek_items())
                self._index(side, scope, rows)
                if side in self._outer:
                    self._held_epoch = min([self._held_epoch, *(epoch for _, _, epoch, _ in rows)])

    def match(self, side: str, batch: RecordBatch, matched: int | None) -> None:
        tag, scope = batch.tag, batch.tag.with_(epoch=0)
        theirs = self._rows.get((OTHER_SIDE[side], scope), {})
        partners, done = self.portion(side, batch, matched, (theirs.get(key, ()) for key, _ in batch.rows))
        timed = zip(batch.rows[: len(partners)], batch.times or repeat(None), strict=False)
        new = [(key, value, tag.epoch, time) for (key, value), time in timed]
        self._send_matches(side, new, partners, tag)
        del new[done:]
        self.state.as_rows(side, tag=scope).extend(new)
        self._index(side, scope, new)
        if side in self._outer:
            self.notify_at(self.context.first_tag().after_input())
            if not self._has_live_epochs and tag.epoch < self._held_epoch:
                self._held_epoch = tag.epoch
                self.context.hold(tag)

    def unmatched_values(self, tag: Tag) -> Iterator[tuple[str, Tag, _Row]]:
        for side, scope in sorted(self._rows, key=repr):
            if side in self._outer:
                theirs = self._rows.get((OTHER_SIDE[side], scope), ())
                rows = self.state.as_rows(side, tag=scope).peek_items()
                yield from ((side, scope, row) for row in rows if row[0] not in theirs)

    def send_unmatched(self, values: list[tuple[str, Tag, _Row]], tag: Tag) -> None:
        results = Results()
        for side, scope, (key, value, epoch, _) in values:
            rows, _ = results[Tag(tag.epoch if self._has_live_epochs else epoch, (), scope.dimensions)]
            rows.append((key, unmatched(side, value)))
        for batch in results.batches():
            self.send_batch("out", batch)

    def finish(self, tag: Tag) -> None:
        self.context.hold(None)

    def show_key(self, key: Any) -> Any:
        def values(side: str, scope: Tag) -> list[Any]:
            return [value for _, value, _, _ in self.state.as_rows(side, tag=scope)]

        scopes = {scope for side in SIDES for scope in self.state.tags(side)}
        return for_each_scope((scope, {side: values(side, scope) for side in SIDES}) for scope in scopes)

    def _send_matches(self, side: str, new: list[_Row], partners: list[Sequence[_Row]], tag: Tag) -> None:
        results, is_left = Results(), side == LEFT
        in_own_epoch = results[tag]
        for (key, value, epoch, time), some in zip(new, partners, strict=True):
            for _, their_value, their_epoch, their_time in some:
                rows, times = in_own_epoch if their_epoch <= epoch else results[Tag(their_epoch, (), tag.dimensions)]
                rows.append((key, (value, their_value) if is_left else (their_value, value)))
                if time is not None:
                    times.append(_later(time, their_time))
        for batch in results.batches():
            self.send_batch("out", batch)

    def _index(self, side: str, scope: Tag, rows: list[_Row]) -> None:
        by_key = self._rows.setdefault((side, scope), {})
        for row in rows:
            by_key.setdefault(row[0], []).append(row)


def _later(ours: int, theirs: int) -> int:
    """Return the later of two times. It is late if it is behind the watermark that either of them was behind."""
    time = ours if ours > theirs else theirs
    if type(ours) is not LateTime and type(theirs) is not LateTime:
        return time
    late = max((half for half in (ours, theirs) if type(half) is LateTime), key=lambda half: half.watermark)
    return LateTime(time, late.watermark, late.step) if time < late.watermark else int(time)
