"""Each file of a glob has a watermark of its own."""

import operator

import pytest

import iceflow as ice
from iceflow.testing import ListSink, Simulation
from tests.api.running import problems_in, results_of, sinks_of

WAYS = {
    "in the source": lambda lines, **timing: lines.with_time(int, **timing),
    "named": lambda lines, **timing: lines.with_time(int, name="timed", **timing),
    "two actors on": lambda lines, **timing: lines.map(str.strip, name="clean").with_time(int, name="timed", **timing),
}


def append(path, *times):
    with path.open("a") as file:
        file.writelines(f"{time}\n" for time in times)


def counts(timed):
    return timed.map(lambda _: ("k", 1)).window(ice.Fixed(10)).reduce(operator.add, name="counts")


def by_start(results):
    return {start: count for (_, (start, _)), count in results}


@pytest.mark.parametrize("instances", [1, 2])
@pytest.mark.parametrize("way", WAYS)
def test_a_record_is_late_only_within_its_own_file(tmp_path, way, instances):
    for name in "abcd":
        append(tmp_path / f"{name}.log", 11, 25, 12, 38)
    timed = WAYS[way](ice.Flow("files").source(ice.io.Lines(tmp_path / "*.log"), instances=instances), lateness=0)
    windows, late, report = results_of(counts(timed), timed.late)
    assert (by_start(windows), late) == ({10: 4, 20: 4, 30: 4}, ["12"] * 4)
    assert sum(row["records_in"] for row in report["actors"].get("timed", {"instances": []})["instances"]) in (0, 16)


@pytest.mark.parametrize("way", WAYS)
def test_a_read_that_is_sent_over_many_turns_and_restarts_keeps_its_files_apart(tmp_path, way):
    for name in "abc":
        append(tmp_path / f"{name}.log", *range(1000))
    lines = ice.Flow("rationed").source(ice.io.Lines(tmp_path / "*.log"))
    lines.sink(ListSink(pause=0.01))
    (out,) = sinks_of(counts(WAYS[way](lines, lateness=0)))
    with Simulation(lines.flow) as run:
        for _ in range(3):
            run.advance(0.5)
            run.restart()
        run.finish()
    assert by_start(out.records) == dict.fromkeys(range(0, 1000, 10), 30)


@pytest.mark.parametrize("way", WAYS)
def test_the_slowest_followed_file_holds_a_window_open(tmp_path, way):
    append(tmp_path / "a.log", 1, 50)
    append(tmp_path / "b.log", 2)
    lines = ice.Flow("followed").source(ice.io.Lines(tmp_path / "*.log", follow=True))
    (out,) = sinks_of(counts(WAYS[way](lines)))
    with Simulation(lines.flow) as run:
        run.advance(2)
        run.restart()
        append(tmp_path / "b.log", 3)
        run.advance(2)
        assert out.records == []
        append(tmp_path / "b.log", 10)
        run.advance(2)
        assert by_start(out.records) == {0: 3}


def test_a_new_file_cannot_reopen_a_window(tmp_path):
    append(tmp_path / "a.log", 1, 25)
    lines = ice.Flow("newcomer").source(ice.io.Lines(tmp_path / "*.log", follow=True))
    windows = counts(lines.with_time(int))
    out, late = sinks_of(windows, windows.late)
    with Simulation(lines.flow) as run:
        run.advance(2)
        append(tmp_path / "b.log", 2, 21, 30)
        append(tmp_path / "a.log", 30)
        run.advance(2)
    assert (by_start(out.records), late.records) == ({0: 1, 20: 2}, [("k", 1)])


@pytest.mark.parametrize("idle", [None, 20])
def test_a_silent_file_beside_a_busy_one_goes_idle_or_is_a_problem(tmp_path, idle):
    append(tmp_path / "quiet.log", 0)
    append(tmp_path / "busy.log", 0)
    lines = ice.Flow("silent").source(ice.io.Lines(tmp_path / "*.log", follow=True))
    (out,) = sinks_of(counts(lines.with_time(int, lateness=5, idle=idle)))
    with Simulation(lines.flow) as run:
        for time in range(5, 90, 5):
            run.advance(5)
            append(tmp_path / "busy.log", time)
        run.advance(2)
        assert by_start(out.records) == (dict.fromkeys(range(0, 80, 10), 2) | {0: 3} if idle else {})
        assert problems_in(run.report()) == ([] if idle else [("stalled", "counts")])
        append(tmp_path / "quiet.log", 86)
        run.advance(1)
        assert problems_in(run.report()) == []
