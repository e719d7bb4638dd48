"""Adding a step that keeps no state by key or tag: fused into its input where it can be, or else as an actor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from iceflow.api import side_inputs
from iceflow.compile.wiring import Port
from iceflow.model.options import StepOptions, check_options
from iceflow.operators.basic import Forward
from iceflow.operators.calls import check_function, keeps_mutable_objects
from iceflow.operators.functions import PER_RECORD, ROLES, collecting_yields, copying_results, per_batch, per_record
from iceflow.runtime.actors.program import ERRORS, Stamp, Transform

if TYPE_CHECKING:
    from iceflow.api.tset import Inputs, TSet


def are_plain(kind: str, options: StepOptions) -> bool:
    check_options(kind, options)
    return all(value is None for value in options.values())


def add_function(
    tset: "TSet[Any]",
    kind: str,
    fn: Callable[..., Any],
    inputs: "Inputs | None",
    options: StepOptions,
    size: int | None = None,
) -> "TSet[Any]":
    """`map`, `flat_map`, `filter`, `key_by` or `map_batch`."""
    check_function(kind, fn)
    may_return_kept = kind in ("map", "flat_map", "map_batch") and bool(inputs or keeps_mutable_objects(fn))
    fn = collecting_yields(fn) if kind in ("flat_map", "map_batch") else fn
    if inputs:
        inputs = side_inputs.checked(tset, kind, inputs)
        sides = () if tset._wiring.open_loops else inputs.items()  # a value takes an action; a body can call none
        values = {name: value for name, side in sides if (value := tset._flow._value_of(side))}
        fn = side_inputs.with_values(fn, values) if values else fn
        inputs = {name: side for name, side in inputs.items() if name not in values}

    def step_of(function: Callable[..., Any]) -> Callable[..., Transform]:
        function = copying_results(kind, function) if may_return_kept else function
        if kind in PER_RECORD:
            return partial(Transform, apply=per_record(kind, function), per_record=True)
        return partial(Transform, apply=per_batch(function), batch=size)

    if not inputs:
        return add(tset, kind, step_of(fn), options)
    name = side_inputs.add_step(tset, kind, fn, step_of, inputs, options)
    return _result(tset, (Port(name, "out"),), {ERRORS: tset._wiring.errors_of(name)})


def add(tset: "TSet[Any]", kind: str, make: Callable[..., Transform], options: StepOptions) -> "TSet[Any]":
    """`make(name, source, to)` gives the step."""
    check_options(kind, options)
    wiring, policy = tset._wiring, options.get("on_error") or "fail"
    placing: StepOptions = {**options, "on_error": None}
    fused = are_plain(kind, placing) and tset._link in (None, "direct")
    if fused:
        label = wiring.fresh_name(kind)
        places = [(port, wiring.fresh_name(kind)) for port in tset._ports]
    else:
        label = tset._add(Forward("fed"), kind, placing)
        tset._feed(tset._flow, Port(label, "in"))
        places = [(Port(label, "fed"), "out")]
    ports, sides = [], dict[str, tuple[Port, ...]]()
    for (actor, source), to in places:
        prefix = f"{to} " if fused else ""
        errors = prefix + ERRORS if policy == "divert" else None
        step = replace(make(label, source, to), role=ROLES.get(kind, "map"), on_error=policy, errors=errors)
        step = replace(step, late=prefix + "late") if isinstance(step, Stamp) else step
        ports.append(wiring.fuse(actor, step, kind, public=not fused))
        for side in step.sides:
            sides[side.removeprefix(prefix)] = (*sides.get(side.removeprefix(prefix), ()), Port(actor, side))
    return _result(tset, tuple(ports), sides)


def _result(tset: "TSet[Any]", ports: tuple[Port, ...], sides: dict[str, tuple[Port, ...]]) -> "TSet[Any]":
    paired = tset._link in (None, "direct") and tset._wiring.are_paired(tset._ports[0].actor, ports[0].actor)
    result = tset._at(ports, copies=tset._copies and paired)
    result._rounds_of, result._sides = tset._rounds_of, sides
    return result
