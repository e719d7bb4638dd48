"""The pending Interest table (PIT), which remembers who is waiting for which name.

Packets carry no addresses, so the PIT is how Data finds its way back. An entry has an in-record for each face that
asked, and an out-record for each face that the Interest was sent to. Many consumers of one name share an entry, and so
share one Data packet.

Each Interest carries a random nonce. An Interest that arrives with a known name and nonce has travelled in a loop.
"""

from collections.abc import Iterator

import msgspec

from iceflow.forwarder.faces import Face
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import Data, Interest, full_name
from iceflow.net.packets.prefixes import PrefixTable

_LONGEST_LIFETIME_MS = 3_600_000
_RECORD_BYTES = 1200  # the memory of an in-record and its share of an entry, besides two copies of the packet
_RESERVED_BYTES = 128 << 10  # a face may have this much pending however full the table is
_DEAD_SECONDS = 6.0
_DEAD_NONCES = 32768  # in each of two generations; when one is full, the older one is forgotten early


class InRecord:
    """The latest Interest from one downstream face."""

    __slots__ = ("bytes", "expires", "face", "interest", "token")

    def __init__(self, face: Face, interest: Interest, token: bytes | None, now: float) -> None:
        self.face = face
        self.interest = interest
        self.token = token
        lifetime_ms = interest.lifetime_ms
        self.expires = now + (lifetime_ms if lifetime_ms < _LONGEST_LIFETIME_MS else _LONGEST_LIFETIME_MS) / 1000
        self.bytes = 2 * len(interest.wire) + _RECORD_BYTES


class OutRecord(msgspec.Struct, gc=False):
    """The latest Interest that was sent to one upstream face. Repeats are held back for `hold` seconds after it."""

    nonce: bytes | None
    sent: float
    expires: float
    hold: float
    nack: int | None = None  # the reason, if the face has sent a Nack


class PitEntry(msgspec.Struct, eq=False):
    """All Interests with the same name, CanBePrefix and MustBeFresh. It expires when its last in-record does."""

    name: Name
    can_be_prefix: bool
    must_be_fresh: bool
    strategy_name: str = ""  # of the strategy that was in force when the latest Interest arrived
    expires: float = 0.0
    ins: dict[Face, InRecord] = {}
    outs: dict[Face, OutRecord] = {}

    def has_looped(self, face: Face, nonce: bytes | None) -> bool:
        """Return whether the nonce has been seen. A repeat on the face that first brought it does not count."""
        faces = [record.face for record in self.ins.values() if record.interest.nonce == nonce]
        return face not in faces if faces else any(out.nonce == nonce for out in self.outs.values())

    def is_renewed_by(self, face: Face, interest: Interest) -> bool:
        """Return whether the Interest would replace an in-record, and take no more memory than that one."""
        return face in self.ins and len(interest.wire) <= len(self.ins[face].interest.wire)

    def awaited(self, now: float) -> list[Face]:
        """Return the upstream faces that may still answer."""
        return [face for face, out in self.outs.items() if out.nack is None and out.expires > now and face.up]


class Pit:
    """The table itself. Expired entries stay until the forwarder removes them, so callers must check `expires`."""

    def __init__(self, face_bytes: int, total_bytes: int) -> None:
        self.bytes = 0
        self._face_bytes = face_bytes
        self._total_bytes = total_bytes
        self._exact: tuple[dict[Name, PitEntry], ...] = ({}, {})  # indexed by MustBeFresh, as is `_prefixed`
        self._prefixed: tuple[PrefixTable[PitEntry], ...] = (PrefixTable(), PrefixTable())
        self._tables = (self._exact, tuple(table.entries for table in self._prefixed))  # indexed by CanBePrefix
        self._with_digest: set[PitEntry] = set()  # while there is none, arriving Data need not be hashed

    def __len__(self) -> int:
        return sum(len(table) for tables in self._tables for table in tables)

    def __iter__(self) -> Iterator[PitEntry]:
        return iter([entry for tables in self._tables for table in tables for entry in table.values()])

    def find(self, interest: Interest) -> PitEntry | None:
        return self._tables[interest.can_be_prefix][interest.must_be_fresh].get(interest.name)

    def has_room(self, face: Face) -> bool:
        used = face.pending_bytes
        return used < _RESERVED_BYTES or (used < self._face_bytes and self.bytes < self._total_bytes)

    def insert(self, interest: Interest) -> PitEntry:
        entry = PitEntry(interest.name, interest.can_be_prefix, interest.must_be_fresh)
        if interest.has_implicit_digest:
            self._with_digest.add(entry)
        if entry.can_be_prefix:
            self._prefixed[entry.must_be_fresh].put(entry.name, entry)
        else:
            self._exact[entry.must_be_fresh][entry.name] = entry
        return entry

    def add_record(self, entry: PitEntry, record: InRecord) -> None:
        face = record.face
        if face in entry.ins:
            self.remove_record(entry, face)
        entry.ins[face] = record
        if record.expires > entry.expires:
            entry.expires = record.expires
        face.pending[entry] = None
        face.pending_bytes += record.bytes
        self.bytes += record.bytes

    def remove_record(self, entry: PitEntry, face: Face) -> None:
        size = entry.ins.pop(face).bytes
        del face.pending[entry]
        face.pending_bytes -= size
        self.bytes -= size
        entry.expires = max([record.expires for record in entry.ins.values()], default=0.0)

    def remove(self, entry: PitEntry) -> None:
        for face, record in entry.ins.items():
            del face.pending[entry]
            face.pending_bytes -= record.bytes
            self.bytes -= record.bytes
        self._with_digest.discard(entry)
        if entry.can_be_prefix:
            self._prefixed[entry.must_be_fresh].remove(entry.name)
        else:
            del self._exact[entry.must_be_fresh][entry.name]

    def matching(self, data: Data) -> list[PitEntry]:
        """Return the entries that `data` satisfies. MustBeFresh restricts only answers from a cache."""
        name = full_name(data.name, data.wire) if self._with_digest else data.name
        found = []
        for table in self._exact:
            if data.name in table:
                found.append(table[data.name])
            if self._with_digest and name in table:
                found.append(table[name])
        for prefixes in self._prefixed:
            if prefixes.entries:
                found += prefixes.along(name)
        return found


class DeadNonces:
    """Remembers the nonces of Interests for 6 to 12 s after they left the PIT, in case a copy is still looping."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()
        self._next_rotation = 0.0

    def add(self, name: Name, nonce: bytes | None, now: float) -> None:
        if now >= self._next_rotation or len(self._new) >= _DEAD_NONCES:
            self._rotate(now)
        self._new.add(hash((name, nonce)))

    def has(self, name: Name, nonce: bytes | None, now: float) -> bool:
        if now >= self._next_rotation:
            self._rotate(now)
        key = hash((name, nonce))
        return key in self._new or key in self._old

    def _rotate(self, now: float) -> None:
        self._old = self._new if now < self._next_rotation + _DEAD_SECONDS else set()
        self._new = set()
        self._next_rotation = now + _DEAD_SECONDS
