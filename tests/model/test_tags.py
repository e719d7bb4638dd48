import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.model.errors import Malformed, RecordError
from iceflow.model.tags import MAX_TAG_BYTES, Tag, at_or_before, earliest, first_tag, parse_tag, tag_words

seeded = settings(derandomize=True, deadline=None, database=None)
small = st.integers(0, 3)
times = st.tuples(small, st.tuples(small, small))
values = st.recursive(
    st.integers() | st.text('a=/"é\ud800', max_size=4), lambda inner: st.lists(inner).map(tuple), max_leaves=5
)


def test_epochs_and_loop_counters_are_ordered_only_together():
    assert at_or_before((0, (1, 9)), (0, (2, 0)))
    assert at_or_before((0, (1,)), (0, (1,)))
    assert not at_or_before((0, (5,)), (1, (0,)))
    assert not at_or_before((1, (0,)), (0, (5,)))


@seeded
@given(st.lists(times))
def test_the_earliest_times_are_those_that_no_other_is_before(some):
    minimal = {t for t in some if not any(other != t and at_or_before(other, t) for other in some)}
    assert earliest(some) == sorted(minimal)


@seeded
@given(st.integers(0, 2**63 - 1), st.lists(small, max_size=3).map(tuple), values, values)
def test_a_tag_survives_being_written_in_a_name(epoch, loops, query, path):
    tag = Tag(epoch, loops, (("query", query), ("path", path)))
    assert parse_tag(tag_words(tag)) == tag


def test_a_tag_reads_plainly_in_a_name():
    tag = first_tag({"query": "a", "path": (1, 2)}, depth=2)
    assert tag_words(tag) == [b"epoch=0", b"loops=[0,0]", b'query="a"', b"path=[1,2]"]


def test_with_changes_only_what_it_is_given():
    tag = first_tag({"query": 0, "path": ()}).with_(epoch=4)
    changed = tag.with_(path=(1, "a"))
    assert (changed.time, changed["query"], changed["path"], tag["path"]) == ((4, ()), 0, (1, "a"), ())
    assert changed.with_(path=(), epoch=0) == first_tag({"query": 0, "path": ()})


def test_an_undeclared_dimension_is_named_with_those_declared():
    tag = first_tag({"query": 0})
    with pytest.raises(RecordError, match=r"'qeury'.*query"):
        tag.with_(qeury=1)
    with pytest.raises(KeyError, match="qeury"):
        tag["qeury"]


@pytest.mark.parametrize("value", [1.5, True, None, [1], (1, (b"x",))])
def test_a_dimension_takes_only_ints_strs_and_tuples(value):
    with pytest.raises(RecordError, match="'query' takes"):
        first_tag({"query": 0}).with_(query=value)


def test_a_tag_over_the_limit_is_refused_at_both_ends():
    with pytest.raises(RecordError, match=f"limit of {MAX_TAG_BYTES}"):
        tag_words(first_tag({"query": "x" * MAX_TAG_BYTES}))
    with pytest.raises(Malformed, match=f"limit of {MAX_TAG_BYTES}"):
        parse_tag([b"epoch=0", b'query="%b"' % (b"x" * MAX_TAG_BYTES)])


@pytest.mark.parametrize(
    "name",
    [b"", b"q=1", b"epoch=-1", b"epoch=1.0", b"epoch=true", b'epoch="1"', b"epoch=0/loops=1", b"epoch=0/loops=[[1]]"],
)
def test_a_bad_time_is_malformed(name):
    with pytest.raises(Malformed):
        parse_tag(name.split(b"/"))


@pytest.mark.parametrize("word", [b"q={}", b"q=null", b"q", b"\xff=1", b"q=" + b"[" * 1000])
def test_a_bad_dimension_is_malformed(word):
    with pytest.raises(Malformed):
        parse_tag([b"epoch=0", word])
