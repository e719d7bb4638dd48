"""The races in creating a run, joining it and granting instances, on whole nodes in simulation."""

from functools import partial
from itertools import permutations
from random import Random

import pytest

from iceflow.cluster.flowgraph.document import Flowgraph, Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import fetch_state
from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import generic
from tests.cluster.flows import DOUBLED, PAIR, daemons, doubling, finish, hosted, latest_plan, listing
from tests.sim.network import parse
from tests.sim.world import Listed

EVERYTHING = ["double/1", "double/2", "out/1", "read/1"]


def start_within(world, seconds):
    random = Random(world.seed)
    for name in world.hosts:
        world.clock.call_later(random.uniform(0, seconds), lambda name=name: world.start(name))


@pytest.mark.parametrize("routing", ["hints", "multicast"])
@pytest.mark.parametrize("kind", ["iceflow", "nfd", "ndnd"])
def test_three_nodes_on_a_chain_finish_in_every_start_order(kind, routing):
    """The NDNd-like forwarder sends no Nacks, and holds repeats back for 500 ms. These links drop silently too."""
    nodes = {"a": ["read", "double/1"], "b": ["double/2"], "c": ["out"]}
    for seed, order in enumerate(permutations(nodes)):
        world = daemons(nodes, seed, forwarders=[kind] * 3, routing=routing, keys=True, start=False)
        for link in world.net.links:
            link.set(loss=0.05)
        for name in order:
            world.start(name)
            world.run(2.5)
        assert finish(world) == DOUBLED


@pytest.mark.parametrize("seed", range(24))
def test_nodes_that_could_all_create_a_run_make_one_run_and_run_each_instance_once(seed):
    kind = ["iceflow", "nfd", "ndnd"][seed % 3]
    world = daemons({name: Offer() for name in "abc"}, seed, forwarders=[kind] * 3, delay=0.02, start=False)
    start_within(world, [0, 0.3, 1.6, 3][seed % 4])
    assert finish(world) == DOUBLED
    assert len({NodeIdentity.load(host.store).run for host in world.hosts.values()}) == 1
    assert sorted(instance for instances in hosted(world).values() for instance in instances) == EVERYTHING


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 9))
def test_a_coordinator_killed_at_any_commit_never_grants_an_instance_twice(commit, side):
    world = daemons({"a": ["read", "out"], "b": ["double"], "c": ["double"]}, commit, start=False)
    commits = iter(range(1, 10**6))

    def kill(host, instance):
        if host.name == "a" and instance is None and next(commits) == commit:
            world.clock.call_later(0.5, lambda: world.start("a"))
            world.start("b")  # which would be preferred, if the grant to c were forgotten
            return side
        return None

    world.on_commit = kill
    world.start("a")
    world.start("c")
    assert finish(world) == DOUBLED
    assert sorted(hosted(world)["b"] + hosted(world)["c"]) == ["double/1", "double/2"]


@pytest.mark.parametrize("seed", range(6))
def test_of_two_stores_that_join_under_one_name_one_is_refused_and_the_other_runs(seed):
    world = daemons({"a": ["read", "out"], "b": ["double"], "twin": ["double"]}, seed, start=False)
    world.hosts["twin"].settings = world.hosts["b"].settings
    world.start("a")
    world.run(3)
    world.start("b")
    world.start("twin")
    world.run_until(lambda: world.hosts["a"].node.ending() is True)
    world.run(5)
    ((loser, error),) = world.errors
    assert "already has a node 'b'" in str(error)
    assert hosted(world)[loser] == []
    assert sorted(record for _, record in world.results["out"]) == DOUBLED


def test_nodes_without_a_list_share_the_work_and_leave_none_to_a_spare_or_a_latecomer():
    world = daemons({"a": Offer(), "b": Offer(), "spare": Offer(spare=True)})
    world.run(10)
    world.add("late")
    world.start("late")
    assert finish(world) == DOUBLED
    assert hosted(world) == {"a": ["double/1", "out/1", "read/1"], "b": ["double/2"], "spare": [], "late": []}


