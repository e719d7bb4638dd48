"""The coordinator, which alone issues plans. It grants each instance to a store, and makes one change at a time."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from msgspec.structs import replace

from iceflow.cluster.coordination import changes
from iceflow.cluster.coordination.counts import CountFollower
from iceflow.cluster.coordination.pinning import Pinner
from iceflow.cluster.coordination.stopping import Stopper, plan_stop
from iceflow.cluster.flowgraph.document import Member, Outcome
from iceflow.cluster.plan.placement import JOINING_SECONDS, SPARE_SECONDS, new_grants, with_further_instances
from iceflow.cluster.plan.plan import Owner, Plan
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.cluster.status import Statuses, Survey
from iceflow.model.graph import InstanceId
from iceflow.model.labels import label_flags, missing, the_labels
from iceflow.monitor.figures import listed, some
from iceflow.net.clock import Alarm

log = logging.getLogger("iceflow")

Done: TypeAlias = Callable[[str | None], None]  # is called with the reason for a refusal, or None once a plan is issued

# Every node fetches every plan, so plans that leave instances unplaced are this far apart for each pair of members.
_GRANT_SECONDS, _LONGEST_GRANT_SECONDS = 0.002, 1.0
_SURVEY_SECONDS = 4.0  # a node that has not given its status by then counts as down
_PATIENCE_SECONDS = 4.0  # how long a change is retried that is not possible just yet
_RETRY_SECONDS = 0.05
_MOVE_SECONDS = 5.0  # between attempts to move the instances whose owners lack their labels


class Coordinator:
    """With `ignores_offers`, as under `iceflow run`, a rescale or a drain may give any instance to any node.

    `scale`, `drain`, `stop` and `snapshot` may be called only while the coordinator is not `busy`.
    """

    def __init__(self, plans: PlanTracker, reserved: Mapping[InstanceId, str], *, ignores_offers: bool) -> None:
        self._plans = plans
        self._network = network = plans.replica.network
        self._reserved = reserved
        self._ignores_offers = ignores_offers
        self._member_count, self._last_joined_at = 0, network.clock.now()
        self._next_grant_at = network.clock.now()
        self._reviewing = Alarm(network.clock, self.review)
        self._waiting: Survey | Alarm | None = None  # a change waits for the nodes' statuses, or to ask for them again
        self._next_move_at = network.clock.now()
        self._why_not_moved: str | None = None  # as it was last logged
        self.stopper = Stopper(plans, self._issue)
        self._pinner = Pinner(plans, self._issue, self._reviewing)
        self.counts = CountFollower(plans, self._issue, self._change, self._reviewing)

    @property
    def plan(self) -> Plan:
        return self._plans.current

    @property
    def members(self) -> dict[str, Member]:
        """The members that may be given instances, by name. Not the drained ones, nor those that missed an upgrade."""
        plan, outcomes = self.plan, self._plans.replica.flowgraph.outcomes

        def has_graph(store_id: str) -> bool:
            return outcomes.get(store_id, Outcome()).edition == plan.edition_number or plan.grants_to(store_id)

        return {node: m for node, m in self._all_members().items() if has_graph(m.store_id) and not plan.has_drained(m)}

    @property
    def busy(self) -> bool:
        """Whether the first placement or an earlier change is still under way."""
        plan = self.plan
        is_changing = plan.rescale or plan.stop or plan.is_pinning or self._plans.unplaced or self._plans.moving
        return bool(self._waiting or is_changing)

    @property
    def why_blocked(self) -> str | None:
        """Say so if it is `busy` until some node starts, which an admin's request should not wait for."""
        if self.plan.is_stopped:
            return "the run has been stopped, and goes on when all its nodes have been started again"
        for instance in self._plans.unplaced:
            if (labels := self._plans.graph.actors[instance.actor].requires) and not self._could_run(instance):
                return f"{instance} awaits a node with {the_labels(labels)}; first start one with {label_flags(labels)}"
        return None

    @property
    def completed_version(self) -> int:
        """A version of the plan up to which every change has been carried out. It is 0 while instances move."""
        if self.plan.rescale is not None:
            return self.plan.rescale.version - 1
        is_stopping = self.plan.stop is not None and not self.plan.is_stopped
        return 0 if self._plans.moving or is_stopping or self.plan.is_pinning else self.plan.version

    @property
    def achieved(self) -> list[int]:
        """The versions of the plans that began the stop and the snapshot which have succeeded, if there are any."""
        stop, order = self.plan.stop, self.plan.snapshot
        versions = [stop.version] if stop and self.plan.is_stopped else []
        return versions + ([order.version] if order and order.is_pinned else [])

    def sign_plan_again(self) -> None:
        """Sign the current plan with this node's key, which may be new. A successor begins its term this way."""
        if self.plan.successor is not None:
            self._issue(replace(self.plan, successor=None))
        elif self.plan.version:
            self._plans.issue(self.plan)

    def review(self) -> None:
        """Take the next step of the change that is under way, or begin one that the offers or an upgrade call for."""
        if self.plan.stop is not None:
            self.stopper.review()
            return
        if self.plan.is_pinning:
            self._pinner.review()
            return
        self._move_misplaced()
        rescale = self.plan.rescale
        if self._plans.unplaced:
            self._grant()
        elif rescale is not None and not self._plans.unsettled:
            log.info("%s now has %s", rescale.actor, some(rescale.new, "instance"))
            self._issue(replace(self.plan, rescale=None))
        else:
            self.counts.review(may_begin=lambda: not self.busy)

    def scale(self, actor: str, count: int | None, done: Done, *, pin: bool) -> None:
        """Rescale an actor. With `pin`, the autoscaler leaves it alone until a later call passes None as the count."""
        pinned = tuple(sorted({*self.plan.pinned, actor} if pin and count else set(self.plan.pinned) - {actor}))
        if refusal := changes.why_not_scale(self._plans.graph, self.plan, actor, count):
            done(refusal)
        elif count is None or count == self.plan.counts[actor]:
            if pinned != self.plan.pinned:
                self._issue(replace(self.plan, pinned=pinned))
            done(None)
        else:
            self._change([actor], partial(changes.plan_rescale, actor, count, pinned), done)

    def drain(self, node: str, done: Done, to: str | None = None) -> None:
        """Move all instances away from a node, and if `to` is given, to that node."""
        members = self._all_members()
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
        """Ask all nodes for their status and whether they could run `actors`. Then issue the plan, or refuse."""
        network, members, graph = self._network, self.members, self._plans.graph
        node, deadline = self._plans.replica.identity.node, network.clock.now() + _PATIENCE_SECONDS

        def ask() -> None:
            self._waiting = Survey(network, list(members), on_statuses, _SURVEY_SECONDS, actors)

        def on_statuses(statuses: Statuses) -> None:
            self._waiting = None
            try:
                plan = make_plan(changes.ClusterView(graph, self.plan, node, members, statuses, self._ignores_offers))
            except changes.Refused as refusal:
                if isinstance(refusal, changes.NotYet) and network.clock.now() < deadline:
                    self._waiting = Alarm(network.clock, ask)
                    self._waiting.within(_RETRY_SECONDS)
                else:
                    done(str(refusal))
            else:
                self._issue(plan)
                done(None)

        ask()

    def _issue(self, plan: Plan) -> None:
        self._plans.issue(replace(plan, version=self.plan.version + 1))

    def _move_misplaced(self) -> None:
        """Move each instance whose owner lacks its labels to a node that has them.

        This does not wait for an earlier change to end, since that may be waiting for those very instances.
        """
        flowgraph, now = self._plans.replica.flowgraph, self._network.clock.now()
        instances = [i for i in self._plans.misplaced if self.plan.has_arrived(i, flowgraph) and self._could_run(i)]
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
        required = self._plans.graph.actors[instance.actor].requires
        return any(not missing(required, member.labels) for member in self.members.values())

    def _grant(self) -> None:
        now, members = self._network.clock.now(), self.members
        if len(members) != self._member_count:
            self._member_count, self._last_joined_at = len(members), now
        quiet = now - self._last_joined_at
        if waits := [seconds - quiet for seconds in (JOINING_SECONDS, SPARE_SECONDS) if quiet < seconds]:
            self._reviewing.within(waits[0] + 0.001)
        graph = self._plans.placeable
        offers = with_further_instances(self._plans.graph, graph, {node: m.offer for node, m in members.items()})
        granted = {instance: owner.node for instance, owner in self.plan.owners.items()}
        grants = new_grants(graph, offers, granted, self._reserved, quiet_seconds=quiet)
        if 0 < len(grants) < len(self._plans.unplaced) and now < self._next_grant_at:
            self._reviewing.within(self._next_grant_at - now + 0.001)
        elif grants:
            self._next_grant_at = now + min(_GRANT_SECONDS * len(members) ** 2, _LONGEST_GRANT_SECONDS)
            owners = {instance: Owner(node, members[node].store_id) for instance, node in grants.items()}
            self._issue(replace(self.plan, owners={**self.plan.owners, **owners}))

    def _all_members(self) -> dict[str, Member]:
        """Return the members by name, the coordinator first.

        If two stores claim one name, the name belongs to the store that has been granted an instance.
        """
        me = self._plans.replica.identity
        stores = {owner.node: owner.store_id for owner in self.plan.owners.values()} | {me.node: me.store_id}
        members = sorted(self._plans.replica.members, key=lambda m: (m.node != me.node, m.node, m.store_id))
        return {m.node: m for m in members if stores.setdefault(m.node, m.store_id) == m.store_id}
