"""How changes to the flowgraph spread between whole nodes, and what that costs."""

from collections import Counter
from random import Random

import pytest

from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.flowgraph.gossip import Notice
from iceflow.cluster.flowgraph.replica import fetch_state
from iceflow.codec.messages import encode
from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import generic
from tests.cluster.flows import PAIR, daemons, doubling
from tests.sim.network import parse
from tests.sim.world import Listed


def endless():
    return doubling(Listed(endless=True))


def idle(spares, seed=0, **options):
    nodes = PAIR | {f"n{n}": [] for n in range(spares)}
    world = daemons(nodes, seed, flow=endless(), **options)
    world.run(6)
    return world


def write(world, name, version):
    world.hosts[name].node.membership.endings.note_settled(InstanceId("double", 1), version)


def agreed(world):
    memberships = [host.node.membership for host in world.hosts.values() if host.up]
    return all(m and m.flowgraph.outcomes == memberships[0].flowgraph.outcomes for m in memberships)


def count_sent(world):
    """Count the notices, and the bytes of changes and of states, that nodes send from now on."""
    sent = Counter()

    def count(frame, sender):
        kind, packet = parse(frame)
        if sender not in world.net.forwarders:
            if packet.name.startswith(world.names.notices):
                sent["notices"] += 1
            elif kind == "data" and generic("conf") in packet.name:
                sent["states" if b"state-" in packet.name else "changes"] += len(frame)
        return frame

    for host in world.hosts.values():
        world.net.face(host.endpoint).hook = count
    return sent


def test_a_change_is_sent_by_its_writer_and_the_coordinator_and_idle_nodes_send_a_notice_a_second_between_them():
    world = idle(8, forwarders=3)
    sent = count_sent(world)
    world.run(10)
    assert sent.keys() == {"notices"} and sent["notices"] <= 12
    for name in world.hosts:
        write(world, name, 1)
    world.run(0.1)
    assert agreed(world)
    world.run(3)
    assert sent["changes"] < 600 * len(world.hosts) and not sent["states"]


def test_a_burst_of_writes_makes_few_changes():
    world = idle(8)
    sent = count_sent(world)
    for version in range(1, 101):
        write(world, "b", version)
        world.run(0.001)
    world.run(0.1)
    assert agreed(world) and sent["changes"] < 8 * 400 and not sent["states"]


def test_a_node_that_was_down_fetches_only_what_it_lacks_and_the_writer_may_have_gone_for_good():
    world = idle(8, keys=True)
    whole = len(world.hosts["a"].node.membership.flowgraph.encode())
    world.crash("n0")
    write(world, "n1", 5)
    world.run(1)
    world.crash("n1")
    sent = count_sent(world)
    world.start("n0")
    world.run_until(lambda: agreed(world), limit=3)  # it first waits for n1 to tell of revocations
    assert 0 < sent["states"] < whole


@pytest.mark.parametrize("gone", ["crashed", "drained"])
def test_changes_spread_when_the_first_coordinator_has_gone_for_good(gone):
    world = idle(4) if gone == "crashed" else daemons({"a": Offer(), "b": Offer(), "n0": Offer()}, flow=endless())
    world.run(6)
    if gone == "drained":
        assert world.carry_out("drain", "a") is None
    world.crash("a")
    for name in ("b", "n0"):
        write(world, name, 3)
    world.run_until(lambda: agreed(world), limit=4 if gone == "crashed" else 0.1)


def test_a_larger_replica_that_cannot_be_fetched_does_not_keep_the_others_apart():
    """So it is with a revoked node that is still up, whose notices nobody can tell from a member's."""
    world = idle(2)
    world.crash("a")
    endpoint, stranger = world.net.endpoint(world.net.forwarders[0]), Notice("x", "x", 1, 1, 1, 10**6, b"x")

    def announce():
        stranger.nonce = endpoint.random.randbytes(2)
        endpoint.express(world.names.notices + generic(encode(stranger)), lambda _: None, lambda _: None)
        world.clock.call_later(1.5, announce)

    announce()
    world.run(60)
    write(world, "b", 3)
    world.run_until(lambda: agreed(world), limit=20)


@pytest.mark.parametrize("coordinator", ["up", "down"])
def test_a_large_write_crosses_a_path_so_slow_that_its_fetch_takes_half_a_minute(coordinator):
    world = idle(1, forwarders=3)
    if coordinator == "down":
        world.crash("a")
    for link in world.net.links:
        link.set(delay=0.5)
    world.hosts["b"].node.membership.plans.replica.write("decided/9", bytes(200_000))
    world.run_until(lambda: "9" in world.hosts["n0"].node.membership.flowgraph.plans, limit=150)


def test_a_write_that_was_stored_and_never_published_spreads_after_a_restart():
    world = idle(1)
    replica = world.hosts["b"].node.membership.plans.replica
    replica.write("decided/9", b"stored")
    replica.commit()
    world.restart("b")
    world.run(0.1)
    assert all(host.node.membership.flowgraph.plans["9"] == b"stored" for host in world.hosts.values())


@pytest.mark.parametrize("seed", range(9))
def test_nodes_agree_after_any_writes_crashes_and_losses(seed):
    world, random = idle(3, seed, forwarders=[["iceflow", "nfd", "ndnd"][seed % 3]] * 3), Random(seed)
    for version in range(1, 80):
        for link in world.net.links:
            link.set(loss=0.1, jitter=0.05)
        host = random.choice(list(world.hosts.values()))
        if random.random() < 0.1:
            world.restart(host.name, down=random.random())
        elif host.up and host.node.membership:
            write(world, host.name, version)
        world.run(random.choice([0.001, 0.02, 0.3]))
    world.run(1)
    world.crash(random.choice(list(world.hosts)))
    world.net.heal()
    world.run_until(lambda: agreed(world), limit=8)
    assert not world.errors


@pytest.mark.parametrize("vector", [b"\xff", b"\x05\x01", b"\xff\xff\xff\xff\x0f", b"\x01" + b"\xff" * 30])
def test_a_question_with_a_damaged_state_vector_is_dropped(vector):
    world, states = idle(0), []
    a, b = (host.node.membership for host in world.hosts.values())
    fetch_state(a.network, "b", b.identity.store_id, 1, states.append, vector)
    world.run(0.1)
    assert not states and world.hosts["b"].endpoint.drops.counts["malformed"] == 1
    write(world, "b", 1)
    world.run(0.1)
    assert agreed(world)
