"""Joins by tag, within an interval, as of a time and with a table, against references in plain Python."""

import math
import operator
from collections import Counter
from datetime import timedelta
from random import Random

import pytest

import iceflow as ice
from iceflow.model.errors import GraphError
from iceflow.operators.joins.interval import _Side
from iceflow.operators.joins.timeline import Timeline
from iceflow.state.actor_state import State
from iceflow.store import MemoryStore
from iceflow.testing import ListSink, ListSource, Simulation
from tests.operators.stream_rig import LATENESS, epoch_of, run_streams, split_late, stream, time_of
from tests.operators.test_process import stored

HOWS = ["inner", "left", "right", "outer"]


def joined(a, b, how, matches):
    pairs = [(key, (va, vb)) for key, va in a for other, vb in b if key == other and matches(va, vb)]
    lefts, rights = {va for _, (va, _) in pairs}, {vb for _, (_, vb) in pairs}
    pairs += [(key, (va, None)) for key, va in a if va not in lefts and how in ("left", "outer")]
    return pairs + [(key, (None, vb)) for key, vb in b if vb not in rights and how in ("right", "outer")]


def near(before, after):
    return lambda va, vb: va[0] - before <= vb[0] <= va[0] + after


def as_of(a, b, how, within):
    results = []
    for key, va in a:
        earlier = [vb for other, vb in b if other == key and 0 <= va[0] - vb[0] <= within]
        if earlier or how == "left":
            results.append((key, (va, max(reversed(earlier), key=lambda vb: vb[0], default=None))))
    return results


def two_streams(seed, **options):
    return stream(seed, 120, **options), stream(seed, 120, side="b", **options)


def epoch_of_match(match):
    return max(epoch_of((None, half)) for half in match[1] if half is not None)


def finished(build, *lists, timed=True, **options):
    """Return the rows of `build(*tsets)`, for bounded sources."""
    flow, sink = ice.Flow("joins", **options), ListSink()
    inputs = [flow.source(ListSource(records)) for records in lists]
    build(*(pairs.with_time(time_of) if timed else pairs for pairs in inputs)).sink(sink)
    with Simulation(flow) as simulation:
        simulation.finish()
    return sink.records


@pytest.mark.parametrize(("seed", "instances", "how"), [(0, 1, "right"), (1, 3, "outer"), (2, 3, "inner")])
def test_a_join_by_tag_keeps_the_unmatched_values_of_each_epoch(seed, instances, how):
    a, b = two_streams(seed, keys=30)
    run = run_streams(lambda a, b: a.join(b, how, name="step", instances=instances), [a, b], seed, epoch=epoch_of)
    assert Counter(run.records) == Counter(joined(a, b, how, lambda va, vb: epoch_of((0, va)) == epoch_of((0, vb))))


@pytest.mark.parametrize(("how", "kept"), [("inner", 0), ("left", 1), ("right", 2), ("outer", 2)])
def test_once_one_side_is_complete_a_join_keeps_only_what_it_needs_of_the_other(how, kept):
    a, b = [("both", 1), ("left", 2)], [("both", 3), ("right", 4)]
    flow, left, sink = ice.Flow("streamed"), ListSource([], endless=True), ListSink()
    flow.source(left, lambda _: 0).join(flow.source(ListSource(b)), how, name="step").sink(sink)
    with Simulation(flow) as run:
        run.advance(1)
        left.append(*a)
        run.advance(1)
        assert stored(run._stores) == Counter(left=kept, right=2)
        left.end()
        run.finish()
    assert Counter(sink.records) == Counter(joined(a, b, how, lambda va, vb: True))


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("constant_is_left", [False, True])
def test_a_join_with_what_enters_a_loop_keeps_the_unmatched_values_of_each_round(how, constant_is_left):
    constant = [(1, "one"), (2, "two"), (7, "seven")]

    def build(numbers, table):
        def body(loop, pairs):
            left, right = (loop.enter(table), pairs) if constant_is_left else (pairs, loop.enter(table))
            return pairs.map(lambda pair: (pair[0] + 1, pair[1])), left.join(right, how)

        return numbers.iterate(body, rounds=3)

    rounds = [[(start, "x")] for start in range(3)]
    sides = [(constant, pairs) if constant_is_left else (pairs, constant) for pairs in rounds]
    expected = [match for left, right in sides for match in joined(left, right, how, lambda va, vb: True)]
    assert Counter(finished(build, rounds[0], constant, timed=False)) == Counter(expected)


