"""Reachability, as the Datalog program

    reach(Y) :- start(Y).
    reach(Y) :- edge(X, Y), reach(X).

Each query has its own tag. No actor waits for a notification before it sends, so no query waits for another, nor
for the last edge; notifications only free state.
"""

import unicodedata
from collections import defaultdict
from typing import Any

import iceflow as ice
from iceflow.model.kinds import stored_as

from .edges import Edges
from .readers.graphs.settings import Header, Weights

Reached = tuple[str, str]  # a node, and the start that it was reached from


class Queries(ice.Actor):
    """Makes a query of each start node, by giving it a tag of its own."""

    def on_recv(self, port: str, records: list[str], tag: ice.Tag) -> None:
        counter = self.state.as_dict("counter")
        for start in records:
            counter["queries"] = counter.get("queries", 0) + 1
            self.send_by("out", [(start, start)], tag.with_(query=counter["queries"]))


@stored_as("DupElim")
class FirstVisits(ice.Actor):
    """Passes each node on once for each query, in whichever round it is first reached."""

    outputs = ("new", "rows")

    def on_recv(self, port: str, records: list[Reached], tag: ice.Tag) -> None:
        seen = self.state.by_key("seen", tag=tag.after_rounds())
        new = {node: start for node, start in records if node not in seen}
        seen.update(dict.fromkeys(new))
        self.send_by("new", new.items(), tag)
        self.send_by("rows", [(start, node) for node, start in new.items()], tag)
        self.notify_at(tag.after_rounds())

    def on_notify(self, tag: ice.Tag) -> None:
        self.state.drop("seen", tag=tag)


@stored_as("Join")
class EdgeJoin(ice.Actor):
    """Joins each reached node X with the edges (X, Y), and sends Y.

    Edges may arrive after a node was reached, so reached nodes are remembered until all edges have been read.
    """

    inputs = ("edge", "reach")

    def on_start(self) -> None:
        # All edges have the first tag, so this notifies when the last has arrived.
        self.notify_at(self.context.first_tag())

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        targets, early = self.state.by_key("targets"), self.state.by_key("early")
        if port == "reach":
            self.send_by("out", [(y, start) for x, start in records for y in targets.peek(x, ())], tag)
            if not self.state.as_set("all edges are here"):
                for x, start in records:
                    early.setdefault(x, []).append((start, tag.epoch, tag.loops, tag["query"]))
            return
        found = defaultdict(list)
        for x, y in records:
            targets.setdefault(x, set()).add(y)
            for start, epoch, loops, query in early.peek(x, ()):
                found[tag.with_(epoch=epoch, loops=loops, query=query)].append((y, start))
        for query_tag, reached in found.items():
            self.send_by("out", reached, query_tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.state.as_set("all edges are here").add(True)
        self.state.drop("early")


def split_starts(line: str) -> list[str]:
    """Split a line at commas, or at spaces if it has no comma. Accents are normalised as in the ids of edges."""
    line = unicodedata.normalize("NFC", line)
    return list(dict.fromkeys(filter(None, map(str.strip, line.split("," if "," in line else None)))))


def build(
    edges: str,
    starts: str,
    output: str = "-",
    encoding: str = "utf-8",
    skip: int = 0,
    delimiter: str = "auto",
    header: Header = "auto",
    weights: Weights = "auto",
    sides: str = "auto",
) -> ice.Flow:
    if edges == starts == "-":
        raise ice.ConfigError("only one of edges and starts can be standard input")
    flow = ice.Flow("reach", dimensions={"query": 0})
    # Epochs close as time passes, so that the state of answered queries is freed while more keep coming.
    lines = ice.io.Lines("-") if starts == "-" else ice.io.Items([starts])
    queries = flow.source(lines, epoch=1.0, name="starts").flat_map(split_starts).apply(Queries(), name="queries")
    flow.actor(FirstVisits(), name="dup-elim", instances=2)
    flow.actor(EdgeJoin(), name="join", instances=2)
    file = Edges(edges, encoding, skip, delimiter, header, weights, sides, weighing="irrelevant")
    read = flow.source(file, name="edges")
    flow.connect(read, "join.edge", link="keyed_partition")
    flow.connect(queries, "dup-elim", link="keyed_partition")
    flow.connect("dup-elim.new", "join.reach", link="keyed_partition")
    flow.connect("join", "dup-elim", link="keyed_partition", feedback=True)
    flow.output("dup-elim.rows").sink(ice.io.Lines(output), name="write")
    return flow
