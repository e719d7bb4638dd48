"""A node's view of the plan: the latest version that it has accepted, and how far that has been carried out."""

from collections.abc import Callable, Collection

from iceflow.cluster.flowgraph.document import Member, Outcome
from iceflow.cluster.flowgraph.replica import Replica
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.seals import SealReader, Unsealed, Warrant, seal
from iceflow.codec.messages import decode, encode
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.labels import Labels, missing
from iceflow.net.clock import Alarm

_RETRY_SECONDS = 2.0  # before a plan that could not be verified is tried again


class PlanTracker:
    """Accepts the plans that have been chosen. Each is published by the voter that saw its proposal win.

    A node believes the voters of the latest plan that it knows. So one that has been away follows the plans from voter
    to voter, since each leaves its last one in the flowgraph.

    A plan is committed before `on_plan` is called for it, and before this node lets any other see it. Just before that
    commit, `admit` may add to it. If that returns False, the node takes from the plan only whom to believe, since a
    later plan may fit.
    """

    def __init__(
        self, replica: Replica, graph: Graph, admit: Callable[[Plan], bool], on_plan: Callable[[], None]
    ) -> None:
        self.replica = replica
        self.graph = graph
        self.current = Plan.decode(replica.identity.plan) if replica.identity.plan else Plan.first(graph)
        self._latest = self.current  # also if it has not been admitted
        self._admit, self._on_plan = admit, on_plan
        self._seals = SealReader(replica.network, Plan)
        self._retry = Alarm(replica.network.clock, self._learn_again)

    @property
    def is_coordinator(self) -> bool:
        me, plan = self.replica.identity, self.current
        return me.coordinator == me.node and plan is self._latest and (not plan.voters or me.store_id in plan.voters)

    @property
    def is_voter(self) -> bool:
        plan = self.current
        return plan is self._latest and self.replica.identity.store_id in plan.voters

    @property
    def members(self) -> list[Member]:
        """The members whose keys are not revoked, and that have not been replaced."""
        return [member for member in self.replica.members if member.store_id not in self.current.replaced]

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
        """The instances of which a copy has yet to leave a node."""
        return [instance for instance, owner in self.current.owners.items() if owner.is_moving]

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

    def learn(self) -> None:
        """Accept the newest plan in the flowgraph that a chain of voters vouches for."""
        entries = self.replica.flowgraph.plans.items()
        read = {store: self._seals.read(f"decided/{store}", entry) for store, entry in entries}
        if None in read.values():
            self._retry.within(_RETRY_SECONDS)
        plan = self._latest
        while newer := [e.value for store, e in read.items() if e and self._is_believed(plan, store, e)]:
            plan = max(newer, key=lambda one: one.version)
        if plan is self._latest:
            return
        if fault := self._fault_of(plan):
            self.replica.count_malformed(fault)
        else:
            self._accept(plan)

    def decide(self, plan: Plan, warrant: Warrant | None = None) -> None:
        """Publish a plan that the voters have chosen, or that an admin's `warrant` covers, and make it current."""
        if warrant is not None:
            self.replica.identity.warrant = encode(warrant)
        self._publish(plan)
        self._accept(plan)

    def sign_again(self) -> None:
        """Publish the latest plan with this node's present key, if others may have to hear of it from this node.

        A plan that has no voters comes from an earlier release or from a snapshot, and any node vouches for that.
        """
        me, plan = self.replica.identity, self._latest
        if plan.version and (self.is_coordinator or not plan.voters or me.store_id in self.replica.flowgraph.plans):
            self._publish(plan)

    def close(self) -> None:
        self._retry.cancel()

    def _publish(self, plan: Plan) -> None:
        me = self.replica.identity
        key, warrant = f"decided/{me.store_id}", None if me.warrant is None else decode(me.warrant, Warrant)
        self.replica.write(key, seal(self.replica.network, me.node, key, plan, warrant))

    def _learn_again(self) -> None:
        self._seals.forget_refusals()
        self.learn()

    def _is_believed(self, known: Plan, store: str, entry: Unsealed[Plan]) -> bool:
        if entry.value.version <= known.version:
            return False
        if known.voters:
            return known.voters.get(store) == entry.node or entry.is_warranted
        return known.version > 0 or entry.node == self.replica.identity.coordinator or entry.is_warranted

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
        identity, self._latest = self.replica.identity, plan
        if self._admit(plan):
            self.current, identity.plan = plan, plan.encode()
            identity.coordinator = plan.coordinator or identity.coordinator
            if self.replica.commit():
                self._on_plan()
