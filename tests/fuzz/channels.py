"""The fuzz targets for channels and envelopes. Each gives its input to production objects on an endpoint of their own.

A fuzzer would never get past a session's HMAC, so the slots and segments that it makes are given a valid one.
"""

import struct
from random import Random

from iceflow.codec.messages import decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.model.tags import Tag, tag_words
from iceflow.net.channels.listener import ChannelListener
from iceflow.net.channels.receiver import ChannelReceiver
from iceflow.net.channels.sender import ChannelSender
from iceflow.net.channels.session import CLOSED, CONTINUED, OPEN, SEGMENT_HEADER, URGENT, ChannelSession, Opening, Slot
from iceflow.net.packets.name import from_uri, generic, split
from iceflow.net.packets.packet import Data, Interest, make_data, make_interest
from iceflow.net.security.signing import Insecure
from iceflow.net.transport.endpoint import Endpoint
from iceflow.stream.consuming.inlet import Inlet
from iceflow.stream.consuming.log_reader import Arrival
from iceflow.stream.envelopes.format import Envelope, Grant, LogEntry, StreamId
from iceflow.stream.producing.backlog import AcknowledgedBacklog, BacklogEntry
from iceflow.stream.protocol.manifest import Manifest, ManifestEntry
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.run_network import RunNetwork
from iceflow.testing import VirtualClock

NAMES = RunNames(from_uri("/app"), 7)
STREAM = StreamId(InstanceId("read", 1), InstanceId("write", 2), "window")
SESSION = generic("b") + generic(bytes(8))
SECRET = bytes(range(32))

_SLOT = struct.Struct(">QBQIB")


class Bench:
    """An endpoint whose frames go to `sent`. On leaving a `with`, it raises `Malformed` if it has refused anything."""

    def __init__(self):
        self.clock, self.sent, self._refusals = VirtualClock(), [], []
        self.send = self.sent.append
        self.endpoint = Endpoint(self, self.clock, Random(0))
        self.endpoint.drops.count = lambda reason, *_, routine=False, **__: routine or self._refusals.append(reason)
        self.trust = Insecure(self.endpoint.drops)
        self.trust.entropy = lambda size: SECRET

    def open(self, on_frame, on_up, drops):
        self.receive = on_frame

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None and self._refusals:
            raise Malformed(self._refusals[0])


def parts_of(data):
    """Each part comes behind a byte for its length."""
    at = 0
    while at < len(data):
        yield data[at + 1 : at + 1 + data[at]]
        at += 1 + data[at]


def joined(*parts):
    return b"".join(bytes([len(part)]) + part for part in parts)


def channels(data):
    """The first byte chooses the names that a listener is asked for, a receiver's slots, or a sender's packets."""
    with Bench() as bench:
        (read_names, read_slots, read_segments)[sum(data[:1]) % 3](bench, list(parts_of(data[1:])))


def listen(bench):
    prefix, sender = NAMES.envelopes("a"), ChannelSender(bench.clock, lambda room, spare: (bytes(9000), True))
    ChannelListener(bench.endpoint, bench.trust, prefix, lambda node: None, lambda node: sender)
    bench.receive(make_interest(prefix + SESSION + OPEN + generic(b""), b"1234"))
    return ChannelSession(prefix + SESSION, SECRET)


def read_names(bench, names):
    listen(bench)
    for name in names:
        bench.receive(make_interest(NAMES.envelopes("a") + name, b"1234"))


def read_slots(bench, slots):
    session = listen(bench)
    for fields in slots:
        if len(fields) != _SLOT.size:
            raise Malformed("not the fields of a slot")
        bench.receive(make_interest(session.name_of(Slot._make(_SLOT.unpack(fields))), b"1234"))
        bench.clock.run(0.01)
    bench.clock.run(1)
    names = [Data(frame).name for frame in bench.sent]
    assert len(set(names)) == len(names) <= 1 + len(slots)


