"""The report's `problems`: what the nodes say is wrong, and what only shows when their answers are put together."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from iceflow.engine.problems import loss_message

Problem: TypeAlias = dict[str, Any]
_Fields: TypeAlias = Mapping[str, Any]


def problem(kind: str, step: str | None, node: str | None, message: str) -> Problem:
    return {"kind": kind, "step": step, "node": node, "message": message}


def problems_of(statuses: Mapping[str, _Fields | None]) -> list[Problem]:
    """Conditions come first, since they may need someone to act. Each is listed once."""
    found = [*_conditions(statuses), *_losses(statuses)]
    return list({tuple(entry.values()): entry for entry in found}.values())


def _conditions(statuses: Mapping[str, _Fields | None]) -> Iterator[Problem]:
    for node, status in statuses.items():
        for teller in (status, *status["instances"]) if status else ():
            for told in teller.get("problems", ()):
                yield problem(told["kind"], told["step"], node, told["message"])


def _losses(statuses: Mapping[str, _Fields | None]) -> Iterator[Problem]:
    """The instances of a step that run on one node are added up."""
    totals: dict[tuple[str, str, str], tuple[int, str]] = {}
    for node, status in statuses.items():
        for row in status["instances"] if status else ():
            for kind, step, records, cause in row.get("losses", ()):
                before, cause = totals.get((kind, step, node), (0, cause))
                totals[kind, step, node] = (before + records, cause)
    for (kind, step, node), (records, cause) in totals.items():
        yield problem(kind, step, node, loss_message(kind, records, cause))
