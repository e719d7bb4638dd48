"""The Parquet source gives each row once, with its types, and says what is wrong with a bad file."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import iceflow as ice
from iceflow.io import Parquet
from iceflow.io.files.parquet import bands, reading
from iceflow.model.errors import ConfigError, InputError
from iceflow.testing import ListSink, Simulation
from tests.io.harness import FakeContext, open_source, read_all


def read_table(connector, context=None):
    return pa.concat_tables(iter(open_source(connector, context).read, None))


def save(path, group=None, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return path


@pytest.mark.parametrize("band_bytes", [150, 2**20])
def test_types_come_out_as_they_were_written(band_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(bands, "_BAND_BYTES", band_bytes)
    table = pa.table(
        {
            "small": pa.array([1, None], pa.uint8()),
            "single": pa.array([0.5, None], pa.float32()),
            "kind": pa.array(["x", "y"]).dictionary_encode(),
            "at": pa.array([datetime(2027, 1, 2, tzinfo=UTC), None], pa.timestamp("ns", "Europe/Oslo")),
            "day": [date(2027, 1, 2), None],
            "took": [timedelta(seconds=3), None],
            "price": [Decimal("1.50"), None],
            "bytes": [b"\xff", None],
            "a": [{"b": [1, 2], "c": 3}, None],
            "a.b": [1, 2],
        }
    )
    pq.write_table(table, tmp_path / "in")
    assert Parquet(tmp_path / "in").as_source().arrow_schema() == table.schema
    assert read_table(Parquet(tmp_path / "in")).equals(table)
    assert read_table(Parquet(tmp_path / "in", ["a.b", "small"])).equals(table.select(["a.b", "small"]))


def test_the_files_of_polars_and_duckdb_pass_through_a_flow(tmp_path):
    pl.DataFrame({"n": [1], "s": ["a"], "kind": pl.Series(["x"], dtype=pl.Categorical)}).write_parquet(tmp_path / "1")
    duckdb.sql("SELECT 2::INT AS n, 'b' AS s, 'y' AS kind").write_parquet(str(tmp_path / "2"))
    rows = ice.Flow("others").source(Parquet(tmp_path / "*")).collect()
    assert rows == [{"n": 1, "s": "a", "kind": "x"}, {"n": 2, "s": "b", "kind": "y"}]


@pytest.mark.parametrize("instances", [1, 2, 5])
def test_instances_share_the_row_groups_and_resume_in_the_middle_of_them(instances, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_TABLE_BYTES", 150)
    for number, (start, end, group) in enumerate([(0, 100, 30), (100, 100, None), (100, 101, 1), (101, 200, 25)]):
        save(tmp_path / f"{number}.parquet", group, n=pa.array(range(start, end), pa.int64()))
    connector, numbers = Parquet(tmp_path / "*.parquet"), []
    for instance in range(1, instances + 1):
        context, position, before = FakeContext(instance=instance, instances=instances), None, len(numbers)
        while (table := (source := open_source(connector, context, position)).read()) is not None:
            assert len(table) < 25
            numbers += table["n"].to_pylist()
            position = source.position()
            source.read()
            source.close()
        assert len(numbers) > before
    assert numbers == list(range(200))


def test_a_changed_file_is_refused_on_resume(tmp_path):
    path, context = save(tmp_path / "in", n=[1]), FakeContext(tmp_path / "state")
    position = open_source(Parquet(path), context).position()
    save(path, n=[2])
    with pytest.raises(InputError, match="in has changed since this run began"):
        open_source(Parquet(path), context, position)


def test_a_read_is_small_although_the_row_group_is_large_when_it_is_decoded(tmp_path):
    save(tmp_path / "in", text=pa.repeat(pa.scalar("x" * 10_000), 3000))
    sizes = [table.nbytes for table in iter(open_source(Parquet(tmp_path / "in")).read, None)]
    assert max(sizes) < 3e6 < 3e7 < sum(sizes)


def test_a_wide_table_is_read_without_holding_a_page_of_every_column(tmp_path, monkeypatch):
    monkeypatch.setattr(bands, "_BAND_BYTES", 2**20)
    table = pa.table({f"c{n}": np.arange(20_000) * n for n in range(1, 101)})
    pq.write_table(table, tmp_path / "in")
    before, done = pa.total_allocated_bytes(), 0
    for part in iter(open_source(Parquet(tmp_path / "in"), FakeContext(tmp_path / "state")).read, None):
        assert pa.total_allocated_bytes() - before < table.nbytes / 4
        assert part.equals(table.slice(done, len(part)))
        done += len(part)
    assert done == len(table)


def test_files_with_other_columns_and_types_get_one_schema(tmp_path):
    save(tmp_path / "1", n=pa.array([1], pa.int32()), note=[None])
    save(tmp_path / "2", more=[True], note=["x"], n=[2.5])
    assert read_table(Parquet(tmp_path / "*")).to_pydict() == {"n": [1, 2.5], "note": [None, "x"], "more": [None, True]}
    assert read_table(Parquet(tmp_path / "*", ["more"])).to_pydict() == {"more": [None, True]}
    save(tmp_path / "3", n=["three"])
    with pytest.raises(ConfigError, match=r"3 does not fit .* 'n' has values of two types, double and string"):
        Parquet(tmp_path / "*").as_source().check()
    assert read_table(Parquet(tmp_path / "*", ["note"]))["note"].to_pylist() == [None, "x", None]


def test_an_int_is_never_rounded_to_fit_the_floats_of_another_file(tmp_path):
    save(tmp_path / "1", n=[2**60 + 1])
    save(tmp_path / "2", n=[0.5])
    with pytest.raises(InputError, match=r"1 does not fit .* two types, int64 and double"):
        read_table(Parquet(tmp_path / "*"))


def test_each_file_has_an_event_time_of_its_own(tmp_path):
    save(tmp_path / "1", 1, time=[10, 500])
    save(tmp_path / "2", 1, time=[20, 510])
    flow, sink = ice.Flow("splits"), ListSink()
    timed = flow.source(Parquet(tmp_path / "*")).with_time("time", lateness=0)
    timed.group_by().window(ice.Fixed(60)).aggregate(n=ice.agg.count()).sink(sink)
    with Simulation(flow) as simulation:
        simulation.finish()
    assert [(row["start"], row["n"]) for row in sink.records] == [(0, 2), (480, 2)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"a,b\n1,2\n", "is not a Parquet file; read text with Csv"),
        (lambda data: data[:-9], "has no Parquet footer"),
        (lambda data: data[:-100] + b"\xff" * 92 + data[-8:], "is damaged"),
    ],
)
def test_a_bad_file_is_named_before_the_run(spoil, message, tmp_path):
    path = save(tmp_path / "in", n=[1])
    path.write_bytes(spoil(path.read_bytes()))
    source = Parquet(path).as_source()
    assert source.arrow_schema() is None
    with pytest.raises(ConfigError, match=f"{path} {message}"):
        source.check()


def test_random_damage_gives_a_message_that_names_the_file(tmp_path):
    path = save(tmp_path / "in", 20, n=range(40), s=[f"é{n % 7}" for n in range(40)])
    whole, draw, messages = path.read_bytes(), random.Random(1), []
    for _ in range(300):
        at = draw.randrange(len(whole))
        path.write_bytes(whole[:at] + draw.randbytes(2) + whole[at + 2 :])
        try:
            list(iter(open_source(Parquet(path)).read, None))
        except InputError as error:
            messages.append(str(error))
    assert len(messages) > 50
    assert all(str(path) in message for message in messages)


def test_other_mistakes_are_explained(tmp_path):
    path = save(tmp_path / "in", value=[1])
    with pytest.raises(ConfigError, match=r"there is no column 'valeu'.*'value'"):
        Parquet(path, ["valeu"]).as_source().check()
    with pytest.raises(ConfigError, match="cannot come from a stream such as standard input"):
        Parquet("-").as_source().check()
    with pytest.raises(ConfigError, match="`existing` is for writing"):
        Parquet(path, existing="append").as_source()
    with pytest.raises(InputError, match=r"a Parquet file; read it with ice\.io\.Parquet"):
        read_all(ice.io.Csv(path))
