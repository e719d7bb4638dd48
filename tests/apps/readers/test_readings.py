"""`sensor-stats` counts every row of a bounded input rightly, or fails with the place, the cause and a remedy."""

import json
from datetime import UTC, datetime

import pytest
from iceflow.apps import sensor_stats
from iceflow.apps.readers.sensors.csv_files import ReadingsSource
from iceflow.apps.readers.sensors.readings import ReadingParser
from iceflow.apps.readers.sensors.timestamps import Timestamps

import iceflow as ice
from iceflow.io.notation import Notation
from iceflow.testing import Simulation
from tests.apps.references import rows
from tests.io.harness import FakeContext, blocks_of, read_with_a_crash_after_every_commit

PARIS = {"timezone": "Europe/Paris"}


@pytest.fixture
def stats(tmp_path):
    """Gives the start in UTC, the count and the mean of each window of an hour."""

    def run(*lines, **params):
        (tmp_path / "in.csv").write_text("".join(f"{line}\n" for line in ("sensor;time;value", *lines)))
        with Simulation(
            sensor_stats.build(str(tmp_path / "in.csv"), str(tmp_path / "out"), window=3600, **params)
        ) as run:
            run.finish()
        found = rows((tmp_path / "out").read_text())
        return sorted((f"{datetime.fromtimestamp(int(r[1]), UTC):%F %H}", int(r[3]), float(r[5])) for r in found)

    return run


@pytest.mark.parametrize(
    ("time", "message", "params"),
    [
        ("20260302", "could be a date.* -p time_format=%Y%m%d ", {"time_format": "%Y%m%d", "timezone": "UTC"}),
        ("2026030200", "could be a date.* -p time_format=%Y%m%d%H ", {"time_format": "%Y%m%d%H", "timezone": "UTC"}),
        ("202603020030", "could be a date.*=%Y%m%d%H%M ", {"time_format": "%Y%m%d%H%M", "timezone": "UTC"}),
        ("260302", "could be a date.*=%y%m%d ", {"time_format": "%y%m%d", "timezone": "UTC"}),
        ("46083.0625", "could be a date.* -p unit=spreadsheet", {"unit": "spreadsheet", **PARIS}),
        ("1772409600123", "-p unit=ms if it is in milliseconds", {"unit": "ms"}),
        ("1772409600123456789", "-p unit=ns", {"unit": "ns"}),
        ("2026-03-02 01:30", "no time zone; pass -p timezone", PARIS),
        ("02/03/2026 01:30", "'%d/%m/%Y %H:%M' or .*'%m/%d/%Y %H:%M'", {"time_format": "%d/%m/%Y %H:%M", **PARIS}),
        ("2 Mar 2026", "-p time_format='%d %b %Y'", {"time_format": "%d %b %Y", "timezone": "UTC"}),
    ],
)
def test_a_time_that_needs_a_parameter_names_it(stats, time, message, params):
    with pytest.raises(ice.FlowError, match=f"in.csv:2: 'time' is '{time}'.*{message}"):
        stats(f"a;{time};1")
    assert stats(f"a;{time};1", **params) == [("2026-03-02 00", 1, 1)]


def test_an_empty_row_of_a_spreadsheet_is_no_reading(stats):
    assert stats(";;", "a;1772409600;1", ";;", "a;1772409601;2", ";;") == [("2026-03-02 00", 2, 1.5)]
    with pytest.raises(ice.FlowError, match=r"in\.csv:4: 'value' is ''"):
        stats("a;1772409600;1", ";;", "a;1772409601;")


def test_numbers_that_only_sometimes_look_like_dates_are_unix_seconds(stats):
    assert stats(*(f"a;{2026030200 + n};1" for n in range(100))) == [("2034-03-15 10", 100, 1)]
    assert stats("a;20260302;1", unit="s") == [("1970-08-23 11", 1, 1)]


@pytest.mark.parametrize(
    ("value", "message", "params"),
    [
        ("1234,5", "-p decimal=, if it means 1234.5", {"decimal": ","}),
        ("1,234.5", "-p thousands=, if", {"thousands": ","}),
        ("1.234,5", "-p decimal=, -p thousands=. if", {"decimal": ",", "thousands": "."}),
        ("1\u202f234,5", "-p decimal=, -p thousands=space if", {"decimal": ",", "thousands": "space"}),
        ("1'234.5", '-p thousands="\'" if', {"thousands": "'"}),
    ],
)
def test_a_value_that_needs_a_parameter_names_it(stats, value, message, params):
    with pytest.raises(ice.FlowError, match=f"in.csv:3: 'value' is .*{message}"):
        stats("a;0;1", f"a;1;{value}")
    assert stats("a;0;1", f"a;1;{value}", **params) == [("1970-01-01 00", 2, 617.75)]


def test_a_point_before_three_digits_between_semicolons_needs_a_parameter(stats):
    with pytest.raises(ice.FlowError, match=r"in.csv:3: the point in '1.400' may separate thousands"):
        stats("a;0;600", "a;1;1.400")
    assert stats("a;0;600", "a;1;1.400", decimal=",", thousands=".") == [("1970-01-01 00", 2, 1000)]


