"""The reasons why a step of a changed flow could not give the right results, each with its remedy."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from iceflow.model.resuming.fingerprint import Fingerprint, is_adjustable
from iceflow.model.resuming.matching import has_same_times
from iceflow.model.resuming.paths import downstream, inputs_of, mixed_sources, sources_among, upstream

PUT_BACK = "put that back"
STOP_LATER = "run the flow as it was, and stop it again when its sources are quiet and their epochs are complete"


class RunFacts(NamedTuple):
    """What is known of the stored steps beyond their fingerprint."""

    counts: Mapping[str, int]  # how many instances each runs on
    finished: Collection[str] = ()  # they have ended their output
    holding: Collection[str] = ()  # records wait in them; this is known only once the run has stopped


class Objection(NamedTuple):
    cause: str  # it follows the step's name in a sentence
    remedy: str = PUT_BACK


class FlowChange(NamedTuple):
    """Two flows, and the stored name of each step of the new one that is `kept`."""

    stored: Fingerprint
    new: Fingerprint
    run: RunFacts
    kept: Mapping[str, str]

    def against_kept(self, name: str) -> Objection | None:
        return self._against_state(name) or self._against_count(name) or self._against_producers(name)

    def against_new(self, name: str) -> Objection | None:
        """A new step gets only the records that come after the upgrade, which is not enough for every input."""
        for port in inputs_of(self.new, name):
            if objection := self._against_new_input(name, port):
                return objection
        return None

    def _against_state(self, name: str) -> Objection | None:
        old_name = self.kept[name]
        old, step = self.stored.steps[old_name], self.new.steps[name]
        if old.kind != step.kind:
            return Objection(f"is stored as {old.kind}, and is now {step.kind}")
        for option in {**old.options, **step.options}:
            before, now = (side.options.get(option, "unset") for side in (old, step))
            if before != now and not (is_adjustable(old, option) and is_adjustable(step, option)):
                return Objection(f"has state for `{option}` {before}, and that is now {now}")
        if objection := _against_words(old.traits.inputs, step.traits.inputs):
            return objection
        if step.traits.uses_event_time or old.traits.uses_event_time:
            if objection := _against_words(old.traits.times, step.traits.times):
                return objection
        elif old_name in self.run.holding and not has_same_times(old, step, self.kept):
            return Objection(
                "has records waiting in it, and later ones would come with other event times or from other sources",
                STOP_LATER,
            )
        if name != old_name and old.traits.is_read_by_name:
            return Objection(f"keeps output under its name, which would now be {name!r}", f'give it name="{old_name}"')
        return None

    def _against_count(self, name: str) -> Objection | None:
        step, count = self.new.steps[name], self.run.counts[self.kept[name]]
        if not step.fixed or step.instances == count:
            return None
        remedy = "give the step before it the instances that it had" if step.traits.is_helper else None
        return Objection(
            f"would go from {count} to {step.instances} instances, and cannot be rescaled ({step.fixed})",
            remedy or f"give it instances={count}",
        )

    def _against_producers(self, name: str) -> Objection | None:
        """Find records that the step would get from now on, and that do not fit how far it has got."""
        old_name, traits = self.kept[name], self.new.steps[name].traits
        if old_name in self.run.finished and self.run.counts[old_name] > 1:  # its instances may end one by one
            mixed = {self.kept.get(source) for source in mixed_sources(self.new, name)} & upstream(
                self.stored, old_name
            )
            if newly := sorted(filter(None, mixed.difference(mixed_sources(self.stored, old_name)))):
                return Objection(
                    f"has an instance that has finished, which would lose the records dealt to it from {newly[0]!r}",
                    "link them directly as before, with the same number of instances all the way",
                )
        for port in inputs_of(self.new, name):
            is_new_input = port not in inputs_of(self.stored, old_name)
            before = upstream(self.stored, old_name, None if is_new_input else port)
            added = sorted(step for step in upstream(self.new, name, port) if self.kept.get(step) not in before)
            if old_name in self.run.finished and (sources := sources_among(self.new, added)):
                return Objection(f"has finished, and would pass over all that {sources[0]!r} sends")
            if port in traits.side_inputs and is_new_input:
                if objection := self._against_new_input(name, port):
                    return objection
                continue
            for step in added:
                its = self.new.steps[step].traits
                if port in traits.side_inputs and its.has_state and not its.origins:  # a `Reorder` adds nothing
                    return Objection(f"has stored its table or side input, and would get more of it from {step!r}")
                if traits.follows_progress and step in self.kept and its.has_own_state and its.follows_progress:
                    return Objection(
                        f"would get records from {step!r}, which did not feed it in this way before, and may be at "
                        f"earlier epochs or event times",
                        f"{PUT_BACK}, or feed it from a new source",
                    )
        return None

    def _against_new_input(self, name: str, port: str) -> Objection | None:
        traits, before = self.new.steps[name].traits, upstream(self.new, name, port)
        sources, is_side_input = sources_among(self.new, before), port in traits.side_inputs
        if (is_side_input or traits.needs_history) and (read := [self.kept[s] for s in sources if s in self.kept]):
            what = "its whole table or side input" if is_side_input else "all the changes of its collection"
            return Objection(f"needs {what}, and {read[0]!r} has read some of that already", self._anew(name, before))
        for source in sources if is_side_input else ():
            if ahead := self._kept_steps_ahead_of(source):
                return Objection(
                    f"needs its table or side input from the first epoch, and {source!r} would begin at that of "
                    f"{ahead[0]!r}, which it also feeds",
                    "give it a source of its own",
                )
        ended = sorted(step for step in before if self.kept.get(step) in self.run.finished)
        going = {step for s in sources if s not in ended for step in (s, *downstream(self.new, s, ended.__contains__))}
        producers = {edge.source for edge in self.new.edges if (edge.target, edge.input) == (name, port)}
        if ended and producers.isdisjoint(going.difference(ended)):
            cause = f"would get nothing from {self.kept[ended[0]]!r}, which has finished"
            return Objection(cause, self._anew(name, before))
        return None

    def _kept_steps_ahead_of(self, source: str) -> list[str]:
        """Return the steps at whose epoch a new source would begin."""
        steps = self.new.steps
        edges = [edge for edge in self.new.edges if edge.input not in steps[edge.target].traits.side_inputs]
        later = downstream(replace(self.new, edges=edges), source)
        return sorted(name for name in later if name in self.kept and steps[name].traits.follows_progress)

    def _anew(self, name: str, before: set[str]) -> str:
        """Say how a step can get all the records of the steps `before` it, without any other getting them twice."""
        with_state = {step for step in self.kept if self.new.steps[step].traits.has_own_state}
        again, remedy = sorted(before & with_state), "give it a source of its own"
        if any(downstream(self.new, step, name.__eq__) & with_state - before - {name} for step in again):
            return remedy
        return f"{remedy}, or have that input read again with {' '.join(f'--drop {self.kept[s]}' for s in again)}"


def _against_words(before: Mapping[str, str], now: Mapping[str, str]) -> Objection | None:
    for port, words in before.items():
        if now.get(port, words) != words:
            return Objection(f"has state for records that came {words}, and they now come {now[port]}")
    return None
