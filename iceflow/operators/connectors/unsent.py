"""The records that a source has read and not yet sent."""

from collections.abc import Iterator, MutableMapping, Sequence
from itertools import chain, islice
from typing import Any

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.records import encode_records
from iceflow.model.errors import RecordError
from iceflow.operators.connectors.splits import SplitAnnouncer
from iceflow.runtime.actors.actor import Context

_IN_MEMORY, _TABLE_ROWS = "unsent in memory", "unsent rows"  # keys in the source's state
_PART_BYTES = 4 * 2**20


def can_be_stored(records: list[Any]) -> bool:
    """Whether the records can be encoded. Those that only go to fused steps may be any Python objects."""
    try:
        encode_records(records)
    except RecordError:
        return False
    return True


class Unsent:
    """A queue that is committed together with the source's position, so each record is either sent or counted.

    From a record that cannot be stored onwards, the queue is in memory and only its length is committed. A restart
    counts those records as dropped.

    In place of records, the queue may hold the rest of one Arrow table, and nothing else. That is stored in parts,
    since the size of one value in the state is limited. Some rows of the first part may have been sent already.
    """

    def __init__(self, context: Context, saved: MutableMapping[Any, Any], splits: SplitAnnouncer | None) -> None:
        self._context = context
        self._saved = saved
        self._splits = splits
        self._stored = context.state.as_list("unsent")
        self._in_memory: list[Any] = [None] * saved.get(_IN_MEMORY, 0)
        self._epochs = context.state.as_list("unsent epochs")  # empty unless each record has its own
        self._parts = context.state.as_list("unsent columns")  # each with the number of rows after it
        self._first_part: tuple[int, Any] | None = None  # decoded
        cause = "they were waiting at a restart, and are of a type that is not stored"
        self.drop(len(self._stored), len(self._stored) + len(self._in_memory), cause)

    def __len__(self) -> int:
        return int(self._saved.get(_TABLE_ROWS, 0)) + len(self._stored) + len(self._in_memory)

    @property
    def first_epoch(self) -> int:
        return int(self._epochs[0])

    def add(self, records: list[Any], epochs: Sequence[int], *, storable: bool = True) -> None:
        """Append records that nobody else holds."""
        if type(records) is not list:
            later = self._saved[_TABLE_ROWS] = len(records)
            for part in _parts_of(records):
                later -= len(part)
                self._parts.append((later, ColumnBatch(part, self._context.first_tag()).to_value()))
        elif storable and not self._in_memory:
            self._stored.extend(records)
        else:
            self._in_memory += records
            self._saved[_IN_MEMORY] = len(self._in_memory)
        if epochs:
            self._epochs.extend(epochs)
        if self._splits is not None:
            self._splits.save()

    def take(self, most: float) -> tuple[list[Any], list[int]]:
        """Remove the oldest records, and return them with their epochs."""
        count = int(min(most, len(self)))
        if _TABLE_ROWS in self._saved:
            records = self._take_from_table(count)
        else:
            records = list(islice(self._stored.peek_items(), count))
            records += self._in_memory[: count - len(records)]
        epochs = list(islice(self._epochs.peek_items(), len(records)))
        self._remove(0, len(records))
        return records, epochs

    def drop(self, start: int, stop: int, cause: str) -> None:
        """Give up the records at these positions, and count them."""
        if start < stop:
            self._remove(start, stop)
            if self._splits is not None:
                self._splits.forget(start, stop)
            self._context.count_loss("dropped", self._context.name, cause, stop - start)

    def _take_from_table(self, count: int) -> Any:
        """Take at most the rest of the first part."""
        if self._first_part is None:
            later, stored = next(iter(self._parts.peek_items()))
            self._first_part = later, RecordBatch.from_value(stored, self._context.first_tag()).columns
        later, part = self._first_part
        taken = part.slice(len(part) + later - len(self), count)
        self._saved[_TABLE_ROWS] -= len(taken)
        if len(self) == later:
            self._first_part = None
            del self._parts[:1]
        if not self:
            del self._saved[_TABLE_ROWS]
        return taken

    def _remove(self, start: int, stop: int) -> None:
        if self._in_memory:
            del self._in_memory[max(start - len(self._stored), 0) : max(stop - len(self._stored), 0)]
            self._saved[_IN_MEMORY] = len(self._in_memory)
        del self._stored[start:stop], self._epochs[start:stop]


def _parts_of(table: Any) -> Iterator[Any]:
    """Halve a table until its parts are small. Halving does not help if the halves share a large dictionary."""
    halves = table.slice(0, len(table) // 2), table.slice(len(table) // 2)
    if len(table) < 2 or table.nbytes <= _PART_BYTES or min(half.nbytes for half in halves) > 0.75 * table.nbytes:
        yield table
    else:
        yield from chain.from_iterable(map(_parts_of, halves))
