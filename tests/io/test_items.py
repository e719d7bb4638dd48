import itertools
import threading
from collections import deque

import numpy as np
import pytest

from iceflow.io import Items
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import FakeContext, drain, open_source, read_all, read_some, read_with_a_crash_after_every_commit


@pytest.mark.parametrize("make", [list, tuple, deque, set, dict.fromkeys, np.array, lambda items: items])
def test_a_collection_is_split_evenly_between_instances(make):
    items = Items(make(range(10)))
    parts = [read_all(items, FakeContext(instance=n, instances=4)) for n in (1, 2, 3, 4)]
    assert items.splits
    assert sorted(itertools.chain(*parts)) == list(range(10))
    assert {len(part) for part in parts} == {2, 3}


def test_copies_share_the_items():
    record = [threading.Lock()]  # which cannot be copied
    assert read_all(Items([record]))[0] is record


def test_a_sequence_resumes_by_count():
    context = FakeContext(instance=2, instances=2)
    assert read_with_a_crash_after_every_commit(Items(range(60_000)), context) == list(range(30_000, 60_000))


def test_a_generator_resumes_by_count():
    source = open_source(Items(n for n in range(30_000)))
    first, position = read_some(source), source.position()
    source.close()
    assert first + read_all(Items(n for n in range(30_000)), position=position) == list(range(30_000))


@pytest.mark.parametrize("make", [list, iter])
def test_resuming_with_fewer_items_is_an_error(make):
    with pytest.raises(InputError, match="had given 5 records"):
        read_all(Items(make(range(3))), position=5)


def test_a_used_iterator_is_an_error_and_not_an_empty_input():
    items = Items(iter([1]))
    assert not items.splits
    assert read_all(items) == [1]
    with pytest.raises(InputError, match="used already"):
        read_all(items)


def test_an_item_is_passed_on_without_waiting_for_the_next():
    go = threading.Event()

    def slow():
        yield "first"
        go.wait()
        yield "second"

    source = open_source(Items(slow()))
    assert read_some(source) == ["first"]
    assert source.read() == source.read() == []
    go.set()
    assert drain(source) == ["second"]


@pytest.mark.parametrize(("item", "most"), [(0, 8192), (("key", {"frame": bytes(400_000)}), 3)], ids=["small", "large"])
def test_an_endless_iterable_is_read_only_a_little_ahead(item, most):
    made, before = itertools.count(), set(threading.enumerate())
    source = open_source(Items((item for _ in made), endless=True))
    (thread,) = set(threading.enumerate()) - before
    taken = len(read_some(source))
    thread.join(0.1)
    source.close()
    thread.join()
    assert source.endless
    assert next(made) <= taken + most <= 2 * most


def test_large_items_of_a_list_come_a_few_at_a_time():
    assert len(open_source(Items([("key", bytes(400_000))] * 100)).read()) == 3


def test_a_generators_exception_comes_after_its_items():
    def failing():
        yield 1
        raise KeyError("mine")

    source = open_source(Items(failing()))
    assert read_some(source) == [1]
    with pytest.raises(KeyError, match="mine"):
        read_some(source)


def test_what_is_not_iterable_is_refused():
    with pytest.raises(ConfigError, match="not function"):
        Items(lambda: [1])
