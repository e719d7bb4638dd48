"""One node's part in a run: it makes its offer in the flowgraph, and acts on what it reads there."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from iceflow.cluster.coordination.coordinator import Coordinator
from iceflow.cluster.coordination.requests import RequestServer
from iceflow.cluster.flowgraph.document import GraphOutline, Member, Offer, encode_inputs
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import Replica
from iceflow.cluster.membership.endings import Endings
from iceflow.cluster.membership.joining import name_taken
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.tracker import Plans, is_drained
from iceflow.model.errors import IceFlowError
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.input_digests import InputDigests, disagreement
from iceflow.net.clock import Alarm
from iceflow.store import Store
from iceflow.stream.discovery import ActorLocation, answer_questions
from iceflow.stream.protocol.run_network import RunNetwork

if TYPE_CHECKING:
    from iceflow.cluster.scaling.autoscaler import Autoscaler

log = logging.getLogger("iceflow")


class Membership:
    """Calls `on_change` after any news, the plan's included. Not before `start`. For `anywhere`, see `Coordinator`."""

    def __init__(
        self,
        network: RunNetwork,
        graph: Graph,
        identity: NodeIdentity,
        store: Store,
        offer: Offer,
        reserved: Mapping[InstanceId, str],
        *,
        anywhere: bool,
        on_change: Callable[[], None],
        on_error: Callable[[IceFlowError], None],
    ) -> None:
        self.coordinator: Coordinator | None = None  # while this node has that role
        self._autoscaler: Autoscaler | None = None
        self._network = network
        self._graph = graph
        self._identity = identity
        self._offer = offer
        self._on_change = on_change
        self._on_error = on_error
        self._certificates: set[bytes] = set()
        self._inputs_differ = False
        self._closed = False
        self._reviewing = Alarm(network.clock, self._review)
        self._replica = replica = Replica(network, identity, store, self._review, on_error)
        self.flowgraph = replica.flowgraph
        self.plans = Plans(network, graph, identity, replica, self._obey)
        self.endings = Endings(
            identity, replica, self.plans, network.endpoint.random, partial(self._reviewing.within, 0)
        )
        self._new_founder = partial(
            Coordinator, network, graph, identity, replica, self.plans, reserved, anywhere=anywhere
        )

    def start(self) -> None:
        identity, network = self._identity, self._network
        self._write_member()
        self.plans.sign_handover_again()
        if identity.coordinator == identity.node and identity.term == 1:
            self._replica.write("run", GraphOutline.of(self._graph).encode())
        answer_questions(network.endpoint, network.trust, network.names.find, (str,), self._where_is)
        RequestServer(network, identity, lambda: self.coordinator)
        self._obey()
        self._review()
        if not self._closed:
            self._replica.publish()

    def on_renewal(self) -> None:
        """Publish the new certificate, and sign again what others must still verify when the old one has expired."""
        self._write_member()
        self.plans.sign_handover_again()
        if self.coordinator is not None:
            self.coordinator.start()

    def on_revocation(self) -> None:
        self._reviewing.within(0)

    @property
    def coordinator_node(self) -> str | None:
        return self._identity.coordinator

    @property
    def plan(self) -> Plan:
        return self.plans.current

    @property
    def nodes(self) -> list[str]:
        """The members whose keys are not revoked."""
        return sorted({member.node for member in self._replica.members})

    @property
    def drained(self) -> list[str]:
        """The nodes that are no longer needed, or will not be once their instances have arrived elsewhere."""
        return sorted({member.node for member in self.flowgraph.members.values() if is_drained(self.plan, member)})

    @property
    def unplaced(self) -> list[InstanceId]:
        return self.plans.unplaced

    @property
    def unfinished(self) -> list[InstanceId]:
        return self.endings.unfinished

    def host(self, instance: InstanceId) -> str | None:
        return self._network.hosts.get(instance)

    def note_inputs(self, instance: InstanceId, digests: InputDigests) -> None:
        """Tell the others what one of this node's instances has read."""
        store = self._identity.store
        self._replica.write(
            f"inputs/{store}", encode_inputs(self.flowgraph.inputs.get(store, {}) | {instance: digests})
        )
        self._compare_inputs()

    def close(self) -> None:
        self._closed = True
        self._reviewing.cancel()
        self.plans.close()
        self._stop_founding()
        self._replica.close()

    def _write_member(self) -> None:
        identity = self._identity
        me = Member(identity.node, identity.store, self._offer, self._network.trust.certificate, identity.starts)
        self._replica.write(f"member/{identity.store}", me.encode())

    def _begin_founding(self) -> None:
        self.coordinator = founder = self._new_founder()
        if self._graph.elastic:
            from iceflow.cluster.scaling.autoscaler import (
                Autoscaler,  # most runs need none, and start sooner without it
            )

            self._autoscaler = Autoscaler(self._network, self._graph, founder, lambda: self.endings.current is not None)
        founder.start()

    def _stop_founding(self) -> None:
        for part in (self.coordinator, self._autoscaler):
            if part is not None:
                part.close()

    def _review(self) -> None:
        for member in list(self.flowgraph.members.values()):  # a certificate may release states that awaited it
            if member.certificate not in self._certificates:
                self._certificates.add(member.certificate)
                self._network.trust.learn(member.certificate)
        if self._closed:
            return
        self._compare_inputs()
        if self.coordinator is None and self.coordinator_node == self._identity.node:
            self._begin_founding()
        if self.coordinator is not None:
            self.coordinator.review()
        else:
            self.plans.verify()
        if not self._closed:
            self._on_change()

    def _compare_inputs(self) -> None:
        inputs = {instance: read for told in self.flowgraph.inputs.values() for instance, read in told.items()}
        if not self._inputs_differ and (found := disagreement(inputs)):
            self._inputs_differ = True
            self.endings.failed(found)

    def _obey(self) -> None:
        me, network = self._identity, self._network
        if self.coordinator is not None and me.coordinator != me.node:
            log.info("node %r is the founder from now on", me.coordinator)
            self._stop_founding()
            self.coordinator = self._autoscaler = None
        for instance, owner in self.plan.owners.items():
            if owner.node == me.node and owner.store != me.store:
                self._on_error(name_taken(owner.node))
                return
            elsewhere = owner.store != me.store and owner.generation == 1 and instance not in network.hosts
            if elsewhere and instance in (self._offer.listed or ()):
                log.warning("%s is granted to node %r, so it does not run here", instance, owner.node)
            network.place(instance, owner.node)
        self._on_change()  # at once, so that what is to run here has reserved its names before anyone asks for them
        self._reviewing.within(0)

    def _where_is(self, actor: str) -> ActorLocation | None:
        """Instances that were scaled away are among the hosts, since they may still have output to give."""
        spec = self._graph.actors.get(actor)
        if spec is None or not all(instance in self.plan.owners for instance in spec.ids):
            return None
        hosts = [owner.node for instance, owner in sorted(self.plan.owners.items()) if instance.actor == actor]
        network = self._network
        return ActorLocation(self._identity.node, network.trust.certificate, network.names.run, hosts, spec.public)
