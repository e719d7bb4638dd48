"""Small documents as `<name>/seg=<n>` packets that are each signed. A node encrypts them under keys of its own."""

from collections.abc import Callable
from functools import partial

from iceflow.model.errors import Malformed
from iceflow.net.fetching.content_keys import KEY_ID_BYTES, KeyFetcher, KeyMaker
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import SEGMENT, Name, read_number, segment, split
from iceflow.net.packets.packet import Data
from iceflow.net.security.cipher import decrypt, encrypt
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Request

_ENCRYPTED = b"\xc1"  # before the key id; no MessagePack document starts with this byte
_SEGMENT_BYTES = 7000
_MOST_SEGMENTS = 2048
_KEPT_DOCUMENTS = 8  # full: the oldest can no longer be fetched


class DocumentServer:
    """Answers for the last few documents that were added."""

    def __init__(self, trust: Trust, keys: KeyMaker) -> None:
        self._trust = trust
        self._keys = keys
        self._documents: dict[Name, tuple[bytes, dict[int, bytes]]] = {}

    def add(self, name: Name, content: bytes) -> None:
        if self._trust.encrypts:
            key = self._keys.use()
            content = _ENCRYPTED + key.id + encrypt(key.secret, content, self._keys.entropy)
        self._documents[name] = (content, {})
        if len(self._documents) > _KEPT_DOCUMENTS:
            del self._documents[next(iter(self._documents))]

    def answer(self, request: Request, make: Callable[[], bytes] | None = None) -> None:
        """`make` gives the content of a document whose first segment is asked for before it was added."""
        last = split(request.name)[-1]
        name, number = request.name[: -len(last)], read_number(last, SEGMENT)
        if name not in self._documents and make is not None and number == 0:
            self.add(name, make())
        content, signed = self._documents.get(name, (b"", {}))
        final = (len(content) - 1) // _SEGMENT_BYTES
        if number <= final:
            if number not in signed:
                part = content[number * _SEGMENT_BYTES : (number + 1) * _SEGMENT_BYTES]
                signed[number] = self._trust.sign(request.name, part, final_block=segment(final))
            request.reply(signed[number])


class DocumentFetcher:
    """Fetches a document that the node `signed_by` signed, until it has it or is cancelled.

    `hint` is the node's name in its run, under which it also hands out its keys. If `on_content` raises `Malformed`,
    that is counted, and the fetch ends.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        name: Name,
        on_content: Callable[[bytes], None],
        *,
        hint: Name,
        signed_by: str,
    ) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._name = name
        self._on_content = on_content
        self._node = hint
        self._ask_node = partial(PacketFetcher, endpoint, trust, hint=hint, signed_by=signed_by)
        self._parts: list[bytes] = []
        self._ask: PacketFetcher | KeyFetcher = self._ask_node(name + segment(0), self._on_segment)

    def cancel(self) -> None:
        self._ask.cancel()

    def _on_segment(self, data: Data, signer: Signer) -> None:
        final = read_number(data.final_block or b"", SEGMENT)
        if final >= _MOST_SEGMENTS:
            raise Malformed(f"a document of more than {_MOST_SEGMENTS} segments")
        self._parts.append(data.content)
        if len(self._parts) <= final:
            self._ask = self._ask_node(self._name + segment(len(self._parts)), self._on_segment)
        elif (content := b"".join(self._parts)).startswith(_ENCRYPTED):
            key_id, encrypted = content[1 : 1 + KEY_ID_BYTES], content[1 + KEY_ID_BYTES :]
            on_secret = partial(self._deliver, encrypted)
            self._ask = KeyFetcher(self._endpoint, self._trust, self._node, key_id, self._ask_node, on_secret)
        else:
            self._deliver(content)

    def _deliver(self, content: bytes, secret: bytes | None = None) -> None:
        try:
            self._on_content(content if secret is None else decrypt(secret, content))
        except Malformed as error:
            self._endpoint.drops.count("malformed", self._name, str(error))
