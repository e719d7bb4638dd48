"""Automatic takeovers: who decides on them, and what becomes of a node that was given up."""

import math

import pytest
from msgspec.structs import replace

from iceflow.runtime.turn.runner import TurnRunner
from tests.cluster.failover.runs import APART, FAILOVER, Run
from tests.sim.process import SimWorker


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("node", APART)
def test_a_backup_takes_over_from_a_destroyed_node_within_the_failover_time_and_two_seconds(node, keys):
    run = Run(keys=keys)
    run.await_copies(2)
    run.feed(200)
    run.world.run(0.05)
    run.lose(node)
    run.pass_through(limit=FAILOVER + 2)
    assert [(takeover.node, takeover.is_automatic) for takeover in run.world.plan.takeovers] == [(node, True)]


def test_a_backup_on_a_node_that_is_being_drained_takes_over_too():
    run = Run(spares=["n4"])
    run.await_copies(2)
    run.pass_through()
    owner, backup = run.copies("total")
    run.world.request("drain", backup)
    run.world.run_until(lambda: run.world.plan.drained)
    run.lose(owner)
    run.pass_through()


def test_a_drain_does_not_take_away_the_backup_of_an_instance_whose_node_is_down():
    run = Run(failover=math.inf)
    run.await_copies(2)
    owner, backup = run.copies("total")
    run.lose(owner)
    assert run.world.carry_out("drain", backup).startswith(f"node {owner!r} is down")
    assert run.copies("total") == [owner, backup]


def test_a_drain_does_not_let_an_instance_go_on_without_the_files_that_a_takeover_has_lost(monkeypatch):
    start = TurnRunner.start

    def start_with_files(runner):
        start(runner)
        runner._context.needs_files = runner._id.actor == "total"

    monkeypatch.setattr(TurnRunner, "start", start_with_files)
    run = Run(spares=["n4", "n5"])
    run.await_copies(2)
    run.pass_through(40)
    run.lose("n3")
    run.feed()
    run.world.run(8)
    assert run.world.carry_out("drain", run.owner("total").node) is None
    run.world.run(5)
    assert len(run.output) == 40
    assert run.replace("n3", accept_loss=True) is None
    run.pass_through()


def test_a_takeover_does_not_wait_for_a_node_that_is_reading_large_inputs(monkeypatch):
    run = Run()
    run.await_copies(2)
    run.world.run(11)
    submit = SimWorker.submit

    def never_find_views(worker, job, *callbacks):
        worker.is_stuck = getattr(worker, "is_stuck", False) or "find_views" in getattr(job, "__qualname__", "")
        if not worker.is_stuck:
            submit(worker, job, *callbacks)

    monkeypatch.setattr(SimWorker, "submit", never_find_views)
    run.lose("n3")
    run.pass_through(limit=FAILOVER + 2)


def test_a_node_that_restarts_in_time_keeps_its_instances():
    run = Run()
    run.world.restart("n3", FAILOVER / 2)
    run.world.run(5)
    run.pass_through()
    assert run.world.plan.takeovers == ()


def test_nothing_is_taken_over_when_failover_is_off():
    run = Run(failover=math.inf)
    run.lose("n3")
    run.world.run(60)
    assert run.owner("total").node == "n3"


def test_an_instance_without_a_backup_is_never_given_up_automatically():
    run = Run(replicas=1, spares=["n4"])
    run.lose("n2")
    run.world.run(60)
    assert run.owner("double").node == "n2"


def test_three_copies_outlast_the_loss_of_two_nodes_at_once():
    run = Run(replicas=3, spares=["n4", "n5"])
    run.await_copies(3)
    run.feed(200)
    run.world.run(0.05)
    for node in run.copies("total")[:2]:
        run.lose(node)
    run.pass_through()


@pytest.mark.parametrize("node", APART)
def test_a_minority_takes_nothing_over(node):
    run = Run(replicas=3)
    run.await_copies(3)
    version, others = run.world.plan.version, APART.keys() - {node}
    for other in others:
        run.world.switch_off(other)
    run.world.run(30)
    assert run.world.plan.version == version


def test_a_coordinator_that_is_cut_off_decides_nothing_while_the_others_go_on():
    run = Run()
    run.await_copies(2)
    alone = run.world.coordinator
    version = alone.node.membership.plan.version
    run.cut_off(alone.name)
    run.world.run(5)
    run.pass_through()
    assert alone.node.membership.plan.version == version < run.world.plan.version


@pytest.mark.parametrize("away", ["frozen", "off"])
def test_a_node_that_returns_with_old_state_becomes_a_spare_and_says_so(away, caplog):
    run = Run()
    run.await_copies(2)
    run.feed(200)
    run.world.run(0.05)
    (run.world.freeze if away == "frozen" else run.world.switch_off)("n3")
    run.pass_through()
    (run.world.thaw if away == "frozen" else run.world.switch_on)("n3")
    run.world.run(5)
    assert "this node was replaced while it was away, so it drops its old state, and is now a spare" in caplog.text
    assert not run.world.hosts["n3"].node.instances
    assert "n3" in run.world.plan.voters.values()
    run.pass_through()
    assert run.finish() == run.expected


def test_a_node_with_a_new_disk_joins_under_its_old_name_once_it_has_been_replaced():
    run = Run()
    run.await_copies(2)
    run.pass_through()
    run.world.destroy("n3")
    run.world.start("n3")
    run.world.run_until(lambda: run.world.hosts["n3"].node.membership)
    run.pass_through()
    assert run.finish() == run.expected


def test_a_partition_cannot_make_two_runs_where_the_config_names_its_nodes():
    run = Run({name: ["read", "double", "total", "out"] for name in APART}, start=False, forwarders=2)
    world = run.world
    (trunk,) = world.net.forwarders[0].trunks
    trunk.cut()
    for host in world.hosts.values():
        host.settings = replace(host.settings, named_nodes=tuple(APART))
        world.start(host.name)
    world.run(30)
    assert [name for name, host in world.hosts.items() if host.node.membership] == ["n1", "n3"]
    trunk.is_cut = False
    world.run_until(lambda: world.hosts["n2"].node.membership)
    run.pass_through()
