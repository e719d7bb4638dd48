"""The jobs that make much from little, keep one large value, or have very many epochs or tags."""

import operator
from collections.abc import Iterator
from itertools import chain, product
from math import isqrt
from typing import Any

import iceflow as ice
from benchmarks.corners.data import Data
from benchmarks.corners.jobs import Given, Job
from benchmarks.corners.timed import sessions

LINES = 100_000  # that a generator gives for each of its inputs


def lines(first: int, count: int = LINES) -> Iterator[str]:
    for number in range(first, first + count):
        yield f"line {number}"


def plain_lines(data: Data) -> Iterator[str]:
    return chain.from_iterable(map(lines, range(0, data.size, LINES)))


def one_key(data: Data) -> list[tuple[str, int]]:
    """Return pairs that, joined with themselves, have `size` matches."""
    return [("hot", number) for number in range(isqrt(data.size))]


def plain_matches(data: Data, key: Any = "hot") -> Iterator[Any]:
    return ((key, match) for match in product(range(isqrt(data.size)), repeat=2))


def at_once(given: Given) -> ice.TSet[Any]:
    return given.items(one_key(given.data)).with_time(lambda _: 0)


def overlapping(data: Data) -> tuple[list[tuple[int, int]], int]:
    """Return 100 pairs of 100 keys, and the number of windows that each is in."""
    return [(key, key) for key in range(100)], max(data.size // 100, 1)


def many_windows(given: Given) -> ice.TSet[Any]:
    pairs, size = overlapping(given.data)
    return given.items(pairs).with_time(lambda pair: pair[1]).window(ice.Sliding(size, 1)).reduce(max, instances=2)


def plain_many_windows(data: Data) -> Iterator[Any]:
    pairs, size = overlapping(data)
    return (((key, (start, start + size)), time) for key, time in pairs for start in range(time - size + 1, time + 1))


def set_timer(ctx: ice.KeyContext[int], _: int) -> None:
    ctx.set_timer(1)


def lines_on_timer(given: Given) -> ice.TSet[Any]:
    pairs = given.items([(first, 0) for first in range(0, given.data.size, 1000)]).with_time(lambda _: 0)
    return pairs.process(set_timer, lambda ctx, _: lines(ctx.key, 1000), instances=2).map(operator.itemgetter(1))


def shuffled(data: Data, keys: int) -> Iterator[tuple[str, int]]:
    """Yield each number below `size` once, far from the one before, under one of `keys` keys."""
    names = [f"key-{key}" for key in range(keys)]
    return ((names[n % keys], (n * 2_654_435_761 + data.seed) % data.size * 2) for n in range(data.size))


def sessions_of(keys: int, gap: int) -> Job:
    def flow(given: Given) -> ice.TSet[Any]:
        pairs = given.items(list(shuffled(given.data, keys))).with_time(lambda pair: pair[1])
        return pairs.window(ice.Sessions(gap)).reduce(operator.add, instances=2)

    name = "sessions: one key, unsorted" if keys == 1 else f"sessions: {keys:,} open keys"
    return Job(name, lambda d: sessions(list(shuffled(d, keys)), gap), flow, 100_000)


def remember(seen: dict[int, int], number: int) -> tuple[dict[int, int], list[int]]:
    seen[number] = number
    return seen, [len(seen)] if len(seen) % 1000 == 0 else []


def plain_growing(data: Data) -> Iterator[Any]:
    states: dict[int, dict[int, int]] = {}
    for key, number in map(under_ten_keys, range(data.size)):
        states[key], outputs = remember(states.get(key) or {}, number)
        yield from ((key, output) for output in outputs)


def under_ten_keys(number: int) -> tuple[int, int]:
    return number % 10, number


class OwnTags(ice.Actor):
    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        for number in records:
            self.send_by("out", [under_ten_keys(number)], tag.with_(part=number))


def in_own_epochs(given: Given) -> ice.TSet[Any]:
    return given.items(range(given.data.size), epoch=int).map(under_ten_keys)


def in_open_epochs(given: Given) -> ice.TSet[Any]:
    windows = in_own_epochs(given).with_time(lambda pair: pair[1]).window(ice.Fixed(1)).reduce(max)
    return windows.map(lambda result: (result[0][0], result[1]))


def each_once(data: Data) -> Iterator[Any]:
    return map(under_ten_keys, range(data.size))


JOBS = [
    Job(
        "generator: 100,000 results each",
        plain_lines,
        lambda g: g.items(range(0, g.data.size, LINES)).flat_map(lines),
        1_000_000,
    ),
    Job(
        "generator: one call",
        lambda d: lines(0, d.size),
        lambda g: g.items([g.data.size]).flat_map(lambda n: lines(0, n)),
        1_000_000,
    ),
    Job(
        "map: 1 MB results",
        lambda d: (len(str(n).rjust(10**6)) for n in range(d.size)),
        lambda g: g.items(range(g.data.size)).map(lambda n: str(n).rjust(10**6)).partition().map(len),
        300,
        per_record=True,
    ),
    Job("join: one key", plain_matches, lambda g: g.items(one_key(g.data)).join(g.items(one_key(g.data))), 1_000_000),
    Job("join, within: one key", plain_matches, lambda g: at_once(g).join(at_once(g), within=1), 1_000_000),
    Job(
        "window join: one key",
        lambda d: plain_matches(d, ("hot", (0, 1))),
        lambda g: at_once(g).window(ice.Fixed(1)).join(at_once(g)),
        1_000_000,
    ),
    Job("windows that close together", plain_many_windows, many_windows, 200_000),
    Job(
        "timers: 1,000 results each",
        lambda d: chain.from_iterable(lines(first, 1000) for first in range(0, d.size, 1000)),
        lines_on_timer,
        500_000,
    ),
    sessions_of(1, 3),
    sessions_of(200_000, 10**9),
    Job(
        "stateful: growing dicts",
        plain_growing,
        lambda g: g.items(range(g.data.size)).map(under_ten_keys).stateful(remember, {}),
        400_000,
    ),
    Job("epochs of one record", each_once, in_own_epochs, 10_000, per_record=True),
    Job(
        "epochs of one record, reduced",
        each_once,
        lambda g: in_own_epochs(g).keyed_reduce(max),
        10_000,
        per_record=True,
    ),
    Job(
        "tags of one record, reduced",
        each_once,
        lambda g: g.items(range(g.data.size)).apply(OwnTags()).keyed_reduce(max),
        10_000,
        per_record=True,
    ),
    Job("windows over open epochs", each_once, in_open_epochs, 4000, per_record=True),
]
