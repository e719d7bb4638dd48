"""A table: all the cells of an actor's state that have the same name, tag and scope.

The cells of a table share one log, so that a commit can write, and a restart can read, thousands of small cells at a
time. An empty cell is the same as no cell, and is not stored.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from iceflow.codec.keys.groups import check_keys
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag, tag_fields
from iceflow.state.containers import Cell, StateDict, StateList, StateSet
from iceflow.state.containers.edits import Edit, apply_edit, as_edit, items_in_edit
from iceflow.state.containers.snapshots import LARGE_BYTES
from iceflow.state.log import MIN_COMPACT_BYTES, LogHeader, StateLog
from iceflow.state.sharing import SharedValues
from iceflow.store.batch import WriteBatch

C = TypeVar("C", StateSet, StateList, StateDict)

# A log's operations on several cells at once. Their numbers are stored, and differ from those of `Edit`.
_PUT_CELLS = 16  # columns: keys, contents
_DROP_CELLS = 17  # column: keys

SMALL_ITEMS = 16  # a cell up to this size shares its edit with others when it is saved in full
_LIGHT_ENTRY_BYTES = 128  # a dict with no more for each entry is saved in full once half of its entries have changed
_CELL_FOR: dict[type, type[Cell]] = {set: StateSet, list: StateList, dict: StateDict}


class TableScope(IntEnum):
    """How a table's contents relate to record keys, and so whether a rescale can move them. The numbers are stored."""

    INSTANCE = 0  # one cell, under the key None, which belongs to the instance and cannot move
    CELL_PER_KEY = 1  # a cell for each record key
    ENTRY_PER_KEY = 2  # one dict, under the key None, whose own keys are record keys
    ROW_PER_KEY = 3  # one list, under the key None, of tuples that start with a record key
    ENTRY_PER_SUBKEY = 4  # one dict, under the key None, whose own keys are pairs that start with a record key


INSTANCE, CELL_PER_KEY, ENTRY_PER_KEY, ROW_PER_KEY, ENTRY_PER_SUBKEY = TableScope  # quicker to look up
_DICT_SCOPES = (ENTRY_PER_KEY, ENTRY_PER_SUBKEY)


