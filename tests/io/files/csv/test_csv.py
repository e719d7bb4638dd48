import csv
import enum
import gzip
import io
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.io import Csv
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import (
    TAG,
    FakeContext,
    blocks_of,
    open_sink,
    open_source,
    read_all,
    read_some,
    read_with_a_crash_after_every_commit,
    write_all,
)

CLEAN = 'name,city,n\nZoë,"Köln, am\nRhein",1\n"Li ""Wei""",北京,\n'
ROWS = [{"name": "Zoë", "city": "Köln, am\nRhein", "n": "1"}, {"name": 'Li "Wei"', "city": "北京", "n": ""}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("csv") / "in.csv"


def read(file, data, context=None, **options):
    file.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_all(Csv(file, **options), context)


def written(delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


def with_ends(text, end):
    """Spreadsheets keep LF for the line break within a cell."""
    return text.replace("\n", end).replace(f"am{end}", "am\n")


SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "excel-unicode-text": with_ends(written("\t"), "\r\n").encode("utf-16"),
    "utf-16-be-gzip": gzip.compress(("\ufeff" + CLEAN).encode("utf-16-be")),
    "crlf": with_ends(CLEAN, "\r\n"),
    "cr": with_ends(CLEAN, "\r"),
    "no-final-newline": CLEAN[:-1],
    "empty-rows": "\n,,\n" + CLEAN.replace(",n\n", ",n\n\n  \n") + ",,,,\n,,\n\n,,\n",
    "semicolons": written(";"),
    "bars": written("|"),
    "all-quoted": written(";", quoting=csv.QUOTE_ALL),
    "sep-line": "sep=:\n" + written(":"),
    "title": "Visitors\nMarch\n\n" + written(";"),
    "title-with-comma": "Visitors, March\n" + written(";"),
    "title-with-its-delimiter": "Visitors, March\n\n" + CLEAN,
    "joined-files": CLEAN.replace(",1\n", ",1\nname,city,n\n") + "\ufeffname,city,n\n",
    "padded-title": '"Visitors, March",,\n,,\n' + CLEAN,
    "trailing-delimiters": 'name,city,n,,\nZoë,"Köln, am\nRhein",1,,\n"Li ""Wei""",北京,,,\n',
    "spaces": 'name, city, n\nZoë, "Köln, am\nRhein", 1\n"Li ""Wei""", 北京, \n',
}


@pytest.mark.parametrize("size", [1, 2**20])
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(file, how, size):
    with blocks_of(size):
        assert read(file, SAVED[how]) == ROWS


@pytest.mark.parametrize(
    ("text", "options", "records"),
    [
        ("", {}, []),
        ("a,b\n", {}, []),
        ("Title\n\na,b", {}, []),
        ("# exported today\na,b\nx,y\n", {}, [{"a": "x", "b": "y"}]),
        ("city,2024,2025\nx,4,5\n", {}, [{"city": "x", "2024": "4", "2025": "5"}]),
        ('a,b\r\n1,"x\r\ny\rz\n"\r\n', {}, [{"a": "1", "b": "x\r\ny\rz\n"}]),
        ("name\nAda\n\nBo\n", {}, [{"name": "Ada"}, {"name": "Bo"}]),
        ("a,b\nx,\ny,\n", {}, [{"a": "x", "b": ""}, {"a": "y", "b": ""}]),
        (",v\n0,x\n", {}, [{"": "0", "v": "x"}]),
        ("a;b, c;d\n1;2;3\n", {}, [{"a": "1", "b, c": "2", "d": "3"}]),
        ('a,b\n5" disk,x\n', {}, [{"a": '5" disk', "b": "x"}]),
        ("1,\n3,4\n", {"header": False}, [("1", ""), ("3", "4")]),
        ("1;2\n", {"header": False, "columns": ["a", "b"]}, [{"a": "1", "b": "2"}]),
        ("a,b\n1,2\n", {"columns": ["a", "c"]}, [{"a": "1", "c": "2"}]),
        ("a,b\n1\t2\n", {"delimiter": "\\t", "skip": 1, "header": False}, [("1", "2")]),
    ],
)
def test_small_and_odd_tables(file, text, options, records):
    assert read(file, text, **options) == records


@pytest.mark.parametrize(
    ("title", "header", "row"),
    [
        ("", "item,mean,25%,50%", "a,1.5,1,2"),
        ("", "id,count,2024", "1,20,5"),
        ("", "region,0-14,15-64,65+", "north,1,2,3"),
        ("", "country,1/22/20,1/23/20", "Peru,0,3"),
        ("", ",0,1", "0,0.5,0.25"),
        ("Staff,,\n", "name,city,job", "Ada,Rome,cook"),
    ],
)
def test_a_header_that_cannot_be_data_is_read_without_options(file, title, header, row):
    assert read(file, f"{title}{header}\n{row}\n") == [dict(zip(header.split(","), row.split(","), strict=True))]


@pytest.mark.parametrize("name", ["tags", "kind;size"])
def test_one_column_with_other_delimiters_in_it_is_read_back(file, name):
    records = [{name: value} for value in ("a;b", "c|d", "plain", "e\tf", "g\rh")]
    write_all(Csv(file), records)
    assert read_all(Csv(file)) == records


AMBIGUOUS = [  # a file, what is said of it, the options that settle it, and the values of its last record then
    (b"a,b\n1,caf\xe9\n", ":2: the byte 0xe9 .*encoding=", {"encoding": "cp1252"}, ["1", "café"]),
    (b"\xe9,b\n1,2\n", ":1: the byte 0xe9 .*encoding=", {"encoding": "cp1252"}, ["1", "2"]),
    ('a,b\n"1\n",2\n3\n', ":4: the row has 1 field where the header has 2.*fill=", {"fill": "-"}, ["3", "-"]),
    ("Sales,2026\na,b,c\n1,2,3\n", ":1: '2026' looks .*skip=1 if it is a title", {"skip": 1}, ["1", "2", "3"]),
    ("Sales,all\na,b,c\n1,2,3\n", ":2: the row has 3 fields .*skip=", {"skip": 1}, ["1", "2", "3"]),
    ("Sales, March\na,b\n1,2\n", ":1: this line looks like a title.*skip=1", {"skip": 1}, ["1", "2"]),
    ("Staff\nname,city\nAda,Rome\n", ":1: this line looks like a title.*skip=1", {"skip": 1}, ["Ada", "Rome"]),
    ("to\nRome, Italy\nOslo, 0150\n", ":1: .*skip=0.*delimiter=", {"skip": 0, "delimiter": ";"}, ["Oslo, 0150"]),
    ("Staff\n\nname\nAda\n", ":1: this line may be a title.*skip=0", {"skip": 2}, ["Ada"]),
    ('Our staff\n""\nname\nAda\n', ":1: this line may be a title", {"skip": 2}, ["Ada"]),
    ("# exported today\nname\nAda\n", ":1: this line may be a title", {"skip": 1}, ["Ada"]),
    ("1,2.5\n3,4\n", ":1: '1' looks .*header=False.*skip=0", {"skip": 0}, ["3", "4"]),
    ("ann,2026-01-31\nbob,\n", ":1: '2026-01-31' looks", {"header": False, "columns": ["a", "b"]}, ["bob", ""]),
    ("ann,1987,1990\nbob,1980,1999\n", ":1: '1987' looks", {"skip": 0}, ["bob", "1980", "1999"]),
    ("ann,NA,NA,3\nbob,1,2,4\n", ":1: '3' looks", {"skip": 0, "columns": list("abcd")}, ["bob", "1", "2", "4"]),
    ("ann,<5,nan,inf,3\nbob,1,2,3,4\n", ":1: '3' looks", {"skip": 0}, ["bob", "1", "2", "3", "4"]),
    ("name,\nann,x\nbob,y\n", ":1: this line looks like a title", {"skip": 0, "columns": ["a", "b"]}, ["bob", "y"]),
    ("\na,a\n1,2\n", ":2: several columns are named 'a'.*columns=", {"columns": ["a", "b"]}, ["1", "2"]),
    ('a,b\n1,"2\n3,4\n', ":2: a quote is opened and never closed.*quote=None", {"quote": None}, ["3", "4"]),
    ('a,b\n1,"2\n3,"4"\n', ":2: .* not closed before the next one, in line 3", {"quote": None}, ["3", '"4"']),
    ('a,b\n"1"x,2\n', ":2: a closing quote is followed by", {"quote": None}, ['"1"x', "2"]),
    ('"a,b\n1,2\n', ":1: .*quote=None", {"quote": None}, ["1", "2"]),
    ("a;b,c\n1;2,5\n", ":1: .* by ',' or by ';'.*delimiter=';'", {"delimiter": ";"}, ["1", "2,5"]),
    ("price\n1,5\n2,5\n", ":1: this line looks like a title.*skip=0", {"skip": 0, "delimiter": ";"}, ["2,5"]),
    ("url\nx;y\nz\n", ":1: this line looks like a title.*skip=1 .*skip=0", {"skip": 0}, ["z"]),
]


@pytest.mark.parametrize(("data", "message", "options", "last"), AMBIGUOUS)
def test_what_is_ambiguous_is_reported_with_line_cause_and_option(file, data, message, options, last):
    with pytest.raises(InputError, match=f"in.csv{message}"):
        read(file, data)
    assert list(read(file, data, **options)[-1].values()) == last


@pytest.mark.parametrize("size", [1, 7, 2**20])
@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("a,b\n,\n1,2\n,\n\n,\n3,4\n,\n,\n", {}, [("", ""), ("1", "2"), ("", ""), ("", ""), ("3", "4")]),
        ('a\tb\n1\t2\n\t\n""\t""\n', {}, [("1", "2"), ("", ""), ("", "")]),
        ('a\n""\nx\n\n" "\n""\n', {}, [("",), ("x",), (" ",), ("",)]),
        ('"",""\n1,2\n', {"header": False, "columns": ["a", "b"]}, [("", ""), ("1", "2")]),
        ("a,b\n1,2\n,\n,\na,b\n3,4\n", {}, [("1", "2"), ("3", "4")]),
    ],
)
def test_empty_values_are_rows_and_only_the_padding_after_a_table_is_not(file, text, options, rows, size):
    with blocks_of(size):
        assert [tuple(row.values()) for row in read(file, text, **options)] == rows


