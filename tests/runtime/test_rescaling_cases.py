"""Rescaling and draining beside the rest of the engine: holds, loops, ended inputs, observers and faulty members."""

import math
import operator

import pytest
from msgspec.structs import replace

import iceflow as ice
from iceflow.codec.keys.groups import group_owners, key_group
from iceflow.model.graph import InstanceId
from iceflow.net.security.signing import Insecure
from iceflow.runtime.rescale.handover import Handover
from iceflow.stream.consuming.observer import Observer
from iceflow.stream.producing.layout import LogId
from iceflow.stream.protocol.rescaling import Rescale, RescaleMarker, RescaleStage
from tests.sim.flows.elastic import events, in_turn
from tests.sim.world import Collect, Listed, World

STAYS, MOVES = ([key for key in range(20) if group_owners(2)[key_group(key)] == share] for share in (0, 1))


def started(build, records=(), epoch=None, *, batch=8, setting=None, **options):
    """A running flow from `read` to `out`, whose source has read `records` and waits for more."""
    flow, source, sink = ice.Flow("cases"), Listed(list(records), endless=True, batch=batch), Collect()
    build(flow.source(source, epoch, name="read", **options)).sink(sink, name="out")
    world = World(flow, **{"nodes": 2} | (setting or {}))
    world.run(1)
    return world, source, sink


def carry_out(world, *requests):
    for request in requests:
        outcome = world.request(*request)
        world.run_until(lambda outcome=outcome: outcome or world.errors)
        assert not world.errors and outcome == [None]


def finish(world, source):
    source.end()
    world.finish(30)


def running(world, actor, number=1):
    return world.host_of(f"{actor}/{number}").node.instances[InstanceId(actor, number)]


class Delay(ice.Actor):
    """Sends each key's values some seconds after they came."""

    def on_start(self):
        self.waiting = self.state.by_key("waiting")
        if self.waiting:
            self.context.wake_after(5)

    def on_recv(self, port, records, tag):
        if not self.waiting:
            self.context.hold(tag)
            self.context.wake_after(5)
        for key, value in records:
            self.waiting.setdefault(key, []).append((tag.epoch, value))

    def on_wake(self):
        for key, values in self.waiting.items():
            for epoch, value in values:
                self.send_by("out", [(key, value)], ice.Tag(epoch))
        self.waiting.clear()
        self.context.hold(None)


@pytest.mark.parametrize("keys", [STAYS, MOVES, STAYS + MOVES], ids=["stay", "move", "both"])
def test_a_hold_that_an_instance_has_no_keys_for_does_not_keep_the_flow_from_ending(keys):
    records = [(key, 1) for key in keys]
    world, source, sink = started(lambda pairs: pairs.keyed_partition().apply(Delay(), name="a"), records)
    carry_out(world, ("scale", "a", 2))
    world.restart(world.host_of("a/1").name)
    finish(world, source)
    assert sorted(sink.records) == sorted(records)


def test_a_giver_that_restarts_halfway_still_hands_over_the_epochs_of_the_windows_that_have_gone(monkeypatch):
    give, paused = Handover.give, []

    def give_and_pause(handover, change, deadline):
        """Only the state goes at first, and the claims once the story goes on."""
        if not paused:
            paused.append(True)
            return give(handover, change, -math.inf)
        return not paused[0] and give(handover, change, deadline)

    monkeypatch.setattr(Handover, "give", give_and_pause)
    world, source, sink = started(
        lambda pairs: pairs.with_time(operator.itemgetter(1)).window(ice.Fixed(100)).reduce(operator.add, name="a"),
        [(MOVES[0], 1), (STAYS[0], 11)],
        lambda pair: pair[1] // 10,
    )
    world.job_seconds = 0.01
    outcome = world.request("scale", "a", 2)
    world.run_until(lambda: paused)
    world.run(0.2)
    world.restart(world.host_of("a/1").name)
    source.append((STAYS[0], 21))
    world.run_until(lambda: world.clock.run(0.1) or running(world, "a").checkpoint.records_in == 3)
    paused[0] = False
    world.run_until(lambda: outcome)
    finish(world, source)
    assert sorted((tag.epoch, total) for tag, (_, total) in sink.rows) == [(0, 1), (2, 32)]


