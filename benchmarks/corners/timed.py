"""The jobs for windows, for the other steps that work in event time, and for the steps on columns."""

import operator
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import iceflow as ice
from benchmarks.corners.data import RECORDS_A_SECOND, Data, Pair
from benchmarks.corners.jobs import Given, Job
from benchmarks.corners.steps import groups

SIZE, GAP, NEAR = 3600, 300, 2  # in seconds


def spacings(data: Data, count: float) -> int:
    """Return `count` times the mean seconds between a key's records.

    Windows of such lengths are equally full at every size, so ten times the input gives ten times the output.
    """
    return max(int(count * len(data.keys) / RECORDS_A_SECOND), 1)


def fixed(pairs: Iterable[Pair], size: int = SIZE) -> dict[Any, list[int]]:
    windows: dict[Any, list[int]] = {}
    for key, time in pairs:
        start = time - time % size
        windows.setdefault((key, (start, start + size)), []).append(time)
    return windows


def plain_fixed(data: Data) -> Iterable[Any]:
    windows: dict[Any, int] = {}
    for key, time in data.pairs():
        start = time - time % SIZE
        window = (key, (start, start + SIZE))
        windows[window] = windows.get(window, 0) + time
    return windows.items()


def plain_sliding(data: Data) -> Iterable[Any]:
    windows: dict[Any, int] = {}
    step = spacings(data, 4.5)
    size = 4 * step
    for key, time in data.pairs():
        for start in range(time - time % step, time - size, -step):
            window = (key, (start, start + size))
            windows[window] = windows.get(window, 0) + time
    return windows.items()


def sliding_sums(given: Given) -> ice.TSet[Any]:
    step = spacings(given.data, 4.5)
    return given.events().window(ice.Sliding(4 * step, step)).reduce(_add)


def sessions(pairs: Iterable[Pair], gap: int) -> Iterator[Any]:
    for key, times in groups(pairs).items():
        times.sort()
        start, last, total = times[0], times[0], 0
        for time in times:
            if time - last >= gap:
                yield (key, (start, last + gap)), total
                start, total = time, 0
            last, total = time, total + time
        yield (key, (start, last + gap)), total


def plain_count_windows(data: Data) -> Iterator[Any]:
    open_windows: dict[str, tuple[int, int, int]] = {}
    for key, number in data.pairs():
        start, count, total = open_windows.get(key, (0, 0, 0))
        if count == 9:
            yield (key, (start, start + 10)), total + number
        open_windows[key] = (start + 10, 0, 0) if count == 9 else (start, count + 1, total + number)
    yield from (((key, (start, start + n)), total) for key, (start, n, total) in open_windows.items() if n)


def is_rare(pair: Pair) -> bool:
    """Whether the pair's key is not among the most frequent, whose matches would outnumber all others."""
    return len(pair[0]) > len("key-99")


def plain_window_join(data: Data) -> Iterator[Any]:
    lefts, rights = (fixed(filter(is_rare, data.pairs(stream)), 60) for stream in range(2))
    return ((window, (a, b)) for window, times in lefts.items() for a in times for b in rights.get(window, ()))


def plain_interval_join(data: Data) -> Iterator[Any]:
    rights = {key: sorted(times) for key, times in groups(filter(is_rare, data.pairs(1))).items()}
    for key, time in filter(is_rare, data.pairs()):
        times = rights.get(key, [])
        for other in times[bisect_left(times, time - NEAR) : bisect_right(times, time + NEAR)]:
            yield key, (time, other)


def plain_join_asof(data: Data) -> Iterator[Any]:
    rights = {key: sorted(times) for key, times in groups(data.pairs(1)).items()}
    for key, time in data.pairs():
        if at := bisect_right(times := rights.get(key, []), time):
            yield key, (time, times[at - 1])


def watch(ctx: ice.KeyContext[str], time: int) -> None:
    ctx.set_timer(time + GAP)


def alarm(ctx: ice.KeyContext[str], _: str) -> list[float]:
    return [ctx.time]


