"""Nodes that hold no state take no part in a stop, and may be off while the graph changes."""

import pytest

from iceflow.cluster.upgrading.starting import UpgradeRequest
from tests.cluster.changing.runs import ANY, FIRST, SPARE, WITH_BRANCH, WITH_STEP, Run
from tests.sim.changing import operations


def hosts_of(world):
    return {owner.node for owner in world.plan.owners.values()}


def test_a_new_step_is_not_given_to_a_node_that_was_drained_and_switched_off():
    run = Run({"n1": ANY, "n2": ANY, "n3": ANY})
    assert operations.ask(run.world, "drain", "n3")
    run.world.leave_off("n3")
    run.upgrade_graph(WITH_BRANCH)
    assert hosts_of(run.world) == {"n1", "n2"}


def test_a_new_step_is_not_given_to_a_spare_that_is_off():
    run = Run({"n1": ["read", "a", "b", "out", "witness"], "s1": SPARE, "s2": SPARE})
    run.world.leave_off("s1")
    operations.stop(run.world)
    program = run.program(WITH_BRANCH)
    run.world.hosts["n1"].program = program  # so that it keeps its list, which lacks the new steps
    assert operations.upgrade_graph(run.world, program)
    assert hosts_of(run.world) == {"n1", "s2"}


def test_a_spare_that_has_missed_a_new_coordinator_and_then_an_upgrade_comes_back():
    run = Run({"n1": ANY, "n2": ANY, "spare": SPARE})
    world = run.world
    world.leave_off("spare")
    assert operations.ask(world, "drain", world.coordinator.name)
    run.upgrade_graph(WITH_STEP)
    world.launch("spare", world.program, UpgradeRequest())
    operations.settle(world)
    world.run(15)
    assert world.hosts["spare"].node.membership.identity.edition == 1
    run.finish()


@pytest.mark.parametrize(("its_flow", "reason"), [(FIRST, "has been upgraded"), (WITH_BRANCH, "goes on with its old")])
def test_a_spare_that_was_once_refused_comes_back_after_a_later_upgrade(its_flow, reason):
    run = Run({"n1": ANY, "spare": SPARE})
    world = run.world
    world.leave_off("spare")
    run.upgrade_graph(WITH_STEP) if its_flow is FIRST else operations.ask(world, "scale", "a", 3)
    world.refusals = refusals = []
    world.launch("spare", run.program(its_flow), UpgradeRequest())
    world.run_until(lambda: not world.hosts["spare"].up)
    assert [reason in str(error) for _, _, error in refusals] == [True]

    world.leave_off("spare")
    run.upgrade_graph(WITH_BRANCH)
    world.launch("spare", world.program, UpgradeRequest())
    operations.settle(world)
    world.run(15)
    assert world.hosts["spare"].node.membership.identity.edition == world.plan.edition_number
    run.finish()


def test_a_node_that_hears_of_a_stop_and_then_finds_the_others_coming_back_stays():
    run = Run({"n1": ANY, "spare": SPARE})
    world, spare = run.world, run.world.hosts["spare"]
    operations.stop(world)
    world.run_until(lambda: spare.node.is_stopped)
    world.launch("n1", world.program)
    world.run(15)
    assert spare.up and world.plan.stop is None
    run.finish()
    world.run(1)
    assert [row["records_out"] for row in spare.node.report()["actors"]["read"]["instances"]] == [60]


def test_a_node_that_has_missed_an_upgrade_can_be_drained():
    run = Run({"n1": ANY, "spare": SPARE})
    run.world.leave_off("spare")
    run.upgrade_graph(WITH_STEP)
    assert operations.ask(run.world, "drain", "spare")
    assert run.world.coordinator.node.membership.drained == ["spare"]