def test_a_comma_before_three_digits_is_offered_both_meanings():
    assert Notation().suggestion("1,234") == "pass -p decimal=, if it means 1.234, or -p thousands=, if it means 1234"
    assert Notation(thousands=",").number("21,5") is None


@pytest.mark.parametrize(
    ("row", "params", "message"),
    [
        ("a;1;", {}, "in.csv:5: 'value' is ''"),
        ("a;1;NaN", {}, "in.csv:5: 'value' is 'NaN'"),
        ("Total;;3", {}, "in.csv:5: 'time' is ''"),
        (";1;3", {}, "in.csv:5: 'sensor' is ''"),
        ("a;1", {}, "in.csv:5: the row has 2 fields"),
        ("a;20260302;1", {}, "in.csv:5: .* could be a date"),
        ("a;2026-03-02+01:00;1", PARIS, "in.csv:5: .* is no time"),
        ("a;1772409600;1", {"unit": "ms"}, "in.csv:5: .* too small for a Unix time in the unit ms"),
        ("a;2026-03-29 02:30;1", PARIS, "in.csv:5: .* does not exist in Europe/Paris"),
        ("a;2026-10-25 02:30;1", PARIS, "in.csv:5: .* comes twice in Europe/Paris"),
        ("a;1;1", {"lateness": 5}, r"the reading \('a', 1.0, 1.0\) is more than 5 s behind"),
    ],
)
def test_a_row_is_left_out_of_a_bounded_input_only_when_asked(stats, tmp_path, row, params, message):
    lines = ("a;0;1", "", "a;100;3", row, "a;101;5")
    with pytest.raises(ice.FlowError, match=f"{message}.* -p rejects=FILE"):
        stats(*lines, **params)
    assert stats(*lines, **params, rejects=str(tmp_path / "rejects")) == [("1970-01-01 00", 3, 3)]
    assert len(rows((tmp_path / "rejects").read_text())) == 1


AUTUMN = [
    f"{sensor};2026-10-25 {clock};{hour}"
    for hour, clock in [(0, "01:30"), (1, "02:00"), (1, "02:30"), (2, "02:00"), (2, "02:30"), (3, "03:00")]
    for sensor in "ab"
]


@pytest.mark.parametrize(
    ("choice", "middle"),
    [
        ("in-order", [("2026-10-25 00", 2, 1), ("2026-10-25 01", 2, 2)]),
        ("first", [("2026-10-25 00", 4, 1.5)]),
        ("second", [("2026-10-25 01", 4, 1.5)]),
    ],
)
def test_the_hour_that_comes_twice_is_read_as_asked(stats, choice, middle):
    each_sensor = [("2026-10-24 23", 1, 0), *middle, ("2026-10-25 02", 1, 3)]
    assert stats(*AUTUMN, repeated_hour=choice, **PARIS) == sorted(each_sensor * 2)


def test_rows_that_are_newest_first_do_not_pass_for_being_in_order(stats):
    with pytest.raises(ice.FlowError, match=r"in.csv:4: .* not in order"):
        stats(*reversed(AUTUMN), repeated_hour="in-order", **PARIS)


def test_a_restart_within_the_repeated_hour_keeps_its_place(tmp_path):
    (tmp_path / "in.csv").write_text("\n".join(["sensor;time;value", *AUTUMN]))
    parser = ReadingParser(
        "sensor", "time", "value", Notation(), Timestamps(Notation(), "Europe/Paris", None, None, "in-order")
    )
    source = ReadingsSource(ice.io.Csv(tmp_path / "in.csv"), parser)
    with blocks_of(24):
        found = read_with_a_crash_after_every_commit(source, FakeContext(tmp_path / "state"))
    assert [(time - found[0][1]) / 1800 for _, time, _ in found] == [n // 2 for n in range(12)]


@pytest.mark.parametrize("pattern", ["%H:%M", "%Y-%m-%d %I:%M", "%Y-%m-%d %Z", "DD/MM/YYYY"])
def test_a_time_format_that_would_misread_is_refused(pattern):
    with pytest.raises(ice.ConfigError, match="time_format"):
        sensor_stats.build("in.csv", time_format=pattern)


def test_following_goes_on_past_bad_and_late_rows_and_reports_them(shell):
    shell.write("in.csv", "sensor,time,value\na,100,1\na,101,\na,90000000000,1\na,20,1\na,110,3\na,200,1\n")
    shell.write("out", "earlier\n")
    params = {"input": "in.csv", "follow": "true", "output": "out"}
    assert "existing" in shell.run("sensor-stats", params=params).refusal(2)
    run = shell.run("sensor-stats", "--report", "report", params=params | {"existing": "append"})
    run.until(lambda: shell.read("out") == "earlier\na\t60\t120\t2\t1.0\t2.0\t3.0\n" and "late\t" in run.err)
    run.interrupt()
    run.finish(130)
    assert "in.csv:3: 'value' is ''" in run.err
    problems = {(problem["kind"], problem["step"]) for problem in json.loads(shell.read("report"))["problems"]}
    assert problems >= {("late", "rejects"), ("skipped", "rejects")}
    assert "max_ahead" in shell.read("report")
