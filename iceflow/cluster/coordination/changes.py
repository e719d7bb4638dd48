"""What a rescale or a drain would change in the plan, or why it is refused. Plain functions."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from iceflow.cluster.flowgraph.document import Member
from iceflow.cluster.plan.plan import Owner, Plan
from iceflow.cluster.report import Statuses
from iceflow.model.errors import nearest
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.options import MAX_INSTANCES
from iceflow.runtime.flow_control.stream_limit import why_too_wide
from iceflow.stream.protocol.rescaling import Rescale


class Refused(Exception):
    pass


class NotYet(Refused):
    """It may well be possible in a moment."""


@dataclass(frozen=True)
class Situation:
    graph: Graph
    plan: Plan
    founder: str
    members: Mapping[str, Member]  # by name; those that are not drained
    statuses: Statuses
    anywhere: bool

    def rows(self) -> dict[InstanceId, dict[str, Any]]:
        rows = (row for status in self.statuses.values() if status for row in status["instances"])
        return {InstanceId(row["actor"], row["instance"]): row for row in rows}

    def require_up(self, instances: Iterable[InstanceId]) -> None:
        for instance in instances:
            if (owner := self.plan.owners.get(instance)) and not self.statuses.get(owner.node):
                raise Refused(f"node {owner.node!r} is down, and it hosts {instance}, which must take part; start it")

    def host_for(self, instance: InstanceId, owners: Mapping[InstanceId, Owner], leaving: str = "") -> Member:
        """Of those that are up, willing and able: one with few of this actor's instances, a spare, one with few."""
        actor, at_work = instance.actor, set(self.plan.ids)
        placed = {i: owner.node for i, owner in owners.items() if i in at_work or i not in self.plan.owners}
        load, siblings = Counter(placed.values()), Counter(node for i, node in placed.items() if i.actor == actor)
        willing = [
            member
            for node, member in self.members.items()
            if node != leaving
            and self.statuses.get(node)
            and (self.anywhere or siblings[node] or _offers(member, actor))
        ]
        unable = {m.node: why for m in willing if (why := (self.statuses[m.node] or {})["unable"].get(actor))}
        if able := [member for member in willing if member.node not in unable]:
            return min(able, key=lambda m: (siblings[m.node], not m.offer.spare, load[m.node], m.node))
        for node, why in unable.items():
            raise Refused(f"node {node!r} could not run {instance}: {why}")
        raise Refused(f"no other node that is up offers to host {instance}; start one with --spare")


def _offers(member: Member, actor: str) -> bool:
    return member.offer.listed is None or any(instance.actor == actor for instance in member.offer.listed)


def why_not_scale(graph: Graph, plan: Plan, actor: str, count: int | None) -> str | None:
    """What can be told without asking any node. None as the count asks for automatic scaling."""
    spec = graph.actors.get(actor)
    if spec is None:
        return f"there is no actor {actor[:100]!r}; {nearest(actor[:100], graph.actors)}"
    if count == plan.counts[actor]:
        return None
    if spec.fixed:
        return f"actor {actor!r} cannot be rescaled: {spec.fixed}"
    ranged = spec.max_instances > spec.instances
    least, most = (spec.instances, spec.max_instances) if ranged else (1, MAX_INSTANCES)
    if count is None:
        return None if ranged else f"actor {actor!r} has no `min` and `max` of `instances` to be scaled between"
    if not least <= count <= most:
        return f"actor {actor!r} may have {least} to {most} instances, not {count}"
    widest = Counter(instance.actor for instance in plan.owners)  # a stream keeps its entry after it has closed
    too_wide = why_too_wide(graph.resized(widest | Counter({actor: count})), rescaled=actor)
    return too_wide and too_wide[1]


def scaled(actor: str, count: int, now: Situation) -> dict[str, Any]:
    """An instance that was scaled away before comes back where its store is."""
    plan, rows = now.plan, now.rows()
    change = Rescale(plan.version + 1, actor, plan.counts[actor], count)
    own = [InstanceId(actor, number) for number in range(1, change.width + 1)]
    now.require_up([*own, *(instance for instance in plan.ids if instance.actor in now.graph.neighbours(actor))])
    for row in (rows[instance] for instance in own if instance in rows):
        if row.get("fixed"):
            raise Refused(f"actor {actor!r} cannot be rescaled: {row['fixed']}")
        if row["done"]:
            raise Refused(f"actor {actor!r} has come to the end of its input")
    if _is_untried(actor, now):
        raise NotYet(
            f"actor {actor!r} is still working on its first records, so it is not yet known whether its state can "
            f"move; try again later"
        )
    owners = dict(plan.owners)
    for instance in own:
        if instance not in owners:
            member = now.host_for(instance, owners)
            owners[instance] = Owner(member.node, member.store)
    return {"rescale": change, "counts": {**plan.counts, actor: count}, "owners": owners}


def _is_untried(actor: str, now: Situation) -> bool:
    """Whether a user's actor with keyed input has been sent records, and has yet to show what state it keeps."""
    rows = now.rows().values()
    keyed = any(edge.link == "keyed_partition" for edge in now.graph.edges_into(actor).values())
    sent = any(output["records"] for row in rows for output in row["outputs"] if output["actor"] == actor)
    taken = any(row["records_in"] for row in rows if row["actor"] == actor)
    return keyed and sent and not taken and not now.graph.actors[actor].built_in


def why_not_drain(members: Mapping[str, Member], node: str) -> str | None:
    return None if node in members else f"there is no node {node[:100]!r}; {nearest(node[:100], members)}"


def drained(node: str, now: Situation) -> dict[str, Any]:
    plan, owners, rows = now.plan, dict(now.plan.owners), now.rows()
    leaving = [instance for instance, owner in plan.owners.items() if owner.node == node]
    now.require_up(leaving)
    for instance in leaving:
        if rooted := rows.get(instance, {}).get("rooted"):
            raise Refused(f"{instance} cannot leave node {node!r}: {rooted}")
        member, before = now.host_for(instance, owners, node), owners[instance]
        owners[instance] = Owner(member.node, member.store, before.generation + 1, before.node, before.store)
    successor = None
    if node == now.founder:
        hosting = {owner.node for owner in owners.values()}
        others = [other for other in now.members if other != node and now.statuses.get(other)]
        if not others:
            raise Refused(f"no other node is up to take the founder's role from {node!r}; start one with --spare")
        successor = min(others, key=lambda other: (other not in hosting, other))
    member = now.members[node]
    return {"owners": owners, "drained": {**plan.drained, member.store: member.starts}, "successor": successor}
