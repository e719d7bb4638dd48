"""Accounting for the entries that a producer's log still holds, and the decisions that depend on them.

Nothing here reads a clock, a store or the network. The methods take `now` and return what to do, and
`iceflow.stream.producing.log` does it.
"""

import math
from collections import deque
from collections.abc import Sequence

import msgspec

from iceflow.model.graph import InstanceId
from iceflow.model.options import Retain
from iceflow.stream.producing.pace import Pace

_SILENT_SECONDS = 2.0  # a reader that is up asks for an entry, or acknowledges one, more often than this
_STARTING_SECONDS = 5.0  # a reader that has never been heard from gets this long to start
_ACKNOWLEDGEMENT_INTERVAL = 0.1  # while the backlog is small, one acknowledgement covers the entries of this long
_PROMPT_SECONDS = 0.5  # if a step takes less, a step of twice the size still ends before the reader seems silent


class BacklogEntry(msgspec.Struct):
    cost_bytes: int  # see `Manifest.cost_bytes`
    records: int
    objects: list[tuple[int, int]]  # the partition and the number of each
    added_at: float
    backlog_records: int  # the records in the backlog when this entry was added, its own included
    backlog_seconds: float  # how long it had taken to add those records


class Backlog:
    """The entries `first` to `last` of one log. If all have been removed, `first` is `last + 1`."""

    def __init__(self) -> None:
        self.first = 1
        self.size_bytes = self.records = 0
        self.records_added = 0  # including those that have been removed since
        self._entries: deque[BacklogEntry] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def last(self) -> int:
        return self.first + len(self._entries) - 1

    def add(self, now: float, cost_bytes: int, records: int, objects: list[tuple[int, int]]) -> None:
        self.size_bytes += cost_bytes
        self.records += records
        self.records_added += records
        seconds = now - self._entries[0].added_at if self._entries else 0.0
        self._entries.append(BacklogEntry(cost_bytes, records, objects, now, self.records, seconds))

    def remove_first(self) -> tuple[int, BacklogEntry]:
        """Remove the oldest entry, and return it with its number."""
        entry = self._entries.popleft()
        self.first += 1
        self.size_bytes -= entry.cost_bytes
        self.records -= entry.records
        return self.first - 1, entry

    def seconds_to_expiry(self, now: float, retain: Retain) -> float:
        """Return how much longer the oldest entry may stay. The newest entry stays even if it alone is too large."""
        if not self._entries:
            return math.inf
        too_large = self.size_bytes > retain.size_bytes and len(self._entries) > 1
        return 0.0 if too_large else self._entries[0].added_at + retain.seconds - now


class AcknowledgedBacklog(Backlog):
    """A backlog whose entries stay until each of its readers has acknowledged them.

    It decides whether the producer should pause, whether the readers seem to be down, and which acknowledgement to ask
    for next. A stream has one reader. A log of progress updates is read by every other member of the loop.
    """

    def __init__(self, readers: Sequence[InstanceId], limit_bytes: int) -> None:
        super().__init__()
        self.limit_bytes = limit_bytes
        self.pace: Pace | None = None  # limits the records as well as the bytes
        self.heard_at: float | None = None  # when a reader last asked for an entry or acknowledged one
        self.acknowledged = dict.fromkeys(readers, 0)
        self._acknowledged_at = -math.inf
        self._step_quarters = 1  # the next acknowledgement should free this many quarters of the pace's limit
        self._round_trip = math.inf  # the least so far, since a question may have been lost or met a stalled node

    @property
    def full(self) -> bool:
        return self.size_bytes >= self.limit_bytes

    @property
    def behind(self) -> bool:
        """Whether the backlog is more than its reader processes in the target time."""
        return self.pace is not None and self.records >= self.pace.limit

    def is_silent(self, now: float) -> bool:
        """Whether the reader seems to be down: it has had entries to fetch for a while, and has not been heard from."""
        oldest = self._entries[0].added_at if self._entries else math.inf
        if self.heard_at is None:
            return now - oldest > _STARTING_SECONDS
        return now - max(oldest, self.heard_at) > _SILENT_SECONDS

    def seconds_until_asking(self) -> float:
        """Return how long to let entries gather before asking for their acknowledgement."""
        return 0 if self._is_a_quarter(self.size_bytes, self.records) else _ACKNOWLEDGEMENT_INTERVAL

    def next_acknowledgement(self, reader: InstanceId) -> int | None:
        """Return the number of the acknowledgement to ask for, or None if the reader owes none.

        It is the one that frees a quarter of the limit, so that there is room again before the reader runs out of work.
        """
        start = number = max(self.acknowledged[reader], self.first - 1)
        size_bytes = records = 0
        while number < self.last and not self._is_a_quarter(size_bytes, records // self._step_quarters):
            number += 1
            entry = self._entries[number - self.first]
            size_bytes, records = size_bytes + entry.cost_bytes, records + entry.records
        return number if number > start else None

    def on_timing(self, now: float, asked_at: float, turn_seconds: float) -> None:
        """Note the reader's answer to a question about its timing."""
        self._round_trip = min(self._round_trip, now - asked_at)
        if self.pace is not None:
            self.pace.on_timing(now, self._round_trip, turn_seconds)

    def on_acknowledgement(
        self, now: float, asked_at: float, reader: InstanceId, number: int
    ) -> list[tuple[int, BacklogEntry]]:
        """Note an acknowledgement, and remove and return the entries that no reader needs any more."""
        entry, records_before = self._entries[number - self.first], self.records
        self.acknowledged[reader], self.heard_at = number, now
        self._round_trip = min(self._round_trip, now - asked_at)
        removed = [self.remove_first() for _ in range(self.first, min(self.acknowledged.values()) + 1)]
        if self.pace is not None and entry.backlog_records:
            # The reader may have committed some of these records before the entry was added, but none before they were.
            seconds = max(now - entry.added_at, entry.backlog_seconds)
            self.pace.on_acknowledged(now, records_before - self.records, entry.backlog_records, seconds)
        # A backlog far over the limit, as after an outage, may have been read long ago. Clear it in doubling steps.
        catching_up = self.behind and now - self._acknowledged_at < _PROMPT_SECONDS
        self._step_quarters = 2 * self._step_quarters if catching_up else 1
        self._acknowledged_at = now
        return removed

    def _is_a_quarter(self, size_bytes: int, records: int) -> bool:
        return 4 * size_bytes >= self.limit_bytes or (self.pace is not None and 4 * records >= self.pace.limit)
