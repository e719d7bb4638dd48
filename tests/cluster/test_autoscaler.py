"""Automatic scaling, with whole nodes in the simulator."""

import asyncio
import logging
from itertools import pairwise

import pytest

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from iceflow.codec.keys.groups import group_owners, key_group
from tests.sim.world import Collect, Listed, World

RANGE = {"min": 1, "max": 8}
COST = 0.1  # seconds a record, so an instance takes ten a second


class Stallable(Collect):
    def __init__(self):
        super().__init__()
        self.stall = []

    def write(self, records, tag):
        super().write(records, tag)
        return asyncio.sleep(self.stall.pop()) if self.stall else None


class Unkeyed(ice.Actor):
    async def on_recv(self, port, records, tag):
        self.state.as_dict("tally")["all"] = len(records)
        await asyncio.sleep(COST * len(records))
        self.send_by("out", records, tag)


def waiting(seconds):
    async def wait(last, number):
        await asyncio.sleep(seconds)
        assert last is None or last < number
        return number, [number]

    return wait


def one_step(source):
    return source.stateful(waiting(COST), name="work", instances=RANGE)


class Run:
    """read -> what `build` adds -> out. The sink has node c to itself."""

    def __init__(self, build=one_step, key=lambda n: n % 997, **setting):
        self.source, self.sink, self.key = Listed([], batch=4, endless=True), Stallable(), key
        self.source.poll_seconds = 0.2
        flow = ice.Flow("auto")
        build(flow.source(self.source, lambda record: 0, name="read")).sink(self.sink, name="out")
        between = [name for name in flow.compile().graph.actors if name not in ("read", "out")]
        nodes = {"a": ["read"], "b": between, "c": ["out"]}
        self.world = World(flow, **{"nodes": nodes, "enrolled": False} | setting)
        self.history = {name: [1] for name in between}  # each count that it has had
        self._due = 0.0

    @property
    def coordinator(self):
        memberships = (host.node.membership for host in self.world.hosts.values() if host.up)
        return next((m.coordinator for m in memberships if m and m.coordinator), None)

    @property
    def counts(self):
        return self.history["work"]

    @property
    def lag(self):
        return len(self.source.records) - len(self.sink.rows)

    def load(self, rate, seconds):
        for _ in range(2 * seconds):
            self._due += rate / 2
            self.source.append(*((self.key(n), n) for n in range(len(self.source.records), int(self._due))))
            self.world.run(0.5)
            for name, counts in self.history.items() if self.coordinator else ():
                if counts[-1] != self.coordinator.plan.counts[name]:
                    counts.append(self.coordinator.plan.counts[name])

    def finish(self):
        self.source.end()
        self.world.finish(600)
        assert sorted(self.sink.records) == sorted(self.source.records)


@pytest.fixture(autouse=True)
def said(caplog):
    caplog.set_level(logging.INFO, "iceflow")
    return lambda text: [message for message in caplog.messages if text in message]


def test_it_follows_a_step_in_load_up_and_down_and_says_why(said):
    run = Run()
    run.load(6, 10)
    assert run.counts == [1]
    run.load(24, 15)
    assert run.counts[-1] >= 3 and run.lag < 24
    run.load(6, 40)
    assert run.counts[-1] == 1 and len(run.counts) <= 5
    assert len(said("scaling work from")) == len(run.counts) - 1
    assert "its input has been full for" in said("scaling work from 1 to")[0]
    assert "it has needed fewer for" in said("to 1:")[0]
    run.finish()


@pytest.mark.parametrize("rate", [9.8, 14])
def test_a_steady_load_at_a_threshold_finds_a_count_and_stays(rate):
    run = Run()
    run.load(rate, 50)
    settled = list(run.counts)
    run.load(rate, 70)
    assert run.counts == settled and settled[-1] <= 3 and run.lag < 2 * rate


def test_of_two_actors_with_a_range_only_the_bottleneck_grows():
    def build(source):
        before = source.stateful(waiting(0.005), name="before", instances=RANGE)
        return one_step(before).stateful(waiting(0.005), name="after", instances=RANGE)

    run = Run(build)
    run.load(25, 20)
    assert run.counts[-1] >= 3 and run.history["before"] == run.history["after"] == [1]
    run.finish()