@pytest.mark.parametrize("size", [1, 2**20])
@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("a ,b\nx,1\na ,b\n", ["x", "1"]),
        ("a,b\nx,y\n\ufeffa,b\n", ["x", "y"]),
        ('"a","b"\nx,y\n\ufeff"a","b"\n', ["x", "y"]),
        ("a\nx\n\ufeffa\n", ["x"]),
        ("a,b\nx,y\n\ufeffv,w\n", ["v", "w"]),
        ('a,b\nx,y\n"a","b"\n', ["a", "b"]),
    ],
)
def test_a_repeated_header_is_passed_over_only_where_it_cannot_be_data(file, text, last, size):
    with blocks_of(size):
        assert list(read(file, text)[-1].values()) == last


@pytest.mark.parametrize("size", [1, 2**20])
@pytest.mark.parametrize("text", ["a,b\n1,2\nb,a\n4,3\n", "a,b\n1,2\n\ufeffa,c\n4,3\n"])
def test_a_joined_table_with_other_columns_fails_the_flow_whatever_on_error_is(file, text, size):
    with blocks_of(size), pytest.raises(InputError, match=r"in.csv:3: .*header of another table.*glob"):
        read(file, text, FakeContext(on_error="skip"))


@pytest.mark.parametrize("field", ["x", '"x"'])
def test_a_row_of_millions_of_fields_is_rejected_without_making_them(file, field, monkeypatch):
    monkeypatch.setattr("iceflow.io.files.csv.reading._MOST_SURPLUS_FIELDS", 1000)
    context, long = FakeContext(on_error="skip"), "y," * 2000
    assert read(file, f'a,b\n1,2\n{f"{field}," * 2000}\n3,"{long}"\n', context)[1] == {"a": "3", "b": long}
    assert "in.csv:3: the row has millions of fields" in context.bad[0][1]


