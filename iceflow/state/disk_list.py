"""A durable list of what an actor has learnt, from which it rebuilds its indexes when it starts."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from iceflow.codec.records import decode_records, encode_records
from iceflow.state.actor_state import State
from iceflow.store.batch import WriteBatch


class DiskList:
    """Entries that stay on disk, and are committed with the actor's other state.

    An actor whose state only grows can keep it in plain dicts and sets, and add each batch to this as well. That
    costs far less than a container that tracks every key. Such state cannot be rescaled, but nor can a loop.
    """

    def __init__(self, state: State, name: str) -> None:
        self._rows, self._name, self._lengths = state.on_disk(name), name, state.as_dict("rows of disk lists")

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.parts())

    def parts(self) -> Iterator[list[Any]]:
        """Yield the entries in the lists in which they were added."""
        return (decode_records(row) for _, row in self._rows.scan(b""))

    def extend(self, entries: list[Any]) -> None:
        if not entries:
            return
        number, batch = self._lengths.get(self._name, 0), WriteBatch()
        batch.put(number.to_bytes(8), encode_records(entries))
        self._rows.commit(batch)
        self._lengths[self._name] = number + 1

    def clear(self) -> None:
        batch = WriteBatch()
        batch.delete_prefix(b"")
        self._rows.commit(batch)
