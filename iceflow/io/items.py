"""`Items`, the source that reads a Python iterable. A generator runs in a thread of its own, in `ReadAhead`."""

import copy
import io
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from iceflow.codec.columns.extra import has_arrow_stream, require_arrow
from iceflow.codec.copying import detached, is_table
from iceflow.codec.digests import RunningDigest, digest_of
from iceflow.codec.sizes import SIMPLE, approximate_size
from iceflow.io.positions import decode_position
from iceflow.model.errors import THEN_DROP, ConfigError, InputError
from iceflow.model.kinds import stored_as
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Source

if TYPE_CHECKING:
    import pyarrow as pa

    from iceflow.io.table_items import TableItems

T = TypeVar("T")

_MOST_ITEMS = 8192  # the limit for one read, and so for reading ahead
_MOST_BYTES = 2**20  # likewise
_WAIT_SECONDS = 0.05
_SAMPLES = 16  # how many items of a read are measured to estimate its size
_SMALL_BYTES, _MEASURED_EVERY = 1024, 13  # while a generator's items are small, only some are measured


class ReadAhead(Generic[T]):
    """Runs an iterable in a thread, which pauses whenever a full read of items is waiting to be taken.

    The thread first calls `skip`, to consume the items that an earlier start has committed.
    """

    def __init__(self, iterable: Iterable[T], skip: Callable[[Iterator[T]], None]) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._ready: list[T] = []  # the thread appends to it without the lock
        self._error: BaseException | None = None
        self._ended = self._stopped = self._idle = self._is_awaited = False
        threading.Thread(target=self._run, args=(iterable, skip), name="iceflow-items", daemon=True).start()

    def take(self) -> list[T] | None:
        """Return the items that are ready, or None at the end."""
        with self._lock:
            self._is_awaited = self._idle  # only when idle: waiting after records would delay their commit
            if self._idle and not self._ready and not self._ended:
                self._changed.wait(_WAIT_SECONDS)
            records = self._ready.copy()
            del self._ready[: len(records)]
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
        """Take the lock only to wait or to wake `take`, since it would cost more than most items do."""
        ready, ready_bytes = self._ready, 0
        size = unmeasured = 0
        while not self._stopped:
            try:
                item = next(items)
            except StopIteration as stop:
                _refuse_false_end(items, stop)
                return
            if type(item) in SIMPLE:
                size = item.__sizeof__()
            else:
                item = detached(item)  # the iterable may change this object and give it again
                if not unmeasured:
                    size = approximate_size(item)
                    unmeasured = _MEASURED_EVERY if size < _SMALL_BYTES else 1
                unmeasured -= 1
            ready_bytes = ready_bytes + size if ready else size
            ready.append(item)
            is_full = ready_bytes >= _MOST_BYTES or len(ready) >= _MOST_ITEMS
            if is_full or self._is_awaited:
                with self._lock:
                    self._is_awaited = False
                    self._changed.notify()
                    while is_full and ready and not self._stopped:
                        self._changed.wait()


def _refuse_false_end(items: Iterator[Any], stop: StopIteration) -> None:
    """Raise if the `StopIteration` came from a user's function. `map` and `filter` pass that on as their own end."""
    raised_in = stop.__traceback__ and stop.__traceback__.tb_next
    if raised_in is not None and type(items).__module__ in ("builtins", "itertools"):
        code = raised_in.tb_frame.f_code
        owner = raised_in.tb_frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if getattr(getattr(type(owner), "__next__", None), "__code__", None) is not code and code.co_name != "__next__":
            raise InputError(
                f"{code.co_qualname} ({code.co_filename}:{raised_in.tb_lineno}) raised StopIteration inside the "
                f"iterable given to Items, which would cut the items short; give `next` a default, or catch it"
            )


class ItemsPosition(NamedTuple):
    """The stored position of one instance of `Items`."""

    given: int = 0  # the number of items so far
    digests: str | list[str] | None = None  # a collection's one digest, or a generator's `_PrefixDigests`, if known


