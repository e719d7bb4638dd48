"""Copying the state of one key out of an actor's state, in a way that the original does not notice."""

from collections.abc import Collection, Iterator
from typing import Any

from iceflow.codec.copying import detached
from iceflow.state.actor_state import ENGINES_PREFIX, State
from iceflow.state.containers import StateList
from iceflow.state.moves import OWN_CELLS
from iceflow.state.table import CELL_PER_KEY, ENTRY_PER_KEY, ENTRY_PER_SUBKEY, INSTANCE, StateTable
from iceflow.store import MemoryStore


def key_collections(state: State) -> Iterator[Collection[Any]]:
    """Yield the record keys that have state, in several collections that may overlap."""
    for table in _keyed_tables(state):
        if _has_cell_per_record_key(table):
            yield table.cells.keys()
            continue
        for cell in table.cells.values():
            if table.scope is ENTRY_PER_SUBKEY:
                yield {key for key, _ in dict.keys(cell)}
            else:
                yield dict.keys(cell) if isinstance(cell, dict) else {row[0] for row in _items(cell)}


def parts_of(state: State, key: Any) -> Iterator[tuple[StateTable, Any, Any]]:
    """Yield each table that has state of a key, the key of the cell, and a builtin with what the cell has of it.

    The values in that builtin are still the state's own, so they must not be changed.
    """
    for table in _keyed_tables(state):
        if _has_cell_per_record_key(table):
            if cell := table.cells.get(key):
                yield table, key, _as_builtin(cell)
            continue
        for cell_key, cell in table.cells.items():
            part: Any
            if table.scope is ENTRY_PER_SUBKEY:
                part = {pair: value for pair, value in dict.items(cell) if pair[0] == key}
            elif isinstance(cell, dict):
                part = {key: dict.get(cell, key)} if key in cell else {}
            else:
                part = [row for row in _items(cell) if row[0] == key]
            if part:
                yield table, cell_key, part


def excerpt_of(parts: list[tuple[StateTable, Any, Any]]) -> State:
    """Return a new state that holds a copy of what `parts_of` has given."""
    excerpt = State(MemoryStore(), trusted=True)
    for table, cell_key, part in parts:
        name, tag, copy = table.name, table.tag, detached(part)
        if table.scope is ENTRY_PER_KEY:
            excerpt.by_key(name, tag=tag).update(copy)
        elif table.scope is ENTRY_PER_SUBKEY:
            excerpt.by_subkey(name, tag=tag).update(copy)
        elif table.scope is not CELL_PER_KEY:
            excerpt.as_rows(name, tag=tag).extend(copy)
        elif isinstance(copy, list):
            excerpt.as_list(name, key=cell_key, tag=tag).extend(copy)
        else:
            (excerpt.as_dict if isinstance(copy, dict) else excerpt.as_set)(name, key=cell_key, tag=tag).update(copy)
    return excerpt


def _keyed_tables(state: State) -> list[StateTable]:
    """Leave out the engine's own tables, such as those of timers."""
    return [
        table
        for table in state.tables()
        if table.scope is not INSTANCE
        and (table.name.startswith(OWN_CELLS) or not table.name.startswith(ENGINES_PREFIX))
    ]


def _has_cell_per_record_key(table: StateTable) -> bool:
    """In `OWN_CELLS` it is the contents of each cell that are by record key: a dict's keys, or the start of a row."""
    return table.scope is CELL_PER_KEY and not table.name.startswith(OWN_CELLS)


def _items(cell: Any) -> Iterator[Any]:
    return cell.peek_items() if isinstance(cell, StateList) else iter(cell)


def _as_builtin(cell: Any) -> Any:
    if isinstance(cell, dict):
        return dict(dict.items(cell))
    return set(cell) if isinstance(cell, set) else list(_items(cell))
