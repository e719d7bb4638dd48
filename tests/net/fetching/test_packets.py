"""Fetching one signed packet, across simulated forwarders."""

from itertools import pairwise
from random import Random

import pytest

from iceflow.model.errors import Malformed
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import from_uri
from iceflow.net.packets.packet import make_interest
from iceflow.net.security.keys import Anchor
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.registrar import Registrar
from iceflow.testing import VirtualClock
from tests.sim.faults import altered
from tests.sim.network import KINDS, Network, parse

APP, NAME = from_uri("/app"), from_uri("/app/count/1/head/n")


class Pair:
    """Node a answers for NAME once it has `content`, and node b asks."""

    def __init__(self, kind="iceflow"):
        self.clock = VirtualClock()
        self.net = Network(self.clock, Random(1))
        self.forwarder = self.net.forwarder(kind)
        self.producer, self.consumer = self.net.endpoint(self.forwarder), self.net.endpoint(self.forwarder)
        anchor = Anchor.create(APP, self.clock.wall(), random=self.net.random)
        self.a = KeyedTrust(anchor.issue("a", now=self.clock.wall()), self.producer)
        self.b = KeyedTrust(anchor.issue("b", now=self.clock.wall()), self.consumer)
        self.b.learn(self.a.certificate)
        self.content, self.got, self.interests, self.held = b"x", [], [], []
        self.producer.serve(NAME, self._answer)
        self.net.face(self.consumer).tap = self._note
        self.registrar = Registrar(self.producer)
        self.clock.run(0.1)

    def route(self):
        self.registrar.register(APP)
        self.clock.run(0.01)
        return self

    def ask(self, on_data=None, **options):
        on_data = on_data or (lambda data, signer: self.got.append((data.content, signer.node)))
        return PacketFetcher(self.consumer, self.b, NAME, on_data, **options)

    def lose_the_next_interest(self):
        face = self.net.face(self.consumer)
        face.hook = lambda frame, sender: setattr(face, "hook", None)

    def _answer(self, request):
        if self.content is None:
            self.held.append(request)
        else:
            request.reply(self.a.sign(NAME, self.content))

    def _note(self, frame, sender):
        if sender is self.consumer:
            self.interests.append((self.clock.now(), parse(frame)[1].nonce))


@pytest.fixture(params=KINDS)
def pair(request):
    return Pair(request.param)


def test_a_lost_interest_is_sent_again_with_a_new_nonce(pair):
    pair.route().lose_the_next_interest()
    pair.ask()
    pair.clock.run(5)
    assert pair.got == [(b"x", "a")]
    assert len(pair.interests) == len({nonce for _, nonce in pair.interests}) == 2


def test_without_a_route_it_backs_off_says_why_and_succeeds_once_routed(pair):
    ask = pair.ask()
    pair.clock.run(10)
    pauses = [round(b[0] - a[0], 3) for a, b in pairwise(pair.interests)]
    assert pauses == sorted(pauses) and pauses[0] < 0.3 and 0.5 <= pauses[-1] <= 1
    assert len({nonce for _, nonce in pair.interests}) == len(pair.interests)
    assert ask.trouble == ("timeout" if type(pair.forwarder.core) is KINDS["ndnd"] else "no route")
    pair.route().clock.run(1)
    assert pair.got == [(b"x", "a")]


def test_a_long_poll_always_has_an_interest_waiting_and_takes_silence_for_no_trouble(pair):
    pair.route().content = None
    ask = pair.ask(long_poll=True)
    pair.clock.run(10.3)
    assert ask.trouble is None and len(pair.interests) < 15
    pair.held[-1].reply(pair.a.sign(NAME, b"at last"))
    pair.clock.run(0.001)
    assert pair.got == [(b"at last", "a")]


def test_a_long_poll_that_is_hurried_does_not_wait_for_its_renewal():
    pair = Pair().route()
    pair.lose_the_next_interest()
    pair.ask(long_poll=True).hurry()
    pair.clock.run(0.1)
    assert pair.got == [(b"x", "a")]


def test_it_survives_a_restart_of_the_forwarder(pair):
    pair.route().ask()
    pair.forwarder.restart(down=2)
    pair.clock.run(4)
    assert pair.got == [(b"x", "a")]


def test_an_altered_copy_in_a_cache_is_counted_and_got_round(pair):
    face = pair.route().net.face(pair.producer)
    pair.content = b"genuine"

    def alter_once(frame, sender):
        if sender is not pair.producer:
            return frame
        face.hook = None
        return altered(frame, b"genuine")

    face.hook = alter_once
    pair.ask()
    pair.clock.run(2)
    assert pair.got == [(b"genuine", "a")]
    assert pair.consumer.drops.counts["bad signature"] == 1


def test_a_packet_signed_by_another_node_than_the_expected_one_is_refused():
    pair = Pair().route()
    pair.ask(signed_by="c")
    pair.clock.run(5)
    assert pair.got == [] and 1 < pair.consumer.drops.counts["wrong signer"] < 25


def test_a_packet_that_the_caller_finds_malformed_is_counted_and_asked_for_again():
    pair = Pair().route()

    def picky(data, signer):
        if data.content == b"x":
            pair.content = b"better"
            raise Malformed("not good enough")
        pair.got.append(data.content)

    pair.ask(picky)
    pair.clock.run(1)
    assert pair.got == [b"better"] and pair.consumer.drops.counts["malformed"] == 1


def test_a_cancelled_fetch_sends_and_delivers_nothing_more():
    pair = Pair().route()
    pair.ask().cancel()
    pair.clock.run(5)
    assert pair.got == [] and len(pair.interests) == 1


@pytest.mark.parametrize("long_poll", [False, True])
def test_it_gets_round_a_forwarder_that_will_not_ask_a_next_hop_which_has_itself_asked(long_poll):
    pair = Pair("ndnd")
    pair.ask(long_poll=long_poll)
    pair.clock.run(0.1)
    pair.net.face(pair.producer).send(make_interest(NAME, b"1234", 1000))
    pair.route().clock.run(5)
    assert pair.got == [(b"x", "a")]
