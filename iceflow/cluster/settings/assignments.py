"""An assignment is an admin's signed statement that gives some settings new values, under one version."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, NamedTuple, Self

import msgspec

from iceflow.cluster.access import RunAccess
from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.codec.messages import Message, decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.parameters.settings import StoredSetting
from iceflow.net.packets.name import version
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Trust


class _AssignmentTerms(Message):
    """The content of the signed packet."""

    version: Annotated[int, msgspec.Meta(ge=1)]
    values: dict[str, tuple[str, str]]  # for each setting, the text of its value and the name of its type


class _SignedAssignment(Message):
    packet: bytes
    certificate: bytes  # the admin's, who is not there to be asked for it later


class _SettingsEntry(Message):
    """A node's entry in the flowgraph."""

    assignments: list[bytes]


class Assignment(NamedTuple):
    """An assignment that has been decoded, but not verified."""

    values: dict[str, StoredSetting]
    packet: Data
    certificate: bytes

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        signed = decode(encoded, _SignedAssignment)
        packet = Data(signed.packet)
        terms = decode(packet.content, _AssignmentTerms)
        values = {name: StoredSetting(terms.version, *value, encoded) for name, value in terms.values.items()}
        return cls(values, packet, signed.certificate)

    def verify(self, access: RunAccess) -> None:
        """Raise `Malformed` unless an admin has signed it for this run. That key may have expired since."""
        signer = access.trust.verify_kept(self.packet, self.certificate)
        if signer is None or not signer.admin:
            raise Malformed("settings that no trusted admin has signed")
        if signer.node is not None and not self.packet.name.startswith(access.names.assignments(signer.node)):
            raise Malformed("settings for another run")


def sign_assignment(access: RunAccess, admin: str, number: int, values: dict[str, tuple[str, str]]) -> bytes:
    """Return an encoded assignment with the version `number`. `values` has the text and the type's name of each."""
    name = access.names.assignments(admin) + version(number)
    packet = access.trust.sign(name, encode(_AssignmentTerms(number, values)))
    return encode(_SignedAssignment(packet, access.trust.certificate))


def encode_entry(assignments: Iterable[bytes]) -> bytes:
    return encode(_SettingsEntry(sorted(assignments)))


def decode_entry(entry: bytes) -> list[bytes]:
    return decode(entry, _SettingsEntry).assignments


def packets_in_force(trust: Trust, admin: str, flowgraph: Flowgraph) -> list[bytes]:
    """Return the signed packets of the assignments by `admin` that hold the latest value of some setting."""
    latest: dict[str, tuple[StoredSetting, bytes]] = {}
    for assignment in _readable_assignments(flowgraph):
        signer = trust.verify_kept(assignment.packet, assignment.certificate)
        if signer is not None and signer.admin and signer.node == admin:
            for name, value in assignment.values.items():
                found = (value, assignment.packet.wire)
                latest[name] = max(latest.get(name, found), found)
    return sorted({packet for _, packet in latest.values()})


def _readable_assignments(flowgraph: Flowgraph) -> Iterator[Assignment]:
    for entry in flowgraph.settings.values():
        with suppress(Malformed):
            yield from map(Assignment.decode, decode_entry(entry))
