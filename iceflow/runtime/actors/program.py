"""`Program`: a compiled flow. It is the graph, together with each actor's code and the steps that are fused into it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from iceflow.model.errors import ConfigError, IceFlowError
from iceflow.model.graph import Graph
from iceflow.model.options import OnError
from iceflow.model.secrets.redaction import redact_quoted
from iceflow.model.times import BEFORE_ALL
from iceflow.runtime.actors.actor import Actor

ERRORS = "errors"  # the output of an actor that diverts bad records
LARGEST_SLICE = 2048  # the most records that a step is given at once, unless it says otherwise

# What a step does to records, which decides when they must be copied or checked.
Role: TypeAlias = Literal[
    "map",  # a user's function makes a new record of each
    "expand",  # a user's function makes any number of each, and may return one object several times
    "select",  # a user's function looks at each, and the same records go on
    "route",  # the engine wraps or selects records on their way to the next actor
    "key",  # the same, for records that must be (key, value) pairs
]


class Transform(msgspec.Struct, frozen=True):
    """A stateless step that is fused into its producer. It reads the output `source`, and makes the output `to`."""

    step: str
    source: str
    to: str
    apply: Callable[[Any], Any]  # from a `RecordBatch` to another, or to an awaitable of one
    batch: int | None = LARGEST_SLICE  # the most records in one call, so that a chain's results stay in the CPU's cache
    per_record: bool = False  # it treats each record by itself, and keeps the event times in step
    role: Role = "map"
    on_error: OnError = "fail"
    errors: str | None = None  # the output for the records that it diverts
    takes_columns: bool = False  # it works on whole batches of either form, and changes no record
    gives_columns: bool = False  # it does so even when it is given rows

    @property
    def side_outputs(self) -> tuple[str, ...]:
        """Its side outputs, which are all but `to`."""
        return () if self.errors is None else (self.errors,)


class RecordCalls(msgspec.Struct, frozen=True):
    """The `apply` of a step that calls a function on each record. Its parts let `on_error` go on after a bad one."""

    whole: Callable[[Any], Any]  # does all of it, for a batch without bad records
    call: Callable[[Any], Any]  # the function, which may return a coroutine
    finish: Callable[[Any, list[Any]], Any]  # makes the step's batch from a batch and the result for each record
    check: Callable[[Any], Any] | None = None  # converts one result, or raises, so that `finish` cannot fail

    def __call__(self, batch: Any) -> Any:
        return self.whole(batch)


class Expand(Transform, frozen=True):
    """A `flat_map`, or unless it is `per_record` a `map_batch`. Its results are taken a piece at a time.

    Its `apply` is the user's function itself, which gets a record or a list of them.
    """

    check_results: Callable[[Any], None] = lambda results: None  # raises unless they are several records
    awaits: bool = False  # the function is an `async def`
    copies_results: bool = False  # the function may return objects that it also keeps


class FeedBack(Transform, frozen=True):
    """The last step of a loop's body that runs wholly in the loop's head. Only the head's feedback edge reads it."""


class Stamp(Transform, frozen=True):
    """A `with_time` step.

    Its `apply` returns rows with what the user's function gave for each in `times`, and columns with their event times.
    """

    late: str = ""  # the output for late records
    unit: str = "s"  # of the times that are numbers
    lateness: int | None = 0  # in microseconds; None if nothing is late, and windows close when the input ends
    max_ahead: int | None = None  # in microseconds
    idle: float | None = None  # in seconds
    drops_late: bool = False  # late records that no window takes may be dropped
    # Which of `lateness` and `max_ahead` were not given, and so follow from the source.
    defaults: frozenset[str] = frozenset()
    late_is_read: bool = True  # something reads the output `late`, so late records go there and not on to `to`
    alone: bool = True  # no other instance in the flow assigns event times
    told_of_splits: bool = False  # its source reads several splits on one instance, and sends `SplitNews`
    in_source: bool = True  # if not, only `SplitNews` can tell it of silence
    first_watermark: int = BEFORE_ALL  # an upgrade has added it, ahead of steps that have got this far
    # After a `Reorder` with several origins: this step with the limits for each of them, by the origin's number.
    by_origin: Mapping[int, "Stamp"] = {}

    @property
    def needs_order(self) -> bool:
        """Whether what it does with a record depends on the records before it in its split."""
        return self.lateness is not None or self.max_ahead is not None

    @property
    def side_outputs(self) -> tuple[str, ...]:
        return (self.late, *super().side_outputs)


