"""PageRank, by an actor whose instances each own some nodes and the edges that leave those.

The instances exchange one message each in every round of a cycle:

- In round 0, each tells every other one the ids of that one's nodes that it knows. No id travels after that.
- From round 1 on, each sends for just those nodes, in the same order, the rank that its own edges bring them.

Ranks are kept multiplied by the number of nodes, so that they can start at 1 before that number is known.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import iceflow as ice
from iceflow.model.kinds import stored_as

from .blocks import Block, EdgeBlocks
from .ids import Ids, Indices
from .parts import GraphPart, Subgraph, address, to_owners, without_addresses

Floats = NDArray[np.float64]

MOST_ROUNDS = 10_000  # unless `rounds` says otherwise


class Stopping(NamedTuple):
    """When the ranks are final. At least one of `rounds` and `tolerance` is given."""

    damping: float
    rounds: int | None
    tolerance: float | None

    def is_reached(self, done: int, change: float) -> bool:
        """Judge the ranks after `done` rounds, of which the last made this `change`. Raise if they do not converge."""
        if self.tolerance is None:
            return done == self.rounds
        if change < self.tolerance:
            return True
        # The first round changes the ranks by at most 2, and each later one by at most `damping` times the one before.
        if done > 2 and 2 * self.damping ** (done - 2) < self.tolerance / 2:
            remedy = "only rounding errors are left, so pass a greater tolerance"
        elif done < (MOST_ROUNDS if self.rounds is None else self.rounds):
            return False
        else:
            remedy = (
                "pass more rounds, a greater tolerance or a lower damping, "
                "or pass rounds without a tolerance to get the ranks after those rounds"
            )
        raise ice.InputError(
            f"the ranks have not converged: round {done} changed them by {change:.3g} in all, "
            f"and the tolerance is {self.tolerance:g}; {remedy}"
        )


class Links:
    """One instance's edges, as a sparse matrix from the nodes that it knows to the same nodes."""

    def __init__(self, graph: Subgraph, weights: Floats | None) -> None:
        self._size = size = len(graph.ids)
        plain: Any = slice(None) if weights is None else np.isnan(weights)
        pairs = graph.sources[plain].astype(np.intp) * size + graph.targets[plain]
        pairs.sort()
        # A repeated edge counts once, unless it has weights, which add up.
        self._sources, self._targets = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(size, 1))
        self._weights: Floats | None = None
        if weights is not None:
            self._add_weighted(graph, weights)
        self._totals = np.bincount(self._sources, self._weights, size)

    def _add_weighted(self, graph: Subgraph, weights: Floats) -> None:
        positive = weights > 0
        sources, weights = graph.sources[positive], weights[positive]
        greatest = np.zeros(self._size)  # dividing by it keeps the sum of a node's weights finite
        np.maximum.at(greatest, sources, weights)
        if greatest[self._sources].any():
            raise ice.InputError(
                "some edge files have weights and others have none; pass -p weights=use or weights=ignore"
            )
        self._weights = np.concatenate([np.ones(len(self._sources)), weights / greatest[sources]])
        self._sources = np.concatenate([self._sources, sources])
        self._targets = np.concatenate([self._targets, graph.targets[positive]])

    def has_links(self) -> NDArray[np.bool_]:
        return self._totals > 0

    def shares(self, ranks: Floats) -> Floats:
        """Return what each node gets when each divides its rank among its links."""
        carried: Floats = (ranks / np.maximum(self._totals, 1))[self._sources]
        if self._weights is not None:
            carried *= self._weights
        return np.bincount(self._targets, carried, self._size).astype(float, copy=False)


