"""The jobs for the steps that need no event time, for loops and for collections."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from itertools import chain, islice
from typing import Any

import iceflow as ice
from benchmarks.corners.data import Data, Pair
from benchmarks.corners.jobs import Given, Job

ROUNDS = 5


def doubled(pair: Pair) -> Pair:
    return pair[0], 2 * pair[1]


def is_even(pair: Pair) -> bool:
    return pair[1] % 2 == 0


def twice(pair: Pair) -> list[Pair]:
    return [pair, (pair[0], -pair[1])]


def twice_lazily(pair: Pair) -> Iterator[Pair]:
    yield pair
    yield pair[0], -pair[1]


async def doubled_later(pair: Pair) -> Pair:
    return doubled(pair)


def plain_await(data: Data) -> Iterable[Pair]:
    import asyncio

    async def all_doubled(block: list[Pair]) -> list[Pair]:
        return [await doubled_later(pair) for pair in block]

    with asyncio.Runner() as runner:
        for number in range(data.blocks):
            yield from runner.run(all_doubled(data.block(number)))


def plain_threads(data: Data) -> Iterable[Pair]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        for number in range(data.blocks):
            yield from pool.map(doubled, data.block(number))


def branches(given: Given) -> ice.TSet[Any]:
    even, odd = given.pairs().branch(is_even)
    return even.map(doubled).merge(odd)


def sums(pairs: Iterable[Pair]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for key, number in pairs:
        totals[key] = totals.get(key, 0) + number
    return totals


def groups(pairs: Iterable[Pair]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for key, number in pairs:
        found[key].append(number)
    return found


def summary(group: tuple[str, list[int]]) -> tuple[str, int, int]:
    return group[0], len(group[1]), sum(group[1])


def next_count(count: int, _: int) -> tuple[int, list[int]]:
    return count + 1, [count + 1]


def counting(ctx: ice.KeyContext[str], _: int) -> list[int]:
    ctx.state += 1
    return [ctx.state]


def plain_stateful(data: Data) -> Iterator[Pair]:
    counts: dict[str, int] = {}
    for key, number in data.pairs():
        counts[key], outputs = next_count(counts.get(key, 0), number)
        for output in outputs:
            yield key, output


def plain_distinct(data: Data) -> Iterator[Pair]:
    seen = set()
    for pair in data.pairs():
        if pair not in seen:
            seen.add(pair)
            yield pair


def plain_join(data: Data) -> Iterator[Any]:
    others = groups(data.table())
    return ((key, (number, other)) for key, number in data.pairs() for other in others.get(key, ()))


def looked_up(pair: Pair, table: dict[str, int]) -> Any:
    return pair[0], (pair[1], table[pair[0]])


def plain_lookup(data: Data) -> Iterator[Any]:
    table = dict(data.table())
    return (looked_up(pair, table) for pair in data.pairs())


def halved(pair: Pair) -> Pair:
    return f"{pair[0]}/{pair[1] % 50}" if "/" not in pair[0] else pair[0], pair[1] // 2


def plain_keyed_rounds(data: Data) -> Iterable[Pair]:
    pairs: Iterable[Pair] = data.pairs()
    for _ in range(ROUNDS):
        pairs = sums(map(halved, pairs)).items()
    return pairs


def plain_rounds(data: Data) -> Iterable[Pair]:
    pairs: Iterable[Pair] = data.pairs()
    for _ in range(ROUNDS):
        pairs = map(doubled, pairs)
    return pairs


class Doubling(ice.Actor):
    def on_recv(self, port: str, records: list[Pair], tag: ice.Tag) -> None:
        self.send_by("out", [doubled(pair) for pair in records], tag)


class Summing(ice.Actor):
    def on_recv(self, port: str, records: list[Pair], tag: ice.Tag) -> None:
        totals = self.state.by_key("totals")
        for key, number in records:
            totals[key] = totals.get(key, 0) + number
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_by("out", self.state.by_key("totals").items(), tag)


def collected(data: Data) -> list[Any]:
    return Given(ice.Flow("collect"), data).pairs().map(doubled).collect(workers=2)


def cached(data: Data) -> list[Any]:
    pairs = Given(ice.Flow("cache"), data).pairs().map(doubled).cache()
    return [record for _ in range(2) for record in pairs.keyed_reduce(operator.add).collect(workers=2)]


def plain_cached(data: Data) -> list[Any]:
    pairs = list(map(doubled, data.pairs()))
    return [record for _ in range(2) for record in sums(pairs).items()]


def added(pairs: ice.TSet[Any]) -> ice.Collection[Any]:
    return ice.Collection(pairs.map(lambda pair: (pair, 1)))


def as_added(records: Iterable[Any]) -> Iterator[Any]:
    return ((record, 1) for record in records)


def join_and_count(given: Given) -> ice.TSet[Any]:
    matches = added(given.pairs()).join(added(given.items(given.data.table())))
    return matches.map(lambda match: match[1][1]).count().changes()


def least_of_each_key(data: Data) -> Iterator[Any]:
    return as_added((key, min(numbers)) for key, numbers in groups(data.pairs()).items())


def second(pair: Pair) -> int:
    return pair[1]


_keyed = partial(Job, has_keys=True)

JOBS = [
    Job("map", lambda d: map(doubled, d.pairs()), lambda g: g.pairs().map(doubled)),
    Job("map, async", plain_await, lambda g: g.pairs().map(doubled_later)),
    Job("map, concurrent", plain_threads, lambda g: g.pairs().map(doubled, concurrency=8), 20_000),
    Job("map, on_error", lambda d: map(doubled, d.pairs()), lambda g: g.pairs().map(doubled, on_error="divert")),
    Job("filter", lambda d: filter(is_even, d.pairs()), lambda g: g.pairs().filter(is_even)),
    Job("flat_map", lambda d: chain.from_iterable(map(twice, d.pairs())), lambda g: g.pairs().flat_map(twice)),
    Job(
        "flat_map, generator",
        lambda d: chain.from_iterable(map(twice_lazily, d.pairs())),
        lambda g: g.pairs().flat_map(twice_lazily),
    ),
    Job("map_batch", lambda d: map(doubled, d.pairs()), lambda g: g.pairs().map_batch(lambda b: list(map(doubled, b)))),
    Job("key_by", lambda d: ((second(p), p) for p in d.pairs()), lambda g: g.pairs().key_by(second)),
    Job("branch, merge", lambda d: (doubled(p) if is_even(p) else p for p in d.pairs()), branches),
    Job("inspect", lambda d: (p for p in d.pairs() if doubled(p)), lambda g: g.pairs().inspect(doubled)),
    Job("take", lambda d: islice(d.pairs(), d.size - 1), lambda g: g.pairs(instances=1).take(g.data.size - 1)),
    Job("partition", lambda d: map(doubled, d.pairs()), lambda g: g.pairs().partition().map(doubled)),
    Job(
        "broadcast",
        lambda d: map(doubled, chain(d.pairs(), d.pairs())),
        lambda g: g.pairs().broadcast().map(doubled),
    ),
    _keyed("keyed_partition", lambda d: map(doubled, d.pairs()), lambda g: g.pairs().keyed_partition().map(doubled)),
    Job("actor", lambda d: map(doubled, d.pairs()), lambda g: g.pairs().apply(Doubling(), instances=2)),
    _keyed(
        "actor with state",
        lambda d: sums(d.pairs()).items(),
        lambda g: g.pairs().keyed_partition().apply(Summing(), instances=2),
    ),
    Job("reduce", lambda d: [reduce(max, d.pairs())], lambda g: g.pairs().reduce(max)),
    Job("all_reduce", lambda d: [reduce(max, d.pairs())] * 2, lambda g: g.pairs().all_reduce(max)),
    Job("gather", lambda d: [len(list(d.pairs()))], lambda g: g.pairs().gather().map(len), 100_000),
    Job(
        "all_gather",
        lambda d: [len(list(d.pairs())) for _ in range(2)],
        lambda g: g.pairs().all_gather().map(len),
        100_000,
    ),
    _keyed("keyed_reduce", lambda d: sums(d.pairs()).items(), lambda g: g.pairs().keyed_reduce(operator.add)),
    _keyed(
        "keyed_gather",
        lambda d: map(summary, groups(d.pairs()).items()),
        lambda g: g.pairs().keyed_gather().map(summary),
    ),
    _keyed("stateful", plain_stateful, lambda g: g.pairs().stateful(next_count, 0)),
    _keyed("process", plain_stateful, lambda g: g.pairs().process(counting, initial=0)),
    _keyed("distinct", plain_distinct, lambda g: g.pairs().distinct(), 100_000),
    _keyed("join", plain_join, lambda g: g.pairs().join(g.items(g.data.table()))),
    _keyed("lookup", plain_lookup, lambda g: g.pairs().lookup(g.items(g.data.table()))),
    Job("side input", plain_lookup, lambda g: g.pairs().map(looked_up, {"table": g.items(g.data.table()).cache(dict)})),
    Job("iterate", plain_rounds, lambda g: g.pairs().iterate(lambda _, p: p.map(doubled), rounds=ROUNDS), 100_000),
    _keyed(
        "iterate, keyed",
        plain_keyed_rounds,
        lambda g: g.pairs().iterate(lambda _, p: p.map(halved).keyed_reduce(operator.add), rounds=ROUNDS),
        100_000,
    ),
    Job("collect", lambda d: list(map(doubled, d.pairs())), script=collected),
    Job("cache", plain_cached, script=cached),
    _keyed(
        "collection: join, count",
        lambda d: as_added(Counter(match[1][1] for match in plain_join(d)).items()),
        join_and_count,
        100_000,
    ),
    _keyed(
        "collection: distinct",
        lambda d: as_added(plain_distinct(d)),
        lambda g: added(g.pairs()).distinct().changes(),
        100_000,
    ),
    _keyed(
        "collection: reduce",
        least_of_each_key,
        lambda g: added(g.pairs()).reduce(lambda _, numbers: [min(numbers)]).changes(),
        100_000,
    ),
]
