"""How one table of state is kept in the store: a log of steps, which is now and then replaced by a shorter one.

    key    "s", the log's number (8 bytes), the row's number (4 bytes)
    value  the raw size (4 bytes), then a payload that holds a list of encoded steps
    step   [what, the cell's key, column, ...]

The first step of a log is [FORMAT_VERSION, name, tag, scope]. A step's columns may be cut anywhere; they are cut
into chunks of about `_ROW_BYTES`, judged by the size of the chunk before.
"""

import struct
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from iceflow.codec.payload import compress, decompress
from iceflow.codec.records import TooLarge, decode_records, encode_records, pack
from iceflow.codec.types.registry import columns as as_columns
from iceflow.model.errors import Malformed, StoreError
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

FORMAT_VERSION = 1
PREFIX = b"s"

_KEY = struct.Struct(">cQI")
_ROW_BYTES = 2**20
_ROW_OVERHEAD_BYTES = 64  # about what the store adds
_FIRST_CHUNK_ITEMS = 32
_MIN_COMPACT_BYTES = 16 * 1024  # a shorter log is left alone
_GROWTH = 2  # a log is replaced when it is this many times what it needs to be
_PATIENCE = 64  # after a replacement that gained little, the next waits for this many times the dead items


class StateLog:
    """Counts what was written, so as to know when most of it is dead.

    Replacing a log costs the live state, and happens only after as much was written or deleted. So commits cost what
    changed, on average, and a restart replays at most about twice the state.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.items = 0  # written in all steps; the table counts them
        self._rows = 0
        self._bytes = 0
        self._base_bytes = 0  # when the log last had nothing dead in it
        self._base_items = 0
        self._spare_items = 0  # dead ones that are put up with, since those before them turned out to be small
        self._steps: list[bytes] = []  # of the row being filled
        self._step_bytes = 0

    def is_wasteful(self, live_items: int) -> bool:
        if self._bytes < _MIN_COMPACT_BYTES:
            return False
        spare_items = self._spare_items if _GROWTH * live_items >= self._base_items else 0
        # Counts of items miss one large value that is written again and again among many small ones.
        return self.items > _GROWTH * live_items + spare_items or (
            self.items > live_items and self._bytes > _GROWTH * self._base_bytes
        )

    def learn_from(self, replaced: "StateLog") -> None:
        """Counts of items also mislead when small values come and go beside a few large ones that stay."""
        if replaced.items > self.items and 4 * (replaced._bytes - self._bytes) < self._bytes:
            self._spare_items = _PATIENCE * (replaced.items - self.items)

    def begin(self, header: list[Any]) -> None:
        self._steps.append(pack([FORMAT_VERSION, *header]))

    def write(self, batch: WriteBatch, what: int, key: Any, columns: list[list[Any]]) -> None:
        start, count, total = 0, _FIRST_CHUNK_ITEMS, len(columns[0])
        while start < total:
            try:
                step = pack([what, key, *(as_columns(column[start : start + count]) for column in columns)])
            except TooLarge:
                if min(count, total - start) == 1:
                    raise
                count = 1
                continue
            if self._step_bytes + len(step) > _ROW_BYTES:
                self._end_row(batch)
            self._steps.append(step)
            self._step_bytes += len(step)
            start += count
            count = max(1, min(8 * count, count * _ROW_BYTES // len(step)))

    def end(self, batch: WriteBatch, live_items: int) -> None:
        self._end_row(batch)
        if self.items <= live_items:
            self._base_bytes, self._base_items = self._bytes, self.items

    def delete(self, batch: WriteBatch) -> None:
        batch.delete_prefix(_KEY.pack(PREFIX, self.number, 0)[:-4])

    def replay(self, rows: Iterator[tuple[bytes, bytes]]) -> Iterator[list[Any]]:
        for key, value in rows:
            if _KEY.unpack(key)[2] != self._rows:
                raise Malformed(f"row {self._rows} is missing")
            raw = decompress(value[4:], int.from_bytes(value[:4]))
            self._count_row(raw)
            yield from map(decode_records, decode_records(raw))

    def assume_live(self, live_items: int) -> None:
        """After a replay, estimate how short the log could be, so that restarts do not put off its replacement."""
        self._base_bytes = self._bytes // _GROWTH if self.items > live_items else self._bytes

    def _end_row(self, batch: WriteBatch) -> None:
        if self._steps:
            raw = encode_records(self._steps)
            batch.put(_KEY.pack(PREFIX, self.number, self._rows), len(raw).to_bytes(4) + compress(raw))
            self._count_row(raw)
            self._steps, self._step_bytes = [], 0

    def _count_row(self, raw: bytes) -> None:
        self._rows += 1
        self._bytes += len(raw) + _ROW_OVERHEAD_BYTES


def read_logs(store: Store) -> Iterator[tuple[StateLog, list[Any], Iterator[list[Any]]]]:
    """Each log, by rising number, with its header and its other steps. Use up the steps before taking the next."""
    for number, rows in groupby(store.scan(PREFIX), lambda row: int.from_bytes(row[0][1:9])):
        log = StateLog(number)
        steps = log.replay(rows)
        version, *header = next(steps)
        if version > FORMAT_VERSION:
            raise StoreError(
                f"an actor's state was written by a newer version of IceFlow (format {version}; this one reads "
                f"format {FORMAT_VERSION}); upgrade IceFlow, or use a new state directory"
            )
        yield log, header, steps
