"""Reductions and gathers over all instances, as in MPI.

They reuse the keyed machinery: every record is put under the key None, so that all reach one instance.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from iceflow.compile.points import FlowPoint
from iceflow.compile.wiring import Port
from iceflow.model.options import StepOptions, least_instances
from iceflow.operators.basic import Forward, GlobalGather, KeyedReduce
from iceflow.operators.calls import check_function, is_async
from iceflow.operators.connectors.spooling import Replay
from iceflow.operators.functions import fold, fold_awaiting, under_one_key, values_only
from iceflow.runtime.actors.program import Transform

_FAN_IN = 4  # how many instances send their partial results to one instance of the next level of a reduction's tree
_MAX_LEVEL_INSTANCES = 64


def reduce(point: FlowPoint, fn: Callable[[Any, Any], Any], options: StepOptions) -> FlowPoint:
    """Each instance reduces its own records, and the partial results go up a tree of further reducers."""
    check_function("reduce", fn)
    root = point.add(KeyedReduce(fn, "reduce"), "reduce", options, single=True)
    level = _partial_results(point, fn, root)
    while (width := sum(point.wiring.specs[port.actor].instances for port in level.ports)) > _FAN_IN:
        instances = min(math.ceil(width / _FAN_IN), _MAX_LEVEL_INSTANCES)
        level = level.through(KeyedReduce(fn, "reduce"), "reduce-tree", {"instances": instances}, "partition")
    level.feed_by_key(root)
    return point.at(_value_of(point, root, "reduce"))


def all_reduce(point: FlowPoint, fn: Callable[[Any, Any], Any], options: StepOptions) -> FlowPoint:
    """Reduce and then broadcast, or, if there are at most two partial results, have every instance reduce both.

    The shortcut saves a hop. All instances get the same value, even with floats, because two values can only be
    combined in two orders and `fn` is commutative. The number of partial results is known only for a cached TSet:
    each of its instances sends everything in one turn, and so has one partial result for each tag.
    """
    check_function("all_reduce", fn)
    options = least_instances("all_reduce", options)
    first, *others = point.ports
    is_cached = not others and isinstance(point.wiring.actors[first.actor], Replay)
    if not is_cached or point.instances > 2 or is_async(fn):
        return _to_all(point, reduce(point, fn, {}), "all_reduce", options)
    name = point.add(KeyedReduce(fn, "all_reduce"), "all_reduce", options)
    _partial_results(point, fn, name).feed(name, link="broadcast")
    return point.at(_value_of(point, name, "all_reduce"), replicated=True)


def gather(point: FlowPoint, options: StepOptions) -> FlowPoint:
    name = point.add(GlobalGather(), "gather", options, single=True)
    point.without_link(name).transform("gather", name, under_one_key, role="route").feed_by_key(name)
    return point.output_of(name)


def all_gather(point: FlowPoint, options: StepOptions) -> FlowPoint:
    options = least_instances("all_gather", options)
    return _to_all(point, gather(point, {}), "all_gather", options)


def _partial_results(point: FlowPoint, fn: Callable[[Any, Any], Any], reducer: str) -> FlowPoint:
    """Reduce each instance's records inside that instance, to pairs with the key None."""
    if is_async(fn):
        return point.without_link(reducer).transform("reduce", reducer, partial(fold_awaiting, fn))
    return point.without_link(reducer).transform("reduce", reducer, partial(fold, fn)).combine(reducer, fn)


def _value_of(point: FlowPoint, reducer: str, kind: str) -> Port:
    """Strip the key None from the results of `reducer`, and return the output that has the bare values."""
    step = Transform(reducer, "out", "value", values_only, None, role="route")
    return point.wiring.fuse(reducer, step, kind, main=True)


def _to_all(point: FlowPoint, result: FlowPoint, kind: str, options: StepOptions) -> FlowPoint:
    """Broadcast `result`, by default to as many instances as `point` has. It is published once, and all fetch it."""
    name = point.add(Forward(), kind, options | {"instances": options.get("instances") or point.instances})
    result.feed(name, link="broadcast")
    return point.at(Port(name, "out"), replicated=True)
