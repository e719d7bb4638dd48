"""Tables and frames with many types."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa


def arrow_table():
    return pa.table(
        {
            "small": pa.array([1, None, 3], pa.int8()),
            "text": ["a", "é" * 20, None],
            "flag": [True, None, False],
            "nothing": pa.nulls(3),
            "zoned": pa.array([0, None, 10**9], pa.timestamp("ms", "Europe/Paris")),
            "day": [date(2020, 1, 2), None, date(1, 1, 1)],
            "money": pa.array([Decimal("1.50"), None, Decimal(0)], pa.decimal128(9, 2)),
            "kind": pa.array(["x", None, "x"]).dictionary_encode(),
            "nested": [[{"a": 1.5}], None, []],
            "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int16())),
            "id": pa.ExtensionArray.from_storage(pa.uuid(), pa.array([bytes(16), None, b"1" * 16], pa.binary(16))),
        }
    )


def polars_frame(numbers):
    """Frames of different numbers have different categories."""
    rows = [
        {
            "n": n,
            "text": None if n % 7 == 0 else f"a text of more than twelve bytes, {n}",
            "bytes": bytes(n % 20),
            "kind": f"kind {n}",
            "level": ["high", "low"][n % 2],
            "small": None if n % 3 else n % 100,
            "zoned": datetime(2020, 1, 1, tzinfo=UTC),
            "clock": time(n % 24),
            "span": timedelta(seconds=n),
            "money": Decimal(n) / 4,
            "words": [f"word {n}", None],
            "kinds": [f"kind {n % 5}"],
            "pair": {"name": f"name {n}", "sizes": [n]},
        }
        for n in numbers
    ]
    types = {
        "kind": pl.Categorical,
        "level": pl.Enum(["low", "middle", "high"]),
        "small": pl.UInt8,
        "zoned": pl.Datetime("ns", "Asia/Tokyo"),
        "money": pl.Decimal(12, 2),
        "kinds": pl.List(pl.Categorical),
    }
    return pl.DataFrame(rows).cast(types).with_columns(pl.col("zoned") + pl.duration(nanoseconds="n"))


def pandas_frame(numbers):
    return pd.DataFrame(
        {
            "n": numbers,
            "text": pd.array([None if n % 7 == 0 else f"text {n}" for n in numbers], "string"),
            "kind": pd.Categorical([f"kind {n}" for n in numbers]),
            "level": pd.Categorical([["high", "low"][n % 2] for n in numbers], ["low", "middle", "high"], ordered=True),
            "large": pd.array([None if n % 3 else 2**60 + n for n in numbers], "Int64"),
            "flag": pd.array([None if n % 3 else True for n in numbers], "boolean"),
            "zoned": pd.to_datetime(list(numbers), unit="ns", utc=True).tz_convert("Asia/Tokyo"),
            "span": pd.to_timedelta(list(numbers), unit="ns"),
            "money": [Decimal(n).quantize(Decimal("0.01")) for n in numbers],
            "month": pd.PeriodIndex([pd.Period("2020-01", "M") + n for n in numbers]),
            "range": pd.arrays.IntervalArray.from_tuples([(n, n + 1) for n in numbers]),
        }
    )
