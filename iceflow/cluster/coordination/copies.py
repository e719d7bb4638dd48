"""Pure functions that keep each instance's copies as they should be, and choose the voters."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import Flowgraph, Member
from iceflow.cluster.plan.owners import Backup, Owner
from iceflow.cluster.plan.plan import Plan
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.labels import missing

_LEAST_VOTERS = 3  # where there are that many nodes


class Fleet(NamedTuple):
    """The nodes of a run, as its coordinator sees them."""

    graph: Graph
    flowgraph: Flowgraph
    members: Mapping[str, Member]  # see `Coordinator.members`
    unresponsive: Collection[str]  # stores


def with_copies(plan: Plan, fleet: Fleet, *, born: Iterable[InstanceId] = ()) -> Plan:
    """Return the next plan, in which each instance is one step nearer to having its backups and being handed over.

    The instances that are `born` with this plan have no commit yet, so their backups are current at once.
    """
    asked = sorted(item for member in fleet.members.values() for item in member.replicas.items())
    plan = replace(plan, replicas={actor: count for actor, count in asked if actor in plan.counts})
    if not plan.replicas and not any(owner.backups or owner.heir for owner in plan.owners.values()):
        return plan
    placer, owners = _BackupPlacer(plan, fleet), dict(plan.owners)
    for instance in born:
        while (topped_up := placer.topped_up(instance, owners[instance], is_current=True)) is not None:
            owners[instance] = topped_up
    return replace(plan, owners={instance: placer.advanced(instance, owner) for instance, owner in owners.items()})


def promoted(
    owner: Owner, backup: Backup, others: Iterable[Backup], origin: Literal["", "takeover", "forced"]
) -> Owner:
    """Return the owner of the next generation. None of the `others` may have a commit that `backup` lacks."""
    kept, generation = tuple(other for other in others if other.is_current), owner.generation + 1
    return Owner(backup.node, backup.store_id, generation, kept, "", 0, owner.store_id, origin, owner.rebuild)


def with_voters(plan: Plan, fleet: Fleet) -> Plan:
    """Return the plan with enough voters for a majority to outlast as many losses as its state does.

    Without backups only the nodes that host something vote, since spares may be switched off. With backups, two nodes
    both vote: one that could decide alone might drop the other's copy, and then be lost itself.
    """
    holders = {store for owner in plan.owners.values() for store in (*owner.stores, owner.heir)}
    is_placed = len(plan.owners) >= len(plan.ids) or len(plan.voters) > 1

    def may_vote(member: Member) -> bool:
        store = member.store_id
        is_needed = bool(plan.replicas) or (store in holders and is_placed)
        is_there = store in plan.voters or store not in fleet.unresponsive
        return is_needed and is_there and not plan.has_drained(member) and store not in plan.replaced

    def rank(member: Member) -> tuple[bool, bool, bool, bool, str]:
        store, is_silent = member.store_id, member.store_id in fleet.unresponsive
        return member.node != plan.coordinator, is_silent, store not in plan.voters, store not in holders, member.node

    able = sorted((m for m in fleet.members.values() if m.node == plan.coordinator or may_vote(m)), key=rank)
    count = min(len(able), max(_LEAST_VOTERS, 2 * max(plan.replicas.values(), default=1) - 1))
    if count % 2 == 0 and not (count == 2 and plan.replicas):
        count -= 1
    coordinator = able[0].node if able else plan.coordinator  # a drained node may have had to decide for an admin
    return replace(plan, coordinator=coordinator, voters={member.store_id: member.node for member in able[:count]})


class _BackupPlacer:
    """Works on the plan that is to follow `plan`."""

    def __init__(self, plan: Plan, fleet: Fleet) -> None:
        self._plan, self._fleet, self._version = plan, fleet, plan.version + 1
        self._load = Counter(store for owner in plan.owners.values() for store in owner.stores)

    def advanced(self, instance: InstanceId, owner: Owner) -> Owner:
        plan, flowgraph = self._plan, self._fleet.flowgraph
        if (heir := owner.backup_on(owner.heir)) is not None and plan.has_been_received(instance, flowgraph):
            moved = promoted(owner, heir, (other for other in owner.backups if other is not heir), "")
            if owner.origin and plan.outcome_of(owner.store_id, flowgraph).taken_over.get(instance) != owner.generation:
                # It has not got through a turn since its takeover, and a move does not bring its files back.
                return replace(moved, origin=owner.origin, former_store=owner.former_store)
            return moved
        if owner.backups and not (last := owner.backups[-1]).is_current:
            if plan.outcome_of(owner.store_id, flowgraph).copied.get(instance) != last.since:
                return replace(owner, backups=owner.backups[:-1]) if last.is_leaving else owner
            owner = replace(owner, backups=(*owner.backups[:-1], replace(last, is_current=True)))
        if owner.handover or owner.store_id in self._fleet.unresponsive:  # then any backup may be the last copy
            return owner
        if (topped_up := self.topped_up(instance, owner)) is not None:
            return topped_up
        kept = self._staying(instance, owner)[: self._wanted(instance, owner)]
        owner = replace(owner, backups=tuple(backup for backup in owner.backups if backup in kept))
        return replace(owner, handover=self._version) if owner.heir else owner

    def topped_up(self, instance: InstanceId, owner: Owner, *, is_current: bool = False) -> Owner | None:
        """Add a backup if the instance has too few, or if a better node than one of theirs is free."""
        staying, wanted = self._staying(instance, owner), self._wanted(instance, owner)
        if owner.heir and owner.backup_on(owner.heir) is None:
            best: Member | None = self._fleet.flowgraph.members[owner.heir]
        elif not wanted or (best := self._best_free_node(instance, owner)) is None:
            return None
        elif len(staying) >= wanted:
            worst = staying[wanted - 1].store_id
            if worst == owner.heir or self._fit(instance, owner, best.store_id) <= self._fit(instance, owner, worst):
                return None
        assert best is not None
        self._load[best.store_id] += 1
        return replace(owner, backups=(*owner.backups, Backup(best.node, best.store_id, self._version, is_current)))

    def _wanted(self, instance: InstanceId, owner: Owner) -> int:
        return self._plan.replicas.get(instance.actor, 1) - (not owner.heir)

    def _staying(self, instance: InstanceId, owner: Owner) -> list[Backup]:
        """Return the backups that are not leaving, the best first."""

        def rank(backup: Backup) -> tuple[bool, ...]:
            return backup.store_id == owner.heir, *self._fit(instance, owner, backup.store_id)

        return sorted((backup for backup in owner.backups if not backup.is_leaving), key=rank, reverse=True)

    def _fit(self, instance: InstanceId, owner: Owner, store: str) -> tuple[bool, bool, bool]:
        """Return whether a node has the instance's labels, sees the owner's data, and is on another host."""
        members, actor = self._fleet.flowgraph.members, instance.actor
        member, owning = members[store], members[owner.store_id]
        has_labels = not missing(self._fleet.graph.actors[actor].requires, member.labels)
        may_see_data = (
            member.views is None or owning.views is None or member.views.get(actor) == owning.views.get(actor)
        )
        return has_labels, may_see_data, member.host != owning.host

    def _best_free_node(self, instance: InstanceId, owner: Owner) -> Member | None:
        """Of equally fit nodes, one that offers to host the actor is the best, and then the one with fewest copies."""
        plan, fleet, load = self._plan, self._fleet, self._load
        taken = {*owner.stores, *fleet.unresponsive, *plan.replaced}
        taken.update(plan.outcome_of(owner.store_id, fleet.flowgraph).unheard)
        free = [m for m in fleet.members.values() if m.store_id not in taken and not plan.has_drained(m)]
        fits = {member.node: self._fit(instance, owner, member.store_id) for member in free}
        able = [member for member in free if fits[member.node][0]]
        return max(able, key=lambda m: (fits[m.node], m.offers(instance.actor), -load[m.store_id]), default=None)
