from functools import partial
from hashlib import sha256
from itertools import count
from random import Random

import pytest

from iceflow.model.errors import Malformed
from iceflow.net.drops import DropCounter
from iceflow.net.packets.link import NO_ROUTE, make_frame
from iceflow.net.packets.name import digits, from_uri, generic, keyword, split, version
from iceflow.net.packets.packet import INTEREST, SHA256_WITH_ECDSA, Data, Interest, make_data, signature_info
from iceflow.net.packets.tlv import elements, tlv
from iceflow.net.security.certificate import Certificate
from iceflow.net.security.keys import DAY, Anchor
from iceflow.net.security.signing import SIGNATURE_BYTES, Insecure, Signer
from iceflow.net.security.trust import MAX_FETCHES, MAX_WAITING_PACKETS, REFUSAL_SECONDS, KeyedTrust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.testing import VirtualClock

APP = from_uri("/org/app")
MANIFEST = APP + from_uri("/count/1/window/sum/1/v=7")
A = Signer("a")


class Port:
    def __init__(self, hub):
        self.hub = hub

    def open(self, on_frame, on_up, drops):
        self.on_frame = on_frame

    def send(self, frame):
        self.hub.carry(self, frame)

    def close(self):
        pass


class World:
    """Nodes on one shared wire, where a test sees every Interest and may lose it or answer in a cache's place."""

    def __init__(self):
        self.clock = VirtualClock()
        self.random = Random(1)
        self.anchor = Anchor.create(APP, self.clock.wall(), random=self.random)
        self.ports, self.asked, self.cache, self.lose = [], [], {}, 0
        self.unrouted_until = 0.0

    def node(self, name, anchor=None, **options):
        return Node(self, (anchor or self.anchor).issue(name, **{"now": self.clock.wall(), **options}))

    def other_anchor(self, app=APP, **options):
        return Anchor.create(app, self.clock.wall(), random=self.random, **options)

    def carry(self, sender, frame):
        receivers = [port for port in self.ports if port is not sender]
        if frame[0] == INTEREST:
            name = Interest(frame).name
            self.asked.append(name)
            if self.lose:
                self.lose -= 1
                return
            if self.clock.now() < self.unrouted_until:
                receivers, frame = [sender], make_frame(frame, nack=NO_ROUTE)
            elif name in self.cache:
                receivers, frame = [sender], self.cache[name]
        for port in receivers:
            self.clock.call_later(0.005, partial(port.on_frame, frame))


class Node:
    def __init__(self, world, keys):
        self.clock, self.keys = world.clock, keys
        world.ports.append(Port(world))
        self.endpoint = Endpoint(world.ports[-1], world.clock, world.random)
        self.trust = KeyedTrust(keys, self.endpoint)
        self.numbers = count(1)

    def manifest(self):
        return self.trust.sign(MANIFEST + digits(next(self.numbers)), b"content")

    def start(self, wire):
        answers = []
        self.trust.verify(Data(wire), answers.append)
        return answers

    def verify(self, wire):
        answers = self.start(wire)
        assert self.clock.run_until(lambda: answers, 10)
        (answer,) = answers
        return answer

    @property
    def drops(self):
        return {reason: n for reason, n in self.endpoint.drops.counts.items() if reason != "unsolicited"}


@pytest.fixture
def world():
    return World()


def claiming(key):
    """A packet that names `key` as its signer, with a signature of no worth."""
    return make_data(MANIFEST, b"", info=signature_info(SHA256_WITH_ECDSA, key), sign=lambda _: b"junk")


def made_up_key(n):
    return APP + from_uri(f"/node/ghost/KEY/{n}/node/v=1")


def altered(wire):
    return wire[:-1] + bytes([wire[-1] ^ 1])


