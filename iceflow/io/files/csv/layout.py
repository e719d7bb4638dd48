"""Detecting the layout of a CSV file from its first lines: the delimiter, any title lines, and the columns.

A file that could be read in two ways is refused, with a message that names the argument which settles it.
"""

import re
import reprlib
from collections import Counter
from itertools import islice
from typing import NamedTuple, NoReturn

from iceflow.io.files.csv.rows import BadQuotes, NeedMoreLines, rows_of, without_empty_end
from iceflow.model.errors import InputError

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20

_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]*', re.IGNORECASE)
_NUMBER = re.compile(r" *[-+$€£]?\.?[0-9][-+0-9.,:/ TZeE%]*")  # also matches dates and times
_AMOUNT = re.compile(r" *[-+$€£]?([0-9.,' ]*[0-9](e[-+]?[0-9]+)?|nan|inf) *", re.IGNORECASE)
_PERIOD = re.compile(r" *(19|20)[0-9]{2}([-/.][0-9]{2}){0,2} *")


class CsvOptions(NamedTuple):
    """The arguments of `Csv` that describe the table."""

    header: bool = True
    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    quote: str | None = '"'
    skip: int | None = None
    fill: str | None = None
    repeated_header: str | None = None


class CsvLayout(NamedTuple):
    """How the rows of one file are read. It is stored in the source's position."""

    delimiter: str
    spaced: bool  # each delimiter is followed by a space, which is not part of the field
    width: int
    names: tuple[str, ...] | None  # the keys of the records; None if the records are tuples
    header: tuple[str, ...]  # the names as they are in the file; empty if it has no header
    header_is_quoted: bool


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


class _CandidateRow(NamedTuple):
    """A row near the top of the file, as it reads with one possible delimiter. It spans `lines[start:end]`."""

    fields: list[str]  # empty if the quotes are broken with this delimiter
    start: int
    end: int
    delimiter: str
    spaced: bool

    @property
    def has_one_value(self) -> bool:
        """Whether all fields after the first are empty, as in a title."""
        return bool(self.fields) and not any(self.fields[1:])


