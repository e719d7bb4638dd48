"""The pipelines and strategies of one forwarder, on virtual time."""

from hashlib import sha256
from random import Random

import pytest
from ndn.app_support import nfd_mgmt

from iceflow.forwarder.control.neighbours import GREETING
from iceflow.net.packets.link import CONGESTION, NO_ROUTE, Frame, make_frame
from iceflow.net.packets.name import digits, from_uri, generic
from iceflow.net.packets.packet import Data, Interest, make_data, make_interest
from iceflow.net.packets.tlv import tlv
from tests.forwarder.bench import Bench
from tests.forwarder.damage import damaged


@pytest.fixture
def bench():
    return Bench()


def test_interests_for_one_name_are_aggregated_and_each_gets_its_own_token_back(bench):
    producer, one, two = bench.face("/a"), bench.face(), bench.face()
    one.ask("/a/1", token=b"one")
    two.ask("/a/1")
    assert producer.take() == ["interest /a/1"]
    data = producer.put("/a/1")
    assert (one.frames, two.frames, len(bench.core.pit)) == ([make_frame(data, token=b"one")], [data], 0)


def test_data_satisfies_prefix_interests_and_goes_once_to_a_face(bench):
    producer, consumer, exact = bench.face("/a"), bench.face(), bench.face()
    consumer.ask("/a", can_be_prefix=True)
    consumer.ask("/a/1", must_be_fresh=True)
    exact.ask("/a")
    producer.put("/a/1")
    assert (consumer.take(), exact.take(), len(bench.core.pit)) == (["data /a/1"], [], 1)


def test_an_interest_never_returns_to_its_face_and_without_a_route_is_nacked(bench):
    app = bench.face("/a")
    app.ask("/a/1")
    app.ask("/b", token=b"t")
    assert Frame(app.frames[1]).token == b"t"
    assert (app.take(), len(bench.core.pit)) == (["nack 150 /a/1", "nack 150 /b"], 0)


def test_each_in_record_lasts_for_its_own_lifetime(bench):
    producer, brief, patient = bench.face("/a"), bench.face(), bench.face()
    brief.ask("/a/1", 100)
    patient.ask("/a/1", 1000)
    patient.ask("/a/2", 100)
    bench.clock.run(0.2)
    producer.put("/a/1"), producer.put("/a/2")
    assert (brief.take(), patient.take()) == ([], ["data /a/1"])
    bench.clock.run(1)
    assert (len(bench.core.pit), bench.core.pit.bytes, len(bench.core.cache)) == (0, 0, 1)


@pytest.mark.parametrize("multicast", [False, True])
def test_repeats_are_held_back_for_10_ms_doubling_to_250(bench, multicast):
    producer, consumer, sent = bench.face("/a"), bench.face(), []
    if multicast:
        bench.multicast("/a")
    for ms in range(900):
        consumer.ask("/a/1")
        sent += [ms] * len(producer.take())
        bench.clock.run(0.00100001)
    assert sent == [0, 10, 30, 70, 150, 310, 560, 810]


def test_best_route_repeats_go_to_the_cheapest_unused_hop_and_then_the_one_used_longest_ago(bench):
    hops, consumer, order = [bench.face("/a", cost=cost) for cost in (20, 10, 30)], bench.face(), []
    for _ in range(5):
        consumer.ask("/a/1", 4000)
        order += [n for n, hop in enumerate(hops) if hop.take()]
        bench.clock.run(0.3)
    assert order == [1, 0, 2, 1, 0]


def test_a_nack_goes_down_when_every_hop_has_refused_with_the_least_severe_reason(bench):
    first, second, consumer = bench.face("/a", cost=1), bench.face("/a", cost=2), bench.face()
    interest = consumer.ask("/a/1")
    first.send(make_frame(make_interest(from_uri("/a/1"), b"else"), nack=NO_ROUTE))
    assert second.frames == []
    first.nack(CONGESTION)
    assert consumer.frames == []
    second.nack(NO_ROUTE)
    assert (consumer.frames, len(bench.core.pit)) == ([make_frame(interest, nack=CONGESTION)], 0)


def test_a_loop_is_nacked_while_it_is_pending_and_for_a_while_after(bench):
    producer, consumer, loop = bench.face("/a"), bench.face(), bench.face()
    interest = consumer.ask("/a/1")
    consumer.send(interest)
    loop.send(interest)
    bench.clock.run(5)
    loop.send(interest)
    assert (consumer.take(), loop.take(), producer.take()) == ([], ["nack 100 /a/1"] * 2, ["interest /a/1"])
    bench.clock.run(13)
    loop.send(interest)
    assert producer.take() == ["interest /a/1"]


