"""`TableSpool`, the file in which a sink's tables wait until its input has ended."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from iceflow.codec.columns.wire import decode_table, encode_table
from iceflow.io.files.writing.journal import blaming
from iceflow.model.errors import Malformed
from iceflow.store import disk

_TOKEN_BYTES = 16
_SIZES = struct.Struct("<QQ")  # before each table: its size as it is stored, and its size when it is unpacked
_CODEC = "lz4"


class TableSpool:
    """A file of tables that is only appended to. Opening it drops all that follows the first `size` bytes of tables.

    The file begins with a random `token`, which stays the same across restarts until the file is deleted.
    """

    def __init__(self, path: Path, size: int, *, durable: bool) -> None:
        self.size = size
        self._path = path
        self._durable = durable
        with blaming(path):
            disk.make_directories(path.parent, durable=durable)
            found = path.stat().st_size if path.exists() else 0
            if found < _TOKEN_BYTES + size:
                if size:
                    raise disk.damaged(path, "it lacks rows that were committed")
                disk.replace_file(path, os.urandom(_TOKEN_BYTES), durable=durable)
            os.truncate(path, _TOKEN_BYTES + size)
            with path.open("rb") as file:
                self.token = file.read(_TOKEN_BYTES).hex().encode()

    def add(self, table: pa.Table) -> None:
        encoded = encode_table(table)
        packed = pa.compress(encoded, _CODEC)
        with blaming(self._path), self._path.open("ab") as file:
            file.write(_SIZES.pack(len(packed), len(encoded)))
            file.write(packed)
        self.size += _SIZES.size + len(packed)

    def sync(self) -> None:
        if self._durable:
            with blaming(self._path):
                disk.flush(self._path)

    def tables(self) -> Iterator[pa.Table]:
        with blaming(self._path), self._path.open("rb") as file:
            file.seek(_TOKEN_BYTES)
            while file.tell() < _TOKEN_BYTES + self.size:
                try:
                    stored, unpacked = _SIZES.unpack(file.read(_SIZES.size))
                    table = decode_table(pa.decompress(file.read(min(stored, self.size)), unpacked, _CODEC))
                except (struct.error, Malformed, pa.ArrowException, OSError, OverflowError) as error:
                    raise disk.damaged(self._path, error) from None
                yield table
