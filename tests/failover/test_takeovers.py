"""Daemons with two copies go on by themselves when one is lost, and the results are those of an unbroken run."""

import time
from random import Random

import pytest

from tests.failover.fleet import FAILOVER_SECONDS, KILLS, NOW_A_SPARE, SEED, THREE_NODES
from tests.support.daemons import hosts, until

SINKS = {"write/1", "witness/1"}


def victims(fleet, count):
    """Yield a node and its instances whenever all copies are there.

    It aims at instances until each has been hit, then at any node, and so on. With only three nodes, all new backups
    would go to the same one, and soon that would run everything. So this adds a fourth.
    """
    fleet.start("spare")
    random, spared = Random(SEED), set(hosts(fleet.shows(bool)))
    for _ in range(count):
        places = hosts(fleet.protected())
        victim = places[random.choice(sorted(spared))] if spared else random.choice(sorted(fleet.up))
        instances = {instance for instance, node in places.items() if node == victim}
        spared = spared - instances if spared else set(places)
        print(f"hitting node {victim}, which has {sorted(instances)}")
        time.sleep(0.1 * random.random())
        yield victim, instances


@pytest.mark.timeout(180 + 30 * KILLS)
def test_random_losses_of_nodes_with_their_state_leave_every_output_exactly_once(fleet):
    for number, (victim, _) in enumerate(victims(fleet, KILLS)):
        fleet.lose(victim)
        fleet.start(f"new{number}")
        fleet.outputs.grow()
    assert fleet.protected()["takeovers"]
    fleet.finish_exactly()


@pytest.mark.timeout(180 + 30 * KILLS)
def test_owners_that_are_frozen_until_they_have_been_replaced_leave_every_output_exactly_once(fleet):
    for victim, instances in victims(fleet, KILLS):
        process, thaw = fleet.up[victim], fleet.freeze(victim)
        fleet.replaced(victim)
        if not instances & SINKS:  # a frozen node keeps its locks on the files that it writes
            fleet.outputs.grow()
        said = len(process.log)
        thaw()
        until(lambda: NOW_A_SPARE in process.log[said:], lambda: process.log)  # noqa: B023
        fleet.outputs.grow()
    fleet.finish_exactly()


def test_a_node_that_returns_with_old_state_becomes_a_spare_and_says_so(fleet):
    places = hosts(fleet.protected())
    fleet.crash(victim := places["add/1"])
    fleet.replaced(victim)
    fleet.outputs.grow()
    returned = fleet.start(victim, THREE_NODES[victim]).says(NOW_A_SPARE)
    assert victim not in hosts(fleet.protected()).values()
    fleet.lose(places["numbers/1"])
    returned.says("keeping a copy of")
    fleet.protected()
    fleet.finish_exactly()


def test_a_minority_takes_nothing_over(fleet):
    before = fleet.protected()
    rows = before["actors"]["add"]["instances"]
    (survivor,) = [backup["node"] for backup in rows[0]["backups"]]
    others = set(fleet.up) - {survivor}
    for name in others:
        fleet.crash(name)
    time.sleep(3 * FAILOVER_SECONDS)
    alone = fleet.shows(bool)
    assert (hosts(alone), alone["takeovers"]) == (hosts(before), before["takeovers"])
    assert "disconnected" in [problem["kind"] for problem in alone["problems"]]
    for name in others:
        fleet.start(name, THREE_NODES[name])
    fleet.outputs.grow()
    fleet.finish_exactly()
