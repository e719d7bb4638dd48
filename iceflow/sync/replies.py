"""Sync replies as signed segments: making and keeping ours, fetching and verifying those of others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import SEGMENT, Name, read_number, segment, version
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending
from iceflow.sync.wire import (
    MAX_SEGMENTS,
    MAX_STATE_BYTES,
    SEGMENT_BYTES,
    Entry,
    decode_state,
    deflate,
    encode_state,
    inflate,
    read_segment,
)

_FRESHNESS_MS = 10  # any longer, and caches lead a latecomer through past states one at a time
_KEPT_REPLIES = 64  # either full: the one least lately used goes, and whoever was fetching it starts again
_KEPT_BYTES = 4 * MAX_STATE_BYTES
_FETCH_WINDOW = 8
_FETCH_TIMEOUTS = (0.1, 0.2, 0.4, 0.8)  # of the tries for one segment; after the last the fetch fails


def digest_version(data: bytes) -> int:
    """Small enough for peers whose integers are doubles."""
    return int.from_bytes(sha256(data).digest()[:6])


@dataclass(slots=True)
class _Reply:
    content: bytes
    signed: dict[int, bytes] = field(default_factory=dict)
    certificate: bytes = b""  # of the key that signed them


class ReplyCache:
    """Our recent replies. A segment is signed when it is first asked for.

    The version is a digest of the content, so members that answer one Interest at once never give one name to
    different segments.
    """

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._kept: dict[Name, _Reply] = {}
        self._bytes = 0
        self._last: tuple[list[Entry], bytes] = ([], deflate(encode_state([])))

    def make(self, asked: Name, entries: list[Entry], number: int | None = None) -> bytes:
        """The first segment of a reply to `asked`. `number` is the version, if the asker chose it."""
        if entries != self._last[0]:  # askers tend to come in crowds that lack the same
            self._last = entries, deflate(encode_state(sorted(entries)))
        content = self._last[1]
        name = asked + version(digest_version(content) if number is None else number)
        if name not in self._kept:
            self._kept[name] = _Reply(content)
            self._bytes += len(content)
            while len(self._kept) > _KEPT_REPLIES or self._bytes > _KEPT_BYTES:
                self._bytes -= len(self._kept.pop(next(iter(self._kept))).content)
        first = self.segment(name, 0)
        assert first is not None
        return first

    def segment(self, name: Name, index: int) -> bytes | None:
        """A segment of the reply whose name, with its version, is `name`."""
        reply = self._kept.pop(name, None)
        if reply is None:
            return None
        self._kept[name] = reply
        if reply.certificate is not self._trust.certificate:
            reply.signed, reply.certificate = {}, self._trust.certificate
        last = (len(reply.content) - 1) // SEGMENT_BYTES
        if index <= last and index not in reply.signed:
            piece = reply.content[index * SEGMENT_BYTES : (index + 1) * SEGMENT_BYTES]
            reply.signed[index] = self._trust.sign(
                name + segment(index), piece, freshness_ms=_FRESHNESS_MS, final_block=segment(last)
            )
        return reply.signed.get(index)


class ReplyFetcher:
    """The rest of a reply of which one verified segment has come.

    `done` is called once, unless the fetch is cancelled: with the entries if every segment verified, else with None.
    """

    def __init__(
        self, endpoint: Endpoint, trust: Trust, done: Callable[["ReplyFetcher", list[Entry] | None], None]
    ) -> None:
        self.stalled = False  # the last thing that happened was a timeout
        self._endpoint = endpoint
        self._trust = trust
        self._done = done
        self._open = True
        self._name = b""
        self._count = 0
        self._next = 0
        self._bytes = 0
        self._pieces: dict[int, bytes] = {}
        self._pending: dict[int, Pending] = {}  # asked for, and not yet verified

    def start(self, asked: Name, data: Data) -> None:
        try:
            number, index = read_segment(data.name[len(asked) :])
            self._count = read_number(data.final_block or b"", SEGMENT) + 1
            if not index < self._count <= MAX_SEGMENTS:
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
                    self._ask(self._next, 0)
                self._next += 1

    def _assemble(self) -> None:
        try:
            entries = decode_state(inflate(b"".join(self._pieces[i] for i in range(self._count)), MAX_STATE_BYTES))
        except Malformed as error:
            self._refuse(self._name, error)
        else:
            self._finish(entries)

    def _ask(self, index: int, tries: int) -> None:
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
            self._ask(index, tries)
        else:
            self._finish(None)

    def _refuse(self, name: Name, error: Malformed) -> None:
        self._endpoint.drops.count("malformed", name, str(error))
        self._finish(None)

    def _finish(self, entries: list[Entry] | None) -> None:
        if self._open:
            self.cancel()
            self._done(self, entries)
