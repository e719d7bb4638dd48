"""One target for each parser of bytes from the network: good inputs to start from, and a function that reads any."""

import dataclasses
import time
import tracemalloc
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from iceflow.codec.batch import RecordBatch
from iceflow.codec.messages import decode, encode
from iceflow.codec.payload import compress, decompress
from iceflow.codec.plain_values import unpack_without_classes
from iceflow.codec.records import encode_records
from iceflow.codec.types.record_classes import record
from iceflow.forwarder.sockets.udp import Fragmenter, Reassembler
from iceflow.model.errors import Malformed, RecordError
from iceflow.model.tags import Tag, parse_tag, tag_words
from iceflow.model.times import LateTime
from iceflow.net.packets.link import Frame, Framer, make_frame
from iceflow.net.packets.name import from_uri, generic, segment, split, to_uri, version
from iceflow.net.packets.packet import (
    DATA,
    MAX_PACKET_BYTES,
    Data,
    Interest,
    make_data,
    make_interest,
    signature_info,
    with_parameters,
)
from iceflow.runtime.progress.loops import parse_progress
from iceflow.stream.protocol.head import Head, StartingPoint
from iceflow.stream.protocol.manifest import Manifest, ManifestEntry
from iceflow.sync import wire
from iceflow.sync.table import SyncTable
from tests.codec.test_everyday_types import VALUES
from tests.codec.test_frames import every_pandas_dtype, every_polars_dtype
from tests.fuzz.channels import channels, channels_samples, envelopes, envelopes_samples
from tests.fuzz.cluster import backups, backups_samples, plans, plans_samples, replacing, replacing_samples
from tests.fuzz.columns import columns, columns_samples
from tests.fuzz.index import index, index_samples

MAX_INPUT_BYTES = 20_000
MAX_CPU_SECONDS = 5.0  # for one input, with every allocation traced
MAX_MEMORY_BYTES = 32 * 2**20

NAME = from_uri("/app/actor/1/data/2/3/v=4/epoch%3D0")


class Target(NamedTuple):
    read: Callable[[bytes], None]
    samples: list[bytes]


def attempt(target, data, *, traced=True):
    """Whether the input parsed. Raises if the parser does anything but that or Malformed, or takes too much."""
    started = time.thread_time()
    if traced:
        tracemalloc.start()
    try:
        target.read(data)
        return True
    except Malformed:
        return False
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MAX_MEMORY_BYTES, f"{len(data)} bytes of input took {peak} bytes of memory"
        assert time.thread_time() - started < MAX_CPU_SECONDS, f"{len(data)} bytes of input took too long"


def read_frame(frame):
    packet = Frame(frame).packet
    parsed = Data(packet) if packet[:1] == bytes([DATA]) else Interest(packet)
    to_uri(parsed.name)
    assert b"".join(split(parsed.name)) == parsed.name
    if isinstance(parsed, Data):
        assert parsed.content in parsed.signed
        parsed.signer()


def framing(data):
    """The first byte says how the stream is cut."""
    size, stream, framer = 1 + sum(data[:1]), data[1:], Framer()
    frames = [frame for at in range(0, len(stream), size) for frame in framer.feed(stream[at : at + size])]
    assert frames == Framer().feed(stream)
    assert stream.startswith(b"".join(frames)) and all(len(frame) <= MAX_PACKET_BYTES for frame in frames)
    for frame in frames:
        read_frame(frame)


def framing_samples():
    name, trailer = with_parameters(NAME, b"parameters")
    interest = make_interest(name, b"1234", can_be_prefix=True, must_be_fresh=True, hint=NAME, trailer=trailer)
    data = make_data(NAME, b"text", freshness_ms=5, final_block=segment(1), info=signature_info(3, generic("key")))
    frames = [interest, data, make_frame(interest, token=b"token", nack=150), make_frame(data, congested=True)]
    return [*(b"\x06" + frame for frame in frames), b"\x00" + data + interest, b"\xff" + make_data(NAME, bytes(300))]


