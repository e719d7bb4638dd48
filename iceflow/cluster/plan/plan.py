"""The plan: the founder's signed word on how many instances there are, and which store owns each.

It is the only thing that lets a node run an instance. Each founder has a term, and ends it by naming a successor in
its last plan, so there is never more than one who may sign the next.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple, Self

from iceflow.cluster.flowgraph.document import read_node
from iceflow.codec.messages import decode, encode, read_message, write_message
from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.options import MAX_INSTANCES
from iceflow.net.drops import DropCounter
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.rescaling import Rescale


class Owner(NamedTuple):
    """A grant. One of a later generation holds only once the store has received all that the giver's had."""

    node: str
    store: str
    generation: int = 1
    giver_node: str = ""
    giver_store: str = ""


@dataclass(frozen=True)
class Plan:
    counts: Mapping[str, int]  # once `change` is over
    version: int = 0
    owners: Mapping[InstanceId, Owner] = field(default_factory=dict)  # also of those that were scaled away
    rescale: Rescale | None = None  # the one under way
    pinned: tuple[str, ...] = ()  # the actors whose count an admin has set
    drained: Mapping[str, int] = field(default_factory=dict)  # stores, each until its node has started again
    successor: str | None = None

    @classmethod
    def first(cls, graph: Graph) -> Self:
        return cls({name: spec.instances for name, spec in graph.actors.items()})

    @property
    def ids(self) -> list[InstanceId]:
        """The instances that are at work."""
        counts = {**self.counts, **({self.rescale.actor: self.rescale.width} if self.rescale else {})}
        return [InstanceId(actor, n) for actor, count in counts.items() for n in range(1, count + 1)]

    def encode(self) -> bytes:
        fields = {"change" if key == "rescale" else key: value for key, value in vars(self).items()}
        return write_message(**fields | {"owners": list(self.owners.items())})

    @classmethod
    def decode(cls, content: bytes) -> Self:
        fields = read_message(
            content,
            counts={str: int},
            version=int,
            owners=[((str, int), (str, str, int, str, str))],
            pinned=[str],
            drained={str: int},
            successor=str | None,
        )
        if not all(1 <= count <= MAX_INSTANCES for count in fields["counts"].values()):
            raise Malformed(f"an actor with no instances, or more than {MAX_INSTANCES}")
        for (_, number), (_, _, generation, giver, _) in fields["owners"]:
            if not 1 <= number <= MAX_INSTANCES:
                raise Malformed(f"an instance with the number {number}")
            if generation > 1:
                read_node(giver)
        return cls(
            fields["counts"],
            fields["version"],
            {InstanceId(*instance): Owner(read_node(node), *rest) for instance, (node, *rest) in fields["owners"]},
            None if fields.get("change") is None else decode(encode(fields["change"]), Rescale),
            tuple(fields["pinned"]),
            fields["drained"],
            fields["successor"] and read_node(fields["successor"]),
        )


def sign_plan(trust: Trust, names: RunNames, founder: str, term: int, plan: Plan) -> bytes:
    """A plan may be larger than a packet, so the packet holds its digest."""
    content = plan.encode()
    return write_message(
        plan=content, seal=trust.sign(names.plan(founder, term, plan.version), sha256(content).digest())
    )


def verify_plan(
    trust: Trust,
    drops: DropCounter,
    names: RunNames,
    founder: str,
    term: int,
    signed: bytes,
    done: Callable[[Plan | None], None],
) -> None:
    """Call `done` with the plan if the founder of that term signed it, or else with None."""
    try:
        fields = read_message(signed, plan=bytes, seal=bytes)
        plan, seal = Plan.decode(fields["plan"]), Data(fields["seal"])
        if seal.name != names.plan(founder, term, plan.version) or seal.content != sha256(fields["plan"]).digest():
            raise Malformed("a plan under the seal of another plan, run or founder")
    except Malformed as error:
        drops.count("malformed", names.plan(founder, term, 0), str(error))
        done(None)
        return

    def verified(signer: Signer | None) -> None:
        done(None if signer is None else plan)  # the schema ties the name to the key

    trust.verify(seal, verified)
