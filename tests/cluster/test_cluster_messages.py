"""The bytes of the messages that are stored or signed, written out as docs/protocol.md describes them."""

import msgpack
import pytest

from iceflow.cluster.flowgraph.document import Member, Offer, Outcome
from iceflow.cluster.plan.owners import Backup, Owner, Takeover
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.voting import Ballot, Round
from iceflow.codec.messages import encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.stream.protocol.rescaling import Rescale

COUNT = InstanceId("count", 1)
OWNER = {"node": "b", "store_id": "store-b", "generation": 2, "backups": [["c", "store-c", 3, True, False]]}
OWNER |= {"heir": "store-c", "handover": 3, "former_store": "store-a", "origin": "takeover"}
PLAN = {
    "v": 1,
    "counts": {"count": 2},
    "version": 3,
    "owners": {("count", 1): OWNER},
    "coordinator": "b",
    "voters": {"store-b": "b", "store-c": "c"},
    "replicas": {"count": 2},
    "rescale": [3, "count", 1, 2],
    "pinned": ["count"],
    "drained": {"store-b": 1},
    "replaced": {"store-a": 2},
    "takeovers": [{"node": "a", "at": 1.5, "is_automatic": True, "instances": {"count/1": "b"}, "losses": {}}],
}
OUTCOME = {
    "v": 1,
    "finished": [[["count", 1], 2]],
    "settled": [],
    "received": [],
    "failures": {"id": "it broke"},
    "dismissed": [],
    "seen": ["id"],
}


def test_a_plan_keeps_its_bytes():
    backup = Backup("c", "store-c", 3, is_current=True)
    plan = Plan(
        counts={"count": 2},
        version=3,
        owners={COUNT: Owner("b", "store-b", 2, (backup,), "store-c", 3, "store-a", "takeover")},
        coordinator="b",
        voters={"store-b": "b", "store-c": "c"},
        replicas={"count": 2},
        rescale=Rescale(3, "count", 1, 2),
        pinned=("count",),
        drained={"store-b": 1},
        replaced={"store-a": 2},
        takeovers=(Takeover("a", 1.5, is_automatic=True, instances={"count/1": "b"}),),
    )
    assert plan.encode() == msgpack.packb(
        PLAN | {"configured": {}} | dict.fromkeys(["stop", "edition", "snapshot", "restored"])
    )
    assert Plan.decode(msgpack.packb(PLAN)) == plan


@pytest.mark.parametrize(
    "fault",
    [
        {"version": -1},
        {"counts": {"count": 0}},
        {"owners": {("count", 0): OWNER}},
        {"owners": {("count", 1): {"node": "b"}}},
        {"owners": {("count", 1): OWNER | {"origin": "theft"}}},
        {"owners": {("count", 1): OWNER | {"backups": [["c", "store-c"]]}}},
        {"owners": {("count", 1): OWNER | {"backups": [["n" * 9000, "store-c", 3]]}}},
        {"rescale": [3, "count", 1, 0]},
        {"pinned": None},
        {"coordinator": "n" * 9000},
        {"voters": {"store-b": "n" * 9000}},
    ],
)
def test_a_plan_with_a_bad_field_is_malformed(fault):
    with pytest.raises(Malformed):
        Plan.decode(msgpack.packb(PLAN | fault))


def test_a_ballot_keeps_its_bytes_and_holds_a_plan_if_it_has_accepted_one():
    plan = msgpack.packb(PLAN)
    fields = {"v": 1, "version": 3, "promised": [2, "store-c"], "accepted": [0, "store-b"], "plan": plan}
    ballot = Ballot(3, Round(2, "store-c"), Round(0, "store-b"), plan)
    assert ballot.encode() == msgpack.packb(fields) and Ballot.decode(msgpack.packb(fields)) == ballot
    with pytest.raises(Malformed):
        Ballot.decode(msgpack.packb(fields | {"plan": b""}))


def test_an_outcome_keeps_its_bytes_and_may_lack_its_losses():
    outcome = Outcome({COUNT: 2}, failures={"id": "it broke"}, seen=["id"])
    later = {"copied": [], "taken_over": [], "unheard": [], "losses": [], "edition": 0, "pinned": 0}
    assert outcome.encode() == msgpack.packb(OUTCOME | later)
    assert Outcome.decode(msgpack.packb(OUTCOME)) == outcome


def test_a_member_keeps_its_bytes():
    fields = {"v": 1, "node": "a", "store": "store-a", "certificate": b"key", "starts": 2}
    offer = {"listed": [["count", 1]], "open": False, "spare": False, "wire": 2, "labels": []}
    offer |= {"counts": b"", "vote": None, "replicas": {}, "host": "", "views": None, "returned": 0}
    assert encode(Member.offering(Offer((COUNT,)), "a", "store-a", b"key", 2)) == msgpack.packb(fields | offer)
