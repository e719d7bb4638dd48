"""Text that the `Csv` sink writes stays text in a spreadsheet."""

import csv
from decimal import Decimal
from itertools import product

import numpy as np
import pytest

from iceflow.io import Csv
from iceflow.io.files.csv.formulas import Formulas
from iceflow.model.errors import ConfigError
from tests.io.harness import write_all

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\tx", "\rx", "  =1", "\n=1", "\xa0=1", "-", "-5,=1", "\n-5\n=1", "-inf"]
INERT = ["-5", "+1.5e3", " -.5", "-1,5", "a=b", "2024-01-02", "'=1", "a, -b", -5, -1e-9, float("-inf")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


def rows_in(path, **options):
    with path.open(newline="") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize("delimiter", ",;\t ")
def test_formulas_are_escaped_in_every_column_and_nothing_else_is(path, delimiter):
    for value, before, after in product([*FORMULAS, *INERT], ([], ["x"], [""]), ([], [-1])):
        write_all(Csv(path, delimiter=delimiter, existing="replace"), [[*before, value, *after]])
        written = f"'{value}" if value in FORMULAS else str(value)
        assert rows_in(path, delimiter=delimiter) == [[*before, written, *map(str, after)]]


def test_numbers_of_other_types_are_not_escaped(path):
    write_all(Csv(path), [(Decimal("-Infinity"), np.float32("-inf"), np.int8(-3), np.str_("=1"))])
    assert path.read_text() == "-Infinity,-inf,-3,'=1\n"


def test_quotes_that_a_spreadsheet_would_take_off_hide_no_formula(path):
    write_all(Csv(path, quote=None), [('"=1"', '"a"')])
    assert path.read_text() == """'"=1","a"\n"""


@pytest.mark.parametrize("columns", [None, ["=a", "b"]])
@pytest.mark.parametrize(("first", "lead"), [("escape", "'"), ("keep", "")])
def test_a_header_is_escaped_and_is_recognised_either_way_when_appending(path, first, lead, columns):
    write_all(Csv(path, formulas=first), [{"=a": "@x", "b": 1}])
    write_all(Csv(path, columns=columns, existing="append"), [{"b": 2, "=a": "@y"}])
    assert rows_in(path) == [[f"{lead}=a", "b"], [f"{lead}@x", "1"], ["'@y", "2"]]


def test_ordinary_tables_need_no_look_at_each_field():
    assert not Formulas(",", '"').may_be_in("-5,2024-01-02,a@b.example,-1.5e-09\n-7,x-y,1+1,-2\n")


def test_another_choice_is_refused():
    with pytest.raises(ConfigError, match='"escape" or "keep"'):
        Csv("out.csv", formulas=False)


def test_columns_that_need_quotes_are_refused_without_them(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot do without quotes.*'a,b'.*remove quote=None"):
        Csv(tmp_path / "out.csv", columns=["a,b", "c"], quote=None).as_sink()
