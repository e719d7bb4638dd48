"""Estimating the memory that a record takes, without encoding it."""

import gc
from itertools import islice
from sys import getsizeof
from typing import Any

SIMPLE = frozenset({str, int, float, bytes})

_CONTAINERS = (tuple, list, dict)
_SAMPLES = 16  # how many parts of a container are measured to estimate its size
_SPREAD_SAMPLES = 4


def approximate_size(item: Any, depth: int = 3) -> int:
    """Estimate the bytes in an item, looking `depth` levels into it."""
    kind: Any = type(item)
    if kind in SIMPLE or not depth:
        return getsizeof(item)
    if issubclass(kind, _CONTAINERS) and len(item):
        size = count = 0
        for part in islice(item.values() if issubclass(kind, dict) else item, _SAMPLES):
            size += part.__sizeof__() if type(part) in SIMPLE else approximate_size(part, depth - 1)
            count += 1
        return size * len(item) // (count or 1)
    if kind.__module__ == "numpy" and hasattr(kind, "nbytes"):
        return getsizeof(item) + int(item.nbytes)
    if kind.__sizeof__ is not object.__sizeof__:  # it knows its size, as a data frame does
        return getsizeof(item)
    if kind.__dictoffset__ and type(item.__dict__) is dict:
        return approximate_size(item.__dict__, depth)
    if hasattr(kind, "__slots__"):
        return approximate_size([part for part in gc.get_referents(item) if part is not kind], depth)
    return getsizeof(item)


def mean_size(items: list[Any]) -> int:
    """Estimate the bytes in one of these items, from a few that lie far apart. The list must not be empty."""
    samples = items[:: len(items) // _SPREAD_SAMPLES + 1]
    return sum(map(approximate_size, samples)) // len(samples) or 1
