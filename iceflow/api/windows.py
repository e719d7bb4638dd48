"""`with_time` and `window`."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Literal, TypeAlias, TypeVar, Unpack, overload

from iceflow.api import keyed, stateless
from iceflow.api.tset import TSet
from iceflow.codec.batch import RecordBatch
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.model.times import SECOND, UNIT_NANOSECONDS
from iceflow.operators.calls import check_function, is_async
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.functions import BatchStep, event_times, per_record
from iceflow.operators.windows.actors import LATE, WindowGather, WindowReduce
from iceflow.operators.windows.shapes import Duration, Window, assigner_of, duration
from iceflow.runtime.actors.program import Combine, Stamp, Transform

K = TypeVar("K")
V = TypeVar("V")
U = TypeVar("U")
Windows: TypeAlias = TSet[tuple[tuple[K, tuple[float, float]], V]]


def with_time(
    tset: TSet[Any],
    fn: Callable[[Any], Any],
    options: StepOptions,
    *,
    lateness: Duration | None,
    idle: Duration | None,
    unit: str,
    max_ahead: Duration | None,
    late: str,
) -> TSet[Any]:
    check_function("with_time", fn)
    if tset._loops:
        raise GraphError("with_time cannot be called in a loop; call it, and window, before the loop")
    if not isinstance(unit, str) or unit not in UNIT_NANOSECONDS:
        raise GraphError(f'`unit` of with_time is "s", "ms", "us" or "ns", not {unit!r}')
    if late not in ("fail", "drop"):
        raise GraphError(f'`late` of with_time is "fail" or "drop", not {late!r}')
    limits = {"lateness": lateness, "max_ahead": max_ahead}
    stamp = partial(
        Stamp,
        apply=event_times(fn),
        per_record=True,
        unit=unit,
        lateness=_limit("`lateness`", lateness),
        max_ahead=_limit("`max_ahead`", max_ahead),
        idle=None if idle is None else duration("`idle`", idle) / SECOND,
        drops_late=late == "drop",
        defaults=frozenset(option for option, value in limits.items() if value is None),
    )
    return stateless.add(tset, "with_time", stamp, options)


def _limit(what: str, value: Duration | None) -> int | None:
    return None if value is None or value == math.inf else duration(what, value, 0)


class Windowed(Generic[K, V]):
    """Pairs in time windows. A result is `((key, (start, end)), value)`, and comes when the watermark reaches `end`."""

    def __init__(self, pairs: TSet[tuple[K, V]], window: Window) -> None:
        if not isinstance(window, Window):
            raise GraphError(f"window takes ice.Fixed(s), ice.Sliding(s, step) or ice.Sessions(gap), not {window!r}")
        if pairs._loops:
            raise GraphError("window cannot be called in a loop, where records have no event time")
        self._pairs, self._window = pairs, window

    def reduce(self, fn: Callable[[V, V], V | Awaitable[V]], **options: Unpack[StepOptions]) -> Windows[K, V]:
        """One value for each key and window. `fn` is associative and commutative."""
        check_function("reduce", fn)
        name = self._pairs._add(WindowReduce(self._window, fn, prompt=self._is_live()), "window", options)
        if is_async(fn) or assigner_of(self._window).merges:
            return self._feed(self._then(self._pairs, name, _with_times), name)
        panes = assigner_of(self._window).panes_for_combining
        return self._feed(self._pairs._fused(lambda source, to: Combine(name, source, to, fn, panes), "combine"), name)

    def gather(self, **options: Unpack[StepOptions]) -> Windows[K, list[V]]:
        """The values of each key and window, in the order of their times."""
        name = self._pairs._add(WindowGather(self._window, prompt=self._is_live()), "window", options)
        return self._feed(self._then(self._pairs, name, _with_times), name)

    @overload
    def join(
        self, other: "TSet[tuple[K, U]] | Windowed[K, U]", how: Literal["inner"] = ..., **options: Unpack[StepOptions]
    ) -> Windows[K, tuple[V, U]]: ...
    @overload
    def join(
        self, other: "TSet[tuple[K, U]] | Windowed[K, U]", how: Literal["left"], **options: Unpack[StepOptions]
    ) -> Windows[K, tuple[V, U | None]]: ...
    def join(self, other: Any, how: str = "inner", **options: Unpack[StepOptions]) -> Any:
        """`(ours, theirs)` for all values of equal key in one window. "left" gives the rest too, with None."""
        keyed.check_how(how)
        if isinstance(other, Windowed):
            if other._window != self._window:
                raise GraphError(f"a join needs the same windows on both sides, not {self._window} and {other._window}")
            other = other._pairs
        left, right = self._pairs, self._pairs._partner("join", other)
        both = Windowed[Any, Any](left._at(left._ports + right._ports), self._window)
        name = both._pairs._add(WindowGather(self._window, prompt=both._is_live(), joins=True), "window-join", options)
        for side, pairs in enumerate((left, right)):
            self._feed(self._then(pairs, name, partial(_with_times, side=side)), name)
        matches = per_record("flat_map", partial(_matches, unmatched=[None] if how == "left" else []))
        step = Transform(name, "out", "matches", matches, per_record=True, role="expand")
        joined = left._at((left._wiring.fuse(name, step, f"{how} join in {self._window}", public=True),))
        joined._sides = {LATE: (Port(name, LATE),)}
        return joined

    def _is_live(self) -> bool:
        actors = self._pairs._wiring.upstream(self._pairs._ports).actors.values()
        return any(isinstance(actor, SourceActor) and actor.has_timed_epochs for actor in actors)

    @staticmethod
    def _then(pairs: TSet[Any], name: str, apply: BatchStep) -> TSet[Any]:
        return pairs._fused(partial(Transform, name, apply=apply, per_record=True, role="key"), "window")

    @staticmethod
    def _feed(events: TSet[Any], name: str) -> TSet[Any]:
        events._feed_by_key(Port(name, "in"))
        results = events._out_of(name)
        results._sides = {LATE: (Port(name, LATE),)}
        return results


def _with_times(pairs: RecordBatch, side: int | None = None) -> RecordBatch:
    keys = pairs.keys()
    values = [value for _, value in pairs.rows] if side is None else [(side, value) for _, value in pairs.rows]
    return RecordBatch(list(zip(keys, zip(pairs.times or (), values, strict=True), strict=True)), pairs.tag)


def _matches(result: tuple[Any, list[tuple[int, Any]]], unmatched: list[None]) -> list[Any]:
    place, values = result
    theirs = [value for side, value in values if side] or unmatched
    return [(place, (ours, other)) for side, ours in values if not side for other in theirs]
