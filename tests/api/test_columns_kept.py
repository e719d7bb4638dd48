"""Columns and their types pass through every step that calls no Python function, and frames come back as they went."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from polars.testing import assert_frame_equal

import iceflow as ice
import iceflow.testing
from iceflow.model.errors import GraphError
from tests.api.running import records_of
from tests.codec.tables import pandas_frame, polars_frame
from tests.sim.world import simulate

TABLE = pa.table({"n": pa.array(range(600), pa.int16()), "x": pa.array(np.arange(600) / 2, pa.float32())})


class Reads(ice.io.Source):
    """Gives `make(n)` in each of some reads."""

    def __init__(self, make, reads):
        self.make, self.reads = make, reads

    def open(self, context, position):
        self.done = position or 0

    def read(self):
        if self.done == self.reads:
            return None
        self.done += 1
        return self.make(self.done - 1)

    def position(self):
        return self.done


class Typed(Reads):
    gives_columns = True

    def __init__(self, rows=600, reads=3):
        super().__init__(lambda n: TABLE.slice(n * rows // reads, rows // reads), reads)

    def arrow_schema(self):
        return TABLE.schema


class Tables(ice.io.Sink):
    """Takes only columns, exactly once."""

    def __init__(self):
        self.tables = []

    def __deepcopy__(self, memo):
        return self

    def open(self, context, position):
        del self.tables[position or 0 :]

    def write_arrow(self, table, tag):
        self.tables.append(table)

    def flush(self):
        return len(self.tables)

    def numbers(self):
        assert all(table.schema == TABLE.schema for table in self.tables)
        return [n for table in self.tables for n in table["n"].to_pylist()]


def dealt(rows):
    return rows.filter(pc.field("n") >= 0, instances=3)


ALL = list(range(600))
WAYS = {
    "merge": (lambda rows: rows.merge(rows.flow.source(Typed())), ALL * 2),
    "merge in an actor": (lambda rows: rows.partition().merge(dealt(rows), instances=2), ALL * 2),
    "broadcast": (lambda rows: rows.broadcast().select("n", "x", instances=2), ALL * 2),
    "cache": (lambda rows: rows.cache(), ALL),
    "cache with options": (lambda rows: rows.cache(instances=2), ALL),
    "take": (lambda rows: rows.take(250), ALL[:250]),
    "take in order": (lambda rows: dealt(rows).take(250), ALL[:250]),
    "reordered": (lambda rows: dealt(rows).with_time("n", lateness=0), ALL),
    "max_age": (lambda rows: rows.select("n", "x", max_age=10**6), ALL),
}


@pytest.mark.parametrize("way", WAYS)
def test_columns_pass_through_under_faults(way):
    steps, expected = WAYS[way]
    sink, flow = Tables(), ice.Flow("kept")
    steps(flow.source(Typed())).sink(sink)
    simulate(lambda: flow, seed=len(way))
    assert sorted(sink.numbers()) == sorted(expected)
    if way in ("take in order", "reordered"):
        assert sink.numbers() == expected


@pytest.mark.parametrize("way", WAYS)
def test_a_later_step_is_still_checked_against_the_schema(way):
    with pytest.raises(GraphError, match="there is no column 'y'"):
        WAYS[way][0](ice.Flow("kept").source(Typed())).select("y")


def test_a_merge_of_two_schemas_has_both_columns():
    rows = ice.Flow("kept").source(Typed(3))
    assert rows.select("n").merge(rows.select("x")).to_arrow().sort_by("n")["n"].to_pylist() == [0, 1, 2, *[None] * 3]


def test_columns_go_round_a_loop_and_enter_it():
    sink, flow = Tables(), ice.Flow("kept")
    rows, more = flow.source(Typed(30)), flow.source(Typed(6))
    rows.iterate(lambda loop, again: again.merge(loop.enter(more)), rounds=3).sink(sink)
    simulate(lambda: flow, seed=1)
    assert sorted(sink.numbers()) == sorted(ALL[:30] + ALL[:6] * 3)


def test_each_row_can_have_an_epoch_of_its_own():
    flow, sink = ice.Flow("kept"), Tables()
    rows = flow.source(Typed(60, reads=1), epoch="each")
    rows.sink(sink)
    rows.sink(tagged := ice.testing.ListSink())
    simulate(lambda: flow, seed=2)
    assert sink.numbers() == ALL[:60]
    assert [(tag.epoch, row["n"]) for tag, row in tagged.rows] == [(n, n) for n in range(60)]


def test_a_cache_is_replayed_as_columns():
    cached = ice.Flow("kept").source(Reads(lambda _: TABLE, 1)).cache()
    assert cached.to_arrow().equals(TABLE) and cached.to_arrow().equals(TABLE)


def test_a_worker_program_keeps_columns_in_its_cache_and_results():
    sink = Tables()

    def main(flow):
        rows = dealt(flow.source(Reads(lambda _: TABLE, 1))).cache()
        assert rows.to_arrow().sort_by("n").equals(TABLE)
        assert sorted(rows.collect(), key=lambda row: row["n"]) == TABLE.to_pylist()
        lengths = flow.source(ice.io.Items([0])).map(lambda _, rows: len(rows), inputs={"rows": rows})
        assert lengths.collect() == [600]
        rows.sink(sink)

    program = ice.program(main)
    simulate(lambda: program.compile(2), seed=3, nodes=2)
    assert sorted(sink.numbers()) == ALL


def across_two_workers(make, function):
    rows = ice.Flow("frames").source(Reads(lambda n: make(range(n * 100, n * 100 + 100)), 3))
    return rows.map_arrow(function, instances=2).filter(pc.field("n") != 150).to_arrow(workers=2)


def test_polars_frames_come_back_with_their_types():
    frame = pl.from_arrow(across_two_workers(polars_frame, lambda table: pl.from_arrow(table).lazy()))
    assert_frame_equal(frame.sort("n"), polars_frame(range(300)).filter(pl.col("n") != 150))


def test_pandas_frames_come_back_with_their_types():
    frame = across_two_workers(pandas_frame, lambda table: table.to_pandas().iloc[::-1]).to_pandas()
    expected = pandas_frame([n for n in range(300) if n != 150])
    pd.testing.assert_frame_equal(frame.sort_values("n", ignore_index=True), expected, check_categorical=False)
    assert frame["level"].dtype == expected["level"].dtype


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.to_reader(7),
        lambda table: table.combine_chunks().to_batches()[0],
        lambda table: duckdb.connect().from_arrow(table),
        lambda table: pl.from_arrow(table).lazy(),
    ],
    ids=["reader", "record batch", "duckdb", "lazy frame"],
)
def test_anything_with_an_arrow_stream_can_be_read_and_returned(convert):
    flow, sink = ice.Flow("streams"), Tables()
    flow.source(Reads(lambda _: convert(TABLE), 1)).map_arrow(convert).sink(sink)
    ice.testing.Simulation(flow).finish()
    assert sink.numbers() == ALL


def test_a_series_is_a_column_for_map_arrow_and_a_list_of_values_for_a_source():
    rows = ice.Flow("series").source(Reads(lambda _: pd.Series([1, 2], name="n"), 1)).map(lambda n: {"n": n + 1})
    assert records_of(rows.map_arrow(lambda table: table.to_pandas()["n"])) == [{"n": 2}, {"n": 3}]


def test_a_function_may_fill_one_array_again_and_again():
    scratch = np.zeros(600)

    def doubled(table):
        return pa.table({"x": np.multiply(table["x"].to_numpy(), 2, out=scratch[: len(table)])})

    rows = ice.Flow("reused").source(Typed())
    both = rows.map_arrow(doubled).merge(rows.select(x=pc.field("x") + 300).map_arrow(doubled))
    assert sorted(row["x"] for row in records_of(both)) == list(range(1200))


@pytest.mark.parametrize("as_rows", [False, True])
def test_late_records_of_two_with_time_steps_meet_in_one_window(as_rows):
    flow, timed = ice.Flow("late"), []
    for _ in range(2):
        rows = flow.source(Reads(lambda _: pa.table({"k": ["a"] * 4, "at": [1, 15, 12, 2]}), 1))
        timed.append((rows.map(dict) if as_rows else rows).with_time("at", lateness=0, late="drop"))
    counts = timed[0].merge(timed[1], instances=1).group_by("k").window(ice.Fixed(10)).aggregate(n=ice.agg.count())
    assert sorted((row["start"], row["n"]) for row in records_of(counts)) == [(0, 2), (10, 4)]
