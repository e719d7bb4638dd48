"""The forwarding pipelines. Frames come in through `receive` and leave through faces; nothing here does I/O."""

from collections.abc import Callable
from random import Random

from iceflow.forwarder.control.management import Management
from iceflow.forwarder.control.neighbours import GREETING, Neighbours
from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Limits
from iceflow.forwarder.strategy import BestRoute, Multicast, Strategy
from iceflow.forwarder.tables.cache import ContentStore
from iceflow.forwarder.tables.pit import DeadNonces, InRecord, OutRecord, Pit, PitEntry
from iceflow.forwarder.tables.routes import Routes
from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm, Clock
from iceflow.net.drops import DropCounter
from iceflow.net.packets.link import CONGESTION, LP_PACKET, Frame
from iceflow.net.packets.name import Name, generic
from iceflow.net.packets.packet import DATA, INTEREST, Data, Interest
from iceflow.net.packets.prefixes import PrefixTable
from iceflow.net.packets.tlv import read, tlv
from iceflow.net.transport.address import Address
from iceflow.net.transport.commands import MANAGEMENT

LOCALHOST = generic("localhost")
LOCALHOP = generic("localhop")

_SCOPES = (LOCALHOST, LOCALHOP)
_BARE = Frame(b"")  # the headers of a packet that has none
_FIRST_FACE_ID = 256  # NFD reserves those below
_SWEEP_SECONDS = 0.5
_REVIEW_SECONDS_PER_ENTRY = 5e-5  # so that a stream of route changes cannot keep the forwarder walking its PIT