def test_what_the_config_reserves_waits_for_its_node_even_with_a_spare_at_hand():
    reserved = {InstanceId("double", 2): "b"}
    world = daemons({"a": ["read", "out"], "spare": Offer(spare=True)}, reserved=reserved)
    world.run(30)
    assert world.hosts["a"].node.membership.plans.unplaced == list(reserved)
    world.add("b", listing(world, "double/2"))
    world.start("b")
    assert finish(world) == DOUBLED
    assert (hosted(world)["spare"], hosted(world)["b"]) == (["double/1"], ["double/2"])


def test_a_coordinator_that_returns_with_an_empty_store_creates_no_run():
    world = daemons(flow=doubling(Listed(range(100), endless=True)))
    world.run(5)
    world.add("a", listing(world, "read", "out"))
    world.start("a")
    world.run(10)
    assert "already has a node 'a'" in str(world.hosts["a"].error)
    assert NodeIdentity.load(world.hosts["a"].store) is None


def test_runs_created_across_a_partition_both_stop_when_it_heals():
    flow = doubling(Listed([], endless=True))
    world = daemons({"a": Offer(), "b": Offer()}, flow=flow, forwarders=2, check=False)
    world.net.forwarders[0].trunks[0].cut()
    world.run(10)
    assert not world.errors
    world.net.heal()
    world.run(5)
    assert all("two runs of this application have met" in str(host.error) for host in world.hosts.values())


def test_a_node_creates_its_own_run_if_the_one_that_answered_has_gone():
    world = daemons({"a": ["read"], "b": Offer()}, start=False, check=False)
    world.start("a")
    world.run(3)
    world.start("b")

    def vanish(frame, sender):
        if b"conf" in frame:
            world.crash("a")
        return frame

    world.net.face(world.hosts["b"].endpoint).hook = vanish
    world.run_until(lambda: world.hosts["b"].node.ending() is True)
    assert hosted(world)["b"] == EVERYTHING


def test_a_node_with_an_expired_key_and_a_run_of_its_own_stops_nobody_from_creating_one():
    world = daemons({"x": ["read"], "a": ["read", "out"], "b": ["double"]}, keys=True, start=False, check=False)
    world.hosts["x"].keys = world.anchor.issue("x", now=world.clock.wall(), valid_for=10)
    world.step_wall("x", -1000)
    world.start("x")
    world.run(20)
    world.start("a")
    world.start("b")
    world.run_until(lambda: world.hosts["a"].node.ending() is True)
    assert sorted(record for _, record in world.results["out"]) == DOUBLED
    assert world.hosts["a"].endpoint.drops.counts["expired certificate"] >= 1
    assert world.hosts["a"].error is world.hosts["b"].error is None


def test_a_node_can_join_after_the_coordinator_has_renewed_an_expired_key():
    world = daemons({"a": ["read", "double"], "b": ["out"]}, keys=True, start=False)
    world.hosts["a"].keys = world.anchor.issue("a", now=world.clock.wall(), valid_for=10)
    world.start("a")
    world.run(20)
    world.hosts["a"].keys = world.anchor.issue("a", now=world.clock.wall())
    world.restart("a")
    world.start("b")
    assert finish(world) == DOUBLED


def test_silence_while_its_forwarder_is_down_makes_no_node_create_a_second_run():
    world = daemons({"a": ["read", "out"], "b": Offer()}, forwarders=2, start=False)
    world.start("b")
    world.run(0.5)
    world.hosts["b"].forwarder.restart(down=10)
    world.start("a")
    assert finish(world) == DOUBLED
    assert NodeIdentity.load(world.hosts["b"].store).coordinator == "a"


def test_a_node_that_returns_with_an_older_copy_of_its_store_stops():
    world = daemons(flow=doubling(Listed(range(100), endless=True)), check=False)
    world.run(5)
    older = NodeIdentity.load(world.hosts["b"].store)
    for _ in range(3):
        world.restart("b")
        world.run(3)
    world.crash("b")
    older.commit(world.hosts["b"].store)
    world.start("b")
    world.run(5)
    assert "it is an older copy" in str(world.hosts["b"].error)


