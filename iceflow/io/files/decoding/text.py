"""Cutting blocks of bytes into lines of text, and the interface by which a format makes records of the lines."""

import codecs
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from iceflow.io.files.decoding.blocks import ReadBlock, Transcoder, is_wide
from iceflow.model.errors import OR_SKIP, THEN_DROP, ConfigError, InputError, nearest
from iceflow.runtime.actors.actor import Context

T = TypeVar("T")

MAX_LINE_BYTES = 256 * 2**20

_LONG_LINE_BYTES = 4 * 2**20
_POLICIES = ("strict", "replace", "ignore", "backslashreplace")
_OF_TYPED_SOURCES = ("types", "decimal", "thousands")  # the options that other sources do not store
_LINE_END = re.compile(rb"\r\n?|\n")
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
_UTF16_WITHOUT_BOM = re.compile(rb"[^\0]\0[^\0](\0|\Z)|(?P<big>\0)[^\0]\0")
_BOMS_AT_LINE_START = re.compile(rb"(?<![^\r\n])(?:\xef\xbb\xbf)+")
_NOT_TEXT = {  # patterns for the first bytes of common binary files, and what to tell the user
    rb"PK\x03\x04": "a zip archive or an .xlsx, .ods or .docx file; unpack it, or export it as CSV or text",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": "an .xls or .doc file; export it as CSV or text",
    rb"PAR1\x15": "a Parquet file; read it with ice.io.Parquet(...)",
    rb"SQLite format 3\0": "an SQLite database; export it as CSV or JSON Lines",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive; extract its files, and read them with a glob",
}


class Charset(msgspec.Struct, frozen=True):
    """A text encoding, and the policy for characters that it cannot decode or encode."""

    encoding: str = "utf-8"  # a codec that neither writes nor expects a byte-order mark
    errors: str = "strict"
    writes_bom: bool = False  # output files begin with a byte-order mark

    @classmethod
    def checked(cls, encoding: str, errors: str) -> "Charset":
        """Validate the user's `encoding` and `errors` arguments."""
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


class CommittedOptions(msgspec.Struct, array_like=True):
    """The options with which the records so far were read. They are stored in the source's position.

    A resumed run must use the same options, so that the whole input is read in one way. The exception is a correction
    that an error message recommends, and that could not have changed any record that was already read.
    """

    options: dict[str, Any] = {}
    only_ascii: bool = True  # all text so far was ASCII, so it would read the same in another encoding

    def change_to(self, options: Mapping[str, object], input_name: str) -> None:
        """Take the options of this run, or raise if they differ by more than a correction."""
        unset = dict.fromkeys(_OF_TYPED_SOURCES if self.options else ())
        before = unset | self.options
        for option, value in {**unset, **options}.items():
            was = before.get(option, value)
            if was != value and not self._is_correction(option, was, value):
                raise InputError(
                    f"this run began to read {input_name} with {option}={was!r}, so it cannot resume with "
                    f"{option}={value!r}; put that back {THEN_DROP}, or start again with an empty state directory"
                )
        self.options = dict(options)

    def _is_correction(self, option: str, was: Any, value: Any) -> bool:
        if option == "encoding":
            return self.only_ascii and not is_wide(was) and not is_wide(value)
        if option == "errors":
            return bool(was == "strict")
        if option == "quote":
            return value is None
        return was is None and (option in ("fill", "repeated_header") or (option, value) == ("skip", 0))


class LinePosition(NamedTuple):
    """The start of a line in one input, from which a new `LineReader` can resume."""

    offset: int = 0  # in bytes, counted after decompression and conversion to UTF-8
    lines: int = 0  # the number of lines before the offset
    after_cr: bool = False  # the previous byte is a CR, so an LF at the offset completes that line end
    transcoded: bool = False  # the input is compressed, or is UTF-16 or UTF-32
    encoding: str = ""  # what the input's byte-order mark declares, if it has one
    handled: int = 0  # lines up to this number are skipped on a resume, even if they come after the offset

    @property
    def raw_offset(self) -> int:
        """The offset in the file at which reading must start. Transcoded input is read again from its beginning."""
        return 0 if self.transcoded else self.offset


