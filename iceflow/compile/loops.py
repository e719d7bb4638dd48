"""Turning wiring into a graph: finding the loops, and what each edge does to a time."""

import graphlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from iceflow.model.errors import GraphError
from iceflow.model.graph import ActorSpec, Edge


def resolve_loops(
    actors: Mapping[str, ActorSpec], edges: Sequence[Edge]
) -> tuple[dict[str, ActorSpec], tuple[Edge, ...]]:
    """Order the actors, put each cycle that is not yet in a loop into one, and fill in the edges' `keep` and `push`.

    Loops that the actors already name stay whole, so a cycle around one becomes the loop that encloses it.
    """
    order = _in_order({name: name for name in actors}, [(e.source, e.target) for e in edges if not e.feedback])
    unit: dict[str, Hashable] = {name: actors[name].loops[:1] or name for name in order}
    after: dict[Hashable, list[Hashable]] = {u: [] for u in unit.values()}
    for edge in edges:
        if unit[edge.source] != unit[edge.target] or not actors[edge.source].loops:
            after[unit[edge.source]].append(unit[edge.target])
    # A way out of a loop and back into it needs a feedback edge of its own.
    crossing = [(unit[e.source], unit[e.target]) for e in edges if unit[e.source] != unit[e.target] and not e.feedback]
    _in_order({u: name for name, u in reversed(unit.items())}, crossing)
    reach = {u: _reachable(after, after[u]) for u in after}
    first_free = 1 + max((loop for actor in actors.values() for loop in actor.loops), default=0)
    placed = {}
    for name in order:
        own = unit[name]
        cycle = [n for n, u in enumerate(after) if u in reach[own] and own in reach[u]]
        around = (first_free + cycle[0],) if cycle else ()
        placed[name] = replace(actors[name], loops=around + actors[name].loops)
    return placed, tuple(_timed(edge, placed[edge.source].loops, placed[edge.target].loops) for edge in edges)


def _in_order(names: Mapping[Hashable, str], arrows: Iterable[tuple[Hashable, Hashable]]) -> list[str]:
    """The names of the vertices, so ordered that all arrows point forward. Refuses a cycle."""
    sorter: graphlib.TopologicalSorter[Hashable] = graphlib.TopologicalSorter(dict.fromkeys(names, ()))
    for source, target in arrows:
        sorter.add(target, source)
    try:
        return [names[vertex] for vertex in sorter.static_order()]
    except graphlib.CycleError as error:
        cycle = [names[vertex] for vertex in error.args[1]]
        raise GraphError(
            f"the cycle {' -> '.join(cycle)} has no feedback edge; mark the edge that closes it with `feedback`",
            cycle[0],
        ) from None


def _reachable(after: Mapping[Hashable, list[Hashable]], starts: Iterable[Hashable]) -> set[Hashable]:
    seen: set[Hashable] = set()
    todo = list(starts)
    while todo:
        if (unit := todo.pop()) not in seen:
            seen.add(unit)
            todo += after[unit]
    return seen


def _timed(edge: Edge, source: tuple[int, ...], target: tuple[int, ...]) -> Edge:
    keep = sum(a == b for a, b in zip(source, target, strict=False))  # loops nest, so shared ones are a prefix
    if edge.feedback and not keep:
        raise GraphError(
            f"the feedback edge {edge.source} -> {edge.target} closes no cycle; remove `feedback` from it", edge.target
        )
    return replace(edge, keep=keep, push=len(target) - keep)
