"""Revocation of keys. An admin signs a statement that the keys issued to a node up to some time are invalid.

A statement includes the admin's certificate, so it can be verified whoever passes it on. It belongs to no particular
run.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from hashlib import sha256

import msgspec

from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.drops import DropCounter
from iceflow.net.packets.name import Name, generic, version
from iceflow.net.packets.packet import Data
from iceflow.net.security.certificate import NODE, Certificate, app_of, holder_of, issued_at, show_time
from iceflow.net.security.keys import RENEW_COMMAND
from iceflow.net.security.schema.checker import allows

log = logging.getLogger("iceflow")

REVOCATION = generic("revocation")


class _RevocationTerms(Message):
    """The content of the packet that the admin signs. `Revocation` describes the fields."""

    node: str
    until_ms: Count
    upheld: list[bytes]


class _RevocationStatement(Message):
    """The signed packet, and the certificate of the admin who signed it."""

    packet: bytes
    certificate: bytes


class Revocation(msgspec.Struct, frozen=True):
    """A verified statement."""

    node: str
    until_ms: int  # the node's certificates that were issued up to this Unix time are invalid
    upheld: list[bytes]  # digests of packets that stay valid: the node's plans, and the settings that it set
    admin: str
    statement: bytes

    @property
    def id(self) -> bytes:
        """A short digest, by which a process tells others that it has this revocation."""
        return sha256(generic(self.node) + version(self.until_ms)).digest()[:6]


def statement_name(app: Name, admin: str, node: str, until_ms: int) -> Name:
    return app + NODE + generic(admin) + REVOCATION + generic(node) + version(until_ms)


def revoked_key_error(node: str) -> ConfigError:
    return ConfigError(f"the key of node {node!r} has been revoked; issue a new one with {RENEW_COMMAND}")


class RevocationList:
    """The latest known revocation of each node. Only an admin's signature can add to it."""

    def __init__(self, anchor: Certificate, drops: DropCounter) -> None:
        self.by_node: dict[str, Revocation] = {}
        self.watchers: list[Callable[[], None]] = []  # called after a revocation has been added
        self._anchor = anchor
        self._app = app_of(anchor.name)
        self._drops = drops

    @property
    def ids(self) -> list[bytes]:
        return [revocation.id for revocation in self.by_node.values()]

    def statements(self, without: Collection[bytes] = ()) -> list[bytes]:
        """Return the statements, except those whose ids are in `without`."""
        return [revocation.statement for revocation in self.by_node.values() if revocation.id not in without]

    def voids(self, certificate: Name) -> bool:
        """Return whether the certificate with this name is revoked."""
        if not self.by_node:
            return False
        revocation = self.by_node.get(holder_of(self._app, certificate).node or "")
        return revocation is not None and issued_at(certificate) <= revocation.until_ms

    def upholds(self, node: str, packet: bytes) -> bool:
        """Return whether a packet that a revoked node signed stays valid."""
        return sha256(packet).digest() in self.by_node[node].upheld

    def add(self, statements: Iterable[bytes]) -> bool:
        """Add the statements that are new and valid, and count the invalid ones. Return whether any was added."""
        known, grown = set(self.statements()), False
        for statement in statements:
            if statement in known:
                continue
            try:
                revocation = self._read(statement)
            except Malformed as error:
                self._drops.count("bad revocation", detail=str(error))
                continue
            earlier = self.by_node.get(revocation.node)
            if earlier is None or earlier.until_ms < revocation.until_ms:
                self.by_node[revocation.node], grown = revocation, True
                until = show_time(revocation.until_ms / 1000)
                log.debug("the keys issued to node %r up to %s are revoked", revocation.node, until)
        for watcher in list(self.watchers) if grown else ():
            watcher()
        return grown

    def _read(self, statement: bytes) -> Revocation:
        """Verify a statement, or raise `Malformed`.

        The admin's certificate may have expired since. It must not be revoked, because its holder could backdate.
        """
        app, parts = self._app, decode(statement, _RevocationStatement)
        packet, certificate = Data(parts.packet), Certificate(parts.certificate)
        terms = decode(packet.content, _RevocationTerms)
        admin = holder_of(app, certificate.name).node or ""
        if not (self._anchor.signed(certificate.data) and certificate.signed(packet)):
            raise Malformed("a revocation that no key of this application signed")
        if packet.name != statement_name(app, admin, terms.node, terms.until_ms):
            raise Malformed("a revocation under the name of another")
        if not allows(packet.name[len(app) :], certificate.name[len(app) :]):
            raise Malformed(f"a revocation by node {admin!r}, which has no admin key")
        if terms.until_ms > certificate.not_after * 1000 or self.voids(certificate.name):
            raise Malformed(f"a revocation by node {admin!r}, whose key was expired or revoked")
        return Revocation(terms.node, terms.until_ms, terms.upheld, admin, statement)


def make_statement(
    app: Name,
    certificate: Certificate,
    sign: Callable[[Name, bytes], bytes],
    node: str,
    until_ms: int,
    upheld: list[bytes],
) -> bytes:
    name = statement_name(app, holder_of(app, certificate.name).node or "", node, until_ms)
    packet = sign(name, encode(_RevocationTerms(node, until_ms, upheld)))
    return encode(_RevocationStatement(packet, certificate.wire))
