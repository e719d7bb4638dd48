"""Rescaling and draining, on whole nodes in simulation."""

import asyncio
import math
import operator

import pytest

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.keys.groups import group_owners, key_group
from iceflow.model.graph import InstanceId
from iceflow.model.limits import KEY_GROUPS
from iceflow.runtime.rescale.state import RescaleState
from iceflow.state.actor_state import State
from iceflow.stream.protocol.rescaling import Rescale
from tests.sim.flows.elastic import SHAPES, Elastic, events, run_seed
from tests.sim.world import Collect, Listed, Violation, World

APART = {"first": ["read", "out"], "second": ["a"], "third": ["b"]}


def under_way(shape="ordered", **setting):
    run = Elastic(shape, **{"nodes": APART, "batch": 16} | setting)
    run.feed(90)
    run.world.run_until(lambda: run.source.acknowledged >= 48)
    return run


def rows(world, actor):
    return [i.checkpoint for host in world.hosts.values() for i in host.node.instances.values() if i.id.actor == actor]


def test_key_groups_are_shared_evenly_and_no_more_move_than_must():
    for count in range(1, KEY_GROUPS):
        before, after = group_owners(count), group_owners(count + 1)
        sizes = [after.count(share) for share in range(count + 1)]
        assert max(sizes) - min(sizes) <= 1
        assert {new for old, new in zip(before, after, strict=True) if old != new} == {count}
    assert Rescale(1, "a", 4, 2).takers(1) == []


@pytest.mark.parametrize("shape", SHAPES)
def test_one_to_four_to_two_under_load_gives_every_result_once(shape):
    run = under_way(shape)
    for actor, count in (("a", 4), ("b", 4), ("a", 2), ("b", 2), ("a", 3)):
        assert run.carry_out("scale", actor, count) is None
        run.feed(30)
    run.finish()
    assert sum(record.records_in > 0 for record in rows(run.world, "a")) > 2


def test_each_instance_ends_with_the_state_of_its_own_keys_and_no_other():
    run = under_way()
    run.carry_out("scale", "b", 4)
    run.carry_out("scale", "b", 2)
    run.finish()
    keys = {key for key, _ in run.records}
    for number in range(1, 5):
        own = {key for key in keys if group_owners(2)[key_group(key)] == number - 1}
        assert set(State(run.world.disks[InstanceId("b", number)]).keys("state")) == own


def commits_of(change):
    """Runs `change` once, and gives how many commits it took."""
    run, seen = under_way(), []
    run.world.on_commit = lambda host, instance: seen.append(instance)
    change(run)
    return len(seen)


def scale_out(run):
    run.carry_out("scale", "a", 2)


def scale_in(run):
    hook, run.world.on_commit = run.world.on_commit, None
    run.carry_out("scale", "a", 3)
    run.world.on_commit = hook
    run.carry_out("scale", "a", 1)


def drain_the_coordinator(run):
    run.carry_out("drain", "first")


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("change", [scale_out, scale_in, drain_the_coordinator])
def test_a_crash_at_any_step_of_a_hand_over_loses_nothing(change, side, monkeypatch):
    """The source is quiet meanwhile, with records under way, so that every commit is a step of the change."""
    monkeypatch.setattr(Elastic, "carry_out", lambda run, *request: run.world.carry_out(*request))
    steps = commits_of(change)
    assert steps > 10
    for step in range(steps):
        run, left = under_way(), iter(range(step, -1, -1))

        def kill_once(host, instance, world=run.world, left=left):
            if next(left, None) == 0:
                world.clock.call_later(0.01, lambda: world.start(host.name))
                return side
            return None

        run.world.on_commit = kill_once
        change(run)
        run.feed(40)
        run.finish()


@pytest.mark.parametrize("seed", [*range(27), 154])
def test_random_changes_back_to_back_under_faults(seed):
    run_seed(seed)


def test_the_simulator_notices_a_new_owner_that_overtakes_the_old(monkeypatch):
    def race():
        """`a` changes while `b` is down. When that is back, it can reach the new owner but not the old."""
        run = under_way(options={"buffer_seconds": math.inf}, nodes={"spare": []} | APART, batch=1, pause=0.02)
        world = run.world
        world.carry_out("scale", "a", 2)
        outcome = world.request("scale", "a", 1)
        world.run_until(lambda: world.hosts["spare"].node.membership.plan.rescale)
        world.crash("third")
        world.net.face(world.hosts["first"].endpoint).disconnect(0.3)  # so that records come before the switch
        run.feed(60)
        world.run(4)
        world.restart("spare", down=3)
        world.start("third")
        world.run_until(lambda: outcome)
        run.finish()

    race()
    monkeypatch.setattr(RescaleState, "may_take", lambda *anything: True)
    with pytest.raises(Violation, match="extra"):
        race()


