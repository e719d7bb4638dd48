"""The steps that depend on their source's order, `with_time`, `take` and `lookup`. A `Reorder` restores that."""

from collections.abc import Callable

from iceflow.compile.passes.lateness import Upstream
from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.stateless import add_transform, one_copy, whole_number
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions, check_options, helper_options, holder_options, parse_instances
from iceflow.operators.basic import Forward
from iceflow.operators.connectors.reordering import Reorder
from iceflow.operators.connectors.spooling import sources_among
from iceflow.operators.connectors.take import Take
from iceflow.runtime.actors.program import Stamp


def add_stamp(point: FlowPoint, make: Callable[..., Stamp], options: StepOptions) -> FlowPoint:
    """Add the step that `make(name, source, to, **fields)` gives."""
    check_options("with_time", options)
    ports, stamp, upstream = point.ports, make("", "", ""), _upstream_of(point)
    judged = [port for port in ports if upstream.limits_out_of_order(stamp, port.actor).needs_order]
    own_options: StepOptions = options | {"on_error": None}
    if point.link in (None, "direct") and all(value is None for value in own_options.values()):  # it will be fused
        if mixed := [port for port in judged if not upstream.can_judge(stamp, port.actor)]:
            point = point.at(*(port for port in ports if port not in mixed), _reordered(point.at(*mixed)))
        return add_transform(point, "with_time", make, options)
    # The step gets an actor of its own, which has the order only if it is paired with one that has it.
    producers = [point.wiring.specs[port.actor] for port in ports]
    spec, widest = producers[0], max(producers, key=lambda producer: producer.instances)
    given = options.get("instances")
    least, most = (widest.instances, widest.max_instances) if given is None else parse_instances("with_time", given)
    is_paired = point.link in (None, "direct") and spec.instances == spec.max_instances == least == most
    is_one_to_one = len(ports) == 1 and (is_paired or spec.max_instances == most == 1)
    if not judged or (is_one_to_one and upstream.can_judge(stamp, spec.name, fused=False)):
        return add_transform(point, "with_time", make, options)
    ordered = point.at(_reordered(point.at(*ports), helper_options("with_time", options)))
    if most == 1 or (given is None and point.link != "broadcast"):
        return add_transform(ordered, "with_time", make, options)
    # One instance must judge the records, and the step's own instances only get them afterwards.
    timed = add_transform(ordered, "with_time", make, {"on_error": options.get("on_error")})
    link = None if point.link == "direct" else point.link
    dealt = timed.through(Forward(), "with_time", own_options | {"instances": given or least}, link)
    dealt.side_outputs = timed.side_outputs
    return dealt


def take(point: FlowPoint, n: object, options: StepOptions) -> FlowPoint:
    if (count := whole_number(n)) is None or count < 0:
        raise GraphError(f"take needs a number of records, at least 0, not {n!r}")
    if point.loops:
        raise GraphError("take cannot be called in a loop, since it counts across rounds; take from the loop's result")
    given, point = point, one_copy(point) if point.replicated else in_source_order(point, "take", options)
    # Epochs give the records of one source an order. Those of several need not advance together.
    by_epoch = len(sources_among(point.wiring.origins(point.ports))) == 1
    actor = Take(count, by_epoch=by_epoch)
    name = point.add(actor, "take", options, single=True)
    if point.wiring.specs[name].max_instances > 1:
        raise GraphError(f"{name!r} counts all records in one place; give `instances` to the next step", name)
    point.feed(name)
    return point.output_of(name).with_schema_of(given)


def in_source_order(point: FlowPoint, kind: str, options: StepOptions) -> FlowPoint:
    """Return the records in the order in which their source read them, or else as they are.

    `kind` and `options` are those of the step that needs the order. The records that wait count as its state.
    """
    if not _can_be_reordered(point):
        return point
    return point.at(_reordered(point.at(*point.ports), holder_options(kind, options)))


def _can_be_reordered(point: FlowPoint) -> bool:
    """Whether the records come from one instance of a source, and have been dealt out in a way that can be undone."""
    wiring, (port, *others) = point.wiring, point.ports
    if others or _upstream_of(point).is_in_order(port.actor):
        return False
    if (trial := wiring.upstream([port])).has_stamps:  # places would travel where the event times may have to
        return False
    try:
        trial.connect(port, Port(trial.add(Reorder(), "reorder", {}), "in"), None)
        program = trial.program(point.builder.name, point.builder.dimensions, {})
    except GraphError:
        return False
    return all(actor.origins == 1 for actor in program.actors.values() if isinstance(actor, Reorder))


def _upstream_of(point: FlowPoint) -> Upstream:
    return Upstream(point.wiring.specs, point.wiring.actors, point.wiring.edges_into)


def _reordered(point: FlowPoint, options: StepOptions | None = None) -> Port:
    name = point.add(Reorder(), "reorder", options or {}, single=True)
    point.feed(name)
    return Port(name, "out")
