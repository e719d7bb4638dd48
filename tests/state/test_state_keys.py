"""Whether the keys of an actor's state fit its links, and what a rescale does about state that cannot move."""

import asyncio
import operator
from collections import Counter

import pytest

import iceflow as ice
from iceflow.model.errors import FlowError, GraphError
from iceflow.testing import ListSink, ListSource, Simulation
from tests.runtime.test_rescaling_cases import carry_out, finish, started

PAIRS = [(f"User{n % 10}", 1) for n in range(200)]


class Count(ice.Actor):
    """Totals by `key_of(key)`, in one of the three kinds of keyed state, which it empties when the tag is complete."""

    def __init__(self, key_of=lambda key: key, kind="by_key"):
        self.key_of, self.kind = key_of, kind

    def on_recv(self, port, records, tag):
        pairs = [(self.key_of(key), value) for key, value in records]
        self.notify_at(tag)
        if self.kind == "by_key":
            self.state.by_key("counts", tag=tag).fold(pairs, operator.add)
        elif self.kind == "as_rows":
            self.state.as_rows("counts", tag=tag).extend(pairs)
        else:
            for key, value in pairs:
                self.state.as_list("counts", key=key, tag=tag).append(value)

    def on_notify(self, tag):
        totals = Counter(self.state.by_key("counts", tag=tag))
        self.state.by_key("counts", tag=tag).clear()
        for key, value in self.state.as_rows("counts", tag=tag):
            totals[key] += value
        for key in self.state.keys("counts", tag):
            totals[key] += sum(self.state.as_list("counts", key=key, tag=tag))
            self.state.drop("counts", key=key, tag=tag)
        self.state.drop("counts", tag=tag)
        self.send_by("out", list(totals.items()), tag)


KINDS = ["by_key", "as_rows", "as_list"]


def results(build, records=PAIRS, **options):
    flow, sink = ice.Flow("keys"), ListSink()
    build(flow.source(ListSource(records), **options)).sink(sink)
    with Simulation(flow) as run:
        run.finish()
    return sorted(sink.records)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sources", [1, 2], ids=["partition", "direct"])
def test_keyed_state_on_several_instances_needs_a_link_that_somebody_chose(kind, sources):
    with pytest.raises(FlowError, match=r"'count'.*'counts' by key on 2 instances.*keyed_partition"):
        results(lambda pairs: pairs.apply(Count(kind=kind), name="count", instances=2), instances=sources)


@pytest.mark.parametrize("link", ["keyed_partition", "partition", "direct"])
def test_a_chosen_link_gives_totals_or_partial_results(link):
    def build(pairs):
        return getattr(pairs, link)().apply(Count(), instances=2).keyed_reduce(operator.add)

    assert results(build, instances=2) == [(f"User{n}", 20) for n in range(10)]


@pytest.mark.parametrize("key_of", [lambda key: key, lambda key: (key, "today")], ids=["same", "longer"])
def test_keys_that_a_keyed_step_has_already_brought_together_need_no_link(key_of):
    def build(pairs):
        return pairs.stateful(lambda _, n: (None, [n]), instances=3).apply(Count(key_of), instances=3)

    assert results(build) == [(key_of(f"User{n}"), 20) for n in range(10)]


def test_new_keys_after_a_keyed_step_need_a_link():
    with pytest.raises(FlowError, match="keyed_partition"):
        results(lambda pairs: pairs.keyed_reduce(operator.add, instances=3).apply(Count(len), instances=3))


class LookUp(ice.Actor):
    inputs = ("table", "in")

    def on_start(self):
        self.state.by_key("defaults").update(a=1, b=2, c=3)

    def on_recv(self, port, records, tag):
        if port == "table":
            self.state.by_key("table").update((row["key"], row["value"]) for row in records)
        else:
            self.state.as_list("waiting").extend(records)
            self.notify_at(tag)

    def on_notify(self, tag):
        self.send_by("out", [self.state.by_key("table")[n % 10] for n in self.state.as_list("waiting")], tag)


def test_a_table_that_every_instance_keeps_by_key_needs_no_link_for_the_other_input():
    def build(numbers):
        flow = numbers.flow
        flow.actor(LookUp(), name="look-up", instances=2)
        table = flow.source(ListSource([{"key": n, "value": -n} for n in range(10)], batch=2))
        flow.connect(table, "look-up.table", "broadcast")
        flow.connect(numbers, "look-up.in")
        return flow.output("look-up")

    assert results(build, range(40)) == sorted(-(n % 10) for n in range(40))


def counting(actor, link="keyed_partition", records=PAIRS, **options):
    return started(lambda pairs: getattr(pairs, link)().apply(actor, name="a", **options), records, lambda pair: 0)


