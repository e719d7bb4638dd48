"""The rows of one CSV file."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from operator import itemgetter
from typing import Any

from iceflow.io.files.csv.layout import CsvOptions, Layout, Top, is_number
from iceflow.io.files.csv.rows import BadQuotes, Unfinished, reader_of, rows_of
from iceflow.io.files.decoding.text import MAX_LINE_BYTES, LineReader
from iceflow.model.errors import InputError

log = logging.getLogger("iceflow")

OPEN_QUOTE_SECONDS = 60.0  # how long live input may have whole rows inside a quote before that is called a stray one

_QUOTE_REMEDY = "correct the quotes, or pass quote=None if they are plain text"
_MOST_SURPLUS_FIELDS = 2**21  # a row with more is rejected unparsed, since its fields could fill the memory


class _TooWide(Exception):
    pass


class CsvRecords:
    """The `Records` of a CSV file. Its notes are the `Layout`, and what the rows so far have shown.

    Lines that are not yet part of a record are kept, and the reader's mark is held before them. Notes that come with
    the very start of a file are those of the file that was truncated to make it, whose writer may send no header.

    Spreadsheets pad a table with rows of bare delimiters. So those are only counted, and become records of empty
    values once another row follows them.
    """

    def __init__(self, reader: LineReader, options: CsvOptions, notes: Any) -> None:
        self.reader = reader
        self.line_numbers: Sequence[int] = ()  # where each of the records that were given last begins
        self._options = options
        self._layout: Layout | None = None
        self._inherited: Layout | None = None
        self._kept: list[str] = []  # with their ends
        self._kept_size = 0
        self._first = 0  # the number of the first of them
        self._faults: dict[int, str] = {}  # of those that did not decode
        self._joints: set[int] = set()  # those that began with a byte-order mark
        self._wanted = True
        self._bare_rows = 0
        self._has_numbers: bool | None = None  # whether the first row of data has one under a name that is none
        self._quote_seen_at: tuple[int, float] | None = None  # the line of an open quote, and when it was first held
        if notes is not None:
            layout = Layout(*notes[: len(Layout._fields)])
            if len(notes) == len(layout):  # from release 0.1.0, whose last field meant something else
                layout, notes = layout._replace(header_is_quoted=False), (*notes, 0, None)
            if reader.mark.offset or reader.mark.passed:
                self._adopt(layout)
                self._bare_rows, self._has_numbers = notes[len(layout) :]
            else:
                self._inherited = layout

    def read(self, *, wanted: bool) -> list[Any] | None:
        self._wanted, self.line_numbers = wanted, ()
        ready = self.reader.advance()
        if ready is None:
            return self._go_through(ended=True) if self._kept else None
        if not ready:
            return self._pass_stray_quote() if wanted and self._kept else []
        if self._layout is not None and not self._kept and (records := self._all_at_once(self._layout)) is not None:
            return records
        if self._keep_batch():
            return self._go_through(ended=False)
        self._hold()
        return []

    def settle(self) -> list[Any]:
        """Two rows of one field each make a file of one column, though a header might yet follow them."""
        self.line_numbers = ()
        rows = [line for line in self._kept if not line.isspace()]
        if self._layout is not None or len(rows) <= (self._options.skip or 0) + self._options.header:
            return []
        try:
            self._find_layout(ended=True, only_one_column=True)
        except InputError:  # it is raised again when more lines have come, unless they settle it
            return []
        return self._go_through(ended=False)

    def notes(self) -> Any:
        layout = self._layout or self._inherited
        return layout and (*layout, self._bare_rows, self._has_numbers)

    def _all_at_once(self, layout: Layout) -> list[Any] | None:
        """The batch's records, if each line is blank or one sound row that has a value and is not like the header."""
        quote, data = self._options.quote, self.reader.data
        if self._bare_rows or self._has_numbers is None or self.reader.joints or len(data) > _MOST_SURPLUS_FIELDS:
            return None
        quoted = quote is not None and quote.encode() in data
        if not self._wanted and not quoted and self._ends_with_a_value(layout):
            return []
        lines, faults = self.reader.decode()
        if faults or (layout.width == 1 and any(map(str.isspace, lines))) or not self._ends_with_a_value(layout):
            return None
        try:
            records = self._build(filter(None, reader_of(lines, layout.delimiter, quote, layout.spaced)))
        except (BadQuotes, ValueError):
            return None
        if (quoted and len(records) != len(lines)) or self._may_have_header(records, layout):
            return None
        if not self._wanted:
            return []
        numbers = range(self.reader.first, self.reader.first + len(lines))
        self.line_numbers = numbers if len(records) == len(lines) else list(compress(numbers, lines))
        return records

    def _ends_with_a_value(self, layout: Layout) -> bool:
        last = self.reader.data[-4096:].rstrip(b"\r\n").splitlines()[-1:]
        return any(line.decode(self.reader.encoding, "ignore").replace(layout.delimiter, "").strip() for line in last)

    def _may_have_header(self, records: list[Any], layout: Layout) -> bool:
        words = [name for name in self._names if name.isascii() and name.isidentifier()]
        if not self._names or not all(word.encode() in self.reader.data for word in words):  # far quicker to tell
            return False
        assert layout.names is not None
        return not set(self._names).isdisjoint(map(str.strip, map(itemgetter(layout.names[0]), records)))

    def _pass_stray_quote(self) -> list[Any]:
        """Live input has no end that would show a quote to be unclosed, so a long wait for whole rows stands in."""
        quote, now = self._options.quote, self.reader.context.now()
        if quote is None or (self._layout is None and not "".join(self._kept).count(quote) % 2):
            return []
        self.reader.open_quote = self._first
        if self._quote_seen_at is None or self._quote_seen_at[0] != self._first:
            self._quote_seen_at = (self._first, now)
        if now - self._quote_seen_at[1] <= OPEN_QUOTE_SECONDS or len(self._kept) < 2:
            return []
        if self._layout is None:
            self._find_layout(ended=True)
        elif self._holds_rows(self._layout):
            self._reject(0, 1, f"a quote is not closed, though rows have followed it for a minute; {_QUOTE_REMEDY}")
            self._drop(1)
        else:
            self._quote_seen_at = (self._first, now)
            return []
        return self._go_through(ended=False)

    def _holds_rows(self, layout: Layout) -> bool:
        """Whether most lines inside the open quote are as wide as a row. A writer may pause within any other text."""
        widths = [line.count(layout.delimiter) + 1 for line in self._kept[1:] if not line.isspace()]
        return 2 * widths.count(layout.width) > len(widths)

    def _keep_batch(self) -> bool:
        """Whether the batch may complete a record. If not, a long field is spared being parsed again and again."""
        lines, faults = self.reader.decode(ends=True)
        in_field = bool(self._kept) and self._layout is not None
        if not self._kept:
            self._first = self.reader.first
        elif self.reader.completes_crlf:
            self._kept[-1] += "\n"
        self._kept += lines
        self._kept_size += len(self.reader.data)
        self._faults |= faults
        self._joints |= self.reader.joints
        if in_field and lines and len(self.reader.data) <= _MOST_SURPLUS_FIELDS:
            try:
                next(self._rows([f"{self._options.quote}{lines[0]}", *lines[1:]]))
            except Unfinished:
                return False
            except BadQuotes:
                pass
        return bool(lines)

    def _go_through(self, *, ended: bool) -> list[Any]:
        if self._layout is None:
            with suppress(Unfinished):
                self._find_layout(ended=ended)
        rows = [] if self._layout is None else self._row_by_row(self._layout, ended)
        self._hold()
        return self._build(rows) if rows and self._wanted else []

    def _find_layout(self, *, ended: bool, only_one_column: bool = False) -> None:
        top = Top(self.reader.name, self._kept, self._options, ended=ended)
        inherited = self._inherited
        found = (inherited, 0) if inherited and top.goes_on_with(inherited) else top.layout()
        if only_one_column and (found is None or found[0].width > 1):
            return
        if found is None:
            self._drop(len(self._kept))
            return
        layout, start = found
        for number, fault in self._faults.items():
            if (self._options.skip or 0) < number <= start and number not in top.titles:
                raise InputError(f"{self.reader.name}:{number}: {fault}")
        if top.titles and self._wanted:
            log.info("%s: the table starts below a title, which ends in line %d", self.reader.name, top.titles[-1])
        self._adopt(layout)
        self._drop(start)

    def _adopt(self, layout: Layout) -> None:
        self._layout, self._build = layout, _builder(layout)
        self._names = [] if self._options.repeated_header == "keep" else list(layout.header[: layout.width])
        self._sorted_names = sorted(self._names)

    def _row_by_row(self, layout: Layout, ended: bool) -> list[list[str]]:
        """After broken quotes only the row's first line is rejected, so a stray quote does not swallow sound rows."""
        sound: list[list[str]] = []
        numbers: list[int] = []
        at, names, plain = 0, set(self._names), not self._faults and not self._joints

        def add(rows: list[list[str]], last: int) -> None:
            sound.extend(rows)
            numbers.extend(range(self._first + last + 1 - len(rows), self._first + last + 1))

        def lines_from(start: int) -> Iterator[str]:
            for index in range(start, len(self._kept)):
                if len(line := self._kept[index]) > _MOST_SURPLUS_FIELDS and index == at:
                    self._check_width(line, layout)
                yield line

        while at < len(self._kept):
            start, rows = at, self._rows(lines_from(at))
            try:
                for row in rows:
                    end = start + rows.line_num
                    usual = plain and len(row) == layout.width and not self._bare_rows and self._has_numbers is not None
                    if usual and (first := row[0].strip()) and first not in names:
                        sound.append(row)
                        numbers.append(self._first + at)
                    else:
                        add(self._records_of(row, at, end, layout), at)
                    at = end
            except Unfinished:
                if not ended or at == len(self._kept):
                    break
                add(self._empty_rows(layout), at - 1)
                self._reject(at, at + 1, f"a quote is opened and never closed; {_QUOTE_REMEDY}")
            except _TooWide:
                add(self._empty_rows(layout), at - 1)
                self._reject_width("millions of fields", at, at + 1, layout, is_short=False)
            except BadQuotes:
                closed = self._first + start + rows.line_num - 1
                cause = (
                    f"a closing quote is followed by something other than {layout.delimiter!r}"
                    if closed == self._first + at
                    else f"a quote is opened and not closed before the next one, in line {closed}"
                )
                add(self._empty_rows(layout), at - 1)
                self._reject(at, at + 1, f"{cause}; {_QUOTE_REMEDY}")
            at += 1
        self._drop(at)
        self.line_numbers = numbers if self._wanted else ()
        return sound

    def _check_width(self, line: str, layout: Layout) -> None:
        delimiter, quote = re.escape(layout.delimiter), re.escape(self._options.quote or "\n")
        field = f"(?: *(?:{quote}[^{quote}]*+{quote})++|(?! *{quote})[^{delimiter}]*+)"
        if re.match(f"(?:{field}{delimiter}){{{layout.width + _MOST_SURPLUS_FIELDS}}}+", line):
            raise _TooWide

    def _records_of(self, row: list[str], at: int, end: int, layout: Layout) -> list[list[str]]:
        """What a row that needs a closer look adds: itself or nothing, after any empty rows that it completes."""
        quote = self._options.quote
        if not any(row) or (len(row) == 1 and row[0].isspace()):
            fits = len(row) in (layout.width, len(layout.header)) and bool(row)
            if not fits or not quote or quote not in self._kept[at]:
                self._bare_rows += fits and len(row) > 1
                return []
        empty_rows = self._empty_rows(layout)
        fitted = self._fit(row, at, end, layout)
        if fitted is None:
            return empty_rows
        if self._names and self._is_header(fitted, at, end, layout):
            return []  # the empty rows were the padding of the table before
        if self._has_numbers is None:
            pairs = zip(layout.header, fitted, strict=False)
            self._has_numbers = any(is_number(value) and not is_number(name) for name, value in pairs)
        return [*empty_rows, fitted]

    def _empty_rows(self, layout: Layout) -> list[list[str]]:
        count, self._bare_rows = self._bare_rows, 0
        return [[""] * layout.width] * count

    def _is_header(self, row: list[str], at: int, end: int, layout: Layout) -> bool:
        """Whether a row is the header of a file that was joined on. One that may as well be data is rejected."""
        fields, is_joint = [field.strip() for field in row], self._first + at in self._joints
        requoted = self._kept[at][0] == self._options.quote and not layout.header_is_quoted
        if fields != self._names:
            reordered = sorted(fields) == self._sorted_names and (self._has_numbers or not requoted)
            if reordered or (is_joint and any(f and f in self._names for f in fields)):
                raise InputError(
                    f"{self.reader.name}:{self._first + at}: this row looks like the header of another table, with "
                    f'other columns; read the files with a glob, or pass repeated_header="keep" if it is data'
                )
            return False
        if is_joint or self._options.repeated_header == "skip" or (self._has_numbers and not requoted):
            return True
        if requoted and not self._has_numbers:  # as the sink writes data that equals its header
            return False
        self._reject(
            at,
            end,
            'the row equals the header; pass repeated_header="skip" if files were joined, or "keep" if it is data',
        )
        return True

    def _fit(self, row: list[str], at: int, end: int, layout: Layout) -> list[str] | None:
        for number in range(self._first + at, self._first + end):
            if number in self._faults:
                self._reject(at, end, self._faults[number], number)
                return None
        if len(row) < layout.width and self._options.fill is not None:
            return row + [self._options.fill] * (layout.width - len(row))
        if len(row) >= layout.width and not any(row[layout.width :]):
            return row[: layout.width]
        fields = f"{len(row)} field{'s' * (len(row) > 1)}"
        self._reject_width(fields, at, end, layout, is_short=len(row) < layout.width)
        return None

    def _reject_width(self, fields: str, at: int, end: int, layout: Layout, *, is_short: bool) -> None:
        model = "the header" if layout.header else "`columns`" if layout.names else "the first row"
        remedy = (
            'pass fill="" to complete short rows'
            if is_short
            else f"quote fields that hold {layout.delimiter!r}, or pass skip=N if the first N lines are a title"
        )
        self._reject(at, end, f"the row has {fields} where {model} has {layout.width}; {remedy}")

    def _rows(self, lines: Iterable[str]) -> Any:
        assert self._layout is not None
        return rows_of(lines, self._layout.delimiter, self._options.quote, self._layout.spaced)

    def _reject(self, at: int, end: int, fault: str, number: int | None = None) -> None:
        if self._wanted:
            self.reader.reject_line(number or self._first + at, "".join(self._kept[at:end]).rstrip("\r\n"), fault)

    def _drop(self, count: int) -> None:
        if count:
            del self._kept[:count]
            self._first += count
            self._kept_size = sum(map(len, self._kept))
            self.reader.open_quote = None
            self._joints = {number for number in self._joints if number >= self._first}
            self._faults = {number: fault for number, fault in self._faults.items() if number >= self._first}

    def _hold(self) -> None:
        if self._kept_size > MAX_LINE_BYTES:
            raise InputError(
                f"{self.reader.name}:{self._first}: a quote is still open after {MAX_LINE_BYTES} bytes; {_QUOTE_REMEDY}"
            )
        self.reader.hold(len(self._kept))


def _builder(layout: Layout) -> Callable[[Iterable[list[str]]], list[Any]]:
    """Makes records of rows, and raises ValueError at a row of another width.

    A comprehension for this one width is far faster than `dict(zip(...))`. Its code holds no text from the file.
    """
    fields = "".join(f"v{n}," for n in range(layout.width))
    keys = {f"k{n}": name for n, name in enumerate(layout.names or ())}
    record = "{" + "".join(f"k{n}:v{n}," for n in range(layout.width)) + "}" if keys else f"({fields})"
    build: Callable[[Iterable[list[str]]], list[Any]] = eval(f"lambda rows: [{record} for {fields} in rows]", keys)
    return build