class LineReader:
    """Reads one input in batches of whole lines, starting at `position`. `read` must start at its `raw_offset`.

    `position` then follows the reading: a new reader that is given it continues after the last batch. A format that
    cannot use the last lines yet calls `hold`, so that a restart reads those lines again.
    """

    def __init__(
        self,
        name: str,
        read: ReadBlock,
        position: LinePosition,
        charset: Charset,
        context: Context,
        options: CommittedOptions,
    ) -> None:
        self.name = name
        self.position = self._before = self._after = self._held = position
        self.context = context
        self.taken = 0  # the bytes in all batches so far
        self.data = bytearray()  # the current batch: whole lines, with their line ends
        self.is_ascii = True  # whether the batch is known to be ASCII
        self.line_count = 0  # of the batch
        self.first = 0  # the line number at which the batch starts
        self.completes_crlf = False  # the previous batch ended between a CR and its LF
        self.bom_lines: set[int] = set()  # the numbers of the batch's lines that began with a byte-order mark
        self.open_quote: int | None = None  # the number of a line that the format holds until its quote closes
        self._options = options
        self._charset = charset
        self._transcoder = Transcoder()
        self._blocks = iter(read, None)
        if not position.raw_offset:
            self._blocks = self._transcoder.blocks(name, self._blocks, charset.encoding, charset.errors)
        self._to_drop = position.offset - position.raw_offset
        self._partial = bytearray()  # the start of a line whose end has not been read
        self._asks_at = _LONG_LINE_BYTES  # the length of `_partial` at which `is_enough` is asked next
        self._left_out: int | None = None  # the bytes of that line that were not kept, once it has said yes
        self._as_read = self.data  # the batch before anything was removed from it, but for `_left_out`
        self._ended = False

    @property
    def encoding(self) -> str:
        """The encoding of `data`."""
        encoding = self._after.encoding or self._charset.encoding
        return "utf-8" if is_wide(encoding) else encoding

    @property
    def unended_line(self) -> int | None:
        """The number of a line whose start has been read, but not its end."""
        return self._after.lines + 1 if self._partial and not self._ended else None

    @property
    def holds_lines(self) -> bool:
        """Whether some text has been read that `position` does not cover yet."""
        return bool(self.unended_line) or max(self.position.lines, self.position.handled) < self._after.lines

    def advance(self, is_enough: Callable[[str], bool] | None = None) -> bool | None:
        """Read the next batch, and return True. Return False if no whole line is ready, and None at the end.

        If `is_enough` returns True for the start of a very long line, most of the rest of that line is left out.
        """
        while not self._ended:
            block = next(self._blocks, None)
            if block is None:
                self._ended = True
                return self._take_lines(self._partial) if self._partial else None
            if not block:
                return False
            if self._to_drop:
                block, self._to_drop = block[self._to_drop :], max(0, self._to_drop - len(block))
            last_lf = block.rfind(b"\n")
            cut = max(last_lf, block.rfind(b"\r", last_lf + 1)) + 1
            if cut:
                whole, self._partial = self._partial, bytearray(block[cut:])
                whole += memoryview(block)[:cut]
                return self._take_lines(whole)
            self._extend_line(block, is_enough)
        return None

    def pieces(self, size: int) -> Iterator[None]:
        """Go through the batch again, as batches of about `size` bytes. It must not have been used or held yet."""
        whole, start, size_in_input = self._as_read, 0, self._after.offset - self._before.offset
        self._after, self.taken = self._before, self.taken - size_in_input
        while start < len(whole):
            end = found.end() if (found := _LINE_END.search(whole, start + size)) else len(whole)
            self._take(whole[start:end], 0 if start else size_in_input - len(whole))
            yield
            start = end

    def decode(self, *, ends: bool = False) -> tuple[list[str], dict[int, str]]:
        """Return all lines of the batch, and the decoding faults by line number.

        A line with a fault has escapes in place of its bad bytes. With `ends`, the lines keep their line ends.
        """
        try:
            text = self.data.decode(self.encoding, self._charset.errors)
        except UnicodeDecodeError:
            return self._decode_each(self.encoding, ends)
        if ends and len(text) > _LONG_LINE_BYTES:  # a `StringIO` would take four bytes for each character
            return _LINE.findall(text), {}
        if ends:
            return io.StringIO(text, newline="").readlines(), {}
        lines = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")
        # A multi-byte codec may have taken the last line end for part of a broken character, and replaced both.
        if not self.data or (self.data.endswith((b"\n", b"\r")) and not lines[-1]):
            lines.pop()
        return lines, {}

    def reject(self, number: int, record: Any, fault: str) -> None:
        """Fail, skip or divert a bad record, as the step's `on_error` says. `fault` reads "cause; remedy"."""
        self.context.reject(record, self.error_at(number, f"{fault}, {OR_SKIP}"))

    def error_at(self, number: int, fault: str) -> InputError:
        return InputError(f"{self.name}:{number}: {fault}")

    def hold(self, count: int) -> None:
        """Move `position` back to before the last `count` lines that were read.

        If some of those lines are from earlier batches, the previous call must have held them too.
        """
        handled = max(self._after.lines, self._after.handled) - count
        if not count:
            self._held = self._after
        elif handled >= self._before.lines:
            self._held = self._before
        self.position = self._held._replace(handled=handled)

    def _extend_line(self, block: bytes, is_enough: Callable[[str], bool] | None) -> None:
        if self._left_out is not None:
            self._left_out += len(block)
        else:
            self._partial += block
            if len(self._partial) >= self._asks_at and is_enough is not None:
                self._asks_at = 2 * len(self._partial)
                errors = "backslashreplace" if self._charset.errors == "strict" else self._charset.errors
                if is_enough(self._partial.decode(self.encoding, errors).lstrip("\ufeff")):
                    self._left_out = 0
        if len(self._partial) + (self._left_out or 0) > MAX_LINE_BYTES:
            raise self.error_at(self._after.lines + 1, f"a line is over the limit of {MAX_LINE_BYTES} bytes")

    def _take_lines(self, data: bytearray) -> bool:
        left_out, self._left_out, self._asks_at = self._left_out or 0, None, _LONG_LINE_BYTES
        return self._take(data, left_out)

    def _take(self, data: bytearray, left_out: int) -> bool:
        """Make `data` the current batch, and move `position` past it and the bytes that its first line lacks."""
        before = self._before = self._after
        self.taken += len(data) + left_out
        offset, after_cr = before.offset + len(data) + left_out, data.endswith(b"\r")
        declared = before.encoding or self._transcoder.bom_encoding
        encoding = declared or self._charset.encoding
        self._as_read, self.is_ascii = data, data.isascii()
        self._options.only_ascii &= self.is_ascii
        self.completes_crlf = before.after_cr and data.startswith(b"\n")
        if self.completes_crlf:
            data = data[1:]
        if not before.offset:
            self._check_start(data, encoding)
            data = data.removeprefix(codecs.BOM_UTF8)
        count = _count_line_ends(data) + (bool(data) and not data.endswith((b"\n", b"\r")))
        if before.handled > before.lines:
            data = bytearray().join(data.splitlines(keepends=True)[before.handled - before.lines :])
        self.data, self.first = data, max(before.lines, before.handled) + 1
        self.line_count = max(before.lines + count + 1 - self.first, 0)
        transcoded = self._transcoder.is_compressed or is_wide(encoding)
        self.position = self._after = LinePosition(
            offset, before.lines + count, after_cr, transcoded, declared, before.handled
        )
        self._remove_boms()
        return True

    def _remove_boms(self) -> None:
        """Remove byte-order marks from the starts of lines. Concatenated files have one where each part began."""
        self.bom_lines = set()
        # Searching for one byte is far quicker than for three, and usually finds nothing.
        if self.encoding == "utf-8" and b"\xef" in self.data and codecs.BOM_UTF8 in self.data:
            lines = enumerate(self.data.splitlines(), self.first)
            self.bom_lines = {number for number, line in lines if line.startswith(codecs.BOM_UTF8)}
            self.data = bytearray(_BOMS_AT_LINE_START.sub(b"", self.data))

    def _check_start(self, data: bytearray, encoding: str) -> None:
        """Refuse an input that is evidently not text in `encoding`."""
        for start, what in _NOT_TEXT.items():
            if re.match(start, data):
                raise InputError(f"{self.name} is not text: it is {what}")
        if encoding == "utf-8" and (found := _UTF16_WITHOUT_BOM.match(data[:4])):
            raise self.error_at(
                1,
                "every other byte is zero, as in UTF-16 without a byte-order mark; "
                f'name the file\'s encoding, as in encoding="utf-16-{"be" if found["big"] else "le"}"',
            )

    def _decode_each(self, narrow: str, ends: bool) -> tuple[list[str], dict[int, str]]:
        """Decode line by line, in order to find the lines that have bad bytes."""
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


