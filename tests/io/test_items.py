import itertools
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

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
        read_all(Items(make(range(3))), position=(5, None))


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


def position_after_all(items):
    source = open_source(items, FakeContext())
    drain(source)
    return source.position()


@dataclass
class Point:
    x: int


class Plain:
    def __init__(self, x):
        self.x = x


# Each makes 3,000 items from a number, which changes only one of them, in the middle.
ITEMS = {
    "pairs": lambda n: [("a", n if at == 1500 else 0) for at in range(3000)],
    "dicts with sets": lambda n: [{"s": {"a", "b", str(n if at == 1500 else 0)}} for at in range(3000)],
    "array": lambda n: np.insert(np.zeros((2999, 2)), 1500, n / 1e12, axis=0),
    "array of objects": lambda n: np.array([n if at == 1500 else None for at in range(3000)]),
    "text": lambda n: "\udc80" * 1500 + str(n) + "a" * 1499,
    "dataclasses": lambda n: [Point(n if at == 1500 else 0) for at in range(3000)],
    "plain objects": lambda n: [Plain(n if at == 1500 else 0) for at in range(3000)],
    "range": lambda n: range(n, n + 3000),
}


@pytest.mark.parametrize("wrap", [lambda items: items, iter], ids=["collection", "iterator"])
@pytest.mark.parametrize("kind", ITEMS)
def test_only_the_same_items_resume(kind, wrap):
    position = position_after_all(Items(wrap(ITEMS[kind](1))))
    assert read_all(Items(wrap(ITEMS[kind](1))), position=position) == []
    with pytest.raises(InputError, match="other items"):
        read_all(Items(wrap(ITEMS[kind](2))), position=position)


@pytest.mark.parametrize("wrap", [lambda items: items, iter], ids=["collection", "iterator"])
@pytest.mark.parametrize("kind", ITEMS)
def test_the_digest_before_opening_is_that_after_reading(kind, wrap):
    source = open_source(Items(wrap(ITEMS[kind](1))))
    drain(source)
    assert Items(wrap(ITEMS[kind](1))).input_digest() == source.input_digest()
    assert Items(wrap(ITEMS[kind](2))).input_digest() != source.input_digest()


def test_a_longer_list_is_refused_too():
    with pytest.raises(InputError, match="other items"):
        read_all(Items([1, 2, 3, 4]), position=position_after_all(Items([1, 2, 3])))


def test_a_live_generator_is_refused_at_its_first_new_value_or_goes_on_if_it_does_not_replay():
    position, readings = position_after_all(Items(iter(range(1000)), endless=True)), iter(range(5000, 5003))
    with pytest.raises(InputError, match="replays=False"):
        read_all(Items(readings, endless=True), position=position)
    assert read_all(Items(readings, endless=True, replays=False), position=position) == [5001, 5002]


def test_a_generator_can_resume_again_and_again():
    position, read = None, []
    while len(read) < 20_000:
        source = open_source(Items(n for n in range(20_000)), position=position)
        read += read_some(source)
        position = source.position()
        source.close()
    assert read == list(range(20_000))


def test_an_object_that_a_generator_changes_and_yields_again_comes_as_it_was_each_time():
    def frames():
        frame = {"pixels": np.zeros(1), "seen": []}
        for n in range(3):
            frame["pixels"] += 1
            frame["seen"].append(n)
            yield n, frame

    got = [(frame["pixels"][0], frame["seen"]) for _, frame in read_all(Items(frames()))]
    assert got == [(1, [0]), (2, [0, 1]), (3, [0, 1, 2])]


def test_a_table_without_an_arrow_stream_is_refused_with_both_remedies():
    class Sheet(dict):
        columns, shape = ["a"], (2, 1)

    with pytest.raises(ConfigError, match=r"Sheet gives its columns.*its rows.*\[frame\]"):
        Items(Sheet(a=[1, 2]))


class Countdown:
    left = 2

    def __iter__(self):
        return self

    def step(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left

    __next__ = step


def test_a_stop_iteration_from_a_mapped_function_is_not_the_end():
    def initial(line):
        return next(iter(line))

    with pytest.raises(InputError, match=r"initial .* raised StopIteration"):
        read_all(Items(enumerate(map(initial, ["a", "", "b"]))))
    assert read_all(Items(map(str, Countdown()))) == ["1", "0"]


def test_an_index_error_inside_a_sequence_is_not_the_end():
    class FirstWords(Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, at):
            return ["a", "", "b"][at].split()[0]

    with pytest.raises(ConfigError, match="has 3 items, but iterating it ended after 1"):
        Items(FirstWords())
