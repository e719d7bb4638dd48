"""The bytes of the messages that are stored or signed, written out as docs/protocol.md describes them."""

import msgpack
import pytest

from iceflow.cluster.flowgraph.document import Member, Offer, Outcome
from iceflow.cluster.plan.plan import Owner, Plan
from iceflow.codec.messages import encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.stream.protocol.rescaling import Rescale

COUNT = InstanceId("count", 1)
PLAN = {
    "v": 1,
    "counts": {"count": 2},
    "version": 3,
    "owners": [[["count", 1], ["b", "store-b", 2, "a", "store-a"]]],
    "change": [3, "count", 1, 2],
    "pinned": ["count"],
    "drained": {"store-a": 1},
    "successor": "b",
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
    owners, rescale = {COUNT: Owner("b", "store-b", 2, "a", "store-a")}, Rescale(3, "count", 1, 2)
    plan = Plan({"count": 2}, 3, owners, rescale, ("count",), {"store-a": 1}, "b")
    assert plan.encode() == msgpack.packb(
        PLAN | {"configured": {}} | dict.fromkeys(["stop", "edition", "snapshot", "restored"])
    )
    assert Plan.decode(msgpack.packb(PLAN)) == plan


@pytest.mark.parametrize(
    "fault",
    [
        {"version": -1},
        {"counts": {"count": 0}},
        {"owners": [[["count", 0], ["b", "store-b", 1, "", ""]]]},
        {"owners": [[["count", 1], ["b", "store-b"]]]},
        {"owners": [[["count", 1], ["b", "store-b", 2, "", ""]]]},
        {"change": [3, "count", 1, 0]},
        {"pinned": None},
        {"successor": "n" * 9000},
    ],
)
def test_a_plan_with_a_bad_field_is_malformed(fault):
    with pytest.raises(Malformed):
        Plan.decode(msgpack.packb(PLAN | fault))


def test_an_outcome_keeps_its_bytes_and_may_lack_its_losses():
    outcome = Outcome({COUNT: 2}, failures={"id": "it broke"}, seen=["id"])
    assert outcome.encode() == msgpack.packb(OUTCOME | {"losses": [], "edition": 0, "pinned": 0})
    assert Outcome.decode(msgpack.packb(OUTCOME)) == outcome


def test_a_member_keeps_its_bytes():
    fields = {"v": 1, "node": "a", "store": "store-a", "certificate": b"key", "starts": 2}
    offer = {"listed": [["count", 1]], "open": False, "spare": False, "wire": 2, "labels": []}
    offer |= {"counts": b"", "vote": None}
    assert encode(Member.offering(Offer((COUNT,)), "a", "store-a", b"key", 2)) == msgpack.packb(fields | offer)
