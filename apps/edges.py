"""The source that reads edge files for the graph apps: plain lists, and KONECT, Matrix Market and SNAP files."""

import re
import reprlib
import unicodedata
from collections.abc import Mapping
from itertools import islice
from typing import Any

import iceflow as ice
from iceflow.io.files.decoding.text import LineReader
from iceflow.io.notation import Notation
from iceflow.io.positions import decode_position, encode_position

from .readers.graphs.clean_lines import clean_ids, may_have_clean_lines
from .readers.graphs.formats import BANNER, MATRIX_MARKET
from .readers.graphs.plain_lists import EdgeList
from .readers.graphs.settings import Edge, EdgeFileState, EdgeOptions, Header, Weighing, Weights
from .readers.graphs.weights import EdgeWeights, both_ways
from .readers.tables import NO_ROW, TableRows, TableSource, fields

_PERCENT_COMMENT = re.compile(r"\s*%(?![0-9A-F]{2})")  # and not a percent-encoded id
_NODES_AT_ONCE = 2**16
_PIECE_BYTES = 2**14  # an unusual line has about this much of its surroundings read row by row


class Edges(TableSource[Edge]):
    """Gives the pair (from, to) for each edge. An undirected edge gives a pair for each direction.

    `weighing` says what weights mean to the flow:

    - "unsupported": they would change its answer, so a file with weights is refused unless `weights` is "ignore".
    - "irrelevant": the weights that a file declares are ignored.
    - "used": a weighted edge is a triple, and each node that a file declares is a record of its own.
    """

    def __init__(
        self,
        path: str,
        encoding: str = "utf-8",
        skip: int = 0,
        delimiter: str = "auto",
        header: Header = "auto",
        weights: Weights = "auto",
        sides: str = "auto",
        *,
        weighing: Weighing = "unsupported",
        notation: Notation | None = None,
    ) -> None:
        super().__init__(path, encoding, skip, delimiter)
        if header not in (True, False, "auto"):
            raise ice.ConfigError(f"header is true, false or auto, not {header!r}")
        choices = ("auto", "ignore", "use") if weighing == "used" else ("auto", "ignore")
        if weights not in choices:
            raise ice.ConfigError(f"weights is {' or '.join(choices)} for this app, not {weights!r}")
        if sides != "auto" and not re.fullmatch(r"([^\s,]*[^\s\d,]),(?!\1$)[^\s,]*[^\s\d,]", sides):
            raise ice.ConfigError(f"sides is two different names that end in no digit, as in user,item, not {sides!r}")
        self.options = EdgeOptions(self.delimiter, header, weights, sides, weighing, notation or Notation())

    def stored_options(self) -> Mapping[str, object]:
        own = {name: getattr(self.options, name) for name in ("header", "weights", "sides")}
        return {**super().stored_options(), **own}

    def gives_declared_nodes(self) -> bool:
        return self.options.weighing == "used"

    def records(self, reader: LineReader, format_state: Any) -> "EdgeRows":
        return EdgeRows(self, reader, format_state)


