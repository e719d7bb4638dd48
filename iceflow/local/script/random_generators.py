"""The script's random number generators, as one node uses them.

Every worker gets a copy of each generator, so all of them would draw the same numbers, and again after each restart.
So a node derives sequences of its own from the script's. A script that seeds its generators stays repeatable.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from iceflow.io.items import Items
from iceflow.local.script.heap import reachable_from
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks import randomness


class NodeGenerators:
    """One node's copies of the script's generators. An entry of `generators` is None if this process lacks it.

    `label` distinguishes this node from the others. A node with an empty label continues the script's own sequences.
    """

    def __init__(self, program: Program, generators: Sequence[Any], label: str) -> None:
        self._program = program
        self._generators = {index: generator for index, generator in enumerate(generators) if generator is not None}
        self._label = label
        self._fingerprints: dict[int, bytes] = {}

    def begin(self, earlier_starts: int) -> None:
        """Give the node sequences of its own, which no earlier start of it has used."""
        replayed = set(map(id, _used_by_items(self._program))) if earlier_starts else set()
        for index, generator in self._generators.items():
            is_new_start = earlier_starts and id(generator) not in replayed
            if label := f"{self._label} start {earlier_starts}" if is_new_start else self._label:
                randomness.branch(generator, label)
            self._fingerprints[index] = randomness.fingerprint(generator)

    def advanced(self) -> dict[int, Any]:
        """Return the states of the generators that were used since `begin`, by their index."""
        return {
            index: randomness.state_of(self._generators[index])
            for index, before in self._fingerprints.items()
            if randomness.fingerprint(self._generators[index]) != before
        }


def _used_by_items(program: Program) -> Iterable[Any]:
    """Yield the generators that an `Items` source uses. It resumes by iterating again, so those must repeat."""
    for actor in program.actors.values():
        if isinstance(actor, SourceActor) and isinstance(actor.source, Items) and not actor.source.splits:
            yield from randomness.generators_among(reachable_from(actor.source))
