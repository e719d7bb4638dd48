"""The Parquet sink writes each row once, in one schema, and its file is only ever seen whole."""

import os
import signal
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import iceflow as ice
from iceflow.io import Parquet
from iceflow.io.files.parquet import encoding
from iceflow.io.files.writing import file_locks
from iceflow.model.errors import ConfigError
from iceflow.testing import ListSource, Simulation
from tests.io.harness import TAG, FakeContext, open_sink, write_all


@dataclass
class Point:
    x: int
    y: int


def written(path, *batches, **options):
    """Return the file's columns, and the bad records with their messages."""
    context = FakeContext(on_error="skip")
    sink = open_sink(Parquet(path, **options), context)
    for batch in batches:
        (sink.write if isinstance(batch, list) else sink.write_arrow)(batch, TAG)
    sink.close()
    return pq.read_table(path).to_pydict(), context.bad


def finish(flow):
    with Simulation(flow) as simulation:
        simulation.finish()


def test_batches_of_other_types_and_columns_end_in_one_schema(tmp_path):
    noon = datetime(2027, 1, 2, 12, tzinfo=UTC)
    batches = [
        [{"n": None, "s": None, "tags": []}],
        [{"n": 1, "at": noon}],
        pa.table({"s": pa.array(["x"]).dictionary_encode(), "n": pa.array([2], pa.int8())}),
        [{"n": 2.5, "s": "y", "tags": ["t"], "at": noon.astimezone(timezone(timedelta(hours=2)))}],
    ]
    columns = {"n": [None, 1, 2, 2.5], "s": [None, None, "x", "y"], "tags": [[], None, None, ["t"]]}
    assert written(tmp_path / "out", *batches) == ({**columns, "at": [None, noon, None, noon]}, [])
    assert os.listdir(tmp_path) == ["out"]


def test_it_takes_the_records_that_csv_takes(tmp_path):
    pair, other = namedtuple("Pair", "y x"), namedtuple("Other", "a b")
    records = [Point(1, 2), pair(4, 3), (5, 6), other(7, 8), {"y": 9}, pd.DataFrame({"x": [10], "y": [11]})]
    columns, bad = written(tmp_path / "out", [*records, (1,), {"z": 1}], columns=["x", "y"])
    assert columns == {"x": [1, 3, 5, 7, None, 10], "y": [2, 4, 6, 8, 9, 11]}
    assert [record for record, _ in bad] == [(1,), {"z": 1}]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"n": "two"}, "two types"),
        ({"n": 0.5}, "two types, int64 and double"),
        ({"n": 2**70}, "more than 64 bits"),
        ({"n": 2, "more": {}}, "Parquet cannot hold"),
        ({"n": 2, "more": object()}, "Arrow cannot hold"),
        ({"n": 2, "more": "\ud800"}, "Arrow cannot hold"),
        ({1: 2}, "name is text"),
        ((2,), "columns=[...]"),
        ("two", "a row is a dict"),
    ],
)
def test_a_row_that_cannot_be_written_is_rejected_alone(record, cause, tmp_path):
    columns, bad = written(tmp_path / "out", [{"n": 2**60 + 1}], [{"n": 1}, record, {"n": 3}])
    assert columns == {"n": [2**60 + 1, 1, 3]}
    ((rejected, message),) = bad
    assert rejected == record
    assert cause in message


@pytest.mark.parametrize("values", [("a", b"b"), (b"a", "b"), (Decimal("0.1"), 0.5), (["a"], [b"b"]), (1, True)])
def test_a_value_is_not_turned_into_another_kind_to_fit_its_column(values, tmp_path):
    columns, bad = written(tmp_path / "out", [{"v": value} for value in values])
    assert (columns, [record for record, _ in bad]) == ({"v": [values[0]]}, [{"v": values[1]}])


def test_only_the_rows_of_a_table_that_do_not_fit_are_rejected(tmp_path):
    columns, bad = written(tmp_path / "out", [{"n": 0.5}], pa.table({"n": [1, 2**60 + 1, 3]}))
    assert (columns, [record for record, _ in bad]) == ({"n": [0.5, 1, 3]}, [{"n": 2**60 + 1}])


def test_small_batches_are_joined_into_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_GROUP_ROWS", 10)
    monkeypatch.setattr(encoding, "_MOST_PIECES", 3)
    assert written(tmp_path / "out", *([{"n": n}] for n in range(25)))[0] == {"n": list(range(25))}
    assert pq.read_metadata(tmp_path / "out").num_row_groups == 3


def test_an_empty_result_is_a_valid_file_with_the_columns_that_are_known(tmp_path):
    table, flow = pa.table({"n": pa.array([1], pa.int16())}), ice.Flow("empty")
    flow.source(ice.io.Items(table)).filter(pc.field("n") > 1).sink(Parquet(tmp_path / "known"))
    flow.source(ice.io.Items([])).sink(Parquet(tmp_path / "unknown"))
    finish(flow)
    assert pq.read_table(tmp_path / "known").equals(table[:0])
    assert pq.read_table(tmp_path / "unknown").shape == (0, 0)


