"""Makes the records that go to a `Reorder` carry their places, all the way from their sources.

Places travel as event times do, so each step on the way must keep times and must not need any. Records that a step
makes from one record share its place. Only their stream keeps those in order, so from there on they are dealt *by
place*. Other records are dealt *in turn*. Neither way passes over an instance that is stuck, since all that the others
made meanwhile would pile up in the `Reorder`.
"""

import copy

from msgspec.structs import replace

from iceflow.model.errors import GraphError
from iceflow.model.graph import ActorSpec, Edge
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.reordering import NEWS, Reorder
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.connectors.spooling import Replay
from iceflow.operators.connectors.take import Take
from iceflow.operators.side_inputs import WithInputs
from iceflow.runtime.actors.actor import Actor, BatchActor
from iceflow.runtime.actors.program import Fused, Place, Program, Stamp, Transform, takes_batches

_SENDS_LATER = ("on_notify", "on_first", "on_wake")  # from these, records stand for no one record


def no_order(actor: str, why: str, remedy: str = "Call with_time before that step") -> GraphError:
    return GraphError(
        f"with_time judges what is late by the order of a source's records, and they have no order after {actor!r}, "
        f"which {why}. {remedy}; or give with_time lateness=math.inf and no `max_ahead`, so that windows "
        f"close when the input ends",
        actor,
    )


class PlaceRoutes:
    """Finds the ways from the sources to each `Reorder`, and refuses those on which the order is lost for good."""

    def __init__(self, program: Program) -> None:
        self.edges: set[int] = set()  # the numbers of all edges on the ways
        self.outputs: dict[str, set[str]] = {}  # those on the ways, for each actor but the sources
        self.first_origins: dict[int, int] = {}  # for each edge that leaves a source, the number of its first origin
        self.origins = 0
        self.starts: dict[str, list[int]] = {}  # for each `Reorder`, the edges on which its records leave the sources
        self.into_lists: set[int] = set()  # the edges into steps that take lists, with one record for each place
        self.sharing_places: set[int] = set()  # the edges on which several records may have one place
        self._program, self._graph = program, program.graph
        self._steps = {(actor, step.to): step for actor, steps in program.fused.items() for step in steps}
        for name in self._graph.actors:
            if isinstance(program.actors[name], Reorder):
                for number in self._graph.edges_into(name):
                    self._follow(number, self.starts.setdefault(name, []))

    def sources_of(self, reorder: str) -> dict[int, str]:
        """Return the source of each origin that a `Reorder` gets records from, by the origin's number."""
        sources = [(self.first_origins[number], self._graph.edges[number].source) for number in self.starts[reorder]]
        return {first + n: name for first, name in sources for n in range(self._graph.actors[name].instances)}

    def _follow(self, number: int, starts: list[int]) -> str | None:
        """Go back from an edge. Return a step that may have made several of its records from one, if there is any."""
        edge = self._graph.edges[number]
        up, down = self._graph.actors[edge.source], self._graph.actors[edge.target]
        if up.loops:
            raise no_order(up.name, "is in a loop", "Call with_time, and window, before the loop")
        if edge.timed:
            raise no_order(up.name, "sends them with the times of another with_time", "Use only one with_time")
        if edge.link == "broadcast" and down.max_instances > 1:
            raise no_order(down.name, "gets a copy of each on every instance")
        if isinstance(cache := self._program.actors[up.name], Replay) and not cache.in_order:
            raise no_order(up.name, "has kept them as an earlier run dealt them out")
        self.edges.add(number)
        if not self._graph.edges_into(up.name) or isinstance(self._program.actors[up.name], Take):
            if number in starts:
                raise no_order(down.name, "sends them on two ways that are merged again")
            starts.append(number)
            if number not in self.first_origins:
                self.first_origins[number], self.origins = self.origins, self.origins + up.instances
            return None
        multiplier = self._follow_output(up.name, edge.output, starts)
        if multiplier is not None:
            made = f"the records that {multiplier!r} makes of one record"
            if edge.link == "keyed_partition" and down.max_instances > 1:
                raise no_order(down.name, f"deals out {made} by key", "Give that step instances=1")
            if down.max_instances > down.instances:
                raise no_order(down.name, f"may part {made} in a rescale", "Give that step a fixed number of instances")
            self.sharing_places.add(number)
        return multiplier

    def _follow_output(self, name: str, port: str, starts: list[int]) -> str | None:
        self.outputs.setdefault(name, set()).add(port)
        if (step := self._steps.get((name, port))) is not None:
            if isinstance(step, Stamp) or not isinstance(step, Transform):
                raise no_order(step.step, "is another with_time", "Use only one with_time")
            multiplier = self._follow_output(name, step.source, starts)
            return step.step if step.role == "expand" else multiplier
        actor = self._program.actors[name]
        if port not in actor.outputs or (isinstance(actor, Operator) and port in actor.side_outputs):
            raise no_order(name, "has set them aside")
        if isinstance(actor, Reorder):
            raise no_order(name, "leads to another with_time", "Use only one with_time")
        if why := _why_places_are_lost(actor):
            raise no_order(name, why)
        ports = actor.timed_inputs or actor.inputs
        edges = [number for number, edge in self._graph.edges_into(name).items() if edge.input in ports]
        multipliers = {number: self._follow(number, starts) for number in edges}
        takes_lists = self._takes_lists(name)
        self.into_lists.update(number for number in edges if takes_lists and multipliers[number] is None)
        expands = takes_lists or not isinstance(actor, Operator) or actor.expands
        return name if expands else next(filter(None, multipliers.values()), None)

    def _takes_lists(self, name: str) -> bool:
        actor, steps = self._program.actors[name], self._program.fused.get(name, ())
        is_batch_step = isinstance(actor, WithInputs) and actor.takes_batches
        return is_batch_step or not isinstance(actor, BatchActor) or any(map(takes_batches, steps))


