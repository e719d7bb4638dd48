"""Checking that a user's actor keeps state under the keys by which its records are routed."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.keys.groups import group_owners, key_group
from iceflow.model.errors import GraphError
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.state.actor_state import State

_SPARE_KEYS = 4096  # keys whose state has gone are forgotten when they outnumber the others by this many


class KeyUsageCheck:
    """Looks at each key once, when state is first kept under it, to find two mistakes.

    If all input is a keyed_partition, a rescale moves state by the hash of its key. So each key must be that of some
    record. `stray` names the first state with any other key, and such an actor is not rescaled.

    If the flow's author chose no link, several instances may each get a part of one key's records, and give wrong
    results. That fails the flow, unless each instance has only the keys that a keyed_partition would give it, as is the
    case straight after a keyed step.
    """

    def __init__(self, graph: Graph, instance: InstanceId, state: State, stray: str | None) -> None:
        self.stray = stray
        self._id = instance
        self._state = state
        spec, edges = graph.actors[instance.actor], graph.edges_into(instance.actor).values()
        unchosen = [] if spec.built_in else [edge for edge in edges if not edge.chosen]
        self._may_move = not (spec.built_in or spec.fixed) and all(edge.link == "keyed_partition" for edge in edges)
        self._unchosen_ports = {edge.input for edge in unchosen}
        self.is_needed = self._may_move or bool(unchosen)  # if not, no method does anything
        self._follows_keyed_step = all(_keeps_keys_together(graph, edge) for edge in unchosen)
        self._only_unchosen = len(unchosen) == len(edges)
        self._judging = False  # the next new keys come from input whose link nobody chose
        self._received: list[Any] = []  # the keys of the records since the last review
        self._deferred: list[Any] = []  # the keys under which it has deferred records since then
        self._known: set[Any] = set()  # keys that need no second look
        self._also_known: list[Any] = []  # more such keys, kept as a list since most actors never need the set
        self._known_limit = 0
        if (self._may_move and stray is None) or unchosen:
            self._forget_old_keys()

    def receiving(self, port: str, batch: RecordBatch, instances: int) -> None:
        """Call this just before the actor gets these records."""
        if self._may_move and self.stray is None:
            self._received += map(itemgetter(0), batch.rows)
        elif self._judging != (port in self._unchosen_ports):
            self.review(instances)
            self._judging = port in self._unchosen_ports

    def received(self, instances: int) -> None:
        """Call this after a turn's records, and before its notifications, which may drop the state again."""
        if self._unchosen_ports:
            self.review(instances)
            self._judging = self._only_unchosen
        elif self._deferred:  # before they come due, and are trusted
            self.review(instances)

    def deferring(self, keys: Iterable[Any]) -> None:
        """Take the keys of records that the actor defers. Those move in a rescale as its state does."""
        if self._may_move and self.stray is None:
            self._deferred += keys

    def trust(self, keys: Iterable[Any]) -> None:
        """Accept keys that come from another instance, which has checked them, or with records that have come due."""
        if self._may_move:
            self._also_known += keys

    def review(self, instances: int) -> None:
        """Look at the keys that are new since the last review."""
        if not ((self._may_move and self.stray is None) or (self._unchosen_ports and instances > 1)):
            return
        received, self._received = self._received, []
        by_name = [(name, list(keys)) for name, keys in self._state.new_keys()]
        by_name.append(("deferred records", self._deferred))
        self._deferred = []
        unexplained: set[Any] = set().union(*(keys for _, keys in by_name))
        if unexplained:
            unexplained.difference_update(received)
        if unexplained:
            self._known.update(self._also_known)
            self._also_known = []
            unexplained -= self._known
        for name, keys in by_name:
            self._also_known += keys
            if not unexplained or unexplained.isdisjoint(keys):
                continue
            if self._may_move:
                self.stray = self.stray or name
            elif self._judging:
                self._refuse_split_keys(name, unexplained.intersection(keys), instances)

    def committed(self) -> None:
        if len(self._known) + len(self._also_known) > self._known_limit:
            self._forget_old_keys()

    def _forget_old_keys(self) -> None:
        self._known, self._also_known = set(), self._state.record_keys()
        self._known_limit = 4 * len(self._also_known) + _SPARE_KEYS

    def _refuse_split_keys(self, name: str, keys: set[Any], instances: int) -> None:
        owners = group_owners(instances)

        def is_ours(key: Any) -> bool:
            if owners[key_group(key)] == self._id.number - 1:
                return True
            return self._follows_keyed_step and type(key) is tuple and any(map(is_ours, key))  # such as (user, day)

        if not all(map(is_ours, keys)):
            raise GraphError(
                f"it keeps its state {name!r} by key on {instances} instances, but its input is not partitioned by "
                f"those keys, so several instances could each have a part of one key's state. Give it (key, value) "
                f"pairs through keyed_partition(); or, if partial results are what you want, say so with direct() or "
                f"partition(). In a config, give its `from` a `link`"
            )


def _keeps_keys_together(graph: Graph, edge: Edge) -> bool:
    """Whether only direct links lie between a keyed_partition and the end of this edge."""
    if edge.link != "direct":
        return edge.link == "keyed_partition"
    before = [other for other in graph.edges_into(edge.source).values() if not other.feedback]
    return any(_keeps_keys_together(graph, other) for other in before)
