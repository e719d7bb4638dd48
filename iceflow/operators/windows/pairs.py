"""The fused steps that prepare pairs for a window actor, and that turn its results into those of a join."""

from typing import Any

from iceflow.codec.batch import RecordBatch


def with_times(side: int | None, pairs: RecordBatch) -> RecordBatch:
    """Turn `(key, value)` into `(key, (time, value))`. For a join the value becomes `(side, value)`; 0 is left."""
    keys = pairs.keys()
    values = [value for _, value in pairs.rows] if side is None else [(side, value) for _, value in pairs.rows]
    return RecordBatch(list(zip(keys, zip(pairs.times or (), values, strict=True), strict=True)), pairs.tag)


def join_matches(keep_unmatched: bool, result: tuple[Any, list[tuple[int, Any]]]) -> list[Any]:
    """Pair each left value of one key and window with each right value."""
    key_and_window, values = result
    rights = [value for side, value in values if side] or ([None] if keep_unmatched else [])
    return [(key_and_window, (left, right)) for side, left in values if not side for right in rights]
