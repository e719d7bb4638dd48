"""Edge, change and number files as people save them give what clean ones give, or a message that settles it."""

import codecs

import pytest
from iceflow.apps.components import Changes
from iceflow.apps.edges import Edges
from iceflow.apps.readers.numbers import Numbers

from iceflow.io.files.decoding import blocks
from iceflow.model.errors import InputError
from tests.io.harness import FakeContext, read_all, read_with_a_crash_after_every_commit

TABLES = {
    Edges: ([["Zürich", "Genève"], ["Genève", "東京"], ["7", "Zürich"]], lambda rows: list(map(tuple, rows))),
    Numbers: ([["1.5", "-2"], ["3e2", "4"], ["5", "0.25"]], lambda rows: [list(map(float, row)) for row in rows]),
    Changes: (
        [["0", "+", "1", "2"], ["0", "+", "-3", "2"], ["4", "-", "1", "2"]],
        lambda rows: [(0, [((1, 2), True)]), (0, [((-3, 2), True)]), (4, [((1, 2), False)])],
    ),
}


def joined(rows, delimiter=" ", end="\n", field="{}"):
    return "".join(delimiter.join(map(field.format, row)) + end for row in rows)


FORMS = {
    "byte-order mark": lambda rows: joined(rows).encode("utf-8-sig"),
    "UTF-16": lambda rows: joined(rows, "\t", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda rows: codecs.BOM_UTF16_BE + joined(rows).encode("utf-16-be"),
    "CR": lambda rows: joined(rows, end="\r"),
    "no final newline": lambda rows: joined(rows).rstrip(),
    "commas": lambda rows: joined(rows, ","),
    "commas and spaces": lambda rows: joined(rows, ", "),
    "semicolons": lambda rows: "sep=;\r\n" + joined(rows, ";", "\r\n"),
    "aligned": lambda rows: joined(rows, field="{:>9}"),
    "empty rows": lambda rows: ";;\n \n" + joined(rows, ";", "\n;\n\t\n\n"),
    "a delimiter at each end of line": lambda rows: joined(rows, ",", ",\n"),
    "quotes": lambda rows: joined(rows, ",", field='"{}"'),
    "quotes and tabs": lambda rows: joined(rows, "\t", field='"{}"'),
    "a comment in another encoding": lambda rows: b"# r\xe9seau\n" + joined(rows).encode(),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="données (1).txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


def plain(records):
    return [row for record in records for row in (record.tolist() if hasattr(record, "tolist") else [record])]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("table", TABLES)
def test_an_everyday_form_gives_the_clean_result(saved, caplog, table, form):
    rows, expected = TABLES[table]
    assert plain(read_all(table(saved(FORMS[form](rows))))) == expected(rows)
    assert not caplog.text


@pytest.mark.parametrize("table", [Numbers, Changes])
def test_a_title_above_numbers_is_left_out_only_when_asked(saved, table):
    rows, expected = TABLES[table]
    path = saved("Survey of 2030;;\n\n" + joined(rows, ";"))
    with pytest.raises(InputError, match=r"txt:1: .*'Survey of 2030.* -p skip=1"):
        read_all(table(path))
    assert plain(read_all(table(path, skip=1))) == expected(rows)


@pytest.mark.parametrize(
    ("table", "content", "message", "option", "expected"),
    [
        (Edges, b"a b\nb \xe9\n", "2: the byte 0xe9 .* -p encoding=cp1252$", {"encoding": "cp1252"}, ("b", "é")),
        (Edges, "a b\n".encode("utf-16-le"), '1: .*encoding="utf-16-le"', {"encoding": "utf-16-le"}, ("a", "b")),
        (Edges, "Roads of Europe\na b\n", "1: .* -p skip=1 if it is a title", {"skip": 1}, ("a", "b")),
        (Edges, "Roads\n\nSource,Target\na,b\n", "1: .* -p skip=1", {"skip": 3}, ("a", "b")),
        (Edges, "My roads\n\nfrom to\na b\n", "1: 'My roads' may be a header.* -p skip=1", {"skip": 3}, ("a", "b")),
        (Edges, "a\tb\nb\tNew York\n", "2: .* -p delimiter=tab", {"delimiter": "tab"}, ("b", "New York")),
        (Edges, "San Jose,a\na,b\n", "1: .* -p delimiter=','", {"delimiter": ","}, ("a", "b")),
        (Edges, "1 2 0,5\n", "1: .* -p delimiter=space", {"delimiter": "space", "weights": "ignore"}, ("1", "2")),
        (
            Edges,
            "1,2,2030-01-31 12:00\n",
            "1: .* -p delimiter=','",
            {"delimiter": ",", "weights": "ignore"},
            ("1", "2"),
        ),
        (Numbers, "Points\nx;y\n1;2\n", "1: column 1 is 'Points'.* -p skip=1", {"skip": 2}, [1, 2]),
        (Numbers, "0,1\n0.5,2.5\n", "1: '0,1' may be a header.* -p skip=1", {"skip": 1}, [0.5, 2.5]),
        (Numbers, "0,1,2,3\n5,6,7,8\n", "1: .* may be a header", {"skip": 1}, [5, 6, 7, 8]),
        (Numbers, "1,5\n2,05\n", "2: a comma .* -p decimal=, ", {"decimal": ","}, [2.05]),
        (Numbers, "9;8\n1.400;7\n", "2: the point in '1.400'.* -p thousands=none", {"thousands": "none"}, [1.4, 7]),
        (Numbers, "1,5 2,5\n", "1: .* -p decimal=, ", {"decimal": ","}, [1.5, 2.5]),
        (Numbers, "1,234.5;2\n", "1: .* -p thousands=, if it means 1234.5", {"thousands": ","}, [1234.5, 2]),
        (Numbers, "1.234,5;2\n", "1: .* -p decimal=, -p thousands=. ", {"decimal": ",", "thousands": "."}, [1234.5, 2]),
        (Numbers, "\u22121\u00a0234.5\n", "1: .* -p thousands=space", {"thousands": "space"}, [-1234.5]),
        (Numbers, "1;2\n1,5;2\n", "2: column 1 is '1,5'.* -p decimal=, ", {"decimal": ","}, [1.5, 2]),
        (Numbers, '"1,5",2\n', "1: column 1 is '1,5'.* -p decimal=, ", {"decimal": ","}, [1.5, 2]),
        (Numbers, "1\n2,5\n", "2: column 1 is '2,5'.* -p decimal=, ", {"decimal": ","}, [2.5]),
        (Numbers, "1,5\n2\n", "2: '2' has 1 col.* -p decimal=, ", {"decimal": ","}, [2]),
        (Changes, "epoch,op,a,b\n3,+,1,2\n", "1: .* -p skip=1 if it is a title or", {"skip": 1}, (3, [((1, 2), True)])),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(saved, table, content, message, option, expected):
    with pytest.raises(InputError, match=rf"données \(1\).txt:{message}"):
        read_all(table(saved(content)))
    assert plain(read_all(table(saved(content), **option)))[-1] == expected


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        (Numbers, "1,2\n#DIV/0!,3\n", "2: column 1 is '#DIV/0!'"),
        (Numbers, "setosa 5.1 3.5\n", "1: column 1 is 'setosa'"),
        (Numbers, "nan\n1\n", "1: column 1 is 'nan'"),
        (lambda path: Numbers(path, decimal=","), "1.234;5\n", "1: column 1 is '1.234'"),
        (Changes, "0 + 1,000\n", "1: a change is"),
        (Edges, "a,b\n,c\n", "2: .* an id that is empty"),
    ],
)
def test_a_damaged_row_is_never_passed_over(saved, source, content, message):
    with pytest.raises(InputError, match=message):
        read_all(source(saved(content)))


def test_ids_between_spaces_may_hold_any_other_character(saved):
    assert read_all(Edges(saved('1,2 3,4\n"a" b;\n, ;\n'))) == [("1,2", "3,4"), ('"a"', "b;"), (",", ";")]


def test_each_file_has_its_own_top_and_delimiter_through_restarts(saved, tmp_path):
    edges = [(f"from {n}", f"{n:0200}") for n in range(3 * blocks.BLOCK_BYTES // 200)]
    saved("title\n" + joined([("from 1", "to 2"), *edges, ("to 2", "a")], ";"), "1.csv")
    saved("title\nx y\n", "2.csv")
    context = FakeContext(tmp_path / "state")
    found = read_with_a_crash_after_every_commit(Edges(str(tmp_path / "*.csv"), skip=1), context)
    assert found == [("from 1", "to 2"), *edges, ("to 2", "a"), ("x", "y")]


@pytest.mark.parametrize(
    ("app", "params", "content", "rows"),
    [
        ("word-count", {"input": "in"}, "é é", "é\t2\n"),
        ("closure", {"edges": "in", "skip": 1, "delimiter": "|"}, "de|à\né 1|2", "é 1\t2\t1\n"),
        ("reach", {"edges": "in", "header": "true", "starts": "é 1,"}, "from;to\nb;é 1", "é 1\té 1\n"),
        (
            "k-means",
            {"points": "in", "centers": "in", "skip": 1, "centers_skip": 2, "decimal": ",", "rounds": 1},
            "é;y\n1,5;2\n2,5;3",
            "2.0\t2.5\n",
        ),
    ],
)
def test_the_options_reach_the_readers_from_the_command_line(shell, saved, app, params, content, rows):
    saved(content.encode("cp1252"), "in")
    assert shell.run(app, params=params | {"encoding": "cp1252"}).finish().out == rows
