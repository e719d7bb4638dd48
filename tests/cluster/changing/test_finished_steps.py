"""Upgrading the graph of a run in which some instances have finished and others have not."""

import pytest

import iceflow as ice
from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.plan.operations import Edition, KeptStep, StepAtRest
from iceflow.cluster.upgrading.starting import UpgradeRequest
from iceflow.cluster.upgrading.stores import carry_store_over
from iceflow.model.errors import ConfigError
from iceflow.model.graph import InstanceId, StateTraits
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import MemoryStore, WriteBatch
from iceflow.stream.producing.layout import PUBLIC
from iceflow.stream.producing.writer import LogEnd, SavedWriter
from tests.sim.changing import operations
from tests.sim.changing.versions import same
from tests.sim.changing.world import ChangingWorld
from tests.sim.world import Collect, Listed


class FirstSplitEnds(Listed):
    def read(self):
        records = super().read()
        return None if records == [] and self._index == 0 else records


def upgraded(build, is_ready):
    """Return a world that has run `build(False)` until `is_ready(world)`, and then been upgraded to `build(True)`."""
    world = ChangingWorld(build(False), nodes=2)
    world.run_until(lambda: is_ready(world))
    operations.stop(world)
    world.launch_run(world.watched(build(True).compile()), UpgradeRequest())
    operations.settle(world)
    assert world.plan.edition_number == 1
    return world


def has_finished(world, text):
    (instance,) = world.instances(text)
    running = (host.node.instances.get(instance) for host in world.hosts.values())
    return any(found and found.checkpoint.finished for found in running)


def with_a_finished_loop():
    """Return a live source, a sink, and an upgraded world. In its loop, a step without state has begun anew."""
    live, sink = Listed([10], endless=True), Collect()

    def count_down(loop, numbers):
        passed = numbers.distinct(name="once").map(same, name="inside", instances=2)
        return passed.filter(bool).map(lambda n: n - 1), passed

    def build(is_new):
        flow = ice.Flow("loop")
        looped = flow.source(Listed([2]), name="numbers").iterate(count_down, name="rounds")
        records = flow.source(live, lambda n: n // 10, name="live")
        merged = looped.merge(records.map(same, name="added") if is_new else records)
        merged.reduce(max, name="greatest").sink(sink, name="out")
        return flow

    return live, sink, upgraded(build, lambda world: sink.records and has_finished(world, "once/1"))


def test_a_loop_that_has_finished_holds_no_epoch_of_the_upgraded_flow_open():
    live, sink, world = with_a_finished_loop()
    live.append(20)
    world.run_until(lambda: sink.records == [2, 10])
    live.end()
    world.finish()
    assert sink.records == [2, 10, 20]


def test_a_member_of_a_finished_loop_does_not_miss_the_progress_that_it_has_no_use_for():
    live, sink, world = with_a_finished_loop()
    for name in world.hosts:
        world.run(1)
        world.restart(name)
    world.run(20)
    live.end()
    world.finish()
    assert sink.records == [2, 10]


def half_finished(change):
    """Return the source and the sink, and `build` for a flow in which the first of two instances of each ends."""
    source, sink = FirstSplitEnds([0, 1], endless=True, batch=1), Collect()

    def build(is_new):
        flow = ice.Flow("half")
        records = flow.source(source, name="read", instances=2)
        (change(records) if is_new else records).sink(sink, name="out", instances=2)
        return flow

    return source, sink, build


@pytest.mark.parametrize("change", [ice.TSet.partition, lambda records: records.map(same, name="added", instances=3)])
def test_an_upgrade_that_would_deal_records_to_a_finished_instance_is_refused(change):
    *_, build = half_finished(change)
    with pytest.raises(
        ConfigError, match="'out' has an instance that has finished, which would lose the records dealt"
    ):
        upgraded(build, lambda world: has_finished(world, "out/1"))


def test_a_step_can_be_added_before_a_finished_instance_if_the_links_stay_direct():
    source, sink, build = half_finished(lambda records: records.map(same, name="added", instances=2))
    world = upgraded(build, lambda world: has_finished(world, "out/1"))
    source.append(*range(2, 40))
    source.end()
    world.finish()
    assert sorted(sink.records) == [0, *range(1, 40, 2)]


def test_a_renamed_step_numbers_on_from_its_edition_even_if_it_commits_nothing_in_that():
    store, writes = MemoryStore(), WriteBatch()
    Checkpoint(frontier=None, writer=SavedWriter({"out": (1, 7)}, {PUBLIC: LogEnd(7)})).save(writes)
    store.commit(writes)
    for number, stored_name in [(1, "map-2"), (2, "map-4")]:
        kept = {"map-4": KeptStep(stored_name, StepAtRest(0, 0, True, None), {})}
        edition = Edition(number, b"", GraphOutline({"map-4": 1}, []), kept, ())
        carry_store_over(store, InstanceId("map-4", 1), edition, StateTraits())
        assert Checkpoint.load(store).writer == SavedWriter({}, {PUBLIC: LogEnd(2**40)})
