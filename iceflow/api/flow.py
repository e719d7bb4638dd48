"""`Flow`, `TSet`, `Windowed`, `Grouped` and `Loop`: the classes with which users describe a dataflow.

They share a module because each leads to the others. Each wraps a value of `iceflow.compile`, which builds the graph.
The code for windows and loops is imported on first use, so that flows without them start sooner.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, Unpack, overload

from iceflow.api.deferred import DeferredBuilder
from iceflow.api.settings import Setting, declare
from iceflow.codec.batch import RecordBatch
from iceflow.codec.columns.extra import require_arrow
from iceflow.compile.points import FlowPoint, GraphBuilder
from iceflow.compile.steps import actors, collectives, joins, keyed, per_key, stateless
from iceflow.compile.steps.columns import stateless as columns
from iceflow.model.errors import GraphError
from iceflow.model.graph import Link
from iceflow.model.limits import DEFAULT_FAILOVER_SECONDS
from iceflow.model.options import CallOptions, StepOptions
from iceflow.model.tags import Value
from iceflow.operators.calls import check_function
from iceflow.operators.connectors.shedding import WhenFull
from iceflow.operators.connectors.source import Epochs
from iceflow.operators.per_key.process import KeyContext
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import Readable, Writable
from iceflow.runtime.actors.program import ERRORS, Program
from iceflow.runtime.calls.pool import CallLimits

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc

    from iceflow.compile.steps.columns.aggregation import GroupedPoint
    from iceflow.compile.steps.windows import WindowedPoint
    from iceflow.operators.windows.shapes import Window

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K")
V = TypeVar("V")
Many: TypeAlias = Iterable[U] | Awaitable[Iterable[U]]
Outputs: TypeAlias = Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U] | None] | None
Inputs: TypeAlias = Mapping[str, "TSet[Any]"]


class Flow:
    """A dataflow: sources, steps and sinks. It plays the part of Flink's execution environment.

    Building it runs nothing, and a graph that could not run is refused with `GraphError`. Run it with `run`, or return
    it from a function `build()` for `iceflow run` and `iceflow-node`. `dimensions` declares further parts of every
    record's tag, with their defaults. Records that differ in a dimension are reduced and joined separately.
    """

    _builder: GraphBuilder

    def __init__(self, name: str, dimensions: Mapping[str, Value] | None = None) -> None:
        self._builder = self._deferred = DeferredBuilder(name, dimensions)

    @property
    def name(self) -> str:
        """The flow's name, which is also its NDN prefix unless another is given when it is run."""
        return self._builder.name

    @name.setter
    def name(self, name: str) -> None:
        self._builder.name = name

    @property
    def dimensions(self) -> dict[str, Value]:
        """The tag dimensions that the flow declares, with their defaults."""
        return self._builder.dimensions

    @dimensions.setter
    def dimensions(self, dimensions: dict[str, Value]) -> None:
        self._builder.dimensions = dimensions

    def source(
        self,
        src: Readable[T],
        epoch: Epochs = None,
        when_full: WhenFull = "wait",
        start: Literal["now", "ready"] = "now",
        **options: Unpack[StepOptions],
    ) -> "TSet[T]":
        """Read records from a source such as `ice.io.Lines(path)`. Its position is committed with what it has read.

        `epoch` divides the records into epochs, for each of which reductions and joins start afresh. It is a length in
        seconds, or a function that gives a record's epoch as a number that never falls, or "each": then each record is
        an epoch, which closes at once. Without it, a bounded source has one epoch, and an endless one cannot be
        followed by steps that work epoch by epoch.

        A source pauses while its consumers are behind. With `when_full="drop"` it reads on, and drops the newest of
        the records that they cannot take within `buffer_seconds`; with "latest" it drops the oldest. It counts them.

        With `start="ready"` it is first opened when every other instance has run `on_start`, such as to load a model.
        """
        point = actors.source(self._builder, src, epoch, when_full, options)
        self._builder.wiring.set_start(point.ports[0].actor, start)
        return TSet(self, point)

    def setting(self, name: str, default: T) -> Setting[T]:
        """Declare a value that steps read as `.value`, and that `iceflow set` changes while the flow runs.

        The default gives the setting its type. A value that has been set is stored, and outlasts restarts.
        """
        return declare(self._deferred.settings, name, default)

    def actor(self, actor: Actor, **options: Unpack[StepOptions]) -> str:
        """Add an `ice.Actor`, and return its name for `connect` and `output`. Each instance runs its own copy.

        An actor that is added in the body of an `iterate` is part of that loop.
        """
        return self._builder.add_actor(actor, type(actor).__name__.lower(), options)

    def connect(self, source: "str | TSet[Any]", target: str, link: Link | None = None, feedback: bool = False) -> None:
        """Connect a TSet, or an actor's output, to an actor's input.

        A port is written "actor.port", or just "actor" if that has only one. `link` is "direct", "partition",
        "broadcast" or "keyed_partition", as with the TSet methods of those names. The edge that closes a cycle must
        have `feedback`, and adds 1 to the loop counter of each record that crosses it.
        """
        point = point_of(source if isinstance(source, TSet) else self.output(source))
        actor, port = self._builder.wiring.find(target, "input")
        point.check_flow(self._builder, actor)
        point.feed(actor, port, link, feedback=feedback)

    def output(self, port: str) -> "TSet[Any]":
        """Return the records that an actor sends on an output, written "actor.port" or just "actor"."""
        return TSet(self, self._builder.point_at(self._builder.wiring.find(port, "output")))

    def compile(self, params: Mapping[str, object] | None = None) -> Program:
        """Check the whole graph, and return it in the form that nodes run. This method is not public.

        `params` are the parameters that the flow was built from. All nodes must agree on them, except on secrets.
        """
        return self._deferred.compile(self._deferred.needed(), params)

    def run(
        self,
        workers: int = 1,
        state: str | PathLike[str] | None = None,
        timeout: float | None = None,
        trace: str | PathLike[str] | None = None,
        *,
        upgrade: bool = False,
        drop: Sequence[str] = (),
        restore: str | PathLike[str] | None = None,
        replicas: int = 1,
        failover: float | str | timedelta = DEFAULT_FAILOVER_SECONDS,
    ) -> dict[str, Any]:
        """Run the flow to its end on `workers` processes of this machine, and return the run's report.

        With `state`, a directory, the run commits its progress there, and a run that was interrupted resumes where it
        was. `timeout` is in seconds. Unnamed steps that lead to no sink or actor do not run. Raises `FlowError` if the
        flow fails. `trace` is a file for the times of each object, which `iceflow trace` reads.

        With `upgrade`, the run in `state` goes on with this flow although it has changed, and discards the state of the
        steps in `drop`. `restore` is a snapshot's directory, from which a new run begins. After `iceflow stop`, the
        call returns a report that is not `done`.

        `replicas` is how many workers hold each instance's state, for the steps that have no such option of their own.
        Backups take over from a worker that has been silent for the time `failover`, unless that is "off".
        """
        options = {"trace": trace, "upgrade": upgrade, "drop": drop, "restore": restore}
        backups = {"replicas": replicas, "failover": failover}
        return self._deferred.run(self._deferred.needed(), workers, state, timeout, **options, **backups)


