"""The records that a source has read and not yet sent."""

from collections.abc import MutableMapping, Sequence
from itertools import islice
from typing import Any

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.records import encode_records
from iceflow.model.errors import RecordError
from iceflow.operators.connectors.splits import SplitAnnouncer
from iceflow.runtime.actors.actor import Context

_IN_MEMORY, _COLUMNS, _COLUMNS_SENT = "unsent in memory", "unsent columns", "columns sent"  # keys in the source's state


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

    In place of records, the queue may hold the rest of one Arrow table, and nothing else.
    """

    def __init__(self, context: Context, saved: MutableMapping[Any, Any], splits: SplitAnnouncer | None) -> None:
        self._context = context
        self._saved = saved
        self._splits = splits
        self._stored = context.state.as_list("unsent")
        self._in_memory: list[Any] = [None] * saved.get(_IN_MEMORY, 0)
        self._epochs = context.state.as_list("unsent epochs")  # empty unless each record has its own
        self._table: Any = None
        self.drop(len(self._stored), len(self), "they were waiting at a restart, and are of a type that is not stored")
        if _COLUMNS in saved:
            self._table = RecordBatch.from_value(saved[_COLUMNS], context.first_tag()).columns

    def __len__(self) -> int:
        if self._table is not None:
            return len(self._table) - int(self._saved[_COLUMNS_SENT])
        return len(self._stored) + len(self._in_memory)

    @property
    def first_epoch(self) -> int:
        return int(self._epochs[0])

    def add(self, records: list[Any], epochs: Sequence[int], *, storable: bool = True) -> None:
        """Append records that nobody else holds."""
        if type(records) is not list:
            self._table, self._saved[_COLUMNS_SENT] = records, 0
            self._saved[_COLUMNS] = ColumnBatch(records, self._context.first_tag()).to_value()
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
        epochs = list(islice(self._epochs.peek_items(), count))
        if self._table is not None:
            del self._epochs[:count]
            return self._take_from_table(count), epochs
        records = list(islice(self._stored.peek_items(), count))
        records += self._in_memory[: count - len(records)]
        self._remove(0, count)
        return records, epochs

    def drop(self, start: int, stop: int, cause: str) -> None:
        """Give up the records at these positions, and count them."""
        if start < stop:
            self._remove(start, stop)
            if self._splits is not None:
                self._splits.forget(start, stop)
            self._context.count_loss("dropped", self._context.name, cause, stop - start)

    def _take_from_table(self, count: int) -> Any:
        taken = self._table.slice(self._saved[_COLUMNS_SENT], count)
        self._saved[_COLUMNS_SENT] += count
        if not self:
            self._table = None
            del self._saved[_COLUMNS], self._saved[_COLUMNS_SENT]
        return taken

    def _remove(self, start: int, stop: int) -> None:
        if self._in_memory:
            del self._in_memory[max(start - len(self._stored), 0) : max(stop - len(self._stored), 0)]
            self._saved[_IN_MEMORY] = len(self._in_memory)
        del self._stored[start:stop], self._epochs[start:stop]