@pytest.mark.parametrize("how", HOWS)
def test_a_window_join_keeps_the_unmatched_values_of_each_window(how):
    a, b = two_streams(0)
    results = finished(lambda a, b: a.window(ice.Fixed(4)).join(b, how), a, b)
    expected = joined(a, b, how, lambda va, vb: va[0] // 4 == vb[0] // 4)
    assert Counter((key, match) for (key, _), match in results) == Counter(expected)


@pytest.mark.parametrize(
    ("seed", "instances", "how", "within", "epoch"),
    [
        (0, 1, "inner", (3, 3), None),
        (1, 3, "left", (0, 2), epoch_of),
        (2, 3, "right", (4, -1), None),
        (3, 1, "outer", (-2, 5), epoch_of),
        (4, 3, "outer", (0, 0), None),
        (5, 3, "outer", (0, math.inf), epoch_of),
        (6, 1, "outer", (math.inf, math.inf), epoch_of),
        (7, 3, "left", (math.inf, math.inf), None),
    ],
)
def test_an_interval_join_equals_its_reference_through_crashes_and_rescales(seed, instances, how, within, epoch):
    a, b = two_streams(seed, keys=40 if math.inf in within else 10)
    lateness = None if within == (math.inf, math.inf) else LATENESS
    run = run_streams(
        lambda a, b: a.join(b, how, within, name="step", instances=instances),
        [a, b],
        seed,
        lateness=lateness,
        epoch=epoch,
    )
    assert Counter(run.records) == Counter(joined(a, b, how, near(*within)))
    assert math.inf in within or not stored(run.world.disks)
    if epoch is not None:
        assert [tag.epoch for tag, _ in run.rows] == [epoch_of_match(match) for match in run.records]


@pytest.mark.parametrize(("seed", "how", "within"), [(0, "outer", (1, 4)), (1, "inner", (math.inf, math.inf))])
def test_a_window_can_follow_an_interval_join(seed, how, within):
    a, b = two_streams(seed)

    def build(a, b):
        matches = a.join(b, how, within, name="step")
        return matches.map(lambda match: (match[0], 1)).window(ice.Fixed(5)).reduce(operator.add)

    expected = Counter()
    for key, (va, vb) in joined(a, b, how, near(*within)):
        time = vb[0] + within[0] if va is None else va[0] + within[1] if vb is None else max(va[0], vb[0])
        expected[key, (time // 5 * 5, time // 5 * 5 + 5)] += 1
    assert sorted(run_streams(build, [a, b], seed).records) == sorted(expected.items())


@pytest.mark.parametrize("step", ["join", "join_asof"])
def test_late_records_of_either_side_are_set_aside(step):
    a, b = two_streams(3, disorder=12)
    (in_time_a, late_a), (in_time_b, late_b) = split_late(a), split_late(b)
    run = run_streams(lambda a, b: getattr(a, step)(b, "left", 2, name="step"), [a, b], 3, late=True, faults=False)
    sides = (in_time_a, in_time_b, "left")
    assert Counter(run.records) == Counter(joined(*sides, near(2, 2)) if step == "join" else as_of(*sides, 2))
    assert late_a and late_b and sorted(run.late) == sorted(late_a + late_b)


def test_a_match_is_sent_at_once_and_an_unmatched_value_when_no_partner_can_come():
    flow, sink = ice.Flow("orders"), ListSink()
    orders, payments = ListSource(endless=True), ListSource(endless=True)
    a, b = (flow.source(source).with_time(lambda pair: pair[1]) for source in (orders, payments))
    a.join(b, "left", (0, timedelta(seconds=10))).sink(sink)
    with Simulation(flow) as simulation:
        orders.append(("paid", 0), ("unpaid", 1), ("other", 11.5))
        payments.append(("paid", 10), ("none", 11))
        simulation.advance(1)
        assert sink.records == [("paid", (0, 10))]
        payments.append(("none", 11.5))
        simulation.advance(1)
        assert sink.records[1:] == [("unpaid", (1, None))]


@pytest.mark.parametrize(
    ("seed", "instances", "how", "within", "epoch"),
    [(0, 1, "inner", None, None), (1, 3, "left", 2, epoch_of), (2, 3, "inner", 0, None)],
)
def test_an_as_of_join_equals_its_reference_through_crashes_and_rescales(seed, instances, how, within, epoch):
    a, b = two_streams(seed)
    run = run_streams(
        lambda a, b: a.join_asof(b, how, within, name="step", instances=instances), [a, b], seed, epoch=epoch
    )
    assert Counter(run.records) == Counter(as_of(a, b, how, math.inf if within is None else within))
    assert within is None or not stored(run.world.disks)
    if epoch is not None:
        assert [tag.epoch for tag, _ in run.rows] == [epoch_of((key, va)) for key, (va, _) in run.records]


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b: a.join(b, within=1),
        lambda a, b: a.join_asof(b),
        lambda a, b: a.merge(b).process(lambda ctx, value: None),
        lambda a, b: a.merge(b).distinct(within=1),
        lambda a, b: a.merge(b).window(ice.Count(2)).gather(),
    ],
)
def test_a_silent_side_is_reported_until_it_speaks(step):
    flow, sources = ice.Flow("silent"), [ListSource(endless=True), ListSource(endless=True)]
    a, b = (flow.source(source).with_time(lambda pair: pair[1]) for source in sources)
    step(a, b).sink(ListSink())
    with Simulation(flow) as simulation:

        def problems_after(side, time, seconds):
            sources[side].append(("k", time))
            simulation.advance(seconds)
            return [problem["kind"] for problem in simulation.report()["problems"]]

        assert problems_after(0, 1, 61) == []
        assert problems_after(0, 2, 1) == ["stalled"]
        assert problems_after(1, 2, 1) == []


class IntoDimension(ice.Actor):
    def on_recv(self, port, records, tag):
        for record in records:
            self.send_by("out", [record], tag.with_(query=record[1][1]))


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b: a.join(b, "left", 5),
        lambda a, b: a.join(b, "left", math.inf),
        lambda a, b: a.join_asof(b, "left", 5),
        lambda a, b: a.lookup(b),
    ],
)
def test_dimensions_are_kept_apart(step):
    a, b = [("k", (2, "x")), ("k", (2, "y")), ("k", (2, "z"))], [("k", (0, "x")), ("k", (1, "y"))]
    results = finished(lambda *sides: step(*(s.apply(IntoDimension()) for s in sides)), a, b, dimensions={"query": ""})
    assert sorted(results) == [("k", (a[0][1], b[0][1])), ("k", (a[1][1], b[1][1])), ("k", (a[2][1], None))]


