"""Batches of columns: what may become one, what becomes of its values, and which bytes are taken for one."""

import struct
from datetime import UTC, date, datetime, time
from random import Random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from iceflow.codec.batch import RecordBatch
from iceflow.codec.columns.keys import key_groups
from iceflow.codec.columns.tables import table_of, whole_table
from iceflow.codec.columns.wire import decode_table, encode_table
from iceflow.codec.keys.groups import key_group
from iceflow.codec.types.registry import EncodedColumns
from iceflow.model.errors import Malformed, RecordError
from iceflow.model.tags import Tag
from iceflow.model.times import LateTime
from tests.codec.tables import arrow_table

TAG = Tag(0)
LONG = "more than twelve bytes"


def batch_of(table):
    return RecordBatch.from_arrow(table, TAG)


def sent(batch):
    return RecordBatch.decode(batch.encode(), TAG)


def stream_of(table, **options):
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return stream.getvalue().to_pybytes()


def test_types_values_and_late_times_cross_the_wire():
    batch = sent(batch_of(arrow_table()).with_times([-5, LateTime(1, 7, "stamp"), 9]))
    assert batch.columns.equals(arrow_table()) and batch.rows == arrow_table().to_pylist()
    assert batch.times == [-5, 1, 9] and (batch.times[1].watermark, batch.times[1].step) == (7, "stamp")


def test_late_times_of_two_steps_keep_their_steps():
    batch = batch_of(pa.table({"a": [1, 2]})).with_times([LateTime(1, 7, "one"), LateTime(2, 8, "other")])
    assert [late.step for late in sent(batch).times] == ["one", "other"]


def test_batches_of_both_forms_are_joined_as_rows():
    both = [batch_of(pa.table({"a": [1]})), RecordBatch([{"a": "x"}], TAG)]
    assert RecordBatch.concat(both).rows == RecordBatch.concat(both[::-1]).rows[::-1] == [{"a": 1}, {"a": "x"}]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pa.array([LONG, None, "b"], pa.string_view()),
        lambda: pa.array([b"a", None, LONG.encode()], pa.binary_view()),
        lambda: pa.array([[LONG], None, []], pa.list_(pa.string_view())),
        lambda: pa.array([{"s": [LONG]}, None, {"s": None}], pa.struct({"s": pa.large_list(pa.string_view())})),
        lambda: pa.array([[("k", LONG)], None, []], pa.map_(pa.string_view(), pa.string_view())),
        lambda: pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["a", LONG], pa.string_view())),
        lambda: pa.DictionaryArray.from_arrays([1, None, 1], pa.array([[1], [2, 3]])),
        lambda: pa.ListViewArray.from_arrays([2, 0, 0], [1, 0, 3], [1, 2, 3], mask=pa.array([False, True, False])),
        lambda: pc.run_end_encode(pa.array(["a", "a", None])),
    ],
)
def test_rows_can_be_picked_from_views_and_runs(make):
    table = pa.table({"a": make()})
    batch, rows = sent(batch_of(table)), table.to_pylist()
    assert batch.take([2, 0]).rows == [rows[2], rows[0]] and batch.where([0, 1, 1]).rows == rows[1:]


def test_a_slice_is_sent_without_the_rest_of_a_long_dictionary():
    names = pa.array([None if n == 5001 else f"name {n}" for n in range(10_000)]).dictionary_encode()
    part = batch_of(pa.table({"a": names})).slice(5000, 5003)
    assert len(part.encode()) < 1000
    assert sent(part).columns["a"].type == names.type
    assert sent(part).rows == [{"a": "name 5000"}, {"a": None}, {"a": "name 5002"}]


def test_dictionaries_that_differ_are_joined_even_if_their_indices_are_too_small_for_that():
    parts = [pa.table({"a": pd.Categorical([f"{n}.{k}" for k in range(100)])}) for n in range(3)]
    rows = pa.concat_tables(parts).to_pylist()
    assert [row for batch in RecordBatch.joined(map(batch_of, parts)) for row in sent(batch).rows] == rows
    assert batch_of(pa.concat_tables(parts)).take([299, 0]).rows == [rows[299], rows[0]]
    assert whole_table(parts, None).to_pandas().to_dict("records") == rows


def test_long_dictionaries_in_lists_and_structs_are_not_sent_whole_either():
    rows = [{"a": None if n == 5001 else [{"name": f"name {n}"}, None]} for n in range(10_000)]
    part = batch_of(pl.DataFrame(rows, {"a": pl.List(pl.Struct({"name": pl.Categorical}))})).slice(5000, 5003)
    assert len(part.encode()) < 2000 and sent(part).rows == rows[5000:5003]


