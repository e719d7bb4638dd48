"""What a group promises, on simulated networks. Times are virtual; renewals are at least 0.6 s apart."""

from functools import partial
from random import Random

import pytest

from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import SEGMENT, VERSION, generic, split
from iceflow.net.packets.tlv import tlv
from iceflow.net.security.signing import SIGNATURE_BYTES
from iceflow.sync import table
from tests.sim.network import parse
from tests.sync.group import GROUP, CountingTrust, Group, prefix

forwarders = pytest.mark.parametrize("kind", ["iceflow", "nfd", "ndnd"])


def record(member):
    """The (kind, packet) of everything that the member sends from now on."""
    sent = []

    def hook(frame, sender):
        if sender is member.endpoint:
            sent.append(parse(frame))
        return frame

    member.link.hook = hook
    return sent


@forwarders
def test_an_update_takes_half_a_round_trip_and_is_reported_only_to_others(kind):
    group = Group(kind)
    a, b, c = group.settled(3)
    a.publish(prefix(0), 70_000)
    assert group.time_to_agree() == pytest.approx(2 * a.link.delay)
    assert b.updates[-1] == c.updates[-1] == (prefix(0), 70_000)
    assert prefix(0) not in dict(a.updates)


def test_a_lower_number_is_ignored():
    group = Group()
    a, b = group.settled(2)
    for seq in (9, 4, 0):
        a.publish(prefix(0), seq)
    assert a.sync.latest(prefix(0)) == 9
    group.time_to_agree()
    b.publish(prefix(0), 8)
    group.clock.run(2)
    assert [m.sync.latest(prefix(0)) for m in (a, b)] == [9, 9]
    assert a.sync.latest(prefix(5)) == 0


def test_publications_are_announced_at_most_every_min_interval():
    group = Group()
    a, b = group.settled(2, min_interval=0.05)
    b.updates.clear()
    for n in range(5000):
        group.clock.call_later(n / 5000, partial(a.publish, prefix(0), n + 2))
    group.clock.run(1.1)
    assert b.updates[0] == (prefix(0), 2)
    assert b.updates[-1] == (prefix(0), 5001)
    assert 20 <= len(b.updates) <= 21


def test_a_number_learned_below_an_unannounced_one_is_not_news():
    group = Group()
    a, b = group.settled(2, min_interval=0.3)
    a.publish(prefix(0), 2)
    group.time_to_agree()
    a.publish(prefix(1), 9)
    b.publish(prefix(1), 5)
    group.time_to_agree()
    assert (prefix(1), 5) not in a.updates
    assert b.sync.latest(prefix(1)) == 9


@forwarders
@pytest.mark.parametrize("seq", [1, 10**9])
def test_a_newcomer_and_a_group_exchange_what_they_have_without_a_timer(kind, seq):
    group = Group(kind)
    group.settled(5)
    group.join().publish(prefix(99), seq)
    assert group.time_to_agree() < 0.002


@forwarders
@pytest.mark.parametrize("hosts", [1, 3])
def test_twenty_members_that_start_together_agree_before_any_renewal(kind, hosts):
    group = Group(kind, hosts)
    for n in range(20):
        group.join().publish(prefix(n), 1)
    assert group.time_to_agree() < 0.3


class LargestSignatures(CountingTrust):
    def sign(self, *args, **kwargs):
        packet = super().sign(*args, **kwargs)
        return tlv(6, packet[4 if packet[1] == 253 else 2 :] + tlv(200, bytes(SIGNATURE_BYTES)))


@forwarders
def test_a_difference_too_large_to_decode_arrives_in_segments_that_fit_a_packet(kind):
    group = Group(kind, 2, name=GROUP + generic(bytes(400)))
    a, b = group.settled(2, trust=LargestSignatures)
    group.trunks[0].cut()
    for n in range(600):
        (a, b)[n % 2].publish(prefix(n), 2**40 + n)
    group.clock.run(2)
    sent = record(a)
    group.net.heal()
    group.time_to_agree(1)
    names = [split(packet.name[len(group.name) :]) for kind, packet in sent if kind == "data"]
    assert len(names) > 5
    assert {tuple(component[0] for component in name) for name in names} == {(8, 8, VERSION, SEGMENT)}
    assert not any("too large" in member.endpoint.drops.counts for member in (a, b))


@forwarders
def test_a_restarted_member_learns_everything_and_its_committed_numbers_spread(kind):
    group = Group(kind)
    a, b, _ = group.settled(3)
    a.publish(prefix(0), 5)
    group.time_to_agree()
    a.crash()
    again = group.join()
    again.publish(prefix(0), 6)
    assert group.time_to_agree() < 0.05
    assert b.updates[-1] == (prefix(0), 6)


@forwarders
def test_what_a_departed_member_published_is_passed_on(kind):
    group = Group(kind)
    a, _ = group.settled(2)
    a.publish(prefix(0), 7)
    a.sync.close()
    group.members.remove(a)
    group.time_to_agree()
    group.join()
    assert group.time_to_agree() < 0.002


def test_a_closed_member_is_silent():
    group = Group()
    a, b = group.settled(2)
    a.sync.close()
    sent, updates = record(a), list(a.updates)
    b.publish(prefix(1), 2)
    a.sync.publish(prefix(0), 2)
    a.sync.refresh()
    group.clock.run(3)
    assert (sent, a.updates) == ([], updates)


