"""The key groups of a table's rows. A key falls into the same group as it would in a `(key, value)` pair."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from iceflow.codec.columns.arrays import Column, Numbers, contiguous, to_numpy
from iceflow.codec.columns.tables import values_of
from iceflow.codec.keys.groups import hashes_of, hashes_of_tuples, key_group
from iceflow.model.limits import KEY_GROUPS


def key_groups(table: pa.Table, key_columns: int) -> Numbers:
    """Return each row's key group. Its key is its value in the first column, or the tuple of those in several.

    Only distinct values are hashed. NaN, which cannot be the key of a pair, falls into the group of None.
    """
    if not key_columns:
        return np.full(table.num_rows, key_group(()))
    hashes = [_hashes(table.column_names[n], table.column(n)) for n in range(key_columns)]
    if key_columns > 1:
        hashes = [np.fromiter(hashes_of_tuples([part.tolist() for part in hashes]), np.uint32, table.num_rows)]
    return hashes[0] % KEY_GROUPS


def shares_of(table: pa.Table, key_columns: int, owners: Sequence[int]) -> Numbers:
    """Return the share that each row goes to, where a key group goes to `owners[group]`."""
    shares: Numbers = np.array(owners, np.int16)[key_groups(table, key_columns)]
    return shares


def _hashes(name: str, column: Column) -> Numbers:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_null(column.type):
        column = column.cast(pa.int8())
    stored = column.cast(getattr(column.type, "storage_type", column.type))  # UUIDs, for one, are stored as bytes
    encoded = contiguous(stored).dictionary_encode(null_encoding="encode")
    values = values_of(name, encoded.dictionary.cast(column.type))
    if pa.types.is_floating(column.type):
        values = [value if value == value else None for value in values]
    hashes: Numbers = np.fromiter(hashes_of(values), np.uint32, len(values))[to_numpy(encoded.indices)]
    return hashes