def plain_timers(data: Data) -> Iterator[Any]:
    timers: dict[str, int] = {}
    for key, time in sorted(data.pairs(), key=operator.itemgetter(1)):
        if timers.get(key, time) < time:
            yield key, timers[key]
        timers[key] = time + GAP
    yield from timers.items()


def plain_distinct_within(data: Data) -> Iterator[Pair]:
    passed: dict[str, int] = {}
    for key, time in sorted(data.pairs(), key=operator.itemgetter(1)):
        if time - passed.get(key, -GAP) >= GAP:
            passed[key] = time
            yield key, time


def as_row(pair: Pair) -> dict[str, Any]:
    return {"key": pair[0], "time": pair[1]}


def as_tuple(row: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(row.values())


def expressions(given: Given) -> ice.TSet[Any]:
    import pyarrow.compute as pc

    time = pc.field("time")
    return given.pairs().map(as_row).filter(time > 5).select("key", later=time + 1).map(as_tuple)


def plain_expressions(data: Data) -> Iterator[Any]:
    rows = ({"key": row["key"], "later": row["time"] + 1} for row in map(as_row, data.pairs()) if row["time"] > 5)
    return map(as_tuple, rows)


def aggregated(given: Given) -> ice.TSet[Any]:
    windows = given.pairs().map(as_row).with_time("time", lateness=10).group_by("key").window(ice.Fixed(SIZE))
    return windows.aggregate(n=ice.agg.count()).map(as_tuple)


def plain_aggregated(data: Data) -> Iterator[Any]:
    counts = Counter((row["key"], row["time"] - row["time"] % SIZE) for row in map(as_row, data.pairs()))
    return ((key, start, start + SIZE, count) for (key, start), count in counts.items())


def rare_events(given: Given, stream: int) -> ice.TSet[Any]:
    return given.events(stream).filter(is_rare)


_keyed = partial(Job, has_keys=True, size=200_000)
_add = operator.add

JOBS = [
    _keyed("window: fixed, reduce", plain_fixed, lambda g: g.events().window(ice.Fixed(SIZE)).reduce(_add)),
    _keyed("window: fixed, fold", plain_fixed, lambda g: g.events().window(ice.Fixed(SIZE)).fold(0, _add, _add)),
    _keyed(
        "window: fixed, gather",
        lambda d: ((window, sum(sorted(times))) for window, times in fixed(d.pairs()).items()),
        lambda g: g.events().window(ice.Fixed(SIZE)).gather().map(lambda result: (result[0], sum(result[1]))),
    ),
    _keyed("window: sliding", plain_sliding, sliding_sums),
    _keyed(
        "window: sessions",
        lambda d: sessions(d.pairs(), spacings(d, 1.5)),
        lambda g: g.events().window(ice.Sessions(spacings(g.data, 1.5))).reduce(_add),
    ),
    _keyed(
        "window: count",
        plain_count_windows,
        lambda g: g.pairs(instances=1).window(ice.Count(10)).reduce(_add, instances=2),
    ),
    _keyed(
        "window: join",
        plain_window_join,
        lambda g: rare_events(g, 0).window(ice.Fixed(60)).join(rare_events(g, 1)),
        size=50_000,
    ),
    _keyed(
        "join, within",
        plain_interval_join,
        lambda g: rare_events(g, 0).join(rare_events(g, 1), within=NEAR),
        size=50_000,
    ),
    _keyed("join_asof", plain_join_asof, lambda g: g.events().join_asof(g.events(1)), size=50_000),
    _keyed("process, timers", plain_timers, lambda g: g.events().process(watch, alarm), size=100_000),
    _keyed(
        "distinct, within",
        plain_distinct_within,
        lambda g: g.events().distinct(operator.itemgetter(0), GAP),
        size=100_000,
    ),
    Job("filter, select on rows", plain_expressions, expressions, 200_000),
    Job(
        "map_arrow on rows",
        lambda d: map(as_tuple, map(as_row, d.pairs())),
        lambda g: g.pairs().map(as_row).map_arrow(lambda table: table).map(as_tuple),
        200_000,
    ),
    _keyed("group_by on rows", plain_aggregated, aggregated),
]
