"""Stopping a run, and going on with the same graph or another."""

import pytest

import iceflow as ice
from iceflow.cluster.upgrading.starting import UpgradeRequest
from iceflow.net.security.signing import Insecure
from iceflow.stream.consuming.observer import Observer
from tests.cluster.changing.runs import ANY, SPARE, WITH_BRANCH, WITH_STEP, Run
from tests.sim.changing import breaks, operations
from tests.sim.changing.versions import same
from tests.sim.changing.world import ChangingWorld
from tests.sim.world import Collect, Listed, Violation


def test_the_nodes_end_with_a_stop_and_the_run_goes_on_when_all_are_back():
    run = Run()
    world = run.world
    assert operations.ask(world, "stop")
    world.run_until(lambda: world.off == {"n1", "n2"}, limit=2)
    run.versions.feed(1 / 3)
    world.switch_on("n1")
    world.run(20)
    assert world.hosts["n1"].up and not world.hosts["n1"].node.instances
    world.switch_on("n2")
    run.finish()


def test_a_stop_is_called_off_when_its_admin_is_killed():
    run = Run()
    world = run.world
    world.request("stop", "")
    world.run_until(lambda: world.plan.stop)
    world.sender.cancel()
    world.restart("n2", down=10)
    run.finish()
    assert world.stops == 0


def stop_while_a_record_passes_a_node_that_has_answered():
    """Node `b` answers at once, at rest. Node `a` answers late, when it has sent a record and is at rest again."""
    source, flow = Listed(endless=True, pause=0.3), ice.Flow("late")
    flow.source(source, name="read").map(same, name="pass").sink(Collect(), name="out")
    world = ChangingWorld(flow, nodes={"b": ["pass", "out"], "a": ["read"]}, commit_seconds=0.001)
    world.commit_duration = lambda instance: 5.0 if instance == ("out", 1) and world.plan.stop else 0.0
    world.run(0.5)
    source.append(1)
    world.run(0.03)
    world.request("stop", "")
    world.run_until(lambda: world.plan.stop)
    world.lag = lambda node: 0.5 if node == "a" else 0
    world.run_until(lambda: world.stops)
    return world


def test_one_survey_of_nodes_at_rest_does_not_prove_a_stop(monkeypatch):
    assert [record for _, record in stop_while_a_record_passes_a_node_that_has_answered().results["out"]] == [1]
    breaks.stop_after_one_survey(monkeypatch)
    with pytest.raises(Violation, match="not at rest"):
        stop_while_a_record_passes_a_node_that_has_answered()


def test_a_node_that_comes_back_with_the_old_graph_holds_the_upgrade_up_and_does_no_harm():
    run = Run(3)
    world, program = run.world, run.program(WITH_STEP)
    operations.stop(world)
    run.versions.feed(1 / 3)
    world.launch("n2", world.program)
    for name in ("n1", "n3"):
        world.launch(name, program, UpgradeRequest())
    world.run(20)
    assert world.plan.is_stopped and not any(host.node.instances for host in world.hosts.values())
    world.launch("n2", program, UpgradeRequest())
    run.finish()
    assert world.plan.edition_number == 1


def test_an_upgrade_that_not_all_nodes_have_begun_can_be_taken_back():
    run = Run()
    world = run.world
    operations.stop(world)
    world.launch("n1", run.program(WITH_BRANCH), UpgradeRequest())
    world.run(1)
    operations.resume(world)
    run.finish()
    assert world.plan.edition is None


def test_a_new_node_joins_in_a_later_edition_and_takes_instances_over():
    run = Run({"n1": ANY})
    world = run.world
    run.upgrade_graph(WITH_STEP)
    world.add("n2", SPARE)
    operations.settle(world)
    assert operations.ask(world, "drain", "n1")
    run.finish()
    assert {owner.node for owner in world.plan.owners.values()} == {"n2"}


@pytest.mark.parametrize("seconds", [0, 0.002, 0.005])
def test_instances_that_are_added_as_the_input_ends_leave_nothing_behind_in_a_later_edition(seconds):
    run = Run(enrolled=True)
    run.upgrade_graph(WITH_STEP)
    run.versions.feed(1)
    run.world.run_until(lambda: run.world.hosts["n1"].node.instances["read", 1].checkpoint.finished)
    run.world.run(seconds)
    run.world.request("scale", "b", 4)
    run.finish()


def test_an_observer_and_a_step_that_the_counter_renames_go_on_through_three_editions():
    source, sink, seen = Listed(endless=True), Collect(), []

    def build(filters):
        flow = ice.Flow("renamed")
        records = flow.source(source, name="read")
        for _ in range(filters):
            records = records.filter(bool)
        counted = records.map(lambda n: (0, n)).stateful(lambda total, n: (total + n, [total + n]), 0)
        counted.map(same, name="shown", retain=True).sink(sink, name="out")
        return flow.compile()

    def take():
        seen.extend(record for batch in observer.take() for record in batch.records)

    world = ChangingWorld(build(0), nodes=2, enrolled=False)
    endpoint, names = world.net.endpoint(world.net.forwarders[0]), []
    observer = Observer(endpoint, Insecure(endpoint.drops), world.app, "shown", lambda: world.clock.call_soon(take))
    operations.settle(world)
    for number, filters in enumerate([1, 2, 0], 1):
        source.append(number)
        world.run_until(lambda number=number: len(seen) == number)
        operations.stop(world)
        assert operations.upgrade_graph(world, world.watched(build(filters)))
        names += [name for name in world.graph.actors if name.startswith("stateful")]
    source.append(4)
    source.end()
    world.finish()
    world.run_until(lambda: observer.ended)
    assert seen == sink.records == [(0, 1), (0, 3), (0, 6), (0, 10)]
    assert len(set(names)) == 3


def test_a_stop_ends_on_slow_links_although_the_places_of_several_origins_follow_the_clock():
    flow = ice.Flow("dealt")
    dealt = flow.source(Listed(range(8), endless=True), name="read", instances=2).map(same, name="deal", instances=3)
    dealt.with_time(same).map(lambda n: (0, n)).window(ice.Fixed(4)).gather().sink(Collect(), name="out")
    others = [name for name in flow.compile().graph.actors if name != "read"]
    world = ChangingWorld(flow, nodes={"n1": ["read"], "n2": others}, forwarders=2, delay=0.1)
    world.run(2)
    assert world.carry_out("stop", "", limit=10) is None


def test_a_drop_that_is_left_over_from_the_last_upgrade_drops_nothing_again(caplog):
    source, flow = Listed(endless=True), ice.Flow("counts")
    counts = flow.source(source, name="read").stateful(lambda count, _: (count + 1, [count + 1]), 0, name="count")
    counts.sink(Collect(), name="out")
    world, drop = ChangingWorld(flow, nodes=2, enrolled=False), UpgradeRequest(("count",))

    def count_after_a_stop_and_a_start_with(upgrade):
        operations.stop(world)
        for name in world.hosts:
            world.launch(name, world.program, upgrade)
        before = len(world.results["out"])
        source.append(("key", None))
        world.run_until(lambda: len(world.results["out"]) > before)
        return world.results["out"][-1][1][1]

    operations.settle(world)
    counted = [count_after_a_stop_and_a_start_with(upgrade) for upgrade in (None, None, drop, drop, drop, None, drop)]
    assert counted == [1, 2, 1, 2, 3, 4, 1]
    assert "--drop is ignored" in caplog.text
