"""Converting the directory of an `iceflow run` from format 1: its nodes, its run file, and its final report."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import msgspec

from iceflow.migration.format_1.facts import check_facts
from iceflow.migration.format_1.instances import losses_in_counters
from iceflow.migration.format_1.nodes import check_node, convert_node
from iceflow.model.fingerprint import Fingerprint
from iceflow.monitor.health import loss_problems
from iceflow.net.packets.name import Name, stored_uri
from iceflow.runtime.actors.problems import loss_rows
from iceflow.runtime.actors.program import Program
from iceflow.store import StateDirectory
from iceflow.store.layout import RunFile, RunSummary, node_directory

# Format 1 left these open to other users. Anything else in the directory may be the user's own.
_STATE = ("anchor", "collected", "keys", "nodes", "run.json.new")


class _Format1RunFile(RunSummary):
    facts: dict[str, str] = msgspec.field(default_factory=dict)


def convert_run(directory: StateDirectory, app: Name, program: Program, check_finished: Callable[[], None]) -> None:
    """The run file is converted last. So while that is in format 1, the nodes may still be too."""
    path, old = directory.path, _Format1RunFile.load(directory.path)
    if old is not None and old.format != 1:
        old = None
    with ExitStack() as stack:
        nodes = []
        if old is not None and old.ready:
            check_facts(path, program.graph, {"the application": stored_uri(app)}, old.facts)
            if old.report is not None:
                check_finished()
            for node in old.nodes:
                nodes.append(stack.enter_context(StateDirectory(node_directory(path, node))))
                check_node(nodes[-1].path, app, node, program)
        stack.enter_context(directory.converting(private=_STATE))
        for node_state in nodes:
            convert_node(node_state, program)
        if old is not None:
            RunFile(
                application=stored_uri(app),
                fingerprint=Fingerprint.of(program.graph),
                nodes=old.nodes,
                ready=old.ready,
                forwarder=old.forwarder,
                report=old.report and with_problems(old.report, program),
            ).save(path, durable=True)


def with_problems(report: dict[str, Any], program: Program) -> dict[str, Any]:
    """Add `problems` to a final report of format 1, which counted lost records only in its counters."""
    losses = [
        (row["node"], loss_rows(losses_in_counters(program, actor, row["counters"])))
        for actor, figures in report["actors"].items()
        for row in (*figures["instances"], *figures.get("retired", ()))
    ]
    return report | {"problems": loss_problems(losses)}
