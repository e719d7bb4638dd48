"""A `FlowPoint` is a place in a flow's graph to which steps can be attached. Each `TSet` wraps one.

A point is not an actor. It is a set of outputs, so a `merge` needs no actor, together with what the next step must
know: the link that was chosen, the enclosing loops, and whether every instance holds the same records.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import msgspec

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.compile.overwriting import UsedDescriptors
from iceflow.compile.wiring import Port, Wiring
from iceflow.model.errors import GraphError, RecordError
from iceflow.model.graph import Link
from iceflow.model.labels import Labels, missing
from iceflow.model.options import StepOptions
from iceflow.model.tags import Tag, Value, check_value, first_tag, tag_words
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import ERRORS, Combine, Fused, Transform

Loops = tuple[int, ...]  # the numbers of nested loops, outermost first


class GraphBuilder(ABC):
    """What all the points of one flow share. Each `Flow` wraps one.

    Subclasses decide when steps run: an ordinary flow waits for `run` or `collect`, while a worker program runs them
    at every `cache`, `collect` and `sink`.
    """

    def __init__(self, name: str, dimensions: Mapping[str, Value] | None, wiring: Wiring) -> None:
        if not isinstance(name, str) or not name.strip("/"):
            raise GraphError(f"a flow needs a name, such as 'word-count', not {name!r}")
        self.name = name
        self.dimensions = dict(dimensions or {})
        self.wiring = wiring
        self.descriptors = UsedDescriptors()
        self.kept_actors: list[str] = []  # these run even if nothing reads them, since they may have side effects
        self.kept_ports: list[Port] = []  # likewise, the results of `inspect`
        self.open_loops: Loops = ()  # the loops whose bodies are being built at this moment
        self.loop_heads: dict[Loops, FlowPoint] = {}  # for each loop, the point that its body starts from
        self.loops_used_as_input: set[Loops] = set()  # the loops whose bodies use that point as a side input
        try:
            for dimension, default in self.dimensions.items():
                if not isinstance(dimension, str) or not dimension.isidentifier() or dimension in ("epoch", "loops"):
                    raise GraphError(f"a tag dimension needs an identifier other than epoch and loops: {dimension!r}")
                check_value(dimension, default)
            tag_words(first_tag(self.dimensions))
        except RecordError as error:
            raise GraphError(str(error)) from None

    def add_actor(self, actor: Actor, name_prefix: str, options: StepOptions) -> str:
        """Add an actor without edges, inside the loop whose body is being built if there is one. Return its name."""
        name = self.wiring.add(actor, name_prefix, options, loops=self.open_loops)
        self.kept_actors.append(name)
        return name

    def point_at(self, port: Port) -> "FlowPoint":
        return FlowPoint(self, (port,), loops=self.wiring.specs[port.actor].loops)

    @abstractmethod
    def cache(self, point: "FlowPoint", cached: "Cached") -> "FlowPoint":
        """Return a point with the same records, which are computed only once."""

    @abstractmethod
    def collect(
        self, point: "FlowPoint", workers: int, state: str | PathLike[str] | None, timeout: float | None
    ) -> Iterable[RecordBatch]:
        """Run the steps before `point`, and return its records."""

    @abstractmethod
    def all_reduce(self, point: "FlowPoint", fn: Callable[[Any, Any], Any], options: StepOptions) -> "FlowPoint":
        """Return a point at which every instance has the same reduction of the records."""

    @abstractmethod
    def all_gather(self, point: "FlowPoint", options: StepOptions) -> "FlowPoint":
        """Return a point at which every instance has the same list of the records."""

    def on_point(self, point: "FlowPoint") -> None:  # noqa: B027
        """Called for each new point."""

    def on_sink(self, name: str) -> None:  # noqa: B027
        """Called when the sink `name` has been added and connected."""

    def local_value(self, point: "FlowPoint") -> Callable[[], Any] | None:
        """Return a function that gives every instance the value of a side input, or None if that takes an edge."""
        return None


class Cached(msgspec.Struct):
    """How a cached point becomes a side input. The points in it are made when a step first needs them."""

    as_: Callable[[list[Any]], Any]  # turns the list of all its records into the argument of a user's function
    requires: Labels = ()  # what `as_` needs of the nodes of the steps that take the side input
    replicas: int | None = None  # of the actors that hold its records
    as_one_record: "FlowPoint | None" = None  # has that list as its only record
    on_every_worker: "FlowPoint | None" = None  # in a worker program: has all the records on each worker


@dataclass(eq=False)
class FlowPoint:
    """The union of some outputs of actors or of fused steps, as the input of a next step."""

    builder: GraphBuilder
    outputs: tuple[Port, ...]
    link: Link | None = None  # how records reach the next step, if the user has chosen that
    loops: Loops = ()
    replicated: bool = False  # every instance has the same records, as after `all_reduce`
    cached: Cached | None = None
    head_of: tuple[Loops, ...] = ()  # the loops from whose heads only stateless steps lead here
    side_outputs: Mapping[str, tuple[Port, ...]] | None = None  # `late` and `errors` of the step that ends here
    outside: "FlowPoint | None" = None  # for a result of `loop.enter`: the point outside the loop
    schema: Any = None  # the `pyarrow.Schema` of its records, if that is known before the flow runs

    def __post_init__(self) -> None:
        self.wiring = self.builder.wiring
        self.builder.on_point(self)

    @property
    def ports(self) -> tuple[Port, ...]:
        """The outputs to attach a step to. Subclasses add an actor, or refuse, only when this is first read."""
        return self.outputs

    @property
    def instances(self) -> int:
        return max([self.wiring.specs[port.actor].instances for port in self.ports])

    def at(self, *ports: Port, link: Link | None = None, replicated: bool = False) -> "FlowPoint":
        """Return a point at other ports of the same flow, in the same loops."""
        return FlowPoint(self.builder, ports, link, self.loops, replicated)

    def linked(self, link: Link) -> "FlowPoint":
        """Return this point with `link` chosen. Only a direct link leaves each instance with its own copy."""
        return self.at(*self.ports, link=link, replicated=self.replicated and link == "direct").with_schema_of(self)

    def with_schema_of(self, *origins: "FlowPoint") -> Self:
        """Give this new point, whose records are among those of `origins`, their schema if they share one."""
        schema = origins[0].schema
        self.schema = schema if all(origin.schema == schema for origin in origins) else None
        return self

    def output_of(self, actor: str, port: str = "out") -> "FlowPoint":
        """Return the point at an output of `actor`, with the records that the actor diverts as its `errors`."""
        side_outputs = {ERRORS: self.wiring.errors_of(actor)}
        return FlowPoint(self.builder, (Port(actor, port),), loops=self.loops, side_outputs=side_outputs)

    def side_output(self, name: str, refusal: str) -> "FlowPoint":
        if not self.side_outputs or not self.side_outputs.get(name):
            raise GraphError(refusal)
        return self.at(*self.side_outputs[name])

    def add(self, actor: Actor, name_prefix: str, options: StepOptions, *, single: bool = False) -> str:
        """Add an actor for the next step, without edges, and return its name.

        Unless `options` say otherwise it gets as many instances as the widest actor of this point, or one if `single`.
        """
        specs = self.wiring.specs
        widest = max((port.actor for port in self.ports), key=lambda name: specs[name].instances)
        like = None if single else widest
        return self.wiring.add(actor, name_prefix, options, like=like, follows=widest, loops=self.loops)

    def feed(self, actor: str, port: str = "in", link: Link | None = None, *, feedback: bool = False) -> None:
        """Connect this point to an input of `actor`. `link` overrides the point's own."""
        for output in self.ports:
            self.wiring.connect(output, Port(actor, port), link or self.link, feedback=feedback)

    def feed_by_key(self, actor: str, port: str = "in") -> None:
        if self.link not in (None, "keyed_partition"):
            raise GraphError(f"{actor!r} partitions its input by key; remove the {self.link}() before it", actor)
        self.feed(actor, port, "keyed_partition")

    def through(self, actor: Actor, name_prefix: str, options: StepOptions, link: Link | None = None) -> "FlowPoint":
        """Add `actor`, connect this point to its input `in`, and return the point at its output `out`."""
        name = self.add(actor, name_prefix, options)
        self.feed(name, link=link)
        return self.output_of(name)

    def fuse(self, kind: str, make: Callable[[str, str], Fused]) -> "FlowPoint":
        """Run a step inside each of this point's actors. `make(source, to)` gives the step between two outputs."""
        wiring = self.wiring
        ports = [wiring.fuse(actor, make(port, wiring.fresh_name(kind)), kind) for actor, port in self.ports]
        return self.at(*ports, link=self.link)

    def transform(self, kind: str, step: str, apply: Callable[..., Any], **fields: Any) -> "FlowPoint":
        """Fuse a `Transform` with these fields. `step` is the name under which its failures are reported."""
        return self.fuse(kind, lambda source, to: Transform(step, source, to, apply, **fields))

    def may_merge_for(self, step: str) -> bool:
        """Whether this point's actors may merge records on behalf of the actor `step`, with its function.

        They may not if they can lack its labels, or if it has `max_age` and so must count the records that it drops.
        """
        specs = self.wiring.specs
        may_lack_labels = any(missing(specs[step].requires, specs[port.actor].requires) for port in self.ports)
        return specs[step].max_age is None and not may_lack_labels

    def combine(
        self, step: str, merge: Callable[[Any, Any], Any], unmerged: Callable[..., Any] = lambda b: b, **fields: Any
    ) -> "FlowPoint":
        """Fuse a combiner, which merges the values of equal keys before they are sent to the actor `step`.

        If they may not be merged here, `unmerged` gives each batch the form that `step` takes. It stands in the graph
        as the combiner would, so that the flow's fingerprint is the same.
        """
        if not self.may_merge_for(step):
            return self.transform("combine", step, unmerged, per_record=True, role="key")
        return self.fuse("combine", lambda source, to: Combine(step, source, to, merge, **fields))

    def schema_after(self, kind: str, apply: Callable[[RecordBatch], RecordBatch]) -> Any:
        """Return the schema of a step's results if this point's is known. Refuse the step if it does not fit that."""
        if self.schema is None:
            return None
        from iceflow.codec.columns.tables import empty_table

        try:
            table: Any = apply(ColumnBatch(empty_table(self.schema), Tag())).columns
        except RecordError as error:
            raise GraphError(f"{kind}: {error}") from None
        return table.schema

    def check_compatible(self, step: str, other: "FlowPoint") -> None:
        """Refuse `other` as a further input of `step` unless it is in the same flow and the same loops."""
        if other.builder is not self.builder:
            raise GraphError(f"{step} cannot mix TSets of the flows {self.builder.name!r} and {other.builder.name!r}")
        if other.loops != self.loops:
            raise GraphError(
                f"{step} needs TSets of the same loop; bring one from outside in with loop.enter(...), "
                f"and take one from inside out by returning it from the body"
            )

    def check_flow(self, builder: GraphBuilder, actor: str) -> None:
        """Refuse to feed `actor`, of the flow that `builder` builds, from a point of another flow."""
        if builder is not self.builder:
            raise GraphError(f"{actor!r} is fed by a TSet of another flow, {self.builder.name!r}", actor)

    def without_link(self, step: str) -> Self:
        """Return this point, or refuse it if a link was chosen, since the collective `step` chooses its own."""
        if self.link is not None:
            raise GraphError(f"{step!r} is a link itself; remove the {self.link}() before it", step)
        return self
