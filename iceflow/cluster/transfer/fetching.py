"""Fetching the parts of one store."""

from collections.abc import Callable
from functools import partial

from iceflow.cluster.access import RunAccess
from iceflow.cluster.transfer.parts import KEY_ID, PartHeader
from iceflow.codec.messages import decode
from iceflow.net.fetching.content_keys import KeyFetcher
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.fetching.segments import SegmentFetcher, WantedObject
from iceflow.net.packets.name import Name, digits
from iceflow.net.packets.packet import Data
from iceflow.net.security.cipher import decrypt_repeatable
from iceflow.net.security.signing import Signer


class PartFetcher:
    """Fetches one part from `node` for each call of `fetch_next`, and gives it to `on_part`."""

    def __init__(self, access: RunAccess, node: str, prefix: Name, on_part: Callable[[bytes], None]) -> None:
        hint = access.names.hint(node)
        self._access, self._prefix, self._on_part = access, prefix, on_part
        self._segments = SegmentFetcher(access.endpoint, lambda: hint)
        self._ask_sender = partial(PacketFetcher, access.endpoint, access.trust, hint=hint, signed_by=node)
        self._asking: PacketFetcher | KeyFetcher | None = None
        self._number = 0  # of the part that is being fetched

    def fetch_next(self) -> None:
        self._number += 1
        self._asking = self._ask_sender(self._prefix + digits(self._number), self._on_header)

    def cancel(self) -> None:
        self._segments.clear()
        if self._asking is not None:
            self._asking.cancel()

    def _on_header(self, data: Data, signer: Signer) -> None:
        header, access = decode(data.content, PartHeader), self._access

        def fetch(secret: bytes | None) -> None:
            self._segments.fetch(WantedObject(data.name, header.segments, header.digest, partial(on_content, secret)))

        def on_content(secret: bytes | None, content: bytes) -> None:
            self._on_part(content if secret is None else decrypt_repeatable(secret, content, digits(self._number)))

        if header.encrypted:
            self._asking = KeyFetcher(access.endpoint, access.trust, self._prefix, KEY_ID, self._ask_sender, fetch)
        else:
            fetch(None)
