"""The key groups of a table's rows. A key falls into the same group as it would in a `(key, value)` pair."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from iceflow.codec.columns.arrays import Column, Numbers, comparable, contiguous, to_numpy
from iceflow.codec.columns.tables import values_of
from iceflow.codec.keys.groups import hashes_of, key_group
from iceflow.model.limits import KEY_GROUPS

_LEAST_AT_ONCE = 4096  # fewer values are hashed sooner one by one
_MOST_TEXT_BYTES = 32  # and so are longer texts
_BYTE_MASKS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF, 0xFFFFFFFF], np.uint32)


def key_groups(table: pa.Table, key_columns: int) -> Numbers:
    """Return each row's key group. Its key is its value in the first column, or the tuple of those in several.

    NaN, which cannot be the key of a pair, falls into the group of None.
    """
    if not key_columns:
        return np.full(table.num_rows, key_group(()))
    hashes = [_hashes(table.column_names[n], table.column(n)) for n in range(key_columns)]
    if key_columns > 1:
        hashes = [_murmur(hashes, 4 * key_columns)]
    return hashes[0] % KEY_GROUPS


def shares_of(table: pa.Table, key_columns: int, owners: Sequence[int]) -> Numbers:
    """Return the share that each row goes to, where a key group goes to `owners[group]`."""
    shares: Numbers = np.array(owners, np.int16)[key_groups(table, key_columns)]
    return shares


def _hashes(name: str, column: Column) -> Numbers:
    if len(column) >= _LEAST_AT_ONCE and not column.null_count:
        if pa.types.is_signed_integer(column.type):
            return _murmur(to_numpy(column).astype("<i8").view("<u4").reshape(-1, 2).T, 8)
        if column.type in (pa.string(), pa.large_string()) and (hashes := _hashes_of_texts(column)) is not None:
            return hashes
    return _hashes_of_distinct(name, column)


def _hashes_of_texts(column: Column) -> Numbers | None:
    texts = contiguous(column).cast(pa.large_string())
    offsets = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)
    starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets).astype(np.int32)
    if not 0 < (longest := int(lengths.max())) <= _MOST_TEXT_BYTES:
        return None
    data = b"".join((memoryview(texts.buffers()[2])[offsets[0] : offsets[-1]], bytes(longest + 3)))
    word_at: Numbers = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
    words = (word_at[at:][starts] & _BYTE_MASKS.take(lengths - at, mode="clip") for at in range(0, longest, 4))
    return _murmur(words, lengths)


def _murmur(words: Iterable[Numbers], lengths: Numbers | int) -> Numbers:
    """Return MurmurHash3, as `codec.keys.groups` computes it, for many byte strings at once.

    `words` has the first four bytes of each, then the next four, and so on. Bytes beyond a string's length are zero.
    """
    state: Numbers = np.zeros(1, np.uint32)
    for index, word in enumerate(words, 1):
        state = state ^ _rotated(word * 0xCC9E2D51, 15) * 0x1B873593
        mixed, is_whole = _rotated(state, 13) * 5 + 0xE6546B64, lengths >= 4 * index
        state = mixed if np.all(is_whole) else np.where(is_whole, mixed, state)
    state ^= np.asarray(lengths, np.uint32)
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    hashes: Numbers = state ^ state >> 16
    return hashes


def _rotated(words: Numbers, bits: int) -> Numbers:
    return words << bits | words >> (32 - bits)


def _hashes_of_distinct(name: str, column: Column) -> Numbers:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_null(column.type):
        column = column.cast(pa.int8())
    encoded = contiguous(comparable(column)).dictionary_encode(null_encoding="encode")
    values = values_of(name, encoded.dictionary.cast(column.type))
    if pa.types.is_floating(column.type):
        values = [value if value == value else None for value in values]
    hashes: Numbers = np.fromiter(hashes_of(values), np.uint32, len(values))[to_numpy(encoded.indices)]
    return hashes
