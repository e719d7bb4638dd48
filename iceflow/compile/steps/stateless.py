"""The steps that keep no state by key or tag, such as `map` and `merge`, and their side inputs.

Such a step is fused if it can be: it runs inside the actor that produces its input, as in Flink's operator chaining.
A step with an option other than `on_error`, with a link other than `direct`, or with side inputs gets its own actor.
So does one with `concurrency`, `timeout` or `retries`.
"""

from __future__ import annotations  # or those of the inner functions would be evaluated for each new step

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from msgspec.structs import replace

from iceflow.compile.points import Cached, FlowPoint
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.labels import all_of
from iceflow.model.options import StepOptions, check_options, least_instances, parse_requires, seconds_in
from iceflow.operators.basic import Forward
from iceflow.operators.calls import check_function, is_async, keeps_mutable_objects
from iceflow.operators.concurrent import ConcurrentCalls
from iceflow.operators.functions import (
    ROLES,
    collecting_yields,
    copying_results,
    expanding,
    given_copies,
    one_side,
    per_record,
)
from iceflow.operators.side_inputs import FirstCopy, WholeInput, WithInputs, input_port
from iceflow.runtime.actors.program import ERRORS, Stamp, Transform
from iceflow.runtime.calls.pool import CallLimits

_MOST_CONCURRENCY = 100_000


def add_function(
    point: FlowPoint,
    kind: str,
    fn: Callable[..., Any],
    options: StepOptions,
    inputs: Mapping[str, FlowPoint] | None = None,
    size: int | None = None,
    limits: CallLimits | None = None,
) -> FlowPoint:
    """Add the step `kind`, which is "map_batch" or one of `PER_RECORD`."""
    check_function(kind, fn)
    # A function that can reach a lookup table may return one of its rows, which a later step must not change.
    copies_results = kind in ("map", "flat_map", "map_batch") and bool(inputs or keeps_mutable_objects(fn))
    # Concurrent calls give all their results at once.
    is_expanding = kind in ("flat_map", "map_batch", "cache") and limits is None
    fn = collecting_yields(fn) if kind in ("flat_map", "map_batch") and limits else fn
    if inputs:
        inputs = {name: _side_input(point, f"the input {name!r} of {kind}", side) for name, side in inputs.items()}
        if labels := all_of(*(side.cached.requires for side in inputs.values() if side.cached)):
            options = options | {"requires": all_of(labels, parse_requires(kind, options.get("requires")))}
        # Getting a local value may take an action, and the body of a loop cannot call one.
        # Nor can a call that runs between turns.
        candidates = () if point.builder.open_loops or limits else inputs.items()
        values = {name: value for name, side in candidates if (value := point.builder.local_value(side))}
        fn = _with_values(fn, values) if values else fn
        inputs = {name: side for name, side in inputs.items() if name not in values}

    def step_of(function: Callable[..., Any]) -> Callable[..., Transform]:
        if is_expanding:
            return partial(expanding(kind, function, copies_results=copies_results), batch=size)
        function = copying_results(kind, function) if copies_results else function
        return partial(Transform, apply=per_record(kind, function), per_record=True)

    if not (inputs or limits):
        return add_transform(point, kind, step_of(fn), options)
    inputs = inputs or {}
    forms = {name: side.cached.as_ if side.cached else None for name, side in inputs.items()}
    actor = ConcurrentCalls(kind, fn, step_of, forms, limits) if limits else WithInputs(kind, fn, step_of, forms)
    name = point.add(actor, kind, options)
    point.feed(name, "records")
    for argument, side in inputs.items():
        _feed_side_input(side, name, input_port(argument))
    return _result(point, [Port(name, "out")], {ERRORS: point.wiring.errors_of(name)})


def call_limits(kind: str, concurrency: object, timeout: object, retries: object) -> CallLimits | None:
    """Check these options of a step. Return None if they leave its function to be called plainly."""
    if (calls := whole_number(concurrency)) is None or not 1 <= calls <= _MOST_CONCURRENCY:
        raise GraphError(
            f"`concurrency` of {kind} is a number of calls from 1 to {_MOST_CONCURRENCY:,}, not {concurrency!r}"
        )
    if not (seconds := seconds_in(timeout)) and timeout is not None:
        raise GraphError(f"`timeout` of {kind} is a time above 0, such as 0.5 or '500ms', or None; not {timeout!r}")
    if (further := whole_number(retries)) is None or further < 0:
        raise GraphError(f"`retries` of {kind} is a number of further attempts, at least 0, not {retries!r}")
    limits = CallLimits(calls, seconds, further)
    return None if limits == CallLimits() else limits


