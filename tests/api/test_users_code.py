"""Users' functions that raise, or give something other than what their step expects."""

import threading

import pandas as pd
import polars as pl
import pytest

import iceflow as ice
from iceflow.testing import ListSink, ListSource, Simulation
from tests.api.running import problems_in, records_of, results_of


def numbers(**options):
    return ice.Flow("code").source(ListSource([1, 2, 3]), name="numbers", **options)


def pairs():
    return numbers().map(lambda n: ("k", n))


def yielding(fn):
    def generator(record):
        yield fn(record)

    return generator


def undecided(fn):
    return type("Undecided", (), {"__bool__": fn})()


PLACES = {
    "map": lambda fn: numbers().map(fn),
    "filter": lambda fn: numbers().filter(fn),
    "filter's result": lambda fn: numbers().filter(lambda _: undecided(fn)),
    "flat_map": lambda fn: numbers().flat_map(yielding(fn)),
    "map_batch": lambda fn: numbers().map_batch(fn),
    "with_time": lambda fn: numbers().with_time(fn),
    "epoch": lambda fn: numbers(epoch=fn),
    "reduce": lambda fn: numbers().reduce(fn),
    "keyed_reduce": lambda fn: pairs().keyed_reduce(fn),
    "stateful": lambda fn: pairs().stateful(fn),
    "window": lambda fn: pairs().with_time(len).window(ice.Sessions(1)).reduce(fn),
    "as_": lambda fn: (n := numbers()).map(lambda n, side: n, inputs={"side": n.cache(as_=fn)}),
    "collection": lambda fn: ice.Collection(numbers().map(lambda n: (n, 1))).map(fn).changes(),
    "items": lambda fn: ice.Flow("code").source(ice.io.Items(fn(n) for n in range(3))),
}


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, GeneratorExit, EOFError, SystemExit])
@pytest.mark.parametrize("place", PLACES)
def test_no_exception_is_taken_for_the_end_of_the_records(place, error):
    def fail(*_):
        raise error

    with pytest.raises(ice.FlowError, match=error.__name__):
        records_of(PLACES[place](fail))


@pytest.mark.parametrize(
    "result",
    ["text", b"bytes", {"a": 1}, pd.DataFrame({"a": [1]}), pl.DataFrame({"a": [1]})],
    ids=lambda r: type(r).__module__,
)
@pytest.mark.parametrize("step", ["flat_map", "map_batch"])
def test_one_record_in_place_of_several_is_refused(step, result):
    with pytest.raises(ice.FlowError, match=rf"{step} has returned a {type(result).__name__}.*put it in a list"):
        records_of(getattr(numbers(), step)(lambda _: result))


async def is_odd(n):
    return n % 2


async def twice(record):
    return [record, record]


@pytest.mark.parametrize(
    ("wire", "wanted"),
    [
        (lambda tset: tset.filter(lambda n: n > 1 and is_odd(n)), [3]),
        (lambda tset: tset.map(lambda n: is_odd(n)), [1, 0, 1]),
        (lambda tset: tset.key_by(lambda n: is_odd(n)), [(1, 1), (0, 2), (1, 3)]),
        (lambda tset: tset.flat_map(lambda n: twice(n)), [1, 1, 2, 2, 3, 3]),
        (lambda tset: tset.map_batch(lambda batch: twice(len(batch))), [3, 3]),
        (lambda tset: tset.with_time(lambda n: is_odd(n), 0).late, [2]),
    ],
)
def test_a_coroutine_from_a_plain_function_is_awaited(wire, wanted):
    assert records_of(wire(numbers())) == wanted


def lock_for_two(n):
    return "k", threading.Lock() if n == 2 else n


ONWARD = {
    "sink": lambda tset: tset,
    "filter": lambda tset: tset.filter(bool),
    "keyed_reduce": lambda tset: tset.keyed_reduce(lambda left, right: left if type(left) is not int else right),
    "gather": lambda tset: tset.gather().flat_map(list),
    "window": lambda tset: (
        tset.with_time(len).window(ice.Fixed(9)).gather().flat_map(lambda r: [("k", n) for n in r[1]])
    ),
}


@pytest.mark.parametrize("onward", ONWARD)
def test_a_record_that_cannot_be_sent_names_the_step_that_made_it(onward):
    with pytest.raises(ice.FlowError, match=r"step 'map-\d+' \(in numbers/1.*lock"):
        records_of(ONWARD[onward](numbers().map(lock_for_two)))


