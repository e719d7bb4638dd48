"""Faces over UDP. One socket carries many faces, which are told apart by their remote addresses.

A packet that is larger than a datagram is cut into fragments, as NDNLPv2, the link protocol, prescribes.
"""

import asyncio
import contextlib
import socket
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from functools import partial
from typing import Any

import msgspec

from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Pipelines
from iceflow.model.errors import Malformed
from iceflow.net.drops import put_bounded
from iceflow.net.packets.link import Frame, make_frame
from iceflow.net.packets.packet import MAX_PACKET_BYTES
from iceflow.net.transport.address import Address
from iceflow.net.transport.connections import explain

MTU = 1420

_HEADER_BYTES = 80  # the most that a fragment's headers take
_MAX_FRAGMENTS = 400
_PARTIAL_PACKETS = 128  # when full, the oldest is given up
_REASSEMBLY_SECONDS = 0.5
_SEQUENCES = 1 << 64
_BUFFER_BYTES = 4 << 20  # the receive buffer to ask for; the kernel may grant less
_QUEUE_BYTES = 1 << 20  # when full, whole packets are dropped
_DATAGRAMS_PER_TURN = 128
_ACCEPTED_FACES = 256  # faces that others opened; when full, the host with the most loses its quietest one
_IDLE_SECONDS = 600.0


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


class _DatagramQueue:
    """Datagrams that the kernel had no room for. Its length is in bytes."""

    def __init__(self) -> None:
        self.datagrams: deque[tuple[bytes, Any]] = deque()
        self.size = 0

    def __len__(self) -> int:
        return self.size


class UdpChannel:
    """A UDP socket and its faces. If it is `listening`, a datagram from a new address opens a face."""

    def __init__(self, forwarder: Pipelines, sock: socket.socket, *, listening: bool) -> None:
        sock.setblocking(False)
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self.socket = sock
        self._forwarder = forwarder
        self._listening = listening
        self._loop = asyncio.get_running_loop()
        self._faces: dict[Any, Face] = {}
        self._last_heard: OrderedDict[Face, float] = OrderedDict()
        self._reassembler = Reassembler()
        self._queue = _DatagramQueue()
        self._uri = str(Address("udp", *sock.getsockname()[:2]))
        self._loop.add_reader(sock.fileno(), self._read)
        self._timer = self._loop.call_later(_IDLE_SECONDS, self._close_idle)

    def close(self) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self.socket.fileno())
        self._loop.remove_writer(self.socket.fileno())
        self.socket.close()

    def attach(self, face: Face, remote: Any) -> None:
        """Make `face` the face for the address `remote`, and close any face that `remote` itself had opened."""
        if remote in self._faces and not self._faces[remote].permanent:
            self._forwarder.remove_face(self._faces[remote])
        self._faces[remote] = face
        face.local_uri = self._uri
        face.backlog = self._queue
        face.transmit = partial(self._send, Fragmenter(self._forwarder.random.getrandbits(63)), remote)
        face.hang_up = partial(self._detach, face, remote)

    def _detach(self, face: Face, remote: Any) -> None:
        self._last_heard.pop(face, None)
        if self._faces.get(remote) is face:
            del self._faces[remote]
        if not self._listening:
            self.close()

    def _send(self, fragmenter: Fragmenter, remote: Any, frame: bytes) -> None:
        queue = self._queue
        if queue.size > _QUEUE_BYTES:
            self._forwarder.drops.count("queue full", detail=f"the link from {self._uri} is too slow")
            return
        for datagram in fragmenter.cut(frame):
            if queue.datagrams or not self._write(datagram, remote):
                if not queue.datagrams:
                    self._loop.add_writer(self.socket.fileno(), self._drain)
                queue.datagrams.append((datagram, remote))
                queue.size += len(datagram)

    def _write(self, datagram: bytes, remote: Any) -> bool:
        """Try to send a datagram. Return False if the kernel has no room for it yet."""
        try:
            self.socket.sendto(datagram, remote)
        except BlockingIOError:
            return False
        except OSError as error:
            self._forwarder.drops.count("unreachable", detail=f"{remote[0]}: {explain(error)}")
        return True

    def _drain(self) -> None:
        queue = self._queue
        while queue.datagrams and self._write(*queue.datagrams[0]):
            queue.size -= len(queue.datagrams.popleft()[0])
        if not queue.datagrams:
            self._loop.remove_writer(self.socket.fileno())

    def _read(self) -> None:
        forwarder = self._forwarder
        now = forwarder.clock.now()
        for _ in range(_DATAGRAMS_PER_TURN):
            try:
                datagram, remote = self.socket.recvfrom(1 << 16)
            except OSError:
                return
            if remote not in self._faces and not self._listening:
                continue
            try:
                frame = self._reassembler.add(remote, datagram, now)
            except Malformed as error:
                forwarder.drops.count("malformed", detail=f"{error}, from {remote[0]}")
                continue
            if frame:
                face = self._faces.get(remote) or self._open(remote)
                if not face.permanent:
                    self._last_heard[face] = now
                    self._last_heard.move_to_end(face)
                forwarder.receive(face, frame)

    def _open(self, remote: Any) -> Face:
        if len(self._last_heard) >= _ACCEPTED_FACES:
            self._forwarder.remove_face(self._most_dispensable())
        face = self._forwarder.add_face(Face(str(Address("udp", *remote[:2])), local=False))
        self.attach(face, remote)
        return face

    def _most_dispensable(self) -> Face:
        """Choose a face to close, so that a host that sends from many ports cannot displace other hosts' faces."""
        hosts = {face: remote[0] for remote, face in self._faces.items() if face in self._last_heard}
        counts = Counter(hosts.values())
        return max(self._last_heard, key=lambda face: counts[hosts[face]])

    def _close_idle(self) -> None:
        for face, heard in list(self._last_heard.items()):
            if heard < self._forwarder.clock.now() - _IDLE_SECONDS:
                self._forwarder.remove_face(face)
        self._timer = self._loop.call_later(_IDLE_SECONDS, self._close_idle)
