"""Working out where event times must travel: on every way from a `with_time` to an actor that needs them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from iceflow.model.errors import GraphError
from iceflow.model.graph import Graph
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.side_inputs import WithInputs
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Fused, Program, Stamp, takes_batches


class Route(NamedTuple):
    """The way of the records that reach a `with_time`."""

    source: str
    edges: list[int]


def with_event_time(program: Program) -> Program:
    """The program with its timed outputs and edges marked. Refuses one in which time would be missing or a guess."""
    graph, fused = program.graph, program.fused
    stamps = [(actor, step) for actor, steps in fused.items() for step in steps if isinstance(step, Stamp)]
    routes = {(actor, stamp.to): _route_from_source(program, actor, stamp) for actor, stamp in stamps}
    ways = _Ways(graph, program.actors, {(a, step.to): step for a, steps in fused.items() for step in steps})
    for name in graph.actors:
        if _needs_time(program.actors[name]):
            for number, edge in graph.edges_into(name).items():
                if (loser := ways.loser(edge.source, edge.output)) is not None:
                    raise GraphError(_missing(program, name, loser), name)
                ways.mark_edge(number)
    edges = tuple(replace(edge, timed=number in ways.edges) for number, edge in enumerate(graph.edges))
    program = replace(program, graph=replace(graph, edges=edges), timed=ways.outputs)
    if not stamps:
        return program
    from iceflow.compile.lateness import (
        with_late_policies,  # it loads the windows, which other flows start sooner without
    )

    return with_late_policies(program, routes)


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
        maker = self._actors[actor]
        own = port in maker.outputs and not (isinstance(maker, Operator) and port in maker.sides)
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
                    if isinstance(maker := self._actors[actor], WithInputs) and maker.takes_batches:
                        self._refuse_batches(actor, actor, port)
                    break
                port = step.source
                if takes_batches(step):
                    self._refuse_batches(step.step, actor, port)

    def _refuse_batches(self, step: str, actor: str, port: str) -> None:
        """A window's results come in batches of one time. Records that have a time each cannot keep it in a batch."""
        if self._has_own_times(actor, port):
            raise GraphError(
                f"{step!r} is a map_batch between with_time and a window, and nothing says which record's time each "
                f"of its results has. Call with_time after map_batch, or give map_batch size=1",
                actor,
            )

    def _has_own_times(self, actor: str, port: str) -> bool:
        while (step := self._steps.get((actor, port))) is not None:
            if isinstance(step, Stamp):
                return True
            port = step.source
        edges = () if _needs_time(self._actors[actor]) else [self._graph.edges[n] for n in self._inputs[actor]]
        return any(self._has_own_times(edge.source, edge.output) for edge in edges)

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


def _route_from_source(program: Program, actor: str, stamp: Stamp) -> Route:
    """Each instance must see what one instance of a source reads, whole and in its order."""
    graph, numbers = program.graph, []
    if stamp.idle is not None and not isinstance(program.actors[actor], SourceActor):
        raise GraphError(
            f"`idle` of {stamp.step!r} works only inside a source, which alone can tell silence from delay; give no "
            f"`name` or other option to with_time, nor to a step before it",
            actor,
        )
    while edges := list(graph.edges_into(actor).items()):
        if graph.actors[actor].loops:
            raise GraphError(
                f"{stamp.step!r} judges what is late by the order of a source's records, and those from the loop of "
                f"{actor!r} have no order. Call with_time and window before the loop",
                actor,
            )
        ports = program.actors[actor].timed_inputs
        (number, edge), *others = [(n, edge) for n, edge in edges if not ports or edge.input in ports]
        up, down = graph.actors[edge.source], graph.actors[actor]
        if others or not (edge.link == "direct" or up.max_instances == down.max_instances == 1):
            raise GraphError(
                f"{stamp.step!r} judges what is late by the order of a source's records, and {actor!r} gets them "
                f"dealt out or mixed. Call with_time before that step; to work in parallel before it, split the source "
                f"with `instances`",
                actor,
            )
        actor = up.name
        numbers.append(number)
    return Route(actor, numbers)