@pytest.mark.parametrize("onward", ONWARD)
def test_the_policy_of_a_step_covers_the_records_that_it_cannot_send(onward):
    made = numbers().map(lock_for_two, on_error="divert")
    good, (bad,), report = results_of(ONWARD[onward](made), made.errors)
    assert good == ([("k", 3)] if onward == "keyed_reduce" else [("k", 1), ("k", 3)])
    assert "lock" in bad["record"] and "cannot be a record" in bad["error"]
    assert problems_in(report) == []


def test_a_sibling_that_needs_no_edge_still_gets_what_cannot_be_sent():
    made = numbers().map(lock_for_two, on_error="skip")
    sent, kept, _ = results_of(made, made.map(len))
    assert (len(sent), len(kept)) == (2, 3)


def test_the_policy_covers_keys_and_the_records_of_sources_and_actors():
    keyed = numbers().key_by(lambda n: [n] if n == 2 else n, on_error="skip")
    assert sorted(records_of(keyed.keyed_reduce(max, instances=2))) == [(1, 1), (3, 3)]
    locks = pairs().stateful(lambda _, n: (None, [lock_for_two(n)[1]]), on_error="skip")
    assert records_of(locks) == [("k", 1), ("k", 3)]
    read = ice.Flow("code").source(ListSource([1, threading.Lock()]), on_error="divert")
    good, (bad,), _ = results_of(read, read.errors)
    assert good == [1] and "lock" in bad["record"]


def test_errors_that_nothing_reads_are_a_problem():
    _, report = results_of(numbers().map(lambda n: 1 / (n - 2), name="invert", on_error="divert"))
    assert problems_in(report) == [("skipped", "invert")]


def test_a_loop_without_a_result_may_only_write():
    def body(_, again):
        again.sink(seen)
        return again.filter(lambda n: n > 2).map(lambda n: n - 1)

    seen, start = ListSink(), numbers()
    nothing = start.iterate(body)
    Simulation(start.flow).finish()
    assert sorted(seen.records) == [1, 2, 2, 3]
    with pytest.raises(ice.GraphError, match="can never give a record"):
        nothing.map(abs)


class Waking(ice.Actor):
    def on_recv(self, port, records, tag):
        self.context.hold(tag)
        for seconds in (5, 1, 3, 3):
            self.context.wake_after(seconds)

    def on_wake(self):
        self.send_by("out", [round(self.context.now())], self.context.first_tag())
        if self.context.now() > 5:
            self.context.hold(None)


def test_each_wake_up_comes_and_those_that_are_due_together_share_a_call():
    assert records_of(numbers().apply(Waking())) == [1, 3, 5]


def test_a_wake_up_that_sends_without_a_hold_is_told_to_hold():
    class Forgetful(Waking):
        def on_recv(self, port, records, tag):
            self.context.wake_after(0)

    endless = ice.Flow("forgetful").source(ListSource([1], endless=True))
    endless.apply(Forgetful()).sink(ListSink())
    with pytest.raises(ice.FlowError, match=r"holds no right to; .*context\.hold\(tag\)"):
        Simulation(endless.flow).advance(1)


@pytest.mark.parametrize("arguments", [(404,), ("ratio", float("nan")), ("total", "1")])
def test_a_counter_that_could_not_be_stored_is_refused_at_the_call(arguments):
    class Counting(ice.Actor):
        def on_recv(self, port, records, tag):
            self.context.count(*arguments)

    with pytest.raises(ice.FlowError, match="counter"):
        records_of(numbers().apply(Counting()))


@pytest.mark.parametrize("endless", [False, True])
def test_only_a_live_source_may_restart_without_a_position(endless):
    class Ticks(ice.io.Source):
        poll_seconds = 1

        def open(self, context, position):
            self.reads = iter([[1], []] * 5)

        def read(self):
            return next(self.reads, None)

    ticks, out = Ticks(), ListSink()
    ticks.endless = endless
    (tset := ice.Flow("ticks").source(ticks)).sink(out)
    with Simulation(tset.flow) as run:
        run.advance(1.5)
        run.restart()
        if endless:
            assert run.finish()["done"] and len(out.records) == 7
        else:
            with pytest.raises(ice.FlowError, match=r"Ticks has no position\(\)"):
                run.finish()
