"""Routing envelopes between the ends of a node's streams and the nodes that host their other ends."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

from iceflow.codec.messages import decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.net.channels.listener import ChannelListener
from iceflow.net.channels.receiver import ChannelReceiver
from iceflow.net.channels.sender import ChannelSender
from iceflow.net.clock import Alarm
from iceflow.net.drops import put_bounded
from iceflow.net.packets.name import generic
from iceflow.stream.envelopes.clocks import PeerClock
from iceflow.stream.envelopes.format import Envelope, Grant, LogEntry, StreamId
from iceflow.stream.protocol.run_network import RunNetwork

_ITEM_BYTES = 64  # what an entry or a grant takes in an envelope, beside its content and the names of its two actors
_LAZY_SECONDS = 0.05  # a grant that nobody is waiting for covers the commits of this long
_MOST_GRANTS = 2**16  # kept from one node

# Attaches an entry's objects to it if they take no more than the given bytes, and returns how many they took.
AttachObjects: TypeAlias = Callable[[float], int]


class StreamEnd(ABC):
    """This node's end of one stream. `peer` is the node that hosts the `remote` instance, once that is known.

    If the other end is on a fixed `node`, as between an owner and its backup, this end does not follow any move.
    """

    def __init__(self, stream: StreamId, remote: InstanceId, node: str | None = None) -> None:
        self.stream = stream
        self.remote = remote
        self.node = node
        self.peer: Peer | None = None
        self.item_bytes = _ITEM_BYTES + len(stream.producer.actor) + len(stream.reader.actor)

    @abstractmethod
    def on_new_peer(self, peer: "Peer") -> None: ...

    @abstractmethod
    def send_again(self) -> None:
        """What this end has sent to its peer may have been lost."""


class ProducerEnd(StreamEnd):
    @abstractmethod
    def on_grant(self, grant: Grant) -> None: ...

    @abstractmethod
    def take_entry(self) -> tuple[LogEntry, AttachObjects | None] | None:
        """Return the next entry that the reader's credit allows, and count it as sent."""


class ReaderEnd(StreamEnd):
    @abstractmethod
    def on_entry(self, entry: LogEntry) -> None:
        """Take an entry, or raise `Malformed`."""

    @abstractmethod
    def take_grant(self) -> Grant:
        """Return the present grant, and count it as sent."""


class Peer:
    """One node that this node has streams with, which may be this node itself. Then envelopes need no packets."""

    def __init__(self, exchange: "Exchange", node: str, *, is_local: bool) -> None:
        self.node = node
        self.is_local = is_local
        self.ends: dict[StreamEnd, None] = {}
        self.grants: dict[StreamId, Grant] = {}  # its latest, since one can come before the producer has started here
        self.clock = PeerClock(exchange.network.clock, exchange.process, node)
        self.sender = ChannelSender(exchange.network.clock, self._collect_bytes)
        self.receiver: ChannelReceiver | None = None  # open while there are `ends`
        self.note = b""  # the latest that it has sent; see `Exchange.post_note`
        self.is_note_due = bool(exchange.note)
        self._exchange = exchange
        self._producers_due: dict[ProducerEnd, None] = {}
        self._readers_due: dict[ReaderEnd, None] = {}

    def send_entries(self, end: ProducerEnd) -> None:
        """Have this end's entries sent at the exchange's next `flush`, or as soon as the channel has room."""
        self._producers_due[end] = self._exchange.peers_due[self] = None

    def send_grant(self, end: ReaderEnd) -> None:
        self._readers_due[end] = self._exchange.peers_due[self] = None

    def flush(self) -> None:
        if not self.is_local:
            self.sender.flush()
        elif envelope := self._collect(math.inf, math.inf):
            self._exchange.open(self, envelope)

    def on_message(self, message: bytes) -> None:
        self._exchange.receive(self, decode(message, Envelope))

    def _collect_bytes(self, room: int, spare: int) -> tuple[bytes, bool]:
        envelope = self._collect(room, spare)
        return encode(envelope) if envelope else b"", bool(self._readers_due or self._producers_due)

    def _collect(self, room: float, spare: float) -> Envelope | None:
        """Fill an envelope: grants first, then entries from each stream in turn, and objects only if space is left."""
        readers, producers, size = self._readers_due, self._producers_due, 0
        grants, entries, attachments = [], [], []
        while readers and size < room:
            del readers[reader := next(iter(readers))]
            if reader.peer is self:
                grants.append(reader.take_grant())
                size += reader.item_bytes
        while producers and size < room:
            del producers[producer := next(iter(producers))]
            if producer.peer is self and (taken := producer.take_entry()):
                entry, attach_objects = taken
                entries.append(entry)
                size += producer.item_bytes + len(entry.content)
                if attach_objects is not None:
                    attachments.append(attach_objects)
                if entry.number < entry.last:
                    producers[producer] = None
        for attach_objects in attachments:
            size += attach_objects(spare - size)
        stamp = self.clock.take_stamp(rides=size > 0)
        note, self.is_note_due = self._exchange.note if self.is_note_due else None, False
        return Envelope(entries, grants, stamp, note) if size or stamp or note else None


