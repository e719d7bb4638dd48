"""`Lines`: plain text."""

from typing import Any

from iceflow.engine.connectors import Source
from iceflow.io.paths import PathArgument, path_text
from iceflow.io.reading import FileSource
from iceflow.io.text import Charset, LineReader
from iceflow.io.writing import FileSink


class Lines:
    """Lines of text, without their ends, in a file, the files of a glob, or `-` for standard input or output.

    As a sink it writes a tuple or list as a tab-separated row, and any other record as `str` shows it.
    """

    def __init__(self, path: PathArgument, *, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.path = path_text(path)
        self.charset = Charset.checked(encoding, errors)

    def as_source(self) -> Source[str]:
        return LinesSource(self.path, self.charset)

    def as_sink(self) -> FileSink[Any]:
        return LinesSink(self.path, self.charset)


class LinesSource(FileSource[str]):
    def parse(self, lines: list[str], reader: LineReader) -> list[str]:
        return lines


class LinesSink(FileSink[Any]):
    def format(self, records: list[Any]) -> str:
        try:
            return "\n".join(records) + "\n"
        except TypeError:
            rows = ["\t".join(map(str, r)) if isinstance(r, (tuple, list)) else str(r) for r in records]
            return "\n".join(rows) + "\n"
