"""Random flows, each with a plain Python reference for its results.

Records are (key, value) pairs of small numbers. The reference works on lists of `Row`.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import add, itemgetter
from random import Random
from typing import NamedTuple
from zlib import crc32

import pyarrow.compute as pc

import iceflow as ice
from iceflow.runtime.turn.checkpoint import Checkpoint
from tests.sim.flows.actors import Confirm, Date, Hold, InOrder, Postpone, Shade, Shrink, Stamp
from tests.sim.flows.columns import as_columns, as_pair, sums_by_key, sums_in_windows, windows_of
from tests.sim.flows.sources import SOURCES
from tests.sim.flows.streams import STEPS, Event, after_a_while
from tests.sim.flows.turns import has_tiny_turns, streamed
from tests.sim.world import Collect, Violation


class Row(NamedTuple):
    epoch: int
    shade: int
    key: int
    value: int


class Stage(NamedTuple):
    words: str
    build: Callable  # from a TSet to a TSet
    reference: Callable = list  # from rows to rows


def chain(*stages):
    def through(part):
        def run(data):
            for stage in stages:
                data = getattr(stage, part)(data)
            return data

        return run

    return Stage(" > ".join(stage.words for stage in stages), through("build"), through("reference"))


def totals(rows):
    sums = Counter()
    for row in rows:
        sums[row[:3]] += row.value
    return sums


def summed(rows):
    return [Row(*place, value) for place, value in totals(rows).items()]


def shrunk(rows):
    return [row._replace(value=row.value // 8) for row in rows if row.value]


def _sent(world, source, read, when_full):
    """Return the rows that a source has sent. One that drops must have counted all the others."""
    if when_full is None:
        return read
    sent = [Row(*row) for _, row in world.results[f"sent-by-{source}"]]
    dropped = sum(Checkpoint.load(world.disks[i]).counters.get("dropped", 0) for i in world.instances(source))
    if Counter(sent) - Counter(read) or len(sent) + dropped != len(read):
        raise Violation(f"{source} read {read}, sent {sent} and counted {dropped} as dropped")
    if when_full == "latest" and read and read[-1] not in sent:
        raise Violation(f"{source} dropped its last record")
    return sent


_LATENESS = 20


def _split_late(rows, splits):
    """Return the rows that are in time and those that are late, if a value is its row's time."""
    in_time, late = [], []
    for split in range(splits):
        watermark = -math.inf
        for row in rows[split::splits]:
            (late if row.value < watermark else in_time).append(row)
            watermark = max(watermark, row.value - _LATENESS)
    return in_time, late


def _summed_in_windows(rows, size, step):
    sums = Counter()
    for row in rows:
        for start in windows_of(row.value, size, step):
            sums[row.key, start] += row.value
    return [Row(0, 0, key, total % 64) for (key, _), total in sums.items()]


def _digest(result):
    return crc32(repr(result).encode()) % 64


async def slow_add(a, b):
    await asyncio.sleep(0.0001)
    return a + b


_EDGE_OPTIONS = [{}] * 14 + [  # of a source
    {"epoch": "each"},
    {"when_full": "drop"},
    {"when_full": "drop", "buffer_seconds": 0.02},
    {"when_full": "latest", "buffer_seconds": 0.02},
    {"when_full": "latest", "buffer_seconds": 0.1, "epoch": "each"},
]


