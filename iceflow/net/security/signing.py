"""What protocol code needs of trust: to sign, to verify, and to keep things from those who hold no key."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Protocol

from iceflow.model.errors import Malformed
from iceflow.net.drops import DropCounter
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import DIGEST_SHA256, Data, make_data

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
    encrypts: bool  # whether records and state are encrypted before they leave this process
    revocations: int  # rises when it learns of a revoked key; may be read from any thread
    content_keys: dict[Name, bytes]  # those that this process has fetched

    def entropy(self, size: int, /) -> bytes:
        """Random bytes for keys and nonces. May be called from any thread."""

    def sign(self, name: Name, content: bytes, *, freshness_ms: int = 0, final_block: Name | None = None) -> bytes:
        """An encoded Data packet. May be called from any thread."""

    def verify(self, data: Data, done: Callable[[Signer | None], None]) -> None:
        """Call `done` once, at once or after fetching a certificate: with None, after counting why, if it fails."""

    def learn(self, certificate: bytes) -> bool:
        """Take a certificate that came another way, and save fetching it. Returns whether it is trusted."""

    def is_revoked(self, certificate: bytes) -> bool: ...

    def encrypt_for(
        self, certificate: bytes, content: bytes, done: Callable[[bytes], None], *, node: str | None = None
    ) -> None:
        """Call `done` with `content` in a form that only the certificate's holder can read.

        It is never called unless the certificate is trusted and, if `node` is given, was issued to that node.
        """

    def decrypt(self, encrypted: bytes) -> bytes:
        """What was encrypted for this process's certificate. Raises `Malformed` for anything else."""


class Insecure:
    """No keys: digests catch damage, and anyone can speak for anyone."""

    def __init__(self, drops: DropCounter) -> None:
        self.anchor_id = self.certificate = b""
        self.encrypts = False
        self.revocations = 0
        self.content_keys: dict[Name, bytes] = {}
        self._drops = drops

    def entropy(self, size: int, /) -> bytes:
        return os.urandom(size)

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

    def is_revoked(self, certificate: bytes) -> bool:
        return False

    def encrypt_for(
        self, certificate: bytes, content: bytes, done: Callable[[bytes], None], *, node: str | None = None
    ) -> None:
        self._drops.count("untrusted key", detail="a content key was asked for, but this process has no keys")

    def decrypt(self, encrypted: bytes) -> bytes:
        raise Malformed("something that was encrypted with keys, and this process has none")
