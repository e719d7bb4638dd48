"""`Wiring`: the graph of a flow while it is being built, and its compilation into a `Program`.

The graph has actors, edges between their ports, and fused steps. A fused step runs inside an actor: it reads one of the
actor's outputs and adds another, which edges and further fused steps can read like any output.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from iceflow.compile.overwriting import refuse_overwriting
from iceflow.compile.passes.cycles import reachable, resolve_loops, successors
from iceflow.compile.passes.epochs import check_epochs, passes_epochs, with_lasting_inputs
from iceflow.compile.passes.event_time import with_event_time
from iceflow.compile.passes.expiry import with_expiring_edges
from iceflow.compile.passes.fixed_counts import with_fixed_counts
from iceflow.compile.passes.places import with_places
from iceflow.compile.passes.shedding import with_shedding_limits
from iceflow.compile.passes.tables import with_tables
from iceflow.compile.traits import with_state_traits
from iceflow.model.errors import GraphError, nearest
from iceflow.model.graph import LINKS, ActorSpec, Edge, Graph, Link, StateTraits
from iceflow.model.labels import Labels, all_of
from iceflow.model.options import (
    StepOptions,
    check_actor_name,
    check_options,
    parse_buffer_bytes,
    parse_buffer_seconds,
    parse_instances,
    parse_max_age,
    parse_replicas,
    parse_requires,
    parse_retain,
)
from iceflow.model.secrets.patterns import is_distinctive
from iceflow.model.secrets.redaction import known_secrets, without_secrets
from iceflow.model.tags import Value
from iceflow.operators.basic import Operator
from iceflow.operators.calls import fact
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.actor import Actor, BatchActor
from iceflow.runtime.actors.program import ERRORS, Fused, Program, Stamp
from iceflow.runtime.flow_control.stream_limit import why_too_wide

_BuiltIn = Operator | SourceActor | SinkActor  # the actors that IceFlow implements; users cannot subclass these


class Port(NamedTuple):
    """An input or an output of an actor."""

    actor: str
    name: str


@dataclass(eq=False)
class Wiring:
    """Actors, fused steps and edges. Each addition is checked at once, so an error points at the user's own line."""

    # The graph is a worker program's, and runs inside its workers. It has no streams of its own and is never rescaled.
    # A name may be given again, as in a loop, and then means the new actor.
    nested: bool = False
    specs: dict[str, ActorSpec] = field(default_factory=dict)  # `program` adds the fused steps' outputs to these
    actors: dict[str, Actor] = field(default_factory=dict)
    named: dict[str, str] = field(default_factory=dict)  # the actor that each name given by the user stands for
    # Each fused step, by its main output, with the text that it adds to its actor's kind.
    _fused: dict[Port, tuple[Fused, str]] = field(default_factory=dict)
    _edges: list[Edge] = field(default_factory=list)
    _last_number: int = 0

    def copy(self) -> "Wiring":
        """Return a graph that can be changed independently. The actors themselves are shared."""
        tables = (self.specs.copy(), self.actors.copy(), self.named.copy(), self._fused.copy(), self._edges.copy())
        return Wiring(self.nested, *tables, self._last_number)

    def number(self) -> int:
        """Draw from the one counter that numbers unnamed steps, their outputs, and loops."""
        self._last_number += 1
        return self._last_number

    def fresh_name(self, prefix: str) -> str:
        """Make up a name such as `map-3`."""
        while (name := f"{prefix}-{self.number()}") in self.named:
            pass
        return name

    def add(
        self,
        actor: Actor,
        name_prefix: str,
        options: StepOptions,
        *,
        like: str | None = None,
        follows: str | None = None,
        loops: tuple[int, ...] = (),
    ) -> str:
        """Add an actor and return its name. By default it has one instance, or as many as the actor `like`.

        Unless `options` give it a name, it gets one like `map-3` from `name_prefix`, and its instances are placed
        beside those of the actor `follows`. Stored state knows the actor by that name.
        """
        given = options.get("name")
        name = self.fresh_name(name_prefix) if given is None else check_actor_name(given)
        check_options(name, options)
        if self.nested and name in self.named:
            name = self.fresh_name(name)
        if name in self.specs:
            is_given = self.specs[name].named
            remedy = "give one another name" if is_given else "that is made up for the earlier one, so name that one"
            raise GraphError(f"two steps are called {name!r}; {remedy}", name)
        if not isinstance(actor, Actor):
            what = f"the class {actor.__name__} itself" if isinstance(actor, type) else f"a {type(actor).__name__}"
            raise GraphError(f"{name!r} must be an object of an ice.Actor subclass, not {what}", name)
        least = most = 1
        if options.get("instances") is not None:
            least, most = parse_instances(name, options["instances"])
        elif like is not None:
            least, most = self.specs[like].instances, self.specs[like].max_instances
        on_error = options.get("on_error") or "fail"
        if on_error != "fail" and isinstance(actor, Operator) and not actor.supports_on_error:
            raise GraphError(
                f"{name!r} works on several records at once, so it cannot tell which is bad; give `on_error` to a "
                f"map or filter before it that checks them",
                name,
            )
        if isinstance(actor, Operator):
            inputs, outputs = actor.inputs, actor.outputs
            kind, results = actor.describe(), tuple([port for port in outputs if port not in actor.side_outputs])
        else:
            outputs, inputs = _ports(name, "outputs", actor.outputs), _ports(name, "inputs", actor.inputs)
            kind, results = without_secrets("", actor.describe()), outputs
        if options.get("index") and not results:
            raise GraphError(f"{name!r} has no output to find by name; give `index` to the step that feeds it", name)
        if self.nested and options.get("replicas") is not None:
            raise GraphError(
                f"{name!r} cannot have its own `replicas` in a worker program, since its state is part of its "
                f"worker's; give the option to @ice.program",
                name,
            )
        self.specs[name] = ActorSpec(
            name,
            kind,
            inputs=inputs,
            outputs=(*outputs, ERRORS) if on_error == "divert" and ERRORS not in outputs else outputs,
            observable=results,
            unencrypted={True: results, False: (), None: None}[options.get("public")],
            instances=least,
            max_instances=most,
            loops=loops,
            retain=parse_retain(name, options.get("retain")),
            buffer_bytes=parse_buffer_bytes(name, options.get("buffer_bytes")),
            buffer_seconds=parse_buffer_seconds(name, options.get("buffer_seconds")),
            prefetch=options.get("prefetch") is not False,
            max_age=parse_max_age(name, options.get("max_age")),
            index=bool(options.get("index")),
            requires=parse_requires(name, options.get("requires")),
            replicas=parse_replicas(name, options.get("replicas")),
            on_error=on_error,
            fixed="it is part of a worker program" if self.nested else None,
            follows=follows if given is None else None,
            built_in=isinstance(actor, _BuiltIn),
            stored_options=_stored_options(actor),
            named=name == given,
        )
        self.actors[name] = actor
        if given is not None:
            self.named[given] = name
        return name

    def require(self, actor: str, labels: Labels) -> None:
        """Add to the labels that an actor requires, because it runs a function of another step."""
        if labels:
            self.specs[actor] = replace(self.specs[actor], requires=all_of(self.specs[actor].requires, labels))

    def inherit_replicas(self, actor: str, replicas: int | None) -> None:
        """Give an actor the `replicas` of a step that it is a part of, unless it has its own."""
        if self.specs[actor].replicas is None:
            self.specs[actor] = replace(self.specs[actor], replicas=replicas)

    def mark_as_helper(self, actor: str) -> None:
        """Note that the actor is a part of a later step, so that no user can give it a name."""
        self.specs[actor] = replace(self.specs[actor], traits=StateTraits(is_helper=True))

    def set_start(self, source: str, start: object) -> None:
        """Say when a source first reads: "now", or when the rest of the flow is "ready"."""
        if start not in ("now", "ready"):
            raise GraphError(f'`start` of {source!r} is "now" or "ready", not {start!r}', source)
        if start == "ready" and self.nested:
            raise GraphError(
                f'source {source!r} cannot have start="ready" in a worker program, whose steps start anew for each '
                f"action; load what takes long in `main`, before the action",
                source,
            )
        if start == "ready":
            self.specs[source] = replace(self.specs[source], starts_when_ready=True)

    def errors_of(self, actor: str) -> tuple[Port, ...]:
        """Return the output for the records that `actor` diverts, if it has one."""
        return (Port(actor, ERRORS),) if self.specs[actor].on_error == "divert" else ()

    def upstream(self, ports: Iterable[Port], actors: Collection[str] = ()) -> "Wiring":
        """Return a copy with only the actors and steps that `ports` and `actors` depend on."""
        before = self.copy()
        before.keep(actors, ports)
        return before

    def origins(self, ports: Iterable[Port]) -> dict[str, Actor]:
        """Return the actors that `ports` depend on, but for those behind a `take` or a lookup's table."""
        before = successors((e.target, e.source) for e in self._edges if passes_epochs(self.actors, e))
        return {name: self.actors[name] for port in ports for name in (port.actor, *reachable(before, port.actor))}

    @property
    def has_stamps(self) -> bool:
        """Whether the graph contains a `with_time`."""
        return any(isinstance(step, Stamp) for step, _ in self._fused.values())

    def substitute(self, name: str, actor: Actor) -> None:
        """Put `actor`, which has no inputs, in the place of the actor `name`. The outgoing edges stay."""
        self.actors[name] = actor
        self.specs[name] = replace(self.specs[name], kind=actor.describe(), inputs=(), follows=None)
        self._edges = [edge for edge in self._edges if edge.target != name]

    def fuse(self, actor: str, step: Fused, kind: str, *, main: bool = False) -> Port:
        """Run `step` inside `actor`, and return the step's output.

        A `main` step is the one for which the actor exists. Its output replaces the actor's own as the one that
        `find`, observers and `retain` use, and its kind becomes the actor's.
        """
        if main:
            spec, ports = self.specs[actor], (step.to,)
            self.specs[actor] = replace(spec, kind=kind, observable=ports, unencrypted=spec.unencrypted and ports)
        output = Port(actor, step.to)
        self._fused[output] = (step, "" if main else f" | {kind}")
        return output

    def find(self, text: str, side: str) -> Port:
        """Return the port that a user wrote as "actor.port", or as "actor". `side` is "input" or "output"."""
        if not isinstance(text, str):
            raise GraphError(f"an {side} is named by text, as in 'actor' or 'actor.port', not by {text!r}")
        actor, port = text, None
        if text not in self.specs and text not in self.named and "." in text:
            actor, port = text.rsplit(".", 1)
        actor = self.named.get(actor, actor)
        if actor not in self.specs:
            raise GraphError(f"there is no actor {actor!r}; {nearest(actor, self.specs)}")
        ports = self.specs[actor].inputs if side == "input" else self.specs[actor].observable
        if side == "output" and port is not None and self._is_side_output(Port(actor, port)):
            return Port(actor, port)
        if not ports:
            raise GraphError(f"actor {actor!r} has no {side}")
        if port is None and len(ports) > 1:
            raise GraphError(f"actor {actor!r} has the {side}s {', '.join(ports)}; name one, as in {actor}.{ports[0]}")
        if port is not None and port not in ports:
            raise GraphError(f"actor {actor!r} has no {side} {port!r}; {nearest(port, ports)}")
        return Port(actor, ports[0] if port is None else port)

    def _is_side_output(self, port: Port) -> bool:
        actor = self.actors[port.actor]
        own = isinstance(actor, Operator) and port.name in actor.side_outputs
        return own or port in self.errors_of(port.actor) or port in self._side_outputs()

    def _side_outputs(self) -> dict[Port, Port]:
        """Map each side output of a fused step, such as its late records, to that step's main output."""
        return {Port(main.actor, side): main for main, (step, _) in self._fused.items() for side in step.side_outputs}

    def are_paired(self, source: str, target: str) -> bool:
        """Whether two actors have the same, fixed number of instances, which a direct link needs."""
        up, down = self.specs[source], self.specs[target]
        return up.instances == up.max_instances == down.instances == down.max_instances

    def edges_into(self, actor: str) -> list[Edge]:
        return [edge for edge in self._edges if edge.target == actor]

    def has_feedback_in(self, loops: tuple[int, ...]) -> bool:
        return any(edge.feedback and self.specs[edge.target].loops == loops for edge in self._edges)

    def connect(self, source: Port, target: Port, link: Link | None, *, feedback: bool = False) -> None:
        """Add an edge. Without `link` it is direct if the actors are paired, and otherwise a partition."""
        up, down = source.actor, target.actor
        paired = self.are_paired(up, down)
        if link is not None and link not in LINKS:
            raise GraphError(f"there is no link {link!r}; {nearest(str(link), LINKS)}", down)
        if link == "direct" and not paired:
            raise GraphError(
                f"a direct link needs equal, fixed instance counts, and {up!r} and {down!r} do not have "
                f"them; change one, or use a partition link",
                down,
            )
        default: Link = "direct" if paired else "partition"
        edges = [*self._edges, Edge(*source, *target, link or default, bool(feedback), chosen=link is not None)]
        if not feedback and any(edge.source == down for edge in edges):
            resolve_loops(self.specs, [edge for edge in edges if not edge.feedback])  # refuses any cycle
        check_epochs(self.actors, edges)
        self._edges = edges

    def keep(self, actors: Collection[str], ports: Iterable[Port] = ()) -> None:
        """Remove every actor and fused step that neither `actors` nor `ports` depend on."""
        feeding: dict[str, list[tuple[str, str]]] = {}
        for edge in self._edges:
            feeding.setdefault(edge.target, []).append((edge.source, edge.output))
        needed_actors: set[str] = set()
        needed_ports: set[tuple[str, str]] = set()
        # In this search, a port with an empty name stands for the actor itself.
        todo: list[tuple[str, str]] = [*ports, *[(actor, "") for actor in actors]]
        fused: Mapping[Any, tuple[Fused, str]] = self._fused  # plain pairs find a `Port` too, and are quicker to make
        for port in todo:
            if port in needed_ports:
                continue
            needed_ports.add(port)
            actor, name = port
            if port in fused:
                todo.append((actor, fused[port][0].source))
            elif name and name not in self.specs[actor].outputs:
                todo.append(self._side_outputs()[Port(actor, name)])
            elif actor not in needed_actors:
                needed_actors.add(actor)
                todo += feeding.get(actor, ())
                todo += [(actor, name) for name in self.specs[actor].observable]
        self.specs = {name: spec for name, spec in self.specs.items() if name in needed_actors}
        self.actors = {name: self.actors[name] for name in self.specs}
        self._fused = {port: step for port, step in self._fused.items() if port in needed_ports}
        self._edges = [edge for edge in self._edges if edge.target in needed_actors]

    def program(self, name: str, dimensions: Mapping[str, Value], params: Mapping[str, str]) -> Program:
        """Check the finished graph, and run the passes over it."""
        if not self.specs:
            raise GraphError(f"flow {name!r} is empty; start it with flow.source(...)")
        fed = {(edge.target, edge.input) for edge in self._edges}
        for spec in self.specs.values():
            actor = self.actors[spec.name]
            receives = isinstance(actor, BatchActor) or type(actor).on_recv is not Actor.on_recv
            for port in spec.inputs:
                if receives and (spec.name, port) not in fed:
                    raise GraphError(f"nothing is connected to the input {port!r} of {spec.name!r}", spec.name)
                if not receives and (spec.name, port) in fed:
                    raise GraphError(f"{spec.name!r} has an input, but {spec.kind} defines no on_recv", spec.name)
        specs = dict(self.specs)
        steps_of: dict[str, tuple[Fused, ...]] = {}
        for (owner, _), (step, words) in self._fused.items():
            spec, steps_of[owner] = specs[owner], (*steps_of.get(owner, ()), step)
            specs[owner] = replace(spec, kind=spec.kind + words, outputs=(*spec.outputs, step.to, *step.side_outputs))
        graph = Graph(name, *resolve_loops(specs, self._edges), dimensions, params)
        if not self.nested and (too_wide := why_too_wide(graph)):
            raise GraphError(too_wide[1], too_wide[0])
        program = with_event_time(with_tables(with_lasting_inputs(Program(graph, dict(self.actors), steps_of))))
        program = with_expiring_edges(with_places(program), nested=self.nested)
        refuse_overwriting(program.actors)
        return program if self.nested else with_state_traits(with_shedding_limits(with_fixed_counts(program)))


def _stored_options(actor: Actor) -> dict[str, str]:
    """Return the actor's stored options as text. Secrets are masked by value too, since an option can have any name."""
    if not (options := actor.stored_options()):
        return {}
    secrets = list(filter(is_distinctive, known_secrets()))
    return {name: without_secrets(name, repr(fact(value)), secrets) for name, value in options.items()}


def _ports(actor: str, side: str, ports: object) -> tuple[str, ...]:
    if not isinstance(ports, tuple | list) or not all(isinstance(p, str) and p and "." not in p for p in ports):
        raise GraphError(
            f'`{side}` of {actor!r} must be a tuple of names without dots, such as ("a",): {ports!r}', actor
        )
    if len(set(ports)) < len(ports):
        raise GraphError(f"`{side}` of {actor!r} names a port twice: {ports!r}", actor)
    return tuple(ports)
