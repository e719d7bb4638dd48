"""Edge files, for the graph apps."""

import reprlib

import iceflow as ice
from iceflow.io.reading import FileSource
from iceflow.io.text import Charset, LineReader

Edge = tuple[str, str]


class Edges(FileSource[Edge]):
    """(from, to) of each line of two whitespace-separated columns. Blank lines and `#` comments are passed over."""

    def __init__(self, path: str) -> None:
        super().__init__(path, Charset.checked("utf-8", "strict"))

    def parse(self, lines: list[str], reader: LineReader) -> list[Edge]:
        edges = []
        for index, line in enumerate(lines):
            columns = line.split()
            if not columns or columns[0].startswith("#"):
                continue
            if len(columns) != 2:
                raise ice.InputError(
                    f"{reader.place(index)}: an edge is two columns, from and to, separated by spaces or a tab, but "
                    f"{reprlib.repr(line)} has {len(columns)}; correct the line, or start it with # to leave it out"
                )
            edges.append((columns[0], columns[1]))
        return edges