def test_a_timeline_finds_and_frees_the_entries_of_a_hot_key():
    random = Random(0)
    entries = [("k", random.randrange(300) * 10, number, {}, 0, "") for number in range(6000)]
    timeline = Timeline(entries[0])
    for entry in entries[1:]:
        timeline.add(entry)
    entries.sort()
    assert max(map(len, timeline.runs)) <= 1024
    for least in range(-300, 3001, 10):
        assert list(timeline.between(least, least + 70)) == [e for e in entries if least <= e[1] <= least + 70]
        timeline.remove_before(least)
        entries = [entry for entry in entries if entry[1] >= least]
        assert [entry for run in timeline.runs for entry in run] == entries and all(timeline.runs)
    assert not timeline.runs


@pytest.mark.parametrize("far_ahead", [0, 3])
def test_a_side_keeps_few_values_beyond_their_deadlines_and_rewrites_few(far_ahead):
    side, rewritten = _Side(State(MemoryStore()).as_rows("left"), -100, 100, is_outer=True), 0
    side.add("", [("ahead", 10**9, number, None, 0, "") for number in range(far_ahead)])
    for time in range(5000):
        side.add("", [(time % 7, time, time, None, 0, "")])
        if side.next_sweep() <= time:
            side.free_before(time)
            rewritten += len(side.stored)
        assert min(time, 100) < len(side.stored) == len(side.by_number) < 400
    assert rewritten < 2 * 5000


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda a, b: a.join(b, "full"), '"inner", "left", "right" or "outer", not \'full\''),
        (lambda a, b: a.join_asof(b, "outer"), '"inner" or "left"'),
        (lambda a, b: a.lookup(b, "right"), '"left" or "inner"'),
        (lambda a, b: a.join(b, within=-1), "nothing could match"),
        (lambda a, b: a.join(b, within=(-3, 2)), "nothing could match"),
        (lambda a, b: a.join(b, within=(1, 2, 3)), "a pair"),
        (lambda a, b: a.join(b, within="5s"), "a number of seconds"),
        (lambda a, b: a.join(b, within=(math.nan, 1)), "a number of seconds"),
        (lambda a, b: a.join_asof(b, within=-1), "seconds from 0"),
        (lambda a, b: a.with_time(time_of).join(b, within=1), "add with_time"),
        (lambda a, b: a.join_asof(b.with_time(time_of)), "add with_time"),
        (lambda a, b: a.with_time(time_of).join(b, "outer").window(ice.Fixed(1)).gather(), "add with_time"),
        (lambda a, b: a.with_time(time_of).join(b, within=math.inf).window(ice.Fixed(1)).gather(), "add with_time"),
        (lambda a, b: a.iterate(lambda loop, pairs: pairs.lookup(loop.enter(b)), 2), "cannot be called in a loop"),
    ],
)
def test_a_join_that_cannot_work_is_refused(step, message):
    with pytest.raises(GraphError, match=message):
        finished(step, [], [], timed=False)


