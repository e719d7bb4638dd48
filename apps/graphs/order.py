"""The order of node ids, by which a component is labelled with its smallest node.

Whole numbers in the digits 0 to 9 come first, by their value, and then all other ids by code point. Of two spellings of
one number, the shorter comes first, and then the one without a minus sign.
"""

import numpy as np
from numpy.typing import NDArray

from .ids import Ids, Indices

_AT_ONCE = 2**16
_FIRST_BYTES = np.array([2**64 - 2 ** (64 - 8 * used) for used in range(9)], np.uint64)  # masks, by the bytes they keep


def smallest_of_groups(ids: Ids, candidates: Indices, groups: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return for each group the index of its smallest id among the `candidates`, or -1 if it has none of those.

    `groups` has a number for each id, which is less than the number of ids.
    """
    smallest = np.full(len(ids), -1, np.int32)
    for start in range(0, len(candidates), _AT_ONCE):
        some = candidates[start : start + _AT_ONCE]
        touched, their_groups = np.unique(groups[some], return_inverse=True)
        met_before = np.flatnonzero(smallest[touched] >= 0)
        some, their_groups = np.append(some, smallest[touched[met_before]]), np.append(their_groups, met_before)
        smallest[touched] = some[_winners(_SortKeys(ids.take(some)), their_groups, len(touched))]
    return smallest


def _winners(keys: "_SortKeys", groups: Indices, count: int) -> Indices:
    """Compare the ids by one key after another, for as long as some group has a tie. No id is there twice."""
    winners, tied = np.empty(count, np.intp), np.arange(len(groups))

    def narrowed(key: NDArray[np.uint64]) -> Indices:
        least = np.full(count, 2**64 - 1, np.uint64)
        np.minimum.at(least, groups[tied], key)
        kept: Indices = tied[key == least[groups[tied]]]
        winners[groups[kept]] = kept
        return kept[np.bincount(groups[kept])[groups[kept]] > 1]

    tied, offset = narrowed(keys.magnitudes), 0
    while (keys.sizes[tied] > offset).any():
        tied, offset = narrowed(keys.eight_bytes(tied, offset)), offset + 8
    narrowed(keys.spellings[tied])
    return winners


class _SortKeys:
    """Ids are ordered by `magnitudes`, then by their significant bytes, and then by `spellings`.

    All bytes of an id are significant, except for a number's sign and leading zeros.
    """

    def __init__(self, ids: Ids) -> None:
        lines = ids.to_lines()
        text = np.frombuffer(lines, np.uint8)
        self._word_at = np.ndarray(len(lines), ">u8", lines + bytes(8), strides=1)
        others = np.flatnonzero((text < ord("0")) | (text > ord("9")))
        line_ends = np.flatnonzero(text[others] == ord("\n"))
        ends = others[line_ends]
        starts = np.append(0, ends[:-1] + 1)
        has_minus = text[starts] == ord("-")
        is_number = (np.diff(line_ends, prepend=-1) - 1 == has_minus) & (ends - starts > has_minus)
        self._is_negative = is_number & has_minus
        self._starts = starts + self._is_negative
        padded = np.flatnonzero(is_number)
        while len(padded := padded[text[self._starts[padded]] == ord("0")]):
            self._starts[padded] += 1
        self.sizes = ends - self._starts
        signed_sizes = np.where(self._is_negative, -self.sizes, self.sizes)
        self.magnitudes = np.where(is_number, len(lines) + signed_sizes, 2 * len(lines)).astype(np.uint64)
        self.spellings = (2 * (ends - starts) + has_minus).astype(np.uint64)

    def eight_bytes(self, which: Indices, offset: int) -> NDArray[np.uint64]:
        """Return the significant bytes from `offset` on as a number. Zeros stand for those beyond an id's end."""
        sizes = self.sizes[which]
        words = (
            self._word_at[self._starts[which] + np.minimum(sizes, offset)] & _FIRST_BYTES[(sizes - offset).clip(0, 8)]
        )
        return np.asarray(np.where(self._is_negative[which], ~words, words), np.uint64)
