"""Looking at a running application, and making wishes, from any host that has a key."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

from iceflow.cluster.flowgraph import Flowgraph, Run
from iceflow.cluster.grants import verify_grant
from iceflow.cluster.hello import Heard, ask_hello
from iceflow.cluster.replica import ask_state
from iceflow.cluster.report import Survey, make_report
from iceflow.cluster.wishes import ask_to_scale
from iceflow.model.errors import ConfigError, IceFlowError, nearest
from iceflow.model.graph import InstanceId
from iceflow.net.name import to_uri
from iceflow.node.run_state import forwarder_of
from iceflow.stream.names import AppNames, RunNames, app_prefix
from iceflow.stream.observer import Batch, Observer
from iceflow.stream.session import Cancellable, Session, answer_of, choose_keys

_FIND_SECONDS = 5.0
_ANSWER_SECONDS = 2.0  # a node that takes longer counts as not alive


@contextlib.asynccontextmanager
async def open_console(
    app: str, keys: Path | None, insecure: bool, forwarder: str | None, state: Path | None
) -> AsyncIterator["Console"]:
    if state is not None:
        keys, forwarder = keys or state, forwarder or forwarder_of(state)
    held = choose_keys(keys, insecure, "--keys DIR, the --state of a run, or --insecure")
    with Session(app_prefix(app), held, forwarder) as session:
        try:
            async with asyncio.timeout(_FIND_SECONDS):
                while (console := await _look(session)) is None:
                    await asyncio.sleep(0.1)
        except TimeoutError:
            where = f"at {session.forwarder}"
            raise IceFlowError(
                f"no node of {to_uri(session.app)} that trusts these keys answered through the forwarder {where}; "
                f"is it running, and is {to_uri(AppNames(session.app).sync)} routed from here?"
                if session.endpoint.connected
                else f"there is no forwarder {where}; is the application running?"
            ) from None
        yield console


async def _look(session: Session) -> "Console | None":
    endpoint, trust = session.endpoint, session.trust
    heard: Heard | None = await answer_of(partial(ask_hello, endpoint, trust, AppNames(session.app)))
    if heard is None:
        return None
    names, flowgraph = RunNames(session.app, heard.run), Flowgraph(0)

    def fetch(done: Callable[[bool], None]) -> Cancellable:
        writer = (heard.node, heard.store, heard.published)
        return ask_state(endpoint, trust, names, *writer, lambda facts, state: done(flowgraph.merge(state)))

    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(answer_of(fetch), _ANSWER_SECONDS)
    return None if flowgraph.run is None else Console(session, names, flowgraph, flowgraph.run)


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
        everyone = asyncio.Event()
        survey = Survey(session.endpoint, session.trust, self._names, nodes, lambda _: everyone.set())
        hosts: dict[InstanceId, str | None] = dict.fromkeys(self._run.ids)

        def place(instance: InstanceId, owner: tuple[str, str] | None) -> None:
            hosts[instance] = owner[0] if owner else None

        for instance in self._run.ids:
            if grant := flowgraph.grants.get(str(instance)):
                drops = session.endpoint.drops
                verify_grant(
                    session.trust, drops, self._names, self._run.founder, instance, grant, partial(place, instance)
                )
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(everyone.wait(), _ANSWER_SECONDS)
        survey.cancel()
        finished = [instance for outcome in flowgraph.outcomes.values() for instance in outcome.finished]
        report = make_report(to_uri(session.app), hosts, survey.statuses, finished)
        return report | {"founder": self._run.founder, "failures": list(flowgraph.failures().values())}

    async def tap(self, actor: str) -> AsyncIterator[Batch]:
        self._check(actor)
        ready = asyncio.Event()
        observer = Observer(self._session.endpoint, self._session.trust, self._session.app, actor, ready.set)
        with contextlib.closing(observer):
            while not observer.ended:
                await ready.wait()
                ready.clear()
                for batch in observer.take():
                    yield batch

    async def scale(self, actor: str, instances: int) -> None:
        self._check(actor)
        session, founder = self._session, self._run.founder
        ask = partial(
            ask_to_scale, session.endpoint, session.trust, self._names, session.node, founder, actor, instances
        )
        try:
            refused: str | None = await asyncio.wait_for(answer_of(ask), _FIND_SECONDS)
        except TimeoutError:
            raise IceFlowError(f"the founder, node {founder!r}, did not answer; nothing was changed") from None
        if refused is not None:
            raise IceFlowError(f"refused: {refused}")

    def _check(self, actor: str) -> None:
        if actor not in self._run.actors:
            raise ConfigError(f"{to_uri(self._session.app)} has no actor {actor!r}; {nearest(actor, self._run.actors)}")
