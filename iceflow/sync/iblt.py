"""PSync's invertible Bloom lookup table: a set of 32-bit keys in fixed space, from which small differences decode."""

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


class Difference(NamedTuple):
    ours: list[int]  # keys that only we have
    theirs: list[int]


@lru_cache(maxsize=512)  # the same few keys turn up in one difference after another
def _place(key: int, run: int) -> tuple[int, tuple[int, int, int]]:
    """A key's check and its cells."""
    data = key.to_bytes(4, "little")
    cells = murmur(data, 0) % run, run + murmur(data, 1) % run, 2 * run + murmur(data, 2) % run
    return murmur(data, _CHECK_SEED), cells


@lru_cache(maxsize=8)
def _layout(cells: int) -> struct.Struct:
    return struct.Struct(">" + "iII" * cells)


class Iblt:
    """Three equal runs of cells, with each key in one cell of every run.

    A cell is three numbers of `_fields`: how many keys it has, their XOR, and the XOR of their checks.
    """

    __slots__ = ("_fields", "_layout", "_run", "size_bytes")

    def __init__(self, expected_entries: int) -> None:
        self._run = -(-(expected_entries + expected_entries // 2) // 3)
        self._fields = [0] * (9 * self._run)
        self._layout = _layout(3 * self._run)
        self.size_bytes = self._layout.size

    def insert(self, key: int) -> None:
        self._add(key, 1)

    def erase(self, key: int) -> None:
        self._add(key, -1)

    def encode(self) -> bytes:
        return self._layout.pack(*self._fields)

    def minus(self, encoded: bytes) -> Difference | None:
        """How this table differs from an encoded one, or None if by too much to tell."""
        if len(encoded) != self.size_bytes:
            raise Malformed(f"an IBLT of {len(encoded)} bytes in a group that uses {self.size_bytes}")
        own, other = self._fields, self._layout.unpack(encoded)
        counts = list(map(sub, own[0::3], other[0::3]))
        keys = list(map(xor, own[1::3], other[1::3]))
        checks = list(map(xor, own[2::3], other[2::3]))
        found = Difference([], [])
        allowed = len(counts)  # an honest key empties a cell for good, but a crafted table can peel for ever
        todo = list(compress(range(len(counts)), counts))
        for cell in todo:  # which grows
            count = counts[cell]
            if count != 1 and count != -1:
                continue
            key = keys[cell]
            check, cells = _place(key, self._run)
            if check != checks[cell]:
                continue
            if not allowed:
                return None
            allowed -= 1
            (found.ours if count == 1 else found.theirs).append(key)
            for i in cells:
                counts[i] -= count
                keys[i] ^= key
                checks[i] ^= check
            todo += cells
        return None if any(checks) or any(keys) or any(counts) else found

    def _add(self, key: int, count: int) -> None:
        check, cells = _place(key, self._run)
        for i in cells:
            self._fields[3 * i] += count
            self._fields[3 * i + 1] ^= key
            self._fields[3 * i + 2] ^= check