@pytest.mark.parametrize("kind", KINDS)
def test_state_under_keys_made_from_the_records_stops_a_rescale_and_the_flow_goes_on(kind):
    world, source, sink = counting(Count(str.lower, kind), records=[("plain", 1)])
    source.append(*PAIRS)
    world.run(1)
    world.restart(world.host_of("a/1").name)
    world.run(1)
    assert "'counts' under a key that none of its records had" in world.carry_out("scale", "a", 2)
    source.append(*PAIRS)
    finish(world, source)
    assert sorted(sink.records) == [("plain", 1), *((f"user{n}", 40) for n in range(10))]


class Running(ice.Actor):
    """Moves each epoch's sums to lasting totals, in a callback that has no records."""

    def on_recv(self, port, records, tag):
        self.state.by_key("epoch", tag=tag).fold(records, operator.add)
        self.notify_at(tag)

    def on_notify(self, tag):
        sums, totals = self.state.by_key("epoch", tag=tag), self.state.by_key("totals")
        while sums:
            key, value = sums.popitem()
            totals[key] = totals.get(key, 0) + value
            self.send_by("out", [(key, totals[key])], tag)


def test_state_that_passes_from_one_name_to_another_can_still_be_rescaled():
    world, source, sink = started(lambda pairs: pairs.keyed_partition().apply(Running(), name="a"), PAIRS)
    for count in (3, 2, 1):
        source.append(*PAIRS)
        world.run(0.1)
        world.restart(world.host_of("a/1").name)
        world.run(2)
        carry_out(world, ("scale", "a", count))
    finish(world, source)
    assert dict(sink.records) == {f"User{n}": 80 for n in range(10)}


class SlowSum(ice.Actor):
    """Takes seconds over a batch with a positive value, and only then begins to keep state, under no key."""

    async def on_recv(self, port, records, tag):
        if total := sum(value for _, value in records):
            await asyncio.sleep(3)
            self.state.as_list("parts", tag=tag).append(total)
            self.notify_at(tag)

    def on_notify(self, tag):
        self.send_by("out", [sum(self.state.as_list("parts", tag=tag))], tag)
        self.state.drop("parts", tag=tag)


def test_an_instance_that_begins_to_keep_partial_results_while_it_is_scaled_away_sends_them_first():
    world, source, sink = counting(SlowSum(), "partition", [], instances=2)
    source.append(*PAIRS[:16])
    world.run(0.5)
    carry_out(world, ("scale", "a", 1))
    assert sink.records == [8]
    source.append(*PAIRS[:8])
    finish(world, source)
    assert sink.records == [8, 16]


def test_a_keyed_actor_is_rescaled_only_once_its_first_records_have_shown_what_state_it_keeps():
    world, source, sink = counting(SlowSum(), records=PAIRS[:8], instances=2)
    assert "'parts' under no key" in world.carry_out("scale", "a", 1)
    finish(world, source)
    assert sum(sink.records) == 8


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_state_that_a_keyed_actor_begins_to_keep_during_a_rescale_is_never_left_behind(before, after):
    world, source, _ = counting(SlowSum(), records=[(key, 0) for key, _ in PAIRS], instances=before)
    source.append(*PAIRS[:8])
    world.run(0.5)
    world.request("scale", "a", after)
    with pytest.raises(FlowError, match="cannot move: it keeps its state 'parts' under no key"):
        world.finish()


def wide(producers, consumers, name="b"):
    flow = ice.Flow("wide")
    flow.source(ListSource(), instances=producers).partition().map(str, name=name, instances=consumers).sink(ListSink())
    return flow


def test_more_streams_than_a_sync_group_holds_are_refused_before_the_run():
    assert wide(128, 128).compile().graph.actors["b"].instances == 128
    with pytest.raises(GraphError, match=r"16,512 streams .* 'b'.* limit is 16,384"):
        wide(129, 128).compile()
    with pytest.raises(GraphError, match="16,384 streams"):
        wide(128, 128, "a-long-name-" * 5 + "b").compile()
    with pytest.raises(GraphError, match="streams"):
        ice.program(lambda flow: None, name="wide").compile(workers=200)


def test_a_rescale_to_more_streams_than_a_sync_group_holds_is_refused(monkeypatch):
    world, source, sink = started(lambda n: n.partition().map(int, name="a"), range(20), instances=2)
    monkeypatch.setattr("iceflow.runtime.flow_control.stream_limit.MAX_ENTRIES", 262)
    assert "streams would lead to the instances of 'a'" in world.carry_out("scale", "a", 4)
    carry_out(world, ("scale", "a", 3))
    finish(world, source)
    assert sorted(sink.records) == list(range(20))
