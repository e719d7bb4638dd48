"""Marks the outputs and edges that must carry event times and watermarks.

Those are the ones on a path from a `with_time` to an actor that uses watermarks, such as a window. Everywhere else
records travel without times, at no cost.
"""

from msgspec.structs import replace

from iceflow.model.errors import GraphError
from iceflow.operators.basic import Operator
from iceflow.operators.side_inputs import WithInputs
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Fused, Program, Stamp, takes_batches


def with_event_time(program: Program) -> Program:
    """Return the program with its timed outputs and edges marked. Refuse one where a time is missing or ambiguous."""
    if any(isinstance(step, Stamp) for steps in program.fused.values() for step in steps):
        # This loads the window actors, and other flows start sooner without them.
        from iceflow.compile.passes.lateness import with_late_policies

        program = with_late_policies(program)
    graph = program.graph
    users = [name for name in graph.actors if _needs_time(program.actors[name])]
    if not users:
        return program
    paths = _TimedPaths(program)
    for name in users:
        for number, edge in graph.edges_into(name).items():
            if (untimed := paths.untimed_actor(edge.source, edge.output)) is not None:
                raise GraphError(_why_missing(program, name, untimed), name)
            paths.mark(number)
    edges = tuple(replace(edge, timed=number in paths.edges) for number, edge in enumerate(graph.edges))
    return replace(program, graph=replace(graph, edges=edges), timed=paths.outputs)


def _needs_time(actor: Actor) -> bool:
    return type(actor).on_watermark is not Actor.on_watermark


class _TimedPaths:
    """Knows which outputs of a program can have event times, and collects those that must."""

    def __init__(self, program: Program) -> None:
        self.edges: set[int] = set()  # the numbers of the marked edges
        self.outputs: dict[str, set[str]] = {}  # each actor's marked outputs
        self._graph, self._actors = program.graph, program.actors
        self._steps = {(actor, step.to): step for actor, steps in program.fused.items() for step in steps}
        self._untimed: dict[str, str | None] = {}  # `untimed_actor` for each actor's own results
        self._timed_edges: dict[str, list[int]] = {}  # the edges that can bring each actor event times
        for name in self._graph.actors:
            self._untimed[name] = self._examine_inputs(name)

    def untimed_actor(self, actor: str, port: str) -> str | None:
        """Return None if an output's records have times, and otherwise the actor upstream that sends them without."""
        if (own_port := self._unstamped_source(actor, port)) is None:
            return None
        code = self._actors[actor]
        is_result = own_port in code.outputs and not (isinstance(code, Operator) and own_port in code.side_outputs)
        return self._untimed.get(actor, actor) if is_result else actor

    def mark(self, number: int) -> None:
        """Mark an edge, and everything between it and the `with_time` steps before it."""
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
                    todo += self._timed_edges[actor]
                    if isinstance(code := self._actors[actor], WithInputs) and code.takes_batches:
                        self._check_map_batch(actor, actor, port)
                    break
                port = step.source
                if takes_batches(step):
                    self._check_map_batch(step.step, actor, port)

    def _unstamped_source(self, actor: str, port: str) -> str | None:
        """Follow fused steps back to the actor's own output, and return that. Return None at a `with_time`."""
        while (step := self._steps.get((actor, port))) is not None:
            if isinstance(step, Stamp):
                return None
            port = step.source
        return port

    def _check_map_batch(self, step: str, actor: str, port: str) -> None:
        """A `map_batch` keeps times only if a whole batch has one time, as the results of a window do."""
        if self._has_time_per_record(actor, port):
            raise GraphError(
                f"{step!r} is a map_batch between with_time and a window, and nothing says which record's time each "
                f"of its results has. Call with_time after map_batch, or give map_batch size=1",
                actor,
            )

    def _has_time_per_record(self, actor: str, port: str) -> bool:
        if self._unstamped_source(actor, port) is None:
            return True
        edges = () if _needs_time(self._actors[actor]) else [self._graph.edges[n] for n in self._timed_edges[actor]]
        return any(self._has_time_per_record(edge.source, edge.output) for edge in edges)

    def _examine_inputs(self, name: str) -> str | None:
        """Fill in `_timed_edges[name]`, and return `untimed_actor` for the actor's results.

        An input has times if all its edges do, and the results have times if any input does. Loops carry none.
        """
        actor, edges = self._actors[name], self._graph.edges_into(name)
        self._timed_edges[name], culprit = [], name
        if self._graph.actors[name].loops:
            return name
        for port in actor.inputs if actor.timed_inputs is None else actor.timed_inputs:
            untimed = {
                n: self.untimed_actor(edge.source, edge.output) for n, edge in edges.items() if edge.input == port
            }
            culprit = next(filter(None, untimed.values()), culprit)
            if not any(untimed.values()):
                self._timed_edges[name] += untimed
        return None if self._timed_edges[name] else culprit


def _why_missing(program: Program, name: str, untimed: str) -> str:
    if program.graph.actors[untimed].loops:
        why = f"they lose it in the loop of {untimed!r}; window them before the loop"
    elif program.actors[untimed].timed_inputs == ():
        why = f"the results of {untimed!r} stand for a whole tag, and have none; window the records before that step"
    else:
        why = f"those from {untimed!r} have none; add with_time(...) between the two"
    return f"{name!r} needs records with an event time, and {why}"
