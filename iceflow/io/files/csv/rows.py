"""Splitting lines into fields. This is the one parser of delimited text, for `Csv` and for the bundled apps."""

import csv
import importlib.util
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from iceflow.io.files.decoding.text import MAX_LINE_BYTES


def _private_csv_module() -> Any:
    """Load a separate copy of `_csv`, so that raising its `field_size_limit` does not affect the user's `csv`."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_LINE_BYTES)
    return parser


_parser = _private_csv_module()
BadQuotes: type[Exception] = _parser.Error


class NeedMoreLines(Exception):
    """The lines that have been read so far end within a row, or are too few for a decision."""


def rows_of(lines: Iterable[str], delimiter: str, quote: str | None, spaced: bool) -> Any:
    """Return a `csv.reader` that raises `NeedMoreLines` at the end of `lines`, even within a quoted field."""
    return reader_of(chain(lines, _need_more_lines()), delimiter, quote, spaced)


def reader_of(lines: Iterable[str], delimiter: str, quote: str | None, spaced: bool) -> Any:
    """Return a strict `csv.reader`. With `spaced`, spaces after a delimiter are not part of the field."""
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    return _parser.reader(
        lines, delimiter=delimiter, quotechar=quote, quoting=quoting, skipinitialspace=spaced, strict=True
    )


def without_empty_end(fields: list[str]) -> list[str]:
    """Return the fields without the empty ones at the end, with which spreadsheets pad their rows."""
    end = len(fields)
    while end and not fields[end - 1]:
        end -= 1
    return fields[:end]


def _need_more_lines() -> Iterator[str]:
    yield from ()
    raise NeedMoreLines
