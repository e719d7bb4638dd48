"""The pending Interest table and the dead nonce list."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from iceflow.forwarder.faces import Face
from iceflow.forwarder.tables.cache import full_name
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import Data, Interest
from iceflow.net.packets.prefixes import PrefixTable

if TYPE_CHECKING:
    from iceflow.forwarder.strategy import Strategy

_LONGEST_LIFETIME_MS = 3_600_000
_RECORD_BYTES = 1200  # what an in-record and its share of an entry take, besides two copies of the packet
_RESERVED_BYTES = 128 << 10  # what a face may have pending however full the table is
_DEAD_SECONDS = 6.0
_DEAD_NONCES = 32768  # in each of two generations; full: the older one is forgotten early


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


class OutRecord:
    """The latest Interest sent to one upstream face, which is spared a repeat for `hold` seconds."""

    __slots__ = ("expires", "hold", "nack", "nonce", "sent")

    def __init__(self, nonce: bytes | None, sent: float, expires: float, hold: float) -> None:
        self.nonce = nonce
        self.sent = sent
        self.expires = expires
        self.hold = hold
        self.nack: int | None = None


class PitEntry:
    """All Interests of one name, CanBePrefix and MustBeFresh. It lasts as long as its latest in-record."""

    __slots__ = ("can_be_prefix", "expires", "ins", "must_be_fresh", "name", "outs", "strategy")

    def __init__(self, interest: Interest, strategy: "Strategy") -> None:
        self.name = interest.name
        self.can_be_prefix = interest.can_be_prefix
        self.must_be_fresh = interest.must_be_fresh
        self.strategy = strategy
        self.expires = 0.0
        self.ins: dict[Face, InRecord] = {}
        self.outs: dict[Face, OutRecord] = {}

    def has_looped(self, face: Face, nonce: bytes | None) -> bool:
        """Whether the nonce is known, other than as a repeat on the face that first brought it."""
        faces = [record.face for record in self.ins.values() if record.interest.nonce == nonce]
        return face not in faces if faces else any(out.nonce == nonce for out in self.outs.values())

    def awaited(self, now: float) -> list[Face]:
        """The upstream faces that may still answer."""
        return [face for face, out in self.outs.items() if out.nack is None and out.expires > now and face.up]


class Pit:
    """Expired entries stay until they are met or swept, so whoever uses one checks its times."""

    def __init__(self, face_bytes: int, total_bytes: int) -> None:
        self.bytes = 0
        self._face_bytes = face_bytes
        self._total_bytes = total_bytes
        self._exact: tuple[dict[Name, PitEntry], ...] = ({}, {})  # by MustBeFresh
        self._prefixed: tuple[PrefixTable[PitEntry], ...] = (PrefixTable(), PrefixTable())
        self._tables = (self._exact, tuple(table.entries for table in self._prefixed))  # by CanBePrefix
        self._with_digest: set[PitEntry] = set()

    def __len__(self) -> int:
        return sum(len(table) for tables in self._tables for table in tables)

    def __iter__(self) -> Iterator[PitEntry]:
        return iter([entry for tables in self._tables for table in tables for entry in table.values()])

    def find(self, interest: Interest) -> PitEntry | None:
        return self._tables[interest.can_be_prefix][interest.must_be_fresh].get(interest.name)

    def has_room(self, face: Face) -> bool:
        used = face.pending_bytes
        return used < _RESERVED_BYTES or (used < self._face_bytes and self.bytes < self._total_bytes)

    def insert(self, interest: Interest, strategy: "Strategy") -> PitEntry:
        entry = PitEntry(interest, strategy)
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
        """The entries that `data` satisfies. Freshness is a matter for caches only."""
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
    """Remembers Interests that have left the PIT for 6 to 12 s, in case a copy is still going round."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()
        self._turn = 0.0

    def add(self, name: Name, nonce: bytes | None, now: float) -> None:
        if now >= self._turn or len(self._new) >= _DEAD_NONCES:
            self._rotate(now)
        self._new.add(hash((name, nonce)))

    def has(self, name: Name, nonce: bytes | None, now: float) -> bool:
        if now >= self._turn:
            self._rotate(now)
        key = hash((name, nonce))
        return key in self._new or key in self._old

    def _rotate(self, now: float) -> None:
        self._old = self._new if now < self._turn + _DEAD_SECONDS else set()
        self._new = set()
        self._turn = now + _DEAD_SECONDS
