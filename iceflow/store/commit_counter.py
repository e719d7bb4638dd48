"""A count of a store's commits, kept outside it.

SQLite takes a cut, damaged or deleted write-ahead log for an unfinished commit and opens at an earlier one. The
instance would then publish other contents under names that it has used. The witness is written after each commit,
so it is never ahead of a whole store, and a store that is behind it has lost commits.
"""

import os
import struct
import zlib
from pathlib import Path

_RECORD = struct.Struct("<QI")  # commits, and their CRC-32


class CommitCounter:
    def __init__(self, store: Path) -> None:
        self.path = store.with_name(store.name + "-commits")
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)

    def is_blank(self) -> bool:
        return os.fstat(self._file).st_size == 0

    def read(self) -> int | None:
        """None if the file is blank or damaged."""
        data = os.pread(self._file, _RECORD.size + 1, 0)
        commits = int.from_bytes(data[:8], "little")
        return commits if data == _encode(commits) else None

    def write(self, commits: int) -> None:
        """Not flushed: after a power cut an older count is still a true lower bound."""
        os.pwrite(self._file, _encode(commits), 0)

    def flush(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        os.close(self._file)


def _encode(commits: int) -> bytes:
    return _RECORD.pack(commits, zlib.crc32(commits.to_bytes(8, "little")))
