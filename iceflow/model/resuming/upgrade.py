"""Planning an upgrade: which steps keep their state, which start, which are dropped, and what is refused.

The plan is made from two fingerprints, and from what is known of the run. No store is read for it.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from iceflow.model.errors import nearest
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.model.resuming.matching import match_steps
from iceflow.model.resuming.objections import STOP_LATER, FlowChange, RunFacts
from iceflow.model.resuming.paths import served_inputs


class Refusal(NamedTuple):
    step: str | None  # its stored name; None if it concerns a new step, or the whole flow
    reason: str  # a sentence or two that name the step, the cause and the remedy


class UpgradePlan(NamedTuple):
    kept: dict[str, str]  # the stored name of each step that goes on
    started: list[str]
    dropped: list[str]  # by their stored names
    refusals: list[Refusal]
    changes_graph: bool  # it needs a stop


def plan_upgrade(stored: Fingerprint, new: Fingerprint, drop: Collection[str], run: RunFacts) -> UpgradePlan:
    stored, new = stored.as_stored(), new.as_stored()
    kept = match_steps(stored, new, drop)
    change = FlowChange(stored, new, run, kept)
    if not drop and _keeps_graph(change):
        return UpgradePlan(kept, [], [], [], changes_graph=False)
    for name in new.steps:  # each after the steps that feed it
        if name in kept and _had_better_restart(change, name):
            del kept[name]
    refusals = [*_to_the_whole(change, drop), *_to_unclaimed_state(change, drop), *_to_steps(change)]
    started, dropped = [s for s in new.steps if s not in kept], [s for s in stored.steps if s not in kept.values()]
    return UpgradePlan(kept, started, dropped, refusals, changes_graph=True)


def _keeps_graph(change: FlowChange) -> bool:
    """Whether each node can change by itself, since all that is under way between the steps keeps its meaning."""
    stored, new, run, kept = change
    if any(kept.get(name) != name for name in new.steps) or stored.shape() != new.shape():
        return False
    for name, step in new.steps.items():
        old = stored.steps[name]
        needs_new_instances = (old.fixed or step.fixed) and step.instances != run.counts[name]
        if needs_new_instances or not old.traits.times.items() <= step.traits.times.items():
            return False

    def limits(flow: Fingerprint, *steps: str) -> list[tuple[int, int]]:
        return [(flow.steps[step].instances, flow.steps[step].max_instances) for step in steps]

    return all(  # a link may have changed only because one of its ends has another number of instances
        old.link == edge.link or limits(stored, old.source, old.target) != limits(new, edge.source, edge.target)
        for old, edge in zip(stored.edges, new.edges, strict=True)
    )


def _is_empty(change: FlowChange, old: str) -> bool:
    traits = change.stored.steps[old].traits
    return not traits.has_own_state and not (traits.has_state and old in change.run.holding)


def _had_better_restart(change: FlowChange, name: str) -> bool:
    """An empty step is kept, with its counts and its clocks, only where nothing stands in the way.

    One that only passes records on is also started again if it has finished, since later steps may need it.
    """
    old = change.kept[name]
    has_ended_in_vain = old in change.run.finished and not change.new.steps[name].traits.has_state
    return _is_empty(change, old) and (has_ended_in_vain or change.against_kept(name) is not None)


def _to_the_whole(change: FlowChange, drop: Collection[str]) -> Iterator[Refusal]:
    stored, new = change.stored, change.new
    for name in (name for name in drop if name not in stored.steps):
        hint = nearest(name, stored.steps)
        yield Refusal(None, f"--drop names {name!r}, and the stored state has no such step; {hint}")
    if stored.dimensions != new.dimensions:
        yield Refusal(
            None,
            f"the tag dimensions were {stored.dimensions}, and are now {new.dimensions}; all state is stored by tag, "
            f"so put them back, or use a new state directory",
        )


def _to_unclaimed_state(change: FlowChange, drop: Collection[str]) -> Iterator[Refusal]:
    stored, new, _, kept = change
    for old, step in stored.steps.items():
        if old in kept.values() or old in drop or _is_empty(change, old):
            continue
        what = _describe(stored, old)
        if step.traits.is_helper:
            if served := sorted(name for name, _ in served_inputs(stored, old) if name in kept.values()):
                cause = f"has records waiting in it for {served[0]!r}, and the new flow has no such part"
                yield Refusal(old, f"{what} {cause}; {STOP_LATER}, {_or_drop(old)}")
        elif step.named:
            remedy = "give that name back to the step that is to keep the state"
            yield Refusal(old, f"{what} has state, and no new step has its name; {remedy}, {_or_drop(old)}")
        else:
            alike = [repr(name) for name in new.steps if name not in kept and new.steps[name].kind == step.kind]
            doubt = f"may or may not be {' or '.join(alike)}" if alike else "no new step is like it"
            remedy = f'give the step that is to keep the state name="{old}"'
            yield Refusal(old, f"{what} has state but no name, and {doubt}; {remedy}, {_or_drop(old)}")


def _to_steps(change: FlowChange) -> Iterator[Refusal]:
    for name, step in change.new.steps.items():
        if (old := change.kept.get(name)) is not None:
            if objection := change.against_kept(name):
                yield Refusal(old, f"step {old!r} {objection.cause}; {objection.remedy}, {_or_drop(old)}")
        elif step.traits.has_own_state and (objection := change.against_new(name)):
            yield Refusal(None, f"step {name!r} starts afresh, and {objection.cause}; {objection.remedy}")


def _or_drop(name: str) -> str:
    return f"or discard its state with --drop {name}"


def _describe(flow: Fingerprint, name: str) -> str:
    """Say enough of a step for its author to recognize it, even if its name is made up."""
    step, before = flow.steps[name], sorted({edge.source for edge in flow.edges if edge.target == name})
    marks = f" with {', '.join(step.traits.marks)}" if step.traits.marks else ""
    return f"step {name!r} ({step.kind}{marks}{f', after {before[0]!r}' if before else ''})"
