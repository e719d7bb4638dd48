"""Control messages arrive as they were sent, and those of another shape are refused."""

from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.codec.messages import Message, decode, encode
from iceflow.codec.payload import MAX_BATCH_BYTES
from iceflow.model.errors import Malformed
from iceflow.model.graph import ActorSpec, Edge, Graph, InstanceId
from iceflow.model.tags import MAX_EPOCH, Tag, parse_tag, tag_words
from iceflow.runtime.progress.loops import LoopProgress, parse_progress
from iceflow.stream.protocol.head import MAX_HEAD_CONSUMERS, Head
from iceflow.stream.protocol.manifest import ENTRY_BYTES, Manifest, ManifestEntry

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)
numbers = st.integers(0, MAX_EPOCH)
dimensions = st.dictionaries(st.sampled_from(["query", "path"]), numbers | st.text(max_size=5) | st.tuples(numbers))
tags = st.builds(Tag, numbers, st.lists(numbers, max_size=3).map(tuple), dimensions.map(lambda d: tuple(d.items())))
sizes, digests = st.integers(0, MAX_BATCH_BYTES), st.binary(min_size=32, max_size=32)
key_ids = st.none() | st.binary(min_size=8, max_size=8)
manifest_entries = st.builds(
    ManifestEntry,
    numbers,
    numbers,
    numbers,
    tags.map(tag_words),
    numbers,
    sizes,
    st.just(1),
    digests,
    st.none() | digests,
    key_ids,
)
manifests = st.builds(
    Manifest, st.lists(manifest_entries, max_size=3), st.none() | numbers, digests, st.none() | numbers
)
consumers = st.dictionaries(st.text(max_size=8), st.tuples(numbers, numbers), max_size=4)
heads = st.builds(Head, numbers, numbers, numbers, numbers, st.booleans(), consumers, numbers, numbers)
plain = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=4) | st.binary(max_size=4) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)

BACK = Edge("body", "out", "body", "in", "partition", feedback=True, keep=1)
LOOP = Graph("loop", {"body": ActorSpec("body", "body", ("in",), ("out",), instances=2, loops=(0,))}, (BACK,))


@seeded
@given(manifests)
def test_a_manifest_and_its_tags_arrive_equal(manifest):
    arrived = Manifest.decode(manifest.encode())
    assert arrived == manifest
    assert [tag_words(parse_tag(row.tag)) for row in arrived.objects] == [row.tag for row in manifest.objects]


@pytest.mark.parametrize(
    ("size", "segments", "why"), [(MAX_BATCH_BYTES + 1, 1, "limit"), (10, 0, "segments"), (10, 10**6, "segments")]
)
def test_a_manifest_cannot_make_its_reader_fetch_or_hold_without_bound(size, segments, why):
    with pytest.raises(Malformed, match=why):
        Manifest.decode(
            Manifest([ManifestEntry(0, 1, 1, [b"epoch=0"], 1, size, segments, bytes(32), None)], 0, b"").encode()
        )


@seeded
@given(heads)
def test_a_head_arrives_equal(head):
    assert decode(head.encode(), Head) == head


def test_a_head_of_very_many_consumers_still_fits_a_packet():
    content = Head(1, 1, 1, 1, False, {f"{'a' * 64}/{n}": [MAX_EPOCH] * 2 for n in range(1000)}, 1, 1).encode()
    assert len(content) <= ENTRY_BYTES
    assert len(decode(content, Head).consumers) == MAX_HEAD_CONSUMERS


@seeded
@given(
    st.dictionaries(st.tuples(numbers, st.integers(0, 2**62)), st.integers(-(2**40), 2**40).filter(bool), max_size=8),
    st.sampled_from([0, 500]),
)
def test_progress_entries_fit_a_packet_and_give_every_change_with_increases_first(counts, further):
    counts = {(MAX_EPOCH - n, 2**62): (-1) ** n * 2**40 for n in range(further)} | counts
    progress = LoopProgress(LOOP, InstanceId("body", 1))
    for (epoch, lap), change in counts.items():
        progress.count_objects(BACK, (epoch, (lap,)), change)
    entries = progress.take_entries()
    changes = [change for entry in entries for change in parse_progress([1], entry).changes]
    assert dict(changes) == {(0, (epoch, (lap + 1,))): change for (epoch, lap), change in counts.items()}
    assert changes == sorted(changes, key=lambda change: change[1] < 0)
    assert all(len(entry) <= ENTRY_BYTES for entry in entries)


class AnyFields(Message):
    a: Any = None
    b: Any = None


class ListOfBytes(Message):
    field: list[bytes]


@seeded
@given(st.dictionaries(st.sampled_from("abc"), plain))
def test_a_message_arrives_equal_and_one_of_another_version_is_refused(fields):
    message = AnyFields(fields.get("a"), fields.get("b"))
    assert decode(encode(message), AnyFields) == message
    assert decode(encode({"v": 1, **fields}), AnyFields) == message  # the unknown field "c" is ignored
    with pytest.raises(Malformed, match="wire format"):
        decode(encode({"v": 2, **fields}), AnyFields)


@seeded
@given(plain)
def test_a_field_of_another_shape_is_refused(value):
    content = encode({"v": 1, "field": value})
    if type(value) is list and all(type(item) is bytes for item in value):
        assert decode(content, ListOfBytes).field == value
    else:
        with pytest.raises(Malformed, match="field"):
            decode(content, ListOfBytes)
