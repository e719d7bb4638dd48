"""Cutting blocks of bytes into lines of text."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from iceflow.io.blocks import Blocks, Unpacked
from iceflow.model.errors import ConfigError, InputError, nearest

MAX_LINE_BYTES = 256 * 2**20

_POLICIES = ("strict", "replace", "ignore", "backslashreplace", "skip")


@dataclass(frozen=True)
class Charset:
    """An encoding in which line ends are the ASCII bytes, and what to do with text that does not fit it."""

    encoding: str = "utf-8"
    errors: str = "strict"

    @classmethod
    def checked(cls, encoding: str, errors: str) -> "Charset":
        try:
            name = codecs.lookup(encoding).name.removesuffix("-sig")
            line_end = "\r\n".encode(name)
        except (LookupError, TypeError, ValueError):
            raise ConfigError(f"there is no text encoding {encoding!r}; try 'utf-8', 'cp1252' or 'latin-1'") from None
        if line_end != b"\r\n":
            raise ConfigError(f"the encoding {encoding!r} is not supported; convert the file to UTF-8")
        if errors not in _POLICIES:
            raise ConfigError(f"`errors` cannot be {errors!r}; {nearest(str(errors), _POLICIES)}")
        return cls(name, errors)


class Mark(NamedTuple):
    """The start of a line in one input."""

    offset: int = 0  # in bytes, after unpacking
    lines: int = 0  # how many come before it
    after_cr: bool = False  # so an LF here still belongs to the line before
    packed: bool = False

    @property
    def raw_offset(self) -> int:
        """Where reading must start to get here: gzip can only be unpacked from its beginning."""
        return 0 if self.packed else self.offset


class LineReader:
    """The lines of one input from `mark` on, without their ends. `raw` starts at `mark.raw_offset`.

    `mark` is always the start of the first line that has not been returned.
    """

    def __init__(self, name: str, raw: Blocks, mark: Mark, charset: Charset, skipped: Callable[[], None]) -> None:
        self.name = name
        self.mark = mark
        self._blocks = raw if mark.raw_offset else Unpacked(name, raw, mark.offset)
        self._charset = charset
        self._skipped = skipped
        self._partial = bytearray()
        self._ended = False
        self._holes: list[int] = []
        self._first = 0

    def read(self) -> list[str] | None:
        """The lines that end in the next block or so; none if none is complete yet; None at the end."""
        while not self._ended:
            block = self._blocks.read()
            if block is None:
                self._ended = True
                return self._take(self._partial) if self._partial else None
            if not block:
                return []
            last_lf = block.rfind(b"\n")
            cut = max(last_lf, block.rfind(b"\r", last_lf + 1)) + 1
            if cut:
                whole, self._partial = self._partial, bytearray(block[cut:])
                whole += memoryview(block)[:cut]
                return self._take(whole)
            self._partial += block
            if len(self._partial) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.name}:{self.mark.lines + 1}: a line is over the limit of {MAX_LINE_BYTES} bytes"
                )
        return None

    def place(self, index: int) -> str:
        """`file:line` of one of the lines that `read` last returned."""
        for hole in self._holes:
            index += hole <= index
        return f"{self.name}:{self._first + index}"

    def close(self) -> None:
        self._blocks.close()

    def _take(self, data: bytearray) -> list[str]:
        before = self.mark
        offset, after_cr = before.offset + len(data), data.endswith(b"\r")
        if before.after_cr and data.startswith(b"\n"):
            del data[:1]
        if not before.offset and data.startswith(codecs.BOM_UTF8) and self._charset.encoding == "utf-8":
            del data[: len(codecs.BOM_UTF8)]
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._first, self._holes = before.lines + 1, []
        lines = self._decode(data)
        packed = isinstance(self._blocks, Unpacked) and bool(self._blocks.packed)
        self.mark = Mark(offset, before.lines + len(lines) + len(self._holes), after_cr, packed)
        return lines

    def _decode(self, data: bytearray) -> list[str]:
        encoding, errors = self._charset.encoding, self._charset.errors
        try:
            lines = data.decode(encoding, "strict" if errors == "skip" else errors).split("\n")
        except UnicodeDecodeError as error:
            if errors == "skip":
                return self._decode_each(data)
            raise self._undecodable(data, error) from None
        if not data or data.endswith(b"\n"):
            lines.pop()
        return lines

    def _decode_each(self, data: bytearray) -> list[str]:
        lines = []
        for index, line in enumerate(data.splitlines()):
            try:
                lines.append(line.decode(self._charset.encoding))
            except UnicodeDecodeError:
                self._holes.append(index)
                self._skipped()
        return lines

    def _undecodable(self, data: bytearray, error: UnicodeDecodeError) -> InputError:
        place = self.place(data.count(b"\n", 0, error.start))
        if not self.mark.offset and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return InputError(f"{place}: this is UTF-16, which is not supported; convert the file to UTF-8")
        return InputError(
            f"{place}: the byte 0x{data[error.start]:02x} is not {self._charset.encoding.upper()} ({error.reason}); "
            f'name the file\'s encoding, as in encoding="cp1252", or pass errors="replace" to read on'
        )
