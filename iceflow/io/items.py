"""`Items`: records from a Python iterable."""

import copy
import io
import os
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Self, TypeVar

from iceflow.codec.copying import is_table
from iceflow.codec.digests import RunningDigest, digest_of
from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.read_ahead import MOST_ITEMS, SAMPLES, ReadAhead, weight
from iceflow.model.errors import ConfigError, InputError
from iceflow.model.kinds import stored_as
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Source

T = TypeVar("T")


@stored_as("Items")
class Items(Source[T]):
    """The items of an iterable, which all instances share. A run resumes only if it gives the same items again.

    A list, range or other collection is split evenly between instances. Anything else, such as a generator, has one
    instance, may take its time over each item, and may be `endless`. With `replays=False` it gives only new items
    each time it starts, as a sensor does, so none are skipped when a run resumes.

    A position is a count, and the digests by which the same items are recognised. Release 0.1.0 stored a bare count.
    """

    poll_seconds = 0.001  # `read` itself waits

    def __init__(self, iterable: Iterable[T], *, endless: bool = False, replays: bool = True) -> None:
        if is_table(iterable):
            raise ConfigError(
                f"iterating a {type(iterable).__name__} gives its columns, not its rows. Give Items the rows, with "
                f'to_dict("records") in pandas, to_dicts() in Polars or to_pylist() in Arrow; or give it [frame], '
                f"to make the whole table one record"
            )
        if not isinstance(iterable, Iterable):
            raise ConfigError(f"Items takes a list, a generator or another iterable, not {type(iterable).__name__}")
        self.endless = endless
        self.splits = isinstance(iterable, Collection)
        if self.splits and not replays:
            raise ConfigError(f"a {type(iterable).__name__} gives the same items each time; remove replays=False")
        self._items: Any = _sliceable(iterable) if self.splits else iterable
        self._replays = replays
        self._made_in = os.getpid()
        self._taken = threading.Event()  # shared by the copies in one process
        self._shared_digest: list[str] = []  # likewise: a collection's, from the first `open` until a `close`
        self._opened = False
        self._digest: str | None = None  # of all the items
        self._ahead: ReadAhead[T] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def files(self) -> list[str | int]:
        """The descriptor of an open file, such as `sys.stdin`, whose lines are the items."""
        with suppress(OSError, ValueError):  # it has no descriptor, or is closed
            return [self._items.fileno()] if isinstance(self._items, io.IOBase) else []
        return []

    def open(self, context: Context, position: Any) -> None:
        count, digests = (position or 0, None) if position is None or type(position) is int else position
        self._count: int = count
        self._opened = True
        if self.splits:
            self._open_collection(context, digests)
            return
        if self._is_used_up():
            raise InputError("the iterator given to Items has been used already; give it a new one, or a list")
        self._taken.set()
        self._trail = _Trail()
        self._stored = (self._count, digests)
        self._ahead = ReadAhead(self._items, self._skip)

    def read(self) -> list[T] | None:
        records = self._slice() if self._ahead is None else self._ahead.take()
        if self._ahead is not None and self._replays:
            if records is None:
                self._digest = self._trail.digests()[-1]
            elif records:
                self._trail.add(records)
        self._count += len(records or ())
        return records

    def position(self) -> Any:
        if self._ahead is None:
            return self._count, self._digest
        if self._count == self._stored[0]:  # it may still be skipping
            return self._stored
        return self._count, self._trail.digests()

    def input_digest(self) -> str | None:
        """Before `open`, this runs a generator to its end."""
        if self._opened:
            return self._digest
        if self.splits:
            return _digest_of_collection(self._items)
        if self.endless or not self._replays or self._is_used_up():
            return None
        self._taken.set()
        digest = RunningDigest()
        try:
            for item in self._items:
                digest.add([item])
        except Exception as error:
            raise InputError(f"the iterable given to Items failed when it was read again: {error!r}") from error
        return digest.hex()

    def close(self) -> None:
        self._shared_digest.clear()
        if self._ahead is not None:
            self._ahead.stop()

    def _is_used_up(self) -> bool:
        return isinstance(self._items, Iterator) and self._taken.is_set()

    def _open_collection(self, context: Context, stored_digest: str | None) -> None:
        size = len(self._items)
        self._first = size * (context.instance - 1) // context.instances
        self._end = size * context.instance // context.instances
        if self._first + self._count > self._end:
            raise _other_items(self._count, "fewer")
        # Without a state directory, a worker that restarts inherits the very same collection from its parent.
        if context.durable or os.getpid() == self._made_in:
            self._digest = next(iter(self._shared_digest), None) or _digest_of_collection(self._items)
            self._shared_digest[:] = [self._digest]
            if stored_digest not in (None, self._digest):
                raise _other_items(self._count, "other items")

    def _slice(self) -> list[T] | None:
        start = self._first + self._count
        if start == self._end:
            return None
        records = list(self._items[start : min(start + MOST_ITEMS, self._end)])
        heaviest = max(map(weight, records[:: len(records) // SAMPLES + 1]))
        del records[BLOCK_BYTES // heaviest + 1 :]
        return records

    def _skip(self, items: Iterator[T]) -> None:
        """Use up the items that were committed. If they are other ones, say so as early as the digests allow."""
        count, expected = self._stored
        trail = self._trail
        if not self._replays or not count:
            return
        for item in islice(items, count):
            trail.add([item])
            if expected is not None and trail.is_at_milestone and not trail.agrees_with(expected):
                break
        else:
            if trail.count < count:
                raise _other_items(count, "fewer")
            if expected is None or trail.digests() == list(expected):
                return
        raise _other_items(count, "other items", ", or pass replays=False if it gives only new ones each time")


class _Trail:
    """Digests of the first 1, 2, 4, 8 and so on of the items that have been given, and of all of them."""

    def __init__(self) -> None:
        self.count = 0
        self._digest = RunningDigest()
        self._milestones: list[str] = []

    @property
    def is_at_milestone(self) -> bool:
        return self.count.bit_count() == 1

    def add(self, items: list[Any]) -> None:
        while items:
            missing = 2 ** len(self._milestones) - self.count
            part, items = items[:missing], items[missing:]
            self._digest.add(part)
            self.count += len(part)
            if self.is_at_milestone:
                self._milestones.append(self._digest.hex())

    def digests(self) -> list[str]:
        return [*self._milestones, self._digest.hex()]

    def agrees_with(self, later: list[str]) -> bool:
        return self._milestones == list(later[: len(self._milestones)])


def _sliceable(items: Any) -> Any:
    if isinstance(items, list | tuple | range | str | bytes) or type(items).__module__ == "numpy":
        return items
    if isinstance(items, set | frozenset):
        return sorted(items, key=repr)  # a set's own order differs from process to process
    listed = list(items)
    if len(listed) < len(items):
        raise ConfigError(
            f"the {type(items).__name__} given to Items has {len(items)} items, but iterating it ended after "
            f"{len(listed)}; perhaps its code raised IndexError or StopIteration for the next"
        )
    return listed


def _digest_of_collection(items: Any) -> str:
    if isinstance(items, range):
        return digest_of([len(items), *items[:2]]).hex()
    if isinstance(items, str):
        return digest_of(items).hex()
    digest = RunningDigest()
    if isinstance(items, list | tuple):
        digest.add(items)
    else:  # bytes or an array, which is far quicker in blocks than by item
        rows = BLOCK_BYTES // max(getattr(items[:1], "nbytes", 1), 1) + 1
        for start in range(0, len(items), rows):
            digest.add([items[start : start + rows]])
    return digest.hex()


def _other_items(count: int, what: str, remedy: str = "") -> InputError:
    return InputError(
        f"Items had given {count} records before this run was resumed, and now has {what}. It must give the same "
        f"items each time; give it those again, or start with a new state directory{remedy}"
    )
