"""The connector for JSON Lines, `Jsonl`."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from iceflow.io.files.decoding.json_lines import json_values
from iceflow.io.files.decoding.text import Charset, LineReader, RecordReader
from iceflow.io.files.jsonl_sink import JsonlSink
from iceflow.io.files.lines import TextFile, checked_types
from iceflow.io.files.paths import PathArgument
from iceflow.io.files.reading.source import FileSource
from iceflow.io.files.writing.output_file import Existing
from iceflow.model.errors import ConfigError
from iceflow.model.kinds import stored_as
from iceflow.runtime.actors.connectors import Sink, Source

if TYPE_CHECKING:
    import pyarrow as pa

    from iceflow.io.files.typed.schema import ColumnTypes


class Jsonl(TextFile):
    """Reads or writes one JSON value on each line. Blank lines are skipped.

    `path` is a file, a glob, or `-` for standard input or output. With `types`, which maps keys to Python or Arrow
    types, a source reads only those keys of each object, and gives them as Arrow columns.
    """

    def __init__(
        self,
        path: PathArgument,
        *,
        types: Mapping[str, Any] | None = None,
        follow: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        existing: Existing = None,
    ) -> None:
        super().__init__(path, follow=follow, encoding=encoding, errors=errors, existing=existing)
        self._types = checked_types(types)

    def as_source(self) -> Source[Any]:
        self._require_readable()
        if self._types is not None:
            return TypedJsonlSource(self.path, self.charset, self._types, follow=self.follow)
        return JsonlSource(self.path, self.charset, follow=self.follow)

    def as_sink(self) -> Sink[Any]:
        self._require_writable()
        if self._types is not None:
            raise ConfigError(f"`types` is for reading; remove it from the sink that writes {self.path}")
        return JsonlSink(self.path, self.charset, self.existing)


@stored_as("JsonlSource")
class JsonlSource(FileSource[Any]):
    """Parses each line as JSON. It refuses a file that is one JSON document."""

    splits = True

    def parse(self, lines: list[str], numbers: Sequence[int], reader: LineReader) -> list[Any]:
        return json_values(lines, numbers, reader, json.JSONDecoder())[0]


@stored_as("JsonlSource")
class TypedJsonlSource(JsonlSource):
    """Gives JSON objects as Arrow columns."""

    gives_columns = True

    def __init__(self, path: str, charset: Charset, types: "ColumnTypes", *, follow: bool) -> None:
        super().__init__(path, charset, follow=follow)
        self._types = types

    def arrow_schema(self) -> "pa.Schema":
        return self._types.schema

    def reading_options(self) -> Mapping[str, object]:
        return {**super().reading_options(), "types": self._types.as_text()}

    def records(self, reader: LineReader, format_state: Any) -> RecordReader[Any]:
        from iceflow.io.files.typed.jsonl import TypedJsonl

        return TypedJsonl(reader, self._types, format_state, follows=self.endless)
