"""The problems of one instance, which the run's report lists: records that were lost, and conditions that last."""

import logging
import threading
from collections.abc import Mapping
from typing import TypeAlias

from iceflow.model.secrets.redaction import redact_quoted

log = logging.getLogger("iceflow")

Losses: TypeAlias = Mapping[str, Mapping[str, tuple[int, str]]]  # by kind and step: the count, and the first cause
LossRow: TypeAlias = tuple[str, str, int, str]  # kind, step, records (0 if nobody knows how many), cause

_CAUSE_CHARACTERS = 300
_MESSAGE_CHARACTERS = 1000
UNCOUNTED = " uncounted"  # follows the kind in `Losses` for a loss of unknown size

# The kinds of loss, each with the words that describe its records in a message.
LOSSES = {"late": "came too late for a window", "dropped": "dropped", "skipped": "skipped"}


class Problems:
    """The losses and conditions of one instance.

    A loss is a number of records that a step has left out of the results, and is committed. A condition, such as a
    broker that is away, lasts until it is cleared or the node stops.
    """

    def __init__(self, actor: str, losses: Losses) -> None:
        self._actor = actor
        # Both tables are replaced and never changed, since the event loop's thread reads them.
        self.losses = losses
        self._conditions: Mapping[str, dict[str, str]] = {}
        self._lock = threading.Lock()  # a connector may report from a thread of its own

    def add_loss(self, kind: str, step: str, records: int, cause: str) -> None:
        with self._lock:
            steps = self.losses.get(kind, {})
            if step not in steps:  # only the first cause is kept
                cause = redact_quoted(cause)
            before, cause = steps.get(step, (0, cause[: _CAUSE_CHARACTERS if records else _MESSAGE_CHARACTERS]))
            self.losses = {**self.losses, kind: {**steps, step: (before + records, cause)}}
        if step not in steps:
            more = "; any more will only be counted" if records else ""
            log.warning("step %r: %s%s", step, loss_message(kind, records, cause), more)

    def report(self, kind: str, message: str, step: str | None = None) -> None:
        """Report a condition. `step` names the fused step that has it, if that is not the actor itself.

        If `kind` is a kind of loss, this records a loss of unknown size, which is never cleared.
        """
        step, message = step or self._actor, redact_quoted(message)
        if kind in LOSSES:
            if step not in self.losses.get(kind + UNCOUNTED, ()):
                self.add_loss(kind + UNCOUNTED, step, 0, message)
            return
        with self._lock:
            is_new = kind not in self._conditions
            condition = {"kind": kind, "step": step, "message": message[:_MESSAGE_CHARACTERS]}
            self._conditions = {**self._conditions, kind: condition}
        if is_new:
            log.warning("step %r: %s", step, message)

    def clear(self, kind: str) -> None:
        if kind in self._conditions:
            with self._lock:
                self._conditions = {other: condition for other, condition in self._conditions.items() if other != kind}

    def conditions(self) -> list[dict[str, str]]:
        return list(self._conditions.values())


def loss_rows(losses: Losses) -> list[LossRow]:
    return [
        (kind.removesuffix(UNCOUNTED), step, *loss) for kind, steps in losses.items() for step, loss in steps.items()
    ]


def loss_message(kind: str, records: int, cause: str) -> str:
    if not records:
        return cause
    counted = f"{records:,} record{'' if records == 1 else 's'} {LOSSES.get(kind, kind)}"
    return f"{counted} ({cause})" if cause else counted
