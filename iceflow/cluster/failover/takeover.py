"""Pure functions that work out the plan in which the backups of lost nodes take over."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from iceflow.cluster.coordination.changes import ClusterView
from iceflow.cluster.coordination.copies import promoted
from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.plan.owners import Backup, Owner, Takeover
from iceflow.cluster.plan.plan import Plan
from iceflow.model.graph import InstanceId
from iceflow.model.labels import the_labels
from iceflow.runtime.actors.program import Program

_KEPT_TAKEOVERS = 16  # and all that have lost something


class Outage(NamedTuple):
    """The stores that are `lost`, and what is known of the other nodes."""

    lost: Collection[str]
    view: ClusterView
    flowgraph: Flowgraph
    program: Program

    @property
    def orphans(self) -> list[InstanceId]:
        return [instance for instance, owner in self.view.plan.owners.items() if owner.store_id in self.lost]

    def living_backups(self, instance: InstanceId) -> list[Backup]:
        """Return the current backups whose nodes have answered."""
        backups = (backup for backup in self.view.plan.owners[instance].backups if backup.is_current)
        return [b for b in backups if b.store_id not in self.lost and self.view.statuses.get(b.node)]

    def has_work(self, instance: InstanceId) -> bool:
        """One that has finished, or that a rescale has retired, only serves its output, which any node can do."""
        return instance in self.view.plan.ids and not self.view.plan.has_finished(instance, self.flowgraph)

    def why_unable(self, instance: InstanceId, node: str) -> str | None:
        """Say why a node could not run an instance at all."""
        if not self.has_work(instance):
            return None
        if lacking := self.view.lacks(node, instance.actor):
            return f"node {node!r} lacks {the_labels(lacking)}"
        why = (self.view.statuses[node] or {})["unable"].get(instance.actor)
        return f"node {node!r} could not run it: {why}" if why else None

    def why_inexact(self, instance: InstanceId, backup: Backup) -> str | None:
        """Say why a node that has all of an instance's commits might still not go on exactly."""
        if not self.has_work(instance):
            return None
        if why := self.program.actors[instance.actor].why_no_takeover():
            return why
        old = self.flowgraph.members[self.view.plan.owners[instance].store_id]
        new, node = self.flowgraph.members[backup.store_id], backup.node
        if old.views is not None and instance.actor not in old.views:  # any host will do
            return None
        if new.views is None:
            return f"node {node!r} has yet to look at its files"
        if new.views.get(instance.actor) != (old.views or {}).get(instance.actor):
            return f"node {node!r} does not see the same files as node {old.node!r}"
        return None


def take_over(outage: Outage, instance: InstanceId, backup: Backup, *, is_forced: bool = False) -> Owner:
    """Return the next owner. The backups before `backup` may have commits that it lacks, so they are dropped."""
    owner = outage.view.plan.owners[instance]
    after = owner.backups[owner.backups.index(backup) + 1 :]
    others = (other for other in after if other.store_id not in outage.lost)
    return promoted(owner, backup, others, "forced" if is_forced else "takeover")


def exact_takeovers(outage: Outage) -> tuple[dict[InstanceId, Owner], dict[InstanceId, str]]:
    """Return the next owners of the orphans that can go on exactly from a backup, and why the others cannot."""
    owners, obstacles = {}, {}
    for instance in outage.orphans:
        obstacles[instance] = "it has no backup that is current and up"
        for backup in outage.living_backups(instance):
            if why := outage.why_unable(instance, backup.node) or outage.why_inexact(instance, backup):
                obstacles[instance] = why
            else:
                owners[instance] = take_over(outage, instance, backup)
                del obstacles[instance]
                break
    return owners, obstacles


def without_backups(plan: Plan, instance: InstanceId, stores: Collection[str]) -> Plan:
    """Drop an instance's backups on these stores. If it was moving to one of them, that drain is called off."""
    owner, drained = plan.owners[instance], plan.drained
    if owner.heir not in stores and not any(backup.store_id in stores for backup in owner.backups):
        return plan
    owner = replace(owner, backups=tuple(backup for backup in owner.backups if backup.store_id not in stores))
    if owner.heir in stores:
        owner = replace(owner, heir="", handover=0)
        drained = {store: starts for store, starts in drained.items() if store != owner.store_id}
    return replace(plan, owners={**plan.owners, instance: owner}, drained=drained)


def with_new_owners(
    outage: Outage, owners: Mapping[InstanceId, Owner], now: float, *, losses: Mapping[InstanceId, str] | None = None
) -> Plan:
    """Enter a takeover in the plan. It is an admin's if it has `losses`, even none. `now` is Unix time."""
    plan, flowgraph = outage.view.plan, outage.flowgraph
    if not owners:
        return plan
    by_node: defaultdict[str, dict[InstanceId, str]] = defaultdict(dict)
    for instance, owner in owners.items():
        by_node[flowgraph.members[owner.former_store].node][instance] = owner.node
    takeovers = list(plan.takeovers)
    for node, moved in by_node.items():
        lost = {str(instance): why for instance, why in (losses or {}).items() if instance in moved}
        takeovers.append(Takeover(node, now, losses is None, {str(i): to for i, to in moved.items()}, lost))
    snapshot = None if plan.is_pinning else plan.snapshot  # a store that has been pinned may be one of the lost
    kept = (*(old for old in takeovers[:-_KEPT_TAKEOVERS] if old.losses), *takeovers[-_KEPT_TAKEOVERS:])
    heirs = {owner.store_id for owner in owners.values()}  # if one is being drained, that is called off
    drained = {store: starts for store, starts in plan.drained.items() if store not in heirs}
    return replace(plan, owners={**plan.owners, **owners}, takeovers=kept, snapshot=snapshot, drained=drained)


def with_replaced(plan: Plan, lost: Collection[str]) -> Plan:
    """Give up the lost stores that no instance depends on any more."""
    idle = [store for store in sorted(lost) if store not in plan.replaced and not plan.grants_to(store)]
    return replace(plan, replaced={**plan.replaced, **dict.fromkeys(idle, plan.version + 1)})