def test_a_certificate_is_fetched_once_and_waiting_packets_come_out_in_order(world):
    a, b = world.node("a"), world.node("b")
    order = []
    for n in range(5):
        b.trust.verify(Data(a.manifest()), lambda signer, n=n: order.append((n, signer)))
    world.clock.run(10)
    assert order == [(n, A) for n in range(5)]
    assert b.start(a.manifest()) == [A]
    assert world.asked == [a.keys.own.name]
    assert b.drops == {}


def test_own_packets_need_no_fetch_and_local_ones_no_check(world):
    a = world.node("a", admin=True)
    local = Data(make_data(MANIFEST, b""))
    local.local = True
    answers = a.start(a.manifest())
    a.trust.verify(local, answers.append)
    assert answers == [Signer("a", admin=True)] * 2


def test_two_keys_of_one_node_verify_each_other(world):
    daemon, tool = world.node("a"), world.node("a", admin=True)
    assert daemon.verify(tool.manifest()) == Signer("a", admin=True)
    assert tool.verify(daemon.manifest()) == A


def test_a_certificate_is_served_by_key_name_and_by_digest_and_under_no_other_name(world):
    a, b = world.node("a"), world.node("b")
    name = a.keys.own.name
    key_name = b"".join(split(name)[:-2])

    def ask(name, **options):
        answers = []
        b.endpoint.express(name, lambda data: answers.append(data.wire), answers.append, **options)
        world.clock.run(2)
        return answers

    assert ask(key_name, can_be_prefix=True, must_be_fresh=True) == [a.trust.certificate]
    assert ask(key_name) == ask(key_name + generic("admin"), can_be_prefix=True) == ["timeout"]
    replies = []
    world.ports[1].on_frame = replies.append
    for digest in (bytes(32), sha256(a.trust.certificate).digest()):
        ask(name + tlv(1, digest))
    assert replies == [a.trust.certificate]


def test_a_node_under_another_anchor_is_refused_and_not_asked_again_at_once(world, caplog):
    stranger, b = world.node("a", world.other_anchor()), world.node("b")
    assert b.verify(stranger.manifest()) is None
    asked = len(world.asked)
    assert b.start(stranger.manifest()) == [None]
    assert len(world.asked) == asked
    assert b.drops == {"untrusted key": 2}
    assert "not by this node's anchor" in caplog.text


def test_packets_without_a_node_key_of_this_application_are_refused_without_a_fetch(world, caplog):
    b = world.node("b")
    packets = [
        Insecure(DropCounter()).sign(MANIFEST, b""),
        world.node("a", world.other_anchor(from_uri("/org/other"))).manifest(),
        claiming(None),
        claiming(world.anchor.own.name),
        claiming(made_up_key("x" * 8000)),
        claiming(APP + from_uri("/node/%FF/KEY/1/node/v=1")),
    ]
    assert [b.start(wire) for wire in packets] == [[None]] * len(packets)
    assert b.drops == {"untrusted key": len(packets)}
    assert world.asked == []
    assert "--insecure" in caplog.text


def test_a_node_key_cannot_issue_certificates(world):
    boss, b = world.node("a", admin=True), world.node("b")
    wanted = world.other_anchor().issue("c", now=world.clock.wall()).own
    validity = tlv(253, dict(elements(dict(elements(wanted.data.signed))[22]))[253])
    for issuer in (boss.keys.own.name, world.anchor.own.name):
        info = signature_info(SHA256_WITH_ECDSA, issuer, validity)
        wire = make_data(
            wanted.name, wanted.data.content, freshness_ms=1, content_type=2, info=info, sign=boss.keys.sign
        )
        assert boss.keys.own.signed(Certificate(wire).data)
        assert not b.trust.learn(wire)
    assert b.drops == {"untrusted key": 2}


@pytest.mark.parametrize(("issued", "words"), [(-2 * DAY, "expired on"), (DAY, "is not valid until")])
def test_a_certificate_outside_its_validity_period_is_refused(world, caplog, issued, words):
    a, b = world.node("a", now=world.clock.wall() + issued, valid_for=DAY), world.node("b")
    assert b.verify(a.manifest()) is None
    assert not b.trust.learn(a.trust.certificate)
    assert b.drops == {"expired certificate": 2}
    assert f"node 'a' {words}" in caplog.text


