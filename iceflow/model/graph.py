"""The static flowgraph, as plain data: its actors, how many instances each has, and the edges between them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, get_args

import msgspec
from msgspec.structs import replace

from iceflow.model.options import OnError, Retain
from iceflow.model.tags import LogicalTime, Value

Link: TypeAlias = Literal["direct", "partition", "broadcast", "keyed_partition"]
LINKS: tuple[Link, ...] = get_args(Link)


class InstanceId(NamedTuple):
    """One of the parallel instances of an actor."""

    actor: str
    number: int  # from 1

    def __str__(self) -> str:
        return f"{self.actor}/{self.number}"


class StateTraits(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an upgrade must know of an actor's state. The names of the fields are stored."""

    has_state: bool = True  # if not, it holds nothing once the flow has stopped
    follows_progress: bool = True  # its state relies on its input's epochs and watermark never going back
    marks: tuple[str, ...] = ()  # its functions and its files, which tell it from other unnamed steps
    is_helper: bool = False  # it is a part of a later step, cannot be given a name, and stores only records that wait
    is_read_by_name: bool = False  # it has `retain` or `index`
    inputs: dict[str, str] = {}  # in words, how records reach each input
    times: dict[str, str] = {}  # likewise, whether they come with event times, or with places
    uses_event_time: bool = False  # if not, it only passes times on
    origins: tuple[str, ...] = ()  # if its records come with places: the source of each origin, by its number
    side_inputs: tuple[str, ...] = ()  # its tables, and the other inputs that it takes once for all epochs
    needs_history: bool = False  # its input is changes that build on each other
    adjustable: tuple[str, ...] = ()  # the stored options to which an upgrade may give another value
    clocks: dict[str, str] = {}  # the function of each of its `with_time` steps, by that step's output
    places: tuple[str, ...] = ()  # the outputs of its `Place` steps

    @property
    def has_own_state(self) -> bool:
        return self.has_state and not self.is_helper


class ActorSpec(msgspec.Struct, frozen=True):
    """Everything that the engine knows about an actor, apart from its code."""

    name: str
    kind: str  # what it runs, followed by ` | ` and the kind of each fused step; part of the flow's fingerprint
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()  # including the outputs of the steps that are fused into it
    observable: tuple[str, ...] = ()  # the outputs that observers see and that `retain` keeps
    instances: int = 1
    max_instances: int = 1
    loops: tuple[int, ...] = ()  # the loops that it is in, outermost first
    retain: Retain | None = None
    buffer_bytes: int | None = None
    buffer_seconds: float | None = None
    prefetch: bool = True
    max_age: float | None = None  # input that was committed more than this many seconds ago is dropped
    index: bool = False  # what it retains can be found by name
    requires: tuple[str, ...] = ()  # it runs only on nodes that have all these labels
    replicas: int | None = None  # how many nodes hold each instance's state, counting its own; None if not given
    starts_when_ready: bool = False  # a source that is first opened when all other instances have run `on_start`
    commits_each_read: bool = False  # it is a source whose records must not wait for its next read, which may block
    has_input_at_hand: bool = False  # it is a source that ends and reads no pipe, so its reads wait for no new input
    target_seconds: float | None = None  # the latency that a source which drops keeps to, if it has one
    has_live_epochs: bool = False  # it uses event time, and the epochs of its input only say when records arrived
    on_error: OnError = "fail"
    fixed: str | None = None  # why it cannot be rescaled, if that is known before it runs
    follows: str | None = None  # another actor; each instance should be placed beside that actor's instance
    stored_options: Mapping[str, str] = {}  # the `repr` of each of `Actor.stored_options`
    built_in: bool = True  # its code is IceFlow's own, so the engine need not watch how it uses its state
    unencrypted: tuple[str, ...] | None = None  # the outputs that the option `public` opens; None if it was not given
    named: bool = True  # False if IceFlow made up its name, such as `map-3`
    traits: StateTraits = StateTraits()
    # The last three are set only in a run that has been upgraded; see `cluster.upgrading.programs`.
    written_limits: tuple[int, int] | None = None  # `instances` is then the number that the run began with
    first_epoch: int = 0  # it is new, and feeds steps that are past the earlier epochs
    key_type: str | None = None  # of the keys that it had been given when the run was stopped

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest number of instances that the flow's code asks for."""
        return self.written_limits or (self.instances, self.max_instances)

    @property
    def ids(self) -> list[InstanceId]:
        return [InstanceId(self.name, n) for n in range(1, self.instances + 1)]


