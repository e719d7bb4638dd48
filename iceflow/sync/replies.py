"""Sync replies, which are series of signed segments: making and keeping ours, and fetching those of other members."""

from collections.abc import Callable
from functools import partial
from hashlib import sha256

import msgspec

from iceflow.model.errors import Malformed
from iceflow.net.fetching.documents import SignedSegments
from iceflow.net.packets.name import SEGMENT, Name, read_number, segment, version
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending
from iceflow.sync import wire
from iceflow.sync.wire import MAX_STATE_BYTES, SEGMENT_BYTES, Entry

_FRESHNESS_MS = 10  # if it were longer, caches would lead a late member through past states one by one
# Beyond either of these two limits, the least recently used reply is evicted. Whoever was fetching it starts again.
_KEPT_REPLIES = 64
_KEPT_BYTES = 4 * MAX_STATE_BYTES
_FETCH_WINDOW = 8
_FETCH_TIMEOUTS = (0.1, 0.2, 0.4, 0.8)  # for each attempt at one segment; after the last, the fetch fails


def digest_version(data: bytes) -> int:
    """Return a version number made from a digest of `data`. It is small enough for peers whose integers are doubles."""
    return int.from_bytes(sha256(data).digest()[:6])


class ReplyCache:
    """Our recent replies.

    A reply's version is a digest of its content. So if several members answer one Interest at once, they never give the
    same name to different segments.
    """

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._kept: dict[Name, SignedSegments] = {}
        self._bytes = 0
        self._last: tuple[list[Entry], bytes] = ([], wire.deflate(wire.encode_state([])))

    def make(self, asked: Name, entries: list[Entry], number: int | None = None) -> bytes:
        """Make a reply to `asked`, and return its first segment. `number` is the version, if the Interest has one."""
        if entries != self._last[0]:  # many members tend to lack the same entries at the same time
            self._last = entries, wire.deflate(wire.encode_state(sorted(entries)))
        content = self._last[1]
        name = asked + version(digest_version(content) if number is None else number)
        if name not in self._kept:
            self._kept[name] = SignedSegments(name, content, SEGMENT_BYTES, _FRESHNESS_MS)
            self._bytes += len(content)
            while len(self._kept) > _KEPT_REPLIES or self._bytes > _KEPT_BYTES:
                self._bytes -= len(self._kept.pop(next(iter(self._kept))).content)
        first = self.segment(name, 0)
        assert first is not None
        return first

    def segment(self, name: Name, index: int) -> bytes | None:
        """Return a segment of the reply called `name`, which includes the version, or None if there is none."""
        reply = self._kept.pop(name, None)
        if reply is None:
            return None
        self._kept[name] = reply
        return reply.packet(self._trust, index)


class ReplyFetcher(msgspec.Struct, eq=False):
    """Fetches the rest of a reply, given one verified segment of it.

    Unless the fetch is cancelled, `_done` is called once: with the entries, or with None if the fetch fails.
    """

    _endpoint: Endpoint
    _trust: Trust
    _done: Callable[["ReplyFetcher", list[Entry] | None], None]
    stalled: bool = False  # whether the latest event was a failed Interest
    _open: bool = True
    _name: Name = b""  # of the reply, with its version
    _count: int = 0  # of its segments
    _next: int = 0  # the first segment that has not been asked for
    _bytes: int = 0
    _pieces: dict[int, bytes] = {}
    _pending: dict[int, Pending] = {}  # asked for, and not yet verified

    def start(self, asked: Name, data: Data) -> None:
        try:
            number, index = wire.read_segment(data.name[len(asked) :])
            self._count = read_number(data.final_block or b"", SEGMENT) + 1
            if not index < self._count <= wire.MAX_SEGMENTS:
                raise Malformed(f"segment {index} of a sync reply of {self._count}")
        except Malformed as error:
            self._refuse(data.name, error)
        else:
            self._name = asked + version(number)
            self._add(index, data)

    def cancel(self) -> None:
        self._open = False
        for pending in self._pending.values():
            pending.cancel()

    def _add(self, index: int, data: Data) -> None:
        self.stalled = False
        self._pending.pop(index, None)
        self._pieces[index] = data.content
        self._bytes += len(self._pieces[index])
        if self._bytes > 2 * MAX_STATE_BYTES:
            self._refuse(data.name, Malformed(f"a sync reply of over {2 * MAX_STATE_BYTES} bytes"))
        elif len(self._pieces) == self._count:
            self._assemble()
        else:
            while self._next < self._count and len(self._pending) < _FETCH_WINDOW:
                if self._next not in self._pieces:
                    self._request_segment(self._next, 0)
                self._next += 1

    def _assemble(self) -> None:
        try:
            content = b"".join(self._pieces[i] for i in range(self._count))
            entries = wire.decode_state(wire.inflate(content, MAX_STATE_BYTES))
        except Malformed as error:
            self._refuse(self._name, error)
        else:
            self._finish(entries)

    def _request_segment(self, index: int, tries: int) -> None:
        self._pending[index] = self._endpoint.express(
            self._name + segment(index),
            lambda data: self._trust.verify(data, partial(self._on_verified, index, data)),
            partial(self._on_fail, index, tries + 1),
            timeout=_FETCH_TIMEOUTS[tries],
        )

    def _on_verified(self, index: int, data: Data, signer: Signer | None) -> None:
        if signer is None:
            self._finish(None)
        elif self._open:
            self._add(index, data)

    def _on_fail(self, index: int, tries: int, why: Failure) -> None:
        self.stalled = True
        if tries < len(_FETCH_TIMEOUTS):
            self._request_segment(index, tries)
        else:
            self._finish(None)

    def _refuse(self, name: Name, error: Malformed) -> None:
        self._endpoint.drops.count("malformed", name, str(error))
        self._finish(None)

    def _finish(self, entries: list[Entry] | None) -> None:
        if self._open:
            self.cancel()
            self._done(self, entries)
