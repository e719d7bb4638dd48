"""`State`: an actor's durable sets, lists and dicts, each found by a name and optionally a record key and a tag.

Everything except `on_disk` is held in memory. `save` adds the changes to the instance's next commit, and a new `State`
on the same store holds exactly what the last committed `save` held. Use a `State` from one thread at a time.
"""

import gc
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from iceflow.codec.keys.groups import check_keys
from iceflow.model.errors import Malformed, RecordError, StoreError
from iceflow.model.tags import Tag
from iceflow.state.containers import StateDict, StateList, StateSet
from iceflow.state.disk import DiskRows, StagedRows
from iceflow.state.log import StateLog, read_logs
from iceflow.state.sharing import SharedValues
from iceflow.state.small_tables import SmallTables
from iceflow.state.table import (
    CELL_PER_KEY,
    ENTRY_PER_KEY,
    ENTRY_PER_SUBKEY,
    INSTANCE,
    ROW_PER_KEY,
    SMALL_ITEMS,
    StateTable,
    TableScope,
)
from iceflow.store import Store
from iceflow.store.batch import WriteBatch


class _NoKey:
    """The default of `key`. None cannot be the default, because None is a valid key."""

    def __repr__(self) -> str:
        return "<no key>"


NO_KEY: Any = _NoKey()
_SCOPES = tuple(TableScope)
_DRAFT_SCOPES: dict[type, TableScope] = {dict: ENTRY_PER_KEY, list: ROW_PER_KEY}
_PLAIN_KEYS = (str, int, bytes)
ENGINES_PREFIX = "iceflow."  # of the engine's own state, which it never changes in place and moves by itself


