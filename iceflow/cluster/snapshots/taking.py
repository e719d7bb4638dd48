"""The admin's side of a snapshot: it fetches the stores that the nodes have pinned, from all nodes at once."""

from collections import deque
from collections.abc import Callable
from functools import partial

from iceflow.cluster.access import RunAccess
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.snapshots.description import DESCRIPTION, Description
from iceflow.cluster.status import Statuses, Survey
from iceflow.cluster.transfer.fetching import PartFetcher
from iceflow.cluster.transfer.parts import StorePart
from iceflow.codec.messages import decode
from iceflow.model.errors import IceFlowError
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm

_LOOK_SECONDS = 2.0  # between questions whether the nodes still serve the snapshot
_MOST_MISSES = 3  # in a row


class SnapshotTaker:
    """Gives each part to `keep`, in order. Then it calls `done` with None, or at any time with the error that ended it.

    `version` is that of the `SnapshotOrder`.
    """

    def __init__(
        self,
        access: RunAccess,
        coordinator: str,
        version: int,
        keep: Callable[[InstanceId, bytes], None],
        done: Callable[[IceFlowError | None], None],
    ) -> None:
        self._access, self._version, self._keep, self._done = access, version, keep, done
        self._wanted = {coordinator: deque([DESCRIPTION])}  # by node; the first of each is being fetched
        self._fetchers: dict[str, PartFetcher] = {}
        self._misses: dict[str, int] = {}
        self._survey: Survey | None = None
        self._looking = Alarm(access.endpoint.clock, self._look)
        self._looking.within(_LOOK_SECONDS)
        self._fetch_from_idle_nodes()

    def cancel(self) -> None:
        self._looking.cancel()
        for asking in filter(None, (self._survey, *self._fetchers.values())):
            asking.cancel()

    def _fetch_from_idle_nodes(self) -> None:
        self._wanted = {node: instances for node, instances in self._wanted.items() if instances}
        for node in sorted(self._wanted.keys() - self._fetchers.keys()):
            prefix = self._access.names.snapshot(node, self._wanted[node][0], self._version)
            self._fetchers[node] = PartFetcher(self._access, node, prefix, partial(self._on_part, node))
            self._fetchers[node].fetch_next()
        if not self._wanted:
            self._finish(None)

    def _on_part(self, node: str, content: bytes) -> None:
        instance, part = self._wanted[node][0], decode(content, StorePart)
        self._misses.pop(node, None)
        try:
            self._keep(instance, content)
        except IceFlowError as error:
            self._finish(error)
            return
        for _, row in part.rows if instance == DESCRIPTION else ():
            for other, owner in Plan.decode(decode(row, Description).plan).owners.items():
                self._wanted.setdefault(owner.node, deque()).append(other)
        if part.last:
            self._wanted[node].popleft()
            del self._fetchers[node]
            self._fetch_from_idle_nodes()
        else:
            self._fetchers[node].fetch_next()

    def _look(self) -> None:
        self._survey = Survey(self._access, list(self._wanted), self._on_statuses)

    def _on_statuses(self, statuses: Statuses) -> None:
        for node, status in statuses.items():
            is_served = node not in self._wanted or (status is not None and status.get("snapshot") == self._version)
            self._misses[node] = 0 if is_served else self._misses.get(node, 0) + 1
            if self._misses[node] == _MOST_MISSES:
                why = "does not answer" if status is None else "has been restarted, or has given the snapshot up"
                self._finish(
                    IceFlowError(f"no snapshot was made: node {node!r} {why}. The flow is unharmed; try again")
                )
                return
        self._looking.within(_LOOK_SECONDS)

    def _finish(self, error: IceFlowError | None) -> None:
        self.cancel()
        self._done(error)
