"""`Items`: records from a Python iterable."""

import copy
import threading
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from sys import getsizeof
from typing import Any, Generic, Self, TypeVar

from iceflow.engine.actor import Context
from iceflow.engine.connectors import Source
from iceflow.io.blocks import BLOCK_BYTES
from iceflow.io.reading import WAIT_SECONDS
from iceflow.model.errors import ConfigError, InputError

T = TypeVar("T")

_MOST_ITEMS = 8192  # in one read, and so in the read-ahead
_SAMPLES = 16


class Items(Source[T]):
    """The items of an iterable, which all instances share. A position is a count, so it must repeat itself.

    A list, range or other collection is split evenly between instances. Anything else, such as a generator, has one
    instance, may take its time over each item, and may be `endless`.
    """

    poll_seconds = 0.001  # `read` itself waits

    def __init__(self, iterable: Iterable[T], *, endless: bool = False) -> None:
        if not isinstance(iterable, Iterable):
            raise ConfigError(f"Items takes a list, a generator or another iterable, not {type(iterable).__name__}")
        self.endless = endless
        self.splits = isinstance(iterable, Collection)
        self._items: Any = _sliceable(iterable) if self.splits else iterable
        self._taken = threading.Event()  # shared by the copies in one process
        self._ahead: _ReadAhead[T] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def open(self, context: Context, position: Any) -> None:
        self._count: int = position or 0
        if self.splits:
            size = len(self._items)
            self._first = size * (context.instance - 1) // context.instances
            self._end = size * context.instance // context.instances
            if self._first + self._count > self._end:
                raise _too_few(self._count)
            return
        if isinstance(self._items, Iterator) and self._taken.is_set():
            raise InputError("the iterator given to Items has been used already; give it a new one, or a list")
        self._taken.set()
        self._ahead = _ReadAhead(self._items, self._count)

    def read(self) -> list[T] | None:
        records = self._slice() if self._ahead is None else self._ahead.take()
        self._count += len(records or ())
        return records

    def position(self) -> int:
        return self._count

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.stop()

    def _slice(self) -> list[T] | None:
        start = self._first + self._count
        if start == self._end:
            return None
        records = list(self._items[start : min(start + _MOST_ITEMS, self._end)])
        heaviest = max(map(_weight, records[:: len(records) // _SAMPLES + 1]))
        return records[: BLOCK_BYTES // heaviest + 1]


class _ReadAhead(Generic[T]):
    """Runs an iterable in a thread, which pauses while a read's worth of items waits to be taken."""

    def __init__(self, iterable: Iterable[T], skip: int) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._ready: list[T] = []
        self._ready_bytes = 0
        self._error: BaseException | None = None
        self._ended = self._stopped = self._idle = False
        threading.Thread(target=self._run, args=(iterable, skip), name="iceflow-items", daemon=True).start()

    def take(self) -> list[T] | None:
        with self._lock:
            if self._idle and not self._ready and not self._ended:
                self._changed.wait(WAIT_SECONDS)  # not straight after records: that would hold up their commit
            records, self._ready, self._ready_bytes = self._ready, [], 0
            self._idle = not records
            self._changed.notify()
            if records or not self._ended:
                return records
        if self._error is not None:
            raise self._error
        return None

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._changed.notify()

    def _run(self, iterable: Iterable[T], skip: int) -> None:
        try:
            items = iter(iterable)
            if sum(1 for _ in islice(items, skip)) < skip:
                raise _too_few(skip)
            self._fill(items)
        except BaseException as error:  # `take` raises it, after the items that came before
            self._error = error
        with self._lock:
            self._ended = True
            self._changed.notify()

    def _fill(self, items: Iterator[T]) -> None:
        for item in items:
            weight = _weight(item)
            with self._lock:
                if not self._ready:
                    self._changed.notify()
                self._ready.append(item)
                self._ready_bytes += weight
                while not self._stopped and (len(self._ready) >= _MOST_ITEMS or self._ready_bytes >= BLOCK_BYTES):
                    self._changed.wait()
                if self._stopped:
                    return


def _sliceable(items: Any) -> Any:
    if isinstance(items, list | tuple | range | str | bytes) or type(items).__module__ == "numpy":
        return items
    if isinstance(items, set | frozenset):
        return sorted(items, key=repr)  # a set's own order differs from process to process
    return list(items)


def _weight(item: Any, depth: int = 3) -> int:
    """Roughly the bytes in an item."""
    kind = type(item)
    if kind in (str, int, float, bytes) or not depth:
        return getsizeof(item)
    if kind in (tuple, list, dict) and item:
        parts = [_weight(part, depth - 1) for part in islice(item.values() if kind is dict else item, _SAMPLES)]
        return sum(parts) * len(item) // len(parts)
    if fields := getattr(item, "__dict__", None):
        return _weight(fields, depth)
    return getsizeof(item) + (item.nbytes if kind.__module__ == "numpy" else 0)


def _too_few(count: int) -> InputError:
    return InputError(
        f"Items had given {count} records before this run was resumed, and now has fewer; it must give the same "
        f"items each time"
    )