class TSet(Generic[T]):
    """The records at one point of a flow, like Flink's `DataStream`. Each step returns a new TSet.

    Every record has a tag: its epoch, a counter for each loop that it is in, and the flow's dimensions. Steps keep the
    tag. Reductions and joins work on each tag separately. A tag is complete when no more of its records can arrive.

    A step commits its state and its output together, so each record counts exactly once, also across crashes. A
    function may nevertheless be called again after a crash. Functions are `def`, which may block, or `async def`.
    They may change their record in place; no other branch of the flow sees that.

    Every step takes these options:

    - `name`: its name in errors, reports and NDN names.
    - `instances`: its parallelism, or `{"min": 1, "max": 4}` to scale automatically. The default is 1 for sources,
      sinks, actors, `reduce` and `gather`, and otherwise that of its input.
    - `on_error`: what a record that it cannot handle leads to: "fail" (the default), "skip", or "divert" to `errors`.
    - `buffer_bytes`, `buffer_seconds`, `prefetch`: how much input may be under way.
    - `retain`, `public`: how long its output stays fetchable by other programs, and whether it is left unencrypted.
    - `index`: whether other programs can find its latest retained record, and that of each key, by name.
    - `max_age`: input that was committed longer ago than this is dropped, and counted.
    - `requires`: the labels, such as `["gpu"]`, that a node must have in order to run it.
    - `replicas`: how many nodes hold each instance's state, counting the one that runs it. The default is the run's.

    A stateless step with no option but `on_error` is fused: it runs inside the actor before it, like a chained
    operator in Flink. Any other step is an actor of its own.
    """

    def __init__(self, flow: Flow, point: FlowPoint) -> None:
        self._flow, self._point = flow, point

    @property
    def flow(self) -> Flow:
        """The flow that this TSet belongs to."""
        return self._flow

    @property
    def instances(self) -> int:
        """The number of instances that produce this TSet, which is the next step's default."""
        return self._point.instances

    @property
    def late(self) -> "TSet[Any]":
        """The side output for late records.

        On the result of `with_time`, it has the records that are behind the watermark; once it is read, they no longer
        appear in that result. On the result of a window step, it has the pairs that came too late for every window.
        On that of `process`, `join_asof`, or a `join` or `distinct` with `within`, it has every late record.
        """
        refusal = (
            "`late` belongs to the TSet that with_time or a window returns, or that of process, join_asof, "
            "distinct(within=...) or a join with a finite `within`"
        )
        return self._at(self._point.side_output("late", refusal))

    @property
    def early(self) -> "TSet[T]":
        """The side output of `window(..., early=)`: the running results of the open windows that have changed."""
        refusal = "`early` belongs to the result of a window that was given `early`, as in window(w, early=1).gather()"
        return self._at(self._point.side_output("early", refusal))

    @property
    def errors(self) -> "TSet[dict[str, Any]]":
        """The side output of a step with `on_error="divert"`: a dict of `step`, `record` and `error` per bad record."""
        refusal = '`errors` belongs to the TSet that a step with on_error="divert" returns'
        return self._at(self._point.side_output(ERRORS, refusal))

    @overload
    def map(self, fn: Callable[[T], Awaitable[U]], **options: Unpack[CallOptions]) -> "TSet[U]": ...
    @overload
    def map(self, fn: Callable[[T], U], **options: Unpack[CallOptions]) -> "TSet[U]": ...
    @overload
    def map(self, fn: Callable[..., Awaitable[U]], inputs: Inputs, **options: Unpack[CallOptions]) -> "TSet[U]": ...
    @overload
    def map(self, fn: Callable[..., U], inputs: Inputs, **options: Unpack[CallOptions]) -> "TSet[U]": ...
    def map(
        self,
        fn: Callable[..., Any],
        inputs: Inputs | None = None,
        *,
        concurrency: int = 1,
        timeout: float | timedelta | None = None,
        retries: int = 0,
        **options: Unpack[StepOptions],
    ) -> "TSet[Any]":
        """Replace each record by `fn(record)`.

        `inputs` are side inputs, like Flink's broadcast variables: `fn` gets each as a keyword argument. A cached TSet
        arrives whole, in the form that `cache` was given. Any other arrives as the list of its records that have this
        record's tag; if it is bounded and has only one epoch, it holds for all epochs. Records wait for their inputs.

        Each instance makes up to `concurrency` calls at once, and sends the results in the order of the records. A call
        that raises, or takes more than `timeout` seconds, is tried up to `retries` more times. If it still fails, its
        record is a bad one for `on_error`. With any of these three, a `def` runs on threads.
        """
        limits = stateless.call_limits("map", concurrency, timeout, retries)
        return self._function("map", fn, options, inputs, limits=limits)

    @overload
    def flat_map(self, fn: Callable[[T], Many[U]], **options: Unpack[CallOptions]) -> "TSet[U]": ...
    @overload
    def flat_map(self, fn: Callable[..., Many[U]], inputs: Inputs, **options: Unpack[CallOptions]) -> "TSet[U]": ...
    def flat_map(
        self,
        fn: Callable[..., Any],
        inputs: Inputs | None = None,
        *,
        concurrency: int = 1,
        timeout: float | timedelta | None = None,
        retries: int = 0,
        **options: Unpack[StepOptions],
    ) -> "TSet[Any]":
        """Replace each record by all those that `fn(record)` returns or yields. For the arguments, see `map`.

        A string, a dict or a data frame is refused as a result, since it may be meant as one record.
        """
        limits = stateless.call_limits("flat_map", concurrency, timeout, retries)
        return self._function("flat_map", fn, options, inputs, limits=limits)

    @overload
    def filter(self, fn: Callable[[T], object], **options: Unpack[CallOptions]) -> "TSet[T]": ...
    @overload
    def filter(self, fn: Callable[..., object], inputs: Inputs, **options: Unpack[CallOptions]) -> "TSet[T]": ...
    @overload
    def filter(self, fn: "pc.Expression", **options: Unpack[StepOptions]) -> "TSet[T]": ...
    def filter(
        self,
        fn: Any,
        inputs: Inputs | None = None,
        *,
        concurrency: int = 1,
        timeout: float | timedelta | None = None,
        retries: int = 0,
        **options: Unpack[StepOptions],
    ) -> "TSet[T]":
        """Keep the records for which `fn(record)` is true. For the arguments, see `map`.

        `fn` may also be a `pyarrow.compute` expression, which works on whole columns, or on dict rows.
        """
        limits = stateless.call_limits("filter", concurrency, timeout, retries)
        if columns.is_expression(fn):
            if inputs or limits:
                raise GraphError(
                    "`inputs`, `concurrency`, `timeout` and `retries` are for a function, not an expression"
                )
            return self._at(columns.filter_by(self._point, fn, options))
        columns.check_condition(fn)
        return self._function("filter", fn, options, inputs, limits=limits)

    def branch(self, fn: Callable[[T], object], **options: Unpack[StepOptions]) -> "tuple[TSet[T], TSet[T]]":
        """Return the records for which `fn(record)` is true, and the others. `fn` is called once for each record."""
        true, false = stateless.branch(self._point, fn, options)
        return self._at(true), self._at(false)

    def inspect(self, fn: Callable[[T], object] = print, **options: Unpack[StepOptions]) -> "TSet[T]":
        """Call `fn` with a copy of each record, and return the same records. In `Flow.run` it needs no later step."""
        return self._at(stateless.inspect(self._point, fn, options))

    def take(self, n: int, **options: Unpack[StepOptions]) -> "TSet[T]":
        """Return the first `n` records, all in epoch 0. The result is bounded, even if this TSet is endless.

        After that, the steps and sources before it stop, unless something else needs them.
        """
        from iceflow.compile.steps.order import take

        return self._at(take(self._point, n, options))

    def key_by(self, fn: Callable[[T], K], **options: Unpack[StepOptions]) -> "TSet[tuple[K, T]]":
        """Turn each record into the pair `(fn(record), record)`.

        Unlike Flink's `keyBy`, this moves no record. Keyed steps take any `(key, value)` pairs, and shuffle them.
        """
        return self._function("key_by", fn, options)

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
        """Call `fn` with lists of records, and send on those that it returns or yields. For `inputs`, see `map`.

        A list has records of one tag that have already arrived, at most `size`. The step never waits to fill one, so
        results must not depend on where the lists are cut.
        """
        if size is not None and (type(size) is not int or size < 1):
            raise GraphError(f"`size` of map_batch is a number of records, at least 1, not {size!r}")
        return self._function("map_batch", fn, options, inputs, size)

    def select(self, /, *names: str, **computed: Any) -> "TSet[dict[str, Any]]":
        """Keep the named columns of dict rows or of columns, and add one for each keyword.

        A keyword's value is a `pyarrow.compute` expression, or the name of a column that is to be renamed. Keywords
        such as `name` are the step's options, unless their value is an expression.
        """
        return self._at(columns.select(self._point, names, computed))

    def map_arrow(self, fn: "Callable[[pa.Table], Any]", **options: Unpack[StepOptions]) -> "TSet[dict[str, Any]]":
        """Call `fn` with tables of records, and send on the rows of the table, Polars or pandas frame that it returns.

        As for `map_batch`, results must not depend on where the tables are cut.
        """
        return self._at(columns.map_arrow(self._point, fn, options))

    def group_by(self, *names: str, **options: Unpack[StepOptions]) -> "Grouped":
        """Group dict rows or columns by their values in the named columns. Follow this with `window` or `aggregate`."""
        from iceflow.compile.steps.columns.aggregation import GroupedPoint

        return Grouped(self._flow, GroupedPoint.of(self._point, names, options))

    def reduce(self, fn: Callable[[T, T], T | Awaitable[T]], **options: Unpack[StepOptions]) -> "TSet[T]":
        """Reduce all the records of each tag to one, which is sent when the tag is complete.

        `fn` must be associative and commutative, since each instance first reduces its own records. A tag without
        records gives nothing. Unlike Flink's `reduce`, this sends no running results; for those, use `stateful`.
        """
        return self._at(collectives.reduce(self._point, fn, options))

    def all_reduce(self, fn: Callable[[T, T], T | Awaitable[T]], **options: Unpack[StepOptions]) -> "TSet[T]":
        """Like `reduce`, but every instance gets a copy of the result. In a side input the copies count once.

        In a worker program each instance finishes the reduction itself, so `fn` must be deterministic.
        """
        check_function("all_reduce", fn)
        return self._at(self._point.builder.all_reduce(self._point, fn, options))

    def gather(self, **options: Unpack[StepOptions]) -> "TSet[list[T]]":
        """Put all the records of each tag into one list, in any order, which is sent when the tag is complete.

        A tag without records gives nothing. The list must not exceed the limit on the size of a record.
        """
        return self._at(collectives.gather(self._point, options))

    def all_gather(self, **options: Unpack[StepOptions]) -> "TSet[list[T]]":
        """Like `gather`, but every instance gets a copy of the list. In a side input the copies count once."""
        return self._at(self._point.builder.all_gather(self._point, options))

    def keyed_gather(
        self: "TSet[tuple[K, V]]", memory_bytes: int | str = "64MiB", **options: Unpack[StepOptions]
    ) -> "TSet[tuple[K, list[V]]]":
        """Group pairs by key, and send `(key, values)` for each key when their tag is complete.

        An instance spills what exceeds `memory_bytes` to its store. The values of one key must fit in memory.
        """
        return self._at(keyed.gather(self._point, memory_bytes, options))

    def keyed_reduce(
        self: "TSet[tuple[K, V]]", fn: Callable[[V, V], V | Awaitable[V]], **options: Unpack[StepOptions]
    ) -> "TSet[tuple[K, V]]":
        """Reduce the values of each key, and send `(key, value)` when their tag is complete.

        `fn` must be associative and commutative, since it also runs as a combiner before the shuffle.
        """
        return self._at(keyed.reduce(self._point, fn, options))

    def stateful(
        self: "TSet[tuple[K, V]]",
        fn: Callable[[Any, V], tuple[Any, Iterable[U]] | Awaitable[tuple[Any, Iterable[U]]]],
        initial: Any = None,
        ttl: float | timedelta | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, U]]":
        """Process pairs with one durable state for each key, like a keyed process function with a `ValueState`.

        `fn(state, value)` returns `(new_state, outputs)`, and each output is sent as `(key, output)`. A key starts with
        a copy of `initial`. State lasts across epochs, and a record waits until all earlier epochs are complete.

        A key's state is forgotten `ttl` after its last value: in event time after `with_time`, and otherwise on the
        clock. Return `ice.DROP` as the state to forget it at once.
        """
        return self._at(per_key.stateful(self._point, fn, initial, ttl, options))

    def process(
        self: "TSet[tuple[K, V]]",
        on_value: Callable[[KeyContext[K], V], Outputs[U]],
        on_timer: Callable[[KeyContext[K], str], Outputs[U]] | None = None,
        initial: Any = None,
        ttl: float | timedelta | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, U]]":
        """Process pairs with a durable state and timers for each key, like Flink's `KeyedProcessFunction`.

        `on_value(ctx, value)` and `on_timer(ctx, name)` yield or return outputs, or return None. Each output is sent as
        `(key, output)`. A key's state begins as a copy of `initial`. State and timers go `ttl` after its last value.

        After `with_time`, a key's values and event timers come in order of event time, and a timer after the values of
        its own time. So a value waits for the watermark, and one that is behind it is late, as for windows. Without
        `with_time`, values come in the order that `stateful` has.
        """
        return self._at(per_key.process(self._point, on_value, on_timer, initial, ttl, options))

    def with_time(
        self,
        fn: Callable[[T], Any] | str,
        lateness: float | timedelta | None = None,
        idle: float | timedelta | None = None,
        *,
        unit: Literal["s", "ms", "us", "ns"] = "s",
        max_ahead: float | timedelta | None = None,
        late: Literal["fail", "drop"] = "fail",
        **options: Unpack[StepOptions],
    ) -> "TSet[T]":
        """Assign event times and generate watermarks, like Flink's `assignTimestampsAndWatermarks`.

        `fn(record)` gives the time, as an aware datetime or a number of `unit` since 1970; or `fn` is the name of the
        column that has it. Each split, which is what one instance of a source reads or one file of a glob, has its own
        watermark. If earlier steps have dealt its records out, they are first put back in order. Lengths of time are
        seconds or timedeltas.

        - `lateness`: how far the watermark stays behind the split's greatest time. A record behind the watermark is
          late. The default is 0 for endless sources and pipes. For other sources there is no limit, so nothing is
          late and windows close when the input ends.
        - `late`: a late record that no window takes, and that is not read from `.late`, fails the flow. With "drop" it
          is discarded and counted.
        - `idle`: once a split has had no record for this long, its time advances with the clock.
        - `max_ahead`: a record that is further ahead than this of both the clock and its split is handled by
          `on_error`. The default is a day for endless sources, and otherwise no limit.
        """
        from iceflow.compile.steps.windows import with_time

        limits = {"lateness": lateness, "idle": idle, "max_ahead": max_ahead}
        return self._at(with_time(self._point, fn, limits, unit, late, options))

    def window(self: "TSet[tuple[K, V]]", window: "Window", early: float | timedelta | None = None) -> "Windowed[K, V]":
        """Group pairs by key and by window: `ice.Fixed`, `ice.Sliding`, `ice.Sessions` or `ice.Count`.

        Except for `Count`, the pairs must come from `with_time`. Follow this with `reduce`, `fold`, `gather` or `join`.
        With `early`, the result's `.early` has the running value of each window that changed, that often on the clock.
        """
        from iceflow.compile.steps.windows import WindowedPoint

        return Windowed(self._flow, WindowedPoint(self._point, window, early))

    def merge(self, *others: "TSet[T]", **options: Unpack[StepOptions]) -> "TSet[T]":
        """Return all the records of this TSet and of `others`, duplicates included, like Flink's `union`."""
        return self._at(stateless.merge(self._point, [point_of(other, "merge") for other in others], options))

    def distinct(
        self,
        key: Callable[[T], Any] | None = None,
        within: float | timedelta | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[T]":
        """Drop the records that equal an earlier one of the same tag, or whose `key(record)` does.

        With `within`, it works across epochs: a record is dropped if an equal one was passed on less than that long
        before it. After `with_time` that is in order of event time, and otherwise on the clock.
        """
        return self._at(per_key.distinct(self._point, key, within, options))

    @overload
    def join(
        self: "TSet[tuple[K, V]]",
        other: "TSet[tuple[K, U]]",
        how: Literal["inner"] = "inner",
        within: joins.Within = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V, U]]]": ...
    @overload
    def join(
        self: "TSet[tuple[K, V]]",
        other: "TSet[tuple[K, U]]",
        how: Literal["left"],
        within: joins.Within = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V, U | None]]]": ...
    @overload
    def join(
        self: "TSet[tuple[K, V]]",
        other: "TSet[tuple[K, U]]",
        how: Literal["right"],
        within: joins.Within = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V | None, U]]]": ...
    @overload
    def join(
        self: "TSet[tuple[K, V]]",
        other: "TSet[tuple[K, U]]",
        how: Literal["outer"],
        within: joins.Within = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V | None, U | None]]]": ...
    def join(
        self, other: "TSet[Any]", how: str = "inner", within: joins.Within = None, **options: Unpack[StepOptions]
    ) -> "TSet[Any]":
        """Give `(key, (left, right))` for each pair here and each in `other` that have the same key and tag.

        With `how="left"`, a pair here without a match gives `(key, (left, None))`. "right" does that for `other`, and
        "outer" for both. A tag's state is freed when the tag is complete.

        With `within=(before, after)`, or one length for both, it is an interval join like Flink's. It matches across
        epochs the values whose event times have `left - before <= right <= left + after`, and frees them as the
        watermark passes. `within=math.inf` needs no event times, and keeps all values.
        """
        return self._at(joins.join(self._point, point_of(other, "join"), how, within, options))

    @overload
    def join_asof(
        self: "TSet[tuple[K, V]]",
        other: "TSet[tuple[K, U]]",
        how: Literal["inner"] = "inner",
        within: float | timedelta | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V, U]]]": ...
    @overload
    def join_asof(
        self: "TSet[tuple[K, V]]",
        other: "TSet[tuple[K, U]]",
        how: Literal["left"],
        within: float | timedelta | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V, U | None]]]": ...
    def join_asof(
        self,
        other: "TSet[Any]",
        how: str = "inner",
        within: float | timedelta | None = None,
        **options: Unpack[StepOptions],
    ) -> "TSet[Any]":
        """Give `(key, (left, right))` for each pair here, with the key's latest value in `other` at or before its time.

        Both need event times. A value that is older than `within` does not match, and is freed. With `how="left"`, a
        pair without a match gives `(key, (left, None))`. A result is sent when the watermark has passed its time.
        """
        return self._at(joins.join_asof(self._point, point_of(other, "join_asof"), how, within, options))

    @overload
    def lookup(
        self: "TSet[tuple[K, V]]",
        table: "TSet[tuple[K, U]]",
        how: Literal["left"] = "left",
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V, U | None]]]": ...
    @overload
    def lookup(
        self: "TSet[tuple[K, V]]",
        table: "TSet[tuple[K, U]]",
        how: Literal["inner"],
        **options: Unpack[StepOptions],
    ) -> "TSet[tuple[K, tuple[V, U]]]": ...
    def lookup(self, table: "TSet[Any]", how: str = "left", **options: Unpack[StepOptions]) -> "TSet[Any]":
        """Give `(key, (value, found))` for each pair here, where `found` is the key's last value in `table`, or None.

        With `how="inner"`, a pair whose key is not in the table gives nothing. A bounded table is read whole first. An
        endless one is read as far as it goes at the start, and then answers with what it has so far.
        """
        return self._at(joins.lookup(self._point, point_of(table, "lookup"), how, options))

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
        """Send the records round a loop, until none is left or for `rounds` rounds.

        `body(loop, tset)` is called once, to add the loop's steps. It returns `again`, the TSet that goes into the next
        round, or `(again, out)`. The loop's result is the `out` of every round, or else the `again` of the last.

        The round is part of each record's tag, so a reduction in the body sees exactly one round. There is no barrier:
        rounds overlap unless a step waits for its tag to be complete. The options apply to the loop's first actor.
        """
        from iceflow.compile.steps.loops import iterate

        check_function("iterate", body)

        def add_body(head: FlowPoint) -> list[FlowPoint]:
            result, name = body(Loop(head), self._at(head)), head.ports[0].actor
            parts = result if isinstance(result, tuple) and len(result) == 2 else (result,)
            if not all(isinstance(part, TSet) for part in parts):
                wanted = "the TSet `again`, or `(again, out)`"
                raise GraphError(f"the body of {name!r} must return {wanted}, not {result!r}", name)
            return [point_of(part) for part in parts]

        return self._at(iterate(self._point, add_body, rounds, options))

    def apply(self, actor: Actor, **options: Unpack[StepOptions]) -> "TSet[Any]":
        """Pass the records through an `ice.Actor` with one input and one output, like Flink's `process`."""
        return self._at(actors.apply(self._point, actor, type(actor).__name__.lower(), options))

    def sink(self, sink: Writable[T], **options: Unpack[StepOptions]) -> None:
        """Write the records to a sink such as `ice.io.Jsonl(path)`.

        Whether each is written exactly once or at least once across crashes depends on the sink.
        """
        actors.sink(self._point, sink, options)

    def cache(self, as_: Callable[[list[T]], Any] = list, **options: Unpack[StepOptions]) -> "TSet[T]":
        """Return the same records, to be computed only once.

        Later runs of this flow read them back, unless a run has `state` or they come after `with_time`. As a side
        input, the result is `as_(records)` for the list of all its records of every epoch, so it must be bounded.
        """
        return self._at(stateless.cache(self._point, as_, options))

    def collect(
        self, workers: int = 1, state: str | PathLike[str] | None = None, timeout: float | None = None
    ) -> list[T]:
        """Run the steps that this TSet and the flow's sinks need, and return its records in any order.

        The arguments are those of `Flow.run`. A sink that an earlier run has completed is not written again.
        """
        return [
            record for batch in self._batches("collect", workers, state, timeout) for record in batch.as_rows().rows
        ]

    def to_arrow(
        self, workers: int = 1, state: str | PathLike[str] | None = None, timeout: float | None = None
    ) -> "pa.Table":
        """Do as `collect` does, but return a `pyarrow.Table`. The records must be dict rows or columns."""
        require_arrow("to_arrow")
        from iceflow.codec.columns.tables import whole_table

        batches = RecordBatch.joined(self._batches("to_arrow", workers, state, timeout))
        return whole_table(
            [batch.rows if batch.columns is None else batch.columns for batch in batches], self._point.schema
        )

    def direct(self) -> "TSet[T]":
        """Have each instance feed the next step's instance of the same number, like Flink's `forward`.

        This is the default between equal, fixed numbers of instances, and is refused between any others.
        """
        return self._at(self._point.linked("direct"))

    def partition(self) -> "TSet[T]":
        """Send each record to any one instance of the next step, like `rebalance`, but avoid those that are behind."""
        return self._at(self._point.linked("partition"))

    def broadcast(self) -> "TSet[T]":
        """Send each record to every instance of the next step."""
        return self._at(self._point.linked("broadcast"))

    def keyed_partition(self) -> "TSet[T]":
        """Send pairs with equal keys to the same instance of the next step. Keyed steps do this by themselves."""
        return self._at(self._point.linked("keyed_partition"))

    def __iceflow_point__(self) -> FlowPoint:
        return self._point

    def _at(self, point: FlowPoint) -> "TSet[Any]":
        return TSet(self._flow, point)

    def _batches(
        self, action: str, workers: int, state: str | PathLike[str] | None, timeout: float | None
    ) -> Iterable[RecordBatch]:
        if self._point.loops:
            raise GraphError(f"{action} cannot be called in a loop; return the TSet from the body as `out`")
        return self._point.builder.collect(self._point, workers, state, timeout)

    def _function(
        self,
        kind: str,
        fn: Any,
        options: StepOptions,
        inputs: Inputs | None = None,
        size: int | None = None,
        limits: CallLimits | None = None,
    ) -> "TSet[Any]":
        inputs = inputs or {}
        if not isinstance(inputs, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in inputs):
            raise GraphError(f"`inputs` of {kind} maps the names of the function's keyword arguments to TSets")
        points = {name: point_of(side, f"the input {name!r} of {kind}") for name, side in inputs.items()}
        return self._at(stateless.add_function(self._point, kind, fn, options, points, size, limits))


