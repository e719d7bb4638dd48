"""A sink writes the whole of a value, or rejects the record."""

import csv
import enum
import json
import uuid
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pytest

import iceflow as ice
from iceflow.io import Csv, Jsonl, Lines
from iceflow.model.errors import InputError
from tests.io.harness import FakeContext, write_all


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


@dataclass
class Secret:
    name: str
    code: int = field(repr=False)


class Money:
    def __init__(self, cents):
        self.cents = cents


ice.register(Money, lambda money: Decimal(money.cents).scaleb(-2), lambda amount: Money(int(amount * 100)))


@pytest.fixture
def written(tmp_path):
    def write(kind, records, **options):
        write_all(kind(tmp_path / "out", **options), records)
        return (tmp_path / "out").read_text()

    return write


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (date(2024, 2, 29), "2024-02-29"),
        (time(1, 2, 3, 4), "01:02:03.000004"),
        (timedelta(days=1, hours=2, microseconds=500), "P1DT2H0.0005S"),
        (timedelta(seconds=-90), "-PT1M30S"),
        (timedelta(seconds=10), "PT10S"),
        (timedelta(), "PT0S"),
        (Decimal("0.10000000000000000000000000000010"), "0.10000000000000000000000000000010"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Fraction(1, 3), "1/3"),
        (PurePosixPath("a/b"), "a/b"),
        (ip_address("::1"), "::1"),
        (Colour.RED, "red"),
        (Money(150), "1.50"),
        (np.datetime64("2024-02-29T00:00:00.000000001"), "2024-02-29T00:00:00.000000001"),
        (np.timedelta64(1500, "ms"), "PT1.5S"),
    ],
)
def test_everyday_values_have_one_text_in_every_format(written, value, text):
    assert written(Lines, [value, (1, value)]) == f"{text}\n1\t{text}\n"
    assert written(Csv, [{"a": value}]) == f"a\n{text}\n"
    assert json.loads(written(Jsonl, [{value: [value]}])) == {text: [text]}


def test_a_datetime_keeps_its_offset_and_microseconds(written):
    moment = datetime(2024, 2, 29, 12, 0, 0, 1, tzinfo=UTC)
    assert written(Csv, [(moment,)]) == "2024-02-29T12:00:00.000001+00:00\n"
    assert written(Jsonl, [moment]) == '"2024-02-29T12:00:00.000001+00:00"\n'
    assert written(Lines, [moment]) == "2024-02-29 12:00:00.000001+00:00\n"


def test_named_tuples_keep_their_names_where_the_format_has_any(written):
    assert written(Jsonl, [{"at": [Point(1, 2)]}]) == '{"at":[{"x":1,"y":2}]}\n'
    assert written(Csv, [Point(1, 2), (3, 4)]) == "x,y\n1,2\n3,4\n"
    assert written(Csv, [Point(1, 2)], columns=["y", "x"]) == "y,x\n2,1\n"
    assert written(Csv, [Point(1, 2)], columns=["east", "north"]) == "east,north\n1,2\n"
    assert written(Lines, [Point(1, 2)]) == "1\t2\n"


@pytest.mark.parametrize("row", [("a\tb", "c"), ("a", "b\n"), ["a\r"], (1, "\t", 2), (Colour.RED, "\n")])
@pytest.mark.parametrize("others", [[], [("x", "y")], ["text"]])
def test_lines_rejects_a_field_that_would_leave_its_column(tmp_path, row, others):
    context = FakeContext(on_error="skip")
    write_all(Lines(tmp_path / "out"), [*others, row], context)
    [(record, message)] = context.bad
    assert record == row and ("has a tab" in message or "has a line break" in message)
    assert len((tmp_path / "out").read_text().splitlines()) == len(others)


def test_lines_writes_rows_of_any_shape(written):
    assert written(Lines, [("100%", "%s"), ("", None)]) == "100%\t%s\n\tNone\n"
    assert written(Lines, [(), (), ()]) == "\n\n\n"
    assert written(Lines, [(1,), (1, 2), {"a": {1}}, Counter("a")]) == "1\n1\t2\n{'a': {1}}\nCounter({'a': 1})\n"


