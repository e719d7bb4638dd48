"""Where records enter and leave a flow: the `Source` and `Sink` base classes."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Context

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")


class SplitReport(NamedTuple):
    """Which splits a source's last read came from, and which splits may give more records.

    A split is a sequence of records with an order of its own, such as one file of a glob or a Kafka partition. Event
    time advances in each split separately. A split keeps its name while it is open, also across restarts and renames.
    """

    runs: Sequence[tuple[str, int]]  # the records of the read, in order, as pairs of a split and a count
    open: Collection[str]  # the splits that may give more; one name can stand for all that have not been started
    silent: Collection[str] = ()  # the open splits in which the read looked and found nothing new


class Source(Generic[T]):
    """The base class for reading records from outside the flow.

    Each instance works on its own copy, in a thread of its own. IceFlow commits `position()` together with the records
    read so far, and passes it to `open` after a crash. So a source that can resume from its position is exactly-once.
    `open` and `read` may be `async def`.

    If a record cannot be read, pass it to `context.reject` and go on. That call raises unless the step has an
    `on_error`.
    """

    endless = False  # endless sources get timed epochs by default
    splits = False  # several instances can divide the input between them, by `context.instance`
    poll_seconds = 0.02  # the pause after a `read` that had no records
    many_splits = False  # one instance may read several splits, and then describes each read in `split_report`
    position_moved = False  # the last read gave no records, but its position should be committed
    plain_records = False  # each record is newly made of plain data, so the engine need not copy or check it
    gives_columns = False  # its reads are Arrow tables, which `iceflow check` then shows

    def as_source(self) -> "Source[T]":
        return self

    def check(self) -> None:
        """Runs before the flow starts. Raise `ConfigError` for what cannot work, such as a missing file."""

    def files(self) -> list[str | int]:
        """Return the paths, globs or descriptors that it reads, so that a flow which overwrites them can be refused."""
        return []

    def open(self, context: Context, position: Any) -> Awaitable[None] | None:
        """Start reading. `position` is None the first time, and otherwise what `position()` last returned."""

    def read(self) -> list[T] | Awaitable[list[T] | None] | None:
        """Return the next records, up to about a megabyte. Do not block for long.

        Return an empty list if no record is ready, and None at the end of the input. In place of a list it may return
        anything with the Arrow stream interface, such as a table or a data frame, whose rows then stay columns.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no read")

    def arrow_schema(self) -> "pa.Schema | None":
        """Return the names and types of its columns, if they are known before it runs, so that steps can be checked."""

    def position(self) -> Any:
        """Return how far `read` has got. The value is committed after a read that gave or rejected records."""

    def split_report(self) -> SplitReport | None:
        """Say which splits the last `read` came from. A source with one split for each instance returns None."""

    def has_caught_up(self) -> bool | None:
        """Whether the reads so far have given all that an endless source had at its start. A `lookup` waits for that.

        It is asked after each read, until it says yes. With None, the first read that finds nothing counts as a yes.
        """

    def is_pipe(self) -> bool:
        """Whether it reads a stream whose end, if it has one, may be arbitrarily far off."""
        return False

    def stored_options(self) -> Mapping[str, object]:
        """Return the options that give its positions their meaning. A run refuses to resume with other values."""
        return {}

    def why_no_takeover(self) -> str | None:
        """Return why it could not go on exactly on another node if its own were lost. See `Actor.why_no_takeover`."""

    def input_digest(self) -> str | None:
        """Return a digest of the whole of a bounded input as this host sees it, or None if that is not known.

        IceFlow asks at each commit. When a run is started again it also asks a source that has not been opened, and
        refuses to go on if the digest has changed. Instances that share one input must agree on it.
        """

    def acknowledge(self) -> None:
        """Runs when all that was read has been committed, so the outside system may forget it."""

    def close(self) -> None:
        """Release whatever `open` has acquired."""


class Sink(Generic[T]):
    """The base class for writing records to the world outside the flow.

    After a crash, the records written since the last committed `flush` come again. So a sink is at-least-once. It is
    exactly-once if `open` undoes all that was written after the position that it is given. `open` and `write` may be
    `async def`.

    If a record cannot be written, pass it to `context.reject` and go on. That call raises unless the step has an
    `on_error`.
    """

    splits = True  # whether several instances may write at once

    def as_sink(self) -> "Sink[T]":
        return self

    def check(self) -> None:
        """Runs before the flow starts. Raise `ConfigError` for what cannot work, such as a missing directory."""

    def files(self) -> list[str | int]:
        """Return the paths or descriptors that it writes, so that a flow which overwrites its input can be refused."""
        return []

    def open(self, context: Context, position: Any) -> Awaitable[None] | None:
        """Start writing. `position` is None the first time, and otherwise what the last committed `flush` returned."""

    def write(self, records: list[T], tag: Tag) -> Awaitable[None] | None:
        raise NotImplementedError(f"{type(self).__name__} defines no write")

    def write_arrow(self, table: "pa.Table", tag: Tag) -> Awaitable[None] | None:
        """Write records that have come as columns. A sink that does not define this gets them in `write`, as dicts."""
        from iceflow.codec.columns.tables import rows_of

        rows: list[Any] = rows_of(table)
        return self.write(rows, tag)

    def flush(self) -> Any:
        """Make all that was written safe, and return a value that says how far the output has got."""

    def why_no_takeover(self) -> str | None:
        """Return why it could not go on exactly on another node if its own were lost. See `Actor.why_no_takeover`."""

    def stored_options(self) -> Mapping[str, object]:
        """Return the options that give its positions their meaning. A run refuses to resume with other values."""
        return {}

    def close(self) -> None:
        """Release whatever `open` has acquired."""


class Readable(Protocol[T]):
    """A source, or a connector such as `Lines` that can be either a source or a sink."""

    def as_source(self) -> Source[T]: ...


class Writable(Protocol[T]):
    """A sink, or a connector such as `Lines` that can be either a source or a sink."""

    def as_sink(self) -> Sink[T]: ...


def files_of(connector: object) -> list[str | int]:
    files = getattr(connector, "files", None)  # a user's subclass may keep data of its own under this name
    return [f if isinstance(f, int) else os.fspath(f) for f in files()] if callable(files) else []


class SinkInput(msgspec.Struct):
    """What the engine knows about the stream that reaches a sink. File sinks need it to decide about existing files.

    It is handed over in a context variable, so that it also reaches a file sink that a user's own sink wraps. The
    sink's actor keeps `ended` and `commits` up to date.
    """

    endless: bool = False  # an endless source is upstream
    piped: bool = False  # a source upstream reads a pipe, which may stay open for any length of time
    ended: bool = False  # no more records can arrive
    run: int = 0  # the id of the run
    restored: bool = False  # the sink's position comes from a snapshot, so its output may have gone on beyond that
    commits: int = 0  # when this rises, all that the sink has written so far is committed
    schema: "pa.Schema | None" = None  # the names and types of its columns, if they are known before the run
    after_last_commit: list[Callable[[], None]] = []  # a sink adds what it will do once no restart can need its files


_current: ContextVar[SinkInput | None] = ContextVar("sink_input", default=None)


def current_sink_input() -> SinkInput | None:
    """Return the input of the sink that the engine is checking or opening, or None outside such a call."""
    return _current.get()


@contextmanager
def providing(sink_input: SinkInput) -> Iterator[None]:
    token = _current.set(sink_input)
    try:
        yield
    finally:
        _current.reset(token)
