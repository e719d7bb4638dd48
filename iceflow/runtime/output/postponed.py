"""Work that a turn has no room for, and leaves to later turns. It is committed, so each batch is still done once."""

from collections import Counter, deque
from typing import Any

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.messages import decode_row, encode
from iceflow.model.errors import RecordError
from iceflow.model.tags import LogicalTime, Tag, at_or_before, earliest, parse_tag, tag_words
from iceflow.model.times import AFTER_ALL
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

# The queues of the batches that the actor has yet to be given, and of those that it has sent. Each expanding step has a
# queue too, which is named after its output.
INPUT, SENT = "iceflow.input", "iceflow.sent"

_BATCHES, _PROGRESS = b"q", b"r"  # in the store, each is followed by a batch's number
_FIRST_NUMBER = 2**62  # numbers fall at the front of the queues, and rise at the back
_MOST_RECORDS = 8192  # of one stored batch, so that little is written again when a turn gets through a part of one


class _StoredBatch(msgspec.Struct, array_like=True):
    queue: str
    port: str
    tag: list[bytes]
    least_time: int
    records: bytes


class CallProgress(msgspec.Struct, array_like=True, frozen=True):
    """How many results of one call have been sent, and their digest."""

    results: int
    digest: str


class _Entry(msgspec.Struct):
    number: int
    port: str
    tag: Tag
    least_time: int
    records: bytes | RecordBatch  # the batch itself if it cannot be encoded
    progress: CallProgress | None = None


class PostponedWork:
    """Durable queues of batches. Each batch holds back the instance's frontier and watermark until it has been done.

    Between fused steps any object may pass for a record. Once a queue has got one that cannot be stored,
    `must_finish` is true until the commit, and the turn has to do all the work, however much that is.
    """

    def __init__(self, store: Store) -> None:
        self.queues: dict[str, deque[_Entry]] = {}  # none is empty
        self.must_finish = False
        self._unsaved: dict[bytes, bytes | None] = {}  # None deletes a row
        self._times: dict[str, Counter[LogicalTime]] = {}  # of the batches in each queue
        self._front = self._back = _FIRST_NUMBER
        for key, row in store.scan(_BATCHES):
            stored, number, progress = (
                decode_row(row, _StoredBatch),
                int.from_bytes(key[1:]),
                store.get(_PROGRESS + key[1:]),
            )
            entry = _Entry(number, stored.port, parse_tag(stored.tag), stored.least_time, stored.records)
            entry.progress = None if progress is None else decode_row(progress, CallProgress)
            self._enter(stored.queue, entry).append(entry)
            self._front, self._back = min(self._front, number), max(self._back, number)

    def append(self, queue: str, port: str, batch: RecordBatch) -> None:
        for part in _parts(batch):
            self._back += 1
            entry = self._new_entry(queue, self._back, port, part)
            self._enter(queue, entry).append(entry)

    def prepend(self, queue: str, port: str, batch: RecordBatch, *, whole: bool = False) -> None:
        """Put a batch before all others of its queue. Unless it is to stay `whole`, it may be cut into several."""
        for part in [batch] if whole else reversed(_parts(batch)):
            self._front -= 1
            entry = self._new_entry(queue, self._front, port, part)
            self._enter(queue, entry).appendleft(entry)

    def first(self, queue: str) -> tuple[str, RecordBatch]:
        """Return the first batch, with its port. Its records are new copies."""
        entry = self.queues[queue][0]
        records = entry.records
        return entry.port, RecordBatch.decode(records, entry.tag) if isinstance(records, bytes) else records.detached()

    def progress(self, queue: str) -> CallProgress | None:
        """Return how far a step has got with the first batch, if it has sent some of that batch's results."""
        return self.queues[queue][0].progress

    def set_progress(self, queue: str, progress: CallProgress) -> None:
        entry = self.queues[queue][0]
        entry.progress, self._unsaved[_PROGRESS + entry.number.to_bytes(8)] = progress, encode(progress)

    def pop(self, queue: str) -> tuple[str, RecordBatch]:
        first = self.first(queue)
        self.remove_first(queue)
        return first

    def remove_first(self, queue: str) -> None:
        entry, times = self.queues[queue].popleft(), self._times[queue]
        if self._unsaved.pop(key := _BATCHES + entry.number.to_bytes(8), None) is None:
            self._unsaved[key] = None
        if entry.progress is not None:
            self._unsaved[_PROGRESS + entry.number.to_bytes(8)] = None
        times[entry.tag.time] -= 1
        if not times[entry.tag.time]:
            del times[entry.tag.time]
        if not self.queues[queue]:
            del self.queues[queue], self._times[queue]

    def earliest_times(self) -> list[LogicalTime]:
        """Return the earliest logical times of the batches in all queues."""
        return earliest(time for times in self._times.values() for time in times)

    def open_input_times(self, frontier: list[LogicalTime]) -> list[LogicalTime]:
        """Return the earliest times in `INPUT` that the frontier has not passed, as it has those of `on_notify`."""
        times = self._times.get(INPUT, ())
        return earliest(time for time in times if any(at_or_before(bound, time) for bound in frontier))

    def least_event_time(self) -> int:
        return min((entry.least_time for entries in self.queues.values() for entry in entries), default=AFTER_ALL)

    def save(self, writes: WriteBatch) -> None:
        if self.must_finish:
            assert all(type(entry.records) is bytes for entries in self.queues.values() for entry in entries)
            self.must_finish = False
        for key, row in self._unsaved.items():
            if row is None:
                writes.delete(key)
            else:
                writes.put(key, row)
        self._unsaved.clear()

    def _new_entry(self, queue: str, number: int, port: str, batch: RecordBatch) -> _Entry:
        least_time = int(min(batch.bounding_times(), default=AFTER_ALL))
        records: Any
        try:
            records = batch.encode_privately()
            stored = _StoredBatch(queue, port, tag_words(batch.tag), least_time, records)
            self._unsaved[_BATCHES + number.to_bytes(8)] = encode(stored)
        except RecordError:
            records, self.must_finish = batch.detached(), True
        return _Entry(number, port, batch.tag, least_time, records)

    def _enter(self, queue: str, entry: _Entry) -> deque[_Entry]:
        self._times.setdefault(queue, Counter())[entry.tag.time] += 1
        return self.queues.setdefault(queue, deque())


def _parts(batch: RecordBatch) -> list[RecordBatch]:
    return [batch.slice(start, start + _MOST_RECORDS) for start in range(0, len(batch), _MOST_RECORDS)]
