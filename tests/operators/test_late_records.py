"""No record is lost to event time unless the flow's author has asked for that."""

import math
import operator
import os
from collections import Counter, defaultdict
from datetime import timedelta
from decimal import Decimal
from random import Random

import pytest

import iceflow as ice
from iceflow.testing import ListSource, Simulation
from tests.api.running import problems_in, records_of, results_of, sinks_of
from tests.operators.timed import draw_events
from tests.sim.flows.actors import Hold
from tests.sim.world import Collect, Listed, simulate

SEEDS = range(int(os.environ.get("ICEFLOW_TEST_SEEDS", "8")))
NOW = 1_800_000_000  # where a simulation's clock starts


def pairs_at(times, *, endless=False, batch=8, **timing):
    """Each time as the pair ("k", time)."""
    source = ListSource(times, endless=endless, batch=batch)
    source.end()
    return ice.Flow("late").source(source).with_time(lambda time: time, **timing).map(lambda time: ("k", time))


def by_start(results):
    return {start: value for (_, (start, _)), value in results}


@pytest.mark.parametrize("window", [ice.Fixed(10), ice.Sliding(20, 10), ice.Sessions(10)], ids=repr)
def test_a_bounded_input_gives_the_same_windows_in_any_order(window):
    times = [*range(0, 100, 3), *range(200, 300, 7)]
    shuffled = Random(1).sample(times, len(times))
    wanted = records_of(pairs_at(times, lateness=0).window(window).gather())
    assert records_of(pairs_at(shuffled).window(window).gather()) == wanted


def test_a_pipe_closes_its_windows_as_it_goes():
    reading, writing = os.pipe()
    os.write(writing, b"1\n12\n")
    lines = ice.Flow("piped").source(ice.io.Lines(f"/dev/fd/{reading}"))
    (out,) = sinks_of(lines.with_time(int).map(lambda line: ("k", line)).window(ice.Fixed(10)).gather())
    with Simulation(lines.flow) as run:
        run.advance(0.01)
        assert out.records == [(("k", (0, 10)), ["1"])]
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize("endless", [False, True])
def test_a_record_that_no_window_takes_fails_the_flow_with_the_ways_out(endless):
    pairs = pairs_at([1, 25, 3], endless=endless, lateness=None if endless else 0)
    with pytest.raises(ice.FlowError, match=r'late.*time 3 .* was 25.*`lateness`.*`\.late`.*late="drop"'):
        records_of(pairs.window(ice.Fixed(10)).reduce(max))


def test_drop_discards_only_what_no_window_takes_and_is_a_problem():
    windows, report = results_of(
        pairs_at([1, 25, 3, 21], lateness=0, late="drop").window(ice.Fixed(10)).gather(name="w")
    )
    assert by_start(windows) == {0: [1], 20: [21, 25]}
    assert problems_in(report) == [("late", "w")]


def test_drop_covers_only_the_records_of_its_own_with_time():
    lenient = pairs_at([1, 25, 3], lateness=0, late="drop")
    strict = lenient.flow.source(ListSource([("k", 25), ("k", 4)])).with_time(lambda pair: pair[1], 0, name="strict")
    with pytest.raises(ice.FlowError, match=r"time 4 .*'strict'"):
        records_of(lenient.merge(strict).window(ice.Fixed(10)).gather())


@pytest.mark.parametrize("how", ["reduce", "gather", "join"])
def test_the_late_pairs_of_a_window_are_as_they_were_given(how):
    pairs = pairs_at([1, 25, 3], lateness=0)
    arguments = {"reduce": [max], "gather": [], "join": [pairs.filter(lambda pair: pair[1] == 1)]}[how]
    windows = getattr(pairs.window(ice.Fixed(10)), how)(*arguments, name="w")
    _, late, by_name, report = results_of(windows, windows.late, pairs.flow.output("w.late"))
    assert late == by_name == [("k", 3)]
    assert problems_in(report) == []


def test_a_late_record_counts_in_each_window_step_that_is_still_open_for_it():
    pairs = pairs_at([1, 25, 3], lateness=0)
    short, long = (pairs.window(ice.Fixed(size)).gather() for size in (10, 30))
    late, results, _ = results_of(short.late, long)
    assert (late, by_start(results)) == ([("k", 3)], {0: [1, 3, 25]})


def test_sliding_windows_that_miss_a_record_are_a_problem():
    windows, report = results_of(pairs_at([1, 12, 8], lateness=0).window(ice.Sliding(10, 5)).gather(name="w"))
    assert by_start(windows) == {-5: [1], 0: [1], 5: [8, 12], 10: [12]}
    assert problems_in(report) == [("late", "w")]


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    ("times", "sessions", "late"),
    [
        ([0, 9, 18, 27, 1], {0: [0, 1, 9, 18, 27]}, []),  # its own gap has passed, but its session is open
        ([20, 15], {15: [15, 20]}, []),
        ([0, 12, 5], {0: [0], 12: [12]}, [5]),  # it would join a session that has ended
        ([0, 12, 10], {0: [0], 10: [10, 12]}, []),
        ([50, 30], {50: [50]}, [30]),
    ],
)
def test_a_session_takes_a_late_record_unless_it_has_ended(times, sessions, late, batch):
    windows = pairs_at(times, batch=batch, lateness=0).window(ice.Sessions(10)).gather()
    results, too_late, _ = results_of(windows, windows.late)
    assert (by_start(results), [time for _, time in too_late]) == (sessions, late)


