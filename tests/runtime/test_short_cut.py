"""Batches that go round a loop in memory give the same results as those that take the feedback edge."""

import operator
from random import Random

import pytest

import iceflow as ice
from tests.sim.world import Collect, Listed, World, draw_setting, run_through_faults


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("iceflow.runtime.output.expander._TURN_RESULTS", 40)


def with_another(numbers):
    numbers.append(len(numbers))
    return numbers


@pytest.mark.parametrize("seed", range(6))
def test_each_round_has_all_its_records_and_none_is_complete_early(seed):
    def body(loop, lists):
        longer = lists.flat_map(lambda numbers: [numbers] * (2 if len(numbers) == 3 else 1)).map(with_another)
        return longer, longer.map(lambda numbers: (len(numbers), 1)).keyed_reduce(operator.add)

    flow = ice.Flow("rounds")
    flow.source(Listed([[] for _ in range(30)], batch=7)).iterate(body, rounds=11).sink(Collect(), name="out")
    rows = run_through_faults(World(flow, seed, **draw_setting(Random(seed))))["out"]
    assert sorted(row for _, row in rows) == [(length, 30 if length < 4 else 60) for length in range(1, 12)]


def test_only_every_eighth_round_takes_the_edge(monkeypatch):
    monkeypatch.setattr("iceflow.runtime.output.expander._TURN_RESULTS", 10**6)
    flow = ice.Flow("rounds")
    numbers = flow.source(Listed(list(range(10)), batch=10))
    numbers.iterate(lambda _, some: some.map(lambda n: n + 1), rounds=20, name="head").sink(Collect(), name="out")
    world = World(flow)
    assert sorted(number for _, number in world.finish()["out"]) == list(range(20, 30))
    assert world.host_of("head/1").node.instances[world.instances("head")[0]].checkpoint.records_in == 3 * 10


@pytest.mark.parametrize("seed", range(8))
def test_records_keep_their_order(seed, monkeypatch):
    monkeypatch.setattr("iceflow.runtime.output.expander._TURN_RESULTS", (40, 10**6)[seed % 2])
    monkeypatch.setattr("iceflow.runtime.output.short_cut._MOST_BYTES", (600, 10**6)[seed // 4])
    flow = ice.Flow("rounds")
    numbers = flow.source(Listed(list(range(50)), batch=9, pause=0.01))
    twice = numbers.iterate(lambda _, some: some.flat_map(lambda n: [2 * n, 2 * n + 1]), rounds=4)
    twice.sink(Collect(), name="out")
    rows = run_through_faults(World(flow, seed, **draw_setting(Random(seed))))["out"]
    assert [number for _, number in rows] == list(range(50 * 16))
