"""The names and contents of PSync 0.5 full sync. Whatever reads bytes here raises only `Malformed`."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import GENERIC, SEGMENT, VERSION, Name, generic, read_number, split, value_of
from iceflow.net.packets.packet import NAME
from iceflow.net.packets.tlv import elements, nni, read, tlv

Entry: TypeAlias = tuple[Name, int]  # a prefix and its number

MAX_NUMBER = 2**64 - 1
MAX_STATE_BYTES = 2**21  # of all a group's entries, and so of one reply before compression
SEGMENT_BYTES = 4400
MAX_SEGMENTS = 2048  # room for MAX_STATE_BYTES from a peer that cuts smaller segments
IBLT_SLACK_BYTES = 128  # the most that zlib's framing and a salt may add to an IBLT
SALT_BITS = 30

_STATE = 128
_ZLIB_HEADER_BYTES = 2
_EMPTY_BLOCK = b"\x00\x00\xff\xff"
_SALT_BYTES = SALT_BITS // 5 * (1 + len(_EMPTY_BLOCK))


def deflate(data: bytes) -> bytes:
    return zlib.compress(data, 9)


def inflate(packed: bytes, limit_bytes: int) -> bytes:
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(packed, limit_bytes + 1)
    except zlib.error as error:
        raise Malformed(f"not zlib data: {error}") from None
    if len(data) > limit_bytes:
        raise Malformed(f"zlib data that holds over {limit_bytes} bytes")
    if not stream.eof:
        raise Malformed("truncated zlib data")
    return data


def salted(packed: bytes, salt: int) -> bytes:
    """Other bytes that inflate to the same data: a new name, which no cache or pending-Interest table has seen.

    The salt fills the padding of empty stored blocks, five bits each, which inflaters skip (RFC 1951, 3.2.4).
    """
    blocks = b"".join(bytes(((salt >> shift & 31) << 3,)) + _EMPTY_BLOCK for shift in range(0, SALT_BITS, 5))
    return packed[:_ZLIB_HEADER_BYTES] + blocks + packed[_ZLIB_HEADER_BYTES:]


def _unsalted(packed: bytes) -> bytes:
    end = _ZLIB_HEADER_BYTES + _SALT_BYTES
    for at in range(_ZLIB_HEADER_BYTES, end, 1 + len(_EMPTY_BLOCK)):
        if not packed.startswith(_EMPTY_BLOCK, at + 1) or packed[at] & 7:
            return packed
    return packed[:_ZLIB_HEADER_BYTES] + packed[end:]


class SyncSummary(NamedTuple):
    """A member's state as its Interest tells it."""

    iblt: bytes  # compressed, without salt
    total: int  # the sum of its numbers, which PSync calls the count

    def name(self, group: Name, salt: int | None = None) -> Name:
        return group + generic(self.iblt if salt is None else salted(self.iblt, salt)) + generic(nni(self.total))


def read_interest(suffix: Name, iblt_bytes: int) -> tuple[SyncSummary, Name]:
    """The summary in what follows the group prefix, and whatever follows that."""
    kind, start, end = read(suffix, 0, len(suffix))
    if kind != GENERIC or end - start > iblt_bytes + IBLT_SLACK_BYTES:
        raise Malformed("a sync Interest without an IBLT of this group's size")
    after = read(suffix, end, len(suffix))[2]
    return SyncSummary(_unsalted(suffix[start:end]), read_number(suffix[end:after], GENERIC)), suffix[after:]


def read_segment(suffix: Name) -> tuple[int, int]:
    """The version and segment number that follow a sync Interest's name."""
    end = read(suffix, 0, len(suffix))[2]
    return read_number(suffix[:end], VERSION), read_number(suffix[end:], SEGMENT)


def entry_name(prefix: Name, seq: int) -> Name:
    return prefix + generic(nni(seq))


def encode_state(entries: Iterable[Entry]) -> bytes:
    return tlv(_STATE, b"".join(tlv(NAME, entry_name(prefix, seq)) for prefix, seq in entries))


def decode_state(state: bytes) -> list[Entry]:
    entries = []
    for kind, name in elements(value_of(state, _STATE)):
        if kind != NAME or not name:
            raise Malformed("a sync entry that is not a name with a number")
        last = split(name)[-1]
        entries.append((name[: -len(last)], read_number(last, GENERIC)))
    return entries
