"""One node's part in a run: it writes its offer into the flowgraph, and acts on what it reads there."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import msgspec
from msgspec.structs import replace

from iceflow.cluster.access import NodeServices
from iceflow.cluster.coordination.coordinator import Coordinator
from iceflow.cluster.coordination.counts import digest_of_limits
from iceflow.cluster.coordination.granting import Deployment
from iceflow.cluster.failover.candidacy import Candidacy
from iceflow.cluster.failover.liveness import Liveness
from iceflow.cluster.failover.watch import FailoverWatch
from iceflow.cluster.flowgraph.document import Member, Offer, encode_inputs
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import Replica
from iceflow.cluster.membership.endings import Endings
from iceflow.cluster.membership.hello import name_taken
from iceflow.cluster.membership.readiness import FlowReadiness
from iceflow.cluster.membership.resumption import Resumption
from iceflow.cluster.membership.versions import outdated_owners
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.cluster.plan.voting import Voting
from iceflow.cluster.snapshots.description import WholeSnapshot
from iceflow.cluster.upgrading.programs import program_in_run
from iceflow.cluster.upgrading.starting import UpgradeRequest, stored_plan
from iceflow.codec.messages import encode
from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.limits import DEFAULT_FAILOVER_SECONDS
from iceflow.model.resuming.input_digests import InputDigests, disagreement
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name
from iceflow.runtime.actors.program import Program
from iceflow.stream.discovery import ActorLocation, answer_questions
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")


class Settings(msgspec.Struct, frozen=True):
    """What a node is told when it is started."""

    app: Name
    name: str
    offer: Offer = msgspec.field(default_factory=Offer)
    reserved: Mapping[InstanceId, str] = {}  # the config's `nodes:`
    # The node belongs to an `iceflow run`, which has checked all actors and written the run into the node's store.
    # Such a node has every label, may be given any instance, and leaves the final counts to `iceflow run`.
    enrolled: bool = False
    pid: int = 0
    upgrade: UpgradeRequest | None = None
    restore: WholeSnapshot | None = None
    failover_seconds: float = DEFAULT_FAILOVER_SECONDS  # infinite if nothing is to be taken over automatically
    named_nodes: tuple[str, ...] = ()  # the names in the config's `nodes:`, if this node takes its part from there
    host: str = ""  # see `Member.host`


class Membership:
    """Ties together a node's replica, plan and endings, and runs a `Coordinator` while the node has that role.

    After `start`, it calls `on_change` whenever the flowgraph or the plan has changed.
    """

    def __init__(
        self,
        services: NodeServices,
        network: RunNetwork,
        program: Program,
        settings: Settings,
        identity: NodeIdentity,
        on_change: Callable[[], None],
    ) -> None:
        self.network = network
        self.identity = identity
        self.coordinator: Coordinator | None = None
        self.failover: FailoverWatch | None = None  # while it is the coordinator
        self._role = ExitStack()  # closes those two, and the autoscaler
        self._views: dict[str, str] | None = None
        self.settings = settings
        self._on_change = on_change
        self._halt = services.halt
        self._certificates: set[bytes] = set()  # the members' certificates that the trust has been given
        self._inputs_differ = self._closed = False
        self._reviewing = Alarm(network.clock, self._review)
        self.review_soon = partial(self._reviewing.within, 0)
        self._replica = Replica(services, network, identity, self._review)
        self.flowgraph = self._replica.flowgraph
        self._written_program = program
        self.program = program_in_run(program, identity, stored_plan(identity).edition)
        self.resumption = Resumption(identity, services.halt, network.clock)
        self.plans = PlanTracker(self._replica, self.program.graph, self.resumption.admit, self._apply_plan)
        self._edition = self.plan.edition_number  # the one that `program` has been fitted to
        self.endings = Endings(self.plans, self.resumption, self.review_soon)
        self.readiness = FlowReadiness(self.plans)
        self.liveness = Liveness(self.plans, settings.failover_seconds, self.review_soon)
        self.voting = Voting(self.plans, self.liveness)
        self.candidacy = Candidacy(self.plans, self.voting, self.liveness)

    @property
    def plan(self) -> Plan:
        return self.plans.current

    @property
    def nodes(self) -> list[str]:
        """The names of the members whose keys are not revoked, and that have not been replaced."""
        return sorted({member.node for member in self.plans.members})

    @property
    def drained(self) -> list[str]:
        return self.plan.drained_nodes(self.flowgraph)

    @property
    def outdated(self) -> list[str]:
        """The nodes that must be upgraded before this one may host anything.

        They share this run's names, so they would otherwise take records from this node, and give it theirs.
        """
        return [] if self.settings.enrolled else outdated_owners(self.plan, self.flowgraph)

    def start(self) -> None:
        identity, network = self.identity, self.network
        self.announce_key()
        if self.plans.is_coordinator and self.flowgraph.outline is None:
            self._replica.write("run", encode(identity.outline))
        answer_questions(network.endpoint, network.trust, network.names.find, (str,), self._locate)
        self._apply_plan()
        self._review()
        if not self._closed:
            self._replica.publish()

    def announce_key(self) -> None:
        """Publish this node's entry with its current certificate, and sign its plan and ballot again with that key.

        Other nodes must still be able to verify those when the node's previous key has been revoked.
        """
        self._write_member()
        self.plans.sign_again()
        self.voting.sign_again()

    def note_views(self, views: dict[str, str]) -> None:
        """Publish which outside data this node would use for each actor that uses any."""
        self._views = views
        self._write_member()
        self.review_soon()

    def note_inputs(self, instance: InstanceId, digests: InputDigests) -> None:
        """Publish the digests of the inputs that one of this node's instances has read."""
        inputs = self.flowgraph.inputs.get(self.identity.store_id, {}) | {instance: digests}
        self._replica.write(f"inputs/{self.identity.store_id}", encode_inputs(inputs))
        self._compare_inputs()

    def close(self) -> None:
        self._closed = True
        self._reviewing.cancel()
        self.resumption.close()
        for part in (self.plans, self.voting, self.liveness, self.candidacy, self._role):
            part.close()
        self._replica.close()

    def _write_member(self) -> None:
        me = self.identity
        offer = replace(self.settings.offer, listed=None, spare=True) if me.is_spare else self.settings.offer
        member = Member.offering(offer, me.node, me.store_id, self.network.trust.certificate, me.starts)
        member.counts, member.vote = digest_of_limits(self.program.graph), self.resumption.vote
        specs = self.program.graph.actors.values()
        member.replicas = {spec.name: spec.replicas for spec in specs if spec.replicas and spec.replicas > 1}
        member.host, member.views = self.settings.host, self._views
        member.returned = self.plan.replaced.get(me.store_id, 0)
        self._replica.write(f"member/{me.store_id}", encode(member))

    def _follow_edition(self) -> None:
        """Bring all that depends on the graph into the plan's edition. No instance is running here."""
        me, network, self._edition = self.identity, self.network, self.plan.edition_number
        self.program = program_in_run(self._written_program, me, self.plan.edition)
        self.plans.graph = self.program.graph
        network.names = replace(network.names, edition=me.edition)
        network.hosts.clear()
        self._replica.follow_fingerprint()
        self._replica.write(f"inputs/{me.store_id}", encode_inputs({}))
        self.endings.follow_edition()
        self._write_member()
        self._leave_role()  # the next review takes it up again

    def _take_role(self) -> None:
        settings, plans = self.settings, self.plans
        deployment = Deployment(settings.reserved, settings.named_nodes, is_enrolled=settings.enrolled)
        self.coordinator = coordinator = Coordinator(plans, self.voting, deployment, self.liveness.unresponsive)
        self.failover = FailoverWatch(coordinator, self.liveness, self.program, self._has_ended)
        self._role.callback(coordinator.close)
        self._role.callback(self.failover.close)
        if self.plans.graph.elastic:
            from iceflow.cluster.scaling.autoscaler import Autoscaler  # most runs start sooner without it

            scaler = Autoscaler(self.network, self.plans.graph, coordinator, self._has_ended)
            self._role.callback(scaler.close)

    def _leave_role(self) -> None:
        self._role.close()
        self.coordinator = self.failover = None

    def _has_ended(self) -> bool:
        return self.endings.current is not None

    def _review(self) -> None:
        """Act on the flowgraph as it is now."""
        # Learning a certificate may release a state that was waiting for it, and so add members during this loop.
        for member in list(self.flowgraph.members.values()):
            if member.certificate not in self._certificates:
                self._certificates.add(member.certificate)
                self.network.trust.learn(member.certificate)
        if self._closed:
            return
        self.resumption.review(self.flowgraph)
        if self.resumption.vote != self.flowgraph.members[self.identity.store_id].vote:
            self._write_member()
        self._compare_inputs()
        self.plans.learn()
        for step in (self.liveness.review, self.voting.review, self._review_role):
            if not self._closed:
                step()
        if not self._closed:
            self._on_change()

    def _review_role(self) -> None:
        self.endings.note_unheard(self.liveness.lost_backups())
        if not self.plans.is_coordinator:
            self._leave_role()
            self.candidacy.review(has_ended=self._has_ended())
            return
        if self.coordinator is None and self._knows_all_holders():
            self._take_role()
        if self.failover is not None:
            self.failover.review()
        if self.coordinator is not None:
            self.coordinator.review()

    def _knows_all_holders(self) -> bool:
        """A plan can arrive before the entries of the members that it names."""
        stores = (store for owner in self.plan.owners.values() for store in (*owner.stores, owner.heir) if store)
        return all(store in self.flowgraph.members for store in stores)

    def _follow_replacement(self) -> bool:
        """If the plan has given this node up, become a spare. Return False if another node has taken its name."""
        me, replaced = self.identity, self.plan.replaced
        if me.store_id in replaced and any(member.node == me.node for member in self.plans.members):
            self._halt(StoreError(f"this state directory has been replaced by another of node {me.node!r}; delete it"))
            return False
        if self.flowgraph.members[me.store_id].returned != replaced.get(me.store_id, 0):
            if me.store_id in replaced:
                log.warning("this node was replaced while it was away, so it drops its old state, and is now a spare")
                me.is_spare = True
                self.endings.withdraw_failures()
            self._write_member()
        return True

    def _compare_inputs(self) -> None:
        """Fail the run if instances that divide one input between them have seen different contents."""
        current = (store for store, outcome in self.flowgraph.outcomes.items() if outcome.edition == self._edition)
        inputs = {i: read for store in current for i, read in self.flowgraph.inputs.get(store, {}).items()}
        if not self._inputs_differ and (found := disagreement(inputs)):
            self._inputs_differ = True
            self.endings.note_failure(found)

    def _apply_plan(self) -> None:
        me, network = self.identity, self.network
        if self.plan.edition_number != self._edition:
            self._follow_edition()
        self.resumption.review(self.flowgraph)
        if self.coordinator is not None and not self.plans.is_coordinator:
            log.info("node %r is the coordinator from now on", me.coordinator)
        if not (self.plans.is_coordinator and self._knows_all_holders()):
            self._leave_role()
        if not self._follow_replacement():
            return
        for instance, owner in self.plan.owners.items():
            if owner.node == me.node and owner.store_id != me.store_id:
                self._halt(name_taken(owner.node))
                return
            newly_elsewhere = owner.store_id != me.store_id and owner.generation == 1 and instance not in network.hosts
            if newly_elsewhere and not self.settings.enrolled and instance in (self.settings.offer.listed or ()):
                log.warning("%s is granted to node %r, so it does not run here", instance, owner.node)
            network.place(instance, owner.node)
        left = {*self.plan.drained, *self.plan.replaced, *(owner.former_store for owner in self.plan.owners.values())}
        former = {member.node for member in self.flowgraph.members.values() if member.store_id in left}
        network.former_hosts = sorted(former | {takeover.node for takeover in self.plan.takeovers})
        self._on_change()  # at once, so that new instances here reserve their names before anyone asks for them
        self.review_soon()

    def _locate(self, actor: str) -> ActorLocation | None:
        """Answer a subscriber's question. Retired instances are listed too, since they may still have output."""
        spec, network = self.plans.graph.actors.get(actor), self.network
        if spec is None or not all(instance in self.plan.owners for instance in spec.ids):
            return None
        hosts = [owner.node for instance, owner in sorted(self.plan.owners.items()) if instance.actor == actor]
        node, certificate = self.identity.node, network.trust.certificate
        return ActorLocation(node, certificate, network.names.run, hosts, [*spec.observable], network.former_hosts)
