"""The graph of a flow while it is being built."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from iceflow.compile.epochs import check_epochs, with_lasting_inputs
from iceflow.compile.event_time import with_event_time
from iceflow.compile.fixed_counts import with_fixed_counts
from iceflow.compile.loops import resolve_loops
from iceflow.model.errors import GraphError, nearest
from iceflow.model.graph import LINKS, ActorSpec, Edge, Graph, Link
from iceflow.model.options import (
    StepOptions,
    check_actor_name,
    check_options,
    parse_buffer_bytes,
    parse_buffer_seconds,
    parse_instances,
    parse_retain,
)
from iceflow.model.secrets.facts import without_secrets
from iceflow.model.secrets.patterns import is_distinctive
from iceflow.model.secrets.redaction import known_secrets
from iceflow.model.tags import Value
from iceflow.operators.basic import Operator
from iceflow.operators.calls import fact
from iceflow.runtime.actors.actor import Actor, BatchActor
from iceflow.runtime.actors.program import ERRORS, Fused, Program, Stamp
from iceflow.runtime.flow_control.stream_limit import why_too_wide


class Port(NamedTuple):
    actor: str
    name: str


class Wiring:
    """Actors, fused steps and edges. Each addition is checked at once, and refused if it could never run.

    With `reuse_names`, a name may be given again, as in a worker program's loop, and then means the later actor.
    """

    def __init__(self, *, reuse_names: bool = False) -> None:
        self.open_loops: tuple[int, ...] = ()  # those whose bodies are being built just now
        self.specs: dict[str, ActorSpec] = {}  # without the fused steps
        self.actors: dict[str, Actor] = {}
        self.named: dict[str, str] = {}  # the actor that each given name means
        self._fused: dict[Port, tuple[Fused, str]] = {}  # each step, and its kind, by its output
        self._edges: list[Edge] = []
        self._numbers = 0
        self._reuse_names = reuse_names

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.specs, twin.actors, twin.named = dict(self.specs), dict(self.actors), dict(self.named)
        twin._fused, twin._edges = dict(self._fused), list(self._edges)
        return twin

    def number(self) -> int:
        self._numbers += 1
        return self._numbers

    def fresh_name(self, kind: str) -> str:
        while (name := f"{kind}-{self.number()}") in self.named:
            pass
        return name

    def add(
        self,
        actor: Actor,
        kind: str,
        options: StepOptions,
        *,
        like: str | None = None,
        follows: str | None = None,
        loops: tuple[int, ...] = (),
    ) -> str:
        """Add an actor and return its name. By default it has one instance, or as many as the actor `like`."""
        given = options.get("name")
        name = self.fresh_name(kind) if given is None else check_actor_name(given)
        check_options(name, options)
        if self._reuse_names and name in self.named:
            name = self.fresh_name(name)
        if name in self.specs:
            raise GraphError(f"two steps are called {name!r}; give one another name", name)
        if not isinstance(actor, Actor):
            what = f"the class {actor.__name__} itself" if isinstance(actor, type) else f"a {type(actor).__name__}"
            raise GraphError(f"{name!r} must be an object of an ice.Actor subclass, not {what}", name)
        least = most = 1
        if options.get("instances") is not None:
            least, most = parse_instances(name, options["instances"])
        elif like is not None:
            least, most = self.specs[like].instances, self.specs[like].max_instances
        outputs = _ports(name, "outputs", actor.outputs)
        on_error = options.get("on_error") or "fail"
        if on_error != "fail" and isinstance(actor, Operator) and not actor.rejects:
            raise GraphError(
                f"{name!r} works on several records at once, so it cannot tell which is bad; give `on_error` to a "
                f"map or filter before it that checks them",
                name,
            )
        results = tuple(port for port in outputs if not (isinstance(actor, Operator) and port in actor.sides))
        self.specs[name] = ActorSpec(
            name,
            without_secrets("", actor.describe()),
            inputs=_ports(name, "inputs", actor.inputs),
            outputs=(*outputs, ERRORS) if on_error == "divert" and ERRORS not in outputs else outputs,
            public=results,
            unencrypted={True: results, False: (), None: None}[options.get("public")],
            instances=least,
            max_instances=most,
            loops=loops,
            retain=parse_retain(name, options.get("retain")),
            buffer_bytes=parse_buffer_bytes(name, options.get("buffer_bytes")),
            buffer_seconds=parse_buffer_seconds(name, options.get("buffer_seconds")),
            prefetch=options.get("prefetch") is not False,
            on_error=on_error,
            follows=follows if given is None else None,
            built_in=type(actor).__module__.startswith(("iceflow.api.", "iceflow.operators.", "iceflow.programs.")),
            stored_options=_stored_options(actor),
            named=name == given,
        )
        self.actors[name] = actor
        if given is not None:
            self.named[given] = name
        return name

    def errors_of(self, actor: str) -> tuple[Port, ...]:
        return (Port(actor, ERRORS),) if self.specs[actor].on_error == "divert" else ()

    def upstream(self, ports: Iterable[Port]) -> Self:
        before = self.copy()
        before.keep((), ports)
        return before

    @property
    def has_stamps(self) -> bool:
        return any(isinstance(step, Stamp) for step, _ in self._fused.values())

    def substitute(self, name: str, actor: Actor) -> None:
        """Have an actor without inputs send what the one called `name` did."""
        self.actors[name] = actor
        self.specs[name] = replace(self.specs[name], kind=actor.describe(), inputs=(), follows=None)
        self._edges = [edge for edge in self._edges if edge.target != name]

    def fuse(self, actor: str, step: Fused, kind: str, *, public: bool = False) -> Port:
        """Run `step` inside `actor`. If it is `public`, its result is what the actor's name stands for."""
        if public:
            spec = self.specs[actor]
            self.specs[actor] = replace(spec, kind=kind, public=(step.to,), unencrypted=spec.unencrypted and (step.to,))
        self._fused[Port(actor, step.to)] = (step, "" if public else f" | {kind}")
        return Port(actor, step.to)

    def find(self, text: str, side: str) -> Port:
        """The port that `actor.port`, or `actor` if it has only one, means. `side` is "input" or "output"."""
        if not isinstance(text, str):
            raise GraphError(f"an {side} is named by text, as in 'actor' or 'actor.port', not by {text!r}")
        actor, port = text, None
        if text not in self.specs and text not in self.named and "." in text:
            actor, port = text.rsplit(".", 1)
        actor = self.named.get(actor, actor)
        if actor not in self.specs:
            raise GraphError(f"there is no actor {actor!r}; {nearest(actor, self.specs)}")
        ports = self.specs[actor].inputs if side == "input" else self.specs[actor].public
        if side == "output" and port is not None and self._is_side(Port(actor, port)):
            return Port(actor, port)
        if not ports:
            raise GraphError(f"actor {actor!r} has no {side}")
        if port is None and len(ports) > 1:
            raise GraphError(f"actor {actor!r} has the {side}s {', '.join(ports)}; name one, as in {actor}.{ports[0]}")
        if port is not None and port not in ports:
            raise GraphError(f"actor {actor!r} has no {side} {port!r}; {nearest(port, ports)}")
        return Port(actor, ports[0] if port is None else port)

    def _is_side(self, port: Port) -> bool:
        actor = self.actors[port.actor]
        own = isinstance(actor, Operator) and port.name in actor.sides
        return own or port in self.errors_of(port.actor) or port in self._sides()

    def _sides(self) -> dict[Port, Port]:
        """For what a fused step sets aside, the step's main output."""
        return {Port(main.actor, side): main for main, (step, _) in self._fused.items() for side in step.sides}

    def are_paired(self, source: str, target: str) -> bool:
        """Whether a direct link can join them."""
        up, down = self.specs[source], self.specs[target]
        return up.instances == up.max_instances == down.instances == down.max_instances

    def has_feedback_in(self, loops: tuple[int, ...]) -> bool:
        return any(edge.feedback and self.specs[edge.target].loops == loops for edge in self._edges)

    def connect(self, source: Port, target: Port, link: Link | None, *, feedback: bool = False) -> None:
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
        edges = [*self._edges, Edge(*source, *target, link or default, feedback, chosen=link is not None)]
        if not feedback and any(edge.source == down for edge in edges):
            resolve_loops(self.specs, [edge for edge in edges if not edge.feedback])  # refuses a bare cycle
        check_epochs(self.actors, edges)
        self._edges = edges

    def keep(self, actors: Collection[str], ports: Iterable[Port] = ()) -> None:
        """Forget every actor and step that these do not depend on."""
        feeding: dict[str, list[Port]] = {}
        for edge in self._edges:
            feeding.setdefault(edge.target, []).append(Port(edge.source, edge.output))
        needed, sides = set[Port](), self._sides()
        todo = [*ports, *(Port(actor, "") for actor in actors)]
        while todo:
            if (port := todo.pop()) in needed:
                continue
            needed.add(port)
            if port in sides:
                todo.append(sides[port])
            elif port in self._fused:
                todo.append(Port(port.actor, self._fused[port][0].source))
            elif port.name:
                todo.append(Port(port.actor, ""))  # stands for the actor itself
            else:
                todo += feeding.get(port.actor, ())
                todo += (Port(port.actor, name) for name in self.specs[port.actor].public)
        self.specs = {name: spec for name, spec in self.specs.items() if (name, "") in needed}
        self.actors = {name: self.actors[name] for name in self.specs}
        self._fused = {port: step for port, step in self._fused.items() if port in needed}
        self._edges = [edge for edge in self._edges if edge.target in self.specs]

    def program(self, name: str, dimensions: Mapping[str, Value], params: Mapping[str, str]) -> Program:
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
        fused: dict[str, list[tuple[Fused, str]]] = {}
        for output, step in self._fused.items():
            fused.setdefault(output.actor, []).append(step)
        specs = dict(self.specs)
        for owner, steps in fused.items():
            kind = specs[owner].kind + "".join(words for _, words in steps)
            outputs = (*specs[owner].outputs, *(port for step, _ in steps for port in (step.to, *step.sides)))
            specs[owner] = replace(specs[owner], kind=kind, outputs=outputs)
        graph = Graph(name, *resolve_loops(specs, self._edges), dimensions, params)
        if too_wide := why_too_wide(graph):
            raise GraphError(too_wide[1], too_wide[0])
        steps_of = {actor: tuple(step for step, _ in steps) for actor, steps in fused.items()}
        return with_fixed_counts(with_event_time(with_lasting_inputs(Program(graph, dict(self.actors), steps_of))))


def _stored_options(actor: Actor) -> dict[str, str]:
    """A connector may have put a secret parameter under any name."""
    secrets = list(filter(is_distinctive, known_secrets()))
    return {name: without_secrets(name, repr(fact(value)), secrets) for name, value in actor.stored_options().items()}


def _ports(actor: str, side: str, ports: object) -> tuple[str, ...]:
    if not isinstance(ports, tuple | list) or not all(isinstance(p, str) and p and "." not in p for p in ports):
        raise GraphError(
            f'`{side}` of {actor!r} must be a tuple of names without dots, such as ("a",): {ports!r}', actor
        )
    if len(set(ports)) < len(ports):
        raise GraphError(f"`{side}` of {actor!r} names a port twice: {ports!r}", actor)
    return tuple(ports)
