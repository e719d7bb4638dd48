"""PageRank, on `iterate`. Ranks start at 1/n, and the rank of nodes without links is spread evenly.

A node shares its rank between its links in proportion to their weights.
"""

import operator
from collections import defaultdict
from itertools import chain
from typing import Any

import iceflow as ice
from iceflow.io.notation import Notation

from .edges import Edges
from .readers.graphs.settings import Edge, Header, Weights

Ranks = ice.TSet[tuple[str, float]]
Links = set[str] | dict[str, float]  # where a node links to, with the weights if there are any
Linked = tuple[str, tuple[float, Links]]  # a node, its rank, and where it links to


class Rank(ice.Actor):
    """Computes each node's new rank when a round is complete, from its shares and the totals over all nodes."""

    inputs = ("shares", "totals")

    def __init__(self, damping: float) -> None:
        self.damping = damping

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        sums = self.state.by_key(port, tag=tag) if port == "shares" else self.state.as_dict(port, tag=tag)
        sums.fold(records, operator.add)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        totals, shares = self.state.as_dict("totals", tag=tag), self.state.by_key("shares", tag=tag)
        base = (1 - self.damping + self.damping * totals["dangling"]) / totals["nodes"]
        self.send_by("out", [(node, base + self.damping * share) for node, share in shares.items()], tag)
        self.state.drop("totals", tag=tag)
        self.state.drop("shares", tag=tag)


def links_of(batch: list[Edge]) -> list[tuple[str, Links]]:
    links: defaultdict[str, set[str]] = defaultdict(set)
    weighted: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for edge in batch:
        if len(edge) == 2:
            links[edge[0]].add(edge[1])
        elif len(edge) == 3 and edge[2]:
            weights = weighted[edge[0]]
            weights[edge[1]] = weights.get(edge[1], 0.0) + edge[2]
    nodes = dict.fromkeys(chain.from_iterable(edge[:2] for edge in batch))
    return [*((node, links.get(node) or set()) for node in nodes), *weighted.items()]


def merge_links(ours: Links, theirs: Links) -> Links:
    """Merge two sets of a node's links. A repeated edge counts once, unless it has weights, which add up."""
    if isinstance(ours, set) and isinstance(theirs, set):
        ours |= theirs
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        for target, weight in theirs.items():
            ours[target] = ours.get(target, 0.0) + weight
    elif ours and theirs:
        raise ice.InputError("some edge files have weights and others have none; pass -p weights=use or weights=ignore")
    return ours or theirs


def shares_of(batch: list[Linked]) -> list[tuple[str, float]]:
    shares = {node: 0.0 for node, _ in batch}  # a node that nobody links to still has a rank
    for _, (rank, targets) in batch:
        if isinstance(targets, dict):
            total = sum(targets.values())
            for target, weight in targets.items():
                shares[target] = shares.get(target, 0.0) + rank * (weight / total)
        else:
            for target in targets:
                shares[target] = shares.get(target, 0.0) + rank / len(targets)
    return list(shares.items())


def totals_of(batch: list[Linked]) -> list[tuple[str, float]]:
    return [("nodes", len(batch)), ("dangling", sum(rank for _, (rank, targets) in batch if not targets))]


def build(
    edges: str,
    rounds: int,
    damping: float = 0.85,
    output: str = "-",
    encoding: str = "utf-8",
    skip: int = 0,
    delimiter: str = "auto",
    header: Header = "auto",
    weights: Weights = "auto",
    sides: str = "auto",
    decimal: str | None = None,
    thousands: str | None = None,
) -> ice.Flow:
    if not 0 <= damping <= 1:
        raise ice.ConfigError(f"damping is a probability, from 0 to 1, not {damping}")
    flow = ice.Flow("pagerank")

    def rank(linked: ice.TSet[Linked], damping: float, name: str) -> Ranks:
        flow.actor(Rank(damping), name=name, instances=2)
        flow.connect(linked.map_batch(shares_of), f"{name}.shares", link="keyed_partition")
        flow.connect(linked.map_batch(totals_of), f"{name}.totals", link="broadcast")
        return flow.output(name)

    def one_round(loop: ice.Loop, ranks: Ranks) -> Ranks:
        return rank(ranks.join(loop.enter(links), name="join"), damping, "rank")

    notation = Notation(decimal or ".", thousands)
    file = Edges(edges, encoding, skip, delimiter, header, weights, sides, weighing="used", notation=notation)
    read = flow.source(file, name="edges")
    links = read.map_batch(links_of).keyed_reduce(merge_links, name="links", instances=2)
    equal = rank(links.map(lambda pair: (pair[0], (0.0, pair[1]))), 0.0, "start")  # undamped, all get 1/n
    equal.iterate(one_round, rounds=rounds, name="round").sink(ice.io.Lines(output), name="write")
    return flow
