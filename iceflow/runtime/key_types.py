"""Noticing that an upgrade has changed the type of a step's keys, such as from 7 to "7".

The step would find none of its stored keys again, and silently start each anew. No fingerprint can show that, since
keys are made by the user's functions. So each producer notes the type of the keys that it sends to a step with state,
directly or through steps that change no record. After an upgrade it compares its first batch with that, before it
commits. The old code can then go on as if nothing had happened. A step with keys of several types is not checked.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.model.errors import RecordError
from iceflow.model.graph import Edge
from iceflow.runtime.actors.failure import StepError
from iceflow.runtime.actors.program import Combine, Program, Stamp

MIXED = "mixed"
_COMPARED_KEYS = 1000
_WORDS = ((str, "text"), (bytes, "bytes"), (Number, "number"))  # keys of one such kind can be equal across classes


class KeyType(NamedTuple):
    """The type of the keys that an instance has sent to one step."""

    words: str  # such as "(text, number)", or `MIXED`
    upgraded_at: float  # it has been found unchanged after the upgrade of this time


class KeyTypes:
    """Keeps `known`, which is part of the checkpoint, up to date."""

    def __init__(self, program: Program, producer: str, known: Mapping[str, KeyType]) -> None:
        edges, specs = program.graph.edges_from(producer).values(), program.graph.actors
        self._watched = {(edge.output, edge.target): _keyed_steps_after(program, edge) for edge in edges}
        steps = [specs[step] for steps in self._watched.values() for step in steps]
        self.known = {spec.name: KeyType(spec.key_type, -1) for spec in steps if spec.key_type} | dict(known)
        self._upgraded_at = program.upgraded_at

    def note(self, edge: Edge, pairs: RecordBatch) -> None:
        """Look at a batch that is being sent. Raise `StepError` if an upgrade has changed the type of its keys."""
        for target in self._watched[edge.output, edge.target]:
            if (words := _types_of_keys(pairs, 1)[0]) is not None:
                self._compare(target, words, pairs)

    def _compare(self, target: str, words: str, pairs: RecordBatch) -> None:
        known = self.known.get(target)
        if known and (known.words == MIXED or (known.words == words and known.upgraded_at >= self._upgraded_at)):
            return
        if known and known.words != words:
            if known.upgraded_at < self._upgraded_at and known.words not in _types_of_keys(pairs, _COMPARED_KEYS):
                raise StepError(target, _refusal(target, known.words, words))
            words = MIXED
        self.known = self.known | {target: KeyType(words, self._upgraded_at)}


def _refusal(step: str, before: str, now: str) -> RecordError:
    return RecordError(
        f"the upgrade is refused: its state has keys of the type {before}, and it would now get keys of the type "
        f"{now}, which match none of those. Its state is unchanged. Put the type back, or convert the keys in the last "
        f"map before the step. To start the step afresh, do that first, stop the run, and upgrade it with --drop {step}"
    )


def _keyed_steps_after(program: Program, first: Edge) -> list[str]:
    """Return the steps with state that get the edge's records by key, with no function between to change a key."""
    found, edges = set[str](), [first]
    for edge in edges:
        spec = program.graph.actors[edge.target]
        if spec.traits.follows_progress:
            found.update([spec.name] if edge.link == "keyed_partition" else [])
        elif not program.actors[spec.name].wakes_for_input:  # it is a sink, or forwards; it makes no concurrent calls
            ports = set(spec.outputs[:1])
            for step in program.fused.get(spec.name, ()):
                if step.source in ports and (isinstance(step, Combine | Stamp) or step.role in ("select", "key")):
                    ports.add(step.to)
            edges += [e for e in program.graph.edges_from(spec.name).values() if e.output in ports and e not in edges]
    return sorted(found)


def _types_of_keys(pairs: RecordBatch, most: int) -> list[str | None]:
    """Return the types of the first keys. Those of partial aggregates are in the first columns of a table."""
    if not isinstance(pairs, ColumnBatch):
        return [_type_of(pair[0]) if isinstance(pair, tuple | list) and pair else None for pair in pairs.rows[:most]]
    parts: list[Any] = [_type_of_column(kind) for kind in pairs.columns.schema.types[: pairs.key_columns or 0]]
    return [None if None in parts or not parts else f"({', '.join(parts)})"]


def _type_of_column(kind: Any) -> str | None:
    """Return the same words for all Arrow types whose values can be equal."""
    from pyarrow import types

    if types.is_dictionary(kind):
        return _type_of_column(kind.value_type)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or types.is_boolean(kind):
        return "number"
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return "text"
    return None if types.is_null(kind) else "time" if types.is_temporal(kind) else "other"


def _type_of(key: Any) -> str | None:
    """Return None for a key that is or holds None, since that may stand in for a key of any type."""
    if type(key) is str:
        return "text"
    if type(key) is int:
        return "number"
    if isinstance(key, tuple):
        parts: list[Any] = [_type_of(part) for part in key]
        return None if None in parts else f"({', '.join(parts)})"
    return None if key is None else next((word for kind, word in _WORDS if isinstance(key, kind)), type(key).__name__)
