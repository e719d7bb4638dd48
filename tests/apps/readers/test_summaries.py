"""`sensor-stats` gives the same output, rejects and messages whether or not it can summarise on columns."""

import sys
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta, timezone
from functools import reduce
from itertools import cycle
from random import Random
from unittest.mock import patch

import pytest
from iceflow.apps import sensor_stats
from iceflow.apps.readers.sensors.columns import Summariser
from iceflow.apps.readers.sensors.csv_files import ReadingsSource
from iceflow.apps.readers.sensors.readings import ReadingParser
from iceflow.apps.readers.sensors.summaries import Windowing, merge, summary_of
from iceflow.apps.readers.sensors.timestamps import Timestamps

import iceflow as ice
from iceflow.io.notation import Notation
from iceflow.testing import Simulation
from tests.io.harness import blocks_of, open_source

START = 1_772_409_600
INDIA = timezone(timedelta(hours=5, minutes=30))
FORMS = {  # how a time is written, and the parameters that it needs
    "seconds": (lambda t: f"{t:.3f}", {}),
    "milliseconds": (lambda t: f"{t * 1000:.0f}", {"unit": "ms"}),
    "ISO": (lambda t: datetime.fromtimestamp(t, UTC).isoformat().replace("+00:00", "Z"), {}),
    "ISO with an offset": (lambda t: datetime.fromtimestamp(t, INDIA).isoformat(" ", "milliseconds"), {}),
    "local": (lambda t: f"{datetime.fromtimestamp(t, UTC):%F %T}", {"timezone": "Europe/Paris"}),
    "pattern": (
        lambda t: f"{datetime.fromtimestamp(t, UTC):%Y-%m-%d %T}Z",
        {"time_format": "%Y-%m-%d %H:%S:%MZ", "timezone": "UTC"},
    ),
    "decimal commas": (lambda t: f"{t:.3f}".replace(".", ","), {"decimal": ","}),
}
ODD_ROWS = ["a;{t};nan", "a;{t};1e999", "a;{t};", "a;{t};1_0", "a;{t};0x10", ";{t};1", "a;;1", "a;{t}", ";;", ""]
ODD_ROWS += ["a;20260302;1", "a;2026-02-30T00:00:00Z;1", "a;02/03/2026;1", "a;1e30;1", "a;{t}; 2", "Sensor;time;value"]


@contextmanager
def without_pyarrow():
    with patch.dict(sys.modules, pyarrow=None):
        yield


@pytest.fixture
def summarised():
    """Lists, for each block that was offered as columns, whether it was summarised."""
    taken, of_block = [], Summariser.of_block

    def spy(self, block):
        taken.append((records := of_block(self, block)) is not None)
        return records

    with patch.object(Summariser, "of_block", spy):
        yield taken


def write_readings(path, form, seed):
    random, (written, params) = Random(seed), FORMS[form]
    lines = ["Sensor;time;value"]
    for row in range(1500):
        time = written(START + row / 4 - random.uniform(0, 5) - 30 * (random.random() < 0.003))
        sensor = random.choice(["a", " a", '"b"', "\u00e9", "e\u0301", "zero"])
        value = random.choice(["0.0", "-0.0"]) if sensor == "zero" else str(random.randint(-99, 99) / 8)
        is_odd = row > 100 and random.random() < 0.006
        plain = f"{sensor};{time};{value.replace('.', params.get('decimal', '.'))}"
        lines.append(random.choice(ODD_ROWS).format(t=time) if is_odd else plain)
    path.write_text("\n".join(lines), encoding="utf-8")
    return params


def outcome(folder, **params):
    """Return the lines of the output and of the rejects, or the message with which the run fails."""
    try:
        with blocks_of(2000), Simulation(sensor_stats.build(str(folder / "in"), str(folder / "out"), **params)) as run:
            run.finish()
    except ice.FlowError as error:
        return str(error).partition("\n")[0]
    return [sorted((folder / name).read_text().splitlines()) for name in ("out", "rejects")]


@pytest.mark.parametrize("lateness", [None, 5])
@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS)))
def test_both_forms_give_the_same_windows_and_rejects(tmp_path, summarised, seed, form, lateness):
    params = write_readings(tmp_path / "in", form, seed) | {"rejects": str(tmp_path / "rejects"), "lateness": lateness}
    with without_pyarrow():
        on_rows = outcome(tmp_path, **params)
    assert not summarised
    assert outcome(tmp_path, **params) == on_rows
    assert isinstance(on_rows, list)
    assert all(on_rows)
    assert any(summarised) or (form, lateness) == ("pattern", 5)  # whose minutes and seconds are swapped


def test_both_forms_fail_with_the_same_message(tmp_path, summarised):
    (tmp_path / "in").write_text("sensor,time,value\n" + f"a,{START},1\n" * 1000 + f"a,{START},warm\n")
    with without_pyarrow():
        on_rows = outcome(tmp_path, lateness=0)
    assert "in:1002: 'value' is 'warm'" in on_rows
    assert outcome(tmp_path, lateness=0) == on_rows
    assert any(summarised)


def test_a_reading_is_late_if_it_is_behind_one_that_was_summarised(tmp_path, summarised):
    rows = [f"a,{START + second},1\n" for second in [0] * 400 + [9] + [4] * 400 + [3]]
    (tmp_path / "in").write_text("".join(["sensor,time,value\n", *rows]))
    windows, rejects = outcome(tmp_path, lateness=5, rejects=str(tmp_path / "rejects"))
    assert windows == [f"a\t{START}\t{START + 60}\t801\t1.0\t1.0\t1.0"]
    assert [line.split("\t")[:2] for line in rejects] == [["late", f"('a', {START + 3}.0, 1.0)"]]
    assert summarised == [True] * (len(summarised) - 1) + [False]


@pytest.mark.parametrize("lateness", [None, 5])
def test_a_run_resumes_whether_pyarrow_has_come_or_gone(tmp_path, summarised, lateness):
    (tmp_path / "in").write_text("sensor,time,value\n" + "".join(f"a,{START},{n}\n" for n in range(2000)))
    parser = ReadingParser("sensor", "time", "value", Notation(), Timestamps(Notation()))
    readable = ReadingsSource(ice.io.Csv(tmp_path / "in"), parser, Windowing(60, lateness))
    records, position = [], None
    for environment in cycle([nullcontext, without_pyarrow]):
        with blocks_of(2000), environment():
            source = open_source(readable, position=position)
            batches = [source.read() for _ in range(3)]
            position = source.position()
            source.close()
        records += [record for batch in batches for record in batch or ()]
        if None in batches:
            break
    assert reduce(merge, (summary_of(record)[1] for record in records)) == (2000, 0, sum(range(2000)), 1999)
    assert any(summarised)
