"""Reading an input as blocks of bytes in which the line ends are ASCII.

Compressed input is decompressed, and UTF-16 or UTF-32 is converted to UTF-8. Later stages can then find lines, and
count the offsets that are stored, without knowing how the file was saved.
"""

import codecs
import json
import os
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import TypeAlias

from iceflow.io.files.compression import COMPRESSIONS, MAGIC_BYTES, compression_of
from iceflow.model.errors import InputError

BLOCK_BYTES = 2**20

# Reads without blocking. It returns up to about `BLOCK_BYTES`, or b"" if nothing is ready, or None at the end.
ReadBlock: TypeAlias = Callable[[], bytes | None]

_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)  # UTF-16-LE's starts the third
_MAGICS = tuple(magic for compression in COMPRESSIONS for magic in compression.magics)

# This error handler turns what does not decode into bytes that are not UTF-8, so the fault is reported with its line.
_KEEP_INVALID = "iceflow-keep-invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", error.end))


def is_wide(encoding: str) -> bool:
    """Return whether the encoding takes more than one byte for a line end."""
    return encoding.startswith(("utf-16", "utf-32"))


def encoding_from_bom(head: bytes) -> str:
    """Return the encoding that the byte-order mark at the start of `head` declares, or "" if there is none."""
    name = json.detect_encoding(head)
    if name in ("utf-16", "utf-32"):  # without a mark, the name would be a guess and would include the byte order
        return name + ("-le" if head[0] == 0xFF else "-be")
    return "utf-8" if name == "utf-8-sig" else ""


def file_content(name: str, fd: int) -> Iterator[bytes]:
    """Return the blocks of a whole regular file, which are decompressed if the file is compressed."""
    from iceflow.io.files.decoding.decompression import decompress

    blocks, compression = iter(FileBlocks(name, fd).read, None), compression_of(os.pread(fd, MAGIC_BYTES, 0))
    return decompress(name, compression, blocks, BLOCK_BYTES) if compression else blocks


class FileBlocks:
    """The blocks of a regular file from `offset` on. Reading fails if the file ends before `size`.

    Offsets count from the descriptor's own offset, which is never moved. So a process that inherits the descriptor
    after a crash finds the same input.
    """

    def __init__(self, name: str, fd: int, offset: int = 0, size: int = 0) -> None:
        self._name = name
        self._fd = fd
        self._start = os.lseek(fd, 0, os.SEEK_CUR)
        self._size = size
        self.offset = offset
        self.limit: int | None = None  # `read` stops at this offset, as if nothing more were ready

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


class Transcoder:
    """Decompresses an input and converts a wide encoding to UTF-8, if its first bytes call for that."""

    bom_encoding = ""  # what the byte-order mark declares, once the first bytes have been read
    is_compressed = False

    def blocks(self, name: str, raw: Iterator[bytes], encoding: str, errors: str) -> Iterator[bytes]:
        """Convert `raw`, which starts at the input's first byte. `encoding` applies if there is no byte-order mark."""
        head, blocks = yield from _peek(raw, _MAGICS + _BOMS)
        if compression := compression_of(head):
            from iceflow.io.files.decoding.decompression import decompress

            self.is_compressed = True
            head, blocks = yield from _peek(decompress(name, compression, blocks, BLOCK_BYTES), _BOMS)
        self.bom_encoding = encoding_from_bom(head)
        if not is_wide(encoding := self.bom_encoding or encoding):
            yield from blocks
            return
        decoder = codecs.getincrementaldecoder(encoding)(_KEEP_INVALID if errors == "strict" else errors)
        for block in blocks:
            if (text := decoder.decode(block)) or not block:
                yield text.encode("utf-8", "surrogatepass")
        if text := decoder.decode(b"", final=True):
            yield text.encode("utf-8", "surrogatepass")


def _peek(blocks: Iterator[bytes], starts: tuple[bytes, ...]) -> Generator[bytes, None, tuple[bytes, Iterator[bytes]]]:
    """Read until it is known which of `starts` the input begins with. Return its first bytes, and all of its blocks.

    A pipe may deliver the bytes one by one, so this yields b"" whenever it has to wait.
    """
    head = b""
    for block in blocks:
        head += block
        if len(head) >= MAGIC_BYTES or not any(start.startswith(head) and start != head for start in starts):
            break
        if not block:
            yield b""
    return head[:MAGIC_BYTES], chain(iter([head] if head else []), blocks)