class LayoutDetector:
    """Examines the first `lines` of a file, which have their line ends. `ended` says that there are no more.

    A method that needs more lines raises `NeedMoreLines`. No result depends on how many lines happened to be available,
    so every instance and every restart detects the same layout.
    """

    def __init__(self, name: str, lines: list[str], options: CsvOptions, *, ended: bool) -> None:
        self.titles: list[int] = []  # the numbers of the lines that were taken for a title
        self._name = name
        self._lines = lines
        self._options = options
        self._ended = ended
        self._delimiters = options.delimiter or DELIMITERS

    def layout(self) -> tuple[CsvLayout, int] | None:
        """Return the layout and the index of the first line of data, or None if the file has no rows."""
        start = self._options.skip or 0
        for at in sorted({0, start}):
            if at < len(self._lines) and (found := _SEP_LINE.fullmatch(self._lines[at])):
                self._delimiters, start = self._options.delimiter or found[1], max(start, at + 1)
        if not (first := self._interpretations(start)):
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
        layout = CsvLayout(row.delimiter, row.spaced, len(names or row.fields), names, header, quoted)
        return layout, row.end if header else row.start

    def continues(self, layout: CsvLayout) -> bool:
        """Return whether the file begins with data in that layout, and not with a title or a header."""
        if (row := self._next_row(0, layout.delimiter)) is None:
            return False
        fits = len(row.fields) >= layout.width and not any(row.fields[layout.width :])
        named = any(field.strip() in layout.header for field in row.fields if field)
        return fits and not named and (layout.width == 1 or not row.has_one_value)

    def _row(self, at: int, delimiter: str) -> _CandidateRow:
        line = self._lines[at]
        spaced = delimiter != " " and delimiter in line and line.count(delimiter) == line.count(delimiter + " ")
        rows = rows_of(islice(self._lines, at, None), delimiter, self._options.quote, spaced)
        try:
            return _CandidateRow(next(rows), at, at + rows.line_num, delimiter, spaced)
        except NeedMoreLines:
            if not self._ended:
                raise
        except BadQuotes:
            pass
        return _CandidateRow([], at, at + 1, delimiter, spaced)

    def _next_row(self, at: int, delimiter: str) -> _CandidateRow | None:
        """Return the first row from line index `at` on that is not blank, or None at the end of the file."""
        blank = f" \r\n{self._delimiters}" + '"' * self._options.header  # quoted empty fields are data, not names
        for index in range(at, len(self._lines)):
            if self._lines[index].strip(blank):
                return self._row(index, delimiter)
        if not self._ended:
            raise NeedMoreLines
        return None

    def _interpretations(self, at: int) -> list[_CandidateRow]:
        """Return the next row as split by each delimiter that divides it, or else as one field; [] at the end."""
        rows = [row for delimiter in self._delimiters if (row := self._next_row(at, delimiter))]
        return [row for row in rows if len(row.fields) > 1] or rows[:1]

    def _after_titles(self, first: list[_CandidateRow]) -> list[_CandidateRow]:
        """Skip the title lines, and return the interpretations of the row below them.

        Lines that look like titles might also be a table of one column, so they are skipped only above a clear header.
        """
        rows, titles = first, list[_CandidateRow]()
        while title := self._title_among(rows):
            titles.append(title)
            if len(titles) > MOST_TITLE_LINES or not (rows := self._interpretations(title.end)):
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

    def _refuse_title_of_one_column(self, rows: list[_CandidateRow]) -> None:
        """Refuse a table of one column whose first line is a comment or is set off by a blank line.

        With one column, the number of fields cannot tell a title from the header.
        """
        if not self._options.header or len(rows) < 2:
            return
        top, gap = self._lines[rows[0].start], self._lines[rows[0].end : rows[1].start]
        double_spaced = len(rows) > 2 and rows[1].end < rows[2].start
        # A line of just `""` is an empty value. It counts as a gap only below a line of several words.
        set_off = gap and not double_spaced and (" " in top.strip() or all(map(str.isspace, gap)))
        if set_off or top.startswith(("# ", "```")):
            self._fail(
                rows[0],
                f"this line may be a title, or the header of a table of one column; pass skip={rows[0].start} if it is "
                f"the header, or else the number of lines above the header",
            )

    def _is_header_below(self, titles: list[_CandidateRow], row: _CandidateRow) -> bool:
        """Return whether `row` is clearly the header below these titles.

        It must have no numbers and fit the next row. It must also stand above numbers or be set off from the titles,
        unless the titles are comments or are padded.
        """
        if not self._options.header or any(map(is_number, row.fields)) or not self._fits_next_row(row):
            return False
        if any(not title.has_one_value and self._fits_next_row(title) for title in titles):
            return False
        below = self._next_row(row.end, row.delimiter)
        set_off = titles[-1].end < row.start and (below is None or below.start == row.end)
        over_numbers = below is not None and any(map(is_number, below.fields))
        # A spreadsheet pads a title to the table's width. With two columns, that could be a header that lacks a name.
        padded = all(title.has_one_value and len(title.fields) == len(row.fields) > 2 for title in titles)
        if (padded and all(row.fields)) or all(self._lines[title.start].startswith("#") for title in titles):
            return True
        return (set_off and over_numbers) if row.spaced else (set_off or over_numbers)  # `Smith, John` is one value

    def _require_names(self, row: _CandidateRow) -> None:
        """Refuse a header that has numbers, since it may be data, unless it clearly differs from the row below it."""
        if not (numbers := list(filter(is_number, row.fields))):
            return
        below = None if is_number(row.fields[0]) else self._next_row(row.end, row.delimiter)
        if below and _are_names_above(row.fields, below.fields):
            return
        self._fail(
            row,
            f"{reprlib.repr(numbers[0])} looks more like a value than a column's name; pass header=False if this row "
            f"is data, skip={row.start} if it is the header, or skip={row.end} if it is a title",
        )

    def _title_among(self, interpretations: list[_CandidateRow]) -> _CandidateRow | None:
        """Return the row if it may be a title, given its interpretations.

        One interpretation as a single value is enough, as for `"Sales; March",,`. Prose must look like prose in all.
        """
        if self._options.header and (has_one_value := [row for row in interpretations if row.has_one_value]):
            return has_one_value[0]
        return interpretations[0] if all(map(self._may_be_title, interpretations)) else None

    def _may_be_title(self, row: _CandidateRow) -> bool:
        """Return whether the row is a single value, or is prose such as `Sales, March` above a row of another kind."""
        if not self._options.header:
            return len(row.fields) == 1
        if row.has_one_value or not row.spaced or not row.fields:
            return row.has_one_value
        below = self._next_row(row.end, row.delimiter)
        if below is None or below.spaced:
            return False
        like_names = all(below.fields) and not any(map(is_number, below.fields))
        return not self._fits_next_row(row) or (like_names and row.delimiter + " " not in self._lines[below.start])

    def _fits_next_row(self, row: _CandidateRow) -> bool:
        """Return whether the row is as wide as the one below it, apart from padding, or is the last row."""
        below = self._next_row(row.end, row.delimiter)
        width, padding = len(row.fields), row.fields[-1:] == [""]
        return below is None or len(without_empty_end(below.fields)) <= width <= len(below.fields) + padding

    def _choose(self, rows: list[_CandidateRow]) -> _CandidateRow:
        """Return the one interpretation that fits the next row. Raise if the delimiter is ambiguous."""
        fitting = list(filter(self._fits_next_row, rows)) if len(rows) > 1 else rows
        if len(fitting) != 1:
            one, other = (row.delimiter for row in (fitting or rows)[:2])
            self._fail(
                rows[0],
                f"the fields could be separated by {one!r} or by {other!r}; pass delimiter={one!r} or "
                f"delimiter={other!r}, and skip={rows[0].end} if this line is a title",
            )
        return fitting[0]

    def _names(self, row: _CandidateRow, header: tuple[str, ...]) -> tuple[str, ...]:
        """Return the keys of the records: the header's names, or `columns` if that is given and fits the header."""
        names, given = tuple(without_empty_end(list(header))), self._options.columns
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

    def _fail(self, row: _CandidateRow, fault: str) -> NoReturn:
        raise InputError(f"{self._name}:{row.start + 1}: {fault}")


def _are_names_above(fields: list[str], below: list[str]) -> bool:
    """Return whether a first row with numbers or dates is nevertheless a header, given the row below it."""
    columns = list(zip(fields, below, strict=False))
    # Labels such as `mean,25%` or `0-14,15-64` stand above amounts. One alone could be a missing value, such as `NA`.
    labels = {name for name, value in columns if _AMOUNT.fullmatch(value) and not _AMOUNT.fullmatch(name)}
    if sum(name.strip()[:1].isalnum() for name in labels) > 1:
        return True
    if len(fields) > 2 and fields == ["", *map(str, range(len(fields) - 1))]:  # as pandas names columns
        return any(below[:1])
    periods = list(filter(is_number, fields))
    is_run = len(set(periods)) == len(periods) > 1 and sorted(periods) in (periods, periods[::-1])
    over_other_values = not all(_PERIOD.fullmatch(value) for name, value in columns if is_number(name))
    return is_run and all(map(_PERIOD.fullmatch, periods)) and over_other_values
