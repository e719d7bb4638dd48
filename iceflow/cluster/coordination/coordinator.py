"""The coordinator, which proposes plans. It grants instances, keeps their copies, and makes one change at a time."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import TypeAlias

from msgspec.structs import replace

from iceflow.cluster.coordination import changes
from iceflow.cluster.coordination.copies import Fleet, with_copies, with_voters
from iceflow.cluster.coordination.counts import CountFollower
from iceflow.cluster.coordination.granting import Deployment, Granter
from iceflow.cluster.coordination.pinning import Pinner
from iceflow.cluster.coordination.stopping import Stopper, plan_stop
from iceflow.cluster.flowgraph.document import Member, Outcome
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.cluster.plan.voting import Voting
from iceflow.cluster.status import Statuses, Survey
from iceflow.model.graph import InstanceId
from iceflow.model.labels import label_flags, missing, the_labels
from iceflow.monitor.figures import listed, some
from iceflow.net.clock import Alarm

log = logging.getLogger("iceflow")

Done: TypeAlias = Callable[[str | None], None]  # is called with the reason for a refusal, or None once a plan is chosen

OUTVOTED = "another plan was chosen first; try again"

_CHANGES = attrgetter("counts", "rescale", "drained", "stop", "snapshot")  # what a change sets in a plan
_SURVEY_SECONDS = 4.0  # a node that has not given its status by then counts as down
_PATIENCE_SECONDS = 4.0  # how long a change is retried that is not possible just yet
_RETRY_SECONDS = 0.05
_MOVE_SECONDS = 5.0  # between attempts to move the instances whose owners lack their labels


def usable_members(plans: PlanTracker) -> dict[str, Member]:
    """Return, by name, the members that may be given instances: none that is drained or has missed an upgrade."""
    plan, outcomes = plans.current, plans.replica.flowgraph.outcomes

    def has_graph(store_id: str) -> bool:
        return outcomes.get(store_id, Outcome()).edition == plan.edition_number or plan.grants_to(store_id)

    return {node: m for node, m in members_by_name(plans).items() if has_graph(m.store_id) and not plan.has_drained(m)}


def members_by_name(plans: PlanTracker) -> dict[str, Member]:
    """Return the members, this node first. If two stores claim one name, it belongs to the one that has an instance."""
    me = plans.replica.identity
    stores = {node: store for owner in plans.current.owners.values() for store, node in owner.stores.items()}
    stores[me.node] = me.store_id
    members = sorted(plans.members, key=lambda m: (m.node != me.node, m.node, m.store_id))
    return {m.node: m for m in members if stores.setdefault(m.node, m.store_id) == m.store_id}


class Coordinator:
    """`scale`, `drain`, `stop` and `snapshot` may be called only while the coordinator is not `busy`.

    `unresponsive` has the stores whose nodes are known not to answer, and is a live view.
    """

    def __init__(
        self, plans: PlanTracker, voting: Voting, deployment: Deployment, unresponsive: Collection[str]
    ) -> None:
        self.plans, self.voting = plans, voting
        self._network = network = plans.replica.network
        self._ignores_offers = deployment.is_enrolled
        self._unresponsive = unresponsive
        self._reviewing = Alarm(network.clock, self.review)
        self._waiting: Survey | Alarm | None = None  # a change waits for the nodes' statuses, or to ask for them again
        self._next_move_at = network.clock.now()
        self._why_not_moved: str | None = None  # as it was last logged
        self._granter = Granter(plans, deployment, self._reviewing)
        self.stopper = Stopper(plans, self.issue)
        self._pinner = Pinner(plans, self.issue, self._reviewing)
        self.counts = CountFollower(plans, self.issue, self._change, self._reviewing)

    @property
    def plan(self) -> Plan:
        return self.plans.current

    @property
    def members(self) -> dict[str, Member]:
        return usable_members(self.plans)

    @property
    def busy(self) -> bool:
        """Whether the first placement or an earlier change is still under way."""
        plan = self.plan
        is_changing = plan.rescale or plan.stop or plan.is_pinning or self.plans.unplaced or self.plans.moving
        return bool(self._waiting or is_changing or self.voting.is_proposing)

    @property
    def why_blocked(self) -> str | None:
        """Say so if it is `busy` until some node starts, which an admin's request should not wait for."""
        if self.plan.is_stopped:
            return "the run has been stopped, and goes on when all its nodes have been started again"
        for instance in self.plans.unplaced:
            if (labels := self.plans.graph.actors[instance.actor].requires) and not self._could_run(instance):
                return f"{instance} awaits a node with {the_labels(labels)}; first start one with {label_flags(labels)}"
        return None

    @property
    def completed_version(self) -> int:
        """A version of the plan up to which every change has been carried out. It is 0 while instances move."""
        if self.plan.rescale is not None:
            return self.plan.rescale.version - 1
        is_stopping = self.plan.stop is not None and not self.plan.is_stopped
        return 0 if self.plans.moving or is_stopping or self.plan.is_pinning else self.plan.version

    @property
    def achieved(self) -> list[int]:
        """The versions of the plans that began the stop and the snapshot which have succeeded, if there are any."""
        stop, order = self.plan.stop, self.plan.snapshot
        versions = [stop.version] if stop and self.plan.is_stopped else []
        return versions + ([order.version] if order and order.is_pinned else [])

    def issue(self, plan: Plan, done: Done = lambda refusal: None) -> None:
        """Propose the next plan, with its backups and voters brought up to date. One proposal is made at a time."""
        if self.voting.is_proposing:
            done(OUTVOTED)
        else:
            self.voting.propose(self._completed(plan), lambda has_won: done(None if has_won else OUTVOTED))

    def view(self, statuses: Statuses) -> changes.ClusterView:
        return changes.ClusterView(self.plans.graph, self.plan, self.members, statuses, self._ignores_offers)

    def review(self) -> None:
        """Take the next step of the change that is under way, or begin one that the offers or an upgrade call for."""
        plan = self.plan
        if self.voting.is_proposing:
            return
        if self.plans.unplaced and (grants := self._granter.next_grants(self.members)):
            self.issue(replace(plan, owners={**plan.owners, **grants}))
        elif plan.version and self._completed(plan) != plan:
            self.issue(plan)
        elif plan.stop is not None:
            self.stopper.review()
        elif plan.is_pinning:
            self._pinner.review()
        elif plan.rescale is not None and not self.plans.unsettled:
            log.info("%s now has %s", plan.rescale.actor, some(plan.rescale.new, "instance"))
            self.issue(replace(plan, rescale=None))
        else:
            self._move_misplaced()
            self.counts.review(may_begin=lambda: not self.busy)

    def scale(self, actor: str, count: int | None, done: Done, *, pin: bool) -> None:
        """Rescale an actor. With `pin`, the autoscaler leaves it alone until a later call passes None as the count."""
        pinned = tuple(sorted({*self.plan.pinned, actor} if pin and count else set(self.plan.pinned) - {actor}))
        if refusal := changes.why_not_scale(self.plans.graph, self.plan, actor, count):
            done(refusal)
        elif count is not None and count != self.plan.counts[actor]:
            self._change([actor], partial(changes.plan_rescale, actor, count, pinned), done)
        elif pinned != self.plan.pinned:
            self.issue(replace(self.plan, pinned=pinned), done)
        else:
            done(None)

    def drain(self, node: str, done: Done, to: str | None = None) -> None:
        """Move all instances away from a node, and if `to` is given, to that node."""
        members = members_by_name(self.plans)
        if refusal := changes.why_not_drain(node, to, members, self.plan):
            done(refusal)
        elif self.plan.has_drained(members[node]):
            done(None)
        else:
            actors = sorted({instance.actor for instance, owner in self.plan.owners.items() if owner.node == node})
            self._change(actors, partial(changes.plan_drain, members[node], to), done)

    def stop(self, done: Done) -> None:
        self._change([], plan_stop, done)

    def snapshot(self, admin: str, done: Done) -> None:
        self._change([], partial(self._pinner.plan_snapshot, admin), done)

    def close(self) -> None:
        self._reviewing.cancel()
        self.stopper.close()
        if self._waiting is not None:
            self._waiting.cancel()

    def _change(self, actors: list[str], make_plan: Callable[[changes.ClusterView], Plan], done: Done) -> None:
        """Ask all nodes for their status and whether they could run `actors`. Then issue the plan, or refuse.

        Another change may be chosen meanwhile, such as one that was proposed before a restart. This one then yields.
        """
        network, before = self._network, _CHANGES(self.plan)
        deadline = network.clock.now() + _PATIENCE_SECONDS

        def ask() -> None:
            self._waiting = Survey(network, list(self.members), on_statuses, _SURVEY_SECONDS, actors)

        def ask_soon() -> None:
            self._waiting = Alarm(network.clock, ask)
            self._waiting.within(_RETRY_SECONDS)

        def on_statuses(statuses: Statuses) -> None:
            self._waiting = None
            if _CHANGES(self.plan) != before:
                done(OUTVOTED)
                return
            if self.voting.is_proposing:
                ask_soon()
                return
            try:
                plan = make_plan(view := self.view(statuses))
                view.require_majority()
            except changes.Refused as refusal:
                if isinstance(refusal, changes.NotYet) and network.clock.now() < deadline:
                    ask_soon()
                else:
                    done(str(refusal))
            else:
                self.issue(plan, done)

        ask()

    def _completed(self, plan: Plan) -> Plan:
        """While the run is stopped its nodes come and go, and they may have other flows. So nothing follows those."""
        before, replica = self.plan, self.plans.replica
        plan = replace(plan, coordinator=plan.coordinator or replica.identity.node)
        has_other_graph = plan.edition_number != before.edition_number or replica.identity.proposal is not None
        if (has_other_graph or before.is_stopped) and plan.voters:
            return plan
        fleet = Fleet(self.plans.graph, replica.flowgraph, self.members, self._unresponsive)
        born = [
            instance for instance in plan.owners if instance not in before.owners and not plan.is_restored(instance)
        ]
        return with_voters(plan if plan.is_stopped else with_copies(plan, fleet, born=born), fleet)

    def _move_misplaced(self) -> None:
        """Move each instance whose owner lacks its labels to a node that has them.

        This does not wait for an earlier change to end, since that may be waiting for those very instances.
        """
        now, owners = self._network.clock.now(), self.plan.owners
        instances = [i for i in self.plans.misplaced if not owners[i].heir and self._could_run(i)]
        if not instances:
            return

        def done(refusal: str | None) -> None:
            if refusal is None:
                log.info("moving instances to nodes that have the labels for them")
            elif refusal != self._why_not_moved:
                log.warning("%s cannot be moved to a node with its labels: %s", listed(instances), refusal)
            self._why_not_moved = refusal

        if self._waiting is None and now >= self._next_move_at:
            self._next_move_at = now + _MOVE_SECONDS
            self._change(sorted({i.actor for i in instances}), partial(changes.plan_move, instances), done)
        self._reviewing.within(max(self._next_move_at - now, _RETRY_SECONDS))

    def _could_run(self, instance: InstanceId) -> bool:
        """Whether any member has the labels that the instance requires."""
        required = self.plans.graph.actors[instance.actor].requires
        return any(not missing(required, member.labels) for member in self.members.values())
