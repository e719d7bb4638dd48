"""The encodings equal those of the C++ PSync library, and hostile bytes raise nothing but Malformed."""

import struct
import zlib
from contextlib import suppress
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import from_uri, generic
from iceflow.net.packets.tlv import tlv
from iceflow.sync import wire
from iceflow.sync.iblt import Iblt, key_of
from iceflow.sync.table import SyncTable

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
A = from_uri("/a")
KEY, CHECK = 0x8AE234F3, 0x4B4062E6
prefixes = st.lists(st.binary(max_size=8).map(generic), max_size=3).map(b"".join)
entries = st.lists(st.tuples(prefixes, st.integers(0, wire.MAX_NUMBER)), max_size=8)


def iblt_of(keys, expected_entries=80):
    iblt = Iblt(expected_entries)
    for key in keys:
        iblt.add(key)
    return iblt


def table_of(numbers, own=False):
    table = SyncTable(80)
    for prefix, seq in numbers.items():
        table.reserve(generic(prefix))
        table.advance(generic(prefix), seq, own=own)
    return table


@st.composite
def damaged(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


def test_an_entry_has_the_reference_key_and_state():
    assert key_of(wire.entry_name(A, 1)) == KEY
    assert wire.encode_state([(A, 1)]).hex() == "80080706080161080101"


@pytest.mark.parametrize(("expected_entries", "size", "cells"), [(4, 6, [1, 2, 5]), (80, 120, [13, 40, 93])])
def test_a_key_lands_in_the_reference_cells(expected_entries, size, cells):
    found = list(struct.iter_unpack(">iII", iblt_of([KEY], expected_entries).encode()))
    assert found == [(1, KEY, CHECK) if i in cells else (0, 0, 0) for i in range(size)]


def test_a_summary_holds_the_reference_iblt():
    reference = bytes.fromhex("78da636018d480b1eb91c9676f87a4670ca360340c47c168da1b610000cf1d0d36")
    summary = table_of({"a": 1}).summary()
    assert zlib.decompress(summary.iblt) == zlib.decompress(reference)
    assert summary.name(from_uri("/g")) == from_uri("/g") + generic(summary.iblt) + generic(b"\x01")


def test_a_small_difference_between_large_tables_decodes():
    keys = Random(1).sample(range(2**32), 520)
    found = iblt_of(keys[:510]).minus(iblt_of(keys[10:]).encode())
    assert sorted(found.ours) == sorted(keys[:10])
    assert sorted(found.theirs) == sorted(keys[510:])


def test_a_large_difference_does_not_decode():
    assert iblt_of(Random(1).sample(range(2**32), 200)).minus(Iblt(80).encode()) is None


def test_a_table_crafted_to_peel_for_ever_is_given_up():
    crafted = bytearray(Iblt(80).encode())
    struct.pack_into(">iII", crafted, 13 * 12, 1, KEY, CHECK)  # one of the key's three cells
    assert Iblt(80).minus(bytes(crafted)) is None


def test_entries_whose_keys_collide_are_both_offered():
    seen, n = {}, 0
    while (key := key_of(wire.entry_name(generic(f"stream-{n * n}"), 1))) not in seen:
        seen[key] = f"stream-{n * n}"
        n += 1
    both = {seen[key]: 1, f"stream-{n * n}": 1}
    offer = table_of(both).compare(table_of({"other": 1}).summary()).offer
    assert sorted(offer) == sorted((generic(prefix), 1) for prefix in both)


@seeded
@given(*[st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 9))] * 2)
def test_a_comparison_is_right_whenever_it_is_sure_and_one_side_always_acts(ours, theirs):
    comparison = table_of(ours).compare(table_of(theirs).summary())
    news = {(generic(prefix), seq) for prefix, seq in ours.items() if seq > theirs.get(prefix, 0)}
    assert news <= set(comparison.offer)
    assert news or not comparison.has_news
    assert any(seq > ours.get(prefix, 0) for prefix, seq in theirs.items()) or not comparison.is_behind
    assert comparison.has_news or comparison.is_behind or ours == theirs


@seeded
@given(entries)
def test_entries_survive_encoding(entries):
    assert wire.decode_state(wire.encode_state(entries)) == entries


@seeded
@given(st.integers(0, 2**wire.SALT_BITS - 1))
def test_a_salt_changes_the_name_and_not_its_meaning(salt):
    summary = table_of({"a": 1, "b": 300}).summary()
    assert len({summary.name(A), summary.name(A, salt), summary.name(A, salt ^ 1)}) == 3
    assert zlib.decompress(wire.salted(summary.iblt, salt)) == zlib.decompress(summary.iblt)
    assert wire.read_interest(summary.name(b"", salt), 1440) == (summary, b"")


def test_a_decompression_bomb_is_refused():
    with pytest.raises(Malformed, match="over 1440 bytes"):
        wire.inflate(zlib.compress(bytes(10**6)), 1440)


def test_an_iblt_of_another_size_is_refused_with_both_sizes():
    with pytest.raises(Malformed, match=r"720 bytes .* 1440"):
        SyncTable(80).compare(SyncTable(40).summary())


@seeded
@given(st.binary() | st.binary().map(lambda value: tlv(128, value)) | damaged(entries.map(wire.encode_state)))
def test_a_hostile_state_is_malformed_or_yields_entries_that_can_be_passed_on(state):
    with suppress(Malformed):
        found = wire.decode_state(state)
        assert wire.decode_state(wire.encode_state(found)) == found


@seeded
@given(
    st.binary()
    | damaged(st.sampled_from([table_of({"a": 2}).summary().name(b"", salt) for salt in (None, 5)]))
    | damaged(st.just(table_of({"a": 2}).summary().name(b"") + from_uri("/v=1/seg=0")))
    | damaged(st.just(iblt_of([KEY, 7]).encode())).map(lambda raw: generic(zlib.compress(raw)) + generic(b"\x01"))
)
def test_a_hostile_interest_is_malformed_or_is_offered_only_our_entries(suffix):
    with suppress(Malformed):
        summary, rest = wire.read_interest(suffix, 1440)
        if rest:
            wire.read_segment(rest)
        assert set(table_of({"a": 1}).compare(summary).offer) <= {(A, 1)}
