"""The actor for a source that reads on while its consumers are behind, and drops what they cannot take in time."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Sequence
from itertools import takewhile
from typing import Any, Literal, TypeAlias

import msgspec

from iceflow.codec.copying import all_detached
from iceflow.codec.sizes import approximate_size
from iceflow.model.errors import GraphError
from iceflow.operators.connectors.source import Epochs, SourceActor
from iceflow.operators.connectors.unsent import can_be_stored
from iceflow.runtime.actors.connectors import Source
from iceflow.runtime.flow_control.budgets import TURNS_UNDER_WAY

WhenFull: TypeAlias = Literal["wait", "drop", "latest"]

_LOOK_SECONDS = 0.01  # how often it looks for room while records wait
_INSTANT_SECONDS = 0.005  # a read or a send that takes no longer has not waited for anything
_BLOCKING_SECONDS = 0.2  # a read that takes this long has been waiting for its records
_LONGEST_PAUSE_SECONDS = 1.0  # for which the next read of a source that blocks is put off
_GROWTH = 4  # of a send over the one before, at most
_OLDEST_READ = "oldest read"  # a key in the source's state: a Unix time that no unsent record was read before


class _Read(msgspec.Struct):
    """The records of one read that are still unsent."""

    at: float
    records: int
    record_bytes: int


class SheddingSource(SourceActor):
    """Sends as much as `Context.allowance` lets it, which keeps the queues in the flow short. The rest waits here.

    A record that has waited for the `target_seconds` is dropped. No estimate of a speed enters into that, so a burst
    that the consumers clear in time loses nothing. Such a drop shows that they are *behind*. Until they have room for a
    whole read again, or have been left alone for the target, only what they take in half the target may wait: the
    oldest records, or for "latest" the newest.

    The wait at the start is *excused*, for as long as it does not grow by the target: the time until the consumers are
    ready, and until the allowance has risen to their speed. But a later step's `max_age` cannot see how long a record
    has waited here. So with one of those, nothing is sent after the `longest_wait`, whatever its excuse.
    """

    _insists = True
    keeps_columns = False  # its queue drops single records
    # These are set when the flow is compiled.
    target_seconds = math.inf
    longest_wait = math.inf
    limit_bytes = math.inf  # for the records that wait, which may exceed it by one read

    def __init__(self, source: Source[Any], epoch: Epochs, when_full: WhenFull) -> None:
        if when_full not in ("drop", "latest"):
            raise GraphError(f'`when_full` is "wait", "drop" or "latest", not {when_full!r}')
        super().__init__(source, epoch)
        self._keeps_newest = when_full == "latest"
        self._cause = f'its consumers were behind, and it has when_full="{when_full}"'

    def on_start(self) -> Awaitable[None] | None:
        opening, now = super().on_start(), self.context.now()
        waited = max(self.context.wall() - self._saved.get(_OLDEST_READ, math.inf), 0)
        self._reads = deque([_Read(now - waited, len(self._unsent), 0)] if self._unsent else [])
        self._unsent_bytes = 0
        self._has_ended = self._is_behind = self._was_ever_behind = False
        self._excused = 0.0  # seconds
        self._largest_send = 0  # 0 until the consumers are ready, and 1 again whenever nothing waits
        self._sent_lately, self._sent_at = 0.0, now  # a decaying count: about the records of the last `target_seconds`
        self._sending = 0  # the records that the last turn sent
        self._fitting = 1.0  # how many records the steps that are fused into it can take in one turn
        self._has_read = False  # any records
        self._has_just_begun = self._has_blocked = False  # of the last read
        self._read_at = self._next_read = self._catch_up_until = now
        return opening

    def on_wake(self) -> Awaitable[None] | None:
        now = self.context.now()
        if self._sending:
            self._measure_send(now)
        self._drop_overdue(now)
        must_send = self._unsent and (self._room(now) or self._puts_off_reading(now))
        if must_send or self._has_ended or now < self._next_read:
            self._go_on(now)
            return None
        self._read_at, self._read_clock = now, self.context.now
        reading = self._read()
        return None if reading is None else self._timed(reading)

    def _puts_off_reading(self, now: float) -> bool:
        """Nothing can be sent during a read. So one that is likely to block is put off a little while records wait.

        Nothing is known yet about the read after the first records. It is put off unless the consumers prove slow.
        """
        if now - self._read_at >= min(self.target_seconds, _LONGEST_PAUSE_SECONDS):
            return False
        are_slow = self._largest_send and now - self._sent_at > _BLOCKING_SECONDS / 2
        return self._has_blocked or (self._has_just_begun and not are_slow)

    async def _timed(self, reading: Awaitable[None]) -> None:
        """Time a read on its event loop's clock, which in a simulation is the only one that moves during a turn."""
        loop = asyncio.get_running_loop()
        offset = self._read_at - loop.time()
        self._read_clock = lambda: loop.time() + offset
        await reading

    def _measure_send(self, now: float) -> None:
        """Size the next send by how long the last turn's took, since slow steps may be fused into the source."""
        seconds = max(now - self._sent_at, 1e-6)
        in_time = self._sending / seconds * self.target_seconds / TURNS_UNDER_WAY
        self._fitting = max(min(in_time, max(self._fitting, _GROWTH * self._sending)), 1)
        self._sending = 0
        # What came meanwhile is read before more is sent, or it would grow old where nobody can drop it.
        if seconds > 2 * _INSTANT_SECONDS and not (self._has_blocked or self._has_just_begun or self._has_ended):
            self._catch_up_until = now + seconds / 2

    def _on_end(self) -> None:
        self._has_ended, self._catch_up_until = True, 0.0
        self._go_on(self._read_clock())

    def _accept(self, records: list[Any], epochs: Sequence[int], pause: float) -> None:
        now = self._read_clock()
        seconds, self._read_at, self._next_read = now - self._read_at, now, now + pause
        self._has_blocked, self._has_just_begun = seconds > _BLOCKING_SECONDS, bool(records) and not self._has_read
        self._has_read |= bool(records)
        if not records or seconds > _INSTANT_SECONDS:
            self._catch_up_until = now
        room = self._room(now)
        if room and not self._unsent and now - self._sent_at > self.target_seconds:
            self._is_behind = False
        if room and len(records) <= room and not self._unsent:
            self._is_behind &= not records
            self._send_now(records, epochs, now)
        elif records:
            self._keep(records, epochs, now)
        self._go_on(now)

    def _go_on(self, now: float) -> None:
        """Send what there is room for, drop what may not wait, and ask to be woken for the next thing to do."""
        self._drop(self._older_than(self.longest_wait, now), oldest=True)
        if self._unsent and (room := self._room(now)):
            records, epochs = self._unsent.take(room)
            self._running.read_at = min(self._reads[0].at, self.context.now())  # `_timed` may be ahead of this clock
            if len(records) >= 1.5 * self._largest_send and not self._was_ever_behind:
                self._excused, self._largest_send = now - self._reads[0].at, len(records)
            self._forget(len(records), oldest=True)
            self._send_now(records, epochs, now)
        if self._is_behind:
            self._drop(len(self._unsent) - max(int(self._sent_lately / 2), 1), oldest=self._keeps_newest)
        if self._unsent:
            is_reading = not (self._has_ended or self._puts_off_reading(now))
            pause = min(self._next_read - now, _LOOK_SECONDS) if is_reading else _LOOK_SECONDS
            self.context.wake_after(0 if self._sending else max(pause, 0), insist=True)
        elif self._has_ended:
            self.context.hold(None)
        else:
            self._largest_send, self._excused = min(self._largest_send, 1), 0.0
            self.context.wake_after(max(self._next_read - now, 0), insist=True)

    def _room(self, now: float) -> float:
        """Return how many records may be sent now."""
        if self.context.full or now < self._catch_up_until:
            return 0
        return min(self.context.allowance, self._fitting)

    def _send_now(self, records: list[Any], epochs: Sequence[int], now: float) -> None:
        self._send(records, epochs)
        if records:
            self._largest_send = max(self._largest_send, 1)
            self._sent_lately = self._sent_lately * math.exp((self._sent_at - now) / self.target_seconds) + len(records)
            self._sending, self._sent_at = len(records), now

    def _keep(self, records: list[Any], epochs: Sequence[int], now: float) -> None:
        was_full, plain = self._unsent_bytes >= self.limit_bytes, self.source.plain_records
        self._unsent.add(records if plain else all_detached(records), epochs, storable=plain or can_be_stored(records))
        self._reads.append(read := _Read(now, len(records), approximate_size(records, depth=4) // len(records)))
        self._unsent_bytes += read.records * read.record_bytes
        self._saved[_OLDEST_READ] = self.context.wall() - (now - self._reads[0].at)
        if not self._keeps_newest:
            self._drop(was_full * len(records), oldest=False)
            return
        while self._unsent_bytes - (oldest := self._reads[0]).records * oldest.record_bytes >= self.limit_bytes:
            self._drop(oldest.records, oldest=True)

    def _drop_overdue(self, now: float) -> None:
        if not (self._reads and self._largest_send):
            return
        self._excused = min(self._excused, now - self._reads[0].at)
        if now - self._reads[0].at > self._excused + self.target_seconds:
            self._is_behind, self._was_ever_behind, self._excused = True, True, 0.0
            overdue = self._older_than(self.target_seconds, now)
            self._drop(min(overdue, len(self._unsent) - self._keeps_newest), oldest=True)

    def _older_than(self, seconds: float, now: float) -> int:
        """Return how many records have waited for longer than that."""
        return sum(read.records for read in takewhile(lambda read: now - read.at > seconds, self._reads))

    def _drop(self, count: int, *, oldest: bool) -> None:
        if count > 0:
            start = 0 if oldest else len(self._unsent) - count
            self._unsent.drop(start, start + count, self._cause)
            self._forget(count, oldest=oldest)

    def _forget(self, count: int, *, oldest: bool) -> None:
        """Note that this many records have left one end of the queue."""
        end = 0 if oldest else -1
        while count:
            read = self._reads[end]
            gone = min(count, read.records)
            count, read.records = count - gone, read.records - gone
            self._unsent_bytes -= gone * read.record_bytes
            if not read.records:
                del self._reads[end]
