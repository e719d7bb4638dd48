"""The graph of a flow while it is being built."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from iceflow.engine.actor import Actor
from iceflow.engine.program import Combine, Program, Transform
from iceflow.model.cycles import resolve_loops
from iceflow.model.errors import GraphError, nearest
from iceflow.model.graph import LINKS, ActorSpec, Edge, Graph, Link
from iceflow.model.options import (
    StepOptions,
    check_actor_name,
    check_options,
    parse_buffer_bytes,
    parse_instances,
    parse_retain,
)
from iceflow.model.tags import Value


class Port(NamedTuple):
    actor: str
    name: str


class Wiring:
    """Actors, fused steps and edges. Each addition is checked at once, and refused if it could never run."""

    def __init__(self) -> None:
        self.open_loops: tuple[int, ...] = ()  # those whose bodies are being built just now
        self.specs: dict[str, ActorSpec] = {}
        self._actors: dict[str, Actor] = {}
        self._fused: dict[str, tuple[Transform | Combine, ...]] = {}
        self._edges: list[Edge] = []
        self._numbers = 0

    def number(self) -> int:
        self._numbers += 1
        return self._numbers

    def fresh_name(self, kind: str) -> str:
        while (name := f"{kind}-{self.number()}") in self.specs:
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
        self.specs[name] = ActorSpec(
            name,
            actor.describe(),
            inputs=_ports(name, "inputs", actor.inputs),
            outputs=outputs,
            public=outputs,
            instances=least,
            max_instances=most,
            loops=loops,
            retain=parse_retain(name, options.get("retain")),
            buffer_bytes=parse_buffer_bytes(name, options.get("buffer_bytes")),
            prefetch=options.get("prefetch") is not False,
            follows=follows if given is None else None,
        )
        self._actors[name] = actor
        return name

    def fuse(self, actor: str, step: Transform | Combine, kind: str, *, public: bool = False) -> Port:
        """Run `step` inside `actor`. If it is `public`, its result is what the actor's name stands for."""
        spec = self.specs[actor]
        self.specs[actor] = replace(
            spec,
            kind=kind if public else f"{spec.kind} | {kind}",
            outputs=(*spec.outputs, step.to),
            public=(step.to,) if public else spec.public,
        )
        self._fused[actor] = (*self._fused.get(actor, ()), step)
        return Port(actor, step.to)

    def find(self, text: str, side: str) -> Port:
        """The port that `actor.port`, or `actor` if it has only one, means. `side` is "input" or "output"."""
        if not isinstance(text, str):
            raise GraphError(f"an {side} is named by text, as in 'actor' or 'actor.port', not by {text!r}")
        actor, port = text, None
        if text not in self.specs and "." in text:
            actor, port = text.rsplit(".", 1)
        if actor not in self.specs:
            raise GraphError(f"there is no actor {actor!r}; {nearest(actor, self.specs)}")
        ports = self.specs[actor].inputs if side == "input" else self.specs[actor].public
        if not ports:
            raise GraphError(f"actor {actor!r} has no {side}")
        if port is None and len(ports) > 1:
            raise GraphError(f"actor {actor!r} has the {side}s {', '.join(ports)}; name one, as in {actor}.{ports[0]}")
        if port is not None and port not in ports:
            raise GraphError(f"actor {actor!r} has no {side} {port!r}; {nearest(port, ports)}")
        return Port(actor, ports[0] if port is None else port)

    def connect(self, source: Port, target: Port, link: Link | None, *, feedback: bool = False) -> None:
        up, down = self.specs[source.actor], self.specs[target.actor]
        paired = up.instances == up.max_instances == down.instances == down.max_instances
        if link is not None and link not in LINKS:
            raise GraphError(f"there is no link {link!r}; {nearest(str(link), LINKS)}", down.name)
        if link == "direct" and not paired:
            raise GraphError(
                f"a direct link needs equal, fixed instance counts, and {up.name!r} and {down.name!r} do not have "
                f"them; change one, or use a partition link",
                down.name,
            )
        edges = [*self._edges, Edge(*source, *target, link or ("direct" if paired else "partition"), feedback)]
        if not feedback and any(edge.source == down.name for edge in edges):
            resolve_loops(self.specs, [edge for edge in edges if not edge.feedback])  # refuses a bare cycle
        self._edges = edges

    def program(self, name: str, dimensions: Mapping[str, Value], params: Mapping[str, str]) -> Program:
        if not self.specs:
            raise GraphError(f"flow {name!r} is empty; start it with flow.source(...)")
        fed = {(edge.target, edge.input) for edge in self._edges}
        for spec in self.specs.values():
            receives = type(self._actors[spec.name]).on_recv is not Actor.on_recv
            for port in spec.inputs:
                if receives and (spec.name, port) not in fed:
                    raise GraphError(f"nothing is connected to the input {port!r} of {spec.name!r}", spec.name)
                if not receives and (spec.name, port) in fed:
                    raise GraphError(f"{spec.name!r} has an input, but {spec.kind} defines no on_recv", spec.name)
        specs, edges = resolve_loops(self.specs, self._edges)
        return Program(Graph(name, specs, edges, dimensions, params), dict(self._actors), dict(self._fused))


def _ports(actor: str, side: str, ports: object) -> tuple[str, ...]:
    if not isinstance(ports, tuple | list) or not all(isinstance(p, str) and p and "." not in p for p in ports):
        raise GraphError(
            f'`{side}` of {actor!r} must be a tuple of names without dots, such as ("a",): {ports!r}', actor
        )
    if len(set(ports)) < len(ports):
        raise GraphError(f"`{side}` of {actor!r} names a port twice: {ports!r}", actor)
    return tuple(ports)
