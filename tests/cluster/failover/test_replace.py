"""`iceflow replace`: with backups, without a majority, and where an instance has to be rebuilt."""

import math
from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from iceflow.cluster.coordination.coordinator import usable_members
from iceflow.cluster.coordination.copies import Fleet, with_voters
from iceflow.model.graph import InstanceId
from tests.cluster.failover.runs import Run

TWO = {"n1": ["read", "double"], "n2": ["total", "out"]}


def with_one_copy(**options):
    """The invariant checker follows a store from its first commit, and so cannot judge one that is rebuilt."""
    return Run(replicas=1, spares=["n4"], check=False, **options)


def test_it_promotes_backups_when_failover_is_off():
    run = Run(failover=math.inf)
    run.await_copies(2)
    run.feed(200)
    run.world.run(0.05)
    run.lose("n3")
    assert run.replace("n3") is None
    run.pass_through()
    assert [(takeover.node, takeover.is_automatic) for takeover in run.world.plan.takeovers] == [("n3", False)]


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("node", TWO)
def test_of_two_nodes_neither_goes_on_alone_until_an_admin_says_so(node, keys):
    run = Run(TWO, keys=keys)
    run.await_copies(2)
    run.pass_through()
    run.lose(node)
    version = run.world.plan.version
    run.world.run(20)
    assert run.world.plan.version == version
    assert run.replace(node) is None
    run.pass_through()


def test_it_refuses_a_node_that_is_up_and_one_that_does_not_exist():
    run = Run()
    assert run.replace("n2") == "node 'n2' is up; to move its work elsewhere, use `iceflow drain`"
    assert run.replace("n9").startswith("there is no node 'n9'")


def test_it_does_not_rebuild_what_has_a_backup_on_a_node_that_is_merely_down():
    run = Run(spares=["n4", "n5"], failover=math.inf)
    run.await_copies(2)
    run.pass_through()
    owner, backup = run.copies("total")
    run.lose(owner)
    run.world.switch_off(backup)
    assert f"is on node {backup!r}; start it" in run.replace(owner, accept_loss=True)
    run.world.switch_on(backup)
    run.world.run(1)
    assert run.replace(owner) is None
    run.pass_through()


def test_a_node_still_fetches_from_an_instance_whose_move_to_it_was_called_off():
    run = Run(spares=["n4"], failover=math.inf)
    run.await_copies(2)
    world, total = run.world, InstanceId("total", 1)
    heir = next(node for node in ("n1", "n2", "n4") if node not in run.copies("total"))
    world.request("drain", "n3", to=heir)
    world.run_until(lambda: world.hosts[heir].node.membership.plan.owners[total].handover)
    world.sender.cancel()
    run.lose("n3")
    assert run.replace("n3") is None
    assert run.owner("total").node != heir
    assert world.names.instance(total) not in world.hosts[heir].endpoint._handlers.entries


def test_a_drained_node_that_has_had_to_decide_does_not_stay_the_coordinator():
    run = Run(spares=["n4"])
    assert run.world.carry_out("drain", "n2") is None
    plans = run.world.coordinator.node.membership.plans
    fleet = Fleet(plans.graph, plans.replica.flowgraph, usable_members(plans), ())
    plan = with_voters(replace(plans.current, coordinator="n2"), fleet)
    assert plan.coordinator in plan.voters.values() and "n2" not in plan.voters.values()


def test_an_idle_instance_without_state_is_rebuilt_exactly():
    run = with_one_copy()
    run.pass_through()
    run.world.run(1)
    run.lose("n2")
    run.feed()
    assert run.replace("n2") is None
    assert run.owner("double").node == "n4"
    run.pass_through()
    run.leave_out_the_lost()
    assert run.finish() == run.expected


def test_lost_state_is_named_and_is_given_up_only_with_accept_loss():
    run = with_one_copy()
    run.pass_through(40)
    run.world.run(1)
    run.lose("n3")
    refusal = run.replace("n3")
    assert "--accept-loss" in refusal and "total/1: its state, made from at least 40 records" in refusal
    assert run.owner("total").node == "n3"
    assert run.replace("n3", accept_loss=True) is None
    assert list(run.world.plan.takeovers[-1].losses) == ["total/1"]
    before = run.output
    run.feed(1)
    run.leave_out_the_lost()
    assert run.finish() == sorted([*before, (0, 80)])


def test_state_counts_as_lost_even_where_its_neighbours_have_counted_no_record():
    run = with_one_copy()
    run.lose("n3")
    assert "total/1: its state and the output that it had under way" in run.replace("n3")


def test_a_lost_source_and_sink_need_accept_loss_and_begin_again():
    run = with_one_copy()
    run.pass_through(40)
    run.world.run(1)
    run.lose("n1")
    refusal = run.replace("n1")
    assert "read/1: its position" in refusal and "out/1: its position" in refusal
    assert run.replace("n1", accept_loss=True) is None
    run.leave_out_the_lost()
    assert len(run.finish()) == 40


def test_the_failure_of_a_node_that_has_been_replaced_does_not_end_the_run():
    run = with_one_copy()
    run.pass_through()
    run.world.run(1)
    run.cut_off("n2")
    assert run.replace("n2") is None
    old = run.world.hosts["n2"]
    old.node.membership.endings.note_failure("its output is locked")
    run.world.net.heal()
    run.world.run(10)
    assert old.node.membership.identity.is_spare
    run.pass_through()
    assert [host.node.ending() for host in run.world.hosts.values()] == [False] * 4


@pytest.mark.parametrize("seed", range(25))
def test_a_busy_instance_without_state_is_rebuilt_unasked_only_if_nothing_is_lost(seed):
    random = Random(seed)
    run = with_one_copy(seed=seed, delay=random.choice([0.0002, 0.005]), flush_seconds=random.choice([None, 0.005]))
    run.feed(100)
    run.world.run(random.choice([0.01, 0.1, 0.6]) * random.random())
    run.lose("n2")
    is_exact = run.replace("n2") is None
    assert is_exact or run.replace("n2", accept_loss=True) is None
    run.feed(100)
    run.leave_out_the_lost()
    output = run.finish()
    assert output == run.expected or not is_exact
    assert min(Counter(key for key, _ in output).values()) >= 20
