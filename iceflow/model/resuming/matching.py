"""Deciding which stored step each step of a changed flow continues.

State follows a step's name. A name that IceFlow has made up says nothing in a changed graph, since all such names are
numbered by one counter. So an unnamed step is matched by what it is, and only if that leaves no doubt: no other unnamed
step, stored or new, has its kind, its functions' names and its files, and it still reads from one of the same sources.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping

from iceflow.model.resuming.fingerprint import EdgeDescriptor, Fingerprint


def match_steps(stored: Fingerprint, new: Fingerprint, dropped: Collection[str] = ()) -> dict[str, str]:
    """Return the stored name of each step of `new` that continues one. No step continues those that are `dropped`."""
    if _skeleton(stored) == _skeleton(new) and not swapped_steps(stored, new):
        return {name: name for name in new.steps if name not in dropped}
    available = stored.steps.keys() - set(dropped)
    matched = {name: name for name, step in new.steps.items() if step.named and name in available}

    def match_unnamed(describe: Callable[[Fingerprint, str, Mapping[str, str]], Hashable]) -> dict[str, str]:
        """Pair the steps that are alone with their description, on both sides."""
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name in available - set(matched.values()):
            if not stored.steps[name].named:
                groups[describe(stored, name, {old: old for old in matched.values()})][0].append(name)
        for name, step in new.steps.items():
            if not step.named and name not in matched:
                groups[describe(new, name, matched)][1].append(name)
        return {ours[0]: theirs[0] for theirs, ours in groups.values() if len(theirs) == len(ours) == 1}

    matched |= match_unnamed(_signature)
    for name, old in list(matched.items()):
        if not new.steps[name].named and _has_other_sources(stored, old, new, name, matched):
            del matched[name]
    while helpers := match_unnamed(_signature_in_place):
        if not (helpers := {name: old for name, old in helpers.items() if new.steps[name].traits.is_helper}):
            break
        matched |= helpers
    return matched


def swapped_steps(stored: Fingerprint, new: Fingerprint) -> list[str]:
    """Return the unnamed steps with state that now have the functions or files which another such step had."""
    unnamed = {name: step for name, step in stored.steps.items() if step.traits.has_state and not step.named}
    known = {_signature(stored, name) for name, step in unnamed.items() if step.traits.marks}
    return [
        name
        for name, step in new.steps.items()
        if name in unnamed and not step.named and _signature(new, name) in known - {_signature(stored, name)}
    ]


def upstream(flow: Fingerprint, step: str, stops_at: Callable[[str], bool] = lambda name: False) -> set[str]:
    """Return the steps whose records can reach `step`, looking no further than those that it `stops_at`."""
    return _reachable([(edge.target, edge.source) for edge in flow.edges], step, stops_at)


def downstream(edges: Collection[EdgeDescriptor], step: str, stops_at: Callable[[str], bool]) -> set[str]:
    return _reachable([(edge.source, edge.target) for edge in edges], step, stops_at)


def is_source(flow: Fingerprint, step: str) -> bool:
    return not any(edge.target == step for edge in flow.edges)


def _reachable(arrows: list[tuple[str, str]], start: str, stops_at: Callable[[str], bool]) -> set[str]:
    found, todo = set[str](), [start]
    for name in todo:
        further = {to for at, to in arrows if at == name} - found
        found |= further
        todo += [to for to in further if not stops_at(to)]
    return found - {start}


def _skeleton(flow: Fingerprint) -> tuple[object, ...]:
    """While these stay the same, no step has been added or removed, and so no made-up name has moved."""
    fused = {name: step.fused for name, step in flow.steps.items()}
    return fused, [(edge.source, edge.output, edge.target, edge.input) for edge in flow.edges]


def _signature(flow: Fingerprint, name: str, _: object = None) -> Hashable:
    return flow.steps[name].kind, flow.steps[name].traits.marks


def _signature_in_place(flow: Fingerprint, name: str, matched: Mapping[str, str]) -> Hashable:
    """A helper belongs to the inputs that it feeds, of steps that have been matched."""
    passed = {name} | {step for step in downstream(flow.edges, name, matched.__contains__) if step not in matched}
    fed = {
        (matched[edge.target], edge.input) for edge in flow.edges if edge.source in passed and edge.target in matched
    }
    return _signature(flow, name), frozenset(fed)


def _has_other_sources(stored: Fingerprint, old: str, new: Fingerprint, name: str, matched: Mapping[str, str]) -> bool:
    """Whether the step has moved to another branch: it reads a stored source, and none of those that it read before."""
    now = {matched[step] for step in upstream(new, name) if is_source(new, step) and step in matched}
    return bool(now) and now.isdisjoint(upstream(stored, old))