@pytest.mark.parametrize("fault", ["dead", "stalled"])
@pytest.mark.parametrize(("rate", "count"), [(0.5, 3), (40, 2)])
def test_a_dead_or_stalled_sink_scales_nothing_until_it_is_back(said, fault, rate, count):
    run = Run()
    run.load(2, 3)
    assert run.world.carry_out("scale", "work", count) is None
    run.load(2, 1)
    assert run.world.carry_out("scale", "work") is None
    if fault == "dead":
        run.world.restart("c", down=31)
    else:
        run.sink.stall.append(31)
    run.load(rate, 30)
    assert run.counts == [1, count]
    assert len(said("nothing is scaled automatically while")) == 1
    run.load(rate, 25)
    assert (run.counts[-1] > count) if rate > 10 * count else (run.counts[-1] == 1)
    run.finish()


def test_a_slow_sink_does_not_make_the_actor_before_it_grow():
    run = Run(lambda source: one_step(source).stateful(waiting(3 * COST), name="slow", instances=1))
    run.load(20, 40)
    assert run.counts == [1] and run.lag > 400


def test_a_slow_network_scales_nothing():
    def build(source):
        return source.stateful(waiting(0.001), name="work", instances=RANGE, buffer_bytes=100)

    run = Run(build, forwarders=2, delay=0.2)
    run.load(40, 30)
    assert run.counts == [1] and run.lag > 400 and run.sink.rows


def test_instances_that_a_hot_key_leaves_idle_are_taken_back(said):
    hot = next(key for key in range(99) if group_owners(8)[key_group(key)] == 0)
    run = Run(key=lambda n: hot if n % 20 else n)
    run.load(25, 60)
    assert run.counts == [1, 4, 1]
    assert "as with a hot key" in said("more did not help")[0]


def test_a_pinned_count_stays_until_it_is_given_back():
    run = Run()
    run.load(2, 3)
    assert run.world.carry_out("scale", "work", 1) is None
    run.load(20, 15)
    assert run.counts == [1]
    assert run.world.carry_out("scale", "work") is None
    run.load(20, 10)
    assert run.counts[-1] > 1 and not run.coordinator.plan.pinned


def test_a_refusal_is_logged_once_and_seldom_tried_again(said, monkeypatch):
    run = Run(lambda source: source.apply(Unkeyed(), name="work", instances=RANGE))
    run.load(20, 3)
    tries, scale = [], run.coordinator.scale
    monkeypatch.setattr(run.coordinator, "scale", lambda *a, **k: (tries.append(run.world.clock.now()), scale(*a, **k)))
    run.load(20, 110)
    assert run.counts == [1] and [round(later - earlier, -1) for earlier, later in pairwise(tries)] == [30, 60]
    (refusal,) = said("cannot be scaled automatically")
    assert "actor 'work'" in refusal and "'tally' under no key" in refusal


@pytest.mark.parametrize("event", ["restart", "drain"])
def test_it_goes_on_when_the_coordinator_has_restarted_or_handed_on_its_role(event):
    run = Run()
    run.world.add("spare", Offer(spare=True))
    run.world.start("spare")
    run.load(25, 12)
    assert run.counts[-1] >= 3
    if event == "restart":
        run.world.restart("a", down=1)
    else:
        assert run.world.carry_out("drain", "a") is None
        run.world.crash("a")
    run.load(3, 35)
    assert run.counts[-1] == 1
    run.load(25, 12)
    assert run.counts[-1] >= 3
    run.world.start("a")
    run.finish()


@pytest.mark.parametrize(("instances", "asks"), [(2, False), (RANGE, True)])
def test_only_a_flow_with_a_range_is_looked_at(instances, asks):
    run = Run(lambda source: source.stateful(waiting(0), name="work", instances=instances))
    run.load(1, 2)
    node, asked = run.world.hosts["b"].node, []
    node.status = lambda *about, status=node.status: asked.append(about) or status(*about)
    run.load(1, 5)
    assert bool(asked) == asks
