"""What a node tells the bundled connectors outside the `Source` and `Sink` interfaces, through context variables."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

will_run = ContextVar("will_run", default=True)  # False inside `checking_only`
_stopping: ContextVar[threading.Event | None] = ContextVar("stopping", default=None)


@contextmanager
def checking_only() -> Iterator[None]:
    """Mark calls of `check` that no run follows. They then neither open named pipes nor lock output files."""
    token = will_run.set(False)
    try:
        yield
    finally:
        will_run.reset(token)


def set_stop_event(stopping: threading.Event) -> None:
    """Give the calling thread, which runs an instance, the event that its node sets when it stops.

    A connector that waits without a time limit polls `is_stopping`, and raises once it is true. The node then discards
    that turn, and the flow does not fail.
    """
    _stopping.set(stopping)


def is_stopping() -> bool:
    return (stopping := _stopping.get()) is not None and stopping.is_set()
