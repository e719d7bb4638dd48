"""The store of an instance of a nested flow: some rows of its host's state."""

from collections.abc import Iterator
from pathlib import Path

from iceflow.state.disk import DiskRows
from iceflow.store.batch import WriteBatch
from iceflow.store.pinning import PinnedStore
from iceflow.stream.producing.layout import is_stream_key


class NestedStore:
    """A `Store` that leaves out the instance's published data, which the host's own streams keep.

    Writes reach the rows only when they are read or flushed. So a flow that begins and finishes between two of its
    host's commits is never stored.
    """

    def __init__(self, rows: DiskRows, *, empty: bool) -> None:
        self.empty = empty  # the rows are known to hold nothing
        self._rows = rows
        self._written: list[WriteBatch] = []

    def get(self, key: bytes) -> bytes | None:
        self.flush()
        return None if self.empty else self._rows.get(key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        self.flush()
        return iter(()) if self.empty else self._rows.scan(prefix)

    def write(self, batch: WriteBatch) -> None:
        self._written.append(batch)

    commit = write

    def flush(self) -> None:
        """Make the writes so far part of the host's next commit."""
        if self._written:
            for batch in self._written:
                batch.changes = [change for change in batch.changes if not is_stream_key(change[1])]
                self._rows.commit(batch)
            self._written, self.empty = [], False

    def pin(self, directory: Path | None) -> PinnedStore:
        return PinnedStore(list(self.scan(b"")).__iter__, directory)

    def close(self) -> None:
        """Forget the contents, since the next flow will use the same rows."""
        self._written, self.empty = [], True
