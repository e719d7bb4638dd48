"""The keyed steps and those with side inputs send their results a portion at a time, and stay exactly-once."""

import math
from collections import Counter

import pytest

import iceflow as ice
from iceflow.operators import basic
from iceflow.runtime.callbacks.context import RunningContext
from tests.operators.stream_rig import CASES, by_key, epoch_of, run_streams, stream, time_of
from tests.runtime.test_streamed_output import counted, tiny_turns  # noqa: F401
from tests.sim.world import Collect, Listed, World, simulate


@pytest.fixture(autouse=True)
def portions(monkeypatch, tiny_turns):  # noqa: F811
    """Make the portions tiny, and return the size of each that an actor named "step" sends."""
    sizes, send_batch = [], RunningContext.send_batch

    def counting(context, port, batch):
        sizes.extend([len(batch)] if context.name == "step" else [])
        send_batch(context, port, batch)

    monkeypatch.setattr(RunningContext, "send_batch", counting)
    monkeypatch.setattr(basic.Operator, "most_results", 2)
    monkeypatch.setattr(basic, "_LARGEST_PORTION", 5)
    return sizes


def outer_join(left, right, within):
    def are_partners(a, b):
        return a[0] == b[0] and abs(time_of(a) - time_of(b)) <= within

    results = [(a[0], (a[1], b[1])) for a in left for b in right if are_partners(a, b)]
    results += [(a[0], (a[1], None)) for a in left if not any(are_partners(a, b) for b in right)]
    return results + [(b[0], (None, b[1])) for b in right if not any(are_partners(a, b) for a in left)]


def sides(seed):
    """Two keys are hot, and the others are on one side only."""
    streams = {side: stream(seed, 70, keys=6, side=side) for side in "ab"}
    return [[(key if key < 2 else f"{side}{key}", value) for key, value in streams[side]] for side in streams]


@pytest.mark.parametrize("within", [None, 9, math.inf])
@pytest.mark.parametrize(("seed", "instances"), CASES)
def test_a_join_sends_each_match_and_each_unmatched_value_once(portions, within, seed, instances):
    def build(a, b):
        return a.join(b, how="outer", within=within, name="step", instances=instances)

    run = run_streams(build, sides(seed), seed, epoch=epoch_of if within else lambda _: 0)
    assert Counter(run.records) == Counter(outer_join(*sides(seed), within or math.inf))
    assert within == 9 or max(portions) <= 5  # timers have portions of their own


