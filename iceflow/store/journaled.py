"""The store on disk: two journals in front of an SQLite database.

Most rows are deleted or replaced moments after they were written, and SQLite takes over ten times as long to store a
row as a file takes to append it. So a commit is only appended to the newer journal. When that is full, the journals
*rotate*: the rows of the older one that are still live go into the database, in one transaction, and its file becomes
the newer journal. A row thus reaches the database only if it outlives a whole journal.

A read looks at the newer journal's `Overlay`, then at the older one's, and then in the database.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from heapq import merge
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from iceflow.model.errors import StoreError
from iceflow.store import disk
from iceflow.store.batch import DELETE, DELETE_PREFIX, PUT, Store, WriteBatch
from iceflow.store.journaling.counter import CommitCounter
from iceflow.store.journaling.journal import CommitJournal
from iceflow.store.journaling.overlay import Overlay
from iceflow.store.pinning import PinnedStore, Rows
from iceflow.store.sqlite import SPARE_BYTES, Database, Ledger

# A journal is full when its overlay takes this much memory. That also bounds the rows that one rotation stores.
_OVERLAY_BYTES = 512 * 1024
# Between these two sizes, a journal is full as soon as little in the older one is still live. The greater is above the
# default `buffer_bytes`, so that the backlog of a consumer that keeps reading stays out of the database.
_LEAST_JOURNAL_BYTES, _MOST_JOURNAL_BYTES = 4 * 2**20, 24 * 2**20
_LITTLE = 1 / 16  # of the newer journal's size


def open_store(path: Path, *, durable: bool) -> Store:
    """Open or create the store in the file `path`. Its other files are beside it, and their names start the same.

    A `durable` commit is on disk when it returns. Otherwise a commit survives a crash of the process, but not one of
    the machine.
    """
    return JournaledStore(Path(path), durable)


def erase_old_values(path: Path) -> None:
    """Rewrite a closed store's files, so that what was deleted or replaced can no longer be found in them."""
    JournaledStore(path, durable=True).close()  # which leaves no journal
    with closing(Database(path, durable=True)) as database:
        database.rewrite()


