"""Converting the stored report of a finished run from format 1, which had counters but no `problems`."""

from typing import Any

from iceflow.migration.format_1.instances import losses_in_counters
from iceflow.monitor.health import loss_problems
from iceflow.runtime.actors.problems import loss_rows
from iceflow.runtime.actors.program import Program


def with_problems(report: dict[str, Any], program: Program) -> dict[str, Any]:
    losses = [
        (row["node"], loss_rows(losses_in_counters(program, actor, row["counters"])))
        for actor, figures in report["actors"].items()
        for row in (*figures["instances"], *figures.get("retired", ()))
    ]
    return report | {"problems": loss_problems(losses)}
