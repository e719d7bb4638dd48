"""Cutting blocks of bytes into lines of text."""

import codecs
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from iceflow.io.files.decoding.blocks import Blocks, Narrowed, Unpacked, is_wide
from iceflow.io.files.decoding.reading_options import OptionsInUse
from iceflow.model.errors import ConfigError, InputError, nearest
from iceflow.runtime.actors.actor import Context

T = TypeVar("T")

MAX_LINE_BYTES = 256 * 2**20
OR_SKIP = 'or give the step on_error="skip" to leave out such records'

_POLICIES = ("strict", "replace", "ignore", "backslashreplace")
_UNMARKED_UTF16 = re.compile(rb"[^\0]\0[^\0](\0|\Z)|(?P<big>\0)[^\0]\0")
_MARKS_AT_LINE_START = re.compile(rb"(?<![^\r\n])(?:\xef\xbb\xbf)+")
_NOT_TEXT = {  # by how such a file begins, which no text does
    rb"PK\x03\x04": "a zip archive or an .xlsx, .ods or .docx file; unpack it, or export it as CSV or text",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": "an .xls or .doc file; export it as CSV or text",
    rb"PAR1\x15": "a Parquet file; export it as CSV or JSON Lines",
    rb"SQLite format 3\0": "an SQLite database; export it as CSV or JSON Lines",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive; extract its files, and read them with a glob",
}


@dataclass(frozen=True)
class Charset:
    """An encoding, and what to do with text that does not fit it."""

    encoding: str = "utf-8"  # one that neither writes nor expects a byte-order mark
    errors: str = "strict"
    marked: bool = False  # output begins with a byte-order mark

    @classmethod
    def checked(cls, encoding: str, errors: str) -> "Charset":
        try:
            asked = codecs.lookup(encoding).name
            name = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(asked, asked)
            line_end = "\r\n".encode(name)
        except (LookupError, TypeError, ValueError):
            raise ConfigError(f"there is no text encoding {encoding!r}; try 'utf-8', 'cp1252' or 'latin-1'") from None
        if line_end != b"\r\n" and not is_wide(name):
            raise ConfigError(f"the encoding {encoding!r} is not supported; convert the file to UTF-8")
        if errors == "skip":
            raise ConfigError(
                '`errors` is about single characters; to leave out records, give the step on_error="skip"'
            )
        if errors not in _POLICIES:
            raise ConfigError(f"`errors` cannot be {errors!r}; {nearest(str(errors), _POLICIES)}")
        return cls(name, errors, name != asked)


class Mark(NamedTuple):
    """The start of a line in one input."""

    offset: int = 0  # in bytes, after unpacking and narrowing
    lines: int = 0  # how many come before it
    after_cr: bool = False  # so an LF here still belongs to the line before
    packed: bool = False  # compressed, or in a wide encoding
    encoding: str = ""  # what its byte-order mark says, if it has one
    passed: int = 0  # the lines up to this number have been dealt with, even if they come after the offset

    @property
    def raw_offset(self) -> int:
        """Where reading must start to get here: what is packed can only be read from its beginning."""
        return 0 if self.packed else self.offset


