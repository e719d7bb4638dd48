"""The steps that match two TSets of pairs by key: `join`, `join_asof` and `lookup`."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import TypeAlias

from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.order import in_source_order
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.model.times import LONGEST, to_micros
from iceflow.operators.basic import Operator
from iceflow.operators.connectors.spooling import sources_among
from iceflow.operators.joins.by_tag import ConstantJoin, HashJoin
from iceflow.operators.joins.interval import UNLIMITED, IntervalJoin
from iceflow.operators.joins.latest import RECORDS, TABLE, AsOfJoin, TableLookup
from iceflow.operators.joins.sides import LEFT, RIGHT, check_how
from iceflow.operators.joins.unlimited import UnlimitedJoin

Length: TypeAlias = float | timedelta
Within: TypeAlias = Length | tuple[Length, Length] | None


def join(left: FlowPoint, right: FlowPoint, how: str, within: Within, options: StepOptions) -> FlowPoint:
    check_how("join", how)
    left.check_compatible("join", right)
    if within is None:
        return _join_by_tag(left, right, how, options)
    _refuse_in_loop(left, "join(within=...)")
    before, after = _interval(within)
    if before == after == UNLIMITED:
        sources = sources_among(left.wiring.origins((*left.ports, *right.ports))).values()
        actor: Operator = UnlimitedJoin(how, has_live_epochs=any(source.has_live_epochs for source in sources))
    else:
        actor = IntervalJoin(how, before, after)
    return _add(actor, "join", {LEFT: left, RIGHT: right}, options)


def join_asof(left: FlowPoint, right: FlowPoint, how: str, within: Length | None, options: StepOptions) -> FlowPoint:
    check_how("join_asof", how, ("inner", "left"))
    left.check_compatible("join_asof", right)
    _refuse_in_loop(left, "join_asof")
    if (age := UNLIMITED if within is None else _micros(within)) is None or age < 0:
        raise GraphError(f"`within` of join_asof is a number of seconds from 0, or a timedelta, not {within!r}")
    return _add(AsOfJoin(how, None if age == UNLIMITED else age), "join-asof", {LEFT: left, RIGHT: right}, options)


def lookup(records: FlowPoint, table: FlowPoint, how: str, options: StepOptions) -> FlowPoint:
    check_how("lookup", how, ("left", "inner"))
    records.check_compatible("lookup", table)
    _refuse_in_loop(records, "lookup")
    table = in_source_order(table, "lookup", options)
    return _add(TableLookup(how), "lookup", {RECORDS: records, TABLE: table}, options)


def _join_by_tag(left: FlowPoint, right: FlowPoint, how: str, options: StepOptions) -> FlowPoint:
    """A side that comes from `loop.enter` is the same in every round, so it is shuffled and indexed only once.

    That cannot be done if its unmatched values are wanted, since they differ from round to round.
    """
    for varying, constant, side in ((left, right, LEFT), (right, left, RIGHT)):
        if constant.outside is not None and how in ("inner", side):
            name = varying.add(ConstantJoin(keep_unmatched=how == side, swapped=side == RIGHT), "join", options)
            varying.feed_by_key(name, "varying")
            constant.outside.feed_by_key(name, "constant")
            return left.output_of(name)
    return _add(HashJoin(how), "join", {LEFT: left, RIGHT: right}, options)


def _add(actor: Operator, name_prefix: str, inputs: Mapping[str, FlowPoint], options: StepOptions) -> FlowPoint:
    """Add an actor with as many instances as its wider input, and return the point at its output."""
    first, second = inputs.values()
    name = first.at(*first.ports, *second.ports).add(actor, name_prefix, options)
    for port, side in inputs.items():
        side.feed_by_key(name, port)
    result = first.output_of(name)
    result.side_outputs = {port: (Port(name, port),) for port in actor.side_outputs}
    return result


def _refuse_in_loop(point: FlowPoint, step: str) -> None:
    if point.loops:
        raise GraphError(
            f"{step} works across epochs, and cannot be called in a loop; call it before the loop or after it, or use "
            f"join(loop.enter(...)) without `within`"
        )


def _interval(within: Within) -> tuple[int, int]:
    """Return `before` and `after` in microseconds."""
    bounds = [_micros(bound) for bound in (within if isinstance(within, tuple | list) else (within, within))]
    if len(bounds) != 2 or bounds[0] is None or bounds[1] is None:
        raise GraphError(
            f"`within` of join is a number of seconds, a timedelta, math.inf, or a pair (before, after) of those, not "
            f"{within!r}"
        )
    if bounds[0] + bounds[1] < 0:
        raise GraphError(
            f"`within` of join is {within!r}, so nothing could match: a right value's time must be from `before` "
            f"before the left value's to `after` after it. Give lengths whose sum is 0 or more"
        )
    return bounds[0], bounds[1]


def _micros(length: object) -> int | None:
    """Return a length of time, which may be negative or `UNLIMITED`. Return None for anything else."""
    if isinstance(length, float) and length == math.inf:
        return UNLIMITED
    micros = to_micros(length)
    return micros if micros is not None and abs(micros) <= LONGEST else None
