"""`all_reduce` and `all_gather` in a worker program, where every round waits for them and so each hop counts.

An ordinary flow makes the result on one instance and then broadcasts it. Here the parts are broadcast, and every
instance makes the result itself, which saves a hop. Only a few instances broadcast, so that the messages do not grow
with the square of the instances: any more first send their parts up a tree.

Parts arrive in any order, but each instance must get the very same result, also from floats. So a part is labelled with
its sender. All instances read one sender's parts in the same order, and they take the senders in the order of their
labels.
"""

from __future__ import annotations  # or those of the inner functions would be evaluated in every round

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeAlias

from iceflow.codec.batch import RecordBatch
from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.collectives import FAN_IN, add_copies, next_level_instances, partial_results, tree_level
from iceflow.compile.wiring import Port
from iceflow.model.graph import InstanceId
from iceflow.model.kinds import stored_as
from iceflow.model.options import StepOptions
from iceflow.model.tags import Tag
from iceflow.operators.basic import GlobalGather, KeyedReduce
from iceflow.operators.functions import under_one_key

Sender: TypeAlias = Callable[[], InstanceId]  # returns the instance whose turn it is


@stored_as("AllReduce")
class AllReduce(KeyedReduce):
    """Takes `(sender, partial result)` pairs, and sends the reduction of them all when their tag is complete."""

    def on_notify(self, tag: Tag) -> None:
        parts = sorted(self.state.take("values", tag), key=itemgetter(0))
        self.send_by("out", [functools.reduce(self._merge, [part for _, part in parts])], tag)


@stored_as("AllGather")
class AllGather(GlobalGather):
    """Takes `(sender, record)` pairs, and sends the records as one list when their tag is complete."""

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.state.as_list("records", tag=tag).extend(records)
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        pairs = sorted(self.take_list("records", tag=tag), key=itemgetter(0))
        self.send_by("out", [[record for _, record in pairs]], tag)


def all_reduce(point: FlowPoint, fn: Callable[[Any, Any], Any], options: StepOptions, sender: Sender) -> FlowPoint:
    def label(folded: RecordBatch) -> RecordBatch:
        return folded.with_rows([(str(sender()), value) for _, value in folded.rows])

    name = add_copies(point, AllReduce(fn, "all_reduce"), "all_reduce", options)
    level = partial_results(point, fn, name, label)
    while instances := next_level_instances(level):
        totals = level.through(AllReduce(fn, "all_reduce"), "reduce-tree", tree_level(options, instances), "partition")
        level = partial_results(totals, fn, name, label)
    return _broadcast(level, name)


def all_gather(point: FlowPoint, options: StepOptions, sender: Sender) -> FlowPoint:
    def label(records: RecordBatch) -> RecordBatch:
        own = str(sender())
        return records.with_rows([(own, record) for record in records.rows])

    name = add_copies(point, AllGather(), "all_gather", options)
    if next_level_instances(point.without_link(name)):
        pairs = point.transform("gather", name, under_one_key, role="route")
        lists = pairs.through(GlobalGather(), "gather-tree", {"instances": FAN_IN}, "partition")
        point = lists.transform("gather", name, _unlisted, role="route")
    return _broadcast(point.transform("label", name, label, role="route"), name)


def _unlisted(lists: RecordBatch) -> RecordBatch:
    return lists.with_rows([record for records in lists.rows for record in records])


def _broadcast(parts: FlowPoint, actor: str) -> FlowPoint:
    parts.feed(actor, link="broadcast")
    return parts.at(Port(actor, "out"), replicated=True)
