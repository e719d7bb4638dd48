"""`Trust`, the interface through which protocol code signs, verifies and encrypts, and its form without keys."""

import os
from collections.abc import Callable
from hashlib import sha256
from typing import Protocol

import msgspec

from iceflow.model.errors import Malformed
from iceflow.net.drops import DropCounter
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import DIGEST_SHA256, Data, make_data

SIGNATURE_BYTES = 600  # the most that signing adds to a packet: key name, signature and their framing
MAX_APP_BYTES = 200  # encoded; with MAX_NODE_BYTES, this keeps a key's name within SIGNATURE_BYTES
MAX_NODE_BYTES = 100


class Signer(msgspec.Struct, frozen=True):
    """The node that signed a verified packet. In a run without keys the signer is unknown, and `node` is None."""

    node: str | None
    admin: bool = False

    def may_speak_for(self, node: str | None) -> bool:
        return self.node is None or self.node == node


class Trust(Protocol):
    """A process's keys, and its means of checking other processes' keys. `KeyedTrust` and `Insecure` implement it."""

    anchor_id: bytes  # identifies the trust anchor, but proves nothing; empty without keys
    certificate: bytes  # this process's own certificate, which others can `learn`; empty without keys
    encrypts: bool  # whether records and state are encrypted before they leave this process
    revocations: int  # rises whenever a key is found to be revoked; may be read from any thread
    content_keys: dict[Name, bytes]  # the content keys that this process has fetched

    def entropy(self, size: int, /) -> bytes:
        """Return random bytes for keys and nonces. May be called from any thread."""

    def sign(
        self, name: Name, content: bytes, *, freshness_ms: int = 0, final_block: Name | None = None, time_ms: int = 0
    ) -> bytes:
        """Return a signed and encoded Data packet. May be called from any thread."""

    def verify(self, data: Data, done: Callable[[Signer | None], None]) -> None:
        """Call `done` once with the signer, either at once or after fetching a certificate.

        If the packet is refused, the reason is counted and `done` gets None.
        """

    def verify_kept(self, data: Data, certificate: bytes) -> Signer | None:
        """Verify a packet that has been kept with its signer's certificate. That may have expired since."""

    def learn(self, certificate: bytes) -> bool:
        """Take a certificate that arrived in a message, to save fetching it. Return whether it is trusted."""

    def is_revoked(self, certificate: bytes) -> bool: ...

    def encrypt_for(
        self, certificate: bytes, content: bytes, done: Callable[[bytes], None], *, node: str | None = None
    ) -> None:
        """Call `done` with `content` encrypted so that only the holder of `certificate` can read it.

        `done` is never called if the certificate is not trusted, or if `node` is given and it is another node's.
        """

    def decrypt(self, encrypted: bytes) -> bytes:
        """Decrypt what was encrypted for this process's certificate. Raise `Malformed` for anything else."""


class Insecure:
    """The `Trust` of a process without keys. Digests reveal damage, but anyone can pose as any node."""

    def __init__(self, drops: DropCounter) -> None:
        self.anchor_id = self.certificate = b""
        self.encrypts = False
        self.revocations = 0
        self.content_keys: dict[Name, bytes] = {}
        self._drops = drops

    def entropy(self, size: int, /) -> bytes:
        return os.urandom(size)

    def sign(
        self, name: Name, content: bytes, *, freshness_ms: int = 0, final_block: Name | None = None, time_ms: int = 0
    ) -> bytes:
        return make_data(name, content, freshness_ms=freshness_ms, final_block=final_block, time_ms=time_ms)

    def verify(self, data: Data, done: Callable[[Signer | None], None]) -> None:
        if data.signer()[0] != DIGEST_SHA256:
            self._drops.count("untrusted key", data.name, "its sender uses keys, and this process has none")
            done(None)
        elif sha256(data.signed).digest() != data.signature:
            self._drops.count("bad signature", data.name)
            done(None)
        else:
            done(Signer(None, admin=True))

    def verify_kept(self, data: Data, certificate: bytes) -> Signer | None:
        signers: list[Signer | None] = []
        self.verify(data, signers.append)
        return signers[0]

    def learn(self, certificate: bytes) -> bool:
        """Accept only a peer that has no certificate either."""
        return not certificate

    def is_revoked(self, certificate: bytes) -> bool:
        return False

    def encrypt_for(
        self, certificate: bytes, content: bytes, done: Callable[[bytes], None], *, node: str | None = None
    ) -> None:
        self._drops.count("untrusted key", detail="a content key was asked for, but this process has no keys")

    def decrypt(self, encrypted: bytes) -> bytes:
        raise Malformed("something that was encrypted with keys, and this process has none")
