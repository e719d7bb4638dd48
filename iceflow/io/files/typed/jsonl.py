"""Reading JSON Lines into columns of given types."""

import json
import logging
import re
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from iceflow.io.files.decoding.json_lines import json_values
from iceflow.io.files.decoding.text import LineReader, LineRecords
from iceflow.io.files.typed.blocks import BlockReader, has_match, utf8_of
from iceflow.io.files.typed.conversion import Converter, field_fault
from iceflow.io.files.typed.fields import Text, Truth
from iceflow.io.files.typed.schema import ColumnTypes
from iceflow.io.notation import Notation
from iceflow.model.errors import InputError

log = logging.getLogger("iceflow")

_DEEP = 200  # Python's parser refuses a value that is nested several times as deeply, and Arrow's does not
_DOUBTFUL = rf"[:,\[][ \t]*-?(?:Inf(?:inity|\b)|NaN)|(?:[\[{{][^\[{{\r\n]*){{{_DEEP}}}"
_KEY = re.compile(r'"([^"\\]*)"\s*:')


class _JsonNumber(str):
    """A JSON number as it is written, so that no digit is lost before its column's type is known."""

    __slots__ = ()


class TypedJsonl(BlockReader):
    """Gives the keys that `types` names. An object that lacks one has None there.

    The `format_state` lists the required keys that have not occurred so far, and is None before the first object.
    """

    def __init__(self, reader: LineReader, types: ColumnTypes, format_state: Any, *, follows: bool) -> None:
        super().__init__(reader)
        self._types = types
        self._converter = Converter(types.schema, Notation())
        self._lines = LineRecords(reader, self._parse)
        self._unseen: list[str] | None = format_state
        self._follows = follows
        fields = self._converter.fields.items()
        self._parsed_as = pa.schema([(n, f.type if isinstance(f, Truth) else f.parsed_as) for n, f in fields])

    def read(self, *, wanted: bool) -> Any:
        records = super().read(wanted=wanted)
        if records is None and self._unseen and not self._follows:
            raise InputError(self._lacks(self._unseen[0]))
        return records

    def format_state(self) -> Any:
        return self._unseen

    def read_clean(self, *, wanted: bool) -> Any:
        self._note_keys()
        if not wanted:
            return []
        if (data := utf8_of(self.reader)) is None or not _is_plain(data):
            return None
        try:
            parsed = pyarrow.json.read_json(
                pa.BufferReader(pa.py_buffer(data)),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(explicit_schema=self._parsed_as, unexpected_field_behavior="ignore"),
            )
            parsed.validate(full=b"\\" in data)  # an escape may stand for half a character
        except pa.ArrowInvalid:
            return None
        return self._converter.of_parsed(parsed) if len(parsed) == self.reader.line_count else None

    def read_lines(self, ready: bool | None, *, wanted: bool) -> Any:
        return self._lines.parse(ready, wanted=wanted)

    def _parse(self, lines: list[str], numbers: Sequence[int], reader: LineReader) -> Any:
        decoder = json.JSONDecoder(parse_float=_JsonNumber, parse_int=_JsonNumber, parse_constant=_JsonNumber)
        values, left_out = json_values(lines, numbers, reader, decoder)
        faults = {
            index: "the line is not a JSON object; write each record as {...}"
            for index, value in enumerate(values)
            if type(value) is not dict
        }
        objects: list[dict[str, Any]] = [{} if index in faults else value for index, value in enumerate(values)]
        texts = {name: self._texts(name, objects, faults) for name in self._converter.fields}
        table = self._converter.of_texts(texts, faults, len(values))
        places = [place for place in range(len(lines)) if place not in left_out]
        for index, fault in sorted(faults.items()):
            reader.reject(numbers[places[index]], lines[places[index]], fault)
        return table

    def _texts(self, name: str, objects: list[dict[str, Any]], faults: dict[int, str]) -> list[str | None]:
        """Return one key's values as the texts of fields. A column of text takes only strings."""
        is_text = isinstance(self._converter.fields[name], Text)
        texts = [row.get(name) for row in objects]
        for index, value in enumerate(texts):
            if isinstance(value, list | dict):
                shown = "an array" if isinstance(value, list) else "an object"
                fault = "which is not a single value; read the file without `types`, and convert it in a later step"
                faults.setdefault(index, field_fault(name, shown, fault))
                texts[index] = None
            elif value is not None and type(value) is not str:
                texts[index] = text = json.dumps(value) if type(value) is bool else value
                if is_text:
                    fault = "which is not a string; put it in quotes, or give the column another type"
                    faults.setdefault(index, field_fault(name, reprlib.repr(str(text)).strip("'"), fault))
        return texts

    def _note_keys(self) -> None:
        """Search the batch for the keys that have not occurred yet. It need not be parsed, or be this instance's."""
        is_first = self._unseen is None
        if self._unseen == [] or b"{" not in self.reader.data:
            return
        required = [name for name in self._types.schema.names if name not in self._types.optional]
        self._unseen = [name for name in self._unseen or required if not self._may_have_key(name)]
        if is_first and self._unseen and self._follows:
            log.warning("so far, %s", self._lacks(self._unseen[0]))

    def _may_have_key(self, name: str) -> bool:
        may_be_escaped = not (name.isascii() and name.isidentifier()) and b"\\" in self.reader.data
        return may_be_escaped or f'"{name}"'.encode(self.reader.encoding, "ignore") in self.reader.data

    def _lacks(self, name: str) -> str:
        keys = _KEY.findall(self.reader.data[:4096].decode(self.reader.encoding, "ignore"))
        return self._types.lacking(self.reader.name, name, list(dict.fromkeys(keys)))


def _is_plain(data: bytes | bytearray) -> bool:
    """Return whether each line is in braces, so that no object spans lines, and has nothing that only Arrow takes.

    Arrow's parser takes more spellings of infinity and NaN than Python's, and any depth of nesting.
    """
    lines = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    codes = np.frombuffer(lines if lines.endswith(b"\n") else lines + b"\n", np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    if (codes[starts] != ord("{")).any() or (codes[ends - 1] != ord("}")).any():
        return False
    needs_search = b"I" in data or b"N" in data or (ends - starts).max() > 2 * _DEEP
    return not (needs_search and has_match(_DOUBTFUL, data))
