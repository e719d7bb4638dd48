"""`JsonlSink`, which writes records as JSON Lines."""

from typing import TYPE_CHECKING, Any

from iceflow.codec.plain_values import UNWRITABLE
from iceflow.io.files.writing.column_sink import ColumnSink
from iceflow.io.json_text import encode_json, plain_json_lines, to_json_lines
from iceflow.model.kinds import stored_as

if TYPE_CHECKING:
    import pyarrow as pa

_UNICODE_LINE_ENDS = "\x85\u2028\u2029"  # JSON allows them raw, but some readers end a line there
_UNUSUAL_TEXT = rf'["\\\x00-\x1f{_UNICODE_LINE_ENDS}]'


@stored_as("JsonlSink")
class JsonlSink(ColumnSink):
    """Writes each record as a line of JSON."""

    def format(self, records: list[Any]) -> str:
        try:
            return _with_escaped_line_ends(to_json_lines(records))
        except UNWRITABLE as error:
            raise self.unwritable(records[0], error) from None

    def encode_plain(self, records: list[Any]) -> bytes | None:
        text = plain_json_lines(records)
        return None if text is None else self.encode_text(_with_escaped_line_ends(text))

    def format_columns(self, table: "pa.Table") -> str | None:
        from iceflow.io.files.writing.column_text import FieldStyle, fields_of, lines_of

        style = FieldStyle(_spell, _UNUSUAL_TEXT, quote='"')
        parts: list[pa.Array | str] = []
        for key, column in zip(_spell(table.column_names), table.columns, strict=True):
            parts += [f",{key}:" if parts else f"{{{key}:", fields_of(column, style)]
        return lines_of(parts, "", "}\n")

    def encode_text(self, text: str) -> bytes:
        return encode_json(text, self.charset.encoding)


def _spell(values: list[Any]) -> list[str]:
    return _with_escaped_line_ends(to_json_lines(values)).split("\n")[:-1]


def _with_escaped_line_ends(text: str) -> str:
    if not text.isascii():
        for end in _UNICODE_LINE_ENDS:
            text = text.replace(end, f"\\u{ord(end):04x}")
    return text
