"""What the top of a CSV file says about the rest: its delimiter, its title lines and its columns."""

import re
import reprlib
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, NoReturn

from iceflow.io.files.csv.rows import BadQuotes, Unfinished, rows_of
from iceflow.model.errors import InputError

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20

_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]*', re.IGNORECASE)
_NUMBER = re.compile(r" *[-+$€£]?\.?[0-9][-+0-9.,:/ TZeE%]*")  # or a date, or a time
_AMOUNT = re.compile(r" *[-+$€£]?([0-9.,' ]*[0-9](e[-+]?[0-9]+)?|nan|inf) *", re.IGNORECASE)
_PERIOD = re.compile(r" *(19|20)[0-9]{2}([-/.][0-9]{2}){0,2} *")


@dataclass(frozen=True)
class CsvOptions:
    header: bool = True
    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    quote: str | None = '"'
    skip: int | None = None
    fill: str | None = None
    repeated_header: str | None = None


class Layout(NamedTuple):
    delimiter: str
    spaced: bool  # delimiters are followed by a space, which is no part of a field
    width: int
    names: tuple[str, ...] | None  # the keys of the records, unless they are tuples
    header: tuple[str, ...]  # as it is in the file, if it has one
    header_is_quoted: bool


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


class _Row(NamedTuple):
    fields: list[str]  # none if its quotes do not fit the delimiter
    start: int
    end: int
    delimiter: str
    spaced: bool

    @property
    def alone(self) -> bool:
        """Like a title, it has nothing after its first field."""
        return bool(self.fields) and not any(self.fields[1:])


