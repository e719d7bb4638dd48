"""The static flowgraph, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias, get_args

from iceflow.model.options import OnError, Retain
from iceflow.model.secrets.facts import comparable, separate
from iceflow.model.secrets.patterns import MASK
from iceflow.model.tags import Time, Value

Link: TypeAlias = Literal["direct", "partition", "broadcast", "keyed_partition"]
LINKS: tuple[Link, ...] = get_args(Link)

_OPTION = "option "
_HAS_OPTIONS = "the format of its options"  # a fact that is missing from what release 0.1.0 stored
_UNSET = (None, "None", "'auto'")  # a parameter that is absent, or is left to its default meaning


class InstanceId(NamedTuple):
    actor: str
    number: int  # from 1

    def __str__(self) -> str:
        return f"{self.actor}/{self.number}"


@dataclass(frozen=True)
class ActorSpec:
    name: str
    kind: str  # what it runs, for people and for telling graphs apart
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()  # the outputs of the steps fused into it included
    public: tuple[str, ...] = ()  # the outputs that observers see and that `retain` keeps
    instances: int = 1
    max_instances: int = 1
    loops: tuple[int, ...] = ()  # the loops that it is in, outermost first
    retain: Retain | None = None
    buffer_bytes: int | None = None
    buffer_seconds: float | None = None
    prefetch: bool = True
    on_error: OnError = "fail"
    fixed: str | None = None  # why the number of its instances cannot change, if that is known before it runs
    follows: str | None = None  # an actor whose instances its own should run beside
    stored_options: Mapping[str, str] = field(default_factory=dict)  # see `Actor.stored_options`; each value's repr
    built_in: bool = True  # IceFlow's own code runs it, so the engine need not watch how it uses its state
    unencrypted: tuple[str, ...] | None = None  # the outputs that the option `public` opens; None if it was not given

    @property
    def ids(self) -> list[InstanceId]:
        return [InstanceId(self.name, n) for n in range(1, self.instances + 1)]


@dataclass(frozen=True)
class Edge:
    """Crossing an edge pops all but `keep` loop counters, adds 1 to the last if `feedback`, and pushes zeros.

    A feedback edge between `peers` leads from each instance of one actor to the others, and is part of no loop: it
    changes no time, and no frontier accounts for it. They must agree by themselves when they have all heard enough.
    """

    source: str
    output: str
    target: str
    input: str
    link: Link
    feedback: bool = False
    keep: int = 0
    push: int = 0
    peers: bool = False
    timed: bool = False  # it lies on a way from `with_time` to a time window, and so carries a watermark
    split_news: bool = False  # it lies between a source of several splits and a `with_time`; see `SplitNews`
    chosen: bool = True  # the flow's author or a step asked for this link, which is therefore not just the default

    def carry(self, time: Time) -> Time:
        epoch, loops = time
        loops = loops[: self.keep]
        if self.feedback and not self.peers:
            loops = (*loops[:-1], loops[-1] + 1)
        return epoch, loops + (0,) * self.push

    def joins(self, producer: int, consumer: int) -> bool:
        return producer != consumer if self.peers else self.link != "direct" or producer == consumer


@dataclass(frozen=True)
class Graph:
    """`actors` are in an order in which every edge but the feedback edges points forward."""

    name: str
    actors: Mapping[str, ActorSpec]
    edges: tuple[Edge, ...]
    dimensions: Mapping[str, Value] = field(default_factory=dict)
    params: Mapping[str, str] = field(default_factory=dict)

    @property
    def ids(self) -> list[InstanceId]:
        return [instance for actor in self.actors.values() for instance in actor.ids]

    def resized(self, counts: Mapping[str, int]) -> "Graph":
        """With other numbers of instances. A direct link between two single instances is then a partition."""
        if not counts:
            return self
        actors = {name: replace(spec, instances=counts.get(name, spec.instances)) for name, spec in self.actors.items()}
        single = {name for name, spec in self.actors.items() if spec.instances == 1}
        edges = (replace(e, link="partition") if e.link == "direct" and e.source in single else e for e in self.edges)
        return replace(self, actors=actors, edges=tuple(edges))

    def neighbours(self, actor: str) -> set[str]:
        ends = ((edge.source, edge.target) for edge in self.edges)
        return {other for pair in ends if actor in pair for other in pair} - {actor}

    @property
    def elastic(self) -> list[ActorSpec]:
        """The actors that are scaled automatically."""
        return [spec for spec in self.actors.values() if spec.max_instances > spec.instances and not spec.fixed]

    def edges_into(self, actor: str) -> dict[int, Edge]:
        """By their number, which is the same on every node."""
        return {n: edge for n, edge in enumerate(self.edges) if edge.target == actor}

    def edges_from(self, actor: str) -> dict[int, Edge]:
        return {n: edge for n, edge in enumerate(self.edges) if edge.source == actor}

    def producers(self, consumer: InstanceId) -> list[InstanceId]:
        found = {
            producer: None
            for edge in self.edges_into(consumer.actor).values()
            for producer in self.actors[edge.source].ids
            if edge.joins(producer.number, consumer.number)
        }
        return list(found)

    def loop_members(self, actor: str) -> list[ActorSpec]:
        """The actors of the outermost loop that `actor` is in, itself included; none outside loops."""
        loop = self.actors[actor].loops[:1]
        return [spec for spec in self.actors.values() if loop and spec.loops[:1] == loop]

    def loop_or_self(self, actor: str) -> set[str]:
        """Return the names of the actors in the same outermost loop as `actor`, or just its own outside loops."""
        return {actor, *(spec.name for spec in self.loop_members(actor))}

    def facts(self) -> dict[str, str]:
        """All that results depend on, in words. Nodes and stored state must agree on every entry."""
        facts = {f"parameter {key}": value for key, value in self.params.items()}
        facts["tag dimensions"] = repr(dict(self.dimensions))
        for actor in self.actors.values():
            facts[f"actor {actor.name}"] = actor.kind
            span = f" to {actor.max_instances}" if actor.max_instances > actor.instances else ""
            facts[f"instances of {actor.name}"] = f"{actor.instances}{span}"
        for number, edge in enumerate(self.edges, 1):
            link = f"{edge.link}, feedback" if edge.feedback else edge.link
            facts[f"edge {number}"] = f"{edge.source}.{edge.output} -> {edge.target}.{edge.input} ({link})"
        return facts

    def option_facts(self) -> dict[str, str]:
        """The options that give the actors' stored state its meaning. They are compared like the other facts."""
        return {_HAS_OPTIONS: "1"} | {
            f"{_OPTION}`{option}` of step {actor.name!r}": value
            for actor in self.actors.values()
            for option, value in actor.stored_options.items()
        }


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], there: str) -> str:
    """What tells two sets of facts apart; empty if nothing does. Options count only if both sets have them."""
    theirs = _without_secrets(theirs, ours)
    keys = [key for key in {**ours, **theirs} if key != _HAS_OPTIONS and _differ(key, ours.get(key), theirs.get(key))]
    if _HAS_OPTIONS not in ours or _HAS_OPTIONS not in theirs:
        keys = [key for key in keys if not key.startswith(_OPTION)]
    found = [f"{key} is {ours.get(key, 'absent')} here and {theirs.get(key, 'absent')} {there}" for key in keys]
    return "; ".join(found[:5]) + (f"; and {len(found) - 5} more" if len(found) > 5 else "")


def _without_secrets(theirs: Mapping[str, str], ours: Mapping[str, str]) -> Mapping[str, str]:
    """Facts that release 0.1.0 stored or sent hold their secrets, also where a config has put one into an argument."""
    separated = {
        key: separate(key.removeprefix("parameter ") if key.startswith("parameter ") else "", value)
        for key, value in theirs.items()
        if key.startswith(("parameter ", "actor ")) and value != ours.get(key)
    }
    secrets = [secret for _, found in separated.values() for secret in found]
    hidden = dict(theirs)
    for key, (value, _) in separated.items():
        may_repeat_one = value != ours.get(key) and ("." in key or MASK in ours.get(key, ""))
        hidden[key] = separate("", value, secrets)[0] if may_repeat_one else value
    return hidden


def _differ(key: str, ours: str | None, theirs: str | None) -> bool:
    """A flow may gain a parameter, as long as that is left unset."""
    ours, theirs = comparable(ours), comparable(theirs)
    is_new = key.startswith("parameter ") and None in (ours, theirs)
    return ours != theirs and not (is_new and ours in _UNSET and theirs in _UNSET)
