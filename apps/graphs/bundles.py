"""Bundles of edges, and the source that reads an edge file as such bundles."""

from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from iceflow.codec.keys.groups import hashes_of
from iceflow.io.files.decoding.text import LineReader
from iceflow.model.kinds import kind_of, stored_as
from iceflow.model.limits import KEY_GROUPS

from ..edges import EdgeRows, Edges
from ..readers.graphs.settings import Edge
from .ids import Ids

# Edges that come from nodes of one key group, so `keyed_partition` sends the bundle where it would send each of them.
# It has the first edge's first end, and the lines of all further ends. So a single edge is a bundle too.
Bundle: TypeAlias = tuple[str, str]


def ends_of(bundles: list[Bundle]) -> tuple[Ids, Ids]:
    """Return the nodes that the edges come from, and those that they lead to."""
    return _in_two(Ids.from_texts(chain.from_iterable(bundles)))


def _in_two(ends: Ids) -> tuple[Ids, Ids]:
    return ends.take(np.arange(0, len(ends), 2)), ends.take(np.arange(1, len(ends), 2))


@stored_as(kind_of(Edges))
class EdgeBundles(Edges):
    """Gives a `Bundle` for each key group in place of the edges of each batch of ordinary lines."""

    def records(self, reader: LineReader, format_state: Any) -> EdgeRows:
        return _BundleRows(self, reader, format_state)


class _BundleRows(EdgeRows):
    def from_clean_ids(self, lines: bytes, *, undirected: bool) -> list[Edge]:
        ends = Ids.from_lines(lines)
        if undirected:
            ends += ends.take(np.arange(len(ends)) ^ 1)
        sources = _in_two(ends)[0].to_lines()[:-1].split(b"\n")  # text has the same hash as its UTF-8
        groups = np.fromiter(hashes_of(sources), np.int64, len(sources)) % KEY_GROUPS
        return [text.partition("\n")[::2] for _, text in ends.texts_by_group(np.repeat(groups, 2))]
