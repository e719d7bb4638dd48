"""Comparing a flow with the facts that format 1 stored in place of a fingerprint.

Those facts are the flow's outline. They lack the steps' options, so converted state adopts the options of the flow
that resumes it. They also hold the flow's passwords and tokens, which must neither be compared nor shown.
"""

from collections.abc import Mapping

from iceflow.cluster.flowgraph.identity import require_same_flow
from iceflow.model.fingerprint import PARAMETER, Fingerprint
from iceflow.model.graph import Graph
from iceflow.model.secrets.facts import separate
from iceflow.model.secrets.patterns import MASK


def check_facts(directory: object, graph: Graph, also: dict[str, str], stored: Mapping[str, str]) -> None:
    """Raise `ConfigError` unless `stored` are the facts of this graph, together with those in `also`."""
    fingerprint = Fingerprint.of(graph)
    ours = also | fingerprint.outline() | {"the number of key groups": str(fingerprint.key_groups)}
    require_same_flow(directory, ours, mask_secrets(stored, ours))


def mask_secrets(stored: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """Mask the secrets in `stored`, as compiling has done in `ours`.

    A config may have copied a secret parameter into a step's argument, whose fact is `parameter step.argument`. So a
    second pass looks there, and wherever `ours` has a mask, for the secrets that the first pass has found.
    """
    separated = {
        subject: separate(subject.removeprefix(PARAMETER) if subject.startswith(PARAMETER) else "", value)
        for subject, value in stored.items()
        if subject.startswith((PARAMETER, "actor ")) and value != ours.get(subject)
    }
    secrets = [secret for _, found in separated.values() for secret in found]
    masked = dict(stored)
    for subject, (value, _) in separated.items():
        may_repeat_a_secret = value != ours.get(subject) and ("." in subject or MASK in ours.get(subject, ""))
        masked[subject] = separate("", value, secrets)[0] if may_repeat_a_secret else value
    return masked
