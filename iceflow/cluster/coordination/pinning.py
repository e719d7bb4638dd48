"""The coordinator's part in a snapshot: it has the nodes hold their releases until all have pinned their stores."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from iceflow.cluster.coordination.changes import ClusterView
from iceflow.cluster.coordination.stopping import require_all_running
from iceflow.cluster.plan.operations import HOLD_SECONDS, SnapshotOrder
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.net.clock import Alarm


class Pinner:
    """`issue` proposes the next plan, and `reviewing` leads to another call of `review`."""

    def __init__(self, plans: PlanTracker, issue: Callable[[Plan], None], reviewing: Alarm) -> None:
        self._plans, self._issue, self._reviewing = plans, issue, reviewing
        self._clock = plans.replica.network.clock
        self._deadline = -math.inf  # so a coordinator that has restarted gives its snapshot up

    def plan_snapshot(self, admin: str, view: ClusterView) -> Plan:
        require_all_running(view)
        self._deadline = self._clock.now() + HOLD_SECONDS
        return replace(view.plan, snapshot=SnapshotOrder(view.plan.version + 1, admin))

    def review(self) -> None:
        """Let the nodes go on once all have pinned their stores, or give the snapshot up if that takes too long."""
        plan, replica = self._plans.current, self._plans.replica
        assert plan.snapshot is not None
        stores = {replica.identity.store_id, *(owner.store_id for owner in plan.owners.values())}
        if (seconds_left := self._deadline - self._clock.now()) <= 0:
            self._issue(replace(plan, snapshot=None))
        elif all(plan.outcome_of(store, replica.flowgraph).pinned == plan.snapshot.version for store in stores):
            self._issue(replace(plan, snapshot=replace(plan.snapshot, is_pinned=True)))
        else:
            self._reviewing.within(seconds_left + 0.001)