@pytest.mark.parametrize("types", [None, {"a": str, "b": str}])
@pytest.mark.parametrize("on_error", ["skip", "divert"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_rest_of_such_a_row_is_kept_only_to_divert_it(file, monkeypatch, types, on_error, end):
    monkeypatch.setattr("iceflow.io.files.csv.reading._MOST_SURPLUS_FIELDS", 100)
    monkeypatch.setattr("iceflow.io.files.decoding.text._LONG_LINE_BYTES", 150)
    monkeypatch.setattr("iceflow.io.files.typed.blocks.PIECE_BYTES", 10)
    context, wide = FakeContext(on_error=on_error), "é," * 2000
    lines = ["a,b", "1,2", wide, "3,4", '5,"', wide, '"', "6", "7,8", wide]
    file.write_bytes(end.join(lines).encode())
    with blocks_of(101):
        rows = read_with_a_crash_after_every_commit(Csv(file, types=types), context)
    assert [tuple(row.values()) for row in rows] == [("1", "2"), ("3", "4"), ("5", end + wide + end), ("7", "8")]
    assert [message.split(":")[1] for _, message in context.bad] == ["3", "8", "10"]
    assert context.bad[0][0] == wide if on_error == "divert" else len(context.bad[0][0]) < 600


@pytest.mark.parametrize(("columns", "message"), [(["b", "a"], "does not reorder"), (["a"], "one name for each")])
def test_columns_cannot_be_mistaken_for_a_selection(file, columns, message):
    with pytest.raises(InputError, match=message):
        read(file, "a,b\n1,2\n", columns=columns)


def test_bad_rows_are_rejected_alone_and_with_their_text(file):
    context = FakeContext(on_error="skip")
    data = b'a,b\n1,"stray\n2,x\n"3\n",x,y\n"4\n\xff",x\n5,"x"\n6,"open\n7,x'
    assert [row["a"] for row in read(file, data, context)] == ["2", "5", "7"]
    assert [(text, error.split(":")[1]) for text, error in context.bad] == [
        ('1,"stray', "2"),
        ('"3\n",x,y', "4"),
        ('"4\n\\xff",x', "7"),
        ('6,"open', "9"),
    ]
    assert all('on_error="skip"' in error for _, error in context.bad)


def test_huge_fields_arrive_whole(file):
    fields = ["x" * 5_000_000, ('say ""' + "y" * 500 + "\n") * 10_000]
    (row,) = read(file, f'a,b\n{fields[0]},"{fields[1]}"\n')
    assert row == {"a": fields[0], "b": fields[1].replace('""', '"')}


def test_an_open_quote_cannot_fill_the_memory(file, monkeypatch):
    monkeypatch.setattr("iceflow.io.files.csv.reading.MAX_LINE_BYTES", 1000)
    with blocks_of(100), pytest.raises(InputError, match=r"in.csv:2: a quote is still open after 1000 bytes"):
        read(file, 'a,b\n1,"\n' + "2,3\n" * 1000)


def test_a_long_field_is_read_and_the_csv_module_keeps_its_own_limit(file):
    field = "x" * 200_000
    assert read(file, f"a,b\n1,{field}\n") == [{"a": "1", "b": field}]
    with pytest.raises(csv.Error, match="field limit"):
        next(csv.reader([field]))


def test_each_file_of_a_glob_has_its_own_header_and_delimiter(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2")
    (tmp_path / "2.csv").write_text("b;a\n4;3")
    assert read_all(Csv(tmp_path / "*.csv")) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]


FIELDS = st.text('a ,;"\r\n\0é', max_size=5)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(FIELDS, FIELDS).filter(any), max_size=5), st.integers(1, 30))
def test_what_is_written_is_read_back_by_us_and_by_others(file, rows, size):
    write_all(Csv(file, columns=["x", "y"], formulas="keep"), rows)
    with file.open(newline="") as opened:
        assert list(map(tuple, csv.reader(opened))) == [("x", "y"), *rows]
    with blocks_of(size):
        assert read_all(Csv(file)) == [{"x": x, "y": y} for x, y in rows]


