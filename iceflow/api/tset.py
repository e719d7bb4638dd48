"""`TSet`: the tagged records at one point of a flow, and the steps that lead on from there."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, Unpack, overload

from iceflow.api import collectives, keyed, stateless
from iceflow.api.side_inputs import Cached
from iceflow.api.wired import Wired
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.graph import Link
from iceflow.model.options import StepOptions, least_instances
from iceflow.operators.basic import Forward
from iceflow.operators.calls import check_function
from iceflow.operators.connectors.sink import SinkActor
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import Writable
from iceflow.runtime.actors.program import ERRORS

if TYPE_CHECKING:
    from iceflow.api.flow import Flow
    from iceflow.api.loops import Loop
    from iceflow.api.windows import Windowed
    from iceflow.operators.windows.shapes import Window

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K")
V = TypeVar("V")
Many: TypeAlias = Iterable[U] | Awaitable[Iterable[U]]
Inputs: TypeAlias = Mapping[str, "TSet[Any]"]


class TSet(Wired, Generic[T]):
    """A multiset of tagged records. Steps keep a record's tag, and return a new TSet.

    A stateless step without options runs inside the actor before it. Any other step is an actor of its own.
    """

    @property
    def flow(self) -> "Flow":
        return self._flow

    @property
    def instances(self) -> int:
        """How many instances make it, which is how many the next step gets by default."""
        return max(self._wiring.specs[port.actor].instances for port in self._ports)

    @property
    def late(self) -> "TSet[Any]":
        """Of `with_time`: the late records, which then leave its result. Of a window: the pairs that came too late."""
        return self._side("late", "`late` belongs to the TSet that with_time or a window returns")

    @property
    def errors(self) -> "TSet[dict[str, Any]]":
        """On the result of a step with `on_error="divert"`: a dict of `step`, `record` and `error` for each bad one."""
        return self._side(ERRORS, '`errors` belongs to the TSet that a step with on_error="divert" returns')

    @overload
    def map(self, fn: Callable[[T], Awaitable[U]], **options: Unpack[StepOptions]) -> "TSet[U]": ...
    @overload
    def map(self, fn: Callable[[T], U], **options: Unpack[StepOptions]) -> "TSet[U]": ...
    @overload
    def map(self, fn: Callable[..., Awaitable[U]], inputs: Inputs, **options: Unpack[StepOptions]) -> "TSet[U]": ...
    @overload
    def map(self, fn: Callable[..., U], inputs: Inputs, **options: Unpack[StepOptions]) -> "TSet[U]": ...
    def map(self, fn: Callable[..., Any], inputs: Inputs | None = None, **options: Unpack[StepOptions]) -> "TSet[Any]":
        """`fn(record)`. Each of `inputs` is a further keyword argument: a whole TSet, cached or of the same tag."""
        return stateless.add_function(self, "map", fn, inputs, options)

    @overload
    def flat_map(self, fn: Callable[[T], Many[U]], **options: Unpack[StepOptions]) -> "TSet[U]": ...
    @overload
    def flat_map(self, fn: Callable[..., Many[U]], inputs: Inputs, **options: Unpack[StepOptions]) -> "TSet[U]": ...
    def flat_map(
        self, fn: Callable[..., Any], inputs: Inputs | None = None, **options: Unpack[StepOptions]
    ) -> "TSet[Any]":
        return stateless.add_function(self, "flat_map", fn, inputs, options)

    @overload
    def filter(self, fn: Callable[[T], object], **options: Unpack[StepOptions]) -> "TSet[T]": ...
    @overload
    def filter(self, fn: Callable[..., object], inputs: Inputs, **options: Unpack[StepOptions]) -> "TSet[T]": ...
    def filter(self, fn: Callable[..., Any], inputs: Inputs | None = None, **options: Unpack[StepOptions]) -> "TSet[T]":
        return stateless.add_function(self, "filter", fn, inputs, options)

    def key_by(self, fn: Callable[[T], K], **options: Unpack[StepOptions]) -> "TSet[tuple[K, T]]":
        return stateless.add_function(self, "key_by", fn, None, options)

    @overload
    def map_batch(
        self, fn: Callable[[list[T]], Many[U]], size: int | None = None, **options: Unpack[StepOptions]
    ) -> "TSet[U]": ...
    @overload
    def map_batch(
        self, fn: Callable[..., Many[U]], size: int | None = None, *, inputs: Inputs, **options: Unpack[StepOptions]
    ) -> "TSet[U]": ...
    def map_batch(
        self,
        fn: Callable[..., Any],
        size: int | None = None,
        *,
        inputs: Inputs | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[Any]":
        """Call `fn` with lists of records that share a tag: whatever has arrived, but at most `size`."""
        if size is not None and (type(size) is not int or size < 1):
            raise GraphError(f"`size` of map_batch is a number of records, at least 1, not {size!r}")
        return stateless.add_function(self, "map_batch", fn, inputs, options, size)

    def reduce(self, fn: Callable[[T, T], T | Awaitable[T]], **options: Unpack[StepOptions]) -> "TSet[T]":
        """One record for each tag that has any, once the tag is complete. `fn` is associative and commutative."""
        check_function("reduce", fn)
        return collectives.reduce(self, fn, options, "reduce")

    def all_reduce(self, fn: Callable[[T, T], T | Awaitable[T]], **options: Unpack[StepOptions]) -> "TSet[T]":
        """Like `reduce`, with a copy of the result for every instance."""
        check_function("all_reduce", fn)
        return collectives.all_reduce(self, fn, least_instances("all_reduce", options))

    def gather(self, **options: Unpack[StepOptions]) -> "TSet[list[T]]":
        """One unordered list for each tag that has any records, once the tag is complete."""
        return collectives.gather(self, options, "gather")

    def all_gather(self, **options: Unpack[StepOptions]) -> "TSet[list[T]]":
        """Like `gather`, with a copy of the list for every instance."""
        options = least_instances("all_gather", options)
        return collectives.to_all(self, collectives.gather(self, {}, "gather"), options, "all_gather")

    def keyed_gather(
        self: "TSet[tuple[K, V]]", memory_bytes: int | str = "64MiB", **options: Unpack[StepOptions]
    ) -> "TSet[tuple[K, list[V]]]":
        """`(key, list)` for each key and tag, once the tag is complete. An instance spills what exceeds the budget."""
        return keyed.gather(self, memory_bytes, options)

    def keyed_reduce(
        self: "TSet[tuple[K, V]]", fn: Callable[[V, V], V | Awaitable[V]], **options: Unpack[StepOptions]
    ) -> "TSet[tuple[K, V]]":
        """One pair for each key and tag, once the tag is complete. `fn` is associative and commutative."""
        return keyed.reduce(self, fn, options)

    def stateful(
        self: "TSet[tuple[K, V]]",
        fn: Callable[[Any, V], tuple[Any, Iterable[U]] | Awaitable[tuple[Any, Iterable[U]]]],
        initial: Any = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, U]]":
        """`fn(state, value) -> (state, outputs)`, with one durable state for each key and epochs in order."""
        return keyed.stateful(self, fn, initial, options)

    def with_time(
        self,
        fn: Callable[[T], Any],
        lateness: float | timedelta | None = None,
        idle: float | timedelta | None = None,
        *,
        unit: Literal["s", "ms", "us", "ns"] = "s",
        max_ahead: float | timedelta | None = None,
        late: Literal["fail", "drop"] = "fail",
        **options: Unpack[StepOptions],
    ) -> "TSet[T]":
        """Give each record the event time `fn(record)`: an aware datetime, or a number of `unit` since 1970.

        A record is late if it is more than `lateness` seconds behind the greatest earlier time of its split. By
        default that is 0 for endless sources and pipes, and nothing from any other source is late. A late record that
        no window takes, and that nothing reads from `.late`, fails the flow unless `late` is "drop".

        Once a split has had no record for `idle` seconds, its time runs on with the clock. A record is bad if it is
        more than `max_ahead` ahead of both the clock and its split; for endless sources the default is a day.
        """
        from iceflow.api.windows import with_time

        return with_time(self, fn, options, lateness=lateness, idle=idle, unit=unit, max_ahead=max_ahead, late=late)

    def window(self: "TSet[tuple[K, V]]", window: "Window") -> "Windowed[K, V]":
        """Group pairs that have event times by key and by `ice.Fixed`, `ice.Sliding` or `ice.Sessions` windows."""
        from iceflow.api.windows import Windowed

        return Windowed(self, window)

    def merge(self, *others: "TSet[T]", **options: Unpack[StepOptions]) -> "TSet[T]":
        """All the records of this TSet and of `others`."""
        parts = [self, *(self._partner("merge", other) for other in others)]
        if stateless.are_plain("merge", options) and all(part._link is None for part in parts):
            return self._at(tuple(port for part in parts for port in part._ports))
        name = self._at(tuple(port for part in parts for port in part._ports))._add(Forward(), "merge", options)
        for part in parts:
            part._feed(self._flow, Port(name, "in"))
        return self._out_of(name)

    def distinct(self, **options: Unpack[StepOptions]) -> "TSet[T]":
        """Each record once for each tag, as soon as it first arrives."""
        return keyed.distinct(self, options)

    @overload
    def join(
        self: "TSet[tuple[K, V]]",
        other: "TSet[tuple[K, U]]",
        how: Literal["inner"] = "inner",
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V, U]]]": ...
    @overload
    def join(
        self: "TSet[tuple[K, V]]", other: "TSet[tuple[K, U]]", how: Literal["left"], **options: Unpack[StepOptions]
    ) -> "TSet[tuple[K, tuple[V, U | None]]]": ...
    def join(self, other: "TSet[Any]", how: str = "inner", **options: Unpack[StepOptions]) -> "TSet[Any]":
        """`(key, (ours, theirs))` for equal key and tag. A "left" join gives the rest too, with None for theirs."""
        return keyed.join(self, other, how, options)

    @overload
    def iterate(
        self,
        body: "Callable[[Loop, TSet[T]], tuple[TSet[T], TSet[U]]]",
        rounds: int | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[U]": ...
    @overload
    def iterate(
        self, body: "Callable[[Loop, TSet[T]], TSet[T]]", rounds: int | None = None, **options: Unpack[StepOptions]
    ) -> "TSet[T]": ...
    def iterate(
        self, body: Callable[..., Any], rounds: int | None = None, **options: Unpack[StepOptions]
    ) -> "TSet[Any]":
        """Pass the records through `body(loop, tset)`, which returns `again` or `(again, out)`, and `again` once more.

        It ends when `again` is empty or after `rounds` passes, and gives every round's `out`, or else the last pass's
        `again`. Rounds overlap unless a step waits for its tag. The options are those of the loop's first actor.
        """
        from iceflow.api.loops import iterate

        return iterate(self, body, rounds, options)

    def apply(self, actor: Actor, **options: Unpack[StepOptions]) -> "TSet[Any]":
        """Pass the records through an actor with one input and one output."""
        if isinstance(actor, Actor) and (len(actor.inputs) != 1 or len(actor.outputs) != 1):
            raise GraphError(
                f"apply needs an actor with one input and one output; add {type(actor).__name__} with flow.actor "
                f"and wire it with flow.connect"
            )
        name = self._add(actor, type(actor).__name__.lower(), options, single=True)
        self._flow._own_actors.append(name)
        self._feed(self._flow, Port(name, actor.inputs[0]))
        return self._out_of(name, actor.outputs[0])

    def sink(self, sink: Writable[T], **options: Unpack[StepOptions]) -> None:
        if not hasattr(sink, "as_sink") or isinstance(sink, type):
            raise GraphError(f"sink takes a sink, such as ice.io.Jsonl(path), not {type(sink).__name__}")
        writer = sink.as_sink()
        name = self._add(SinkActor(writer), "sink", options, single=True)
        if self._wiring.specs[name].max_instances > 1 and not writer.splits:
            raise GraphError(f"sink {name!r} has one writer; remove `instances` from it", name)
        self._feed(self._flow, Port(name, "in"))
        self._flow._sunk(name)

    def cache(self, as_: Callable[[list[T]], Any] = list, **options: Unpack[StepOptions]) -> "TSet[T]":
        """The same records, computed once. As an input of a step it is all of them, of every epoch, as an `as_`."""
        check_function("`as_` of cache", as_)
        if self._loops:
            raise GraphError(
                "cache cannot be called in a loop; in one, a TSet of the same loop can be an input as it is"
            )
        tset = (
            self
            if stateless.are_plain("cache", options)
            else stateless.add_function(self, "cache", list, None, least_instances("cache", options))
        )
        return self._flow._cache(tset, Cached(as_))

    def collect(
        self, workers: int = 1, state: str | PathLike[str] | None = None, timeout: float | None = None
    ) -> list[T]:
        """Run what this TSet and the flow's sinks need, as `Flow.run` does, and return its records in any order."""
        if self._loops:
            raise GraphError("collect cannot be called in a loop; return the TSet from the body as `out`")
        return self._flow._collect(self, workers, state, timeout)

    def direct(self) -> "TSet[T]":
        """Each instance feeds the next step's instance of the same number."""
        return self._at(self._ports, "direct", copies=self._copies)

    def partition(self) -> "TSet[T]":
        """Each record goes to one of the next step's instances."""
        return self._at(self._ports, "partition")

    def broadcast(self) -> "TSet[T]":
        """Each record goes to all of the next step's instances."""
        return self._at(self._ports, "broadcast")

    def keyed_partition(self) -> "TSet[T]":
        """Pairs with equal keys go to the same instance of the next step."""
        return self._at(self._ports, "keyed_partition")

    def _at(self, ports: tuple[Port, ...], link: Link | None = None, *, copies: bool = False) -> "TSet[Any]":
        return TSet(self._flow, ports, link, self._loops, copies=copies)

    def _constant(self) -> "TSet[T] | None":
        """The TSet outside the loop, if this one is that in every round."""
        return None