class Exchange:
    """Joins each end that is attached here to the node that hosts its other end, and follows when that instance moves.

    An entry or a grant is accepted only from that node. Ends mark themselves as due with their `Peer`, and whoever
    made them do so calls `flush`, so that all that one commit has for a node shares an envelope.
    """

    def __init__(self, network: RunNetwork, node: str) -> None:
        self.network = network
        self.process = float(network.clock.wall())  # see `ClockStamp`
        self.peers_due: dict[Peer, None] = {}
        self.note = b""
        self._node = node
        self._peers: dict[str, Peer] = {}
        self._producers: dict[StreamId, ProducerEnd] = {}
        self._readers: dict[StreamId, ReaderEnd] = {}
        self._by_remote: defaultdict[InstanceId, dict[StreamEnd, None]] = defaultdict(dict)
        self._lazy_readers: dict[ReaderEnd, None] = {}
        self._lazy = Alarm(network.clock, self._send_lazy_grants)
        self._soon = Alarm(network.clock, self.flush)
        self._busy = False  # it is handling envelopes
        self._afterwards: dict[Callable[[], None], None] = {}
        self._listener = ChannelListener(
            network.endpoint, network.trust, network.names.envelopes(node), self._on_opening, self._on_session
        )
        network.placement_watchers.append(self._on_placed)

    def attach(self, end: StreamEnd) -> None:
        if isinstance(end, ProducerEnd):
            self._producers[end.stream] = end
        elif isinstance(end, ReaderEnd):
            self._readers[end.stream] = end
        if end.node is None:
            self._by_remote[end.remote][end] = None
        self._bind(end, end.node or self.network.hosts.get(end.remote))

    def detach(self, end: StreamEnd) -> None:
        (self._producers if isinstance(end, ProducerEnd) else self._readers).pop(end.stream, None)
        self._by_remote.get(end.remote, {}).pop(end, None)
        self._bind(end, None)

    def send_grant_lazily(self, end: ReaderEnd) -> None:
        if not self._lazy_readers:
            self._lazy.within(_LAZY_SECONDS)
        self._lazy_readers[end] = None

    def post_note(self, note: bytes) -> None:
        """Leave a note with every other node that this one has streams with, in place of the one before."""
        self.note = note
        for peer in self._peers.values():
            if peer.ends and not peer.is_local:
                peer.is_note_due, self.peers_due[peer] = True, None
        self.flush_soon()

    def note_of(self, node: str) -> bytes:
        return self._peers[node].note if node in self._peers else b""

    def flush_soon(self) -> None:
        self._soon.within(0)

    def call_afterwards(self, callback: Callable[[], None]) -> None:
        """Call back once, when the envelopes under way have been handled, so that all their input can share a turn."""
        self._afterwards[callback] = None
        if not self._busy:
            self._soon.within(0)

    def flush(self) -> None:
        if self._busy:
            return
        self._busy = True
        try:
            while self.peers_due or self._afterwards:
                if self.peers_due:
                    self.peers_due.popitem()[0].flush()
                else:
                    callbacks, self._afterwards = self._afterwards, {}
                    for callback in callbacks:
                        callback()
        finally:
            self._busy = False

    def receive(self, peer: Peer, envelope: Envelope) -> None:
        """Handle an envelope from another node, and send what it has caused."""
        self._busy = True
        try:
            self.open(peer, envelope)
        finally:
            self._busy = False
        self.flush()

    def open(self, peer: Peer, envelope: Envelope) -> None:
        """Pass what a peer has sent to the ends that it is for."""
        drops = self.network.endpoint.drops
        if envelope.clock is not None and peer.clock.hear(envelope.clock):
            peer.clock.stamp_next()
            self.peers_due[peer] = None
        peer.note = envelope.note or peer.note
        for grant in envelope.grants:
            put_bounded(peer.grants, grant.stream, grant, _MOST_GRANTS)
            if (producer := self._producers.get(grant.stream)) is not None and producer.peer is peer:
                producer.on_grant(grant)
        for entry in envelope.entries:
            if (reader := self._readers.get(entry.stream)) is not None and reader.peer is peer:
                try:
                    reader.on_entry(entry)
                except Malformed as error:
                    drops.count("malformed", detail=str(error))
            else:  # the reader's first grant to that node, if it ever sends one, asks for the entry again
                drops.count("moved", routine=True)

    def close(self) -> None:
        self._listener.close()
        self._lazy.cancel()
        self.network.placement_watchers.remove(self._on_placed)
        for end in [*self._producers.values(), *self._readers.values()]:
            self.detach(end)
        for peer in self._peers.values():
            peer.sender.stop()

    def _peer(self, node: str) -> Peer:
        if node not in self._peers:
            self._peers[node] = Peer(self, node, is_local=node == self._node)
        return self._peers[node]

    def _bind(self, end: StreamEnd, node: str | None) -> None:
        before, peer = end.peer, None if node is None else self._peer(node)
        if peer is before:
            return
        end.peer = peer
        if before is not None:
            del before.ends[end]
            if not before.ends and before.receiver is not None:
                before.receiver.close()
                before.receiver = None
        if peer is None:
            return
        peer.ends[end] = None
        if peer.receiver is None and not peer.is_local:
            network = self.network
            prefix = network.names.envelopes(peer.node) + generic(self._node)
            peer.receiver = ChannelReceiver(network.endpoint, network.trust, prefix, peer.node, peer.on_message)
        end.on_new_peer(peer)
        self.flush_soon()

    def _on_placed(self, instance: InstanceId, node: str | None) -> None:
        for end in list(self._by_remote.get(instance, ())):
            self._bind(end, node)

    def _on_opening(self, node: str) -> None:
        if node in self._peers and (receiver := self._peers[node].receiver) is not None:
            receiver.check_session()

    def _on_session(self, node: str) -> ChannelSender:
        peer = self._peer(node)
        peer.clock.stamp_next()
        peer.is_note_due = bool(self.note)
        for end in peer.ends:
            end.send_again()
        return peer.sender

    def _send_lazy_grants(self) -> None:
        ends, self._lazy_readers = self._lazy_readers, {}
        for end in ends:
            if end.peer is not None:
                end.peer.send_grant(end)
        self.flush()
