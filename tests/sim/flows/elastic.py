"""Flows whose actors can all be rescaled, their expected results, and seeds in which an admin keeps changing them."""

import contextlib
import operator
from collections import Counter, defaultdict
from functools import partial
from random import Random
from unittest.mock import patch

from msgspec.structs import replace

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from tests.sim.checks.index import IndexChecker, with_indexes
from tests.sim.faults import Faults
from tests.sim.flows.columns import SMALL_CHUNKS, as_columns, sums_by_key, sums_in_windows, windows_of
from tests.sim.flows.sources import SOURCES
from tests.sim.flows.streams import STEPS, Event, after_a_while
from tests.sim.flows.turns import TINY_TURNS, has_tiny_turns, streamed
from tests.sim.placement import relabel_for_a_while
from tests.sim.world import Collect, Listed, Violation, World, draw_costs, draw_setting

EPOCH = 40  # events in each
WINDOW = 25


def events(count, keys=23):
    """A key, and a number that is also the event's time."""
    return [((n * n + n // 7) % keys, n) for n in range(count)]


def in_turn(last, number):
    """Tells which number of its key came before each. That shows any record lost, repeated or out of order."""
    return number, [(last, number)]


class Totals(ice.Actor):
    """Every kind of keyed state, and a notification that is requested only once for each key."""

    def on_recv(self, port, records, tag):
        for key, number in records:
            if not self.state.as_list("all", key=key, tag=tag):
                self.notify_at(tag)
            self.state.as_list("all", key=key, tag=tag).append(number)
            self.state.as_set("odd", key=key, tag=tag).add(number % 2)
            self.state.as_dict("last", key=key, tag=tag)[number % 3] = True

    def on_notify(self, tag):
        for key in self.state.keys("all", tag):
            kept = [kind(name, key=key, tag=tag) for kind, name in self._kinds()]
            self.send_by("out", [(key, (sum(kept[0]), len(kept[1]), len(kept[2])))], tag)
            for _, name in self._kinds():
                self.state.drop(name, key=key, tag=tag)

    def _kinds(self):
        return (self.state.as_list, "all"), (self.state.as_set, "odd"), (self.state.as_dict, "last")


def _grouped(records, by):
    groups = defaultdict(list)
    for key, number in records:
        groups[by(key, number)].append(number)
    return groups.items()


def _chains(records):
    last = {}
    for key, number in records:
        yield number // EPOCH, (key, (last.get(key), number))
        last[key] = number


def _sessions(records):
    for key, numbers in _grouped(records, lambda key, n: key):
        starts = [at for at, n in enumerate(numbers) if not at or n - numbers[at - 1] >= WINDOW]
        for start, end in zip(starts, [*starts[1:], len(numbers)], strict=True):
            run = numbers[start:end]
            yield run[-1] // EPOCH, ((key, (run[0], run[-1] + WINDOW)), run)


def _ordered(source, options):
    """Two keyed actors in a row: the second sees whether the first has kept each key's order."""
    first = source.stateful(lambda state, number: (state, [number]), name="a", **options)
    return first.stateful(in_turn, name="b", **options)


def _by_epoch(key, number):
    return number // EPOCH, key


# For each: how it is built on a source, and each result's epoch and record.
SHAPES = {
    "ordered": (_ordered, _chains),
    "reduced": (
        lambda source, o: source.map(lambda pair: pair, name="a", **o).keyed_reduce(operator.add, name="b", **o),
        lambda records: ((epoch, (key, sum(ns))) for (epoch, key), ns in _grouped(records, _by_epoch)),
    ),
    "own state": (
        lambda source, o: source.keyed_partition().apply(Totals(), name="a", **o).map(lambda r: r, name="b", **o),
        lambda records: (
            (epoch, (key, (sum(ns), len({n % 2 for n in ns}), len({n % 3 for n in ns}))))
            for (epoch, key), ns in _grouped(records, _by_epoch)
        ),
    ),
    "joined": (
        lambda source, o: source.join(source.map(lambda pair: (pair[0], 0)).distinct(name="a", **o), name="b", **o),
        lambda records: ((number // EPOCH, (key, (number, 0))) for key, number in records),
    ),
    "windows": (
        lambda source, o: (
            source.with_time(operator.itemgetter(1))
            .stateful(lambda state, number: (state, [number]), name="a", **o)
            .window(ice.Fixed(WINDOW))
            .reduce(operator.add, name="b", **o)
        ),
        lambda records: (
            (max(ns) // EPOCH, ((key, (start, start + WINDOW)), sum(ns)))
            for (key, start), ns in _grouped(records, lambda key, n: (key, n // WINDOW * WINDOW))
        ),
    ),
    "sessions": (
        lambda source, o: (
            source.with_time(operator.itemgetter(1))
            .window(ice.Sessions(WINDOW))
            .gather(name="a", **o)
            .map(lambda result: result, name="b", **o)
        ),
        _sessions,
    ),
    "windows after windows": (
        lambda source, o: (
            source.with_time(operator.itemgetter(1))
            .window(ice.Fixed(WINDOW))
            .reduce(operator.add, name="a", **o)
            .map(lambda result: (result[0][0] % 5, result[1]))
            .window(ice.Fixed(3 * WINDOW))
            .reduce(operator.add, name="b", **o)
        ),
        lambda records: (
            (max(ns) // EPOCH, ((key, (start, start + 3 * WINDOW)), sum(ns)))
            for (key, start), ns in _grouped(records, lambda key, n: (key % 5, n // (3 * WINDOW) * 3 * WINDOW))
        ),
    ),
}


def _time_of(number, step):
    return number if step.takes_arrival_order else number ^ 5  # at most 7 behind an earlier one


def _in_event_time(step, source, options):
    """`a` deals the records out before they have times, and `b` is the step."""
    elastic = options | {"instances": {"min": _least(options), "max": 5}}
    dated = source.map(lambda pair: (pair[0], _time_of(pair[1], step)), name="a", **elastic)
    return step.build(dated.with_time(operator.itemgetter(1), lateness=7), WINDOW, options | {"name": "b"})


def _least(options):
    return instances["min"] if isinstance(instances := options.get("instances", 1), dict) else instances


def _expected_in_event_time(step, records):
    events = [Event(number // EPOCH, key, _time_of(number, step)) for key, number in records]
    return ((epoch, (key, result)) for epoch, key, result in step.reference(events, WINDOW))


_TIMED_SHAPES = {
    name: (partial(_in_event_time, step), partial(_expected_in_event_time, step)) for name, step in STEPS.items()
}
_TIMED_SHAPES["calls in parallel"] = (
    lambda source, o: (
        source.with_time(operator.itemgetter(1))
        .map(after_a_while, concurrency=8, name="a", **o)
        .window(ice.Fixed(WINDOW))
        .reduce(operator.add, name="b", **o)
    ),
    SHAPES["windows"][1],
)


def _windows_on_columns(source, options):
    """`a` sums in sliding windows, and `b` sums those sums in fixed ones."""
    timed = as_columns(source).with_time("value")
    first = sums_in_windows(timed, ice.Sliding(WINDOW, 10), name="a", **options)
    second = sums_in_windows(first, ice.Fixed(2 * WINDOW), name="b", **options)
    return second.map(lambda row: (row["key"], (row["start"], row["value"])))


def _expected_windows_on_columns(records):
    sums = Counter()
    for key, number in records:
        for start in windows_of(number, WINDOW, 10):
            sums[key, (start + WINDOW - 1) // (2 * WINDOW) * 2 * WINDOW] += number
    return ((None, (key, (start, total))) for (key, start), total in sums.items())


_COLUMN_SHAPES = {
    "groups on columns": (
        lambda source, o: sums_by_key(as_columns(source, name="a", **o), name="b", **o),
        SHAPES["reduced"][1],
    ),
    "windows on columns": (_windows_on_columns, _expected_windows_on_columns),
}


ALL_SHAPES = SHAPES | _TIMED_SHAPES | _COLUMN_SHAPES


def epochs_for(shape):
    return None if shape == "windows on columns" else lambda pair: pair[1] // EPOCH


def needs_order(shape):
    return shape in ("ordered", "windows") or (shape in STEPS and STEPS[shape].takes_arrival_order)


def check_results(shape, records, rows):
    """Compare the `rows` of a sink, as (tag, record), with what the shape should make of these input records."""
    has_exact_epochs = epochs_for(shape) is not None and not (shape in STEPS and STEPS[shape].waits_for_end)
    shown = repr if has_exact_epochs else lambda row: repr(row[1])
    got = Counter(shown((tag.epoch, record)) for tag, record in rows)
    wanted = Counter(map(shown, ALL_SHAPES[shape][1](records)))
    if got != wanted:
        raise Violation(f"extra: {[*got - wanted][:5]}; missing: {[*wanted - got][:5]}")


class Elastic:
    """`read` -> `a` -> `b` -> `out`. The source gives what has been `fed`, and ends only at `finish`."""

    def __init__(
        self,
        shape,
        seed=0,
        *,
        source=Listed,
        splits=1,
        batch=4,
        pause=0.002,
        options=None,
        indexed=0.0,
        is_streamed=False,
        **setting,
    ):
        self._shape, (build, _) = shape, ALL_SHAPES[shape]
        self.records, self.sink, flow = [], Collect(), ice.Flow("elastic")
        self.source = source(self.records, batch=batch, pause=pause, endless=True)
        self._all = events(100_000)
        read = flow.source(self.source, epochs_for(shape), name="read", instances=splits)
        results = streamed(build(streamed(read), options or {})) if is_streamed else build(read, options or {})
        results.sink(self.sink, name="out")
        self.world = World(with_indexes(flow.compile(), seed, indexed), seed, **setting)

    def feed(self, count):
        self.records += self._all[len(self.records) : len(self.records) + count]

    def carry_out(self, verb, subject, instances=None, limit=120.0):
        """Send an admin's request, and keep the flow under load until it is done."""
        outcome, deadline = self.world.request(verb, subject, instances), self.world.clock.now() + limit
        while not outcome:
            self.feed(max(self.source.acknowledged + 12 - len(self.records), 0) if len(self.records) < 600 else 0)
            self.world.run(0.01)
            if self.world.errors:
                raise self.world.errors[0][1]
            if self.world.clock.now() > deadline:
                raise Violation(f"stuck: {verb} {subject} {instances} did not end\n{self.world.describe()}")
        return outcome[0]

    def finish(self):
        self.source.end()
        self.world.finish()
        check_results(self._shape, self.records, self.sink.rows)


def run_seed(seed):
    """Rescale and drain at random, back to back, under faults. The input may end in the middle of a change."""
    lowered = SMALL_CHUNKS if Random(f"chunks {seed}").random() < 0.5 else {}
    with contextlib.ExitStack() as stack:
        for limit, value in (lowered | TINY_TURNS if has_tiny_turns(seed) else lowered).items():
            stack.enter_context(patch(limit, value))
        return _run(seed)


def _run(seed):
    random = Random(f"elastic {seed}")
    shape, setting = random.choice(list(SHAPES)), draw_setting(random)
    if (timed := Random(f"timed {seed}")).random() < 0.5:
        shape = timed.choice(list(_TIMED_SHAPES))
    if (columns := Random(f"columns {seed}")).random() < 0.15:
        shape = columns.choice(list(_COLUMN_SHAPES))
    if seed % 2:  # these runs are long, and costs make them longer
        setting |= draw_costs(Random(f"costs {seed}"))
    options = {"instances": {"min": random.randint(1, 3), "max": 5}} if random.random() < 0.6 else {}
    options |= random.choice([{}, {}, {"buffer_bytes": 2000}, {"prefetch": False}])
    splits = 1 if needs_order(shape) else random.randint(1, 2)
    if splits > 1:
        options.setdefault("instances", 1)
    nodes = 3 if setting["enrolled"] else {"n1": Offer(), "n2": Offer(), "n3": Offer(spare=True)}
    placing = Random(f"placement {seed}")
    if has_labels := not setting["enrolled"] and placing.random() < 0.7:
        options["requires"] = ["gpu"]
        nodes |= {name: replace(nodes[name], labels=("gpu",)) for name in placing.sample(list(nodes), 2)}
    reading = {"batch": random.choice([1, 4, 30]), "source": random.choice(SOURCES), "splits": splits}
    run = Elastic(
        shape, seed, options=options, nodes=nodes, indexed=0.3, is_streamed=has_tiny_turns(seed), **reading, **setting
    )
    world, least = run.world, run.world.graph.actors["a"].instances
    indexes = IndexChecker(world)
    try:
        run.feed(random.randrange(100))
        world.run_until(
            lambda: all(h.node.membership and not h.node.membership.plans.unplaced for h in world.hosts.values())
        )
        for _ in range(random.randint(1, 4)):
            faults = Faults(world) if random.random() < 0.8 else None
            healing = world.clock.call_later(3, faults.heal if faults else lambda: None)
            if has_labels:
                relabel_for_a_while(world, placing)
            if random.random() < 0.3:
                run.carry_out("drain", random.choice(list(world.hosts)))
            else:
                run.carry_out(
                    "scale", random.choice(["a", "b", "out"][: 2 + (shape != "ordered")]), random.randint(least, 5)
                )
            healing.cancel()
            if faults:
                faults.heal()
        if random.random() < 0.4:
            world.request("scale", random.choice("ab"), random.randint(least, 5))
            world.run(random.expovariate(1 / (4 * setting["delay"] + 0.005)))
        run.feed(random.randrange(60))
        run.finish()
        indexes.check_end(rising=["a"] if shape in ("ordered", "windows") else [])
    except Exception as error:
        error.add_note(f"in elastic seed {seed}: {shape}, {reading}, {options}, {setting}:\n" + "\n".join(world.story))
        raise
    return world