class State:
    """The durable state of one instance of an actor, which the actor finds in `self.state`.

    Asking twice with the same arguments returns the same container, and you may keep it until you drop it. You may also
    change the values inside a container in place.
    """

    def __init__(
        self,
        store: Store,
        unkeyed_name: str | None = None,
        keyed_name: str | None = None,
        *,
        trusted: bool = False,
        cheap_bytes: bool = False,
    ) -> None:
        """Load the state from `store`.

        The two names are those of the first state that the actor ever kept without a record key, and with one. They
        decide whether it can be rescaled. A `trusted` actor fetches a value again in each callback that changes it, so
        its state is not watched for shared values. Only IceFlow's own actors are trusted. For `cheap_bytes`, see
        `StateLog`.
        """
        self._sharing = None if trusted else SharedValues()
        self.first_unkeyed_name, self.first_keyed_name = unkeyed_name, keyed_name
        # The tables that are stored or have changes, by their name and tag, and then by their scope.
        self._tables: dict[tuple[str, Tag | None], dict[TableScope, StateTable]] = {}
        # Any other table lives only while the actor holds one of its empty cells.
        self._idle: WeakValueDictionary[tuple[str, Tag | None, TableScope], StateTable] = WeakValueDictionary()
        self._idle_names: set[str] = set()  # theirs, and perhaps others; it saves most of the slow look-ups
        self._drafts: dict[tuple[str, Tag | None], Any] = {}  # see `draft`
        self._small = SmallTables(cheap_bytes=cheap_bytes)
        self._changed: dict[StateTable, None] = {}
        self._on_change = self._changed.setdefault
        self._last_log = 0
        self._cheap_bytes = cheap_bytes
        self._store = store
        self._staged: dict[str, StagedRows] = {}
        collecting = gc.isenabled()
        gc.disable()  # loading makes no garbage, and the collector's passes would take longer than the loading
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
        scope, key = _scope_and_cell_key(name, key)
        return self._table(name, tag, scope).cell(key, StateSet)

    def as_list(self, name: str, *, key: Any = NO_KEY, tag: Tag | None = None) -> StateList:
        scope, key = _scope_and_cell_key(name, key)
        return self._table(name, tag, scope).cell(key, StateList)

    def as_dict(self, name: str, *, key: Any = NO_KEY, tag: Tag | None = None) -> StateDict:
        scope, key = _scope_and_cell_key(name, key)
        return self._table(name, tag, scope).cell(key, StateDict)

    def by_key(self, name: str, *, tag: Tag | None = None) -> StateDict:
        """Return a dict from record keys to values. Each entry is its key's state, and follows the key in a rescale."""
        return self._table(name, tag, ENTRY_PER_KEY).cell(None, StateDict)

    def by_subkey(self, name: str, *, tag: Tag | None = None) -> StateDict:
        """Return a dict whose keys are pairs `(record key, subkey)`. Each entry follows its record key in a rescale.

        It is like Flink's `MapState`, and far lighter than one `as_dict` for each key, but cannot list a key's entries.
        """
        return self._table(name, tag, ENTRY_PER_SUBKEY).cell(None, StateDict)

    def as_rows(self, name: str, *, tag: Tag | None = None) -> StateList:
        """Return a list of tuples that each start with a record key. A tuple follows its key in a rescale."""
        return self._table(name, tag, ROW_PER_KEY).cell(None, StateList)

    def draft(self, name: str, tag: Tag, kind: type[dict[Any, Any] | list[Any]]) -> Any:
        """Return `by_key` if `kind` is dict, or `as_rows` if it is list, for use in the running callback only.

        One that is new since the last save is a builtin, so a tag that ends within its turn never needs a table. This
        is for IceFlow's own actors, whose keys have been checked.
        """
        if (draft := self._drafts.get(place := (name, tag))) is None:
            scope = _DRAFT_SCOPES[kind]
            is_idle = name in self._idle_names and (name, tag, scope) in self._idle
            if place in self._tables or is_idle or self._sharing is not None:
                return self.by_key(name, tag=tag) if kind is dict else self.as_rows(name, tag=tag)
            draft = self._drafts[place] = kind()
            self.first_keyed_name = self.first_keyed_name or name
        return draft

    def take(self, name: str, tag: Tag) -> list[Any]:
        """Drop what `draft` would return, and return its pairs or its rows."""
        if (cell := self._drafts.pop((name, tag), None)) is None:
            for table in list(self._tables_of(name, tag).values()):
                cell = table.cells.get(None) or cell
                if table.shared_row and type(cell) in _DRAFT_SCOPES:  # nobody has asked for it since it was stored
                    self._small.remove(table)
                    self._forget(table)
                else:
                    table.drop(None)
        if isinstance(cell, dict):
            return list(dict.items(cell))
        return list(cell.peek_items()) if isinstance(cell, StateList) else cell or []

    def on_disk(self, name: str) -> DiskRows:
        """Return rows of bytes that stay in the store and are read on demand. `drop` and `keys` do not see them."""
        if type(name) is not str:
            raise RecordError(f"state takes a str as its name, not {name!r}")
        if name not in self._staged:
            if not name.startswith(ENGINES_PREFIX):
                self.first_unkeyed_name = self.first_unkeyed_name or name
            self._staged[name] = StagedRows(self._store, name)
        return self._staged[name].rows

    def drop(self, name: str, *, key: Any = NO_KEY, tag: Tag | None = None) -> None:
        """Remove the container with this name, key and tag.

        Without a key, this also removes the `by_key` and `by_subkey` dicts and the `as_rows` list of that name and tag.
        With a key, it also removes that key's entry from the `by_key` dict. A dropped container keeps its contents, but
        is no longer saved.
        """
        scope, cell_key = _scope_and_cell_key(name, key)
        tables = self._tables_of(name, tag)
        for table in list(tables.values()):
            if table.scope is scope:
                table.drop(cell_key)
            elif key is NO_KEY and table.scope is not CELL_PER_KEY:
                table.drop(None)
            elif table.scope is ENTRY_PER_KEY and (found := table.find(None)):
                found.pop(key, None)

    def keys(self, name: str, tag: Tag | None = None) -> list[Any]:
        """Return the record keys that have state under this name and tag, in any order. Empty state is left out."""
        tables = self._tables_of(name, tag)
        cells = tables[CELL_PER_KEY].keys() if CELL_PER_KEY in tables else ()
        entries = (tables[ENTRY_PER_KEY].find(None) if ENTRY_PER_KEY in tables else None) or ()
        return [*entries, *(key for key in cells if key not in entries)]

    def tables(self) -> list[StateTable]:
        for name, tag in list(self._drafts):
            self._adopt_draft(name, tag)
        return [*chain.from_iterable(map(dict.values, self._tables.values())), *self._idle.values()]

    def new_keys(self) -> list[tuple[str, Iterable[Any]]]:
        """Return, by name, the record keys that have been given state since the last save, and perhaps some others."""
        return [(table.name, table.new_keys()) for table in self._changed]

    def record_keys(self) -> list[Any]:
        """Return the record keys that have state under any name and tag."""
        return list(chain.from_iterable(table.record_keys() for table in self.tables()))

    def names_in_use(self) -> tuple[list[str], list[str]]:
        """Return the names that hold state without a record key, and the names that hold state by key."""
        tables = [table for table in self.tables() if table.keys()]
        unkeyed = [table.name for table in tables if _cannot_move(table)]
        names = [self.first_unkeyed_name, *self._staged]
        on_disk = dict.fromkeys(name for name in names if name and not name.startswith(ENGINES_PREFIX))
        unkeyed += [name for name in on_disk if next(self.on_disk(name).scan(b""), None)]
        return unkeyed, [table.name for table in tables if table.scope is not INSTANCE]

    def tags(self, name: str) -> list[Tag]:
        """Return the tags that have state under this name, and perhaps some whose state is empty."""
        return list({table.tag: None for table in self.tables() if table.name == name and table.tag is not None})

    def save(self, batch: WriteBatch, *, shrinking: bool = False, clock: Callable[[], float] = float) -> float:
        """Add the changes since the last save to `batch`.

        Commit the batch before using the state again. After an error, load a new `State`. Pass `shrinking` while a
        rescale is moving keys out, so that the logs are not compacted over and over.

        Return the seconds on `clock` that went into comparing large values, which any commit of theirs would take.
        """
        if self._sharing is not None:
            self._sharing.find_changes()
        unwritten, table, seconds = self._tables_for_drafts() if self._drafts else [], None, 0.0
        try:
            for table in list(self._changed):
                if table.scope is INSTANCE:
                    if self.first_unkeyed_name is None and _cannot_move(table):
                        self.first_unkeyed_name = table.name
                elif self.first_keyed_name is None:
                    self.first_keyed_name = table.name
                if table.has_large_values:
                    started = clock()
                    table.compare_large_values()
                    seconds += clock() - started
                is_stored = table.log or table.shared_row
                if (is_stored or table.cells) and not table.save(batch, self._new_log, may_compact=not shrinking):
                    unwritten.append(table)
                if table.shared_row:
                    self._small.remove(table)
                if not (is_stored and table.cells):
                    self._file(table)
            for table in self._small.save(batch, unwritten) if unwritten or self._small.outdated else ():
                table.replace_log(batch, self._new_log)
        except RecordError as error:
            assert table is not None
            raise RecordError(f"state {table.name!r} cannot be stored: {error}") from None
        self._changed.clear()
        if len(self._idle_names) > len(self._idle):
            self._idle_names = {name for name, _, _ in self._idle}
        if self._sharing is not None:
            self._sharing.finish_commit()
        for stage in self._staged.values():
            stage.save(batch)
        return seconds

    def _table(self, name: str, tag: Tag | None, scope: TableScope) -> StateTable:
        if self._drafts:
            self._adopt_draft(name, tag)
        tables = self._tables.setdefault((name, tag), {})
        if (table := tables.get(scope)) is None:
            _check_name_and_tag(name, tag)
            if name not in self._idle_names or (table := self._idle.pop((name, tag, scope), None)) is None:
                sharing = None if name.startswith(ENGINES_PREFIX) else self._sharing
                table = StateTable(name, tag, scope, self._on_change, sharing)
            tables[scope] = table
            self._changed[table] = None  # so that the next save lets go of it, if it is still empty
        return table

    def _tables_of(self, name: str, tag: Tag | None) -> dict[TableScope, StateTable]:
        """Return, by scope, the tables that there are with this name and tag."""
        _check_name_and_tag(name, tag)
        if self._drafts:
            self._adopt_draft(name, tag)
        for scope in _SCOPES if name in self._idle_names else ():
            if (name, tag, scope) in self._idle:
                self._table(name, tag, scope)
        return self._tables.get((name, tag), {})

    def _adopt_draft(self, name: str, tag: Tag | None) -> None:
        """Move the draft with this name and tag, if there is one, into a container that tracks its changes."""
        draft = self._drafts.pop((name, tag), None)
        if type(draft) is dict:
            self.by_key(name, tag=tag).update(draft)
        elif draft:
            self.as_rows(name, tag=tag).extend(draft)

    def _tables_for_drafts(self) -> list[StateTable]:
        """Give each draft a table. Return those of the small ones, which stay builtins and have yet to be written."""
        small = []
        drafts, self._drafts = self._drafts, {}
        for place, draft in drafts.items():
            if 0 < len(draft) <= SMALL_ITEMS:
                scope = _DRAFT_SCOPES[type(draft)]
                small.append(table := StateTable(*place, scope, self._on_change, None))
                table.fill({None: draft})
                self._tables[place] = {scope: table}
            else:
                self._drafts[place] = draft
                self._adopt_draft(*place)
        return small

    def _file(self, table: StateTable) -> None:
        """Keep a table that has just been saved if it has contents, or else only while the actor holds a part."""
        place = (table.name, table.tag)
        if table.cells:
            if table.name in self._idle_names and self._idle.pop((*place, table.scope), None) is not None:
                self._tables.setdefault(place, {})[table.scope] = table
            return
        self._forget(table)
        if table.may_be_refilled:
            self._idle[(*place, table.scope)] = table
            self._idle_names.add(table.name)

    def _forget(self, table: StateTable) -> None:
        tables = self._tables.pop(place := (table.name, table.tag), {})
        tables.pop(table.scope, None)
        if tables:
            self._tables[place] = tables

    def _new_log(self) -> StateLog:
        self._last_log += 1
        return StateLog(self._last_log, cheap_bytes=self._cheap_bytes)

    def _load(self, store: Store) -> None:
        for log, header, edits in read_logs(store):
            table = self._table(header.name, Tag(*header.tag) if header.tag else None, TableScope(header.scope))
            table.load(log, edits)
            self._last_log = log.number
        self._small.load(store, self._table)
        self._changed.clear()


def _cannot_move(table: StateTable) -> bool:
    return table.scope is INSTANCE and not table.name.startswith(ENGINES_PREFIX)


def _scope_and_cell_key(name: str, key: Any) -> tuple[TableScope, Any]:
    """Return the scope of a container's table, and the container's key in that table."""
    if key is NO_KEY:
        return INSTANCE, None
    if type(key) not in _PLAIN_KEYS:
        try:
            check_keys((key,))
        except RecordError as error:
            raise RecordError(f"state {name!r}: {error}") from None
    return CELL_PER_KEY, key


def _check_name_and_tag(name: str, tag: Tag | None) -> None:
    if type(name) is not str or not (tag is None or isinstance(tag, Tag)):
        raise RecordError(f"state takes a str as its name and an ice.Tag as its tag, not {name!r} and {tag!r}")
