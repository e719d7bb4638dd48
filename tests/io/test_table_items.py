"""A table or a frame that is given to `Items` or to `ListSource` enters the flow as columns."""

from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import iceflow as ice
from iceflow.codec import records
from iceflow.io import Items, table_items
from iceflow.model.errors import ConfigError, InputError
from iceflow.operators.connectors import unsent
from iceflow.testing import ListSink, ListSource, Simulation
from tests.io.harness import FakeContext, open_source
from tests.sim.world import Collect, simulate

TABLE = pa.table(
    {
        "small": pa.array([1, None, 3], pa.int8()),
        "text": ["ab", "c", None],
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "at": [datetime(2027, 1, day, tzinfo=UTC) for day in (1, 2, 3)],
        "price": [Decimal("1.50"), None, Decimal("2.25")],
        "flag": [True, None, False],
        "list": [[1], [], None],
    }
)


def read_tables(source):
    return list(iter(source.read, None))


def test_frames_come_out_of_a_run_with_their_types():
    def through(frame):
        return ice.Flow("frames").source(Items(frame)).to_arrow()

    assert through(TABLE).equals(TABLE)
    polars = pl.from_arrow(TABLE)
    assert pl.from_arrow(through(polars)).equals(polars)
    pandas = pd.DataFrame({"n": pd.array([1, None], "Int32"), "kind": pd.Categorical(["x", "y"])})
    pd.testing.assert_frame_equal(through(pandas).to_pandas(), pandas)


def test_instances_divide_the_rows_and_resume_where_they_were(monkeypatch):
    monkeypatch.setattr(table_items, "_READ_BYTES", 50)
    items, numbers = Items(pa.table({"n": range(100)})), []
    for instance in (1, 2, 3):
        context = FakeContext(instance=instance, instances=3)
        source = open_source(items, context)
        tables = [source.read(), *read_tables(open_source(items, context, source.position()))]
        assert len(tables) > 2
        numbers += pa.concat_tables(tables)["n"].to_pylist()
    assert numbers == list(range(100))


@pytest.mark.parametrize("name", TABLE.column_names)
def test_a_run_resumes_on_equal_values_in_another_layout_and_on_no_others(name):
    position = open_source(Items(TABLE)).position()
    relaid = pa.concat_tables([TABLE, TABLE[:1], TABLE[1:]])[3:]
    assert len(pa.concat_tables(read_tables(open_source(Items(relaid), position=position)))) == 3
    changed = TABLE.set_column(TABLE.column_names.index(name), name, TABLE[name].take([1, 0, 2]))
    with pytest.raises(InputError, match="now has other items"):
        open_source(Items(changed), position=position)


def test_texts_that_are_cut_at_another_place_have_another_digest():
    one, other = (Items(pa.table({"s": texts})).input_digest() for texts in (["ab", "c"], ["a", "bc"]))
    assert one != other


def test_a_frame_that_arrow_cannot_hold_is_refused_and_a_series_still_gives_its_values():
    with pytest.raises(ConfigError, match=r"Items cannot take this DataFrame.*'a'"):
        Items(pd.DataFrame({"a": [1, "x"]}))
    assert open_source(Items(pd.Series([4, 5]))).read() == [4, 5]


def test_a_simulation_takes_a_table_and_appended_rows_through_a_restart():
    flow, source, sink = ice.Flow("test"), ListSource(TABLE, endless=True, batch=1, pause=0.1), ListSink()
    flow.source(source).filter(pc.field("small") > 1).select("small", "text").sink(sink)
    with Simulation(flow) as simulation:
        simulation.advance(0.25)
        simulation.restart()
        source.append({"small": 7})
        source.end()
        simulation.finish()
    assert sink.records == [{"small": 3, "text": None}, {"small": 7, "text": None}]


@pytest.mark.parametrize("seed", range(3))
def test_a_read_that_is_too_large_for_one_value_is_sent_once_through_faults(monkeypatch, seed):
    monkeypatch.setattr(records, "MAX_BATCH_BYTES", 2 * 2**20)
    monkeypatch.setattr(unsent, "_PART_BYTES", 50_000)
    monkeypatch.setattr(table_items.TableItems, "read", lambda *_: table)
    table = pa.table({"n": range(500), "text": [str(n).rjust(5000) for n in range(500)]})

    def build():
        flow = ice.Flow("large")
        flow.source(Items(table)).select("n").sink(Collect(), name="out")
        return flow

    assert [row["n"] for _, row in simulate(build, seed)["out"]] == list(range(500))
