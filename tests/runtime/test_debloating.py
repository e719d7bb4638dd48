"""Streams keep to a target time, and give up no throughput for it."""

import asyncio
import math

import pytest

import iceflow as ice
from iceflow.cluster.flowgraph.document import Offer
from tests.sim.world import World


class Endless(ice.io.Source):
    endless = True

    def __init__(self, batch=500, pause=0.0):
        self.batch, self.pause = batch, pause

    def read(self):
        records = [1] * self.batch
        return asyncio.sleep(self.pause, records) if self.pause else records


class Costly(ice.io.Sink):
    """Takes `each` seconds for a record, and `fixed` more for a commit's worth, as a database's round trip does."""

    def __init__(self, each=0.0, fixed=0.0):
        self.each, self.fixed, self.records, self.paid = each, fixed, 0, False

    def __deepcopy__(self, memo):
        return self

    def write(self, records, tag):
        seconds, self.paid = self.each * len(records) + (0 if self.paid else self.fixed), True
        self.records += len(records)
        return asyncio.sleep(seconds)

    def flush(self):
        self.paid = False


class Stream:
    def __init__(self, sink, target=1.0, source=None, delay=0.001, between=False):
        flow = ice.Flow("paced")
        records = flow.source(source or Endless(), name="in")
        records = records.map(abs, name="between", instances=2) if between else records
        records.sink(sink, name="out", instances=1, buffer_seconds=target, buffer_bytes=10**6)
        self.sink = sink
        self.world = World(flow, nodes={"a": ["in"], "b": Offer()}, forwarders=2, delay=delay, check=False)

    def watch(self, seconds):
        """The records a second that the sink takes, and the most that are in flight."""
        before, most = self.sink.records, 0
        for _ in range(int(seconds * 10)):
            self.world.run(0.1)
            (source,) = self.world.hosts["a"].node.instances.values()
            most = max(most, sum(end["backlog_records"] for end in source.status()["outputs"]))
        return (self.sink.records - before) / seconds, most


@pytest.mark.parametrize(("each", "target"), [(0.001, 1), (0.001, 0.25), (0.02, 1), (0.1, 1)])
def test_what_is_in_flight_keeps_to_the_target(each, target):
    stream = Stream(Costly(each), target)
    stream.watch(3 + 100 * each)
    rate, most = stream.watch(15 * target)
    assert rate > 0.9 / each
    assert target / 2 < most * each < 1.75 * target


def test_an_actor_that_is_quick_whenever_it_has_room_is_not_trusted_with_more():
    rate, most = Stream(Costly(0.001), between=True).watch(12)
    assert rate > 850 and most / rate < 3


def test_without_a_target_only_the_bytes_bound_it():
    rate, most = Stream(Costly(0.001), math.inf, Endless(20_000)).watch(3)
    assert most / rate > 10


def test_it_follows_a_consumer_that_slows_down_stalls_and_speeds_up():
    stream = Stream(sink := Costly(0.001))
    stream.watch(5)
    for sink.each, stall in ((0.005, 0), (0.005, 4), (0.0005, 0)):
        sink.fixed = stall
        stream.watch(0.5)
        sink.fixed = 0
        stream.watch(15)
        rate, most = stream.watch(5)
        assert rate > 0.9 / sink.each and most * sink.each < 1.75


@pytest.mark.parametrize("fixed", [0.3, 2.0])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_fixed_cost_for_each_commit_does_not_choke_the_stream(fixed, from_the_start):
    stream = Stream(sink := Costly(0.001, fixed if from_the_start else 0))
    stream.watch(3)
    sink.fixed = fixed
    stream.watch(40 * fixed)
    rate, most = stream.watch(20 * fixed)
    assert rate > 500 and most / rate < 12 * fixed


def test_a_trickle_of_small_windows_is_taken_together_by_such_a_consumer():
    stream = Stream(Costly(fixed=0.6), source=Endless(1, pause=0.02))
    stream.watch(30)
    rate, most = stream.watch(15)
    assert rate > 45 and most / rate < 3


@pytest.mark.parametrize("round_trip", [0.2, 0.6])
def test_a_long_path_is_kept_full(round_trip):
    stream = Stream(Costly(0.001), delay=round_trip / 2)
    stream.watch(40 * round_trip)
    rate, most = stream.watch(10)
    assert rate > 900 and most / rate < 15 * round_trip
