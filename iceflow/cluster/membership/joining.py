"""How a new node comes by its run: it joins one that it has heard of, or founds one."""

import logging
import math
from collections.abc import Callable
from functools import partial

from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import ask_state
from iceflow.cluster.membership.hello import Heard
from iceflow.model.errors import ConfigError, IceFlowError, StoreError
from iceflow.model.fingerprint import differences
from iceflow.net.fetching.documents import DocumentFetcher
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.stream.protocol.names import RunNames, draw_run

log = logging.getLogger("iceflow")

_PATIENCE_SECONDS = 3.0  # for the flowgraph of a node that has answered; after that it may have gone


def name_taken(node: str) -> StoreError:
    return StoreError(
        f"this run already has a node {node!r}, with another state directory. If this is that node, it has returned "
        f"with an empty store, and cannot go on without what it had committed: put its directory back, or stop all "
        f"nodes and start afresh with new directories. If it is not, give it another --name"
    )


class RunJoiner:
    """Puts a run into `identity` and calls `on_entered`. A node that is refused leaves no trace in the run.

    `check` raises `ConfigError` if this host could not run the first source.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        identity: NodeIdentity,
        *,
        check: Callable[[], None],
        on_entered: Callable[[], None],
        on_refused: Callable[[IceFlowError], None],
    ) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._identity = identity
        self._check = check
        self._on_entered = on_entered
        self._on_refused = on_refused
        self._fetch: DocumentFetcher | None = None
        self._patient_until = -math.inf

    def consider(self, heard: Heard) -> None:
        now = self._endpoint.clock.now()
        if now >= self._patient_until:
            self.close()
            self._patient_until = now + _PATIENCE_SECONDS
            names, state = RunNames(self._identity.app, heard.run), (heard.node, heard.store, heard.published)
            self._fetch = ask_state(self._endpoint, self._trust, names, *state, partial(self._on_state, heard))

    def found(self) -> None:
        if self._endpoint.clock.now() < self._patient_until:
            return
        self.close()
        try:
            self._check()
        except ConfigError as error:
            self._on_refused(error)
            return
        log.info("founding a run, as no other answered")
        run = draw_run(self._endpoint.clock.wall(), self._endpoint.random)
        self._identity.enter_run(run, coordinator=self._identity.node)
        self._on_entered()

    def close(self) -> None:
        if self._fetch is not None:
            self._fetch.cancel()

    def _on_state(self, heard: Heard, facts: dict[str, str], state: bytes) -> None:
        identity, flowgraph = self._identity, Flowgraph()
        flowgraph.merge(state)
        if found := differences(identity.fingerprint.facts(), facts, f"at node {heard.node!r}"):
            self._on_refused(ConfigError(f"the run under way has another graph or other parameters: {found}"))
        elif identity.node in (heard.founder, *(member.node for member in flowgraph.members.values())):
            self._on_refused(name_taken(identity.node))
        else:
            log.info("joining the run that node %r founded", heard.founder)
            identity.enter_run(heard.run, heard.founder)
            identity.term = heard.term
            identity.flowgraph = state
            self._on_entered()
