"""Builds the `problems` of a report.

A problem is either a condition that holds now, such as a full disk, or a loss of records. Nodes report most of them.
The others, such as a node that does not answer, show only when the statuses of all nodes are put together.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from iceflow.model.graph import InstanceId
from iceflow.model.labels import label_flags, the_labels
from iceflow.model.printable import harmless
from iceflow.monitor.figures import listed, some
from iceflow.monitor.report_rows import Report, Row, copies_of, is_alive, peer_of, rows_of, silent_backups, state_of
from iceflow.runtime.actors.problems import LOSSES, LossRow, loss_message
from iceflow.runtime.diagnostics.watchdog import STALLED_SECONDS

log = logging.getLogger("iceflow")

Problem: TypeAlias = dict[str, Any]

# Connectors and actors may report other kinds.
KINDS = (
    *LOSSES,
    *("disconnected", "stalled", "under-replicated", "state-lost"),
    *("disk-low", "key-expiring", "other-version", "not-rescaled"),
)


def problems_of(
    report: Report, statuses: Mapping[str, Row | None], final_losses: Mapping[InstanceId, Sequence[LossRow]]
) -> list[Problem]:
    """Return each problem once. Conditions come before losses, because someone may have to act on them.

    `statuses` has each node's answer, or None if it gave none. `final_losses` are the losses of finished instances,
    which are known even if their nodes no longer answer.
    """
    found = [
        *_silent_nodes(report),
        *_reported_conditions(statuses),
        *_unfetched_output(report),
        *_missing_copies(report),
        *_accepted_losses(report),
        *_losses(report, statuses, final_losses),
    ]
    return list({tuple(problem.values()): problem for problem in found}.values())


def unplaced_steps(report: Report) -> list[Problem]:
    """Return a problem for each step that has an instance without a node that can run it.

    `problems_of` leaves these out, because a local run places all its instances itself within a moment.
    """
    waiting: dict[tuple[str, str | None, tuple[str, ...]], list[InstanceId]] = {}
    for instance, row in rows_of(report).items():
        if state_of(report, row) == "unplaced":
            waiting.setdefault((instance.actor, row["node"], tuple(row.get("missing_labels", ()))), []).append(instance)
    problems = []
    for (step, node, lacking), instances in waiting.items():
        message = f"no node hosts {listed(instances)}"
        if node is not None:
            message = (
                f"{listed(instances)} cannot run here without {the_labels(lacking)}; start this node again with "
                f"{label_flags(lacking)}, or another with --spare {label_flags(report['actors'][step]['requires'])}"
            )
        elif lacking:
            message += f", which requires {the_labels(lacking)}; start one that offers to, with {label_flags(lacking)}"
        problems.append(_problem("stalled", step, node, message))
    return problems


def awaited_instances(report: Report) -> dict[InstanceId, str]:
    """Return the instances that the flow waits for because their node is down, each with that node.

    Such an instance has work left, or has output that a consumer has yet to fetch.
    """
    down = {name for name, node in report["nodes"].items() if not node["alive"] and not node.get("drained")}
    current = rows_of(report)
    wanted = {peer_of(end) for row in current.values() for end in row.get("inputs", ()) if not end.get("ended")}
    unfinished = {instance for instance, row in current.items() if state_of(report, row) == "down"}
    return {
        instance: row["node"]
        for instance, row in rows_of(report, retired=True).items()
        if instance in unfinished or (row["node"] in down and instance in wanted)
    }


def awaited_backups(report: Report) -> dict[InstanceId, str]:
    """Return the running instances that can release nothing because a backup's node is down, each with that node."""
    running = ((instance, row) for instance, row in rows_of(report).items() if state_of(report, row) == "running")
    return {instance: silent[0] for instance, row in running if (silent := silent_backups(report, row))}


def describe(problem: Row) -> str:
    """Return a problem's message, with its step and node in front."""
    step, node = problem["step"] and f"step {problem['step']!r}", problem["node"] and f"node {problem['node']}"
    return f"{' on '.join(filter(None, (step, node)))}: {problem['message']}"


