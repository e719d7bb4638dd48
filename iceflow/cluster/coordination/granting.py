"""The first placement: granting each instance to a node, as the nodes join the run."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from iceflow.cluster.flowgraph.document import Member
from iceflow.cluster.plan.owners import Owner
from iceflow.cluster.plan.placement import JOINING_SECONDS, SPARE_SECONDS, new_grants, with_further_instances
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm

# Every node fetches every plan, so plans that leave instances unplaced are this far apart for each pair of members.
_GRANT_SECONDS, _LONGEST_GRANT_SECONDS = 0.002, 1.0


class Deployment(NamedTuple):
    """What the coordinator has been told about the nodes of its run. See `Settings`."""

    reserved: Mapping[InstanceId, str]
    named_nodes: Collection[str]
    is_enrolled: bool


class Granter:
    """`reviewing` leads to another call of `next_grants`."""

    def __init__(self, plans: PlanTracker, deployment: Deployment, reviewing: Alarm) -> None:
        self._plans, self._deployment, self._reviewing = plans, deployment, reviewing
        self._clock = plans.replica.network.clock
        self._member_count = 0
        self._last_joined_at = self._next_grant_at = self._clock.now()

    def next_grants(self, members: Mapping[str, Member]) -> dict[InstanceId, Owner]:
        """Return the owners that instances are to be given now."""
        plans, now = self._plans, self._clock.now()
        if len(members) != self._member_count:
            self._member_count, self._last_joined_at = len(members), now
        quiet = now - self._last_joined_at
        if waits := [seconds - quiet for seconds in (JOINING_SECONDS, SPARE_SECONDS) if quiet < seconds]:
            self._reviewing.within(waits[0] + 0.001)
        if not plans.current.owners and not self._may_begin(members, quiet):
            return {}
        graph = plans.placeable
        offers = with_further_instances(plans.graph, graph, {node: member.offer for node, member in members.items()})
        granted = {instance: owner.node for instance, owner in plans.current.owners.items()}
        grants = new_grants(graph, offers, granted, self._deployment.reserved, quiet_seconds=quiet)
        if 0 < len(grants) < len(plans.unplaced) and now < self._next_grant_at:
            self._reviewing.within(self._next_grant_at - now + 0.001)
            return {}
        if grants:
            self._next_grant_at = now + min(_GRANT_SECONDS * len(members) ** 2, _LONGEST_GRANT_SECONDS)
        return {instance: Owner(node, members[node].store_id) for instance, node in grants.items()}

    def _may_begin(self, members: Mapping[str, Member], quiet_seconds: float) -> bool:
        """Of two runs, only one can have most of the named nodes. A run with backups also waits a while for those."""
        named, reserved = set(self._deployment.named_nodes), self._deployment.reserved
        if named and 2 * len(named & members.keys()) <= len(named):
            return False
        copies = max((count for member in members.values() for count in member.replicas.values()), default=1)
        has_all = len(members) >= copies and members.keys() >= set(reserved.values())
        return copies == 1 or has_all or quiet_seconds >= SPARE_SECONDS
