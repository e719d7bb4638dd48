"""`Ids`: a sequence of node ids in one NumPy array, so that millions are compared with no Python object for each."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.signedinteger[Any]]
Words = NDArray[np.uint64]

_WORD = np.dtype("<u8")
_FILLER = b"\xff"  # UTF-8 has no such byte
_FILLERS = np.frombuffer(b"".join(bytes(used).ljust(8, _FILLER) for used in range(9)), _WORD)  # by the bytes in use
_PIECE_IDS = 2**14


class Ids:
    """Each id is its UTF-8 bytes and a line feed, filled up to whole words of eight bytes. Ids may repeat."""

    def __init__(self, words: Words) -> None:
        self.words = words

    @classmethod
    def from_lines(cls, lines: bytes) -> Self:
        """Take ids that each end in a line feed."""
        ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n")) + 1
        sizes = np.diff(ends, prepend=0)
        word_at = np.ndarray(len(lines), _WORD, lines + bytes(8), strides=1)  # the words that begin at each byte
        counts = (sizes + 7) >> 3
        words = word_at[runs_of(ends - sizes, counts, step=8)]
        words[np.cumsum(counts) - 1] |= _FILLERS[sizes - 8 * (counts - 1)]
        return cls(words)

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> Self:
        """Take ids that may each be several, with line feeds between them."""
        return cls.from_lines("\n".join([*texts, ""]).encode(errors="surrogatepass"))

    @classmethod
    def from_bytes(cls, parts: Iterable[bytes]) -> Self:
        """Join what `to_bytes` has returned."""
        return cls(np.frombuffer(b"".join(parts), _WORD))

    def to_bytes(self) -> bytes:
        return self.words.tobytes()

    def to_lines(self) -> bytes:
        return self.to_bytes().translate(None, _FILLER)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_lines().decode().split("\n")[:-1])

    def pieces(self) -> Iterator[tuple[slice, "Ids"]]:
        """Yield some thousand ids at a time, each time with the slice of all that they are."""
        for start in range(0, len(self), _PIECE_IDS):
            which = slice(start, min(start + _PIECE_IDS, len(self)))
            if len(self) == len(self.words):
                yield which, Ids(self.words[which])
            else:
                yield which, Ids(self.words[self.bounds[which.start] : self.bounds[which.stop]])

    def take(self, indices: Indices) -> "Ids":
        if len(self) == len(self.words):
            return Ids(self.words[indices])
        starts = self.bounds[indices]
        return Ids(self.words[runs_of(starts, self.bounds[1:][indices] - starts)])

    def __add__(self, others: "Ids") -> "Ids":
        return Ids(np.concatenate([self.words, others.words]))

    def texts_by_group(self, groups: Indices) -> Iterator[tuple[int, str]]:
        """Given a small number for each id, yield each such number with the lines of its ids, in their order."""
        counts = np.bincount(groups)
        present = np.flatnonzero(counts)
        ordered = self.take(np.argsort(groups.astype(np.min_scalar_type(len(counts))), kind="stable"))
        parts = np.split(ordered.words, ordered.bounds[np.cumsum(counts[present])])
        for group, words in zip(present.tolist(), parts, strict=False):
            yield group, Ids(words).to_lines()[:-1].decode()

    def owners(self, instances: int) -> Indices:
        """Return the instance, from 0, to which each id belongs. Stored state depends on this function."""
        return ((self.hashes() & np.uint64(2**32 - 1)) * np.uint64(instances) >> np.uint64(32)).astype(np.intp)

    def distinct(self) -> tuple["Ids", Indices]:
        """Return the different ids in the order of their first occurrences, and the index there of each of these."""
        first = self.first_occurrences()
        is_first = first == np.arange(len(self), dtype=np.int32)
        return self.take(np.flatnonzero(is_first)), (np.cumsum(is_first, dtype=np.int32) - 1)[first]

    @cached_property
    def bounds(self) -> Indices:
        """The index of each id's first word, and then the number of words."""
        return np.flatnonzero(np.append(True, self._are_last_words()))

    @cached_property
    def _count(self) -> int:
        return int(np.count_nonzero(self._are_last_words()))

    def _are_last_words(self) -> NDArray[np.bool_]:
        last_bytes = self.words.view(np.uint8)[7::8]
        return np.asarray((last_bytes == ord("\n")) | (last_bytes == ord(_FILLER)))

    def hashes(self, seed: int = 0) -> Words:
        """Return a hash of each id. It takes a piece at a time, since that stays in the CPU's cache."""
        hashes = np.empty(len(self), np.uint64)
        for which, piece in self.pieces():
            counts = np.diff(piece.bounds)
            words = runs_of(np.zeros_like(counts), counts).astype(np.uint64)
            words *= np.uint64(0x9E3779B97F4A7C15)  # each word's place, so that their order matters
            sums = np.cumsum(_mixed(words + piece.words + np.uint64(seed)))
            hashes[which] = np.diff(sums[piece.bounds[1:] - 1], prepend=np.uint64(0))
        return hashes

    def first_occurrences(self, seed: int = 0) -> Indices:
        """Return for each id the least index of an equal one.

        It sorts the hashes, with the indices in their low bits, which is several times as quick as `np.argsort`.
        Ids whose hashes agree by chance are found by comparing them, and are tried again with other hashes.
        """
        index_mask = np.uint64(2 ** len(self).bit_length() - 1)
        keys = self.hashes(seed) & ~index_mask
        keys |= np.arange(len(self), dtype=np.uint64)
        keys.sort()
        begins_run = np.append(True, keys[1:] ^ keys[:-1] > index_mask)[: len(self)]
        keys &= index_mask
        order = keys.astype(np.int32)
        del keys
        first = np.empty_like(order)
        first[order] = order[begins_run][np.cumsum(begins_run, dtype=np.int32) - 1]
        if len(mistaken := self.differing_from(self, first)):
            first[mistaken] = mistaken[self.take(mistaken).first_occurrences(seed + 1)]
        return first

    def differing_from(self, others: "Ids", indices: Indices) -> Indices:
        """Return the places of the ids that differ from those which `others` has at these indices."""
        if len(self) == len(self.words) and len(others) == len(others.words):
            return np.flatnonzero(self.words != others.words[indices])
        differs = np.zeros(len(self), bool)
        for which, piece in self.pieces():
            # Ids of different lengths differ within the length of either, because only a last word has a line feed.
            theirs = others.words.take(runs_of(others.bounds[indices[which]], np.diff(piece.bounds)), mode="clip")
            differs[which][piece.bounds.searchsorted(np.flatnonzero(piece.words != theirs), "right") - 1] = True
        return np.flatnonzero(differs)


def runs_of(starts: Indices, counts: Indices, step: int = 1) -> Indices:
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