class Plan:
    """Draws a flow from `seed`. `words` describes it, and `realise` builds it for some input."""

    def __init__(self, seed):
        self._random = random = Random(f"plan {seed}")
        self._coin = Random(f"coin {seed}")  # no crash takes a throw back
        self._after_each = streamed if has_tiny_turns(seed) else lambda tset: tset
        self._left = random.choice([1, 1, 1, 2, 2, 2, 3, 4])
        self._sources = [
            ({"batch": random.choice([3, 8, 30]), "pause": random.choice([0, 0.002, 0.02])}, self._options())
            for _ in range(random.choice([1, 1, 1, 1, 1, 2]))
        ]
        self._kinds = [random.choice(SOURCES) for _ in self._sources]
        edge = Random(f"edge {seed}")
        self._edge_options = [edge.choice(_EDGE_OPTIONS) for _ in self._sources]
        self._stages = []
        while self._left > 0:
            self._stages.append((self._stage(0), random.random() < 0.15))
        self._sink = ({"pause": random.choice([0, 0, 0.002])}, self._options())
        if random.random() < 0.35:
            self._stages.insert(
                random.randint(0, len(self._stages)), (self._in_event_time(self._stage_options()), False)
            )
        # The options of a step that deals a source's records out before a `with_time` or a `take`.
        self._dealers = [
            self._options() | {"instances": random.choice([1, 2, 3])} if random.random() < 0.15 else None
            for _ in self._sources
        ]
        self._takes = [random.choice([None] * 25 + [0, 3, 10]) for _ in self._sources]
        # The size, the step and the options of windows on columns, which need a source without epochs.
        self._windows = [
            (*random.choice([(8, 8), (20, 20), (20, 6), (3, 5)]), self._options())
            if not edge and random.random() < 0.15
            else None
            for edge in self._edge_options
        ]
        stages = [f"windows on columns{self._windows}"] * any(self._windows)
        stages += [f"dealt{self._dealers}"] * any(self._dealers)
        stages += [f"take({count})" for count in self._takes if count is not None]
        stages += [stage.words + " (+ sink)" * tapped for stage, tapped in self._stages]
        sources = " and ".join(kind.__name__ for kind in self._kinds)
        self.words = " > ".join([f"{sources}{self._sources}{self._edge_options}", *stages, f"sink{self._sink}"])

    def realise(self, seed, between=lambda place, tset: tset):
        """A flow with input from `seed`, and a function of the finished `World`: the rows that each sink should get.

        `between` may add steps that pass all records on: before the first stage, at place 0, and after each stage.
        """
        random, flow = Random(f"input {seed}"), ice.Flow("sim", dimensions={"shade": 0})
        parts, inputs, late = [], [], {}
        drawn_sources = zip(
            self._kinds, self._sources, self._edge_options, self._dealers, self._takes, self._windows, strict=True
        )
        for kind, (reading, options), edge, dealer, taken, windows in drawn_sources:
            epochs = random.choice([[0], [0, 1], [0, 1, 2], [1, 4, 5]])
            count = random.choice([0, 1, 8, 8, 12, 12, 12, 20, 20, 40])
            drawn = sorted(
                Row(random.choice(epochs), 0, random.randrange(6), random.randrange(64)) for _ in range(count)
            )
            if "epoch" in edge:
                drawn = [row._replace(epoch=epoch) for epoch, row in enumerate(drawn[:12])]
            name, options = f"source-{len(parts) + 1}", {"epoch": lambda row: row[0]} | options | edge
            if windows:
                drawn, options = [row._replace(epoch=0) for row in drawn], options | {"epoch": None}
            source = flow.source(kind(map(tuple, drawn), **reading), name=name, **options)
            if "when_full" in edge:
                source.sink(Collect(), name=f"sent-by-{name}")
            source = self._after_each(source)
            if windows:
                size, step, window_options = windows
                timed = as_columns(source.map(lambda row: row[2:])).with_time("value", _LATENESS)
                timed.late.map(as_pair).sink(Collect(), name=f"late-in-{name}")
                sums = sums_in_windows(
                    timed, ice.Fixed(size) if size == step else ice.Sliding(size, step), **window_options
                )
                parts.append(sums.map(lambda row: (row["key"], row["value"] % 64)))
                drawn, late[f"late-in-{name}"] = _split_late(drawn, options["instances"])
                drawn = _summed_in_windows(drawn, size, step)
            elif "when_full" not in edge and options["instances"] == 1 and taken is not None:
                dealt = source.map(tuple, **dealer) if dealer else source
                parts.append(self._after_each(dealt.take(taken)).map(lambda row: row[2:]))
                drawn = [row._replace(epoch=0) for row in drawn[:taken]]
            elif dealer and "when_full" not in edge:
                parts.append(source.map(lambda row: row[2:], **dealer).with_time(itemgetter(1), _LATENESS))
                parts[-1].late.sink(Collect(), name=f"late-in-{name}")
                drawn, late[f"late-in-{name}"] = _split_late(drawn, options["instances"])
            else:
                parts.append(source.map(lambda row: row[2:]))
            inputs.append((name, drawn, edge.get("when_full")))
        tset = between(0, parts[0].merge(*parts[1:]))
        for number, (stage, tapped) in enumerate(self._stages):
            tset = between(number + 1, stage.build(tset))
            if tapped:
                tset.sink(Collect(), name=f"tap-{number}")
        tset.sink(Collect(**self._sink[0]), name="out", **self._sink[1])
        return flow, partial(self._expected, inputs, late)

    def _expected(self, inputs, late, world):
        rows = [row for source in inputs for row in _sent(world, *source)]
        expected = {sink: Counter(late_rows) for sink, late_rows in late.items()}
        for number, (stage, tapped) in enumerate(self._stages):
            rows = stage.reference(rows)
            if tapped:
                expected[f"tap-{number}"] = Counter(rows)
        return expected | {"out": Counter(rows)}

    def _options(self):
        choice = self._random.choice
        options = {
            "instances": choice([1] * 9 + [2] * 5 + [3]),
            "buffer_bytes": choice([None, None, None, None, 1, 1500, 20_000]),
            "prefetch": choice([None] * 7 + [False]),
            "retain": choice([None] * 20 + [True, 0.2]),
        }
        return {key: value for key, value in options.items() if value is not None}

    def _stage_options(self):
        return self._options()

    def _stage(self, depth, *, calm=False):
        """`depth` is the number of loops around it. A `calm` stage makes no value greater."""
        self._left -= 1
        kinds = [self._hold, self._hold, self._order, self._distinct, self._bulk, self._filter, self._shade]
        kinds += [self._confirm, self._calls]
        if not calm:
            kinds += [self._map, self._broadcast, self._reduce, self._coins, self._join, self._diamond]
            kinds += [self._aggregate] * 2
            kinds += [self._rounds] * (3 if depth < 2 else 0)
        kinds += [self._until_empty] * (2 if depth < 2 else 0)
        if not depth:
            kinds += [self._stateful, self._stateful, self._postpone, self._cycle]
        stage = self._random.choice(kinds)(depth, self._stage_options())
        return stage._replace(build=lambda tset: self._after_each(stage.build(tset)))

    def _link(self):
        link = self._random.choice(["partition", "keyed_partition", "default"])
        return Stage(link, lambda tset: tset if link == "default" else getattr(tset, link)())

    def _hold(self, depth, options):
        return chain(self._link(), Stage(f"hold{options}", lambda tset: tset.apply(Hold(), **options)))

    def _confirm(self, depth, options):
        return Stage(f"confirm{options}", lambda tset: tset.apply(Confirm(), **options))

    def _calls(self, depth, options):
        """Calls that overlap keep each instance's records in order."""
        options, checked = options | {"concurrency": self._random.choice([2, 20])}, self._random.random() < 0.5
        numbering = {"instances": options["instances"]}

        def build(tset):
            numbered = tset.apply(Stamp(), **numbering) if checked else tset
            called = numbered.map(after_a_while, **options)
            return called.apply(InOrder(), **numbering) if checked else called

        return Stage(f"calls{options}{' in order' * checked}", build)

    def _postpone(self, depth, options):
        return Stage(
            f"postpone{options}",
            lambda tset: tset.apply(Postpone(), **options),
            lambda rows: [row._replace(epoch=row.epoch + row.value % 2) for row in rows],
        )

    def _order(self, depth, options):
        second = self._options()
        link = self._link() if second["instances"] != options["instances"] else Stage("direct", ice.TSet.direct)
        stamp = Stage(f"stamp{options}", lambda tset: tset.apply(Stamp(), **options))
        return chain(stamp, link, Stage(f"in order{second}", lambda tset: tset.apply(InOrder(), **second)))

    def _distinct(self, depth, options):
        return Stage(f"distinct{options}", lambda tset: tset.distinct(**options), lambda rows: list(set(rows)))

    def _bulk(self, depth, options):
        size = self._random.choice([700, 6000, 30_000])

        def padding(value):
            return Random(value).randbytes(size if value % 4 == 0 else 10)

        def unpad(pair):
            assert pair[1][1] == padding(pair[1][0])
            return pair[0], pair[1][0]

        pad = Stage(f"pad({size})", lambda tset: tset.map(lambda pair: (pair[0], (pair[1], padding(pair[1])))))
        return chain(pad, self._link(), Stage(f"unpad{options}", lambda tset: tset.map(unpad, **options)))

    def _filter(self, depth, options):
        return Stage(
            "filter",
            lambda tset: tset.filter(lambda pair: pair[1] % 5),
            lambda rows: [row for row in rows if row.value % 5],
        )

    def _shade(self, depth, options, shades=2):
        return Stage(
            f"shade({shades}){options}",
            lambda tset: tset.apply(Shade(shades), **options),
            lambda rows: [row._replace(shade=row.value % shades) for row in rows],
        )

    def _map(self, depth, options):
        async def scramble(pair):
            await asyncio.sleep(0.0005)
            return [(pair[1] % 6, (pair[0] + 7 * pair[1]) % 64)] * (pair[1] % 3)

        options = self._random.choice([options, {}])
        return Stage(
            f"async flat_map{options}",
            lambda tset: tset.flat_map(scramble, **options),
            lambda rows: [Row(e, s, v % 6, (k + 7 * v) % 64) for e, s, k, v in rows for _ in range(v % 3)],
        )

    def _broadcast(self, depth, options):
        options = options | {"instances": 2 if depth else self._random.choice([2, 3])}
        return Stage(
            f"broadcast{options}",
            lambda tset: tset.broadcast().map_batch(list, **options),
            lambda rows: rows * options["instances"],
        )

    def _reduce(self, depth, options):
        fn = self._random.choice([add, add, slow_add])
        return Stage(f"reduce({fn.__name__}){options}", lambda tset: tset.keyed_reduce(fn, **options), summed)

    def _aggregate(self, depth, options):
        making = self._random.choice([{}, self._options()])  # with options, the columns cross an edge as they are
        return Stage(
            f"columns{making} > aggregate{options}",
            lambda tset: sums_by_key(as_columns(tset).filter(pc.field("key") >= 0, **making), **options),
            summed,
        )

    def _stateful(self, depth, options):
        def reference(rows):
            seen, made = Counter(), []
            for row in sorted(rows):
                seen[row.key] += 1
                made += [row, row._replace(value=seen[row.key])]
            return made

        def build(tset):
            return tset.stateful(lambda seen, value: (seen + 1, [value, seen + 1]), 0, **options)

        shaded = any("shade" in stage.words for stage, _ in self._stages)  # shades of one epoch come in any order
        return chain(*[self._shade(depth, {}, 1)] * shaded, Stage(f"stateful{options}", build, reference))

    def _in_event_time(self, options):
        """Times disagree with the order of the epochs, unless the step takes its records as they arrive."""
        name, second = self._random.choice(list(STEPS)), self._options()
        step, span = STEPS[name], 500

        def time_of(epoch, value):
            return epoch * epoch * span // 4 if step.takes_arrival_order else value * 32 + epoch

        def build(tset):
            timed = tset.apply(Date(time_of), **second).with_time(itemgetter(1), math.inf)
            results = step.build(self._after_each(timed), span, options)
            return self._after_each(results).map(lambda pair: (pair[0], _digest(pair[1])))

        def reference(rows):
            events = [Event(row.epoch, row.key, time_of(row.epoch, row.value)) for row in rows]
            return [Row(epoch, 0, key, _digest(result)) for epoch, key, result in step.reference(events, span)]

        return Stage(f"date{second} > {name}{options}", build, reference)

    def _coins(self, depth, options):
        """A random number goes two ways, and cancels out only if both saw the same throw."""
        second = self._options()

        def build(tset):
            thrown = tset.map(lambda pair: (*pair, self._coin.getrandbits(self._coin.choice([4, 30]))))
            plus = thrown.map(lambda row: (row[0], row[1] + row[2]), **second)
            return plus.merge(thrown.map(lambda row: (row[0], -row[2]))).keyed_reduce(add, **options)

        return Stage(f"coins{second}{options}", build, summed)

    def _join(self, depth, options):
        def build(tset):
            joined = tset.join(tset.keyed_reduce(add, instances=1), **options)
            return joined.map(lambda pair: (pair[0], sum(pair[1]) % 64))

        def reference(rows):
            sums = totals(rows)
            return [row._replace(value=(row.value + sums[row[:3]]) % 64) for row in rows]

        return Stage(f"join with own sums{options}", build, reference)

    def _diamond(self, depth, options):
        side, options = self._stage(max(depth, 1) + 1), self._random.choice([options, {}])
        return Stage(
            f"merge with ({side.words}){options}",
            lambda tset: tset.merge(side.build(tset), **options),
            lambda rows: rows + side.reference(rows),
        )

    def _rounds(self, depth, options):
        rounds, inner = self._random.choice([1, 2, 2, 3]), self._stage(depth + 1)
        entering = self._random.choice([None, None, None, "merge", "join"])

        def build(start):
            def body(loop, tset):
                if entering == "merge":
                    tset = tset.merge(loop.enter(start.filter(lambda pair: pair[0] == 0)))
                elif entering == "join":
                    tset = tset.join(loop.enter(start.keyed_reduce(add, instances=1)))
                    tset = tset.map(lambda pair: (pair[0], sum(pair[1]) % 64))
                return inner.build(tset)

            return start.iterate(body, rounds, **options)

        def reference(start):
            rows, sums = start, totals(start)
            for _ in range(rounds):
                if entering == "merge":
                    running = {row.epoch for row in rows}
                    rows = rows + [row for row in start if row.key == 0 and row.epoch in running]
                elif entering == "join":
                    rows = [r._replace(value=(r.value + sums[r[:3]]) % 64) for r in rows if r[:3] in sums]
                rows = inner.reference(rows)
            return rows

        return Stage(f"{rounds} rounds{options} of (enter: {entering} > {inner.words})", build, reference)

    def _until_empty(self, depth, options):
        inner = self._stage(depth + 1, calm=True)
        nested = "until empty" in inner.words

        def body(loop, tset):
            out = inner.build(tset)
            return (tset if nested else out).filter(lambda pair: pair[1]).map(lambda p: (p[0], p[1] // 8)), out

        def reference(rows):
            made = []
            while rows:
                out = inner.reference(rows)
                made, rows = made + out, shrunk(rows if nested else out)
            return made

        return Stage(f"until empty{options} ({inner.words})", lambda tset: tset.iterate(body, **options), reference)

    def _cycle(self, depth, options):
        """A loop that is wired by hand."""
        inner = self._random.choice([Stage("nothing", lambda tset: tset), self._hold(depth, self._options())])

        def build(tset):
            flow = tset._flow
            head = flow.actor(Shrink(), **options)
            flow.connect(tset, head)
            flow.connect(inner.build(flow.output(f"{head}.again")), head, link="keyed_partition", feedback=True)
            return flow.output(f"{head}.out")

        def reference(rows):
            return rows + reference(shrunk(rows)) if rows else []

        return Stage(f"cycle{options} through ({inner.words})", build, reference)
