"""A count of a store's commits, kept in a separate file to detect a store that has lost some.

SQLite treats a truncated, damaged or deleted write-ahead log as an unfinished commit, and silently opens at an earlier
one. The instance would then publish different content under names that it has already used. The count is written after
each commit, so it is never ahead of an intact store. A store with fewer commits than the count has lost some.
"""

import os
import struct
import zlib
from pathlib import Path

_RECORD = struct.Struct("<QI")  # commits, and their CRC-32


class CommitCounter:
    """The file `<store>-commits`."""

    def __init__(self, store: Path) -> None:
        self.path = store.with_name(store.name + "-commits")
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)

    def is_blank(self) -> bool:
        return os.fstat(self._file).st_size == 0

    def read(self) -> int | None:
        """Return the count, or None if the file is empty or damaged."""
        data = os.pread(self._file, _RECORD.size + 1, 0)
        commits = int.from_bytes(data[:8], "little")
        return commits if data == _encode(commits) else None

    def write(self, commits: int) -> None:
        """Write the count without flushing it. After a power cut, an older count is still a valid lower bound."""
        os.pwrite(self._file, _encode(commits), 0)

    def flush(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        os.close(self._file)


def _encode(commits: int) -> bytes:
    return _RECORD.pack(commits, zlib.crc32(commits.to_bytes(8, "little")))
