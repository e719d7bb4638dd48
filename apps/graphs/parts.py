"""The base of the actors among whose instances a graph is divided, and how records are addressed to those."""

from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import iceflow as ice
from iceflow.codec.keys.groups import group_owners, key_group

from .blocks import Block
from .ids import Ids

Numbers = NDArray[np.int32]  # of nodes, within one instance

_LEAST_WAITING_BYTES = 2**22


class Subgraph(NamedTuple):
    """The edges of one instance. Their ends are indices in `ids`, which has no repeats."""

    ids: Ids
    sources: Numbers
    targets: Numbers


@cache
def address(instance: int, instances: int) -> int:
    """Return a key that `keyed_partition` sends to this instance, which counts from 0."""
    return next(key for key in count() if group_owners(instances)[key_group(key)] == instance)


def to_owners(block: Block, instances: int) -> Iterator[tuple[int, Block]]:
    """Divide a block, and address each edge to the instance that owns the node that it comes from."""
    ends, weights = Ids.from_bytes([block[0]]), block[1]
    pairs = np.arange(len(ends)).reshape(-1, 2)
    owners = ends.take(pairs[:, 0]).owners(instances)
    for owner in np.flatnonzero(np.bincount(owners)).tolist():
        own = np.flatnonzero(owners == owner)
        part = ends.take(pairs[own].ravel()).to_bytes(), None if weights is None else weights[own]
        yield address(owner, instances), part


class GraphPart(ice.Actor):
    """Keeps the edges that one instance is given, as pairs of numbers, and each of their nodes' ids once.

    Nodes are numbered in the order in which they came. Numbering takes time for every id known so far, so blocks wait
    until they are as large as those. The numbered state only grows, so a commit writes only what is new.
    """

    def why_fixed(self) -> str:
        return "the graph is divided among its instances as it is read; start a new run with another `instances`"

    def add_edges(self, blocks: list[Block]) -> None:
        waiting = self.state.as_list("waiting")
        waiting.extend(ends for ends, _ in blocks)
        if sum(map(len, waiting)) >= max(sum(map(len, self.state.as_list("ids"))), _LEAST_WAITING_BYTES):
            self._number_waiting_edges()

    def subgraph(self) -> Subgraph:
        self._number_waiting_edges()
        ends = np.frombuffer(b"".join(self.state.as_list("ends")), "<i4")
        return Subgraph(Ids.from_bytes(self.state.as_list("ids")), ends[0::2], ends[1::2])

    def drop_edges(self) -> None:
        for name in ("waiting", "ids", "ends"):
            self.state.drop(name)

    def _number_waiting_edges(self) -> None:
        known, waiting = self.state.as_list("ids"), self.state.as_list("waiting")
        if waiting:
            ids, numbers = Ids.from_bytes([*known, *waiting]).distinct()
            self.state.as_list("ends").append(numbers[len(Ids.from_bytes(known)) :].astype("<i4").tobytes())
            known.append(ids.to_bytes()[sum(map(len, known)) :])
            waiting.clear()


def without_addresses(records: list[tuple[int, Any]]) -> list[Any]:
    return [record for _, record in records]
