"""Mixed batches, in which the small batches of many tags share the fixed costs of one object.

They exist only between an instance's router and the input of the next instance. No actor or step ever gets one.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, groupby, repeat
from operator import attrgetter, is_not, sub
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.keys.groups import hashes_of
from iceflow.codec.records import pack
from iceflow.codec.sizes import approximate_size
from iceflow.codec.types.registry import columns
from iceflow.model.errors import Malformed
from iceflow.model.limits import KEY_GROUPS
from iceflow.model.tags import Tag, tag_columns, tags_of_columns

_LEAST_BATCHES = 4  # fewer are not worth mixing
_SMALL_RECORDS, _SMALL_BYTES = 64, 4096  # of a batch that may be mixed; the bytes are a mean, and are those in memory
_FIELDS = ("tags", "counts", "records")

_rows_of, _tag_of = attrgetter("rows"), attrgetter("tag")


class MixedBatch(RecordBatch):
    """At least one record, each with a tag: `tags[i]` belongs to `rows[i]`. The first one is the batch's own `tag`."""

    __slots__ = ("tags",)

    def __init__(self, rows: list[Any], tags: list[Tag], times: list[int] | None) -> None:
        super().__init__(rows, tags[0], times)
        self.tags = tags

    @staticmethod
    def of(batches: list[RecordBatch]) -> "MixedBatch":
        parts = list(map(_rows_of, batches))
        rows, tags = list(chain.from_iterable(parts)), list(map(_tag_of, batches))
        if len(rows) != len(tags):
            tags = list(chain.from_iterable(map(repeat, tags, map(len, parts))))
        times = batches[0].times and list(chain.from_iterable(batch.times or () for batch in batches))
        return MixedBatch(rows, tags, times)

    def slice(self, start: int, end: int) -> "MixedBatch":
        return MixedBatch(self.rows[start:end], self.tags[start:end], self.times and self.times[start:end])

    def where(self, keep: Sequence[object]) -> RecordBatch:
        kept = super().where(keep)
        return MixedBatch(kept.rows, list(compress(self.tags, keep)), kept.times) if kept else kept

    def split_by_key(self, owners: Sequence[int], shares: int) -> list[RecordBatch]:
        share_of = [owners[hashed % KEY_GROUPS] for hashed in hashes_of(self.keys())]
        return [self.where(list(map(share.__eq__, share_of))) for share in range(shares)]

    def encode(self) -> bytes:
        tags = self.tags
        starts = [0, *compress(range(1, len(tags)), map(is_not, tags, tags[1:]))]
        counts = list(map(sub, [*starts[1:], len(tags)], starts))
        records = columns(self.rows, by_length=True) if self.times is None else self.to_value()
        return pack(dict(zip(_FIELDS, (tag_columns([tags[at] for at in starts]), counts, records), strict=True)))

    encode_privately = encode


def mix_small(batches: list[RecordBatch]) -> Iterable[RecordBatch]:
    """Return the same records in the same order, with each run of several small batches made into a mixed one."""
    if len(batches) < _LEAST_BATCHES:
        return batches
    result: list[RecordBatch] = []
    for (is_small, _), group in groupby(batches, _kind):
        run = list(group)
        mixed = MixedBatch.of(run) if is_small and len(run) >= _LEAST_BATCHES else None
        if mixed is not None and approximate_size(mixed.rows, depth=4) <= _SMALL_BYTES * len(run):
            result.append(mixed)
        else:
            result += run
    return result


def _kind(batch: RecordBatch) -> tuple[bool, bool]:
    is_small = batch.columns is None and len(batch.rows) <= _SMALL_RECORDS
    return is_small, is_small and batch.times is None


def unmix(value: dict[Any, Any], first: Tag, records: int) -> Iterator[RecordBatch]:
    """Return the batches in an encoded `MixedBatch`, whose manifest lists it with this tag and this many records.

    Raises `Malformed` unless the two agree.
    """
    if tuple(value) != _FIELDS:
        raise Malformed("a mixed batch without its tags, counts and records")
    tags, counts = tags_of_columns(value["tags"], first), value["counts"]
    whole = RecordBatch.from_value(value["records"], first, records)
    if type(counts) is not list or len(counts) != len(tags) or set(map(type, counts)) != {int} or min(counts) < 1:
        raise Malformed("a mixed batch that does not have a count for each tag")
    if whole.columns is not None or not sum(counts) == len(whole) == records:
        raise Malformed("a mixed batch whose counts do not add up to its rows")
    cuts = list(map(slice, accumulate(counts, initial=0), accumulate(counts)))
    times = repeat(None) if whole.times is None else map(whole.times.__getitem__, cuts)
    return map(RecordBatch, map(whole.rows.__getitem__, cuts), tags, times)
