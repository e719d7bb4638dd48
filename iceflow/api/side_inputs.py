"""Steps whose function also takes whole TSets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.operators.calls import is_async
from iceflow.operators.side_inputs import FirstCopy, MakeStep, WholeInput, WithInputs, input_port

if TYPE_CHECKING:
    from iceflow.api.tset import TSet


@dataclass
class Cached:
    """What a cached TSet knows of itself."""

    as_: Callable[[list[Any]], Any]
    listed: "TSet[Any] | None" = None  # all of it as one record, once some step has needed that
    whole: "TSet[Any] | None" = None  # in a worker program: all of it on every worker


def checked(tset: "TSet[Any]", kind: str, inputs: Mapping[str, "TSet[Any]"]) -> dict[str, "TSet[Any]"]:
    """`inputs`, with a cached TSet in place of its `loop.enter`, which it does not need."""
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in inputs):
        raise GraphError(f"`inputs` of {kind} maps the names of the function's keyword arguments to TSets")
    for name, side in inputs.items():
        if getattr(side, "_cached", None) is None or side._flow is not tset._flow:
            try:
                tset._partner(f"the input {name!r} of {kind}", side)
            except GraphError as error:
                remedy = "; or cache() it" if getattr(side, "_flow", None) is tset._flow else ""
                raise GraphError(f"{error}{remedy}") from None
    return {name: _entered_cache(side) or side for name, side in inputs.items()}


def _entered_cache(tset: "TSet[Any]") -> "TSet[Any] | None":
    while (outside := tset._constant()) is not None:
        tset = outside
    return tset if tset._cached else None


def with_values(fn: Callable[..., Any], values: Mapping[str, Callable[[], Any]]) -> Callable[..., Any]:
    """`fn` with further keyword arguments, each of which is worked out when it is first needed."""
    known: dict[str, Any] = {}

    def call(*arguments: Any, **others: Any) -> Any:
        if not known:
            known.update({name: value() for name, value in values.items()})
        return fn(*arguments, **known, **others)

    async def call_awaiting(*arguments: Any, **others: Any) -> Any:
        return await call(*arguments, **others)

    return call_awaiting if is_async(fn) else call


def add_step(
    tset: "TSet[Any]",
    kind: str,
    fn: Callable[..., Any],
    make: MakeStep,
    inputs: Mapping[str, "TSet[Any]"],
    options: StepOptions,
) -> str:
    """Add the actor for a step with side inputs, and return its name."""
    forms = {name: side._cached.as_ if side._cached else None for name, side in inputs.items()}
    name = tset._add(WithInputs(kind, fn, make, forms), kind, options)
    tset._feed(tset._flow, Port(name, "records"))
    for argument, side in inputs.items():
        port = Port(name, input_port(argument))
        for loop in side._rounds_of:
            tset._flow._loops[loop]._is_input = True
        if side._cached is not None:
            if side._cached.listed is None:
                whole = side._add(WholeInput(), "whole", {}, single=True)
                once(side)._feed(tset._flow, Port(whole, "in"))
                side._cached.listed = side._at((Port(whole, "out"),))
            side._cached.listed._feed(tset._flow, port, "broadcast")
        elif side._copies and tset._wiring.are_paired(side._ports[0].actor, name):
            side._feed(tset._flow, port, "direct")
        else:
            once(side)._feed(tset._flow, port, "broadcast")
    return name


def once(tset: "TSet[Any]") -> "TSet[Any]":
    """`tset`, or one of its copies if every instance has one."""
    if not tset._copies or tset.instances == 1:
        return tset._at(tset._ports)
    name = tset._add(FirstCopy(), "one-copy", {})
    tset._feed(tset._flow, Port(name, "in"), "direct")
    return tset._at((Port(name, "out"),))
