"""`Ids` against lists of text."""

import re
from random import Random

import numpy as np
import pytest
from iceflow.apps.graphs import ids as module
from iceflow.apps.graphs import order
from iceflow.apps.graphs.ids import Ids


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
