"""Finding the steps of a flow that work on columns, and those at which columns are turned into rows.

Nothing depends on the answer: the runtime looks at each batch. It is for `iceflow check`, since rows are much slower.
"""

from collections.abc import Iterator
from typing import NamedTuple

from iceflow.operators.basic import Operator
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.actor import BatchActor
from iceflow.runtime.actors.program import Program, Stamp, Transform

_Output = tuple[str, str]  # an actor, and an output of it or of a step that is fused into it


class ColumnUse(NamedTuple):
    steps: list[str]  # those that give or take columns, upstream first
    exits: dict[str, list[str]]  # each step that turns columns into rows, with the steps that it gets them from


class _NextStep(NamedTuple):
    step: str
    takes_columns: bool
    outputs: list[_Output]  # those that carry columns if it is given some


def column_use(program: Program) -> ColumnUse:
    """A user's `BatchActor` that takes columns is taken to send columns too, since nothing says what it sends."""
    steps: list[str] = []
    exits: dict[str, list[str]] = {}
    carrying: list[tuple[_Output, str]] = []  # each output with columns, and the step that it belongs to
    for name, actor in program.actors.items():
        if isinstance(actor, SourceActor) and actor.source.gives_columns:
            if actor.keeps_columns:
                carrying.append(((name, "out"), name))
            else:
                exits[name] = []
        makers = [step for step in program.fused.get(name, ()) if isinstance(step, Transform) and step.gives_columns]
        carrying += [((name, step.to), step.step) for step in makers]
    seen = {output for output, _ in carrying}
    todo = carrying[::-1]
    while todo:
        output, maker = todo.pop()
        steps.append(maker)
        for reader in _next_steps(program, output, maker):
            if not reader.takes_columns:
                exits[reader.step] = list(dict.fromkeys([*exits.get(reader.step, ()), maker]))
            elif not reader.outputs:
                steps.append(reader.step)
            else:
                todo += [(made, reader.step) for made in reader.outputs if made not in seen]
                seen.update(reader.outputs)
    return ColumnUse(list(dict.fromkeys(steps)), exits)


def _next_steps(program: Program, output: _Output, maker: str) -> Iterator[_NextStep]:
    actor, port = output
    for step in program.fused.get(actor, ()):
        if step.source == port:
            ports = [step.to, step.late] if isinstance(step, Stamp) else [step.to]
            only_passes_on = isinstance(step, Transform) and step.takes_columns and step.role in ("route", "key")
            yield _NextStep(maker if only_passes_on else step.step, step.takes_columns, [(actor, to) for to in ports])
    for edge in program.graph.edges_from(actor).values():
        if edge.output == port:
            target = program.actors[edge.target]
            set_aside = target.side_outputs if isinstance(target, Operator) else ()
            outputs = [(edge.target, to) for to in target.outputs if to not in set_aside]
            yield _NextStep(edge.target, isinstance(target, BatchActor) and target.takes_columns, outputs)
