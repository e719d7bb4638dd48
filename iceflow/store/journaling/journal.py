"""A journal file, which holds a run of consecutive commits. Each is one record, written with one system call:

    header     the lengths of the next two parts, and the CRC-32 of the index
    values     the values that the commit puts, one after another
    index      in msgpack: the run's salt, the commit's number, and an `Entry` for each change

A new run overwrites the one before from the start of the file, because that is cheaper to write and to flush than a
file that grows. The random salt tells a run's records from what lies behind them, even from a value made to look like
a record.
"""

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from zlib import crc32

import msgspec
from mmh3 import mmh3_x64_128_utupledigest as _murmur

from iceflow.store import disk
from iceflow.store.batch import PUT, WriteBatch, WriteKind

# A change: its kind, its key, and its value's offset in the file, length and checksum. Deletions have zeros for those.
Entry = tuple[WriteKind, bytes, int, int, int]

_HEADER = struct.Struct("<QQI")
_MOST_BUFFERS = 1024  # that one system call takes
_BLOCK_BYTES = 256 * 1024  # read at a time when many values are wanted
_SLACK_BYTES = 4 * 2**20  # a file is cut back when it is this much longer than twice its last run

_encode_index = msgspec.msgpack.Encoder().encode
_decode_index = msgspec.msgpack.Decoder(tuple[bytes, int, list[Entry]]).decode


def checksum(key: bytes, value: bytes | memoryview) -> int:
    """Return the checksum under which a value is kept, in a journal and in the database."""
    return _murmur(value, crc32(key))[0] & 0xFFFFFFFF


class CommitJournal:
    """One of a store's two journal files. Its methods raise `OSError` as it comes."""

    def __init__(self, store: Path, number: int) -> None:
        self.path = store.with_name(f"{store.name}-journal{number}")
        self.size_bytes = 0  # of the present run
        self.first_commit = self.last_commit = 0  # of the present run, or 0 while it is empty
        self._store = store
        self._salt = os.urandom(8)
        self._file = -1

    def open(self) -> None:
        """Open the file, and create it if it is missing."""
        if self._file < 0:
            self._file = disk.private(self.path, os.O_RDWR | os.O_CREAT)

    def append(self, commit: int, batch: WriteBatch) -> list[Entry]:
        """Write a record. If that fails, the next record takes its place."""
        start = self.size_bytes
        end = values_start = start + _HEADER.size
        buffers, entries = [b""], []
        for kind, key, value in batch.changes:
            if kind is PUT:
                entries.append((kind, key, end, len(value), checksum(key, value)))
                buffers.append(value)
                end += len(value)
            else:
                entries.append((kind, key, 0, 0, 0))
        index = _encode_index((self._salt, commit, entries))
        buffers[0] = _HEADER.pack(end - values_start, len(index), crc32(index))
        buffers.append(index)
        end += len(index)
        written = os.pwritev(self._file, buffers[:_MOST_BUFFERS], start)
        if start + written < end:
            record = memoryview(b"".join(buffers))
            while written < len(record):
                written += os.pwrite(self._file, record[written:], start + written)
        self.size_bytes, self.first_commit, self.last_commit = end, self.first_commit or commit, commit
        return entries

    def replay(self, after: int) -> Iterator[list[Entry]]:
        """Yield the commits that the file holds, up to the first that is not whole, if they come `after` that one."""
        if not self.path.exists():
            return
        self.open()
        file_bytes = os.fstat(self._file).st_size
        while (values_start := self.size_bytes + _HEADER.size) <= file_bytes:
            values_bytes, index_bytes, index_sum = _HEADER.unpack(self._read(self.size_bytes, _HEADER.size))
            if (end := values_start + values_bytes + index_bytes) > file_bytes:
                return
            index = self._read(end - index_bytes, index_bytes)
            if not index or crc32(index) != index_sum:
                return
            try:
                salt, commit, entries = _decode_index(index)
            except msgspec.DecodeError:
                return
            continues = (salt, commit) == (self._salt, self.last_commit + 1) if self.last_commit else commit > after
            if not continues:
                return
            puts = (entry for entry in entries if entry[0] is PUT)
            if any(checksum(key, value) != value_sum for key, value_sum, value in self.rows(puts)):
                return
            self._salt = salt
            self.size_bytes, self.first_commit, self.last_commit = end, self.first_commit or commit, commit
            yield entries

    def value(self, entry: Entry) -> bytes:
        _, key, offset, length, value_sum = entry
        if checksum(key, value := self._read(offset, length)) != value_sum:
            raise disk.damaged(self._store, f"a value in {self.path.name} does not match its checksum")
        return value

    def rows(self, puts: Iterable[Entry]) -> Iterator[tuple[bytes, int, bytes]]:
        """Yield the key, the checksum and the unchecked value of each entry. They must be in the order of the file."""
        block, start = b"", 0
        for _, key, offset, length, value_sum in puts:
            if offset + length > start + len(block):
                block, start = self._read(offset, max(length, _BLOCK_BYTES)), offset
            yield key, value_sum, block[offset - start : offset - start + length]

    def flush(self) -> None:
        if self.size_bytes:
            disk.flush_data(self._file)

    def start_again(self) -> None:
        """Begin a new run. The present one must be safe in the database."""
        used_bytes = self.size_bytes
        self.size_bytes = self.first_commit = self.last_commit = 0
        self._salt = os.urandom(8)
        if used_bytes and os.fstat(self._file).st_size > 2 * used_bytes + _SLACK_BYTES:
            os.ftruncate(self._file, used_bytes)

    def give_back_space(self) -> None:
        """Empty the file, whose run must be empty."""
        if self._file >= 0:
            os.ftruncate(self._file, 0)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def close(self) -> None:
        file, self._file = self._file, -1
        if file >= 0:
            os.close(file)

    def _read(self, offset: int, length: int) -> bytes:
        """Return fewer bytes only at the end of the file. One system call reads at most 2 GB."""
        data = os.pread(self._file, length, offset)
        while len(data) < length and (more := os.pread(self._file, length - len(data), offset + len(data))):
            data += more
        return data
