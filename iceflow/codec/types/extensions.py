"""The format of *extensions*, which encode the values that msgpack has no type for.

An extension is a msgpack array. Its first item is a *type code*, an ext value with no data, which says how to read the
other items. Extensions nest as arrays do, so one pass of msgpack's own parser reads everything and bounds the depth.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from msgpack import ExtType

from iceflow.model.errors import RecordError

# The type codes count from 1 in this order. They are in stored state, so a new one goes at the end.
(
    TUPLE,
    COLUMNS,
    SET,
    FROZENSET,
    BIG_INT,
    DATETIME,
    INSTANCE,
    ARRAY,
    SCALAR,
    COUNTER,
    TIMED,
    LATE_TIME,
    DATE,
    TIME,
    TIMEDELTA,
    DECIMAL,
    FRACTION,
    COMPLEX,
    UUID,
    PATH,
    IP_ADDRESS,
    ORDERED_DICT,
    DEFAULT_DICT,
    DEQUE,
    NAMESPACE,
    PANDAS,
    POLARS,
    BY_LENGTH,
    ARROW,
) = (ExtType(code, b"") for code in range(1, 30))

Writer: TypeAlias = Callable[[Any], list[Any]]  # from a value to its extension, with the type code
Reader: TypeAlias = Callable[[list[Any]], Any]  # from the items after the type code to the value; may raise anything


def expect(kind: type, value: Any) -> Any:
    """Return `value`, which came from the network, if it has exactly this type. Otherwise raise `ValueError`."""
    if type(value) is not kind:
        raise ValueError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


def expect_all(items: list[Any], *kinds: type) -> list[Any]:
    """Return `items` if there is one of each of these types, in this order. Otherwise raise `ValueError`."""
    if tuple(map(type, items)) != kinds:
        raise ValueError(f"other items in place of {', '.join(kind.__name__ for kind in kinds)}")
    return items


def loaded(module: str, *names: str) -> tuple[Any, ...]:
    """Return those of a library's classes or constants that exist in this process, without importing it.

    Another thread may be halfway through importing it. What it has not yet defined is in no record, and is left out.
    """
    if (found := sys.modules.get(module)) is None:
        return ()
    return tuple(getattr(found, name) for name in names if hasattr(found, name))


def library(module: str, title: str) -> Any:
    """Import a library because one of its values has arrived, or raise `RecordError` if it is not installed."""
    try:
        return __import__(module)  # unlike a look in `sys.modules`, this waits for a thread that is still importing it
    except ImportError:
        raise RecordError(
            f"a {title} value arrived, but this process cannot import {title}; install it on every node"
        ) from None


def library_name(kind: type) -> str:
    """Return a name such as `decimal.Decimal`, by which a type is recognised without importing its library."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"