def problem_line(problem: Row) -> str:
    """Return a problem with its kind, as a line that is safe to print."""
    return harmless(f"{problem['kind']}: {describe(problem)}")


def log_losses(report: Report) -> None:
    """Log every loss again at the end of a run, when the warning about its first record has long scrolled away."""
    for problem in report["problems"]:
        if problem["kind"] in (*LOSSES, "state-lost"):
            log.warning("records are missing from the results: %s", describe(problem))


def loss_problems(losses: Iterable[tuple[str | None, Sequence[LossRow]]]) -> list[Problem]:
    """Add up the losses by kind, step and node. `losses` has the node and the losses of each instance."""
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


def _missing_copies(report: Report) -> Iterator[Problem]:
    """An instance whose own node is down is left out, since that is a problem of its own."""
    for step, actor in report["actors"].items():
        wanted = actor.get("replicas", 1)
        rows = (row for row in actor["instances"] if state_of(report, row) not in ("down", "unplaced"))
        short = [row for row in rows if copies_of(report, row) < wanted] if wanted > 1 else []
        if short:
            worst = min(short, key=partial(copies_of, report))
            instances = listed([InstanceId(step, row["instance"]) for row in short])
            message = f"only {copies_of(report, worst)} of {wanted} copies of {instances}: {_why_few(report, worst)}"
            yield _problem("under-replicated", step, None, message)


def _why_few(report: Report, row: Row) -> str:
    if not all(backup["current"] for backup in row["backups"]):
        return "another is being made"
    if silent := silent_backups(report, row):
        return f"node {silent[0]} has one, and does not answer"
    if not report["done"] and not is_alive(report, row["node"]):
        return f"node {row['node']} has one, and does not answer"
    return "no other node that is up can keep one; start one with --spare"


def _accepted_losses(report: Report) -> Iterator[Problem]:
    for takeover in report.get("takeovers", ()):
        for instance, loss in takeover["losses"].items():
            message = f"{instance} went on with a loss that an admin accepted: {loss}"
            yield _problem("state-lost", instance.rpartition("/")[0], takeover["node"], message)


def _reported_conditions(statuses: Mapping[str, Row | None]) -> Iterator[Problem]:
    for node, status in statuses.items():
        for reporter in (status, *status["instances"]) if status else ():
            for reported in reporter.get("problems", ()):
                yield _problem(reported["kind"], reported["step"], node, reported["message"])


def _unfetched_output(report: Report) -> Iterator[Problem]:
    """Find streams on which the producer has output ready and the consumer is not fetching it.

    A consumer that is merely slow, or under backpressure, holds some input. If it holds none while its producer waits
    for an acknowledgement, the network between them has probably failed.
    """
    rows = rows_of(report, retired=True)
    idle = {
        (peer_of(end), consumer)
        for consumer, row in rows.items()
        for end in row.get("inputs", ())
        if end.get("idle_seconds", 0) >= STALLED_SECONDS
    }
    for producer, row in rows.items():
        for end in row.get("outputs", ()):
            consumer, seconds = peer_of(end), end.get("unacknowledged_seconds", 0)
            if seconds >= STALLED_SECONDS and (producer, consumer) in idle:
                message = (
                    f"{consumer} has acknowledged nothing for {seconds:.0f} s, though {producer} has "
                    f"{some(end['backlog_records'], 'record')} ready for it; check the routes between their nodes"
                )
                yield _problem("stalled", consumer.actor, rows[consumer]["node"], message)


def _losses(
    report: Report, statuses: Mapping[str, Row | None], final_losses: Mapping[InstanceId, Sequence[LossRow]]
) -> list[Problem]:
    reported = {
        (node, InstanceId(row["actor"], row["instance"])): row.get("losses")
        for node, status in statuses.items()
        for row in (status["instances"] if status else ())
    }
    return loss_problems(
        (row["node"], reported.get((row["node"], instance)) or final_losses.get(instance, ()))
        for instance, row in rows_of(report, retired=True).items()
    )


def _problem(kind: str, step: str | None, node: str | None, message: str) -> Problem:
    return {"kind": kind, "step": step, "node": node, "message": message}
