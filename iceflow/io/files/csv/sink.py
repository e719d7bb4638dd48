"""`CsvSink`, which writes records as rows of delimited text."""

import csv
import gc
import io
import reprlib
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import IO, TYPE_CHECKING, Any

from iceflow.codec.plain_values import PLAIN_SCALARS, UNWRITABLE, is_frame_type, is_numpy_number, named_fields, to_plain
from iceflow.codec.types.record_classes import encoder_of
from iceflow.io.files.csv.formulas import Formulas
from iceflow.io.files.csv.layout import DELIMITERS, CsvOptions
from iceflow.io.files.csv.rows import reader_of
from iceflow.io.files.decoding.text import Charset
from iceflow.io.files.writing.column_sink import ColumnSink
from iceflow.io.files.writing.output_file import Existing
from iceflow.model.errors import ConfigError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Context

if TYPE_CHECKING:
    import pyarrow as pa

_IN_ORDINARY_FIELDS = ".:+-"  # numbers and times have these, beside letters and digits
_MARK = "NextValue"  # the first field of rows that are formatted only for the sake of their second


@stored_as("CsvSink")
class CsvSink(ColumnSink):
    """Writes each record as a row, and a header at the start of each file.

    The columns are `columns`, or else the names of the first record, and they are stored in the position. They are None
    before the first record, and empty if that record had no names. When the sink appends records with names to a file,
    it uses the columns of that file's header.
    """

    def __init__(self, path: str, charset: Charset, options: CsvOptions, existing: Existing, *, escapes: bool) -> None:
        super().__init__(path, charset, existing)
        self._escapes = escapes
        self._formulas = Formulas(options.delimiter or ",", options.quote)
        self._options = options
        self._columns: tuple[Any, ...] | None = options.columns
        self._declared_columns: tuple[str, ...] = ()  # by a typed source; they are the header of an empty result
        self._first_row: list[str] = []  # the header of the file that the sink appends to
        try:
            self.header()
        except csv.Error:
            raise ConfigError(
                f"the header of {path} cannot do without quotes, since its columns are {reprlib.repr(self._columns)}; "
                f"rename them, or remove quote=None"
            ) from None

    def stored_options(self) -> Mapping[str, object]:
        options = self._options
        layout = {"header": options.header, "columns": options.columns, "delimiter": options.delimiter or ","}
        formulas = "escape" if self._escapes else "keep"
        return {**super().stored_options(), **layout, "quote": options.quote, "formulas": formulas}

    def open(self, context: Context, position: Any) -> None:
        written, self._columns = position or (None, self._options.columns)
        super().open(context, written)
        if (schema := self._journal.input.schema) is not None:
            self._declared_columns = tuple(schema.names)

    def flush(self) -> Any:
        return super().flush(), self._columns

    def header(self) -> str:
        columns = self._declared_columns if self._columns is None else self._columns
        return self._text([self._titles(columns)]) if columns and self._options.header else ""

    def continue_text(self, text: IO[str]) -> None:
        if not self._options.header:
            return
        rows = reader_of(text, self._options.delimiter or ",", self._options.quote, spaced=False)
        self._first_row = [self._bare(name) for name in next(filter(None, rows), [])]
        names = [self._bare(name) for name in self._columns or ()]
        if names and self._first_row and names != self._first_row:
            raise ConfigError(
                f"cannot add to {self.path}: its header is {reprlib.repr(self._first_row)}, and the sink's columns "
                f"are {reprlib.repr(names)}; give the same columns and delimiter, or write to another file"
            )

    def encode(self, records: list[Any]) -> bytes:
        try:
            tables = any(map(is_frame_type, set(map(type, records))))
            given = [row for record in records for row in _rows_in(record)] if tables else records
            if not given:
                return b""
            columns = self._columns_for(given[0]) if self._columns is None else self._columns
            rows: list[Sequence[Any]] = [
                tuple(r.values()) if type(r) is dict and tuple(r) == columns else self._row(r, columns) for r in given
            ]
            if self._columns is None and columns and self._options.header:
                # Fail before the names become the columns, if they cannot be encoded.
                self.encode_text(self._text([columns]))
            data = self.encode_text(self._rows_text(rows, self._titles(columns)))
        except csv.Error:
            raise self.unwritable(records[0], "it cannot do without quotes", "remove quote=None") from None
        except UNWRITABLE as error:
            raise self.unwritable(records[0], error) from None
        self._columns = columns
        return data

    def encode_plain(self, records: list[Any]) -> bytes | None:
        """Without `columns`, how a record is written depends on the first one that the sink gets."""
        if self._options.columns is None or not {tuple, list, dict}.issuperset(map(type, records)):
            return None
        return self.encode(records) if PLAIN_SCALARS.issuperset(map(type, gc.get_referents(*records))) else None

    def write_arrow(self, table: "pa.Table", tag: Tag) -> None:
        first = int(self._columns is None)  # the first record settles the columns, which the code for rows does
        super().write_arrow(table[:first], tag)
        super().write_arrow(table[first:], tag)

    def formats_columns_ahead(self) -> bool:
        return self._options.columns is not None

    def format_columns(self, table: "pa.Table") -> str | None:
        """Leave it to the code for rows wherever a field's quotes may depend on the rest of its row."""
        from iceflow.io.files.writing.column_text import FieldStyle, fields_of, has_row_of_only, lines_of

        columns, names = self._columns or (), set(table.column_names)
        delimiter = self._options.delimiter or ","
        marks = delimiter + (self._options.quote or "")
        if len(columns) < 2 or not names <= set(columns) or any(m.isalnum() or m in _IN_ORDINARY_FIELDS for m in marks):
            return None
        escaped_marks = "".join(f"\\x{{{ord(mark):x}}}" for mark in marks)
        style = FieldStyle(self._spell, rf"^[^\pL\pN]|[\x00-\x1f{escaped_marks}]")
        fill = self._spell([self._options.fill])[0] if len(names) < len(columns) else ""
        fields = [fields_of(table[name], style) if name in names else fill for name in columns]
        if has_row_of_only(fields, self._spell(["", *map(str, columns)])):
            return None
        return lines_of(fields, delimiter, "\n")

    def _spell(self, values: list[Any]) -> list[str]:
        """Return each value as it is written in a row that has other fields too."""
        try:
            text = self._rows_text([(_MARK, value) for value in values], ())
        except csv.Error as error:
            raise ValueError(error) from None
        lines = text.split(_MARK + (self._options.delimiter or ","))[1:]
        if len(lines) != len(values):
            raise ValueError("a value has the mark in it")
        return [line[:-1] for line in lines]

    def _titles(self, columns: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the names of the columns as they are written in the header."""
        return tuple(self._formulas.escape(name, name) for name in columns) if self._escapes else columns

    def _bare(self, name: Any) -> str:
        """Return a column's name without escaping and spaces, for comparison with the header of an existing file."""
        return self._formulas.unescape(str(name)).strip()

    def _rows_text(self, values: list[Sequence[Any]], titles: tuple[Any, ...]) -> str:
        is_plain = PLAIN_SCALARS.issuperset(map(type, chain.from_iterable(values)))
        rows = values if is_plain else [list(map(_field, row)) for row in values]
        text = self._data_text(rows, titles)
        if self._escapes and self._formulas.may_be_in(text):
            escaped = [list(map(self._formulas.escape, *pair)) for pair in zip(rows, values, strict=True)]
            return self._data_text(escaped, titles)
        return text

    def _columns_for(self, record: Any) -> tuple[Any, ...]:
        names = tuple(_named(record) or ())
        by_text = {self._bare(name): name for name in names}
        if len(set(map(str, self._titles(names)))) < len(names):
            raise self.unwritable(record, "two of its keys would be the same column")
        return tuple(by_text.get(name, name) for name in self._first_row) if names and self._first_row else names

    def _row(self, record: Any, columns: tuple[Any, ...]) -> Sequence[Any]:
        named = None if type(record) is tuple else _named(record)
        # A named tuple that shares no name with the columns is written by position.
        if named is not None and not (isinstance(record, tuple) and named.keys().isdisjoint(columns)):
            if extra := [name for name in named if name not in columns]:
                remedy = "write to another file" if self._first_row else "name them all with columns=[...]"
                raise self.unwritable(record, f"there is no column {extra[0]!r}", remedy)
            if columns:
                return [named.get(name, self._options.fill) for name in columns]
        if not isinstance(record, tuple | list) and isinstance(plain := to_plain(record), list):
            record = plain
        if not isinstance(record, tuple | list) or not record:
            raise self.unwritable(record, "a row is a dict, a dataclass, a tuple or a list, with at least one field")
        if columns and len(record) != len(columns):
            raise self.unwritable(record, f"there are {len(columns)} columns")
        return record

    def _data_text(self, rows: list[Any], columns: tuple[Any, ...]) -> str:
        """Format rows of data. A row that would look like a blank line, padding or the header gets quotes."""
        names = sorted(map(str, columns)) if self._options.header else []
        doubtful = {None, "", *names}
        firsts = set(map(itemgetter(0), rows))
        lone_spaces = len(rows[0]) == 1 and any(str(first).isspace() for first in firsts)
        if not self._options.quote or (doubtful.isdisjoint(firsts) and not lone_spaces):
            return self._text(rows)
        parts = []
        for must_quote, run in groupby(rows, lambda row: _looks_like_no_data(row, names)):
            alike = list(run)
            parts.append(self._joined(alike, "\n", quote_all=True) if must_quote else self._text(alike))
        return "".join(parts)

    def _text(self, rows: list[Any]) -> str:
        text = self._joined(rows, "\n")
        if all(len(row) == 1 for row in rows) and self._options.quote and any(mark in text for mark in DELIMITERS):
            # Without quotes, a reader would take a value that has a delimiter for several columns.
            runs = groupby(rows, lambda row: any(mark in str(row[0]) for mark in DELIMITERS + "\r"))
            return "".join(self._joined(list(run), "\n", quote_all=must_quote) for must_quote, run in runs)
        if "\r" in text:  # the csv module quotes a CR only if the line terminator has one
            return "".join(self._joined([row], "\r\n")[:-2] + "\n" for row in rows)
        return text

    def _joined(self, rows: list[Any], end: str, *, quote_all: bool = False) -> str:
        text, delimiter, quote = io.StringIO(newline=""), self._options.delimiter or ",", self._options.quote
        quoting: Any = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
        csv.writer(text, delimiter=delimiter, quotechar=quote, quoting=quoting, lineterminator=end).writerows(rows)
        return text.getvalue()


def _looks_like_no_data(row: Sequence[Any], sorted_names: list[str]) -> bool:
    fields = ["" if field is None else str(field) for field in row]
    return not any(fields) or (len(fields) == 1 and fields[0].isspace()) or sorted(fields) == sorted_names


def _rows_in(record: Any) -> list[Any]:
    return list(to_plain(record)) if is_frame_type(type(record)) else [record]


def _named(record: Any) -> dict[Any, Any] | None:
    """Return the record's fields by name, or None if they have no names."""
    if isinstance(record, dict):
        return record
    if type(record) in (tuple, list):
        return None
    if encoder_of(type(record)) is None and (fields := named_fields(record)) is not None:
        return dict(fields)
    plain = to_plain(record)
    return plain if isinstance(plain, dict) else None


def _field(value: Any) -> Any:
    if is_numpy_number(value):
        return str(value)
    plain = to_plain(value)
    if isinstance(plain, list | dict | set | frozenset | bytes):
        raise TypeError(f"a field holds one value, not a {type(value).__name__}")
    return plain