@pytest.mark.parametrize("seed", range(2))
def test_unmatched_values_hold_their_windows_open(seed):
    def build():
        flow = ice.Flow("open")
        left, right = (
            flow.source(Listed(pairs, batch=20), epoch=lambda pair: pair[1] // 100).with_time(lambda p: p[1], 0)
            for pairs in ([(n % 7, n) for n in range(200)], [(9, 0), (9, 199)])
        )
        ones = left.join(right, how="left").map(lambda _: (None, 1))
        ones.window(ice.Fixed(50)).reduce(int.__add__).sink(Collect(), name="out")
        return flow

    assert [count for _, (_, count) in simulate(build, seed)["out"]] == [50] * 4


@pytest.mark.parametrize("seed", range(2))
def test_a_join_with_a_constant_side_finishes_each_round(portions, seed):
    def build():
        flow = ice.Flow("rounds")
        constant = flow.source(Listed([(0, n) for n in range(12)]))

        def body(loop, pairs):
            products = pairs.join(loop.enter(constant), name="step").map(
                lambda match: (match[1][1] % 3, math.prod(match[1]))
            )
            return products.keyed_reduce(int.__add__).map(lambda pair: (0, pair[1]))

        flow.source(Listed([(0, 1), (0, 2)])).iterate(body, rounds=3).sink(Collect(), name="out")
        return flow

    assert sum(value for _, (_, value) in simulate(build, seed)["out"]) == 3 * 66**3
    assert max(portions) <= 5


def numbered(count, value):
    return count + 1, [(count, value, copy) for copy in range(4)]


def numbered_in_context(ctx, value):
    ctx.state, outputs = numbered(ctx.state, value)
    return outputs


KEYED = {
    "stateful": lambda pairs, **options: pairs.stateful(numbered, 0, **options),
    "stateful with a ttl": lambda pairs, **options: pairs.stateful(numbered, 0, ttl=1000, **options),
    "process": lambda pairs, **options: pairs.process(numbered_in_context, initial=0, **options),
}


@pytest.mark.parametrize("way", KEYED)
@pytest.mark.parametrize(("seed", "instances", "lateness"), [(0, 1, None), (1, 3, None), (2, 3, 8)])
def test_each_value_of_a_key_is_taken_once_and_in_order(portions, way, seed, instances, lateness):
    def build(pairs):
        return KEYED[way](pairs, name="step", instances=instances)

    records = stream(seed, 80, keys=4)
    run = run_streams(build, [records], seed, lateness=lateness, epoch=epoch_of)
    in_order = sorted(records, key=time_of) if way == "process" and lateness else records
    wanted = {key: [o for at in enumerate(some) for o in numbered(*at)[1]] for key, some in by_key(in_order).items()}
    found = by_key(run.records)
    if way == "process" and lateness:  # the sink takes the epochs in order, and those are not in order of time
        found = {key: sorted(outputs) for key, outputs in found.items()}
    assert found == wanted
    assert max(portions) <= 8


@pytest.mark.parametrize(("seed", "instances"), CASES[:2])
def test_timers_that_come_due_together_fire_a_few_at_a_time(portions, seed, instances):
    def build(pairs):
        set_timer = lambda ctx, value: ctx.set_timer(1000, value[1])  # noqa: E731
        return pairs.process(set_timer, lambda ctx, name: [name] * 4, name="step", instances=instances)

    records = stream(seed, 60)
    assert Counter(run_streams(build, [records], seed).records) == {(key, label): 4 for key, (_, label) in records}
    assert max(portions) <= 8


def generated(n, extra):
    yield from counted(n + sum(extra))


async def generated_async(n, extra):
    for pair in counted(n + sum(extra)):
        yield pair


@pytest.mark.parametrize("fn", [generated, generated_async, lambda n, extra: list(generated(n, extra))])
@pytest.mark.parametrize("is_cached", [True, False])
def test_a_flat_map_with_side_inputs_gives_each_result_once(portions, fn, is_cached):
    numbers = [5, 40, 0, 12, 1, 33, 10, 9]

    def build():
        flow = ice.Flow("sides")
        extra = flow.source(Listed([1, 2]), epoch=lambda n: n - 1)
        records = flow.source(Listed(numbers, batch=3), epoch=lambda n: numbers.index(n) // 4)
        inputs = {"extra": extra.cache() if is_cached else extra}
        records.flat_map(fn, inputs=inputs, name="step").sink(Collect(), name="out")
        return flow

    epochs = {n: at // 4 for at, n in enumerate(numbers)}
    wanted = [(epoch, pair) for n, epoch in epochs.items() for pair in counted(n + (3 if is_cached else epoch + 1))]
    assert Counter((tag.epoch, pair) for tag, pair in simulate(build, int(is_cached))["out"]) == Counter(wanted)
    assert max(portions) <= (50 if fn.__name__ == "<lambda>" else 14)


@pytest.mark.parametrize("kind", ["flat_map", "map_batch"])
def test_a_long_call_with_side_inputs_goes_on_after_a_crash(kind):
    flow, sink = ice.Flow("again"), Collect()
    extra = flow.source(Listed([1]), name="extra")
    records = flow.source(Listed([3000] if kind == "flat_map" else [300] * 10, batch=10), name="read")
    fn = generated if kind == "flat_map" else lambda numbers, extra: generated(sum(numbers), extra)
    getattr(records, kind)(fn, inputs={"extra": extra}, name="step", buffer_bytes=4000).sink(sink, name="out")
    world = World(flow, nodes={"a": ["extra", "read", "step"], "b": ["out"]})
    world.run_until(lambda: world.results.get("out"))
    assert len(world.results["out"]) < 2000
    world.restart("a")
    world.finish()
    assert sink.records == list(counted(3001))
