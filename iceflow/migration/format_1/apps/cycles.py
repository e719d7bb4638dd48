"""Converting the state of the apps `closure`, `reach` and `merge-sort` from format 1.

Their backlogs need no conversion: a single pair, a list of lines and a path of halves are still valid today.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any

from iceflow.runtime.actors.actor import Actor
from iceflow.state.actor_state import State
from iceflow.state.disk_list import DiskList
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

_EDGES_AT_ONCE = 100_000


def convert_cycle_app(store: Store, actor: Actor, writes: WriteBatch) -> None:
    """Add the writes that convert the actor's state, if it is one of those apps' actors or derives from one."""
    for cls in type(actor).__mro__:
        if convert := _CONVERSIONS.get(f"{cls.__module__}:{cls.__name__}"):
            convert(state := State(store, trusted=True))
            state.save(writes)


def _take_pairs(state: State, name: str) -> dict[int, list[Any]]:
    """Drop the dicts in which each node had the tag (l, i) of each partner, and return their pairs by length."""
    pairs = defaultdict(list)
    for node in state.keys(name):
        for partner, (length, _) in state.as_dict(name, key=node).items():
            pairs[length].append((node, partner))
        state.drop(name, key=node)
    return pairs


def _closure_dup_elim(state: State) -> None:
    for length, pairs in _take_pairs(state, "best").items():
        DiskList(state, "passed").extend([(length, pairs)])


def _closure_join(state: State) -> None:
    for port in ("left", "right"):
        for length, pairs in _take_pairs(state, port).items():
            DiskList(state, "received").extend([((port, length), pairs)])


def _reach_dup_elim(state: State) -> None:
    for tag in state.tags("seen"):
        state.as_list("visits", tag=tag.with_(query=0)).append((tag["query"], *state.by_key("seen", tag=tag)))
        state.drop("seen", tag=tag)


def _reach_join(state: State) -> None:
    edges = ((x, y) for x, targets in state.by_key("targets").peek_items() for y in targets)
    while some := list(islice(edges, _EDGES_AT_ONCE)):
        DiskList(state, "edges").extend(some)
    reached = defaultdict(list)
    for node, queries in state.by_key("early").peek_items():
        for start, epoch, _, number in queries:
            reached[epoch, number, start].append(node)
    DiskList(state, "early").extend(list(reached.items()))
    state.drop("targets")
    state.drop("early")


def _merge(state: State) -> None:
    for tag in state.tags("waiting"):
        for path, half in state.by_key("waiting", tag=tag).peek_items():
            state.as_list("parts", key=path, tag=tag).append(half)
        state.drop("waiting", tag=tag)


_CONVERSIONS: dict[str, Callable[[State], None]] = {
    "iceflow.apps.closure:DupElim": _closure_dup_elim,
    "iceflow.apps.closure:Join": _closure_join,
    "iceflow.apps.reach:FirstVisits": _reach_dup_elim,
    "iceflow.apps.reach:EdgeJoin": _reach_join,
    "iceflow.apps.merge_sort:Merge": _merge,
}
