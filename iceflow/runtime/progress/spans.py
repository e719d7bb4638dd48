"""The range of event times that has arrived with each tag, for as long as that tag awaits a notification."""

import heapq
from collections.abc import Iterable
from itertools import count

import msgspec

from iceflow.codec.messages import decode_row, encode
from iceflow.model.tags import Tag, parse_tag, tag_words
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, LateTime
from iceflow.runtime.progress.notifications import PendingNotifications
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

_PREFIX = b"e"
_SPARE_ENTRIES = 1024


class SavedSpan(msgspec.Struct, array_like=True, frozen=True):
    """The least and the greatest event time of one tag's records. The other two fields make the greatest late."""

    least: int
    greatest: int
    late_watermark: int = BEFORE_ALL
    late_step: str | None = None

    def times(self) -> tuple[int, int]:
        if self.late_step is None:
            return self.least, self.greatest
        greatest = LateTime(self.greatest, self.late_watermark, self.late_step)
        return greatest if self.least == greatest else self.least, greatest  # an equal plain time would hide it


class Spans:
    """Each tag has a row of its own, so a turn costs only what it has changed, however many tags are open."""

    def __init__(self, store: Store, notifications: PendingNotifications) -> None:
        self.by_tag: dict[Tag, tuple[int, int]] = {}
        self._notifications = notifications
        self._keys: dict[Tag, bytes] = {}  # of those that are stored
        self._touched: dict[Tag, None] = {}  # since `settle`
        self._unsaved: dict[Tag, None] = {}
        self._heap: list[tuple[int, int, Tag]] = []  # by the least time; an entry may be out of date
        self._numbers = count()  # keep the heap from comparing tags
        notifications.on_done = self._on_done
        for key, row in store.scan(_PREFIX):
            tag = parse_tag(decode_row(key[1:], list[bytes]))
            self._keys[tag] = key
            self.add(decode_row(row, SavedSpan).times(), tag)

    def add(self, times: Iterable[int], tag: Tag) -> int:
        """Note the event times of some records, and return the greatest that their tag has had."""
        times = [*times, *self.by_tag.get(tag, ())]
        span = self.by_tag[tag] = (min(times), max(times))
        self._touched[tag] = None
        return span[1]

    def settle(self) -> int:
        """Forget the tags that await no notification, and return the least event time of the others."""
        spans, heap = self.by_tag, self._heap
        for tag in self._touched:
            if self._notifications.awaits(tag) and tag in spans:
                heapq.heappush(heap, (spans[tag][0], next(self._numbers), tag))
                self._unsaved[tag] = None
            elif spans.pop(tag, None) and tag in self._keys:
                self._unsaved[tag] = None
        self._touched.clear()
        if len(heap) > 2 * len(spans) + _SPARE_ENTRIES:
            heap[:] = sorted((least, next(self._numbers), tag) for tag, (least, _) in spans.items())
        while heap and spans.get(heap[0][2], (None,))[0] != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else AFTER_ALL

    def saved(self) -> list[tuple[list[bytes], SavedSpan]]:
        return [(tag_words(tag), _saved_span(*span)) for tag, span in self.by_tag.items()]

    def save(self, writes: WriteBatch) -> None:
        for tag in self._unsaved:
            if tag in self.by_tag:
                key = self._keys[tag] = _PREFIX + encode(tag_words(tag))
                writes.put(key, encode(_saved_span(*self.by_tag[tag])))
            elif tag in self._keys:
                writes.delete(self._keys.pop(tag))
        self._unsaved.clear()

    def _on_done(self, tag: Tag) -> None:
        if self.by_tag:
            self._touched[tag] = None


def _saved_span(least: int, greatest: int) -> SavedSpan:
    if type(greatest) is LateTime:
        return SavedSpan(int(least), int(greatest), greatest.watermark, greatest.step)
    return SavedSpan(int(least), greatest)