def fragments(data):
    """Datagrams, each behind a byte for its sender and its delay, and two for its length."""
    reassembler, now, at, refusal = Reassembler(), 0.0, 0, None
    while at + 3 <= len(data):
        sender, delay, size = data[at] & 3, data[at] >> 2, int.from_bytes(data[at + 1 : at + 3])
        datagram, at, now = data[at + 3 : at + 3 + size], at + 3 + size, now + delay / 50
        try:
            if (whole := reassembler.add(sender, datagram, now)) is not None:
                assert len(Frame(whole).packet) <= MAX_PACKET_BYTES
        except Malformed as error:  # a face carries on after one
            refusal = error
        assert len(reassembler) <= 128
    if refusal:
        raise refusal


def fragments_samples():
    def joined(datagrams):
        return b"".join(b"\x01" + len(datagram).to_bytes(2) + datagram for datagram in datagrams)

    small = Fragmenter(2**64 - 2, mtu=100).cut(make_frame(make_data(NAME, bytes(30)), token=b"t", congested=True))
    large = Fragmenter(7).cut(make_data(NAME, bytes(8600)))
    return [joined(small), joined(small[::-1] + small[:1]), joined(large), joined([make_interest(NAME, b"1234")])]


def manifests(data):
    """The first byte chooses a manifest, a head, a progress entry, or a tag's words."""
    kind, content = sum(data[:1]) % 4, data[1:]
    if kind == 0:
        manifest = Manifest.decode(content)
        assert manifest.cost_bytes > 0 and Manifest.decode(manifest.encode()) == manifest
        for entry in manifest.objects:
            hash(parse_tag(entry.tag))
    elif kind == 1:
        decode(content, Head).encode()
    elif kind == 2:
        dict(parse_progress([1, 2], content).changes)
    else:
        hash(parse_tag(content.split(b"/")))


def manifests_samples():
    tag = tag_words(Tag(3, (1, 2), (("query", "a"), ("path", (1, ("b",))))))
    entries = [
        ManifestEntry(0, 1, 2, tag, 10, 20_000, 3, bytes(32), None),
        ManifestEntry(1, 1, 3, tag[:1], 1, 2, 1, bytes(32), b"ab"),
    ]
    entries.append(entries[0]._replace(key_id=bytes(8)))
    progress = {"v": 1, "up": [(0, 1, [2], 3), (3, 0, [0, 7], 1)], "down": [(1, 0, [0], 1)], "previous": bytes(8)}
    return [
        b"\x00" + Manifest(entries, 3, bytes(8)).encode(),
        b"\x00" + Manifest([], None, b"", offset=2**40).encode(),
        b"\x01" + Head(2**62, 1, 5, 1000, False, {"count/1": [1, 4], "count/2": [5, 5]}, 1, 1).encode(),
        b"\x01" + Head(1, 1, 5, 1000, True, {}, 1, 1, 2**50, StartingPoint(3, 600, False)).encode(),
        b"\x02" + encode(progress),
        b"\x03" + b"/".join(tag),
    ]


def table_of(numbers):
    table = SyncTable(8)
    for prefix, number in numbers.items():
        table.reserve(generic(prefix))
        table.advance(generic(prefix), number, own=False)
    return table


def sync(data):
    """The first byte chooses an Interest's name, a reply, or what either holds, so as to get past zlib's checksum."""
    kind, content, table = sum(data[:1]) % 4, data[1:], table_of({"a": 1, "b": 2})
    if kind == 0:
        summary, rest = wire.read_interest(content, table.iblt_bytes)
        table.compare(summary)
        if rest:
            wire.read_segment(rest)
    elif kind == 1:
        table.compare(wire.SyncSummary(wire.deflate(content), 3))
    else:
        for prefix, number in wire.decode_state(wire.inflate(content, wire.MAX_STATE_BYTES) if kind == 2 else content):
            if table.reserve(prefix):
                table.advance(prefix, number, own=False)
        table.summary().name(b"")


