"""The process that carries every packet from host to host, over wires.

Its standard input is a socket for JSON lines, each of which it answers with its counts: first the layout, and then
which links are cut. It ends when that closes.
"""

import contextlib
import heapq
import itertools
import json
import os
import selectors
import socket
import struct
import sys
import time
from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from iceflow.testbed.links.model import LinkModel
from iceflow.testbed.links.paths import LinkSpec

ANYWHERE = "*"

_PACKETS_A_TURN = 64
_UDP_HEADERS = 28  # with IPv4's, so that all back ends count the same bytes
_SO_MEMINFO = 55


class Port(NamedTuple):
    """Where a host's packets come in and go out: a TUN device or a UDP socket.

    `ways` has, for an IPv4 destination or `ANYWHERE`, the number of the port to leave by, and the places on the way.
    """

    fd: int
    udp: bool
    ways: dict[str, tuple[int, tuple[str, ...]]]


class _Tun:
    headers = 0

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.ways: dict[bytes | None, _Way] = {}

    def read(self) -> Iterator[tuple[bytes, "_Way | None"]]:
        for _ in range(_PACKETS_A_TURN):
            packet = os.read(self.fd, 1 << 16)
            if packet[0] >> 4 == 4:
                yield packet, self.ways.get(packet[16:20]) or self.ways.get(None)

    def write(self, packet: bytes) -> None:
        os.write(self.fd, packet)

    def missed(self) -> int:
        return 0


class _Udp:
    """It stands for a forwarder's neighbour. Packets go to where that forwarder last sent from."""

    headers = _UDP_HEADERS

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.ways: dict[bytes | None, _Way] = {}
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._forwarder = None

    def read(self) -> Iterator[tuple[bytes, "_Way | None"]]:
        way = self.ways[None]
        for _ in range(_PACKETS_A_TURN):
            packet, self._forwarder = self._socket.recvfrom(1 << 16)
            yield packet, way

    def write(self, packet: bytes) -> None:
        if self._forwarder is not None:
            self._socket.sendto(packet, self._forwarder)

    def missed(self) -> int:
        """The packets that the kernel dropped because they were not read in time, where it tells."""
        with contextlib.suppress(OSError, struct.error):
            if sys.platform == "linux":
                return int(struct.unpack("9I", self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36))[8])
        return 0


class _Way(NamedTuple):
    wires: list[LinkModel]
    exit: _Tun | _Udp


class _Emulator:
    def __init__(self, layout: dict[str, Any]) -> None:
        self._links = [LinkSpec(**link) for link in layout["links"]]
        self._wires = {
            ends: LinkModel(link, Random(f"{layout['seed']} {ends}"))
            for link in self._links
            for ends in ((link.a, link.b), (link.b, link.a))
        }
        ports = [Port(*port) for port in layout["ports"]]
        self._ports = [_Udp(port.fd) if port.udp else _Tun(port.fd) for port in ports]
        for port, end in zip(ports, self._ports, strict=True):
            for destination, (number, places) in port.ways.items():
                key = None if destination == ANYWHERE else socket.inet_aton(destination)
                end.ways[key] = _Way([self._wires[ends] for ends in itertools.pairwise(places)], self._ports[number])
        self._due: list[tuple[float, int, bytes, _Way, int]] = []  # a heap; the last is how many wires are crossed
        self._serial = itertools.count()
        self._worst_lag = 0.0

    def serve(self, control: socket.socket, requests: Iterator[bytes]) -> None:
        selector = selectors.DefaultSelector()
        selector.register(control, selectors.EVENT_READ)
        for port in self._ports:
            selector.register(port.fd, selectors.EVENT_READ, port)
        self._answer(control)
        while True:
            for key, _ in selector.select(self._advance()):
                if key.data is not None:
                    self._take(key.data, selector)
                elif request := next(requests, None):
                    self._cut(json.loads(request)["cut"])
                    self._answer(control)
                else:
                    return

    def _take(self, port: _Tun | _Udp, selector: selectors.BaseSelector) -> None:
        try:
            for packet, way in port.read():
                if way is not None:
                    self._send(packet, way, 0, time.monotonic())
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:  # its device has been removed
            selector.unregister(port.fd)

    def _send(self, packet: bytes, way: _Way, crossed: int, now: float) -> None:
        arrival = way.wires[crossed].send(len(packet) + way.exit.headers, now)
        if arrival is not None:
            heapq.heappush(self._due, (arrival, next(self._serial), packet, way, crossed + 1))

    def _advance(self) -> float | None:
        """Move the packets that are due, and return the time until the next one is."""
        due, now = self._due, time.monotonic()
        while due and due[0][0] <= now:
            when, _, packet, way, crossed = heapq.heappop(due)
            if crossed < len(way.wires):
                self._send(packet, way, crossed, when)
                continue
            self._worst_lag = max(self._worst_lag, now - when)
            try:  # noqa: SIM105 (suppress costs a microsecond a packet)
                way.exit.write(packet)
            except OSError:
                pass
        return max(0.0, due[0][0] - time.monotonic()) if due else None

    def _cut(self, names: list[str]) -> None:
        for link in self._links:
            self._wires[link.a, link.b].up = self._wires[link.b, link.a].up = link.name not in names

    def _answer(self, control: socket.socket) -> None:
        counts = {
            "wires": {f"{a}:{b}": wire.counts() for (a, b), wire in self._wires.items()},
            "worst_lag_ms": round(self._worst_lag * 1000, 1),
            "missed": sum(port.missed() for port in self._ports),
        }
        control.sendall(json.dumps(counts).encode() + b"\n")


def main() -> None:
    with socket.socket(fileno=0) as control, control.makefile("rb") as requests, contextlib.suppress(ConnectionError):
        if layout := requests.readline():
            _Emulator(json.loads(layout)).serve(control, requests)
