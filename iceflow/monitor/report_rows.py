"""Helpers for reading a run's report, which has a row for each instance and for each node."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from iceflow.model.graph import InstanceId

Report: TypeAlias = Mapping[str, Any]
Row: TypeAlias = Mapping[str, Any]  # an instance, a node, or one end of a stream
State: TypeAlias = Literal["running", "waiting", "done", "down", "unplaced"]


def rows_of(report: Report, *, retired: bool = False) -> dict[InstanceId, Row]:
    """Return the row of each instance. With `retired`, include the instances that a rescale has removed."""
    return {
        InstanceId(name, row["instance"]): row
        for name, actor in report["actors"].items()
        for row in (*actor["instances"], *(actor.get("retired", ()) if retired else ()))
    }


def peer_of(end: Row) -> InstanceId:
    """Return the instance at the other end of a stream, given an entry of an instance's `inputs` or `outputs`."""
    return InstanceId(end["actor"], end["instance"])


def is_alive(report: Report, node: str | None) -> bool:
    return bool(report["nodes"].get(node, {}).get("alive"))


def wants_backups(report: Report) -> bool:
    return any(actor.get("replicas", 1) > 1 for actor in report["actors"].values())


def silent_backups(report: Report, row: Row) -> list[str]:
    """Return the nodes that have a current backup of an instance, and that were asked and did not answer."""
    nodes = (backup["node"] for backup in row.get("backups", ()) if backup["current"])
    return [node for node in nodes if _is_silent(report, node)]


def copies_of(report: Report, row: Row) -> int:
    """Return how many nodes that are up have all that an instance has released, counting its own."""
    holders = [row["node"], *(backup["node"] for backup in row.get("backups", ()) if backup["current"])]
    return sum(node is not None and not _is_silent(report, node) for node in holders)


def _is_silent(report: Report, node: str) -> bool:
    """Nodes leave once the flow is done, which does no harm."""
    return not (report["done"] or report["nodes"].get(node, {}).get("alive", True))


def state_of(report: Report, row: Row) -> State:
    if row["done"]:
        return "done"
    if row["node"] is None or row.get("missing_labels"):
        return "unplaced"
    if row.get("awaits_start_of"):
        return "waiting"
    return "running" if is_alive(report, row["node"]) else "down"
