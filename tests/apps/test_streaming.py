"""`running-count` and `sensor-stats`, through `iceflow run`."""

import json
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta, timezone
from random import Random

import pytest
from iceflow.apps import sensor_stats

from iceflow.testing import Simulation
from tests.support.mosquitto import Mosquitto

START = 1_700_000_400


def rows_in(text):
    return [line.split("\t") for line in text.split("\n")[:-1]]


def test_running_totals_follow_a_file_through_rotation_and_a_crash(shell):
    log, expected = shell.directory / "log", Counter()

    def start():
        params = {"input": "log", "output": "out", "every": 0.05}
        return shell.run("running-count", "--workers", 2, "--state", "state", params=params)

    def append(text):
        with log.open("a", encoding="utf-8") as file:
            file.write(text)

    def reach(run, words):
        expected.update(words.split())
        run.until(lambda: {word: int(total) for word, total in rows_in(shell.read("out"))} == expected)

    append("to be or\nnot to b")
    reach(run := start(), "to be or")
    append("e\n")
    reach(run, "not to be")
    log.rename(log.with_suffix(".1"))
    append("être to\n")
    reach(run, "être to")
    run.kill_all()
    append("to be\n")
    reach(run := start(), "to be")
    run.interrupt()
    run.finish(130)
    totals = [int(total) for word, total in rows_in(shell.read("out")) if word == "to"]
    assert totals == [1, 2, 3, 4]


def statistics(readings, size):
    windows = defaultdict(list)
    for sensor, time, value in readings:
        windows[sensor, time // size * size].append(value)
    return sorted(
        [sensor, *map(str, (start, start + size, len(values), min(values), sum(values) / len(values), max(values)))]
        for (sensor, start), values in windows.items()
    )


def random_readings(count):
    random = Random(1)
    return [
        (f"s{random.randrange(5)}", START + random.randrange(600), random.randrange(-99, 99) / 4) for _ in range(count)
    ]


def counters(shell):
    actors = json.loads(shell.read("report"))["actors"].values()
    return sum((Counter(row["counters"]) for actor in actors for row in actor["instances"]), Counter())


def test_files_in_any_order_and_either_form_of_time_equal_a_plain_loop(shell):
    readings, zone = random_readings(1000), timezone(timedelta(hours=2))
    shell.write("a.csv", "value,sensor,time\n" + "".join(f"{v},{s},{t}\n" for s, t, v in readings[::2]))
    rows = [f"{s};{datetime.fromtimestamp(t, zone).isoformat()};{v};x\r\n" for s, t, v in readings[1::2]]
    (shell.directory / "b.csv").write_bytes(("Sensor;Time;Value;Note\r\n" + "".join(rows)).encode("utf-16"))
    run = shell.run("sensor-stats", "--workers", 2, params={"input": "*.csv", "window": 30}).finish()
    assert sorted(rows_in(run.out)) == statistics(readings, 30)


def test_late_and_bad_rows_are_set_aside_and_counted_when_asked(shell):
    shell.write(
        "in.csv",
        """\
        id,at,°C
        a,100,1
        a,96,2
        a,94,4
        a,101
        a,101,nan
        a,yesterday,1
        ,101,1
        a,1800000000000,1
        a,102,"1,5"
        a,103,3
        """,
    )
    params = {"input": "in.csv", "sensor": "id", "time": "at", "value": "°C", "window": 10, "lateness": 5}
    params["rejects"] = "rejects"
    run = shell.run("sensor-stats", "--report", "report", params=params).finish()
    assert sorted(rows_in(run.out)) == statistics([("a", 100, 1.0), ("a", 96, 2.0), ("a", 103, 3.0)], 10)
    assert counters(shell) == {"late": 1, "diverted": 6}
    assert Counter(kind for kind, _, _ in rows_in(shell.read("rejects"))) == {"late": 1, "bad": 6}
    for cause in ("('a', 94.0, 4.0)", "in.csv:5: the row has 2", "finite", "ISO 8601", "too large", "-p decimal=,"):
        assert cause in shell.read("rejects")


def test_a_missing_column_ends_the_run(shell):
    shell.write("in.csv", "id,time,value\na,1,2\n")
    message = shell.run("sensor-stats", params={"input": "in.csv"}).refusal(1)
    assert "no column 'sensor'; pass -p sensor=NAME, with one of 'id', 'time', 'value'" in message


@pytest.mark.parametrize(("zone", "hour"), [("UTC", 12), ("Asia/Tokyo", 3), ("-02:00", 14)])
def test_times_without_a_zone_are_in_the_one_given(shell, zone, hour):
    path = shell.write("in.csv", "sensor;time;value\na;2030-01-31 12:00:30;1,5\n")
    Simulation(sensor_stats.build(str(path), f"{path}.out", f"{path}.bad", timezone=zone, decimal=",")).finish()
    start = int(datetime(2030, 1, 31, hour, tzinfo=UTC).timestamp())
    assert rows_in(shell.read("in.csv.out")) == statistics([("a", start, 1.5)], 60)


def test_readings_from_a_broker_close_their_last_window_when_it_is_idle(shell, tmp_path):
    readings = sorted(random_readings(500), key=lambda reading: reading[1])
    payloads = [json.dumps({"sensor": s, "time": t, "value": v}) for s, t, v in readings]
    with Mosquitto(tmp_path) as broker:
        params = {"input": broker.url, "topic": "lab/#", "window": 1, "lateness": 0, "rejects": "rejects"}
        run = shell.run("sensor-stats", "--workers", 2, "--report", "report", params=params | {"idle": 2})
        run.until(lambda: broker.has_subscriber("lab/#"))
        last = {"time": datetime.fromtimestamp(START + 700, UTC).isoformat(), "value": 7}
        bad = [b"\xff", "21.5", '{"time": 1}', '{"time": 1, "value": true}', '{"time": 1, "value": NaN}']
        broker.publish("lab/door", [*payloads, *bad, payloads[0], json.dumps(last)])
        expected = statistics([*readings, ("lab/door", START + 700, 7.0)], 1)
        run.until(lambda: sorted(rows_in(run.out)) == expected and len(rows_in(shell.read("rejects"))) == 6)
        run.interrupt()
        run.finish(130)
    assert counters(shell) == {"late": 1, "diverted": 5}
