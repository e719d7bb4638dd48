"""`aggregate` keeps the rules of `window(...).reduce` for lateness, silence, tags and resuming, in bounded state."""

import operator
from collections import Counter
from random import Random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import iceflow as ice
from iceflow import agg
from iceflow.model.resuming.fingerprint import Fingerprint, differences
from iceflow.testing import ListSink, Simulation
from tests.api.running import problems_in, records_of
from tests.operators.columns.forms import EACH_ENGINE, EACH_FORM, FORMS, assert_same, connector, source
from tests.operators.stream_rig import feed_to_the_end
from tests.sim.world import Collect, World

SCHEMA = {"k": pa.string(), "t": pa.float64(), "v": pa.int64()}
WAYS = ["pairs", *FORMS]  # the first is `window(...).reduce`
WINDOWS = [
    ice.Fixed(10),
    ice.Fixed(10, tz="UTC"),
    ice.Sliding(10, 4),
    ice.Sliding(3, 5),
    ice.Sliding(70, 1),
    ice.Sessions(3),
]


def events(count, seed=0):
    random = Random(seed)
    return [{"k": random.choice("abc"), "t": n - random.choice([0, 0, 2, 9, 80.0]), "v": n} for n in range(count)]


def at(*times, key="a"):
    return [{"k": key, "t": float(time), "v": 1} for time in times]


class Sums:
    """Sums by key and window, computed in one of the `WAYS`. All its records have the form that `reduce` gives."""

    def __init__(self, way, window, rows=(), *, read=(), early=None, splits=1, epoch=None, endless=False, **timing):
        self.source = connector("rows" if way == "pairs" else way, list(rows), SCHEMA, endless=endless)
        flow = ice.Flow("sums")
        rows = flow.source(self.source, epoch, name="read", instances=splits)
        timed = rows.with_time(operator.itemgetter("t") if way == "pairs" else "t", **timing)
        as_pair = operator.itemgetter("k", "v")
        if way == "pairs":
            sums = timed.map(as_pair).window(window, early).reduce(operator.add, name="sums", instances=2)
            as_result = as_late = tuple
        else:
            sums = timed.group_by("k").window(window, early).aggregate(v=agg.sum("v"), name="sums", instances=2)
            as_result, as_late = lambda row: ((row["k"], (row["start"], row["end"])), row["v"]), as_pair
        outputs = {
            "results": lambda: sums.map(as_result),
            "early": lambda: sums.early.map(as_result),
            "missed": lambda: sums.late.map(as_late),
            "late": lambda: timed.late.map(as_pair),
            "errors": lambda: timed.errors.map(lambda entry: (entry["record"]["t"], entry["error"])),
        }
        self.sinks = {name: ListSink() for name in ("results", *read)}
        for name, sink in self.sinks.items():
            outputs[name]().sink(sink)
        self.run = Simulation(flow)

    def after(self, rows, seconds=0.1):
        self.source.append(*rows)
        self.run.advance(seconds)
        return sorted(self.sinks["results"].records)

    def outcome(self):
        """What each sink got, with its epochs, the counters of the two steps, and the problems."""
        self.source.end()
        report = self.run.finish()
        counters = [
            sum((Counter(row["counters"]) for row in report["actors"][actor]["instances"]), Counter())
            for actor in ("read", "sums")
        ]
        got = {name: sorted((tag.epoch, record) for tag, record in sink.rows) for name, sink in self.sinks.items()}
        return got, counters, sorted(kind for kind, _ in problems_in(report))


@pytest.mark.parametrize("window", WINDOWS, ids=repr)
@pytest.mark.parametrize("policy", [{"read": ["late"]}, {"read": ["missed"]}, {"late": "drop"}], ids=repr)
def test_late_records_go_where_they_go_for_pairs_and_are_counted_alike(window, policy):
    wanted, *others = (Sums(way, window, events(100), lateness=2, **policy).outcome() for way in WAYS)
    assert any(counters["late"] for counters in wanted[1])
    for other in others:
        assert other[:2] == wanted[:2] and set(other[2]) == set(wanted[2])