def test_a_change_that_comes_after_the_input_has_ended_changes_nothing():
    async def slow(number):
        await asyncio.sleep(0.05)
        return number

    flow, sink = ice.Flow("late"), Collect()
    flow.source(Listed(range(40), batch=40), name="read").map(slow, name="a").sink(sink, name="out")
    world = World(flow, nodes=2)
    world.run_until(lambda: any(record.finished for record in rows(world, "read")))
    outcome = world.request("scale", "a", 3)
    world.finish()
    world.run(1)
    assert outcome == [None] and sorted(sink.records) == list(range(40))


def test_a_drained_coordinator_can_be_switched_off_and_its_successor_rescales():
    nodes = {"first": ["read", "a", "out"], "second": ["b"], "spare": Offer(spare=True)}
    run = under_way(nodes=nodes, enrolled=False, keys=True, forwarders=["iceflow", "nfd", "ndnd"])
    world = run.world
    assert run.carry_out("drain", "first") is None
    world.run(1)
    assert not world.hosts["first"].disks and NodeIdentity.load(world.hosts["second"].store).coordinator == "second"
    world.crash("first")
    del world.hosts["first"]
    world.add("late", Offer(spare=True), 1)
    world.start("late")
    world.run(3)
    assert run.carry_out("scale", "b", 3) is None
    assert [str(instance) for instance in world.hosts["late"].disks] == ["b/2"]
    run.feed(50)
    run.finish()
    world.run(8)
    assert all(host.node.ending_known_to_all() for host in world.hosts.values())


def test_instances_of_a_loop_move_whole():
    flow, sink, source = ice.Flow("halving"), Collect(), Listed(range(1, 200), pause=0.01)
    numbers = flow.source(source, lambda n: n // 20, name="read")

    def halve(loop, inside):
        return inside.map(lambda n: n // 2, name="halve", instances=2).filter(bool), inside

    numbers.iterate(halve).sink(sink, name="out")
    world = World(flow, nodes=3)
    world.run_until(lambda: source.acknowledged > 50)
    assert [world.carry_out("drain", node) for node in ("n2", "n1")] == [None, None]
    world.finish()
    assert sorted(sink.records) == sorted(n >> s for n in range(1, 200) for s in range(n.bit_length()))


class Unkeyed(ice.Actor):
    def on_recv(self, port, records, tag):
        self.state.as_list("seen").extend(records)


class Misrouted(ice.Actor):
    def on_recv(self, port, records, tag):
        self.state.by_key("last").update(records)


REFUSED = {
    "whose input is split once": lambda flow, pairs: flow.source(Listed([]), name="x"),
    "in a loop": lambda flow, pairs: pairs.iterate(lambda loop, inside: inside.filter(callable, name="x"), 2),
    "its state 'seen' under no key": lambda flow, pairs: pairs.keyed_partition().apply(Unkeyed(), name="x"),
    "not a keyed_partition": lambda flow, pairs: pairs.apply(Misrouted(), name="x"),
    "not kept by key": lambda flow, pairs: pairs.keyed_gather(name="x"),
    "gets all that 'read' sends": lambda flow, pairs: pairs.broadcast().map(str, name="x"),
    "paired with those of 'y'": lambda flow, pairs: pairs.map(str, name="x", instances=2).map(str, name="y"),
    "with_time needs": lambda flow, pairs: pairs.map(tuple, name="x").with_time(operator.itemgetter(1)),
    "may have 1 to 2 instances, not 3": lambda flow, pairs: pairs.map(str, name="x", instances={"min": 1, "max": 2}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_an_actor_that_cannot_be_rescaled_is_refused_by_name_with_the_reason(reason):
    flow = ice.Flow("refusals")
    REFUSED[reason](flow, flow.source(Listed(events(30), endless=True), 1, name="read")).sink(Collect())
    world = World(flow, nodes=2)
    world.run(0.5)
    refusal = world.carry_out("scale", "x", 3)
    assert "actor 'x'" in refusal and reason in refusal


def test_nothing_is_begun_while_a_node_that_must_take_part_is_down():
    run = under_way()
    run.world.crash("third")
    assert "node 'third' is down, and it hosts b/1" in run.world.carry_out("scale", "a", 2)
    assert "node 'third' is down" in run.world.carry_out("drain", "third")
    run.world.start("third")
    run.finish()


def test_a_request_that_is_sent_again_later_has_no_effect():
    run, frames = under_way(), []
    world = run.world
    outcome = world.request("scale", "a", 2)
    face = world.net.face(world.admin)
    face.tap = lambda frame, sender: frames.append(frame) if sender is world.admin else None
    world.run_until(lambda: outcome)
    face.tap = None
    world.carry_out("scale", "a", 3)
    world.hosts["first"].forwarder.restart(0.01)  # which forgets its cache
    world.restart("first")
    world.run(3)
    for frame in frames:
        world.admin._face.send(frame)
    world.run(3)
    assert len(frames) > 1 and world.hosts["first"].node.membership.plan.counts["a"] == 3
