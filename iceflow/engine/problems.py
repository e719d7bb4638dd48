"""What is wrong with one instance, for the run's report."""

import logging
from collections.abc import Mapping

log = logging.getLogger("iceflow")

_CAUSE_CHARACTERS = 300

# The counters of records that are missing from the results, and what each says of those records.
LOSSES = {"late": "came too late for a window", "dropped": "dropped", "skipped": "skipped"}


class Problems:
    """Losses are counted for each step, and committed. Conditions last until they are cleared or the node stops."""

    def __init__(self, actor: str, losses: Mapping[str, Mapping[str, tuple[int, str]]]) -> None:
        self._actor = actor
        # By kind and step: how many records, and the first one's cause. Both tables are replaced and never changed,
        # since the event loop's thread reads them.
        self.losses = losses
        self._conditions: Mapping[str, str] = {}

    def add_loss(self, kind: str, step: str, records: int, cause: str) -> None:
        steps = self.losses.get(kind, {})
        before, cause = steps.get(step, (0, cause[:_CAUSE_CHARACTERS]))
        self.losses = {**self.losses, kind: {**steps, step: (before + records, cause)}}
        if not before:
            log.warning("step %r: %s; any more will only be counted", step, loss_message(kind, records, cause))

    def report(self, kind: str, message: str) -> None:
        if kind not in self._conditions:
            log.warning("step %r: %s", self._actor, message)
        self._conditions = {**self._conditions, kind: message}

    def clear(self, kind: str) -> None:
        if kind in self._conditions:
            self._conditions = {other: message for other, message in self._conditions.items() if other != kind}

    def conditions(self) -> list[dict[str, str]]:
        return [{"kind": kind, "step": self._actor, "message": text} for kind, text in self._conditions.items()]

    def loss_rows(self) -> list[list[str | int]]:
        """A row of kind, step, records and cause for each loss."""
        return [[kind, step, *loss] for kind, steps in self.losses.items() for step, loss in steps.items()]


def loss_message(kind: str, records: int, cause: str) -> str:
    counted = f"{records:,} record{'' if records == 1 else 's'} {LOSSES.get(kind, kind)}"
    return f"{counted} ({cause})" if cause else counted
