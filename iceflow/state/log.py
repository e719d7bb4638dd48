"""The log in which one table of state is stored.

A commit appends *edits*, each of which changes one cell or adds or drops several. A restart replays them. When most of
a log is out of date, the table compacts it by writing its contents to a new log. In the store:

    row key    "s", the log's number (8 bytes), the row's number (4 bytes)
    row value  the size before compression (4 bytes), then a payload that holds a list of encoded edits
    edit       [operation, the cell's key, column, ...]

The first edit of a log is its header, [FORMAT_VERSION, name, tag, scope]. An edit with long columns is written as
several edits of about `_ROW_BYTES` each.
"""

import struct
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from iceflow.codec.payload import compress, decompress
from iceflow.codec.records import TooLarge, decode_records, pack
from iceflow.codec.types.registry import columns as as_columns
from iceflow.model.errors import Malformed, StoreError
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

FORMAT_VERSION = 1
PREFIX = b"s"

_KEY = struct.Struct(">cQI")
_ROW_BYTES = 2**20
_ROW_OVERHEAD_BYTES = 64  # about what the store adds to each row
_FIRST_CHUNK_ITEMS = 32
MIN_COMPACT_BYTES = 16 * 1024  # a shorter log is never compacted
_GROWTH = 2  # a log is compacted when it is this many times as large as its live contents
_BACKOFF = 64  # after a compaction that saved little, the next one waits for this many times the dead items


class LogHeader(NamedTuple):
    """Which table a log belongs to."""

    name: str
    tag: tuple[Any, ...] | None  # see `tag_fields`
    scope: int  # a `TableScope`


class StateLog:
    """Writes and replays one log, and counts its items and bytes to tell when it should be compacted.

    An item is *live* while the table still holds it, and *dead* once it has been overwritten or removed. A compaction
    writes all the live state, but only after about as much has died. So on average a commit costs what it changed, and
    a restart replays at most about twice the state.

    With `cheap_bytes`, rows wait for no disk, so most are not worth compressing.
    """

    def __init__(self, number: int, *, cheap_bytes: bool = False) -> None:
        self.number = number
        self._cheap_bytes = cheap_bytes
        self.items = 0  # in all edits, live or dead; the table adds to this
        self._rows = 0
        self.size_bytes = 0
        self._base_bytes = 0  # the size when the log last had no dead items
        self._base_items = 0
        self._tolerated_items = 0  # dead items that are allowed to stay; see `learn_from`
        self._edits: list[bytes] = []  # the encoded edits of the row that is being filled
        self._edit_bytes = 0

    def needs_compaction(self, live_items: int) -> bool:
        if self.size_bytes < MIN_COMPACT_BYTES:
            return False
        tolerated = self._tolerated_items if _GROWTH * live_items >= self._base_items else 0
        mostly_dead = self.items > _GROWTH * live_items + tolerated
        # Counting items would miss one large value that is written again and again among many small ones.
        has_swollen = self.items > live_items and self.size_bytes > _GROWTH * self._base_bytes
        return mostly_dead or has_swollen

    def count_amended(self, live_items: int, *, has_patches: bool) -> None:
        """Count the items that came by edits which only amend values.

        Nobody knows how much a patch has outdated. So all patches count as one dead item, and the log is compacted
        when it has swollen.
        """
        self.items = max(self.items, live_items + has_patches)

    def learn_from(self, replaced: "StateLog") -> None:
        """Put off the next compaction if the one that made this log from `replaced` saved few bytes.

        That happens when small values come and go beside a few large ones that stay.
        """
        if replaced.items > self.items and 4 * (replaced.size_bytes - self.size_bytes) < self.size_bytes:
            self._tolerated_items = _BACKOFF * (replaced.items - self.items)

    def begin(self, header: LogHeader) -> None:
        self._edits.append(pack([FORMAT_VERSION, *header]))

    def write(
        self, batch: WriteBatch, operation: int, key: Any, columns: list[list[Any]], *, are_large: bool = False
    ) -> None:
        """Append an edit. Long columns are cut into chunks, each sized by how large the one before turned out.

        If the items `are_large`, the first chunk has only one. A chunk is copied several times on its way into a row.
        """
        start, count, total = 0, 1 if are_large else _FIRST_CHUNK_ITEMS, len(columns[0])
        while start < total:
            try:
                chunk = columns if not start and total <= count else [items[start : start + count] for items in columns]
                edit = pack([operation, key, *map(as_columns, chunk)])
            except TooLarge:
                if min(count, total - start) == 1:
                    raise
                count = 1
                continue
            if self._edit_bytes + len(edit) > _ROW_BYTES:
                self._end_row(batch)
            self._edits.append(edit)
            self._edit_bytes += len(edit)
            start += count
            count = max(1, min(8 * count, count * _ROW_BYTES // len(edit)))

    def end(self, batch: WriteBatch, live_items: int) -> None:
        """Put the edits that are still buffered into `batch`. Call it after the last `write` of each commit."""
        self._end_row(batch)
        if self.items <= live_items:
            self._base_bytes, self._base_items = self.size_bytes, self.items

    def delete(self, batch: WriteBatch) -> None:
        batch.delete_prefix(_KEY.pack(PREFIX, self.number, 0)[:-4])

    def replay(self, rows: Iterator[tuple[bytes, bytes]]) -> Iterator[list[Any]]:
        """Yield the fields of each edit in these stored rows, the header's first."""
        for key, value in rows:
            if _KEY.unpack(key)[2] != self._rows:
                raise Malformed(f"row {self._rows} is missing")
            raw = decompress(value[4:], int.from_bytes(value[:4]))
            self._count_row(raw)
            yield from map(decode_records, decode_records(raw))

    def estimate_live_bytes(self, live_items: int) -> None:
        """Guess the compacted size after a replay. Without this, each restart would put off the next compaction."""
        self._base_bytes = self.size_bytes // _GROWTH if self.items > live_items else self.size_bytes

    def _end_row(self, batch: WriteBatch) -> None:
        if self._edits:
            raw = pack(self._edits)
            payload = compress(raw, sparingly=self._cheap_bytes)
            batch.put(_KEY.pack(PREFIX, self.number, self._rows), len(raw).to_bytes(4) + payload)
            self._count_row(raw)
            self._edits, self._edit_bytes = [], 0

    def _count_row(self, raw: bytes) -> None:
        self._rows += 1
        self.size_bytes += len(raw) + _ROW_OVERHEAD_BYTES


def read_logs(store: Store) -> Iterator[tuple[StateLog, LogHeader, Iterator[list[Any]]]]:
    """Yield each log with its header and its edits, oldest first. Read all the edits before taking the next log."""
    for number, rows in groupby(store.scan(PREFIX), lambda row: int.from_bytes(row[0][1:9])):
        log = StateLog(number)
        edits = log.replay(rows)
        version, *header = next(edits)
        if version > FORMAT_VERSION:
            raise StoreError(
                f"an actor's state was written by a newer version of IceFlow (format {version}; this one reads "
                f"format {FORMAT_VERSION}); upgrade IceFlow, or use a new state directory"
            )
        yield log, LogHeader(*header), edits
