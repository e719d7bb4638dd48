"""An instance's pending notifications."""

import heapq
from collections.abc import Iterator
from enum import IntEnum

from iceflow.codec.messages import dump, load
from iceflow.model.tags import Tag, Time, at_or_before, parse_tag, tag_words
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

_PREFIX = b"n"


class NotificationKind(IntEnum):
    """In the order in which the notifications of one time are due."""

    FIRST = 0  # all earlier times are complete
    COMPLETE = 1  # the time itself is


def is_due(time: Time, when: NotificationKind, frontier: list[Time]) -> bool:
    return not any(at_or_before(open_time, time) and (when or open_time != time) for open_time in frontier)


class PendingNotifications:
    """Durable requests to be notified. They come due in an order that respects the order of times."""

    def __init__(self, store: Store) -> None:
        self._pending: dict[tuple[Time, NotificationKind], dict[Tag, bytes]] = {}  # each tag with its key in the store
        self._unsaved: dict[bytes, bool] = {}  # whether the key was added or removed
        self._due: list[tuple[Time, NotificationKind]] = []  # a heap
        self._frontier: list[Time] | None = None  # what `_due` was worked out for
        for key, _ in store.scan(_PREFIX):
            when, words = load(key[1:])
            self.request(parse_tag(words), NotificationKind(when))
        self._unsaved.clear()

    def __bool__(self) -> bool:
        return bool(self._pending)

    @property
    def times(self) -> Iterator[Time]:
        return (time for time, _ in self._pending)

    @property
    def requests(self) -> list[tuple[Tag, NotificationKind]]:
        return [(tag, when) for (_, when), tags in self._pending.items() for tag in tags]

    def request(self, tag: Tag, when: NotificationKind) -> None:
        slot = (tag.time, when)
        tags = self._pending.get(slot)
        if tags is None or tag not in tags:
            key = _PREFIX + dump([when, tag_words(tag)])
            self._pending.setdefault(slot, {})[tag] = key
            self._note(key, added=True)
            if tags is None and self._frontier is not None and is_due(*slot, self._frontier):
                heapq.heappush(self._due, slot)

    def has_before(self, time: Time) -> bool:
        """Whether something is pending that must be delivered before records of `time` may be taken as first."""
        return any(at_or_before(t, time) and (t != time or when is NotificationKind.FIRST) for t, when in self._pending)

    def peek(self, frontier: list[Time]) -> tuple[Tag, NotificationKind] | None:
        """The next notification that is due when only the times from `frontier` on are still open."""
        if frontier != self._frontier:
            self._frontier = frontier
            self._due = sorted(slot for slot in self._pending if is_due(*slot, frontier))
        while self._due and self._due[0] not in self._pending:
            heapq.heappop(self._due)
        return (next(iter(self._pending[self._due[0]])), self._due[0][1]) if self._due else None

    def done(self, tag: Tag, when: NotificationKind) -> None:
        slot = (tag.time, when)
        self._note(self._pending[slot].pop(tag), added=False)
        if not self._pending[slot]:
            del self._pending[slot]

    def save(self, batch: WriteBatch) -> None:
        for key, added in self._unsaved.items():
            if added:
                batch.put(key, b"")
            else:
                batch.delete(key)
        self._unsaved.clear()

    def _note(self, key: bytes, *, added: bool) -> None:
        if self._unsaved.pop(key, None) is None:  # else the two changes cancel out
            self._unsaved[key] = added
