"""Stories of event time: bounds, lateness, when results come, idle sources, epochs, state, and what is refused."""

import operator
from datetime import UTC, datetime, timedelta, timezone
from fractions import Fraction

import numpy as np
import pyarrow.compute as pc
import pytest

import iceflow as ice
from iceflow.state.log import PREFIX
from iceflow.testing import ListSink, ListSource, Simulation
from tests.sim.flows.actors import Hold
from tests.sim.flows.columns import as_dicts, as_pair
from tests.sim.world import Collect, Listed, World

WINDOWS = pytest.mark.parametrize("window", [ice.Fixed(10), ice.Sliding(10, 5), ice.Sessions(10)], ids=repr)
second = operator.itemgetter(1)


class Story:
    """A flow on virtual time whose records are (key, seconds). `wire` gets them with their times."""

    def __init__(self, wire, events=(), *, endless=True, splits=1, epoch=None, batch=8, dimensions=None, **timing):
        flow = ice.Flow("story", dimensions)
        self.source, self.out, self.late = ListSource(events, endless=endless, batch=batch), ListSink(), ListSink()
        timed = flow.source(self.source, epoch, name="read", instances=splits).with_time(second, **timing)
        timed.late.sink(self.late)
        wire(timed).sink(self.out)
        self.run, self._seen = Simulation(flow), 0

    def after(self, *events, seconds=0.1):
        """The results that these events, and this much time, bring."""
        self.source.append(*events)
        self.run.advance(seconds)
        return self._news()

    def end(self):
        self.source.end()
        self.run.finish()
        return self._news()

    def _news(self):
        news, self._seen = self.out.records[self._seen :], len(self.out.records)
        return news


def gathering(window):
    return lambda pairs: pairs.window(window).gather()


def bounds(window, *times, **timing):
    return sorted(span for (_, span), _ in Story(gathering(window), [("k", t) for t in times], **timing).end())


def test_an_event_at_403_is_only_in_the_sliding_window_from_400():
    assert bounds(ice.Sliding(4.5, 4), 403) == [(400, 404.5)]


def test_fractional_windows_have_exact_bounds_in_our_century():
    assert bounds(ice.Sliding(1.3, 0.6), 1_800_000_000.1) == [
        (1_799_999_999.4, 1_800_000_000.7),  # and not the window that ends at the event
        (1_800_000_000, 1_800_000_001.3),
    ]


def test_a_late_event_opens_no_window_and_is_counted():
    story = Story(gathering(ice.Sliding(10, 5)), [("k", 200), ("k", 7)])
    assert story.end() == [(("k", (195, 205)), [200]), (("k", (200, 210)), [200])]
    assert story.late.records == [("k", 7)]
    assert story.run.report()["actors"]["read"]["instances"][0]["counters"] == {"late": 1}


def test_exactly_lateness_behind_is_not_late_even_after_a_restart():
    story = Story(gathering(ice.Fixed(timedelta(minutes=1))), lateness=timedelta(seconds=0.3))
    story.after(("k", 10.4))
    story.run.restart()
    story.after(("k", 10.099999), ("k", 10.1))
    assert story.end() == [(("k", (0, 60)), [10.1, 10.4])] and story.late.records == [("k", 10.099999)]


@pytest.mark.parametrize(
    "time",
    [
        -90,
        np.int32(-90),
        np.float32(-90),
        Fraction(-180, 2),
        datetime(1970, 1, 1, 0, 58, 30, tzinfo=timezone(timedelta(hours=1))),
    ],
    ids=lambda time: type(time).__name__,
)
def test_each_kind_of_time_means_the_same(time):
    flow, sink = ice.Flow("kinds"), ListSink()
    flow.source(ListSource([("k", 1)])).with_time(lambda _: time).window(ice.Sessions(1)).gather().sink(sink)
    Simulation(flow).finish()
    assert sink.records == [(("k", (-90, -89)), [1])]


def test_a_record_between_two_sessions_merges_them_but_a_whole_gap_does_not():
    assert bounds(ice.Sessions(10), 0, 18, 28, lateness=30) == [(0, 10), (18, 28), (28, 38)]
    assert bounds(ice.Sessions(10), 0, 18, 28, 9, lateness=30) == [(0, 28), (28, 38)]


