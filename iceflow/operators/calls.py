"""Calling users' functions, which may be `def` or `async def`."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from iceflow.codec.copying import is_table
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


def blocking(fn: Callable[..., Any], wait_for: Callable[[Awaitable[Any]], Any]) -> Callable[..., Any]:
    """`fn`, or if it is an `async def`, a function that waits for its result."""
    return (lambda *arguments: wait_for(fn(*arguments))) if is_async(fn) else fn


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def is_one_record(result: object) -> bool:
    """Whether what a function gave in place of several records is surely meant as one, though it can be iterated."""
    return isinstance(result, str | bytes | bytearray | Mapping) or is_table(result) or hasattr(result, "model_dump")


def check_function(step: str, fn: object) -> None:
    if not callable(fn):
        raise GraphError(f"{step} takes a function, not {type(fn).__name__}")


def fact(value: Any) -> Any:
    """A stand-in for `value` whose `repr` is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(fact, value), key=repr)
    if isinstance(value, list | tuple):
        return [fact(item) for item in value]
    if isinstance(value, dict):
        return {key: fact(item) for key, item in sorted(value.items(), key=lambda entry: repr(entry[0]))}
    if not isinstance(value, str | bytes | Path) and " at 0x" in repr(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return value
