"""The rows of the store that hold pending notifications.

A request has a row whose key holds its kind and its tag. If one commit has many, they share numbered rows instead. Such
a row is short, and is written again whenever some of its requests are done.
"""

from collections.abc import Iterator
from typing import TypeAlias

from iceflow.codec.messages import decode_row, encode
from iceflow.codec.records import decode_records, pack
from iceflow.model.tags import Tag, parse_tag, tag_columns, tag_words, tags_of_columns
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

_SINGLE, _SHARED = b"n", b"N"
_LEAST_SHARING, _ROW_REQUESTS = 8, 64

Request: TypeAlias = tuple[Tag, int]  # with the number of its kind
Place: TypeAlias = tuple[bytes, int]  # the key of a request's row, and its index there


class StoredRequests:
    """Writes and removes requests. Call `load` first."""

    def __init__(self) -> None:
        self._rows: dict[bytes, dict[int, Request]] = {}  # the requests of each shared row, by their index
        self._outdated: dict[bytes, None] = {}  # the rows that a request has left since the last save
        self._last_row = 0

    @property
    def is_outdated(self) -> bool:
        return bool(self._outdated)

    def load(self, store: Store) -> Iterator[tuple[Request, Place]]:
        for key, _ in store.scan(_SINGLE):
            kind, words = decode_row(key[1:], tuple[int, list[bytes]])
            yield (parse_tag(words), kind), (key, 0)
        for key, row in store.scan(_SHARED):
            self._last_row = int.from_bytes(key[1:])
            first, columns, kinds = decode_records(row)
            requests = dict(enumerate(zip(tags_of_columns(columns, parse_tag(first)), kinds, strict=True)))
            self._rows[key] = requests
            yield from ((request, (key, at)) for at, request in requests.items())

    def remove(self, place: Place) -> None:
        key, at = place
        self._outdated[key] = None
        if key in self._rows:
            del self._rows[key][at]

    def save(self, writes: WriteBatch, new: list[Request]) -> list[Place]:
        """Store the `new` requests, forget those that were removed, and return the places of the new ones."""
        for key in self._outdated:
            if self._rows.get(key):
                self._write(writes, key)
            else:
                self._rows.pop(key, None)
                writes.delete(key)
        self._outdated.clear()
        places: list[Place] = []
        if len(new) < _LEAST_SHARING:
            for tag, kind in new:
                writes.put(key := _SINGLE + encode([kind, tag_words(tag)]), b"")
                places.append((key, 0))
            return places
        for start in range(0, len(new), _ROW_REQUESTS):
            self._last_row += 1
            key = _SHARED + self._last_row.to_bytes(8)
            self._rows[key] = dict(enumerate(new[start : start + _ROW_REQUESTS]))
            self._write(writes, key)
            places += [(key, at) for at in self._rows[key]]
        return places

    def _write(self, writes: WriteBatch, key: bytes) -> None:
        tags, kinds = zip(*self._rows[key].values(), strict=True)
        writes.put(key, pack([tag_words(tags[0]), tag_columns(list(tags)), bytes(kinds)]))
