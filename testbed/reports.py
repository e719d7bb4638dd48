"""One report from those that the nodes wrote as they left."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any


def merge_reports(reports: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """`reports` is by node, and not empty.

    The one that knows most says which instances there are, and where, since the run may have rescaled. A node's own
    word on its counts and problems comes first: across a bad link, others may not have heard it.
    """

    def knowledge(report: dict[str, Any]) -> tuple[bool, int]:
        return report["done"], sum(row["node"] is not None for _, row in _rows(report))

    merged = copy.deepcopy(max(reports.values(), key=knowledge))
    own = {
        (node, actor, row["instance"]): row
        for node, report in reports.items()
        for actor, row in _rows(report)
        if row["node"] == node
    }
    for actor, row in _rows(merged):
        row |= own.get((row["node"], actor, row["instance"]), {})
    merged["nodes"] |= {node: dict(report["nodes"][node]) for node, report in reports.items()}
    merged["problems"] = [
        *(problem for problem in merged["problems"] if problem["node"] not in reports),
        *(problem for node, report in reports.items() for problem in report["problems"] if problem["node"] == node),
    ]
    return merged


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((actor, row) for actor, spec in report["actors"].items() for row in spec["instances"] + spec["retired"])
