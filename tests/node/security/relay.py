"""Links between a process and its forwarder that a test can listen to and tamper with."""

import contextlib
import socket
import tempfile
import threading

from iceflow.net.packets.link import Frame
from iceflow.net.packets.packet import DATA, INTEREST, Data, Interest
from iceflow.net.transport.address import parse_uri


class Proxy:
    """Listens at `uri` while it is used in a `with`, and calls `carry(client, upstream)` for each connection."""

    def __init__(self, forwarder, *, tcp=False):
        self._forwarder = parse_uri(forwarder)
        self._directory = tempfile.TemporaryDirectory(prefix="relay-")
        path = f"{self._directory.name}/s"
        self._listener = (
            socket.create_server(("127.0.0.1", 0)) if tcp else socket.create_server(path, family=socket.AF_UNIX)
        )
        self.uri = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}" if tcp else f"unix://{path}"

    def __enter__(self):
        in_background(self._accept)
        return self

    def __exit__(self, *_):
        hang_up(self._listener)
        self._listener.close()
        self._directory.cleanup()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                in_background(self._connect, self._listener.accept()[0])

    def _connect(self, client):
        with contextlib.suppress(OSError), client, dial(self._forwarder) as upstream:
            self.carry(client, upstream)


class Relay(Proxy):
    """A faulty link for one daemon, which is given `uri` for its forwarder.

    `on_interest(interest)` sees what the daemon asks, and may return a packet to answer in the network's place.
    `on_data(data)` sees what the daemon is about to get, and may return another packet. `heard` keeps the originals.
    """

    def __init__(self, forwarder):
        super().__init__(forwarder)
        self.on_interest = self.on_data = lambda packet: None
        self.heard = []
        self._daemon = None
        self._writing, self._connected = threading.Lock(), threading.Lock()

    def inject(self, wire):
        with self._writing:
            self._daemon.sendall(wire)

    def carry(self, client, upstream):
        with self._connected:  # a restarted daemon waits until its previous connection has ended
            self._daemon = client
            down = in_background(self._carry_down, upstream)
            self._carry_up(upstream)
            hang_up(upstream)
            down.join()

    def _carry_up(self, upstream):
        with contextlib.suppress(OSError):
            for wire, packet in frames(self._daemon):
                if packet[0] == INTEREST and (answer := self.on_interest(Interest(packet))):
                    self.inject(answer)
                else:
                    upstream.sendall(wire)

    def _carry_down(self, upstream):
        with contextlib.suppress(OSError):
            for wire, packet in frames(upstream):
                if packet and packet[0] == DATA:
                    self.heard.append(Data(packet))
                    wire = self.on_data(self.heard[-1]) or wire
                self.inject(wire)


def in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def dial(forwarder):
    if forwarder.protocol == "tcp":
        return socket.create_connection((forwarder.host, forwarder.port))
    upstream = socket.socket(socket.AF_UNIX)
    upstream.connect(forwarder.host)
    return upstream


def hang_up(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def frames(sock):
    """Each frame of a stream, and the packet in it. Types here take one byte, and lengths one or three."""
    with sock.makefile("rb") as stream:
        while len(head := stream.read(2)) == 2:
            long = stream.read(2) if head[1] == 253 else b""
            size = int.from_bytes(long or head[1:])
            if len(value := stream.read(size)) == size:
                yield head + long + value, Frame(head + long + value).packet
