"""`with_time`, and the steps on windows. `passes.event_time` later decides which edges carry the times."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

from iceflow.codec.copying import detached
from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.order import add_stamp
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.model.times import SECOND, UNIT_NANOSECONDS
from iceflow.operators.calls import check_function, is_async
from iceflow.operators.columns.functions import times_in_column
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.functions import event_times, expanding
from iceflow.operators.joins.sides import OUTER_SIDES, check_how
from iceflow.operators.timed import LATE
from iceflow.operators.windows.actors import WindowFold, WindowGather, WindowReduce
from iceflow.operators.windows.counting import CountWindows
from iceflow.operators.windows.early import EARLY
from iceflow.operators.windows.functions import Fold, Reduce, join_matches, with_times
from iceflow.operators.windows.shapes import Count, Duration, Sessions, Window, assigner_of, duration
from iceflow.runtime.actors.program import ERRORS, Stamp

Limits = Mapping[str, Duration | None]  # the arguments `lateness`, `idle` and `max_ahead`, by name


def with_time(
    point: FlowPoint, fn: Callable[[Any], Any] | str, limits: Limits, unit: str, late: str, options: StepOptions
) -> FlowPoint:
    if not (isinstance(fn, str) or callable(fn)):
        raise GraphError(f"with_time takes a function or the name of a column, not {type(fn).__name__}")
    if point.loops:
        raise GraphError("with_time cannot be called in a loop; call it, and window, before the loop")
    if not isinstance(unit, str) or unit not in UNIT_NANOSECONDS:
        raise GraphError(f'`unit` of with_time is "s", "ms", "us" or "ns", not {unit!r}')
    if late not in ("fail", "drop"):
        raise GraphError(f'`late` of with_time is "fail" or "drop", not {late!r}')
    fields: dict[str, Any] = {"apply": event_times(fn)} if callable(fn) else {}
    if isinstance(fn, str):
        fields = {"apply": partial(times_in_column, fn, unit), "batch": None, "takes_columns": True}
    schema = point.schema_after("with_time", fields["apply"]) if isinstance(fn, str) else None
    stamp = partial(
        Stamp,
        **fields,
        per_record=True,
        unit=unit,
        lateness=_limit("`lateness`", limits["lateness"]),
        max_ahead=_limit("`max_ahead`", limits["max_ahead"]),
        idle=None if limits["idle"] is None else duration("`idle`", limits["idle"]) / SECOND,
        drops_late=late == "drop",
        defaults=frozenset(option for option in ("lateness", "max_ahead") if limits[option] is None),
    )
    timed = add_stamp(point, stamp, options)
    timed.schema = schema
    return timed


class WindowedPoint:
    """A point with `(key, value)` pairs, and the windows to group them by. Each `Windowed` wraps one."""

    def __init__(self, pairs: FlowPoint, window: Window, early: Duration | None = None) -> None:
        if not isinstance(window, Window):
            kinds = "ice.Fixed(s), ice.Sliding(s, step), ice.Sessions(gap) or ice.Count(n)"
            raise GraphError(f"window takes {kinds}, not {window!r}")
        if pairs.loops:
            raise GraphError("window cannot be called in a loop, where records have no event time")
        self.pairs, self.window = pairs, window
        self.early = None if early is None else duration("`early`", early)

    def over(self, pairs: FlowPoint) -> "WindowedPoint":
        """Return the same windows over other pairs."""
        other = copy.copy(self)
        other.pairs = pairs
        return other

    def reduce(self, fn: Callable[[Any, Any], Any], options: StepOptions) -> FlowPoint:
        """Values are also combined before the shuffle, unless `fn` is async or the windows are sessions."""
        check_function("reduce", fn)
        if isinstance(self.window, Count):
            return self._counted(self.window, Reduce(fn), options)
        pairs, panes = self.pairs, assigner_of(self.window).panes_for_combining
        name = pairs.add(WindowReduce(self.window, self.early, Reduce(fn)), "window", options)
        if is_async(fn) or isinstance(self.window, Sessions):
            _feed_with_times(pairs, name)
        else:
            pairs.combine(name, fn, partial(with_times, None), panes=panes).feed_by_key(name)
        return self._results(name)

    def fold(
        self, initial: Any, add: Callable[[Any, Any], Any], merge: Callable[[Any, Any], Any], options: StepOptions
    ) -> FlowPoint:
        """Values are combined before the shuffle as for `reduce`, unless the step must handle bad records."""
        check_function("`add` of fold", add)
        check_function("`merge` of fold", merge)
        if isinstance(initial, type | FunctionType):
            raise GraphError("`initial` of fold is a value, such as set(), and not a function; each window gets a copy")
        pairs, fold, marked = self.pairs, Fold(detached(initial), add, merge), partial(with_times, 0)
        if isinstance(self.window, Count):
            return self._counted(self.window, fold, options)
        name = pairs.add(WindowFold(self.window, self.early, fold), "window", options)
        if is_async(add) or isinstance(self.window, Sessions) or pairs.wiring.specs[name].on_error != "fail":
            pairs.transform("combine", name, marked, per_record=True, role="key").feed_by_key(name)
        else:
            panes = assigner_of(self.window).panes_for_combining
            pairs.combine(name, add, marked, panes=panes, first=fold.first).feed_by_key(name)
        return self._results(name)

    def gather(self, options: StepOptions) -> FlowPoint:
        if isinstance(self.window, Count):
            return self._counted(self.window, None, options)
        name = self.pairs.add(WindowGather(self.window, self.early), "window", options)
        _feed_with_times(self.pairs, name)
        return self._results(name)

    def join(self, other: "FlowPoint | WindowedPoint", how: str, options: StepOptions) -> FlowPoint:
        """One actor gathers the values of both sides, each marked with its side, and a fused step pairs them."""
        check_how("join", how)
        if isinstance(self.window, Count):
            raise GraphError(
                f"a join needs windows that both sides share, and {self.window} counts the values of one; take "
                f"ice.Fixed, ice.Sliding or ice.Sessions, or join(..., within=...) without a window"
            )
        early = self.early
        if isinstance(other, WindowedPoint):
            if other.window != self.window:
                raise GraphError(f"a join needs the same windows on both sides, not {self.window} and {other.window}")
            early = early or other.early
            other = other.pairs
        self.pairs.check_compatible("join", other)
        both = other.at(*self.pairs.ports, *other.ports)
        name = both.add(WindowGather(self.window, early, joins=True), "window-join", options)
        for side, pairs in enumerate((self.pairs, other)):
            _feed_with_times(pairs, name, side)
        matches = expanding("flat_map", partial(join_matches, OUTER_SIDES[how]))
        step = matches(name, "out", "matches", role="expand")
        results = both.wiring.fuse(name, step, f"{how} join in {self.window}", main=True)
        if early is None:
            return self._results(name, results)
        step = matches(name, EARLY, "early-matches", role="expand")
        return self._results(name, results, both.wiring.fuse(name, step, EARLY))

    def _counted(self, window: Count, how: Reduce | Fold | None, options: StepOptions) -> FlowPoint:
        before = self.pairs.wiring.upstream(self.pairs.ports).actors.values()
        endless = any(isinstance(actor, SourceActor) and actor.source.endless for actor in before)
        name = self.pairs.add(CountWindows(window, self.early, how, endless=endless), "window", options)
        self.pairs.feed_by_key(name)
        return self._results(name)

    def _results(self, actor: str, results: Port | None = None, early: Port | None = None) -> FlowPoint:
        """Return the point at the actor's results. The two ports are those of fused steps, if it has any."""
        side_outputs = {LATE: (Port(actor, LATE),), ERRORS: self.pairs.wiring.errors_of(actor)}
        if early or self.early:
            side_outputs[EARLY] = (early or Port(actor, EARLY),)
        return FlowPoint(self.pairs.builder, (results or Port(actor, "out"),), side_outputs=side_outputs)


def _limit(what: str, value: Duration | None) -> int | None:
    return None if value is None or value == math.inf else duration(what, value, 0)


def _feed_with_times(pairs: FlowPoint, actor: str, side: int | None = None) -> None:
    pairs.transform("window", actor, partial(with_times, side), per_record=True, role="key").feed_by_key(actor)
