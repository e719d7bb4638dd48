"""Moving the state of some keys from one instance to another, in a rescale.

The state travels as ordinary records, each of which is a `Row`. An owner is given as an index, which is its
instance's number less one.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from iceflow.codec.keys.groups import split_by_key
from iceflow.codec.messages import decode, encode
from iceflow.model.tags import parse_tag, tag_words
from iceflow.state.actor_state import State
from iceflow.state.containers.edits import as_edit
from iceflow.state.table import StateTable, TableScope

# `(table, key, value)`: an encoded `_TableId`, a record key, and that key's entry, row or a part of its cell.
# It is a plain tuple, since a named one would be encoded with its class.
Row = tuple[bytes, Any, Any]

OWN_CELLS = "iceflow.own."  # begins the name of cells whose keys are no record keys; their actor moves their contents

_KEYS_AT_ONCE = 2048
_ITEMS_PER_ROW = 1024  # a larger cell is cut into several rows, so that no record grows with the state


class _TableId(msgspec.Struct, array_like=True):
    """Which table a moved row belongs to."""

    name: str
    tag: list[bytes] | None  # see `tag_words`
    scope: TableScope


def take_out(state: State, owners: Sequence[int], own_index: int) -> Iterator[dict[int, list[Row]]]:
    """Remove the keys that leave this instance, a few at a time, and yield their rows by their new owner.

    `owners[group]` is the new owner of each key group. The keys that stay may be used between two yields.
    """
    for table in state.tables():
        if table.scope is TableScope.INSTANCE or table.name.startswith(OWN_CELLS):
            continue
        table_id = encode(_TableId(table.name, tag_words(table.tag) if table.tag else None, table.scope))
        for parts in _take_from_table(table, owners, own_index):
            yield {owner: [(table_id, key, value) for key, value in pairs] for owner, pairs in parts.items()}


def put_in(state: State, rows: list[Row]) -> None:
    """Add rows that another instance has taken out to this instance's state."""
    for table_id, group in groupby(rows, itemgetter(0)):
        table = decode(table_id, _TableId)
        name, tag = table.name, parse_tag(table.tag) if table.tag else None
        pairs = map(itemgetter(1, 2), group)
        if table.scope is TableScope.ENTRY_PER_KEY:
            state.by_key(name, tag=tag).update(pairs)
        elif table.scope is TableScope.ENTRY_PER_SUBKEY:
            state.by_subkey(name, tag=tag).update(((key, subkey), value) for key, (subkey, value) in pairs)
        elif table.scope is TableScope.ROW_PER_KEY:
            state.as_rows(name, tag=tag).extend(row for _, row in pairs)
        else:
            for key, items in pairs:
                if type(items) is list:
                    state.as_list(name, key=key, tag=tag).extend(items)
                else:
                    (state.as_dict if type(items) is dict else state.as_set)(name, key=key, tag=tag).update(items)


def _take_from_table(table: StateTable, owners: Sequence[int], own_index: int) -> Iterator[dict[int, list[Any]]]:
    """Remove the keys that leave one table, a few at a time, and yield `(key, value)` pairs by new owner."""

    def leaving(pairs: list[Any]) -> dict[int, list[Any]]:
        parts = split_by_key(pairs, owners, max(own_index, *owners) + 1)
        return {owner: part for owner, part in enumerate(parts) if part and owner != own_index}

    only_cell = table.find(None)
    if table.scope is TableScope.ROW_PER_KEY:
        if only_cell and (parts := leaving([(row[0], row) for row in only_cell.peek_items()])):
            gone = {key for part in parts.values() for key, _ in part}
            only_cell[:] = [row for row in only_cell.peek_items() if row[0] not in gone]
            yield parts
        return
    keys = table.keys() if table.scope is TableScope.CELL_PER_KEY else list(dict.keys(only_cell or {}))
    for at in range(0, len(keys), _KEYS_AT_ONCE):
        some = keys[at : at + _KEYS_AT_ONCE]
        if table.scope is TableScope.ENTRY_PER_SUBKEY:
            taken = {owner: only_cell.take(part) for owner, part in leaving(some).items()}
            yield {owner: [(key, (subkey, value)) for (key, subkey), value in part] for owner, part in taken.items()}
            continue
        parts = leaving([(key, None) for key in some])
        if table.scope is TableScope.ENTRY_PER_KEY:
            yield {owner: only_cell.take([key for key, _ in part]) for owner, part in parts.items()}
        else:
            yield {owner: [row for key, _ in part for row in _take_cell(table, key)] for owner, part in parts.items()}


def _take_cell(table: StateTable, key: Any) -> list[tuple[Any, Any]]:
    """Drop a key's cell, and return its contents as pairs of the key and a builtin container of bounded length."""
    if not (cell := table.find(key)):
        return []
    table.drop(key)
    empty, _, columns = as_edit(cell)
    items = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    return [(key, type(empty)(items[at : at + _ITEMS_PER_ROW])) for at in range(0, len(items), _ITEMS_PER_ROW)]
