from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ndn.encoding import ndnlp_v2 as lp

from iceflow.model.errors import Malformed
from iceflow.net.packets.link import Frame, Framer, make_frame
from iceflow.net.packets.name import generic
from iceflow.net.packets.packet import MAX_PACKET_BYTES, make_data
from iceflow.net.packets.tlv import elements, tlv
from tests.forwarder.damage import damaged

seeded = settings(derandomize=True, deadline=None, database=None)
packets = st.integers(0, 8000).map(lambda size: make_data(generic("a"), bytes(size)))
tokens = st.none() | st.binary(min_size=1, max_size=32)
reasons = st.sampled_from([None, 0, 50, 100, 150])


def their_frame(packet, token, nack, congested):
    value = lp.LpPacketValue()
    value.fragment, value.pit_token, value.congestion_mark = packet, token, 1 if congested else None
    if nack is not None:
        value.nack = lp.NetworkNack()
        value.nack.nack_reason = nack or None
    return tlv(100, bytes(value.encode()))


@seeded
@given(packets, tokens, reasons, st.booleans())
def test_frames_agree_with_python_ndn_both_ways(packet, token, nack, congested):
    theirs = their_frame(packet, token, nack, congested)
    frame = Frame(theirs)
    assert (frame.packet, frame.token, frame.nack, frame.congested) == (packet, token, nack, congested)
    bare = token is None and nack is None and not congested
    assert make_frame(packet, token=token, nack=nack, congested=congested) == (packet if bare else theirs)


def test_fragment_headers_come_in_ascending_order_with_the_fragment_last():
    wire = make_frame(b"piece", token=b"t", nack=50, congested=True, fragment=(9, 1, 3))
    assert [kind for kind, _ in elements(elements(wire)[0][1])] == [81, 82, 83, 98, 800, 832, 80]
    frame = Frame(wire)
    assert (frame.sequence, frame.index, frame.count, frame.packet) == (9, 1, 3, b"piece")


def test_idle_packets_and_ignorable_headers_pass_and_unknown_critical_ones_do_not():
    assert Frame(tlv(100, b"")).packet == b""
    assert Frame(tlv(100, tlv(840, bytes(8)) + tlv(80, b"x"))).packet == b"x"
    with pytest.raises(Malformed):
        Frame(tlv(100, tlv(841, b"") + tlv(80, b"x")))


@seeded
@given(st.lists(packets, max_size=6), st.integers())
def test_a_stream_gives_the_same_packets_however_it_is_cut(sent, seed):
    random, framer, stream, received = Random(seed), Framer(), b"".join(sent), []
    while stream:
        size = random.choice([1, 1, 2, 3, 200, 9000])
        received += framer.feed(stream[:size])
        stream = stream[size:]
    assert received == sent


def test_an_oversized_packet_is_refused_at_its_header():
    largest = tlv(6, bytes(MAX_PACKET_BYTES - 4))
    assert Framer().feed(largest) == [largest]
    for header in (tlv(6, bytes(MAX_PACKET_BYTES - 3))[:4], b"\x06" + b"\xff" * 9):
        with pytest.raises(Malformed, match="limit"):
            Framer().feed(header)


def test_damaged_streams_and_frames_fail_only_as_malformed():
    stream = make_frame(b"\x05\x00", token=b"token", nack=150, congested=True, fragment=(7, 0, 2)) * 2
    random, outcomes = Random(2), Counter()
    for _ in range(20_000):
        wire = damaged(stream, random)
        for parse in (Frame, lambda wire: [Frame(frame) for frame in Framer().feed(wire)]):
            try:
                parse(wire)
                outcomes["parsed"] += 1
            except Malformed:
                outcomes["refused"] += 1
    assert min(outcomes["parsed"], outcomes["refused"]) > 1000
