"""Running an iterable in a thread of its own, a little ahead of those who take its items."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from sys import getsizeof
from typing import Any, Generic, TypeVar

from iceflow.codec.copying import detached
from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.reading.source import WAIT_SECONDS
from iceflow.model.errors import InputError

T = TypeVar("T")

MOST_ITEMS = 8192  # in one read, and so in the read-ahead
SAMPLES = 16

_SIMPLE = frozenset({str, int, float, bytes})


class ReadAhead(Generic[T]):
    """The thread pauses while a read's worth of items waits to be taken. `skip` first uses up those read before."""

    def __init__(self, iterable: Iterable[T], skip: Callable[[Iterator[T]], None]) -> None:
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

    def _run(self, iterable: Iterable[T], skip: Callable[[Iterator[T]], None]) -> None:
        try:
            items = iter(iterable)
            skip(items)
            self._fill(items)
        except BaseException as error:  # `take` raises it, after the items that came before
            self._error = error
        with self._lock:
            self._ended = True
            self._changed.notify()

    def _fill(self, items: Iterator[T]) -> None:
        while True:
            try:
                item = next(items)
            except StopIteration as stop:
                _refuse_false_end(items, stop)
                return
            if type(item) in _SIMPLE:
                size = item.__sizeof__()
            else:
                item = detached(item)  # the iterable may change this object and give it again
                size = weight(item)
            with self._lock:
                if not self._ready:
                    self._changed.notify()
                self._ready.append(item)
                self._ready_bytes += size
                while not self._stopped and (len(self._ready) >= MOST_ITEMS or self._ready_bytes >= BLOCK_BYTES):
                    self._changed.wait()
                if self._stopped:
                    return


def _refuse_false_end(items: Iterator[Any], stop: StopIteration) -> None:
    """`map`, `filter` and their like pass on a `StopIteration` from their function as if they had ended."""
    raised_in = stop.__traceback__ and stop.__traceback__.tb_next
    if raised_in is not None and type(items).__module__ in ("builtins", "itertools"):
        code = raised_in.tb_frame.f_code
        owner = raised_in.tb_frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if getattr(getattr(type(owner), "__next__", None), "__code__", None) is not code and code.co_name != "__next__":
            raise InputError(
                f"{code.co_qualname} ({code.co_filename}:{raised_in.tb_lineno}) raised StopIteration inside the "
                f"iterable given to Items, which would cut the items short; give `next` a default, or catch it"
            )


def weight(item: Any, depth: int = 3) -> int:
    """Roughly the bytes in an item."""
    kind = type(item)
    if kind in _SIMPLE or not depth:
        return getsizeof(item)
    if kind in (tuple, list, dict) and item:
        size = count = 0
        for part in islice(item.values() if kind is dict else item, SAMPLES):
            size += part.__sizeof__() if type(part) in _SIMPLE else weight(part, depth - 1)
            count += 1
        return size * len(item) // count
    if fields := getattr(item, "__dict__", None):
        return weight(fields, depth)
    return getsizeof(item) + (item.nbytes if kind.__module__ == "numpy" else 0)