def test_a_node_that_has_seen_an_earlier_rival_sits_out_its_stall():
    world = daemons({"a": Offer(), "b": Offer()})
    world.run(1)
    link = world.net.face(world.hosts["a"].endpoint)
    link.cut()
    world.run(5)
    link.heal()
    assert finish(world) == DOUBLED
    assert NodeIdentity.load(world.hosts["b"].store).coordinator == "a"


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_joins_while_certificates_at_first_come_only_inside_the_flowgraph(seed):
    nodes = {"a": ["read", "out"], "b": ["double"], **{f"n{n}": [] for n in range(6)}}
    world = daemons(nodes, seed, keys=True, start=False)
    until = world.clock.now() + 3

    def without_certificates(frame, sender):
        kind, packet = parse(frame)
        asks = kind == "interest" and b"KEY" in packet.name and b"localhost" not in packet.name
        return None if asks and world.clock.now() < until else frame

    for name, host in world.hosts.items():
        world.start(name)
        if name != "a":
            world.net.face(host.endpoint).set(hook=without_certificates, jitter=0.05)
    assert finish(world) == DOUBLED


def test_a_certificate_from_one_state_may_release_another_state_that_brings_a_further_member():
    """Node b cannot verify x's state, which lists y, until x's certificate arrives in a's state, which does not."""
    world = daemons({**PAIR, "x": [], "y": []}, keys=True, start=False)
    unreachable = {"a": [], "b": []}  # parts of the names that each cannot ask for

    def conf(node):
        return generic("node") + generic(node) + generic("conf")

    def censor(name, frame, sender):
        kind, packet = parse(frame)
        if kind != "interest":
            return frame
        asked, _, certificate = packet.name.partition(generic("content-key"))
        if sender is not world.hosts[name].endpoint:  # a newcomer's question for a content key brings its certificate
            asked = b"" if generic("node") + generic("a") in certificate else certificate
        return None if any(part in asked for part in unreachable[name]) else frame

    for name in unreachable:
        world.start(name)
        world.net.face(world.hosts[name].endpoint).set(hook=partial(censor, name))
    world.run_until(lambda: world.results["out"])
    world.clock.run(3)
    unreachable["b"] = [generic("KEY"), conf("y"), conf("a"), conf("x")]
    world.start("x")
    world.clock.run(3)
    unreachable["a"] = [conf("x"), conf("y")]
    world.start("y")
    world.clock.run(3)
    for node in "xa":
        assert world.hosts["b"].node.membership.nodes == ["a", "b"]
        unreachable["b"].remove(conf(node))
        world.clock.run(2)
    assert world.hosts["b"].node.membership.nodes == ["a", "b", "x", "y"]
    unreachable.update(a=[], b=[])
    assert finish(world) == DOUBLED


def test_a_node_serves_the_first_complete_plan_as_soon_as_it_has_accepted_it():
    """`iceflow status` may read the plan from this node, and would otherwise show the instances as unplaced."""
    world = daemons(flow=doubling(Listed(endless=True)))
    a, b = world.hosts["a"].node, world.hosts["b"].node
    world.run_until(lambda: b.membership and not b.membership.plans.unplaced)
    identity, seen = b.membership.identity, Flowgraph()
    fetch_state(a.membership.network, "b", identity.store_id, 1, lambda state: seen.merge(state.flowgraph))
    world.run_until(lambda: seen.members)
    assert latest_plan(seen) == a.membership.plan


def test_a_node_that_joins_takes_the_origin_of_the_run_from_a_member():
    world = daemons(start=False)
    world.start("a")
    world.run_until(lambda: world.hosts["a"].node.membership)
    world.crash("a")
    identity = NodeIdentity.load(world.hosts["a"].store)
    identity.origin -= 1000
    identity.commit(world.hosts["a"].store)
    world.start("a")
    world.start("b")
    assert finish(world) == DOUBLED
    assert NodeIdentity.load(world.hosts["b"].store).origin == identity.origin
