"""Faces over UDP. One socket carries many faces, which are told apart by their remote addresses."""

import asyncio
import contextlib
import socket
from collections import Counter, OrderedDict, deque
from functools import partial
from typing import Any

from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Pipelines
from iceflow.forwarder.sockets.fragments import Fragmenter, Reassembler
from iceflow.model.errors import Malformed
from iceflow.net.transport.address import Address
from iceflow.net.transport.connections import explain

_BUFFER_BYTES = 4 << 20  # the receive buffer to ask for; the kernel may grant less
_QUEUE_BYTES = 1 << 20  # when full, whole packets are dropped
_DATAGRAMS_PER_TURN = 128
_ACCEPTED_FACES = 256  # faces that others opened; when full, the host with the most loses its quietest one
_IDLE_SECONDS = 600.0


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