def whole_number(value: object) -> int | None:
    """Return an integer of any type, such as NumPy's, as an `int`. Return None for anything else, also for a `bool`."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def branch(point: FlowPoint, fn: Callable[[Any], Any], options: StepOptions) -> list[FlowPoint]:
    """Pair each record with its side, and fuse a step for each side that picks its records."""
    pairs, sides = add_function(point, "branch", fn, options), []
    for side in (True, False):
        picked = pairs.transform("side", "branch", partial(one_side, side), per_record=True, role="route")
        sides.append(_result(pairs, list(picked.ports), dict(pairs.side_outputs or {})))
    return sides


def inspect(point: FlowPoint, fn: Callable[[Any], Any], options: StepOptions) -> FlowPoint:
    check_function("inspect", fn)
    result = add_function(point, "inspect", given_copies(fn), options)
    if not point.wiring.nested:  # in a worker program, only an action makes steps run
        point.builder.kept_ports += result.ports
    return result


def add_transform(point: FlowPoint, kind: str, make: Callable[..., Transform], options: StepOptions) -> FlowPoint:
    """Add the `Transform` that `make(name, source, to, **fields)` gives: fused, or else inside a new actor."""
    check_options(kind, options)
    wiring, actor_options = point.wiring, options.copy()
    on_error = actor_options.pop("on_error", None) or "fail"
    fused = _are_unset(kind, actor_options) and point.link in (None, "direct")
    if fused:
        name = wiring.fresh_name(kind)
        places = [(port, wiring.fresh_name(kind)) for port in point.ports]
    else:
        name = point.add(Forward("fed"), kind, actor_options)
        point.feed(name)
        places = [(Port(name, "fed"), "out")]
    ports = []
    side_outputs: dict[str, tuple[Port, ...]] = {}
    for (actor, source), to in places:
        prefix = f"{to} " if fused else ""  # one actor may hold several fused steps that have side outputs
        errors = prefix + ERRORS if on_error == "divert" else None
        step = make(name, source, to, role=ROLES.get(kind, "map"), on_error=on_error, errors=errors)
        step = replace(step, late=prefix + "late") if isinstance(step, Stamp) else step
        ports.append(wiring.fuse(actor, step, kind, main=not fused))
        for output in step.side_outputs:
            side = output.removeprefix(prefix)
            side_outputs[side] = (*side_outputs.get(side, ()), Port(actor, output))
    return _result(point, ports, side_outputs)


def merge(point: FlowPoint, others: Sequence[FlowPoint], options: StepOptions) -> FlowPoint:
    """Without options or links a merge needs no actor: the next step reads all the outputs."""
    for other in others:
        point.check_compatible("merge", other)
    parts = [point, *others]
    needs_no_actor = _are_unset("merge", options) and all(part.link is None for part in parts)
    union = point.at(*(port for part in parts for port in part.ports))
    if needs_no_actor:
        return union.with_schema_of(*parts)
    name = union.add(Forward(), "merge", options)
    for part in parts:
        part.feed(name)
    return point.output_of(name).with_schema_of(*parts)


def cache(point: FlowPoint, as_: Callable[[list[Any]], Any], options: StepOptions) -> FlowPoint:
    check_function("`as_` of cache", as_)
    if point.loops:
        raise GraphError("cache cannot be called in a loop; in one, a TSet of the same loop can be an input as it is")
    kept = point
    if not _are_unset("cache", options):
        unchanged = partial(Transform, apply=lambda batch: batch, batch=None, per_record=True, takes_columns=True)
        kept = add_transform(point, "cache", unchanged, least_instances("cache", options))
    labels = () if as_ is list else parse_requires("cache", options.get("requires"))
    cached = Cached(as_, labels, options.get("replicas"))
    return point.builder.cache(kept, cached).with_schema_of(point)


def one_copy(point: FlowPoint) -> FlowPoint:
    """Return a point with each record once: if every instance has a copy, only the first instance's goes on."""
    if not point.replicated or point.instances == 1:
        return point.at(*point.ports).with_schema_of(point)
    return point.through(FirstCopy(), "one-copy", {}, "direct").with_schema_of(point)


def _are_unset(kind: str, options: StepOptions) -> bool:
    check_options(kind, options)
    return not options or all(value is None for value in options.values())


def _result(point: FlowPoint, ports: list[Port], side_outputs: dict[str, tuple[Port, ...]]) -> FlowPoint:
    """Return the point after a stateless step. It stays replicated if each instance has kept its own records."""
    paired = point.link in (None, "direct") and point.wiring.are_paired(point.ports[0].actor, ports[0].actor)
    result = point.at(*ports, replicated=point.replicated and paired)
    result.head_of, result.side_outputs = point.head_of, side_outputs
    return result


def _side_input(point: FlowPoint, what: str, side: FlowPoint) -> FlowPoint:
    """Check a side input, and return the point to read it from. A cached one is usable in any loop as it is."""
    same_flow = side.builder is point.builder
    if not (side.cached and same_flow):
        try:
            point.check_compatible(what, side)
        except GraphError as error:
            raise GraphError(f"{error}; or cache() it" if same_flow else str(error)) from None
    outermost = side
    while outermost.outside is not None:
        outermost = outermost.outside
    return outermost if outermost.cached else side


def _feed_side_input(side: FlowPoint, actor: str, port: str) -> None:
    """Bring all the records of `side` to every instance of `actor`, once each."""
    side.builder.loops_used_as_input.update(side.head_of)
    if (cached := side.cached) is not None:
        if cached.as_one_record is None:
            whole = side.add(WholeInput(), "whole", {"replicas": cached.replicas}, single=True)
            one_copy(side).feed(whole)
            cached.as_one_record = side.output_of(whole)
        cached.as_one_record.feed(actor, port, "broadcast")
    elif side.replicated and side.wiring.are_paired(side.ports[0].actor, actor):
        side.feed(actor, port, "direct")
    else:
        one_copy(side).feed(actor, port, "broadcast")


def _with_values(fn: Callable[..., Any], values: Mapping[str, Callable[[], Any]]) -> Callable[..., Any]:
    """Return `fn` with further keyword arguments. The functions in `values` compute them at the first call."""
    known: dict[str, Any] = {}

    def call(*arguments: Any, **others: Any) -> Any:
        if not known:
            known.update({name: value() for name, value in values.items()})
        return fn(*arguments, **known, **others)

    async def call_awaiting(*arguments: Any, **others: Any) -> Any:
        return await call(*arguments, **others)

    return call_awaiting if is_async(fn) else call