class StateTable:
    """The cells of one table, by key. It collects those that change, and saves their changes to its log."""

    def __init__(
        self,
        name: str,
        tag: Tag | None,
        scope: TableScope,
        on_change: Callable[["StateTable"], None],
        sharing: SharedValues | None,
    ) -> None:
        self.name, self.tag, self.scope = name, tag, scope
        self.log: StateLog | None = None
        self.shared_row = 0  # if it is stored without a log; see `small_tables`
        self.has_large_values = False  # or has had some
        self._on_change = on_change
        self._sharing = sharing
        self._cells: dict[Any, Any] = {}  # a loaded cell stays a builtin until it is first asked for
        self._empty: WeakValueDictionary[Any, Cell] | None = None  # empty cells that the actor may still hold
        self._changed: dict[Any, Cell] = {}
        self._dropped: dict[Any, None] = {}  # the keys of the stored cells that were removed since the last save
        self._live_items = 0  # the number of items in the stored cells

    @property
    def cells(self) -> dict[Any, Any]:
        """The cells by key, as builtins or not, to be read only. After a save, none of them is empty."""
        return self._cells

    @property
    def may_be_refilled(self) -> bool:
        """Whether the actor holds a cell of it that was empty at a save."""
        return bool(self._empty)

    def cell(self, key: Any, kind: type[C]) -> C:
        """Return the cell for `key`, which is created if there is none."""
        found = self.find(key) if self._cells or self._empty else None
        if isinstance(found, kind):
            return found
        if found:
            held, wanted = (type(as_edit(cell)[0]).__name__ for cell in (found, kind()))
            raise RecordError(f"state {self.name!r} is a {held}, not a {wanted}; drop it first, or use another name")
        if found is not None:
            self.drop(key)
        cell = kind()
        cell.on_change, cell.table_key = self._note_change, key
        self._note_change(key, cell)
        return cell

    def find(self, key: Any) -> Any:
        """Return the cell for `key`, or None."""
        cell = self._cells.get(key)
        if cell is None:
            return self._empty.get(key) if self._empty else None
        if kind := _CELL_FOR.get(type(cell)):
            cell = self._cells[key] = kind(cell)  # type: ignore[call-arg]
            cell.on_change, cell.table_key = self._note_change, key
            cell.mark_saved()
        return cell

    def keys(self) -> list[Any]:
        return [key for key, cell in self._cells.items() if cell]

    def new_keys(self) -> Iterable[Any]:
        """Return the record keys that have been given state since the last save, and perhaps some others."""
        if self.scope is CELL_PER_KEY:
            return [key for key, cell in self._changed.items() if cell and not cell.saved_length]
        if self.scope is INSTANCE or not (cell := self._changed.get(None)):
            return ()
        if isinstance(cell, StateDict):
            return self._record_keys_in(cell.new_keys())
        return [row[0] for row in cell.values_in(cell.unsaved_slots())]

    def record_keys(self) -> Iterable[Any]:
        if self.scope is CELL_PER_KEY:
            return self.keys()
        if self.scope is INSTANCE or not (cell := self.find(None)):
            return ()
        if isinstance(cell, StateDict):
            return self._record_keys_in(dict.keys(cell))
        return [row[0] for row in cell.peek_items()]

    def drop(self, key: Any) -> None:
        cell = self._cells.pop(key, None)
        if cell is None and self._empty:
            cell = self._empty.pop(key, None)
        if cell is None:
            return
        self._changed.pop(key, None)
        self._note_removed(key, cell.saved_length if isinstance(cell, Cell) else len(cell))
        if isinstance(cell, Cell):
            cell.clean, cell.rewrite, cell.dropped = False, True, True
            if self._sharing is not None:
                self._sharing.note_dropped(self.name, cell)

    def compare_large_values(self) -> None:
        """Do that part of the next `save` whose time depends on the size of the values, and not of their changes."""
        for cell in self._changed.values():
            if isinstance(cell, StateDict):
                cell.patches()

    def save(self, batch: WriteBatch, new_log: Callable[[], StateLog], *, may_compact: bool) -> bool:
        """Add the changes since the last save to `batch`, by appending to the log or by replacing it.

        A small table of a tag that is not stored yet is left unwritten, and then this returns False.
        """
        if not self._cells:  # all have been dropped
            self._dropped = {}
            self.replace_log(batch, new_log)
            return True
        changed, self._changed = self._changed, {}
        any_rewritten = False
        for key, cell in changed.items():
            if length := len(cell):
                self._live_items += length - cell.saved_length
                any_rewritten |= cell.rewrite
            else:
                self._retire_empty(key, cell)
        if self.scope in _DICT_SCOPES and isinstance(entries := changed.get(None), StateDict):
            if self.scope is ENTRY_PER_KEY:
                check_keys(entries if entries.rewrite else entries.assigned)
            elif self._sharing and entries:
                _check_pairs(list(entries.new_keys()))
            entries.has_record_keys = True
        log = self.log
        bytes_before, items_before = (log.size_bytes, log.items) if log else (0, 0)
        # If the only cell is written in full, nothing in the old log would be live.
        superseded = len(self._cells) == 1 and (any_rewritten or self._is_mostly_replaced(changed))
        is_left = not (log or self.shared_row) and self.tag is not None and 0 < self._live_items <= SMALL_ITEMS
        if log and self._cells and not superseded:
            written = self._write_changes(batch, log, changed)
            if written and may_compact and log.needs_compaction(self._live_items):
                self.replace_log(batch, new_log)
                assert self.log is not None
                self.log.learn_from(log)
        elif not is_left:
            self.replace_log(batch, new_log)
        self._dropped = {}
        if self.log is not log:
            log, bytes_before, items_before = self.log, 0, 0
        # Unless the values are large on average, writing them whole costs little more than their number.
        are_large = log is not None and log.size_bytes - bytes_before > 2 * LARGE_BYTES * (log.items - items_before)
        if isinstance(only := changed.get(None), StateDict):
            is_light = log is not None and len(only) > max(SMALL_ITEMS, log.size_bytes // _LIGHT_ENTRY_BYTES)
            only.most_assigned = len(only) // 2 if is_light else StateDict.most_assigned
        sharing = self._sharing
        for cell in changed.values():
            if are_large and isinstance(cell, StateDict):
                cell.look_for_large_values()
                self.has_large_values = True
            slots = cell.unsaved_slots() if sharing else None
            cell.mark_saved()
            if sharing and cell.holds_mutables:
                sharing.note_saved(self.name, cell, slots)
        return not is_left

    def fill(self, cells: dict[Any, Any], shared_row: int = 0) -> None:
        """Give a new table its cells as builtins. They count as stored, so the caller must see to that."""
        self.shared_row, self._cells, self._live_items = shared_row, cells, sum(map(len, cells.values()))

    def load(self, log: StateLog, edits: Iterable[list[Any]]) -> None:
        cells, has_patches = self._cells, False
        for operation, cell_key, *columns in edits:
            if operation == _PUT_CELLS:
                keys, contents = columns
                cells.update(zip(keys, contents, strict=True))
                log.items += sum(map(len, contents))
                continue
            log.items += items_in_edit(operation, columns)
            has_patches |= operation == Edit.PATCH
            if operation == _DROP_CELLS:
                for key in columns[0]:
                    del cells[key]
            else:
                apply_edit(cells[cell_key], Edit(operation), columns)
        self.log, self._live_items = log, sum(map(len, cells.values()))
        log.count_amended(self._live_items, has_patches=has_patches)
        log.estimate_live_bytes(self._live_items)

    def _record_keys_in(self, keys: Iterable[Any]) -> Iterable[Any]:
        return keys if self.scope is ENTRY_PER_KEY else [key for key, _ in keys]

    def _note_change(self, key: Any, cell: Cell) -> None:
        self._cells[key] = self._changed[key] = cell
        if self._empty:
            self._empty.pop(key, None)
        if not cell.saved_length:
            cell.rewrite = True
        self._on_change(self)

    def _note_removed(self, key: Any, saved_items: int) -> None:
        if saved_items:
            self._live_items -= saved_items
            self._dropped[key] = None
            self._on_change(self)

    def _retire_empty(self, key: Any, cell: Cell) -> None:
        """Stop storing a cell that has become empty. If the actor still holds it and refills it, it comes back."""
        del self._cells[key]
        self._note_removed(key, cell.saved_length)
        if self._empty is None:
            self._empty = WeakValueDictionary()
        self._empty[key] = cell

    def _is_mostly_replaced(self, changed: dict[Any, Cell]) -> bool:
        """Whether the changes to the only cell leave little of the log alive.

        In a long log, all entries must have been set: appending them would only bring on a compaction. A short log is
        never compacted, so it goes when most of many entries have been removed.
        """
        if self.log is None:
            return False
        if self.log.size_bytes < MIN_COMPACT_BYTES:
            return any(len(cell) + SMALL_ITEMS < cell.saved_length // 2 for cell in changed.values())
        return any(
            isinstance(cell, StateDict) and cell and len(cell.assigned) == len(cell) and not cell.large_values
            for cell in changed.values()
        )

    def _write_changes(self, batch: WriteBatch, log: StateLog, changed: dict[Any, Cell]) -> bool:
        """Append the changes to the log, and return whether there were any."""
        before = batch.size_bytes
        if self._dropped:
            log.write(batch, _DROP_CELLS, None, [list(self._dropped)])
        whole, has_patches = [], False
        for key, cell in changed.items():
            if not cell:
                continue
            edits = None if cell.rewrite else cell.unsaved_edits()
            if edits is None:
                whole.append((key, cell))
                continue
            for edit, columns in edits:
                log.write(batch, int(edit), key, columns)
                log.items += items_in_edit(edit, columns)
                has_patches |= edit is Edit.PATCH
        if whole:
            _write_cells(batch, log, whole)
        log.count_amended(self._live_items, has_patches=has_patches)
        log.end(batch, self._live_items)
        return batch.size_bytes > before

    def replace_log(self, batch: WriteBatch, new_log: Callable[[], StateLog]) -> None:
        if self.log:
            self.log.delete(batch)
        self.log = new_log() if self._cells else None
        if self.log:
            self.log.begin(LogHeader(self.name, tag_fields(self.tag) if self.tag else None, int(self.scope)))
            _write_cells(batch, self.log, self._cells.items())
            self.log.end(batch, self.log.items)


def _check_pairs(keys: list[Any]) -> None:
    if not all(type(key) is tuple and len(key) == 2 for key in keys):
        raise RecordError("each key of a by_subkey dict is a pair (record key, subkey)")
    check_keys(keys)


def _write_cells(batch: WriteBatch, log: StateLog, cells: Iterable[tuple[Any, Any]]) -> None:
    """Write cells in full. Small ones share an edit. A large one is put empty, and further edits fill it."""
    keys, contents = [], []
    for key, cell in cells:
        log.items += len(cell)
        large_values = cell.large_values if isinstance(cell, StateDict) else None
        if large_values is not None:
            large_values.catch_up(cell)
        if len(cell) <= SMALL_ITEMS and not large_values:
            keys.append(key)
            contents.append(cell)
        else:
            empty, edit, columns = as_edit(cell)
            log.write(batch, _PUT_CELLS, None, [[key], [empty]])
            log.write(batch, int(edit), key, columns, are_large=bool(large_values))
    log.write(batch, _PUT_CELLS, None, [keys, contents])
