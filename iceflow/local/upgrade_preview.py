"""What `iceflow check --state` shows: the plan of an upgrade, for the state of a run or of a daemon."""

from collections.abc import Collection, Iterator
from pathlib import Path

from iceflow.cluster.upgrading.starting import DROPPED_BEFORE, NEEDS_STOP, is_repeated, plan_upgrade_of, stored_plan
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
    notes = [DROPPED_BEFORE] if is_repeated(identity, new, drop) else []
    upgrade = plan_upgrade_of(identity, new, () if notes else drop)
    ours, theirs = (_comparable_facts(flow, upgrade) for flow in (new, identity.fingerprint))
    changes = all_differences(ours, theirs, "in the stored state")
    rows = [*(("change", change) for change in changes), *_steps(upgrade, identity.fingerprint)]
    lines = [*notes, f"an upgrade of {state} would:", *(harmless(f"  {verb:<6}  {text}") for verb, text in rows)]
    if upgrade.refusals:
        return lines, ConfigError("the upgrade would be refused")
    if not upgrade.changes_graph:
        verdict = "the graph stays, so no stop is needed" if changes else "the flow resumes without --upgrade"
        return [*lines, verdict], None
    if stored_plan(identity).is_stopped:
        return [*lines, "the graph changes, and the run has been stopped for that"], None
    if is_in_use(state):
        return [*lines, "the graph changes, so first stop the run with `iceflow stop APP`"], None
    return lines, ConfigError(f"the upgrade would be refused: {NEEDS_STOP}")


def _steps(upgrade: UpgradePlan, stored: Fingerprint) -> Iterator[tuple[str, str]]:
    """Yield what would happen to each step, as a verb and its object."""
    refused = {refusal.step for refusal in upgrade.refusals}
    for name, old in upgrade.kept.items():
        if old not in refused:
            yield "keep", name if name == old else f"{name}, stored as {old}"
    for name in upgrade.started:
        yield "start", name
    for old in upgrade.dropped:
        if old not in refused:
            yield "drop", old if stored.steps[old].traits.has_state else f"{old}, which has no state"
    for refusal in upgrade.refusals:
        yield "refuse", refusal.reason


def _comparable_facts(flow: Fingerprint, upgrade: UpgradePlan) -> dict[str, str]:
    """In a changed graph, one made-up name may stand for two different steps, so only the parameters are compared."""
    facts = flow.facts()
    return {k: v for k, v in facts.items() if k.startswith(PARAMETER)} if upgrade.changes_graph else facts