class Ticks(ice.Actor):
    def on_recv(self, port, records, tag):
        for key, time in records:
            self.set_timer(key, time)

    def on_timer(self, key, name, at):
        self.send_by("out", [1])


def test_a_new_instance_sends_nothing_at_an_epoch_that_was_complete_before_it_came():
    world, source, sink = started(
        lambda pairs: (
            pairs.with_time(operator.itemgetter(1)).keyed_partition().apply(Ticks(), name="a").reduce(operator.add)
        ),
        events(50),
        lambda pair: pair[1] // 10,
        batch=5,
    )
    carry_out(world, ("scale", "a", 3))
    source.append(*events(70)[50:])
    finish(world, source)
    epochs = [tag.epoch for tag, _ in sink.rows]
    assert len(epochs) == len(set(epochs))


class Reading:
    """No record: it cannot be encoded."""

    def __init__(self, number):
        self.number = number


def test_a_source_may_read_large_batches_of_what_only_the_steps_inside_it_can_take():
    world, source, sink = started(lambda read: read.map(lambda r: r.number), map(Reading, range(500)), batch=500)
    finish(world, source)
    assert sink.records == list(range(500))


def test_what_a_source_has_read_and_not_sent_keeps_its_epochs_through_a_crash_and_a_move():
    flow, source, sink = ice.Flow("unsent"), Listed(range(600), batch=600), Collect(pause=0.01)
    flow.source(source, lambda n: n // 50, name="read").sink(sink, name="out")
    world = World(flow, nodes={"first": ["read"], "second": ["out"]})
    world.run(1)
    assert source.acknowledged == 600 > running(world, "read").checkpoint.records_out
    world.restart("first")
    carry_out(world, ("drain", "first"))
    world.finish()
    assert [(tag.epoch, n) for tag, n in sink.rows] == [(n // 50, n) for n in range(600)]


class Tap:
    def __init__(self, world, actor):
        self.records, self.reading, self._clock = [], True, world.clock
        endpoint = world.net.endpoint(world.net.forwarders[0])
        self.observer = Observer(endpoint, Insecure(endpoint.drops), world.app, actor, self._soon)

    def _soon(self):
        self._clock.call_soon(self.read)

    def read(self):
        if self.reading:
            self.records += [record for batch in self.observer.take() for record in batch.records]


@pytest.mark.parametrize("reading", [True, False], ids=["prompt", "stalled"])
@pytest.mark.parametrize("before, after", [([], [3]), ([], [3, 1]), ([2, 1], [2])], ids=["new", "gone again", "back"])
def test_an_observer_ends_only_with_the_output_of_instances_that_were_added_at_the_last_moment(before, after, reading):
    world, source, _ = started(lambda numbers: numbers.map(int, name="a", retain=True), range(20))
    carry_out(world, *[("scale", "a", count) for count in before])
    tap = Tap(world, "a")
    world.run(2.05)
    tap.reading = reading
    for count in after:
        carry_out(world, ("scale", "a", count))
        source.append(*range(len(source.records), len(source.records) + 20))
        world.run_until(lambda: source.acknowledged == len(source.records))
    source.end()
    world.run(0 if reading else 2)
    tap.reading = True
    tap.read()
    world.run_until(lambda: tap.observer.ended)
    assert sorted(tap.records) == source.records and not tap.observer.missed


def test_an_observer_follows_an_instance_and_what_it_retains_to_another_node():
    nodes = {"first": ["read", "out"], "second": ["a"]}
    world, source, _ = started(lambda n: n.map(int, name="a", retain=True), range(20), setting={"nodes": nodes})
    early = Tap(world, "a")
    carry_out(world, ("scale", "a", 3), ("scale", "a", 2), ("drain", "second"))
    world.crash("second")
    late = Tap(world, "a")
    source.append(*range(20, 40))
    source.end()
    world.run_until(lambda: early.observer.ended and late.observer.ended)
    assert sorted(early.records) == sorted(late.records) == list(range(40))


def test_the_neighbours_of_a_loop_are_rescaled_while_it_runs():
    def build(numbers):
        def halve(loop, inside):
            return inside.map(lambda n: n // 2, instances=2).filter(bool), inside

        halves = numbers.map(int, name="a").iterate(halve)
        return halves.map(lambda n: (n % 7, n)).keyed_reduce(operator.add, name="b", instances=1)

    world, source, sink = started(build, epoch=lambda n: n // 20)
    for actor, count in (("a", 3), ("b", 3), ("a", 1), ("b", 2), ("a", 2)):
        source.append(*range(len(source.records) + 1, len(source.records) + 31))
        carry_out(world, ("scale", actor, count))
    finish(world, source)
    sums = {}
    for n in source.records:
        for half in (n >> shift for shift in range(n.bit_length())):
            sums[n // 20, half % 7] = sums.get((n // 20, half % 7), 0) + half
    assert sorted(((tag.epoch, key), total) for tag, (key, total) in sink.rows) == sorted(sums.items())


def test_a_join_is_rescaled_after_one_side_has_been_scaled_in_and_has_ended_and_moved():
    flow, sink = ice.Flow("sides"), Collect()
    names, numbers = Listed([(key, str(key)) for key in range(23)], endless=True), Listed(events(30), endless=True)
    left = flow.source(numbers, lambda pair: 0, name="numbers")
    right = flow.source(names, lambda pair: 0, name="names").map(tuple, name="a")
    left.join(right, name="b").sink(sink, name="out")
    world = World(flow, nodes={"first": ["numbers", "b", "out"], "second": ["names", "a"], "third": []})
    world.run(1)
    carry_out(world, ("scale", "b", 3), ("scale", "a", 3), ("scale", "b", 1), ("scale", "a", 2))
    names.end()
    world.run(1)
    carry_out(world, ("drain", "second"), ("scale", "b", 4))
    assert "end of its input" in world.carry_out("scale", "a", 3)
    numbers.append(*events(60)[30:])
    carry_out(world, ("scale", "b", 2))
    finish(world, numbers)
    assert sorted(sink.records) == sorted((key, (n, str(key))) for key, n in events(60))


def test_diverted_records_and_two_edges_to_one_actor_follow_a_rescale():
    def build(numbers):
        inverses = numbers.map(lambda n: (n, 1 / (n % 5)), name="a", on_error="divert")
        return inverses.merge(inverses.errors.map(lambda error: (error["record"], None)), name="b")

    world, source, sink = started(build)
    for actor, count in (("a", 3), ("b", 2), ("a", 1), ("b", 1)):
        source.append(*range(len(source.records), len(source.records) + 30))
        carry_out(world, ("scale", actor, count))
    finish(world, source)
    assert sorted(sink.records) == [(n, 1 / (n % 5) if n % 5 else None) for n in range(120)]


def test_state_of_many_parts_with_values_changed_in_place_is_drained_there_and_back(monkeypatch):
    def collect(seen, number):
        seen.append(number)
        return seen, [sum(seen)]

    monkeypatch.setattr("iceflow.cluster.transfer.parts._PART_BYTES", 64)
    nodes = {"first": ["read", "out"], "second": ["a"]}
    world, source, sink = started(lambda pairs: pairs.stateful(collect, [], name="a"), setting={"nodes": nodes})
    for node, count in (("second", 3), ("first", 2), ("second", 1)):
        source.append(*events(len(source.records) + 40)[-40:])
        carry_out(world, ("scale", "a", count), ("drain", node))
        world.restart(node)
        world.run(2)
    finish(world, source)
    sums = [(key, sum(n for k, n in source.records[: at + 1] if k == key)) for key, at in source.records]
    assert sorted(sink.records) == sorted(sums)


def test_a_node_that_was_down_through_two_changes_of_coordinator_takes_up_the_latest_plan():
    nodes = {"first": ["read"], "second": ["a"], "third": ["b"], "zeta": ["out"]}
    world, source, sink = started(lambda n: n.map(int, name="a").map(int, name="b"), setting={"nodes": nodes})
    world.crash("zeta")
    source.append(*range(40))
    carry_out(world, ("scale", "a", 2), ("drain", "first"), ("drain", "second"))
    for name in ("first", "second"):
        world.crash(name)
        del world.hosts[name]
    world.start("zeta")
    carry_out(world, ("scale", "b", 2))
    finish(world, source)
    assert sorted(sink.records) == list(range(40))


def test_changes_go_through_while_every_backlog_is_full_and_epochs_pass_with_the_clock():
    flow, source, sink = ice.Flow("full"), Listed(events(500), batch=20), Collect(pause=0.02)
    small = {"buffer_bytes": 1000, "buffer_seconds": math.inf}
    pairs = flow.source(source, 0.1, name="read", **small).stateful(in_turn, name="a", **small)
    pairs.sink(sink, name="out")
    world = World(flow, nodes=3)
    world.run(0.5)
    carry_out(world, ("scale", "a", 4), ("drain", "n2"), ("scale", "a", 2))
    world.finish()
    for key in range(23):
        numbers = [n for k, n in source.records if k == key]
        assert [step for k, step in sink.records if k == key] == list(zip([None, *numbers], numbers, strict=False))


def test_changes_that_are_repeated_leave_nothing_behind_that_grows():
    def sizes():
        coordinator = world.hosts["n1"].node.membership
        records = [len(disk.get(b"c")) for disk in world.disks.values()]
        return len(coordinator.plan.encode()), len(running(world, "read").status()["outputs"]), sum(records)

    world, source, _ = started(lambda pairs: pairs.stateful(lambda last, n: (n, [last]), name="a"), events(50))
    carry_out(world, *[("scale", "a", count) for count in (3, 1)] * 2)
    before = sizes()
    carry_out(world, *[("scale", "a", count) for count in (3, 1)] * 8)
    assert sizes() == pytest.approx(before, rel=0.02)
    finish(world, source)


BAD_PLANS = {
    "a change of a source": lambda plan: {
        "rescale": Rescale(9, "read", 1, 2),
        "counts": {**plan.counts, "read": 2},
        "owners": {**plan.owners, InstanceId("read", 2): plan.owners[InstanceId("out", 1)]},
    },
    "a change to instances that nobody owns": lambda plan: {
        "rescale": Rescale(9, "a", 1, 2),
        "counts": {**plan.counts, "a": 2},
    },
    "a change against the counts": lambda plan: {"rescale": Rescale(9, "a", 1, 1), "counts": {**plan.counts, "a": 2}},
    "an instance 0": lambda plan: {"owners": {**plan.owners, InstanceId("a", 0): plan.owners[InstanceId("out", 1)]}},
    "a handover to nobody": lambda plan: {
        "owners": {**plan.owners, InstanceId("out", 1): replace(plan.owners[InstanceId("out", 1)], handover=9)}
    },
}


@pytest.mark.parametrize("fault", BAD_PLANS)
def test_a_signed_plan_that_makes_no_sense_is_counted_and_not_followed(fault, monkeypatch):
    nodes = {"first": ["read"], "second": ["a", "out"]}
    world, source, sink = started(lambda n: n.map(int, name="a"), range(20), setting={"nodes": nodes})
    plans, other = world.hosts["first"].node.membership.plans, world.hosts["second"]
    monkeypatch.setattr(plans, "_accept", lambda plan: None)
    plans.decide(replace(plans.current, version=9, **BAD_PLANS[fault](plans.current)))
    world.run(1)
    assert other.node.membership.plan == plans.current and other.endpoint.drops.counts["malformed"]
    finish(world, source)
    assert sink.records == list(range(20))


def test_a_mark_that_would_rescale_an_actor_with_a_fixed_count_is_counted_and_not_followed():
    nodes = {"first": ["read"], "second": ["a", "out"]}
    world, source, _ = started(
        lambda pairs: pairs.keyed_gather(name="a"), epoch=1, setting={"nodes": nodes, "check": False}
    )
    running(world, "read")._thread._runner.writer.mark(
        [LogId("a", 1)], RescaleMarker(RescaleStage.SWITCHED, Rescale(9, "a", 1, 2))
    )
    source.append((1, 1))
    world.run(2)
    assert (
        world.hosts["second"].endpoint.drops.counts["malformed"] and not running(world, "a").checkpoint.rescaling.counts
    )
