"""Calling users' functions, which may be `def` or `async def`."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar

from iceflow.model.errors import GraphError

T = TypeVar("T")


def then(result: T | Awaitable[T], use: Callable[[T], None]) -> Awaitable[None] | None:
    """Pass on a result: now, or, if it came from an `async def`, in the coroutine that is returned."""
    if not isinstance(result, Awaitable):
        use(result)
        return None

    async def later(pending: Awaitable[T]) -> None:
        use(await pending)

    return later(result)


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def check_function(step: str, fn: object) -> None:
    if not callable(fn):
        raise GraphError(f"{step} takes a function, not {type(fn).__name__}")
