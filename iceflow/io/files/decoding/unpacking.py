"""Reading gzip, bzip2, xz and Zstandard, a bounded block at a time."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from iceflow.model.errors import InputError

MAGIC_BYTES = 10  # enough to recognise any of the formats

_ZSTANDARD_PIECE_BYTES = 256  # its library takes no limit on the output, and this much unpacks to at most 8 MiB


def _gzip() -> tuple[Any, type[Exception]]:
    return zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error


def _bzip2() -> tuple[Any, type[Exception]]:
    import bz2

    return bz2.BZ2Decompressor(), OSError


def _xz() -> tuple[Any, type[Exception]]:
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError


def _zstandard() -> tuple[Any, type[Exception]]:
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj(), zstandard.ZstdError


def _feed_zlib(member: Any, data: bytes, most: int) -> Iterator[bytes]:
    yield (block := member.decompress(data, most))
    while not member.eof and (member.unconsumed_tail or len(block) == most):
        yield (block := member.decompress(member.unconsumed_tail, most))


def _feed_buffering(member: Any, data: bytes, most: int) -> Iterator[bytes]:
    yield (block := member.decompress(data, most))
    while not member.eof and (not member.needs_input or len(block) == most):
        yield (block := member.decompress(b"", most))


def _feed_zstandard(member: Any, data: bytes, most: int) -> Iterator[bytes]:
    yield member.decompress(data)


class Packing(NamedTuple):
    """A format in which a file is a run of members that are packed separately."""

    name: str
    magics: tuple[bytes, ...]
    start_member: Callable[[], tuple[Any, type[Exception]]]  # a decompressor, and the error that it raises
    feed: Callable[[Any, bytes, int], Iterator[bytes]]
    piece_bytes: int = 2**16  # how much a decompressor is fed at once


_BZIP2_MAGICS = tuple(b"BZh%d%s" % (level, mark) for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P\x90"))
_SKIPPABLE_FRAMES = tuple(bytes([first]) + b"*M\x18" for first in range(0x50, 0x60))
_PACKINGS = (
    Packing("gzip", (b"\x1f\x8b",), _gzip, _feed_zlib),
    Packing("bzip2", _BZIP2_MAGICS, _bzip2, _feed_buffering),
    Packing("xz", (b"\xfd7zXZ\0",), _xz, _feed_buffering),
    Packing("Zstandard", (b"(\xb5/\xfd", *_SKIPPABLE_FRAMES), _zstandard, _feed_zstandard, _ZSTANDARD_PIECE_BYTES),
)


def packing_of(head: bytes) -> Packing | None:
    return next((packing for packing in _PACKINGS if head.startswith(packing.magics)), None)


def may_become_magic(head: bytes) -> bool:
    """Whether more bytes are needed to tell if an input is packed."""
    if len(head) >= MAGIC_BYTES or packing_of(head):
        return False
    return any(magic.startswith(head) for packing in _PACKINGS for magic in packing.magics)


class Unpacker:
    """Unpacks the members of one input, whose bytes it is given as they come."""

    def __init__(self, name: str, packing: Packing, block_bytes: int) -> None:
        self._name = name
        self._packing = packing
        self._block_bytes = block_bytes
        self._member: Any = None

    def unpack(self, data: bytes) -> Iterator[bytes]:
        """All that `data` completes, in blocks of about `block_bytes` of which none is empty."""
        gathered, size = [], 0
        for start in range(0, len(data), self._packing.piece_bytes):
            for block in self._unpack_piece(data[start : start + self._packing.piece_bytes]):
                gathered.append(block)
                if (size := size + len(block)) >= self._block_bytes:
                    whole = b"".join(gathered)
                    *full, rest = (whole[at : at + self._block_bytes] for at in range(0, size + 1, self._block_bytes))
                    yield from full
                    gathered, size = [rest], len(rest)
        if size:
            yield b"".join(gathered)

    def finish(self) -> None:
        if self._member is not None:
            raise InputError(f"{self._name} is a {self._packing.name} file whose end is missing; get a whole copy")

    def _unpack_piece(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._member is None:
                if not (data := data.lstrip(b"\0")):  # members may be followed by padding
                    return
                self._member, self._error = self._packing.start_member()
            try:
                yield from self._packing.feed(self._member, data, self._block_bytes)
            except self._error as error:
                raise InputError(f"{self._name} is a damaged {self._packing.name} file: {error}") from None
            if not self._member.eof:
                return
            data, self._member = self._member.unused_data, None
