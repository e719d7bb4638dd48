import subprocess
import sys
from contextlib import ExitStack
from hashlib import sha256
from itertools import pairwise
from random import Random
from uuid import uuid4

import pytest
from Cryptodome.PublicKey import ECC
from ndn import encoding as ndn
from ndn.app_support import nfd_mgmt
from ndn.security.validator.known_key_validator import verify_ecdsa

from iceflow.net.packets.name import digits, from_uri, to_uri
from iceflow.net.packets.packet import make_data, make_interest
from iceflow.net.packets.tlv import nni, tlv
from iceflow.net.security.keys import Anchor
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.registrar import Registrar
from iceflow.testing import VirtualClock
from tests.forwarder.clients import Client
from tests.sim.network import Network, parse
from tests.support.forwarders import forwarder_uri

A, B = from_uri("/a"), from_uri("/b")


class Bench:
    """A registrar at a simulated forwarder. While `refusal` is set, every answer is replaced by that code."""

    def __init__(self):
        self.clock = VirtualClock()
        self.net = Network(self.clock, Random(1))
        self.host = self.net.forwarder()
        self.endpoint = self.net.endpoint(self.host, hook=self.hook)
        self.registrar = Registrar(self.endpoint)
        self.commands, self.times, self.done, self.refusal = [], [], [], None

    def hook(self, frame, sender):
        if sender is self.endpoint:
            self.commands.append(frame)
            self.times.append(self.clock.now())
        elif self.refusal:
            return make_data(parse(frame)[1].name, tlv(101, tlv(102, nni(self.refusal)) + tlv(103, b"not you")))
        return frame

    def issue(self):
        """Give the endpoint a key, and return its certificate."""
        keys = Anchor.create(A, self.clock.wall(), random=Random(2)).issue("node", now=self.clock.wall())
        KeyedTrust(keys, self.endpoint)
        return keys.own

    def accept_only(self, is_accepted):
        """Refuse the commands whose signature `is_accepted` rejects, as an NFD with a policy does."""

        def hook(frame, sender):
            if sender is self.endpoint:
                self.refusal = None if is_accepted(ndn.parse_interest(frame)[3]) else 403
            return self.hook(frame, sender)

        self.net.face(self.endpoint).hook = hook

    def on_done(self):
        self.done.append(self.clock.now())

    @property
    def routes(self):
        return {prefix: routes[0].flags for prefix, routes in self.host.core.routes.rib.entries.items()}


@pytest.fixture
def bench():
    return Bench()


def test_commands_are_python_ndns_and_signed_as_nfd_requires(bench):
    bench.registrar.multicast(A)
    bench.registrar.register(A, capture=True)
    bench.clock.run(0)
    bench.registrar.unregister(A)
    expected = [
        nfd_mgmt.make_command_v2("strategy-choice", "set", name="/a", strategy="/localhost/nfd/strategy/multicast"),
        nfd_mgmt.make_command_v2("rib", "register", name="/a", flags=3),
        nfd_mgmt.make_command_v2("rib", "unregister", name="/a"),
    ]
    infos = []
    for wire, command in zip(bench.commands, expected, strict=True):
        name, _, _, signature = ndn.parse_interest(wire)
        assert b"".join(name[:-1]) == b"".join(command)
        assert signature.digest_value_buf == sha256(b"".join(signature.digest_covered_part)).digest()
        infos.append(signature.signature_info)
    assert len({info.signature_nonce for info in infos}) == 3
    assert all(first.signature_time < second.signature_time for first, second in pairwise(infos))
    assert abs(infos[0].signature_time / 1000 - bench.clock.wall()) < 1


def test_two_processes_never_share_a_key_and_so_a_timestamp_sequence(bench):
    other = bench.net.endpoint(bench.host, hook=lambda frame, sender: bench.commands.append(frame))
    Registrar(other).register(A)
    bench.registrar.register(A)
    bench.clock.run(0.1)
    keys = [b"".join(ndn.parse_interest(wire)[3].signature_info.key_locator.name) for wire in bench.commands]
    assert len(keys) == len(set(keys)) == 2


def test_a_forwarder_that_trusts_only_the_nodes_certificate_accepts_its_first_command(bench):
    certificate = bench.issue()
    bench.accept_only(
        lambda signature: (
            b"".join(signature.signature_info.key_locator.name) == certificate.name
            and verify_ecdsa(ECC.import_key(certificate.data.content), signature)
        )
    )
    bench.registrar.register(A, bench.on_done)
    bench.clock.run(1)
    assert len(bench.done) == len(bench.commands) == 1


def test_a_key_whose_timestamps_another_process_has_used_up_does_not_hold_a_node_back(bench, caplog):
    certificate = bench.issue()
    bench.accept_only(lambda signature: b"".join(signature.signature_info.key_locator.name) != certificate.name)
    bench.registrar.register(A, bench.on_done)
    bench.clock.run(0.05)
    assert (len(bench.done), caplog.messages) == (1, [])


