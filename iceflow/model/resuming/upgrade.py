"""Planning an upgrade: which steps keep their state, which start, which are dropped, and what is refused.

The plan is made from two fingerprints, and from what is known of the run. No store is read for it.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from iceflow.model.errors import nearest
from iceflow.model.resuming.fingerprint import Fingerprint, StepDescriptor, is_adjustable
from iceflow.model.resuming.matching import is_source, match_steps, upstream


class Refusal(NamedTuple):
    step: str | None  # None if it concerns the whole flow
    reason: str  # a sentence or two that name the step, the cause and the remedy


class UpgradePlan(NamedTuple):
    kept: dict[str, str]  # the stored name of each step that goes on
    started: list[str]
    dropped: list[str]  # by their stored names
    refusals: list[Refusal]
    changes_graph: bool  # it needs a stop


def plan_upgrade(
    stored: Fingerprint, new: Fingerprint, drop: Collection[str], counts: Mapping[str, int], finished: Collection[str]
) -> UpgradePlan:
    """`counts` has the number of instances that each stored step runs on. `finished` steps have ended their output."""
    stored, new = stored.as_stored(), new.as_stored()
    matched = match_steps(stored, new, drop)
    is_same_graph = not drop and all(matched.get(name) == name for name in new.steps) and _links_stay(stored, new)
    planner = _Planner(stored, new, matched, counts, finished)
    if is_same_graph and stored.shape() == new.shape() and not any(map(planner.needs_new_instances, new.steps)):
        return UpgradePlan(matched, [], [], [], changes_graph=False)
    planner.restart_steps_without_state()
    refusals = [
        *(Refusal(None, _no_such_step(name, stored)) for name in drop if name not in stored.steps),
        *planner.changes_to_the_whole(),
        *planner.unclaimed_state(drop),
        *planner.unfit_steps(),
    ]
    kept = planner.kept
    started, dropped = [s for s in new.steps if s not in kept], [s for s in stored.steps if s not in kept.values()]
    return UpgradePlan(kept, started, dropped, refusals, changes_graph=True)


def _links_stay(stored: Fingerprint, new: Fingerprint) -> bool:
    """Whether each link that has changed has done so only because one of its ends has another number of instances."""

    def limits(flow: Fingerprint, *steps: str) -> list[tuple[int, int]]:
        return [(flow.steps[step].instances, flow.steps[step].max_instances) for step in steps]

    return len(stored.edges) == len(new.edges) and all(
        old.link == edge.link or limits(stored, old.source, old.target) != limits(new, edge.source, edge.target)
        for old, edge in zip(stored.edges, new.edges, strict=True)
    )


def _no_such_step(name: str, stored: Fingerprint) -> str:
    return f"--drop names {name!r}, and the stored state has no such step; {nearest(name, stored.steps)}"


def _or_drop(name: str) -> str:
    return f"or discard its state with --drop {name}"


def _describe(step: StepDescriptor) -> str:
    return f"{step.kind} with {', '.join(step.traits.marks)}" if step.traits.marks else step.kind


class _Planner:
    """Finds the reasons why the steps in `kept` cannot go on with their state in the new flow."""

    def __init__(
        self,
        stored: Fingerprint,
        new: Fingerprint,
        kept: dict[str, str],
        counts: Mapping[str, int],
        finished: Collection[str],
    ) -> None:
        self.kept = kept
        self._stored, self._new, self._counts, self._finished = stored, new, counts, finished

    def needs_new_instances(self, name: str) -> bool:
        """Whether the step is to have another number of instances, which no rescale can give it."""
        old, step = self._stored.steps[self.kept[name]], self._new.steps[name]
        return bool(old.fixed or step.fixed) and step.instances != self._counts[self.kept[name]]

    def restart_steps_without_state(self) -> None:
        """Such a step is kept, with its counts and its clocks, only where nothing stands in the way."""
        for name, old in list(self.kept.items()):
            if not self._stored.steps[old].traits.has_state and (old in self._finished or self._why_unfit(name, old)):
                del self.kept[name]

    def changes_to_the_whole(self) -> Iterator[Refusal]:
        stored, new = self._stored, self._new
        if stored.dimensions != new.dimensions:
            yield Refusal(
                None,
                f"the tag dimensions were {stored.dimensions}, and are now {new.dimensions}; all state is stored by "
                f"tag, so put them back, or use a new state directory",
            )

    def unclaimed_state(self, drop: Collection[str]) -> Iterator[Refusal]:
        claimed, new = {*self.kept.values(), *drop}, self._new.steps
        for old, step in self._stored.steps.items():
            if old in claimed or not step.traits.has_state:
                continue
            alike = [repr(name) for name in new if name not in self.kept and new[name].kind == step.kind]
            before = sorted({edge.source for edge in self._stored.edges if edge.target == old})
            what = f"step {old!r} ({_describe(step)}{f', after {before[0]!r}' if before else ''})"
            if step.traits.is_helper:
                yield Refusal(old, f"{what} is a part of a step that has changed; put that back, {_or_drop(old)}")
                continue
            cause = "and the new flow has no step of that name" if step.named else "but no name"
            if not step.named:
                cause += f", and may or may not be {' or '.join(alike)}" if alike else ", and no new step is like it"
            remedy = f'give the step that is to keep the state name="{old}"'
            yield Refusal(old, f"{what} has state, {cause}; {remedy}, {_or_drop(old)}")

    def unfit_steps(self) -> Iterator[Refusal]:
        for name, step in self._new.steps.items():
            if (old := self.kept.get(name)) is not None:
                if why := self._why_unfit(name, old) or self._why_out_of_step(name, old):
                    yield Refusal(old, f"step {old!r} {why}, {_or_drop(old)}")
            elif step.traits.has_state and (ended := self._finished_feeders(name)):
                yield Refusal(
                    ended[0],
                    f"the new step {name!r} would get nothing from {ended[0]!r}, which has finished; give it a source "
                    f"of its own, or have that step start again with --drop {ended[0]}",
                )

    def _why_unfit(self, name: str, old_name: str) -> str | None:
        """Say why the step itself could not use its stored state, and what to do about that."""
        old, step = self._stored.steps[old_name], self._new.steps[name]
        if old.kind != step.kind:
            return f"is stored as {old.kind}, and is now {step.kind}; put that back"
        for option in {**old.options, **step.options}:
            before, now = (side.options.get(option, "unset") for side in (old, step))
            if before != now and not (is_adjustable(old, option) and is_adjustable(step, option)):
                return f"has state for `{option}` {before}, and that is now {now}; put it back"
        for port, before in old.traits.inputs.items():
            if (now := step.traits.inputs.get(port, before)) != before:
                return f"has state for records that came {before}, and they now come {now}; put that back"
        if step.fixed and step.instances != (count := self._counts[old_name]):
            return f"runs on {count} instances, and cannot be rescaled, as {step.fixed}. Give it instances={count}"
        if name != old_name and old.traits.is_read_by_name:
            return f'keeps output under its name, which would now be {name!r}; give it name="{old_name}"'
        return None

    def _why_out_of_step(self, name: str, old_name: str) -> str | None:
        """Say why the records that the step would get from now on do not fit how far it has got."""
        stored, new, traits = self._stored, self._new, self._new.steps[name].traits
        before, fed_by = upstream(stored, old_name), sorted(upstream(new, name))
        added = [step for step in fed_by if self.kept.get(step) not in before and new.steps[step].traits.has_state]
        if added and old_name in self._finished:
            return f"has finished, and would pass over all that {added[0]!r} sends; take that input away"
        sides = [edge.source for edge in new.edges if edge.target == name and edge.input in traits.side_inputs]
        for step in added:
            if is_source(new, step) and any(step == side or step in upstream(new, side) for side in sides):
                return f"has stored its side input, and would not take it again from {step!r}; put the old source back"
        for step in fed_by if traits.follows_progress else ():
            its = new.steps[step].traits
            if step in self.kept and self.kept[step] not in before and (its.follows_progress or its.clocks):
                return (
                    f"would get records from {step!r}, which did not feed it before and may be at earlier epochs or "
                    f"event times; feed it from a new source"
                )
        return None

    def _finished_feeders(self, name: str) -> list[str]:
        feeders = upstream(self._new, name, lambda step: self._new.steps[step].traits.has_state)
        return sorted(self.kept[step] for step in feeders if self.kept.get(step) in self._finished)
