"""Small batches of many tags travel as one, and come apart again unchanged."""

import pytest

from iceflow.codec.batch import RecordBatch
from iceflow.codec.keys.groups import group_owners
from iceflow.codec.mixed import MixedBatch, mix_small, unmix
from iceflow.codec.records import unpack
from iceflow.model.errors import Malformed, RecordError
from iceflow.model.tags import Tag
from iceflow.model.times import LateTime

VALUES = [7, "é", (1, ("a", 2)), 2**80, ""]


def batches(*, timed=False):
    tags = [Tag(n // 2, (n, 0), (("id", value), ("other", 0))) for n, value in enumerate(VALUES)]
    rows = [[(key, n) for key in range(n + 1)] for n in range(len(tags))]
    return [RecordBatch(r, tag, [5] * len(r) if timed else None) for r, tag in zip(rows, tags, strict=True)]


def contents(parts):
    return [(part.tag, part.rows, part.times) for part in parts]


def arrived(mixed):
    return list(unmix(unpack(mixed.encode()), mixed.tag, len(mixed)))


@pytest.mark.parametrize("timed", [False, True])
def test_batches_arrive_as_they_were_sent(timed):
    (mixed,) = mix_small(batches(timed=timed))
    assert contents(arrived(mixed)) == contents(batches(timed=timed))


def test_a_late_record_stays_late():
    sent = batches(timed=True)
    sent[2].times[1] = LateTime(3, 4, "step")
    late = arrived(MixedBatch.of(sent))[2].times[1]
    assert (late, late.watermark, late.step) == (3, 4, "step")


def test_each_key_goes_to_the_share_that_it_would_without_mixing():
    owners, sent = group_owners(7), batches(timed=True)
    for share, part in enumerate(MixedBatch.of(sent).split_by_key(owners, 7)):
        wanted = [batch.split_by_key(owners, 7)[share] for batch in sent]
        assert contents(arrived(part) if part else []) == contents(filter(None, wanted))


def test_few_long_or_heavy_batches_keep_an_object_each():
    long = RecordBatch(list(range(65)), Tag(9))
    heavy = [RecordBatch([bytes(10_000)], Tag(n)) for n in range(5)]
    for sent in (batches()[:3], [*batches()[:3], long, *batches()[:3]], heavy):
        assert list(mix_small(sent)) == sent


def test_a_tag_that_is_too_large_for_a_name_is_refused_wherever_it_stands():
    sent = batches()
    sent[3].tag = sent[3].tag.with_(id="é" * 200)
    with pytest.raises(RecordError, match="over the limit of 1024 bytes"):
        MixedBatch.of(sent).encode()


@pytest.mark.parametrize(
    "change",
    [
        {"more": 1},
        {"tags": None},
        {"tags": []},
        {"tags": [[], []]},
        {"tags": [[1, 2]]},
        {"tags": [[1, 2], [0, 0], [0, 0]]},
        {"tags": [[1, 2], [0]]},
        {"tags": [[0, 2], [0, 0]]},
        {"tags": [[1, -2], [0, 0]]},
        {"tags": [[1, 2**63], [0, 0]]},
        {"tags": [[1, True], [0, 0]]},
        {"tags": [[1, 2], [0, 0.5]]},
        {"tags": [[1, 2], [0, (1, [2])]]},
        {"tags": [[1, 2], [0, "x" * 2000]]},
        {"counts": [3]},
        {"counts": [3, 0]},
        {"counts": [1, 1]},
        {"counts": [1, 2.0]},
        {"counts": b"\1\2"},
        {"records": ["a", "b"]},
        {"records": "abc"},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_mixed_batch_that_does_not_add_up_is_malformed(change):
    first = Tag(1, (), (("id", 0),))
    value = {"tags": [[1, 2], [0, 0]], "counts": [1, 2], "records": ["a", "b", "c"]}
    assert [batch.rows for batch in unmix(value, first, 3)] == [["a"], ["b", "c"]]
    with pytest.raises(Malformed):
        unmix(value | change, first, 3)
