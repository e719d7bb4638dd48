"""`Ids`: a sequence of node ids in one NumPy array, so that millions are compared with no Python object for each."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Words = NDArray[np.uint64]

_WORD = np.dtype("<u8")
_FILLER = b"\xff"  # UTF-8 has no such byte
_FILLERS = np.frombuffer(b"".join(bytes(used).ljust(8, _FILLER) for used in range(9)), _WORD)  # by the bytes in use
_PIECE_IDS = 2**14


class Ids:
    """Each id is its UTF-8 bytes and a line feed, filled up to whole words of eight bytes. Ids may repeat."""

    def __init__(self, words: Words) -> None:
        self._words = words

    @classmethod
    def from_lines(cls, lines: bytes) -> Self:
        """Take ids that each end in a line feed."""
        ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n")) + 1
        sizes = np.diff(ends, prepend=0)
        word_at = np.ndarray(len(lines), _WORD, lines + bytes(8), strides=1)  # the words that begin at each byte
        counts = (sizes + 7) >> 3
        words = word_at[_runs(ends - sizes, counts, step=8)]
        words[np.cumsum(counts) - 1] |= _FILLERS[sizes - 8 * (counts - 1)]
        return cls(words)

    @classmethod
    def from_bytes(cls, parts: Iterable[bytes]) -> Self:
        """Join what `to_bytes` has returned."""
        return cls(np.frombuffer(b"".join(parts), _WORD))

    def to_bytes(self) -> bytes:
        return self._words.tobytes()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        texts = (piece.replace(_FILLER, b"").decode() for _, piece in self.pieces())
        return chain.from_iterable(text.split("\n")[:-1] for text in texts)

    def pieces(self) -> Iterator[tuple[slice, bytes]]:
        """Yield some thousand ids at a time: which they are, and their bytes."""
        for start in range(0, len(self), _PIECE_IDS):
            stop = min(start + _PIECE_IDS, len(self))
            yield slice(start, stop), self._words[self._bounds[start] : self._bounds[stop]].tobytes()

    def take(self, indices: Indices) -> "Ids":
        if len(self) == len(self._words):
            return Ids(self._words[indices])
        starts = self._bounds[indices]
        return Ids(self._words[_runs(starts, self._bounds[1:][indices] - starts)])

    def owners(self, instances: int) -> Indices:
        """Return the instance, from 0, to which each id belongs. Stored state depends on this function."""
        return ((self._hashes(0) & np.uint64(2**32 - 1)) * np.uint64(instances) >> np.uint64(32)).astype(np.intp)

    def distinct(self) -> tuple["Ids", Indices]:
        """Return the different ids in the order of their first occurrences, and the index there of each of these."""
        first = self.first_occurrences()
        is_first = first == np.arange(len(self))
        return self.take(np.flatnonzero(is_first)), (np.cumsum(is_first) - 1)[first]

    @cached_property
    def _bounds(self) -> Indices:
        """The index of each id's first word, and then the number of words."""
        last_bytes = self._words.view(np.uint8)[7::8]
        return np.flatnonzero(np.concatenate([[True], (last_bytes == ord("\n")) | (last_bytes == ord(_FILLER))]))

    def _hashes(self, seed: int) -> Words:
        if len(self) == len(self._words):
            return _mixed(self._words + np.uint64(seed))
        starts = self._bounds[:-1]
        places = _runs(np.zeros_like(starts), np.diff(self._bounds)).astype(np.uint64)
        places *= np.uint64(0x9E3779B97F4A7C15)  # so that the order of an id's words matters
        places += self._words
        places += np.uint64(seed)
        return np.diff(np.cumsum(_mixed(places), out=places)[self._bounds[1:] - 1], prepend=np.uint64(0))

    def first_occurrences(self, seed: int = 0) -> Indices:
        """Return for each id the least index of an equal one.

        It sorts the hashes, with the indices in their low bits, which is several times as quick as `np.argsort`.
        Ids whose hashes agree by chance are found by comparing them, and are tried again with other hashes.
        """
        index_mask = np.uint64(2 ** len(self).bit_length() - 1)
        keys = self._hashes(seed) & ~index_mask
        keys |= np.arange(len(self), dtype=np.uint64)
        keys.sort()
        order = (keys & index_mask).view(np.intp)
        keys &= ~index_mask
        run_starts = np.flatnonzero(np.concatenate([keys[:1] == keys[:1], keys[1:] != keys[:-1]]))
        first = np.empty_like(order)
        first[order] = np.repeat(order[run_starts], np.diff(run_starts, append=len(self)))
        del keys, order
        if len(mistaken := self._differing_from(first)):
            first[mistaken] = mistaken[self.take(mistaken).first_occurrences(seed + 1)]
        return first

    def _differing_from(self, others: Indices) -> Indices:
        """Return the indices of the ids that differ from those at `others`, which come no later than they do."""
        if len(self) == len(self._words):
            return np.flatnonzero(self._words != self._words[others])
        # Ids of different lengths differ within the length of either, because only a last word has a line feed.
        theirs = self._words[_runs(self._bounds[others], np.diff(self._bounds))]
        differing = np.searchsorted(self._bounds, np.flatnonzero(self._words != theirs), side="right") - 1
        return differing[np.diff(differing, prepend=-1) > 0]


def _runs(starts: Indices, counts: Indices, step: int = 1) -> Indices:
    """Return runs of `counts` numbers that rise by `step` from `starts`, one after another. No count is 0."""
    if (total := int(counts.sum())) == len(starts):
        return starts
    numbers = np.repeat(starts - step * (np.cumsum(counts) - counts), counts)
    numbers += np.arange(0, step * total, step)
    return numbers


def _mixed(words: Words) -> Words:
    """Scramble each word in place, with the constants of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words
