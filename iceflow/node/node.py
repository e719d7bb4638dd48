"""A node finds or creates its run, becomes a member, and hosts the instances that the plan grants it.

This module uses no sockets, files or real time. A `Shell` supplies those, so the simulator runs the very same code.
"""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from iceflow.cluster.access import NodeServices
from iceflow.cluster.admin.answering import RequestServer
from iceflow.cluster.failover.evidence import EVIDENCE
from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.flowgraph.identity import IDENTITY_KEY, NodeIdentity
from iceflow.cluster.inquiries import InquiryServer
from iceflow.cluster.inspection.answering import KeyStateServer
from iceflow.cluster.inspection.messages import KEY_STATE
from iceflow.cluster.membership.endings import DONE
from iceflow.cluster.membership.hello import Hello, count_unsolicited
from iceflow.cluster.membership.membership import Membership, Settings
from iceflow.cluster.membership.revocations import Revocations
from iceflow.cluster.membership.starting import prepare_identity
from iceflow.cluster.plan.placement import check_offer, first_source, may_create_run
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.settings.sharing import SettingsSharing
from iceflow.cluster.settings.values import NodeSettings
from iceflow.cluster.snapshots.serving import SnapshotServer
from iceflow.cluster.status import ANSWER_SECONDS, Statuses, Survey, asked_about, encode_status, make_report
from iceflow.cluster.upgrading.editions import earlier_names
from iceflow.model.errors import FlowError, IceFlowError, StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.labels import all_of, missing
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.net.clock import Alarm
from iceflow.net.fetching.content_keys import serve_keys
from iceflow.net.fetching.documents import DocumentServer
from iceflow.net.packets.name import Name, segment, split, to_uri
from iceflow.net.security.signing import Trust
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.endpoint import Endpoint, Request
from iceflow.net.transport.registrar import Registrar
from iceflow.node.checks import ActorChecks
from iceflow.node.host_problems import HostProblems
from iceflow.node.hosting.host import Hosting
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.failure import explain
from iceflow.runtime.actors.problems import loss_rows
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.instance import Instance, InstanceResources
from iceflow.store import Store
from iceflow.stream.index.instance_index import InstanceIndex
from iceflow.stream.index.server import IndexServer
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")

_LAST_SURVEY_SECONDS = 6.0  # longer than usual, since the final counts cannot be asked for again
_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 0.5, 2.0  # when the node looks for problems
_VIEW_SECONDS = 10.0  # the least time between two looks at the outside data, which may have to be read in full
_MAX_CHECKING = 8  # status questions that wait for checks; further ones are ignored, and their senders retry


class Shell(Protocol):
    """What a node needs from the process around it."""

    setting_values: dict[str, Any]  # what the flow's code reads live settings from, on this node's workers

    def resources(self, instance: InstanceId, edition: int) -> InstanceResources: ...

    def carry_over(self, edition: int, kept: Mapping[InstanceId, InstanceId]) -> None:
        """See `store.layout.carry_over`."""

    def new_worker(self, name: str) -> Worker: ...

    def on_change(self) -> None:
        """An instance has finished, or the flowgraph has changed, so `Node.ending` may have a new answer."""

    def on_error(self, error: IceFlowError, *, shared: bool) -> None:
        """The node cannot go on. If the error is `shared`, the node should stay up until others have heard of it."""


