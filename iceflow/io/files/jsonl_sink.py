"""`JsonlSink`, which writes records as JSON Lines."""

from typing import Any

from iceflow.codec.plain_values import UNWRITABLE
from iceflow.io.files.writing.sink import FileSink
from iceflow.io.json_text import encode_json, plain_json_lines, to_json_lines
from iceflow.model.kinds import stored_as

_UNICODE_LINE_ENDS = "\x85\u2028\u2029"  # JSON allows them raw, but some readers end a line there


@stored_as("JsonlSink")
class JsonlSink(FileSink[Any]):
    """Writes each record as a line of JSON."""

    def format(self, records: list[Any]) -> str:
        try:
            return _with_escaped_line_ends(to_json_lines(records))
        except UNWRITABLE as error:
            raise self.unwritable(records[0], error) from None

    def encode_plain(self, records: list[Any]) -> bytes | None:
        text = plain_json_lines(records)
        return None if text is None else self.encode_text(_with_escaped_line_ends(text))

    def encode_text(self, text: str) -> bytes:
        return encode_json(text, self.charset.encoding)


def _with_escaped_line_ends(text: str) -> str:
    if not text.isascii():
        for end in _UNICODE_LINE_ENDS:
            text = text.replace(end, f"\\u{ord(end):04x}")
    return text