def test_timestamps_follow_a_clock_that_has_stepped_far_back(bench):
    bench.issue()
    key, now = bench.endpoint.command_key, bench.clock.wall()
    signed = [key.sign(A, wall, bytes(8)) for wall in (now, now - 1, now - 3600)]
    wires = [make_interest(name, b"1234", trailer=trailer) for name, trailer in signed]
    times = [ndn.parse_interest(wire)[3].signature_info.signature_time - int(now * 1000) for wire in wires]
    assert times == [0, 1, -3_600_000]


@pytest.mark.parametrize("keyed", [True, False])
def test_a_refused_route_is_reported_with_the_certificate_that_the_forwarder_must_trust(bench, caplog, keyed):
    wanted = to_uri(bench.issue().name) if keyed else "needs --keys"
    bench.refusal = 403
    bench.registrar.register(A)
    bench.clock.run(5)
    (message,) = caplog.messages
    assert wanted in message and "node.cert" in message and "rib.localhost_security" in message


def test_ten_prefixes_take_one_round_trip(bench):
    for n in range(10):
        bench.registrar.register(digits(n), bench.on_done)
    bench.clock.run(1)
    assert bench.done == [2 * bench.net.face(bench.endpoint).delay] * 10


def test_what_is_still_wanted_is_repeated_after_a_restart_without_calling_back_again(bench):
    bench.registrar.register(A, bench.on_done, capture=True)
    bench.registrar.register(B)
    bench.registrar.multicast(A, bench.on_done)
    bench.clock.run(1)
    bench.registrar.unregister(B)
    bench.clock.run(1)
    assert bench.routes == {A: 3}
    bench.host.restart(down=5)
    bench.clock.run(5.1)
    assert (bench.routes, bench.host.core.strategy_for(A).name, len(bench.done)) == ({A: 3}, "multicast", 2)


def test_lost_commands_are_sent_again(bench):
    bench.net.face(bench.endpoint).loss = 0.4
    for n in range(10):
        bench.registrar.register(digits(n), bench.on_done)
    assert bench.clock.run_until(lambda: len(bench.done) == 10)
    assert len(bench.commands) > len(bench.routes) == 10


def test_a_refused_route_is_retried_ever_more_slowly_and_reported_once(bench, caplog):
    bench.refusal = 403
    bench.registrar.register(A, bench.on_done)
    bench.clock.run(30)
    gaps = [second - first for first, second in pairwise(bench.times)]
    assert not bench.done and gaps[0] < 0.02 and 1 <= gaps[-1] <= 2.01 and gaps[-1] != gaps[-2]
    (message,) = caplog.messages
    assert "/a" in message and "403 not you" in message
    bench.refusal = None
    assert bench.clock.run_until(lambda: bench.done, 3)


def test_a_refused_strategy_is_reported_with_the_remedy_and_counts_as_done(bench, caplog):
    bench.refusal = 403
    bench.registrar.multicast(A, bench.on_done)
    bench.clock.run(30)
    assert len(bench.done) == 1 and bench.times[-1] < 0.1
    assert "nfdc strategy set /a /localhost/nfd/strategy/multicast" in caplog.text


def test_the_last_command_for_a_prefix_wins(bench):
    bench.clock.run(0)
    bench.registrar.register(A, bench.on_done)
    bench.registrar.unregister(A)
    bench.registrar.register(B)
    bench.registrar.unregister(B)
    bench.registrar.register(B)
    bench.clock.run(5)
    assert (bench.routes, bench.done) == ({B: 1}, [])


PRODUCER = """
import asyncio, random, sys
from iceflow.net import clock
from iceflow.net.packets import name, packet
from iceflow.net.transport import connections, endpoint, registrar

async def main(uri, prefix):
    end = endpoint.Endpoint(connections.SocketFace(uri), clock.LoopClock(), random.Random())
    end.serve(prefix, lambda request: request.reply(packet.make_data(request.name, sys.argv[2].encode())))
    routes = registrar.Registrar(end)
    print("ready", flush=True)
    await asyncio.to_thread(input)
    for n in range(10):
        routes.register(prefix + name.digits(n), lambda: print("registered", flush=True))
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main(sys.argv[1], name.generic(sys.argv[2])))
"""


async def test_twenty_processes_register_at_once():
    labels = [uuid4().hex for _ in range(20)]
    with forwarder_uri() as uri, Client(uri) as consumer, ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        commands = [[sys.executable, "-c", PRODUCER, uri, label] for label in labels]
        producers = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        assert {producer.stdout.readline() for producer in producers} == {b"ready\n"}
        for producer in producers:
            producer.stdin.write(b"go\n")
        assert {producer.stdout.readline() for producer in producers for _ in range(10)} == {b"registered\n"}
        for label in labels:
            assert [await consumer.fetch(f"/{label}/{n}") for n in range(10)] == [label.encode()] * 10
