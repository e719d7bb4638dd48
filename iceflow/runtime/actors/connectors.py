"""Where records enter and leave a flow: the `Source` and `Sink` base classes."""

import os
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Context

T = TypeVar("T")


class SplitReport(NamedTuple):
    """Which splits a source's last read was from, and which may give more.

    A split is a sequence of records with an order of its own, such as one file of a glob. Event time advances in each
    split separately. A split's name stays the same for as long as it is open, also across restarts and renames.
    """

    runs: Sequence[tuple[str, int]]  # the records of the read, in order: a split, and how many came from it
    open: Collection[str]  # those that may give more. One that has not been started can stand for all such
    silent: Collection[str] = ()  # those open ones that the read looked at, and found nothing new in


class Source(Generic[T]):
    """Reads records, and can go back to a position that it gave.

    Each instance works on its own copy, in a thread of its own. `position()` is committed together with the records
    read so far, so a source that can resume from it is exactly-once. `open` and `read` may be `async def`.

    Hand a record that cannot be read to `context.reject`, and go on: it raises unless the step has an `on_error`.
    """

    endless = False  # endless sources get timed epochs by default
    splits = False  # whether several instances can share it, by `context.instance` and `context.instances`
    poll_seconds = 0.02  # the pause after a `read` that had nothing
    many_splits = False  # one instance may read several splits, and then describes each read in `split_report`
    position_moved = False  # the last read gave no records, but its position should be committed
    plain_records = False  # each record is newly made of plain data, so the engine need not copy or check it

    def as_source(self) -> "Source[T]":
        return self

    def check(self) -> None:
        """Runs before the flow starts. Raise `ConfigError` for what cannot work, such as a missing file."""

    def files(self) -> list[str | int]:
        """The paths, globs or descriptors that it reads, so that a flow which would write over them is refused."""
        return []

    def open(self, context: Context, position: Any) -> Awaitable[None] | None:
        """Start, at `position` if that is not None."""
        return None

    def read(self) -> list[T] | Awaitable[list[T] | None] | None:
        """The next records, up to a megabyte or so; none if none are ready; None at the end. Wait only briefly."""
        raise NotImplementedError(f"{type(self).__name__} defines no read")

    def position(self) -> Any:
        """A record that says how far `read` has got. It is committed after a `read` that gave or rejected some."""
        return None

    def split_report(self) -> SplitReport | None:
        """Describe the last `read`. A source that reads only one split on each instance always returns None."""
        return None

    def is_pipe(self) -> bool:
        """Whether it reads a stream whose end, if it has one, may be arbitrarily far off."""
        return False

    def stored_options(self) -> Mapping[str, object]:
        """The options that give its positions and records their meaning. A run does not resume with other ones."""
        return {}

    def input_digest(self) -> str | None:
        """A digest of the whole of a bounded input as this host sees it, or None if that is not known.

        It is asked for at each commit, and of a source that has not been opened when a run is started again. A run
        does not answer for input with another digest, and instances that share an input must agree on it.
        """
        return None

    def acknowledge(self) -> None:
        """All that was read has been committed."""

    def close(self) -> None:
        """Let go of what `open` took."""


class Sink(Generic[T]):
    """Writes records.

    After a crash, what was written since the last committed `flush` comes again. So a sink is at-least-once, and
    exactly-once if `open` can undo all that came after its position. `open` and `write` may be `async def`.

    Hand a record that cannot be written to `context.reject`, and go on: it raises unless the step has an `on_error`.
    """

    splits = True  # whether several instances may write at once

    def as_sink(self) -> "Sink[T]":
        return self

    def check(self) -> None:
        """Runs before the flow starts. Raise `ConfigError` for what cannot work, such as a missing directory."""

    def files(self) -> list[str | int]:
        """The paths or descriptors that it writes, so that a flow which would write over its input is refused."""
        return []

    def open(self, context: Context, position: Any) -> Awaitable[None] | None:
        """Start, at `position` if that is not None."""
        return None

    def write(self, records: list[T], tag: Tag) -> Awaitable[None] | None:
        raise NotImplementedError(f"{type(self).__name__} defines no write")

    def flush(self) -> Any:
        """Make all that was written safe, and return a record that says how far that is."""
        return None

    def stored_options(self) -> Mapping[str, object]:
        """The options that give its positions and its output their meaning. A run does not resume with other ones."""
        return {}

    def close(self) -> None:
        """Let go of what `open` took."""


class Readable(Protocol[T]):
    """A source, or something such as a file that can be one."""

    def as_source(self) -> Source[T]: ...


class Writable(Protocol[T]):
    def as_sink(self) -> Sink[T]: ...


def files_of(connector: object) -> list[str | int]:
    files = getattr(connector, "files", None)  # a user's subclass may keep data of its own under this name
    return [f if isinstance(f, int) else os.fspath(f) for f in files()] if callable(files) else []


@dataclass
class SinkInput:
    """The sink's actor keeps `ended` and `commits` up to date."""

    endless: bool = False  # an endless source is upstream
    piped: bool = False  # a source upstream reads a pipe, which may stay open for any length of time
    ended: bool = False  # no more records can arrive
    commits: int = 0  # when this rises, all that the sink has written so far is committed


_current: ContextVar[SinkInput | None] = ContextVar("sink_input", default=None)


def current_sink_input() -> SinkInput | None:
    """The input of the sink that is being checked or opened, or None if it is not the engine that does so."""
    return _current.get()


@contextmanager
def providing(sink_input: SinkInput) -> Iterator[None]:
    token = _current.set(sink_input)
    try:
        yield
    finally:
        _current.reset(token)
