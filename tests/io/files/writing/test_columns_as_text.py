"""The text sinks write a table as exactly the bytes that its dict rows give, and reject the same rows."""

import csv
import random
import struct
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

import iceflow as ice
from iceflow.io.files.writing.column_sink import ColumnSink
from iceflow.io.files.writing.sink import FileSink
from iceflow.testing import Simulation
from tests.io.harness import TAG, FakeContext, open_sink

NAMES = ["a", "b", "c d", "=e", "f,g", "é", "1", 'h"', ""]
PIECES = [*NAMES, *"xyzT09 ,;|\t\n\r\"'\\=+-@.:\0\x1f\x7f\x85\xa0\u2028\ufeff€𝄞", "-1.5", "NextValue,", ".000000"]
FLOATS = [0.0, -0.0, 1e-4, 9.999e-5, 1e16, 9999999999999998.0, 1e15, 5e-324, float("nan"), float("inf"), -float("inf")]


def any_float(draw):
    bits = struct.unpack("d", draw.randbytes(8))[0]
    scaled = draw.uniform(-1, 1) * 10.0 ** draw.randint(-6, 18)
    return draw.choice([bits, scaled, round(scaled, 2), float(round(scaled)), draw.choice(FLOATS)])


def any_text(draw):
    return "".join(draw.choices(PIECES, k=draw.choice([0, 1, 1, 2, 4])))


def any_time(draw, years=(1, 9999)):
    return datetime(draw.randint(*years), 3, draw.randint(2, 30), 1, 2, 3, draw.choice([0, 1000, 120000, 999999]))


KINDS = [
    (pa.int64(), lambda draw: draw.choice([1, draw.randint(-(2**63), 2**63 - 1)])),
    (pa.uint8(), lambda draw: draw.randrange(256)),
    *[(pa.float64(), any_float)] * 3,
    (pa.float32(), any_float),
    (pa.bool_(), lambda draw: draw.random() < 0.5),
    (pa.null(), lambda draw: None),
    *[(pa.string(), any_text)] * 3,
    (pa.string(), lambda draw: draw.choice(NAMES[:2])),
    (pa.large_string(), any_text),
    (pa.dictionary(pa.int8(), pa.string()), any_text),
    (pa.date32(), lambda draw: any_time(draw).date()),
    (pa.date64(), lambda draw: any_time(draw).date()),
    *[(pa.timestamp(unit, zone), any_time) for unit in ("s", "ms", "us") for zone in (None, "UTC")],
    (pa.timestamp("us", "Europe/Berlin"), lambda draw: any_time(draw, (1990, 2030))),
    (pa.timestamp("ns"), lambda draw: draw.randint(-(2**50), 2**50) * 1000),
    (pa.timestamp("ns", "UTC"), lambda draw: draw.randint(-(2**60), 2**60)),
    (pa.time64("us"), lambda draw: time(draw.randrange(24), 5)),
    (pa.duration("ms"), lambda draw: timedelta(seconds=draw.randint(-9999, 9999))),
    (pa.decimal128(9, 2), lambda draw: Decimal(draw.randint(-9999, 9999)) / 100),
    (pa.binary(), lambda draw: draw.choice([None, None, b"x"])),
    (pa.list_(pa.float64()), lambda draw: [any_float(draw)] * draw.randrange(3)),
    (pa.struct({"x": pa.string()}), lambda draw: {"x": any_text(draw)}),
]


def any_table(draw, names):
    size, columns = draw.choice([1, 2, 12, 30]), {}
    for name in names:
        (kind, value), missing = draw.choice(KINDS), draw.choice([0, 0, 0.2, 0.9])
        array = pa.array([None if draw.random() < missing else value(draw) for _ in range(size + 1)], kind)
        cut = draw.randint(1, size + 1)
        columns[name] = pa.chunked_array([array[1:cut], array[cut:]]) if draw.random() < 0.5 else array[1:]
    return pa.table(columns)


def any_options(draw, connector, names):
    options = {"encoding": draw.choice(["utf-8"] * 4 + ["utf-16", "latin-1", "utf-8-sig"]), "existing": "append"}
    if connector is ice.io.Csv:
        choices = {
            "delimiter": [None, None, None, ";", "\t", " ", "§", ".", "1"],
            "quote": ['"', '"', '"', "'", None],
            "header": [True, True, False],
            "columns": [None, None, sorted(names), [*names, "more"]],
            "fill": [None, "=?"],
            "formulas": ["escape", "escape", "keep"],
            "errors": ["strict", "backslashreplace"],
        }
        options |= {name: draw.choice(values) for name, values in choices.items()}
    return options


def outcome(connector, path, options, tables, write):
    """Each table is written by a run of its own, which appends."""
    context = FakeContext(on_error="skip")
    path.touch()  # since a sink that refuses its columns makes no file
    try:
        for table in tables:
            sink = open_sink(connector(path, **options), context)
            try:
                write(sink, table)
            finally:
                sink.close()
    except (ice.IceFlowError, csv.Error) as error:
        context.bad.append(error)
    content = path.read_bytes()
    path.unlink()
    return content, repr(context.bad)


