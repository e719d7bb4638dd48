from collections import Counter
from random import Random

import pytest

from iceflow.forwarder.sockets.udp import MTU, Fragmenter, Reassembler
from iceflow.model.errors import Malformed
from iceflow.net.packets.link import make_frame
from iceflow.net.packets.name import generic
from iceflow.net.packets.packet import make_data
from tests.forwarder.damage import damaged

LARGE = make_data(generic("a"), bytes(8000))


def test_frames_of_any_size_survive_reordering_and_other_senders():
    random, reassembler = Random(1), Reassembler()
    senders = {name: Fragmenter(2**64 - 3) for name in "ab"}
    for size in [*range(1250, 1450), *range(0, 8600, 97)]:
        packets = {name: make_data(generic(name), random.randbytes(size)) for name in senders}
        frames = {name: make_frame(packets[name], token=bytes(32), nack=150, congested=True) for name in senders}
        datagrams = [(name, piece) for name in senders for piece in senders[name].cut(frames[name])]
        random.shuffle(datagrams)
        assert max(len(piece) for _, piece in datagrams) <= MTU
        assert {name: whole for name, piece in datagrams if (whole := reassembler.add(name, piece, 0))} == frames
    assert len(reassembler) == 0


def test_a_repeated_fragment_is_ignored_and_a_late_one_completes_nothing():
    *pieces, last = Fragmenter(0).cut(LARGE)
    for now, expected in ((0.4, LARGE), (0.6, None)):
        reassembler = Reassembler()
        assert not any(reassembler.add("a", piece, 0) for piece in pieces * 2)
        assert reassembler.add("a", last, now) == expected


def test_unfinished_packets_are_bounded_in_number_and_size():
    reassembler, fragmenter = Reassembler(), Fragmenter(0)
    for _ in range(1000):
        reassembler.add("a", fragmenter.cut(LARGE)[0], 0)
    assert len(reassembler) == 128
    with pytest.raises(Malformed, match="too large"):
        for n in range(9):
            reassembler.add("b", make_frame(bytes(1000), fragment=(n, n, 400)), 0)
    with pytest.raises(Malformed, match="400"):
        reassembler.add("c", make_frame(b"x", fragment=(0, 0, 2**40)), 0)


def test_damaged_fragments_fail_only_as_malformed():
    random, reassembler, fragmenter, outcomes = Random(2), Reassembler(), Fragmenter(0, mtu=95), Counter()
    for _ in range(4000):
        for piece in fragmenter.cut(make_frame(make_data(generic("a"), bytes(30)), token=bytes(20))):
            try:
                whole = reassembler.add("a", damaged(piece, random) if random.random() < 0.3 else piece, 0)
                outcomes["whole"] += whole is not None
            except Malformed:
                outcomes["refused"] += 1
    assert min(outcomes.values()) > 500
