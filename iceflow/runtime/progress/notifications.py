"""The notifications that an actor has asked for, and which of them are due."""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Callable
from enum import IntEnum
from itertools import islice
from typing import TypeAlias

from iceflow.model.tags import LogicalTime, Tag, at_or_before, earliest
from iceflow.runtime.progress.stored_requests import Place, StoredRequests
from iceflow.store import Store
from iceflow.store.batch import WriteBatch


class NotificationKind(IntEnum):
    """What a notification waits for. For one logical time they come due in this order. The numbers are stored."""

    FIRST = 0  # all earlier logical times are complete
    COMPLETE = 1  # the time itself is complete too


_FIRST, _COMPLETE = NotificationKind  # quicker to look up
_Moment: TypeAlias = tuple[LogicalTime, NotificationKind]  # the requests of one moment come due together


def is_due(time: LogicalTime, kind: NotificationKind, frontier: list[LogicalTime]) -> bool:
    """Whether a notification is due when records may still arrive at the logical times in `frontier`, and later."""
    for open_time in frontier:
        if open_time[0] <= time[0] and open_time[1] <= time[1] and (kind is not _FIRST or open_time != time):
            return False
    return True


class PendingNotifications:
    """Durable requests to be notified. Those for earlier logical times are delivered first.

    Of the moments with the same loop counters, the one of the earliest epoch is before all the others. So searches look
    only at those *heads*, however many epochs are pending. A request that is done before a commit is never stored.

    Outside loops, most requests come by rising epoch and are done in the same turn. These wait in a plain queue, behind
    all the others, and are only *filed* under their moments at a commit, or when a request comes out of order.
    """

    def __init__(self, store: Store) -> None:
        self.on_done: Callable[[Tag], None] = lambda tag: None
        # Each tag with its place in the store, if it has one yet. A plain dict is slow to empty from its front.
        self._pending: dict[_Moment, OrderedDict[Tag, Place | None]] = {}
        # For each tuple of loop counters, a heap of the keys of `_pending`. Any but its head may be done already.
        self._rounds: dict[tuple[int, ...], list[_Moment]] = {}
        self._heads: list[_Moment] = []  # sorted
        self._added: list[tuple[OrderedDict[Tag, Place | None], Tag, NotificationKind]] = []  # since the last save
        self._queue: deque[tuple[Tag, NotificationKind]] = deque()  # not yet filed
        self._last_epoch = -1  # the greatest of any request
        self._stored = StoredRequests()
        self._due: list[_Moment] = []  # a heap
        self._frontier: list[LogicalTime] | None = None  # what `_due` was worked out for
        self._earliest: list[LogicalTime] | None = []  # None if it has to be worked out again
        for (tag, number), place in self._stored.load(store):
            self._file(tag, kind := NotificationKind(number))
            self._pending[tag.time, kind][tag] = place
        self._added.clear()

    def __bool__(self) -> bool:
        return bool(self._pending or self._queue)

    @property
    def moments(self) -> int:
        """How many logical times have pending notifications, if each kind counts separately."""
        return len(self._pending) + len(self._queue)

    @property
    def requests_since_save(self) -> int:
        return len(self._added) + len(self._queue)

    def earliest_times(self) -> list[LogicalTime]:
        """Return the logical times that have a pending notification, and none before them."""
        if self._queue and not self._heads:
            return [self._queue[0][0].time]
        if self._earliest is None:
            self._earliest = earliest([time for time, _ in self._heads])
        return self._earliest

    @property
    def requests(self) -> list[tuple[Tag, NotificationKind]]:
        self._file_queue()
        return [(tag, kind) for (_, kind), tags in self._pending.items() for tag in tags]

    def awaits(self, tag: Tag) -> bool:
        self._file_queue()
        pending = self._pending
        return bool(pending) and any(tag in pending.get((tag.time, kind), ()) for kind in (_COMPLETE, _FIRST))

    def request(self, tag: Tag, kind: NotificationKind) -> None:
        if tag.epoch > self._last_epoch and not tag.loops:
            self._last_epoch = tag.epoch
            self._queue.append((tag, kind))
            return
        if self._queue:
            self._file_queue()
        self._file(tag, kind)

    def _file_queue(self) -> None:
        while self._queue:
            self._file(*self._queue.popleft())

    def _file(self, tag: Tag, kind: NotificationKind) -> None:
        moment = ((tag.epoch, tag.loops), kind)
        if (tags := self._pending.get(moment)) is None:
            tags = self._pending[moment] = OrderedDict()
            self._last_epoch = max(self._last_epoch, tag.epoch)
            moments = self._rounds.setdefault(tag.loops, [])
            if not moments or moment < moments[0]:
                if moments:
                    self._remove_head(moments[0])
                self._add_head(moment)
            heapq.heappush(moments, moment)
        if tag not in tags:
            tags[tag] = None
            self._added.append((tags, tag, kind))

    def has_before(self, time: LogicalTime) -> bool:
        """Whether some notification must still be delivered before records of `time` can be processed in order."""
        for pending, kind in self._heads or [(tag.time, kind) for tag, kind in islice(self._queue, 1)]:
            if pending > time:
                break
            if at_or_before(pending, time) and (pending != time or kind is _FIRST):
                return True
        return False

    def peek(self, frontier: list[LogicalTime]) -> tuple[Tag, NotificationKind] | None:
        """Return the next notification that is due at this frontier. It stays pending until `done`."""
        if not self._heads:
            if not self._queue:
                return None
            tag, kind = first = self._queue[0]
            return first if is_due((tag.epoch, ()), kind, frontier) else None
        time, kind = moment = self._heads[0]
        if is_due(time, kind, frontier):
            self._frontier = None
            return next(iter(self._pending[moment])), kind
        if frontier != self._frontier:
            self._frontier, self._due = frontier, [head for head in self._heads if is_due(*head, frontier)]
        while self._due and self._due[0] not in self._pending:
            heapq.heappop(self._due)
        return (next(iter(self._pending[self._due[0]])), self._due[0][1]) if self._due else None

    def done(self, tag: Tag, kind: NotificationKind) -> None:
        """Remove a request that `peek` or `requests` has returned."""
        if not self._heads:
            self._queue.popleft()
            self.on_done(tag)
            return
        pending, moment = self._pending, ((tag.epoch, tag.loops), kind)
        tags = pending[moment]
        if (place := tags.pop(tag)) is not None:
            self._stored.remove(place)
        self.on_done(tag)
        if tags:
            return
        del pending[moment]
        if (moments := self._rounds[tag.loops])[0] == moment:
            self._remove_head(moment)
            while moments and moments[0] not in pending:
                heapq.heappop(moments)
            if moments:
                self._add_head(moments[0])
            else:
                del self._rounds[tag.loops]

    def save(self, batch: WriteBatch) -> None:
        self._file_queue()
        if self._added or self._stored.is_outdated:
            # A request that was done and then made again is in `_added` twice.
            new = {(tag, kind): tags for tags, tag, kind in self._added if tags and tag in tags}
            self._added = []
            for ((tag, _), tags), place in zip(new.items(), self._stored.save(batch, list(new)), strict=True):
                tags[tag] = place

    def _remove_head(self, moment: _Moment) -> None:
        del self._heads[bisect_left(self._heads, moment)]
        self._earliest = None

    def _add_head(self, moment: _Moment) -> None:
        insort(self._heads, moment)
        self._earliest = None
        if self._frontier is not None and is_due(*moment, self._frontier):
            heapq.heappush(self._due, moment)
