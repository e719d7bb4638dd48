"""Decompressing an input block by block.

This uses the libraries' incremental decompressors. Their file objects would block on a pipe, and some of them take a
truncated file or trailing garbage for a normal end.
"""

import zlib
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

from iceflow.io.files.compression import Compression
from iceflow.model.errors import InputError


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
                    member, damaged = _decompressor(compression.module)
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


def _decompressor(module: str) -> tuple[Any, type[Exception]]:
    """Return a decompressor for one member, and the error that it raises for damaged data."""
    if module == "gzip":
        return zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error
    library = import_module(module)
    if module == "bz2":
        return library.BZ2Decompressor(), OSError
    if module == "lzma":
        return library.LZMADecompressor(library.FORMAT_XZ), library.LZMAError
    return library.ZstdDecompressor(max_window_size=2**31).decompressobj(), library.ZstdError
