"""What `iceflow check --state` shows: the plan of an upgrade, for the state of a run or of a daemon."""

from collections.abc import Collection
from pathlib import Path

from iceflow.cluster.upgrading.starting import NEEDS_STOP, plan_upgrade_of, stored_plan
from iceflow.local.stored_nodes import peek_identity
from iceflow.migration import program_for_outline
from iceflow.model.errors import ConfigError
from iceflow.model.printable import harmless
from iceflow.model.resuming.fingerprint import PARAMETER, Fingerprint, all_differences
from iceflow.model.resuming.upgrade import UpgradePlan
from iceflow.runtime.actors.program import Program
from iceflow.store.directory import is_in_use


def preview_upgrade(state: Path, program: Program, drop: Collection[str]) -> tuple[list[str], ConfigError | None]:
    """Return the lines to show, and the error to end with if the upgrade would be refused."""
    identity = peek_identity(state)
    new = Fingerprint.of(program_for_outline(identity.fingerprint.outline, program).graph)
    upgrade, stored = plan_upgrade_of(identity, new, drop), identity.fingerprint
    ours, theirs = (_comparable_facts(flow, upgrade) for flow in (new, stored))
    changes = all_differences(ours, theirs, "in the stored state")
    refused = {refusal.step for refusal in upgrade.refusals}
    rows = [
        *(("change", change) for change in changes),
        *(
            ("keep", new if new == old else f"{new}, stored as {old}")
            for new, old in upgrade.kept.items()
            if old not in refused
        ),
        *(("start", step) for step in upgrade.started),
        *(
            ("drop", step if stored.steps[step].traits.has_state else f"{step}, which has no state")
            for step in upgrade.dropped
            if step not in refused
        ),
        *(("refuse", refusal.reason) for refusal in upgrade.refusals),
    ]
    lines = [f"an upgrade of {state} would:", *(harmless(f"  {verb:<6}  {text}") for verb, text in rows)]
    if upgrade.refusals:
        return lines, ConfigError("the upgrade would be refused")
    if not upgrade.changes_graph:
        return [
            *lines,
            "the graph stays, so no stop is needed" if changes else "the flow resumes without --upgrade",
        ], None
    if stored_plan(identity).is_stopped:
        return [*lines, "the graph changes, and the run has been stopped for that"], None
    if is_in_use(state):
        return [*lines, "the graph changes, so first stop the run with `iceflow stop APP`"], None
    return lines, ConfigError(f"the upgrade would be refused: {NEEDS_STOP}")


def _comparable_facts(flow: Fingerprint, upgrade: UpgradePlan) -> dict[str, str]:
    """In a changed graph, one made-up name may stand for two different steps, so only the parameters are compared."""
    facts = flow.facts()
    return {k: v for k, v in facts.items() if k.startswith(PARAMETER)} if upgrade.changes_graph else facts
