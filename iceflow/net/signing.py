"""What protocol code needs of trust: to sign what it publishes and to verify what it fetches."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Protocol

from iceflow.net.drops import Drops
from iceflow.net.name import Name
from iceflow.net.packet import DIGEST_SHA256, Data, make_data

SIGNATURE_BYTES = 600  # the most that signing adds to a packet: key name, signature and their framing
MAX_APP_BYTES = 200  # encoded; these two keep a key's name within that
MAX_NODE_BYTES = 100


@dataclass(frozen=True)
class Signer:
    """Who signed a verified packet. Without keys nobody is known, and `node` is None."""

    node: str | None
    admin: bool = False

    def may_speak_for(self, node: str | None) -> bool:
        return self.node is None or self.node == node


class Trust(Protocol):
    anchor_id: bytes  # tells trust anchors apart, and proves nothing; empty without keys
    certificate: bytes  # this process's own, for others to `learn`; empty without keys

    def sign(self, name: Name, content: bytes, *, freshness_ms: int = 0, final_block: Name | None = None) -> bytes:
        """An encoded Data packet. May be called from any thread."""

    def verify(self, data: Data, done: Callable[[Signer | None], None]) -> None:
        """Call `done` once, at once or after fetching a certificate: with None, after counting why, if it fails."""

    def learn(self, certificate: bytes) -> bool:
        """Take a certificate that came another way, and save fetching it. Returns whether it is trusted."""


class Insecure:
    """No keys: digests catch damage, and anyone can speak for anyone."""

    def __init__(self, drops: Drops) -> None:
        self.anchor_id = self.certificate = b""
        self._drops = drops

    def sign(self, name: Name, content: bytes, *, freshness_ms: int = 0, final_block: Name | None = None) -> bytes:
        return make_data(name, content, freshness_ms=freshness_ms, final_block=final_block)

    def verify(self, data: Data, done: Callable[[Signer | None], None]) -> None:
        if data.signer()[0] != DIGEST_SHA256:
            self._drops.count("untrusted key", data.name, "its sender uses keys, and this process has none")
            done(None)
        elif sha256(data.signed).digest() != data.signature:
            self._drops.count("bad signature", data.name)
            done(None)
        else:
            done(Signer(None, admin=True))

    def learn(self, certificate: bytes) -> bool:
        """Keeps nothing. Only a peer that has no certificate either can be understood."""
        return not certificate
