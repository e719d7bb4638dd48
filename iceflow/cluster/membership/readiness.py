"""Agreeing that every instance has started, in a flow that has a source with `start="ready"`.

Each node writes into the flowgraph how far its instances have got since the node last started. When a node with such a
source sees all of them started, it stores and publishes that the flow is ready, before the source reads. That stands
for the rest of the run, so no source waits again after a restart or a move, when other nodes may be down.
"""

from collections.abc import Mapping

from iceflow.cluster.flowgraph.document import ReadinessEntry
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.codec.messages import encode
from iceflow.model.graph import InstanceId
from iceflow.runtime.start_gate import Readiness

_READY = ReadinessEntry([], ready=True)


class FlowReadiness:
    """Writes this node's `ReadinessEntry`, and reads all nodes' entries."""

    def __init__(self, plans: PlanTracker) -> None:
        self._plans = plans
        self._replica = plans.replica
        self._flowgraph = plans.replica.flowgraph
        self._sources = {name for name, spec in plans.graph.actors.items() if spec.starts_when_ready}

    @property
    def is_awaited(self) -> bool:
        """Whether the flow has such a source, and is not yet known to be ready."""
        return bool(self._sources) and not any(entry.ready for entry in self._flowgraph.readiness.values())

    def note(self, own: Mapping[InstanceId, Readiness]) -> None:
        """Publish how far this node's instances are and, if one of them waits for that, whether the flow is ready."""
        if self.is_awaited:
            self._write(ReadinessEntry([(i, int(how_far)) for i, how_far in sorted(own.items()) if how_far], False))
        has_said_so = self._flowgraph.readiness.get(self._replica.identity.store_id) == _READY
        if not has_said_so and any(instance.actor in self._sources for instance in own) and not self.unready():
            self._write(_READY)
            self._replica.publish()

    def unready(self) -> dict[InstanceId, Readiness]:
        """Return the instances that have yet to start, with how far they are. Only an owner's word counts."""
        if not self.is_awaited:
            return {}
        plan, flowgraph = self._plans.current, self._flowgraph
        said = {
            InstanceId(*instance): Readiness(readiness)
            for store, entry in flowgraph.readiness.items()
            for instance, readiness in entry.instances
            if (owner := plan.owners.get(InstanceId(*instance))) and owner.store_id == store and not owner.heir
        }
        unstarted = (instance for instance in plan.ids if said.get(instance) != Readiness.STARTED)
        return {i: said.get(i, Readiness.ABSENT) for i in unstarted if not plan.has_finished(i, flowgraph)}

    def _write(self, entry: ReadinessEntry) -> None:
        self._replica.write(f"readiness/{self._replica.identity.store_id}", encode(entry))
