"""Agreeing that a run has ended.

Each node writes an `Outcome` into the flowgraph. A run is done when the owner of every instance says that the instance
has finished, and it has failed while any node's failure stands. A stop ends it too, until its nodes are started again.
A node acknowledges an ending once it needs nothing more from the others, and may exit when all have acknowledged it.
"""

from collections.abc import Callable
from typing import NamedTuple

from iceflow.cluster.flowgraph.document import Outcome
from iceflow.cluster.membership.resumption import Resumption
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.model.graph import InstanceId
from iceflow.runtime.actors.problems import LossRow

_MAX_MESSAGE_CHARACTERS = 4000


class Ending(NamedTuple):
    """`DONE`, a stop, or a failure with its id and message."""

    id: str
    failure: str | None = None


DONE = Ending("done")


class Endings:
    """Writes this node's `Outcome`, calling `on_change` each time, and reads the ending from all nodes' outcomes.

    Restarting a node is how a user asks to try again, so a restarted node dismisses the failures that it knew of.
    A node that joins for the first time dismisses none.
    """

    def __init__(self, plans: PlanTracker, resumption: Resumption, on_change: Callable[[], None]) -> None:
        self._plans = plans
        self._resumption = resumption
        self._replica = plans.replica
        self._on_change = on_change
        self._own = Outcome()
        outcomes = self._replica.flowgraph.outcomes
        if (before := outcomes.get(self._replica.identity.store_id)) is not None:
            known = [failure for _, outcome in sorted(outcomes.items()) for failure in outcome.failures]
            seen = [DONE.id] if DONE.id in before.seen else []
            finished, settled, losses = dict(before.finished), dict(before.settled), dict(before.losses)
            self._own = Outcome(finished=finished, settled=settled, dismissed=known, seen=seen, losses=losses)
            self._own.edition = before.edition
        self.follow_edition()

    def follow_edition(self) -> None:
        """Forget what it has said of the instances of an earlier edition."""
        if (edition := self._replica.identity.edition) != self._own.edition:
            self._own = Outcome(failures=self._own.failures, dismissed=self._own.dismissed, edition=edition)
        self.note_copies()

    @property
    def current(self) -> Ending | None:
        """How the run has ended, or None while it is running."""
        plan = self._plans.current
        for failure in self._replica.flowgraph.failures(plan.replaced).items():
            return Ending(*failure)
        if not plan.unfinished(self._replica.flowgraph):
            return DONE
        return Ending(f"stop {plan.stop.version}") if plan.stop and self._resumption.ends else None

    @property
    def known_to_all(self) -> bool:
        """Whether the run has ended, and every member that is not drained has acknowledged that."""
        ending, outcomes = self.current, self._replica.flowgraph.outcomes
        stores = (member.store_id for member in self._plans.members if not self._plans.current.has_drained(member))
        return ending is not None and all(store in outcomes and ending.id in outcomes[store].seen for store in stores)

    def note_finished(self, instance: InstanceId, instance_count: int) -> None:
        self._own.finished[instance] = instance_count
        self._write()

    def note_losses(self, instance: InstanceId, losses: list[LossRow]) -> None:
        """Publish a finished instance's losses, so that reports still show them when this node has left."""
        if self._own.losses.get(instance) != losses:
            self._own.losses[instance] = losses
            self._write()

    def note_settled(self, instance: InstanceId, version: int) -> None:
        """Publish that an instance has completed its part of the rescale of this version."""
        self._own.settled[instance] = version
        self._write()

    def note_copies(self) -> None:
        """Publish which instances have been handed over or taken over here, and which backups have become current."""
        identity = self._replica.identity
        self._own.received, self._own.copied = dict(identity.received), dict(identity.copied)
        self._own.taken_over = dict(identity.taken_over)
        self._write()

    def note_unheard(self, stores: list[str]) -> None:
        if stores != self._own.unheard:
            self._own.unheard = stores
            self._write()

    def note_pinned(self, version: int) -> None:
        """Publish that this node has pinned its stores for the snapshot of this version."""
        self._own.pinned = version
        self._write()

    def note_failure(self, message: str) -> None:
        failure_id = self._replica.network.endpoint.random.randbytes(8).hex()
        self._own.failures[failure_id] = message[:_MAX_MESSAGE_CHARACTERS]
        self._write()

    def withdraw_failures(self) -> None:
        self._own.failures = {}
        self._write()

    def acknowledge(self) -> None:
        """If the run has ended, publish that this node knows it and needs nothing more from the others."""
        if (ending := self.current) is not None and ending.id not in self._own.seen:
            self._own.seen.append(ending.id)
            self._write()

    def _write(self) -> None:
        self._replica.write(f"outcome/{self._replica.identity.store_id}", self._own.encode())
        self._on_change()
