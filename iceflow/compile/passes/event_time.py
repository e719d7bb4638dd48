"""Marks the outputs and edges that must carry event times and watermarks.

Those are the ones on a path from a `with_time` to an actor that uses watermarks, such as a window. Everywhere else
records travel without times, at no cost.
"""

from msgspec.structs import replace

from iceflow.compile.passes.cycles import reachable, successors
from iceflow.compile.passes.epochs import passes_epochs
from iceflow.compile.passes.lateness import with_late_policies
from iceflow.model.errors import GraphError
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.joins.interval import IntervalJoin
from iceflow.operators.joins.unlimited import UnlimitedJoin
from iceflow.operators.side_inputs import WithInputs
from iceflow.runtime.actors.program import Fused, Program, Stamp, takes_batches


def with_event_time(program: Program) -> Program:
    """Return the program with its timed outputs and edges marked. Refuse one where a time is missing or ambiguous."""
    if any(isinstance(step, Stamp) for steps in program.fused.values() for step in steps):
        program = with_late_policies(program)
    graph = program.graph
    uses = {name: use for name in graph.actors if (use := program.actors[name].use_of_event_time()) != "none"}
    if not uses:
        return program
    paths, specs = _TimedPaths(program), dict(graph.actors)
    for name, use in uses.items():
        for port in program.actors[name].timed_inputs or program.actors[name].inputs:
            edges = {number: edge for number, edge in graph.edges_into(name).items() if edge.input == port}
            untimed = [actor for edge in edges.values() if (actor := paths.untimed_actor(edge.source, edge.output))]
            if use == "optional" and (specs[name].loops or len(untimed) == len(edges)):
                continue
            if untimed:
                raise GraphError(_why_missing(program, name, untimed[0]), name)
            for number in edges:
                paths.mark(number)
        specs[name] = replace(specs[name], has_live_epochs=has_live_epochs(program, name))
    marked = tuple(replace(edge, timed=number in paths.edges) for number, edge in enumerate(graph.edges))
    return replace(program, graph=replace(graph, actors=specs, edges=marked), timed=paths.outputs)


def has_live_epochs(program: Program, name: str) -> bool:
    """Whether the epochs of a source before this actor only say when records came. Timers must not hold those."""
    edges = (edge for edge in program.graph.edges if passes_epochs(program.actors, edge))
    before = reachable(successors((edge.target, edge.source) for edge in edges), name)
    sources = (actor for other in before if isinstance(actor := program.actors[other], SourceActor))
    return any(actor.has_live_epochs for actor in sources)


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
                    self._check_map_batch(step.step, actor, port, on_columns=step.takes_columns)

    def _unstamped_source(self, actor: str, port: str) -> str | None:
        """Follow fused steps back to the actor's own output, and return that. Return None at a `with_time`."""
        while (step := self._steps.get((actor, port))) is not None:
            if isinstance(step, Stamp):
                return None
            port = step.source
        return port

    def _check_map_batch(self, step: str, actor: str, port: str, *, on_columns: bool = False) -> None:
        """A `map_batch` keeps times only if a whole batch has one time, as the results of a window do."""
        if self._has_time_per_record(actor, port):
            kind = "map_arrow" if on_columns else "map_batch"
            remedy = "use select and filter" if on_columns else "give map_batch size=1"
            raise GraphError(
                f"{step!r} is a {kind} between with_time and a window or another step that needs event times, and "
                f"nothing says which record's time each of its results has. Call with_time after {kind}, or {remedy}",
                actor,
            )

    def _has_time_per_record(self, actor: str, port: str) -> bool:
        if self._unstamped_source(actor, port) is None:
            return True
        if isinstance(code := self._actors[actor], Operator) and code.results_share_times:
            return False
        edges = [self._graph.edges[number] for number in self._timed_edges[actor]]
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
        if culprit != name and isinstance(actor, Operator) and actor.needs_times_on_all_inputs:
            return culprit
        return None if self._timed_edges[name] else culprit


def _why_missing(program: Program, name: str, untimed: str) -> str:
    actor = program.actors[untimed]
    if program.graph.actors[untimed].loops:
        why = f"they lose it in the loop of {untimed!r}; window them before the loop"
    elif program.graph.actors[untimed].kind.startswith("CountWindows"):
        why = f"the results of the count windows {untimed!r} have no time; take time windows there instead"
    elif isinstance(actor, IntervalJoin | UnlimitedJoin) and actor.timed_inputs == ():
        why = (
            f"the results of {untimed!r} have none, since it sends unmatched values only when its input ends; give "
            f'it a finite `within`, or how="inner"'
        )
    elif actor.timed_inputs == ():
        why = f"the results of {untimed!r} stand for a whole tag, and have none; window the records before that step"
    else:
        why = f"those from {untimed!r} have none; add with_time(...) between the two"
    return f"{name!r} needs records with an event time, and {why}"
