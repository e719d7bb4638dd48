"""The latest plan that this node has accepted, and what the flowgraph says of how far it has been carried out."""

from collections.abc import Callable
from functools import partial

from iceflow.cluster.flowgraph.document import Flowgraph, Member, Outcome
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import Replica
from iceflow.cluster.plan.plan import Owner, Plan, sign_plan, verify_plan
from iceflow.model.graph import Graph, InstanceId
from iceflow.net.clock import Alarm
from iceflow.stream.protocol.run_network import RunNetwork

_RETRY_SECONDS = 1.0


def is_drained(plan: Plan, member: Member) -> bool:
    return plan.drained.get(member.store) == member.starts


def has_arrived(flowgraph: Flowgraph, instance: InstanceId, owner: Owner) -> bool:
    return flowgraph.outcomes.get(owner.store, Outcome()).received.get(instance, 1) >= owner.generation


class Plans:
    """Each plan is committed before `on_plan` hears of it, and before its founder lets anyone else see it."""

    def __init__(
        self, network: RunNetwork, graph: Graph, identity: NodeIdentity, replica: Replica, on_plan: Callable[[], None]
    ) -> None:
        self.current = Plan.decode(identity.plan) if identity.plan else Plan.first(graph)
        self._network = network
        self._graph = graph
        self._identity = identity
        self._replica = replica
        self._on_plan = on_plan
        self._seen: bytes | None = None  # the entry that is being verified, or has been
        self._retry = Alarm(network.clock, self._look_again)
        self._closed = False

    @property
    def unplaced(self) -> list[InstanceId]:
        return [instance for instance in self._graph.ids if instance not in self.current.owners]

    @property
    def moving(self) -> list[InstanceId]:
        flowgraph = self._replica.flowgraph
        return [i for i, owner in self.current.owners.items() if not has_arrived(flowgraph, i, owner)]

    @property
    def unsettled(self) -> list[InstanceId]:
        """The instances that have yet to do their part in the change under way."""
        plan, outcomes = self.current, self._replica.flowgraph.outcomes
        if plan.rescale is None:
            return []
        return [
            instance
            for instance in self.participants(plan)
            if outcomes.get(plan.owners[instance].store, Outcome()).settled.get(instance, 0) < plan.rescale.version
        ]

    def participants(self, plan: Plan) -> list[InstanceId]:
        """The instances of the actor that changes, and of its neighbours."""
        actors = {plan.rescale.actor, *self._graph.neighbours(plan.rescale.actor)} if plan.rescale else ()
        return [instance for instance in plan.ids if instance.actor in actors]

    def verify(self) -> None:
        """Accept the flowgraph's plan if it is newer, and the founder has signed it."""
        network, identity = self._network, self._identity
        signed = self._replica.flowgraph.plans.get(str(identity.term))
        if signed is not None and signed != self._seen and identity.coordinator != identity.node:
            self._seen = signed
            done = partial(self._on_verdict, identity.term)
            verify_plan(
                network.trust,
                network.endpoint.drops,
                network.names,
                identity.coordinator or "",
                identity.term,
                signed,
                done,
            )

    def issue(self, plan: Plan) -> None:
        """Only the founder may. The flowgraph is committed with the plan, and published afterwards."""
        network, identity = self._network, self._identity
        signed = sign_plan(network.trust, network.names, identity.node, identity.term, plan)
        self._replica.write(f"plan/{identity.term}", signed)
        if plan != self.current:
            self._accept(plan)

    def sign_handover_again(self) -> None:
        """If this node has just passed the founder's role on, others may yet have to verify that, under its new key."""
        network, node, term, plan = self._network, self._identity.node, self._identity.term - 1, self.current
        signed = self._replica.flowgraph.plans.get(str(term))
        if plan.successor is not None and signed is not None and network.names.plan(node, term, plan.version) in signed:
            self._replica.write(f"plan/{term}", sign_plan(network.trust, network.names, node, term, plan))

    def close(self) -> None:
        self._closed = True
        self._retry.cancel()

    def _look_again(self) -> None:
        self._seen = None
        self.verify()

    def _on_verdict(self, term: int, plan: Plan | None) -> None:
        if self._closed or term != self._identity.term:
            return
        if plan is None:
            self._retry.within(_RETRY_SECONDS)
        elif plan.version > self.current.version and self._fits(plan):
            self._accept(plan)

    def _fits(self, plan: Plan) -> bool:
        actors, change = self._graph.actors, plan.rescale
        named = {*(instance.actor for instance in plan.owners), *([change.actor] if change else ())}
        if not plan.counts.keys() == actors.keys() >= named:
            fault = "a plan for other actors"
        elif change and (actors[change.actor].fixed or change.new != plan.counts[change.actor]):
            fault = "a plan with a change that cannot be made"
        elif change and not all(instance in plan.owners for instance in plan.ids):
            fault = "a plan with a change of instances that nobody owns"
        else:
            return True
        self._network.endpoint.drops.count("malformed", self._network.names.group("conf"), fault)
        return False

    def _accept(self, plan: Plan) -> None:
        identity, before = self._identity, self.current
        self.current, identity.plan = plan, plan.encode()
        if plan.successor is not None:
            identity.coordinator, identity.term = plan.successor, identity.term + 1
        if self._replica.commit():
            self._on_plan()
        # `iceflow status` reads the plan from any node, so a rescale or a drain must not wait for the next relay.
        if (
            identity.coordinator != identity.node
            and not self._closed
            and (plan.drained or plan.rescale or before.rescale)
        ):
            self._replica.publish()
