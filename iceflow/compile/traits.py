"""Describing each actor's state, so that a later flow can be compared with this one; see `model.resuming.upgrade`."""

from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType

from msgspec.structs import replace

from iceflow.model.graph import Edge, StateTraits
from iceflow.model.secrets.redaction import without_secrets
from iceflow.operators.basic import Forward, Operator
from iceflow.operators.concurrent import ConcurrentCalls
from iceflow.operators.connectors.reordering import Reorder
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.loops import Repeat
from iceflow.operators.per_key.stateful import Stateful
from iceflow.operators.side_inputs import FirstCopy, WholeInput, WithInputs
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import files_of
from iceflow.runtime.actors.program import Place, Program, Stamp

_HOW_RECORDS_COME = {"keyed_partition": "by key", "broadcast": "to every instance"}


def with_state_traits(program: Program) -> Program:
    specs = {name: replace(spec, traits=_traits(program, name)) for name, spec in program.graph.actors.items()}
    return replace(program, graph=replace(program.graph, actors=specs))


def _traits(program: Program, name: str) -> StateTraits:
    actor, spec, steps = program.actors[name], program.graph.actors[name], program.fused.get(name, ())
    edges = program.graph.edges_into(name).values()
    passes_on = isinstance(actor, Forward | FirstCopy) or (
        isinstance(actor, ConcurrentCalls) and len(actor.inputs) == 1
    )
    follows_progress, is_read_by_name = not (passes_on or isinstance(actor, SinkActor)), spec.retain or spec.index
    is_keyed = isinstance(actor, Operator) and actor.state_is_keyed
    reduces_in_part = is_keyed and not spec.named and any(edge.link != "keyed_partition" for edge in edges)
    return StateTraits(
        has_state=not passes_on or bool(is_read_by_name),
        follows_progress=follows_progress,
        marks=_marks(actor),
        is_helper=isinstance(actor, Repeat | WholeInput | Reorder) or reduces_in_part,
        is_read_by_name=bool(is_read_by_name),
        inputs={edge.input: _how_records_come(actor, edge, len(spec.loops)) for edge in edges if follows_progress},
        side_inputs=_side_inputs(actor),
        adjustable=tuple(
            o for o in spec.stored_options if isinstance(actor, Operator) and o in actor.adjustable_options
        ),
        clocks=tuple(step.to for step in steps if isinstance(step, Stamp)),
        places=tuple(step.to for step in steps if isinstance(step, Place)),
    )


def _how_records_come(actor: Actor, edge: Edge, loops: int) -> str:
    words = _HOW_RECORDS_COME.get(edge.link, "without regard to keys")
    if not (isinstance(actor, Stateful) and actor.use_of_event_time() == "none"):
        words += " with event times" if edge.timed else " without event times"
    if isinstance(actor, Reorder):
        words = f"from {actor.origins} instances of sources"
    return words + (f", in {loops} loops" if loops else "")


def _side_inputs(actor: Actor) -> tuple[str, ...]:
    if not isinstance(actor, WithInputs):
        return ()
    return tuple(port for port in actor.inputs[1:] if port not in actor.by_tag or port in actor.lasting)


def _marks(actor: Actor) -> tuple[str, ...]:
    if isinstance(actor, SourceActor | SinkActor):
        files = files_of(actor.source if isinstance(actor, SourceActor) else actor.sink)
        return tuple(without_secrets("", repr(file)) for file in files)
    return tuple(_names_of_functions(actor, depth=2)) if isinstance(actor, Operator) else ()


def _names_of_functions(value: object, depth: int) -> list[str]:
    """Return the names of the user's functions in an operator, or in an object of IceFlow's that it holds."""
    if isinstance(value, partial):
        return _names_of_functions(value.func, depth)
    if isinstance(value, FunctionType | BuiltinFunctionType | MethodType):
        is_own = (value.__module__ or "").startswith(("iceflow.operators.", "iceflow.compile."))
        return [] if is_own else [value.__name__]
    if depth and type(value).__module__.startswith("iceflow.operators."):
        parts = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
        return [name for part in parts for name in _names_of_functions(part, depth - 1)]
    return []