class Top:
    """The first `lines` of a file, with their ends; all there are if it has `ended`.

    The answers depend only on as many lines as they need, so every instance and every restart gets the same.
    """

    def __init__(self, name: str, lines: list[str], options: CsvOptions, *, ended: bool) -> None:
        self.titles: list[int] = []  # the numbers of the lines that were taken for a title
        self._name = name
        self._lines = lines
        self._options = options
        self._ended = ended
        self._delimiters = options.delimiter or DELIMITERS

    def layout(self) -> tuple[Layout, int] | None:
        """With the index of the first line of data. None if the file has no rows. May raise `Unfinished`."""
        start = self._options.skip or 0
        for at in sorted({0, start}):
            if at < len(self._lines) and (found := _SEP_LINE.fullmatch(self._lines[at])):
                self._delimiters, start = self._options.delimiter or found[1], max(start, at + 1)
        if not (first := self._readings(start)):
            return None
        if self._options.skip is None:
            first = self._after_titles(first)
        row = self._choose(first)
        if not row.fields:
            self._fail(
                row, "the quotes of the first row do not pair up; correct them, or pass delimiter= or quote=None"
            )
        header = tuple(field.strip() for field in row.fields) if self._options.header else ()
        if header and self._options.skip is None:
            self._require_names(row)
        names = self._names(row, header) if header else self._options.columns
        quoted = self._lines[row.start][0] == self._options.quote
        layout = Layout(row.delimiter, row.spaced, len(names or row.fields), names, header, quoted)
        return layout, row.end if header else row.start

    def goes_on_with(self, layout: Layout) -> bool:
        """Whether the file begins with data in that layout, and not with a title or a header."""
        if (row := self._next(0, layout.delimiter)) is None:
            return False
        fits = len(row.fields) >= layout.width and not any(row.fields[layout.width :])
        named = any(field.strip() in layout.header for field in row.fields if field)
        return fits and not named and (layout.width == 1 or not row.alone)

    def _row(self, at: int, delimiter: str) -> _Row:
        line = self._lines[at]
        spaced = delimiter != " " and delimiter in line and line.count(delimiter) == line.count(delimiter + " ")
        rows = rows_of(islice(self._lines, at, None), delimiter, self._options.quote, spaced)
        try:
            return _Row(next(rows), at, at + rows.line_num, delimiter, spaced)
        except Unfinished:
            if not self._ended:
                raise
        except BadQuotes:
            pass
        return _Row([], at, at + 1, delimiter, spaced)

    def _next(self, at: int, delimiter: str) -> _Row | None:
        """The first row from `at` on that is not blank."""
        blank = f" \r\n{self._delimiters}" + '"' * self._options.header  # quoted empty fields are data, not names
        for index in range(at, len(self._lines)):
            if self._lines[index].strip(blank):
                return self._row(index, delimiter)
        if not self._ended:
            raise Unfinished
        return None

    def _readings(self, at: int) -> list[_Row]:
        """That row under each delimiter that divides it, or else as one field; none at the end."""
        rows = [row for delimiter in self._delimiters if (row := self._next(at, delimiter))]
        return [row for row in rows if len(row.fields) > 1] or rows[:1]

    def _after_titles(self, first: list[_Row]) -> list[_Row]:
        """Lines that could be titles might also be a table of one column, so they need a clear header below them."""
        rows, titles = first, list[_Row]()
        while title := self._title_among(rows):
            titles.append(title)
            if len(titles) > MOST_TITLE_LINES or not (rows := self._readings(title.end)):
                self._refuse_title_of_one_column(titles)
                return first
        if not titles or not rows[0].fields:
            return first
        if not any(self._is_header_below(titles, row) for row in rows):
            below = rows[0]
            self._fail(
                titles[0],
                f"this line looks like a title, and line {below.start + 1} has {len(below.fields)} fields separated by "
                f"{below.delimiter!r}; pass skip={below.start} if the table starts there, or skip=0 if it starts here"
                + (", with a delimiter= that is in no value" if len(titles[0].fields) == 1 else ""),
            )
        self.titles = [title.start + 1 for title in titles]
        return rows

    def _refuse_title_of_one_column(self, rows: list[_Row]) -> None:
        """Width cannot tell a title from the header here, so a first line that is marked or set off is in doubt."""
        if not self._options.header or len(rows) < 2:
            return
        top, gap = self._lines[rows[0].start], self._lines[rows[0].end : rows[1].start]
        double_spaced = len(rows) > 2 and rows[1].end < rows[2].start
        # A quoted empty line is a value, unless it follows words.
        set_off = gap and not double_spaced and (" " in top.strip() or all(map(str.isspace, gap)))
        if set_off or top.startswith(("# ", "```")):
            self._fail(
                rows[0],
                f"this line may be a title, or the header of a table of one column; pass skip={rows[0].start} if it is "
                f"the header, or else the number of lines above the header",
            )

    def _is_header_below(self, titles: list[_Row], row: _Row) -> bool:
        """Names that fit the row below them, and either stand over numbers or are set off from the titles."""
        if not self._options.header or any(map(is_number, row.fields)) or not self._is_borne_out(row):
            return False
        if any(not title.alone and self._is_borne_out(title) for title in titles):
            return False
        below = self._next(row.end, row.delimiter)
        set_off = titles[-1].end < row.start and (below is None or below.start == row.end)
        over_numbers = below is not None and any(map(is_number, below.fields))
        # A spreadsheet pads a title to the table's width. With two columns, that could be a header that lacks a name.
        padded = all(row.fields) and all(title.alone and len(title.fields) == len(row.fields) > 2 for title in titles)
        if padded or all(self._lines[title.start].startswith("#") for title in titles):
            return True
        return (set_off and over_numbers) if row.spaced else (set_off or over_numbers)  # `Smith, John` is one value

    def _require_names(self, row: _Row) -> None:
        """Numbers in the first row suggest data, unless the row is clearly of another kind than the one below it."""
        if not (numbers := list(filter(is_number, row.fields))):
            return
        below = None if is_number(row.fields[0]) else self._next(row.end, row.delimiter)
        if below and _are_names_above(row.fields, below.fields):
            return
        self._fail(
            row,
            f"{reprlib.repr(numbers[0])} looks more like a value than a column's name; pass header=False if this row "
            f"is data, skip={row.start} if it is the header, or skip={row.end} if it is a title",
        )

    def _title_among(self, readings: list[_Row]) -> _Row | None:
        """One reading as a lone field is enough, as in `"Sales; March",,`; prose must be prose in all of them."""
        if self._options.header and (alone := [row for row in readings if row.alone]):
            return alone[0]
        return readings[0] if all(map(self._may_be_title, readings)) else None

    def _may_be_title(self, row: _Row) -> bool:
        """A lone field, or prose such as `Sales, March` above a row of another kind."""
        if not self._options.header:
            return len(row.fields) == 1
        if row.alone or not row.spaced or not row.fields:
            return row.alone
        below = self._next(row.end, row.delimiter)
        if below is None or below.spaced:
            return False
        like_names = all(below.fields) and not any(map(is_number, below.fields))
        return not self._is_borne_out(row) or (like_names and row.delimiter + " " not in self._lines[below.start])

    def _is_borne_out(self, row: _Row) -> bool:
        below = self._next(row.end, row.delimiter)
        return below is None or len(_trimmed(below.fields)) <= len(row.fields) <= len(below.fields) + (
            not row.fields[-1]
        )

    def _choose(self, rows: list[_Row]) -> _Row:
        fitting = list(filter(self._is_borne_out, rows)) if len(rows) > 1 else rows
        if len(fitting) != 1:
            one, other = (row.delimiter for row in (fitting or rows)[:2])
            self._fail(
                rows[0],
                f"the fields could be separated by {one!r} or by {other!r}; pass delimiter={one!r} or "
                f"delimiter={other!r}, and skip={rows[0].end} if this line is a title",
            )
        return fitting[0]

    def _names(self, row: _Row, header: tuple[str, ...]) -> tuple[str, ...]:
        names, given = tuple(_trimmed(list(header))), self._options.columns
        if given is None:
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                cause = f"several columns are named {twice[0]!r}" if twice[0] else "several columns have no name"
                self._fail(
                    row,
                    f"{cause}; name them all with columns=[...], or pass header=False if this row is data, "
                    f"or skip={row.end} if it is a title",
                )
            return names
        if not len(names) <= len(given) <= len(header):
            self._fail(
                row,
                f"`columns` has {len(given)} names, but the header has {len(names)}: {reprlib.repr(names)}; "
                f"give one name for each column, in the file's order",
            )
        if moved := [new for new, old in zip(given, header, strict=False) if new != old and new in header]:
            self._fail(
                row,
                f"`columns` gives the name {moved[0]!r} to another column than the header does; "
                f"it renames and does not reorder, so list the names in the file's order",
            )
        return given

    def _fail(self, row: _Row, fault: str) -> NoReturn:
        raise InputError(f"{self._name}:{row.start + 1}: {fault}")


def _are_names_above(fields: list[str], below: list[str]) -> bool:
    """Whether a first row that has numbers or dates is a header all the same."""
    columns = list(zip(fields, below, strict=False))
    # As in `mean,25%` or `0-14,15-64`. One such field alone could be a missing value, such as `NA`.
    labels = {name for name, value in columns if _AMOUNT.fullmatch(value) and not _AMOUNT.fullmatch(name)}
    if sum(name.strip()[:1].isalnum() for name in labels) > 1:
        return True
    if len(fields) > 2 and fields == ["", *map(str, range(len(fields) - 1))]:  # as pandas names columns
        return any(below[:1])
    periods = list(filter(is_number, fields))
    is_run = len(set(periods)) == len(periods) > 1 and sorted(periods) in (periods, periods[::-1])
    over_other_values = not all(_PERIOD.fullmatch(value) for name, value in columns if is_number(name))
    return is_run and all(map(_PERIOD.fullmatch, periods)) and over_other_values


def _trimmed(fields: list[str]) -> list[str]:
    """Without the empty ones at the end."""
    return fields[: max((number for number, field in enumerate(fields, 1) if field), default=0)]
