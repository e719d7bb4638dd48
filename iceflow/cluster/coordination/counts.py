"""Rescaling actors to the numbers of instances that an upgrade has asked for.

That waits until all nodes that host anything ask for the same numbers. A number that an admin has set with
`iceflow scale` stays until the flow's own changes.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from msgspec.structs import replace

from iceflow.cluster.coordination.changes import ClusterView, plan_rescale, why_not_scale
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.model.graph import ActorSpec, Graph
from iceflow.model.resuming.fingerprint import digest_of_facts
from iceflow.monitor.figures import some
from iceflow.net.clock import Alarm

log = logging.getLogger("iceflow")

# Asks the nodes whether they could run some actors, makes a plan from their answers, and reports any refusal.
PlanChange: TypeAlias = Callable[[list[str], Callable[[ClusterView], Plan], Callable[[str | None], None]], None]

_RETRY_SECONDS = 5.0  # after a refusal
_BUSY_SECONDS = 0.2  # between looks whether an earlier change is over


def digest_of_limits(graph: Graph) -> bytes:
    return digest_of_facts({str.__str__(name): str(spec.limits) for name, spec in graph.actors.items()})


class CountFollower:
    """`issue` proposes the next plan, and `reviewing` leads to another call of `review`."""

    def __init__(self, plans: PlanTracker, issue: Callable[[Plan], None], change: PlanChange, reviewing: Alarm) -> None:
        self.why_not_rescaled: tuple[str, str] | None = None  # an actor, and the last refusal
        self._plans, self._issue, self._change, self._reviewing = plans, issue, change, reviewing
        self._clock = plans.replica.network.clock
        self._next_attempt_at = self._clock.now()

    def review(self, may_begin: Callable[[], bool]) -> None:
        spec = next(filter(self._is_outdated, self._plans.graph.actors.values()), None)
        if spec is None or not self._all_agree():
            self.why_not_rescaled = None
            return
        if self._clock.now() >= self._next_attempt_at and may_begin():
            self._rescale(spec)
        self._reviewing.within(max(self._next_attempt_at - self._clock.now(), _BUSY_SECONDS))

    def _is_outdated(self, spec: ActorSpec) -> bool:
        plan, (least, most) = self._plans.current, spec.limits
        is_out_of_range = most > least and not least <= plan.counts[spec.name] <= most
        return not spec.fixed and (
            is_out_of_range or _configured(spec) != plan.configured.get(spec.name, spec.instances)
        )

    def _all_agree(self) -> bool:
        members = self._plans.replica.flowgraph.members
        stores = {owner.store_id for owner in self._plans.current.owners.values()} & members.keys()
        return {members[store].counts for store in stores} == {digest_of_limits(self._plans.graph)}

    def _rescale(self, spec: ActorSpec) -> None:
        plan, actor, (least, most) = self._plans.current, spec.name, spec.limits
        count = min(max(plan.counts[actor], least), most)
        done = partial(self._on_decided, actor, count)

        def noted(next_plan: Plan) -> Plan:
            return replace(next_plan, configured={**next_plan.configured, actor: _configured(spec)})

        if count == plan.counts[actor]:
            self._issue(noted(plan))
        elif refusal := why_not_scale(self._plans.graph, plan, actor, count):
            done(refusal)
        else:
            self._change([actor], lambda view: noted(plan_rescale(actor, count, plan.pinned, view)), done)

    def _on_decided(self, actor: str, count: int, refusal: str | None) -> None:
        why = None if refusal is None else (actor, f"it does not have its {some(count, 'instance')} yet: {refusal}")
        if why is not None:
            self._next_attempt_at = self._clock.now() + _RETRY_SECONDS
            if why != self.why_not_rescaled:
                log.warning("%s: %s", *why)
        self.why_not_rescaled = why


def _configured(spec: ActorSpec) -> int:
    """See `Plan.configured`."""
    least, most = spec.limits
    return 0 if most > least else least
