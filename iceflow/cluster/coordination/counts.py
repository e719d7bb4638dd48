"""Finding the rescale that brings an actor to the number of instances which an upgrade has asked for."""

from typing import NamedTuple

from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.model.graph import Graph
from iceflow.model.resuming.fingerprint import digest_of_facts


class WantedCount(NamedTuple):
    actor: str
    instances: int
    configured: int  # see `Plan.configured`


def digest_of_limits(graph: Graph) -> bytes:
    return digest_of_facts({str.__str__(name): str(spec.limits) for name, spec in graph.actors.items()})


def wanted_count(plans: PlanTracker) -> WantedCount | None:
    """Return the next change, once all nodes that host anything ask for the same numbers.

    A number that an admin has set with `iceflow scale` stays until the flow's own changes.
    """
    plan, members = plans.current, plans.replica.flowgraph.members
    for actor, spec in plans.graph.actors.items():
        (least, most), count = spec.limits, plan.counts[actor]
        configured = 0 if most > least else least
        is_changed = configured != plan.configured.get(actor, spec.instances)
        if (is_changed or (most > least and not least <= count <= most)) and not spec.fixed:
            digests = {members[owner.store_id].counts for owner in plan.owners.values() if owner.store_id in members}
            is_agreed = digests == {digest_of_limits(plans.graph)}
            return WantedCount(actor, min(max(count, least), most), configured) if is_agreed else None
    return None
