"""Reading and writing gzip, bzip2, xz and Zstandard. The manual and the messages call such files "packed".

In each format, a file is a sequence of members that are compressed separately. A sink compresses each write as one
member, so its file stays valid when a restart cuts off the last writes.

Reading uses the libraries' incremental decompressors. Their file objects would block on a pipe, and some of them take
a truncated file or trailing garbage for a normal end. Each library is imported on first use.
"""

import zlib
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import IO, Any, NamedTuple

from iceflow.model.errors import InputError

MAGIC_BYTES = 10  # this much of the start of a file is enough to recognise any of the formats


class Compression(NamedTuple):
    """One compressed format. Input is recognised by its `magics`, and output is compressed by its `suffix`."""

    name: str
    suffix: str
    module: str  # the library, which has `compress` and `open`
    level: int
    magics: tuple[bytes, ...]  # a file begins with one of these
    feed_bytes: int = 2**16  # how much input a decompressor is given in one call

    def compress(self, data: bytes) -> bytes:
        compress = import_module(self.module).compress
        return bytes(compress(data, preset=self.level) if self.module == "lzma" else compress(data, self.level))

    def open(self, path: str) -> IO[bytes]:
        file: IO[bytes] = import_module(self.module).open(path, "rb")
        return file

    def decompressor(self) -> tuple[Any, type[Exception]]:
        """Return a decompressor for one member, and the error that it raises for damaged data."""
        if self.module == "gzip":
            return zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error
        library = import_module(self.module)
        if self.module == "bz2":
            return library.BZ2Decompressor(), OSError
        if self.module == "lzma":
            return library.LZMADecompressor(library.FORMAT_XZ), library.LZMAError
        return library.ZstdDecompressor(max_window_size=2**31).decompressobj(), library.ZstdError


_BZIP2_MAGICS = tuple(b"BZh%d%s" % (level, mark) for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P\x90"))
_SKIPPABLE_FRAMES = tuple(bytes([first]) + b"*M\x18" for first in range(0x50, 0x60))
COMPRESSIONS = (
    Compression("gzip", ".gz", "gzip", 6, (b"\x1f\x8b",)),
    Compression("bzip2", ".bz2", "bz2", 9, _BZIP2_MAGICS),
    # Higher levels of xz only add a dictionary that is larger than one write.
    Compression("xz", ".xz", "lzma", 3, (b"\xfd7zXZ\0",)),
    # This library cannot limit its output, so its input is limited: 256 bytes expand to at most 8 MiB.
    Compression("Zstandard", ".zst", "zstandard", 3, (b"(\xb5/\xfd", *_SKIPPABLE_FRAMES), feed_bytes=256),
)


def compression_of(head: bytes) -> Compression | None:
    """Return the format of an input that begins with `head`, or None if it is not compressed."""
    return next((compression for compression in COMPRESSIONS if head.startswith(compression.magics)), None)


def decompress(name: str, compression: Compression, blocks: Iterable[bytes], block_bytes: int) -> Iterator[bytes]:
    """Yield the content of all members, in blocks of at most `block_bytes`.

    An empty block means that no input is ready. One is yielded for each that is received, and at no other time.
    """
    member, output = None, bytearray()
    limit = () if compression.module == "zstandard" else (block_bytes,)
    for block in blocks:
        for start in range(0, len(block), compression.feed_bytes):
            data = block[start : start + compression.feed_bytes]
            has_more = False  # the decompressor stopped at the limit, and may hold more output
            while has_more or (data := data if member else data.lstrip(b"\0")):  # zeros may pad a member
                if member is None:
                    member, damaged = compression.decompressor()
                try:
                    piece = member.decompress(data, *limit)
                except damaged as error:
                    raise InputError(f"{name} is a damaged {compression.name} file: {error}") from None
                output += piece
                while len(output) >= block_bytes:
                    yield bytes(output[:block_bytes])
                    del output[:block_bytes]
                if member.eof:
                    data, member, has_more = member.unused_data, None, False
                else:
                    data, has_more = getattr(member, "unconsumed_tail", b""), len(piece) in limit
        if output or not block:
            yield bytes(output)
            output.clear()
    if member is not None:
        raise InputError(f"{name} is a {compression.name} file whose end is missing; get a whole copy")
