"""Reductions and gathers over all instances, as in MPI.

They reuse the keyed machinery: every record is put under the key None, so that all reach one instance.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.compile.points import FlowPoint
from iceflow.compile.wiring import Port
from iceflow.model.options import StepOptions, helper_options, holder_options, least_instances
from iceflow.operators.basic import Forward, GlobalGather, KeyedReduce
from iceflow.operators.calls import check_function, is_async, then
from iceflow.operators.functions import BatchStep, fold, fold_awaiting, under_one_key, values_only
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Transform

FAN_IN = 4  # how many instances send their partial results to one instance of the next level of a reduction's tree
_MAX_LEVEL_INSTANCES = 64


def reduce(point: FlowPoint, fn: Callable[[Any, Any], Any], options: StepOptions) -> FlowPoint:
    """Each instance reduces its own records, and the partial results go up a tree of further reducers.

    With `max_age` there is no tree, since the root must judge the age of the records themselves.
    """
    check_function("reduce", fn)
    root = point.add(KeyedReduce(fn, "reduce"), "reduce", options, single=True)
    level = partial_results(point, fn, root)
    while point.wiring.specs[root].max_age is None and (instances := next_level_instances(level)):
        level = level.through(KeyedReduce(fn, "reduce"), "reduce-tree", tree_level(options, instances), "partition")
        point.wiring.mark_as_helper(level.ports[0].actor)
    level.feed_by_key(root)
    return point.at(value_of(point, root, "reduce"))


def all_reduce(point: FlowPoint, fn: Callable[[Any, Any], Any], options: StepOptions) -> FlowPoint:
    return _to_all(point, reduce(point, fn, helper_options("all_reduce", options)), "all_reduce", options)


def gather(point: FlowPoint, options: StepOptions) -> FlowPoint:
    name = point.add(GlobalGather(), "gather", options, single=True)
    point.without_link(name).transform("gather", name, under_one_key, role="route").feed_by_key(name)
    return point.output_of(name)


def all_gather(point: FlowPoint, options: StepOptions) -> FlowPoint:
    return _to_all(point, gather(point, holder_options("all_gather", options)), "all_gather", options)


def partial_results(
    point: FlowPoint, fn: Callable[[Any, Any], Any], reducer: str, rekey: BatchStep | None = None
) -> FlowPoint:
    """Reduce each instance's records inside that instance, to pairs with the key None unless `rekey` changes that.

    If those instances may not merge records for `reducer`, each record becomes such a pair by itself.
    """
    awaits = is_async(fn)
    folding: Callable[[RecordBatch], Any] = partial(fold_awaiting if awaits else fold, fn)
    folding = folding if point.may_merge_for(reducer) else under_one_key
    step = folding if rekey is None else lambda batch: then(folding(batch), rekey)
    pairs = point.without_link(reducer).transform("reduce", reducer, step)
    return pairs if awaits else pairs.combine(reducer, fn)


def next_level_instances(level: FlowPoint) -> int:
    """Return how many instances the next level of a tree has, or 0 if this level is narrow enough to be the last."""
    width = sum([level.wiring.specs[port.actor].instances for port in level.ports])
    return min(math.ceil(width / FAN_IN), _MAX_LEVEL_INSTANCES) if width > FAN_IN else 0


def tree_level(options: StepOptions, instances: int) -> StepOptions:
    """Return the options of a level of a reduction's tree, which runs the function of the step with `options`."""
    return helper_options("reduce", options) | {"instances": instances}


def value_of(point: FlowPoint, reducer: str, kind: str) -> Port:
    """Strip the key None from the results of `reducer`, and return the output that has the bare values."""
    step = Transform(reducer, "out", "value", values_only, None, role="route")
    return point.wiring.fuse(reducer, step, kind, main=True)


def add_copies(point: FlowPoint, actor: Actor, kind: str, options: StepOptions) -> str:
    """Add the actor whose instances each get a copy of a result. By default it has as many as `point`."""
    instances = least_instances(kind, options).get("instances") or point.instances
    return point.add(actor, kind, options | {"instances": instances})


def _to_all(point: FlowPoint, result: FlowPoint, kind: str, options: StepOptions) -> FlowPoint:
    """Broadcast `result`. It is published once, and all instances fetch it."""
    name = add_copies(point, Forward(), kind, options)
    point.wiring.mark_as_helper(result.ports[0].actor)
    result.feed(name, link="broadcast")
    return point.at(Port(name, "out"), replicated=True)