class Edge(msgspec.Struct, frozen=True):
    """A connection from an output of one actor to an input of another.

    An edge that enters, leaves or closes a loop changes the loop counters of the records that cross it; see `carry`.

    An edge between `peers` leads from each instance of one actor to all its other instances. It is a feedback edge, but
    part of no loop: it changes no counters, and progress tracking ignores it. So the instances must agree among
    themselves on when they have all received enough.
    """

    source: str
    output: str
    target: str
    input: str
    link: Link
    feedback: bool = False
    keep: int = 0  # how many loops both ends are in
    push: int = 0  # how many loops the edge enters
    peers: bool = False
    timed: bool = False  # it lies on a path from `with_time` to a step that uses it, and so carries a watermark
    split_news: bool = False  # it lies between a source of several splits and a `with_time`; see `SplitNews`
    # How a partition link chooses a consumer. The last two are for records that carry places; see `passes.places`.
    deals: Literal["by room", "in turn", "by place"] = "by room"
    joins_places: int = 0  # if its target takes lists of records that have places: the flow's `Place.origins`
    loaded_at: int | None = None  # it brings a table, which is loaded at this frontier; see `runtime.turn.tables`
    # After a source that drops: which manifests are followed to the end of the flow. See `runtime.flights`.
    followed: Literal["none", "with records", "all"] = "none"
    is_bypassed: bool = False  # that source also reaches an end of the flow which does not depend on this edge's target
    chosen: bool = True  # the flow's author or a step asked for this link; False if it is the default
    max_age: float | None = None  # that of its target, if its records may be dropped

    @property
    def any_consumer_will_do(self) -> bool:
        """Whether its records pass over the consumers that have no room."""
        return self.link == "partition" and self.deals == "by room"

    def carry(self, time: LogicalTime) -> LogicalTime:
        """Return the time that a record has after it has crossed this edge.

        The record loses the counters of the loops that it leaves, and gets a zero for each loop that it enters.
        A feedback edge adds 1 to the counter of its loop.
        """
        epoch, loops = time
        loops = loops[: self.keep]
        if self.feedback and not self.peers:
            loops = (*loops[:-1], loops[-1] + 1)
        return epoch, loops + (0,) * self.push

    def joins(self, producer: int, consumer: int) -> bool:
        """Whether the edge carries records between the instances with these numbers."""
        return producer != consumer if self.peers else self.link != "direct" or producer == consumer


class Graph(msgspec.Struct, frozen=True, dict=True):
    """A whole flow without its code. `actors` are ordered so that only feedback edges point backwards.

    An edge's number is its index in `edges`, and is the same on every node.
    """

    name: str
    actors: Mapping[str, ActorSpec]
    edges: tuple[Edge, ...]
    dimensions: Mapping[str, Value] = {}  # the tag dimensions and their defaults
    params: Mapping[str, str] = {}  # the `repr` of each parameter, with secrets masked

    @property
    def ids(self) -> list[InstanceId]:
        return [instance for actor in self.actors.values() for instance in actor.ids]

    def resized(self, counts: Mapping[str, int]) -> "Graph":
        """Return the graph with other instance counts. A direct link between single instances becomes a partition."""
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
        return [spec for spec in self.actors.values() if spec.limits[1] > spec.limits[0] and not spec.fixed]

    def edges_into(self, actor: str) -> dict[int, Edge]:
        """Return the edges by their numbers. Here and in `edges_from` the dict is shared, and must not be changed."""
        return self._edges_by_end[0].get(actor) or {}

    def edges_from(self, actor: str) -> dict[int, Edge]:
        return self._edges_by_end[1].get(actor) or {}

    @cached_property
    def _edges_by_end(self) -> tuple[dict[str, dict[int, Edge]], dict[str, dict[int, Edge]]]:
        by_target: dict[str, dict[int, Edge]] = {}
        by_source: dict[str, dict[int, Edge]] = {}
        for number, edge in enumerate(self.edges):
            by_target.setdefault(edge.target, {})[number] = by_source.setdefault(edge.source, {})[number] = edge
        return by_target, by_source

    def producers(self, consumer: InstanceId) -> list[InstanceId]:
        """Return the instances that send to `consumer`, each of them once."""
        found = {
            producer: None
            for edge in self.edges_into(consumer.actor).values()
            for producer in self.actors[edge.source].ids
            if edge.joins(producer.number, consumer.number)
        }
        return list(found)

    def loop_members(self, actor: str) -> list[ActorSpec]:
        """Return the actors of the outermost loop that `actor` is in, including itself, or none outside loops."""
        loop = self.actors[actor].loops[:1]
        return [spec for spec in self.actors.values() if spec.loops[:1] == loop] if loop else []

    def loop_or_self(self, actor: str) -> set[str]:
        """Return the names of the actors in the same outermost loop as `actor`, or just its own outside loops."""
        return {actor, *(spec.name for spec in self.loop_members(actor))}
