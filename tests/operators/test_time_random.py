"""Random flows with windows equal a brute-force reference, whatever the batches, instances and faults.

ICEFLOW_TEST_SEEDS=500 runs more of them.
"""

import asyncio
import operator
import os
from collections import Counter
from datetime import UTC, datetime
from fractions import Fraction
from random import Random

import pyarrow.compute as pc
import pytest

import iceflow as ice
from tests.operators.timed import (
    Row,
    draw_events,
    draw_shape,
    gathered,
    grouped,
    joined,
    pairs_of,
    reduced,
    sift,
    window_of,
)
from tests.operators.timed import exact as exactly
from tests.sim.flows.columns import as_dicts, as_pair
from tests.sim.world import Collect, Listed, simulate

SEEDS = range(int(os.environ.get("ICEFLOW_TEST_SEEDS", "8")))
WEIGHTS = {"a": 1000, "b": 2000, "c": 3000}


class Relay(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", [(key, value + 1) for key, value in records], tag)


async def bump_slowly(pair):
    await asyncio.sleep(0.002 * (pair[1] % 3))
    return pair[0], pair[1] + 1


async def add_slowly(a, b):
    return await asyncio.sleep(0.0001, a + b)


def bump(pair):
    return pair[0], pair[1] + 1


def bumped(rows):
    return [row._replace(value=row.value + 1) for row in rows]


def weighed(rows):
    return [row._replace(value=row.value + WEIGHTS.get(row.key, 0)) for row in rows]


def weights(pairs):
    return pairs.flow.source(Listed(WEIGHTS.items(), batch=1, pause=0.05))


def with_side_input(pairs, options):
    inputs = {"table": weights(pairs).cache(as_=dict)}
    return pairs.map(lambda pair, table: (pair[0], pair[1] + table.get(pair[0], 0)), inputs=inputs, **options)


def directly(pairs, options):
    pairs = pairs.map(bump, instances=2)
    return pairs.direct().filter(bool, instances=2)


# For each kind of step: how it is wired with given options, and what it does to rows.
STEPS = {
    "map": (lambda pairs, o: pairs.map(bump, **o), bumped),
    "async map": (lambda pairs, o: pairs.map(bump_slowly, **o), bumped),
    "flat_map": (
        lambda pairs, o: pairs.flat_map(lambda pair: [pair] * (pair[1] % 3), **o),
        lambda rows: [row for row in rows for _ in range(row.value % 3)],
    ),
    "filter": (
        lambda pairs, o: pairs.filter(lambda pair: pair[1] % 4, **o),
        lambda rows: [row for row in rows if row.value % 4],
    ),
    "map_batch": (lambda pairs, o: pairs.map_batch(lambda batch: list(map(bump, batch)), size=1, **o), bumped),
    "key_by": (
        lambda pairs, o: pairs.map(operator.itemgetter(1)).key_by(lambda value: "ab"[value % 2], **o),
        lambda rows: [row._replace(key="ab"[row.value % 2]) for row in rows],
    ),
    "merge": (
        lambda pairs, o: pairs.merge(pairs.map(bump, instances=2).map(lambda pair: ("c", pair[1] + 10**6)), **o),
        lambda rows: rows + [row._replace(key="c", value=row.value + 10**6) for row in bumped(rows)],
    ),
    "stateful": (lambda pairs, o: pairs.stateful(lambda seen, value: (seen + 1, [value + 1]), 0, **o), bumped),
    "distinct": (lambda pairs, o: pairs.flat_map(lambda pair: [pair, pair]).distinct(**o), lambda rows: [*{*rows}]),
    "side input": (with_side_input, weighed),
    "actor": (lambda pairs, o: pairs.apply(Relay(), **o), bumped),
    "select": (lambda pairs, o: as_dicts(pairs).select("key", value=pc.field("value") + 1, **o).map(as_pair), bumped),
    "filter by expression": (
        lambda pairs, o: as_dicts(pairs).filter(pc.field("key") != "b", **o).map(as_pair),
        lambda rows: [row for row in rows if row.key != "b"],
    ),
    "direct": (directly, bumped),
    "partition": (lambda pairs, o: pairs.partition().map(bump, instances=3), bumped),
    "keyed_partition": (lambda pairs, o: pairs.keyed_partition().map(bump, instances=2), bumped),
    "broadcast": (lambda pairs, o: pairs.broadcast().map(bump, instances=2), lambda rows: bumped(rows) * 2),
}


class Draw:
    """Builds a random flow and, beside it, what each of its sinks should get."""

    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.flow, self.expected, self.told = ice.Flow("timed"), {}, []
        self.unit, self.origin = self.random.choice([(1, 0), (1, -60), (0.1, -3), (0.1, 1.8e9), (0.001, 1.7e9)])

    def options(self):
        options = {}
        if self.random.random() < 0.5:
            options["instances"] = self.random.randint(1, 3)
        if self.random.random() < 0.2:
            options["name"] = f"step-{len(self.told)}"
        if self.random.random() < 0.15:
            options["buffer_bytes"] = self.random.choice([1, 500])
        self.told.append(options)
        return options

    def source(self, epochs=True):
        """Timed pairs, and their rows. The late records go to a sink."""
        random, number = self.random, len(self.expected)
        events = draw_events(random, random.choice([0, 1, 12, 40, 40, 70]), self.unit, self.origin, 100 * number)
        splits, lateness = random.randint(1, 3), float(exactly(self.unit) * random.choice([0, 0, 2, 4, 50]))
        epoch = random.choice([None, None, 0.02, lambda event: event[0] % 100 // 15]) if epochs else None
        source = Listed(events, batch=random.choice([1, 3, 8, 100]), pause=random.choice([0, 0.002, 0.01]))
        time_of = random.choice([operator.itemgetter(2), lambda event: datetime.fromtimestamp(event[2], UTC)])
        timed = self.flow.source(source, epoch, instances=splits).with_time(time_of, lateness=lateness)
        self.told.append(f"{len(events)} events in {splits} splits, lateness {lateness}, epoch {epoch}")
        rows, late = sift(events, splits, lateness)
        self.expect(timed.late, late, f"late-{number}")
        return pairs_of(timed), rows

    def steps(self, pairs, rows, names):
        for name in names:
            self.told.append(name)
            wire, reference = STEPS[name]
            pairs, rows = wire(pairs, self.options()), reference(rows)
        return pairs, rows

    def some_steps(self, pairs, rows):
        """Without `distinct`, whose reference knows neither epochs nor equal records of different times."""
        return self.steps(pairs, rows, self.random.sample(sorted(set(STEPS) - {"distinct"}), self.random.randint(0, 3)))

    def shape(self):
        self.told.append(shape := draw_shape(self.random, self.unit))
        return shape

    def windows(self, pairs, rows):
        shape = self.shape()
        windowed, add = pairs.window(window_of(*shape)), self.random.choice([operator.add, operator.add, add_slowly])
        self.expect(windowed.reduce(add, **self.options()), reduced(rows, *shape), "reduced")
        lists = windowed.gather(**self.options()).map(lambda result: (result[0], sorted(result[1])))
        self.expect(lists, gathered(rows, *shape), "gathered")

    def expect(self, tset, records, name):
        tset.sink(Collect(), name=name)
        self.expected[name] = records

    def check(self):
        results = simulate(lambda: self.flow, self.seed, nodes=self.random.randint(1, 3))
        for name, records in self.expected.items():
            got, wanted = Counter(repr(record) for _, record in results[name]), Counter(map(repr, records))
            assert got == wanted, f"{name}: extra {[*got - wanted]}, missing {[*wanted - got]}, in {self.told}"


@pytest.mark.parametrize("seed", SEEDS)
def test_windows_straight_after_the_source(seed):
    draw = Draw(seed)
    draw.windows(*draw.source())
    draw.check()


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
@pytest.mark.parametrize("step", STEPS)
def test_records_keep_their_time_through_each_kind_of_step(step, seed):
    draw = Draw(100 * seed + list(STEPS).index(step))
    draw.windows(*draw.steps(*draw.source(), [step]))
    draw.check()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_windows_over_two_sources_and_chains_of_steps(seed):
    draw = Draw(seed)
    (left, left_rows), (right, right_rows) = (draw.some_steps(*draw.source()) for _ in range(2))
    draw.windows(*draw.some_steps(left.merge(right), left_rows + right_rows))
    draw.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_join_within_windows(seed):
    draw = Draw(seed)
    (left, left_rows), (right, right_rows) = (draw.source() for _ in range(2))
    shape, how = draw.shape(), draw.random.choice(["inner", "left"])
    pairs = left.window(window_of(*shape)).join(right, how, **draw.options())
    draw.expect(pairs, joined(left_rows, right_rows, *shape, how=how), "joined")
    draw.check()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_plain_join_gives_the_later_time_of_the_two(seed):
    draw = Draw(seed)
    (left, left_rows), (right, right_rows) = (draw.source(epochs=False) for _ in range(2))
    left, right = (pairs.map(lambda pair: (pair[1] % 20, pair[1])) for pairs in (left, right))
    pairs = left.join(right, **draw.options()).map(lambda pair: ("ab"[pair[0] % 2], sum(pair[1])))
    matches = [(a, b) for a in left_rows for b in right_rows if a.value % 20 == b.value % 20]
    draw.windows(pairs, [Row("ab"[a.value % 2], a.value + b.value, max(a.time, b.time)) for a, b in matches])
    draw.check()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_join_with_a_table_keeps_the_time_of_the_stream(seed):
    draw = Draw(seed)
    pairs, rows = draw.source(epochs=False)
    table = weights(pairs)
    sides = (pairs, table) if draw.random.random() < 0.5 else (table, pairs)
    draw.windows(sides[0].join(sides[1], **draw.options()).map(lambda pair: (pair[0], sum(pair[1]))), weighed(rows))
    draw.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_result_enters_later_windows_at_the_last_instant_of_its_own(seed):
    draw = Draw(seed)
    pairs, rows = draw.source()
    shape, instant = draw.shape(), Fraction(1, 10**6)
    sums = pairs.window(window_of(*shape)).reduce(operator.add, **draw.options()).map(lambda r: (r[0][0], r[1]))
    rows = [Row(key, sum(values), end - instant) for (key, (_, end)), values in grouped(rows, *shape).items()]
    draw.windows(*draw.some_steps(sums, rows))
    draw.check()