class Forwarder:
    strategy_types: tuple[type[Strategy], ...] = (BestRoute, Multicast)  # the first is the default

    def __init__(self, clock: Clock, random: Random, limits: Limits | None = None) -> None:
        self.clock = clock
        self.random = random
        self.limits = limits = limits or Limits()
        self.drops = DropCounter()
        self.faces: dict[int, Face] = {}
        self.routes = Routes(clock, self._on_route_change)
        self.pit = Pit(limits.pending_bytes_per_face, limits.pending_bytes)
        self.cache = ContentStore(limits.cache_bytes)
        self.strategies = {kind.name: kind(self) for kind in self.strategy_types}
        self.choices: PrefixTable[Strategy] = PrefixTable()
        self._default = self.strategies[self.strategy_types[0].name]
        self.choices.put(b"", self._default)
        self.neighbours = Neighbours(self)
        self.management = Management(self)
        self.dial: Callable[[Address], Face] | None = None  # makes a permanent face; set by whoever owns sockets
        self.satisfied = self.unsatisfied = 0
        self._last_face_id = _FIRST_FACE_ID - 1
        self._dead = DeadNonces()
        self._sweep_alarm = Alarm(clock, self._sweep)
        self._sweeping = False
        self._review_alarm = Alarm(clock, self._review)

    def close(self) -> None:
        for face in list(self.faces.values()):
            self.remove_face(face)
        self._sweep_alarm.cancel()
        self._review_alarm.cancel()

    def add_face(self, face: Face) -> Face:
        self._last_face_id += 1
        face.id = face.peer = self._last_face_id
        self.faces[face.id] = face
        return face

    def remove_face(self, face: Face) -> None:
        """Close the face. Its routes and its pending Interests go with it."""
        if self.faces.pop(face.id, None) is not None:
            self.set_up(face, False)
            self.routes.remove_face(face)
            self.management.retire(face)
            face.hang_up()

    def set_up(self, face: Face, up: bool) -> None:
        """A face that is down keeps its routes but is not a next hop."""
        face.up = up
        if up:
            for entry in self.pit:  # a new connection has seen none of them
                entry.outs.pop(face, None)
        else:
            for entry in list(face.pending):
                self._withdraw(entry, face)
        self.routes.changed()

    def receive(self, face: Face, wire: bytes) -> None:
        """Handle one link-layer frame, whatever its bytes."""
        face.in_bytes += len(wire)
        try:
            frame, packet = _BARE, wire
            if wire and wire[0] == LP_PACKET:
                frame = Frame(wire)
                packet = frame.packet
                if frame.count > 1:
                    raise Malformed("a fragment on a stream")
            if not packet:
                return
            if packet[0] == DATA:
                face.in_data += 1
                self.on_data(face, Data(packet), frame)
            elif packet[0] != INTEREST:
                # A web page can make a browser send HTTP to a port on loopback, with a command in the request's body.
                face.local = face.local and not face.uri.startswith("tcp")
                raise Malformed(f"a packet of type {packet[0]}")
            elif frame.nack is None:
                face.in_interests += 1
                self.on_interest(face, Interest(packet), frame.token)
            else:
                face.in_nacks += 1
                self.on_nack(face, Interest(packet), frame.nack)
        except Malformed as error:
            self.drops.count("malformed", detail=f"{error}, from {face.uri}")

    def on_interest(self, face: Face, interest: Interest, token: bytes | None) -> None:
        name = interest.name
        if name[0] >= 253 or name[1:2] >= b"\xfd":
            _require_shortest_form(name)
        if interest.hop_limit_at is not None:
            wire, at = interest.wire, interest.hop_limit_at
            if not wire[at]:
                self.drops.count("hop limit", name, routine=True)
                return
            interest.wire = wire[:at] + bytes((wire[at] - 1,)) + wire[at + 1 :]
        if name.startswith(_SCOPES) and self._ends_here(face, interest, token):
            return
        if interest.nonce is None:
            interest = interest.with_nonce(self.random.randbytes(4))
        now, pit = self.clock.now(), self.pit
        entry = pit.find(interest)
        if entry is not None and entry.expires <= now:
            self._abandon(entry, now)
            entry = None
        if self._dead.has(name, interest.nonce, now) or (entry is not None and entry.has_looped(face, interest.nonce)):
            self.drops.count("loop", name, routine=True)
            self.strategy_for(name).on_loop(face, interest, token)
            return
        if entry is None and (cached := self.cache.find(interest, now)) is not None:
            self.satisfied += 1
            face.send_data(cached, token, now)
            return
        if not pit.has_room(face) and not self._renews(entry, face, interest):
            self.drops.count("too many pending", name, f"from {face.uri}")
            face.send_nack(interest.wire, token, CONGESTION)
            return
        if entry is None:
            entry = pit.insert(interest, self.strategy_for(name))
            if not self._sweeping:
                self._sweeping = True
                self._sweep_alarm.within(_SWEEP_SECONDS)
        else:
            entry.strategy = self.strategy_for(name)
        record = InRecord(face, interest, token, now)
        joins = bool(entry.outs) and face not in entry.ins and self._is_under_way(entry, record, now)
        pit.add_record(entry, record)
        if not joins:
            entry.strategy.on_interest(entry, record, now)

    def on_data(self, face: Face, data: Data, frame: Frame) -> None:
        private = data.name.startswith(LOCALHOST)
        if private and not face.local:
            self.drops.count("out of scope", data.name, f"from {face.uri}")
            return
        now = self.clock.now()
        downstream: dict[tuple[Face, bytes | None], None] = {}
        solicited = False
        for entry in self.matching(face, data, frame.token):
            if entry.expires <= now:
                continue
            solicited = True
            self.satisfied += 1
            self.pit.remove(entry)
            if len(entry.outs) > 1 or entry.must_be_fresh:  # a copy may yet come round, and find nothing cached
                self._bury(entry, now)
            for record in entry.ins.values():
                if record.expires > now and record.face.peer != face.peer:
                    downstream[record.face, record.token] = None
        if not solicited:
            self.on_unsolicited(face, data, now)
            return
        for out, token in downstream:
            if out.local or not private:
                out.send_data(data.wire, token, now, frame.congested)
        if not private and not frame.no_cache:  # nothing private is cached, so no look-up has a scope to check
            self.cache.add(data, now)

    def on_unsolicited(self, face: Face, data: Data, now: float) -> None:
        if data.name.startswith(GREETING):
            self.neighbours.on_answer(face, data)
        else:
            self.drops.count("unsolicited", data.name, routine=True)

    def on_nack(self, face: Face, interest: Interest, reason: int) -> None:
        entry = self.pit.find(interest)
        out = None if entry is None else entry.outs.get(face)
        if entry is None or out is None or out.nonce != interest.nonce:
            self.drops.count("stale nack", interest.name, routine=True)
            return
        out.nack = reason
        entry.strategy.on_nack(entry, self.clock.now())

    def on_record_expired(self, entry: PitEntry, face: Face) -> None:
        self.pit.remove_record(entry, face)

    def matching(self, face: Face, data: Data, token: bytes | None) -> list[PitEntry]:
        """The entries that Data from `face` satisfies. This forwarder sends no PitTokens, so it expects none."""
        return self.pit.matching(data)

    def strategy_for(self, name: Name) -> Strategy:
        return self.choices.longest(name) or self._default

    def next_hops(self, entry: PitEntry, record: InRecord) -> list[Face]:
        """Where the record's Interest may go, the cheapest first: never back, and never out of its scope."""
        interest, source = record.interest, record.face
        hops = self.routes.next_hops(interest)
        if len(hops) != 1 or hops[0].peer == source.peer:
            hops = [face for face in hops if face.peer != source.peer]
        if entry.name.startswith(LOCALHOST if source.local else _SCOPES) or (
            interest.hop_limit_at is not None and not interest.wire[interest.hop_limit_at]
        ):
            return [face for face in hops if face.local]
        return hops

    def forward(self, entry: PitEntry, record: InRecord, face: Face, now: float, hold: float) -> None:
        interest = record.interest
        if face in entry.outs and entry.outs[face].nonce != interest.nonce:
            self._dead.add(entry.name, entry.outs[face].nonce, now)
        entry.outs[face] = OutRecord(interest.nonce, now, record.expires, hold)
        face.send_interest(interest.wire)

    def refuse(self, entry: PitEntry, face: Face, reason: int) -> None:
        """Nack a downstream face and forget its Interest."""
        record = entry.ins[face]
        face.send_nack(record.interest.wire, record.token, reason)
        self._withdraw(entry, face)

    def _is_under_way(self, entry: PitEntry, record: InRecord, now: float) -> bool:
        """Whether a further consumer can just wait: all its next hops have the Interest, for half its lifetime or more.

        Sent on as a repeat, it would pass the Data on the link, and fetch a second copy from the next cache.
        """
        hops, awaited, until = self.next_hops(entry, record), entry.awaited(now), (now + record.expires) / 2
        return (
            not entry.can_be_prefix
            and bool(hops)
            and all(hop in awaited and entry.outs[hop].expires >= until for hop in hops)
        )

    def _ends_here(self, face: Face, interest: Interest, token: bytes | None) -> bool:
        """Deal with a scoped Interest if it is for the forwarder itself, or should never have come."""
        if interest.name.startswith(GREETING):
            self.neighbours.on_greeting(face, interest, token)
        elif not face.local and interest.name.startswith(LOCALHOST):
            self.drops.count(
                "out of scope", interest.name, f"from {face.uri}, which is not an application on this host"
            )
        elif interest.name.startswith(MANAGEMENT):
            self.management.on_interest(face, interest, token)
        else:
            return False
        return True

    @staticmethod
    def _renews(entry: PitEntry | None, face: Face, interest: Interest) -> bool:
        """Whether the Interest would take no more room than one that it replaces."""
        return entry is not None and face in entry.ins and len(interest.wire) <= len(entry.ins[face].interest.wire)

    def _withdraw(self, entry: PitEntry, face: Face) -> None:
        self.pit.remove_record(entry, face)
        if not entry.ins:
            self._abandon(entry, self.clock.now())

    def _abandon(self, entry: PitEntry, now: float) -> None:
        self.unsatisfied += 1
        self.pit.remove(entry)
        self._bury(entry, now)

    def _bury(self, entry: PitEntry, now: float) -> None:
        for out in entry.outs.values():
            self._dead.add(entry.name, out.nonce, now)

    def _sweep(self) -> None:
        now = self.clock.now()
        for entry in self.pit:
            if entry.expires <= now:
                self._abandon(entry, now)
            elif len(entry.ins) > 1 or len(entry.outs) > 1:  # an entry that is renewed for ever must not gather records
                for face in [face for face, record in entry.ins.items() if record.expires <= now]:
                    self.on_record_expired(entry, face)
                entry.outs = {face: out for face, out in entry.outs.items() if face.up}
        self._sweeping = len(self.pit) > 0
        if self._sweeping:
            self._sweep_alarm.within(_SWEEP_SECONDS)

    def _on_route_change(self) -> None:
        if pending := len(self.pit):
            self._review_alarm.within(pending * _REVIEW_SECONDS_PER_ENTRY)

    def _review(self) -> None:
        now = self.clock.now()
        for entry in self.pit:
            entry.strategy.on_new_routes(entry, now)


def _require_shortest_form(name: Name) -> None:
    """Names are compared as bytes. A longer form of `localhost` would escape its scope, yet mean the same to NFD."""
    kind, start, end = read(name, 0, len(name))
    if tlv(kind, name[start:end]) != name[:end]:
        raise Malformed("a name whose first component is not in its shortest form")