def _count_line_ends(data: bytearray) -> int:
    """Count LF, CR and CRLF. NumPy does that several times as quickly, but is not worth importing for it."""
    if len(data) < 4096 or "numpy" not in sys.modules:
        return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
    import numpy as np  # waits if another thread is still importing it

    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in data:
        returns = codes == ord("\r")
        ends[1:] &= ~returns[:-1]
        ends |= returns
    return int(np.count_nonzero(ends))


def joined(batches: Sequence[Any]) -> Any:
    """Join what a `RecordReader` has returned: lists of records, or tables of one schema and empty lists."""
    parts = [batch for batch in batches if len(batch)]
    if len(parts) == 1:
        return parts[0]
    if not parts or isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    from iceflow.codec.columns.tables import concat_tables

    return concat_tables(parts)


class RecordReader(Generic[T]):
    """Makes records of the lines of one input. Each format has a subclass.

    Which records have been returned must depend only on how many bytes have been read, and not on where the batches
    ended. Instances that share a file rely on that to agree on which of them sends a record.

    A subclass may return its records as Arrow tables in place of lists, if it always does so.
    """

    def __init__(self, reader: LineReader) -> None:
        self.reader = reader

    def read(self, *, wanted: bool) -> list[T] | None:
        """Return the records that end in the reader's next batch, or None at the end of the input.

        Unless they are `wanted`, they belong to another instance, and are neither returned nor rejected.
        """
        raise NotImplementedError

    def is_enough(self, start: str) -> bool:
        """Return whether nothing depends on the rest of the next line, which is very long and begins with `start`."""
        return False

    def release_held(self) -> list[T]:
        """Return the records that were held back only to look further ahead. The next line may be long in coming."""
        return []

    def format_state(self) -> Any:
        """Return what a restart needs besides `reader.position`, such as the header. It is stored in the position."""
        return None


class LineRecords(RecordReader[T]):
    """Reads a format in which each line can be parsed by itself. It rejects the lines that cannot be decoded."""

    def __init__(self, reader: LineReader, parse: Callable[[list[str], Sequence[int], LineReader], list[T]]) -> None:
        super().__init__(reader)
        self._parse = parse

    def read(self, *, wanted: bool) -> list[T] | None:
        return self.parse(self.reader.advance(), wanted=wanted)

    def parse(self, ready: bool | None, *, wanted: bool) -> list[T] | None:
        """Return what `read` does, now that the reader's `advance` has returned `ready`."""
        reader = self.reader
        if not ready or not wanted:
            return None if ready is None else []
        lines, faults = reader.decode()
        numbers: Sequence[int] = range(reader.first, reader.first + len(lines))
        if faults:
            for number, fault in faults.items():
                reader.reject(number, lines[number - reader.first], fault)
            numbers = [number for number in numbers if number not in faults]
            lines = [lines[number - reader.first] for number in numbers]
        return self._parse(lines, numbers, reader)