class LineReader:
    """The lines of one input from `mark` on, a batch at a time. `raw` starts at `mark.raw_offset`.

    A reader that is made from `mark` goes on with the first line that has been neither in a batch nor held.
    """

    def __init__(
        self, name: str, raw: Blocks, mark: Mark, charset: Charset, context: Context, in_use: OptionsInUse | None = None
    ) -> None:
        self.name = name
        self.mark = self._before = self._after = self._held = mark
        self.context = context
        self.taken = 0  # bytes, since it was made
        self.data = bytearray()  # the batch: whole lines, with their ends
        self.first = 0  # the number of its first line
        self.completes_crlf = False  # the batch before ended between a CR and its LF
        self.joints: set[int] = set()  # the numbers of its lines that began with a byte-order mark
        self.open_quote: int | None = None  # the number of a line that is held until its quote is closed
        self._in_use = in_use
        self._charset = charset
        self._unpacked = Unpacked(name, raw)
        self._narrowed = Narrowed(self._unpacked, charset.encoding, charset.errors)
        self._blocks = raw if mark.raw_offset else self._narrowed
        self._to_drop = mark.offset - mark.raw_offset
        self._partial = bytearray()
        self._ended = False
        self._holes: list[int] = []

    @property
    def encoding(self) -> str:
        """That of `data`."""
        encoding = self._after.encoding or self._charset.encoding
        return "utf-8" if is_wide(encoding) else encoding

    @property
    def unended_line(self) -> int | None:
        """The number of a line whose start has been read, but not its end."""
        return self._after.lines + 1 if self._partial and not self._ended else None

    @property
    def holds_lines(self) -> bool:
        """Whether any text that has been read comes after `mark`."""
        return bool(self.unended_line) or max(self.mark.lines, self.mark.passed) < self._after.lines

    def advance(self) -> bool | None:
        """Make the lines that end in the next block or so the batch. False if none is complete yet; None at the end."""
        while not self._ended:
            block = self._blocks.read()
            if block is None:
                self._ended = True
                return self._take(self._partial) if self._partial else None
            if not block:
                return False
            if self._to_drop:
                block, self._to_drop = block[self._to_drop :], max(0, self._to_drop - len(block))
            last_lf = block.rfind(b"\n")
            cut = max(last_lf, block.rfind(b"\r", last_lf + 1)) + 1
            if cut:
                whole, self._partial = self._partial, bytearray(block[cut:])
                whole += memoryview(block)[:cut]
                return self._take(whole)
            self._partial += block
            if len(self._partial) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.name}:{self._after.lines + 1}: a line is over the limit of {MAX_LINE_BYTES} bytes"
                )
        return None

    def decode(self, *, ends: bool = False) -> tuple[list[str], dict[int, str]]:
        """All lines of the batch, and by line number what is wrong with those that have escapes for bad bytes."""
        try:
            text = self.data.decode(self.encoding, self._charset.errors)
        except UnicodeDecodeError:
            return self._decode_each(self.encoding, ends)
        if ends:
            return io.StringIO(text, newline="").readlines(), {}
        lines = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")
        if not self.data or self.data.endswith((b"\n", b"\r")):
            lines.pop()
        return lines, {}

    def lines(self) -> list[str]:
        """The lines of the batch without their ends. Those that cannot be decoded are rejected."""
        lines, faults = self.decode()
        self._holes = [number - self.first for number in faults]
        for number, fault in faults.items():
            self.reject_line(number, lines[number - self.first], fault)
        return [line for number, line in enumerate(lines, self.first) if number not in faults] if faults else lines

    def reject(self, index: int, text: str, fault: str) -> None:
        """Treat one of the last `lines` by the step's `on_error`. `fault` is a cause, a semicolon and a remedy."""
        self.reject_line(self._number(index), text, fault)

    def reject_line(self, number: int, text: str, fault: str) -> None:
        self.context.reject(text, InputError(f"{self.name}:{number}: {fault}, {OR_SKIP}"))

    def hold(self, count: int) -> None:
        """Set `mark` back before the last `count` lines. Any that came before the batch were held last time too."""
        passed = max(self._after.lines, self._after.passed) - count
        if not count:
            self._held = self._after
        elif passed >= self._before.lines:
            self._held = self._before
        self.mark = self._held._replace(passed=passed)

    def close(self) -> None:
        self._blocks.close()

    def _number(self, index: int) -> int:
        for hole in self._holes:
            index += hole <= index
        return self.first + index

    def _take(self, data: bytearray) -> bool:
        before = self._before = self._after
        self.taken += len(data)
        offset, after_cr = before.offset + len(data), data.endswith(b"\r")
        declared = before.encoding or self._narrowed.declared
        encoding = declared or self._charset.encoding
        if self._in_use is not None and self._in_use.only_ascii:
            self._in_use.only_ascii = data.isascii()
        self.completes_crlf = before.after_cr and data.startswith(b"\n")
        if self.completes_crlf:
            del data[:1]
        if not before.offset:
            self._begin(data, encoding)
        count = data.count(b"\n") + (bool(data) and not data.endswith((b"\n", b"\r")))
        if b"\r" in data:
            count += data.count(b"\r") - data.count(b"\r\n")
        if before.passed > before.lines:
            data = bytearray().join(data.splitlines(keepends=True)[before.passed - before.lines :])
        self.data, self.first = data, max(before.lines, before.passed) + 1
        packed = bool(self._unpacked.packed) or is_wide(encoding)
        self.mark = self._after = Mark(offset, before.lines + count, after_cr, packed, declared, before.passed)
        self._remove_marks()
        return True

    def _remove_marks(self) -> None:
        """Files that were joined, or appended to, have a byte-order mark wherever one of them began."""
        self.joints = set()
        # The search for a single byte is far quicker, and mostly settles it.
        if self.encoding == "utf-8" and b"\xef" in self.data and codecs.BOM_UTF8 in self.data:
            lines = enumerate(self.data.splitlines(), self.first)
            self.joints = {number for number, line in lines if line.startswith(codecs.BOM_UTF8)}
            self.data = bytearray(_MARKS_AT_LINE_START.sub(b"", self.data))

    def _begin(self, data: bytearray, encoding: str) -> None:
        for start, what in _NOT_TEXT.items():
            if re.match(start, data):
                raise InputError(f"{self.name} is not text: it is {what}")
        if data.startswith(codecs.BOM_UTF8):
            del data[: len(codecs.BOM_UTF8)]
        elif encoding == "utf-8" and (found := _UNMARKED_UTF16.match(data[:4])):
            raise InputError(
                f"{self.name}:1: every other byte is zero, as in UTF-16 without a byte-order mark; "
                f'name the file\'s encoding, as in encoding="utf-16-{"be" if found["big"] else "le"}"'
            )

    def _decode_each(self, narrow: str, ends: bool) -> tuple[list[str], dict[int, str]]:
        lines, faults, encoding = [], {}, self._after.encoding or self._charset.encoding
        for number, line in enumerate(self.data.splitlines(ends), self.first):
            try:
                lines.append(line.decode(narrow))
            except UnicodeDecodeError as error:
                lines.append(line.decode(narrow, "backslashreplace"))
                faults[number] = (
                    f'some bytes are not {encoding.upper()}; pass errors="replace" to read on'
                    if is_wide(encoding)
                    else f"the byte 0x{line[error.start]:02x} is not {encoding.upper()} ({error.reason}); "
                    f'name the file\'s encoding, as in encoding="cp1252", or pass errors="replace" to read on'
                )
        return lines, faults


class Records(Protocol[T]):
    """The records of one input. Which have been given depends only on how many of its bytes have been read."""

    reader: LineReader

    def read(self, *, wanted: bool) -> list[T] | None:
        """Those that end in the reader's next batch; None at the end. Unless `wanted`, none is given or rejected."""

    def settle(self) -> list[T]:
        """More lines may be long in coming: give what was kept back only to see them."""

    def notes(self) -> Any:
        """A record of what, besides `reader.mark`, is needed to go on from here."""


class LineRecords(Generic[T]):
    """The `Records` of a format in which no record is longer than a line."""

    def __init__(self, reader: LineReader, parse: Callable[[list[str], LineReader], list[T]]) -> None:
        self.reader = reader
        self._parse = parse

    def read(self, *, wanted: bool) -> list[T] | None:
        if (ready := self.reader.advance()) is None:
            return None
        return self._parse(self.reader.lines(), self.reader) if ready and wanted else []

    def settle(self) -> list[T]:
        return []

    def notes(self) -> None:
        return None
