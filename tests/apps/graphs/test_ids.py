"""`Ids` against lists of text."""

from random import Random

import numpy as np
import pytest
from iceflow.apps.graphs import ids as module
from iceflow.apps.graphs.ids import Ids


def ids_of(texts):
    return Ids.from_lines("".join(f"{text}\n" for text in texts).encode())


@pytest.mark.parametrize("longest", [0, 3, 7, 8, 30])
@pytest.mark.parametrize("hashes", ["good", "all equal"])
def test_ids_are_told_apart_exactly_whatever_their_hashes(monkeypatch, longest, hashes):
    if hashes == "all equal":
        monkeypatch.setattr(module, "_mixed", lambda words: np.multiply(words, 0, out=words))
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
