"""Parsing lines into rows, with the standard library's parser and a limit on fields that is ours alone."""

import csv
import importlib.util
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from iceflow.io.files.decoding.text import MAX_LINE_BYTES


def _own_parser() -> Any:
    """Each copy of the module has its own `field_size_limit`, so the program's `csv` keeps the one that it has."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_LINE_BYTES)
    return parser


_parser = _own_parser()
BadQuotes: type[Exception] = _parser.Error


class Unfinished(Exception):
    """The lines so far do not tell."""


def rows_of(lines: Iterable[str], delimiter: str, quote: str | None, spaced: bool) -> Any:
    """A `csv.reader` that raises `Unfinished` in place of ending."""
    return reader_of(chain(lines, _unfinished()), delimiter, quote, spaced)


def reader_of(lines: Iterable[str], delimiter: str, quote: str | None, spaced: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    return _parser.reader(
        lines, delimiter=delimiter, quotechar=quote, quoting=quoting, skipinitialspace=spaced, strict=True
    )


def _unfinished() -> Iterator[str]:
    yield from ()
    raise Unfinished
