"""Giving whole blocks of text to Arrow's parsers, and all that they might misread to ours."""

import codecs
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iceflow.io.files.decoding.text import LineReader, RecordReader, joined

PIECE_BYTES = 2**15


class BlockReader(RecordReader[Any]):
    """Reads each batch in one call if it is clean.

    Any other batch is cut into pieces, and only the pieces that are not clean are read line by line. A subclass must
    give the same records either way.
    """

    def read(self, *, wanted: bool) -> Any:
        if not (ready := self.reader.advance(self.is_enough)):
            return self.read_lines(ready, wanted=wanted)
        if (table := self.read_clean(wanted=wanted)) is not None:
            return table
        if len(self.reader.data) <= PIECE_BYTES:
            return self.read_lines(ready, wanted=wanted)
        parts = []
        for _ in self.reader.pieces(PIECE_BYTES):
            table = self.read_clean(wanted=wanted)
            parts.append(self.read_lines(ready, wanted=wanted) if table is None else table)
        whole = joined(parts)
        return whole.combine_chunks() if isinstance(whole, pa.Table) else whole

    def read_clean(self, *, wanted: bool) -> Any:
        """Return the records of the reader's batch. If it is not clean, return None, and change and reject nothing."""
        raise NotImplementedError

    def read_lines(self, ready: bool | None, *, wanted: bool) -> Any:
        """Return what `read` does, now that the reader's `advance` has returned `ready`."""
        raise NotImplementedError


def utf8_of(reader: LineReader) -> bytes | bytearray | None:
    """Return the reader's batch in UTF-8. Return None if it has bad bytes, or any that Arrow treats specially."""
    data: bytes | bytearray = reader.data
    try:
        if reader.encoding != "utf-8":
            data = data.decode(reader.encoding).encode()
        elif not reader.is_ascii:
            data.decode()
    except UnicodeError:
        return None
    return None if not data or b"\0" in data or data.startswith(codecs.BOM_UTF8) else data


def has_match(pattern: str, data: bytes | bytearray) -> bool:
    """Search with Arrow's regular expressions, which are many times quicker than Python's on a whole block."""
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)]
    return bool(pc.match_substring_regex(pa.Array.from_buffers(pa.binary(), 1, buffers), pattern)[0].as_py())
