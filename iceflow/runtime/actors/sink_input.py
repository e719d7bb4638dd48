"""What the engine knows about the records that reach a sink, for the file sinks that need to know it.

It is handed over in a context variable, so that it also reaches a file sink that a user's own sink wraps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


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
