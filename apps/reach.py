"""Reachability, as the Datalog program

    reach(Y) :- start(Y).
    reach(Y) :- edge(X, Y), reach(X).

Each query has its own tag. No actor waits for a notification before it sends, so no query waits for another, nor
for the last edge; notifications only free state.
"""

import re
import unicodedata
from collections import defaultdict
from itertools import chain, repeat
from typing import Any

import numpy as np

import iceflow as ice
from iceflow.model.kinds import stored_as
from iceflow.runtime.actors.pooling import Pool, Pooling
from iceflow.state.disk_list import DiskList

from .graphs.bundles import EdgeBundles, ends_of
from .graphs.ids import Ids, Indices
from .graphs.index import IdIndex
from .readers.graphs.settings import Header, Weights

Reached = tuple[str, str]  # a node, and the start that it was reached from
Query = tuple[int, int, str]  # its epoch, its number and its start


class Queries(ice.Actor):
    """Makes a query of each start node, by giving it a tag of its own."""

    def on_recv(self, port: str, records: list[str], tag: ice.Tag) -> None:
        counter = self.state.as_dict("counter")
        for start in records:
            counter["queries"] = counter.get("queries", 0) + 1
            self.send_by("out", [(start, start)], tag.with_(query=counter["queries"]))


@stored_as("DupElim")
class FirstVisits(Pooling):
    """Passes each node on once for each query, in whichever round it is first reached."""

    outputs = ("new", "rows")

    def on_start(self) -> None:
        # The nodes that each epoch's queries have seen. One list in the state serves all the queries of an epoch.
        self.seen: dict[int, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for end in self.state.tags("visits"):
            for query, *nodes in self.state.as_list("visits", tag=end):
                self.seen[end.epoch][query].update(nodes)

    def on_recv(self, port: str, records: list[Reached], tag: ice.Tag) -> None:
        self.pool(tag["query"], records, tag)

    def on_pool(self, pool: Pool, tag: ice.Tag) -> None:
        seen, visits = self.seen[tag.epoch], []
        rows: list[tuple[str, str]] = []
        for query, records in pool.items():
            if new := {node for node, _ in records} - seen[query]:
                start = records[0][1]
                seen[query] |= new
                visits.append((query, *new))
                self.send_by("new", [(node, start) for node in new], tag.with_(query=query))
                rows += zip(repeat(start), new)
        self.send_by("rows", rows, tag)
        self.state.as_list("visits", tag=tag.after_rounds()).extend(visits)
        self.notify_at(tag.after_rounds())

    def on_notify(self, tag: ice.Tag) -> None:
        self.seen.pop(tag.epoch, None)
        self.state.drop("visits", tag=tag)


@stored_as("Join")
class EdgeJoin(Pooling):
    """Joins each reached node X with the edges (X, Y), and sends Y.

    Edges may arrive after a node was reached, so reached nodes are remembered until all edges have been read.
    """

    inputs = ("edge", "reach")

    def on_start(self) -> None:
        self.targets = IdIndex()  # the edges, by the nodes that they come from
        self.waiting = IdIndex()  # the nodes that were reached early, each with the number of its query
        self.waiting_queries: dict[str, Query] = {}  # by those numbers
        # What each epoch's queries have sent. It only saves traffic, so a restart may forget it.
        self.sent: dict[int, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        self.edges, self.early = DiskList(self.state, "edges"), DiskList(self.state, "early")
        for bundles in self.edges.parts():
            self.targets.add(*ends_of(bundles))
        for reached in self.early.parts():
            self.wait(reached)
        # All edges have the first tag, so this notifies when the last has arrived.
        self.notify_at(self.context.first_tag())

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        if port == "reach":
            self.pool((tag.epoch, tag["query"], records[0][1]), [node for node, _ in records], tag)
            return
        self.edges.extend(records)
        sources, targets = ends_of(records)
        self.targets.add(sources, targets)
        for edges, numbers in self.waiting.find(sources):
            numbers, places = numbers.distinct()
            self.send_new([self.waiting_queries[number] for number in numbers], targets.take(edges), places, tag)

    def on_pool(self, pool: Pool, tag: ice.Tag) -> None:
        places = np.repeat(np.arange(len(pool)), [len(nodes) for nodes in pool.values()])
        for found, targets in self.targets.find(Ids.from_texts(chain.from_iterable(pool.values()))):
            self.send_new(list(pool), targets, places[found], tag)
        if not self.state.as_set("all edges are here"):
            self.early.extend(list(pool.items()))
            self.wait(list(pool.items()))

    def on_notify(self, tag: ice.Tag) -> None:
        if tag == tag.after_rounds():
            self.sent.pop(tag.epoch, None)
        else:
            self.state.as_set("all edges are here").add(True)
            self.early.clear()
            self.waiting, self.waiting_queries = IdIndex(), {}

    def wait(self, reached: list[tuple[Query, list[str]]]) -> None:
        self.waiting_queries |= {str(query[1]): query for query, _ in reached}
        numbers = Ids.from_texts(chain.from_iterable([str(query[1])] * len(nodes) for query, nodes in reached))
        self.waiting.add(Ids.from_texts(chain.from_iterable(nodes for _, nodes in reached)), numbers)

    def send_new(self, queries: list[Query], nodes: Ids, places: Indices, tag: ice.Tag) -> None:
        """Send each node for the query at its place, unless it has been sent before."""
        for place, lines in nodes.texts_by_group(places):
            epoch, number, start = queries[place]
            if epoch not in self.sent:
                self.notify_at(tag.with_(epoch=epoch).after_rounds())
            sent = self.sent[epoch][number]
            if new := set(lines.split("\n")) - sent:
                sent |= new
                self.send_by("out", zip(new, repeat(start)), tag.with_(epoch=epoch, query=number))


def split_starts(line: str) -> list[str]:
    """Split at commas and line feeds, or at spaces if there is no comma. Accents are normalised as in edges' ids."""
    line = unicodedata.normalize("NFC", line)
    return list(dict.fromkeys(filter(None, map(str.strip, re.split("[,\n]", line) if "," in line else line.split()))))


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
    file = EdgeBundles(edges, encoding, skip, delimiter, header, weights, sides, weighing="irrelevant")
    read = flow.source(file, name="edges")
    flow.connect(read, "join.edge", link="keyed_partition")
    flow.connect(queries, "dup-elim", link="keyed_partition")
    flow.connect("dup-elim.new", "join.reach", link="keyed_partition")
    flow.connect("join", "dup-elim", link="keyed_partition", feedback=True)
    flow.output("dup-elim.rows").sink(ice.io.Lines(output), name="write")
    return flow
