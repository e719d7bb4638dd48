"""Making records of the lines of one CSV file."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from operator import countOf, itemgetter
from typing import Any, NamedTuple

from iceflow.codec.columns.dicts import dict_builder
from iceflow.io.files.csv.layout import CsvLayout, CsvOptions, LayoutDetector, is_number
from iceflow.io.files.csv.rows import BadQuotes, NeedMoreLines, reader_of, rows_of
from iceflow.io.files.decoding.text import MAX_LINE_BYTES, LineReader, RecordReader
from iceflow.io.positions import decode_position
from iceflow.model.errors import InputError

log = logging.getLogger("iceflow")

OPEN_QUOTE_SECONDS = 60.0  # a quote in live input that stays open so long, with rows after it, is a stray one

_QUOTE_REMEDY = "correct the quotes, or pass quote=None if they are plain text"
_MOST_SURPLUS_FIELDS = 2**21  # a row with more is rejected unparsed, since its fields could fill the memory


class _TooWide(Exception):
    """A row has more than `_MOST_SURPLUS_FIELDS` fields too many."""


class CsvState(NamedTuple):
    """The `format_state` of a CSV file."""

    layout: CsvLayout
    pending_empty_rows: int = 0
    has_numbers: bool | None = None


class CsvRecords(RecordReader[Any]):
    """Reads one CSV file.

    A batch of clean rows is parsed in one call. Any other batch is parsed row by row. Lines that do not yet make a
    whole record are kept, and the reader's position is held before them.

    Spreadsheets pad a table with rows of bare delimiters. Such rows are only counted at first, and become records of
    empty values if another row follows them.

    A `format_state` that comes with the very start of a file is inherited from before a truncation. Its layout is used
    if the writer goes on without a new header.
    """

    def __init__(self, reader: LineReader, options: CsvOptions, format_state: Any) -> None:
        super().__init__(reader)
        self.line_numbers: Sequence[int] = ()  # the first line of each record that was last returned
        self._options = options
        self.layout: CsvLayout | None = None
        self._inherited: CsvLayout | None = None
        self._kept: list[str] = []  # the lines that are not yet part of a record, with their line ends
        self._kept_size = 0
        self._first = 0  # the line number of the first kept line
        self._faults: dict[int, str] = {}  # the decoding faults of the kept lines, by line number
        self._bom_lines: set[int] = set()  # the numbers of the kept lines that began with a byte-order mark
        self._wanted = True
        self._pending_empty_rows = 0
        self._has_numbers: bool | None = None  # the first row of data has a number in a column whose name is not one
        self._quote_seen_at: tuple[int, float] | None = None  # the line of an open quote, and when it was first held
        if format_state is not None:
            state = decode_position(format_state, CsvState)
            if state.layout.names == options.columns:  # these may be enum members, which were stored as plain text
                state = state._replace(layout=state.layout._replace(names=options.columns))
            if reader.position.offset or reader.position.handled:
                self._use_layout(state.layout)
                self._pending_empty_rows, self._has_numbers = state.pending_empty_rows, state.has_numbers
            else:
                self._inherited = state.layout

    def read(self, *, wanted: bool) -> list[Any] | None:
        return self.parse(self.reader.advance(self.is_enough), wanted=wanted)

    def parse(self, ready: bool | None, *, wanted: bool) -> list[Any] | None:
        """Return what `read` does, now that the reader's `advance` has returned `ready`."""
        self._wanted, self.line_numbers = wanted, ()
        if ready is None:
            return self._parse_kept(ended=True) if self._kept else None
        if not ready:
            return self._time_out_open_quote() if wanted and self._kept else []
        if (layout := self.layout_of_plain_batch()) and (records := self._parse_clean_batch(layout)) is not None:
            return records
        if self._keep_batch():
            return self._parse_kept(ended=False)
        self._hold()
        return []

    def is_enough(self, start: str) -> bool:
        """A row that is too wide is rejected whatever follows. Its whole text is needed only to divert it."""
        if self.layout is None or self._kept or self.reader.context.on_error == "divert":
            return False
        return self._is_too_wide(start, self.layout)

    def release_held(self) -> list[Any]:
        """Take two rows of one field each for a table of one column, although they might yet turn out to be titles."""
        self.line_numbers = ()
        rows = [line for line in self._kept if not line.isspace()]
        if self.layout is not None or len(rows) <= (self._options.skip or 0) + self._options.header:
            return []
        try:
            self._find_layout(ended=True, only_one_column=True)
        except InputError:  # further lines either resolve the error or raise it again
            return []
        return self._parse_kept(ended=False)

    def format_state(self) -> Any:
        layout = self.layout or self._inherited
        return layout and CsvState(layout, self._pending_empty_rows, self._has_numbers)

    def layout_of_plain_batch(self) -> CsvLayout | None:
        """Return the layout if the reader's batch starts a row below the first one, and its last row has a value.

        Such a batch is clean if each line is empty or is one valid row, and no row resembles the header. Reading a
        clean batch changes nothing in this object, so another parser may do it.
        """
        layout, follows_data = self.layout, self._has_numbers is not None and not self._pending_empty_rows
        if layout is None or self._kept or not follows_data or self.reader.bom_lines:
            return None
        if len(self.reader.data) > _MOST_SURPLUS_FIELDS or not self._ends_with_a_value(layout):
            return None
        return None if layout.width == 1 and any(map(str.isspace, self.reader.decode()[0])) else layout

    def quote_in_batch(self) -> str | None:
        """Return the quote character if the reader's batch has one."""
        quote = self._options.quote
        return quote if quote is not None and quote.encode() in self.reader.data else None

    def has_header_words(self) -> bool:
        """Return False if a quick search shows that the reader's batch does not repeat the header."""
        words = [name.encode() for name in self._names if name.isascii() and name.isidentifier()]
        letters = set(b"".join(words))  # searching for one byte is far quicker than for a word
        data = self.reader.data
        return bool(self._names) and all(letter in data for letter in letters) and all(word in data for word in words)

    def may_start_header(self, first_fields: Iterable[str]) -> bool:
        """Return whether a row that starts with one of these fields may be a repeated header."""
        return not set(self._names).isdisjoint(map(str.strip, first_fields))

    def _parse_clean_batch(self, layout: CsvLayout) -> list[Any] | None:
        """Parse a plain batch in one call, or return None if it is not clean."""
        quote = self.quote_in_batch()
        if not self._wanted and not quote:
            return []
        lines, faults = self.reader.decode()
        if faults:
            return None
        try:
            records = self._build(filter(None, reader_of(lines, layout.delimiter, quote, layout.spaced)))
        except (BadQuotes, ValueError):
            return None
        if quote and len(records) != len(lines):
            return None
        if (
            layout.names
            and self.has_header_words()
            and self.may_start_header(map(itemgetter(layout.names[0]), records))
        ):
            return None
        if not self._wanted:
            return []
        numbers = range(self.reader.first, self.reader.first + len(lines))
        self.line_numbers = numbers if len(records) == len(lines) else list(compress(numbers, lines))
        return records

    def _ends_with_a_value(self, layout: CsvLayout) -> bool:
        last = self.reader.data[-4096:].rstrip(b"\r\n").splitlines()[-1:]
        return any(line.decode(self.reader.encoding, "ignore").replace(layout.delimiter, "").strip() for line in last)

    def _time_out_open_quote(self) -> list[Any]:
        """Reject a row whose quote has stayed open for `OPEN_QUOTE_SECONDS` while whole rows followed it.

        Live input has no end that would show the quote to be unclosed, so it would otherwise hold back all later rows.
        """
        quote, now = self._options.quote, self.reader.context.now()
        if quote is None or (self.layout is None and not "".join(self._kept).count(quote) % 2):
            return []
        self.reader.open_quote = self._first
        if self._quote_seen_at is None or self._quote_seen_at[0] != self._first:
            self._quote_seen_at = (self._first, now)
        if now - self._quote_seen_at[1] <= OPEN_QUOTE_SECONDS or len(self._kept) < 2:
            return []
        if self.layout is None:
            self._find_layout(ended=True)
        elif self._holds_rows(self.layout):
            self._reject(0, 1, f"a quote is not closed, though rows have followed it for a minute; {_QUOTE_REMEDY}")
            self._drop(1)
        else:
            self._quote_seen_at = (self._first, now)
            return []
        return self._parse_kept(ended=False)

    def _holds_rows(self, layout: CsvLayout) -> bool:
        """Return whether most lines inside the open quote are as wide as a row. Other text may be a slow long field."""
        widths = [line.count(layout.delimiter) + 1 for line in self._kept[1:] if not line.isspace()]
        return 2 * widths.count(layout.width) > len(widths)

    def _keep_batch(self) -> bool:
        """Add the batch to the kept lines, and return whether it may complete a record.

        Returning False for a batch that lies within a quoted field avoids parsing a long field again and again.
        """
        lines, faults = self.reader.decode(ends=True)
        in_field = bool(self._kept) and self.layout is not None
        if not self._kept:
            self._first = self.reader.first
        elif self.reader.completes_crlf:
            self._kept[-1] += "\n"
        self._kept += lines
        self._kept_size += len(self.reader.data)
        self._faults |= faults
        self._bom_lines |= self.reader.bom_lines
        if in_field and lines and len(self.reader.data) <= _MOST_SURPLUS_FIELDS:
            try:
                next(self._rows([f"{self._options.quote}{lines[0]}", *lines[1:]]))
            except NeedMoreLines:
                return False
            except BadQuotes:
                pass
        return bool(lines)

    def _parse_kept(self, *, ended: bool) -> list[Any]:
        """Return the records that the kept lines complete, and keep only the remaining lines."""
        if self.layout is None:
            with suppress(NeedMoreLines):
                self._find_layout(ended=ended)
        rows = [] if self.layout is None else self._parse_rows(self.layout, ended)
        self._hold()
        return self._build(rows) if rows and self._wanted else []

    def _find_layout(self, *, ended: bool, only_one_column: bool = False) -> None:
        detector = LayoutDetector(self.reader.name, self._kept, self._options, ended=ended)
        inherited = self._inherited
        found = (inherited, 0) if inherited and detector.continues(inherited) else detector.layout()
        if only_one_column and (found is None or found[0].width > 1):
            return
        if found is None:
            self._drop(len(self._kept))
            return
        layout, start = found
        for number, fault in self._faults.items():
            if (self._options.skip or 0) < number <= start and number not in detector.titles:
                raise self.reader.error_at(number, fault)
        if detector.titles and self._wanted:
            log.info("%s: the table starts below a title, which ends in line %d", self.reader.name, detector.titles[-1])
        self._use_layout(layout)
        self._drop(start)

    def _use_layout(self, layout: CsvLayout) -> None:
        self.layout, self._build = layout, _builder(layout)
        self._names = [] if self._options.repeated_header == "keep" else list(layout.header[: layout.width])
        self._sorted_names = sorted(self._names)

    def _parse_rows(self, layout: CsvLayout, ended: bool) -> list[list[str]]:
        """Return the valid rows among the kept lines, and reject the others.

        If a row has broken quotes, only its first line is rejected, so a stray quote does not swallow the good rows
        below.
        """
        good_rows: list[list[str]] = []
        numbers: list[int] = []
        at, names, plain = 0, set(self._names), not self._faults and not self._bom_lines

        def add(rows: list[list[str]], last: int) -> None:
            good_rows.extend(rows)
            numbers.extend(range(self._first + last + 1 - len(rows), self._first + last + 1))

        def lines_from(start: int) -> Iterator[str]:
            for index in range(start, len(self._kept)):
                line = self._kept[index]
                if len(line) > _MOST_SURPLUS_FIELDS and index == at and self._is_too_wide(line, layout):
                    raise _TooWide
                yield line

        while at < len(self._kept):
            start, rows = at, self._rows(lines_from(at))
            try:
                for row in rows:
                    end = start + rows.line_num
                    follows_data = self._has_numbers is not None and not self._pending_empty_rows
                    usual = plain and follows_data and len(row) == layout.width
                    if usual and (first := row[0].strip()) and first not in names:
                        good_rows.append(row)
                        numbers.append(self._first + at)
                    else:
                        add(self._records_of(row, at, end, layout), at)
                    at = end
            except NeedMoreLines:
                if not ended or at == len(self._kept):
                    break
                fault = f"a quote is opened and never closed; {_QUOTE_REMEDY}"
            except _TooWide:
                fault = _width_fault("millions of fields", layout, is_short=False)
            except BadQuotes:
                closed = self._first + start + rows.line_num - 1
                cause = (
                    f"a closing quote is followed by something other than {layout.delimiter!r}"
                    if closed == self._first + at
                    else f"a quote is opened and not closed before the next one, in line {closed}"
                )
                fault = f"{cause}; {_QUOTE_REMEDY}"
            add(self._empty_rows(layout), at - 1)
            self._reject(at, at + 1, fault)
            at += 1
        self._drop(at)
        self.line_numbers = numbers if self._wanted else ()
        return good_rows

    def _is_too_wide(self, line: str, layout: CsvLayout) -> bool:
        """Return whether a line has millions of fields, without making a string of each."""
        delimiter, quote = re.escape(layout.delimiter), re.escape(self._options.quote or "\n")
        field = f"(?: *(?:{quote}[^{quote}]*+{quote})++|(?! *{quote})[^{delimiter}]*+)"
        return bool(re.match(f"(?:{field}{delimiter}){{{layout.width + _MOST_SURPLUS_FIELDS}}}+", line))

    def _records_of(self, row: list[str], at: int, end: int, layout: CsvLayout) -> list[list[str]]:
        """Return the rows to add for an unusual row: the empty rows that were pending, and the row itself if it is
        data.
        """
        quote = self._options.quote
        if not any(row) or (len(row) == 1 and row[0].isspace()):
            fits = len(row) in (layout.width, len(layout.header)) and bool(row)
            if not fits or not quote or quote not in self._kept[at]:
                self._pending_empty_rows += fits and len(row) > 1
                return []
        empty_rows = self._empty_rows(layout)
        fitted = self._fit(row, at, end, layout)
        if fitted is None:
            return empty_rows
        if self._names and self._is_header(fitted, at, end, layout):
            return []  # the empty rows were padding at the end of the previous table
        if self._has_numbers is None:
            pairs = zip(layout.header, fitted, strict=False)
            self._has_numbers = any(is_number(value) and not is_number(name) for name, value in pairs)
        return [*empty_rows, fitted]

    def _empty_rows(self, layout: CsvLayout) -> list[list[str]]:
        count, self._pending_empty_rows = self._pending_empty_rows, 0
        return [[""] * layout.width] * count

    def _is_header(self, row: list[str], at: int, end: int, layout: CsvLayout) -> bool:
        """Return whether a row is the header of a concatenated file, and so must be left out.

        A row that could just as well be data is rejected, and is left out too.
        """
        fields, follows_bom = [field.strip() for field in row], self._first + at in self._bom_lines
        requoted = self._kept[at][0] == self._options.quote and not layout.header_is_quoted
        if fields != self._names:
            reordered = sorted(fields) == self._sorted_names and (self._has_numbers or not requoted)
            if reordered or (follows_bom and any(f and f in self._names for f in fields)):
                raise self.reader.error_at(
                    self._first + at,
                    "this row looks like the header of another table, with "
                    'other columns; read the files with a glob, or pass repeated_header="keep" if it is data',
                )
            return False
        if follows_bom or self._options.repeated_header == "skip" or (self._has_numbers and not requoted):
            return True
        if requoted and not self._has_numbers:  # the `Csv` sink quotes a row of data that equals its header
            return False
        remedy = 'pass repeated_header="skip" if files were joined, or "keep" if it is data'
        self._reject(at, end, f"the row equals the header; {remedy}")
        return True

    def _fit(self, row: list[str], at: int, end: int, layout: CsvLayout) -> list[str] | None:
        """Return the row filled or trimmed to the table's width, or reject it and return None."""
        for number in range(self._first + at, self._first + end):
            if number in self._faults:
                self._reject(at, end, self._faults[number], number)
                return None
        if len(row) < layout.width and self._options.fill is not None:
            return row + [self._options.fill] * (layout.width - len(row))
        if len(row) >= layout.width and not any(row[layout.width :]):
            return row[: layout.width]
        fields = f"{len(row)} field{'s' * (len(row) > 1)}"
        self._reject(at, end, _width_fault(fields, layout, is_short=len(row) < layout.width))
        return None

    def _rows(self, lines: Iterable[str]) -> Any:
        assert self.layout is not None
        return rows_of(lines, self.layout.delimiter, self._options.quote, self.layout.spaced)

    def _reject(self, at: int, end: int, fault: str, number: int | None = None) -> None:
        if self._wanted:
            self.reader.reject(number or self._first + at, "".join(self._kept[at:end]).rstrip("\r\n"), fault)

    def _drop(self, count: int) -> None:
        if count:
            del self._kept[:count]
            self._first += count
            self._kept_size = sum(map(len, self._kept))
            self.reader.open_quote = None
            self._bom_lines = {number for number in self._bom_lines if number >= self._first}
            self._faults = {number: fault for number, fault in self._faults.items() if number >= self._first}

    def _hold(self) -> None:
        if self._kept_size > MAX_LINE_BYTES:
            raise self.reader.error_at(
                self._first, f"a quote is still open after {MAX_LINE_BYTES} bytes; {_QUOTE_REMEDY}"
            )
        self.reader.hold(len(self._kept))


def _width_fault(fields: str, layout: CsvLayout, *, is_short: bool) -> str:
    model = "the header" if layout.header else "`columns`" if layout.names else "the first row"
    remedy = f"quote fields that hold {layout.delimiter!r}, or pass skip=N if the first N lines are a title"
    if is_short:
        remedy = 'pass fill="" to complete short rows'
    return f"the row has {fields} where {model} has {layout.width}; {remedy}"


def _builder(layout: CsvLayout) -> Callable[[Iterable[list[str]]], list[Any]]:
    """Return a function that makes records of rows, and raises `ValueError` at a row of another width."""

    def tuples(rows: Iterable[list[str]]) -> list[Any]:
        records = list(map(tuple, rows))
        if countOf(map(len, records), layout.width) < len(records):
            raise ValueError
        return records

    return dict_builder(layout.names) if layout.names else tuples
