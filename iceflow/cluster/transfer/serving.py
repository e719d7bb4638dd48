"""Serving the parts of one store."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from iceflow.cluster.transfer.parts import PartHeader, parts_of
from iceflow.codec.messages import encode
from iceflow.model.errors import Malformed
from iceflow.net.fetching.content_keys import serve_keys
from iceflow.net.fetching.pieces import make_piece, read_piece
from iceflow.net.packets.name import Name, digits, read_digits, split
from iceflow.net.security.cipher import encrypt_repeatably
from iceflow.net.transport.endpoint import Request
from iceflow.runtime.actors.worker import Worker
from iceflow.store.pinning import PinnedStore
from iceflow.stream.protocol.manifest import segment_bytes
from iceflow.stream.protocol.run_network import RunNetwork

_KEPT_PARTS = 3  # an older part is dropped; if it is asked for again, the store is read again from its start
_MAX_WAITING_REQUESTS = 512  # beyond this the oldest is forgotten, and its sender retries


class Recipient(NamedTuple):
    node: str
    secret: bytes  # the key of the transfer


def serve_piece(request: Request, name: Name, content: bytes) -> None:
    """Answer an Interest for a piece of the `content` that has this name."""
    piece, size = read_piece(request.name[len(name) :]), segment_bytes(name)
    if piece.first < (segments := -(-len(content) // size)):
        part = memoryview(content)[piece.first * size : piece.end * size]
        request.reply(make_piece(request.name, part, piece, segments))


class PartServer:
    """Answers for the parts of a `pinned` store, which is read on `worker`."""

    def __init__(
        self,
        network: RunNetwork,
        prefix: Name,
        recipient: Recipient,
        pinned: PinnedStore,
        worker: Worker,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.asked_at = network.clock.now()
        self._network, self._prefix, self._pinned, self._worker = network, prefix, pinned, worker
        self._on_error = on_error
        self._secret = recipient.secret if network.trust.encrypts else None
        self._unserve_key = serve_keys(
            network.endpoint, network.trust, prefix, lambda _: self._secret, only_to=recipient.node
        )
        self._made: dict[int, bytes] = {}  # the latest parts, by number
        self._waiting: list[Request] = []  # while there are any, the worker is making a part
        self._remaining: Iterator[tuple[int, bytes]] | None = None
        self._last_read = 0  # the number of the last part that `_remaining` has given
        self._closed = False
        network.endpoint.serve(prefix, self._on_request)

    def close(self) -> None:
        self._closed = True
        self._network.endpoint.unserve(self._prefix)
        self._unserve_key()

    def _on_request(self, request: Request) -> None:
        first, *rest = split(request.name[len(self._prefix) :]) or [b""]
        number, self.asked_at = read_digits(first), self._network.clock.now()
        if (part := self._made.get(number)) is None:
            if not self._waiting:
                self._worker.submit(partial(self._make, number), partial(self._on_made, number), self._on_error)
            self._waiting = [*self._waiting[1 - _MAX_WAITING_REQUESTS :], request]
            return
        if rest:
            serve_piece(request, self._prefix + first, part)
        else:
            segments = -(-len(part) // segment_bytes(request.name))
            header = PartHeader(segments, sha256(part).digest(), encrypted=bool(self._secret))
            request.reply(self._network.trust.sign(request.name, encode(header)))

    def _make(self, number: int) -> bytes | None:
        """Return the part of this number, or None if there is no such part."""
        if self._remaining is None or number <= self._last_read:
            self._remaining = enumerate(parts_of(self._pinned), 1)
        for read, part in self._remaining:
            self._last_read = read
            if read == number:
                return encrypt_repeatably(self._secret, part, digits(number)) if self._secret else part
        return None

    def _on_made(self, number: int, part: bytes | None) -> None:
        waiting, self._waiting = self._waiting, []
        if part is not None and not self._closed:
            self._made = dict([*list(self._made.items())[1 - _KEPT_PARTS :], (number, part)])
            for request in waiting:
                with contextlib.suppress(Malformed):
                    self._on_request(request)