def point_of(tset: TSet[Any], step: str = "a step") -> FlowPoint:
    """Return the point that `tset` wraps. If it is no TSet, raise an error which says that `step` needs one."""
    if not isinstance(tset, TSet):
        raise GraphError(f"{step} takes a TSet, not {type(tset).__name__}; for a list use ice.io.Items")
    return tset.__iceflow_point__()


WindowResults: TypeAlias = TSet[tuple[tuple[K, tuple[float, float]], V]]


class Windowed(Generic[K, V]):
    """Pairs that are grouped by key and window, like Flink's `WindowedStream`.

    Each result is `((key, (start, end)), value)`, with the bounds in Unix seconds. It is sent once, when the watermark
    reaches `end` or the input ends, and is never updated. A key's results are sent in the order of their windows.
    The bounds of a `Count` window are positions, and its result is sent when it is full or the input ends.
    """

    def __init__(self, flow: Flow, point: "WindowedPoint") -> None:
        self._flow, self._point = flow, point

    def reduce(self, fn: Callable[[V, V], V | Awaitable[V]], **options: Unpack[StepOptions]) -> WindowResults[K, V]:
        """Reduce the values of each key and window as they arrive. `fn` must be associative and commutative."""
        return TSet(self._flow, self._point.reduce(fn, options))

    def fold(
        self,
        initial: U,
        add: Callable[[U, V], U | Awaitable[U]],
        merge: Callable[[U, U], U | Awaitable[U]],
        **options: Unpack[StepOptions],
    ) -> WindowResults[K, U]:
        """Fold the values of each key and window into an accumulator, like Flink's `aggregate`.

        `add(acc, value)` and `merge(acc, other)` return the new accumulator, and may change `acc` in place. Parts of a
        window are folded separately and in any order, each from its own copy of `initial`, and are then merged.
        """
        return TSet(self._flow, self._point.fold(initial, add, merge, options))

    def gather(self, **options: Unpack[StepOptions]) -> WindowResults[K, list[V]]:
        """Give the values of each key and window as a list, in the order of their event times."""
        return TSet(self._flow, self._point.gather(options))

    @overload
    def join(
        self, other: "TSet[tuple[K, U]] | Windowed[K, U]", how: Literal["inner"] = ..., **options: Unpack[StepOptions]
    ) -> WindowResults[K, tuple[V, U]]: ...
    @overload
    def join(
        self, other: "TSet[tuple[K, U]] | Windowed[K, U]", how: Literal["left"], **options: Unpack[StepOptions]
    ) -> WindowResults[K, tuple[V, U | None]]: ...
    @overload
    def join(
        self, other: "TSet[tuple[K, U]] | Windowed[K, U]", how: Literal["right"], **options: Unpack[StepOptions]
    ) -> WindowResults[K, tuple[V | None, U]]: ...
    @overload
    def join(
        self, other: "TSet[tuple[K, U]] | Windowed[K, U]", how: Literal["outer"], **options: Unpack[StepOptions]
    ) -> WindowResults[K, tuple[V | None, U | None]]: ...
    def join(self, other: Any, how: str = "inner", **options: Unpack[StepOptions]) -> Any:
        """Give the value `(left, right)` for each pair here and each in `other` that have the same key and window.

        `other` is a TSet of pairs with event times, or a `Windowed` with the same windows. With `how="left"`, a pair
        without a match gives `(left, None)`. "right" does that for `other`, and "outer" for both.
        """
        right = other.__iceflow_point__() if isinstance(other, Windowed) else point_of(other, "join")
        return TSet(self._flow, self._point.join(right, how, options))

    def __iceflow_point__(self) -> "WindowedPoint":
        return self._point


