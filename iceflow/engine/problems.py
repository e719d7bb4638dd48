"""What is wrong with one instance, for the run's report."""

import logging
from collections.abc import Mapping
from typing import TypeAlias

from iceflow.engine.program import Program, Stamp

log = logging.getLogger("iceflow")

Losses: TypeAlias = Mapping[str, Mapping[str, tuple[int, str]]]  # by kind and step: records, and the first one's cause
LossRow: TypeAlias = tuple[str, str, int, str]  # kind, step, records, cause

_CAUSE_CHARACTERS = 300
_MESSAGE_CHARACTERS = 1000

# The counters of records that are missing from the results, and what each says of those records.
LOSSES = {"late": "came too late for a window", "dropped": "dropped", "skipped": "skipped"}


class Problems:
    """Losses are counted for each step, and committed. Conditions last until they are cleared or the node stops."""

    def __init__(self, actor: str, losses: Losses) -> None:
        self._actor = actor
        # Both tables are replaced and never changed, since the event loop's thread reads them.
        self.losses = losses
        self._conditions: Mapping[str, dict[str, str]] = {}

    def add_loss(self, kind: str, step: str, records: int, cause: str) -> None:
        steps = self.losses.get(kind, {})
        before, cause = steps.get(step, (0, cause[:_CAUSE_CHARACTERS]))
        self.losses = {**self.losses, kind: {**steps, step: (before + records, cause)}}
        if not before:
            log.warning("step %r: %s; any more will only be counted", step, loss_message(kind, records, cause))

    def report(self, kind: str, message: str, step: str | None = None) -> None:
        """`step` is the fused step that has the problem, if it is not the actor itself."""
        if kind not in self._conditions:
            log.warning("step %r: %s", step or self._actor, message)
        condition = {"kind": kind, "step": step or self._actor, "message": message[:_MESSAGE_CHARACTERS]}
        self._conditions = {**self._conditions, kind: condition}

    def clear(self, kind: str) -> None:
        if kind in self._conditions:
            self._conditions = {other: condition for other, condition in self._conditions.items() if other != kind}

    def conditions(self) -> list[dict[str, str]]:
        return list(self._conditions.values())


def loss_rows(losses: Losses) -> list[LossRow]:
    return [(kind, step, *loss) for kind, steps in losses.items() for step, loss in steps.items()]


def loss_message(kind: str, records: int, cause: str) -> str:
    counted = f"{records:,} record{'' if records == 1 else 's'} {LOSSES.get(kind, kind)}"
    return f"{counted} ({cause})" if cause else counted


def losses_in_counters(program: Program, actor: str, counters: Mapping[str, int]) -> Losses:
    """Release 0.1.0 stored only counters, for the whole actor. Its `late` also counted records that were read."""
    counts = {kind: counters.get(kind, 0) for kind in LOSSES}
    counts["dropped"] += counters.get("missed", 0)  # by an `Ndn` source
    if all(step.heeded for step in program.fused.get(actor, ()) if isinstance(step, Stamp)):
        del counts["late"]
    return {kind: {actor: (records, "")} for kind, records in counts.items() if records > 0}
