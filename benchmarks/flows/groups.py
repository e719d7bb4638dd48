"""Gathers values that do not compress, ten to a key, and writes totals by which the groups can be checked."""

import hashlib

import iceflow as ice

VALUES_PER_KEY = 10


def totals_of(group: tuple[int, list[bytes]]) -> tuple[None, tuple[int, ...]]:
    """Return what a group adds to the totals: 1, its size, the sum of its numbers, and 1 if it is incomplete."""
    numbers = [int.from_bytes(value[:8]) for value in group[1]]
    return None, (1, len(numbers), sum(numbers), int(len(set(numbers)) != VALUES_PER_KEY))


def build(megabytes: int, memory_bytes: int, value_bytes: int, output: str) -> ice.Flow:
    keys = megabytes * 10**6 // value_bytes // VALUES_PER_KEY

    def pair(number: int) -> tuple[int, bytes]:
        head = number.to_bytes(8)
        return number % keys, head + hashlib.shake_128(head).digest(value_bytes - len(head))

    flow = ice.Flow("groups")
    pairs = flow.source(ice.io.Items(map(pair, range(keys * VALUES_PER_KEY))), name="make")
    totals = pairs.keyed_gather(memory_bytes, name="gather").map(totals_of)
    summed = totals.keyed_reduce(lambda a, b: tuple(x + y for x, y in zip(a, b, strict=True)))
    summed.map(lambda total: total[1]).sink(ice.io.Lines(output))
    return flow
