import os
import struct
import subprocess
import sys
from collections import Counter, namedtuple

import mmh3
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.codec.keys.groups import check_keys, key_group, split_by_key
from iceflow.model.errors import RecordError
from iceflow.model.limits import KEY_GROUPS

EACH_ITS_OWN = range(KEY_GROUPS)


@pytest.mark.parametrize(
    "keys",
    [
        [1, 1.0, True, np.int8(1), np.uint64(1), np.float32(1), np.True_],
        [0, -0.0, False],
        [2**70, float(2**70), np.float64(2**70)],
        [2**63, float(2**63), np.uint64(2**63)],
        [0.5, np.float16(0.5), np.longdouble(0.5)],
        [float("inf"), np.float32("inf")],
        ["é", np.str_("é")],
        [(1, ("a", None)), (1.0, (np.str_("a"), None))],
    ],
)
def test_equal_keys_share_a_group(keys):
    check_keys(keys)
    assert len({key_group(key) for key in keys}) == 1


def test_groups_follow_the_encoding_in_the_manual():
    def murmur(data):
        return mmh3.hash(data, 0, signed=False)

    assert key_group("é") == murmur(b"\xc3\xa9") % 256
    assert key_group(-2) == murmur(b"\xfe" + b"\xff" * 7) % 256
    assert key_group(2**64) == murmur(bytes(8) + b"\1") % 256
    assert key_group((None, 0.5)) == murmur(struct.pack("<II", murmur(b"\xc0"), murmur(struct.pack("<d", 0.5)))) % 256


def test_groups_do_not_depend_on_the_hash_seed():
    keys = ["word", b"word", None, ("a", 1.5), "\ud800"]
    code = f"from iceflow.codec.keys.groups import key_group; print([key_group(key) for key in {keys!a}])"
    for seed in ("1", "2"):
        output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        assert output.decode().strip() == str([key_group(key) for key in keys])


texts = st.text("abé\ud800", max_size=3)
kinds = [st.integers(), st.integers(0, 99), texts, st.binary(max_size=3), st.floats(allow_nan=False), st.none()]
kinds += [st.tuples(texts, st.tuples(st.integers(), st.booleans())), st.lists(texts, max_size=2).map(tuple)]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.one_of(*(st.lists(kind, max_size=8) for kind in [*kinds, st.one_of(kinds)])), st.sampled_from([1, 70]))
def test_a_split_sends_each_pair_to_its_groups_owner_in_order(keys, repeats):
    pairs = [(key, i) for i, key in enumerate(keys * repeats)]
    owners = [group * 7 % 3 for group in range(KEY_GROUPS)]
    expected = [[pair for pair in pairs if owners[key_group(pair[0])] == share] for share in range(3)]
    assert split_by_key(pairs, owners, 3) == expected


def test_falsy_keys_are_keys():
    pairs = [(key, 1) for key in (0, "", None, b"", ())]
    assert Counter(pair for share in split_by_key(pairs, EACH_ITS_OWN, KEY_GROUPS) for pair in share) == Counter(pairs)


@pytest.mark.parametrize("make", [int, lambda i: i << 16, "user{}".format, lambda i: (i // 200, i % 200)])
def test_regular_keys_spread_evenly(make):
    sizes = [len(share) for share in split_by_key([(make(i), 0) for i in range(51_200)], EACH_ITS_OWN, KEY_GROUPS)]
    assert 140 < min(sizes) <= max(sizes) < 260


def nested(depth):
    return (nested(depth - 1),) if depth else 1


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ({}, "type dict"),
        ([1], "type list"),
        ((1, ("a", [2])), "type list"),
        (set(), "type set"),
        (namedtuple("Row", "a")([]), "type list"),
        (np.zeros(1), "type ndarray"),
        (float("nan"), "NaN"),
        ((np.float32("nan"),), "NaN"),
        (nested(33), "limit of 32"),
    ],
)
def test_what_cannot_be_a_key_is_named_however_it_is_met(key, words):
    for attempt in (
        lambda: key_group(key),
        lambda: check_keys(["fine", nested(32), key]),
        lambda: split_by_key([(key, 1)], [0] * KEY_GROUPS, 1),
        lambda: split_by_key([(key, 1)], [0, 1] * 128, 2),
    ):
        with pytest.raises(RecordError, match=words):
            attempt()


@pytest.mark.parametrize("odd", ["ab", 7, (1,), (1, 2, 3), {0: 1, 1: 2}])
def test_a_record_that_is_no_pair_is_refused(odd):
    with pytest.raises(RecordError, match=rf"pairs.*{type(odd).__name__}.*key_by"):
        split_by_key([("a", 1), odd], [0, 1] * 128, 2)
