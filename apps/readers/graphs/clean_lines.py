"""Recognising a batch of lines in which the checks of `plain_lists` can find nothing, so that it is split as a whole.

This module never refuses or changes an edge. Whatever it is not sure of is read row by row.
"""

import re
import unicodedata

from iceflow.io.files.decoding.text import LineReader

from ..tables import SPACE
from .settings import EdgeFileState, EdgeOptions

_DIGITS = b"0123456789"
_ORDINARY = bytes(byte for byte in range(ord("!"), 256) if byte not in b'"#,;|')  # bytes that are never syntax
_SEPARATORS = {SPACE: (b" ", b"\t"), "\t": (b"\t",), ",": (b",",), ";": (b";",), "|": (b"|",)}  # by the delimiter
_WIDE_SPACE = re.compile(r"[^\S\0-\x7f]")


def may_have_clean_lines(options: EdgeOptions, file: EdgeFileState) -> bool:
    """Whether the file is a plain list of two columns, as far as it has been read."""
    return not file.declared.format and file.width == 2 and options.weights != "use"


def clean_ids(reader: LineReader, file: EdgeFileState) -> bytes | None:
    """If each line is just two ordinary ids, return those in UTF-8, each followed by a line feed."""
    if file.whole_ids is None or file.delimiter not in _SEPARATORS or (lines := _normal_lines(reader)) is None:
        return None
    syntax = lines.translate(None, _DIGITS if file.whole_ids else _ORDINARY)
    separator = syntax[:1]
    if separator not in _SEPARATORS[file.delimiter] or syntax != (separator + b"\n") * reader.line_count:
        return None
    ids = lines.replace(separator, b"\n")
    special = [b""] + [b"%"] * (b"%" in ids) + ["\n".join(file.header).encode()] * bool(file.header)
    framed = b"\n" + ids
    if any(b"\n" + text + b"\n" in framed for text in special) or any(line.encode() in lines for line in file.skipped):
        return None
    return ids


def _normal_lines(reader: LineReader) -> bytes | None:
    """Return the batch in normalised UTF-8 with line feeds, or None if it has bad bytes or unusual spaces."""
    try:
        text = reader.data.decode(reader.encoding)
    except UnicodeDecodeError:
        return None
    if not text.isascii() and _WIDE_SPACE.search(text := unicodedata.normalize("NFC", text)):
        return None
    text = text.replace("\r\n", "\n") if "\r" in text else text
    return (text if text.endswith("\n") else text + "\n").encode()
