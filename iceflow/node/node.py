"""A node: it hosts the instances that its run grants it. No sockets, files or real time."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from iceflow.cluster.flowgraph.document import GraphOutline, Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.membership.endings import DONE, final_losses
from iceflow.cluster.membership.hello import Hello
from iceflow.cluster.membership.joining import RunJoiner
from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.membership.replays import count_unsolicited
from iceflow.cluster.membership.revocations import Revocations
from iceflow.cluster.plan.placement import first_source, may_found
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.report import ANSWER_SECONDS, Statuses, Survey, asked_about, make_report
from iceflow.codec.messages import write_message
from iceflow.io.node_signals import checking_only
from iceflow.model.errors import FlowError, IceFlowError, StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.fetching.content_keys import serve_keys
from iceflow.net.fetching.documents import DocumentServer
from iceflow.net.packets.name import Name, split, to_uri, value_of
from iceflow.net.security.signing import Trust
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.endpoint import Endpoint, Request
from iceflow.net.transport.registrar import Registrar
from iceflow.node.host_problems import HostProblems
from iceflow.node.hosting import Hosting
from iceflow.runtime.actors.failure import explain
from iceflow.runtime.actors.problems import loss_rows
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.instance import Instance, InstanceResources
from iceflow.store import Store
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")

_LAST_SURVEY_SECONDS = 6.0  # the final counts cannot be asked for again
_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 0.5, 2.0  # for problems


@dataclass(frozen=True)
class Settings:
    app: Name
    name: str
    offer: Offer = field(default_factory=Offer)
    reserved: Mapping[InstanceId, str] = field(default_factory=dict)  # the config's `nodes:`
    enrolled: bool = False  # its store was given the run beforehand, by `iceflow run`; it looks for no other
    pid: int = 0


class Shell(Protocol):
    """What a node needs of the process around it."""

    def resources(self, instance: InstanceId) -> InstanceResources: ...

    def new_worker(self, name: str) -> Worker: ...

    def on_change(self) -> None:
        """An instance has finished, or the flowgraph has changed; see `Node.ending`."""

    def on_error(self, error: IceFlowError, *, shared: bool) -> None:
        """The node cannot go on. If `shared`, others should hear of it too, so it is best kept up a little longer."""


class Node:
    def __init__(
        self, program: Program, settings: Settings, endpoint: Endpoint, trust: Trust, store: Store, shell: Shell
    ) -> None:
        self.membership: Membership | None = None
        self.settings = settings
        self.graph = program.graph
        self._program = program
        self._endpoint = endpoint
        self._trust = trust
        self._store = store
        self._shell = shell
        self._network: RunNetwork | None = None
        self._hosting: Hosting | None = None
        self._said_drained = False
        self._survey: Survey | None = None
        self._surveyed = settings.enrolled  # `iceflow run` collects the counts itself
        self._stopped = False
        graph = program.graph
        identity = NodeIdentity.load(store)
        if identity is None and settings.enrolled:
            raise StoreError(
                f"node {settings.name!r} has returned with an empty store, and the run cannot go on without what it "
                f"had committed; put its directory back, or start afresh with a new state directory"
            )
        self._identity = identity or NodeIdentity.new(settings.app, settings.name, graph, endpoint.random)
        self._identity.resume_as(settings.app, settings.name, graph)
        if identity is None:
            with checking_only():  # a run may be under way, in which another node writes these sinks' files
                self._check_listed()
        self._revocations: Revocations | None = None
        if isinstance(trust, KeyedTrust):
            self._revocations = Revocations(endpoint, trust, store, self._on_revocation, self._halt)
            trust.renewal_watchers.append(self._on_renewal)
        self._registrar = Registrar(endpoint)
        self._entrance = RunJoiner(
            endpoint,
            trust,
            self._identity,
            check=self._check_for_founding,
            on_entered=self._join,
            on_refused=self._halt,
        )
        self._hello = Hello(
            endpoint,
            self._registrar,
            trust,
            self._identity,
            may_found=may_found(graph, settings.offer, settings.reserved),
            on_heard=self._entrance.consider,
            on_silence=self._entrance.found,
            on_conflict=partial(self._halt, shared=True),
        )
        self._starting = Alarm(endpoint.clock, self._start)
        self._starting.within(0)
        self._surroundings = HostProblems(endpoint.clock.now())
        self._look_at_keys()
        self._looking = Alarm(endpoint.clock, self._look_for_problems)
        self._looking.within(_FIRST_LOOK_SECONDS)

    @property
    def instances(self) -> Mapping[InstanceId, Instance]:
        """Those that run here, or did until they were scaled away."""
        return self._hosting.instances if self._hosting else {}

    @property
    def names(self) -> RunNames | None:
        """Those of its run, once it has one."""
        return self._network.names if self._network else None

    @property
    def connected(self) -> bool:
        return self._endpoint.connected

    @property
    def observed(self) -> bool:
        """Whether someone outside the graph has been reading one of its instances lately."""
        return any(instance.observed for instance in self.instances.values())

    def ending(self) -> FlowError | bool:
        """True if the whole flow is done, the error if it has failed, and False while it runs."""
        ending = self.membership.endings.current if self.membership else None
        return ending is not None and (ending == DONE or FlowError(ending.failure))

    def ending_known_to_all(self) -> bool:
        return self.membership is not None and self.membership.endings.known_to_all

    def status(self, asked_about: Iterable[str] = ()) -> dict[str, Any]:
        instances = [
            {
                "actor": i.actor,
                "rooted": None if one.checkpoint.finished else self._program.actors[i.actor].why_rooted(),
            }
            | one.status()
            for i, one in self.instances.items()
        ]
        return {
            "pid": self.settings.pid,
            "clock": float(self._endpoint.clock.now()),
            "instances": instances,
            "problems": self._surroundings.conditions(),
            "drops": dict(self._endpoint.drops.counts),
            "unable": {actor: why for actor in asked_about if (why := self._why_unable(actor))},
        }

    def survey(self, done: Callable[[Statuses], None], seconds: float = ANSWER_SECONDS) -> None:
        """Ask the other nodes for their counts, for `report`."""
        if self.membership is None or self._network is None or self._stopped:
            done({})
            return
        if self._survey is not None:
            self._survey.cancel()
        gone = {self.settings.name, *(() if self.membership.plans.moving else self.membership.drained)}
        others = [node for node in self.membership.nodes if node not in gone]
        self._survey = Survey(self._endpoint, self._trust, self._network.names, others, done, seconds)

    def report(self, statuses: Statuses | None = None) -> dict[str, Any]:
        """`statuses` gives the nodes to show. By default: the instances' hosts, and those last surveyed."""
        membership, own = self.membership, {self.settings.name: self.status()}
        app, run = to_uri(self.settings.app), GraphOutline.of(self.graph)
        enrolled = self.settings.enrolled
        if membership is None:
            return make_report(app, run, Plan.first(self.graph), own, self_placing=enrolled)
        plan = membership.plan
        if statuses is None:
            surveyed = self._survey.statuses if self._survey else {}
            statuses = dict.fromkeys(owner.node for owner in plan.owners.values()) | surveyed
        finished = set(plan.ids) - set(membership.unfinished)
        losses = final_losses(plan, membership.flowgraph)
        return make_report(app, run, plan, statuses | own, finished, membership.drained, losses, self_placing=enrolled)

    def stop(self, stopped: Callable[[], None]) -> None:
        """Stop taking part, and call back when every instance has ended its turn and closed its store."""
        self._leave()
        if self._hosting is None:
            stopped()
        else:
            self._hosting.stop(stopped)

    def _on_failed(self, instance: InstanceId, error: BaseException) -> None:
        assert self.membership is not None
        explained, is_local = explain(error, instance, self.settings.name)
        if not is_local:
            self.membership.endings.failed(str(explained))
        self._halt(explained, shared=not is_local)

    def _look_for_problems(self) -> None:
        self._looking.within(_LOOK_SECONDS)
        self._surroundings.look_at_forwarder(self._endpoint.clock.now(), connected=self._endpoint.has_forwarder)
        self._look_at_keys()
        if directory := next((instance.directory for instance in self.instances.values()), None):
            self._surroundings.look_at_disk(directory)
        for instance in self.instances.values():
            instance.look_for_problems()

    def _look_at_keys(self) -> None:
        if isinstance(self._trust, KeyedTrust):
            self._surroundings.look_at_keys(self._trust.keys, self._endpoint.clock.wall())

    def _on_renewal(self) -> None:
        self._look_at_keys()
        if self.membership is not None and not self._stopped:
            self.membership.on_renewal()

    def _on_revocation(self) -> None:
        if self.membership is not None:
            self.membership.on_revocation()

    def _start(self) -> None:
        self._hello.start(asking=not self.settings.enrolled)
        if self._identity.run is not None:
            self._join()

    def _join(self) -> None:
        identity, settings = self._identity, self.settings
        assert identity.run is not None and identity.origin is not None
        identity.starts += 1
        if not self._commit():
            return
        names = RunNames(settings.app, identity.run, identity.origin)
        self._network = network = RunNetwork(self._endpoint, self._registrar, self._trust, names)
        self._registrar.register(names.hint(settings.name), capture=True)
        self._registrar.register(names.node(settings.name))
        statuses = DocumentServer(self._trust, network.document_keys)
        self._endpoint.serve(names.status(settings.name), partial(self._on_status, statuses))
        serve_keys(self._endpoint, self._trust, names.hint(settings.name), network.document_keys.secret_of)
        self._endpoint.on_unsolicited = partial(count_unsolicited, self._endpoint.drops, names)
        self.membership = Membership(
            network,
            self.graph,
            identity,
            self._store,
            settings.offer,
            settings.reserved,
            anywhere=settings.enrolled,
            on_change=self._on_change,
            on_error=self._halt,
        )
        self._hosting = Hosting(
            self._program,
            network,
            identity,
            self.membership,
            checked=settings.enrolled,
            resources=self._shell.resources,
            commit=self._commit,
            on_failed=self._on_failed,
        )
        if self._revocations is not None:
            self._revocations.catch_up(names, sorted(set(self.membership.nodes) - set(self.membership.drained)))
        self.membership.start()

    def _on_status(self, documents: DocumentServer, request: Request) -> None:
        def make() -> bytes:
            question = value_of(split(request.name)[-2])
            return write_message(**self.status(asked_about(question, self.graph.actors)))

        documents.answer(request, make)

    def _check_listed(self) -> None:
        for instance in self.settings.offer.listed or ():
            self._program.check(instance.actor)

    def _check_for_founding(self) -> None:
        self._program.check(first_source(self._program.graph).actor)
        self._check_listed()

    def _why_unable(self, actor: str) -> str | None:
        if self.settings.enrolled or any(instance.actor == actor for instance in self.instances):
            return None
        try:
            with checking_only():
                self._program.actors[actor].check()
        except Exception as error:
            return str(error)[:1000] or type(error).__name__
        return None

    def _on_change(self) -> None:
        """The others stay until this node acknowledges the ending, so it first collects their last counts."""
        assert self.membership is not None and self._hosting is not None
        self._hosting.follow()
        for instance in self.instances.values():
            if instance.checkpoint.finished and instance.checkpoint.losses:
                self.membership.endings.lost(instance.id, loss_rows(instance.checkpoint.losses))
        if (
            not self._said_drained
            and self.settings.name in self.membership.drained
            and not self.membership.plans.moving
        ):
            self._said_drained = True
            log.info("this node has been drained, and can be switched off")
        ending = self.ending()
        self._hello.done = ending is True
        if self._surveyed:
            self.membership.endings.acknowledge()
        elif ending is not False and self._survey is None:
            self.survey(self._on_surveyed, _LAST_SURVEY_SECONDS)
        self._shell.on_change()

    def _on_surveyed(self, statuses: Statuses) -> None:
        self._surveyed = True
        self._on_change()

    def _commit(self) -> bool:
        try:
            self._identity.commit(self._store)
        except StoreError as error:
            self._halt(error)
        return not self._stopped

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
        self._hello.close()
        self._registrar.close()
        self._entrance.close()
        if self._revocations is not None:
            self._revocations.close()
        if self._survey is not None:
            self._survey.cancel()
        if self._hosting is not None:
            self._hosting.leave()
        if self.membership is not None:
            self.membership.close()
        if self._network is not None:
            self._network.close()
        self._endpoint.close()
