"""PSync's invertible Bloom lookup table (IBLT), which summarises a set of 32-bit keys in a fixed number of bytes.

Subtracting one table from another cancels the keys that both have. If only a few keys remain, they can be listed: find
a cell that holds a single key, remove that key from all its cells, and repeat.
"""

import struct
from functools import lru_cache
from itertools import compress
from operator import sub, xor
from typing import NamedTuple

from mmh3 import mmh3_32_uintdigest as murmur

from iceflow.model.errors import Malformed

_CHECK_SEED = 11


def key_of(entry: bytes) -> int:
    return murmur(entry, _CHECK_SEED)


class KeyDifference(NamedTuple):
    """The keys that only our table has, and those that only the other table has."""

    ours: list[int]
    theirs: list[int]


@lru_cache(maxsize=512)  # the same few keys turn up in one difference after another
def _place(key: int, section: int) -> tuple[int, tuple[int, int, int]]:
    """Return a key's checksum and the indexes of its three cells."""
    data = key.to_bytes(4, "little")
    cells = murmur(data, 0) % section, section + murmur(data, 1) % section, 2 * section + murmur(data, 2) % section
    return murmur(data, _CHECK_SEED), cells


@lru_cache(maxsize=8)
def _layout(cells: int) -> struct.Struct:
    return struct.Struct(">" + "iII" * cells)


class Iblt:
    """A table of three equal sections of cells. Each key is in one cell of every section.

    A cell is three numbers in `_fields`: the count of its keys, their XOR, and the XOR of their checksums.
    """

    __slots__ = ("_fields", "_layout", "_section", "size_bytes")

    def __init__(self, expected_entries: int) -> None:
        self._section = -(-(expected_entries + expected_entries // 2) // 3)
        self._fields = [0] * (9 * self._section)
        self._layout = _layout(3 * self._section)
        self.size_bytes = self._layout.size

    def add(self, key: int, count: int = 1) -> None:
        """Insert a key, or with a `count` of -1 remove it."""
        check, cells = _place(key, self._section)
        for i in cells:
            self._fields[3 * i] += count
            self._fields[3 * i + 1] ^= key
            self._fields[3 * i + 2] ^= check

    def encode(self) -> bytes:
        return self._layout.pack(*self._fields)

    def minus(self, encoded: bytes) -> KeyDifference | None:
        """Return the difference from an encoded table, or None if the difference is too large to decode."""
        if len(encoded) != self.size_bytes:
            raise Malformed(f"an IBLT of {len(encoded)} bytes in a group that uses {self.size_bytes}")
        own, other = self._fields, self._layout.unpack(encoded)
        counts = list(map(sub, own[0::3], other[0::3]))
        keys = list(map(xor, own[1::3], other[1::3]))
        checks = list(map(xor, own[2::3], other[2::3]))
        found = KeyDifference([], [])
        keys_left = len(counts)  # each real key empties a cell for good, but a crafted table could loop for ever
        todo = list(compress(range(len(counts)), counts))
        for cell in todo:  # the loop appends to `todo`
            count = counts[cell]
            if count != 1 and count != -1:
                continue
            key = keys[cell]
            check, cells = _place(key, self._section)
            if check != checks[cell]:
                continue
            if not keys_left:
                return None
            keys_left -= 1
            (found.ours if count == 1 else found.theirs).append(key)
            for i in cells:
                counts[i] -= count
                keys[i] ^= key
                checks[i] ^= check
            todo += cells
        return None if any(checks) or any(keys) or any(counts) else found
