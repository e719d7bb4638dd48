"""Taking a snapshot of a run that is under way, and beginning a new run from it."""

from random import Random

import pytest
from msgspec.structs import replace

import iceflow as ice
from iceflow.model.errors import ConfigError
from tests.cluster.changing.runs import ANY, WITH_STEP, Run
from tests.sim.changing import breaks, operations
from tests.sim.changing.versions import same
from tests.sim.changing.world import ChangingWorld, MemorySnapshot
from tests.sim.flows.sources import Replayable
from tests.sim.world import Collect, Listed, Violation


@pytest.mark.parametrize(("nodes", "enrolled"), [(1, True), (3, False), ({"n1": ANY, "n2": ANY}, False)])
def test_a_run_that_was_rescaled_drained_and_upgraded_is_restored_on_other_nodes(nodes, enrolled):
    run = Run(keys=True, forwarders=2)
    assert operations.ask(run.world, "scale", "b", 4)
    run.upgrade_graph(WITH_STEP)
    assert operations.ask(run.world, "scale", "b", 1) and operations.ask(run.world, "drain", "n2")
    run.versions.feed(1 / 3)
    snapshot = operations.take_snapshot(run.world)
    run.finish()
    run.restore(snapshot, nodes, WITH_STEP, enrolled=enrolled)
    operations.settle(run.world)
    assert operations.ask(run.world, "scale", "b", 3) or run.world.ended()
    run.finish()


def two_futures(kind, *, check):
    """Return what a restored run's sink holds, when the input after the snapshot is not what the abandoned run had."""
    source, sink = Replayable(endless=True), Collect()

    def build():
        flow = ice.Flow("futures")
        padded = flow.source(source, name="read").map(lambda word: (word, Random(word).randbytes(20_000)))
        padded.map(lambda pair: pair[0], name="unpad", prefetch=False).sink(sink, name="out")
        return flow

    nodes = {"n1": ["read"], "n2": ["unpad", "out"]}
    source.append("past")
    old = ChangingWorld(build(), nodes=nodes, forwarders=[kind] * 2)
    old.run_until(lambda: sink.records)
    snapshot = operations.take_snapshot(old)
    source.append("abandoned")
    old.run_until(lambda: len(sink.records) == 2)
    for name in nodes:
        old.switch_off(name)
    old.run(5)
    source.records[1] = "restored"
    source.end()
    if not check:
        old.contents.clear()
    new = ChangingWorld(build(), 1, nodes=nodes, restore=snapshot, after=old)
    new.finish()
    return sink.records


@pytest.mark.parametrize("kind", ["iceflow", "nfd", "ndnd"])
def test_a_restored_run_takes_nothing_from_the_caches_that_the_abandoned_one_has_filled(kind):
    assert two_futures(kind, check=True) == ["past", "restored"]


def test_those_caches_would_answer_a_restored_run_that_kept_its_id(monkeypatch):
    breaks.restore_with_the_same_run_id(monkeypatch)
    with pytest.raises(Violation, match="seen before it was committed: unpad/1 has taken entry"):
        two_futures("iceflow", check=False)


def snapshot_during_a_slow_flush():
    source, sink, flow = Listed(endless=True), Collect(), ice.Flow("slow")
    flow.source(source, name="read").map(same, name="pass").sink(sink, name="out")
    world = ChangingWorld(flow, nodes=1, commit_seconds=0.001)
    world.run(0.5)
    flushes = iter([10.0])
    world.commit_duration = lambda instance: next(flushes, 0.0) if instance == ("pass", 1) else 0.0
    source.append(1)
    world.run(0.5)
    return operations.take_snapshot(world)


def test_a_snapshot_holds_no_commit_that_a_power_cut_could_take_back(monkeypatch):
    assert snapshot_during_a_slow_flush().outcome == [None]
    breaks.serve_a_snapshot_before_its_commits_are_released(monkeypatch)
    with pytest.raises(Violation, match="which is not durable"):
        snapshot_during_a_slow_flush()


def test_a_snapshot_waits_for_the_first_commit_of_each_instance():
    """One that is restored without a commit could make one, acknowledge its source, be killed, and begin anew."""
    flow = ice.Flow("early")
    flow.source(Listed(endless=True), name="read", start="ready").sink(Collect(), name="out")
    world = ChangingWorld(flow, nodes=1, commit_seconds=0.001)
    world.commit_duration = lambda instance: 1.0 if instance == ("out", 1) and world.clock.now() < 1 else 0.0
    assert set(operations.take_snapshot(world).stores()) == {("read", 1), ("out", 1)}


def test_a_snapshot_fails_when_a_node_restarts_and_the_flow_is_unharmed():
    run = Run()
    assert operations.ask(run.world, "snapshot")
    run.world.restart("n2")
    snapshot = MemorySnapshot(run.world, run.world.sender)
    assert "node 'n2' has been restarted" in str(run.world.outcome_of(snapshot.outcome))
    run.finish()


def test_the_flow_goes_on_when_a_node_dies_while_the_others_hold_their_releases():
    source, sink, flow = Listed(endless=True), Collect(), ice.Flow("held")
    flow.source(source, name="read").sink(sink, name="out")
    flow.source(Listed(endless=True), name="other").sink(Collect(), name="elsewhere")
    world = ChangingWorld(flow, nodes={"n1": ["read", "out"], "n2": ["other", "elsewhere"]})
    world.request("snapshot", "")
    world.run_until(lambda: world.plan.is_pinning)
    world.switch_off("n2")
    source.append(1)
    world.run(1)
    assert sink.records == []
    world.run(5)
    assert sink.records == [1] and world.plan.snapshot is None


def test_a_node_without_the_snapshot_refuses_an_instance_that_has_yet_to_be_restored():
    run = Run()
    run.restore(operations.take_snapshot(run.world), start=False)
    host = run.world.hosts["n2"]
    settings = host.settings
    host.settings = replace(settings, restore=None)
    run.world.refusals = refusals = []
    for name in run.world.hosts:
        run.world.start(name)
    run.world.run_until(lambda: refusals and not host.up)
    assert isinstance(refusals[0][2], ConfigError) and "start it with --restore" in str(refusals[0][2])
    host.settings = settings
    run.world.switch_on("n2")
    run.finish()


def snapshot_of_a_consumer_that_is_pinned_late():
    flow = ice.Flow("torn")
    flow.source(Listed(range(100), batch=1, pause=0.01), name="read").sink(Collect(), name="out")
    world = ChangingWorld(flow, nodes={"n1": ["read"], "n2": ["out"]})
    world.run(0.1)
    world.lag = lambda node: 0.1 if node == "n2" else 0
    return operations.take_snapshot(world)


def test_no_node_releases_a_commit_until_all_have_pinned_their_stores(monkeypatch):
    assert snapshot_of_a_consumer_that_is_pinned_late().outcome == [None]
    breaks.pin_without_holding_releases(monkeypatch)
    with pytest.raises(Violation, match="torn snapshot"):
        snapshot_of_a_consumer_that_is_pinned_late()
