"""How a connector that waits without limit learns that its node is stopping."""

import threading
from contextvars import ContextVar

_stopping: ContextVar[threading.Event | None] = ContextVar("stopping", default=None)


def heed(stopping: threading.Event) -> None:
    """For an instance's thread. Once `stopping` is set, a turn that raises there is dropped, and fails nothing."""
    _stopping.set(stopping)


def is_stopping() -> bool:
    return (stopping := _stopping.get()) is not None and stopping.is_set()
