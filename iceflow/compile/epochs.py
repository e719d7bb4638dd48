"""Refusing steps whose results would depend on epochs that nobody chose, or that do not line up.

An endless source closes an epoch each second, so that loops and notifications make progress. That is no unit of its
author's data, so a step that starts afresh in each epoch may follow it only if the author has given `epoch=`.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from iceflow.model.errors import GraphError
from iceflow.model.graph import Edge
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.connectors.spooling import Replay
from iceflow.operators.side_inputs import WholeInput, WithInputs
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Program

_Sources = dict[str, SourceActor]

_EPOCHS = "give the source `epoch=` (seconds, or a function of the record) to work epoch by epoch"
_TABLE = "pass a bounded table as a side input: map(fn, inputs={'table': table.cache(as_=dict)})"
_WAYS_OUT = {
    "join": f"join within event-time windows, with with_time(...).window(...).join(...); or {_TABLE}",
    "distinct": "remember what was seen with stateful, or use Collection.distinct",
    "loop.enter": "cache() what enters the loop, and pass it as a side input",
    "a side input": "cache() a bounded side input",
}
_FOR_REDUCTIONS = "reduce in event-time windows, with with_time(...).window(...); or keep a running value with stateful"


def check_epochs(actors: Mapping[str, Actor], edges: Sequence[Edge]) -> None:
    """Check the graph as far as it has been built."""
    if not any(isinstance(a, SourceActor) and (a.has_timed_epochs or a.source.endless) for a in actors.values()):
        return
    name = edges[-1].target
    for later in (name, *_reached(edges, name)):
        if isinstance(actor := actors[later], Operator) and (
            actor.per_tag or isinstance(actor, WholeInput | WithInputs)
        ):
            _check_operator(later, actor, _sources_by_input(actors, edges, later))


def with_lasting_inputs(program: Program) -> Program:
    """Let each side input that is bounded, and has one epoch, hold for every epoch of the records."""
    actors = dict(program.actors)
    for name, actor in program.actors.items():
        if isinstance(actor, WithInputs) and actor.by_tag and not program.graph.actors[name].loops:
            sources = _sources_by_input(actors, program.graph.edges, name)
            if not _has_one_epoch(sources["records"]):
                actors[name] = actor = copy.copy(actor)
                actor.lasting = [port for port in actor.by_tag if _has_one_epoch(sources[port])]
    return replace(program, actors=actors)


def _check_operator(name: str, actor: Operator, sources: Mapping[str, _Sources]) -> None:
    if isinstance(actor, WholeInput):
        for source in (source for source, origin in sources.get("in", {}).items() if origin.source.endless):
            raise GraphError(
                f"a cached side input is used only once it is complete, and this one comes from the endless source "
                f"{source!r}; read it from a bounded source, or merge it with the records and use stateful",
                source,
            )
    elif isinstance(actor, WithInputs):
        for port in actor.by_tag.keys() & sources.keys():
            if not _has_one_epoch(sources[port]):
                _check_per_tag(name, "a side input", [sources.get("records", {}), sources[port]])
    elif actor.per_tag is not None:
        _check_per_tag(name, actor.per_tag, list(sources.values()))


def _check_per_tag(name: str, kind: str, inputs: list[_Sources]) -> None:
    ways_out = _WAYS_OUT.get(kind, _FOR_REDUCTIONS)
    timed = {source: actor for sources in inputs for source, actor in sources.items() if actor.has_timed_epochs}
    for source, actor in timed.items():
        if not actor.epoch_was_chosen:
            raise GraphError(
                f"{name!r} ({kind}) starts afresh in each epoch, and the endless source {source!r} has no `epoch=`, so "
                f"it would see only a second's records at a time. To mend that, {ways_out}; or {_EPOCHS}",
                name,
            )
        for sources in inputs:
            if sources and not any(callable(o.epochs) or o.epochs == actor.epochs for o in sources.values()):
                raise GraphError(
                    f"{name!r} ({kind}) matches records of equal epochs, and those of {next(iter(sources))!r} do not "
                    f"line up with the {actor.epochs} s epochs of {source!r}. Give both the same `epoch=`; "
                    f"or {ways_out}",
                    name,
                )


def _has_one_epoch(sources: _Sources) -> bool:
    return all(source.epochs is None for source in sources.values())


def _sources_by_input(actors: Mapping[str, Actor], edges: Sequence[Edge], name: str) -> dict[str, _Sources]:
    """For each input that is connected, the sources whose epochs its records may have."""
    # A side input gives its step's results no epoch.
    inward = [
        (edge.target, edge.source)
        for edge in edges
        if not isinstance(actors[edge.target], WithInputs) or edge.input == "records"
    ]
    found: dict[str, _Sources] = {}
    for edge in (edge for edge in edges if edge.target == name):
        sources = found.setdefault(edge.input, {})
        for other in (edge.source, *_closure(inward, edge.source)):
            if isinstance(actor := actors[other], SourceActor):
                sources[other] = actor
            elif isinstance(actor, Replay):
                sources.update(actor.sources)
    return found


def _reached(edges: Sequence[Edge], name: str) -> list[str]:
    return _closure([(edge.source, edge.target) for edge in edges], name)


def _closure(steps: Iterable[tuple[str, str]], start: str) -> list[str]:
    """All that can be reached from `start` by `(from, to)` steps."""
    following: dict[str, list[str]] = {}
    for here, there in steps:
        following.setdefault(here, []).append(there)
    found, todo = dict[str, None](), [start]
    while todo:
        new = [there for there in following.get(todo.pop(), ()) if there not in found]
        found.update(dict.fromkeys(new))
        todo += new
    return list(found)
