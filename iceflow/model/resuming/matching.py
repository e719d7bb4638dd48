"""Deciding which stored step each step of a changed flow continues.

State follows a step's name. A name that IceFlow has made up says nothing in a changed graph, since all such names are
numbered by one counter. So an unnamed step is matched by its *signature*, which is its kind, its options, its functions
and its files, and only if that leaves no doubt: no other has that signature, and the step has not changed its branch.

Helpers, and unnamed steps without state, are matched by the steps that they serve.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping

from iceflow.model.resuming.fingerprint import Fingerprint, StepDescriptor, is_adjustable
from iceflow.model.resuming.paths import downstream, inputs_of, served_inputs, sources_among, upstream


def match_steps(stored: Fingerprint, new: Fingerprint, dropped: Collection[str] = ()) -> dict[str, str]:
    """Return the stored name of each step of `new` that continues one. No step continues those that are `dropped`."""
    if _skeleton(stored) == _skeleton(new) and not swapped_steps(stored, new):
        return {name: name for name in new.steps if name not in dropped}
    matched = {name: name for name, step in new.steps.items() if step.named and name in stored.steps}
    alike = _match_by_signature(stored, new, matched)
    while moved := [name for name, old in alike.items() if _has_moved(stored, old, new, name, matched | alike)]:
        alike = {name: old for name, old in alike.items() if name not in moved}
    matched = {name: old for name, old in (matched | alike).items() if old not in dropped}
    return matched | _match_by_place(stored, new, matched, dropped)


def swapped_steps(stored: Fingerprint, new: Fingerprint) -> list[str]:
    """Return the unnamed steps with state that now have the functions or files which another such step has lost."""
    changed = [
        name
        for name, step in stored.steps.items()
        if step.traits.has_state and step.traits.marks and not step.named
        if name in new.steps and _signature(new.steps[name]) != _signature(step)
    ]
    lost = {_signature(stored.steps[name]) for name in changed}
    return [name for name in changed if _signature(new.steps[name]) in lost]


def has_same_origins(old: StepDescriptor, step: StepDescriptor, kept: Mapping[str, str]) -> bool:
    """Whether each number in the places of its records still stands for the same instance of a source."""
    return tuple(map(kept.get, step.traits.origins)) == old.traits.origins


def has_same_times(old: StepDescriptor, step: StepDescriptor, kept: Mapping[str, str]) -> bool:
    """Whether the times of its records, and so its watermark, mean what they did."""
    before, now = old.traits.times, step.traits.times
    return all(now.get(port, words) == words for port, words in before.items()) and has_same_origins(old, step, kept)


def lasting_clocks(old: StepDescriptor, step: StepDescriptor, kept: Mapping[str, str]) -> dict[str, str]:
    """Return the stored output of each `with_time` in the step that goes on with its clock.

    These outputs have made-up names, so a clock goes on only if it is the step's only one with its function.
    """
    return _alone(old.traits.clocks.items(), step.traits.clocks.items()) if has_same_origins(old, step, kept) else {}


def _match_by_signature(stored: Fingerprint, new: Fingerprint, matched: Mapping[str, str]) -> dict[str, str]:
    """A step that has been given a name since is considered only if no unnamed one is like it."""
    theirs = _signatures(stored, (name for name, step in stored.steps.items() if not (step.named or name in matched)))
    unnamed = _signatures(new, (name for name, step in new.steps.items() if not step.named))
    named = _signatures(new, (name for name, step in new.steps.items() if step.named and name not in matched))
    ours = unnamed | {name: signature for name, signature in named.items() if signature not in unnamed.values()}
    return _alone(theirs.items(), ours.items())


def _has_moved(stored: Fingerprint, old: str, new: Fingerprint, name: str, matched: Mapping[str, str]) -> bool:
    """Whether the step now reads only other stored sources, or leads to none of the steps with state that it led to."""
    if not inputs_of(new, name):
        return False
    sources = {matched[source] for source in sources_among(new, upstream(new, name)) if source in matched}
    if sources and sources.isdisjoint(upstream(stored, old)):
        return True
    led_to = {step for step in downstream(stored, old) if stored.steps[step].traits.has_own_state}
    return bool(led_to) and led_to.isdisjoint(map(matched.get, downstream(new, name)))


def _match_by_place(
    stored: Fingerprint, new: Fingerprint, matched: Mapping[str, str], dropped: Collection[str]
) -> dict[str, str]:
    theirs = _places(stored, {old: old for old in matched.values()}, dropped)
    ours = _places(new, matched, ())
    pairs = [(name, old) for name in ours for old in theirs if ours[name] & theirs[old]]
    names, olds = [name for name, _ in pairs], [old for _, old in pairs]
    return {name: old for name, old in pairs if names.count(name) == olds.count(old) == 1}


def _places(flow: Fingerprint, matched: Mapping[str, str], dropped: Collection[str]) -> dict[str, set[Hashable]]:
    """Describe each remaining step by every input that it serves, and by how many like itself lie on the way."""
    places: dict[str, set[Hashable]] = {}
    for name, step in flow.steps.items():
        if not (step.named or step.traits.has_own_state or name in matched or name in dropped):
            between = downstream(flow, name, lambda other: flow.steps[other].traits.has_own_state)
            level = [_signature(flow.steps[other]) for other in between].count(_signature(step))
            served = served_inputs(flow, name)
            places[name] = {(_signature(step), level, matched[to], port) for to, port in served if to in matched}
    return places


def _skeleton(flow: Fingerprint) -> tuple[object, ...]:
    """While these stay the same, no step has been added or removed, and so no made-up name has moved."""
    fused = {name: step.fused for name, step in flow.steps.items()}
    return fused, [(edge.source, edge.output, edge.target, edge.input) for edge in flow.edges]


def _signature(step: StepDescriptor) -> Hashable:
    options = frozenset(item for item in step.options.items() if not is_adjustable(step, item[0]))
    return step.kind, options, step.traits.marks


def _signatures(flow: Fingerprint, names: Iterable[str]) -> dict[str, Hashable]:
    return {name: _signature(flow.steps[name]) for name in names if flow.steps[name].traits.has_own_state}


def _alone(theirs: Iterable[tuple[str, Hashable]], ours: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """Take names with their descriptions, and pair ours with theirs where each is the only one of its description."""
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, described in enumerate((theirs, ours)):
        for name, description in described:
            groups[description][side].append(name)
    return {new[0]: old[0] for old, new in groups.values() if len(old) == len(new) == 1}
