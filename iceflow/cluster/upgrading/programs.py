"""Fitting a compiled flow to the run that it continues.

All nodes must route by the same numbers of instances and links, whatever their own flows ask for. So each begins with
those that the run's edition began with, and only rescales change them.

A step that an upgrade has added may feed steps that are far along. It must then not send what those take to be
complete, so it begins at their epoch, and no `with_time` begins before their watermark.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.plan.operations import Edition, StepAtRest
from iceflow.compile.traits import origins_of
from iceflow.model.graph import Edge
from iceflow.model.times import AFTER_ALL, BEFORE_ALL
from iceflow.runtime.actors.program import Fused, Place, Program, Stamp


def program_in_run(program: Program, identity: NodeIdentity, edition: Edition | None) -> Program:
    if identity.proposal is not None:  # nothing of it runs before its edition begins
        return program
    graph, outline = program.graph, identity.outline
    specs = {
        name: replace(spec, instances=count, max_instances=max(spec.max_instances, count), written_limits=spec.limits)
        for name, spec in graph.actors.items()
        if (count := outline.actors[name]) != spec.instances
    }
    links: list[Any] = [edge["link"] for edge in outline.edges]
    edges = tuple(replace(edge, link=link) for edge, link in zip(graph.edges, links, strict=True))
    graph = replace(graph, actors={**graph.actors, **specs}, edges=edges)
    program = replace(program, graph=graph, upgraded_at=identity.upgraded_at)
    return program if edition is None else _with_starting_points(program, edition)


def _with_starting_points(program: Program, edition: Edition) -> Program:
    specs = {}
    for name, spec in program.graph.actors.items():
        if name in edition.kept:
            at_rest = edition.kept[name].at_rest
            specs[name] = replace(spec, key_type=at_rest.key_type, first_epoch=at_rest.first_epoch)
        else:
            edges = list(program.graph.edges_from(name).values())
            epochs = [step.epoch for step in _steps_ahead(program, edition, edges, in_event_time=False)]
            specs[name] = replace(spec, first_epoch=0 if spec.loops else max(epochs, default=0))
    fused = {
        name: tuple(_with_first_watermark(program, edition, name, step) for step in steps)
        for name, steps in program.fused.items()
    }
    return replace(program, graph=replace(program.graph, actors=specs), fused=fused)


def _with_first_watermark(program: Program, edition: Edition, actor: str, step: Fused) -> Fused:
    if not isinstance(step, Stamp | Place):
        return step
    edges = [edge for edge in program.graph.edges_from(actor).values() if _clock_of(program, edge) == step.to]
    ahead = _steps_ahead(program, edition, edges, in_event_time=True)
    watermark = min(max((kept.watermark for kept in ahead), default=BEFORE_ALL), AFTER_ALL - 1)
    if isinstance(step, Stamp):
        by_origin = {n: replace(own, first_watermark=watermark) for n, own in step.by_origin.items()}
        ended = {name for name, kept in edition.kept.items() if kept.at_rest.finished}  # these will not say so again
        origins = origins_of(program)
        step = replace(step, by_origin={n: own for n, own in by_origin.items() if origins[n] not in ended} or by_origin)
    return replace(step, first_watermark=watermark)


def _steps_ahead(program: Program, edition: Edition, edges: list[Edge], *, in_event_time: bool) -> Iterator[StepAtRest]:
    """Yield the kept steps whose epochs, or whose watermarks, depend on what is sent along `edges`."""
    graph, seen = program.graph, set[str]()
    for edge in edges:
        traits = graph.actors[edge.target].traits
        if edge.input in traits.side_inputs or edge.target in seen or (in_event_time and not edge.timed):
            continue
        seen.add(edge.target)
        if (kept := edition.kept.get(edge.target)) and traits.follows_progress and not kept.at_rest.finished:
            yield kept.at_rest
        further = graph.edges_from(edge.target).values()
        edges += [edge for edge in further if not (in_event_time and _clock_of(program, edge))]


def _clock_of(program: Program, edge: Edge) -> str | None:
    """Return the output of the fused step that makes the edge's watermark, or None if its actor passes one on."""
    steps, port = {step.to: step for step in program.fused.get(edge.source, ())}, edge.output
    while port in steps and not isinstance(steps[port], Stamp | Place):
        port = steps[port].source
    return port if port in steps else None
