"""`Csv` and `Jsonl` with `types`."""

import gzip
import logging
import subprocess
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal
from unittest.mock import patch

import pyarrow as pa
import pytest

from iceflow.io import Csv, Jsonl
from iceflow.io.files.csv.typed import TypedCsv
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import FakeContext, open_source, read_all, read_some, rows_in

PARIS = "timestamp[s, tz=Europe/Paris]"


@pytest.fixture
def file(tmp_path):
    def write(text, name="in.txt"):
        (path := tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


def read_field(file, text, kind, delimiter="|", **options):
    path = file(f"id{delimiter}v\n1{delimiter}{text}\n")
    return read_all(Csv(path, types={"v": kind}, **options))[0]["v"]


def test_only_the_named_columns_are_read_in_their_order(file):
    source = open_source(Csv(file("a,b,c\n1,x,2.5\n,,\n3,y,4\n"), types={"c": float, "b": str, "a": pa.int8()}))
    table = source.read()
    assert table.schema == source.arrow_schema() == pa.schema({"c": pa.float64(), "b": pa.string(), "a": pa.int8()})
    assert table.to_pydict() == {"c": [2.5, None, 4.0], "b": ["x", "", "y"], "a": [1, None, 3]}
    source.close()


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        (" NULL ", str, " NULL "),
        (" ", int, None),
        (" +12 ", int, 12),
        ("12.0", "int", 12),
        ("-128", "int8", -128),
        ("18446744073709551615", pa.uint64(), 2**64 - 1),
        ("\u22121.5e3", float, -1500.0),
        ("-inf", float, float("-inf")),
        ("Yes", bool, True),
        ("0", bool, False),
        ("0.1", Decimal, Decimal("0.1")),
        ("999.990", "decimal(5, 2)", Decimal("999.99")),
        ("2024-02-29", date, date(2024, 2, 29)),
        ("9:05", time, time(9, 5)),
        ("2024-02-29 10:00:00.25", datetime, datetime(2024, 2, 29, 10, 0, 0, 250000)),
        ("2024-02-29", "datetime", datetime(2024, 2, 29)),
        ("2024-07-01T12:00:00", PARIS, datetime(2024, 7, 1, 10, tzinfo=UTC)),
        ("2024-07-01T12:00:00-0130", PARIS, datetime(2024, 7, 1, 13, 30, tzinfo=UTC)),
        ("2024-07-01 12:00:00", pa.timestamp("ms", "UTC"), datetime(2024, 7, 1, 12, tzinfo=UTC)),
    ],
)
def test_a_field_has_the_value_that_is_written(file, text, kind, value):
    found = read_field(file, text, kind)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("NULL", float, "is not a number; correct it"),
        ("0x1F", int, "is not a number"),
        ("1.5", int, "is not a whole number"),
        ("1.23457E+11", int, "is not a whole number"),
        ("1.000", int, 'thousands="." if it means 1000'),
        ("128", "int8", "does not fit the type int8"),
        ("-1", "uint8", "does not fit"),
        ("1e999", float, "does not fit"),
        ("1e39", "float32", "does not fit"),
        ("1,5", float, 'pass decimal="," if it means 1.5'),
        ("1.005", "decimal(5, 2)", "more digits or places"),
        ("1000", "decimal(5, 2)", "more digits or places"),
        ("2", bool, "is not true, false"),
        ("01/02/2024", date, "is not a date such as"),
        ("2023-02-29T00:00:00", datetime, "is not a date and time"),
        ("2024-01-01T00:00:00Z", datetime, "'timestamp[us, tz=UTC]'"),
        ("2024-01-01T00:00:00.5", "timestamp[s]", "a finer unit"),
        ("2300-01-01T00:00:00", "timestamp[ns]", "a coarser unit"),
        ("2024-10-27T02:30:00", PARIS, "skip or repeat"),
        ("2024-03-31T02:30:00", PARIS, "skip or repeat"),
    ],
)
def test_a_bad_field_is_named_with_its_place_and_a_remedy(file, text, kind, message):
    with pytest.raises(InputError) as raised:
        read_field(file, text, kind)
    assert f"in.txt:2: the column 'v' has {text!r}, " in str(raised.value)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "options", "value"),
    [
        ("1,5", {}, 1.5),
        ("1.5", {}, 1.5),
        ("0,125", {}, 0.125),
        ("1.234,5", {}, 1234.5),
        ("1,234", {"decimal": ","}, 1.234),
        ("1,234", {"thousands": ","}, 1234),
        ("1.234", {"decimal": "."}, 1.234),
        ("1.234", {"thousands": "."}, 1234),
        ("1 234,5", {"decimal": ",", "thousands": "space"}, 1234.5),
    ],
)
def test_numbers_between_semicolons(file, text, options, value):
    assert read_field(file, text, float, ";", **options) == value


