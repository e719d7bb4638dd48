"""Blocks of edges, and the source that reads an edge file as such blocks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iceflow.io.files.decoding.text import LineReader

from ..edges import EdgeRows, Edges
from ..readers.graphs.settings import Edge
from .ids import Ids, Indices

# The bytes of an `Ids` with the two ends of each edge in turn, and the edges' weights, unless none of them has one.
# An edge without a weight has NaN. A node that a file declares is an edge to itself with the weight 0.
Block = tuple[bytes, NDArray[np.float64] | None]

_BLOCK_EDGES = 2**16


def block_of(edges: list[Edge]) -> Block:
    """Make a block of records such as `Edges` gives."""
    if all(len(edge) == 2 for edge in edges):
        lines, weights = "".join([f"{a}\n{b}\n" for a, b in edges]), None
    else:
        triples = [
            edge if len(edge) == 3 else (*edge, math.nan) if len(edge) == 2 else (*edge, *edge, 0) for edge in edges
        ]
        lines, weights = "".join([f"{a}\n{b}\n" for a, b, _ in triples]), np.array([edge[2] for edge in triples], float)
    return Ids.from_lines(lines.encode()).to_bytes(), weights


def blocks_between(ids: Ids, sources: Indices, targets: Indices) -> Iterator[Block]:
    """Yield blocks without weights, of the edges whose ends have these indices in `ids`."""
    ends = np.stack([sources, targets], axis=1)
    for start in range(0, len(ends), _BLOCK_EDGES):
        yield ids.take(ends[start : start + _BLOCK_EDGES].ravel()).to_bytes(), None


class EdgeBlocks(Edges):
    """Gives a `Block` in place of the edges of each batch of lines. That includes the nodes that a file declares."""

    def gives_declared_nodes(self) -> bool:
        return True

    def records(self, reader: LineReader, format_state: Any) -> EdgeRows:
        return _BlockRows(self, reader, format_state)

    def as_pairs(self) -> Edges:
        """Return a source that gives the edges of the same plain list as pairs. `iceflow.migration` uses it."""
        return Edges(self.path, self.charset.encoding, self.skip, self.delimiter or "auto")


class _BlockRows(EdgeRows):
    def read(self, *, wanted: bool) -> list[Any] | None:
        if not (blocks := super().read(wanted=wanted)) or any(weights is not None for _, weights in blocks):
            return blocks
        return [(b"".join(ends for ends, _ in blocks), None)]

    def from_edges(self, edges: list[Edge]) -> list[Any]:
        return [block_of(edges[start : start + _BLOCK_EDGES]) for start in range(0, len(edges), _BLOCK_EDGES)]

    def from_clean_ids(self, lines: bytes, *, undirected: bool) -> list[Any]:
        ends = Ids.from_lines(lines)
        ways = [ends, ends.take(np.arange(len(ends)) ^ 1)] if undirected else [ends]
        return [(way.to_bytes(), None) for way in ways]
