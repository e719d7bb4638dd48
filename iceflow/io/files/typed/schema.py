"""The `types` argument of a source: which columns it reads, and the Arrow type of each."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, NamedTuple, get_args

import pyarrow as pa

from iceflow.io.files.typed.fields import field_class
from iceflow.model.errors import ConfigError, nearest

_PYTHON_TYPES = {
    "str": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "datetime": pa.timestamp("us"),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "decimal": pa.decimal128(38, 9),
}
_ZONED = re.compile(r"timestamp\[(s|ms|us|ns), *tz=(.+)\]")
_DECIMAL = re.compile(r"decimal(?:128)?\((\d+), *(\d+)\)")


class ColumnTypes(NamedTuple):
    """The columns that a source gives. A file may lack the `optional` ones, which then hold None."""

    schema: pa.Schema
    optional: frozenset[str]

    @classmethod
    def checked(cls, types: Any) -> "ColumnTypes":
        """Validate the user's `types` argument."""
        if not isinstance(types, Mapping) or not types or not all(isinstance(name, str) for name in types):
            raise ConfigError(f'`types` maps the names of columns to types, as in {{"value": float}}, not {types!r}')
        required = {name: _without_none(given) for name, given in types.items()}
        schema = pa.schema([(name, _arrow_type(name, given)) for name, given in required.items()])
        return cls(schema, frozenset(name for name, given in types.items() if required[name] != given))

    def as_text(self) -> str:
        return ", ".join(f"{field.name}: {field.type}" for field in self.schema)

    @staticmethod
    def lacking(file: str, column: str, present: Sequence[str]) -> str:
        """Return the message for a file that lacks a column which is not optional."""
        hint = nearest(column, present) if present else "correct the name"
        return f"{file} has no column {column!r}; {hint}. If a file may lack it, add `| None` to its type in `types`"


def _without_none(given: Any) -> Any:
    """Return `float` for `float | None`, and likewise for the name of a type."""
    if isinstance(given, str):
        return re.sub(r" *\| *None$", "", given)
    members = get_args(given)
    return members[members[0] is NoneType] if len(members) == 2 and NoneType in members else given


def _arrow_type(column: str, given: Any) -> pa.DataType:
    kind = given
    if isinstance(given, type):
        is_standard = given.__module__ in ("builtins", "datetime", "decimal")
        kind = _PYTHON_TYPES.get(given.__name__.lower()) if is_standard else None
    elif isinstance(given, str):
        with suppress(ValueError, OverflowError):
            kind = _named_type(given)
    if not isinstance(kind, pa.DataType) or (field := field_class(kind)) is None:
        raise ConfigError(
            f"the column {column!r} cannot be read as {getattr(given, '__name__', None) or str(given)!r}; give it str, "
            f"int, float, bool, datetime, date, time or Decimal, or an Arrow type of such values, such as 'int32'"
        )
    field(kind)  # it checks the time zone
    return kind


def _named_type(name: str) -> pa.DataType:
    if zoned := _ZONED.fullmatch(name):
        return pa.timestamp(*zoned.groups())
    if decimal := _DECIMAL.fullmatch(name):
        return pa.decimal128(*map(int, decimal.groups()))
    return _PYTHON_TYPES.get(name.lower()) or pa.type_for_alias(name)
