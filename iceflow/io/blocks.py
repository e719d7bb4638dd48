"""Inputs as blocks of bytes, unpacked if they turn out to be gzip."""

import os
import zlib
from typing import Protocol

from iceflow.model.errors import InputError

BLOCK_BYTES = 2**20

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_FORMAT = zlib.MAX_WBITS | 16


class Blocks(Protocol):
    def read(self) -> bytes | None:
        """Up to about `BLOCK_BYTES`; empty if nothing is ready; None at the end. Never waits."""

    def close(self) -> None: ...


class FileBlocks:
    """A regular file, which must have at least `size` bytes.

    The descriptor's own offset is where the file starts. It is never moved, so a process that inherits the
    descriptor after a crash finds the same input.
    """

    def __init__(self, name: str, fd: int, offset: int = 0, size: int = 0) -> None:
        self._name = name
        self._fd = fd
        self._start = os.lseek(fd, 0, os.SEEK_CUR)
        self._offset = offset
        self._size = size

    def read(self) -> bytes | None:
        block = os.pread(self._fd, BLOCK_BYTES, self._start + self._offset)
        self._offset += len(block)
        if not block and self._offset < self._size:
            raise InputError(f"{self._name} had {self._size} bytes, and was cut short while it was being read")
        return block or None

    def close(self) -> None:
        os.close(self._fd)


class Unpacked:
    """An input that is read from its first byte, and gunzipped if that is what it needs, less `skip` bytes."""

    def __init__(self, name: str, raw: Blocks, skip: int = 0) -> None:
        self.packed: bool | None = None  # None until the first bytes are seen
        self._name = name
        self._raw = raw
        self._skip = skip
        self._input = b""
        self._member: zlib._Decompress | None = None

    def read(self) -> bytes | None:
        if self.packed is None:
            return self._sniff()
        if not self.packed:
            return self._raw.read()
        while (block := self._inflate()) and self._skip >= len(block):
            self._skip -= len(block)
        if block and self._skip:
            block, self._skip = block[self._skip :], 0
        return block

    def close(self) -> None:
        self._raw.close()

    def _sniff(self) -> bytes | None:
        block = self._raw.read()
        head = self._input + (block or b"")
        if block is not None and head in (b"", _GZIP_MAGIC[:1]):
            self._input = head
            return b""
        self.packed = head.startswith(_GZIP_MAGIC)
        self._input = head if self.packed else b""
        return self.read() if self.packed else head or None

    def _inflate(self) -> bytes | None:
        while True:
            if self._member is None:
                self._input = self._input.lstrip(b"\0")  # members may be followed by padding
                if self._input:
                    self._member = zlib.decompressobj(_GZIP_FORMAT)
            if self._member is not None:
                try:
                    block = self._member.decompress(self._input, BLOCK_BYTES)
                except zlib.error as error:
                    raise InputError(f"{self._name} is a damaged gzip file: {error}") from None
                self._input = self._member.unconsumed_tail
                if self._member.eof:
                    self._input, self._member = self._member.unused_data, None
                if block:
                    return block
            if not self._input:
                more = self._raw.read()
                if more is None and self._member is not None:
                    raise InputError(f"{self._name} is a gzip file whose end is missing")
                if not more:
                    return more
                self._input = more
