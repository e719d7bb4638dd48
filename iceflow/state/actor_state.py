"""An actor's durable state: sets, lists and dicts, each found by a name and, if wanted, a record key and a tag.

Everything but `on_disk` is held in memory. `save` adds the changes to the instance's next commit, and a new `State` on
the same store has exactly what the last committed `save` had. Use one State from one thread at a time.
"""

import gc
from collections.abc import Iterable
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from iceflow.codec.keys.groups import check_keys
from iceflow.model.errors import Malformed, RecordError, StoreError
from iceflow.model.tags import Tag
from iceflow.state.containers.state_dict import StateDict
from iceflow.state.containers.state_list import StateList
from iceflow.state.containers.state_set import StateSet
from iceflow.state.disk import DiskRows, StagedRows
from iceflow.state.log import StateLog, read_logs
from iceflow.state.sharing import SharedValues
from iceflow.state.table import StateTable, TableScope
from iceflow.store import Store
from iceflow.store.batch import WriteBatch


class _NoKey:
    def __repr__(self) -> str:
        return "<no key>"


NO_KEY: Any = _NoKey()  # None is a key like any other
_PLAIN_KEYS = (str, int, bytes)


class State:
    """What `self.state` is in an actor.

    Asking again gives the same object, which may be kept for as long as it is not dropped. A value inside it may be
    changed in place. Only IceFlow's own actors are `trusted` to fetch a value again in each callback that changes it.
    """

    def __init__(
        self, store: Store, unkeyed: str | None = None, keyed: str | None = None, *, trusted: bool = False
    ) -> None:
        self._sharing = None if trusted else SharedValues()
        self.unkeyed, self.keyed = unkeyed, keyed  # the first name that was ever used without a key, and with one
        # A table lives while it is stored, has changes, or has a cell that the actor holds.
        self._tables: WeakValueDictionary[tuple[str, Tag | None, TableScope], StateTable] = WeakValueDictionary()
        self._stored: set[StateTable] = set()
        self._changed: dict[StateTable, None] = {}
        self._last_log = 0
        self._store = store
        self._stages: dict[str, StagedRows] = {}
        collecting = gc.isenabled()
        gc.disable()  # loading makes no garbage, and looking for some would take longer than the loading
        try:
            self._load(store)
        except Malformed as error:
            raise StoreError(
                f"an actor's stored state is damaged: {error}; start the run again with new state directories"
            ) from None
        finally:
            if collecting:
                gc.enable()

    def as_set(self, name: str, *, key: Any = NO_KEY, tag: Tag | None = None) -> StateSet:
        table, key = self._place(name, key, tag)
        return table.cell(key, StateSet)

    def as_list(self, name: str, *, key: Any = NO_KEY, tag: Tag | None = None) -> StateList:
        table, key = self._place(name, key, tag)
        return table.cell(key, StateList)

    def as_dict(self, name: str, *, key: Any = NO_KEY, tag: Tag | None = None) -> StateDict:
        table, key = self._place(name, key, tag)
        return table.cell(key, StateDict)

    def by_key(self, name: str, *, tag: Tag | None = None) -> StateDict:
        """One dict from record keys to values, each entry of which is that key's state."""
        return self._table(name, tag, TableScope.ENTRY_PER_KEY).cell(None, StateDict)

    def as_rows(self, name: str, *, tag: Tag | None = None) -> StateList:
        """One list of tuples, each of which starts with a record key and is that key's state."""
        return self._table(name, tag, TableScope.ROW_PER_KEY).cell(None, StateList)

    def on_disk(self, name: str) -> DiskRows:
        """Rows of bytes that are read from the store when asked for. `drop` and `keys` do not know of them."""
        if type(name) is not str:
            raise RecordError(f"state takes a str as its name, not {name!r}")
        if name not in self._stages:
            self.unkeyed = self.unkeyed or name
            self._stages[name] = StagedRows(self._store, name)
        return self._stages[name].rows

    def drop(self, name: str, *, key: Any = NO_KEY, tag: Tag | None = None) -> None:
        """Forget what these arguments give: with no key also `by_key` and `as_rows`, with one its `by_key` entry.

        An object that was dropped keeps its contents, but is no longer state.
        """
        table, cell_key = self._place(name, key, tag)
        table.drop(cell_key)
        if key is NO_KEY and (rows := self._tables.get((name, tag, TableScope.ROW_PER_KEY))):
            rows.drop(None)
        if entries := self._tables.get((name, tag, TableScope.ENTRY_PER_KEY)):
            if key is NO_KEY:
                entries.drop(None)
            elif found := entries.find(None):
                found.pop(key, None)

    def keys(self, name: str, tag: Tag | None = None) -> list[Any]:
        """The keys that have something under this name and tag, in no set order. An empty container is nothing."""
        cells = self._table(name, tag, TableScope.CELL_PER_KEY).keys()
        entries = self._table(name, tag, TableScope.ENTRY_PER_KEY).find(None) or ()
        return [*entries, *(key for key in cells if key not in entries)]

    def tables(self) -> list[StateTable]:
        return list(self._tables.values())

    def new_keys(self) -> list[tuple[str, Iterable[Any]]]:
        """By name, at least the record keys that have been given state since the last save."""
        return [(table.name, table.new_keys()) for table in self._changed]

    def record_keys(self) -> list[Any]:
        """All that have state, under any name and tag."""
        return list(chain.from_iterable(table.record_keys() for table in self.tables()))

    def names_in_use(self) -> tuple[list[str], list[str]]:
        """The names that now hold something without a key, and those that hold something by key."""
        tables = [table for table in self.tables() if table.keys()]
        unkeyed = [table.name for table in tables if table.scope is TableScope.INSTANCE]
        on_disk = dict.fromkeys(filter(None, [self.unkeyed, *self._stages]))
        unkeyed += [name for name in on_disk if next(self.on_disk(name).scan(b""), None)]
        return unkeyed, [table.name for table in tables if table.scope is not TableScope.INSTANCE]

    def tags(self, name: str) -> list[Tag]:
        """The tags that may have something under this name."""
        return list({tag: None for found, tag, _ in list(self._tables) if found == name and tag is not None})

    def save(self, batch: WriteBatch, *, shrinking: bool = False) -> None:
        """Add what changed since the last save. Commit the batch before any other use; after an error, load anew.

        While it is `shrinking`, no log is rewritten to save space: that would be done again and again.
        """
        if self._sharing is not None:
            self._sharing.find_changes()
        for table in list(self._changed):
            if table.scope is TableScope.INSTANCE and self.unkeyed is None:
                self.unkeyed = table.name
            elif table.scope is not TableScope.INSTANCE and self.keyed is None:
                self.keyed = table.name
            try:
                table.save(batch, self._new_log, tidy=not shrinking)
            except RecordError as error:
                raise RecordError(f"state {table.name!r} cannot be stored: {error}") from None
            if table.log:
                self._stored.add(table)
            else:
                self._stored.discard(table)
        self._changed.clear()
        if self._sharing is not None:
            self._sharing.conclude()
        for stage in self._stages.values():
            stage.save(batch)

    def _place(self, name: str, key: Any, tag: Tag | None) -> tuple[StateTable, Any]:
        if key is NO_KEY:
            return self._table(name, tag, TableScope.INSTANCE), None
        if type(key) not in _PLAIN_KEYS:
            try:
                check_keys((key,))
            except RecordError as error:
                raise RecordError(f"state {name!r}: {error}") from None
        return self._table(name, tag, TableScope.CELL_PER_KEY), key

    def _table(self, name: str, tag: Tag | None, scope: TableScope) -> StateTable:
        table = self._tables.get((name, tag, scope))
        if table is None:
            if type(name) is not str or not (tag is None or isinstance(tag, Tag)):
                raise RecordError(f"state takes a str as its name and an ice.Tag as its tag, not {name!r} and {tag!r}")
            table = self._tables[name, tag, scope] = StateTable(
                name, tag, scope, self._changed.setdefault, self._sharing
            )
        return table

    def _new_log(self) -> StateLog:
        self._last_log += 1
        return StateLog(self._last_log)

    def _load(self, store: Store) -> None:
        for log, (name, tag, scope), steps in read_logs(store):
            table = self._table(name, tag and Tag(*tag), TableScope(scope))
            table.load(log, steps)
            self._stored.add(table)
            self._last_log = log.number
