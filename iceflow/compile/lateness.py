"""Settling, once the whole flow is known, what is late for each `with_time` and what becomes of such records."""

import copy
from collections.abc import Mapping
from dataclasses import replace

from iceflow.compile.event_time import Route
from iceflow.model.times import SECOND, to_seconds
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.windows.actors import LATE, LatePolicy, WindowReduce
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Program, Stamp

_DAY = 86_400 * SECOND


def with_late_policies(program: Program, routes: Mapping[tuple[str, str], Route]) -> Program:
    """`routes` has an entry for each `with_time`, under its actor and its output."""
    graph, actors, specs = program.graph, dict(program.actors), dict(program.graph.actors)
    read = {(edge.source, edge.output) for edge in graph.edges}
    read |= {(actor, step.source) for actor, steps in program.fused.items() for step in steps}
    alone = sum(graph.actors[actor].instances for actor, _ in routes) == 1
    stamps: dict[tuple[str, str], Stamp] = {}
    news_edges: set[int] = set()
    for actor, steps in program.fused.items():
        for stamp in (step for step in steps if isinstance(step, Stamp)):
            route = routes[actor, stamp.to]
            options = {**specs[actor].stored_options, **_stored_options(stamp)}
            specs[actor] = replace(specs[actor], stored_options=options)
            stamp = _with_defaults(stamp, source := actors[route.source])
            stamps[actor, stamp.to] = replace(stamp, alone=alone, late_is_read=(actor, stamp.late) in read)
            if stamp.told_of_splits and isinstance(source, SourceActor):
                actors[route.source] = source = copy.copy(source)
                source.announces_splits = True
                news_edges.update(route.edges)
    droppable = frozenset(stamp.step for stamp in stamps.values() if stamp.drops_late)
    expected = any(stamp.lateness is not None and not stamp.late_is_read for stamp in stamps.values())
    for name, window in program.actors.items():
        if isinstance(window, WindowReduce):
            actors[name] = window = copy.copy(window)
            window.late_policy = LatePolicy((name, LATE) in read, droppable, expected)
    edges = tuple(replace(edge, split_news=number in news_edges) for number, edge in enumerate(graph.edges))
    fused = {actor: tuple(stamps.get((actor, s.to), s) for s in steps) for actor, steps in program.fused.items()}
    return replace(program, graph=replace(graph, actors=specs, edges=edges), actors=actors, fused=fused)


def _with_defaults(stamp: Stamp, origin: Actor) -> Stamp:
    source = origin.source if isinstance(origin, SourceActor) else None
    # Nothing says whether a user's actor without inputs ends, but a cached TSet does.
    ends_soon = not (source.endless or source.is_pipe()) if source else isinstance(origin, Operator)
    if "lateness" in stamp.defaults:
        stamp = replace(stamp, lateness=None if ends_soon else 0)
    if "max_ahead" in stamp.defaults:
        stamp = replace(stamp, max_ahead=_DAY if source and source.endless else None)
    matters = stamp.lateness is not None or stamp.max_ahead is not None
    return replace(stamp, told_of_splits=bool(source and source.many_splits and matters))


def _stored_options(stamp: Stamp) -> dict[str, str]:
    lateness = "unlimited" if stamp.lateness is None else f"{to_seconds(stamp.lateness)} s"
    return {
        f"lateness of {stamp.step}": "the default" if "lateness" in stamp.defaults else lateness,
        f"unit of {stamp.step}": repr(stamp.unit),
    }
