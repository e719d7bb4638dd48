"""Cycles: their times, their notifications and their room."""

from collections import Counter
from random import Random

import pytest

import iceflow as ice
from iceflow.runtime.turn import runner
from tests.sim.flows.actors import Hold
from tests.sim.world import Collect, Listed, World, simulate


def test_a_cycle_without_a_feedback_edge_is_refused_and_named():
    flow = ice.Flow("cycle")
    flow.actor(Hold(), name="ping"), flow.actor(Hold(), name="pong")
    flow.connect("ping", "pong")
    with pytest.raises(ice.GraphError, match=r"cycle (ping -> pong -> ping|pong -> ping -> pong) has no feedback"):
        flow.connect("pong", "ping")


class CountFirstRound(ice.Actor):
    outputs = ("again", "out")

    def on_start(self):
        self.notify_at(self.context.first_tag())

    def on_recv(self, port, records, tag):
        self.state.as_list("seen").extend(records)

    def on_notify(self, tag):
        self.send_by("out", [len(self.state.as_list("seen"))], tag)


def first_round(instances):
    flow = ice.Flow("first")
    flow.actor(CountFirstRound(), name="count", instances=instances)
    flow.connect(flow.source(Listed(range(40), pause=0.1), name="read"), "count", link="broadcast")
    flow.connect("count.again", "count", feedback=True)
    flow.output("count.out").sink(Collect(), name="write")
    return flow


@pytest.mark.parametrize("seed", range(4))
def test_a_notification_asked_for_at_start_in_a_loop_waits_for_the_input_from_outside(seed):
    assert [count for _, count in simulate(lambda: first_round(2), seed)["write"]] == [40, 40]


def test_it_waits_however_long_that_input_is_silent():
    world = World(first_round(2), nodes={"a": ["count", "write"], "b": ["read"]}, start=False)
    world.start("a")
    world.run(60)
    assert world.results["write"] == []
    world.start("b")
    assert [count for _, count in world.finish()["write"]] == [40, 40]


def test_a_loop_of_a_single_instance_finishes():
    assert [count for _, count in World(first_round(1)).finish()["write"]] == [40]


def test_members_that_share_a_node_do_not_cut_a_distant_member_off_on_ndnd():
    """NDNd withholds an Interest from a face that has asked for the same name, as one member could of another."""
    for seed in range(10):
        nodes = {"a": ["read", "count/1", "count/2"], "b": ["count/3", "write"]}
        world = World(first_round(3), seed, nodes=nodes, forwarders=["ndnd"])
        world.job_seconds = 0.05
        assert [count for _, count in world.finish()["write"]] == [40] * 3


@pytest.mark.parametrize("faults", [False, True])
def test_a_loop_that_amplifies_its_data_far_past_the_buffers_finishes(faults):
    small = {"buffer_bytes": 3000, "instances": 2}

    def split(pair):
        return [(3 * pair[0] + n, Random(3 * pair[0] + n).randbytes(200)) for n in range(3)]

    def build():
        flow = ice.Flow("amplify")
        seed = flow.source(Listed([(0, b"")]))
        grown = seed.iterate(lambda _, tset: tset.keyed_partition().flat_map(split, **small), 6, **small)
        grown.map(lambda pair: pair[0]).sink(Collect(), name="write")
        return flow

    assert sorted(number for _, number in simulate(build, 3, faults=faults)["write"]) == list(range(3**6))


class Times(Hold):
    def on_notify(self, tag):
        self.send_by("out", [(*trail, tag.time) for trail in self.state.as_list("held", tag=tag)], tag)
        self.state.drop("held", tag=tag)


@pytest.mark.parametrize("seed", range(3))
def test_nested_loops_push_count_and_pop_their_counters(seed):
    def build():
        flow = ice.Flow("nested")
        trails = flow.source(Listed([(0,), (3,)]), epoch=lambda trail: trail[0])
        trails = trails.iterate(lambda _, outer: outer.iterate(lambda _, t: t.apply(Times(), instances=2), 2), 2)
        trails.sink(Collect(), name="write")
        return flow

    rounds = [(0, 0), (0, 1), (1, 0), (1, 1)]
    expected = [(ice.Tag(epoch), (epoch, *((epoch, counters) for counters in rounds))) for epoch in (0, 3)]
    assert Counter(simulate(build, seed)["write"]) == Counter(expected)


def test_a_later_epoch_runs_its_rounds_while_an_earlier_one_is_still_in_the_loop():
    def body(loop, tset):
        return tset.filter(bool, instances=2).map(lambda n: n - 1), tset.filter(lambda n: not n)

    sink, flow = Collect(), ice.Flow("overlap")
    flow.source(Listed([50, 2]), epoch=lambda n: int(n == 2)).iterate(body).sink(sink)
    World(flow).finish()
    assert [tag.epoch for tag, _ in sink.rows] == [1, 0]


class Backwards(ice.Actor):
    def __init__(self, action, earlier):
        self.action, self.earlier = action, earlier

    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag)
        if tag.time == (1, (1,)):
            earlier = tag.with_(**self.earlier)
            self.send_by("out", records, earlier) if self.action == "send to" else self.notify_at(earlier)


@pytest.mark.parametrize("earlier", [{"epoch": 0}, {"loops": (0,)}, {"epoch": 2, "loops": (0,)}])
@pytest.mark.parametrize("action", ["send to", "ask for a notification at"])
def test_an_earlier_time_is_an_error_that_names_the_actor(action, earlier):
    flow = ice.Flow("back")
    numbers = flow.source(Listed([1]), epoch=int)
    numbers.iterate(lambda _, tset: tset.apply(Backwards(action, earlier), name="rewind"), 3).sink(Collect())
    with pytest.raises(ice.FlowError, match=rf"actor 'rewind' tried to {action} .* before epoch 1, loop counters \(1,"):
        World(flow).finish()


class Rounds(ice.Actor):
    """Works through rounds by notifications, and sends how many it has done when "look" arrives.

    It asks for `ahead` of them at the start, and then in each for the next, up to round `last`.
    """

    outputs = ("again", "out")

    def __init__(self, ahead, last, on_first_round):
        self.ahead, self.last, self.on_first_round, self.done = ahead, last, on_first_round, 0

    def on_start(self):
        for number in range(self.ahead):
            self.notify_at(self.context.first_tag().in_round(number))

    def on_recv(self, port, records, tag):
        if "look" in records:
            self.send_by("out", [self.done], tag)

    def on_notify(self, tag):
        self.done += 1
        if self.done == 1:
            self.on_first_round()
        if self.ahead <= self.done < self.last:
            self.notify_at(tag.in_round(self.done))


@pytest.mark.parametrize(("ahead", "input_waits"), [(500, True), (1, False)])
def test_in_a_loop_input_waits_for_due_notifications_only_while_their_number_falls(monkeypatch, ahead, input_waits):
    monkeypatch.setattr(runner, "_TURN_NOTIFICATIONS", 2)
    flow, source = ice.Flow("rounds"), Listed([], endless=True)
    flow.actor(Rounds(ahead, 500, lambda: (source.append("look"), source.end())), name="rounds")
    flow.connect(flow.source(source, epoch=lambda _: 1), "rounds")
    flow.connect("rounds.again", "rounds", feedback=True)
    flow.output("rounds.out").sink(Collect(), name="write")
    world = World(flow)
    world.run(1)
    source.append("end epoch 0")
    ((_, done),) = world.finish()["write"]
    assert (done == 500) == input_waits
