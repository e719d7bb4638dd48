"""The records that the jobs work on. They come from a seed, and cost both contenders the same to make."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import WORK

BLOCK = 8192
RECORDS_A_SECOND, DISORDER = 100, 9  # an event is up to this many seconds behind an earlier one

Pair = tuple[str, int]


class Data:
    """`size` pairs of a key and a number. The numbers rise but for `DISORDER`, and serve as event times too.

    There is a key for every hundred pairs. If they are `skewed`, the n-th key has a share of about 1/n.
    """

    def __init__(self, size: int, seed: int, *, skewed: bool) -> None:
        self.size, self.seed, self.skewed = size, seed, skewed
        self.directory = Path(WORK, "corners")  # for the job's files; it is emptied before each job and size
        self.output = self.directory / "output"

    @cached_property
    def keys(self) -> Any:
        return np.array([f"key-{number}" for number in range(max(self.size // 100, 10))], object)

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)

    def random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def choices(self, random: np.random.Generator, among: int, count: int) -> Any:
        """Draw numbers below `among`, evenly or skewed."""
        uniform = random.random(count)
        return ((among + 1) ** uniform - 1 if self.skewed else uniform * among).astype(np.int64)

    def block(self, number: int, stream: int = 0) -> list[Pair]:
        random, places = self.random(stream, number), np.arange(number * BLOCK, min((number + 1) * BLOCK, self.size))
        keys = self.keys[self.choices(random, len(self.keys), len(places))]
        numbers = places // RECORDS_A_SECOND + random.integers(0, DISORDER, len(places))
        return list(zip(keys.tolist(), numbers.tolist(), strict=True))

    def pairs(self, stream: int = 0) -> Iterator[Pair]:
        return chain.from_iterable(self.block(number, stream) for number in range(self.blocks))

    def table(self) -> list[Pair]:
        """Return one pair for each key."""
        return [(key, number) for number, key in enumerate(self.keys.tolist())]
