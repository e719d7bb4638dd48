"""Describing each actor's state, so that a later flow can be compared with this one; see `model.resuming.upgrade`."""

from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any
from zlib import crc32

from msgspec.structs import replace

from iceflow.compile.passes.event_time import has_live_epochs
from iceflow.model.graph import Edge, StateTraits
from iceflow.model.secrets.redaction import without_secrets
from iceflow.operators.basic import Forward, Operator
from iceflow.operators.calls import fact
from iceflow.operators.concurrent import ConcurrentCalls
from iceflow.operators.connectors.reordering import Reorder
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.joins.unlimited import UnlimitedJoin
from iceflow.operators.loops import Repeat
from iceflow.operators.side_inputs import FirstCopy, WholeInput, WithInputs
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import files_of
from iceflow.runtime.actors.program import Place, Program, RecordCalls, Stamp

_HOW_RECORDS_COME = {"keyed_partition": "by key", "broadcast": "to every instance"}
_OWN_MODULES = ("iceflow.operators.", "iceflow.compile.")


def with_state_traits(program: Program) -> Program:
    specs = {name: replace(spec, traits=_traits(program, name)) for name, spec in program.graph.actors.items()}
    return replace(program, graph=replace(program.graph, actors=specs))


def origins_of(program: Program) -> tuple[str, ...]:
    """Return the source that each origin of the flow is an instance of, in the order of their numbers."""
    places = [step for steps in program.fused.values() for step in steps if isinstance(step, Place)]
    places.sort(key=lambda place: place.first_origin)
    return tuple(place.step for place in places for _ in range(program.graph.actors[place.step].instances))


def _traits(program: Program, name: str) -> StateTraits:
    actor, spec, steps = program.actors[name], program.graph.actors[name], program.fused.get(name, ())
    operator, edges = actor if isinstance(actor, Operator) else None, program.graph.edges_into(name).values()
    passes_on = isinstance(actor, Forward | FirstCopy) or (
        isinstance(actor, ConcurrentCalls) and len(actor.inputs) == 1
    )
    follows_progress, is_read_by_name = not (passes_on or isinstance(actor, SinkActor)), bool(spec.retain or spec.index)
    uses_event_time = isinstance(actor, UnlimitedJoin) or (
        actor.use_of_event_time() != "none" and not isinstance(actor, Reorder)
    )
    how = f", in {len(spec.loops)} loops" if spec.loops else ""
    if uses_event_time and has_live_epochs(program, name):
        how += ", in epochs that say when they were read"
    links = {edge.input: _HOW_RECORDS_COME.get(edge.link, "without regard to keys") + how for edge in edges}
    return StateTraits(
        has_state=not passes_on or is_read_by_name,
        follows_progress=follows_progress,
        marks=_marks(actor),
        is_helper=spec.traits.is_helper or isinstance(actor, Repeat | WholeInput | Reorder),
        is_read_by_name=is_read_by_name,
        inputs=links if follows_progress else {},
        times={edge.input: _kind_of_times(edge) for edge in edges},
        uses_event_time=uses_event_time,
        origins=origins_of(program) if any(map(_has_places, edges)) else (),
        side_inputs=_side_inputs(actor),
        needs_history=operator is not None and not operator.may_lose_input,
        adjustable=tuple(o for o in spec.stored_options if operator and o in operator.adjustable_options),
        clocks={step.to: _time_of(step) for step in steps if isinstance(step, Stamp)},
        places=tuple(step.to for step in steps if isinstance(step, Place)),
    )


def _has_places(edge: Edge) -> bool:
    return edge.deals != "by room"


def _kind_of_times(edge: Edge) -> str:
    if _has_places(edge):
        return "with their places in their sources"
    return "with event times" if edge.timed else "without event times"


def _side_inputs(actor: Actor) -> tuple[str, ...]:
    if isinstance(actor, WithInputs):
        return tuple(port for port in actor.inputs[1:] if port not in actor.by_tag or port in actor.lasting)
    return actor.tables if isinstance(actor, Operator) else ()


def _marks(actor: Actor) -> tuple[str, ...]:
    if isinstance(actor, SourceActor | SinkActor):
        files = files_of(actor.source if isinstance(actor, SourceActor) else actor.sink)
        return tuple(without_secrets("", repr(file)) for file in files)
    return tuple(_functions_in(actor)) if isinstance(actor, Operator) else ()


def _time_of(stamp: Stamp) -> str:
    """Name the function or the column that a `with_time` takes its times from."""
    apply: Any = stamp.apply
    return _name_of(apply.call) if isinstance(apply, RecordCalls) else repr(apply.args[0])


def _functions_in(value: object, depth: int = 2) -> list[str]:
    """Name the user's functions in an operator, or in an object of IceFlow's that it holds."""
    if isinstance(value, partial):
        return _functions_in(value.func, depth)
    owner = value if isinstance(value, FunctionType | MethodType) else type(value)
    if not (owner.__module__ or "").startswith(_OWN_MODULES):
        return [_name_of(value)] if callable(value) else []
    parts = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
    return [name for part in parts if depth for name in _functions_in(part, depth - 1)]


def _name_of(fn: object) -> str:
    """All lambdas have one name, so they are known by a checksum of their code."""
    if isinstance(fn, FunctionType) and fn.__name__ == "<lambda>":
        return f"<lambda {crc32(ascii(_parts_of(fn.__code__)).encode()):08x}>"
    return _name_of(fn.func) if isinstance(fn, partial) else str(getattr(fn, "__name__", type(fn).__name__))


def _parts_of(code: CodeType) -> tuple[object, ...]:
    """Return what the code does, without where it is written."""
    constants = [_parts_of(value) if isinstance(value, CodeType) else fact(value) for value in code.co_consts]
    return code.co_code, code.co_names, code.co_freevars, constants
