"""Records all that crosses a link, and searches it as someone who has no key could."""

import contextlib
import socket
import tempfile
import threading
from collections import defaultdict

import zstandard

from iceflow.net.packets.link import Frame
from iceflow.net.packets.name import SEGMENT, read_number, split
from iceflow.net.packets.packet import DATA, Data
from iceflow.net.transport.address import parse_uri
from tests.node.relay import dial, frames, hang_up


class Recording:
    """Connect to `uri` in place of `forwarder`, any number of times. Use it in a `with`."""

    def __init__(self, forwarder):
        self._forwarder = parse_uri(forwarder)
        self._frames = []
        self._stack = contextlib.ExitStack()
        if self._forwarder.protocol == "tcp":
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.uri = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        else:
            path = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="relay-")) + "/s"
            self._listener = socket.create_server(path, family=socket.AF_UNIX)
            self.uri = f"unix://{path}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        hang_up(self._listener)
        self._listener.close()
        self._stack.close()

    @property
    def data(self):
        """The Data packets, in either direction."""
        packets = (Frame(wire).packet for wire in list(self._frames))
        return [Data(packet) for packet in packets if packet and packet[0] == DATA]

    def reveals(self, texts):
        """Those of `texts` that are in a frame or in joined segments, as they stand or after decompression."""
        segments = defaultdict(dict)
        for data in self.data:
            *name, last = split(data.name)
            if last[0] == SEGMENT:
                segments[tuple(name)][read_number(last, SEGMENT)] = data.content
        pieces = [*self._frames, *(b"".join(parts[n] for n in sorted(parts)) for parts in segments.values())]
        readable = [*pieces, *(plain for piece in pieces for plain in _decompressed(piece))]
        return {text for text in texts if any(text.encode() in piece for piece in readable)}

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._listener.accept()[0]], daemon=True).start()

    def _connect(self, client):
        with contextlib.suppress(OSError), client, dial(self._forwarder) as upstream:
            back = threading.Thread(target=self._carry, args=[upstream, client], daemon=True)
            back.start()
            self._carry(client, upstream)
            back.join()

    def _carry(self, sender, receiver):
        with contextlib.suppress(OSError):
            for wire, _ in frames(sender):
                self._frames.append(wire)
                receiver.sendall(wire)
        hang_up(receiver)


def _decompressed(piece):
    """What each zstd frame holds, wherever in `piece` it starts."""
    start = piece.find(zstandard.FRAME_HEADER)
    while start >= 0:
        with contextlib.suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().decompressobj().decompress(piece[start:])
        start = piece.find(zstandard.FRAME_HEADER, start + 1)
