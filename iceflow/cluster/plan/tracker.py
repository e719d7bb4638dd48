"""A node's view of the plan: the latest version that it has accepted, and how far that has been carried out."""

from collections.abc import Callable, Collection
from functools import partial

from iceflow.cluster.flowgraph.document import Outcome
from iceflow.cluster.flowgraph.replica import Replica
from iceflow.cluster.plan.plan import Plan, sign_plan, verify_plan
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.labels import Labels, missing
from iceflow.net.clock import Alarm

_RETRY_SECONDS = 1.0  # before a plan that could not be verified is tried again


class PlanTracker:
    """Accepts the coordinator's plans or, on the coordinator, issues them.

    A plan is committed before `on_plan` is called for it, and before the coordinator lets any other node see it. Just
    before that commit, `admit` may add to it. If that returns False, the node takes from the plan only who signs
    the next ones, since one of those may fit.
    """

    def __init__(
        self, replica: Replica, graph: Graph, admit: Callable[[Plan], bool], on_plan: Callable[[], None]
    ) -> None:
        self.replica = replica
        self.graph = graph
        self.current = Plan.decode(replica.identity.plan) if replica.identity.plan else Plan.first(graph)
        self._admit, self._on_plan = admit, on_plan
        self._examined: bytes | None = None  # the signed plan that is being verified, or was verified last
        self._retry = Alarm(replica.network.clock, self._verify_again)
        self._closed = False

    @property
    def placeable(self) -> Graph:
        """The graph with all the instances that the run begins with."""
        return self.graph.resized(self.current.restored.widths if self.current.restored else {})

    @property
    def unplaced(self) -> list[InstanceId]:
        """The instances that have not been granted to any node."""
        return [] if self.current.stop else [i for i in self.placeable.ids if i not in self.current.owners]

    @property
    def misplaced(self) -> dict[InstanceId, Labels]:
        """The instances that their owners cannot run, each with the labels that its owner lacks.

        That happens when a node is started again with fewer labels, or with a flow that requires more.
        """
        members = self.replica.flowgraph.members
        return {
            instance: lacking
            for instance, owner in self.current.owners.items()
            if owner.store_id in members and (lacking := self.lacks(instance, members[owner.store_id].labels))
        }

    @property
    def moving(self) -> list[InstanceId]:
        """The instances whose stores have not yet arrived at their new owners."""
        return [i for i in self.current.owners if not self.current.has_arrived(i, self.replica.flowgraph)]

    @property
    def participants(self) -> list[InstanceId]:
        """The instances that take part in the current rescale: those of the rescaled actor and of its neighbours."""
        rescale = self.current.rescale
        actors = {rescale.actor, *self.graph.neighbours(rescale.actor)} if rescale else ()
        return [instance for instance in self.current.ids if instance.actor in actors]

    @property
    def unsettled(self) -> list[InstanceId]:
        """The participants that have not yet completed their part of the current rescale."""
        owners, rescale, outcomes = self.current.owners, self.current.rescale, self.replica.flowgraph.outcomes
        settled = {i: outcomes.get(owners[i].store_id, Outcome()).settled.get(i, 0) for i in self.participants}
        return [instance for instance, version in settled.items() if rescale and version < rescale.version]

    def lacks(self, instance: InstanceId, labels: Collection[str]) -> Labels:
        """Return the labels that a node with `labels` lacks in order to host an instance now.

        An instance that has finished, or that a rescale has retired, only serves its output, and needs none.
        """
        plan, spec = self.current, self.graph.actors.get(instance.actor)  # an upgrade may be about to drop it
        lacking = missing(spec.requires if spec else (), labels)
        has_work = lacking and instance in plan.ids and not plan.has_finished(instance, self.replica.flowgraph)
        return lacking if has_work else ()

    def verify(self) -> None:
        """Accept the plan in the flowgraph, if it is newer than the current one and the coordinator has signed it."""
        network, identity = self.replica.network, self.replica.identity
        coordinator, term = identity.coordinator or "", identity.term
        signed = self.replica.flowgraph.plans.get(str(term))
        if signed is not None and signed != self._examined and coordinator != identity.node:
            self._examined = signed
            verify_plan(network, coordinator, term, signed, partial(self._on_verified, term))

    def issue(self, plan: Plan) -> None:
        """Sign a plan and make it the current one. Only the coordinator may call this."""
        self._sign(self.replica.identity.term, plan)
        if plan != self.current:
            self._accept(plan)

    def sign_handover_again(self) -> None:
        """If this node signed the current plan to name its successor, sign that plan again with the node's present key.

        Some nodes may not have verified the handover yet, and the earlier key may have expired or been revoked.
        """
        identity, plan = self.replica.identity, self.current
        term = identity.term - 1
        # A plan's seal is the signed Data packet that holds its digest, and the seal's name says who signed it. The
        # encoded `SignedPlan` contains that name's bytes as they are, so a search finds it without decoding.
        own_seal_name = self.replica.network.names.plan(identity.node, term, plan.version)
        if plan.successor is not None and own_seal_name in self.replica.flowgraph.plans.get(str(term), b""):
            self._sign(term, plan)

    def close(self) -> None:
        self._closed = True
        self._retry.cancel()

    def _sign(self, term: int, plan: Plan) -> None:
        network, node = self.replica.network, self.replica.identity.node
        self.replica.write(f"plan/{term}", sign_plan(network.trust, network.names, node, term, plan))

    def _verify_again(self) -> None:
        self._examined = None
        self.verify()

    def _on_verified(self, term: int, plan: Plan | None) -> None:
        if self._closed or term != self.replica.identity.term:
            return
        if plan is None:
            self._retry.within(_RETRY_SECONDS)
        elif plan.version > self.current.version:
            if fault := self._fault_of(plan):
                self.replica.count_malformed(fault)
            else:
                self._accept(plan)

    def _fault_of(self, plan: Plan) -> str | None:
        """Say why a plan does not fit this node's graph, if it does not."""
        actors, rescale, identity = self.graph.actors, plan.rescale, self.replica.identity
        if identity.proposal is not None or plan.edition_number > identity.edition:
            return None  # `admit` compares the graphs
        named = {*(instance.actor for instance in plan.owners), *([rescale.actor] if rescale else ())}
        if not plan.counts.keys() == actors.keys() >= named:
            return "a plan for other actors"
        if rescale and (actors[rescale.actor].fixed or rescale.new != plan.counts[rescale.actor]):
            return "a plan with a rescale that cannot be made"
        if rescale and not all(instance in plan.owners for instance in plan.ids):
            return "a plan with a rescale of instances that nobody owns"
        return None

    def _accept(self, plan: Plan) -> None:
        identity = self.replica.identity
        if self._admit(plan):
            self.current, identity.plan = plan, plan.encode()
        elif plan.successor in (None, identity.node):
            return
        if plan.successor is not None:
            identity.coordinator, identity.term = plan.successor, identity.term + 1
        if self.replica.commit():
            self._on_plan()