def test_multicast_reaches_all_others_and_latecomers_and_never_nacks(bench):
    bench.multicast("/sync")
    one, two, three = (bench.face("/sync") for _ in range(3))
    two.send(one.ask("/sync/x"))
    three.nack(NO_ROUTE)
    late = bench.face("/sync")
    bench.clock.run(0.01)
    assert [face.take() for face in (one, two, three, late)] == [[], ["interest /sync/x"], [], ["interest /sync/x"]]


def test_the_hint_chooses_the_route_and_the_name_the_strategy(bench):
    by_name, consumer = bench.face("/app/data"), bench.face()
    first, second = bench.face("/node/a"), bench.face("/node/a", cost=1)
    interest = consumer.ask("/app/data/1", hint="/node/a/v=1")
    assert (first.frames, second.frames) == ([interest], [])
    consumer.ask("/app/data/2", hint="/node/b")
    assert consumer.take() == ["nack 150 /app/data/2"]
    bench.multicast("/app")
    consumer.ask("/app/data/3", hint="/node/a")
    consumer.ask("/app/data/4", hint="/node/b")
    late = bench.face("/node/b")
    bench.clock.run(0.01)
    assert (second.take(), late.take(), by_name.take()) == (["interest /app/data/3"], ["interest /app/data/4"], [])


def test_routes_are_inherited_unless_they_say_not_or_a_longer_one_captures(bench):
    bench.multicast("/")
    faces = {"inherited": bench.face("/a"), "kept": bench.face("/a", flags=0), "child": bench.face("/a/b")}
    faces |= {"captor": bench.face("/a/c", flags=3), "below": bench.face("/a/c/d")}
    consumer = bench.face()

    def reached(name):
        consumer.ask(name)
        return {label for label, face in faces.items() if face.take()}

    assert reached("/a/x") == {"inherited", "kept"}
    assert reached("/a/b/x") == {"inherited", "child"}
    assert reached("/a/c/x") == {"captor"}
    assert reached("/a/c/d/x") == {"captor", "below"}


def test_a_closed_face_takes_its_routes_and_interests_and_is_not_waited_for(bench):
    old, consumer, other = bench.face("/a"), bench.face(), bench.face("/b")
    consumer.ask("/a/1", hint="/a")
    old.ask("/b/1")
    bench.core.remove_face(old.face)
    new = bench.face("/a")
    consumer.ask("/a/1", hint="/a")
    assert (new.take(), other.take(), len(bench.core.pit)) == (["interest /a/1"], ["interest /b/1"], 1)


def test_the_hop_limit_falls_and_at_zero_reaches_only_applications(bench):
    app, router, consumer = bench.face("/app"), bench.face("/far", local=False), bench.face()
    consumer.ask("/far/2", hop_limit=2), consumer.ask("/far/1", hop_limit=1)
    consumer.ask("/app/1", hop_limit=1), consumer.ask("/app/0", hop_limit=0)
    assert router.frames[0][-1] == 1
    assert (router.take(), app.take()) == (["interest /far/2"], ["interest /app/1"])


def test_scoped_names_stay_in_their_scope(bench):
    bench.multicast("/")
    app, router = bench.face("/"), bench.face("/", local=False)
    near, far = bench.face(), bench.face(local=False)
    near.ask("/localhost/1"), near.ask("/localhop/2"), far.ask("/localhost/3"), far.ask("/localhop/4")
    assert app.take() == ["interest /localhost/1", "interest /localhop/2", "interest /localhop/4"]
    assert router.take() == ["interest /localhop/2"]
    router.put("/localhost/1")
    assert near.take() == []


def test_an_interest_without_a_nonce_is_given_one(bench):
    producer = bench.face("/a")
    bench.face().send(tlv(5, tlv(7, from_uri("/a")) + b"\x21\x00" + tlv(12, b"\x64")))
    interest = Interest(producer.frames[0])
    assert interest.wire == make_interest(from_uri("/a"), interest.nonce, 100, can_be_prefix=True)


def test_an_implicit_digest_selects_one_packet_when_pending_and_when_cached(bench):
    producer, consumer = bench.face("/a"), bench.face()
    right = make_data(from_uri("/a/1"), b"right")
    full = from_uri("/a/1") + tlv(1, sha256(right).digest())
    consumer.ask(full)
    producer.put("/a/1", b"wrong")
    producer.send(right)
    consumer.ask(full)
    consumer.ask(from_uri("/a/1") + tlv(1, bytes(32)))
    assert (consumer.frames, len(producer.frames)) == ([right, right], 2)


