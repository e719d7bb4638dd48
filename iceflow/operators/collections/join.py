"""The actor that joins two collections."""

from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator
from iceflow.operators.collections.history import CollectionHistory, check_depth, upper_bound
from iceflow.operators.collections.log import Loaded

LEFT, RIGHT = "left history", "right history"
_PART = "part"  # the port for changes that have had their wait, and were too many to match at once
_MOST_CHANGES = 2048  # that one call matches, so that its results stay in the CPU's cache
_MOST_RESULTS = 2**14  # of one call, unless they all come from a single change


@stored_as("CollectionJoin")
class CollectionJoin(Operator):
    """Joins two collections. Its records are `(key, (value, diff, is_left))`.

    Two changes meet once, when the second arrives. Their product takes effect at the earliest time that is at or after
    both. The changes of an epoch wait until all earlier epochs are complete; in a loop, `LoopVariable` has already made
    them wait.
    """

    may_lose_input = False

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def on_start(self) -> None:
        self._left = Loaded(CollectionHistory, self.state, LEFT)
        self._right = Loaded(CollectionHistory, self.state, RIGHT)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        check_depth(tag, self._depth)
        if tag.loops or port == _PART or self.context.is_first(tag):
            self._match_both_sides(records, tag)
        else:
            self.state.as_list("waiting", tag=tag).extend(records)
            self.context.notify_when_first(tag)

    def on_first(self, tag: Tag) -> None:
        self._match_both_sides(self.take_list("waiting", tag=tag), tag)

    def _match_both_sides(self, records: list[Any], tag: Tag) -> None:
        if len(records) > _MOST_CHANGES:
            self._take_in_parts(records, _MOST_CHANGES, tag)
            return
        if left := [record for record in records if record[1][2]]:
            self._match(left, tag, is_left=True)
        if len(left) < len(records):
            self._match([record for record in records if not record[1][2]], tag, is_left=False)

    def _match(self, records: list[Any], tag: Tag, *, is_left: bool) -> None:
        own, other = (self._left, self._right) if is_left else (self._right, self._left)
        matches = other.of_dimensions(tag).matches(records)
        results = sum(sum(map(len, found)) for _, _, found in matches)
        if results > _MOST_RESULTS and len(records) > 1:
            self._take_in_parts(records, max(len(records) * _MOST_RESULTS // (2 * results), 1), tag)
            return
        made: dict[tuple[int, ...], list[Any]] = {}
        for rounds, matching, found in matches:
            made.setdefault(upper_bound(rounds, tag.loops), []).extend(
                [
                    ((key, (value, match) if is_left else (match, value)), diff * count)
                    for (key, (value, diff, _)), values in zip(matching, found, strict=True)
                    for match, count in (values if isinstance(values, tuple) else values.items())
                ]
            )
        for rounds, changes in made.items():
            self.send_by("out", changes, tag.with_(loops=rounds))
        own.of_dimensions(tag).add_records(tag.loops, records)

    def _take_in_parts(self, records: list[Any], size: int, tag: Tag) -> None:
        for start in range(0, len(records), size):
            self.context.take_later(_PART, RecordBatch(records[start : start + size], tag))
