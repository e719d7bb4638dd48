"""The steps that work in event time, each with a plain Python reference, for both kinds of seed.

A step gets `(key, time)` pairs that have that event time and are not late, and gives `(key, result)` pairs. Its
reference gets a list of `Event` in any order, and gives `(epoch, key, result)`. Events of one key and time are equal.
`span` is a length of time in which a key has a few events.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import iceflow as ice
from tests.sim.flows.columns import as_dicts
from tests.sim.world import Collect, Listed


class Event(NamedTuple):
    epoch: int
    key: int
    time: int


class Step(NamedTuple):
    build: Callable  # (pairs, span, options)
    reference: Callable  # (events, span)
    takes_arrival_order: bool = False  # so within an epoch, a key's events must arrive in order of time
    waits_for_end: bool = False  # after an endless source, its last results have whichever epoch is current


def _by_key(events):
    """Return each key with its events in order of time."""
    groups = defaultdict(list)
    for event in sorted(events, key=lambda event: event.time):
        groups[event.key].append(event)
    return groups.items()


def _runs(events, is_gap):
    """Cut one key's events wherever `is_gap` holds for the time between two."""
    runs = []
    for event in events:
        if not runs or is_gap(event.time - runs[-1][-1].time):
            runs.append([])
        runs[-1].append(event)
    return runs


def _silences(pairs, span, options):
    def on_value(ctx, time):
        ctx.state.append(time)
        ctx.set_timer(ctx.time + span)
        ctx.set_timer(ctx.time + 2 * span, "cleared before it fires")

    def on_timer(ctx, name):
        yield name, ctx.time, ctx.state
        ctx.clear()

    return pairs.process(on_value, on_timer, [], **options)


def _expected_silences(events, span):
    for key, own in _by_key(events):
        for run in _runs(own, lambda gap: gap > span):
            yield run[-1].epoch, key, ("", run[-1].time + span, [event.time for event in run])


def _counted_by_process(pairs, span, options):
    def count(ctx, time):
        ctx.state += 1
        return [(time, ctx.state)]

    return pairs.process(count, initial=0, ttl=span, **options)


def _counted_by_stateful(pairs, span, options):
    return pairs.stateful(lambda seen, time: (seen + 1, [(time, seen + 1)]), 0, ttl=span, **options)


def _expected_counts(events, span):
    for key, own in _by_key(events):
        for run in _runs(own, lambda gap: gap >= span):
            yield from ((event.epoch, key, (event.time, seen)) for seen, event in enumerate(run, 1))


def _expected_distinct(events, span):
    for _, own in _by_key(events):
        passed = None
        for event in own:
            if passed is None or event.time - passed >= span:
                passed = event.time
                yield event


def _is_right(record):
    return record[-1] % 3 == 0


def _sides(pairs):
    return pairs.filter(lambda pair: not _is_right(pair)), pairs.filter(_is_right)


def _events_by_side(events):
    for key, own in _by_key(events):
        yield key, [event for event in own if not _is_right(event)], list(filter(_is_right, own))


