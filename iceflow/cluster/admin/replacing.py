"""`iceflow replace`: an admin gives up nodes that are lost, also where no majority is left to decide that."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from iceflow.cluster.coordination.changes import ClusterView, NotYet, Refused
from iceflow.cluster.coordination.coordinator import OUTVOTED, Done, members_by_name, usable_members
from iceflow.cluster.coordination.stopping import dissenters
from iceflow.cluster.failover.evidence import EVIDENCE, Evidence, EvidenceQuestion, Witness
from iceflow.cluster.failover.rebuilding import Rebuilder
from iceflow.cluster.failover.takeover import (
    Outage,
    exact_takeovers,
    take_over,
    with_new_owners,
    with_replaced,
    without_backups,
)
from iceflow.cluster.inquiries import Inquiry
from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.plan.owners import Owner
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.seals import Warrant
from iceflow.cluster.status import ANSWER_SECONDS, Statuses, Survey
from iceflow.model.errors import nearest
from iceflow.model.graph import InstanceId
from iceflow.monitor.figures import listed
from iceflow.net.clock import Alarm

log = logging.getLogger("iceflow")

_PATIENCE_SECONDS = 10.0  # for neighbours that are starting
_RETRY_SECONDS = 0.2
_AS_IT_WAS = "the run has been stopped; first start all its other nodes again, with the flow as it was"
_FORCED_STEP = 1000  # a forced plan's version jumps over any that the lost voters have chosen and kept to themselves


class ReplaceOrder(NamedTuple):
    nodes: list[str]
    accepts_loss: bool
    warrant: Warrant


class Replacement:
    """Carries out one order, on the coordinator or on a node that finds no majority. It may take several plans.

    Backups take over first, since the instances that have none are rebuilt from what their running neighbours know.
    """

    def __init__(self, membership: Membership, witness: Witness, order: ReplaceOrder, done: Done) -> None:
        self.order = order
        self.done: Done | None = done  # None once it is over
        self._membership, self._plans, self._witness = membership, membership.plans, witness
        self._network = membership.network
        self._deadline = self._network.clock.now() + _PATIENCE_SECONDS
        self._stores = {m.store_id for m in membership.flowgraph.members.values() if m.node in order.nodes}
        self._lost = self._stores - membership.plan.replaced.keys()
        self._asking: Survey | Inquiry[EvidenceQuestion, Evidence] | None = None
        self._has_surveyed = self._has_issued = False
        self._later = Alarm(self._network.clock, self._survey)
        self._later.within(0)

    def cancel(self) -> None:
        self.done = None
        self._later.cancel()
        if self._asking is not None:
            self._asking.cancel()

    def _finish(self, refusal: str | None) -> None:
        if (done := self.done) is not None:
            self.cancel()
            done(refusal)

    def _survey(self) -> None:
        plan, known = self._plans.current, {member.node for member in self._membership.flowgraph.members.values()}
        if unknown := [node for node in self.order.nodes if node not in known]:
            self._finish(f"there is no node {unknown[0][:100]!r}; {nearest(unknown[0][:100], known)}")
        elif self._membership.identity.proposal is not None:
            self._finish(_AS_IT_WAS)
        elif self._has_issued and self._lost <= plan.replaced.keys():
            self._finish(None)
        else:
            actors = sorted({instance.actor for instance, owner in plan.owners.items() if owner.store_id in self._lost})
            members = members_by_name(self._plans).values()
            nodes = [member.node for member in members if not (self._has_surveyed and member.store_id in self._lost)]
            self._asking = Survey(self._network, nodes, self._on_statuses, actors=actors)

    def _on_statuses(self, statuses: Statuses) -> None:
        def on_evidence(answers: dict[str, Evidence]) -> None:
            evidence = [*answers.values(), self._witness.evidence(question)]
            self._attempt(statuses, lambda outage: self._next_plan(outage, evidence))

        self._has_surveyed, me, question = True, self._membership.identity.node, EvidenceQuestion(self.order.nodes)
        if (up := [node for node in self.order.nodes if statuses.get(node)]) and not self._held_up(statuses):
            self._finish(f"node {up[0]!r} is up; to move its work elsewhere, use `iceflow drain`")
            return
        self._lost -= {m.store_id for m in self._plans.members if m.node in up}
        others = {node: b"" for node, status in statuses.items() if status and node != me}
        self._asking = Inquiry(self._network, me, EVIDENCE, question, others, on_evidence, patience=ANSWER_SECONDS)

    def _attempt(self, statuses: Statuses, make_plan: Callable[[Outage], Plan]) -> None:
        membership, plan, members = self._membership, self._plans.current, usable_members(self._plans)
        has_majority = plan.is_majority(store for store, node in plan.voters.items() if statuses.get(node))
        view = ClusterView(self._plans.graph, plan, members, statuses, membership.settings.enrolled)
        try:
            if any(status and status["plan_version"] != plan.version for status in statuses.values()):
                raise NotYet("the nodes that are up do not have the same plan yet; try again")
            if has_majority and (membership.coordinator is None or membership.voting.is_proposing):
                raise NotYet(OUTVOTED)
            undecided = None if has_majority else membership.voting.undecided_plan()
            next_plan = undecided or make_plan(Outage(self._lost, view, membership.flowgraph, membership.program))
        except Refused as refusal:
            if isinstance(refusal, NotYet) and self._network.clock.now() < self._deadline:
                self._later.within(_RETRY_SECONDS)
            else:
                self._finish(str(refusal))
            return
        self._has_issued = True
        if has_majority and membership.coordinator is not None:
            membership.coordinator.issue(self._with_voters(next_plan), lambda _: self._go_on())
        else:
            log.warning("deciding without a majority, since an admin has given up %s", listed(self.order.nodes))
            self._plans.decide(undecided or self._forced(next_plan), self.order.warrant)
            self._go_on()

    def _go_on(self) -> None:
        if self.done is not None:
            self._later.within(0)

    def _with_voters(self, plan: Plan) -> Plan:
        """A store that is given up votes no more. Other silent ones keep their votes, until they are given up too."""
        me = self._membership.identity
        voters = {store: node for store, node in plan.voters.items() if store not in self._lost}
        return replace(plan, coordinator=me.node, voters={me.store_id: me.node} | voters)

    def _forced(self, plan: Plan) -> Plan:
        return replace(self._with_voters(plan), version=plan.version + _FORCED_STEP)

    def _next_plan(self, outage: Outage, evidence: list[Evidence]) -> Plan:
        plan, losses = outage.view.plan, dict[InstanceId, str]()
        owners, obstacles = exact_takeovers(outage)
        if not owners:
            owners, losses = self._inexact_takeovers(outage, obstacles)
        if not owners and outage.orphans and plan.is_stopped:
            return self._going_on(plan)
        if not owners and outage.orphans and not self._has_lost_backups(plan):
            rebuilder = Rebuilder(outage, evidence)
            owners, losses = rebuilder.owners, rebuilder.losses
        for instance, why in self._held_up(outage.view.statuses).items():
            owners[instance], losses[instance] = replace(plan.owners[instance], origin="forced"), why
        if losses and not self.order.accepts_loss:
            lines = "".join(f"\n  {instance}: {loss}" for instance, loss in sorted(losses.items()))
            raise Refused(f"these instances cannot go on exactly, so add --accept-loss to go on all the same:{lines}")
        plan = with_new_owners(outage, owners, self._network.clock.wall(), losses=losses)
        for instance in plan.owners:
            plan = without_backups(plan, instance, self._lost)
        return with_replaced(plan, self._lost)

    def _held_up(self, statuses: Statuses) -> dict[InstanceId, str]:
        """Return the instances that were taken over from these nodes before, and have found that they lack data."""
        owners, found = self._plans.current.owners.items(), {}
        for instance, owner in owners:
            why = (statuses.get(owner.node) or {}).get("obstacles", {}).get(str(instance))
            if why and owner.origin == "takeover" and owner.former_store in self._stores:
                found[instance] = why
        return found

    def _has_lost_backups(self, plan: Plan) -> bool:
        """Whether an instance that is up waits for a lost backup, and so cannot say how far it has got."""
        backups = (
            backup for owner in plan.owners.values() if owner.store_id not in self._lost for backup in owner.backups
        )
        return any(backup.store_id in self._lost for backup in backups)

    def _inexact_takeovers(
        self, outage: Outage, obstacles: dict[InstanceId, str]
    ) -> tuple[dict[InstanceId, Owner], dict[InstanceId, str]]:
        """Promote backups that have all commits, but not all else. Never rebuild what still has a backup."""
        owners, losses = {}, {}
        for instance, obstacle in obstacles.items():
            backups = outage.view.plan.owners[instance].backups
            able = [b for b in outage.living_backups(instance) if not outage.why_unable(instance, b.node)]
            if able:
                owners[instance] = take_over(outage, instance, able[0], is_forced=True)
                losses[instance] = outage.why_inexact(instance, able[0]) or obstacle
            elif outage.living_backups(instance):
                raise Refused(f"{instance} has a backup, but {obstacle}")
            elif down := [backup.node for backup in backups if backup.is_current and backup.store_id not in self._lost]:
                raise Refused(
                    f"the backup of {instance} is on node {down[0]!r}; start it, or replace both nodes at once"
                )
        return owners, losses

    def _going_on(self, plan: Plan) -> Plan:
        """Let a stopped run go on with its graph, so that the neighbours of what is lost are running."""
        if dissenters(self._plans).keys() - set(self.order.nodes):
            raise Refused(_AS_IT_WAS)
        return replace(plan, stop=None)
