"""What the plan asks of one node. For each instance it has at most one duty at a time.

run      the instance is granted to this node
keep     it is granted to this node, which is handing it over or lacks its labels. It only feeds the backups
back up  this node keeps a copy of its store
erase    the store here is no longer needed
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.plan.plan import Plan
from iceflow.model.graph import InstanceId


class Duty(NamedTuple):
    """A task is started anew whenever any of this changes."""

    kind: Literal["run", "keep", "back up", "erase"]
    generation: int = 0
    since: int = 0  # of the backup
    origin: str = ""  # see `Owner`
    skips: Mapping[InstanceId, int] = {}  # see `skip_lost_entries`


def skips_by_consumer(plan: Plan) -> dict[InstanceId, dict[InstanceId, int]]:
    skips: dict[InstanceId, dict[InstanceId, int]] = {}
    for producer, owner in plan.owners.items():
        if owner.rebuild is not None:
            for consumer in owner.rebuild.consumers:
                skips.setdefault(consumer, {})[producer] = owner.rebuild.number
    return skips


def duty_of(
    me: NodeIdentity, plan: Plan, instance: InstanceId, skips: Mapping[InstanceId, int], *, lacks_labels: bool
) -> Duty | None:
    owner = plan.owners[instance]
    if owner.store_id == me.store_id:
        if not (owner.handover or lacks_labels):
            return Duty("run", owner.generation, 0, owner.origin, skips)
        return Duty("keep", owner.generation) if owner.backups else None
    if (backup := owner.backup_on(me.store_id)) is not None:
        awaits_promotion = owner.heir == me.store_id and 0 < owner.handover == me.received.get(instance)
        return None if awaits_promotion else Duty("back up", owner.generation, backup.since)
    return Duty("erase") if instance in me.started or instance in me.copies else None