def _joined(how, pairs, span, options):
    left, right = _sides(pairs)
    return left.join(right, how, within=(span // 2, span), **options)


def _expected_join(how, events, span):
    for key, lefts, rights in _events_by_side(events):
        matches = [(a, b) for a in lefts for b in rights if a.time - span // 2 <= b.time <= a.time + span]
        yield from ((max(a.epoch, b.epoch), key, (a.time, b.time)) for a, b in matches)
        if how == "outer":
            matched = {event for match in matches for event in match}
            yield from ((a.epoch, key, (a.time, None)) for a in lefts if a not in matched)
            yield from ((b.epoch, key, (None, b.time)) for b in rights if b not in matched)


def _joined_as_of(pairs, span, options):
    left, right = _sides(pairs)
    return left.join_asof(right, "left", within=2 * span, **options)


def _expected_as_of(events, span):
    for key, lefts, rights in _events_by_side(events):
        for a in lefts:
            latest = max((b.time for b in rights if a.time - 2 * span <= b.time <= a.time), default=None)
            yield a.epoch, key, (a.time, latest)


_TABLE = [(key % 20, key) for key in range(0, 32, 2)]  # some keys come twice


def _looked_up(pairs, span, options):
    return pairs.lookup(pairs.flow.source(Listed(_TABLE, batch=3, pause=0.01)), **options)


def _expected_lookup(events, span):
    return [(event.epoch, event.key, (event.time, dict(_TABLE).get(event.key))) for event in events]


def _with_bounds(result):
    (key, bounds), times = result
    return key, (bounds, sorted(times))


def _fold(windows, options):
    return windows.fold([], lambda times, time: [*times, time], list.__iadd__, **options)


def _folded(pairs, span, options):
    return _fold(pairs.window(ice.Sliding(3 * span, 2 * span)), options).map(_with_bounds)


def _with_early_results(pairs, span, options):
    results = _fold(pairs.window(ice.Sliding(3 * span, 2 * span), early=0.02), options)
    results.early.sink(Collect(), name="early")
    return results.map(_with_bounds)


def _aggregated(pairs, span, options):
    """After a source with epochs of its own, this goes row by row."""
    groups = as_dicts(pairs).group_by("key").window(ice.Sliding(3 * span, 2 * span))
    results = groups.aggregate(n=ice.agg.count(), last=ice.agg.max("value"), **options)
    return results.map(lambda row: (row["key"], ((row["start"], row["end"]), row["n"], row["last"])))


def _in_threes(pairs, span, options):
    return pairs.window(ice.Count(3)).gather(**options).map(lambda result: (result[0][0], (result[0][1], result[1])))


def _window_results(key, windows):
    """Each has the greatest epoch among its events and its key's earlier results."""
    epoch = 0
    for bounds, inside in windows:
        if inside:
            epoch = max(epoch, *(event.epoch for event in inside))
            yield epoch, key, (bounds, [event.time for event in inside])


def _expected_folds(events, span):
    for key, own in _by_key(events):
        spans = [(start, start + 3 * span) for start in range(-2 * span, own[-1].time + 1, 2 * span)]
        yield from _window_results(key, [((a, b), [event for event in own if a <= event.time < b]) for a, b in spans])


def _expected_aggregates(events, span):
    for epoch, key, (bounds, times) in _expected_folds(events, span):
        yield epoch, key, (bounds, len(times), max(times))


def _expected_threes(events, span):
    for key, own in _by_key(events):
        spans = [(start, min(start + 3, len(own))) for start in range(0, len(own), 3)]
        yield from _window_results(key, [((start, end), own[start:end]) for start, end in spans])


STEPS = {
    "process with timers": Step(_silences, _expected_silences),
    "process with ttl": Step(_counted_by_process, _expected_counts),
    "stateful with ttl": Step(_counted_by_stateful, _expected_counts, takes_arrival_order=True),
    "distinct within": Step(
        lambda pairs, span, options: pairs.distinct(lambda pair: pair[0], within=span, **options), _expected_distinct
    ),
    "inner interval join": Step(partial(_joined, "inner"), partial(_expected_join, "inner")),
    "outer interval join": Step(partial(_joined, "outer"), partial(_expected_join, "outer")),
    "as-of join": Step(_joined_as_of, _expected_as_of),
    "lookup": Step(_looked_up, _expected_lookup),
    "fold": Step(_folded, _expected_folds),
    "fold with early results": Step(_with_early_results, _expected_folds),
    "aggregate": Step(_aggregated, _expected_aggregates),
    "count windows": Step(_in_threes, _expected_threes, waits_for_end=True),
}


async def after_a_while(pair):
    """For a step with `concurrency`. Later calls often end sooner."""
    await asyncio.sleep(0.0005 * (pair[0] % 4))
    return pair
