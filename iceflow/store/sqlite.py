"""The SQLite database that holds a store's long-lived rows.

SQLite does not notice damaged pages, so this module adds two checks:

- Each value has a checksum, which is tested when the value is read.
- The `ledger` table holds the sum of all rows' checksums, which is tested on opening. It reveals rows that were lost,
  renamed or replaced by older ones.

LMDB would be faster. But it reads through a memory map, so a truncated file kills the process with SIGBUS, and its file
never shrinks. SQLite comes with Python.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from iceflow.model.errors import StoreError
from iceflow.store import disk
from iceflow.store.batch import end_of_prefix
from iceflow.store.journaling.journal import checksum
from iceflow.store.pinning import Rows

FORMAT_VERSION = 2  # a database of version 1 has no journals, and its ledger lacks the column `needed`
SPARE_BYTES = 16 * 2**20  # free pages that are kept for reuse when a mostly empty file is shrunk

_APPLICATION_ID = int.from_bytes(b"IceF")
_PAGE_BYTES = 8192
_CHECKPOINT_BYTES = 8 * 2**20  # a log this long is copied into the database and then reused
_LOG_BYTES = 32 * 2**20  # a log can grow this long by a large transaction or slow readers, and is then truncated
_SCAN_ROWS, _SCAN_BYTES = 1024, 4 * 2**20  # the most that a scan reads at a time
# Every call into SQLite releases the GIL, and may wait milliseconds to get it back. So a statement takes many rows.
_STATEMENT_ROWS = 128
_STRETCH_KEYS = 64
_LARGE_VALUE_BYTES = 16 * 1024  # a larger value gets a statement of its own, since one for many rows would copy it

_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE entries (key BLOB PRIMARY KEY, key_sum INTEGER, value_sum INTEGER, value BLOB);
CREATE TABLE ledger (commits INTEGER, total INTEGER, needed INTEGER);
INSERT INTO ledger VALUES (0, 0, 0);
CREATE TRIGGER added AFTER INSERT ON entries
    BEGIN UPDATE ledger SET total = total + new.key_sum + new.value_sum; END;
CREATE TRIGGER removed AFTER DELETE ON entries
    BEGIN UPDATE ledger SET total = total - old.key_sum - old.value_sum; END;
COMMIT;
"""
_UPGRADE = f"""
BEGIN;
ALTER TABLE ledger ADD COLUMN needed INTEGER DEFAULT 0;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_IN_RANGES = "FROM (VALUES {}) CROSS JOIN entries ON key >= column1 AND key < column2"
# Python's sqlite3 raises the last two where a damaged file makes SQLite hand it bad text or absurd lengths.
_FAILURES = (sqlite3.Error, OSError, UnicodeDecodeError, OverflowError)
# Our statements are fixed and right, so a plain error or a broken constraint means that the schema is damaged.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)


class Ledger(NamedTuple):
    """Which of a store's commits the database stands for."""

    applied: int = 0  # the last commit that it has taken over from a journal
    needed: int = 0  # it leaves out the rows that were deleted or replaced by the commits up to this one


