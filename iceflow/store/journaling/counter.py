"""The file `<store>-commits`, which counts a store's commits in order to detect a store that has lost some.

A journal that is truncated, damaged or deleted looks like one whose last commits were never made, and so does SQLite's
write-ahead log. The store would silently open at an earlier commit, and its instance would publish different content
under names that it has already used.
"""

import mmap
import os
import struct
import zlib
from pathlib import Path

_COUNT = struct.Struct("<QI")  # commits, and their CRC-32
_MARK = b"J"  # follows the count once the store may have a journal. A release that knows no journals then refuses it


class CommitCounter:
    """A lower bound on a store's commits. A commit is counted only when it is safe, so the count is never ahead."""

    def __init__(self, store: Path) -> None:
        self.path = store.with_name(f"{store.name}-commits")
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        self._mapped: mmap.mmap | None = None

    def is_blank(self) -> bool:
        return os.fstat(self._file).st_size == 0

    def read(self) -> int | None:
        """Return the count, or None if the file is empty or damaged."""
        data = self._content()
        commits = int.from_bytes(data[:8], "little")
        return commits if data in (_encode(commits), _encode(commits) + _MARK) else None

    def is_torn(self, commits: int) -> bool:
        """Whether the file is what a kill could leave while this count replaces the one before it in memory."""
        data, old, new = self._content(), _encode(max(commits - 1, 0)) + _MARK, _encode(commits) + _MARK
        return len(data) == len(new) and all(byte in either for byte, *either in zip(data, old, new, strict=True))

    def write(self, commits: int) -> None:
        """Write the count without flushing it. After a power cut, an older count is still a valid lower bound."""
        if self._mapped is None:
            os.pwrite(self._file, _encode(commits), 0)
        else:
            self._mapped[:] = _encode(commits)

    def mark_journaled(self, commits: int) -> None:
        os.pwrite(self._file, _encode(commits) + _MARK, 0)

    def map_into_memory(self) -> None:
        """Make later writes without a system call. The file must hold a count.

        This is not for a durable store. A kill can tear such a write, and where a system call would report an error,
        the process dies of SIGBUS.
        """
        self._mapped = self._mapped or mmap.mmap(self._file, _COUNT.size)

    def flush(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        if self._mapped is not None:
            self._mapped.close()
        os.close(self._file)

    def _content(self) -> bytes:
        return os.pread(self._file, _COUNT.size + len(_MARK) + 1, 0)


def _encode(commits: int) -> bytes:
    return _COUNT.pack(commits, zlib.crc32(commits.to_bytes(8, "little")))