def test_lines_writes_json_where_str_would_leave_something_out(written):
    array = np.arange(3000).reshape(2, -1) / 7
    bare, row, nested, secret = written(Lines, [array, ("k", array), {"k": array}, Secret("a", 7)]).splitlines()
    assert json.loads(bare) == json.loads(row.removeprefix("k\t")) == json.loads(nested)["k"] == array.tolist()
    assert secret == '{"name":"a","code":7}'


def test_numpy_numbers_keep_their_own_precision_in_a_table(written):
    assert written(Lines, [(np.float32(0.1), np.int8(3))]) == "0.1\t3\n"
    assert written(Csv, [(np.float32(0.1), np.float64(0.5))]) == "0.1,0.5\n"


def test_a_structured_array_keeps_its_names(written):
    array = np.array([(1, "2024-01-02")], dtype=[("n", "i4"), ("day", "M8[D]")])
    assert written(Jsonl, [array]) == '[{"n":1,"day":"2024-01-02"}]\n'


@pytest.mark.parametrize("kind", [Lines, Jsonl, Csv])
def test_a_value_that_python_cannot_show_is_a_bad_record(tmp_path, kind):
    context = FakeContext(on_error="skip")
    write_all(kind(tmp_path / "out"), [(10**5000,), (1,)], context)
    assert len(context.bad) == 1 and (tmp_path / "out").read_text().strip("[]\n") == "1"


def test_csv_keeps_empty_rows_and_fields(written):
    for rows in ([["", ""], ["a", ""]], [[""], ["a"]]):
        assert list(csv.reader(written(Csv, rows).splitlines())) == rows


def test_csv_rejects_keys_that_would_share_a_column(written):
    with pytest.raises(InputError, match="same column"):
        written(Csv, [{1: "a", "1": "b"}])


def test_a_pydantic_model_is_written_by_its_fields(written):
    pydantic = pytest.importorskip("pydantic", reason="pydantic is optional")
    order = pydantic.create_model("Order", total=Decimal, day=date)(total="1.10", day="2024-01-02")
    assert written(Jsonl, [order]) == written(Lines, [order]) == '{"total":"1.10","day":"2024-01-02"}\n'
    assert written(Csv, [order]) == "total,day\n1.10,2024-01-02\n"
    links = pydantic.RootModel[list[pydantic.HttpUrl]](["https://example.org/a"])
    assert written(Jsonl, [links]) == '["https://example.org/a"]\n'


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_is_written_with_all_its_rows(written, library):
    frames = pytest.importorskip(library, reason=f"{library} is optional")
    times = np.array(["2024-01-02T00:00:00.000000001", "NaT"] * 100, dtype="M8[ns]")
    frame = frames.DataFrame({"n": range(200), "at": times})
    rows = [{"n": n, "at": None if n % 2 else "2024-01-02T00:00:00.000000001"} for n in range(200)]
    assert json.loads(written(Jsonl, [frame])) == json.loads(written(Lines, [frame])) == rows
    lines = "".join(f"{row['n']},{row['at'] or ''}\n" for row in rows)
    assert written(Csv, [frame[:0], frame, frame]) == "n,at\n" + 2 * lines


def test_the_index_of_a_pandas_frame_is_written_if_it_says_something(written):
    pandas = pytest.importorskip("pandas", reason="pandas is optional")
    totals = pandas.DataFrame({"shop": ["a", "a", "b"], "n": [1, 2, 3]}).groupby("shop").sum()
    assert written(Csv, [totals]) == "shop,n\na,3\nb,3\n"
    assert written(Jsonl, [totals["n"]]) == '{"a":3,"b":3}\n'
    sales = pandas.DataFrame({"n": [1, 2, 3]})
    assert written(Csv, [sales, sales[sales.n > 1]]) == "n\n1\n2\n3\n2\n3\n"