def test_a_session_that_has_ended_is_remembered_across_a_restart():
    source = ListSource([("k", 0), ("other", 12)], endless=True)
    windows = ice.Flow("ended").source(source).with_time(lambda pair: pair[1]).window(ice.Sessions(10)).gather()
    out, late = sinks_of(windows, windows.late)
    with Simulation(windows.flow) as run:
        run.advance(1)
        run.restart()
        source.append(("k", 5))
        run.advance(1)
    assert (out.records, late.records) == ([(("k", (0, 10)), [0])], [("k", 5)])


def test_what_an_actor_holds_back_is_still_late_after_a_restart():
    source = ListSource([("k", 1), ("k", 25)], endless=True)
    held = ice.Flow("held").source(source, epoch=10).with_time(lambda pair: pair[1]).apply(Hold())
    windows = held.window(ice.Fixed(10)).gather()
    _, late = sinks_of(windows, windows.late)
    with Simulation(held.flow) as run:
        run.advance(11)
        source.append(("k", 3))
        run.advance(1)
        run.restart()
        run.advance(20)
    assert late.records == [("k", 3)]


class Relay(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag)


WAYS = [
    lambda pairs: pairs,
    lambda pairs: pairs.map(tuple, instances=3),
    lambda pairs: pairs.apply(Relay(), instances=2),
    lambda pairs: pairs.stateful(lambda _, value: (None, [value]), instances=2),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_which_windows_take_a_record_depends_only_on_its_own_split(seed):
    random = Random(seed)
    events, splits, lateness = draw_events(random, 60, 1, 0), random.randint(1, 3), random.choice([0, 2])
    size, step = random.choice([(5, 5), (20, 20), (10, 3), (2, 5)])
    wanted, too_late = defaultdict(list), []
    for share in (events[split::splits] for split in range(splits)):
        watermark = -math.inf
        for number, key, time in share:
            starts = [start for start in range(-12 * step, 2000, step) if start <= time < start + size]
            for start in (taken := [start for start in starts if start + size > watermark]):
                wanted[key, (start, start + size)].append(number)
            too_late += [(key, number)] if starts and not taken else []
            watermark = max(watermark, time - lateness)

    flow, epoch = ice.Flow("late"), random.choice([None, 0.02, lambda event: event[0] // 15])
    source = flow.source(Listed(events, batch=random.choice([1, 3, 100]), pause=0.002), epoch, instances=splits)
    pairs = source.with_time(operator.itemgetter(2), lateness).map(operator.itemgetter(1, 0))
    windowed = WAYS[seed % len(WAYS)](pairs).window(ice.Sliding(size, step))
    lists, sums = windowed.gather(instances=2), windowed.reduce(operator.add, instances=2)
    for name, tset in {"lists": lists, "sums": sums, "late": lists.late, "late-too": sums.late}.items():
        tset.sink(Collect(), name=name)
    got = {name: [record for _, record in rows] for name, rows in simulate(lambda: flow, seed, nodes=2).items()}
    assert sorted((window, sorted(values)) for window, values in got["lists"]) == sorted(
        (window, sorted(values)) for window, values in wanted.items()
    )
    assert sorted(got["sums"]) == sorted((window, sum(values)) for window, values in wanted.items())
    assert Counter(got["late"]) == Counter(got["late-too"]) == Counter(too_late)


@pytest.mark.parametrize(
    ("unit", "time"),
    [
        ("s", Decimal("1800000061.5")),
        ("ms", 1_800_000_061_500),
        ("ms", 1_800_000_061_500.0),
        ("us", 1_800_000_061_500_000),
        ("ns", 1_800_000_061_500_000_999),
    ],
)
def test_a_unit_says_what_a_number_means_and_bounds_stay_in_seconds(unit, time):
    [((_, bounds), _)] = records_of(pairs_at([time], unit=unit).window(ice.Sessions(0.5)).gather())
    assert bounds == (1_800_000_061.5, 1_800_000_062)


def test_a_time_far_ahead_fails_an_endless_flow():
    with pytest.raises(ice.FlowError, match=r"86400 s ahead.*`max_ahead`"):
        records_of(pairs_at([NOW, NOW + 86_410], endless=True))


def test_a_time_is_far_ahead_only_of_both_the_clock_and_its_split():
    times = [0, NOW + 50, NOW + 1000, NOW + 140, NOW + 100]
    timed = (
        ice.Flow("ahead")
        .source(ListSource(times))
        .with_time(int, 60, max_ahead=timedelta(seconds=100), on_error="divert")
    )
    good, errors, late, _ = results_of(timed, timed.errors, timed.late)
    assert (good, [bad["record"] for bad in errors], late) == ([0, NOW + 50, NOW + 140, NOW + 100], [NOW + 1000], [])


def test_forecasts_may_lift_the_limit():
    assert len(records_of(pairs_at([NOW, NOW + 10**7], endless=True, max_ahead=math.inf))) == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_the_windows_of_a_key_reach_the_next_step_in_time_order(seed):
    random = Random(seed)
    events = [(number, "ab"[number % 2], number + random.randint(0, 20)) for number in range(80)]
    flow = ice.Flow("order")
    source = flow.source(Listed(events, batch=2, pause=0.002), lambda event: event[0] // 4, instances=2)
    pairs = source.with_time(operator.itemgetter(2), lateness=20).map(operator.itemgetter(1, 0))
    starts = pairs.window(ice.Fixed(2)).reduce(max, instances=2).map(lambda result: (result[0][0], result[0][1][0]))
    starts.stateful(lambda seen, start: (seen + 1, [(seen, start)]), 0).sink(Collect(), name="out")
    seen = sorted(record for _, record in simulate(lambda: flow, seed, nodes=2)["out"])
    assert [(key, start) for key, (_, start) in seen] == sorted({(key, time // 2 * 2) for _, key, time in events})
