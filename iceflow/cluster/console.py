"""Looking at a running application, and making wishes, from any host that has a key."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

from iceflow.cluster.coordination.requests import AdminRequest, RequestSender
from iceflow.cluster.flowgraph.document import Flowgraph, GraphOutline
from iceflow.cluster.flowgraph.replica import ask_state
from iceflow.cluster.membership.endings import final_losses, unfinished
from iceflow.cluster.membership.hello import Heard, hello_questions
from iceflow.cluster.membership.revocations import revoke
from iceflow.cluster.plan.plan import Plan, verify_plan
from iceflow.cluster.plan.tracker import has_arrived, is_drained
from iceflow.cluster.report import Statuses, Survey, make_report
from iceflow.model.errors import ConfigError, IceFlowError, nearest
from iceflow.net.packets.name import to_uri
from iceflow.net.security.keys import check_node
from iceflow.net.security.trust import KeyedTrust
from iceflow.stream.consuming.observer import Batch, Observer
from iceflow.stream.protocol.names import AppNames, RunNames, app_prefix
from iceflow.stream.revocation_news import RevocationExchange
from iceflow.stream.session import Cancellable, Session, answer_of, choose_keys

log = logging.getLogger("iceflow")

_QUESTIONS = 20
_ASK_SECONDS = 0.25
_STATE_SECONDS = 2.0  # for the flowgraph of a node that has answered; then another may
_STATE_ATTEMPTS = 4
_VERDICT_SECONDS = 15.0
_CONFIRM_SECONDS = 4.0  # for members to confirm a revocation
_QUIET_SECONDS = 1.0  # then a tap looks whether there is still anything to wait for


@contextlib.asynccontextmanager
async def connect(app: str, keys: Path | None, insecure: bool, forwarder: str | None) -> AsyncIterator["Console"]:
    held = choose_keys(keys, insecure, "--keys DIR, the --state of a run, or --insecure")
    with Session(app_prefix(app), held, forwarder) as session:
        yield await _find(session)


async def _find(session: Session) -> "Console":
    """It counts questions, not seconds, so that a slow start on a busy host does not use up its patience."""
    names, answers, silent = AppNames(session.app), asyncio.Queue[Heard](), list[str]()

    def on_answer(heard: Heard | None) -> None:
        if heard is not None:
            answers.put_nowait(heard)

    questions = hello_questions(session.endpoint, session.trust, names, on_answer)
    try:
        for _ in range(_QUESTIONS):
            session.check_key()
            questions.ask(None, "", "")
            with contextlib.suppress(TimeoutError):
                heard = await asyncio.wait_for(answers.get(), _ASK_SECONDS)
                silent.append(heard.node)
                run = RunNames(session.app, heard.run)
                flowgraph = await asyncio.wait_for(_flowgraph_of(session, run, heard), _STATE_SECONDS)
                if flowgraph.run is not None:
                    return Console(session, run, flowgraph, flowgraph.run, heard)
            if len(silent) == _STATE_ATTEMPTS:
                break
    finally:
        questions.cancel()
    if silent:
        route = to_uri(names.node(silent[-1]))
        raise IceFlowError(
            f"node {silent[-1]!r} answered, but its flowgraph did not come; is {route} routed from here?"
        )
    if not session.endpoint.connected:
        raise IceFlowError(f"there is no forwarder at {session.forwarder}; is the application running?")
    raise IceFlowError(
        f"no node of {to_uri(session.app)} that trusts these keys answered through the forwarder at "
        f"{session.forwarder}; is it running, and is {to_uri(names.sync)} routed from here?"
    )


async def _flowgraph_of(session: Session, names: RunNames, heard: Heard) -> Flowgraph:
    flowgraph = Flowgraph()

    def fetch(done: Callable[[bool], None]) -> Cancellable:
        writer = (heard.node, heard.store, heard.published)
        return ask_state(session.endpoint, session.trust, names, *writer, lambda _, state: done(flowgraph.merge(state)))

    await answer_of(fetch)
    return flowgraph


class Console:
    """One node's view of the flowgraph, as it was when the console was opened."""

    def __init__(
        self, session: Session, names: RunNames, flowgraph: Flowgraph, run: GraphOutline, heard: Heard
    ) -> None:
        self._heard = heard
        self._session = session
        self._names = names
        self._flowgraph = flowgraph
        self._run = run
        for member in flowgraph.members.values():
            session.trust.learn(member.certificate)

    async def report(self) -> dict[str, Any]:
        session, flowgraph, plan = self._session, self._flowgraph, self._plan()
        nodes = sorted({*self._members(), *(owner.node for owner in plan.owners.values())})
        drained = {member.node for member in flowgraph.members.values() if is_drained(plan, member)}
        statuses: Statuses = await answer_of(partial(Survey, session.endpoint, session.trust, self._names, nodes))
        finished = set(plan.ids) - set(unfinished(plan, flowgraph))
        report = make_report(
            to_uri(session.app), self._run, plan, statuses, finished, drained, final_losses(plan, flowgraph)
        )
        return report | {"founder": self._heard.founder, "failures": list(flowgraph.failures().values())}

    async def reopened(self) -> "Console":
        """One with the flowgraph as it is now, or this one if no node answers."""
        try:
            return await _find(self._session)
        except IceFlowError:
            return self

    async def tap(self, actor: str) -> AsyncIterator[Batch]:
        """Ends when the actor has finished. It goes on past records that are gone, and raises for them at the end."""
        self._check(actor)
        session, ready, awaited = self._session, asyncio.Event(), list[str]()
        given = incomplete = False
        observer = Observer(session.endpoint, session.trust, session.app, actor, ready.set, since="kept")
        with contextlib.closing(observer):
            while not observer.ended:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ready.wait(), _QUIET_SECONDS)
                session.check_key()
                quiet = not ready.is_set()
                ready.clear()
                if observer.is_sink:
                    raise self._has_no_output(actor)
                batches = observer.take()
                for gap in observer.take_gaps():
                    incomplete = True
                    log.warning("%s", gap.describe(actor))
                for batch in batches:
                    given = True
                    yield batch
                before, awaited = awaited, observer.awaited
                hosts = ", ".join(f"node {node!r}" for node in awaited)
                if awaited and quiet and (await self.reopened())._has_finished(actor) and observer.stalled:
                    log.warning("%s has finished, and what is left of its output went with %s", actor, hosts)
                    incomplete |= given
                    break
                if awaited and awaited != before:
                    log.warning("awaiting %s, where %s runs", hosts, actor)
        if incomplete:
            raise IceFlowError(f"some output of {actor} is missing above; a longer `retain` keeps it for slow readers")
        if not given and observer.ended:
            log.warning("%s has finished, and has kept no output; `retain` keeps it for later readers", actor)

    async def scale(self, actor: str, instances: int | None) -> None:
        """None leaves the count to automatic scaling again."""
        self._check(actor)
        await self._wish(AdminRequest("scale", actor, instances))

    async def drain(self, node: str) -> None:
        nodes = {member.node for member in self._flowgraph.members.values()}
        if node not in nodes:
            raise ConfigError(f"{to_uri(self._session.app)} has no node {node!r}; {nearest(node, nodes)}")
        await self._wish(AdminRequest("drain", node))

    async def revoke(self, node: str, drain_seconds: float) -> None:
        """Returns when every member that is up has stored the revocation, and starts new content keys."""
        session, trust = self._session, self._session.trust
        check_node(node)
        if not isinstance(trust, KeyedTrust) or session.news is None:
            raise ConfigError("without keys there is nothing to revoke; give --keys with an admin key")
        if not trust.keys.admin:
            raise IceFlowError("refused: only an admin key may do that; issue one with `iceflow keys issue --admin`")
        if node == session.node:
            raise ConfigError(f"these are the keys of {node!r} itself; use an admin key of another name")
        names = {member.node for member in self._flowgraph.members.values()}
        if node not in names:
            log.warning("no node of this run is called %r (%s); revoking keys of that name", node, nearest(node, names))
        latest = await self._drained(node, drain_seconds)
        others = [member for member in latest._members() if member != node]
        # If it was an admin, all the revocations that it made must be at hand.
        await answer_of(partial(RevocationExchange, session.endpoint, trust, self._names, others, _STATE_SECONDS))
        session.check_key()
        before = trust.revoked.ids
        revoke(trust, node, session.endpoint.clock.wall(), latest._flowgraph)
        if trust.revoked.ids == before:
            raise IceFlowError(f"this admin key expires before the key of {node!r} was issued; check the clocks")
        session.news.announce(before)
        silent: list[str] = await answer_of(
            partial(RevocationExchange, session.endpoint, trust, self._names, others, _CONFIRM_SECONDS)
        )
        await asyncio.sleep(_ASK_SECONDS)  # for the announcement to reach publishers, and the revoked node
        if others and silent == others:
            raise IceFlowError(f"no node confirmed the revocation; run this again when one of {others} is up")
        for member in silent:
            log.warning("node %r did not confirm; it learns of the revocation when it next reaches another", member)

    async def _drained(self, node: str, seconds: float) -> "Console":
        """Drain the node if the flow needs that and it can be done. Returns a console that shows the outcome."""
        if not (needed_for := self._needed_for(node)):
            return self
        try:
            if node not in self._members():
                raise IceFlowError("it has been revoked before")
            async with asyncio.timeout(seconds):
                await self._wish(AdminRequest("drain", node))
        except (IceFlowError, TimeoutError) as error:
            log.warning(
                "node %r could not be drained (%s). The flow waits for %s until that node is started again, with a "
                "newly issued key and its state directory",
                *(node, str(error) or f"it took more than {seconds:g} s", ", ".join(needed_for)),
            )
            return await self.reopened()
        for _ in range(_QUESTIONS):  # the node that answers may not have heard yet
            latest = await self.reopened()
            if latest._plan().version and not latest._needed_for(node):
                break
            await asyncio.sleep(_ASK_SECONDS)
        return latest

    def _needed_for(self, node: str) -> list[str]:
        plan = self._plan()
        hosts = {
            instance: (owner.node, None if has_arrived(self._flowgraph, instance, owner) else owner.giver_node)
            for instance, owner in plan.owners.items()
        }
        instances = [str(instance) for instance, nodes in sorted(hosts.items()) if node in nodes]
        return [*instances, "the founder's role"] if node == self._heard.founder else instances

    def _members(self) -> list[str]:
        """Those whose keys are not revoked."""
        members = self._flowgraph.members.values()
        return sorted({member.node for member in members if not self._session.trust.is_revoked(member.certificate)})

    async def _wish(self, wish: AdminRequest) -> None:
        """Returns when it has been carried out, however long that takes while the founder answers."""
        session, clock = self._session, self._session.endpoint.clock
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        founder, started = self._heard.founder, clock.now()
        wishing = RequestSender(
            session.endpoint, session.trust, self._names, session.node, founder, wish, outcome.set_result
        )
        try:
            while not (await asyncio.wait([outcome], timeout=1.0))[0]:
                if clock.now() - wishing.answered_at > _VERDICT_SECONDS:
                    fate = "the change goes on when it is back" if wishing.granted else "see `iceflow status`"
                    raise IceFlowError(f"the founder, node {wishing.founder!r}, does not answer; {fate}")
                if clock.now() - started > _VERDICT_SECONDS:
                    started = clock.now()
                    what = (
                        "the change is under way" if wishing.granted else "the founder is busy with an earlier change"
                    )
                    log.warning("%s; the nodes' logs say whom they await", what)
        finally:
            wishing.cancel()
        if (refused := outcome.result()) is not None:
            raise IceFlowError(f"refused: {refused}")

    def _plan(self) -> Plan:
        """The certificates are all at hand, so no verdict has to be waited for."""
        session, founder, term = self._session, self._heard.founder, self._heard.term
        verified: list[Plan | None] = []
        if signed := self._flowgraph.plans.get(str(term)):
            verify_plan(session.trust, session.endpoint.drops, self._names, founder, term, signed, verified.append)
        return next(filter(None, verified), Plan(self._run.actors))

    def _has_finished(self, actor: str) -> bool:
        return all(instance.actor != actor for instance in unfinished(self._plan(), self._flowgraph))

    def _has_no_output(self, actor: str) -> ConfigError:
        feeders = sorted({edge["source"] for edge in self._run.edges if edge["target"] == actor} - {actor})
        remedy = f"; tap what feeds it: {', '.join(map(repr, feeders))}" if feeders else ""
        return ConfigError(f"{actor!r} is a sink, and has no output{remedy}")

    def _check(self, actor: str) -> None:
        if actor not in self._run.actors:
            raise ConfigError(f"{to_uri(self._session.app)} has no actor {actor!r}; {nearest(actor, self._run.actors)}")
