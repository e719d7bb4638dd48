"""The markers that start forms, and the checks that their readers share.

A marker's code is its position below. Stored state contains these codes, so a new marker goes at the end.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

from msgpack import ExtType

from iceflow.model.errors import RecordError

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
) = (ExtType(code, b"") for code in range(1, 28))

Writer: TypeAlias = Callable[[Any], list[Any]]  # from a value to its form, marker included
Reader: TypeAlias = Callable[[list[Any]], Any]  # from the items after a marker to the value; may raise anything


def expect(kind: type, value: Any) -> Any:
    """Return `value` if it has exactly this type. What comes from the network may have any other."""
    if type(value) is not kind:
        raise ValueError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


def library(module: str, title: str) -> Any:
    """Import one of the libraries that IceFlow has forms for, because a value of its types has arrived."""
    try:
        return sys.modules.get(module) or import_module(module)
    except ImportError:
        raise RecordError(
            f"a {title} value arrived, but this process cannot import {title}; install it on every node"
        ) from None


def library_name(kind: type) -> str:
    """Return a name such as `decimal.Decimal`, by which a type is recognised without importing its library."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"
