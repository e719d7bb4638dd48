"""What `iceflow check` says about columns, and columns in a config."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import iceflow as ice
from iceflow.compile.passes.columns import column_use
from tests.api.test_columns_kept import Tables, Typed
from tests.cli.test_check import iceflow  # noqa: F401

CONFIG = """
actors:
  read: {run: "iceflow.io:Csv", with: {path: in.csv, types: {n: int16, at: "timestamp[ms, tz=UTC]", s: str}}}
  table: {run: "iceflow.io:Parquet", from: read, with: {path: out.parquet}}
  words: {run: "iceflow.apps.word_count:LinesToWords", from: read}
"""


def test_check_names_the_steps_on_columns_and_those_that_make_rows(iceflow, tmp_path):  # noqa: F811
    (tmp_path / "in.csv").touch()
    (tmp_path / "job.yaml").write_text(CONFIG)
    code, out, _ = iceflow("check", "job.yaml")
    assert (code, out.splitlines()[-2:]) == (
        0,
        ["on columns: read, table", "leaves columns for rows at words, after read"],
    )
    assert "columns" not in iceflow("check", "word-count")[1]


def test_a_config_reads_and_writes_typed_columns(shell):
    shell.write("in.csv", "n,at,s\n7,1970-01-01T00:00:01Z,007\n")
    shell.run(shell.write("job.yaml", CONFIG.partition("  words")[0])).finish()
    at = pa.array([1000], pa.timestamp("ms", "UTC"))
    expected = pa.table({"n": pa.array([7], pa.int16()), "at": at, "s": ["007"]})
    assert pq.read_table(shell.directory / "out.parquet").equals(expected)


def windows(rows, window):
    return rows.with_time("n").group_by("n").window(window).aggregate(count=ice.agg.count(), name="windows")


@pytest.mark.parametrize(
    ("steps", "exits"),
    [
        (lambda rows: rows.filter(pc.field("n") > 0, instances=2).take(3).cache(), {}),
        (lambda rows: rows.iterate(lambda loop, again: again.merge(loop.enter(rows)), rounds=2), {}),
        (lambda rows: windows(rows, ice.Fixed(10)), {}),
        (lambda rows: windows(rows, ice.Sessions(10)), {"windows"}),
        (lambda rows: rows.select("n").map(dict, name="copy").select("n"), {"copy"}),
        (lambda rows: rows.filter(bool, name="python").map_arrow(print), {"python"}),
    ],
)
def test_a_flow_leaves_columns_only_at_steps_that_need_rows(steps, exits):
    flow = ice.Flow("checked")
    steps(flow.source(Typed(), name="read")).sink(Tables(), name="write")
    use = column_use(flow.compile())
    assert use.exits.keys() == set(exits) and use.steps[0] == "read"
    assert ("write" in use.steps) == (not exits or "python" in exits)


def test_a_source_that_drops_records_gives_rows():
    flow = ice.Flow("checked")
    flow.source(Typed(), name="read", when_full="drop").sink(Tables())
    assert column_use(flow.compile()) == ([], {"read": []})
