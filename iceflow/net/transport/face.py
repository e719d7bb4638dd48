"""A client's face, which is its connection to a forwarder."""

from collections.abc import Callable

from iceflow.net.drops import DropCounter
from iceflow.net.transport.address import parse_uri
from iceflow.net.transport.connections import Dialer, Outbox, PacketConnection

_CLOSE_SECONDS = 0.25


class SocketFace:
    """A `ClientFace` that connects to the forwarder at `uri`, and reconnects. It must be opened on a running loop."""

    def __init__(self, uri: str, *, queue_bytes: int = 16 << 20) -> None:
        self.address = parse_uri(uri)
        self.up = False
        self._queue_bytes = queue_bytes
        self._dialer: Dialer | None = None

    def open(self, on_frame: Callable[[bytes], None], on_up: Callable[[], None], drops: DropCounter) -> None:
        def on_change(stream: PacketConnection | None) -> None:
            self.up = stream is not None
            if self.up:
                on_up()

        outbox = Outbox(drops, self._queue_bytes, self._queue_bytes)
        self._dialer = Dialer(self.address, outbox, on_frame, on_change)

    def send(self, frame: bytes) -> None:
        if self._dialer is not None:
            self._dialer.send(frame)

    def close(self) -> None:
        self.up = False
        if self._dialer is not None:
            self._dialer.close(_CLOSE_SECONDS)
            self._dialer = None
