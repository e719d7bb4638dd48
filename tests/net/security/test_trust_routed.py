"""Certificates fetched across simulated forwarders."""

from random import Random

import pytest

from iceflow.net.packets.name import from_uri
from iceflow.net.packets.packet import Data
from iceflow.net.security.keys import Anchor
from iceflow.net.security.signing import Signer
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.registrar import Registrar
from iceflow.testing import VirtualClock
from tests.sim.network import Network, parse


class Pair:
    """Node a signs, and node b, one link away, verifies."""

    def __init__(self, kind):
        self.clock = VirtualClock()
        net = Network(self.clock, Random(1))
        self.far, self.near = net.forwarder(kind), net.forwarder(kind)
        self.link = net.link(self.far, self.near, routes=["/app"])
        anchor = Anchor.create(from_uri("/app"), self.clock.wall(), random=net.random)
        signer, self.verifier = net.endpoint(self.far), net.endpoint(self.near)
        self.a = KeyedTrust(anchor.issue("a", now=self.clock.wall()), signer)
        self.b = KeyedTrust(anchor.issue("b", now=self.clock.wall()), self.verifier)
        self.registrar = Registrar(signer)
        self.clock.run(0.1)

    def register(self):
        self.registrar.register(from_uri("/app/node/a"))

    def verify(self):
        answers = []
        self.b.verify(Data(self.a.sign(from_uri("/app/count/1/head/n"), b"")), answers.append)
        self.clock.run(10)
        return answers


@pytest.fixture(params=["iceflow", "nfd", "ndnd"])
def pair(request):
    return Pair(request.param)


def test_a_certificate_arrives_though_its_route_comes_late(pair):
    pair.clock.call_later(1.5, pair.register)
    assert pair.verify() == [Signer("a")]


def test_a_certificate_arrives_though_the_forwarder_restarts_during_the_fetch(pair):
    pair.register()
    pair.clock.call_later(0.0005, lambda: pair.near.restart(down=0.5))
    assert pair.verify() == [Signer("a")]


def test_a_certificate_arrives_though_a_cache_keeps_an_altered_copy(pair):
    good, altered = pair.a.certificate, []

    def alter(frame, sender):
        kind, packet = parse(frame)
        if kind == "data" and packet.wire == good:
            altered.append(frame)
            return frame[:-1] + bytes([frame[-1] ^ 1])
        return frame

    pair.register()
    pair.clock.run(0.1)
    pair.link.hook = alter
    assert pair.verify() == [Signer("a")]
    assert len(altered) == 1


def test_a_partition_is_reported_and_forgotten_when_it_heals(pair):
    pair.register()
    pair.link.cut()
    assert pair.verify() == [None]
    assert pair.verifier.drops.counts == {"no certificate": 1}
    pair.link.heal()
    assert pair.verify() == [Signer("a")]
