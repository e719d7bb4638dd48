"""`group_by`, `window` and `aggregate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import structs

from iceflow.codec.batch import RecordBatch
from iceflow.codec.columns.extra import require_arrow
from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.columns.stateless import check_result_names
from iceflow.compile.steps.windows import WindowedPoint
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError, RecordError
from iceflow.model.options import StepOptions, check_options
from iceflow.operators.columns import accumulators
from iceflow.operators.columns.grouping import END, START, Aggregate, Grouping
from iceflow.operators.connectors.spooling import sources_among
from iceflow.operators.timed import LATE
from iceflow.operators.windows.early import EARLY
from iceflow.operators.windows.shapes import (
    Count,
    Duration,
    Sessions,
    SlidingAssigner,
    Window,
    assigner_of,
    has_whole_seconds,
)
from iceflow.runtime.actors.program import ERRORS, Transform

_MOST_OVERLAP = 64  # columns repeat a pane for each of its windows, so beyond this many, rows are quicker


@dataclass(frozen=True)
class GroupedPoint:
    """A point with dict rows or columns, and the columns and windows to group them by. Each `Grouped` wraps one."""

    rows: FlowPoint
    keys: tuple[str, ...]
    options: StepOptions
    windowed: WindowedPoint | None = None

    @staticmethod
    def of(rows: FlowPoint, keys: Sequence[object], options: StepOptions) -> "GroupedPoint":
        require_arrow("group_by")
        check_options("group_by", options)
        if wrong := [key for key in keys if not isinstance(key, str)]:
            raise GraphError(
                f'group_by takes names of columns, as in group_by("a", "b"), not {wrong[0]!r}; compute a key with '
                f"select first, or use key_by with a function"
            )
        return GroupedPoint(rows, tuple(map(str, keys)), options)

    def window(self, window: Window, early: Duration | None) -> "GroupedPoint":
        if self.windowed is not None:
            raise GraphError("these groups have windows already; aggregate them, and then window the results")
        return replace(self, windowed=WindowedPoint(self.rows, window, early))

    def aggregate(self, keywords: Mapping[str, Any]) -> FlowPoint:
        """A keyword is an option unless its value is an aggregate."""
        aggregates = {name: value for name, value in keywords.items() if isinstance(value, Aggregate)}
        options: Any = self.options | {name: value for name, value in keywords.items() if name not in aggregates}
        if wrong := [name for name in options if name not in StepOptions.__annotations__]:
            raise GraphError(
                f"`{wrong[0]}` of aggregate must be one of ice.agg's aggregates, such as ice.agg.count() or "
                f'ice.agg.sum("column"), or else a step\'s option; not {options[wrong[0]]!r}'
            )
        check_options("aggregate", options)
        check_result_names("aggregate", [*self.keys, *((START, END) if self.windowed else ()), *aggregates])
        grouping = Grouping(self.keys, aggregates)
        schema = self._result_schema(grouping)
        if self.windowed is not None and not self._suits_columns(self.windowed):
            result = self._row_by_row(self.windowed, grouping, options)
        else:
            result = self._on_columns(grouping, options)
        result.schema = schema
        return result

    def _suits_columns(self, windowed: WindowedPoint) -> bool:
        """Whether all keys' windows can close together, with no state for each key.

        A key needs some if it has windows of its own, early results, or results in the epochs that its records had.
        """
        if isinstance(windowed.window, Count | Sessions) or windowed.early is not None:
            return False
        assigner = assigner_of(windowed.window)
        if isinstance(assigner, SlidingAssigner) and assigner.size > _MOST_OVERLAP * assigner.step:
            return False
        wiring = self.rows.wiring
        origins = wiring.origins(self.rows.ports)
        sources = sources_among(origins).values()
        has_one_epoch = all(s.epochs is None for s in sources) and all(wiring.specs[name].built_in for name in origins)
        return has_one_epoch or any(source.has_live_epochs for source in sources)

    def _on_columns(self, grouping: Grouping, options: StepOptions) -> FlowPoint:
        from iceflow.operators.columns.actors import TagAggregate, WindowAggregate
        from iceflow.operators.columns.lifting import missed_windows, partials_of

        rows, window = self.rows, self.windowed and self.windowed.window
        actor = WindowAggregate(grouping, window) if window else TagAggregate(grouping)
        name, assigner = rows.add(actor, "aggregate", options), assigner_of(window) if window else None
        merges = rows.wiring.specs[name].max_age is None  # or else it must count the records that it drops
        apply = partial(partials_of, grouping, assigner, merges=merges)
        partials, errors = _fuse(
            rows, "partials", name, apply, options, batch=None, takes_columns=True, gives_columns=True
        )
        partials.feed_by_key(name)
        side_outputs = {ERRORS: (*errors, *rows.wiring.errors_of(name))}
        if assigner is not None:
            apply = partial(missed_windows, grouping, assigner)
            _fuse(rows, "missed", name, apply, {}, batch=None, takes_columns=True)[0].feed_by_key(name)
            side_outputs[LATE] = (Port(name, LATE),)
        return FlowPoint(rows.builder, (Port(name, "out"),), loops=rows.loops, side_outputs=side_outputs)

    def _row_by_row(self, windowed: WindowedPoint, grouping: Grouping, options: StepOptions) -> FlowPoint:
        wiring, step = self.rows.wiring, options.get("name") or "aggregate"
        pairs, errors = _fuse(self.rows, "accumulators", step, partial(accumulators.as_pairs, grouping), options)
        reduced = windowed.over(pairs).reduce(partial(accumulators.merge, grouping), options | {"on_error": None})
        name, sides = reduced.ports[0].actor, reduced.side_outputs or {}
        wiring.specs[name] = structs.replace(wiring.specs[name], stored_options=grouping.stored_options())
        as_results = partial(accumulators.as_results, grouping, int if has_whole_seconds(windowed.window) else float)
        actor: Any = wiring.actors[name]
        actor.as_rows, actor.keys_are_tuples = as_results, True
        unchecked = _fuse(reduced, "results", name, as_results, {})[0]
        check_sums, kind = partial(accumulators.check_sums, grouping), f"aggregate in {windowed.window}"
        result, overflows = _fuse(unchecked, kind, name, check_sums, options, main=True)
        side_outputs = {ERRORS: (*errors, *overflows)}
        side_outputs[LATE] = _fuse(reduced.at(*sides[LATE]), LATE, name, accumulators.as_late_rows, {})[0].ports
        if EARLY in sides:  # these sums are not checked, since a running one may be too great and yet the last one fit
            side_outputs[EARLY] = _fuse(reduced.at(*sides[EARLY]), EARLY, name, as_results, {})[0].ports
        result.side_outputs = side_outputs
        return result

    def _result_schema(self, grouping: Grouping) -> Any:
        if self.rows.schema is None:
            return None
        import pyarrow as pa

        from iceflow.operators.columns.lifting import result_schema

        bounds = {}
        if self.windowed is not None:
            bounds = dict.fromkeys(
                (START, END), pa.int64() if has_whole_seconds(self.windowed.window) else pa.float64()
            )
        try:
            return result_schema(grouping, self.rows.schema, bounds)
        except RecordError as error:
            raise GraphError(f"aggregate: {error}") from None


def _fuse(
    point: FlowPoint,
    kind: str,
    step: str,
    apply: Callable[[RecordBatch], RecordBatch],
    options: StepOptions,
    *,
    main: bool = False,
    **fields: Any,
) -> tuple[FlowPoint, tuple[Port, ...]]:
    """Fuse a part of the step `step`, under its `on_error`. Return the point after it, and its outputs for errors."""
    on_error, ports, errors = options.get("on_error") or "fail", [], []
    for actor, source in point.ports:
        to = point.wiring.fresh_name(kind.partition(" ")[0])
        diverted = f"{to} {ERRORS}" if on_error == "divert" else None
        part = Transform(
            step, source, to, apply, per_record=True, role="select", on_error=on_error, errors=diverted, **fields
        )
        ports.append(point.wiring.fuse(actor, part, kind, main=main))
        errors += [Port(actor, diverted)] if diverted else []
    return point.at(*ports, link=point.link), tuple(errors)
