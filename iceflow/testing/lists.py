"""A source and a sink for simulations, backed by lists.

The lists stand for systems outside the process, so they survive a simulated crash. The engine deep-copies a connector
for each instance; the copies of these two share their lists, and the test sees what any of them does.
"""

import asyncio
import copy
import math
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.columns.dicts import no_column
from iceflow.codec.copying import is_table
from iceflow.model.errors import ConfigError, InputError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Sink, Source
from iceflow.runtime.callbacks.context import RunningContext

T = TypeVar("T")


class _Owners:
    """Knows which copy of a connector has opened each instance last, and so may still change what the copies share."""

    def __init__(self) -> None:
        self._generations: dict[tuple[int, int], int] = {}  # the highest so far, by run and instance

    def claim(self, context: Context) -> Callable[[], bool]:
        """Return a function that says whether no higher generation than that of `context` has made a claim."""
        key = (context.names.run if isinstance(context, RunningContext) else 0, context.instance)
        generations, generation = self._generations, context.generation
        generations[key] = max(generation, generations.get(key, generation))
        return lambda: generations[key] == generation


class _ListFeed(msgspec.Struct):
    """The mutable state that all copies of one source share."""

    open: bool
    acknowledged: dict[int, int] = {}  # by instance


@stored_as("ListSource")
class ListSource(Source[T]):
    """Reads a list, `batch` records at a time, and takes `pause` seconds for each batch.

    With several instances, the records are dealt out in turn. An `endless` source waits at the end of the list for
    `append`, until `end` lets it finish.

    An Arrow table, or a pandas or Polars frame, gives its rows as columns. Dicts that are appended get the same types.
    """

    splits = True

    def __init__(self, records: Iterable[T] = (), *, endless: bool = False, batch: int = 8, pause: float = 0.0) -> None:
        self._schema: Any = None
        if is_table(records):
            columnar: Any = RecordBatch.from_arrow(records, Tag())
            records, self._schema, self.gives_columns = columnar.rows, columnar.columns.schema, True
        if not isinstance(records, Iterable):
            raise ConfigError(f"ListSource takes a list or another iterable, not {type(records).__name__}")
        if type(batch) is not int or batch < 1:
            raise ConfigError(f"`batch` is a number of records, at least 1, not {batch!r}")
        self.records: list[T] = records if isinstance(records, list) else list(records)
        self.endless = endless
        self._batch, self._pause = batch, check_seconds("`pause`", pause)
        self._feed = _ListFeed(endless)
        self._owners = _Owners()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    @property
    def acknowledged(self) -> int:
        """How many records have been read and committed."""
        return sum(self._feed.acknowledged.values())

    @property
    def ended(self) -> bool:
        """Whether the list is complete."""
        return not self._feed.open

    def append(self, *records: T) -> None:
        """Add records to an `endless` source."""
        if self.ended:
            remedy = "call `end` after the last `append`" if self.endless else "make it with endless=True"
            raise InputError(f"this ListSource has ended, and takes no more records; {remedy}")
        self.records.extend(records)

    def end(self) -> None:
        """Let an `endless` source finish once it has read its list."""
        self._feed.open = False

    def open(self, context: Context, position: Any) -> None:
        self._index, self._instances = context.instance - 1, context.instances
        self._read: int = position or 0
        self._is_owner = self._owners.claim(context)

    def read(self) -> list[T] | Awaitable[list[T]] | None:
        start = self._index + self._read * self._instances
        records = self.records[start : start + self._batch * self._instances : self._instances]
        if not records:
            return None if self.ended else []
        self._read += len(records)
        read = records if self._schema is None else self._as_table(records)
        return asyncio.sleep(self._pause, read) if self._pause else read

    def arrow_schema(self) -> Any:
        return self._schema

    def has_caught_up(self) -> bool:
        return self._index + self._read * self._instances >= len(self.records)

    def position(self) -> int:
        return self._read

    def acknowledge(self) -> None:
        if self._is_owner():
            self._feed.acknowledged[self._index] = self._read

    def _as_table(self, rows: list[Any]) -> Any:
        import pyarrow as pa

        from iceflow.codec.columns.tables import names_in

        if extra := [name for name in names_in(rows) if name not in self._schema.names]:
            raise no_column(extra[0], self._schema.names)
        return pa.Table.from_pylist(rows, self._schema)


@stored_as("ListSink")
class ListSink(Sink[T]):
    """Collects each record exactly once. At a restart it truncates its list to the last commit, as a file sink does.

    It takes `pause` seconds for each record. After a takeover it ignores what the old owner goes on writing.
    """

    def __init__(self, *, pause: float = 0.0) -> None:
        self.by_instance: dict[int, list[tuple[Tag, T]]] = {}
        self._pause = check_seconds("`pause`", pause)
        self._pid = os.getpid()
        self._owners = _Owners()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    @property
    def rows(self) -> list[tuple[Tag, T]]:
        """Each record with its tag, in the order written, one instance after another."""
        return [row for instance in sorted(self.by_instance) for row in self.by_instance[instance]]

    @property
    def records(self) -> list[T]:
        return [record for _, record in self.rows]

    def open(self, context: Context, position: Any) -> None:
        if os.getpid() != self._pid:
            raise InputError(
                "a ListSink cannot be filled from a worker process; use ice.testing.Simulation(flow), or tset.collect()"
            )
        self._rows = self.by_instance.setdefault(context.instance, [])
        self._is_owner = self._owners.claim(context)
        if self._is_owner():
            del self._rows[position or 0 :]

    def write(self, records: list[T], tag: Tag) -> Awaitable[None] | None:
        if self._is_owner():
            self._rows += [(tag, record) for record in records]
        return asyncio.sleep(self._pause * len(records)) if self._pause else None

    def flush(self) -> int:
        return len(self._rows)


def check_seconds(what: str, seconds: float) -> float:
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ConfigError(f"{what} is a number of seconds, 0 or more, not {seconds!r}")
    return seconds
