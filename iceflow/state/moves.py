"""Taking the state of some keys out of one instance, and putting it into another.

It travels as rows: a header that says which table it is of, a key, and that key's value or some of its contents.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from iceflow.codec.keys.groups import split_by_key
from iceflow.codec.messages import dump, load
from iceflow.model.tags import parse_tag, tag_words
from iceflow.state.actor_state import State
from iceflow.state.containers.cells import filling
from iceflow.state.table import StateTable, TableScope

Row = tuple[bytes, Any, Any]

_KEYS_AT_ONCE = 2048
_ITEMS_IN_A_ROW = 1024  # so that a key with much state is no one large record


def take_out(state: State, shares: Sequence[int], kept: int) -> Iterator[dict[int, list[Row]]]:
    """Remove each key whose group's share is not `kept`, a few at a time, and give their rows by share.

    The keys that stay may be used between two steps.
    """
    for table in state.tables():
        if table.scope is TableScope.INSTANCE:
            continue
        header = dump([table.name, table.tag and tag_words(table.tag), int(table.scope)])
        for parts in _parts(table, shares, kept):
            yield {share: [(header, key, value) for key, value in pairs] for share, pairs in parts.items()}


def put_in(state: State, rows: list[Row]) -> None:
    for header, group in groupby(rows, itemgetter(0)):
        name, words, scope = load(header)
        tag, pairs = words and parse_tag(words), map(itemgetter(1, 2), group)
        if scope == TableScope.ENTRY_PER_KEY:
            state.by_key(name, tag=tag).update(pairs)
        elif scope == TableScope.ROW_PER_KEY:
            state.as_rows(name, tag=tag).extend(row for _, row in pairs)
        else:
            for key, items in pairs:
                if type(items) is list:
                    state.as_list(name, key=key, tag=tag).extend(items)
                else:
                    (state.as_dict if type(items) is dict else state.as_set)(name, key=key, tag=tag).update(items)


def _parts(table: StateTable, shares: Sequence[int], kept: int) -> Iterator[dict[int, list[Any]]]:
    def leaving(pairs: list[Any]) -> dict[int, list[Any]]:
        parts = split_by_key(pairs, shares, max(kept, *shares) + 1)
        return {share: part for share, part in enumerate(parts) if part and share != kept}

    whole = table.find(None)
    if table.scope is TableScope.ROW_PER_KEY:
        if whole and (parts := leaving([(row[0], row) for row in whole.peek_items()])):
            gone = {key for part in parts.values() for key, _ in part}
            whole[:] = [row for row in whole.peek_items() if row[0] not in gone]
            yield parts
        return
    keys = table.keys() if table.scope is TableScope.CELL_PER_KEY else list(dict.keys(whole or {}))
    for at in range(0, len(keys), _KEYS_AT_ONCE):
        parts = leaving([(key, None) for key in keys[at : at + _KEYS_AT_ONCE]])
        if table.scope is TableScope.ENTRY_PER_KEY:
            yield {share: whole.take([key for key, _ in part]) for share, part in parts.items()}
        else:
            yield {share: [row for key, _ in part for row in _cell(table, key)] for share, part in parts.items()}


def _cell(table: StateTable, key: Any) -> list[tuple[Any, Any]]:
    if not (cell := table.find(key)):
        return []
    table.drop(key)
    empty, _, columns = filling(cell)
    items = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    return [(key, type(empty)(items[at : at + _ITEMS_IN_A_ROW])) for at in range(0, len(items), _ITEMS_IN_A_ROW)]