@WINDOWS
@pytest.mark.parametrize("how", ["reduce", "gather"])
def test_keys_that_look_empty_are_five_groups_across_a_restart(window, how):
    keys = [None, 0, "", b"", ()]
    story = Story(lambda pairs: pairs.window(window).reduce(max) if how == "reduce" else pairs.window(window).gather())
    story.after(*((key, 1 + n / 2) for n, key in enumerate(keys)))
    story.run.restart()
    results = story.after(("other", 11.2)) + story.end()
    wanted = {key: 1 + n / 2 if how == "reduce" else [1 + n / 2] for n, key in enumerate(keys)}
    assert {key: value for (key, _), value in results if key != "other"} == wanted


class Relay(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag)


WAYS = {
    "straight": lambda pairs: pairs,
    "dealt out": lambda pairs: pairs.map(tuple, instances=3),
    "filtered": lambda pairs: pairs.filter(lambda pair: pair[0] == "k", name="only"),
    "concurrent": lambda pairs: pairs.map(tuple, concurrency=3, instances=2),
    "branched": lambda pairs: pairs.inspect(len).branch(lambda pair: pair[0] == "k")[0],
    "actor": lambda pairs: pairs.apply(Relay(), instances=2),
    "stateful": lambda pairs: pairs.stateful(lambda _, value: (None, [value]), instances=2),
    "process": lambda pairs: pairs.process(lambda _, value: [value], instances=2),
    "select": lambda pairs: as_dicts(pairs).select("key", value=pc.field("value") * 1, instances=2).map(as_pair),
    "expression": lambda pairs: as_dicts(pairs).filter(pc.field("key") == "k").map(as_pair),
    "distinct": lambda pairs: pairs.distinct(),
    "distinct by key": lambda pairs: pairs.distinct(repr),
    "distinct within": lambda pairs: pairs.distinct(within=1),
    "cached input": lambda pairs: pairs.map(lambda p, _: p, inputs={"_": pairs.flow.source(ListSource([1])).cache()}),
    "input by tag": lambda pairs: pairs.map(lambda p, _: p, inputs={"_": pairs.gather()}),
    "join": lambda pairs: pairs.join(pairs.keyed_reduce(max)).map(lambda pair: (pair[0], pair[1][0])),
    "right join": lambda pairs: pairs.filter(lambda _: False).join(pairs, "right").map(lambda p: (p[0], p[1][1])),
    "lookup": lambda pairs: pairs.lookup(pairs.keyed_reduce(max)).map(lambda pair: (pair[0], pair[1][0])),
    "left join": lambda pairs: pairs.join(pairs.filter(lambda _: False), "left").map(lambda p: (p[0], p[1][0])),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_result_comes_when_the_watermark_reaches_its_end_and_not_before(way):
    story = Story(lambda pairs: WAYS[way](pairs).window(ice.Fixed(10)).gather(instances=2), epoch=1, lateness=5)
    assert story.after(("k", 3), ("other", 14.999999), seconds=3) == []
    assert story.after(("k", 9.999999), seconds=3) == []
    assert story.after(("other", 15), seconds=3) == [(("k", (0, 10)), [3, 9.999999])]


def test_a_session_stays_open_while_a_record_could_still_join_it():
    story = Story(gathering(ice.Sessions(10)))
    assert story.after(("k", 0), ("other", 9)) == []
    assert story.after(("k", 9), ("other", 18)) == []
    assert story.after(("other", 19)) == [(("k", (0, 19)), [0, 9])]


def test_windows_after_windows_close_together():
    def wire(pairs):
        peaks = pairs.window(ice.Fixed(10)).reduce(max, instances=2)
        return peaks.map(lambda peak: (peak[0][0], peak[1])).window(ice.Fixed(30)).gather()

    story = Story(wire)
    assert story.after(("k", 1), ("k", 2), ("k", 15), ("k", 29)) == []
    assert story.after(("k", 30)) == [(("k", (0, 30)), [2, 15, 29])]


def test_the_slowest_split_holds_a_window_open_and_none_makes_another_late():
    story = Story(gathering(ice.Fixed(10)), splits=2)
    assert story.after(("k", 100), ("k", 1), ("k", 200), ("k", 2)) == []
    assert story.after(("k", 300), ("k", 10)) == [(("k", (0, 10)), [1, 2])]
    assert story.late.records == []


def test_a_source_that_has_ended_holds_nothing_back():
    def wire(pairs):
        return pairs.window(ice.Fixed(10)).join(pairs.flow.source(ListSource([("k", 2)])).with_time(second))

    assert Story(wire).after(("k", 1), ("k", 10)) == [(("k", (0, 10)), (1, 2))]


def test_silence_closes_no_window_by_itself():
    assert Story(gathering(ice.Fixed(10)), epoch=60).after(("k", 1), seconds=300) == []


def test_with_an_idle_timeout_three_events_and_silence_give_their_window():
    story = Story(gathering(ice.Fixed(10)), idle=20)
    assert story.after(("k", 1), ("k", 2), ("k", 3), seconds=19.9) == []
    assert story.after(seconds=0.5) == [(("k", (0, 10)), [1, 2, 3])]
    assert story.after(("k", 4), ("k", 25)) == [] and story.late.records == [("k", 4)]


@pytest.mark.parametrize("step", [-86_400, 86_400])
def test_a_step_of_the_system_clock_does_not_move_the_watermark(step):
    story = Story(gathering(ice.Fixed(10)), idle=1)
    story.after(("k", 1), seconds=4)
    story.run.clock.step_wall(step)
    assert story.after(seconds=4) == []
    assert story.after(seconds=2) == [(("k", (0, 10)), [1])]
    story.run.restart()
    story.after(("k", 9))
    assert story.end() == [] and story.late.records == [("k", 9)]


def test_records_that_are_filtered_out_before_with_time_do_not_keep_a_split_from_going_idle():
    flow, source, out = ice.Flow("beats"), ListSource([("k", 1)], endless=True), ListSink()
    flow.source(source).filter(bool).with_time(second, idle=5).window(ice.Fixed(2)).gather().sink(out)
    run = Simulation(flow)
    for _ in range(7):
        source.append(None)
        run.advance(1)
    assert out.records == [(("k", (0, 2)), [1])]


def test_each_record_starts_the_idle_timeout_afresh():
    story = Story(gathering(ice.Fixed(2)), idle=5)
    assert [story.after(("k", 1), seconds=4) for _ in range(3)] == [[], [], []]


def test_time_while_the_node_is_down_is_not_silence():
    story = Story(gathering(ice.Fixed(10)), idle=5)
    story.after(("k", 1), seconds=1)
    story.run.restart(down=600)
    story.run.advance(1)
    story.after(("k", 2))
    assert story.end() == [(("k", (0, 10)), [1, 2])]


def test_a_split_that_never_has_a_record_goes_idle_too():
    story = Story(gathering(ice.Fixed(10)), splits=2, idle=5)
    now = story.run.clock.wall()
    assert story.after(("k", now), seconds=9) == []
    assert story.after(seconds=2) == [(("k", (now, now + 10)), [now])]


def test_a_source_that_backpressure_holds_past_its_idle_timeout_is_not_idle():
    flow, out, late = ice.Flow("held"), ListSink(), ListSink()
    held = ListSource([("k", n / 10) for n in range(12)], endless=True, batch=1)
    slow = flow.source(held).with_time(second, idle=2)
    slow.sink(ListSink(pause=10), buffer_bytes=1)
    slow.late.sink(late)
    quick = flow.source(ListSource([("k", 50)], endless=True)).with_time(second, idle=2)
    slow.merge(quick).window(ice.Fixed(5)).gather().sink(out)
    run = Simulation(flow)
    run.advance(60)
    assert 0 < held.acknowledged < 12 and out.records == []
    run.advance(80)
    assert late.records == [] and out.records[0] == (("k", (0, 5)), [time for _, time in held.records])


def test_a_wait_for_consumers_in_the_middle_of_a_silence_is_no_part_of_it():
    def wire(pairs):
        pairs.sink(ListSink(pause=30), buffer_bytes=2000)  # the windows of a few empty epochs fill it
        return pairs.window(ice.Fixed(5)).gather()

    story = Story(wire, idle=10)
    assert story.after(("k", 1), seconds=32) == []
    story.after(("k", 2))
    assert story.end() == [(("k", (0, 5)), [1, 2])]


@pytest.mark.parametrize("batch", [1, 8])
def test_a_result_has_the_greatest_epoch_of_its_records_and_keeps_it_open(batch):
    events = [("a", 1), ("b", 2), ("a", 4), ("b", 7), ("c", 9), ("a", 13), ("a", 31)]

    def wire(pairs):
        return pairs.window(ice.Fixed(10)).reduce(max, instances=2).map(second).gather().map(sorted)

    story = Story(wire, events, epoch=lambda event: event[1] // 5, batch=batch)
    story.end()
    assert [(tag.epoch, maxima) for tag, maxima in story.out.rows] == [(0, [4]), (1, [7, 9]), (2, [13]), (6, [31])]


def test_an_open_window_does_not_hold_timed_epochs_back():
    story = Story(lambda pairs: pairs.merge(pairs.window(ice.Fixed(10)).reduce(max)).gather(), epoch=1)
    assert story.after(("k", 1), seconds=5.5) == [[("k", 1)]]
    assert len(story.after(("k", 10), seconds=1)[0]) == 2 and story.out.rows[-1][0].epoch == 5


class ByParity(ice.Actor):
    def on_recv(self, port, records, tag):
        for key, time in records:
            self.send_by("out", [(key, time)], tag.with_(parity=time % 2))


@WINDOWS
@pytest.mark.parametrize("epoch", [None, second])
def test_windows_keep_tag_dimensions_apart(window, epoch):
    story = Story(lambda pairs: pairs.apply(ByParity()).window(window).gather(), epoch=epoch, dimensions={"parity": 0})
    story.after(("k", 1), ("k", 2), seconds=2)
    story.run.restart()
    story.after(("k", 3), ("k", 4))
    story.end()
    assert {(tag["parity"], *times) for tag, (_, times) in story.out.rows} == {(1, 1, 3), (0, 2, 4)}


def test_what_on_notify_sends_has_the_latest_time_of_its_tag():
    story = Story(lambda pairs: pairs.apply(Hold()).window(ice.Fixed(10)).gather(), lateness=20)
    story.after(("k", 25), ("k", 8))
    story.run.restart()
    story.run.advance(1)
    story.after(("k", 9))
    assert {span: {*times} for (_, span), times in story.end()} == {(0, 10): {9}, (20, 30): {8, 25}}


@WINDOWS
@pytest.mark.parametrize("how", ["reduce", "gather", "join"])
def test_the_state_of_a_window_is_freed_when_it_closes(window, how):
    source, flow = Listed(endless=True, batch=500), ice.Flow("freed")
    pairs = flow.source(source).with_time(second).map(lambda event: (event[0], event[0].to_bytes(2) * 50))
    arguments = {"reduce": [max], "gather": [], "join": [pairs]}[how]
    getattr(pairs.filter(lambda pair: pair[0]).window(window), how)(*arguments, name="w").sink(Collect(), name="out")
    world = World(flow, nodes=1)

    def stored(*events):
        source.append(*events)
        world.run(2)
        return sum(len(row) for _, row in world.disks["w", 1].scan(PREFIX))

    for start in (0, 100, 200):
        assert stored(*((key, start + 50) for key in range(1, 500))) > 1000
        world.restart("n1")
        assert stored((0, start + 99)) < (1000 if how == "join" else 1)


def timed(flow, **options):
    return flow.source(ListSource([("k", 1)]), name="read", **options).with_time(second)


def untimed(flow, **options):
    return flow.source(ListSource([("k", 1)]), name="plain", **options)


def windowed(pairs):
    return pairs.window(ice.Fixed(1)).gather(name="w")


def looped(pairs):
    return pairs.iterate(lambda _, again: again.map(tuple), rounds=2)


def in_a_closed_cycle(flow):
    flow.actor(Relay(), name="round")
    flow.connect("round", "round", feedback=True)
    return flow.output("round")


@pytest.mark.parametrize(
    ("wire", "words"),
    [
        (lambda flow: ice.Fixed(0), "size of a window is a number of seconds"),
        (lambda flow: ice.Fixed("5m"), "or a timedelta, not '5m'"),
        (lambda flow: ice.Fixed(1e-9), "size of a window"),
        (lambda flow: ice.Sliding(5, float("nan")), "step of a window"),
        (lambda flow: ice.Sliding(86_400, 0.001), "take a longer step"),
        (lambda flow: ice.Sessions(10**400), "gap of a session"),
        (lambda flow: untimed(flow).with_time(1), "with_time takes a function"),
        (lambda flow: untimed(flow).with_time(second, lateness=-1), "`lateness` is a number of seconds from 0"),
        (lambda flow: untimed(flow).with_time(second, idle=0), "`idle` is a number of seconds"),
        (lambda flow: untimed(flow).with_time(second, unit="min"), '`unit` of with_time is "s", "ms"'),
        (lambda flow: untimed(flow).with_time(second, late="skip"), '`late` of with_time is "fail" or "drop"'),
        (lambda flow: untimed(flow).with_time(second, max_ahead="1d"), "`max_ahead` is a number of seconds"),
        (lambda flow: windowed(timed(flow).map_batch(list)), "map_batch between with_time and a window.*size=1"),
        (lambda flow: windowed(timed(flow).map(tuple, name="m").map_batch(list, 2)), "map_batch between"),
        (lambda flow: windowed(timed(flow).map_batch(list, inputs={"x": untimed(flow)})), "map_batch between"),
        (lambda flow: windowed(timed(flow).window(ice.Fixed(1)).gather().late), "'w' needs records with an event time"),
        (lambda flow: timed(flow).window(10), r"window takes ice\.Fixed\(s\)"),
        (lambda flow: timed(flow).map(tuple).late, "with_time"),
        (lambda flow: windowed(untimed(flow)), "'w' needs records with an event time.*'plain'.*add with_time"),
        (lambda flow: windowed(timed(flow).merge(untimed(flow))), "those from 'plain' have none"),
        (lambda flow: windowed(untimed(flow).join(timed(flow), "left")), "those from 'plain' have none"),
        (lambda flow: timed(flow).window(ice.Fixed(1)).join(untimed(flow)), "those from 'plain' have none"),
        (lambda flow: windowed(timed(flow).late), "'w' needs records with an event time"),
        (lambda flow: windowed(timed(flow).keyed_reduce(max, name="r")), "'r' stand for a whole tag"),
        (lambda flow: windowed(looped(timed(flow))), "lose it in the loop.*before the loop"),
        (lambda flow: looped(untimed(flow)).with_time(second, 1), "no order.*loop"),
        (lambda flow: in_a_closed_cycle(flow).with_time(second, 1), "no order.*loop"),
        (lambda flow: untimed(flow).iterate(lambda _, x: x.with_time(second)), "cannot be called in a loop"),
        (lambda flow: timed(flow).iterate(lambda _, x: windowed(x)), "cannot be called in a loop"),
        (lambda flow: timed(flow).broadcast().window(ice.Fixed(1)).gather(), r"remove the broadcast\(\)"),
        (lambda flow: timed(flow).window(ice.Fixed(1)).join([]), "join takes a TSet"),
        (lambda flow: (x := timed(flow)).window(ice.Fixed(1)).join(x, "full"), '"right" or "outer"'),
        (lambda flow: (x := timed(flow)).window(ice.Fixed(1)).join(x.window(ice.Fixed(2))), "the same windows"),
    ],
)
@pytest.mark.timeout(20)
def test_what_cannot_work_is_refused_before_it_runs(wire, words):
    flow = ice.Flow("refused")
    with pytest.raises(ice.GraphError, match=words):
        wire(flow).sink(ListSink())
        flow.compile()


@pytest.mark.parametrize(
    ("time", "words"),
    [
        (datetime(2026, 1, 1), "has no time zone"),
        ("1700000000", r"not '1700000000'; convert text with float"),
        (None, "not None"),
        (True, "not True"),
        (float("nan"), "not nan"),
        (float("inf"), "not inf"),
        (1_700_000_000_000_000_000, "past the year 5000.*`?unit"),
        (10**400, "past the year 5000"),
        (datetime.max.replace(tzinfo=UTC), "past the year 5000; correct it"),
        (-1e300, "years before 1970"),
        (datetime(2026, 1, 1, tzinfo=UTC).date(), "aware datetime"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_time_that_is_none_fails_the_flow_and_names_the_step(time, words):
    flow = ice.Flow("bad-time")
    untimed(flow).with_time(lambda _: time, name="when").sink(ListSink())
    with pytest.raises(ice.FlowError, match=f"'when'.*{words}"):
        Simulation(flow).finish()


@WINDOWS
@pytest.mark.parametrize(("record", "words"), [(5, "pair"), ("ab", "pair"), ((1, 2, 3), "pair"), (([], 1), "list")])
def test_a_window_says_what_is_wrong_with_a_record(window, record, words):
    flow = ice.Flow("bad-pair")
    timed(flow).map(lambda _: record).window(window).reduce(max, name="w").sink(ListSink())
    with pytest.raises(ice.FlowError, match=f"'w'.*{words}"):
        Simulation(flow).finish()
