"""Converting a node's stored plan from format 1, in which one node signed all plans and a store was moved whole."""

import msgspec

from iceflow.cluster.flowgraph.document import Flowgraph, Outcome
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.plan.owners import Backup, Owner
from iceflow.cluster.plan.plan import Plan
from iceflow.codec.messages import decode_row
from iceflow.model.graph import InstanceId
from iceflow.stream.protocol.rescaling import Rescale


class _Format1Plan(msgspec.Struct):
    counts: dict[str, int]
    version: int
    owners: list[tuple[InstanceId, tuple[str, str, int, str, str]]]
    pinned: tuple[str, ...]
    drained: dict[str, int]
    change: Rescale | None = None


def convert_plan(identity: NodeIdentity) -> None:
    """The plan gets no voters, so the coordinator goes on deciding alone until it has named some."""
    if identity.plan is None:
        return
    old, flowgraph = decode_row(identity.plan, _Format1Plan), Flowgraph()
    if identity.flowgraph is not None:
        flowgraph.merge(identity.flowgraph)
    owners = {}
    for instance, (node, store, generation, giver, giver_store) in old.owners:
        if flowgraph.outcomes.get(store, Outcome()).received.get(instance, 1) >= generation:
            owners[instance] = Owner(node, store, generation, former_store=giver_store)
        else:  # a handover is under way. If the heir has all of it, it has said so under the generation's number
            heir = Backup(node, store, generation)
            owners[instance] = Owner(giver, giver_store, generation - 1, (heir,), store, handover=generation)
    plan = Plan(old.counts, old.version, owners, identity.coordinator or "", pinned=old.pinned, drained=old.drained)
    identity.plan = msgspec.structs.replace(plan, rescale=old.change).encode()
    identity.copies = sorted({*identity.received, *(i for i, o in owners.items() if o.heir == identity.store_id)})
