"""Where backups go, and when they are made anew."""

import math

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import Offer
from iceflow.model.graph import InstanceId
from tests.cluster.failover.runs import APART, Run
from tests.sim.process import copy_of


def test_each_instance_has_its_copies_on_different_nodes():
    run = Run(replicas=3)
    run.await_copies(3)
    assert {frozenset(run.copies(actor)) for actor in run.world.graph.actors} == {frozenset(APART)}


def test_a_backup_goes_only_to_a_node_with_the_labels_of_its_instance():
    with_gpu = Offer((InstanceId("total", 1),), labels=("gpu",))
    run = Run({**APART, "n3": with_gpu}, requires=["gpu"])
    run.world.run(5)
    assert run.copies("total") == ["n3"]
    run.world.add("n4", Offer(spare=True, labels=("gpu",)))
    run.world.start("n4")
    run.await_copies(2)
    assert run.copies("total") == ["n3", "n4"]


def test_a_backup_leaves_the_host_of_its_owner_once_there_is_another():
    run = Run({"n1": ["read", "double", "total", "out"]}, spares=["n2", "n3"], start=False)
    world = run.world
    world.hosts["n2"].settings = replace(world.hosts["n2"].settings, host="n1")
    world.start("n1")
    world.start("n2")
    world.run(5)
    assert run.copies("total") == ["n1", "n2"]
    world.start("n3")
    world.run(5)
    assert run.copies("total") == ["n1", "n3"]


def test_a_backup_has_the_same_rows_as_its_owner():
    run = Run()
    run.pass_through()
    run.world.run(2)
    owner, backup = (run.world.hosts[node].disks[InstanceId("total", 1)] for node in run.copies("total"))
    assert list(backup.scan(b"")) == list(owner.scan(b"")) != []


def test_one_copy_records_nothing_and_asks_nobody_whether_it_is_up():
    run = Run(replicas=1)
    run.pass_through()
    assert not [row for disk in run.world.disks.values() for row in disk.scan(b"R")]
    assert not any(host.node.membership.liveness._watched for host in run.world.hosts.values())


def test_nothing_is_released_while_a_backup_is_away():
    run = Run({"n1": ["read", "double", "total", "out"]}, spares=["n2"], failover=math.inf)
    run.await_copies(2)
    run.world.freeze("n2")
    run.feed()
    run.world.run(30)
    assert run.output == []
    run.world.thaw("n2")
    run.pass_through()


def test_an_owner_whose_store_is_an_older_copy_says_so():
    run, total = Run(failover=math.inf, check=False), InstanceId("total", 1)
    run.await_copies(2)
    run.pass_through()
    older = copy_of(run.world.hosts["n3"].disks[total])
    run.pass_through()
    run.world.crash("n3")
    run.world.hosts["n3"].disks[total] = older
    run.world.start("n3")
    run.world.run_until(lambda: run.world.errors)
    assert "has commits that the store here lacks: this store is an older copy" in str(run.world.hosts["n3"].error)


def test_a_lost_backup_is_made_anew_on_another_node():
    run = Run()
    run.await_copies(2)
    run.pass_through()
    run.lose(lost := run.copies("total")[1])
    run.world.run_until(lambda: lost not in run.world.plan.voters.values())
    run.await_copies(2)
    assert lost not in run.copies("total")
    run.pass_through()


def test_a_single_node_runs_with_fewer_copies_than_were_asked_for():
    run = Run({"n1": ["read", "double", "total", "out"]})
    run.pass_through()
    assert run.copies("total") == ["n1"]
    assert run.finish() == run.expected


def test_a_drain_moves_backups_too_and_never_leaves_fewer_copies():
    run, least = Run(spares=["n4"]), []
    run.await_copies(2)
    run.world.plan_watchers.append(lambda _: least.append(min(len(run.copies(a)) for a in run.world.graph.actors)))
    run.feed(200)
    assert run.world.carry_out("drain", "n3") is None
    assert min(least) == 2
    assert not any("n3" in run.copies(actor) for actor in run.world.graph.actors)
    run.pass_through()
    assert not run.world.hosts["n3"].disks