@pytest.mark.parametrize("within", [math.inf, (0, math.inf)])
def test_a_window_after_values_that_are_unmatched_only_at_the_end_is_refused(within):
    with pytest.raises(GraphError, match="only when its input ends; give it a finite `within`"):
        finished(lambda a, b: a.join(b, "left", within).window(ice.Fixed(1)).gather(), [], [])


def test_the_refusal_of_a_join_by_tag_after_an_endless_source_names_the_ways_out():
    flow = ice.Flow("endless")
    a, b = flow.source(ListSource(endless=True)), flow.source(ListSource())
    with pytest.raises(GraphError, match=r"join\(other, within=...\), join_asof.*window.*lookup\(table\)"):
        a.join(b)


@ice.program
def joining_program(flow: ice.WorkerFlow):
    a, b = two_streams(0)
    left, right = (flow.source(ice.io.Items(records)).with_time(time_of, LATENESS) for records in (a, b))
    assert Counter(left.join(right, "outer", 2, instances=2).collect()) == Counter(joined(a, b, "outer", near(2, 2)))
    assert Counter(left.join_asof(right, instances=2).collect()) == Counter(as_of(a, b, "inner", math.inf))
    assert Counter(left.lookup(right, instances=2).collect()) == Counter((k, (v, dict(b).get(k))) for k, v in a)
    assert len(left.join(right, "left", math.inf).collect()) == len(joined(a, b, "left", lambda va, vb: True))


def test_joins_across_epochs_run_in_a_worker_program():
    joining_program.run(workers=2, timeout=60)
