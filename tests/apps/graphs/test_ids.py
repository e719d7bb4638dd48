"""`Ids` against lists of text."""

import re
from collections import Counter
from itertools import chain
from random import Random

import numpy as np
import pytest
from iceflow.apps.graphs import ids as module
from iceflow.apps.graphs import order
from iceflow.apps.graphs.bundles import EdgeBundles, ends_of
from iceflow.apps.graphs.ids import Ids
from iceflow.apps.graphs.index import IdIndex
from iceflow.apps.reach import split_starts

import iceflow as ice
from iceflow.codec.keys.groups import key_group


def ids_of(texts):
    return Ids.from_lines("".join(f"{text}\n" for text in texts).encode())


@pytest.mark.parametrize("longest", [0, 3, 7, 8, 30])
@pytest.mark.parametrize("hashes", ["good", "all equal"])
def test_ids_are_told_apart_exactly_whatever_their_hashes(monkeypatch, longest, hashes):
    if hashes == "all equal":
        monkeypatch.setattr(module, "_mixed", lambda words: np.multiply(words, 0, out=words))
    monkeypatch.setattr(module, "_PIECE_IDS", 64)
    random = Random(longest)
    texts = ["a" * random.randrange(longest) + random.choice("ab\0ÿ"[:longest]) for _ in range(200 if longest else 0)]
    distinct, places = ids_of(texts).distinct()
    assert list(distinct) == list(dict.fromkeys(texts))
    assert list(distinct.take(places)) == texts


def test_the_owner_of_an_id_is_fixed_and_does_not_depend_on_the_ids_around_it():
    texts = ["1", "seven77", "eight888", "Zürich", "http://example.org/a/long/name"]
    assert (
        ids_of(texts).owners(200).tolist()
        == [ids_of([text]).owners(200)[0] for text in texts]
        == [23, 111, 110, 51, 111]
    )


@pytest.mark.parametrize("form", ["{}", "user_{:012}", "{}000"])
def test_similar_ids_are_spread_evenly(form):
    assert np.bincount(ids_of(map(form.format, range(40_000))).owners(4)).min() > 9_700


def place_in_order(text):
    return (0, int(text), len(text), text[0] == "-") if re.fullmatch("-?[0-9]+", text) else (1, text)


@pytest.mark.parametrize("alphabet", ["0-", "019", "0000019-", "01-a\0é😀", "1"])
@pytest.mark.parametrize("prefix", ["", "-", "0000000", "123456789012345678", "-1234567", "a long name "])
def test_the_smallest_id_of_each_group(monkeypatch, alphabet, prefix):
    monkeypatch.setattr(order, "_AT_ONCE", 70)
    random = Random(alphabet + prefix)
    texts = sorted({prefix + "".join(random.choices(alphabet, k=random.randint(1, 11))) for _ in range(300)})
    groups = [random.randrange(len(texts) // 3) for _ in texts]
    candidates = random.sample(range(len(texts)), len(texts) - 2)
    expected = [-1] * len(texts)
    for index in sorted(candidates, key=lambda index: place_in_order(texts[index]), reverse=True):
        expected[groups[index]] = index
    assert order.smallest_of_groups(ids_of(texts), np.array(candidates), np.array(groups)).tolist() == expected


@pytest.mark.parametrize("longest", [3, 30])
@pytest.mark.parametrize("hashes", ["good", "all equal"])
def test_an_index_finds_exactly_the_pairs_of_its_keys_in_bounded_portions(monkeypatch, longest, hashes):
    if hashes == "all equal":
        monkeypatch.setattr(module, "_mixed", lambda words: np.multiply(words, 0, out=words))
    monkeypatch.setattr("iceflow.apps.graphs.index._FOUND_AT_ONCE", 50)
    random, pairs, found = Random(longest), [], IdIndex()
    names = ["a" * random.randrange(longest) + random.choice("abcÿ") for _ in range(30)]
    for size in (1, 100, 10, 2, 3, 200, 1):
        new = [(random.choice(names[:20]), random.choice(names)) for _ in range(size)]
        found.add(*map(ids_of, zip(*new, strict=True)))
        pairs += new
        keys = random.choices(names, k=40)
        portions = [list(zip(places.tolist(), ids, strict=True)) for places, ids in found.find(ids_of(keys))]
        wanted = [(at, value) for at, key in enumerate(keys) for other, value in pairs if other == key]
        assert sorted(chain.from_iterable(portions)) == sorted(wanted)
        assert max(map(len, portions)) <= 50 + max(Counter(at for at, _ in wanted).values(), default=0)


def test_bundles_hold_every_edge_and_each_has_one_key_group(tmp_path):
    random = Random(1)
    names = [f"{'Zürich' * random.randrange(3)}{number}" for number in range(500)]
    edges = [(random.choice(names), random.choice(names)) for _ in range(30_000)]
    (file := tmp_path / "edges").write_text("".join(f"{x} {y}\n" for x, y in edges))
    bundles = ice.Flow("bundles").source(EdgeBundles(str(file))).collect()
    assert len(bundles) < len(edges) / 2
    assert sorted(zip(*ends_of(bundles), strict=True)) == sorted(edges)
    assert all({key_group(x) for x in ends_of([bundle])[0]} == {key_group(bundle[0])} for bundle in bundles)


def test_a_start_of_reach_never_has_a_line_feed():
    assert split_starts("New York\nOslo, Rome") == ["New York", "Oslo", "Rome"]