def test_validity_is_checked_every_time_even_for_a_packet_that_passed(world):
    a, b = world.node("a", valid_for=60), world.node("b")
    wire = a.manifest()
    assert b.verify(wire) == A
    world.clock.wall_offset += 61
    assert b.verify(wire) is None
    world.clock.wall_offset -= 61
    assert b.verify(wire) == A
    assert b.drops == {"expired certificate": 1}


def test_a_valid_certificate_counts_for_nothing_while_its_anchor_is_not_valid(world, caplog):
    world.clock.wall_offset -= DAY
    a, b = world.node("a"), world.node("b")
    assert b.verify(a.manifest()) is None
    assert b.drops == {"expired certificate": 1}
    assert "the trust anchor is not valid until" in caplog.text


def test_an_altered_packet_is_refused_even_just_after_the_real_one(world):
    a, b = world.node("a"), world.node("b")
    wire = a.manifest()
    assert b.verify(wire) == A
    for bad in (wire.replace(b"content", b"CONTENT"), altered(wire), claiming(a.keys.own.name)):
        assert b.verify(bad) is b.verify(bad) is None
    assert b.verify(wire) == A
    assert b.drops == {"bad signature": 6}


def test_several_readers_of_one_packet_cost_one_signature_check(world, monkeypatch):
    a, b = world.node("a"), world.node("b")
    b.trust.learn(a.trust.certificate)
    checked, signed = [], Certificate.signed
    monkeypatch.setattr(Certificate, "signed", lambda self, data: checked.append(data.wire) or signed(self, data))
    packets = [a.manifest(), a.manifest()]
    assert [b.verify(wire) for wire in packets * 3] == [A] * 6
    assert b.trust.learn(a.trust.certificate)
    assert checked == packets


def test_the_schema_decides_who_may_make_requests_and_who_speaks_for_a_node(world, caplog):
    a, ops, b = world.node("a"), world.node("ops", admin=True), world.node("b")
    assert b.verify(ops.trust.sign(APP + from_uri("/node/ops/wish/v=7/n"), b"")) == Signer("ops", admin=True)
    refused = [
        a.trust.sign(APP + from_uri("/node/a/wish/v=7/n"), b""),
        ops.trust.sign(APP + from_uri("/node/a/plan/v=7/1/1"), b""),
        a.trust.sign(from_uri("/org/abc/count/1/head/n"), b""),
        a.trust.sign(APP, b""),
    ]
    assert [b.verify(wire) for wire in refused * 2] == [None] * 8
    assert b.drops == {"not allowed by the schema": 8}
    assert "node 'a' (not an admin key)" in caplog.text


def test_lost_interests_for_a_certificate_are_repeated(world):
    a, b = world.node("a"), world.node("b")
    world.lose = 2
    assert b.verify(a.manifest()) == A
    assert b.drops == {}


def test_a_missing_route_is_retried_with_growing_pauses_until_it_exists(world):
    a, b = world.node("a"), world.node("b")
    world.unrouted_until = 1.0
    assert b.verify(a.manifest()) == A
    assert 3 < len(world.asked) < 10
    assert b.drops == {}


def test_silence_is_reported_and_never_held_against_a_key(world, caplog):
    a, b = world.node("a"), world.node("b")
    world.lose = 100
    assert b.verify(a.manifest()) is None
    assert b.drops == {"no certificate": 1}
    assert "is /org/app/node/a routed?" in caplog.text
    world.lose = 0
    assert b.verify(a.manifest()) == A


@pytest.mark.parametrize("forge", [lambda own: altered(own.wire), lambda own: make_data(own.name, b"junk")])
def test_a_bad_certificate_in_a_cache_is_passed_by(world, forge):
    a, b = world.node("a"), world.node("b")
    world.cache[a.keys.own.name] = forge(a.keys.own)
    assert b.verify(a.manifest()) == A
    assert [keyword("again") in split(name) for name in world.asked] == [False, True]


