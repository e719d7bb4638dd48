"""Commands and datasets, written and read by python-ndn's models."""

import pytest
from ndn.app_support import nfd_mgmt
from ndn.encoding import Name

from iceflow.net.packets.name import from_uri, generic, segment, split
from iceflow.net.packets.packet import Data
from iceflow.net.packets.tlv import nni, tlv
from tests.forwarder.bench import Bench


@pytest.fixture
def bench():
    return Bench()


def dataset(bench, name, query=b""):
    bench.operator.ask(from_uri(f"/localhost/nfd/{name}") + query, can_be_prefix=True, must_be_fresh=True)
    pieces = [Data(bench.operator.frames.pop())]
    *base, _ = split(pieces[0].name)
    while not pieces[-1].name.endswith(pieces[-1].final_block):
        bench.operator.ask(b"".join(base) + segment(len(pieces)))
        pieces.append(Data(bench.operator.frames.pop()))
    return b"".join(piece.content for piece in pieces)


def test_a_registration_is_answered_with_its_defaults_and_can_be_withdrawn(bench):
    app, consumer = bench.face(), bench.face()
    reply = app.command("rib/register", name="/a")
    assert [reply[key] for key in ("status_code", "face_id", "origin", "cost", "flags")] == [200, app.face.id, 0, 0, 1]
    app.command("rib/unregister", name="/a", origin=65)
    consumer.ask("/a/1")
    app.command("rib/unregister", name="/a")
    consumer.ask("/a/2")
    assert (app.take(), consumer.take()) == (["interest /a/1"], ["nack 150 /a/2"])


def test_a_route_expires_unless_it_is_renewed(bench):
    app, consumer = bench.face("/a", "/b", expiration_period=1000), bench.face()
    bench.clock.run(0.9)
    app.command("rib/register", name="/b", expiration_period=1000)
    bench.clock.run(0.9)
    consumer.ask("/a"), consumer.ask("/b")
    assert app.take() == ["interest /b"]


@pytest.mark.parametrize(
    ("verb", "fields", "code"),
    [
        ("rib/register", {}, 400),
        ("rib/register", {"name": "/a", "face_id": 9999}, 410),
        ("rib/register", {"name": "/a" * 33}, 414),
        ("strategy-choice/set", {"name": "/a", "strategy": "/localhost/nfd/strategy/asf"}, 404),
        ("strategy-choice/unset", {"name": "/"}, 400),
        ("faces/create", {"uri": "ether://[01:00:5e:00:17:aa]"}, 406),
        ("cs/erase", {"name": "/a"}, 501),
    ],
)
def test_a_bad_command_gets_nfds_code(bench, verb, fields, code):
    assert bench.command(verb, **fields)["status_code"] == code


def test_a_remote_face_can_neither_command_nor_look(bench):
    remote = bench.face(local=False)
    remote.ask(b"".join(nfd_mgmt.make_command_v2("rib", "register", name="/a")))
    remote.ask("/localhost/nfd/faces/list", can_be_prefix=True)
    assert (remote.frames, bench.core.routes.rib.entries) == ([], {})


def test_one_face_cannot_fill_the_rib(bench):
    greedy, register = bench.face(), from_uri("/localhost/nfd/rib/register")
    for n in range(5000):
        greedy.ask(register + generic(tlv(104, tlv(7, generic(str(n))))))
    assert greedy.command("rib/register", name="/more")["status_code"] == 503
    assert bench.command("rib/register", name="/mine")["status_code"] == 200


def test_the_datasets_count_packets_and_bytes(bench):
    producer, consumer = bench.face("/a"), bench.face()
    interest, data = consumer.ask("/a/1"), producer.put("/a/1", bytes(1000))
    consumer.ask("/a/1")
    query = generic(tlv(150, tlv(105, nni(consumer.face.id))))
    (face,) = nfd_mgmt.FaceStatusMsg.parse(dataset(bench, "faces/query", query)).face_status
    assert (face.n_in_interests, face.n_in_bytes) == (2, 2 * len(interest))
    assert (face.n_out_data, face.n_out_bytes) == (2, 2 * len(data))
    cache = nfd_mgmt.CsInfo.parse(dataset(bench, "cs/info")[2:])
    assert (cache.n_cs_entries, cache.n_hits, cache.n_misses) == (1, 1, 1)
    assert bench.command("faces/destroy", face_id=producer.face.id)["status_code"] == 200
    general = nfd_mgmt.GeneralStatus.parse(dataset(bench, "status/general"))
    assert (general.n_in_data, general.n_satisfied_interests, general.n_fib_entries) == (1, 2, 0)
    assert len(nfd_mgmt.FaceStatusMsg.parse(dataset(bench, "faces/list")).face_status) == 2


def test_long_tables_come_in_segments_and_the_fib_shows_inherited_hops(bench):
    prefixes = [f"/a/{n}" for n in range(400)]
    router, app = bench.face("/a", cost=7), bench.face(*prefixes)
    rib = nfd_mgmt.RibStatus.parse(dataset(bench, "rib/list")).entries
    assert [Name.to_str(entry.name) for entry in rib] == ["/a", *prefixes]
    hops = nfd_mgmt.FibStatus.parse(dataset(bench, "fib/list")).entries[-1].next_hop_records
    assert [(hop.face_id, hop.cost) for hop in hops] == [(app.face.id, 0), (router.face.id, 7)]


def test_strategy_choices_are_listed_until_unset(bench):
    bench.multicast("/a"), bench.multicast("/b")
    bench.command("strategy-choice/unset", name="/b")
    choices = nfd_mgmt.StrategyChoiceMsg.parse(dataset(bench, "strategy-choice/list")).strategy_choices
    assert {Name.to_str(choice.name): Name.to_str(choice.strategy.name) for choice in choices} == {
        "/": "/localhost/nfd/strategy/best-route/v=5",
        "/a": "/localhost/nfd/strategy/multicast/v=5",
    }


def test_a_segment_of_a_snapshot_that_is_gone_gets_no_answer(bench):
    bench.operator.ask("/localhost/nfd/faces/list/v=1/seg=1", can_be_prefix=True)
    assert bench.operator.frames == []