def sync_samples():
    summary = table_of({"a": 2, "c": 300}).summary()
    state = wire.encode_state([(NAME, 1), (generic("a"), wire.MAX_NUMBER), (b"", 300)])
    return [
        b"\x00" + summary.name(b""),
        b"\x00" + summary.name(b"", salt=12345) + version(7) + segment(1),
        b"\x01" + zlib.decompress(summary.iblt),
        b"\x02" + wire.deflate(state),
        b"\x03" + state,
    ]


@record(name="fuzz.Pair")
@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


def records(data):
    """Two bytes give the size of a payload; zeros mean that bare records follow."""
    size, content = int.from_bytes(data[:2]), data[2:]
    try:
        batch = RecordBatch.decode(decompress(content, size) if size else content, Tag(0))
    except RecordError as error:  # well-formed, but of a class that this process lacks: the user is told, and can act
        assert "this process" in str(error)
        return
    if batch.times is not None:
        assert len(batch.times) == len(batch) and all(isinstance(event_time, int) for event_time in batch.times)
        assert sum(len(part) for _, part in batch.by_time()) == len(batch)
    with suppress(RecordError):
        batch.encode()
    if not size:
        with suppress(RecordError):
            unpack_without_classes(content)


def records_samples():
    batches = [
        [None, True, -1, 2**70, 1.5, "é\ud800", b"b", [1], {"k": (1, 2)}],
        [("word", n) for n in range(5)],
        [{1}, frozenset({(2,)}), Counter("ab"), Pair(1, Pair((), None)), datetime(2020, 1, 2, tzinfo=UTC)],
        [np.arange(6, dtype="<i2").reshape(2, 3), np.float32(2), np.zeros(1, [("a", "u1"), ("b", "M8[s]", 2)])],
        ["the same line"] * 100,
    ]
    encoded = [encode_records(batch) for batch in batches]
    return [b"\0\0" + raw for raw in encoded[:-1]] + [len(raw).to_bytes(2) + compress(raw) for raw in encoded[-2:]]


def timed_samples():
    batches = [
        RecordBatch([], Tag(0), []),
        RecordBatch(["a", None, 2.5], Tag(0), [-1, 0, 2**60]),
        RecordBatch([("word", n) for n in range(40)], Tag(0), [1000 + n // 3 for n in range(40)]),
        RecordBatch([Pair(1, 2), {"k": (1,)}], Tag(0), [7, LateTime(3, 5, "with_time-1")]),
    ]
    encoded = [batch.encode() for batch in batches]
    return [*(b"\0\0" + raw for raw in encoded), len(encoded[2]).to_bytes(2) + compress(encoded[2])]


def types_samples():
    """Each value is a batch by itself, so that damage to one is not hidden by damage to another."""
    columns = [column for _, column in every_pandas_dtype().items()] + list(every_polars_dtype())
    frames = [every_pandas_dtype().set_index(["text", "zoned"])[["int"]], every_polars_dtype()[:, :2]]
    return [b"\0\0" + encode_records([value]) for value in (*VALUES, *columns, *frames)]


TARGETS = {
    "framing": Target(framing, framing_samples()),
    "fragments": Target(fragments, fragments_samples()),
    "manifests": Target(manifests, manifests_samples()),
    "channels": Target(channels, channels_samples()),
    "envelopes": Target(envelopes, envelopes_samples()),
    "plans": Target(plans, plans_samples()),
    "backups": Target(backups, backups_samples()),
    "replacing": Target(replacing, replacing_samples()),
    "index": Target(index, index_samples()),
    "sync": Target(sync, sync_samples()),
    "records": Target(records, records_samples()),
    "timed": Target(records, timed_samples()),
    "columns": Target(columns, columns_samples()),
    "types": Target(records, types_samples()),
}
