"""Rows that only an option, or the sink's quotes, tell from a header or from padding."""

from pathlib import Path

import pytest

from iceflow.io import Csv
from iceflow.model.errors import InputError
from tests.io.harness import blocks_of, open_source, read_all, read_some, write_all


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "rows",
    [[("", ""), ("x", ""), ("", "")], [("x", "y"), ("a", "b"), ("b", "a")], [("",), (" ",), ("a",), ("x",), ("",)]],
)
def test_every_row_that_is_written_is_read_back(rows, header):
    columns = ["a", "b"][: len(rows[0])]
    write_all(Csv("out.csv", columns=columns, header=header), rows)
    assert [tuple(row.values()) for row in read_all(Csv("out.csv", columns=columns, header=header))] == rows


@pytest.mark.parametrize("text", ["from,to\nx,y\nfrom,to\n", "word\nx\nword\n"])
def test_a_row_of_text_that_equals_the_header_needs_an_option(text):
    Path("in.csv").write_text(text)
    with pytest.raises(InputError, match=r"in.csv:3: the row equals the header; pass repeated_header="):
        read_all(Csv("in.csv"))
    assert [len(read_all(Csv("in.csv", repeated_header=option))) for option in ("skip", "keep")] == [1, 2]


def test_a_run_resumes_with_a_fill_but_not_with_another_layout():
    Path("in.csv").write_text("a,b\n1,2\n3\n")
    with blocks_of(1):
        source = open_source(Csv("in.csv"))
        read_some(source)
        position = source.position()
        source.close()
    assert read_all(Csv("in.csv", fill="-"), position=position) == [{"a": "3", "b": "-"}]
    for options in ({"header": False}, {"delimiter": ";"}, {"columns": ["x", "y"]}, {"skip": 1}):
        with pytest.raises(InputError, match=f"cannot resume with {next(iter(options))}="):
            read_all(Csv("in.csv", **options), position=position)
