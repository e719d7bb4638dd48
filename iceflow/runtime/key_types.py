"""Noticing that an upgrade has changed the type of a step's keys, such as from 7 to "7".

The step would find none of its stored keys again, and silently start each anew. No fingerprint can show that, since
keys are made by the user's functions. So each producer notes the type of the keys that it sends to a step with state.
After an upgrade it compares its first batch with that, before it commits. The old code can then go on as if nothing had
happened. A step whose keys have had several types is not checked.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.model.errors import RecordError
from iceflow.model.graph import Graph

MIXED = "mixed"
_COMPARED_KEYS = 1000
_WORDS = ((str, "text"), (bytes, "bytes"), (Number, "number"))  # keys of one such kind can be equal across classes


class KeyType(NamedTuple):
    """The type of the keys that an instance has sent to one step."""

    words: str  # such as "(text, number)", or `MIXED`
    upgraded_at: float  # it has been found unchanged after the upgrade of this time


class KeyTypes:
    """Keeps `known`, which is part of the checkpoint, up to date."""

    def __init__(self, graph: Graph, producer: str, known: Mapping[str, KeyType], upgraded_at: float) -> None:
        edges = graph.edges_from(producer).values()
        targets = [graph.actors[edge.target] for edge in edges if edge.link == "keyed_partition"]
        self.known = {spec.name: KeyType(spec.key_type, -1) for spec in targets if spec.key_type} | dict(known)
        self._watched = {spec.name for spec in targets if spec.traits.has_state and spec.traits.follows_progress}
        self._upgraded_at = upgraded_at

    def note(self, target: str, pairs: RecordBatch) -> None:
        """Look at a batch that is sent by key. Raise `RecordError` if an upgrade has changed the type of its keys."""
        if target not in self._watched or (words := _types_of_keys(pairs, 1)[0]) is None:
            return
        known = self.known.get(target)
        if known is not None and known.words == words and known.upgraded_at >= self._upgraded_at:
            return
        if known is not None and known.words != words:
            is_in_doubt = known.words != MIXED and known.upgraded_at < self._upgraded_at
            if is_in_doubt and known.words not in _types_of_keys(pairs, _COMPARED_KEYS):
                raise RecordError(
                    f"the upgrade is refused: its state has keys of the type {known.words}, and it would now get keys "
                    f"of the type {words}, which match none of those. Its state is unchanged. Put the type back, or "
                    f"convert the keys in the last function before the step. To start the step afresh, do that first, "
                    f"stop the run, and upgrade it with --drop {target}"
                )
            words = MIXED
            self._watched.discard(target)
        self.known = self.known | {target: KeyType(words, self._upgraded_at)}


def _types_of_keys(pairs: RecordBatch, most: int) -> list[str | None]:
    """Return the types of the first keys. Those of partial aggregates are in the first columns of a table."""
    if not isinstance(pairs, ColumnBatch):
        return [_type_of(pair[0]) if isinstance(pair, tuple | list) and pair else None for pair in pairs.rows[:most]]
    columns = [pairs.columns.column(number) for number in range(pairs.key_columns or 0)]
    return [_type_of(tuple(column[row].as_py() for column in columns)) for row in range(min(most, len(pairs)))]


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
