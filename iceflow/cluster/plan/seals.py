"""Signed entries of the flowgraph: plans and ballots. Any member could write an entry, but only one can sign it."""

from hashlib import sha256
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import msgspec

from iceflow.cluster.access import RunAccess
from iceflow.cluster.flowgraph.document import read_node
from iceflow.codec.messages import Message, decode, encode
from iceflow.model.errors import Malformed
from iceflow.net.packets.packet import Data


class Warrant(msgspec.Struct, frozen=True):
    """An admin's request to replace a node, which lets the node that it was put to decide without a majority.

    It holds for the rest of the run. That node's later plans take the place of the forced one in the flowgraph, and a
    node that has been away has to believe them.
    """

    request: bytes  # the signed packet
    certificate: bytes  # the admin's


class _WarrantTerms(msgspec.Struct):
    """The fields of an admin's request that make it a warrant."""

    verb: str
    decider: str


class SealedEntry(Message):
    """An entry may be larger than a packet, so the signed packet holds only its digest."""

    node: str
    content: bytes
    seal: bytes  # a Data packet whose name gives the node, the run, the entry's key and the plan's version
    certificate: bytes  # the node's at that time, since it may be gone by the time that the entry is read
    warrant: Warrant | None = None


class _Versioned(Protocol):
    version: int

    def encode(self) -> bytes: ...

    @classmethod
    def decode(cls, content: bytes) -> Self: ...


V = TypeVar("V", bound=_Versioned)


class Unsealed(NamedTuple, Generic[V]):
    """What a node has signed, and whether an admin has let that node decide by itself."""

    node: str
    value: V
    is_warranted: bool


def seal(access: RunAccess, node: str, key: str, value: _Versioned, warrant: Warrant | None = None) -> bytes:
    content, trust = value.encode(), access.trust
    packet = trust.sign(access.names.seal(node, key, value.version), sha256(content).digest())
    return encode(SealedEntry(node, content, packet, trust.certificate, warrant))


class SealReader(Generic[V]):
    """Verifies the entries of one kind, each only once for as long as it stays the same."""

    def __init__(self, access: RunAccess, kind: type[V]) -> None:
        self._access, self._kind = access, kind
        self._read: dict[str, tuple[bytes, Unsealed[V] | None]] = {}

    def read(self, key: str, entry: bytes) -> Unsealed[V] | None:
        """Return None for an entry that is refused, which is also counted."""
        if key not in self._read or self._read[key][0] != entry:
            try:
                self._read[key] = (entry, self._unseal(key, decode(entry, SealedEntry)))
            except Malformed as error:
                self._access.endpoint.drops.count("malformed", self._access.names.notices, str(error))
                self._read[key] = (entry, None)
        return self._read[key][1]

    def forget_refusals(self) -> None:
        """Have the refused entries verified again, since the cause may have been a clock that is now right."""
        self._read = {key: read for key, read in self._read.items() if read[1] is not None}

    def _unseal(self, key: str, entry: SealedEntry) -> Unsealed[V] | None:
        value, packet = self._kind.decode(entry.content), Data(entry.seal)
        name = self._access.names.seal(read_node(entry.node), key, value.version)
        if packet.name != name or packet.content != sha256(entry.content).digest():
            raise Malformed("an entry under the seal of another entry, run or node")
        if self._access.trust.verify_kept(packet, entry.certificate) is None:  # only that node's key may sign the name
            return None
        return Unsealed(entry.node, value, entry.warrant is not None and self._is_valid(entry.warrant, entry.node))

    def _is_valid(self, warrant: Warrant, node: str) -> bool:
        packet = Data(warrant.request)
        signer = self._access.trust.verify_kept(packet, warrant.certificate)
        if signer is None or not signer.admin:
            return False
        is_for_this_run = signer.node is None or packet.name.startswith(self._access.names.admin_request(signer.node))
        return is_for_this_run and decode(packet.content, _WarrantTerms) == _WarrantTerms("replace", node)