@stored_as("RankPart")
class RankPart(GraphPart):
    """Ranks its own nodes. What it derives from the edges is not stored, but made again after a restart."""

    inputs, outputs = ("edges", "mail"), ("mail", "out")

    def __init__(self, stopping: Stopping) -> None:
        self.stopping = stopping

    def stored_options(self) -> Mapping[str, object]:
        return self.stopping._asdict()

    def on_start(self) -> None:
        self.notify_at(self.context.first_tag())

    def on_recv(self, port: str, records: list[Any], tag: ice.Tag) -> None:
        records = without_addresses(records)
        if port == "mail":
            self.state.as_dict("mail", tag=tag).update(records)
            return
        self.add_edges(records)
        # The number of edges stands for the weights of a block that has none.
        self.state.as_list("weights").extend(
            len(Ids.from_bytes([ends])) // 2 if weights is None else weights for ends, weights in records
        )

    def on_notify(self, tag: ice.Tag) -> None:
        round_number = tag.loops[-1]
        if round_number == 0:
            ids = self.subgraph().ids
            self._send_to_each([ids.take(known).to_bytes() for known in self._known], tag)
        elif round_number == 1:
            self.state.as_list("introduced").extend(self._take_mail(tag))
            self._share(np.ones(len(self._own[0])), math.inf, tag)
        else:
            self._update(round_number - 2, tag)

    @cached_property
    def _known(self) -> list[Indices]:
        """For each instance, which of its nodes this one's edges have."""
        owners = self.subgraph().ids.owners(self.context.instances)
        return [np.flatnonzero(owners == owner) for owner in range(self.context.instances)]

    @cached_property
    def _own(self) -> tuple[Ids, list[Indices]]:
        """This instance's nodes, and for each instance the places among those of the nodes that it knows."""
        introduced = self.state.as_list("introduced")
        ids, places = Ids.from_bytes(introduced).distinct()
        return ids, np.split(places, np.cumsum([len(Ids.from_bytes([part])) for part in introduced])[:-1])

    @cached_property
    def _links(self) -> Links:
        stored = list(self.state.as_list("weights").peek_items())
        if all(isinstance(part, int) for part in stored):
            return Links(self.subgraph(), None)
        weights = [np.full(part, math.nan) if isinstance(part, int) else part for part in stored]
        return Links(self.subgraph(), np.concatenate(weights))

    def _share(self, ranks: Floats, change: float, tag: ice.Tag) -> None:
        """Store the ranks, and send each instance its shares, with this one's terms of the sums over all nodes."""
        own = self.context.instance - 1
        among_known, among_own = self._known[own], self._own[1][own]  # the own nodes that this instance's edges have
        known_ranks, is_dangling = np.zeros(sum(map(len, self._known))), np.ones(len(ranks), bool)
        known_ranks[among_known] = ranks[among_own]
        is_dangling[among_own] = ~self._links.has_links()[among_known]
        shares, terms = self._links.shares(known_ranks), (len(ranks), float(ranks[is_dangling].sum()), change)
        self._send_to_each([(shares[known], terms) for known in self._known], tag)
        self.state.as_dict("ranks")["now"] = ranks

    def _update(self, done: int, tag: ice.Tag) -> None:
        """All instances add the same terms in the same order, so they all stop in the same round."""
        (ids, places), ranks = self._own, self.state.as_dict("ranks").peek("now")
        all_shares, terms = zip(*self._take_mail(tag), strict=True)
        nodes, dangling, change = map(sum, zip(*terms, strict=True))
        if not nodes or self.stopping.is_reached(done, change / nodes):
            self.send_by("out", [(piece.to_bytes(), ranks[which] / nodes) for which, piece in ids.pieces()])
            self.context.count("rounds", done if self.context.instance == 1 else 0)
            return
        damping = self.stopping.damping
        received = np.bincount(np.concatenate(places), np.concatenate(all_shares), len(ranks))
        new_ranks = 1 - damping + damping * (received + dangling / nodes)
        self._share(new_ranks, float(np.abs(new_ranks - ranks).sum()), tag)

    def _send_to_each(self, messages: list[Any], tag: ice.Tag) -> None:
        sender, instances = self.context.instance - 1, self.context.instances
        self.send_by("mail", [(address(to, instances), (sender, message)) for to, message in enumerate(messages)])
        self.notify_at(tag.in_round(tag.loops[-1] + 1))

    def _take_mail(self, tag: ice.Tag) -> list[Any]:
        mail = self.state.as_dict("mail", tag=tag)
        messages = [mail.peek(sender) for sender in range(self.context.instances)]
        self.state.drop("mail", tag=tag)
        return messages


def rows_of(piece: tuple[bytes, Floats]) -> list[tuple[str, float]]:
    return list(zip(Ids.from_bytes([piece[0]]), piece[1].tolist(), strict=True))


def rank_nodes(flow: ice.Flow, file: EdgeBlocks, stopping: Stopping, instances: int) -> ice.TSet[tuple[str, float]]:
    """Return each node of the graph with its rank."""

    def addressed(block: Block) -> Iterator[tuple[int, Block]]:
        return to_owners(block, instances)

    flow.actor(RankPart(stopping), name="rank", instances=instances)
    flow.connect(flow.source(file, name="edges").flat_map(addressed), "rank.edges", link="keyed_partition")
    flow.connect("rank.mail", "rank.mail", link="keyed_partition", feedback=True)
    return flow.output("rank.out").flat_map(rows_of)
