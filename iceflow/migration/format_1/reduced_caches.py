"""Resuming a script's flow that called `all_reduce` on a cache which an earlier run of that script had filled.

On such a cache of at most two instances, format 1 had no root: every instance reduced both partial results. The call
also drew one number less, so the made-up names of all later steps were lower. A run keeps that graph until it ends.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.runtime.actors.program import Program, ReducedCache

_MADE_UP = re.compile(r"^(\w+-)(\d+)(?=$| late$| errors$)")


def program_as_stored(stored: Mapping[str, str], program: Program) -> Program:
    """Return the program with the graph of format 1, if `stored` has the outline of that graph."""
    old = program
    for call in reversed(program.reduced_caches):  # so that the names in the calls before it stay as they are
        if call.instances <= 2 and not call.awaits:
            old = _without_root(old, call) if call.copies in old.actors else old
            old = _renamed(old, _names_before(old, call))
    facts = Fingerprint.of(old.graph).outline()
    return old if facts.items() <= stored.items() else program


def _without_root(program: Program, call: ReducedCache) -> Program:
    """Have the actor with the copies do the root's work. What it had sent on `out` then comes from the step `value`."""
    root, copies = call.root, call.copies
    specs, actors, fused = dict(program.graph.actors), dict(program.actors), dict(program.fused)
    spec, actors[copies] = specs[copies], actors.pop(root)
    specs[copies] = replace(
        spec,
        kind=spec.kind.replace("Forward", "all_reduce", 1),
        outputs=(*specs.pop(root).outputs, *spec.outputs[1:]),
        observable=("value",),
        unencrypted=spec.unencrypted and ("value",),
    )
    later = [replace(step, source="value") if step.source == "out" else step for step in fused.get(copies, ())]
    fused[copies] = (*(replace(step, step=copies) for step in fused.pop(root)), *later)
    edges = []
    for edge in program.graph.edges:
        if edge.target == root:
            edges.append(replace(edge, target=copies, link="broadcast"))
        elif edge.source != root:
            edges.append(replace(edge, output="value") if (edge.source, edge.output) == (copies, "out") else edge)
    return replace(program, graph=replace(program.graph, actors=specs, edges=tuple(edges)), actors=actors, fused=fused)


def _names_before(program: Program, call: ReducedCache) -> Callable[[str], str]:
    """Return the function that gives a name as it was when the call drew one number less."""
    root_number = int(call.root.rpartition("-")[2])
    given = {name for name, spec in program.graph.actors.items() if spec.named}
    given.update(port for actor in program.actors.values() for port in actor.outputs)
    # The call's numbers went to the root, to two fused steps, and to the copies unless the user had named those.
    last_kept = root_number if call.named else root_number + 2

    def lowered(match: re.Match[str]) -> str:
        return f"{match[1]}{int(match[2]) - (int(match[2]) > last_kept)}"

    def name_before(name: str) -> str:
        if name == call.copies and not call.named:
            return f"all_reduce-{root_number}"
        return name if name in given else _MADE_UP.sub(lowered, name)

    return name_before


def _renamed(program: Program, rename: Callable[[str], str]) -> Program:
    def renamed(value: Any) -> Any:
        return rename(value) if isinstance(value, str) else value and tuple(map(rename, value))

    def changed(struct: Any, *fields: str) -> Any:
        return replace(struct, **{name: renamed(getattr(struct, name)) for name in fields if hasattr(struct, name)})

    specs = [changed(spec, "name", "outputs", "follows") for spec in program.graph.actors.values()]
    edges = tuple(changed(edge, "source", "output", "target") for edge in program.graph.edges)
    return Program(
        replace(program.graph, actors={spec.name: spec for spec in specs}, edges=edges),
        {rename(name): actor for name, actor in program.actors.items()},
        {
            rename(name): tuple(changed(step, "step", "source", "to", "errors", "late") for step in steps)
            for name, steps in program.fused.items()
        },
        {rename(name): renamed(tuple(outputs)) for name, outputs in program.timed.items()},
    )
