"""Inputs as blocks of bytes: unpacked if they turn out to be packed, and made UTF-8 if they are UTF-16 or UTF-32."""

import codecs
import os
import zlib
from collections.abc import Iterator
from typing import Protocol

from iceflow.io.files.decoding.unpacking import Unpacker, may_become_magic, packing_of
from iceflow.model.errors import InputError

BLOCK_BYTES = 2**20

GZIP_FORMAT = zlib.MAX_WBITS | 16

_BOMS = {  # UTF-32's first, as it begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LEAVE_A_TRACE = "iceflow-trace"  # what does not decode becomes bytes that are not UTF-8, so its line can be found

codecs.register_error(_LEAVE_A_TRACE, lambda error: ("\udcff", error.end))


def is_wide(encoding: str) -> bool:
    return encoding.startswith(("utf-16", "utf-32"))


def is_plain(head: bytes, encoding: str) -> bool:
    """Whether a file that begins with these `MAGIC_BYTES` can be read from the middle."""
    return packing_of(head) is None and not is_wide(_declared(head) or encoding)


def _declared(head: bytes) -> str | None:
    return next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)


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
        self._size = size
        self.offset = offset
        self.limit: int | None = None  # nothing is ready from this offset on

    def read(self) -> bytes | None:
        most = BLOCK_BYTES if self.limit is None else min(BLOCK_BYTES, self.limit - self.offset)
        if most <= 0:
            return b""
        block = os.pread(self._fd, most, self._start + self.offset)
        self.offset += len(block)
        if not block and self.offset < self._size:
            raise InputError(f"{self._name} had {self._size} bytes, and was cut short while it was being read")
        return block or None

    def has_grown(self) -> bool:
        return os.fstat(self._fd).st_size > self._start + self._size

    def close(self) -> None:
        os.close(self._fd)


class Unpacked:
    """An input that is read from its first byte, and unpacked if that is what it needs."""

    def __init__(self, name: str, raw: Blocks) -> None:
        self.packed: bool | None = None  # None until the first bytes are seen
        self._name = name
        self._raw = raw
        self._head = b""
        self._ready: Iterator[bytes] = iter(())

    def read(self) -> bytes | None:
        if self.packed is None:
            return self._sniff()
        if not self.packed:
            return self._raw.read()
        while (block := next(self._ready, None)) is None:
            if (more := self._raw.read()) is None:
                self._unpacker.finish()
            if not more:
                return more
            self._ready = self._unpacker.unpack(more)
        return block

    def close(self) -> None:
        self._raw.close()

    def _sniff(self) -> bytes | None:
        block = self._raw.read()
        head, self._head = self._head + (block or b""), b""
        while block and may_become_magic(head):
            block = self._raw.read()
            head += block or b""
        if block is not None and may_become_magic(head):
            self._head = head
            return b""
        if (packing := packing_of(head)) is None:
            self.packed = False
            return head or None
        self.packed, self._unpacker = True, Unpacker(self._name, packing, BLOCK_BYTES)
        self._ready = self._unpacker.unpack(head)
        return self.read()


class Narrowed:
    """An input that is read from its first byte, and whose line ends are then the ASCII bytes.

    `encoding` is what the byte-order mark says, or else what was given. If that is wide, the blocks are UTF-8.
    """

    def __init__(self, raw: Blocks, encoding: str, errors: str) -> None:
        self.encoding = encoding
        self.declared = ""  # by a byte-order mark
        self._raw = raw
        self._errors = _LEAVE_A_TRACE if errors == "strict" else errors
        self._head: bytes | None = b""  # None once the encoding is known
        self._decoder: codecs.IncrementalDecoder | None = None

    def read(self) -> bytes | None:
        block = self._raw.read()
        while self._head is not None:
            head = self._head = self._head + (block or b"")
            if block is None or not any(bom.startswith(head) and bom != head for bom in _BOMS):
                self._choose(head)
                block = head or None
            elif not block:
                return b""
            else:
                block = self._raw.read()
        if self._decoder is None:
            return block
        while block and not (text := self._decoder.decode(block)):
            block = self._raw.read()
        if block is None:
            text = self._decoder.decode(b"", final=True)
            self._decoder.reset()
            return text.encode("utf-8", "surrogatepass") or None
        return block and text.encode("utf-8", "surrogatepass")

    def close(self) -> None:
        self._raw.close()

    def _choose(self, head: bytes) -> None:
        self._head, self.declared = None, _declared(head) or ""
        self.encoding = self.declared or self.encoding
        if is_wide(self.encoding):
            self._decoder = codecs.getincrementaldecoder(self.encoding)(self._errors)