@pytest.mark.parametrize("text", ["1,234", "1.234"])
def test_a_mark_that_may_separate_thousands_is_not_guessed(file, text):
    with pytest.raises(InputError, match=r"if it means 1\.234, or .*thousands=.* if it means 1234"):
        read_field(file, text, float, ";")


def test_one_bad_row_leaves_the_rest_of_its_block_to_arrow(file):
    lines = [f"s{n},{n}" for n in range(60_000)]
    lines[20_000], lines[40_000] = "s,many", "short"
    path, context = file("name,n\n" + "\n".join(lines)), FakeContext(on_error="skip")
    with patch.object(TypedCsv, "of_rows", autospec=True, side_effect=TypedCsv.of_rows) as of_rows:
        rows = read_all(Csv(path, types={"n": int}), context)
    assert [row["n"] for row in rows] == [n for n in range(60_000) if n not in (20_000, 40_000)]
    assert [(record, message.split(":")[1]) for record, message in context.bad] == [
        ({"name": "s", "n": "many"}, "20002"),
        ("short", "40002"),
    ]
    assert sum(len(call.args[1]) for call in of_rows.call_args_list) < 10_000


def test_each_file_of_a_glob_has_its_own_layout(file, tmp_path):
    file("a,b\n1.5,x\n", "1.csv")
    file(gzip.compress('Report\n\nb;a\r\n"y\nz";2,5\r\n;\r\n'.encode("utf-16")), "2.csv")
    source = open_source(Csv(tmp_path / "*.csv", types={"a": float, "b": str}))
    assert source.read().to_pydict() == {"a": [1.5, 2.5], "b": ["x", "y\nz"]}
    assert [count for _, count in source.split_report().runs] == [1, 1]


@pytest.mark.parametrize(
    ("connector", "first", "more"), [(Csv, "n,m\n1,0\n", "2,0\n"), (Jsonl, '{"n":1}\n', '{"n":2}\n')]
)
def test_a_followed_file_resumes(file, connector, first, more):
    readable = connector(file(first), types={"n": int}, follow=True)
    source = open_source(readable)
    assert rows_in(read_some(source)) == [{"n": 1}]
    position = source.position()
    source.close()
    with open(readable.path, "a") as log:
        log.write(more)
    source = open_source(readable, position=position)
    assert rows_in(read_some(source)) == [{"n": 2}]
    source.close()


@pytest.mark.parametrize(("connector", "text"), [(Csv, "id,value\n1,2\n"), (Jsonl, '{"id": 1, "value": 2}\n')])
def test_a_file_may_lack_only_an_optional_column(file, connector, text):
    with pytest.raises(InputError, match=r"in.txt has no column 'valeu'; did you mean 'value'\?"):
        read_all(connector(file(text), types={"id": int, "valeu": int}), FakeContext(on_error="skip"))
    for optional in (int | None, "int | None"):
        assert read_all(connector(file(text), types={"id": int, "more": optional})) == [{"id": 1, "more": None}]
    assert read_all(connector(file(""), types={"id": int})) == []


def test_a_header_may_have_another_case_if_that_leaves_no_doubt(file):
    assert read_all(Csv(file("ID,n,N\n" + "1,2,3\n" * 9000), types={"id": int, "N": int})) == [{"id": 1, "N": 3}] * 9000
    with pytest.raises(InputError, match="has no column 'id'"):
        read_all(Csv(file("ID,Id\n1,2\n"), types={"id": int}))


def test_a_followed_file_that_lacks_a_key_gets_a_warning(file, caplog):
    source = open_source(Jsonl(file('{"id": 1}\n'), types={"id": int, "late": int}, follow=True))
    with caplog.at_level(logging.WARNING, "iceflow"):
        assert rows_in(read_some(source)) == [{"id": 1, "late": None}]
    source.close()
    assert "has no column 'late'" in caplog.text


