"""Collectives and side inputs, in simulation with faults, against plain Python."""

import operator
from collections import Counter

import numpy as np
import pytest

import iceflow as ice
from tests.sim.world import Collect, Listed, World, simulate

INPUTS = {
    "empty": [],
    "one": [(0, 5)],
    "even": [(n // 12, n) for n in range(36)],
    "skewed": [(0, 8 * n) for n in range(30)] + [(2, 1)],
}


def spread(flow, records, instances):
    """Numbers, each on the instance that owns it as a key; the skewed ones all have one key."""
    pairs = flow.source(Listed(records, batch=5), epoch=operator.itemgetter(0)).map(lambda r: (r[1] % 8, r[1]))
    return pairs.keyed_partition().map(operator.itemgetter(1), instances=instances)


def outcome(wire, seed=0, faults=True, **options):
    def build():
        flow = ice.Flow("test")
        wire(flow).sink(Collect(), name="out")
        return flow

    return sorted((tag.epoch, record) for tag, record in simulate(build, seed, faults=faults, **options)["out"])


@pytest.mark.parametrize("instances", [1, 2, 3, 8])
@pytest.mark.parametrize("shape", INPUTS)
def test_each_collective_equals_plain_python(shape, instances):
    def wire(flow):
        numbers = spread(flow, INPUTS[shape], instances)
        pairs = numbers.map(lambda n: (n % 3, n))
        results = {
            "reduce": numbers.reduce(operator.add),
            "all_reduce": numbers.all_reduce(max),
            "gather": numbers.gather().map(sorted),
            "all_gather": numbers.all_gather().map(sorted),
            "keyed_reduce": pairs.keyed_reduce(operator.add),
            "keyed_gather": pairs.keyed_gather().map(lambda group: (group[0], sorted(group[1]))),
        }
        first, *others = (tset.map(lambda record, name=name: (name, record)) for name, tset in results.items())
        return first.merge(*others)

    expected = []
    for epoch in {epoch for epoch, _ in INPUTS[shape]}:
        numbers = sorted(n for e, n in INPUTS[shape] if e == epoch)
        rows = [("reduce", sum(numbers)), ("gather", numbers)]
        rows += [("all_reduce", max(numbers)), ("all_gather", numbers)] * instances
        for key in {n % 3 for n in numbers}:
            group = [n for n in numbers if n % 3 == key]
            rows += [("keyed_reduce", (key, sum(group))), ("keyed_gather", (key, group))]
        expected += [(epoch, row) for row in rows]
    assert outcome(wire, instances, faults=instances < 8) == sorted(expected)


class Whose(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", [(self.context.instance, record) for record in records], tag)


def test_every_instance_has_every_part_once_after_an_all_gather_of_large_values_and_after_a_broadcast():
    def gathered(flow):
        parts = flow.source(Listed(range(8), batch=1), instances=8).map(lambda n: np.full(5_000_000, n, np.uint8))
        sums = parts.all_gather().map(lambda parts: sorted(int(part.sum()) for part in parts))
        return sums.apply(Whose(), instances=8)

    everything = [5_000_000 * n for n in range(8)]
    assert outcome(gathered, faults=False) == [(0, (instance, everything)) for instance in range(1, 9)]
    broadcast = outcome(lambda flow: flow.source(Listed("abc")).broadcast().apply(Whose(), instances=4))
    assert broadcast == [(0, (instance, letter)) for instance in range(1, 5) for letter in "abc"]


def test_a_reduction_combines_locally_goes_up_a_tree_and_publishes_its_result_once():
    flow = ice.Flow("test")
    numbers = flow.source(Listed(range(2000), batch=100), instances=20, name="numbers")
    numbers.map(lambda n: np.full(1000, n) * np.arange(1000)).all_reduce(np.add).sink(Collect(), name="out")
    world = World(flow, nodes=4)
    published = Counter()
    written = world.written

    def count_objects(host, instance, generation, disk, batch):
        published[instance] += sum(key[:1] == b"o" and bool(value) for _, key, value in batch.changes)
        return written(host, instance, generation, disk, batch)

    world.written = count_objects
    assert [int(total[1]) for _, total in world.finish()["out"]] == [sum(range(2000))] * 20
    instances = [instance for host in world.hosts.values() for instance in host.node.instances.values()]
    reducers = [instance for instance in instances if instance.id.actor.startswith("reduce")]
    assert sorted(Counter(instance.id.actor for instance in reducers).values()) == [1, 2, 5]
    assert max(instance.checkpoint.records_in for instance in reducers) <= 4
    assert [published[instance.id] for instance in reducers] == [1] * 8


def test_a_chain_of_stateless_steps_adds_no_actor_and_no_edge():
    def graph(maps):
        flow = ice.Flow("test")
        numbers = flow.source(Listed([]), instances=2)
        for _ in range(maps):
            numbers = numbers.map(abs).direct()
        numbers.map(abs).all_reduce(max).sink(Collect())
        return flow.compile().graph

    assert (len(graph(3).actors), len(graph(3).edges)) == (len(graph(0).actors), len(graph(0).edges))


def test_an_asynchronous_function_reduces_too():
    async def add(a, b):
        return a + b

    assert outcome(lambda flow: spread(flow, INPUTS["skewed"], 3).reduce(add)) == [(0, 8 * 435), (2, 1)]


@pytest.mark.parametrize("seed", range(3))
def test_a_cached_input_is_whole_for_every_record_of_every_epoch(seed):
    def wire(flow):
        names = flow.source(Listed([(0, "zero"), (1, "one"), (2, "two")], batch=1, pause=0.05), epoch=lambda r: r[0])
        inputs = {"names": names.map(tuple, instances=2).cache(as_=dict)}
        numbers = spread(flow, INPUTS["even"], 2).filter(lambda n, names: n % 12 in names, inputs=inputs)
        return numbers.flat_map(lambda n, names: [names[n % 12]], inputs=inputs, instances=3)

    assert outcome(wire, seed) == [(epoch, name) for epoch in range(3) for name in ("one", "two", "zero")]


@pytest.mark.parametrize("instances", [2, 3])
@pytest.mark.parametrize("cached", [False, True])
def test_the_copies_of_an_all_result_count_once_in_an_input(instances, cached):
    def wire(flow):
        numbers = spread(flow, INPUTS["even"], 3)
        totals = numbers.all_reduce(operator.add).map(operator.neg)
        inputs = {"totals": totals.cache() if cached else totals}
        return numbers.map_batch(
            lambda batch, totals: [sorted(totals)] * len(batch), inputs=inputs, instances=instances
        )

    totals = [-sum(range(12 * epoch, 12 * epoch + 12)) for epoch in range(3)]
    assert outcome(wire, instances) == [(e, sorted(totals) if cached else [totals[e]]) for e, _ in INPUTS["even"]]


@pytest.mark.parametrize("seed", range(3))
def test_in_a_loop_an_input_of_that_loop_is_its_rounds_and_a_cached_one_is_always_there(seed):
    async def shift(n, total, step):
        return n + total[0] + sum(step)

    def wire(flow):
        step = flow.source(Listed([1, 2], pause=0.05)).cache()

        def body(loop, numbers):
            return numbers.map(shift, inputs={"total": numbers.all_reduce(operator.add), "step": step})

        return flow.source(Listed([1, 2, 3])).map(int, instances=2).iterate(body, 3)

    numbers = [1, 2, 3]
    for _ in range(3):
        numbers = [n + sum(numbers) + 3 for n in numbers]
    assert outcome(wire, seed) == [(0, n) for n in numbers]


def test_an_endless_stream_flows_through_a_step_with_a_cached_input():
    flow = ice.Flow("test")
    factors, stream = flow.source(Listed([2, 5], pause=0.1)).cache(), Listed([1], endless=True)
    flow.source(stream).map(lambda n, factors: n * sum(factors), inputs={"factors": factors}).sink(
        Collect(), name="out"
    )
    world = World(flow)
    world.run_until(lambda: world.results["out"], 0.9)  # before its epoch has closed
    stream.records.append(3)
    stream.end()
    assert [record for _, record in world.finish()["out"]] == [7, 21]


def test_mistakes_are_refused_with_their_remedy():
    flow = ice.Flow("test")
    a, b = flow.source(Listed([])), flow.source(Listed([]))
    for mistake, remedy in [
        (lambda: a.iterate(lambda loop, x: x.map(abs, inputs={"b": b})), r"loop\.enter.*cache\(\)"),
        (lambda: a.iterate(lambda loop, x: x.cache()), "same loop can be an input"),
        (lambda: a.iterate(lambda loop, x: x.collect()), "return the TSet from the body"),
        (lambda: a.map(abs, inputs={"b": [1, 2]}), "takes a TSet, not list"),
        (lambda: a.map(abs, inputs=[b]), "keyword arguments"),
        (lambda: a.broadcast().reduce(max), r"remove the broadcast\(\)"),
        (lambda: a.reduce(3), "takes a function"),
        (lambda: a.keyed_gather(memory_bytes="plenty"), "`memory_bytes`"),
    ]:
        with pytest.raises(ice.GraphError, match=remedy):
            mistake()


def seen_as_input(flow, side):
    return flow.source(Listed([0])).map(lambda _, side: side, inputs={"side": side})


@pytest.mark.parametrize("seed", range(2))
def test_an_all_result_that_goes_round_a_loop_counts_once_as_its_input(seed):
    def wire(flow):
        points = flow.source(Listed([1, 2, 3, 4]), instances=2)

        def body(loop, centers):
            pulled = loop.enter(points).map(lambda p, centers: p + sum(centers), inputs={"centers": centers.map(abs)})
            return pulled.all_reduce(max)

        return seen_as_input(flow, points.all_reduce(min).iterate(body, 3))

    assert outcome(wire, seed) == [(0, [1 + 3 * 4])]


def test_every_instance_keeps_its_copy_in_a_loop_whose_tset_is_no_input():
    def wire(flow):
        models = flow.source(Listed([1, 3]), instances=2)
        return models.iterate(lambda loop, ms: ms.map(lambda m: m + 1).all_reduce(operator.add).map(lambda m: m / 2), 3)

    assert outcome(wire, faults=False) == [(0, 5.0)] * 2


@pytest.mark.parametrize("cached", [False, True])
def test_an_entered_input_counts_copies_once_and_keeps_its_cached_form(cached):
    def wire(flow):
        total = flow.source(Listed([1, 2]), instances=2).all_reduce(operator.add)
        total = total.cache(as_=tuple) if cached else total

        def body(loop, records):
            return records.map(lambda _, total: total, inputs={"total": loop.enter(total)})

        return flow.source(Listed([0])).iterate(body, 2)

    assert outcome(wire, faults=False) == [(0, (3,) if cached else [3])]


def test_all_results_and_caches_take_the_options_of_a_step():
    def wire(flow):
        numbers, elastic = flow.source(Listed([1, 2]), instances=2), {"min": 2, "max": 3}
        total = numbers.all_reduce(operator.add, instances=elastic).cache(name="total", instances=elastic)
        size = numbers.all_gather(instances=elastic).map(len)
        return seen_as_input(flow, total).merge(seen_as_input(flow, size))

    assert outcome(wire, faults=False) == [(0, [2]), (0, [3])]


def test_an_asynchronous_function_may_yield():
    async def twice(n, step):
        yield n
        yield n + step[0]

    async def negated(batch):
        for n in batch:
            yield -n

    def wire(flow):
        step = flow.source(Listed([10])).cache()
        return flow.source(Listed([1])).flat_map(twice, inputs={"step": step}).map_batch(negated)

    assert outcome(wire, faults=False) == [(0, -11), (0, -1)]


@pytest.mark.parametrize("result", [None, (1, 2), (1, [], 3)])
def test_a_stateful_function_that_returns_the_wrong_shape_is_told_the_right_one(result):
    with pytest.raises(ice.FlowError, match=r"must return \(state, outputs\)"):
        outcome(lambda flow: flow.source(Listed([("k", 1)])).stateful(lambda state, value: result), faults=False)
