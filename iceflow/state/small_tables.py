"""The rows in which the small tables of many tags are stored together, since a log for each would cost far more.

    row key    "g", the row's number (8 bytes)
    row value  the size before compression (4 bytes), then a payload that holds a list of tables
    table      (name, scope, the tag's three fields, a dict of its cells)

Only a new table is stored here. When it changes it gets a log, and its row is written again without it. Rows are short,
so a commit still costs about what it changed.
"""

import struct
from collections.abc import Callable
from typing import Any

from iceflow.codec.payload import compress, decompress
from iceflow.codec.records import decode_records, pack
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag, tag_fields
from iceflow.state.table import StateTable, TableScope
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

PREFIX = b"g"

_KEY = struct.Struct(">cQ")
_LEAST_TABLES = 8  # a commit with fewer new ones gives each a log
_ROW_TABLES, _ROW_BYTES = 32, 32 * 1024


class SmallTables:
    """Keeps these rows up to date. A table's `shared_row` is the number of the row that it is in."""

    def __init__(self, *, cheap_bytes: bool) -> None:
        self._cheap_bytes = cheap_bytes
        self._rows: dict[int, list[StateTable]] = {}
        self.outdated: dict[int, None] = {}  # the rows that a table has left since the last save
        self._last_row = 0

    def load(self, store: Store, table_for: Callable[[str, Tag, TableScope], StateTable]) -> None:
        for key, value in store.scan(PREFIX):
            _, self._last_row = _KEY.unpack(key)
            tables = self._rows[self._last_row] = []
            for name, scope, *tag, cells in decode_records(decompress(value[4:], int.from_bytes(value[:4]))):
                tables.append(table := table_for(name, Tag(*tag), TableScope(scope)))
                table.fill(cells, self._last_row)

    def remove(self, table: StateTable) -> None:
        self.outdated[table.shared_row] = None
        table.shared_row = 0

    def save(self, batch: WriteBatch, new: list[StateTable]) -> list[StateTable]:
        """Store the `new` tables, and forget those that were removed. Return the tables that need a log after all."""
        refused: list[StateTable] = []
        for number in self.outdated:
            batch.delete(_KEY.pack(PREFIX, number))
            if staying := [table for table in self._rows.pop(number) if table.shared_row]:
                refused += self._write(batch, staying)
        self.outdated.clear()
        if len(new) < _LEAST_TABLES:
            return refused + new
        for start in range(0, len(new), _ROW_TABLES):
            refused += self._write(batch, new[start : start + _ROW_TABLES])
        return refused

    def _write(self, batch: WriteBatch, tables: list[StateTable]) -> list[StateTable]:
        """Return the tables if they do not fit a row, or cannot be encoded. Their logs will say which is to blame."""
        try:
            raw = pack(list(map(_fields, tables)))
        except RecordError:
            raw = None
        if raw is None or len(raw) > _ROW_BYTES:
            for table in tables:
                table.shared_row = 0
            return tables
        self._last_row += 1
        self._rows[self._last_row] = tables
        for table in tables:
            table.shared_row = self._last_row
        batch.put(_KEY.pack(PREFIX, self._last_row), len(raw).to_bytes(4) + compress(raw, sparingly=self._cheap_bytes))
        return []


def _fields(table: StateTable) -> tuple[Any, ...]:
    assert table.tag is not None
    return table.name, int(table.scope), *tag_fields(table.tag), table.cells
