"""Checking the rows of a plain edge list. Such a file declares nothing, so titles and headers can look like edges."""

import re
import reprlib
from typing import NoReturn

from ..tables import NO_ROW, SPACE, TableRows, delimiter_in, delimiter_name, fields
from .headers import PossibleHeader, has_usual_names, ids_in, is_out_of_order, names_weights
from .settings import Edge, EdgeFileState, EdgeOptions

_ALL_QUOTED = re.compile(r'\s*"[^"]*"([ \t])\s*"[^"]*"\s*')
_NUMBERS = re.compile(r"[-+\d\s.,]*")
_HASH_ID = re.compile(r"[\s,;]#\w")
_PLAIN_NUMBER = re.compile(r"-?[0-9]+")
_GARBLED = re.compile(
    r"[-+]?\d+(\.0*|(\.\d*)?e\+\d+|\.\d+e\d+)?|[1-9]\d{0,2}([.,]\d{3})+"  # 7.0, 1.4E+03, 1,400
    r"|nan|n/?a|null|none|-?inf|\\N|#[A-Z/0]+[!?]?",  # how programs write a missing number
    re.IGNORECASE,
)
_QUOTE_IDS = "put every id of the file in double quotes if so"


class EdgeList:
    """Checks each batch of `rows`, and records in `file` what later batches need to know."""

    def __init__(self, rows: TableRows[Edge], options: EdgeOptions, file: EdgeFileState) -> None:
        self._rows = rows
        self._options = options
        self._file = file

    def edges_among(self, rows: list[list[str]], *, at_top: bool) -> list[list[str]]:
        """Return `rows` without any headers. Fail at a row that is not an edge."""
        file = self._file
        if at_top:
            file.width = len(rows[0])
            if self._options.header is True:
                self._adopt_header(rows[0])
        rows = self._without_headers(rows)
        self._check_plain_rows(rows, at_top and not file.header)
        self._check_numbers(rows)
        if at_top and self._options.header == "auto":
            file.possible_header = PossibleHeader.about(self._rows.line_numbers[0], rows)
        elif file.possible_header:
            file.possible_header = file.possible_header.after(ids_in(rows))
        return rows

    def check_end(self) -> None:
        """Refuse a file in which a line could still be read in two ways after the last row."""
        file = self._file
        if (first_row := file.possible_header) and first_row.remains_at_end():
            line = first_row.line_number
            self._rows.fail_at(
                line,
                f"{reprlib.repr(' '.join(first_row.ids))} may be a header, as no edges below it have such ids; pass "
                f"-p header=true if it is one, -p skip={line} if it is a title, or -p header=false if it is an edge",
            )
        if file.delimiter is None and file.hash_comment:
            self._rows.fail_at(file.hash_comment, f"the file has only comments, but this may be an edge; {_QUOTE_IDS}")

    def look_for_hash_ids(self, line: str, number: int) -> None:
        """Fail if ids begin with `#`, as hashtags do, and some line could be either an edge or a comment."""
        file, tight = self._file, re.match(r"\s*#\w", line)
        if tight:
            file.hash_comment = file.hash_comment or number
        if (tight and len(line.split()) <= 3) or not NO_ROW.match(line):
            file.hash_id = file.hash_id or bool(_HASH_ID.search(line.lstrip()))
        if file.hash_id and file.hash_comment:
            self._rows.fail_at(
                file.hash_comment,
                f"ids in this file begin with #, so this line may be an edge; {_QUOTE_IDS}, "
                f"or a space after the # of each comment if not",
            )

    def choose_delimiter(self) -> tuple[str, bool]:
        """Return the delimiter, and whether quotes enclose fields. Two words are two ids, unless that is ambiguous."""
        first, delimiter = self._rows.texts[0], self._options.delimiter
        words = first.split()
        if self._file.declared.format and delimiter is None and len(words) > 1:
            return SPACE, False
        if delimiter is None and (pair := _ALL_QUOTED.fullmatch(first)):
            return pair[1], True
        if delimiter is None and len(words) != 2 and len(fields(first, "\t")) > 1:
            return "\t", True
        found = delimiter_in(first, ";,") if delimiter is None else None
        if found and len(cells := fields(first, found)) > 1:
            spaced_cells = any(len(cell.split()) > 1 for cell in cells)
            if not spaced_cells or '"' in first or (len(words) > 2 and not _NUMBERS.fullmatch(first)):
                return found, True
            if len(words) > 2 or ("\t" not in first and words[0].count(found) != words[1].count(found)):
                self._rows.fail(
                    0,
                    f"the ids in {reprlib.repr(first)} could be separated by spaces or by {found!r}; "
                    f"pass -p delimiter=space or -p delimiter={found!r}",
                )
        return delimiter or SPACE, delimiter not in (None, SPACE)

    def _adopt_header(self, header: list[str]) -> None:
        if len(header) < 2 or is_out_of_order(header):
            self._rows.fail(
                0,
                f"the columns of an edge file are from, to and perhaps a weight, in that order, but the header is "
                f"{reprlib.repr(self._rows.texts[0])}; rearrange the columns, "
                f"or pass {self._rows.skip_option_for(0)} if this is a title",
            )
        self._file.header = tuple(header)

    def _without_headers(self, rows: list[list[str]]) -> list[list[str]]:
        """Remove the header, and its repetitions in concatenated files."""
        file = self._file
        if file.skipped and file.skipped[0] in self._rows.texts and self._options.header == "auto":
            self._rows.fail(
                self._rows.texts.index(file.skipped[0]),
                f"{reprlib.repr(file.skipped[0])} is also among the lines that `skip` leaves out; "
                f"pass -p header=true in place of that if it is a header, or add -p header=false if it is an edge",
            )
        if not file.header:
            return rows
        kept = [index for index, row in enumerate(rows) if tuple(row) != file.header]
        self._rows.texts, self._rows.line_numbers = (
            [self._rows.texts[at] for at in kept],
            [self._rows.line_numbers[at] for at in kept],
        )
        return [rows[at] for at in kept]

    def _check_plain_rows(self, rows: list[list[str]], at_top: bool) -> None:
        file, weights = self._file, self._options.weights
        width = max(file.width, 2) if weights != "auto" or names_weights(list(file.header)) else 2
        for index, row in enumerate(rows):
            if len(row) != width and not (weights == "ignore" and self._has_clear_ids(row)):
                self._refuse_width(index, row, width, first=at_top and not index)
            if file.quoted and not (row[0] and row[1] and "\t" not in row[0] + row[1]):
                self._refuse_row(index, "has an id that is empty or holds a tab", [])
            if row[0] == "%" and not file.quoted:
                self._rows.fail(
                    index, f"% may be an id here; {_QUOTE_IDS}, or start the line with # if it is a comment"
                )

    def _check_numbers(self, rows: list[list[str]]) -> None:
        """Refuse an id such as `7.0` or `NaN` among numbered nodes: it is a number that an export has garbled."""
        file = self._file
        if file.whole_ids is None and rows:
            plain = [node for node in rows[0][:2] if _PLAIN_NUMBER.fullmatch(node)]
            file.whole_ids = bool(plain) and all(node in plain or _is_garbled(node) for node in rows[0][:2])
        if file.whole_ids and self._rows.reader.data.translate(None, b"0123456789 \t\r\n,;"):
            for index, row in enumerate(rows):
                for node in row[:2]:
                    if _is_garbled(node):
                        self._rows.fail(
                            index,
                            f"the nodes are numbered, but this id is {reprlib.repr(node)}; "
                            f"write it in plain digits, or start the line with # to leave it out",
                        )

    def _has_clear_ids(self, row: list[str]) -> bool:
        """Return whether the first two fields of a longer row are certainly the ids.

        With spaces as the delimiter, the ids might have several words, unless the row ends in NetworkX's attributes.
        """
        return len(row) > 1 if self._file.quoted else len(row) > 2 and row[2].startswith("{")

    def _refuse_width(self, index: int, row: list[str], width: int, *, first: bool) -> NoReturn:
        remedies = []
        if len(row) > 2 and self._options.weights == "auto":
            if self._options.weighing == "used":
                remedies.append("pass -p weights=use if the third column is a weight")
            remedies.append("pass -p weights=ignore to read only the first two columns")
        if first:
            remedies.append("pass -p header=true if it is a header")
            remedies += [] if has_usual_names(row) else [f"pass {self._rows.skip_option_for(index)} if it is a title"]
        self._refuse_row(
            index, f"has {len(row)}" + (f" where the first row has {width}" if width > 2 else ""), remedies
        )

    def _refuse_row(self, index: int, fault: str, remedies: list[str]) -> NoReturn:
        text, delimiter = self._rows.texts[index], self._file.delimiter or SPACE
        if (other := delimiter_in(text)) and other != delimiter and len(fields(text, other)) == 2:
            remedies = ["pass -p delimiter=" + ("tab" if other == "\t" else repr(other)), *remedies]
        self._rows.fail(
            index,
            f"an edge is two columns, from and to, separated by {delimiter_name(delimiter)}, "
            f"but {reprlib.repr(text)} {fault}; "
            f"{', '.join([*remedies, 'correct the line'])}, or start it with # to leave it out",
        )


def _is_garbled(node: str) -> bool:
    """Return whether the id is a whole number that is not in plain digits, or stands for a missing number."""
    return not _PLAIN_NUMBER.fullmatch(node) and bool(_GARBLED.fullmatch(node))