@stored_as("Items")
class Items(Source[T]):
    """Gives the items of an iterable. A run resumes only if the iterable gives the same items again.

    A list, range or other collection is split evenly between the instances. Any other iterable, such as a generator,
    has one instance, may take its time over each item, and may be `endless`. Pass `replays=False` if it gives only new
    items each time it starts, as a sensor does; then none are skipped when a run resumes.

    An Arrow table, or a pandas or Polars frame, gives its rows as columns, and is split as a list is.
    """

    poll_seconds = 0.001  # short, because `read` itself waits

    def __init__(self, iterable: Iterable[T], *, endless: bool = False, replays: bool = True) -> None:
        self._table = _table_items(iterable) if is_table(iterable) else None
        if self._table is None and not isinstance(iterable, Iterable):
            raise ConfigError(f"Items takes a list, a generator or another iterable, not {type(iterable).__name__}")
        self.endless = endless
        if self._table is not None:
            self.gives_columns = self.plain_records = True
        self.splits = self._table is not None or isinstance(iterable, Collection)
        if self.splits and not replays:
            raise ConfigError(f"a {type(iterable).__name__} gives the same items each time; remove replays=False")
        self._items: Any = self._table
        if self._table is None:
            self._items = _sliceable(iterable) if self.splits else iterable
        self._replays = replays
        self._made_in = os.getpid()
        self._taken = threading.Event()  # set once the iterable has been started; the copies in one process share it
        self._shared_digest: list[str] = []  # a cache of a collection's digest, shared in the same way, until a `close`
        self._opened = False
        self._digest: str | None = None  # of all the items
        self._ahead: ReadAhead[T] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Let all instances share the iterable, which may be large or impossible to copy."""
        return copy.copy(self)

    def files(self) -> list[str | int]:
        """Return the descriptor if the iterable is an open file, such as `sys.stdin`."""
        with suppress(OSError, ValueError):  # it has no descriptor, or is closed
            return [self._items.fileno()] if isinstance(self._items, io.IOBase) else []
        return []

    def arrow_schema(self) -> "pa.Schema | None":
        return None if self._table is None else self._table.table.schema

    def open(self, context: Context, position: Any) -> None:
        """Start at `position`, which is what `position()` returned, or just a number of items to skip."""
        is_count = position is None or type(position) is int
        self._stored = ItemsPosition(position or 0) if is_count else decode_position(position, ItemsPosition)
        self._count = self._stored.given
        self._opened = True
        if self.splits:
            self._open_collection(context)
            return
        if self._is_used_up():
            raise InputError("the iterator given to Items has been used already; give it a new one, or a list")
        self._taken.set()
        self._prefixes = _PrefixDigests()
        self._ahead = ReadAhead(self._items, self._skip)

    def read(self) -> list[T] | None:
        records = self._slice() if self._ahead is None else self._ahead.take()
        if self._ahead is not None and self._replays:
            if records is None:
                self._digest = self._prefixes.digests()[-1]
            elif records:
                self._prefixes.add(records)
        self._count += len(records or ())
        return records

    def position(self) -> Any:
        if self._ahead is None:
            return tuple(ItemsPosition(self._count, self._digest))
        may_be_skipping = self._count == self._stored.given
        return tuple(self._stored if may_be_skipping else ItemsPosition(self._count, self._prefixes.digests()))

    def input_digest(self) -> str | None:
        """Return a digest of all items. If the source is not open, this runs a generator to its end."""
        if self._opened:
            return self._digest
        if self.splits:
            return self._digest_of_all()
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

    def _open_collection(self, context: Context) -> None:
        size = len(self._items)
        self._first = size * (context.instance - 1) // context.instances
        self._end = size * context.instance // context.instances
        if self._first + self._count > self._end:
            raise _other_items(self._count, "fewer")
        # Without a state directory, a restarted worker inherits the same collection from its parent, and needs no
        # digest.
        if context.durable or os.getpid() == self._made_in:
            self._digest = next(iter(self._shared_digest), None) or self._digest_of_all()
            self._shared_digest[:] = [self._digest]
            if self._stored.digests not in (None, self._digest):
                raise _other_items(self._count, "other items")

    def _digest_of_all(self) -> str:
        return _digest_of_collection(self._items) if self._table is None else self._table.digest()

    def _slice(self) -> Any:
        start = self._first + self._count
        if start == self._end:
            return None
        if self._table is not None:
            return self._table.read(start, self._end)
        records = list(self._items[start : min(start + _MOST_ITEMS, self._end)])
        largest = max(map(approximate_size, records[:: len(records) // _SAMPLES + 1]))
        del records[_MOST_BYTES // largest + 1 :]
        return records

    def _skip(self, items: Iterator[T]) -> None:
        """Consume the items that were committed. If they differ from before, raise as early as the digests allow."""
        count, expected = self._stored
        prefixes = self._prefixes
        if not self._replays or not count:
            return
        for item in islice(items, count):
            prefixes.add([item])
            if expected is not None and prefixes.is_at_milestone and not prefixes.agrees_with(expected):
                break
        else:
            if prefixes.count < count:
                raise _other_items(count, "fewer")
            if expected is None or prefixes.digests() == list(expected):
                return
        raise _other_items(count, "other items", ", or pass replays=False if it gives only new ones each time")


class _PrefixDigests:
    """Digests of the first 1, 2, 4, 8 and so on items, and of all items so far.

    They let a resumed run notice different items early, without consuming all that were committed.
    """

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

    def agrees_with(self, later: Sequence[str]) -> bool:
        return self._milestones == list(later[: len(self._milestones)])


def _table_items(frame: object) -> "TableItems":
    name = type(frame).__name__
    if not has_arrow_stream(frame):
        raise ConfigError(
            f"iterating a {name} gives its columns, not its rows, and it has no Arrow stream. Give Items its rows, or "
            f"give it [frame], to make the whole table one record"
        )
    require_arrow(f"giving Items a {name}")
    from iceflow.io.table_items import TableItems

    return TableItems(frame)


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
        rows = _MOST_BYTES // max(getattr(items[:1], "nbytes", 1), 1) + 1
        for start in range(0, len(items), rows):
            digest.add([items[start : start + rows]])
    return digest.hex()


def _other_items(count: int, what: str, remedy: str = "") -> InputError:
    return InputError(
        f"Items had given {count} records before this run was resumed, and now has {what}. It must give the same "
        f"items each time; give it those again {THEN_DROP}, or start with a new state directory{remedy}"
    )
