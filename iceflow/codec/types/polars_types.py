"""The extension for Polars' series and frames: a word for which it is, and each column's name, dtype and values.

Polars' own readers are not used, because they trust the lengths that their input states.
"""

from decimal import Decimal
from functools import partial
from typing import Any

from iceflow.codec.types.extensions import POLARS, Writer, expect, library
from iceflow.model.errors import RecordError

polars = library("polars", "Polars")
numpy = library("numpy", "NumPy")

_MAX_DEPTH = 16  # of dtypes within dtypes; Polars takes cubic time in it
_MAX_NULL_CELLS = 5000  # that one null of a nested dtype may stand for; Polars allocates all of them

_NUMPY_DTYPES = {f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)} | {"Float32", "Float64"}
# The Python type of the values of each dtype that is not nested.
_VALUE_TYPES: dict[str, type] = {
    **{f"{kind}{bits}": int for kind in ("Int", "UInt") for bits in (8, 16, 32, 64, 128)},
    **{f"Float{bits}": float for bits in (16, 32, 64)},
    "Boolean": bool,
    "String": str,
    "Binary": bytes,
    "Decimal": Decimal,
    "Null": type(None),
}
# The dtypes that are encoded as another, because Python's own types would lose nanoseconds or the categories.
_ENCODED_AS = {
    "Date": "Int32",
    "Time": "Int64",
    "Datetime": "Int64",
    "Duration": "Int64",
    "Categorical": "String",
    "Enum": "String",
}
_PARAMETERS = {"Datetime": ("time_unit", "time_zone"), "Duration": ("time_unit",), "Decimal": ("precision", "scale")}


def writer_for(kind: type) -> Writer | None:
    if kind is polars.Series:
        return lambda series: [POLARS, "series", _write_column(series)]
    if kind is polars.DataFrame:
        return lambda frame: [POLARS, "frame", *map(_write_column, frame.get_columns())]
    return None


def read(items: list[Any]) -> Any:
    kind, *columns = items
    try:
        if expect(str, kind) == "frame":
            series = [_read_column(*expect(list, column)) for column in columns]
            if len(set(map(len, series))) > 1:
                raise ValueError("columns of several lengths")
            return polars.DataFrame(series)
        if kind != "series" or len(columns) != 1:
            raise ValueError("neither a series nor a frame")
        return _read_column(*expect(list, columns[0]))
    except polars.exceptions.PanicException as error:  # which is not an Exception
        raise ValueError(str(error)) from None


def _write_column(series: Any) -> list[Any]:
    description = _describe(series.dtype)
    plain = series.cast(_dtype(description, encoded=True))
    if _name(plain.dtype) in _NUMPY_DTYPES and not plain.null_count():
        return [series.name, description, plain.to_numpy()]
    values = plain.to_list()
    if plain.dtype.is_nested():
        try:
            _check_values(values, plain.dtype)
        except ValueError as error:
            raise RecordError(f"the Polars column {series.name!r} cannot be a record: {error}") from None
    return [series.name, description, values]


def _read_column(name: Any, description: Any, values: Any) -> Any:
    encoded = _dtype(description, encoded=True)
    if type(values) is not numpy.ndarray:
        _check_values(expect(list, values), encoded)
    elif values.ndim != 1 or values.dtype.name != _name(encoded).lower() or not values.dtype.isnative:
        raise ValueError("an array that does not suit its column")
    return polars.Series(expect(str, name), values, dtype=encoded).cast(_dtype(description, encoded=False))


def _name(dtype: Any) -> str:
    return str(dtype.base_type().__name__)


def _describe(dtype: Any) -> list[Any]:
    name = _name(dtype)
    if name == "List":
        return [name, _describe(dtype.inner)]
    if name == "Array":
        return [name, _describe(dtype.inner), dtype.size]
    if name == "Struct":
        return [name, {field.name: _describe(field.dtype) for field in dtype.fields}]
    if name == "Enum":
        return [name, dtype.categories.to_list()]
    if name not in _VALUE_TYPES and name not in _ENCODED_AS:
        raise RecordError(f"a Polars column of dtype {dtype} cannot be a record; convert it with .cast()")
    return [name, *(getattr(dtype, parameter) for parameter in _PARAMETERS.get(name, ()))]


def _dtype(description: Any, *, encoded: bool, depth: int = 0) -> Any:
    """Return the dtype that is described, or with `encoded`, the dtype that its values are encoded as."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"a Polars dtype is nested deeper than the limit of {_MAX_DEPTH} levels")
    inner_dtype = partial(_dtype, encoded=encoded, depth=depth + 1)
    name, *parameters = expect(list, description)
    if expect(str, name) == "List":
        (inner,) = parameters
        return polars.List(inner_dtype(inner))
    if name == "Array":
        inner, size = parameters
        return polars.Array(inner_dtype(inner), expect(int, size))
    if name == "Struct":
        (fields,) = parameters
        return polars.Struct({key: inner_dtype(inner) for key, inner in expect(dict, fields).items()})
    if encoded and name in _ENCODED_AS:
        return getattr(polars, _ENCODED_AS[name])()
    if name == "Enum":
        (categories,) = parameters
        return polars.Enum([expect(str, category) for category in expect(list, categories)])
    if (name not in _VALUE_TYPES and name not in _ENCODED_AS) or len(parameters) != len(_PARAMETERS.get(name, ())):
        raise ValueError("not a dtype of plain data")
    return getattr(polars, name)(*parameters)


def _check_values(values: list[Any], dtype: Any) -> None:
    """Raise ValueError unless the values have the dtype's shape, which bounds the memory that they take."""
    name = _name(dtype)
    present = [value for value in values if value is not None]
    if not {_VALUE_TYPES.get(name, dict if name == "Struct" else list)}.issuperset(map(type, present)):
        raise ValueError(f"values that are not of dtype {name}")
    if name not in ("List", "Array", "Struct"):
        return
    if len(present) < len(values) and _cells(dtype) > _MAX_NULL_CELLS:
        raise ValueError(f"a null stands for more than {_MAX_NULL_CELLS} values; use a List in place of an Array")
    if name == "Struct":
        for field in dtype.fields:
            _check_values([value[field.name] for value in present], field.dtype)
        return
    if name == "Array" and any(len(value) != dtype.size for value in present):
        raise ValueError("an array of the wrong size")
    _check_values([item for value in present for item in value], dtype.inner)


def _cells(dtype: Any) -> int:
    """Return how many values Polars allocates for one null of this dtype."""
    name = _name(dtype)
    if name == "Array":
        return 1 + int(dtype.size) * _cells(dtype.inner)
    return 1 + sum(_cells(field.dtype) for field in dtype.fields) if name == "Struct" else 1
