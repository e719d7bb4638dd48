"""Working out where event times must travel: on every way from a `with_time` to an actor that needs them."""

from collections.abc import Mapping
from dataclasses import replace

from iceflow.api.source_actor import SourceActor
from iceflow.engine.actor import Actor
from iceflow.engine.program import Fused, Program, Stamp
from iceflow.model.errors import GraphError
from iceflow.model.graph import Graph


def with_event_time(program: Program) -> Program:
    """The program with its timed outputs and edges marked. Refuses one in which time would be missing or a guess."""
    graph, fused = program.graph, program.fused
    stamps = [(actor, step) for actor, steps in fused.items() for step in steps if isinstance(step, Stamp)]
    for actor, stamp in stamps:
        _check_split(program, actor, stamp)
    ways = _Ways(graph, program.actors, {(a, step.to): step for a, steps in fused.items() for step in steps})
    for name in graph.actors:
        if _needs_time(program.actors[name]):
            for number, edge in graph.edges_into(name).items():
                if (loser := ways.loser(edge.source, edge.output)) is not None:
                    raise GraphError(_missing(program, name, loser), name)
                ways.mark_edge(number)
    alone = sum(graph.actors[actor].instances for actor, _ in stamps) == 1
    read = {(edge.source, edge.output) for edge in graph.edges}
    read |= {(actor, step.source) for actor, steps in fused.items() for step in steps}
    return replace(
        program,
        graph=replace(graph, edges=tuple(replace(e, timed=n in ways.edges) for n, e in enumerate(graph.edges))),
        fused={
            actor: tuple(
                replace(step, alone=alone, heeded=(actor, step.late) in read) if isinstance(step, Stamp) else step
                for step in steps
            )
            for actor, steps in fused.items()
        },
        timed=ways.outputs,
    )


def _needs_time(actor: Actor) -> bool:
    return type(actor).on_watermark is not Actor.on_watermark


class _Ways:
    def __init__(self, graph: Graph, actors: Mapping[str, Actor], steps: Mapping[tuple[str, str], Fused]) -> None:
        self.edges: set[int] = set()
        self.outputs: dict[str, set[str]] = {}
        self._graph, self._actors, self._steps = graph, actors, steps
        self._losers: dict[str, str | None] = {}  # for each actor's own outputs
        self._inputs: dict[str, list[int]] = {}  # the edges that bring each actor times
        for name in graph.actors:
            self._losers[name] = self._look_at(name)

    def loser(self, actor: str, port: str) -> str | None:
        """None if the records of an output have times; or else the first actor on the way that sends without."""
        while (step := self._steps.get((actor, port))) is not None:
            if isinstance(step, Stamp):
                return None
            port = step.source
        own = port in self._actors[actor].outputs  # and not what some step has set aside
        return self._losers.get(actor, actor) if own else actor

    def mark_edge(self, number: int) -> None:
        todo = [number]
        while todo:
            if (number := todo.pop()) in self.edges:
                continue
            self.edges.add(number)
            actor, port = self._graph.edges[number].source, self._graph.edges[number].output
            step: Fused | None = None
            while not isinstance(step, Stamp):
                self.outputs.setdefault(actor, set()).add(port)
                if (step := self._steps.get((actor, port))) is None:
                    todo += self._inputs[actor]
                    break
                port = step.source

    def _look_at(self, name: str) -> str | None:
        actor, edges = self._actors[name], self._graph.edges_into(name)
        self._inputs[name], loser = [], name
        if self._graph.actors[name].loops:
            return name
        for port in actor.inputs if actor.timed_inputs is None else actor.timed_inputs:
            losers = {n: self.loser(edge.source, edge.output) for n, edge in edges.items() if edge.input == port}
            loser = next(filter(None, losers.values()), loser)
            if not any(losers.values()):
                self._inputs[name] += losers
        return None if self._inputs[name] else loser


def _missing(program: Program, name: str, loser: str) -> str:
    spec = program.graph.actors[loser]
    if spec.loops:
        why = f"they lose it in the loop of {loser!r}; window them before the loop"
    elif program.actors[loser].timed_inputs == ():
        why = f"the results of {loser!r} stand for a whole tag, and have none; window the records before that step"
    else:
        why = f"those from {loser!r} have none; add with_time(...) between the two"
    return f"{name!r} needs records with an event time, and {why}"


def _check_split(program: Program, actor: str, stamp: Stamp) -> None:
    """Each instance must see one source split, whole and in its order."""
    graph = program.graph
    if stamp.idle is not None and not isinstance(program.actors[actor], SourceActor):
        raise GraphError(
            f"`idle` of {stamp.step!r} works only inside a source, which alone can tell silence from delay; give no "
            f"`name` or other option to with_time, nor to a step before it",
            actor,
        )
    while edges := list(graph.edges_into(actor).values()):
        if graph.actors[actor].loops:
            raise GraphError(
                f"{stamp.step!r} judges what is late by the order of a source's records, and those from the loop of "
                f"{actor!r} have no order. Call with_time and window before the loop",
                actor,
            )
        ports = program.actors[actor].timed_inputs
        edges = [edge for edge in edges if edge.input in ports] if ports else edges
        up, down = graph.actors[edges[0].source], graph.actors[actor]
        if len(edges) > 1 or not (edges[0].link == "direct" or up.max_instances == down.max_instances == 1):
            raise GraphError(
                f"{stamp.step!r} judges what is late by the order of a source's records, and {actor!r} gets them "
                f"dealt out or mixed. Call with_time before that step; to work in parallel before it, split the source "
                f"with `instances`",
                actor,
            )
        actor = up.name
