"""How a run ends: each node writes what it has finished, what failed, and which ending it knows of."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from iceflow.cluster.flowgraph import Outcome
from iceflow.cluster.identity import Identity
from iceflow.cluster.replica import Replica
from iceflow.model.graph import Graph, InstanceId

_MESSAGE_CHARACTERS = 4000


class Ending(NamedTuple):
    id: str
    failure: str | None = None


DONE = Ending("done")


class Endings:
    """A run is done when every instance's owner says that it has finished, and failed while any failure stands.

    Starting a node again is the wish to try again, so it dismisses the failures that it knew of. A node that joins
    for the first time dismisses none.
    """

    def __init__(
        self, graph: Graph, identity: Identity, replica: Replica, random: Random, on_change: Callable[[], None]
    ) -> None:
        self._graph = graph
        self._identity = identity
        self._replica = replica
        self._flowgraph = flowgraph = replica.flowgraph
        self._random = random
        self._on_change = on_change
        self._own = Outcome()
        if (before := flowgraph.outcomes.get(identity.store)) is not None:
            known = [failure for _, outcome in sorted(flowgraph.outcomes.items()) for failure in outcome.failures]
            self._own = Outcome(before.finished, {}, known, [DONE.id] if DONE.id in before.seen else [])
        self._write()

    @property
    def unfinished(self) -> list[InstanceId]:
        grants, outcomes = self._identity.grants, self._flowgraph.outcomes
        finished = {(i, store) for store, outcome in outcomes.items() for i in outcome.finished}
        return [i for i in self._graph.ids if i not in grants or (i, grants[i][1]) not in finished]

    @property
    def current(self) -> Ending | None:
        for failure in self._flowgraph.failures().items():
            return Ending(*failure)
        return None if self.unfinished else DONE

    @property
    def known_to_all(self) -> bool:
        """Whether the run has ended, and no member needs this one any more."""
        ending, outcomes = self.current, self._flowgraph.outcomes
        return ending is not None and all(
            s in outcomes and ending.id in outcomes[s].seen for s in self._flowgraph.members
        )

    def finished(self, instance: InstanceId) -> None:
        if instance not in self._own.finished:
            self._own.finished.append(instance)
            self._write()

    def failed(self, message: str) -> None:
        self._own.failures[self._random.randbytes(8).hex()] = message[:_MESSAGE_CHARACTERS]
        self._write()

    def acknowledge(self) -> None:
        """Tell the others that this node knows how the run has ended, if it has, and needs no more of them."""
        if (ending := self.current) is not None and ending.id not in self._own.seen:
            self._own.seen.append(ending.id)
            self._write()

    def _write(self) -> None:
        self._replica.write(f"outcome/{self._identity.store}", self._own.encode())
        self._on_change()
