"""How whole nodes, in simulation, come to agree that a run is done or has failed."""

import pytest

from iceflow.model.errors import FlowError
from tests.cluster.flows import DOUBLED, daemons, doubling, finish, listing


def leave_when_all_know(world):
    """Stop each node as --until-done does, but without its short delay. Return the nodes' reports."""
    reports = {}

    def all_left():
        for host in world.hosts.values():
            if host.name not in reports and host.node.ending_known_to_all():
                reports[host.name] = host.node.report()
                world.restart(host.name, down=1.0)  # it returns, so that the others get its acknowledgement
        return len(reports) == len(world.hosts)

    world.run_until(all_left)
    return reports


@pytest.mark.parametrize("seed", range(8))
def test_no_node_leaves_before_the_others_know_the_end_and_have_its_counts(seed):
    world = daemons({"a": ["read"], "b": ["double"], "c": ["out"]}, seed, forwarders=3, delay=0.02)
    for link in world.net.links:
        link.set(loss=0.03, jitter=0.02)
    for report in leave_when_all_know(world).values():
        assert report["done"]
        assert [sum(i["records_out"] for i in actor["instances"]) for actor in report["actors"].values()] == [
            100,
            100,
            0,
        ]


def test_a_node_that_was_down_at_the_end_learns_it_from_any_node_that_is_started_again():
    world = daemons({"a": ["read"], "b": ["double"], "c": ["out"], "d": []}, start=False)
    world.start("a")
    world.start("d")
    world.run(5)
    world.crash("d")
    world.start("b")
    world.start("c")
    world.run(10)
    assert world.hosts["b"].node.ending() is True
    assert not world.hosts["b"].node.ending_known_to_all()
    for name in "abc":
        world.crash(name)
    world.start("d")
    world.run(10)
    assert world.hosts["d"].node.ending() is False
    world.start("b")
    world.run_until(world.hosts["d"].node.ending_known_to_all)


def failing_while(broken):
    def double(n):
        if broken and n == 50:
            raise ValueError("fifty")
        return 2 * n

    return doubling(double=double)


def test_a_node_that_joins_a_failed_run_hears_of_the_failure_and_does_not_dismiss_it():
    world = daemons({"a": ["read", "double"]}, flow=failing_while([True]))
    world.run_until(lambda: world.errors)
    world.add("b", listing(world, "out"))
    world.start("b")
    world.run(3)
    for host in world.hosts.values():
        assert isinstance(host.node.ending(), FlowError)
        assert "ValueError: fifty" in str(host.node.ending())


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_starting_again_after_failures_tries_again_in_either_order_and_keeps_no_pile_of_them(order):
    broken = [True]
    world = daemons(flow=failing_while(broken))
    for attempt in range(4):
        world.run_until(world.hosts["a"].node.ending_known_to_all)
        assert isinstance(world.hosts["a"].node.ending(), FlowError)
        for name in order:
            world.crash(name)
        world.run(11)
        world.errors.clear()
        broken[:] = [True] * (attempt < 3)
        world.start(order[0])
        world.run(1)
        assert broken or world.hosts[order[0]].node.ending() is False
        world.start(order[1])
    assert finish(world) == DOUBLED
    for outcome in world.hosts["a"].node.membership.flowgraph.outcomes.values():
        assert len(outcome.failures) + len(outcome.dismissed) + len(outcome.seen) <= 3
