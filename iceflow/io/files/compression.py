"""Recognising and writing gzip, bzip2, xz and Zstandard. The manual and messages call such files "packed".

In each format, a file is a sequence of members that are compressed separately. A sink compresses each write as one
member, so its file stays valid when a restart cuts off the last writes.

Each library is imported on first use, and so is `decoding.decompression`, which reads these formats.
"""

from importlib import import_module
from typing import IO

import msgspec

MAGIC_BYTES = 10  # this much of the start of a file is enough to recognise any of the formats


class Compression(msgspec.Struct, frozen=True):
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
