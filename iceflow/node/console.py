"""Looking at a running application, and making wishes, from any host that has a key."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

from iceflow.cluster.flowgraph import Flowgraph, Run
from iceflow.cluster.grants import verify_grant
from iceflow.cluster.hello import Heard, hello_questions
from iceflow.cluster.replica import ask_state
from iceflow.cluster.report import Statuses, Survey, make_report
from iceflow.cluster.wishes import ask_to_scale
from iceflow.model.errors import ConfigError, IceFlowError, nearest
from iceflow.model.graph import InstanceId
from iceflow.net.name import to_uri
from iceflow.node.run_state import forwarder_of
from iceflow.stream.names import AppNames, RunNames, app_prefix
from iceflow.stream.observer import Batch, Observer
from iceflow.stream.session import Cancellable, Session, answer_of, choose_keys

log = logging.getLogger("iceflow")

_QUESTIONS = 20
_ASK_SECONDS = 0.25
_STATE_SECONDS = 2.0  # for the flowgraph of a node that has answered; then another may
_STATE_ATTEMPTS = 4
_VERDICT_SECONDS = 10.0


@contextlib.asynccontextmanager
async def open_console(
    app: str, keys: Path | None, insecure: bool, forwarder: str | None, state: Path | None
) -> AsyncIterator["Console"]:
    if state is not None:
        keys, forwarder = keys or state, forwarder or forwarder_of(state)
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
            questions.ask(None, "", "")
            with contextlib.suppress(TimeoutError):
                heard = await asyncio.wait_for(answers.get(), _ASK_SECONDS)
                silent.append(heard.node)
                run = RunNames(session.app, heard.run)
                flowgraph = await asyncio.wait_for(_flowgraph_of(session, run, heard), _STATE_SECONDS)
                if flowgraph.run is not None:
                    return Console(session, run, flowgraph, flowgraph.run)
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

    def __init__(self, session: Session, names: RunNames, flowgraph: Flowgraph, run: Run) -> None:
        self._session = session
        self._names = names
        self._flowgraph = flowgraph
        self._run = run
        for member in flowgraph.members.values():
            session.trust.learn(member.certificate)

    async def report(self) -> dict[str, Any]:
        session, flowgraph = self._session, self._flowgraph
        nodes = sorted({member.node for member in flowgraph.members.values()})
        hosts: dict[InstanceId, str | None] = dict.fromkeys(self._run.ids)

        def place(instance: InstanceId, owner: tuple[str, str] | None) -> None:
            hosts[instance] = owner[0] if owner else None

        for instance in self._run.ids:
            if grant := flowgraph.grants.get(str(instance)):
                drops = session.endpoint.drops
                verify_grant(
                    session.trust, drops, self._names, self._run.founder, instance, grant, partial(place, instance)
                )
        statuses: Statuses = await answer_of(partial(Survey, session.endpoint, session.trust, self._names, nodes))
        finished = [instance for outcome in flowgraph.outcomes.values() for instance in outcome.finished]
        report = make_report(to_uri(session.app), hosts, statuses, finished)
        return report | {"founder": self._run.founder, "failures": list(flowgraph.failures().values())}

    async def tap(self, actor: str) -> AsyncIterator[Batch]:
        self._check(actor)
        ready = asyncio.Event()
        observer = Observer(self._session.endpoint, self._session.trust, self._session.app, actor, ready.set)
        with contextlib.closing(observer):
            while not observer.ended:
                await ready.wait()
                ready.clear()
                batches = observer.take()
                if observer.missed:
                    log.warning("%d records of %s were gone before they were read", observer.missed, actor)
                    observer.missed = 0
                for batch in batches:
                    yield batch

    async def scale(self, actor: str, instances: int) -> None:
        self._check(actor)
        session, founder = self._session, self._run.founder
        ask = partial(
            ask_to_scale, session.endpoint, session.trust, self._names, session.node, founder, actor, instances
        )
        try:
            refused: str | None = await asyncio.wait_for(answer_of(ask), _VERDICT_SECONDS)
        except TimeoutError:
            raise IceFlowError(f"the founder, node {founder!r}, did not answer; nothing was changed") from None
        if refused is not None:
            raise IceFlowError(f"refused: {refused}")

    def _check(self, actor: str) -> None:
        if actor not in self._run.actors:
            raise ConfigError(f"{to_uri(self._session.app)} has no actor {actor!r}; {nearest(actor, self._run.actors)}")
