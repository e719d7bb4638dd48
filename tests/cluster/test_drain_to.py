"""`iceflow drain --to`, in simulation."""

from random import Random

import pytest

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from tests.cluster.flows import DOUBLED, daemons, doubling, finish
from tests.sim.faults import Faults
from tests.sim.process import SimWorker
from tests.sim.world import Listed, draw_setting


class Picky(Listed):
    def check(self):
        if SimWorker.running_on.name == "unfit":
            raise ice.ConfigError("its file is not here")


def running(seed=0, **options):
    """`listed` offers only what it has, and a drain without `to` would prefer `spare`."""
    gpu = ("gpu",)
    flow = doubling(source := Picky(range(50), endless=True), requires=gpu)
    world = daemons({}, seed, flow, **options)
    offers = {
        "first": Offer(world.offer(["read", "double"]).listed, labels=gpu),
        "listed": Offer(world.offer(["out"]).listed, labels=gpu),
        "plain": Offer(spare=True),
        **dict.fromkeys(["spare", "unfit"], Offer(spare=True, labels=gpu)),
    }
    for name, offer in offers.items():
        world.add(name, offer)
        world.start(name)
    world.run_until(lambda: len(world.results["out"]) == 50 and len(world.hosts["first"].node.membership.nodes) == 5)
    return world, source


def layout(world):
    membership = world.hosts["listed"].node.membership
    return {owner.node for owner in membership.plan.owners.values()}, membership.identity.coordinator


@pytest.mark.parametrize("seed", range(6))
def test_all_instances_and_the_role_go_to_the_named_node_through_faults(seed):
    setting = draw_setting(Random(seed))
    world, source = running(seed, keys=setting["keys"], flush_seconds=setting["flush_seconds"])
    faults = Faults(world)
    source.append(*range(50, 100))
    while (refusal := world.carry_out("drain", "first", to="listed")) is not None:
        assert "is down" in refusal
    faults.heal()
    source.end()
    assert finish(world) == DOUBLED
    assert layout(world) == ({"listed"}, "listed")


def test_a_node_that_cannot_take_everything_is_refused_with_the_cause_and_nothing_moves():
    world, _ = running()
    causes = {
        "first": "node 'first' cannot be drained to itself",
        "spar": "there is no node 'spar'; did you mean 'spare'?",
        "plain": "node 'plain' lacks the label 'gpu', which double/1 requires; start it with --label gpu",
        "unfit": "node 'unfit' could not run read/1: its file is not here",
    }
    for to, cause in causes.items():
        assert cause in world.carry_out("drain", "first", to=to)
    assert world.carry_out("drain", "plain") is None
    assert "node 'plain' has been drained" in world.carry_out("drain", "first", to="plain")
    world.crash("spare")
    assert "node 'spare' is down" in world.carry_out("drain", "first", to="spare")
    assert layout(world) == ({"first", "listed"}, "first")
