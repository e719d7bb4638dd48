"""The step option `replicas` reaches every actor that holds a part of the step's state, and no other."""

import operator

import pytest

import iceflow as ice
from iceflow.model.errors import GraphError
from iceflow.model.limits import MAX_REPLICAS
from iceflow.model.resuming.fingerprint import Fingerprint
from tests.sim.world import Collect, Listed, World

BAD_VALUES = [0, -1, MAX_REPLICAS + 1, 2.0, "2", True, [2]]


class Echo(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag)


def pairs(numbers):
    return numbers.map(lambda n: (n % 2, n))


def wide(numbers):
    return numbers.map(abs, instances=5, name="other")


def looped(numbers, **options):
    def body(loop, values):
        return pairs(values.merge(loop.enter(numbers))).keyed_reduce(operator.add).map(operator.itemgetter(1))

    return numbers.iterate(body, 2, **options)


def with_side_input(numbers, **options):
    return numbers.map(lambda n, total: n + total, inputs={"total": numbers.cache(sum, **options)}, name="other")


# Each step, and how many actors it is made of.
STEPS = {
    "map": (lambda ns, **o: ns.map(abs, **o), 1),
    "apply": (lambda ns, **o: ns.apply(Echo(), **o), 1),
    "keyed_reduce": (lambda ns, **o: pairs(ns).keyed_reduce(operator.add, **o), 1),
    "distinct": (lambda ns, **o: ns.distinct(key=abs, **o), 1),
    "window": (lambda ns, **o: pairs(ns.with_time(float)).window(ice.Fixed(10)).reduce(operator.add, **o), 1),
    "reduce": (lambda ns, **o: wide(ns).reduce(operator.add, **o), 2),
    "all_reduce": (lambda ns, **o: wide(ns).all_reduce(operator.add, **o), 3),
    "all_gather": (lambda ns, **o: wide(ns).all_gather(**o), 2),
    "take": (lambda ns, **o: wide(ns).take(3, **o), 2),
    "lookup": (lambda ns, **o: pairs(ns).lookup(pairs(wide(ns)), **o), 2),
    "with_time": (lambda ns, **o: wide(ns).with_time(float, lateness=1, **o), 2),
    "iterate": (looped, 3),
    "cache": (with_side_input, 3),
}


def graph_with(step, **options):
    flow = ice.Flow("copies")
    STEPS[step][0](flow.source(Listed(range(20)), name="in"), name="step", **options).sink(Collect(), name="out")
    return flow.compile().graph


def replicas_in(graph):
    return {name: spec.replicas for name, spec in graph.actors.items()}


@pytest.mark.parametrize("step", STEPS)
def test_all_the_actors_of_a_step_get_its_replicas(step):
    found = replicas_in(graph_with(step, replicas=3))
    assert [found.pop(name, None) for name in ("in", "other", "out")] == [None] * 3
    assert list(found.values()) == [3] * STEPS[step][1]


@pytest.mark.parametrize("step", STEPS)
def test_replicas_are_no_part_of_the_fingerprint(step):
    without = graph_with(step)
    assert set(replicas_in(without).values()) == {None}
    for n in (1, MAX_REPLICAS):
        assert Fingerprint.of(graph_with(step, replicas=n)) == Fingerprint.of(without)


@pytest.mark.parametrize("step", STEPS)
def test_a_refusal_names_the_step_and_not_one_of_its_helpers(step):
    with pytest.raises(GraphError, match="`replicas` of 'step'"):
        graph_with(step, replicas=0)


@pytest.mark.parametrize("value", BAD_VALUES)
def test_only_a_whole_number_within_the_limit_is_taken(value):
    with pytest.raises(GraphError, match="`replicas` of 'step' must be a whole number from 1 to 5"):
        graph_with("map", replicas=value)
    with pytest.raises(GraphError, match="`replicas` of 'summing' must be a whole number from 1 to 5"):
        ice.program(replicas=value)(summing)


def test_a_step_in_a_loop_keeps_its_own_replicas():
    def body(loop, values):
        inner = values.iterate(lambda loop, again: again.map(abs, name="deep"), 2, name="inner", replicas=2)
        return inner.map(abs, name="own", replicas=1).map(abs, name="plain")

    flow = ice.Flow("copies")
    flow.source(Listed([1]), name="in").iterate(body, 2, name="outer", replicas=3).sink(Collect(), name="out")
    expected = {"in": None, "outer": 3, "inner": 2, "deep": 2, "own": 1, "plain": 3, "out": None}
    assert replicas_in(flow.compile().graph) == expected


def test_the_loop_of_a_collection_gives_its_replicas_to_its_body():
    def body(loop, values):
        return values.concat(values.map(lambda n: n // 2)).distinct()

    flow = ice.Flow("copies")
    ice.Collection(flow.source(Listed([(8, 1)]))).iterate(body, replicas=2).changes().sink(Collect())
    specs = flow.compile().graph.actors.values()
    assert {(bool(spec.loops), spec.replicas) for spec in specs} == {(True, 2), (False, None)}


def test_the_runs_replicas_go_to_the_actors_that_have_none():
    flow = ice.Flow("copies")
    flow.source(Listed([1]), name="in", replicas=1).map(abs, name="map").sink(Collect(), name="out", replicas=4)
    program = flow.compile()
    assert replicas_in(program.with_replicas(2).graph) == {"in": 1, "map": 2, "out": 4}
    assert replicas_in(program.graph) == {"in": 1, "map": None, "out": 4}
    assert Fingerprint.of(program.with_replicas(2).graph) == Fingerprint.of(program.graph)


def summing(flow):
    flow.source(Listed(range(20))).reduce(operator.add, name="sum", replicas=2).collect()


def test_a_program_gives_its_replicas_to_its_workers():
    given, without = (ice.program(replicas=n)(summing).compile(2).graph for n in (3, None))
    assert (replicas_in(given), replicas_in(without)) == ({"worker": 3}, {"worker": None})
    assert Fingerprint.of(given) == Fingerprint.of(without)


def test_a_step_of_a_program_cannot_have_replicas_of_its_own():
    with pytest.raises(ice.FlowError, match=r"'sum' cannot have its own `replicas`.*@ice.program"):
        World(ice.program(summing).compile(2), nodes=2, check=False).finish()
