"""The names and contents of PSync 0.5 full sync. On bad input, the parsers here raise only `Malformed`.

A sync Interest is named `<group>/<compressed IBLT>/<total>`. A reply adds `/<version>/<segment>`, and its content is a
compressed list of entries.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import GENERIC, SEGMENT, VERSION, Name, generic, read_number, split, value_of
from iceflow.net.packets.packet import NAME
from iceflow.net.packets.tlv import elements, nni, read, tlv

Entry: TypeAlias = tuple[Name, int]  # a prefix and its number

MAX_NUMBER = 2**64 - 1
MAX_STATE_BYTES = 2**21  # for all of a group's entries, and so for one reply before compression
SEGMENT_BYTES = 4400
MAX_SEGMENTS = 2048  # enough for MAX_STATE_BYTES from a peer that uses smaller segments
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
    """Return different bytes that inflate to the same data. They give an Interest a name that no forwarder has seen.

    The salt goes into the padding of empty stored blocks, five bits in each. Inflaters skip it (RFC 1951, 3.2.4).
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
    """The summary of a member's table, as it appears in the name of a sync Interest."""

    iblt: bytes  # compressed, without salt
    total: int  # the sum of its numbers, which PSync calls the count

    def name(self, group: Name, salt: int | None = None) -> Name:
        return group + generic(self.iblt if salt is None else salted(self.iblt, salt)) + generic(nni(self.total))


def read_interest(suffix: Name, iblt_bytes: int) -> tuple[SyncSummary, Name]:
    """Parse the part of a name after the group's prefix. Return the summary and the rest of the name."""
    kind, start, end = read(suffix, 0, len(suffix))
    if kind != GENERIC or end - start > iblt_bytes + IBLT_SLACK_BYTES:
        raise Malformed("a sync Interest without an IBLT of this group's size")
    after = read(suffix, end, len(suffix))[2]
    return SyncSummary(_unsalted(suffix[start:end]), read_number(suffix[end:after], GENERIC)), suffix[after:]


def read_segment(suffix: Name) -> tuple[int, int]:
    """Return the version and the segment number that follow a sync Interest's name."""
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
