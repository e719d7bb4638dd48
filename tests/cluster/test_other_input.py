"""Daemons that disagree about options or input, with each other or with their stored state."""

import pytest

import iceflow as ice
from iceflow.cluster.flowgraph.document import Flowgraph, Offer
from iceflow.cluster.flowgraph.replica import fetch_state
from iceflow.model.errors import ConfigError
from iceflow.model.graph import InstanceId
from tests.cluster.flows import daemons, finish, latest_plan, listing
from tests.sim.world import Collect, Listed


def halves(items, memory_bytes=2**20):
    flow = ice.Flow("halves")
    pairs = flow.source(ice.io.Items(items), name="read", instances=2).map(lambda n: (n, n))
    pairs.keyed_gather(memory_bytes, name="group", instances=1).map(lambda group: group[0]).sink(Collect(), name="out")
    return flow


def two_hosts(other):
    world = daemons({"a": ["read/1", "group", "out"]}, flow=halves(range(10)), check=False)
    world.run(3)
    world.add("b", listing(world, "read/2"), program=other.compile())
    world.start("b")
    return world


def test_hosts_with_the_same_items_share_them():
    assert finish(two_hosts(halves(range(10)))) == list(range(10))


def test_hosts_with_other_items_fail_the_run_also_after_a_restart():
    world = two_hosts(halves(range(1, 11)))
    for _ in range(2):
        world.run(5)
        for host in world.hosts.values():
            assert "read/1 and read/2 each read a part of one input" in str(host.node.ending())
            world.restart(host.name)


def test_a_node_with_other_options_cannot_join():
    with pytest.raises(ConfigError, match="`memory_bytes` of step 'group' is 4096 here and 1048576 at node 'a'"):
        finish(two_hosts(halves(range(10), 4096)))


@pytest.mark.parametrize(("other", "words"), [((range(10), 4096), "memory_bytes"), ((range(11),), "has changed")])
def test_a_node_of_a_finished_run_refuses_other_options_and_other_items(other, words):
    world = two_hosts(halves(range(10)))
    finish(world)
    world.hosts["b"].program = halves(*other).compile()
    world.restart("b")
    world.run(1)
    assert isinstance(world.hosts["b"].error, ConfigError) and words in str(world.hosts["b"].error)


def test_every_node_serves_a_drain_a_moment_after_it_is_over():
    flow = ice.Flow("drained")
    flow.source(Listed(endless=True), name="read").map(int, name="a").sink(Collect(), name="out")
    world = daemons({"first": ["read"], "second": ["a"], "third": ["out"], "spare": Offer(spare=True)}, flow=flow)
    world.run(10)
    assert world.carry_out("drain", "second") is None
    world.run(0.1)
    for name, host in world.hosts.items():
        seen, states, membership = Flowgraph(), [], host.node.membership
        fetch_state(membership.network, name, membership.identity.store_id, 1, states.append)
        world.run(0.001)
        seen.merge(states[0].flowgraph)
        plan = latest_plan(seen)
        owner = plan.owners[InstanceId("a", 1)]
        assert plan.drained_nodes(seen) == ["second"] and not owner.is_moving and owner.node != "second"