@dataclass
class Point:
    x: int
    y: int


@pytest.mark.parametrize(
    ("options", "records", "text"),
    [
        (
            {},
            [{"x": 1, "y": None}, {"y": 2.5, "x": 3}, {"y": 4}, Point(5, 6), [7, 8]],
            "x,y\n1,\n3,2.5\n,4\n5,6\n7,8\n",
        ),
        ({}, [(1, "a,b"), [2]], '1,"a,b"\n2\n'),
        ({"header": False, "delimiter": ";"}, [Point(1, 2)], "1;2\n"),
        ({"columns": ["y", "x"], "fill": "?"}, [Point(1, 2), {"x": 3}], "y,x\n2,1\n?,3\n"),
        ({"columns": ["y", "x"]}, [], "y,x\n"),
    ],
)
def test_dicts_dataclasses_and_sequences_are_written_as_rows(file, options, records, text):
    write_all(Csv(file, **options), records)
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"x": 1, "z": 2}, "no column 'z'.*columns="),
        ((1, 2, 3), "there are 2 columns"),
        ("text", "a row is a dict"),
        ({"x": (1, 2)}, "not a tuple"),
        ((1, b"x"), "not a bytes"),
    ],
)
def test_what_does_not_fit_the_table_is_refused_or_skipped(file, record, cause):
    records = [Point(1, 2), record, Point(3, 4)]
    with pytest.raises(InputError, match=f'cannot write .* to .*in.csv: .*{cause}.*on_error="skip"'):
        write_all(Csv(file), records)
    write_all(Csv(file), records, context := FakeContext(on_error="skip"))
    assert file.read_text() == "x,y\n1,2\n3,4\n"
    assert [bad for bad, _ in context.bad] == [record]