@pytest.mark.parametrize("text", [b"\\udc00", b"\xff"], ids=["half a character", "a byte that is no UTF-8"])
def test_invalid_text_amid_many_clean_json_lines_is_rejected(file, text):
    good, context = b'{"s": "a"}\n' * 9000, FakeContext(on_error="skip")
    rows = read_all(Jsonl(file(good + b'{"s": "%s"}\n' % text + good), types={"s": str}), context)
    assert rows == [{"s": "a"}] * 18_000
    assert ["in.txt:9001: " in error for _, error in context.bad] == [True]


def test_json_values_take_the_types_of_their_columns(file):
    path = file(
        '{"d": 0.1234567890123456789, "n": "7", "t": "2024-02-29", "x": [1]}\n\n{"b": true, "n": null, "t": ""}'
    )
    assert read_all(Jsonl(path, types={"d": "decimal(20, 19)", "n": int, "t": date, "b": bool})) == [
        {"d": Decimal("0.1234567890123456789"), "n": 7, "t": date(2024, 2, 29), "b": None},
        {"d": None, "n": None, "t": None, "b": True},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[1]", "the line is not a JSON object"),
        ('{"s": 5}', "the column 's' has 5, which is not a string"),
        ('{"s": "\\udc00"}', "which is not valid Unicode"),
        ('{"n": [1]}', "the column 'n' has an array"),
        ('{"n": 1.5}', "which is not a whole number"),
        ('{"n": true}', "which is not a number"),
        ('{"n": 1}{"n": 2}', "broken JSON"),
    ],
)
def test_a_bad_json_line_is_rejected(file, line, message):
    good, context = '{"n": 1, "s": "a"}', FakeContext(on_error="skip")
    rows = read_all(Jsonl(file(f"{good}\n{line}\n{good}\n"), types={"n": int, "s": str}), context)
    assert rows == [{"n": 1, "s": "a"}] * 2
    ((record, error),) = context.bad
    assert record == line
    assert "in.txt:2: " in error
    assert message in error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Csv("a", types=["a"]), "maps the names of columns to types"),
        (lambda: Jsonl("a", types={}), "maps the names of columns to types"),
        (lambda: Csv("a", types={"v": "flaot"}), "'v' cannot be read as 'flaot'"),
        (lambda: Csv("a", types={"v": list}), "'v' cannot be read as 'list'"),
        (lambda: Csv("a", types={"v": "timestamp[s, tz=Paris]"}), "no time zone 'Paris'"),
        (lambda: Csv("a", types={"v": int}, header=False), "list them all in `columns`"),
        (lambda: Csv("a", decimal=","), "name their columns in `types`"),
        (lambda: Csv("a", types={"v": int}).as_sink(), "`types` is for reading"),
        (lambda: Jsonl("a", types={"v": int}).as_sink(), "`types` is for reading"),
    ],
)
def test_wrong_arguments_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_run_resumes_only_with_the_same_types_and_notation(file):
    path = file("a,b\n1,2\n")
    ways = [{}, {"types": {"a": int}}, {"types": {"a": float}}, {"types": {"a": float}, "decimal": ","}]
    for first in ways:
        position = open_source(Csv(path, **first)).position()
        assert ("types" in repr(position)) == bool(first)
        for second in ways:
            if first is second:
                assert len(read_all(Csv(path, **second), position=position)) == 1
            else:
                with pytest.raises(InputError, match=r"cannot resume with (types|decimal)="):
                    open_source(Csv(path, **second), position=position)


def test_a_config_names_types_and_reads_a_pipe(file):
    config = file(
        "app: typed\n"
        "actors:\n"
        "  rows: {run: 'iceflow.io:Csv', with: {path: '-', types: {v: float, day: date}, decimal: ','}}\n"
        "  out: {run: 'iceflow.io:Jsonl', with: {path: '-'}, from: rows}\n",
        "typed.yaml",
    )
    command = [sys.executable, "-m", "iceflow", "run", config]
    done = subprocess.run(command, input="day;v\n2024-02-29;1,250\n", capture_output=True, text=True, timeout=60)
    assert done.stdout.replace(" ", "") == '{"v":1.25,"day":"2024-02-29"}\n', done.stderr
