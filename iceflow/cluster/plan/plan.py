"""The plan: the coordinator's signed statement of how many instances each actor has, and which store owns each.

A node runs an instance only if the plan grants the instance to that node's store. Coordinators follow each other in
numbered terms. A coordinator ends its term by naming a successor in its last plan, so only one node at a time may sign
the next plan.
"""

from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from iceflow.cluster.access import RunAccess
from iceflow.cluster.flowgraph.document import Flowgraph, InstanceCount, Member, Outcome, read_node
from iceflow.cluster.plan.operations import Edition, Restored, SnapshotOrder, Stop
from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.limits import MAX_INSTANCES
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Trust
from iceflow.runtime.actors.problems import LossRow
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.rescaling import Rescale


class Owner(NamedTuple):
    """The node and store that an instance is granted to.

    Each move of the instance starts a new generation. The new owner may run the instance only when it has received the
    whole store from the previous owner, the giver.
    """

    node: str
    store_id: str  # see `NodeIdentity.store_id`
    generation: int = 1
    giver_node: str = ""
    giver_store_id: str = ""


class Plan(msgspec.Struct, frozen=True):
    """One version of the plan. Version 0 is unsigned, and grants nothing."""

    counts: Mapping[str, int]  # each actor's number of instances, once `rescale` is over
    version: int = 0
    owners: Mapping[InstanceId, Owner] = {}  # includes instances that a rescale has retired
    rescale: Rescale | None = None  # the rescale that is under way
    pinned: tuple[str, ...] = ()  # the actors whose count an admin has set, which the autoscaler leaves alone
    drained: Mapping[str, int] = {}  # by store: `Member.starts` when the node was drained
    successor: str | None = None  # the next coordinator
    # For each actor that an upgrade has given another number of instances: that number, or 0 for a range.
    configured: Mapping[str, int] = {}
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
        return any(owner.store_id == store_id for owner in self.owners.values())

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
        return sorted({member.node for member in flowgraph.members.values() if self.has_drained(member)})

    def has_arrived(self, instance: InstanceId, flowgraph: Flowgraph) -> bool:
        """Return whether the instance's owner has its store, which is always so unless the instance is moving."""
        owner = self.owners[instance]
        return self.outcome_of(owner.store_id, flowgraph).received.get(instance, 1) >= owner.generation

    def unfinished(self, flowgraph: Flowgraph) -> list[InstanceId]:
        """Return the instances that have not finished, according to their owners.

        The plan may hold a rescale that came after an actor had finished. So once an actor's first instance has
        finished, the count that it reported is used in place of the plan's.
        """
        finished = {
            instance: outcome.finished[instance]
            for instance, owner in self.owners.items()
            for store in (owner.giver_store_id, owner.store_id)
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
        fields: dict[str, Any] = msgspec.structs.asdict(self) | {"owners": list(self.owners.items())}
        return encode(_PlanMessage(**fields))

    @classmethod
    def decode(cls, content: bytes) -> Self:
        message = decode(content, _PlanMessage)
        owners = {InstanceId(*instance): Owner(*owner) for instance, owner in message.owners}
        givers = [owner.giver_node for owner in owners.values() if owner.generation > 1]
        for node in (*(owner.node for owner in owners.values()), *givers, *filter(None, [message.successor])):
            read_node(node)
        return replace(cls(**msgspec.structs.asdict(message)), owners=owners)


class _PlanMessage(Message, kw_only=True):
    """A `Plan` as it is stored and signed."""

    counts: dict[str, InstanceCount]
    version: Count
    owners: list[tuple[tuple[str, InstanceCount], tuple[str, str, Count, str, str]]]  # `InstanceId` and `Owner`
    rescale: Rescale | None = msgspec.field(default=None, name="change")
    pinned: tuple[str, ...]
    drained: dict[str, Count]
    successor: str | None = None
    configured: dict[str, Count] = msgspec.field(default_factory=dict)
    stop: Stop | None = None
    edition: Edition | None = None
    snapshot: SnapshotOrder | None = None
    restored: Restored | None = None


class SignedPlan(Message):
    """A plan with its signature. A plan may be larger than a packet, so the signed packet holds only its digest."""

    plan: bytes
    seal: bytes  # a Data packet whose name gives the coordinator, the run, the term and the plan's version


def sign_plan(trust: Trust, names: RunNames, coordinator: str, term: int, plan: Plan) -> bytes:
    content, name = plan.encode(), names.plan(coordinator, term, plan.version)
    return encode(SignedPlan(content, trust.sign(name, sha256(content).digest())))


def verify_plan(
    access: RunAccess, coordinator: str, term: int, signed: bytes, done: Callable[[Plan | None], None]
) -> None:
    """Call `done` with the plan if `coordinator` signed it for that term, and otherwise with None."""
    try:
        message = decode(signed, SignedPlan)
        plan, seal = Plan.decode(message.plan), Data(message.seal)
        name = access.names.plan(coordinator, term, plan.version)
        if seal.name != name or seal.content != sha256(message.plan).digest():
            raise Malformed("a plan under the seal of another plan, run or coordinator")
    except Malformed as error:
        access.endpoint.drops.count("malformed", access.names.plan(coordinator, term, 0), str(error))
        done(None)
    else:  # the trust schema lets only the coordinator's key sign that name
        access.trust.verify(seal, lambda signer: done(None if signer is None else plan))
