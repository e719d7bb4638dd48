"""Passing numbers between Arrow and NumPy without copying them.

Arrow's own `to_numpy` and `array` import pandas wherever it is installed, which takes longer than many a whole run.
"""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[Any]
Column: TypeAlias = Any  # a `pyarrow.Array` or `pyarrow.ChunkedArray`


def contiguous(column: Column) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def comparable(column: Column) -> Column:
    """Return the values in a type that Arrow can compare. Durations, narrow decimals and UUIDs are not such types."""
    if pa.types.is_decimal(column.type) and column.type.bit_width < 128:
        return column.cast(pa.decimal128(column.type.precision, column.type.scale))
    if pa.types.is_duration(column.type):
        return column.cast(pa.int64())
    return column.cast(column.type.storage_type) if isinstance(column.type, pa.BaseExtensionType) else column


def to_numpy(column: Column) -> Numbers:
    """Return a column of numbers or booleans that has no nulls. The result must not be changed."""
    if pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.uint8())).view(bool)
    return np.from_dlpack(contiguous(column))


def from_numpy(values: Numbers) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])
