"""Adding the steps that partition their input by key."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions, parse_buffer_bytes
from iceflow.operators.basic import Distinct, KeyedReduce, Stateful
from iceflow.operators.calls import check_function, is_async
from iceflow.operators.functions import keep_first, keyed_by_value
from iceflow.operators.joins import ConstantJoin, HashJoin
from iceflow.runtime.actors.program import Combine, Transform

if TYPE_CHECKING:
    from iceflow.api.tset import TSet


def gather(tset: "TSet[Any]", memory_bytes: int | str, options: StepOptions) -> "TSet[Any]":
    from iceflow.operators.grouping import KeyedGather

    budget = parse_buffer_bytes("keyed_gather", memory_bytes, "memory_bytes")
    name = tset._add(KeyedGather(budget or 1), "keyed_gather", options)
    tset._feed_by_key(Port(name, "in"))
    return tset._out_of(name)


def reduce(
    tset: "TSet[Any]", fn: Callable[[Any, Any], Any], options: StepOptions, *, any_epochs: bool = False
) -> "TSet[Any]":
    """`any_epochs` is for a caller that adds up the results of all epochs, so that their bounds do not matter."""
    check_function("keyed_reduce", fn)
    name = tset._add(KeyedReduce(fn, None if any_epochs else "keyed_reduce"), "keyed_reduce", options)
    combined = tset if is_async(fn) else tset._fused(lambda source, to: Combine(name, source, to, fn), "combine")
    combined._feed_by_key(Port(name, "in"))
    return tset._out_of(name)


def stateful(tset: "TSet[Any]", fn: Callable[[Any, Any], Any], initial: Any, options: StepOptions) -> "TSet[Any]":
    check_function("stateful", fn)
    name = tset._add(Stateful(fn, initial), "stateful", options)
    tset._feed_by_key(Port(name, "in"))
    return tset._out_of(name)


def distinct(tset: "TSet[Any]", options: StepOptions) -> "TSet[Any]":
    name = tset._add(Distinct(), "distinct", options)
    pairs = tset._fused(partial(Transform, name, apply=keyed_by_value, per_record=True, role="route"), "key")
    pairs._fused(lambda source, to: Combine(name, source, to, keep_first), "combine")._feed_by_key(Port(name, "in"))
    return tset._out_of(name)


def join(tset: "TSet[Any]", other: "TSet[Any]", how: str, options: StepOptions) -> "TSet[Any]":
    check_how(how)
    tset._partner("join", other)
    if (constant := other._constant()) is not None:
        varying, actor = tset, ConstantJoin(keep_unmatched=how == "left", swapped=False)
    elif how == "inner" and (constant := tset._constant()) is not None:
        varying, actor = other, ConstantJoin(keep_unmatched=False, swapped=True)
    else:
        name = tset._at(tset._ports + other._ports)._add(HashJoin(keep_unmatched=how == "left"), "join", options)
        tset._feed_by_key(Port(name, "left"))
        other._feed_by_key(Port(name, "right"))
        return tset._out_of(name)
    name = varying._add(actor, "join", options)
    varying._feed_by_key(Port(name, "varying"))
    constant._feed_by_key(Port(name, "constant"))
    return tset._out_of(name)


def check_how(how: str) -> None:
    if how not in ("inner", "left"):
        raise GraphError(f'`how` of join is "inner" or "left", not {how!r}')