@forwarders
def test_a_reconnected_member_catches_up_at_once(kind):
    group = Group(kind)
    a, b = group.settled(2)
    b.link.disconnect(0.05)
    a.publish(prefix(0), 2)
    assert group.time_to_agree() < 0.06


@forwarders
def test_a_lost_announcement_costs_no_renewal(kind):
    group = Group(kind)
    a, _, _ = group.settled(3)
    a.link.hook = lambda frame, sender: None if parse(frame)[0] == "data" else frame
    a.publish(prefix(0), 2)
    group.clock.run(0.0001)
    a.link.hook = None
    assert group.time_to_agree() < 0.02


def test_a_lagging_member_asks_instead_of_answering_with_old_numbers():
    group = Group()
    a, b = group.settled(2)
    sent = record(b)
    a.link.hook = lambda frame, sender: None if parse(frame)[0] == "data" else frame
    a.publish(prefix(0), 50)
    group.clock.run(0.1)
    assert {kind for kind, _ in sent} == {"interest"}


def test_an_update_reaches_members_whose_interests_never_reached_the_publisher():
    group = Group()
    a, _ = group.settled(2)
    a.link.hook = lambda frame, sender: frame if sender is a.endpoint else None
    group.clock.run(2)
    a.publish(prefix(0), 2)
    assert group.time_to_agree() < 0.001


@forwarders
@pytest.mark.parametrize("publishers", [1, 4])
def test_a_busy_group_across_forwarders_does_not_fall_behind(kind, publishers):
    group = Group(kind, 3)
    members = group.settled(4)
    for seq in range(2, 40):
        for n in range(publishers):
            members[n].publish(prefix(n), seq)
        group.clock.run(0.01)
        assert all(m.sync.latest(prefix(n)) > seq - 8 for m in members for n in range(publishers))
    assert group.time_to_agree() < 0.1


def test_idle_members_only_renew_and_never_decode(monkeypatch):
    group = Group()
    a, *_ = group.settled(16)
    sent = record(a)
    monkeypatch.delattr(table, "inflate")
    group.clock.run(6)
    assert {kind for kind, _ in sent} == {"interest"}
    assert len(sent) <= 10


def storm(seed):
    """Returns the group after a few seconds of publishing under every fault."""
    random = Random(seed)
    group = Group(random.choice(["iceflow", "nfd", "ndnd"]), random.randint(1, 3), seed)
    committed = [{} for _ in range(random.randint(2, 6))]
    members = [group.join() for _ in committed]
    for _ in range(40):
        who, link, dice = random.randrange(len(members)), random.choice(group.net.links), random.random()
        if dice < 0.6:
            for n in random.sample(range(150), random.choice([1, 1, 1, 3, 90])):
                seq = committed[who][prefix(n)] = committed[who].get(prefix(n), 0) + random.choice([1, 1, 1000])
                members[who].publish(prefix(n), seq)
        elif dice < 0.75:
            link.set(loss=random.random() / 2, duplication=random.random() / 3, jitter=random.random() / 20)
        elif dice < 0.82:
            link.cut()
        elif dice < 0.9:
            link.heal()
        elif dice < 0.93:
            random.choice(group.hosts).restart(0.1)
        else:
            members[who].crash()
            members[who] = group.join()
            for name, seq in committed[who].items():
                members[who].publish(name, seq)
        group.clock.run(random.choice([0, 0.001, 0.02, 0.3]))
    return group


@pytest.mark.parametrize("seed", range(25))
def test_the_group_agrees_after_loss_reordering_partitions_and_restarts(seed):
    group = storm(seed)
    group.net.heal()
    assert group.time_to_agree() < 4


@forwarders
def test_the_group_agrees_while_a_fifth_of_all_packets_are_lost(kind):
    group = Group(kind, 2)
    members = group.settled(4)
    for member in members:
        member.link.set(loss=0.2, duplication=0.1, jitter=0.005)
    for n in range(300):
        members[n % 4].publish(prefix(n), 2)
    assert group.time_to_agree(30) < 10


def test_one_seed_gives_one_history():
    first, second = ([member.updates for member in storm(3).members] for _ in range(2))
    assert any(first)
    assert first == second


def test_a_group_whose_replies_could_not_fit_a_packet_is_refused():
    with pytest.raises(ConfigError, match="lower expected_entries"):
        Group().join(expected_entries=500)


def test_what_others_could_not_read_is_not_published():
    sync = Group().join().sync
    with pytest.raises(ValueError, match="not an encoded name"):
        sync.publish(b"/a/b", 1)
    with pytest.raises(ValueError, match="64 bits"):
        sync.publish(prefix(0), 2**64)


def test_a_full_group_refuses_new_prefixes_and_still_spreads_known_ones(monkeypatch):
    monkeypatch.setattr(table, "MAX_ENTRIES", 3)
    group = Group()
    a, b = group.settled(2)
    a.publish(prefix(2), 1)
    b.publish(prefix(3), 1)
    with pytest.raises(ConfigError, match="use several groups"):
        a.sync.publish(prefix(4), 1)
    group.clock.run(2)
    a.publish(prefix(0), 2)
    group.clock.run(2)
    assert (b.sync.latest(prefix(0)), b.sync.latest(prefix(2))) == (2, 0)
    assert b.endpoint.drops.counts["sync group full"] > 0
