"""PSync's invertible Bloom lookup table: a set of 32-bit keys in fixed space, from which small differences decode."""

import struct
from functools import lru_cache
from typing import NamedTuple

from mmh3 import mmh3_32_uintdigest as murmur

from iceflow.model.errors import Malformed

CELL_BYTES = 12
_CHECK_SEED = 11


def key_of(entry: bytes) -> int:
    return murmur(entry, _CHECK_SEED)


class Difference(NamedTuple):
    ours: list[int]  # keys that only we have
    theirs: list[int]


@lru_cache(maxsize=8)
def _layout(cells: int) -> struct.Struct:
    return struct.Struct(">" + "iII" * cells)


class Iblt:
    """Three equal runs of cells, with each key in one cell of every run.

    A cell is three numbers of `_fields`: how many keys it has, their XOR, and the XOR of their checks.
    """

    __slots__ = ("_fields", "_run")

    def __init__(self, expected_entries: int) -> None:
        self._run = -(-(expected_entries + expected_entries // 2) // 3)
        self._fields = [0] * (9 * self._run)

    @property
    def size_bytes(self) -> int:
        return 3 * self._run * CELL_BYTES

    def insert(self, key: int) -> None:
        self._apply(self._fields, key, 1)

    def erase(self, key: int) -> None:
        self._apply(self._fields, key, -1)

    def encode(self) -> bytes:
        return _layout(3 * self._run).pack(*self._fields)

    def minus(self, encoded: bytes) -> Difference | None:
        """How this table differs from an encoded one, or None if by too much to tell."""
        if len(encoded) != self.size_bytes:
            raise Malformed(f"an IBLT of {len(encoded)} bytes in a group that uses {self.size_bytes}")
        own, other = self._fields, _layout(3 * self._run).unpack(encoded)
        rest = [0] * len(own)
        todo = [i for i in range(0, len(own), 3) if own[i + 2] != other[i + 2] or own[i] != other[i]]
        for i in todo:
            rest[i : i + 3] = own[i] - other[i], own[i + 1] ^ other[i + 1], own[i + 2] ^ other[i + 2]
        found = Difference([], [])
        allowed = 3 * self._run  # an honest key empties a cell for good, but a crafted table can peel for ever
        while todo:
            i = todo.pop()
            count, key = rest[i], rest[i + 1]
            if count in (1, -1) and rest[i + 2] == murmur(key.to_bytes(4, "little"), _CHECK_SEED):
                if not allowed:
                    return None
                allowed -= 1
                (found.ours if count == 1 else found.theirs).append(key)
                todo += self._apply(rest, key, -count)
        return None if any(rest) else found

    def _apply(self, fields: list[int], key: int, count: int) -> tuple[int, int, int]:
        data, run = key.to_bytes(4, "little"), self._run
        check = murmur(data, _CHECK_SEED)
        cells = 3 * (murmur(data, 0) % run), 3 * (run + murmur(data, 1) % run), 3 * (2 * run + murmur(data, 2) % run)
        for i in cells:
            fields[i] += count
            fields[i + 1] ^= key
            fields[i + 2] ^= check
        return cells
