"""The plan: how many instances each actor has, which stores own and back up each, and who decides the next plan.

A node runs an instance only if the plan grants the instance to that node's store. Each version of the plan is chosen by
the voters of the version before; see `voting`.
"""

from collections.abc import Iterable, Mapping
from typing import Self

from iceflow.cluster.flowgraph.document import CopyCount, Flowgraph, InstanceCount, Member, Outcome, read_node
from iceflow.cluster.plan.operations import Edition, Restored, SnapshotOrder, Stop
from iceflow.cluster.plan.owners import Owner, Takeover
from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.limits import MAX_INSTANCES
from iceflow.runtime.actors.problems import LossRow
from iceflow.stream.protocol.rescaling import Rescale


class Plan(Message):
    """One version of the plan, which is never changed in place. Version 0 grants nothing. The names are stored."""

    counts: Mapping[str, InstanceCount]  # each actor's number of instances, once `rescale` is over
    version: Count = 0
    owners: Mapping[InstanceId, Owner] = {}  # includes instances that a rescale has retired
    coordinator: str = ""  # the voter that proposes plans for as long as the others hear it
    # The nodes that choose the next plan, by store. A run's first plan has none, and is left to the node that began it.
    voters: Mapping[str, str] = {}
    replicas: Mapping[str, CopyCount] = {}  # the number of copies, for each actor that is to have more than one
    rescale: Rescale | None = None  # the rescale that is under way
    pinned: tuple[str, ...] = ()  # the actors whose count an admin has set, which the autoscaler leaves alone
    drained: Mapping[str, Count] = {}  # by store: `Member.starts` when the node was drained
    replaced: Mapping[str, Count] = {}  # by the store of each lost node: the version of the plan that gave it up
    takeovers: tuple[Takeover, ...] = ()  # the latest few
    # For each actor that an upgrade has given another number of instances: that number, or 0 for a range.
    configured: Mapping[str, Count] = {}
    stop: Stop | None = None
    edition: Edition | None = None
    snapshot: SnapshotOrder | None = None
    restored: Restored | None = None

    @classmethod
    def first(cls, graph: Graph) -> Self:
        return cls({name: spec.instances for name, spec in graph.actors.items()})

    @property
    def ids(self) -> list[InstanceId]:
        """The active instances. During a rescale, these include both the old and the new instances."""
        counts = {**self.counts, **({self.rescale.actor: self.rescale.width} if self.rescale else {})}
        return [InstanceId(actor, n) for actor, count in counts.items() for n in range(1, count + 1)]

    @property
    def is_stopped(self) -> bool:
        return self.stop is not None and self.stop.steps is not None

    @property
    def is_pinning(self) -> bool:
        return self.snapshot is not None and not self.snapshot.is_pinned

    @property
    def edition_number(self) -> int:
        return 0 if self.edition is None else self.edition.number

    def grants_to(self, store_id: str) -> bool:
        """Whether the store owns or backs up any instance."""
        return any(store_id in owner.stores for owner in self.owners.values())

    def is_majority(self, stores: Iterable[str]) -> bool:
        return 2 * len(self.voters.keys() & stores) > len(self.voters)

    def is_restored(self, instance: InstanceId) -> bool:
        """Whether the instance's first store comes from a snapshot."""
        return self.restored is not None and instance.number <= self.restored.widths.get(instance.actor, 0)

    def outcome_of(self, store_id: str, flowgraph: Flowgraph) -> Outcome:
        """Return what a node says of its instances. What it said of another edition's means nothing in this one."""
        outcome = flowgraph.outcomes.get(store_id)
        return outcome if outcome is not None and outcome.edition == self.edition_number else Outcome()

    def has_finished(self, instance: InstanceId, flowgraph: Flowgraph) -> bool:
        """Whether any node that has hosted the instance says so."""
        return any(instance in self.outcome_of(store, flowgraph).finished for store in flowgraph.outcomes)

    def has_drained(self, member: Member) -> bool:
        """A node counts as drained until it is started again."""
        return self.drained.get(member.store_id) == member.starts

    def drained_nodes(self, flowgraph: Flowgraph) -> list[str]:
        """Return the nodes that are no longer needed, or will not be once their instances have moved."""
        members = (member for store, member in flowgraph.members.items() if store not in self.replaced)
        return sorted({member.node for member in members if self.has_drained(member)})

    def has_been_received(self, instance: InstanceId, flowgraph: Flowgraph) -> bool:
        """Return whether the heir of an instance that is being handed over has all its commits and files."""
        owner = self.owners[instance]
        return 0 < owner.handover == self.outcome_of(owner.heir, flowgraph).received.get(instance)

    def unfinished(self, flowgraph: Flowgraph) -> list[InstanceId]:
        """Return the instances that have not finished, according to their owners.

        The plan may hold a rescale that came after an actor had finished. So once an actor's first instance has
        finished, the count that it reported is used in place of the plan's.
        """
        finished = {
            instance: outcome.finished[instance]
            for instance, owner in self.owners.items()
            for store in (owner.former_store, owner.store_id)
            if store and instance in (outcome := self.outcome_of(store, flowgraph)).finished
        }
        counts = {actor: min(finished.get(InstanceId(actor, 1), n), MAX_INSTANCES) for actor, n in self.counts.items()}
        return [instance for instance in Plan(counts).ids if instance not in finished]

    def final_losses(self, flowgraph: Flowgraph) -> dict[InstanceId, list[LossRow]]:
        """Return the losses of the finished instances, according to their owners."""
        return {
            instance: outcome.losses[instance]
            for instance, owner in self.owners.items()
            if instance in (outcome := self.outcome_of(owner.store_id, flowgraph)).losses
        }

    def encode(self) -> bytes:
        return encode(self)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        plan = decode(content, cls)
        stores = {store: node for owner in plan.owners.values() for store, node in owner.stores.items()}
        for node in (*stores.values(), *plan.voters.values(), *filter(None, [plan.coordinator])):
            read_node(node)
        if not all(1 <= instance.number <= MAX_INSTANCES for instance in plan.owners):
            raise Malformed("a plan for an instance that cannot exist")
        if any(owner.handover and not owner.heir for owner in plan.owners.values()):
            raise Malformed("a plan that hands an instance over to nobody")
        if any(len(owner.stores) <= len(owner.backups) for owner in plan.owners.values()):
            raise Malformed("a plan with two copies of an instance in one store")
        return plan
