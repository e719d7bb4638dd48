"""`Jsonl`: one JSON value a line."""

import dataclasses
import json
import reprlib
from typing import Any

from iceflow.engine.connectors import Sink, Source
from iceflow.io.paths import PathArgument, path_text
from iceflow.io.reading import FileSource
from iceflow.io.text import Charset, LineReader
from iceflow.io.writing import FileSink
from iceflow.model.errors import InputError

_BETWEEN = "iceflow: next record"
_UNICODE_LINE_ENDS = "\x85\u2028\u2029"  # JSON allows them raw, but some readers end a line there


class Jsonl:
    """JSON Lines in a file, the files of a glob, or `-` for standard input or output. Blank lines are passed over."""

    def __init__(self, path: PathArgument, *, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.path = path_text(path)
        self.charset = Charset.checked(encoding, errors)

    def as_source(self) -> Source[Any]:
        return JsonlSource(self.path, self.charset)

    def as_sink(self) -> Sink[Any]:
        return JsonlSink(self.path, self.charset)


class JsonlSource(FileSource[Any]):
    def parse(self, lines: list[str], reader: LineReader) -> list[Any]:
        decode = json.JSONDecoder().raw_decode
        records = []
        for index, line in enumerate(lines):
            if not (text := line.strip(" \t")):
                continue
            try:
                value, end = decode(text)
                if end < len(text):
                    raise json.JSONDecodeError("Extra data", text, end)
            except (ValueError, RecursionError) as error:
                if self.charset.errors != "skip":
                    raise InputError(
                        f"{reader.place(index)}: broken JSON: {_cause(error, line)}; each line must hold one whole "
                        f'value, or pass errors="skip" to leave out those that do not'
                    ) from None
                self.skipped()
            else:
                records.append(value)
        return records


class JsonlSink(FileSink[Any]):
    def format(self, records: list[Any]) -> str:
        text = self._format_together(records) or "\n".join(map(self._format_one, records))
        if not text.isascii():
            for end in _UNICODE_LINE_ENDS:
                text = text.replace(end, f"\\u{ord(end):04x}")
        return text + "\n"

    def _format_together(self, records: list[Any]) -> str | None:
        """One call of the encoder for the batch, with a marker between records that then becomes the line end."""
        marked: list[Any] = [_BETWEEN] * (2 * len(records) - 1)
        marked[::2] = records
        try:
            text = _encode(marked)
        except (TypeError, ValueError, RecursionError):
            return None
        return text[1:-1].replace(f',"{_BETWEEN}",', "\n") if text.count(_BETWEEN) == len(records) - 1 else None

    def _format_one(self, record: Any) -> str:
        try:
            return _encode(record)
        except (TypeError, ValueError, RecursionError) as error:
            cause = "JSON has no NaN or infinity" if "Out of range float" in str(error) else error
            raise InputError(
                f"cannot write {reprlib.repr(record)} to {self._name}: {cause}; convert it in a step before the sink"
            ) from None


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if type(value).__module__ == "numpy" and value.dtype.kind in "biufU" and value.dtype.char != "g":
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _cause(error: Exception, line: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        indent = len(line) - len(line.lstrip(" \t"))
        return f"{error.msg.removesuffix(' at')} at column {indent + error.pos + 1}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":"), default=_plain
).encode