class Database:
    """The file stays empty until the first `apply`, so a store that writes little never pays for starting SQLite.

    One connection writes and scans. A second one lets `get` run meanwhile.
    """

    def __init__(self, path: Path, durable: bool) -> None:
        self.is_large = False  # whether deleting rows could make the file shrink
        self._path, self._durable = path, durable
        self._version = 0  # until it has tables
        self._connections: dict[str, sqlite3.Connection] = {}
        self._writing, self._reading = threading.Lock(), threading.Lock()  # one for each connection
        self._pins: set[sqlite3.Connection] = set()
        self._closed = False

    def verify(self) -> Ledger:
        """Check the file and all its keys. This comes before any reading or writing of rows."""
        with self._using_writer():
            if not self._path.stat().st_size:
                return Ledger()
            version = self._number("PRAGMA user_version")
            if version == 0 and not self._number("SELECT count(*) FROM sqlite_master"):
                return Ledger()
            if self._number("PRAGMA application_id") != _APPLICATION_ID or version < 1:
                raise disk.damaged(self._path, "it is not an IceFlow store")
            if version > FORMAT_VERSION:
                raise disk.too_new(self._path, version, FORMAT_VERSION)
            ledger = self._run(f"SELECT commits, {'needed' if version > 1 else 0}, total FROM ledger")
            if len(ledger) != 1 or any(type(number) is not int for number in ledger[0]):
                raise disk.damaged(self._path, "its ledger is unreadable")
            applied, needed, total = ledger[0]
            keys = self._connection("writer").execute("SELECT key, key_sum, value_sum FROM entries ORDER BY key")
            for key, key_sum, value_sum in keys:
                if type(key) is not bytes or type(value_sum) is not int or crc32(key) != key_sum:
                    raise disk.damaged(self._path, "a key does not match its checksum")
                total -= key_sum + value_sum
            if total:
                raise disk.damaged(self._path, "entries are missing or changed")
            self._version, self.is_large = version, self._is_large()
            return Ledger(applied, needed)

    def get(self, key: bytes) -> bytes | None:
        if not self._version:
            return None
        with self._reading:
            try:
                query = "SELECT value_sum, value FROM entries WHERE key = ?"
                rows = self._connection("reader").execute(query, (key,)).fetchall()
            except _FAILURES as error:
                raise self._explain(error) from None
        return self._checked(key, *rows[0]) if rows else None

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        start, end = prefix, end_of_prefix(prefix)
        while self._version:
            rows, has_more = self._read_from(start, end)
            for key, value_sum, value in rows:
                yield key, self._checked(key, value_sum, value)
            if not has_more:
                return
            start = rows[-1][0] + b"\0"

    def pin(self) -> tuple[Callable[[], Rows], Callable[[], None]]:
        """Begin a read transaction. Return a function that gives its rows, and one that ends it."""
        if not self._version:
            return lambda: iter(()), lambda: None
        try:
            connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            connection.executescript("BEGIN; SELECT count(*) FROM ledger;")
        except _FAILURES as error:
            raise self._explain(error) from None
        self._pins.add(connection)

        def rows() -> Rows:
            try:
                for key, value_sum, value in connection.execute("SELECT key, value_sum, value FROM entries"):
                    yield key, self._checked(key, value_sum, value)
            except _FAILURES as error:
                raise self._explain(error) from None

        def release() -> None:
            connection.close()
            self._pins.discard(connection)

        return rows, release

    def measure(self, keys: Iterable[bytes], prefixes: Iterable[bytes]) -> int:
        """Return the size of the values that have these keys or these prefixes."""
        with self._using_writer():
            query = f"SELECT coalesce(sum(length(value)), 0) {_IN_RANGES}"
            return sum(size_bytes for (size_bytes,) in self._run_for_rows(query, self._ranges(keys, prefixes)))

    def apply(
        self,
        keys: Iterable[bytes],
        prefixes: Iterable[bytes],
        rows: Iterable[tuple[bytes, int, bytes]],
        ledger: Ledger,
    ) -> None:
        """In one transaction, delete these keys and prefixes, and then put the rows: keys, checksums and values."""
        with self._using_writer():
            is_new = not self._version
            if is_new:
                self._connection("writer").executescript(_SCHEMA)
                self._version = FORMAT_VERSION
            self._run("BEGIN IMMEDIATE")
            if not is_new:
                deletion = f"DELETE FROM entries WHERE rowid IN (SELECT entries.rowid {_IN_RANGES})"
                self._run_for_rows(deletion, self._ranges(keys, prefixes))
            self._put(rows)
            self._run("UPDATE ledger SET commits = ?, needed = ?", ledger)
            self._run("COMMIT")
            self._give_back_space()

    def upgrade(self) -> None:
        """Bring a database of an earlier version to today's, which the release that wrote it refuses."""
        if 0 < self._version < FORMAT_VERSION:
            with self._using_writer():
                self._connection("writer").executescript(_UPGRADE)
                self._version = FORMAT_VERSION

    def flush(self) -> None:
        """Make durable a transaction whose process was killed before it had flushed it."""
        if self._version:
            with self._using_writer():
                self._checkpoint()

    def rewrite(self) -> None:
        """Write the file anew, with nothing but the rows that it holds."""
        with self._using_writer():
            if self._path.stat().st_size:
                self._run("VACUUM")
                self._checkpoint()

    def close(self) -> None:
        with self._writing, self._reading:
            self._closed = True
            while self._connections:
                self._connections.popitem()[1].close()

    @contextmanager
    def _using_writer(self) -> Iterator[None]:
        """Enclose a use of the writing connection. If that fails, its transaction is rolled back."""
        with self._writing:
            try:
                yield
            except BaseException as error:
                with suppress(KeyError, sqlite3.Error):
                    self._connections["writer"].rollback()
                if isinstance(error, _FAILURES):
                    raise self._explain(error) from None
                raise

    def _connection(self, role: str) -> sqlite3.Connection:
        if role not in self._connections:
            if self._closed:
                raise disk.closed(self._path)
            connection = sqlite3.connect(
                self._path, isolation_level=None, check_same_thread=False, cached_statements=16
            )
            try:
                connection.executescript(
                    f"PRAGMA synchronous = {'FULL' if self._durable else 'OFF'};"
                    f"PRAGMA fullfsync = {int(self._durable)};"
                    "PRAGMA secure_delete = OFF; PRAGMA cell_size_check = ON; PRAGMA temp_store = MEMORY;"
                    "PRAGMA recursive_triggers = ON;"  # so that a replaced row leaves the ledger
                    f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_BYTES // _PAGE_BYTES};"
                )
            except BaseException:
                connection.close()
                raise
            self._connections[role] = connection
        return self._connections[role]

    def _run(self, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._connection("writer").execute(statement, parameters).fetchall()

    def _number(self, query: str) -> int:
        number: int = self._run(query)[0][0]
        return number

    def _run_for_rows(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Run the statement with a list of rows in place of its `{}`, as often as it takes, and return all results.

        Each list's length is a power of two, so that few statements have to be prepared.
        """
        results, start = [], 0
        while start < len(rows):
            count = min(1 << (len(rows) - start).bit_length() - 1, _STATEMENT_ROWS)
            places = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * count)
            results += self._run(statement.format(places), list(chain.from_iterable(rows[start : start + count])))
            start += count
        return results

    def _ranges(self, keys: Iterable[bytes], prefixes: Iterable[bytes]) -> list[tuple[bytes, bytes]]:
        """Return half-open ranges that hold just the stored rows with these keys or these prefixes."""
        ranges = [(key, key + b"\0") for key in self._possibly_stored(sorted(keys))]
        return ranges + [(prefix, end_of_prefix(prefix) or self._end_of_keys()) for prefix in prefixes]

    def _possibly_stored(self, keys: list[bytes]) -> Iterator[bytes]:
        """Skip stretches of these sorted keys with no row among them. Most deleted rows never got here."""
        for start in range(0, len(keys), _STRETCH_KEYS):
            stretch = keys[start : start + _STRETCH_KEYS]
            if self._run("SELECT 1 FROM entries WHERE key BETWEEN ? AND ? LIMIT 1", (stretch[0], stretch[-1])):
                yield from stretch

    def _end_of_keys(self) -> bytes:
        last: bytes = self._run("SELECT CAST(coalesce(max(key), x'') AS BLOB) FROM entries")[0][0]
        return last + b"\0"

    def _put(self, rows: Iterable[tuple[bytes, int, bytes]]) -> None:
        statement, waiting = "REPLACE INTO entries VALUES {}", []
        for key, value_sum, value in rows:
            row = (key, crc32(key), value_sum, value)
            if len(value) > _LARGE_VALUE_BYTES:
                self._run_for_rows(statement, [row])
            else:
                waiting.append(row)
                if len(waiting) == _STATEMENT_ROWS:
                    self._run_for_rows(statement, waiting)
                    waiting.clear()
        self._run_for_rows(statement, waiting)

    def _is_large(self) -> bool:
        return self._number("PRAGMA page_count") * _PAGE_BYTES > 2 * SPARE_BYTES

    def _give_back_space(self) -> None:
        pages, spare = self._number("PRAGMA page_count"), SPARE_BYTES // _PAGE_BYTES
        if pages > 2 * spare and 2 * (free := self._number("PRAGMA freelist_count")) > pages + spare:
            self._connection("writer").executescript(f"PRAGMA incremental_vacuum({free - spare})")
            self._checkpoint()
        elif os.stat(f"{self._path}-wal").st_size > _LOG_BYTES:
            self._checkpoint()
        self.is_large = self._is_large()

    def _checkpoint(self) -> None:
        if not self._pins:  # it would wait for them
            self._run("PRAGMA wal_checkpoint(TRUNCATE)")

    def _read_from(self, start: bytes, end: bytes) -> tuple[list[Any], bool]:
        """Return a few rows, and whether more may follow. No cursor stays open, so an abandoned scan holds no lock."""
        query = f"SELECT key, value_sum, value FROM entries WHERE key >= ? {'AND key < ?' if end else ''} ORDER BY key"
        rows, size = [], 0
        with self._writing:
            try:
                with closing(self._connection("writer").execute(query, (start, end) if end else (start,))) as cursor:
                    for row in cursor:
                        rows.append(row)
                        size += len(row[2]) if type(row[2]) is bytes else 0
                        if len(rows) == _SCAN_ROWS or size >= _SCAN_BYTES:
                            return rows, True
            except _FAILURES as error:
                raise self._explain(error) from None
        return rows, False

    def _checked(self, key: object, value_sum: object, value: object) -> bytes:
        if type(key) is not bytes or type(value) is not bytes or checksum(key, value) != value_sum:
            raise disk.damaged(self._path, "a value does not match its checksum")
        return value

    def _explain(self, error: Exception) -> StoreError:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE):
            return disk.full(self._path, error)
        if not isinstance(error, OSError) and code & 0xFF in _DAMAGE:
            return disk.damaged(self._path, error)
        return disk.unusable(self._path, error)