@pytest.mark.parametrize("existing", [None, "append"])
def test_restarts_change_nothing_and_the_old_file_stays_until_the_end(existing, tmp_path):
    path, flow = tmp_path / "out", ice.Flow("restarts")
    pq.write_table(pa.table({"n": [-1]}), path)
    path.chmod(0o640)
    rows = [{"n": "bad" if n == 20 else n} for n in range(40)]
    flow.source(ListSource(rows, batch=3, pause=1)).sink(Parquet(path, existing=existing), on_error="skip")
    with Simulation(flow) as simulation:
        for _ in range(4):
            simulation.advance(2.5)
            simulation.restart()
            assert pq.read_table(path)["n"].to_pylist() == [-1]
        simulation.finish()
    assert pq.read_table(path)["n"].to_pylist() == [-1] * bool(existing) + [n for n in range(40) if n != 20]
    assert (os.listdir(tmp_path), path.stat().st_mode & 0o777) == (["out"], 0o640)


KILLED = """
import os, signal, sys
import iceflow as ice
from iceflow.io.files.parquet.sink import ParquetSink
from iceflow.io.files.parquet.spool import TableSpool

def kill_once_after(kind, method, call):
    original, calls = getattr(kind, method), []
    def killing(*given):
        result = original(*given)
        calls.append(1)
        if len(calls) == call and not os.path.exists(f"killed-{method}"):
            open(f"killed-{method}", "w").close()
            os.killpg(0, signal.SIGKILL)
        return result
    setattr(kind, method, killing)

kill_once_after(TableSpool, "add", 3)
kill_once_after(TableSpool, "tables", 1)
kill_once_after(ParquetSink, "_write_file", 1)
flow = ice.Flow("killed")
rows = flow.source(ice.testing.ListSource([{"n": n} for n in range(100)], batch=10, pause=0.03))
rows.sink(ice.io.Parquet("out", existing="append"))
flow.run(state="state")
"""


def test_kills_before_during_and_after_writing_the_file_append_each_row_once(tmp_path):
    pq.write_table(pa.table({"n": [-1]}), tmp_path / "out")
    seen = []
    for _ in range(4):
        run = subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, start_new_session=True, timeout=60)
        seen.append((run.returncode, pq.read_table(tmp_path / "out")["n"].to_pylist()))
    killed, whole = -signal.SIGKILL, list(range(-1, 100))
    assert seen == [(killed, [-1]), (killed, [-1]), (killed, whole), (0, whole)]
    assert not [*tmp_path.glob(".out*"), *tmp_path.glob("state/**/rows-*")]


def test_each_run_that_appends_adds_its_rows_and_may_widen_the_old_ones(tmp_path):
    for value in (1, 1, 2.5):
        columns, _ = written(tmp_path / "out", [{"n": value}], existing="append")
    assert columns == {"n": [1, 1, 2.5]}
    (tmp_path / "text").write_text("n\n1\n")
    with pytest.raises(ConfigError, match=r"cannot add to .*text is not a Parquet file"):
        Parquet(tmp_path / "text", existing="append").as_sink().check()


def test_a_file_has_one_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(file_locks, "_PATIENCE_SECONDS", 0)
    for name, first, second in [("a", Parquet, Parquet), ("b", Parquet, ice.io.Csv), ("c", ice.io.Csv, Parquet)]:
        if first is not second:
            (tmp_path / name).touch()
        writer = open_sink(first(tmp_path / name))
        with pytest.raises(ConfigError, match=f"another run is writing {tmp_path / name};"):
            second(tmp_path / name).as_sink().check()
        with pytest.raises(ConfigError, match="another run is writing"):
            open_sink(second(tmp_path / name), FakeContext(tmp_path / "state"))
        writer.close()


def test_a_flow_that_cannot_give_a_whole_file_is_refused(tmp_path):
    def flow_of(source, path):
        flow = ice.Flow("refused")
        flow.source(source).sink(Parquet(path))
        return flow

    write_all(Parquet(tmp_path / "in"), [{"n": 1}])
    for source, path, message in [
        (ListSource(endless=True), tmp_path / "out", "this flow is endless"),
        (Parquet(tmp_path / "in"), tmp_path / "in", "reads"),
        (ListSource(), "-", "not to a stream"),
        (ListSource(), tmp_path, "names a directory"),
        (ListSource(), tmp_path / "no" / "out", "there is no directory"),
    ]:
        with pytest.raises(ice.IceFlowError, match=message):
            Simulation(flow_of(source, path))
    assert os.listdir(tmp_path) == ["in"]


def test_a_yaml_config_reads_and_writes_parquet(tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "b": ["x", "y"]}), tmp_path / "in.parquet")
    (tmp_path / "copy.yaml").write_text(
        "app: copy\nactors:\n"
        "  read: {run: 'iceflow.io:Parquet', with: {path: in.parquet, columns: [b]}}\n"
        "  write: {run: 'iceflow.io:Parquet', with: {path: out.parquet}, from: read}\n"
    )
    subprocess.run([sys.executable, "-m", "iceflow", "run", "copy.yaml"], cwd=tmp_path, check=True, timeout=60)
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"b": ["x", "y"]}


def test_each_action_of_a_program_appends_its_rows(tmp_path):
    @ice.program
    def main(flow):
        for _ in range(3):
            flow.source(ice.io.Items([{"n": 1}])).sink(Parquet(tmp_path / "out", existing="append"))

    main.run(workers=2)
    assert pq.read_table(tmp_path / "out").to_pydict() == {"n": [1, 1, 1]}