@pytest.mark.parametrize("cure", ["time", "learn"])
def test_a_bad_certificate_does_not_bar_the_real_one_for_long(world, cure):
    b, keys = world.node("b"), world.anchor.issue("a", now=world.clock.wall())
    world.cache[keys.own.name] = altered(keys.certificate)
    assert b.verify(claiming(keys.own.name)) is None
    assert b.drops == {"untrusted key": 1}
    a = Node(world, keys)
    if cure == "time":
        world.clock.run(REFUSAL_SECONDS)
    else:
        b.trust.learn(keys.certificate)
    assert b.verify(a.manifest()) == A


def test_learning_a_certificate_releases_its_packets_and_ends_the_fetch(world):
    a, b = world.node("a"), world.node("b")
    world.lose = 100
    answers = b.start(a.manifest())
    for bad in (b"", altered(a.trust.certificate), world.anchor.own.wire, a.manifest()):
        assert not b.trust.learn(bad)
    assert answers == []
    assert b.trust.learn(a.trust.certificate)
    assert not b.trust.learn(altered(a.trust.certificate))
    world.clock.run(10)
    assert (answers, len(world.asked), b.drops) == ([A], 1, {"untrusted key": 5})
    assert b.start(a.manifest()) == [A]


def test_many_made_up_keys_hold_up_neither_a_known_key_nor_a_new_one(world):
    a, b, c = world.node("a"), world.node("b"), world.node("c")
    b.trust.learn(c.trust.certificate)
    flood = [b.start(claiming(made_up_key(n))) for n in range(2 * MAX_FETCHES)]
    assert flood.count([]) == MAX_FETCHES
    assert b.start(c.manifest()) == [Signer("c")]
    assert b.verify(a.manifest()) == A
    world.clock.run(10)
    assert flood == [[None]] * len(flood)
    assert b.drops == {"no certificate": len(flood)}


def test_many_packets_under_one_made_up_key_displace_only_each_other(world):
    a, b = world.node("a"), world.node("b")
    good = b.start(a.manifest())
    flood = [b.start(claiming(made_up_key(1))) for _ in range(2 * MAX_WAITING_PACKETS)]
    assert flood.count([]) == MAX_WAITING_PACKETS - 1
    world.clock.run(10)
    assert good == [A]
    assert flood == [[None]] * len(flood)


def test_a_reader_that_finds_its_packet_malformed_holds_up_no_other(world):
    a, b = world.node("a"), world.node("b")

    def picky(signer):
        raise Malformed("not msgpack")

    b.trust.verify(Data(a.manifest()), picky)
    assert b.verify(a.manifest()) == A
    assert b.drops == {"malformed": 1}


def test_closing_the_endpoint_ends_all_fetches(world):
    b = world.node("b")
    answers = b.start(claiming(made_up_key(1)))
    b.endpoint.close()
    world.clock.run(10)
    assert (answers, len(world.asked)) == ([], 1)


def test_the_longest_names_verify_and_fit_the_room_kept_for_a_signature(world):
    app = generic("x" * 198)
    anchor = world.other_anchor(app)
    a, b = world.node("n" * 100, anchor, admin=True), world.node("b", anchor)
    name = app + from_uri("/count/1/progress") + version(7) + digits(1)
    wire = a.trust.sign(name, bytes(7000), freshness_ms=1000, final_block=digits(1))
    assert len(wire) - len(name) - 7000 <= SIGNATURE_BYTES
    assert b.verify(wire) == Signer("n" * 100, admin=True)


def test_a_process_without_keys_has_no_certificate_and_trusts_none(world):
    insecure = Insecure(DropCounter())
    assert insecure.certificate == b""
    assert insecure.learn(b"")
    assert not insecure.learn(world.node("a").trust.certificate)