class EdgeRows(TableRows[Edge]):
    """Reads one edge file. Its `format_state` is an `EdgeFileState`."""

    def __init__(self, edges: Edges, reader: LineReader, format_state: Any) -> None:
        super().__init__(edges, reader, None)
        self._options = edges.options
        self._gives_declared_nodes = edges.gives_declared_nodes()
        self._file = file = decode_position(format_state or (), EdgeFileState)
        self._list = EdgeList(self, edges.options, file)
        self._weights = EdgeWeights(self, edges.options, file)

    def format_state(self) -> Any:
        return encode_position(self._file)

    def read_batch(self) -> list[Edge]:
        if not may_have_clean_lines(self._options, self._file):
            return self.from_edges(super().read_batch())
        if (records := self._read_clean_lines()) is not None:
            return records
        records = []
        for _ in self.reader.pieces(_PIECE_BYTES):
            records += self._read_clean_lines() or self.from_edges(super().read_batch())
        return records

    def from_edges(self, edges: list[Edge]) -> list[Edge]:
        """Return the records for edges that were read row by row. A subclass may give them another form."""
        return edges

    def from_clean_ids(self, lines: bytes, *, undirected: bool) -> list[Edge]:
        """Return the records for edges whose ends are given in turn, each on a line."""
        ends = iter(lines[:-1].decode().split("\n"))
        pairs: list[Edge] = list(zip(ends, ends, strict=True))
        return both_ways(pairs) if undirected else pairs

    def _read_clean_lines(self) -> list[Edge] | None:
        file = self._file
        if not may_have_clean_lines(self._options, file) or (ids := clean_ids(self.reader, file)) is None:
            return None
        if file.possible_header:
            file.possible_header = file.possible_header.after(ids[:-1].decode().split("\n"))
        return self.from_clean_ids(ids, undirected=bool(file.declared.mirror))

    def find_rows(self, lines: list[str], first: int) -> list[int]:
        file, top = self._file, 0
        while file.delimiter is None and top < len(lines) and self._is_above_rows(lines[top], first + top):
            top += 1
        lines, first = lines[top:], first + top
        if file.declared.format:
            for number, line in enumerate(lines, first):
                if "%" in line and BANNER.fullmatch(line):
                    self.fail_at(number, "another graph begins here; keep each graph in a file of its own")
            return [
                n for n, line in enumerate(lines, first) if not NO_ROW.match(line) and not line.lstrip().startswith("%")
            ]
        if b"#" in self.reader.data:
            for number, line in enumerate(lines, first):
                if "#" in line:
                    self._list.look_for_hash_ids(line, number)
        return [n for n, line in enumerate(lines, first) if not NO_ROW.match(line)]

    def convert(self) -> list[Edge]:
        file = self._file
        if not self.reader.data.isascii():
            self.texts = [unicodedata.normalize("NFC", text) for text in self.texts]
        if at_top := file.delimiter is None:
            file.delimiter, file.quoted = self._list.choose_delimiter()
        assert file.delimiter is not None
        rows = (
            [fields(text, file.delimiter) for text in self.texts] if file.quoted else list(map(str.split, self.texts))
        )
        if file.declared.format:
            return self._weights.records(self._declared_rows(rows), at_top=at_top)
        return self._weights.records(self._list.edges_among(rows, at_top=at_top), at_top=at_top)

    def finish(self) -> list[Edge] | None:
        file, declared = self._file, self._file.declared
        if file.finished:
            return None
        self._list.check_end()
        if declared.awaits_sizes:
            self.fail_at(1, "the Matrix Market file ends before its line of sizes; get the whole file")
        if declared.edges is not None and (
            file.rows < declared.edges or (file.rows > declared.edges and declared.format == MATRIX_MARKET)
        ):
            self.fail_at(
                1,
                f"this {declared.format} file declares {declared.edges} edges and has {file.rows}; "
                f"get the whole file, or correct its line of sizes if it was changed on purpose",
            )
        file.finished = True
        one_range = declared.bipartite or declared.sources == declared.targets
        if not (self._gives_declared_nodes and file.numbered and one_range):
            return None
        sizes = dict(zip(self._prefixes(), (declared.sources, declared.targets), strict=True))
        nodes = ((f"{prefix}{n}",) for prefix, size in sizes.items() for n in range(1, size + 1))
        groups = iter(lambda: list(islice(nodes, _NODES_AT_ONCE)), [])
        return [record for group in groups for record in self.from_edges(group)] or None

    def _is_above_rows(self, line: str, number: int) -> bool:
        """Take in a line at the top of the file, and return whether it comes before the first row.

        A file that declares its format shows by itself where its rows begin, so `skip` does not apply to it.
        """
        file, before = self._file, self._file.declared
        try:
            file.declared = before.after(line)
        except ValueError as error:
            self.fail_at(number, str(error))
        if file.declared.bipartite and self._options.sides == "auto":
            self.fail_at(
                number,
                "the graph is bipartite, so the same id in the two columns is two nodes; "
                "name the two sides, as in -p sides=user,item, which gives the nodes user1 and item1",
            )
        if before.awaits_sizes or _PERCENT_COMMENT.match(line) or (before.format and line.lstrip().startswith("%")):
            return True
        if number <= self._table.skip and not before.format:
            file.skipped = file.skipped if NO_ROW.match(line) else (line,)
            return True
        self._list.look_for_hash_ids(line, number)
        return bool(NO_ROW.match(line))

    def _declared_rows(self, rows: list[list[str]]) -> list[list[str]]:
        """Check the rows of a KONECT or Matrix Market file against its declaration, and turn indices into node ids."""
        file, declared = self._file, self._file.declared
        file.rows += len(rows)
        width = {"pattern": 2, "complex": 4}.get(declared.values, 3)
        prefixes, sizes = self._prefixes(), (declared.sources, declared.targets)
        for index, row in enumerate(rows):
            if len(row) < 2 or (declared.format == MATRIX_MARKET and len(row) != width):
                self.fail(
                    index,
                    f"{reprlib.repr(self.texts[index])} is not a row of a {declared.format} file of the type "
                    f"{declared.values!r}; correct this line or the first",
                )
            for side in (0, 1):
                node = row[side]
                if node.isdecimal() and len(node) < 19 and 0 < (number := int(node)) <= sizes[side]:
                    node = str(number)
                elif declared.format == MATRIX_MARKET:
                    self.fail(index, f"{reprlib.repr(node)} is not an index from 1 to {sizes[side]}; correct the line")
                else:
                    file.numbered = False
                row[side] = prefixes[side] + node
        return rows

    def _prefixes(self) -> list[str]:
        return self._options.sides.split(",") if self._file.declared.bipartite else ["", ""]