def test_joining_tables_invents_no_order_and_changes_no_value():
    ordered = [pa.table({"a": pd.Categorical([c[0]], list(c), ordered=True)}) for c in ("bc", "ab")]
    assert whole_table(ordered[:1] * 2, None)["a"].type.ordered and not whole_table(ordered, None)["a"].type.ordered
    assert whole_table([ordered[0], [{"a": "z"}]], None)["a"].to_pylist() == ["b", "z"]
    with pytest.raises(RecordError, match="'a' has values of two types"):
        whole_table([pa.table({"a": [2**53 + 1]}), [{"a": 0.5}]], None)


def test_nullable_ints_of_pandas_survive_a_first_frame_whose_other_column_has_no_type():
    frames = [pd.DataFrame({"a": [a], "b": pd.array([b], "Int64")}) for a, b in ((None, None), (b"x", 2**60 + 1))]
    assert whole_table([batch_of(frame).columns for frame in frames], None).to_pandas()["b"][1] == 2**60 + 1


def test_a_key_in_a_dictionary_has_the_group_of_its_value():
    keys = pa.array(["a", None, "b", "a"])
    assert list(key_groups(pa.table({"k": keys.dictionary_encode()}), 1)) == list(key_groups(pa.table({"k": keys}), 1))


@pytest.mark.parametrize(
    ("index", "kept"),
    [
        (pd.RangeIndex(5, 7), []),
        (pd.Index([9, 3]), []),
        (pd.Index([1, 2], name="a"), []),
        (pd.RangeIndex(5, 7, name="id"), ["id"]),
        (pd.MultiIndex.from_arrays([[1, 2], [5, 6]], names=[None, "id"]), ["id"]),
    ],
)
def test_only_an_index_with_a_name_is_kept(index, kept):
    table = batch_of(pd.DataFrame({"a": [1, 2]}, index)).take([1, 0]).columns
    assert table.column_names == ["a", *kept]
    assert list(table.to_pandas().index) == ([6, 5] if kept else [0, 1])


def test_a_range_that_pandas_noted_in_a_table_does_not_come_back_on_other_rows():
    table = pa.Table.from_pandas(pd.DataFrame({"a": [1, 2]}, pd.RangeIndex(5, 7)))
    assert list(batch_of(table).take([1, 0]).columns.to_pandas().index) == [0, 1]


@pytest.mark.parametrize("wrap", [pa.table, pl.DataFrame, lambda columns: pd.DataFrame(columns, copy=False)])
def test_a_batch_does_not_change_with_the_array_that_it_was_made_of(wrap):
    numbers = np.arange(3)
    batch = batch_of(wrap({"a": numbers}))
    numbers[:] = 7
    assert batch.columns["a"].to_pylist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pa.table([[1], [2]], ["a", "a"]), "several columns named 'a'"),
        (lambda: pa.table({"a": [1]}).select([]), "at least one column"),
        (lambda: pa.table({"a": pa.array([b"\xff"]).view(pa.string())}), "'a' has a value that is no valid string"),
        (lambda: pd.DataFrame({"a": [1]}, pd.Index([2], name="a")), "both named 'a'"),
        (lambda: pd.Series([1]), "needs a name"),
        (lambda: pd.DataFrame({"a": [date(2020, 1, 1), datetime(2020, 1, 1, 12)]}), "'a' has values of two types"),
        (lambda: pl.DataFrame({"a": [object()]}), "'a' has Python objects"),
        (lambda: pa.chunked_array([[1]]), "ChunkedArray cannot be turned into"),
    ],
)
def test_what_cannot_be_columns_is_refused_by_name(make, words):
    with pytest.raises(RecordError, match=words):
        batch_of(make())


@pytest.mark.parametrize(
    "values",
    [
        [[date(2020, 1, 1)], [datetime(2020, 1, 1, 12)]],
        [{"b": "text"}, {"b": b"bytes"}],
        [[datetime(2020, 1, 1), datetime(2020, 1, 1, tzinfo=UTC)]],
        [[1.5, True]],
        [[0.5, 2**53 + 1]],
        [0.5, 2**53 + 1],
        [[2**64]],
        [time(12, tzinfo=UTC)],
        [{b"key": 1}],
        [{1, 2}],
        [pd.NaT],
        [[pd.Timestamp(1)]],
    ],
    ids=repr,
)
def test_values_that_arrow_would_change_are_refused_by_name(values):
    with pytest.raises(RecordError, match="the column 'a"):
        table_of([{"a": value} for value in values])


def test_nanoseconds_of_pandas_survive_rows():
    rows = [{"at": pd.Timestamp(n, tz="Asia/Tokyo"), "span": pd.Timedelta(n)} for n in (0, 1)]
    assert batch_of(table_of(rows)).rows == rows


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2**30, pa.date32()),
        (2**60, pa.timestamp("s")),
        (2**60, pa.duration("s")),
        (1, pa.time64("ns")),
        ([1], pa.list_(pa.time64("ns"))),
    ],
)
def test_values_that_python_cannot_hold_are_refused_by_name(value, kind):
    with pytest.raises(RecordError, match=r"the column 'a' has a .* that Python cannot hold"):
        batch_of(pa.table({"a": pa.array([value], kind)})).as_rows()


