"""Pure functions that work out the plan for a rescale, a drain or a move, or say why the change is refused."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import Member
from iceflow.cluster.plan.owners import Owner
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.status import Statuses
from iceflow.model.errors import nearest
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.labels import Labels, label_flags, missing, the_labels
from iceflow.model.limits import MAX_INSTANCES
from iceflow.runtime.flow_control.stream_limit import why_too_wide
from iceflow.stream.protocol.rescaling import Rescale


class Refused(Exception):
    """The change cannot be made. The message tells the admin why."""


class NotYet(Refused):
    """The change cannot be made now, but may be possible in a moment."""


class ClusterView(NamedTuple):
    """What the coordinator knows after it has asked every node for its status."""

    graph: Graph
    plan: Plan
    members: Mapping[str, Member]  # see `Coordinator.members`
    statuses: Statuses
    ignores_offers: bool  # any node may be given any instance

    def instance_statuses(self) -> dict[InstanceId, dict[str, Any]]:
        rows = (row for status in self.statuses.values() if status for row in status["instances"])
        return {InstanceId(row["actor"], row["instance"]): row for row in rows}

    def require_majority(self) -> None:
        voters = self.plan.voters
        if voters and not self.plan.is_majority(store for store, node in voters.items() if self.statuses.get(node)):
            down = ", ".join(repr(node) for node in voters.values() if not self.statuses.get(node))
            raise Refused(
                f"a change needs a majority of the nodes that vote, and {down} did not answer; start them, or give one "
                f"up with `iceflow replace`"
            )

    def require_up(self, instances: Iterable[InstanceId]) -> None:
        for instance in instances:
            if (owner := self.plan.owners.get(instance)) and not self.statuses.get(owner.node):
                raise Refused(f"node {owner.node!r} is down, and it hosts {instance}, which must take part; start it")

    def lacks(self, node: str, actor: str) -> Labels:
        """Return the labels that an actor requires and a node does not have, by its status, since that is current."""
        return missing(self.graph.actors[actor].requires, (self.statuses.get(node) or {}).get("labels", ()))

    def named_host(self, instance: InstanceId, node: str) -> Member:
        """Return a node that is up and that an admin has named, if it can run the instance. Its offer has no say."""
        if lacking := self.lacks(node, instance.actor):
            raise Refused(
                f"node {node!r} lacks {the_labels(lacking)}, which {instance} requires; start it with "
                f"{label_flags(lacking)}, or name another node"
            )
        if why := (self.statuses[node] or {})["unable"].get(instance.actor):
            raise Refused(f"node {node!r} could not run {instance}: {why}")
        return self.members[node]

    def choose_host(self, instance: InstanceId, owners: Mapping[InstanceId, Owner], leaving: str = "") -> Member:
        """Choose among the nodes that are up, are willing, have the instance's labels, and have passed its check.

        The node with the fewest instances of that actor wins. Ties go to a spare, and then to the least loaded node.
        """
        actor, active = instance.actor, set(self.plan.ids)
        names = {member.store_id: node for node, member in self.members.items()}
        placed = {i: names.get(o.heir, o.node) for i, o in owners.items() if i in active or i not in self.plan.owners}
        load, siblings = Counter(placed.values()), Counter(node for i, node in placed.items() if i.actor == actor)
        others = {node: status for node in self.members if node != leaving and (status := self.statuses.get(node))}
        up = {node: status for node, status in others.items() if not self.lacks(node, actor)}
        willing = [node for node in up if self.ignores_offers or siblings[node] or self.members[node].offers(actor)]
        unable = {node: why for node in willing if (why := up[node]["unable"].get(actor))}
        if able := [self.members[node] for node in willing if node not in unable]:
            return min(able, key=lambda m: (siblings[m.node], not m.spare, load[m.node], m.node))
        for node, why in unable.items():
            raise Refused(f"node {node!r} could not run {instance}: {why}")
        if labels := self.graph.actors[actor].requires:
            raise Refused(
                f"{instance} requires {the_labels(labels)}, and no other node that is up has that and offers to host "
                f"it; start one with --spare {label_flags(labels)}"
            )
        raise Refused(f"no other node that is up offers to host {instance}; start one with --spare")


def _moved(instance: InstanceId, owners: Mapping[InstanceId, Owner], view: ClusterView, to: str | None = None) -> Owner:
    """Name the heir of an instance that is to leave its node: the node `to`, or else the best one."""
    before = owners[instance]
    if why_stays := view.instance_statuses().get(instance, {}).get("rooted"):
        raise Refused(f"{instance} cannot leave node {before.node!r}: {why_stays}")
    member = view.choose_host(instance, owners, before.node) if to is None else view.named_host(instance, to)
    return replace(before, heir=member.store_id)


def why_not_scale(graph: Graph, plan: Plan, actor: str, count: int | None) -> str | None:
    """Return a reason to refuse a rescale that is evident without asking any node. A `count` of None is automatic."""
    spec = graph.actors.get(actor)
    if spec is None:
        return f"there is no actor {actor[:100]!r}; {nearest(actor[:100], graph.actors)}"
    if count == plan.counts[actor]:
        return None
    if spec.fixed:
        return f"actor {actor!r} cannot be rescaled: {spec.fixed}"
    has_range = spec.limits[1] > spec.limits[0]
    least, most = spec.limits if has_range else (1, MAX_INSTANCES)
    if count is None:
        return None if has_range else f"actor {actor!r} has no `min` and `max` of `instances` to be scaled between"
    if not least <= count <= most:
        return f"actor {actor!r} may have {least} to {most} instances, not {count}"
    # Retired instances count too, because a stream keeps its entry in the sync group after it has closed.
    widest = Counter(instance.actor for instance in plan.owners)
    too_wide = why_too_wide(graph.resized(widest | Counter({actor: count})), rescaled=actor)
    return too_wide and too_wide[1]


def plan_rescale(actor: str, count: int, pinned: tuple[str, ...], view: ClusterView) -> Plan:
    """Return the plan that begins a rescale.

    A retired instance comes back on the node that has its store, unless that node no longer has the labels for it.
    """
    plan, statuses = view.plan, view.instance_statuses()
    rescale = Rescale(plan.version + 1, actor, plan.counts[actor], count)
    own = [InstanceId(actor, number) for number in range(1, rescale.width + 1)]
    actors = {actor, *view.graph.neighbours(actor)}
    active = [instance for instance in plan.ids if instance.actor in actors]
    view.require_up([*own, *active])
    for instance in active:
        if instance not in statuses and (lacking := view.lacks(plan.owners[instance].node, instance.actor)):
            raise Refused(f"{instance} must take part, and it awaits a node with {the_labels(lacking)}")
    for row in (statuses[instance] for instance in own if instance in statuses):
        if row.get("fixed"):
            raise Refused(f"actor {actor!r} cannot be rescaled: {row['fixed']}")
        if row["done"]:
            raise Refused(f"actor {actor!r} has come to the end of its input")
    if _has_unknown_state(actor, view):
        raise NotYet(
            f"actor {actor!r} is still working on its first records, so it is not yet known whether its state can "
            f"move; try again later"
        )
    owners = dict(plan.owners)
    for instance in own:
        if instance not in owners:
            member = view.choose_host(instance, owners)
            owners[instance] = Owner(member.node, member.store_id)
        elif instance not in active and view.lacks(owners[instance].node, actor) and not owners[instance].heir:
            owners[instance] = _moved(instance, owners, view)
    return replace(plan, rescale=rescale, counts={**plan.counts, actor: count}, owners=owners, pinned=pinned)


def _has_unknown_state(actor: str, view: ClusterView) -> bool:
    """Return whether a user's actor with keyed input has been sent records, but has not committed any.

    Only its first commit shows whether the actor keeps its state by key, which a rescale requires.
    """
    rows = view.instance_statuses().values()
    keyed = any(edge.link == "keyed_partition" for edge in view.graph.edges_into(actor).values())
    sent = any(output["records"] for row in rows for output in row["outputs"] if output["actor"] == actor)
    taken = any(row["records_in"] for row in rows if row["actor"] == actor)
    return keyed and sent and not taken and not view.graph.actors[actor].built_in


def plan_move(instances: Iterable[InstanceId], view: ClusterView) -> Plan:
    """Return the plan that moves instances away from nodes that lack their labels. Refuse only if none can move."""
    owners, refusal = dict(view.plan.owners), Refused("their nodes have the labels again")
    for instance in instances:
        try:
            view.require_up([instance])
            if view.lacks(owners[instance].node, instance.actor) and not owners[instance].heir:
                owners[instance] = _moved(instance, owners, view)
        except Refused as reason:
            refusal = reason
    if owners == view.plan.owners:
        raise refusal
    return replace(view.plan, owners=owners)


def why_not_drain(node: str, to: str | None, members: Mapping[str, Member], plan: Plan) -> str | None:
    """Return a reason to refuse a drain that is evident without asking any node. `members` includes drained ones."""
    for name in (node, *(() if to is None else (to,))):
        if name not in members:
            return f"there is no node {name[:100]!r}; {nearest(name[:100], members)}"
    if to == node:
        return f"node {node!r} cannot be drained to itself; name another node"
    if to is not None and plan.has_drained(members[to]):
        return f"node {to!r} has been drained, and takes no instances until it has been started again"
    return None


def plan_drain(member: Member, to: str | None, view: ClusterView) -> Plan:
    """Return the plan that moves a node's instances and backups to other nodes, and its role as the coordinator.

    With `to`, the instances and that role go to that node.
    """
    if to is not None and not view.statuses.get(to):
        raise Refused(f"node {to!r} is down; start it, or name another node")
    node, plan, owners = member.node, view.plan, dict(view.plan.owners)
    leaving = [instance for instance, owner in plan.owners.items() if owner.node == node]
    view.require_up(instance for instance, owner in plan.owners.items() if member.store_id in owner.stores)
    for instance in leaving:
        owners[instance] = _moved(instance, owners, view, to)
    for instance, owner in owners.items():
        backups = (replace(backup, is_leaving=True) if backup.node == node else backup for backup in owner.backups)
        owners[instance] = replace(owner, backups=tuple(backups))
    coordinator = plan.coordinator
    if node == coordinator:
        hosting = {owner.heir or owner.store_id for owner in owners.values()}
        others = [other for other in view.members.values() if other.node != node and view.statuses.get(other.node)]
        if not others:
            raise Refused(f"no other node is up to take the coordinator's role from {node!r}; start one with --spare")
        coordinator = to or min(others, key=lambda other: (other.store_id not in hosting, other.node)).node
    drained = {**plan.drained, member.store_id: member.starts}
    return replace(plan, owners=owners, drained=drained, coordinator=coordinator)