class Node:
    """One node of an application. It starts by itself, at the next turn of the endpoint's clock.

    `membership` is None until the node has a run. The constructor raises if `store` belongs to another node or flow.
    """

    def __init__(
        self, program: Program, settings: Settings, endpoint: Endpoint, trust: Trust, store: Store, shell: Shell
    ) -> None:
        self.membership: Membership | None = None
        self.graph = graph = program.graph
        self._requires = {name: spec.requires for name, spec in graph.actors.items() if spec.requires}
        if settings.enrolled:
            settings = replace(settings, offer=replace(settings.offer, labels=all_of(*self._requires.values())))
        check_offer(graph, settings.offer)
        self.settings = settings
        self.flow_is_endless = any(isinstance(a, SourceActor) and a.source.endless for a in program.actors.values())
        self.endpoint = endpoint
        self._program = program
        self._trust = trust
        self._shell = shell
        self._hosting: Hosting | None = None
        self._index_server: IndexServer | None = None
        self._sharing: SettingsSharing | None = None
        self._snapshots: SnapshotServer | None = None
        self._requests: RequestServer | None = None
        self._views_due_at = -math.inf
        self._stored_edition = 0  # the one that the instances' stores are known to have been carried into
        self._survey: Survey | None = None
        self._has_final_counts = settings.enrolled
        self._logged_drained = self._stopped = False
        self._checking: dict[Name, Request] = {}  # the latest Interest of each status question that waits for checks
        stored = NodeIdentity.load(store)
        has_backups = any((spec.replicas or 1) > 1 for spec in graph.actors.values())
        if stored is None and settings.enrolled and not has_backups:
            raise StoreError(
                f"node {settings.name!r} has returned with an empty store, and the run cannot go on without what it "
                f"had committed; put its directory back, or start afresh with a new state directory"
            )
        self._identity = identity = stored or NodeIdentity.new(settings.app, settings.name, graph, endpoint.random)
        prepare_identity(identity, settings, Fingerprint.of(graph), endpoint.clock.wall(), is_new=stored is None)
        self.live_settings = NodeSettings(program.settings, identity, shell.setting_values)
        self._services = services = NodeServices(endpoint, Registrar(endpoint), trust, store, self._halt)
        self._revocations: Revocations | None = None
        if isinstance(trust, KeyedTrust):
            self._revocations = Revocations(services, trust, self._on_revocation)
            trust.renewal_watchers.append(self._on_renewal)
        self._checks = ActorChecks(program, shell.new_worker, self._halt)
        listed = [instance.actor for instance in settings.offer.listed or ()]
        founding = self._with_labels_here([first_source(graph).actor, *listed])
        check_first_source = partial(self._checks.require, founding, will_run=settings.restore is None)
        may_create = may_create_run(graph, settings.offer, settings.reserved) and not settings.enrolled
        self.hello = Hello(
            services,
            identity,
            check=check_first_source if may_create else None,
            on_entered=self._join,
            upgrades=settings.upgrade is not None,
            named_nodes=settings.named_nodes,
        )
        self._starting = Alarm(endpoint.clock, self._start)
        if stored is None and listed and not settings.enrolled:
            # A run may be under way, so it is not yet known that these will run here.
            self._checks.require(listed, self._start, will_run=False)
        else:
            self._starting.within(0)
        self._problems = HostProblems(endpoint.clock.now())
        self._look_at_keys()
        self._looking = Alarm(endpoint.clock, self._look_for_problems)
        self._looking.within(_FIRST_LOOK_SECONDS)

    @property
    def instances(self) -> Mapping[InstanceId, Instance]:
        """The instances on this node, including those that a rescale has retired."""
        return self._hosting.instances if self._hosting else {}

    @property
    def awaited_backups(self) -> Mapping[InstanceId, list[str]]:
        return self._hosting.awaited_backups() if self._hosting else {}

    @property
    def observed(self) -> bool:
        """Whether a subscriber outside the graph has lately been reading from one of the node's instances."""
        return any(instance.observed for instance in self.instances.values())

    def ending(self) -> FlowError | bool:
        """Return True if the whole flow is done, the error if it has failed, and otherwise False."""
        ending = self.membership.endings.current if self.membership else None
        return ending == DONE if ending is None or ending.failure is None else FlowError(ending.failure)

    @property
    def is_stopped(self) -> bool:
        """Whether `iceflow stop` has ended the run for this process."""
        return self.membership is not None and self.membership.resumption.ends

    def ending_known_to_all(self) -> bool:
        return self.membership is not None and self.membership.endings.known_to_all

    def status(self) -> dict[str, Any]:
        """Return this node's counts and problems. `iceflow.cluster.status` lists the fields."""
        actors = self._program.actors
        instances = [
            {"actor": actor, "rooted": None if instance.checkpoint.finished else actors[actor].why_rooted()}
            | instance.status()
            | {"backups": self._hosting.backup_lags(instance.id) if self._hosting else []}
            for (actor, _), instance in self.instances.items()
        ]
        membership, problems = self.membership, self._problems.conditions()
        if membership and membership.coordinator and (refused := membership.coordinator.counts.why_not_rescaled):
            problems.append({"kind": "not-rescaled", "step": refused[0], "message": refused[1]})
        obstacles = self._hosting.obstacles if self._hosting else {}
        for instance, why in obstacles.items():
            problems.append(_stalled(instance, f"{instance} has been taken over, but cannot go on yet: {why}"))
        for instance, why in membership.failover.obstacles.items() if membership and membership.failover else ():
            problems.append(_stalled(instance, f"{instance} is not taken over, since {why}; see `iceflow replace`"))
        return {
            "obstacles": {str(instance): why for instance, why in obstacles.items()},
            "pid": self.settings.pid,
            "clock": float(self.endpoint.clock.now()),
            "instances": instances,
            "problems": problems,
            "plan_version": membership.plan.version if membership else 0,
            "awaits_next_plan": membership is not None and membership.resumption.awaits_next_plan,
            "snapshot": self._snapshots.served_version if self._snapshots else 0,
            "drops": dict(self.endpoint.drops.counts),
            "unable": {},
            "labels": list(self.settings.offer.labels),
            "settings": self.live_settings.status(),
            "requires": {actor: list(labels) for actor, labels in self._requires.items()},
        }

    def survey(self, done: Callable[[Statuses], None], seconds: float = ANSWER_SECONDS) -> None:
        """Ask the other nodes for their status, which `report` then includes. This cancels any earlier survey."""
        if (membership := self.membership) is None or self._stopped:
            done({})
            return
        if self._survey is not None:
            self._survey.cancel()
        skipped = {self.settings.name, *(() if membership.plans.moving else membership.drained)}
        others = [node for node in membership.nodes if node not in skipped]
        self._survey = Survey(membership.network, others, done, seconds)

    def report(self, statuses: Statuses | None = None) -> dict[str, Any]:
        """Return the run's report. By default it shows the nodes that host instances or were last surveyed."""
        membership, own = self.membership, {self.settings.name: self.status()}
        outline, enrolled = GraphOutline.of(self.graph), self.settings.enrolled
        make = partial(make_report, to_uri(self.settings.app), outline, self_placing=enrolled)
        if membership is None:
            return make(Plan.first(self.graph), own)
        if statuses is None:
            surveyed = self._survey.statuses if self._survey else {}
            statuses = dict.fromkeys(owner.node for owner in membership.plan.owners.values()) | surveyed
        return make(membership.plan, statuses | own, membership.flowgraph, membership.drained)

    def stop(self, stopped: Callable[[], None]) -> None:
        """Stop taking part, and call `stopped` when every instance has ended its turn and closed its store."""
        self._leave()
        if self._hosting is None:
            stopped()
        else:
            self._hosting.stop(stopped)

    def _start(self) -> None:
        self.hello.start(asking=not self.settings.enrolled or self._identity.run is None)
        if self._identity.run is not None:
            self._join()

    def _join(self) -> None:
        """Become a member of the run that is in the node's identity."""
        identity, settings, endpoint = self._identity, self.settings, self.endpoint
        assert identity.run is not None and identity.origin is not None
        identity.starts += 1
        if not self._commit():
            return
        names = RunNames(settings.app, identity.run, identity.origin, identity.edition)
        network = RunNetwork(endpoint, self._services.registrar, self._trust, names)
        network.registrar.register(names.hint(settings.name), capture=True)
        network.registrar.register(names.node(settings.name))
        statuses = DocumentServer(self._trust, network.document_keys)
        endpoint.serve(names.status(settings.name), partial(self._on_status_question, statuses))
        serve_keys(endpoint, self._trust, names.hint(settings.name), network.document_keys.secret_of)
        endpoint.on_unsolicited = partial(count_unsolicited, endpoint.drops, names)
        membership = self.membership = Membership(
            self._services, network, self._program, settings, identity, self._on_change
        )
        self._hosting = Hosting(membership, self._shell, self._commit, self._on_failed)
        witness = self._hosting.witness
        self._requests = RequestServer(membership, witness)
        self._snapshots = SnapshotServer(
            membership.plans, self._hosting.instances, self._shell.new_worker, membership.endings.note_pinned
        )
        self._index_server = IndexServer(network, settings.name, membership.plans.graph, self._indexes, self._on_failed)
        inquiries = InquiryServer(network, settings.name)
        inquiries.handle(KEY_STATE, KeyStateServer(self._program, self._hosting.instances, endpoint.clock).on_question)
        inquiries.handle(EVIDENCE, lambda question, signer, reply: reply(witness.evidence(question)))
        self._sharing = SettingsSharing(self.live_settings, membership.plans, inquiries, self._on_change)
        if self._revocations is not None:
            self._revocations.catch_up(names, sorted(set(membership.nodes) - set(membership.drained)))
        membership.start()

    def _indexes(self) -> dict[InstanceId, InstanceIndex | None]:
        return {instance.id: instance.index for instance in self.instances.values()}

    def _on_status_question(self, statuses: DocumentServer, request: Request) -> None:
        """Answer at once, unless the question asks about actors that must first be checked on this host."""

        def on_checked(unable: dict[str, str]) -> None:
            statuses.answer(self._checking.pop(name), lambda: encode_status(self.status() | {"unable": unable}))

        name, hosted = request.name, {instance.actor for instance in self.instances}
        may_need_checks = not self.settings.enrolled and split(name)[-1] == segment(0)
        unchecked = [a for a in asked_about(name, self.graph.actors) if a not in hosted] if may_need_checks else []
        unchecked = self._with_labels_here(unchecked)
        if name in self._checking:
            self._checking[name] = request
        elif not unchecked:
            statuses.answer(request, lambda: encode_status(self.status()))
        elif len(self._checking) < _MAX_CHECKING:
            self._checking[name] = request
            self._look_at_outside_data()
            self._checks.explain(unchecked, on_checked)

    def _look_at_outside_data(self) -> None:
        """In a run with backups, publish this host's views. The nodes of an `iceflow run` all have the same."""

        def on_found(membership: Membership, views: dict[str, str]) -> None:
            self._views_due_at = clock.now() + _VIEW_SECONDS
            membership.note_views(views)

        membership, clock = self.membership, self.endpoint.clock
        if membership is not None and membership.plan.replicas and clock.now() >= self._views_due_at:
            self._views_due_at = math.inf
            actors = [] if self.settings.enrolled else self._with_labels_here(list(self.graph.actors))
            self._checks.find_views(partial(on_found, membership), actors)

    def _with_labels_here(self, actors: list[str]) -> list[str]:
        """Leave out the actors whose labels this node lacks. Not even their `check` may run on it."""
        return [actor for actor in actors if not missing(self._requires.get(actor, ()), self.settings.offer.labels)]

    def _on_change(self) -> None:
        assert self.membership is not None and self._hosting is not None
        assert self._sharing is not None and self._snapshots is not None
        membership = self.membership
        if (edition := membership.plan.edition) is not None and edition.number > self._stored_edition:
            try:
                self._shell.carry_over(edition.number, earlier_names(self._identity, edition))
            except StoreError as error:
                self._halt(error)
                return
            self._stored_edition = edition.number
        if self._views_due_at == -math.inf:
            self._look_at_outside_data()
        self._sharing.review()
        if not membership.outdated and self._sharing.is_current:
            self._hosting.follow_plan()
        self._snapshots.follow_plan()
        for instance in self.instances.values():
            if instance.checkpoint.finished and instance.checkpoint.losses:
                membership.endings.note_losses(instance.id, loss_rows(instance.checkpoint.losses))
        if not self._logged_drained and self.settings.name in membership.drained and not membership.plans.moving:
            self._logged_drained = True
            log.info("this node has been drained, and can be switched off")
        ending = self.ending()
        self.hello.run_is_done = ending is True
        if membership.endings.current is None and self._has_final_counts and not self.settings.enrolled:
            self._has_final_counts, self._survey = False, None  # they were those of a stop, and the run goes on
        # The other nodes stay until this one acknowledges the ending, so it first collects their final counts.
        if self._has_final_counts:
            membership.endings.acknowledge()
        elif membership.endings.current is not None and self._survey is None:
            self.survey(self._on_final_counts, _LAST_SURVEY_SECONDS)
        self._shell.on_change()

    def _on_final_counts(self, statuses: Statuses) -> None:
        self._has_final_counts = True
        self._on_change()

    def _on_failed(self, instance: InstanceId, error: BaseException) -> None:
        assert self.membership is not None
        explained, is_local = explain(error, instance, self.settings.name)
        if not is_local:
            self.membership.endings.note_failure(str(explained))
        self._halt(explained, shared=not is_local)

    def _on_renewal(self) -> None:
        self._look_at_keys()
        if self.membership is not None and not self._stopped:
            self.membership.announce_key()

    def _on_revocation(self) -> None:
        if self.membership is not None:
            self.membership.review_soon()

    def _look_for_problems(self) -> None:
        self._looking.within(_LOOK_SECONDS)
        self._problems.look_at_forwarder(self.endpoint.clock.now(), connected=self.endpoint.has_forwarder)
        self._problems.look_at_versions(self.membership.outdated if self.membership else [], self.hello.other_formats)
        self._look_at_keys()
        if directory := next((instance.directory for instance in self.instances.values()), None):
            self._problems.look_at_disk(directory)
        for instance in self.instances.values():
            instance.look_for_problems()

    def _look_at_keys(self) -> None:
        if isinstance(self._trust, KeyedTrust):
            self._problems.look_at_keys(self._trust.keys, self.endpoint.clock.wall())

    def _commit(self) -> bool:
        """Store the node's identity, and return whether the node is still running."""
        return self._services.commit(IDENTITY_KEY, self._identity) and not self._stopped

    def _halt(self, error: IceFlowError, *, shared: bool = False) -> None:
        if not shared:
            self._leave()
        self._shell.on_error(error, shared=shared)

    def _leave(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self._starting.cancel()
        self._looking.cancel()
        if self._survey is not None:
            self._survey.cancel()
        network = self.membership and self.membership.network
        before_a_run = (self._checks, self.hello, self._services.registrar, self._revocations)
        servers = (self._sharing, self._requests, self._index_server, self._snapshots)
        for part in filter(None, (*before_a_run, *servers, self._hosting, self.membership, network, self.endpoint)):
            part.close()


def _stalled(instance: InstanceId, message: str) -> dict[str, str | None]:
    return {"kind": "stalled", "step": instance.actor, "message": message}
