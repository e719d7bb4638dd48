"""The connected components of a fixed graph, in four exchanges however long the graph's paths are.

1. Each instance of `pieces` gets some of the edges, and labels the pieces that those connect.
2. Each node goes with its labels to its own instance of `nodes`. A node with several labels joins their pieces.
3. `merge` gets only the pairs of labels that were joined, and finds the final label for each.
4. Each instance of `nodes` gets those, and writes the rows of its nodes.

A label is a node, so "this node has that label" is an edge, and every step finds the components of a graph.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import iceflow as ice

from .blocks import Block, EdgeBlocks, blocks_between
from .ids import Ids, Indices
from .order import smallest_of_groups
from .parts import GraphPart, Numbers, Subgraph, to_owners, without_addresses


def roots_of(graph: Subgraph) -> Numbers:
    """Return for each node the least index in its component.

    Each pass hangs every tree under the least root that it has an edge to, and flattens the trees. Any two passes at
    least halve the number of trees that still have edges between them.
    """
    roots, ours, theirs = np.arange(len(graph.ids), dtype=np.int32), graph.sources, graph.targets
    while len(ours):
        np.minimum.at(roots, np.maximum(ours, theirs), np.minimum(ours, theirs))
        while not np.array_equal(higher := roots.take(roots), roots):
            roots = higher
        ours, theirs = roots.take(ours), roots.take(theirs)
        apart = np.flatnonzero(ours != theirs)
        ours, theirs = ours[apart], theirs[apart]
    return roots


def labels_of(graph: Subgraph, candidates: Indices) -> Numbers:
    """Return for each node the smallest of the `candidates` in its component, which must have one."""
    roots = roots_of(graph)
    return smallest_of_groups(graph.ids, candidates, roots)[roots]


def rows_of(block: Block) -> list[tuple[str, str]]:
    ends = iter(Ids.from_bytes([block[0]]))
    return list(zip(ends, ends, strict=True))


class Pieces(GraphPart):
    """Sends an edge from each node to its label, when all edges have come."""

    def on_recv(self, port: str, records: list[Block], tag: ice.Tag) -> None:
        self.add_edges(records)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        graph = self.subgraph()
        nodes = np.arange(len(graph.ids))
        self.send_by("out", blocks_between(graph.ids, nodes, labels_of(graph, nodes)))
        self.drop_edges()


class Nodes(GraphPart):
    """Has the edges from its own nodes to their labels. Only labels can also occur in other instances."""

    inputs, outputs = ("labelled", "merged"), ("joined", "out")

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        self.add_edges(without_addresses(records) if port == "labelled" else records)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        graph = self.subgraph()
        old_labels = np.flatnonzero(np.bincount(graph.targets))
        labels = labels_of(graph, old_labels)
        if tag == tag.in_round(0):
            replaced = old_labels[labels[old_labels] != old_labels]
            self.send_by("joined", blocks_between(graph.ids, replaced, labels[replaced]))
            self.notify_at(tag.in_round(1))
        else:
            own = np.flatnonzero(graph.ids.owners(self.context.instances) == self.context.instance - 1)
            self.send_by("out", blocks_between(graph.ids, own, labels[own]))
            self.drop_edges()


def label_nodes(flow: ice.Flow, file: EdgeBlocks, instances: int) -> ice.TSet[tuple[str, str]]:
    """Return each node of the graph with the smallest node of its component."""

    def addressed(block: Block) -> Iterator[tuple[int, Block]]:
        return to_owners(block, instances)

    labelled = flow.source(file, name="edges").partition().apply(Pieces(), name="pieces", instances=instances)
    if instances == 1:  # its pieces are the components
        return labelled.flat_map(rows_of)
    flow.actor(Nodes(), name="nodes", instances=instances)
    flow.connect(labelled.flat_map(addressed), "nodes.labelled", link="keyed_partition")
    merged = flow.output("nodes.joined").apply(Pieces(), name="merge")
    flow.connect(merged, "nodes.merged", link="broadcast", feedback=True)
    return flow.output("nodes.out").flat_map(rows_of)
