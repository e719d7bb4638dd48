"""The client behind `iceflow status`, `top`, `tap`, `fetch`, `scale`, `drain`, `replace` and `revoke`.

A console is not a member of the run. It asks the hello question, and fetches the flowgraph of whichever node answers.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from iceflow.cluster.access import ONLY_ADMINS, Outsider
from iceflow.cluster.admin.asking import AdminRequest, RequestSender
from iceflow.cluster.flowgraph.document import Flowgraph, GraphOutline
from iceflow.cluster.flowgraph.replica import ReplicaState, fetch_state
from iceflow.cluster.membership.hello import NO_RANK, HelloAnswer
from iceflow.cluster.membership.revocations import revoke
from iceflow.cluster.membership.versions import describe_other_format
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.status import Statuses, Survey, make_report
from iceflow.codec.plain_values import unpack_without_classes
from iceflow.model.errors import ConfigError, IceFlowError, nearest
from iceflow.net.packets.name import to_uri
from iceflow.net.security.keys import check_node
from iceflow.net.security.trust import KeyedTrust
from iceflow.stream.consuming.gaps import ParsedSince
from iceflow.stream.consuming.observer import Batch, Observer
from iceflow.stream.discovery import Questions
from iceflow.stream.index.instance_index import MAX_RECORD_BYTES
from iceflow.stream.index.lookup import Findings, Lookup
from iceflow.stream.protocol.names import AppNames, RunNames, app_prefix
from iceflow.stream.revocation_news import RevocationExchange
from iceflow.stream.session import Cancellable, Session, answer_of, choose_keys

log = logging.getLogger("iceflow")

_QUESTIONS = 20  # patience is counted in questions, not seconds, so that a slow start on a busy host does not use it up
_ASK_SECONDS = 0.25
_STATE_SECONDS = 2.0  # the wait for the flowgraph of a node that has answered; then the console asks again
_STATE_ATTEMPTS = 4
_REPLY_SECONDS = 15.0  # the wait for any reply from the coordinator
_CONFIRM_SECONDS = 4.0  # the wait for members to confirm a revocation
_FETCH_SECONDS = 5.0  # the wait for instances that are starting, moving or out of reach
_QUIET_SECONDS = 1.0  # after this long without output, a tap checks whether any more can come


@contextlib.asynccontextmanager
async def connect(app: str, keys: Path | None, insecure: bool, forwarder: str | None) -> AsyncIterator["Console"]:
    chosen = choose_keys(keys, insecure, "--keys DIR, the --state of a run, or --insecure")
    with Session(app_prefix(app), chosen, forwarder) as session:
        connected = asyncio.Event()
        session.endpoint.on_up(connected.set)
        with contextlib.suppress(TimeoutError):  # a question that is asked before then is lost
            await asyncio.wait_for(connected.wait(), 0 if session.endpoint.connected else _ASK_SECONDS)
        yield await _find_run(session)


async def _find_run(session: Session) -> "Console":
    names, answers, tried = AppNames(session.app), asyncio.Queue[HelloAnswer](), list[str]()

    def on_answer(answer: HelloAnswer | None) -> None:
        if answer is not None and answer.has_run:
            answers.put_nowait(answer)

    def on_other_format(wire_format: int, node: str) -> None:
        other_formats.append(describe_other_format(f"node {node!r}", wire_format))

    other_formats: list[str] = []
    questions = Questions(session.endpoint, session.trust, names.hello, HelloAnswer, on_answer, on_other_format)
    try:
        for _ in range(_QUESTIONS):
            session.check_key()
            questions.ask(None, *NO_RANK)
            with contextlib.suppress(TimeoutError):
                answer = await asyncio.wait_for(answers.get(), _ASK_SECONDS)
                tried.append(answer.node)
                if console := await asyncio.wait_for(_open(session, answer), _STATE_SECONDS):
                    return console
            if len(tried) == _STATE_ATTEMPTS:
                break
    finally:
        questions.cancel()
    if tried:
        route = to_uri(names.node(tried[-1]))
        raise IceFlowError(f"node {tried[-1]!r} answered, but its flowgraph did not come; is {route} routed from here?")
    if other_formats:
        raise IceFlowError(
            f"{other_formats[-1]}; give this command with the release that the nodes run, or upgrade them"
        )
    if not session.endpoint.connected:
        raise IceFlowError(f"there is no forwarder at {session.forwarder}; is the application running?")
    raise IceFlowError(
        f"no node of {to_uri(session.app)} that trusts these keys answered through the forwarder at "
        f"{session.forwarder}; is it running, and is {to_uri(names.sync)} routed from here?"
    )


async def _open(session: Session, answer: HelloAnswer) -> "Console | None":
    """Fetch the flowgraph of the node that answered. Return None if that node has not received the graph yet."""
    assert answer.run is not None
    access, flowgraph = Outsider(session.endpoint, session.trust, RunNames(session.app, answer.run)), Flowgraph()

    def fetch(done: Callable[[Plan | None], None]) -> Cancellable:
        def on_state(state: ReplicaState) -> None:
            flowgraph.merge(state.flowgraph)
            done(None if state.plan is None else Plan.decode(state.plan))

        return fetch_state(access, answer.node, answer.store_id, answer.starts, on_state)

    plan: Plan | None = await answer_of(fetch)
    if (outline := flowgraph.outline) is None:
        return None
    plan = plan or Plan(outline.actors)
    return Console(session, access, flowgraph, outline, replace(plan, coordinator=answer.coordinator or ""))


class Console:
    """Commands on a run, based on one node's flowgraph as it was when the console was opened."""

    def __init__(
        self, session: Session, access: Outsider, flowgraph: Flowgraph, outline: GraphOutline, plan: Plan
    ) -> None:
        self.session = session
        self.access = access
        self.flowgraph = flowgraph
        self.outline = outline
        self.plan = plan
        self._all_nodes = {member.node for member in flowgraph.members.values()}
        for member in flowgraph.members.values():
            session.trust.learn(member.certificate)
        if (edition := self.plan.edition) is not None:
            self.outline = edition.outline

    async def report(self) -> dict[str, Any]:
        """Ask all nodes for their status, and return the run's report."""
        session, flowgraph, plan = self.session, self.flowgraph, self.plan
        hosts = (node for owner in plan.owners.values() for node in owner.stores.values())
        nodes = sorted({*self.trusted_nodes(), *hosts})
        statuses: Statuses = await answer_of(partial(Survey, self.access, nodes))
        report = make_report(
            to_uri(session.app), self.outline, plan, statuses, flowgraph, plan.drained_nodes(flowgraph)
        )
        failures = list(flowgraph.failures(self.plan.replaced).values())
        return report | {"founder": self.plan.coordinator, "failures": failures}

    async def reopened(self) -> "Console":
        """Return a console with the current flowgraph, or this console if no node answers."""
        try:
            return await _find_run(self.session)
        except IceFlowError:
            return self

    async def tap(self, actor: str, since: ParsedSince | None = None) -> AsyncIterator[Batch]:
        """Yield an actor's output until the actor has finished.

        Records that the actor no longer keeps cause an `IceFlowError`. Without `since`, they are first skipped with a
        warning, and the error comes at the end.
        """
        self.require_actor(actor)
        session, ready, awaited = self.session, asyncio.Event(), list[str]()
        any_output = incomplete = False
        observer = Observer(
            session.endpoint, session.trust, session.app, actor, ready.set, since="kept" if since is None else since
        )
        with contextlib.closing(observer):
            while not observer.ended:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ready.wait(), _QUIET_SECONDS)
                session.check_key()
                quiet = not ready.is_set()
                ready.clear()
                if observer.is_sink:
                    feeders = sorted({e["source"] for e in self.outline.edges if e["target"] == actor} - {actor})
                    remedy = f"; tap what feeds it: {', '.join(map(repr, feeders))}" if feeders else ""
                    raise ConfigError(f"{actor!r} is a sink, and has no output{remedy}")
                batches = observer.take()
                for gap in observer.take_gaps():
                    if since is not None:
                        raise IceFlowError(gap.explain(actor, "To print what is kept, leave out --since"))
                    incomplete = True
                    log.warning("%s", gap.describe(actor))
                for batch in batches:
                    any_output = True
                    yield batch
                awaited_before, awaited = awaited, observer.awaited
                hosts = ", ".join(f"node {node!r}" for node in awaited)
                if awaited and quiet and (await self.reopened()).has_finished(actor) and observer.stalled:
                    log.warning("%s has finished, and what is left of its output went with %s", actor, hosts)
                    incomplete |= any_output or since not in (None, "now")
                    break
                if awaited and awaited != awaited_before:
                    log.warning("awaiting %s, where %s runs", hosts, actor)
        if incomplete:
            raise IceFlowError(f"some output of {actor} is missing above; a longer `retain` keeps it for slow readers")
        if not any_output and observer.ended and since is None:
            log.warning("%s has finished, and has kept no output; `retain` keeps it for later readers", actor)

    async def fetch(self, actor: str, spelling: bytes) -> list[Any]:
        """Return a list with the latest record of a key, or an empty list. No cache takes part."""
        self.require_actor(actor)
        console, clock = self, self.session.endpoint.clock
        deadline = clock.now() + _FETCH_SECONDS
        while True:
            hosts = {instance: owner.node for instance, owner in console.plan.owners.items() if instance.actor == actor}
            outcome: asyncio.Future[Findings] = asyncio.get_running_loop().create_future()
            lookup = Lookup(console.access, actor, spelling, {*hosts.values()}, {}, outcome.set_result)
            try:
                findings = await asyncio.shield(outcome)
            finally:
                lookup.cancel()
            self.session.check_key()
            if not findings.indexed:
                raise ConfigError(
                    f"{actor!r} has no index; give the step `index=True`, or `index: true` in a config, and start its "
                    f"nodes again. A sink cannot have one, so give it to the step that feeds the sink"
                )
            if findings.is_complete:
                break
            if clock.now() >= deadline:
                nodes = ", ".join(f"node {node!r}" for node in lookup.silent)
                why = f"no answer from {nodes}" if nodes else "an instance has no node yet, or is starting or moving"
                raise IceFlowError(f"the latest record of {actor!r} is not known: {why}; see `iceflow status`")
            await asyncio.sleep(_ASK_SECONDS)
            console = await console.reopened()
        if (found := findings.latest) is not None and not found.encoded:
            raise IceFlowError(
                f"that record has {found.size_bytes:,} bytes, and the index gives none of more than "
                f"{MAX_RECORD_BYTES:,}; read it with `iceflow tap`"
            )
        return [] if found is None else [unpack_without_classes(found.encoded)]

    def has_finished(self, actor: str) -> bool:
        return all(instance.actor != actor for instance in self.plan.unfinished(self.flowgraph))

    async def scale(self, actor: str, instances: int | None) -> None:
        """Rescale an actor or, with None, hand it back to the autoscaler."""
        self.require_actor(actor)
        await self.request(AdminRequest("scale", actor, instances))

    async def drain(self, node: str, to: str | None = None) -> None:
        self._require_nodes([node, *filter(None, [to])])
        await self.request(AdminRequest("drain", node, to=to))

    async def replace(self, nodes: Sequence[str], *, accepts_loss: bool) -> None:
        self._require_nodes(nodes)
        await self.request(AdminRequest("replace", nodes[0], others=nodes[1:], accepts_loss=accepts_loss))

    def _require_nodes(self, nodes: Sequence[str]) -> None:
        for name in nodes:
            if name not in self._all_nodes:
                raise ConfigError(f"{to_uri(self.session.app)} has no node {name!r}; {nearest(name, self._all_nodes)}")

    async def revoke(self, node: str, drain_seconds: float) -> None:
        """Try to drain a node, and then revoke its keys.

        This returns when every member that is up has stored the revocation, and so encrypts with new content keys.
        """
        session, trust, nodes = self.session, self.session.trust, self._all_nodes
        check_node(node)
        if not isinstance(trust, KeyedTrust) or session.news is None:
            raise ConfigError("without keys there is nothing to revoke; give --keys with an admin key")
        if not trust.keys.admin:
            raise IceFlowError(f"refused: {ONLY_ADMINS}")
        if node == session.node:
            raise ConfigError(f"these are the keys of {node!r} itself; use an admin key of another name")
        if node not in nodes:
            log.warning("no node of this run is called %r (%s); revoking keys of that name", node, nearest(node, nodes))
        latest = await self._try_to_drain(node, drain_seconds)
        others = [member for member in latest.trusted_nodes() if member != node]
        exchange = partial(RevocationExchange, session.endpoint, trust, self.access.names, others)
        await answer_of(partial(exchange, _STATE_SECONDS))  # if the node was an admin, `revoke` needs all that it made
        session.check_key()
        before = trust.revoked.ids
        revoke(trust, node, session.endpoint.clock.wall(), latest.flowgraph)
        if trust.revoked.ids == before:
            raise IceFlowError(f"this admin key expires before the key of {node!r} was issued; check the clocks")
        session.news.announce(before)
        silent: Sequence[str] = await answer_of(partial(exchange, _CONFIRM_SECONDS))
        await asyncio.sleep(_ASK_SECONDS)  # for the announcement to reach publishers, and the revoked node
        if others and silent == others:
            raise IceFlowError(f"no node confirmed the revocation; run this again when one of {others} is up")
        for member in silent:
            log.warning("node %r did not confirm; it learns of the revocation when it next reaches another", member)

    async def _try_to_drain(self, node: str, seconds: float) -> "Console":
        """Drain a node if the flow needs it. Return a console that shows the outcome."""
        if not (duties := self.duties_of(node)):
            return self
        try:
            if node not in self.trusted_nodes():
                raise IceFlowError("it has been revoked before")
            async with asyncio.timeout(seconds):
                await self.request(AdminRequest("drain", node))
        except (IceFlowError, TimeoutError) as error:
            log.warning(
                "node %r could not be drained (%s). The flow waits for %s until that node is started again, with a "
                "newly issued key and its state directory",
                *(node, str(error) or f"it took more than {seconds:g} s", ", ".join(duties)),
            )
            return await self.reopened()
        for _ in range(_QUESTIONS):  # the node that answers may not know yet that the drain is over
            latest = await self.reopened()
            if latest.plan.version and not latest.duties_of(node):
                break
            await asyncio.sleep(_ASK_SECONDS)
        return latest

    def duties_of(self, node: str) -> list[str]:
        """Name what the flow needs a node for: the instances that it hosts or backs up, and its role."""
        plan = self.plan
        duties = [
            str(instance) if owner.node == node else f"its copy of {instance}"
            for instance, owner in sorted(plan.owners.items())
            if node in owner.stores.values()
        ]
        return [*duties, "the coordinator's role"] if node == self.plan.coordinator else duties

    def trusted_nodes(self) -> list[str]:
        members = self.flowgraph.trusted_members(self.session.trust)
        return sorted({member.node for member in members if member.store_id not in self.plan.replaced})

    async def request(self, request: AdminRequest) -> RequestSender:
        """Return when the request has been carried out. That may take any time, as long as the coordinator replies."""
        session, clock = self.session, self.session.endpoint.clock
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        warned_at = clock.now()
        coordinator, nodes = self.plan.coordinator, self.trusted_nodes()
        sender = RequestSender(self.access, session.node, coordinator, request, outcome.set_result, nodes)
        try:
            while not (await asyncio.wait([outcome], timeout=1.0))[0]:
                if clock.now() - sender.replied_at > _REPLY_SECONDS:
                    fate = "the change goes on when it is back" if sender.is_binding else "see `iceflow status`"
                    raise IceFlowError(
                        f"the coordinator, node {sender.coordinator!r}, does not answer, and no majority has chosen "
                        f"another; {fate}. If it is lost, give it up with `iceflow replace`"
                    )
                if clock.now() - warned_at > _REPLY_SECONDS:
                    warned_at, busy = clock.now(), "the coordinator is busy with an earlier change"
                    why = "the change is under way" if sender.granted else busy
                    log.warning("%s; the nodes' logs say whom they await", why)
        finally:
            sender.cancel()
        if (refused := outcome.result()) is not None:
            raise IceFlowError(f"refused: {refused}")
        return sender

    def require_actor(self, actor: str) -> None:
        if actor not in (actors := self.outline.actors):
            raise ConfigError(f"{to_uri(self.session.app)} has no actor {actor!r}; {nearest(actor, actors)}")