def test_values_that_take_no_room_can_be_sent():
    table = pa.table({"a": pa.nulls(100_000), "b": pa.repeat(pa.scalar([None] * 9), 100_000)})
    assert decode_table(encode_table(table)).equals(table)


def with_overlapping_buffers():
    """The second of two columns is made to begin where the first does, and to be as long as both."""
    raw = stream_of(pa.table({"a": range(100), "b": range(100)}))
    return raw.replace(struct.pack("<4Q", 800, 0, 800, 800), struct.pack("<4Q", 800, 0, 0, 1600))


def with_type_name(name):
    field = pa.field("a", pa.int8(), metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": "N."})
    return stream_of(pa.table([[[{"a": 1}]]], pa.schema({"list": pa.list_(pa.struct([field]))})))


def with_one_name_many_times():
    """Every field's name is made to point at the long name of the first."""
    names = ["x" * 2000, *(f"f{n:02}" for n in range(20))]
    raw = bytearray(stream_of(pa.table({name: [1] for name in names})))
    long, *short = (raw.index(name.encode()) - 4 for name in names)
    for at in range(0, long, 4):
        if at + int.from_bytes(raw[at : at + 4], "little") in set(short) - {at}:
            raw[at : at + 4] = (long - at).to_bytes(4, "little")
    return bytes(raw)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: stream_of(pa.table({"a": [0] * 100}), compression="zstd"), "compressed"),
        (lambda: stream_of(pa.table({"a": [0]}), metadata_version=pa.ipc.MetadataVersion.V4), "version"),
        (with_overlapping_buffers, "overlap"),
        (lambda: stream_of(pa.table({"a": pa.Array.from_buffers(pa.null(), 2**30, [None])})), "claim"),
        (lambda: stream_of(pa.table({"a": pa.ListArray.from_arrays([0, 10**6], pa.nulls(10**6))})), "claim"),
        (lambda: stream_of(pa.table({"a": pa.RunEndEncodedArray.from_arrays([2**30], [1])})), "claim"),
        (lambda: stream_of(pa.table({"a": pa.array(["a"], pa.string_view())})), "never sent"),
        (lambda: stream_of(pa.table({"a": pa.array([b"\xff"]).view(pa.string())})), "UTF"),
        (lambda: stream_of(pa.table([[1], [2]], ["a", "a"])), "same name"),
        (lambda: with_type_name("arrow.py_extension_type"), "pickled"),
        (with_one_name_many_times, "schema claims"),
        (lambda: stream_of(pa.table({"a": range(100)}))[:-100], "bad columns"),
        (lambda: b"", "bad columns"),
    ],
)
def test_streams_that_claim_more_than_they_bring_or_are_invalid_are_malformed(make, words):
    with pytest.raises(Malformed, match=words):
        decode_table(make())


def test_columns_must_have_the_rows_that_their_manifest_lists():
    value = batch_of(pa.table({"a": [1, 2]})).to_value()
    assert len(RecordBatch.from_value(value, TAG, 2)) == 2
    with pytest.raises(Malformed, match="2 rows, while their manifest lists 1"):
        RecordBatch.from_value(value, TAG, 1)


@pytest.mark.parametrize(
    ("times", "watermarks", "key_columns"),
    [([2**63 - 1], [], -1), ([-(2**63)], [], -1), ([0], [2**63 - 1], -1), ([0, 0], [], -1), ([], [0], -1), ([], [], 2)],
)
def test_times_and_keys_that_do_not_fit_are_malformed(times, watermarks, key_columns):
    numbers = (np.array(values, "<i8").tobytes() for values in (times, watermarks))
    value = EncodedColumns(encode_table(pa.table({"a": [1]})), *numbers, "stamp" * bool(watermarks), key_columns)
    with pytest.raises(Malformed):
        RecordBatch.from_value(value, TAG)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("longest", [0, 1, 4, 8, 20])
def test_many_keys_hashed_at_once_have_the_groups_that_they_have_one_by_one(kind, longest):
    random = Random(longest)
    texts = ["".join(random.choices("a\0é€😀", k=random.randint(0, longest))) for _ in range(6000)]
    wide, narrow = ([random.randrange(-(2**bits), 2**bits) for _ in texts] for bits in (63, 7))
    table = pa.table({"a": pa.array(texts, kind), "b": wide, "c": pa.array(narrow, pa.int8())})[3:-2]
    for names in ("a", "b", "c", "cab"):
        columns = [table[name].to_pylist() for name in names]
        keys = columns[0] if len(names) == 1 else zip(*columns, strict=True)
        assert key_groups(table.select(list(names)), len(names)).tolist() == list(map(key_group, keys))