def _why_places_are_lost(actor: Actor) -> str | None:
    if actor.use_of_event_time() != "none":
        return "has timers"
    if actor.timed_inputs == () or (isinstance(actor, Operator) and actor.per_tag_step):
        return "gives results that stand for a whole tag"
    overridden = (name for name in _SENDS_LATER if getattr(type(actor), name) is not getattr(Actor, name))
    if not isinstance(actor, Operator) and (callback := next(overridden, None)):
        return f"may send from {callback}"
    return None


def with_places(program: Program) -> Program:
    """Return the program with a `Place` step on each edge that leaves a source for a `Reorder`, and the ways marked."""
    if not any(isinstance(actor, Reorder) for actor in program.actors.values()):
        return program
    routes, graph = PlaceRoutes(program), program.graph
    specs, actors = dict(graph.actors), dict(program.actors)
    fused = {name: list(program.fused.get(name, ())) for name in specs}
    timed = {name: {*program.timed.get(name, ()), *routes.outputs.get(name, ())} for name in specs}
    edges = list(graph.edges)

    for number in routes.edges:
        is_by_place = number in routes.sharing_places and edges[number].link == "partition"
        edges[number] = replace(edges[number], timed=True, deals="by place" if is_by_place else "in turn")
    for number in routes.into_lists:
        edges[number] = replace(edges[number], joins_places=routes.origins)
    for number in routes.first_origins:
        place = _place_step(program, routes, number)
        fused[place.step].append(place)
        timed[place.step].update((place.to, *place.side_outputs))
        specs[place.step] = _with_outputs_of(place, specs[place.step])
        edges[number] = replace(edges[number], output=place.to)
        readers = [name for name, starts in routes.starts.items() if number in starts and place.news]
        edges += [Edge(place.step, f"{place.news}", name, NEWS, "partition", timed=True) for name in readers]
    for name in routes.starts:
        actors[name] = reorder = copy.copy(actors[name])
        assert isinstance(reorder, Reorder)
        reorder.origins, reorder.has_places = routes.origins, True
        specs[name] = replace(specs[name], inputs=tuple(dict.fromkeys(e.input for e in edges if e.target == name)))
    for name in {edges[number].target for number in routes.sharing_places} - routes.starts.keys():
        specs[name] = replace(specs[name], fixed="with_time needs the records made of one record to stay together")
    steps_of: dict[str, tuple[Fused, ...]] = {name: tuple(steps) for name, steps in fused.items() if steps}
    graph = replace(graph, actors=specs, edges=tuple(edges))
    return replace(program, graph=graph, actors=actors, fused=steps_of, timed=timed)


def _place_step(program: Program, routes: PlaceRoutes, number: int) -> Place:
    edge = program.graph.edges[number]
    source, to = program.actors[edge.source], f"places-{number}"
    has_splits = isinstance(source, SourceActor) and source.announces_splits
    stamps = (step for steps in program.fused.values() for step in steps if isinstance(step, Stamp))
    tells_silence = any(stamp.idle is not None and not stamp.in_source for stamp in stamps)
    return Place(
        edge.source,
        edge.output,
        to,
        lambda batch: batch,
        batch=None,
        per_record=True,
        takes_columns=True,
        role="key" if edge.link == "keyed_partition" else "route",
        news=f"{to} news" if routes.origins > 1 or has_splits or tells_silence else None,
        tells_silence=tells_silence,
        has_splits=has_splits,
        first_origin=routes.first_origins[number],
        origins=routes.origins,
    )


def _with_outputs_of(step: Transform, spec: ActorSpec) -> ActorSpec:
    """The records are the same as those that the step reads, so they are just as public."""
    is_open = spec.unencrypted is not None and step.source in spec.unencrypted
    unencrypted = (*(spec.unencrypted or ()), step.to) if is_open else spec.unencrypted
    return replace(spec, outputs=(*spec.outputs, step.to, *step.side_outputs), unencrypted=unencrypted)
