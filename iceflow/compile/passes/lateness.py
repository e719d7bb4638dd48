"""Decides what is late for each `with_time`, and what happens to late records.

This needs the whole graph: the defaults depend on the source before the step, and the fate of a late record depends on
whether any step reads `.late`.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, cast

from msgspec.structs import replace

from iceflow.compile.passes.places import PlaceRoutes, no_order
from iceflow.model.graph import ActorSpec, Edge
from iceflow.model.times import SECOND, to_seconds
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.reordering import Reorder
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.connectors.spooling import Replay
from iceflow.operators.connectors.take import Take
from iceflow.operators.timed import LATE, LatePolicy, TimedOperator
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Program, Stamp

_DAY = 86_400 * SECOND


def with_late_policies(program: Program) -> Program:
    """Return the program with the options of its `with_time` steps, their sources and later steps filled in."""
    graph, actors, specs = program.graph, dict(program.actors), dict(program.graph.actors)
    read = {(edge.source, edge.output) for edge in graph.edges}
    read |= {(actor, step.source) for actor, steps in program.fused.items() for step in steps}
    given = [(actor, step) for actor, steps in program.fused.items() for step in steps if isinstance(step, Stamp)]
    alone = sum(graph.actors[actor].instances for actor, _ in given) == 1
    stamps: dict[tuple[str, str], Stamp] = {}
    news_edges: set[Edge] = set()
    for actor, stamp in given:
        specs[actor] = replace(specs[actor], stored_options={**specs[actor].stored_options, **_stored_options(stamp)})
        in_source = isinstance(program.actors[actor], SourceActor)
        stamp = replace(stamp, alone=alone, in_source=in_source, late_is_read=(actor, stamp.late) in read)
        stamps[actor, stamp.to], sources, path = _settled(program, actor, stamp)
        for name in sources:
            actors[name] = source = copy.copy(cast(SourceActor, actors[name]))
            source.announces_splits = True
        if sources or stamps[actor, stamp.to].by_origin or stamp.idle is not None:
            news_edges.update(path)
    droppable = frozenset(stamp.step for stamp in stamps.values() if stamp.drops_late)
    drops_all = all(stamp.drops_late for stamp in stamps.values())
    late_records_expected = any(stamp.lateness is not None and not stamp.late_is_read for stamp in stamps.values())
    for name, operator in program.actors.items():
        if isinstance(operator, TimedOperator):
            actors[name] = operator = copy.copy(operator)
            operator.late_policy = LatePolicy((name, LATE) in read, droppable, drops_all, late_records_expected)
    edges = tuple(replace(edge, split_news=edge in news_edges) for edge in graph.edges)
    fused = {actor: tuple(stamps.get((actor, s.to), s) for s in steps) for actor, steps in program.fused.items()}
    return replace(program, graph=replace(graph, actors=specs, edges=edges), actors=actors, fused=fused)


class Upstream(NamedTuple):
    """Looks back from an actor, in a graph that may still be being built."""

    specs: Mapping[str, ActorSpec]
    actors: Mapping[str, Actor]
    edges_into: Callable[[str], Iterable[Edge]]

    def path_in_order(self, actor: str) -> tuple[str, list[Edge]]:
        """Go back for as long as each instance gets all that one instance before it sends, in the same order.

        Return the actor at which that ends, and the edges on the way.
        """
        path: list[Edge] = []
        while len(edges := self._edges_with_records(actor)) == 1 and not self._is_loop_or_reorder(actor):
            (edge,) = edges
            up, down = self.specs[edge.source], self.specs[actor]
            if edge.feedback or not (edge.link == "direct" or up.max_instances == down.max_instances == 1):
                break
            actor = up.name
            path.append(edge)
        return actor, path

    def is_in_order(self, actor: str) -> bool:
        """Whether each instance of the actor has whole splits, in the order in which they were read."""
        start, _ = self.path_in_order(actor)
        if isinstance(cache := self.actors[start], Replay):
            return cache.in_order
        return isinstance(self.actors[start], Reorder) or self._is_origin(start)

    def can_judge(self, stamp: Stamp, actor: str, *, fused: bool = True) -> bool:
        """Whether a `with_time` inside the actor, or else paired with it, has the order and knows of silence."""
        if stamp.idle is None or (fused and isinstance(self.actors[actor], SourceActor)):
            return self.is_in_order(actor)
        return isinstance(self.actors[self.path_in_order(actor)[0]], Reorder)

    def limits_out_of_order(self, stamp: Stamp, actor: str) -> Stamp:
        """Fill in the limits for an actor that is not in order. If nothing is late, `max_ahead` has no default."""
        if stamp.lateness is None and "lateness" not in stamp.defaults:
            return stamp
        found, todo = {actor}, [actor]
        for name in todo:
            todo += {edge.source for edge in self._edges_with_records(name)} - found
            found.update(todo)
        sources = [self.actors[name] for name in todo if self._is_origin(name)]
        return _strictest(stamp, [_with_defaults(stamp, source) for source in sources])

    def _edges_with_records(self, actor: str) -> list[Edge]:
        if isinstance(self.actors[actor], Take):  # it stands for a bounded source
            return []
        ports = self.actors[actor].timed_inputs
        return [edge for edge in self.edges_into(actor) if not ports or edge.input in ports]

    def _is_origin(self, actor: str) -> bool:
        return isinstance(self.actors[actor], Take) or not list(self.edges_into(actor))

    def _is_loop_or_reorder(self, actor: str) -> bool:
        return bool(self.specs[actor].loops) or isinstance(self.actors[actor], Reorder)


def _settled(program: Program, actor: str, stamp: Stamp) -> tuple[Stamp, set[str], list[Edge]]:
    """Return a `with_time` with its limits, the sources that must tell it of splits, and the edges for that news."""
    graph = program.graph
    upstream = Upstream(graph.actors, program.actors, lambda name: graph.edges_into(name).values())
    start, path = upstream.path_in_order(actor)
    if not upstream.can_judge(stamp, actor):
        if (stamp := upstream.limits_out_of_order(stamp, actor)).needs_order:
            raise no_order(start, "gets them dealt out or mixed by edges that were connected later")
        return stamp, set(), []
    if not isinstance(program.actors[start], Reorder):
        stamp = _with_defaults(stamp, program.actors[start])
        return stamp, {start} if stamp.told_of_splits else set(), path
    sources = PlaceRoutes(program).sources_of(start)
    stamp = replace(stamp, alone=stamp.alone and len(sources) == 1)
    by_origin = {origin: _with_defaults(stamp, program.actors[source]) for origin, source in sources.items()}
    told = {sources[origin] for origin, own in by_origin.items() if own.told_of_splits}
    if len(by_origin) == 1:
        return by_origin.popitem()[1], told, path
    return replace(_strictest(stamp, by_origin.values()), by_origin=by_origin), told, path


def _with_defaults(stamp: Stamp, origin: Actor) -> Stamp:
    """Fill in the limits that the user left out, according to the actor that the records come from."""
    source = origin.source if isinstance(origin, SourceActor) else None
    # An operator without inputs replays a cached TSet, which ends. A user's actor without inputs may never end.
    is_bounded = not (source.endless or source.is_pipe()) if source else isinstance(origin, Operator)
    if "lateness" in stamp.defaults:
        stamp = replace(stamp, lateness=None if is_bounded else 0)
    if "max_ahead" in stamp.defaults:
        stamp = replace(stamp, max_ahead=_DAY if source and source.endless else None)
    return replace(stamp, told_of_splits=bool(source and source.many_splits and stamp.needs_order))


def _strictest(stamp: Stamp, variants: Collection[Stamp]) -> Stamp:
    """Return the stamp with each limit that any of its variants has."""
    lateness = min((own.lateness for own in variants if own.lateness is not None), default=stamp.lateness)
    max_ahead = min((own.max_ahead for own in variants if own.max_ahead is not None), default=stamp.max_ahead)
    return replace(stamp, lateness=lateness, max_ahead=max_ahead)


def _stored_options(stamp: Stamp) -> dict[str, str]:
    lateness = "unlimited" if stamp.lateness is None else f"{to_seconds(stamp.lateness)} s"
    return {
        f"lateness of {stamp.step}": "the default" if "lateness" in stamp.defaults else lateness,
        f"unit of {stamp.step}": repr(stamp.unit),
    }