@pytest.mark.parametrize("way", WAYS)
def test_a_late_record_that_no_window_takes_fails_the_flow(way):
    with pytest.raises(ice.FlowError, match=r"'sums'.*its window has closed: the time 4 came when .* was 25"):
        Sums(way, ice.Fixed(10), at(1, 8, 3, 25, 4), lateness=0).outcome()


@EACH_FORM
def test_results_have_the_epochs_that_the_data_gave(form):
    def run(way):
        return Sums(way, ice.Fixed(10), events(100), epoch=lambda row: row["v"] // 7).outcome()

    assert run(form) == run("pairs")


@pytest.mark.parametrize("way", WAYS)
def test_a_result_comes_when_the_watermark_reaches_its_end_and_not_before(way):
    sums = Sums(way, ice.Sliding(10, 5), endless=True, lateness=5)
    assert sums.after(at(3, 9.999999), 3) == []
    assert sums.after(at(10), 3) == [(("a", (-5, 5)), 1)]
    assert sums.after(at(15), 3) == [(("a", (-5, 5)), 1), (("a", (0, 10)), 2)]


@pytest.mark.parametrize("way", WAYS)
def test_silence_closes_windows_if_with_time_has_idle(way):
    sums = Sums(way, ice.Fixed(10), endless=True, idle=2)
    assert sums.after(at(1, 3), 6) == []
    assert sums.after([], 4) == [(("a", (0, 10)), 2)]


@EACH_FORM
def test_a_record_too_far_ahead_is_bad_and_moves_no_watermark(form):
    def run(way):
        rows = at(1, 4e9, 2)
        return Sums(way, ice.Fixed(10), rows, read=["errors"], lateness=0, max_ahead=60, on_error="divert").outcome()

    assert run(form) == run("pairs") and run(form)[0]["results"] == [(0, (("a", (0, 10)), 2))]


@EACH_FORM
def test_early_results_have_the_form_of_results(form):
    sums = Sums(form, ice.Fixed(10), endless=True, early=1, read=["early"])
    assert sums.after(at(1, 2), 2) == sums.after(at(3), 2) == []
    assert sums.sinks["early"].records == [(("a", (0, 10)), 2), (("a", (0, 10)), 3)]


@EACH_FORM
@pytest.mark.parametrize("is_silent", [False, True])
def test_a_silent_source_is_reported_until_it_speaks_and_a_long_window_is_not(form, is_silent):
    flow, (busy, quiet) = ice.Flow("stalled"), (connector(form, [], SCHEMA, endless=True) for _ in "12")
    timed = flow.source(busy).with_time("t")
    timed = timed.merge(flow.source(quiet).with_time("t")) if is_silent else timed
    timed.group_by("k").window(ice.Fixed(10 if is_silent else 1000)).aggregate(name="keys").sink(ListSink())
    with Simulation(flow) as run:
        for time in range(0, 120, 10):
            busy.append(*at(time))
            run.advance(10)
        assert problems_in(run.report()) == [("stalled", "keys")] * is_silent
        quiet.append(*at(200))
        run.advance(2)
        assert problems_in(run.report()) == []


@EACH_FORM
def test_a_result_enters_a_second_window_at_the_last_instant_of_its_own(form):
    first = source(form, at(1, 2, 15, 29, 30)).with_time("t", 0).group_by("k").window(ice.Fixed(10))
    counts = first.aggregate(n=agg.count(), instances=2).map_arrow(lambda table: table.select(["n", "end"]))
    second = counts.group_by().window(ice.Fixed(30)).aggregate(most=agg.max("n"), last=agg.max("end"))
    wanted = [{"start": 0, "end": 30, "most": 2, "last": 30}, {"start": 30, "end": 60, "most": 1, "last": 40}]
    assert records_of(second) == wanted


class Shaded(ice.Actor):
    def on_recv(self, port, records, tag):
        for row in records:
            self.send_by("out", [row], tag.with_(shade=row["v"] % 3))


@pytest.mark.parametrize("window", [None, ice.Fixed(25)], ids=repr)
def test_dimensions_keep_groups_apart_through_kills_and_rescales(window):
    flow, rows, sink = ice.Flow("shades", {"shade": 0}), events(120), Collect()
    given = connector("columns", [], SCHEMA, endless=True)
    groups = flow.source(given, None if window else lambda _: 0).with_time("t", 100).apply(Shaded()).group_by("k")
    (groups.window(window) if window else groups).aggregate(n=agg.count(), name="step").sink(sink)
    feed_to_the_end(World(flow, nodes=2), [given], [rows], "step", Random(0))
    wanted = Counter((row["v"] % 3, row["k"], window and row["t"] // 25 * 25) for row in rows)
    assert sorted(((tag["shade"], row["k"], row.get("start")), row["n"]) for tag, row in sink.rows) == sorted(
        wanted.items()
    )


@EACH_FORM
def test_each_round_of_a_loop_has_groups_of_its_own(form):
    def halve(loop, rows):
        return rows.select("v", k=pc.field("k") / 2).group_by("k").aggregate(v=agg.sum("v"), instances=2)

    rows = source(form, [{"k": n, "v": n} for n in range(8)])
    assert_same(records_of(rows.iterate(halve, rounds=2)), [{"k": 0, "v": 6}, {"k": 1, "v": 22}])


# Resuming


def summary(given, sink, early, keys=("k",), **aggregates):
    flow = ice.Flow("resumed")
    groups = flow.source(given, name="read").with_time("t").group_by(*keys).window(ice.Fixed(10), early)
    groups.aggregate(**aggregates, name="summary").sink(sink, name="out")
    return flow


@EACH_ENGINE
def test_results_may_be_renamed_and_reordered_while_windows_are_open(early):
    given, sink = connector("columns", [], SCHEMA, endless=True), Collect()
    world = World(summary(given, sink, early, low=agg.min("v"), high=agg.max("v"), mean=agg.mean("v")), nodes=1)
    given.append({"k": "a", "t": 0.0, "v": 1}, {"k": "a", "t": 1.0, "v": 9})
    world.run(1)
    changed = summary(given, sink, early, n=agg.count("v"), low=agg.max("v"), total=agg.sum("v"), high=agg.min("v"))
    world.hosts["n1"].program = changed.compile()
    world.restart("n1")
    given.append({"k": "a", "t": 2.0, "v": 5})
    given.end()
    world.finish()
    assert sink.records == [{"k": "a", "start": 0, "end": 10, "n": 3, "low": 9, "total": 15, "high": 1}]


@EACH_ENGINE
@pytest.mark.parametrize(
    ("keys", "aggregate", "option"),
    [
        (("k", "v"), agg.max("v"), "aggregate"),
        (("k", "v"), agg.min("t"), "aggregate"),
        (("v", "k"), agg.min("v"), "group_by"),
    ],
)
def test_other_aggregates_or_keys_are_refused_by_name(early, keys, aggregate, option):
    def facts(keys, aggregate):
        flow = summary(connector("rows", []), Collect(), early, keys, result=aggregate)
        return Fingerprint.of(flow.compile().graph).facts()

    assert f"option `{option}` of step 'summary'" in differences(
        facts(keys, aggregate), facts(("k", "v"), agg.min("v")), ""
    )


# Bounds


@pytest.mark.parametrize("window", [ice.Fixed(5), ice.Sliding(10, 5), ice.Fixed(10**6)], ids=repr)
def test_the_state_of_an_endless_stream_stays_small(window):
    flow, given, sizes = ice.Flow("endless"), connector("columns", [], SCHEMA, endless=True, batch=30), []
    groups = flow.source(given).with_time("t").group_by("k")
    groups.window(window).aggregate(n=agg.count_distinct("v"), name="step").sink(Collect())
    world = World(flow, nodes=1, check=False)
    for second in range(120):
        given.append(*(row for key in range(30) for row in at(second, key=str(key))))
        world.run(0.2)
        (instance,) = world.instances("step")
        sizes.append(sum(len(value) for _, value in world.disks[instance].scan(b"") if b"key k" in value))
    assert 0 < max(sizes[60:]) <= 1.1 * max(sizes[:60])