def read_segments(bench, contents):
    """The first is the content of the opening."""
    messages, prefix = [], NAMES.envelopes("a") + generic("b")
    ChannelReceiver(bench.endpoint, bench.trust, prefix, "a", messages.append)
    opening = Interest(bench.sent.pop()).name
    bench.receive(make_data(opening, b"".join(contents[:1])))
    session = ChannelSession(b"".join(split(opening)[:-2]), decode(b"".join(contents[:1]), Opening).secret)
    for content in contents[1:]:
        slot = next(name for frame in reversed(bench.sent) if not (name := Interest(frame).name).endswith(CLOSED))
        bench.receive(session.packet(slot, content))
        bench.clock.run(0.02)
    assert sum(map(len, messages)) <= sum(map(len, contents))


def channels_samples():
    slot = ChannelSession(NAMES.envelopes("a") + SESSION, SECRET).name_of(Slot(1, 1, 0, 0, 0))
    names = [generic("c") + generic("1") + OPEN + generic(b""), slot[len(NAMES.envelopes("a")) :], SESSION + CLOSED]
    slots = [(n, n, 0, 0, 255) for n in range(1, 5)] + [(6, 3, 1, 0b110, 4), (5, 2, 1, 0, 0), (7, 1, 4, 0, 9)]
    segments = [(1, 0, b"one"), (3, URGENT, b"end"), (2, CONTINUED, b"start"), (2, CONTINUED, b"start"), (4, 0, b"")]
    return [
        b"\x00" + joined(*names),
        b"\x01" + joined(*(_SLOT.pack(*fields) for fields in slots)),
        b"\x02"
        + joined(encode(Opening(SECRET)), *(SEGMENT_HEADER.pack(n, flags) + part for n, flags, part in segments)),
    ]


def envelopes(data):
    """The entries go to an inlet, and the credit to a backlog."""
    envelope = decode(data, Envelope)
    assert decode(encode(envelope), Envelope) == envelope
    for grant in envelope.grants:
        hash(grant.stream)
        backlog = AcknowledgedBacklog([STREAM.reader], 2**20)
        backlog.add(BacklogEntry(512, 0.0, records=10))
        backlog.silent_seconds = lambda now: 1.0
        if grant.records and grant.seconds:
            backlog.credit, backlog.credit_seconds = grant.records, grant.seconds
        backlog.holds_back(1.0)
    with Bench() as bench:
        network = RunNetwork(bench.endpoint, None, bench.trust, NAMES)
        network.place(STREAM.producer, "a")
        window = {"receive_window": 50_000, "on_ready": lambda: None, "arrival": Arrival.ENVELOPES}
        inlet = Inlet(network, STREAM.producer, None, 0, **window)
        for entry in envelope.entries:
            hash(entry.stream)
            inlet.reader.offer(entry)
        while inlet.ready:
            delivery = inlet.take()
            assert len(delivery.payloads) == len(delivery.manifest.objects) and all(delivery.payloads)
            inlet.release(delivery)


def envelopes_samples():
    inline = ManifestEntry(0, 1, 1, tag_words(Tag(3)), 1, 2, 1, bytes(32), b"ab")
    apart = inline._replace(number=2, raw_bytes=2000, inline=None)
    entries = [
        LogEntry(STREAM, 1, 3, Manifest([inline, apart], 3, b"").encode(), [b"riding"]),
        LogEntry(STREAM, 2, 3, Manifest([apart._replace(key_id=bytes(8))], 3, bytes(8)).encode()),
        LogEntry(STREAM, 3, 3, Manifest([], None, bytes(8)).encode()),
    ]
    grants = [
        Grant(STREAM, 2**62, 5, bytes(8), 2**24, 1500.5, 1.0),
        Grant(STREAM._replace(log="progress"), 1, 0, b"", 0),
        Grant(StreamId(STREAM.producer, InstanceId("store-b.2", 1), "commits"), 1, 7, b"a token", 2**25),
    ]
    noted = Envelope(entries[:1], grants[:1], note=b"a note")
    return [encode(Envelope(entries, [])), encode(Envelope([], grants)), encode(noted)]
