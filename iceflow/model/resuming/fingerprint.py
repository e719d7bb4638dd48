"""A flow's fingerprint: everything about a flow that gives its stored state and its messages their meaning.

A node stores the fingerprint, and resumes only a flow that matches it, unless it is told to upgrade. While nodes are
upgraded one by one their fingerprints differ, but must have the same *shape*: the steps, and the edges between them.

A step is known by its name, and not by its position in the graph or by the name of one of IceFlow's classes (see
`model.kinds`). An edge must keep its two ends and its number. The bodies of the flow's functions are not compared.

Fingerprints are compared through their *facts*: pairs of a subject and its value, in words that a refusal can quote.
The names of the structs' fields are stored, so renaming one needs a migration.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Self

import msgspec
from msgspec.structs import replace

from iceflow.model.graph import ActorSpec, Edge, Graph, Link, StateTraits
from iceflow.model.limits import KEY_GROUPS
from iceflow.model.secrets.redaction import comparable

PARAMETER = "parameter "  # the subject of a fact about a parameter begins with this

_FUSED = " | "  # separates an actor's own kind from the kinds of the steps that are fused into it
_UNSET = (None, "None", "'auto'")  # the values of a parameter that is absent, or is left to its default meaning
_OPTIONS_OF_CLOCKS = ("lateness of ", "unit of ")
_DIFFERENCES_SHOWN = 2


class StepDescriptor(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    """What a step that runs as an actor stores, and how that is divided among its instances."""

    kind: str
    fused: tuple[str, ...]  # the kinds of the steps that run inside this one
    instances: int
    max_instances: int
    options: dict[str, str]  # see `Actor.stored_options`
    named: bool  # False if IceFlow made the name up, so that in a changed graph it may belong to another step
    fixed: str | None = None  # why it cannot be rescaled
    traits: StateTraits = StateTraits()

    @classmethod
    def of(cls, spec: ActorSpec) -> Self:
        kind, *fused = spec.kind.split(_FUSED)
        return cls(kind, tuple(fused), *spec.limits, dict(spec.stored_options), spec.named, spec.fixed, spec.traits)


class EdgeDescriptor(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    """An edge's two ends, and how records are sent along it."""

    source: str
    output: str
    target: str
    input: str
    link: Link
    feedback: bool
    number: int  # from 0; stored manifests say with this number which edge their objects are for

    @classmethod
    def of(cls, edge: Edge, number: int) -> Self:
        return cls(edge.source, edge.output, edge.target, edge.input, edge.link, edge.feedback, number)


class Fingerprint(msgspec.Struct, frozen=True):
    """The fingerprint of one flow. It holds no passwords or tokens: compiling a flow has masked those."""

    parameters: dict[str, str]  # the `repr` of each value
    dimensions: str  # the `repr` of the tag dimensions and their defaults
    steps: dict[str, StepDescriptor]
    edges: list[EdgeDescriptor]
    key_groups: int

    @classmethod
    def of(cls, graph: Graph) -> Self:
        steps = {name: StepDescriptor.of(spec) for name, spec in graph.actors.items()}
        edges = [EdgeDescriptor.of(edge, number) for number, edge in enumerate(graph.edges)]
        return cls(dict(graph.params), repr(dict(graph.dimensions)), steps, edges, KEY_GROUPS)

    def as_stored(self) -> "Fingerprint":
        """A name may be an enum or another subclass of str, which prints differently until it has been stored."""
        return msgspec.convert(msgspec.to_builtins(self, enc_hook=str.__str__), Fingerprint)

    def facts(self) -> dict[str, str]:
        """Return what two flows must agree on. Whether a step's name was given makes no difference to its state."""
        stored = self.as_stored()
        facts = stored.outline() | {"the number of key groups": str(self.key_groups)}
        for name, step in stored.steps.items():
            facts |= {f"option `{option}` of step {name!r}": value for option, value in step.options.items()}
        return facts

    def shape(self) -> dict[str, str]:
        """Return the facts that no upgrade changes without a stop.

        A direct link stands as a partition here, since the numbers of instances decide which of the two an edge has.
        """
        edges = [replace(edge, link="partition") if edge.link == "direct" else edge for edge in self.edges]
        steps = {name: replace(step, instances=1, max_instances=1) for name, step in self.steps.items()}
        for name, step in steps.items():
            steps[name] = replace(step, options={k: v for k, v in step.options.items() if not is_adjustable(step, k)})
        return replace(self, parameters={}, steps=steps, edges=edges).facts()

    def outline(self) -> dict[str, str]:
        """Describe the parameters and the graph, without options, in words that must never change.

        A worker program stores a digest of the outlines of its actions, and a digest cannot be migrated.
        """
        facts = {PARAMETER + name: value for name, value in self.parameters.items()}
        facts["tag dimensions"] = self.dimensions
        for name, step in self.steps.items():
            scales_to = f" to {step.max_instances}" if step.max_instances > step.instances else ""
            facts[f"actor {name}"] = _FUSED.join((step.kind, *step.fused))
            facts[f"instances of {name}"] = f"{step.instances}{scales_to}"
        for edge in self.edges:
            routing = f"{edge.link}, feedback" if edge.feedback else edge.link
            facts[f"edge {edge.number + 1}"] = f"{edge.source}.{edge.output} -> {edge.target}.{edge.input} ({routing})"
        return facts


def is_adjustable(step: StepDescriptor, option: str) -> bool:
    """Whether an upgrade may change the option. Those of a `with_time` may also come and go with their step."""
    return option in step.traits.adjustable or option.startswith(_OPTIONS_OF_CLOCKS)


def digest_of_facts(facts: Mapping[str, str]) -> bytes:
    return sha256(repr(sorted(facts.items())).encode()).digest()[:8]


def all_differences(ours: Mapping[str, str], theirs: Mapping[str, str], there: str) -> list[str]:
    """Describe each way in which two sets of facts differ. `there` says where `theirs` were found."""
    return [
        f"{subject} is {ours.get(subject, 'absent')} here and {theirs.get(subject, 'absent')} {there}"
        for subject in {**ours, **theirs}
        if not _agree(subject, comparable(ours.get(subject)), comparable(theirs.get(subject)))
    ]


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], there: str) -> str:
    """Say how two sets of facts differ, or return "" if they agree."""
    found = all_differences(ours, theirs, there)
    not_shown = len(found) - _DIFFERENCES_SHOWN
    return "; ".join(found[:_DIFFERENCES_SHOWN]) + (f"; and {not_shown} more" if not_shown > 0 else "")


def _agree(subject: str, ours: str | None, theirs: str | None) -> bool:
    """A flow may gain or lose a parameter, as long as that parameter is left unset."""
    only_one_has_it = subject.startswith(PARAMETER) and None in (ours, theirs)
    return ours == theirs or (only_one_has_it and ours in _UNSET and theirs in _UNSET)
