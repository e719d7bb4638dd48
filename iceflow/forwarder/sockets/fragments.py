"""Fragmentation for UDP links, where a packet can be larger than a datagram. It follows NDNLPv2, the link protocol."""

from collections.abc import Hashable

import msgspec

from iceflow.model.errors import Malformed
from iceflow.net.drops import put_bounded
from iceflow.net.packets.link import Frame, make_frame
from iceflow.net.packets.packet import MAX_PACKET_BYTES

MTU = 1420

_HEADER_BYTES = 80  # the most that a fragment's headers take
_MAX_FRAGMENTS = 400
_PARTIAL_PACKETS = 128  # when full, the oldest is given up
_REASSEMBLY_SECONDS = 0.5
_SEQUENCES = 1 << 64


class Fragmenter:
    """Cuts the frames of one link into fragments with consecutive sequence numbers."""

    def __init__(self, first_sequence: int, mtu: int = MTU) -> None:
        self._sequence = first_sequence
        self._mtu = mtu

    def cut(self, wire: bytes) -> list[bytes]:
        """Return the datagrams that carry a frame. The frame's own headers travel in the first."""
        if len(wire) <= self._mtu:
            return [wire]
        frame, size = Frame(wire), self._mtu - _HEADER_BYTES
        pieces = [frame.packet[at : at + size] for at in range(0, len(frame.packet), size)]
        count, first = len(pieces), self._sequence
        self._sequence = (first + count) % _SEQUENCES
        head = make_frame(
            pieces[0], token=frame.token, nack=frame.nack, congested=frame.congested, fragment=(first, 0, count)
        )
        return [head, *(make_frame(pieces[n], fragment=((first + n) % _SEQUENCES, n, count)) for n in range(1, count))]


class _PartialPacket(msgspec.Struct):
    """The fragments of one packet that have arrived so far."""

    count: int
    expires: float
    pieces: dict[int, bytes] = {}
    size: int = 0
    head: Frame | None = None  # the first fragment, which has the headers


class Reassembler:
    """Joins fragments into frames. They may arrive in any order, more than once, and from many senders."""

    def __init__(self) -> None:
        self._partial: dict[tuple[Hashable, int], _PartialPacket] = {}

    def __len__(self) -> int:
        return len(self._partial)

    def add(self, sender: Hashable, datagram: bytes, now: float) -> bytes | None:
        """Take a datagram, and return the frame that it completes, if any."""
        frame = Frame(datagram)
        if frame.count == 1:
            if len(datagram) > MAX_PACKET_BYTES:
                raise Malformed(f"a packet of {len(datagram)} bytes")
            return datagram
        if frame.sequence is None or frame.count > _MAX_FRAGMENTS:
            raise Malformed(f"a fragment without a sequence number, or one of more than {_MAX_FRAGMENTS}")
        key = (sender, (frame.sequence - frame.index) % _SEQUENCES)
        partial = self._partial.get(key)
        if partial is None or partial.expires <= now:
            self._partial.pop(key, None)
            partial = _PartialPacket(frame.count, now + _REASSEMBLY_SECONDS)
            put_bounded(self._partial, key, partial, _PARTIAL_PACKETS)
        if frame.index in partial.pieces:
            return None
        partial.size += len(frame.packet)
        if frame.count != partial.count or partial.size > MAX_PACKET_BYTES:
            del self._partial[key]
            raise Malformed("fragments that disagree on their number, or make too large a packet")
        partial.pieces[frame.index] = frame.packet
        if frame.index == 0:
            partial.head = frame
        if partial.head is None or len(partial.pieces) < partial.count:
            return None
        del self._partial[key]
        packet, head = b"".join(partial.pieces[n] for n in range(partial.count)), partial.head
        return make_frame(packet, token=head.token, nack=head.nack, no_cache=head.no_cache, congested=head.congested)
