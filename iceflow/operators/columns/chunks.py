"""Keeping partial aggregates on disk until their windows close, so that memory does not grow with the open windows.

Partials are stored in *chunks*, as in a log-structured merge tree. A commit writes only the new ones. Chunks are merged
when they are many and small, or when many cover the same windows, so the disk holds a few times what the groups need.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from iceflow.codec.columns.arrays import from_numpy
from iceflow.codec.columns.keys import shares_of
from iceflow.codec.columns.wire import decode_table, encode_table
from iceflow.model.limits import KEY_GROUPS
from iceflow.model.tags import Tag, tag_fields
from iceflow.operators.columns.grouping import Grouping
from iceflow.operators.columns.partials import concat_partials, ends_of, in_order_of_ends, key_name, merged
from iceflow.state.actor_state import State
from iceflow.store.batch import WriteBatch

_NAME = "iceflow.chunks"  # of the index and of the rows on disk
_MOST_ROWS, _MOST_BYTES = 2**15, 4 * 2**20  # of one chunk
_PART_ROWS = 2**16  # about this many partials of one window are grouped at once
_SMALL_ROWS, _MOST_SMALL = 1024, 16
_LEAST_TO_MERGE = 8  # of the chunks that cover the same windows, this many must be new


class Chunk(NamedTuple):
    """What the index says about one chunk. It is stored as a plain tuple, after the fields of the chunk's scope."""

    first_end: int  # the least `END` in it
    last_end: int  # the greatest
    rows: int
    epoch: int  # the greatest of its records'
    is_merged: bool  # it came out of a merge of chunks


