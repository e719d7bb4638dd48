"""Reading a run's report: what state each instance is in."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Report: TypeAlias = Mapping[str, Any]
State: TypeAlias = Literal["running", "done", "down", "unplaced"]


def state_of(report: Report, row: Mapping[str, Any]) -> State:
    if row["done"]:
        return "done"
    if row["node"] is None:
        return "unplaced"
    return "running" if report["nodes"].get(row["node"], {}).get("alive") else "down"