class Place(Transform, frozen=True):
    """A step in a source that gives each record its *place*, which travels as an event time would, up to a `Reorder`.

    Each instance of the step is an *origin*, and has a number. A place is a rising count times `origins`, plus that.
    """

    news: str | None = None  # the output for the source's `SplitNews`, which gets places too
    tells_silence: bool = False  # a `with_time` after the `Reorder` may have `idle`
    has_splits: bool = False  # its source sends `SplitNews` after each read
    first_origin: int = 0  # the number of instance 1
    origins: int = 1  # how many there are in the flow
    first_watermark: int = BEFORE_ALL  # see `Stamp`

    @property
    def side_outputs(self) -> tuple[str, ...]:
        return () if self.news is None else (self.news,)


class Combine(msgspec.Struct, frozen=True):
    """A fused step that merges the values of equal keys over a whole commit, ahead of a keyed shuffle."""

    step: str
    source: str
    to: str
    merge: Callable[[Any, Any], Any]
    # Ahead of a window, only values in one pane may merge, into `(key, (time, value))`. This function takes the
    # records' event times, and returns the time of each one's pane and the indices of those that must not be merged.
    panes: Callable[[list[int]], tuple[list[int], set[int]]] | None = None
    # Ahead of a window's fold, this makes an accumulator of a pane's first value, and `merge` adds the others to that.
    # What is sent is then marked: `(1, accumulator)`, or `(0, value)` if it was not merged.
    first: Callable[[Any], Any] | None = None
    side_outputs: tuple[str, ...] = ()
    takes_columns: bool = False


Fused: TypeAlias = Transform | Combine


def takes_batches(step: Fused) -> bool:
    """Whether the step is a `map_batch` whose function may get more than one record."""
    return isinstance(step, Transform) and not step.per_record and step.role != "route" and step.batch != 1


class ReducedCache(NamedTuple):
    """A call of `all_reduce` on a cache that an earlier run had filled. Only `iceflow.migration` needs to know."""

    root: str
    copies: str
    named: bool  # the user gave the actor `copies` its name
    instances: int  # of the cache
    awaits: bool  # the function is an `async def`


class Program(msgspec.Struct, frozen=True):
    """All that a node needs to run any instance of a flow."""

    graph: Graph
    actors: Mapping[str, Actor]  # each instance runs a copy
    fused: Mapping[str, tuple[Fused, ...]] = {}
    timed: Mapping[str, Collection[str]] = {}  # each actor's outputs that carry event times
    reduced_caches: tuple[ReducedCache, ...] = ()  # also those that are no part of this graph
    settings: Mapping[str, Any] = {}  # the default of each live setting; they are no part of the graph
    upgraded_at: float = 0.0  # the Unix time at which its node was last told to upgrade; see `KeyTypes`

    def made_public(self) -> "Program":
        """Return the same program with no output encrypted, except those of the steps that say `public=False`."""
        specs = {
            name: spec if spec.unencrypted == () else replace(spec, unencrypted=spec.outputs)
            for name, spec in self.graph.actors.items()
        }
        return replace(self, graph=replace(self.graph, actors=specs))

    def with_replicas(self, n: int) -> "Program":
        """Return the same program with `n` copies of the state of each actor that has no `replicas` of its own."""
        specs = {name: replace(spec, replicas=spec.replicas or n) for name, spec in self.graph.actors.items()}
        return replace(self, graph=replace(self.graph, actors=specs))

    def check(self, actor: str) -> None:
        """Raise `ConfigError` if the actor says that it cannot run on this host."""
        try:
            self.actors[actor].check()
        except ConfigError as error:
            raise ConfigError(f"actor {actor!r}: {error}") from None
        except (IceFlowError, KeyboardInterrupt):
            raise
        except BaseException as error:  # SystemExit would otherwise end the process as if all were well
            cause = redact_quoted(f"{type(error).__name__}: {error}")
            raise ConfigError(f"actor {actor!r}: its check raised {cause}") from error
