"""Dict rows: making them quickly, and the errors for records that are none or lack a column."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from iceflow.model.errors import RecordError, nearest

DictBuilder: TypeAlias = Callable[[Iterable[Sequence[Any]]], list[dict[str, Any]]]


def dict_builder(names: tuple[str, ...]) -> DictBuilder:
    """Return a function that makes a dict of each row of values, and raises `ValueError` at a row of another width.

    It is a comprehension that is generated for this width, which is far faster than `dict(zip(...))`. No name goes
    into its code: the names are passed as variables.
    """
    return _cached_builder(*names)


@lru_cache(64, typed=True)  # an enum member equals its text, but is another key
def _cached_builder(*names: str) -> DictBuilder:
    keys = {f"k{n}": name for n, name in enumerate(names)}
    values = "".join(f"v{n}," for n in range(len(names)))
    items = "".join(f"k{n}:v{n}," for n in range(len(names)))
    build: DictBuilder = eval(f"lambda rows: [{{{items}}} for ({values}) in rows]", keys)
    return build


def value_in(row: Any, name: str) -> Any:
    """Return a dict row's value in a column, or raise `RecordError`."""
    if type(row) is not dict and not isinstance(row, Mapping):
        raise not_a_row(row)
    if name not in row:
        raise no_column(name, row)
    return row[name]


def no_column(name: str, names: Iterable[Any]) -> RecordError:
    return RecordError(f"there is no column {name!r}; {nearest(name, list(map(str, names)))}")


def not_a_row(record: object) -> RecordError:
    return RecordError(
        f"this step works on columns, so it takes dict rows, not the {type(record).__name__} {reprlib.repr(record)}; "
        f"map each record to a dict before it"
    )