def test_a_skipped_record_does_not_name_the_columns(file):
    write_all(Csv(file), [{"bad": []}, Point(1, 2)], FakeContext(on_error="skip"))
    assert file.read_text() == "x,y\n1,2\n"


@pytest.mark.parametrize("options", [{}, {"columns": ["x", "y"]}])
def test_standard_output_gets_one_header_across_restarts(capfd, options):
    position = None
    for records in ([], [{"x": 1, "y": 2}], [{"y": 4, "x": 3}]):
        sink = open_sink(Csv("-", **options), position=position)
        sink.write(records, TAG)
        position = sink.flush()
        sink.close()
    assert capfd.readouterr().out == "x,y\n1,2\n3,4\n"


@pytest.mark.parametrize(
    "options",
    [
        {"header": ["a"]},
        {"columns": "ab"},
        {"columns": ["a", "a"]},
        {"delimiter": "::"},
        {"delimiter": '"'},
        {"quote": ""},
        {"skip": -1},
        {"skip": True},
        {"fill": 0},
    ],
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(ConfigError, match=f"`{next(iter(options))}` is"):
        Csv("a", **options)


def test_columns_that_are_enum_members_are_still_the_keys_after_a_restart(file):
    column = enum.StrEnum("Column", ["N"]).N
    file.write_text("1\n")
    table = Csv(file, header=False, columns=[column], delimiter=",", skip=0, follow=True)
    source = open_source(table)
    read_some(source)
    position = source.position()
    source.close()
    with file.open("a") as more:
        more.write("2\n")
    source = open_source(table, None, position)
    [[key]] = read_some(source)
    source.close()
    assert key is column
