"""Following the edges of a fingerprint."""

from collections.abc import Callable, Iterable

from iceflow.model.resuming.fingerprint import Fingerprint


def upstream(flow: Fingerprint, step: str, port: str | None = None) -> set[str]:
    """Return the other steps whose records can reach `step`, or one input of it."""
    producers = [edge.source for edge in flow.edges if edge.target == step and port in (None, edge.input)]
    return _reachable([(edge.target, edge.source) for edge in flow.edges], producers, step.__eq__) - {step}


def downstream(flow: Fingerprint, step: str, stops_at: Callable[[str], bool] = lambda name: False) -> set[str]:
    """Return the other steps that its records can reach, looking no further than those that it `stops_at`."""
    consumers = [edge.target for edge in flow.edges if edge.source == step]
    return _reachable([(edge.source, edge.target) for edge in flow.edges], consumers, stops_at) - {step}


def inputs_of(flow: Fingerprint, step: str) -> list[str]:
    return sorted({edge.input for edge in flow.edges if edge.target == step})


def sources_among(flow: Fingerprint, steps: Iterable[str]) -> list[str]:
    return sorted(set(steps) - {edge.target for edge in flow.edges})


def mixed_sources(flow: Fingerprint, step: str) -> list[str]:
    """Return the sources whose records can pass from one instance's number to another on their way to `step`."""
    on_the_way = {step, *upstream(flow, step)}
    mixing = {edge.source for edge in flow.edges if edge.target in on_the_way and edge.link != "direct"}
    return sources_among(flow, mixing.union(*(upstream(flow, name) for name in mixing)))


def served_inputs(flow: Fingerprint, step: str) -> set[tuple[str, str]]:
    """Return the next steps after this one that have state of their own, each with the input that it reaches."""
    served = {name for name, other in flow.steps.items() if other.traits.has_own_state}
    passed = {step, *(downstream(flow, step, served.__contains__) - served)}
    return {(edge.target, edge.input) for edge in flow.edges if edge.source in passed and edge.target in served}


def _reachable(arrows: list[tuple[str, str]], starts: list[str], stops_at: Callable[[str], bool]) -> set[str]:
    found, todo = set(starts), list(starts)
    for name in todo:
        if not stops_at(name):
            further = {to for at, to in arrows if at == name} - found
            found |= further
            todo += further
    return found
