"""How a run ends: each node writes what its instances have done, what failed, and which ending it knows of."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from iceflow.cluster.flowgraph.document import Flowgraph, Outcome
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import Replica
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.tracker import Plans, is_drained
from iceflow.model.graph import InstanceId
from iceflow.model.options import MAX_INSTANCES
from iceflow.runtime.actors.problems import LossRow

_MESSAGE_CHARACTERS = 4000


class Ending(NamedTuple):
    id: str
    failure: str | None = None


DONE = Ending("done")


def unfinished(plan: Plan, flowgraph: Flowgraph) -> list[InstanceId]:
    """An actor's first instance knows how many it ended with, whereas the plan may hold a change that came too late."""
    finished = {
        instance: outcome.finished[instance]
        for instance, owner in plan.owners.items()
        for store in (owner.giver_store, owner.store)
        if (outcome := flowgraph.outcomes.get(store)) and instance in outcome.finished
    }
    counts = {actor: min(finished.get(InstanceId(actor, 1), n), MAX_INSTANCES) for actor, n in plan.counts.items()}
    ids = (InstanceId(actor, number) for actor, count in counts.items() for number in range(1, count + 1))
    return [instance for instance in ids if instance not in finished]


def final_losses(plan: Plan, flowgraph: Flowgraph) -> dict[InstanceId, list[LossRow]]:
    """Those of the instances that have finished, as their owners have told them."""
    return {
        instance: outcome.losses[instance]
        for instance, owner in plan.owners.items()
        if (outcome := flowgraph.outcomes.get(owner.store)) and instance in outcome.losses
    }


class Endings:
    """A run is done when every instance's owner says that it has finished, and failed while any failure stands.

    Starting a node again is the wish to try again, so it dismisses the failures that it knew of. A node that joins
    for the first time dismisses none.
    """

    def __init__(
        self, identity: NodeIdentity, replica: Replica, plans: Plans, random: Random, on_change: Callable[[], None]
    ) -> None:
        self._plans = plans
        self._identity = identity
        self._replica = replica
        self._flowgraph = flowgraph = replica.flowgraph
        self._random = random
        self._on_change = on_change
        self._own = Outcome()
        if (before := flowgraph.outcomes.get(identity.store)) is not None:
            known = [failure for _, outcome in sorted(flowgraph.outcomes.items()) for failure in outcome.failures]
            seen = [DONE.id] if DONE.id in before.seen else []
            self._own = Outcome(dict(before.finished), dict(before.settled), dismissed=known, seen=seen)
            self._own.losses = dict(before.losses)
        self.received()

    @property
    def unfinished(self) -> list[InstanceId]:
        return unfinished(self._plans.current, self._flowgraph)

    @property
    def current(self) -> Ending | None:
        for failure in self._flowgraph.failures().items():
            return Ending(*failure)
        return None if self.unfinished else DONE

    @property
    def known_to_all(self) -> bool:
        """Whether the run has ended, and no member needs this one any more."""
        ending, outcomes = self.current, self._flowgraph.outcomes
        needed = (member.store for member in self._replica.members if not is_drained(self._plans.current, member))
        return ending is not None and all(s in outcomes and ending.id in outcomes[s].seen for s in needed)

    def finished(self, instance: InstanceId, siblings: int) -> None:
        self._own.finished[instance] = siblings
        self._write()

    def lost(self, instance: InstanceId, losses: list[LossRow]) -> None:
        """Tell of a finished instance's losses, so that reports still have them when this node has left."""
        if self._own.losses.get(instance) != losses:
            self._own.losses[instance] = losses
            self._write()

    def settled(self, instance: InstanceId, version: int) -> None:
        self._own.settled[instance] = version
        self._write()

    def received(self) -> None:
        """Tell of the instances that have arrived here."""
        self._own.received = dict(self._identity.received)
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
