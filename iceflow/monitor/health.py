"""The report's `problems`: what the nodes say is wrong, and what only shows when their answers are put together."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from iceflow.model.graph import InstanceId
from iceflow.monitor.figures import listed, some
from iceflow.monitor.report_rows import Report, state_of
from iceflow.runtime.actors.problems import LOSSES, LossRow, loss_message
from iceflow.runtime.diagnostics.watchdog import STALLED_SECONDS

log = logging.getLogger("iceflow")

Problem: TypeAlias = dict[str, Any]
_Fields: TypeAlias = Mapping[str, Any]

KINDS = (*LOSSES, "disconnected", "stalled", "disk-low", "key-expiring")  # connectors and actors may report others


def problems_of(
    report: Report, statuses: Mapping[str, _Fields | None], final_losses: Mapping[InstanceId, Sequence[LossRow]]
) -> list[Problem]:
    """Conditions come before losses, since they may need someone to act. Each problem is listed once.

    `final_losses` are those of finished instances, which are known even if their nodes no longer answer.
    """
    found = [
        *_silent_nodes(report),
        *_told_conditions(statuses),
        *_untaken_output(report),
        *_losses(report, statuses, final_losses),
    ]
    return list({tuple(problem.values()): problem for problem in found}.values())


def unplaced_steps(report: Report) -> list[Problem]:
    """Not among `problems_of`, since a run that places its instances itself only passes through this state."""
    waiting: dict[str, list[InstanceId]] = {}
    for instance, row in _rows(report, "instances"):
        if state_of(report, row) == "unplaced":
            waiting.setdefault(instance.actor, []).append(instance)
    return [_problem("stalled", step, None, f"no node hosts {listed(ids)}") for step, ids in waiting.items()]


def awaited_instances(report: Report) -> dict[InstanceId, str]:
    """The instances on nodes that do not answer, if they have work left or output that is still to be fetched."""
    down = {name for name, node in report["nodes"].items() if not node["alive"] and not node.get("drained")}
    inputs = (end for _, row in _rows(report, "instances") for end in row.get("inputs", ()))
    wanted = {_other_end(end) for end in inputs if not end.get("ended")}
    unfinished = {instance for instance, row in _rows(report, "instances") if state_of(report, row) == "down"}
    return {
        instance: row["node"]
        for instance, row in _rows(report, "instances", "retired")
        if instance in unfinished or (row["node"] in down and instance in wanted)
    }


def describe(problem: _Fields) -> str:
    """Where it is, and its message."""
    step, node = problem["step"] and f"step {problem['step']!r}", problem["node"] and f"node {problem['node']}"
    return f"{' on '.join(filter(None, (step, node)))}: {problem['message']}"


def log_losses(report: Report) -> None:
    """For the end of a run, by when the line about the first record has long scrolled away."""
    for problem in report["problems"]:
        if problem["kind"] in LOSSES:
            log.warning("records are missing from the results: %s", describe(problem))


def loss_problems(losses: Iterable[tuple[str | None, Sequence[LossRow]]]) -> list[Problem]:
    """Given a node and the losses of each instance, add up the instances of a step that run on one node."""
    totals: dict[tuple[str, str, str | None, bool], tuple[int, str]] = {}
    for node, rows in losses:
        for kind, step, records, cause in rows:
            key = (kind, step, node, records > 0)  # a loss of unknown size is listed by itself
            before, first_cause = totals.get(key, (0, cause))
            totals[key] = (before + records, first_cause)
    return [_problem(kind, step, node, loss_message(kind, *total)) for (kind, step, node, _), total in totals.items()]


def _silent_nodes(report: Report) -> Iterator[Problem]:
    hosted: dict[str, list[InstanceId]] = {}
    for instance, node in awaited_instances(report).items():
        hosted.setdefault(node, []).append(instance)
    for node, instances in hosted.items():
        yield _problem("disconnected", None, node, f"it does not answer, and the flow waits for {listed(instances)}")


def _told_conditions(statuses: Mapping[str, _Fields | None]) -> Iterator[Problem]:
    for node, status in statuses.items():
        for teller in (status, *status["instances"]) if status else ():
            for told in teller.get("problems", ()):
                yield _problem(told["kind"], told["step"], node, told["message"])


def _untaken_output(report: Report) -> Iterator[Problem]:
    """A consumer that is slow or held back holds some of its input. One that holds none should be fetching it."""
    rows = dict(_rows(report, "instances", "retired"))
    idle = {
        (_other_end(end), consumer)
        for consumer, row in rows.items()
        for end in row.get("inputs", ())
        if end.get("idle_seconds", 0) >= STALLED_SECONDS
    }
    for producer, row in rows.items():
        for end in row.get("outputs", ()):
            consumer, seconds = _other_end(end), end.get("unacknowledged_seconds", 0)
            if seconds >= STALLED_SECONDS and (producer, consumer) in idle:
                message = (
                    f"{consumer} has acknowledged nothing for {seconds:.0f} s, though {producer} has "
                    f"{some(end['backlog_records'], 'record')} ready for it; check the routes between their nodes"
                )
                yield _problem("stalled", consumer.actor, rows[consumer]["node"], message)


def _losses(
    report: Report, statuses: Mapping[str, _Fields | None], final_losses: Mapping[InstanceId, Sequence[LossRow]]
) -> list[Problem]:
    told = {
        (node, InstanceId(row["actor"], row["instance"])): row.get("losses")
        for node, status in statuses.items()
        for row in (status["instances"] if status else ())
    }
    return loss_problems(
        (row["node"], told.get((row["node"], instance)) or final_losses.get(instance, ()))
        for instance, row in _rows(report, "instances", "retired")
    )


def _rows(report: Report, *groups: str) -> Iterator[tuple[InstanceId, _Fields]]:
    for name, actor in report["actors"].items():
        for group in groups:
            for row in actor.get(group, ()):
                yield InstanceId(name, row["instance"]), row


def _other_end(end: _Fields) -> InstanceId:
    return InstanceId(end["actor"], end["instance"])


def _problem(kind: str, step: str | None, node: str | None, message: str) -> Problem:
    return {"kind": kind, "step": step, "node": node, "message": message}
