"""Reductions and gathers over all instances."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import detached
from iceflow.compile.wiring import Port
from iceflow.model.options import StepOptions
from iceflow.operators.basic import Forward, GlobalGather, KeyedReduce
from iceflow.operators.calls import is_async
from iceflow.operators.connectors.spooling import Replay
from iceflow.runtime.actors.program import Combine, Transform

if TYPE_CHECKING:
    from iceflow.api.tset import TSet

FAN_IN = 4  # the most instances whose partial results one instance of a reduction's tree takes


def reduce(tset: "TSet[Any]", fn: Callable[[Any, Any], Any], options: StepOptions, kind: str) -> "TSet[Any]":
    """The instances' partial results go up a tree."""
    root = tset._add(KeyedReduce(fn, kind), kind, options, single=True)
    level = _partial_results(tset, fn, root)
    while (width := sum(tset._wiring.specs[port.actor].instances for port in level._ports)) > FAN_IN:
        branch = level._add(KeyedReduce(fn, kind), f"{kind}-tree", {"instances": min(-(-width // FAN_IN), 64)})
        level._feed(tset._flow, Port(branch, "in"), "partition")
        level = level._at((Port(branch, "out"),))
    level._feed_by_key(Port(root, "in"))
    return tset._at((_value_of(tset, root, kind),))


def all_reduce(tset: "TSet[Any]", fn: Callable[[Any, Any], Any], options: StepOptions) -> "TSet[Any]":
    """Two partial results need no tree: everyone fetches both, which saves a hop, and as `fn` commutes all agree.

    A cached TSet is sent in one turn, so each of its instances has one partial result for each tag.
    """
    (first, *others), wiring = tset._ports, tset._wiring
    if others or tset.instances > 2 or is_async(fn) or not isinstance(wiring.actors[first.actor], Replay):
        return to_all(tset, reduce(tset, fn, {}, "reduce"), options, "all_reduce")
    name = tset._add(KeyedReduce(fn, "all_reduce"), "all_reduce", options)
    _partial_results(tset, fn, name)._feed(tset._flow, Port(name, "in"), "broadcast")
    return tset._at((_value_of(tset, name, "all_reduce"),), copies=True)


def _partial_results(tset: "TSet[Any]", fn: Callable[[Any, Any], Any], step: str) -> "TSet[Any]":
    """What each instance has, reduced where it is, as pairs under the key None."""

    def fold(batch: RecordBatch) -> RecordBatch:
        rest = iter(batch.rows)
        return batch.with_rows([(None, functools.reduce(fn, rest, detached(next(rest))))])

    async def fold_awaiting(batch: RecordBatch) -> RecordBatch:
        value = detached(batch.rows[0])
        for record in batch.rows[1:]:
            value = await fn(value, record)
        return batch.with_rows([(None, value)])

    if is_async(fn):
        return tset._unlinked(step)._fused(lambda source, to: Transform(step, source, to, fold_awaiting), "reduce")
    folded = tset._unlinked(step)._fused(lambda source, to: Transform(step, source, to, fold), "reduce")
    return folded._fused(lambda source, to: Combine(step, source, to, fn), "combine")


def _value_of(tset: "TSet[Any]", reducer: str, kind: str) -> Port:
    step = Transform(reducer, "out", "value", _values, None, role="route")
    return tset._wiring.fuse(reducer, step, kind, public=True)


def gather(tset: "TSet[Any]", options: StepOptions, kind: str) -> "TSet[Any]":
    name = tset._add(GlobalGather(), kind, options, single=True)
    records = tset._unlinked(name)._fused(functools.partial(Transform, name, apply=_under_one_key, role="route"), kind)
    records._feed_by_key(Port(name, "in"))
    return tset._out_of(name)


def to_all(tset: "TSet[Any]", result: "TSet[Any]", options: StepOptions, kind: str) -> "TSet[Any]":
    """A copy of `result` for each instance, by default of `tset`'s. It is one object, which they all fetch by name."""
    name = tset._add(Forward(), kind, options if options.get("instances") else {**options, "instances": tset.instances})
    result._feed(tset._flow, Port(name, "in"), "broadcast")
    return tset._at((Port(name, "out"),), copies=True)


def _values(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([value for _, value in batch.rows])


def _under_one_key(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([(None, record) for record in batch.rows])
