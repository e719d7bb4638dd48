"""`filter` with an expression, `select` and `map_arrow`. They are fused as `map` is."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.columns.extra import require_arrow
from iceflow.codec.types.extensions import loaded
from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.stateless import add_transform
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.operators.calls import check_function
from iceflow.operators.columns import functions
from iceflow.runtime.actors.program import Transform


def is_expression(value: object) -> bool:
    return isinstance(value, loaded("pyarrow._compute", "Expression"))


def check_condition(fn: object) -> None:
    """Refuse what may be meant as an expression, such as SQL's text or an expression of Polars."""
    if not callable(fn):
        raise GraphError(
            f'filter takes a function, or a pyarrow.compute expression such as pc.field("value") > 0, not '
            f"{type(fn).__name__}"
        )


def filter_by(point: FlowPoint, condition: Any, options: StepOptions) -> FlowPoint:
    from iceflow.operators.columns.expressions import keep_where

    return _add(point, "filter", partial(keep_where, condition), options)


def select(point: FlowPoint, names: Sequence[Any], keywords: Mapping[str, Any]) -> FlowPoint:
    """A keyword is an option if it has an option's name, unless its value is an expression."""
    options: Any = {k: v for k, v in keywords.items() if k in StepOptions.__annotations__ and not is_expression(v)}
    columns = [(name, name) for name in names] + [(k, v) for k, v in keywords.items() if k not in options]
    if point.schema is not None and options.get("name") in point.schema.names:
        raise GraphError(
            f"`name` of select names the step, and {options['name']!r} is a column; to give that column the name "
            f"'name', write name=pc.field({options['name']!r}), or else give the step another name"
        )
    for name, column in columns:
        if not isinstance(name, str):
            raise GraphError(f"select takes names of columns, and expressions as keywords, as in b=...; not {name!r}")
        if not (isinstance(column, str) or is_expression(column)):
            raise GraphError(
                f"`{name}` of select is a pyarrow.compute expression or the name of a column, not {column!r}; for a "
                f"constant, write pc.scalar(...)"
            )
    check_result_names("select", [str(name) for name, _ in columns])
    return _add(point, "select", partial(functions.select, dict(columns)), options)


def map_arrow(point: FlowPoint, fn: Callable[[Any], Any], options: StepOptions) -> FlowPoint:
    check_function("map_arrow", fn)
    require_arrow("map_arrow")
    step = partial(
        Transform, apply=partial(functions.map_arrow, fn), batch=None, takes_columns=True, gives_columns=True
    )
    return add_transform(point, "map_arrow", step, options)


def check_result_names(step: str, names: list[str]) -> None:
    if not names:
        raise GraphError(f"{step} needs at least one column")
    if twice := [name for name in names if names.count(name) > 1]:
        raise GraphError(f"{step} would give two columns named {twice[0]!r}; give one of them another name")


def _add(point: FlowPoint, kind: str, apply: Callable[[RecordBatch], RecordBatch], options: StepOptions) -> FlowPoint:
    schema = point.schema_after(kind, apply)
    step = partial(Transform, apply=apply, batch=None, per_record=True, takes_columns=True)
    result = add_transform(point, kind, step, options)
    result.schema = schema
    return result