@pytest.mark.parametrize("connector", [ice.io.Csv, ice.io.Jsonl])
def test_random_tables_give_the_same_file_and_the_same_bad_records_as_their_rows(connector, tmp_path, monkeypatch):
    whole, encode = [], ColumnSink._encode_columns
    monkeypatch.setattr(ColumnSink, "_encode_columns", lambda *given: whole.append(encode(*given)) or whole[-1])
    for seed in range(400):
        draw = random.Random(seed)
        names = draw.sample(NAMES, draw.randint(1, 4))
        options = any_options(draw, connector, names)
        tables = [any_table(draw, names), any_table(draw, draw.choice([names, names[::-1], names[:2], NAMES[:3]]))]
        given = (connector, tmp_path / "out", options, tables)
        as_rows = outcome(*given, lambda sink, table: sink.write(table.to_pylist(), TAG))
        assert outcome(*given, lambda sink, table: sink.write_arrow(table, TAG)) == as_rows, f"seed {seed}"
    assert sum(data is not None for data in whole) > 150


def test_rows_that_look_like_padding_or_the_header_get_their_quotes(tmp_path):
    sink = open_sink(ice.io.Csv(tmp_path / "out", columns=["a", "=b"]))
    for row in [("x", 1.0), (None, None), ("=b", "a")]:
        sink.write_arrow(pa.table({"a": [row[0]], "=b": [row[1]]}), TAG)
    sink.close()
    assert (tmp_path / "out").read_text() == 'a,\'=b\nx,1.0\n"",""\n"\'=b","a"\n'


def test_a_value_that_python_cannot_hold_makes_only_its_row_bad(tmp_path):
    context = FakeContext(on_error="skip")
    sink = open_sink(ice.io.Jsonl(tmp_path / "out"), context)
    sink.write_arrow(pa.table({"n": [1, 2, 3], "day": pa.array([0, 3_000_000, 1], pa.date32())}), TAG)
    sink.close()
    assert (tmp_path / "out").read_text() == '{"n":1,"day":"1970-01-01"}\n{"n":3,"day":"1970-01-02"}\n'
    ((row, message),) = context.bad
    assert row["n"] == 2
    assert "'day' has a date32[day] that Python cannot hold" in message


@pytest.mark.parametrize(
    ("connector", "text", "is_ahead"),
    [
        (ice.io.Jsonl, '{"n":1,"day":"2027-01-02"}\n', True),
        (lambda path: ice.io.Csv(path, columns=["day", "n"]), "day,n\n2027-01-02,1\n", True),
        (ice.io.Csv, "n,day\n1,2027-01-02\n", False),
        (ice.io.Lines, "{'n': 1, 'day': datetime.date(2027, 1, 2)}\n", False),
    ],
)
def test_producers_format_columns_where_the_text_does_not_depend_on_the_sink(
    connector, text, is_ahead, tmp_path, monkeypatch
):
    written, write = [], FileSink.write
    monkeypatch.setattr(ColumnSink, "write_arrow", lambda sink, table, tag: sink.write(table.to_pylist(), tag))
    monkeypatch.setattr(FileSink, "write", lambda *given: written.append(write(*given)))
    flow = ice.Flow("ahead")
    flow.source(ice.io.Items(pa.table({"n": [1], "day": [date(2027, 1, 2)]}))).sink(connector(tmp_path / "out"))
    with Simulation(flow) as simulation:
        simulation.finish()
    assert (tmp_path / "out").read_text() == text
    assert bool(written) != is_ahead


def test_the_usual_columns_are_read_and_written_without_pandas(tmp_path):
    import pyarrow.parquet as pq

    times = [datetime(2027, 1, 2, tzinfo=UTC), None]
    pq.write_table(pa.table({"s": ["a,b", None], "x": [1e30, 0.5], "t": times, "b": [True, None]}), tmp_path / "in")
    program = """
import sys, iceflow as ice
flow = ice.Flow("lean")
rows = flow.source(ice.io.Parquet("in"))
for sink in ice.io.Csv("csv", columns=list("sxtb")), ice.io.Jsonl("jsonl"), ice.io.Parquet("parquet"):
    rows.sink(sink)
with ice.testing.Simulation(flow) as simulation:
    simulation.finish()
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "csv").read_text() == 's,x,t,b\n"a,b",1e+30,2027-01-02T00:00:00+00:00,True\n,0.5,,\n'


@pytest.mark.parametrize(("before", "after"), [("", "b,a\n"), ("a,b\n1,2\n", "a,b\n1,2\n")])
def test_an_empty_result_of_a_typed_source_has_a_header(tmp_path, before, after):
    (tmp_path / "in.csv").write_text("a,b\n")
    (out := tmp_path / "out.csv").write_text(before)
    flow = ice.Flow("empty")
    flow.source(ice.io.Csv(tmp_path / "in.csv", types={"b": int, "a": int})).sink(ice.io.Csv(out, existing="append"))
    flow.run()
    assert out.read_text() == after
