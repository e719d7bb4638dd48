"""The connected components of a graph. Incremental collections keep them up to date as edges are added and removed.

For a fixed graph, the dataflow is in `graphs/labels.py`.
"""

import re
import reprlib
from collections.abc import Callable
from typing import Any
from zlib import crc32

import iceflow as ice
from iceflow.io.notation import Notation
from iceflow.model.errors import MissingChoice
from iceflow.model.kinds import stored_as
from iceflow.model.tags import MAX_EPOCH

from .readers.graphs.settings import Header, Weighing, Weights
from .readers.tables import SPACE, TableRows, TableSource, delimiter_in, fields

Pair = tuple[int, int]
Row = tuple[int, list[tuple[Pair, bool]]]  # an epoch, and at most one edge with whether it is added or removed

ROUNDS_OF_A_TURN = 10**6  # rounds without changes cost nothing
ROW = re.compile(r"([0-9]{1,19})(?:\s+([+-])\s+(-?[0-9]{1,99})\s+(-?[0-9]{1,99}))?")


def components(edges: ice.Collection[Pair], turn: Callable[[int], int] = lambda node: 0) -> ice.Collection[Pair]:
    """Label each node with the leader of its component, which is the smallest of the nodes with the earliest turn.

    In each round, a node takes the best of its own id and its neighbours' labels. An id enters the loop only in its
    turn. If the node has a label by then, the id spreads nowhere.
    """
    links = edges.flat_map(lambda edge: [edge, (edge[1], edge[0])])
    nodes = links.map(lambda link: (link[0], link[0])).distinct(name="nodes")

    def best(node: int, offered: dict[int, int]) -> list[int]:
        return [min(offered, key=lambda label: (turn(label), label))]

    def spread(loop: ice.CollectionLoop, labels: ice.Collection[Pair]) -> ice.Collection[Pair]:
        offers = labels.join(loop.enter(links), name="offers").map(lambda match: (match[1][1], match[1][0]))
        own_ids = loop.enter(nodes, at=lambda pair: turn(pair[0]) * ROUNDS_OF_A_TURN)
        return offers.concat(own_ids).reduce(best, name="least")

    return nodes.iterate(spread, name="labels")


def drawn_turn(node: int) -> int:
    """Each turn has about twice the nodes of the one before, so few ids of a component spread, whatever the ids are."""
    return crc32(b"%d" % node).bit_length()


def named_by_smallest(labels: ice.Collection[Pair]) -> ice.Collection[Pair]:
    """Replace each label by the smallest node that has it."""
    members = labels.map(lambda pair: (pair[1], pair[0]))
    smallest = members.reduce(lambda label, nodes: [min(nodes)], name="smallest")
    return members.join(smallest, name="names").map(lambda match: match[1])


class Changes(TableSource[Row]):
    """Reads rows such as `0 + 4 7`. They hold only integers and signs, so each row shows its own delimiter."""

    epoch = 0  # of the last row

    def open(self, context: ice.Context, position: Any) -> None:
        self.epoch, place = position or (0, None)
        super().open(context, place)

    def position(self) -> Any:
        return self.epoch, super().position()

    def convert(self, lines: TableRows[Row]) -> list[Row]:
        rows: list[Row] = []
        for index, text in enumerate(map(str.strip, lines.texts)):
            row = ROW.fullmatch(text) or ROW.fullmatch(_spaced(text))
            if not row or (epoch := int(row[1])) > MAX_EPOCH:
                header = "" if lines.layout else f"pass {lines.skip_option_for(index)} if it is a title or a header, "
                lines.fail(
                    index,
                    f"a change is an epoch, + or -, and two integers, as in '0 + 4 7', not {reprlib.repr(text)}; "
                    f"{header}correct the line, or start it with # to leave it out",
                )
            if epoch < self.epoch:
                lines.fail(index, f"epoch {row[1]} follows {self.epoch}; sort rows by epoch")
            self.epoch, lines.layout = epoch, True
            if row[2] is None:
                rows.append((epoch, []))
            else:
                a, b = int(row[3]), int(row[4])
                rows.append((epoch, [((a, b) if a < b else (b, a), row[2] == "+")]))
        return rows


def _spaced(text: str) -> str:
    """Return the row with spaces for its delimiters, or unchanged if a field is not one word."""
    cells = fields(text, delimiter_in(text) or SPACE)
    return " ".join(cells) if all(len(cell.split()) == 1 for cell in cells) else text


class Present(ice.Actor):
    """Keeps the set of edges, and passes on only the rows that change it. They come in order, from one sender."""

    def on_recv(self, port: str, records: list[tuple[Pair, bool]], tag: ice.Tag) -> None:
        present, changes = self.state.by_key("present"), []
        for edge, wanted in records:
            if wanted and edge not in present:
                present.put(edge, None)
                changes.append((edge, 1))
            elif not wanted and edge in present:
                del present[edge]
                changes.append((edge, -1))
        self.send_by("out", changes, tag)


@stored_as("Rows")
class SortedRows(ice.Actor):
    """Sends each epoch's changes once it is complete, sorted by node, with a node's old label before its new one."""

    def on_recv(self, port: str, records: list[tuple[Pair, int]], tag: ice.Tag) -> None:
        self.state.as_list("rows", tag=tag).extend((node, diff, label) for (node, label), diff in records)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        rows = sorted(self.state.as_list("rows", tag=tag))
        self.send_by("out", [(tag.epoch, "+" if diff > 0 else "-", node, label) for node, diff, label in rows], tag)
        self.state.drop("rows", tag=tag)


def build(
    changes: str | None = None,
    output: str = "-",
    instances: int = 1,
    encoding: str = "utf-8",
    skip: int = 0,
    edges: str | None = None,
    delimiter: str = "auto",
    header: Header = "auto",
    weights: Weights = "auto",
    sides: str = "auto",
    decimal: str | None = None,
    thousands: str | None = None,
) -> ice.Flow:
    if edges is not None and changes is None:
        from .graphs.blocks import EdgeBlocks  # only this form needs NumPy, which takes a while to import
        from .graphs.labels import label_nodes

        weighing: Weighing = "used" if weights == "use" else "irrelevant"
        notation = Notation(decimal or ".", thousands)
        file = EdgeBlocks(
            edges, encoding, skip, delimiter, header, weights, sides, weighing=weighing, notation=notation
        )
        flow = ice.Flow("components")
        label_nodes(flow, file, instances).sink(ice.io.Lines(output), name="write")
        return flow
    if changes is None:
        raise MissingChoice("changes", "edges")
    if edges is not None:
        raise ice.ConfigError("pass either -p edges=FILE for a fixed graph, or -p changes=FILE for one that changes")
    if {delimiter, header, weights, sides} != {"auto"} or decimal or thousands:
        raise ice.ConfigError("delimiter, header, weights, sides, decimal and thousands are for edges, not for changes")
    return _follow_changes(changes, output, instances, encoding, skip)


def _follow_changes(changes: str, output: str, instances: int, encoding: str, skip: int) -> ice.Flow:
    flow = ice.Flow("components")
    file = Changes(changes, encoding, skip)
    rows = flow.source(file, epoch=lambda row: row[0], name="changes").flat_map(lambda row: row[1])
    edges = ice.Collection[Pair](rows.keyed_partition().apply(Present(), name="edges", instances=instances))
    labels = named_by_smallest(components(edges, drawn_turn)).changes(name="sums")
    labels.apply(SortedRows(), name="rows").sink(ice.io.Lines(output), name="write")
    return flow
