"""Tags, which label every batch of records, and their logical times.

A tag consists of a logical time and the user's dimensions. A logical time is an epoch and one counter for each
enclosing loop. It is not a record's event time, for which see `times`. Logical times are partially ordered as in Naiad:
one is at or before another if its epoch is, and if its loop counters are in lexicographic order. Dimensions play no
part in the order.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, TypeAlias

from iceflow.model.errors import Malformed, RecordError

MAX_TAG_BYTES = 1024  # as written in a name
MAX_EPOCH = 2**63 - 1

LogicalTime: TypeAlias = tuple[int, tuple[int, ...]]
Value: TypeAlias = "int | str | tuple[Value, ...]"

_CACHED_TAGS = 256  # the same tag recurs in many objects, and on many edges
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def at_or_before(a: LogicalTime, b: LogicalTime) -> bool:
    return a[0] <= b[0] and a[1] <= b[1]


def earliest(times: Iterable[LogicalTime]) -> list[LogicalTime]:
    """Return the logical times that have no other before them (an antichain), by rising epoch."""
    kept: list[LogicalTime] = []
    for time in sorted(times):
        if not kept or time[1] < kept[-1][1]:
            kept.append(time)
    return kept


def check_value(dimension: str, value: object) -> None:
    if type(value) is tuple:
        for part in value:
            check_value(dimension, part)
    elif type(value) not in (int, str):
        raise RecordError(
            f"tag dimension {dimension!r} takes an int, a str or a tuple of them, not {type(value).__name__}"
        )


@dataclass(frozen=True, slots=True, init=False)
class Tag:
    """The label of a batch of records. Get one from a callback or `context.first_tag()`, and vary it with `with_`."""

    epoch: int = 0
    loops: tuple[int, ...] = ()
    dimensions: tuple[tuple[str, Value], ...] = ()

    def __init__(
        self, epoch: int = 0, loops: tuple[int, ...] = (), dimensions: tuple[tuple[str, Value], ...] = ()
    ) -> None:
        _set_epoch(self, epoch)
        _set_loops(self, loops)
        _set_dimensions(self, dimensions)

    @property
    def time(self) -> LogicalTime:
        return self.epoch, self.loops

    def __getitem__(self, dimension: str) -> Any:
        for name, value in self.dimensions:
            if name == dimension:
                return value
        raise KeyError(self._undeclared(dimension))

    def with_(self, *, epoch: int | None = None, loops: tuple[int, ...] | None = None, **values: Value) -> "Tag":
        """Return a copy with another epoch, other loop counters, or other values for declared dimensions."""
        dimensions = self.dimensions
        if values:
            merged = dict(dimensions)
            for name, value in values.items():
                if name not in merged:
                    raise RecordError(self._undeclared(name))
                check_value(name, value)
                merged[name] = value
            dimensions = tuple(merged.items())
        return Tag(self.epoch if epoch is None else epoch, self.loops if loops is None else loops, dimensions)

    def in_round(self, counter: int) -> "Tag":
        """Return a copy with another counter for the innermost loop."""
        if not self.loops:
            raise RecordError("this tag has no loop counter, since its actor is in no loop")
        return Tag(self.epoch, (*self.loops[:-1], counter), self.dimensions)

    def after_rounds(self) -> "Tag":
        """Return the tag after every round of the innermost loop. Its notification comes when the loop has ended."""
        return self.in_round(MAX_EPOCH)

    def after_input(self) -> "Tag":
        """Return the tag after every epoch and round. Its notification comes when nothing more can arrive."""
        return Tag(MAX_EPOCH, (MAX_EPOCH,) * len(self.loops), self.dimensions)

    def _undeclared(self, dimension: str) -> str:
        declared = ", ".join(name for name, _ in self.dimensions) or "none"
        return f"the flow declares no tag dimension {dimension!r} (it has: {declared}); add it to `dimensions`"


# There may be a tag for each record, and these are much quicker than the constructor that a frozen dataclass gets.
_set_epoch, _set_loops, _set_dimensions = (vars(Tag)[field].__set__ for field in ("epoch", "loops", "dimensions"))


def tag_fields(tag: Tag) -> tuple[Any, ...]:
    """Return the tag as a plain tuple, which can be kept in state. `Tag(*fields)` gives the tag again."""
    return tag.epoch, tag.loops, tag.dimensions


@lru_cache(maxsize=_CACHED_TAGS)
def tag_words(tag: Tag) -> list[bytes]:
    """Return the tag as name components: `epoch=0`, `loops=[2]` in a loop, and `name=<JSON>` for each dimension.

    Callers share the list, so they must not change it.
    """
    words = [b"epoch=%d" % tag.epoch]
    if tag.loops:
        words.append(b"loops=[%b]" % b",".join(map(b"%d".__mod__, tag.loops)))
    for name, value in tag.dimensions:
        words.append(f"{name}={value if type(value) is int else _to_json(value)}".encode())
    if (size := _name_bytes(words)) > MAX_TAG_BYTES:
        raise RecordError(f"a tag of {size} bytes is over the limit of {MAX_TAG_BYTES} bytes; keep data in records")
    return words


def parse_tag(words: list[bytes]) -> Tag:
    """Return the tag that `tag_words` wrote, or raise `Malformed`."""
    return _parse_tag(*words)


@lru_cache(maxsize=_CACHED_TAGS)
def _parse_tag(*words: bytes) -> Tag:
    if _name_bytes(words) > MAX_TAG_BYTES:
        raise Malformed(f"a tag over the limit of {MAX_TAG_BYTES} bytes")
    try:
        fields = {name: _frozen(json.loads(text)) for name, _, text in (w.decode().partition("=") for w in words)}
        epoch, loops = fields.pop("epoch"), fields.pop("loops", ())
    except (ValueError, KeyError, RecursionError) as error:
        raise Malformed(f"a bad tag: {error}") from None
    if type(loops) is not tuple or not all(type(n) is int and 0 <= n <= MAX_EPOCH for n in (epoch, *loops)):
        raise Malformed("a tag whose time is not whole numbers")
    return Tag(epoch, loops, tuple(fields.items()))


def tag_columns(tags: list[Tag]) -> list[list[Any]]:
    """Return the tags of one actor as columns: their epochs, each loop's counters, and each dimension's values.

    Like `tag_words`, it raises `RecordError` for a tag that is too large for a name.
    """
    first = tags[0]
    columns: list[list[Any]] = [[tag.epoch for tag in tags]]
    columns += ([tag.loops[at] for tag in tags] for at in range(len(first.loops)))
    columns += ([tag.dimensions[at][1] for tag in tags] for at in range(len(first.dimensions)))
    _check_sizes(tags, columns)
    return columns


def tags_of_columns(columns: Any, first: Tag) -> list[Tag]:
    """Return the tags that `tag_columns` wrote, or raise `Malformed`. They must start with `first`."""
    fields, numbers = [first.epoch, *first.loops, *map(itemgetter(1), first.dimensions)], 1 + len(first.loops)
    if type(columns) is not list or set(map(type, columns)) != {list} or len(set(map(len, columns))) != 1:
        raise Malformed("tags that are not columns of one length")
    for column in columns[:numbers]:
        if set(map(type, column)) != {int} or min(column) < 0 or max(column) > MAX_EPOCH:
            raise Malformed("a tag whose time is not whole numbers")
    try:
        values = columns[numbers:]
        if not set(map(type, chain.from_iterable(values))) <= {int, str}:
            check_value("", tuple(chain.from_iterable(values)))
        if [column[0] for column in columns] != fields:
            raise Malformed("tags that do not start with the one in their object's name")
        pairs = [zip(repeat(name), column) for (name, _), column in zip(first.dimensions, values, strict=True)]
        loops = zip(*columns[1:numbers], strict=True) if first.loops else repeat(())
        tags = list(map(Tag, columns[0], loops, zip(*pairs, strict=True) if pairs else repeat(())))
        _check_sizes(tags, columns)
    except (RecordError, RecursionError, ValueError) as error:
        raise Malformed(f"a bad tag: {error}") from None
    return tags


def _check_sizes(tags: list[Tag], columns: list[list[Any]]) -> None:
    """Writing each tag as words is slow, so that is done only if an upper bound is over the limit."""
    first = tags[0]
    most = _name_bytes(tag_words(first)) + len(str(MAX_EPOCH)) * (1 + len(first.loops))
    for values in columns[1 + len(first.loops) :]:
        most += 2 * max(map(len, map(ascii, values)))  # no escape of JSON is over twice as long as Python's
    for tag in tags if most > MAX_TAG_BYTES else ():
        tag_words(tag)


def _name_bytes(words: Sequence[bytes]) -> int:
    return sum(map(len, words)) + 4 * len(words)


def _frozen(value: Any) -> Any:
    if type(value) is list:
        return tuple(map(_frozen, value))
    if type(value) not in (int, str):
        raise ValueError(f"a {type(value).__name__}")
    return value


def first_tag(dimensions: Mapping[str, Value], depth: int = 0) -> Tag:
    return Tag(0, (0,) * depth, tuple(dimensions.items()))
