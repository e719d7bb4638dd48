"""Resuming a run of the app `pagerank` or `components` that began in format 1, when they had other graphs.

Their state is spread over the steps of a loop and the objects on their way, so a run keeps its graph until it ends.
"""

import operator
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from iceflow.api.collections import Collection, CollectionLoop
from iceflow.api.flow import Flow, Loop, TSet
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Program

Ranks = TSet[tuple[str, float]]
Linked = tuple[str, tuple[float, set[str]]]  # a node, its rank, and where it links to


@stored_as("Rank")
class Rank(Actor):
    """Computes each node's new rank when a round is complete, from its shares and the totals over all nodes."""

    inputs = ("shares", "totals")

    def __init__(self, damping: float) -> None:
        self.damping = damping

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        sums = self.state.by_key(port, tag=tag) if port == "shares" else self.state.as_dict(port, tag=tag)
        sums.fold(records, operator.add)
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        totals, shares = self.state.as_dict("totals", tag=tag), self.state.by_key("shares", tag=tag)
        base = (1 - self.damping + self.damping * totals["dangling"]) / totals["nodes"]
        self.send_by("out", [(node, base + self.damping * share) for node, share in shares.items()], tag)
        self.state.drop("totals", tag=tag)
        self.state.drop("shares", tag=tag)


def links_of(batch: list[tuple[str, str]]) -> list[tuple[str, set[str]]]:
    links: dict[str, set[str]] = {node: set() for edge in batch for node in edge}
    for source, target in batch:
        links[source].add(target)
    return list(links.items())


def shares_of(batch: list[Linked]) -> list[tuple[str, float]]:
    shares = {node: 0.0 for node, _ in batch}  # a node that nobody links to still has a rank
    for _, (rank, targets) in batch:
        for target in targets:
            shares[target] = shares.get(target, 0.0) + rank / len(targets)
    return list(shares.items())


def totals_of(batch: list[Linked]) -> list[tuple[str, float]]:
    return [("nodes", len(batch)), ("dangling", sum(rank for _, (rank, targets) in batch if not targets))]


def pagerank_of_format_1(program: Program) -> Program:
    """Return the old program for the same parameters as today's `program`."""
    actors: Any = program.actors
    damping, rounds, _ = actors["rank"].stopping
    if rounds is None:  # format 1 always had them, so the state will be refused
        return program
    flow = Flow(program.graph.name)

    def rank(linked: TSet[Linked], damping: float, name: str) -> Ranks:
        flow.actor(Rank(damping), name=name, instances=2)
        flow.connect(linked.map_batch(shares_of), f"{name}.shares", link="keyed_partition")
        flow.connect(linked.map_batch(totals_of), f"{name}.totals", link="broadcast")
        return flow.output(name)

    def one_round(loop: Loop, ranks: Ranks) -> Ranks:
        return rank(ranks.join(loop.enter(links), name="join"), damping, "rank")

    read = flow.source(actors["edges"].source.as_pairs(), name="edges")
    links = read.map_batch(links_of).keyed_reduce(operator.or_, name="links", instances=2)
    equal = rank(links.map(lambda pair: (pair[0], (0.0, pair[1]))), 0.0, "start")  # undamped, all get 1/n
    equal.iterate(one_round, rounds=rounds, name="round").sink(actors["write"].sink, name="write")
    params = {name: value for name, value in program.graph.params.items() if (name, value) != ("instances", "2")}
    return _in_place_of(program, flow, params)


def components_of_format_1(program: Program) -> Program:
    """Return the old program, in whose loop the smallest id wins, for the same parameters as today's `program`."""
    actors: Any = program.actors
    flow, instances = Flow(program.graph.name), program.graph.actors["edges"].instances
    rows = flow.source(actors["changes"].source, epoch=lambda row: row[0], name="changes").flat_map(lambda row: row[1])
    edges = Collection[Any](rows.keyed_partition().apply(actors["edges"], name="edges", instances=instances))
    links = edges.flat_map(lambda edge: [edge, (edge[1], edge[0])])
    nodes = links.map(lambda link: (link[0], link[0])).distinct(name="nodes")

    def spread(loop: CollectionLoop, labels: Collection[Any]) -> Collection[Any]:
        offers = labels.join(loop.enter(links), name="offers").map(lambda match: (match[1][1], match[1][0]))
        return offers.concat(loop.enter(nodes)).reduce(lambda node, offered: [min(offered)], name="least")

    labels = nodes.iterate(spread, name="labels").changes(name="sums")
    labels.apply(actors["rows"], name="rows").sink(actors["write"].sink, name="write")
    return _in_place_of(program, flow, program.graph.params)


def _in_place_of(program: Program, flow: Flow, params: Mapping[str, str]) -> Program:
    """Compile `flow` with the options that a config has set for all the steps of `program`."""
    old, step = flow.compile(), program.graph.actors["edges"]
    specs = {
        name: replace(spec, buffer_bytes=step.buffer_bytes, buffer_seconds=step.buffer_seconds, prefetch=step.prefetch)
        for name, spec in old.graph.actors.items()
    }
    old = replace(old, graph=replace(old.graph, params=params, actors=specs))
    return old.made_public() if step.unencrypted else old