class ChunkStore:
    """The chunks of one instance. Those of different *scopes*, each of which is a tag, are never merged."""

    def __init__(self, state: State, grouping: Grouping) -> None:
        self._grouping = grouping
        self._index, self._disk = state.as_dict(_NAME), state.on_disk(_NAME)
        self._unsaved: dict[int, pa.Table] = {}  # those that are taken again within their turn are never written
        self.scopes: dict[Tag, dict[int, Chunk]] = {}  # each with its chunks, by their numbers
        for number, (scope, *fields) in self._index.peek_items():
            self.scopes.setdefault(Tag(*scope), {})[number] = Chunk(*fields)
        self._next_number = max(self._index, default=0) + 1

    def add(self, scope: Tag, partials: pa.Table, epoch: int) -> None:
        added = self._put(scope, partials, epoch, is_merged=False)
        chunks = self.scopes.get(scope, {})
        if len(crowd := [n for n, chunk in chunks.items() if chunk.rows < _SMALL_ROWS]) <= _MOST_SMALL:
            crowd = self._worth_merging(chunks, added)
        if crowd:
            parts, greatest_epoch = self.take_in_parts(scope, crowd)
            while parts:
                self.put_back(scope, parts.pop(), greatest_epoch)
                if parts:  # so that the memory of this part can take the next one's results
                    self.save()

    def put_back(self, scope: Tag, partials: pa.Table, epoch: int) -> None:
        """Merge partials that were taken, and store them in order of their windows."""
        if len(partials):
            partials = merged(self._grouping, partials)
            self._put(scope, in_order_of_ends(partials), epoch, is_merged=True)

    def take(self, scope: Tag, numbers: Sequence[int]) -> tuple[pa.Table, int]:
        """Remove one or more chunks, and return their partials and their greatest epoch."""
        return concat_partials([self._read(n) for n in numbers]), self._remove(scope, numbers)

    def take_in_parts(self, scope: Tag, numbers: Sequence[int]) -> tuple[list[pa.Table], int]:
        """Do as `take` does, but divide the partials by key if they are many and all have one `END`.

        Grouping needs several times the memory of its input, so let go of each part before grouping the next.
        """
        chunks = [self.scopes[scope][number] for number in numbers]
        count = min(sum(chunk.rows for chunk in chunks) // _PART_ROWS, KEY_GROUPS)
        if count < 2 or min(chunk.first_end for chunk in chunks) < max(chunk.last_end for chunk in chunks):
            partials, epoch = self.take(scope, numbers)
            return [partials], epoch
        owners, keys = [group % count for group in range(KEY_GROUPS)], len(self._grouping.keys)
        pieces: list[list[pa.Table]] = [[] for _ in range(count)]
        for partials in map(self._read, numbers):
            shares = shares_of(partials, keys, owners)
            for share, part in enumerate(pieces):
                part.append(partials.take(from_numpy(np.flatnonzero(shares == share))))
        return list(filter(len, map(concat_partials, pieces))), self._remove(scope, numbers)

    def partials_of(self, scope: Tag, is_wanted: Callable[[Any], bool]) -> pa.Table:
        """Return the partials of the key that is wanted, given as a tuple, and leave them stored."""
        found = []
        for partials in map(self._read, self.scopes[scope]):
            columns = [partials[key_name(key)].to_pylist() for key in self._grouping.keys]
            keys = zip(*columns, strict=True) if columns else [()] * len(partials)
            found.append(partials.filter(from_numpy(np.fromiter(map(is_wanted, keys), bool, len(partials)))))
        return concat_partials(found)

    def save(self) -> None:
        """Call this before each commit."""
        writes = WriteBatch()
        while self._unsaved:
            number, partials = self._unsaved.popitem()
            writes.put(number.to_bytes(8), encode_table(partials))
        self._disk.commit(writes)

    def take_out(self, owners: Sequence[int], own_index: int) -> Iterator[dict[int, Any]]:
        """See `MovesOwnState`. Chunks may be added or merged between two yields, and then have greater numbers."""
        staying: set[int] = set()
        while unsorted := [(scope, n) for scope, chunks in self.scopes.items() for n in chunks if n not in staying]:
            for scope, number in unsorted:
                if number not in self.scopes.get(scope, ()):
                    continue
                shares = shares_of(self._read(number), len(self._grouping.keys), owners)
                if (shares == own_index).all():
                    staying.add(number)
                    continue
                partials, epoch = self.take(scope, [number])
                parts = {owner: partials.filter(from_numpy(shares == owner)) for owner in np.unique(shares).tolist()}
                if own_index in parts:
                    staying.update(self._put(scope, parts.pop(own_index), epoch, is_merged=False))
                    self.save()
                yield {owner: (tag_fields(scope), encode_table(part), epoch) for owner, part in parts.items()}

    def put_in(self, part: Any) -> None:
        scope, encoded, epoch = part
        self._put(Tag(*scope), decode_table(encoded), epoch, is_merged=False)

    def _worth_merging(self, chunks: dict[int, Chunk], added: list[int]) -> list[int]:
        """Return the chunks that share windows with the added ones, if the new among them outweigh the others."""
        if not added:
            return []
        first, last = min(chunks[n].first_end for n in added), max(chunks[n].last_end for n in added)
        near = {n: chunk for n, chunk in chunks.items() if chunk.first_end <= last and first <= chunk.last_end}
        new = [chunk.rows for chunk in near.values() if not chunk.is_merged]
        are_many = len(new) - len(added) + 1 >= _LEAST_TO_MERGE
        return list(near) if are_many and 2 * sum(new) >= sum(chunk.rows for chunk in near.values()) else []

    def _put(self, scope: Tag, partials: pa.Table, epoch: int, *, is_merged: bool) -> list[int]:
        """Store partials in as many chunks as they need, and return the numbers of those."""
        first_number, rows = self._next_number, len(partials)
        size = max(min(_MOST_ROWS, rows * _MOST_BYTES // max(partials.nbytes, 1)), 1)
        for start in range(0, rows, size):
            number, piece = self._next_number, partials.slice(start, size)
            ends = ends_of(piece)
            chunk = Chunk(int(ends.min()), int(ends.max()), len(piece), epoch, is_merged)
            self.scopes.setdefault(scope, {})[number], self._unsaved[number] = chunk, piece
            self._index[number] = (tag_fields(scope), *chunk)
            self._next_number += 1
        return list(range(first_number, self._next_number))

    def _remove(self, scope: Tag, numbers: Sequence[int]) -> int:
        """Remove chunks, and return their greatest epoch."""
        chunks, writes = self.scopes[scope], WriteBatch()
        epoch = max(chunks[n].epoch for n in numbers)
        for number in numbers:
            del chunks[number], self._index[number]
            if self._unsaved.pop(number, None) is None:
                writes.delete(number.to_bytes(8))
        self._disk.commit(writes)
        if not chunks:
            del self.scopes[scope]
        return epoch

    def _read(self, number: int) -> pa.Table:
        if number in self._unsaved:
            return self._unsaved[number]
        return decode_table(self._disk.get(number.to_bytes(8)) or b"")