class Grouped:
    """Dict rows or columns that are grouped by some of their columns, and perhaps by window, as by SQL's `GROUP BY`."""

    def __init__(self, flow: Flow, point: "GroupedPoint") -> None:
        self._flow, self._point = flow, point

    def window(self, window: "Window", early: float | timedelta | None = None) -> "Grouped":
        """Group by window too. The arguments are those of `TSet.window`."""
        return Grouped(self._flow, self._point.window(window, early))

    def aggregate(self, /, **aggregates: Any) -> TSet[dict[str, Any]]:
        """Give a dict row for each group: its key columns, `start` and `end` if it has a window, and the aggregates.

        Each keyword names a result, and its value comes from `ice.agg`. The other keywords are the step's options.
        Without a window, the groups of each tag are sent when the tag is complete.
        """
        return TSet(self._flow, self._point.aggregate(aggregates))


class Loop:
    """The first argument of the body of `TSet.iterate`."""

    def __init__(self, head: FlowPoint) -> None:
        self._head = head

    def enter(self, tset: TSet[T]) -> TSet[T]:
        """Bring in a TSet from outside the loop. Its records are present in every round of their own epoch.

        A `join` with the result shuffles and indexes those records only once. Other steps get them anew in each round.
        """
        from iceflow.compile.steps.loops import enter

        if not isinstance(tset, TSet) or point_of(tset).builder is not self._head.builder:
            raise GraphError("loop.enter takes a TSet of the same flow")
        return TSet(tset.flow, enter(self._head, point_of(tset)))