def test_only_solicited_data_is_cached_and_must_be_fresh_skips_it_when_stale(bench):
    producer, consumer = bench.face("/a"), bench.face()
    producer.put("/a/0")
    consumer.ask("/a/1")
    producer.put("/a/1", freshness_ms=100)
    consumer.ask("/a/0"), consumer.ask("/a/1", must_be_fresh=True)
    bench.clock.run(0.1)
    consumer.ask("/a/1", must_be_fresh=True), consumer.ask("/a/1")
    assert consumer.take() == ["data /a/1"] * 3
    assert producer.take() == ["interest /a/1", "interest /a/0", "interest /a/1"]


def test_a_queue_that_stays_is_marked_a_burst_is_not_and_marks_travel_on(bench):
    producer, consumer = bench.face("/a"), bench.face()

    def marks(first, last, upstream=False):
        for n in range(first, last):
            consumer.ask(f"/a/{n}")
            producer.send(make_frame(make_data(from_uri(f"/a/{n}"), b""), congested=upstream))
            bench.clock.run(0.01)
        return sum(Frame(wire).congested for wire in consumer.frames[first:])

    consumer.face.backlog = bytes(100_000)
    assert marks(0, 9) == 0
    assert 10 < marks(9, 100) < 50
    consumer.face.backlog = b""
    assert (marks(100, 120), marks(120, 121, upstream=True)) == (0, 1)


def test_faces_that_flood_are_nacked_and_leave_room_for_the_others():
    bench = Bench(pending_bytes_per_face=1 << 20, pending_bytes=2 << 20)
    producer, flooders, modest = bench.face("/a"), [bench.face() for _ in range(4)], bench.face()
    for n in range(8000):
        flooders[n // 2000].ask(from_uri("/a") + digits(n), 10**9)
    assert all(Frame(flooder.frames[-1]).nack == CONGESTION for flooder in flooders)
    assert bench.core.pit.bytes < 2.5 * (1 << 20)
    modest.ask("/a/mine")
    producer.put("/a/mine")
    assert modest.take() == ["data /a/mine"]
    for flooder in flooders:
        bench.core.remove_face(flooder.face)
    assert bench.core.pit.bytes == 0


def hostile_traffic(seed, frames):
    """Damaged and whole packets of every kind, from every kind of face. Returns the bench once all has expired."""
    bench, random = Bench(cache_bytes=20_000), Random(seed)
    bench.multicast("/m")
    faces = [bench.face("/a", "/m", local=n % 2 == 0) for n in range(4)]
    names = [from_uri(uri) for uri in ("/a", "/a/1", "/m/1", "/m/1/2", "/localhop/a", "/localhost/nfd/fib/list")]
    names += [names[1] + tlv(1, sha256(make_data(names[1], b"12345678")).digest())]
    names += [GREETING + generic(bytes(8)) + generic(names[0]), from_uri("/localhost/nfd/rib/list")]
    names += [from_uri("/localhost/nfd/faces/query") + generic(tlv(150, tlv(105, b"\x01\x01") + tlv(131, b"fd")))]
    names += [
        b"".join(nfd_mgmt.make_command_v2("rib", "register", name="/a/1", cost=1, flags=3, expiration_period=50)),
        b"".join(nfd_mgmt.make_command_v2("strategy-choice", "set", name="/a", strategy="/localhost/nfd/strategy/x")),
        b"".join(nfd_mgmt.make_command_v2("faces", "create", uri="udp4://127.0.0.1:9")),
    ]
    for _ in range(frames):
        face, name, how = random.choice(faces), random.choice(names), random.random()
        flags = {"can_be_prefix": random.random() < 0.5, "must_be_fresh": random.random() < 0.5}
        if how < 0.6:
            wire = make_interest(name, bytes([0, 0, 0, random.randrange(256)]), random.randrange(300), **flags)
        elif how < 0.8 and face.frames and face.frames[-1][0] == 5:
            wire = make_frame(face.frames[-1], nack=random.choice([0, 50, 150]))
        else:
            wire = make_data(name, b"12345678", freshness_ms=random.choice([0, 0, 20]))
        face.send(damaged(wire, random) if random.random() < 0.5 else wire)
        del face.frames[:-1]
        bench.clock.run(random.choice([0, 0, 0.005, 0.05]))
    for face in faces:
        bench.core.remove_face(face.face)
    return bench


def test_no_traffic_breaks_the_forwarder_or_its_accounts():
    bench = hostile_traffic(1, 20_000)
    assert bench.core.drops.counts["malformed"] > 1000 < bench.core.satisfied
    assert (len(bench.core.pit), bench.core.pit.bytes, bench.core.routes.rib.entries) == (0, 0, {})
    producer, consumer = bench.face("/z"), bench.face()
    consumer.ask("/z")
    producer.put("/z", b"still here")
    assert Data(consumer.frames[0]).content == b"still here"
