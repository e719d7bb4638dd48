"""How a new node gets a run: it joins the one that `Hello` has found, or creates one if there is none."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import PublishedState, fetch_state
from iceflow.cluster.membership.hello import Hello, HelloAnswer
from iceflow.model.errors import ConfigError, IceFlowError, StoreError
from iceflow.model.fingerprint import differences
from iceflow.net.fetching.documents import DocumentFetcher
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar
from iceflow.stream.protocol.names import RunNames, draw_run

log = logging.getLogger("iceflow")

_PATIENCE_SECONDS = 3.0  # the wait for the flowgraph of a member that has answered; after that, it may have gone


class Halt(Protocol):
    """Stops the node for an error. An error is `shared` if other nodes should hear of it."""

    def __call__(self, error: IceFlowError, *, shared: bool = False) -> None: ...


def name_taken(node: str) -> StoreError:
    return StoreError(
        f"this run already has a node {node!r}, with another state directory. If this is that node, it has returned "
        f"with an empty store, and cannot go on without what it had committed: put its directory back, or stop all "
        f"nodes and start afresh with new directories. If it is not, give it another --name"
    )


class RunJoiner:
    """Puts a run into `identity`, and then calls `on_entered`. A node that is refused leaves no trace in the run.

    Before it creates a run, it calls `check(passed)`, which calls `passed` later if this host can run the first source,
    and otherwise halts the node. `check` is None for a node that may not create a run.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        registrar: Registrar,
        trust: Trust,
        identity: NodeIdentity,
        *,
        check: Callable[[Callable[[], None]], None] | None,
        on_entered: Callable[[], None],
        halt: Halt,
    ) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._identity = identity
        self._check = check
        self._on_entered = on_entered
        self._halt = halt
        self._fetcher: DocumentFetcher | None = None
        self._busy_until = -math.inf  # until then, a fetch or the check is under way
        self.hello = Hello(
            endpoint,
            registrar,
            trust,
            identity,
            may_create=check is not None,
            on_found=self._on_found,
            on_silence=self._on_silence,
            on_conflict=partial(halt, shared=True),
        )

    def close(self) -> None:
        self.hello.close()
        if self._fetcher is not None:
            self._fetcher.cancel()

    def _begin_attempt(self, seconds: float) -> bool:
        """Return False if an attempt to join or create a run is under way. Otherwise give a new one `seconds`."""
        now = self._endpoint.clock.now()
        if now < self._busy_until:
            return False
        if self._fetcher is not None:
            self._fetcher.cancel()
        self._busy_until = now + seconds
        return True

    def _on_found(self, answer: HelloAnswer) -> None:
        if answer.run is not None and self._begin_attempt(_PATIENCE_SECONDS):
            names, state = RunNames(self._identity.app, answer.run), (answer.node, answer.store, answer.published)
            self._fetcher = fetch_state(self._endpoint, self._trust, names, *state, partial(self._on_state, answer))

    def _on_silence(self) -> None:
        if self._check is not None and self._begin_attempt(math.inf):
            self._check(self._on_checked)

    def _on_checked(self) -> None:
        self._busy_until = -math.inf
        if self.hello.may_create_now:  # another node may have answered during the check
            log.info("founding a run, as no other answered")
            self._identity.enter_run(draw_run(self._endpoint.clock.wall(), self._endpoint.random), self._identity.node)
            self._on_entered()

    def _on_state(self, answer: HelloAnswer, state: PublishedState) -> None:
        assert answer.run is not None and answer.coordinator is not None
        identity, flowgraph = self._identity, Flowgraph()
        flowgraph.merge(state.flowgraph)
        if found := differences(identity.fingerprint.facts(), state.facts, f"at node {answer.node!r}"):
            self._halt(ConfigError(f"the run under way has another graph or other parameters: {found}"))
        elif identity.node in (answer.coordinator, *(member.node for member in flowgraph.members.values())):
            self._halt(name_taken(identity.node))
        else:
            log.info("joining the run that node %r founded", answer.coordinator)
            identity.enter_run(answer.run, answer.coordinator, state.origin)
            identity.term, identity.flowgraph = answer.term, state.flowgraph
            self._on_entered()
