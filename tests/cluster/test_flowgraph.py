"""The CRDT, and what a faulty member can and cannot do with it."""

import contextlib
from itertools import permutations
from random import Random

import pytest
from msgspec.structs import replace
from pycrdt import Doc, Map

from iceflow.cluster.flowgraph.document import Flowgraph, GraphOutline, Member, Offer, Outcome
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.plan.owners import Owner
from iceflow.cluster.plan.seals import seal
from iceflow.cluster.plan.voting import Ballot, Round
from iceflow.codec.messages import encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from tests.cluster.flows import DOUBLED, daemons, doubling, finish, hosted, listing
from tests.sim.world import Listed


def member(name):
    return Member.offering(Offer(), name, f"store-{name}", b"", 0)


def test_replicas_agree_in_whatever_order_states_arrive():
    states = []
    for number, name in enumerate("ab", 1):
        writer = Flowgraph(number)
        writer.write(f"member/store-{name}", encode(member(name)))
        for seen in ([], ["done"]):
            writer.write(f"outcome/store-{name}", Outcome(seen=seen).encode())
            states.append(writer.encode())
    for order in permutations(states):
        reader = Flowgraph(9)
        for state in order:
            reader.merge(state)
        assert reader.members == {"store-a": member("a"), "store-b": member("b")}
        assert [outcome.seen for outcome in reader.outcomes.values()] == [["done"], ["done"]]
        assert not reader.merge(order[0])


BAD_ENTRIES = [
    ("member/0", b"\xc1"),
    ("member/0", 7),
    ("member/0", encode(member("another"))),
    ("member/0", encode(Member.offering(Offer(), "n" * 9000, "0", b"", 0))),
    ("outcome/0", encode(member("a"))),
    ("run", encode(GraphOutline({"read": 10**12}, []))),
    ("run", encode(GraphOutline({"read": 1}, [{"source": "read"}]))),
]


@pytest.mark.parametrize(("key", "value"), BAD_ENTRIES, ids=range(len(BAD_ENTRIES)))
def test_a_malformed_entry_is_reported_once_and_hides_no_other(key, value):
    doc, complaints = Doc(client_id=1), []
    doc.get("flowgraph", type=Map).update({key: value, "member/store-a": encode(member("a"))})
    replica, restarted = Flowgraph(2, complaints.append), Flowgraph(3)
    replica.merge(doc.get_update())
    replica.merge(doc.get_update())
    restarted.merge(replica.encode())
    assert len(complaints) == 1
    for flowgraph in (replica, restarted):
        assert (flowgraph.members, flowgraph.outcomes, flowgraph.outline) == ({"store-a": member("a")}, {}, None)


@pytest.mark.parametrize("harm", ["overwrite", "delete"])
def test_a_replica_restores_its_own_entries(harm):
    owner, doc, reader = Flowgraph(1), Doc(client_id=2), Flowgraph(3)
    owner.write("member/store-a", encode(member("a")))
    entries = doc.get("flowgraph", type=Map)
    doc.apply_update(owner.encode())
    if harm == "delete":
        del entries["member/store-a"]
    else:
        entries["member/store-a"] = encode(member("b"))
    assert owner.merge(doc.get_update())
    for state in (owner.encode(), doc.get_update()):
        reader.merge(state)
    assert owner.members == reader.members == {"store-a": member("a")}


def test_a_damaged_state_is_refused_or_taken_and_a_good_one_still_merges_afterwards():
    random, damaged, good = Random(1), Flowgraph(1), Flowgraph(2)
    for name in "bcd":
        damaged.write(f"member/store-{name}", encode(member(name)))
    good.write("member/store-a", encode(member("a")))
    for _ in range(500):
        state, replica = bytearray(damaged.encode()), Flowgraph(3)
        state[random.randrange(4, len(state))] = random.randrange(256)
        with contextlib.suppress(Malformed):
            replica.merge(bytes(state))
        replica.merge(good.encode())
        assert replica.members["store-a"] == member("a")


def faulty_member(forge, **others):
    """Node x has a good key, and publishes the entries that `forge(world, store)` gives."""
    world = daemons({"a": ["read", "out"], "x": [], **others}, keys=True)
    world.run(5)
    x = world.hosts["x"]
    for key, value in forge(world, NodeIdentity.load(x.store).store_id).items():
        with contextlib.suppress(Malformed):  # it cannot read it back itself
            x.node.membership.flowgraph.write(key, value)
    x.node.membership.endings.note_finished(InstanceId("double", 1), 1)  # which it was never granted; this publishes
    world.run(1)
    world.crash("x")
    world.run(2)
    del world.hosts["x"]
    return world


def test_a_signed_flowgraph_full_of_nonsense_wedges_no_replica_even_across_a_restart():
    nonsense = dict.fromkeys(["run", "member/0", "outcome/0", "decided/0", "ballot/0"], b"\xc1")
    world = faulty_member(lambda world, store: nonsense)
    assert world.hosts["a"].endpoint.drops.counts["malformed"] >= 1
    world.restart("a")
    world.add("b", listing(world, "double"))
    world.start("b")
    assert finish(world) == DOUBLED


@pytest.mark.parametrize("signed_as", ["a", "x"])
@pytest.mark.parametrize("filed_under", ["a", "x"])
def test_a_grant_that_no_voter_has_signed_places_nothing(signed_as, filed_under):
    def forge(world, store):
        membership, key = world.hosts["x"].node.membership, f"decided/{world.hosts[filed_under].store_id}"
        plan = membership.plan
        assert list(plan.voters.values()) == ["a"]
        plan = replace(plan, version=99, owners={**plan.owners, InstanceId("double", 1): Owner("x", store)})
        world.crash("a")  # which would write its own plan again at once
        return {key: seal(membership.network, signed_as, key, plan)}

    world = faulty_member(forge, c=[])
    assert world.hosts["c"].node.membership.network.hosts.get(InstanceId("double", 1)) is None
    assert (world.hosts["c"].endpoint.drops.counts["not allowed by the schema"] >= 1) == (signed_as == "a")
    world.start("a")
    world.add("b", listing(world, "double"))
    world.start("b")
    assert finish(world) == DOUBLED
    assert hosted(world)["b"] == ["double/1", "double/2"]


@pytest.mark.parametrize("signed_as", ["b", "x"])
def test_a_ballot_that_its_voter_has_not_signed_gets_no_plan_accepted(signed_as):
    world = daemons(
        {"a": ["read"], "b": ["double"], "c": ["out"], "x": []}, keys=True, flow=doubling(Listed(endless=True))
    )
    world.run(5)
    x, store = world.hosts["x"].node.membership, world.hosts["b"].store_id
    before, key, round_of_b = x.plan, f"ballot/{store}", Round(5, store)
    assert sorted(before.voters.values()) == ["a", "b", "c"]
    world.crash("b")
    forged = replace(before, version=before.version + 1, coordinator="x")
    ballot = Ballot(forged.version, round_of_b, round_of_b, forged.encode())
    x.plans.replica.write(key, seal(x.network, signed_as, key, ballot))
    world.run(2)
    for name in "ac":
        membership = world.hosts[name].node.membership
        assert membership.flowgraph.ballots[store] == x.flowgraph.ballots[store]
        assert membership.voting.undecided_plan() is None and membership.plan == before
