"""Interests come from anyone, and so do replies until they are verified."""

import zlib
from random import Random

import pytest

from iceflow.net.packets.name import generic, segment, split, version
from iceflow.net.packets.packet import make_data
from iceflow.net.security.signing import Signer
from iceflow.net.transport.registrar import Registrar
from iceflow.sync import FullSync
from iceflow.sync.wire import MAX_STATE_BYTES, deflate, encode_state
from tests.sim.network import parse
from tests.sync.group import GROUP, Group, prefix

HOUR_MS = 3_600_000


def ignore(*_):
    pass


def forge(name, content, last=0):
    return make_data(name, content, freshness_ms=HOUR_MS, final_block=segment(last), sign=lambda _: bytes(32))


def sign(name, content, last=0):
    return make_data(name, content, freshness_ms=HOUR_MS, final_block=segment(last))


def poison(group, make):
    """Answer the next sync Interest with a packet that stays fresh in the forwarder's cache, and leave."""
    endpoint = group.net.endpoint(group.hosts[0])

    def answer(request):
        request.reply(make(request.name + version(0) + segment(0)))
        endpoint.close()

    endpoint.serve(GROUP, answer)
    Registrar(endpoint).register(GROUP)
    group.clock.run(2)


@pytest.mark.parametrize("kind", ["iceflow", "ndnd"])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda name: forge(name, deflate(encode_state([(prefix(0), 10**6)]))), "bad signature"),
        (lambda name: sign(name, deflate(encode_state([(prefix(0), 1)]))), None),
        (lambda name: sign(name, b"", last=3), None),
        (lambda name: sign(name, b"not zlib"), "malformed"),
        (lambda name: sign(name, deflate(bytes(MAX_STATE_BYTES + 1))), "malformed"),
        (lambda name: sign(name, b"", last=10**9), "malformed"),
        (lambda name: sign(name + generic("more"), b""), "malformed"),
    ],
    ids=["forged", "replayed", "unfinished", "garbage", "bomb", "endless", "misnamed"],
)
def test_a_bad_reply_in_a_cache_changes_nothing_and_delays_little(kind, make, reason):
    group = Group(kind)
    a, b = group.settled(2)
    poison(group, make)
    assert group.agreed()
    assert reason is None or b.endpoint.drops.counts[reason] > 0
    a.publish(prefix(0), 2)
    assert group.time_to_agree() < 0.6


def test_a_forged_later_segment_is_refused_and_the_reply_fetched_anew():
    group = Group(hosts=2)
    a = group.join()
    for n in range(200):
        a.publish(prefix(n), 1)
    group.clock.run(1)

    def alter_once(frame, sender):
        kind, packet = parse(frame)
        if kind != "data" or split(packet.name)[-1] != segment(1):
            return frame
        group.trunks[0].hook = None
        return forge(packet.name, bytes(100))

    group.trunks[0].hook = alter_once
    b = group.join()
    assert group.time_to_agree() < 0.1
    assert b.endpoint.drops.counts["bad signature"] == 1
    assert b.endpoint.drops.counts["malformed"] == 0, "the forged content was read"


class SlowTrust:
    """Decides after a delay, as when it must fetch a certificate."""

    certificate = b""

    def __init__(self, clock):
        self.clock = clock
        self.sign = make_data

    def verify(self, data, done):
        self.clock.call_later(0.3, lambda: done(Signer(None)))


def test_a_reply_takes_effect_only_once_it_is_verified_and_not_after_closing():
    group = Group()
    a, b = group.settled(2, trust=lambda drops: SlowTrust(group.clock))
    a.publish(prefix(0), 2)
    assert 0.3 < group.time_to_agree() < 0.31
    a.publish(prefix(0), 3)
    group.clock.run(0.1)
    b.sync.close()
    group.clock.run(1)
    assert b.updates[-1] == (prefix(0), 2)


class OtherKeys:
    certificate = b""

    def sign(self, name, content, **options):
        return make_data(name, content, sign=lambda _: bytes(32), **options)

    def verify(self, data, done):
        done(None)


@pytest.mark.parametrize("kind", ["iceflow", "ndnd"])
def test_a_stranger_who_always_answers_first_cannot_keep_members_apart(kind):
    group = Group(kind, 2, delay=0.01)
    for host in group.hosts:
        endpoint = group.net.endpoint(host)
        FullSync(endpoint, OtherKeys(), GROUP, ignore).publish(prefix(50), 1)
        Registrar(endpoint).register(GROUP)
    a, b = group.settled(2)
    for seq in range(2, 7):
        a.publish(prefix(0), seq)
        group.time_to_agree(3)
    assert b.sync.latest(prefix(50)) == 0


def test_a_flood_of_interests_is_counted_costs_few_signatures_and_stops_no_update():
    group = Group()
    a, _ = group.settled(2)
    flooder, random = group.net.endpoint(group.hosts[0]), Random(1)
    signed = a.trust.signed
    for n in range(2000):
        iblt = random.choice([random.randbytes(40), zlib.compress(bytes(10**5)), zlib.compress(random.randbytes(1440))])
        count = random.choice([b"\x00", b"\xff" * 8, b"odd"])
        flooder.express(GROUP + generic(iblt) + generic(count), ignore, ignore, can_be_prefix=True, lifetime=3600)
        group.clock.run(0.0001)
        if n == 1000:
            a.publish(prefix(0), 2)
            assert group.time_to_agree() < 0.01
    group.clock.run(1)
    assert a.endpoint.drops.counts["malformed"] > 500
    assert a.trust.signed - signed < 120
