"""pandas and Polars values as records."""

from datetime import date, time, timedelta
from decimal import Decimal
from functools import reduce

import msgpack
import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

from iceflow.codec.records import pack, unpack
from iceflow.codec.types.extensions import PANDAS, POLARS
from iceflow.codec.types.registry import to_extension
from iceflow.model.errors import Malformed, RecordError


def every_pandas_dtype():
    times = pd.date_range("2024-10-27", periods=3, freq="h", tz="Europe/Berlin", unit="ns") + pd.Timedelta(1)
    columns = {
        "int": np.arange(3, dtype="i2"),
        "float": [0.5, np.nan, -0.0],
        "text": ["a", None, ""],
        "string": pd.array(["a", None, ""], dtype="string"),
        "words as objects": pd.Series(["a", "b", "c"], dtype=object),
        "objects": [(1, 2), [3, 4], Decimal("1.0")],
        "dates as objects": pd.Series(times.tz_localize(None), dtype=object),
        "masked": pd.array([2**62 + 1, None, 3], dtype="Int64"),
        "truth": pd.array([True, None, False]),
        "category": pd.Categorical(["b", None, "a"], ["b", "a", "z"], ordered=True),
        "bins": pd.cut([1, 5, 9], [0, 4, 8]),
        "zoned": times,
        "utc": times.tz_convert("UTC"),
        "naive": pd.to_datetime(["2024-01-01", None, "1900-01-01"]),
        "length": pd.to_timedelta([1, None, 3], unit="s"),
        "month": pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M"),
    }
    frame = pd.DataFrame(columns)
    frame.attrs["unit"] = "kg"
    return frame


def every_polars_dtype():
    frame = pl.DataFrame(
        [
            pl.Series("int", [1, 2], pl.UInt8),
            pl.Series("holes", [2**62 + 1, None]),
            pl.Series("float", [float("nan"), None], pl.Float32),
            pl.Series("text", ["é", None]),
            pl.Series("bytes", [b"\0", None]),
            pl.Series("truth", [True, None]),
            pl.Series("nothing", [None, None]),
            pl.Series("money", [Decimal("1.50"), None], pl.Decimal(9, 2)),
            pl.Series("day", [date(2024, 2, 29), None]),
            pl.Series("clock", [time(1, 2), None]),
            pl.Series("length", [timedelta(1), None]),
            pl.Series("zoned", [1, 1729992600 * 10**9 + 1]).cast(pl.Datetime("ns", "Europe/Berlin")),
            pl.Series("category", ["b", None], pl.Categorical),
            pl.Series("enum", ["b", "a"], pl.Enum(["b", "a", "z"])),
            pl.Series("array", [[1.0, 2.0], None], pl.Array(pl.Float32, 2)),
        ]
    )
    nested = frame.with_columns(struct=pl.struct("zoned", "enum", "money", "array"))
    return nested.with_columns(list=pl.concat_list("struct", "struct"), days=pl.concat_list("day"))


@pytest.mark.parametrize(
    "shape",
    [
        lambda frame: frame,
        lambda frame: frame.iloc[::-2],
        lambda frame: frame.iloc[:0],
        lambda frame: frame[[]],
        lambda frame: frame[["int", "int"]],
        lambda frame: frame.set_index(["text", "zoned", "category"]),
        lambda frame: frame.set_index("month"),
        lambda frame: frame.set_index("zoned")[["int"]].resample("2h").sum(),
        lambda frame: frame.groupby("bins", observed=False)[["int", "float"]].agg(["min", "max"]),
        lambda frame: pd.DataFrame(),
    ],
)
def test_a_pandas_frame_keeps_its_dtypes_and_indexes(shape):
    frame = shape(every_pandas_dtype())
    arrived = unpack(pack(frame))
    pd.testing.assert_frame_equal(arrived, frame, check_exact=True, check_index_type=True, check_column_type=True)
    assert arrived.attrs == frame.attrs


def test_a_pandas_series_keeps_its_dtype_and_name_and_can_be_changed():
    frame = every_pandas_dtype()
    for series in [frame.iloc[0], *(column for _, column in frame.items())]:
        arrived = unpack(pack(series))
        pd.testing.assert_series_equal(arrived, series, check_exact=True)
        arrived.iloc[0] = arrived.iloc[1]


def test_polars_values_keep_their_dtypes():
    frame = every_polars_dtype()
    for part in (frame, frame.clear(), frame[1:], pl.DataFrame()):
        assert_frame_equal(unpack(pack(part)), part, check_exact=True)
    for series in frame:
        assert_series_equal(unpack(pack(series)), series, check_exact=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pd.Series([1], dtype="Sparse[int]"), r"Sparse.*astype"),
        (lambda: pl.Series([object()]), r"Object.*cast"),
        (lambda: pl.LazyFrame(), r"collect\(\)"),
    ],
)
def test_a_frame_that_would_not_arrive_as_it_is_is_refused(make, words):
    with pytest.raises(RecordError, match=words):
        pack(make())


HUGE_INDEX = [PANDAS, "range index", 0, 2**40, 1, None]


@pytest.mark.parametrize(
    "extension",
    [
        [PANDAS, "series", np.zeros(1), HUGE_INDEX, None, {}],
        [PANDAS, "frame", [np.zeros(1)], HUGE_INDEX, [PANDAS, "range index", 0, 1, 1, None], {}],
        [PANDAS, "frame", [], HUGE_INDEX, HUGE_INDEX, {}],
        [PANDAS, "multi-index", [HUGE_INDEX], [np.zeros(1, "i1")], [None]],
        [PANDAS, "index", np.zeros((2**40, 0)), None, None],
        [PANDAS, "index", np.zeros(2, "M8[s]"), None, "999999999C"],
        [PANDAS, "index", ["category", np.ones(1, "i1"), np.zeros(1), False], None, None],
        [POLARS, "series", ["a", ["Array", ["Int8"], 2**40], [None]]],
        [POLARS, "series", ["a", ["Array", ["Array", ["Int8"], 0], 2**40], [None]]],
        [POLARS, "series", ["a", ["List", ["Int8"]], [HUGE_INDEX]]],
        [POLARS, "series", ["a", ["Struct", {"a": ["Int8"]}], [{}]]],
        [POLARS, "series", ["a", reduce(lambda inner, _: ["List", inner], range(400), ["Int8"]), []]],
        [POLARS, "series", ["a", ["Object"], []]],
        [POLARS, "series", ["a", ["read_csv", "a"], []]],
        [POLARS, "series", ["a", ["Int8"], [300]]],
        [POLARS, "series", ["a", ["Decimal", 9, 2], [Decimal("1e999999999")]]],
    ],
)
def test_an_extension_that_claims_more_than_it_holds_is_malformed(extension):
    with pytest.raises(Malformed):
        unpack(msgpack.packb(extension, default=to_extension))
