"""A step that makes much from little stops in the middle of a batch when its turn is full, and stays exactly-once."""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import pytest

import iceflow as ice
from iceflow.model.tags import at_or_before
from iceflow.runtime.output import expander, expansion, piece_size, postponed, router
from tests.operators.stream_rig import CASES, run_streams, stream
from tests.sim.world import Collect, Listed, World, simulate


@pytest.fixture
def tiny_turns(monkeypatch):
    monkeypatch.setattr(expander, "_TURN_RESULTS", 20)
    monkeypatch.setattr(expander, "_FIRST_PIECE", 3)
    monkeypatch.setattr(expander, "_LARGEST_PIECE", 7)
    monkeypatch.setattr(expansion, "WHOLE_RESULTS", 10)
    monkeypatch.setattr(postponed, "_MOST_RECORDS", 3)


def counted(n):
    yield from ((n, i) for i in range(n))


async def counted_async(n):
    for i in range(n):
        yield n, i


def emptied(box):
    while box["left"]:
        box["left"] -= 1
        yield box["n"], box["n"] - box["left"] - 1


WAYS = {
    "list": lambda t: t.flat_map(lambda n: list(counted(n))),
    "generator": lambda t: t.flat_map(counted),
    "async generator": lambda t: t.flat_map(counted_async),
    "own actor": lambda t: t.flat_map(counted, instances=2),
    "changes its record": lambda t: t.map(lambda n: {"n": n, "left": n}).flat_map(emptied),
    "map_batch": lambda t: t.map_batch(lambda ns: (pair for n in ns for pair in counted(n))),
    "two in a row": lambda t: t.flat_map(counted).flat_map(lambda pair: [pair] * 15).filter(bool).distinct(),
    "not storable": lambda t: t.map(lambda n: (n, threading.Lock())).flat_map(lambda pair: counted(pair[0])),
}
NUMBERS = [5, 40, 0, 12, 1, 33, 10, 9, 27, 2]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(2))
def test_through_faults_each_result_comes_once_in_its_epoch(tiny_turns, way, seed):
    def build():
        flow = ice.Flow("much")
        numbers = flow.source(Listed(NUMBERS, batch=4), epoch=lambda n: NUMBERS.index(n) // 3)
        WAYS[way](numbers).sink(Collect(), name="out")
        return flow

    found = Counter((tag.epoch, pair) for tag, pair in simulate(build, seed)["out"])
    assert found == Counter((NUMBERS.index(n) // 3, pair) for n in NUMBERS for pair in counted(n))


@pytest.mark.parametrize(("seed", "instances"), CASES)
def test_postponed_records_hold_their_windows_open_through_rescales(tiny_turns, seed, instances):
    def build(pairs):
        ones = pairs.flat_map(lambda pair: itertools.repeat((pair[0], 1), 13), name="step", instances=instances)
        return ones.window(ice.Fixed(10)).reduce(int.__add__)

    records = stream(seed, 60)
    wanted = Counter((key, (time - time % 10, time - time % 10 + 10)) for key, (time, _) in records)
    assert sorted(run_streams(build, [records], seed).records) == sorted((w, 13 * n) for w, n in wanted.items())


def test_postponed_records_hold_their_round_open(tiny_turns):
    def build():
        flow = ice.Flow("rounds")
        body = lambda _, numbers: numbers.flat_map(lambda n: itertools.repeat(1, n + 10)).reduce(int.__add__)  # noqa: E731
        flow.source(Listed([30])).iterate(body, rounds=3).sink(Collect(), name="out")
        return flow

    assert [n for _, n in simulate(build, 1)["out"]] == [60]


def test_an_endless_generator_stops_when_take_has_enough():
    flow, sink = ice.Flow("endless"), Collect()
    flow.source(Listed([0])).flat_map(itertools.count).take(5).sink(sink)
    World(flow, nodes=1).finish()
    assert sink.records == [0, 1, 2, 3, 4]


def test_take_ends_only_after_the_steps_that_are_fused_into_it(tiny_turns):
    flow, sink = ice.Flow("after"), Collect()
    flow.source(Listed([90, 50, 7], endless=True)).take(2).flat_map(range).sink(sink)
    World(flow, nodes=1).finish()
    assert sink.records == [*range(90), *range(50)]


def test_a_generator_waits_for_a_consumer_that_is_down(tiny_turns):
    made, flow = itertools.count(), ice.Flow("waits")
    numbers = flow.source(Listed([0]), name="read", buffer_bytes=4000)
    numbers.flat_map(lambda _: (next(made) for _ in range(100_000))).sink(Collect(), name="out")
    world = World(flow, nodes={"a": ["read"], "b": ["out"]})
    world.run_until(lambda: world.results.get("out"))
    world.crash("b")
    world.run(5)
    assert next(made) < 2000


def test_a_long_call_that_gives_other_results_after_a_crash_fails_by_name(tiny_turns):
    runs, flow = itertools.count(), ice.Flow("other")
    numbers = flow.source(Listed([0]), name="read", buffer_bytes=4000)
    numbers.flat_map(lambda _: range(next(runs), 5000), on_error="skip").sink(Collect(), name="out")
    world = World(flow, nodes={"a": ["read"], "b": ["out"]})
    world.run_until(lambda: world.results.get("out"))
    world.restart("a")
    world.run_until(lambda: world.errors)
    assert "has now given other ones for the same input" in str(world.errors[0][1])


class Copies(ice.BatchActor):
    """Sends 15 copies of one record in each callback, and the number of records of each tag at its end."""

    def on_batch(self, port, batch):
        self.send_batch("out", batch.take([0] * 15))
        self.state.as_list("seen", tag=batch.tag).append(batch.rows[0])
        self.notify_at(batch.tag)
        self.context.take_later(port, batch.slice(1, len(batch)))

    def on_notify(self, tag):
        self.send_by("out", [tuple(self.state.as_list("seen", tag=tag))])


@pytest.mark.parametrize("seed", range(3))
def test_what_an_actor_takes_later_comes_in_order_and_before_its_notification(tiny_turns, seed):
    def build():
        flow = ice.Flow("later")
        flow.source(Listed(range(12), batch=12), epoch=lambda n: n // 6).apply(Copies()).sink(Collect(), name="out")
        return flow

    found = Counter(record for _, record in simulate(build, seed)["out"])
    assert found == dict.fromkeys(range(12), 15) | {tuple(range(6)): 1, tuple(range(6, 12)): 1}


class CopiesAtEnd(Copies):
    """Does the same with the records of a round, once that is complete."""

    def on_batch(self, port, batch):
        if port == "complete":
            assert not any(at_or_before(time, batch.tag.time) for time in self.context.frontier)
            super().on_batch(port, batch)
        else:
            self.state.as_list("waiting", tag=batch.tag).extend(batch.rows)
            self.notify_at(batch.tag)

    def notify_at(self, tag):
        if len(self.state.as_list("waiting", tag=tag)):
            super().notify_at(tag)

    def on_notify(self, tag):
        self.context.take_later("complete", ice.RecordBatch(list(self.state.as_list("waiting", tag=tag)), tag))
        self.state.drop("waiting", tag=tag)


@pytest.mark.parametrize("seed", range(2))
def test_what_a_notification_takes_later_does_not_set_a_loops_frontier_back(tiny_turns, seed):
    def build():
        flow = ice.Flow("back")
        body = lambda _, numbers: numbers.apply(CopiesAtEnd()).map(int, instances=2).distinct()  # noqa: E731
        flow.source(Listed(range(12), batch=12)).iterate(body, rounds=2).sink(Collect(), name="out")
        return flow

    assert sorted(n for _, n in simulate(build, seed)["out"]) == list(range(12))


def padded(n):
    return n, "x" * 2000


@pytest.mark.parametrize("has_input", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_map_with_large_results_keeps_its_order_and_its_bad_records_through_faults(monkeypatch, seed, has_input):
    monkeypatch.setattr(expander, "_TURN_BYTES", 4000)
    monkeypatch.setattr(piece_size, "_PIECE_BYTES", 7000)
    monkeypatch.setattr(router, "_WAITING_BYTES", 5000)

    def build():
        flow = ice.Flow("large")
        numbers = flow.source(Listed(range(90), batch=45), epoch=lambda n: n // 30)
        inputs = {"side": flow.source(Listed([1])).cache()} if has_input else None
        results = numbers.map(lambda n, **_: padded(n // (n % 7 > 0)), inputs, on_error="divert")
        results.sink(Collect(), name="out")
        results.errors.map(lambda bad: bad["record"]).sink(Collect(), name="bad")
        return flow

    found = simulate(build, seed)
    assert [(tag.epoch, r) for tag, r in found["out"]] == [(n // 30, padded(n)) for n in range(90) if n % 7]
    assert [n for _, n in found["bad"]] == list(range(0, 90, 7))


@dataclass(slots=True)
class Slotted:
    text: str


class Named(NamedTuple):
    text: str


class OwnDict(dict):
    def __init__(self, text):
        super().__init__(text=text)
        self.__dict__ = self


@pytest.mark.parametrize("wrap", [str, Slotted, Named, OwnDict])
def test_a_map_is_given_few_records_at_once_if_its_results_are_large(wrap):
    flow, sink = ice.Flow("few"), Collect()
    results = flow.source(Listed(range(60), batch=60)).map(lambda n: wrap(str(n).rjust(10**6)))
    results.map_batch(lambda large: [len(large)]).sink(sink)
    World(flow, nodes=1).finish()
    assert sink.records == [4] * 15


def test_a_map_with_large_results_stops_in_the_middle_of_a_batch():
    made, flow = itertools.count(), ice.Flow("stops")
    numbers = flow.source(Listed(range(120), batch=120))
    numbers.map(lambda _: str(next(made)).rjust(10**6)).take(1).sink(Collect())
    World(flow, nodes=1).finish()
    assert next(made) < 60