class JournaledStore:
    """A `Store` on disk. Opening one changes nothing that an earlier release needs; only the first write does."""

    def __init__(self, path: Path, durable: bool) -> None:
        self._path, self._durable = path, durable
        self._newer, self._older = Overlay(CommitJournal(path, 0)), Overlay(CommitJournal(path, 1))
        self._written = self._flushed = 0  # commits
        self._journal_limit_bytes = _LEAST_JOURNAL_BYTES  # the size at which to see whether the newer journal is full
        self._deleted_bytes = 0  # in a large database, by commits that are still in the journals
        self._has_begun_writing = self._closed = False
        self._flush_failure: StoreError | None = None
        # A thread takes these in this order. The last guards the overlays, and is not held while the disk is written.
        self._writing, self._flushing, self._reading = threading.Lock(), threading.Lock(), threading.Lock()
        try:
            with ExitStack() as resources:
                disk.make_directories(path.parent, durable=durable)
                self._counter = resources.enter_context(closing(CommitCounter(path)))
                if self._counter.read() and not path.exists():
                    raise disk.damaged(path, "it is missing, though commits were made to it")
                disk.create_file(path)  # SQLite gives its other files the mode of this one
                self._database = resources.enter_context(closing(Database(path, durable)))
                for overlay in (self._newer, self._older):
                    resources.callback(overlay.journal.close)
                self._recover()
                self._resources = resources.pop_all()
        except OSError as error:
            raise disk.unusable(path, error) from None

    def get(self, key: bytes) -> bytes | None:
        with self._reading:
            self._require_open()
            for overlay in (self._newer, self._older):
                if (entry := overlay.entries.get(key)) is not None:
                    try:
                        return overlay.journal.value(entry) if entry[0] is PUT else None
                    except OSError as error:
                        raise disk.unusable(self._path, error) from None
                if overlay.has_deleted_prefix_of(key):
                    return None
        return self._database.get(key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        with self._reading:
            self._require_open()
            newer, older = self._newer, self._older
            changed = [(key, b"") for key in sorted(newer.keys(prefix) + older.keys(prefix))]
            is_deleted = newer.has_deleted_prefix_of(prefix) or older.has_deleted_prefix_of(prefix)
        stored = () if is_deleted else self._database.scan(prefix)
        for key, rows in groupby(merge(changed, stored, key=itemgetter(0)), itemgetter(0)):
            value = self.get(key) if newer.hides(key) or older.hides(key) else next(rows)[1]
            if value is not None:
                yield key, value

    def commit(self, batch: WriteBatch) -> None:
        self.write(batch)
        self.flush()

    def write(self, batch: WriteBatch) -> None:
        if not batch.changes:
            return
        with self._writing:
            try:
                if not self._has_begun_writing:
                    self._begin_writing()
                newer = self._newer
                if newer.memory_bytes >= _OVERLAY_BYTES or newer.journal.size_bytes >= self._journal_limit_bytes:
                    newer = self._make_room()
                if self._database.is_large:
                    self._count_deleted_bytes(batch)
                entries = newer.journal.append(self._written + 1, batch)
                with self._reading:
                    newer.add(entries)
                self._written += 1
                if not self._durable:
                    self._counter.write(self._written)
                # Neither the memory of a huge batch nor the space that deletions free should wait for more commits.
                if (
                    newer.memory_bytes > 2 * _OVERLAY_BYTES
                    or newer.journal.size_bytes > 2 * _MOST_JOURNAL_BYTES
                    or self._deleted_bytes > SPARE_BYTES
                ):
                    self._empty_journals()
            except OSError as error:
                raise disk.unusable(self._path, error) from None

    def flush(self) -> None:
        if not self._durable:
            return
        with self._flushing:
            if self._flush_failure is not None:  # the system may have dropped the data, and would not say so again
                raise self._flush_failure
            # A rotation begins with a flush, so all commits that are not yet flushed are in the newer journal.
            if (written := self._written) > self._flushed:
                try:
                    self._newer.journal.flush()
                    self._counter.write(written)
                except OSError as error:
                    self._flush_failure = disk.unusable(self._path, error)
                    raise self._flush_failure from None
                self._flushed = written

    def pin(self, directory: Path | None) -> PinnedStore:
        """The journals' rows are copied, since their files will be used again. The database keeps its own."""
        with self._writing:
            self._require_open()
            older, newer = self._older, self._newer
            hidden = {*older.entries, *newer.entries}
            prefixes = (*older.deleted_prefixes, *newer.deleted_prefixes)
            try:
                puts = [(older, older.live_puts(newer)), (newer, newer.live_puts(Overlay(newer.journal)))]
                recent = [(entry[1], overlay.journal.value(entry)) for overlay, live in puts for entry in live]
                stored, release = self._database.pin()

                def rows() -> Rows:
                    yield from (row for row in stored() if row[0] not in hidden and not row[0].startswith(prefixes))
                    yield from recent

                return PinnedStore(rows, directory, release)
            except OSError as error:
                raise disk.unusable(self._path, error) from None

    def close(self) -> None:
        """A store that is not durable is usually deleted next, so it leaves its journals to the next opening."""
        with self._writing:
            if self._closed:
                return
            try:
                if self._durable and self._flush_failure is None:
                    self.flush()
                    with suppress(StoreError, OSError):  # on a full disk, say, the commits are safe where they are
                        self._empty_journals()
                        self._newer.journal.remove()
                        self._older.journal.remove()
            finally:
                with self._flushing, self._reading:
                    self._closed, self._has_begun_writing = True, False
                    self._resources.close()

    def _require_open(self) -> None:
        if self._closed:
            raise disk.closed(self._path)

    def _recover(self) -> None:
        """Read the journals, and make all that they hold durable, in the database."""
        ledger = self._database.verify()
        for overlay in (self._newer, self._older):
            for entries in overlay.journal.replay(after=ledger.applied):
                overlay.add(entries)
        self._older, self._newer = sorted((self._newer, self._older), key=lambda overlay: overlay.journal.first_commit)
        counted = self._counter.read()
        self._written = self._flushed = self._count_commits(ledger, counted)
        if self._durable:  # a killed process may have left commits that it had written but not yet flushed
            self._database.flush()
            self._older.journal.flush()
            self._newer.journal.flush()
        self._empty_journals()
        if self._written > (counted or 0):
            self._counter.write(self._written)

    def _count_commits(self, ledger: Ledger, counted: int | None) -> int:
        """Return how many commits the files hold, and raise if any of the files shows that more were made."""
        found = ledger.applied
        for journal in (self._older.journal, self._newer.journal):
            if journal.first_commit == found + 1:
                found = journal.last_commit
            elif journal.first_commit:
                raise disk.damaged(
                    self._path, f"{journal.path.name} does not go on from commit {found}, so a file was cut or replaced"
                )
        if counted is None and (found or not self._counter.is_blank()) and not self._counter.is_torn(found):
            raise disk.damaged(self._path, f"its commit count in {self._counter.path.name} is missing or unreadable")
        if found < (made := max(ledger.needed, counted or 0)):
            raise disk.damaged(
                self._path, f"it holds {found} of its {made} commits, so one of its files was cut, changed or deleted"
            )
        return found

    def _begin_writing(self) -> None:
        """Make the journal files, once a release that would overlook them is sure to refuse the store."""
        self._require_open()
        self._database.upgrade()
        self._counter.mark_journaled(self._written)
        if self._durable:
            self._counter.flush()
        else:
            self._counter.map_into_memory()
        self._newer.journal.open()
        self._older.journal.open()
        if self._durable:
            disk.flush(self._path.parent)
        self._has_begun_writing = True

    def _make_room(self) -> Overlay:
        """Rotate, or let the newer journal grow so that more of the older one can die. Return the newer overlay."""
        size_bytes = self._newer.journal.size_bytes
        may_grow = self._newer.memory_bytes < _OVERLAY_BYTES and size_bytes < _MOST_JOURNAL_BYTES
        if may_grow and sum(entry[3] for entry in self._older.live_puts(self._newer)) > _LITTLE * size_bytes:
            self._journal_limit_bytes = min(size_bytes + _LEAST_JOURNAL_BYTES, _MOST_JOURNAL_BYTES)
        else:
            self._rotate()
        return self._newer

    def _rotate(self) -> None:
        self.flush()  # the database is about to leave out the rows that the newer journal hides
        newer, older = self._newer, self._older
        if older.journal.last_commit:
            self._database.apply(
                older.deleted_keys(),
                older.deleted_prefixes,
                older.journal.rows(older.live_puts(newer)),
                Ledger(applied=older.journal.last_commit, needed=self._written),
            )
        with self._reading:
            self._newer, self._older = Overlay(older.journal), newer
        self._journal_limit_bytes = _LEAST_JOURNAL_BYTES
        older.journal.start_again()

    def _empty_journals(self) -> None:
        self._rotate()
        self._rotate()
        self._deleted_bytes = 0
        self._newer.journal.give_back_space()
        self._older.journal.give_back_space()

    def _count_deleted_bytes(self, batch: WriteBatch) -> None:
        keys = [key for kind, key, _ in batch.changes if kind is DELETE]
        prefixes = [key for kind, key, _ in batch.changes if kind is DELETE_PREFIX]
        self._deleted_bytes += self._database.measure(keys, prefixes)
