"""Sources' epochs, what a source does when there is no room, and callbacks that are slow or fail."""

import asyncio
from operator import add

import pytest

import iceflow as ice
from iceflow.model.graph import InstanceId
from tests.sim.world import Collect, Listed, World

APART = {"a": ["read"], "b": ["count", "write"]}


def counting(source, **options):
    flow = ice.Flow("count")
    ones = flow.source(source, name="read", **options).map(lambda _: ("n", 1))
    ones.keyed_reduce(add, name="count").sink(Collect(), name="write")
    return flow


def counts(world):
    return [(tag.epoch, count) for tag, (_, count) in world.results["write"]]


def test_an_endless_source_closes_an_epoch_each_second_even_while_it_is_idle():
    source = Listed([1, 2], endless=True)
    world = World(counting(source, epoch=1), nodes=APART)
    world.run(0.9)
    assert counts(world) == []
    world.run(2.6)
    assert counts(world) == [(0, 2)]
    source.records += [3, 4, 5]
    world.run(0.6)
    assert counts(world) == [(0, 2), (3, 3)]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("step", [-1000, 1000])
def test_timed_epochs_keep_closing_and_never_fall_when_the_wall_clock_steps(step, restart):
    source = Listed([], endless=True)
    world = World(counting(source, epoch=0.5), nodes=APART)
    for second in range(8):
        if second == 3:
            world.step_wall("a", step)
            if restart:
                world.restart("a")
        source.records.append(second)
        world.run(1)
        assert sum(count for _, count in counts(world)) == second + 1
    assert counts(world) == sorted(counts(world))


def test_an_epoch_function_that_falls_fails_the_flow():
    world = World(counting(Listed([2, 1]), epoch=int), nodes=APART)
    with pytest.raises(ice.FlowError, match=r"actor 'read'.*`epoch` gave 1 after 2"):
        world.finish()


def test_a_source_that_drops_keeps_reading_and_counts_all_that_it_drops_through_a_crash():
    source, sink, flow = Listed(range(2000), batch=20, pause=0.02), Collect(), ice.Flow("drop")
    flow.source(source, when_full="drop", name="read", buffer_bytes=5000).sink(sink, name="write")
    world = World(flow, nodes={"a": ["read"], "b": ["write"]})
    world.run(0.3)
    world.restart("b", down=1)
    world.run(0.5)
    world.restart("a")
    world.finish()
    dropped = world.hosts["a"].node.instances[InstanceId("read", 1)].status()["counters"]["dropped"]
    assert dropped > 200 and dropped + len(sink.records) == 2000
    assert sink.records == sorted(set(sink.records)) and sink.records[-1] == 1999


def test_a_callback_that_takes_thirty_seconds_loses_nothing_and_holds_up_no_neighbour():
    async def slow(number):
        await asyncio.sleep(30 if number == 0 else 0)
        return number

    quick, flow = Collect(), ice.Flow("slow")
    numbers = flow.source(Listed(range(50), pause=0.1), name="read")
    numbers.map(slow, name="slow").sink(Collect(), name="write")
    numbers.map(abs, name="quick").sink(quick, name="beside")
    world = World(flow, nodes={"a": ["read", "write", "beside"], "b": ["slow", "quick"]})
    world.run(5)
    assert quick.records == list(range(50)) and world.results["write"] == []
    assert [number for _, number in world.finish()["write"]] == list(range(50))


def test_an_exception_fails_the_flow_on_every_node_and_nothing_of_its_turn_is_seen():
    flow = ice.Flow("fail")
    numbers = flow.source(Listed([4, 2, 1, 0], batch=2, pause=0.1), name="read")
    numbers.map(lambda n: 4 // n, name="divide").sink(Collect(), name="write")
    world = World(flow, nodes={"a": ["read", "write"], "b": ["divide"]})
    with pytest.raises(ice.FlowError, match=r"'divide'.*ZeroDivisionError"):
        world.finish()
    world.run(2)
    assert "ZeroDivisionError" in str(world.hosts["a"].node.ending())
    assert [number for _, number in world.results["write"]] == [1, 2]
