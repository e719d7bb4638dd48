"""A table: the cells that share a name and a tag, by key, with one log for them all.

One log for many cells lets a commit write, and a restart read, thousands of small cells at a time. An empty cell is
the same as none, and is not stored.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from iceflow.codec.keys.groups import check_keys
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag
from iceflow.state.containers.cells import Cell, Edit, apply_edit, filling
from iceflow.state.containers.state_dict import StateDict
from iceflow.state.containers.state_list import StateList
from iceflow.state.containers.state_set import StateSet
from iceflow.state.log import StateLog
from iceflow.state.sharing import SharedValues
from iceflow.store.batch import WriteBatch

C = TypeVar("C", StateSet, StateList, StateDict)

_PUT, _DROP = 16, 17  # steps for many cells, beside the Edits of one: (keys, contents) and (keys)
_SMALL_ITEMS = 16  # a cell up to this size shares its step with others when it is saved in full
_CELL_FOR: dict[type, type[Cell]] = {set: StateSet, list: StateList, dict: StateDict}


class TableScope(IntEnum):
    """Whose the state is, which decides whether it can follow its key to another instance. The numbers are stored."""

    INSTANCE = 0  # one cell, under the key None
    CELL_PER_KEY = 1
    ENTRY_PER_KEY = 2  # one dict, under the key None, whose own keys are record keys
    ROW_PER_KEY = 3  # one list, under the key None, of tuples that start with a record key


class StateTable:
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
        self._on_change = on_change
        self._sharing = sharing
        self._cells: dict[Any, Any] = {}  # builtins as they were loaded, until they are first asked for
        self._empty: WeakValueDictionary[Any, Cell] | None = None  # cells that the actor may still hold
        self._changed: dict[Any, Cell] = {}
        self._dropped: dict[Any, None] = {}  # of the stored cells
        self._live_items = 0  # in the stored cells

    def cell(self, key: Any, kind: type[C]) -> C:
        found = self.find(key)
        if isinstance(found, kind):
            return found
        if found:
            held, wanted = (type(filling(cell)[0]).__name__ for cell in (found, kind()))
            raise RecordError(f"state {self.name!r} is a {held}, not a {wanted}; drop it first, or use another name")
        if found is not None:
            self.drop(key)
        cell = kind()
        cell._owner, cell._key = self._note_change, key
        self._note_change(key, cell)
        return cell

    def find(self, key: Any) -> Any:
        cell = self._cells.get(key)
        if cell is None:
            return self._empty.get(key) if self._empty else None
        if kind := _CELL_FOR.get(type(cell)):
            cell = self._cells[key] = kind(cell)  # type: ignore[call-arg]
            cell._owner, cell._key = self._note_change, key
            cell._saved()
        return cell

    def keys(self) -> list[Any]:
        return [key for key, cell in self._cells.items() if cell]

    def new_keys(self) -> Iterable[Any]:
        """At least the record keys that have been given state since the last save."""
        if self.scope is TableScope.CELL_PER_KEY:
            return [key for key, cell in self._changed.items() if cell and not cell._saved_items]
        if self.scope is TableScope.INSTANCE or not (cell := self._changed.get(None)):
            return ()
        if isinstance(cell, StateDict):
            return cell._new_keys()
        return [row[0] for row in cell._values_in(cell._unsaved_slots())]

    def record_keys(self) -> Iterable[Any]:
        if self.scope is TableScope.CELL_PER_KEY:
            return self.keys()
        if self.scope is TableScope.INSTANCE or not (cell := self.find(None)):
            return ()
        return dict.keys(cell) if isinstance(cell, StateDict) else [row[0] for row in cell.peek_items()]

    def drop(self, key: Any) -> None:
        cell = self._cells.pop(key, None)
        if cell is None and self._empty:
            cell = self._empty.pop(key, None)
        if cell is None:
            return
        self._changed.pop(key, None)
        if isinstance(cell, Cell):
            cell._clean, cell._whole, cell._dropped = False, True, True
            if self._sharing is not None:
                self._sharing.note_dropped(self.name, cell)
            self._forget(key, cell._saved_items)
        else:
            self._forget(key, len(cell))

    def save(self, batch: WriteBatch, new_log: Callable[[], StateLog], *, tidy: bool) -> None:
        changed, self._changed = self._changed, {}
        for key, cell in changed.items():
            if cell:
                self._live_items += len(cell) - cell._saved_items
            else:
                self._set_aside(key, cell)
        if self.scope is TableScope.ENTRY_PER_KEY and isinstance(entries := changed.get(None), StateDict):
            check_keys(entries if entries._whole else entries._assigned)
        log = self.log
        # A lone cell that is saved in full leaves nothing alive in the log.
        superseded = len(self._cells) == 1 and any(cell._whole for cell in changed.values() if cell)
        if log and self._cells and not superseded:
            written = self._write_changes(batch, log, changed)
            if written and tidy and log.is_wasteful(self._live_items):
                self._replace_log(batch, new_log)
                assert self.log is not None
                self.log.learn_from(log)
        else:
            self._replace_log(batch, new_log)
        self._dropped = {}
        if self._sharing is None:
            for cell in changed.values():
                cell._saved()
            return
        for cell in changed.values():
            slots = cell._unsaved_slots()
            cell._saved()
            if cell._watched:
                self._sharing.note(self.name, cell, slots)

    def load(self, log: StateLog, steps: Iterable[list[Any]]) -> None:
        cells = self._cells
        for what, key, *columns in steps:
            if what == _PUT:
                cells.update(zip(*columns, strict=True))
                log.items += sum(map(len, columns[1]))
                continue
            log.items += len(columns[0])
            if what == _DROP:
                for dropped in columns[0]:
                    del cells[dropped]
            else:
                apply_edit(cells[key], Edit(what), columns)
        self.log, self._live_items = log, sum(map(len, cells.values()))
        log.assume_live(self._live_items)

    def _note_change(self, key: Any, cell: Cell) -> None:
        self._cells[key] = self._changed[key] = cell
        if self._empty:
            self._empty.pop(key, None)
        if not cell._saved_items:
            cell._whole = True
        self._on_change(self)

    def _forget(self, key: Any, saved_items: int) -> None:
        if saved_items:
            self._live_items -= saved_items
            self._dropped[key] = None
            self._on_change(self)

    def _set_aside(self, key: Any, cell: Cell) -> None:
        del self._cells[key]
        self._forget(key, cell._saved_items)
        if self._empty is None:
            self._empty = WeakValueDictionary()
        self._empty[key] = cell

    def _write_changes(self, batch: WriteBatch, log: StateLog, changed: dict[Any, Cell]) -> bool:
        before = batch.size_bytes
        log.write(batch, _DROP, None, [list(self._dropped)])
        whole = []
        for key, cell in changed.items():
            if not cell:
                continue
            edits = None if cell._whole else cell._edits()
            if edits is None:
                whole.append((key, cell))
                continue
            for edit, columns in edits:
                log.write(batch, int(edit), key, columns)
                log.items += len(columns[0])
        _write_cells(batch, log, whole)
        log.end(batch, self._live_items)
        return batch.size_bytes > before

    def _replace_log(self, batch: WriteBatch, new_log: Callable[[], StateLog]) -> None:
        if self.log:
            self.log.delete(batch)
        self.log = new_log() if self._cells else None
        if self.log:
            tag = self.tag and (self.tag.epoch, self.tag.loops, self.tag.dimensions)
            self.log.begin([self.name, tag, int(self.scope)])
            _write_cells(batch, self.log, self._cells.items())
            self.log.end(batch, self.log.items)


def _write_cells(batch: WriteBatch, log: StateLog, cells: Iterable[tuple[Any, Any]]) -> None:
    keys, contents = [], []
    for key, cell in cells:
        log.items += len(cell)
        if len(cell) <= _SMALL_ITEMS:
            keys.append(key)
            contents.append(cell)
        else:
            empty, edit, columns = filling(cell)
            log.write(batch, _PUT, None, [[key], [empty]])
            log.write(batch, int(edit), key, columns)
    log.write(batch, _PUT, None, [keys, contents])
