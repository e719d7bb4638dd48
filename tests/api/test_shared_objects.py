"""What a function changes in place is its own: it changes nothing that was sent, and nothing that a sibling sees."""

import operator
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
import pytest

import iceflow as ice
from iceflow.codec.copying import all_detached, detached, without_repeats
from iceflow.testing import ListSource, Simulation
from tests.api.running import records_of, results_of, sinks_of


def source(records, **options):
    return ice.Flow("shared").source(ListSource(records, batch=100), **options)


def spoil(record):
    """Add 100 to each number in a list, however deep, and return a copy of the result."""
    if isinstance(record, list) and record and isinstance(record[0], int):
        record[:] = [number + 100 for number in record]
    elif isinstance(record, tuple | list | dict):
        for part in record.values() if isinstance(record, dict) else record:
            spoil(part)
    return detached(record)


@dataclass
class Box:
    items: list


@pytest.mark.parametrize(
    "value",
    [[[1]], {"a": {"b": [1]}}, (1, ([2],)), {1}, Box([1]), bytearray(b"a"), [[[[[[[[[[[[1]]]]]]]]]]]]],
    ids=repr,
)
def test_a_copy_is_equal_and_shares_nothing(value):
    (copy,) = all_detached([value])
    assert copy == value and type(copy) is type(value)
    pair = [value, copy]
    assert without_repeats(pair) is pair or len(repr(value)) > 24  # what is very deep is copied unseen
    assert without_repeats([("a", value), ("b", value)])[0][1] is not value


def test_immutable_records_and_handles_are_not_copied():
    records, lock = [1, "a", (b"b", (None, 2.5))], threading.Lock()
    assert all_detached(records) is records is without_repeats(records)
    assert detached([lock])[0] is lock


def test_a_record_that_contains_itself_can_be_copied():
    record = [1]
    record.append(record)
    (copy,) = all_detached([record])
    assert copy is not record and copy[1] is copy


STEPS = {
    "map": lambda tset: tset.map(spoil),
    "concurrent map": lambda tset: tset.map(spoil, concurrency=2),
    "branch": lambda tset: tset.branch(spoil)[0],
    "inspect": lambda tset: tset.inspect(spoil),
    "filter": lambda tset: tset.filter(spoil),
    "flat_map": lambda tset: tset.flat_map(lambda record: [spoil(record)]),
    "map_batch": lambda tset: tset.map_batch(spoil),
    "key_by": lambda tset: tset.key_by(lambda record: bool(spoil(record))),
    "with_time": lambda tset: tset.with_time(lambda record: len(spoil(record))),
    "distinct": lambda tset: tset.distinct(lambda record: len(spoil(record))),
    "keyed_reduce": lambda tset: tset.keyed_reduce(lambda left, right: spoil([left, right])[0]),
    "reduce": lambda tset: tset.reduce(lambda left, right: spoil([left, right])[0]),
}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("sibling", [lambda t: t, lambda t: t.map(tuple), lambda t: t.gather().flat_map(list)])
@pytest.mark.parametrize("step", STEPS)
def test_a_sibling_sees_the_records_as_they_were(step, sibling, first):
    pairs = source([1, 2]).map(lambda n: ("k", {"n": [n]}))
    branches = [STEPS[step](pairs), sibling(pairs)] if first else [sibling(pairs), STEPS[step](pairs)][::-1]
    assert results_of(*branches)[1] == [("k", {"n": [1]}), ("k", {"n": [2]})]


@pytest.mark.parametrize("as_columns", [False, True])
@pytest.mark.parametrize(
    "step", [lambda rows: rows, lambda rows: rows.select("n"), lambda rows: rows.filter(pc.scalar(True))]
)
def test_a_sibling_sees_dict_rows_and_columns_as_they_were(step, as_columns):
    rows = source([1, 2]).map(lambda n: {"n": [n]})
    rows = rows.map_arrow(lambda table: table) if as_columns else rows
    spoiled, kept, _ = results_of(step(rows).map(spoil), rows.map(dict))
    assert (spoiled, kept) == ([{"n": [101]}, {"n": [102]}], [{"n": [1]}, {"n": [2]}])


@pytest.mark.parametrize("options", [{}, {"name": "apart"}], ids=["fused", "apart"])
@pytest.mark.parametrize(
    "repeat",
    [
        lambda one: one.flat_map(lambda pair: [pair, pair]),
        lambda one: one.map_batch(lambda batch: batch * 2),
        lambda one: one.join(one.flat_map(lambda _: [("k", None)] * 2)).map(lambda match: ("k", match[1][0])),
        lambda one: one.stateful(lambda _, value: (None, [value, value])),
        lambda one: one.process(lambda _, value: (value, value)),
        lambda one: one.flat_map(lambda _: [0, 0]).map(lambda _, side: side[0], inputs={"side": one.cache()}),
        lambda one: one.with_time(len).window(ice.Sliding(2, 1)).gather().map(lambda result: ("k", result[1][0])),
        lambda one: one.flow.source(ice.io.Items([("k", [1])] * 2)),
    ],
)
def test_one_object_in_two_records_is_changed_once_in_each(repeat, options):
    assert records_of(repeat(source([("k", [1])])).map(spoil, **options)) == [("k", [101])] * 2


def test_what_enters_a_loop_is_the_same_in_every_round():
    start = source([0])
    constant = start.flow.source(ListSource([[1]]))
    rounds = start.iterate(lambda loop, again: (again, loop.enter(constant).map(spoil)), rounds=3)
    assert records_of(rounds) == [[101]] * 3


def test_a_step_after_stateful_cannot_change_its_state():
    def add(state, n):
        state[0] += n
        return state, [state]

    totals = source([("k", 1), ("k", 2), ("k", 3)]).stateful(add, initial=[0])
    assert records_of(totals.map(spoil)) == [("k", [101]), ("k", [103]), ("k", [106])]


def test_a_generator_may_yield_one_object_again():
    def counting(limit):
        row = {}
        for row["n"] in range(limit):
            yield row

    assert records_of(source([2]).flat_map(counting)) == [{"n": 0}, {"n": 1}]


def test_an_actor_may_go_on_changing_what_it_has_sent():
    class Totals(ice.Actor):
        def on_recv(self, port, records, tag):
            total = np.zeros(1)
            for number in records:
                total += number
                self.send_by("out", [total], tag)

    assert [total[0] for total in records_of(source([1, 2, 3]).apply(Totals()))] == [1, 3, 6]


@pytest.mark.parametrize("instances", [1, 40])
def test_a_source_may_fill_one_object_again(instances):
    class Reusing(ice.io.Source):
        def open(self, context, position):
            self.row = [0]

        def read(self):
            self.row[0] += 1
            return [self.row] if self.row[0] <= 50 else None

    rows = ice.Flow("reused").source(Reusing()).map(tuple, instances=instances)
    assert sorted(records_of(rows)) == [(n,) for n in range(1, 51)]


@pytest.mark.parametrize(
    ("reduced", "wanted"),
    [
        (lambda pairs: pairs.keyed_reduce(operator.iadd), [[1, 1], [1, 1]]),
        (lambda pairs: pairs.with_time(len).window(ice.Fixed(9)).reduce(operator.iadd), [[1, 1], [1, 1]]),
        (lambda pairs: pairs.map(operator.itemgetter(1)).reduce(operator.iadd).key_by(len), [[1, 1, 1, 1]]),
    ],
)
def test_a_reducer_may_extend_a_left_argument_that_is_a_constant(reduced, wanted):
    one = [1]
    assert [value for _, value in records_of(reduced(source("abab").map(lambda key: (key, one))))] == wanted


def test_a_batch_that_is_tried_again_record_by_record_is_as_it_was():
    def spoil_or_fail(batch):
        spoil(batch)
        return [[1 // (record[0] - 102), *record] for record in batch]

    assert records_of(source([[1], [2], [3]]).map_batch(spoil_or_fail, on_error="skip")) == [[-1, 101], [1, 103]]


def test_a_restart_reads_the_items_as_they_were():
    items = ListSource([[1], [2], [3]], batch=1, pause=1)
    (out,) = sinks_of(spoiled := ice.Flow("again").source(items).map(spoil))
    with Simulation(spoiled.flow) as run:
        run.advance(1.5)
        run.restart()
        run.finish()
    assert (out.records, items.records) == ([[101], [102], [103]], [[1], [2], [3]])


def test_what_a_worker_program_has_cached_stays_as_it_is(tmp_path):
    @ice.program
    def main(flow):
        cached = flow.source(ice.io.Items([[1]])).cache()
        seen = [cached.map(spoil).collect() for _ in range(2)]
        seen += [cached.map(lambda _, side: spoil(side[0]), inputs={"side": cached}).collect(), cached.collect()]
        (tmp_path / "seen").write_text(repr(seen))

    main.run(timeout=120)
    assert (tmp_path / "seen").read_text() == repr([[[101]], [[101]], [[101]], [[1]]])


ROWS = {"a": [0]}


def row_of(key):
    return ROWS[key]


async def awaited_row_of(key):
    return row_of(key)


@pytest.mark.parametrize("look_up", [row_of, ROWS.get, awaited_row_of, lambda key: awaited_row_of(key)])
def test_a_step_cannot_change_the_table_that_the_step_before_it_looks_rows_up_in(look_up):
    assert records_of(source("aaa").map(look_up).map(spoil)) == [[100]] * 3
    assert records_of(source("a").flat_map(lambda key: ROWS.values()).map(spoil)) == [[100]]
    assert ROWS == {"a": [0]}


def test_a_step_cannot_change_the_table_of_a_batch_function_or_a_side_input():
    assert (
        records_of(source("aaa").map_batch(lambda keys: [ROWS[key] for key in keys], size=1).map(spoil)) == [[100]] * 3
    )
    assert ROWS == {"a": [0]}
    keys = source("aaa")
    table = keys.flow.source(ice.io.Items([("a", [0])])).cache(as_=dict)
    assert records_of(keys.map(lambda key, rows: rows[key], inputs={"rows": table}).map(spoil)) == [[100]] * 3


def add_100_in_place(array):
    array += 100
    return array.tolist()


@pytest.mark.parametrize("view_of", [lambda total: total, lambda total: total[:]])
def test_a_function_that_returns_an_array_that_it_keeps_sends_each_value(view_of):
    total = np.zeros(1, int)

    def running_total(number):
        return view_of(np.add(total, number, out=total))

    assert records_of(source([1, 2, 3]).map(running_total).map(add_100_in_place)) == [[101], [103], [106]]


def test_overlapping_views_of_an_array_are_records_of_their_own():
    views = source([[0, 1], [1, 2]]).map(np.array).flat_map(lambda pair: [pair[:], pair[1:]])
    assert records_of(views.map(add_100_in_place)) == [[100, 101], [101], [101, 102], [102]]


def test_a_function_that_returns_its_own_running_total_sends_each_value():
    class Total:
        def __init__(self):
            self.sums = {"n": 0}

        def __call__(self, number):
            self.sums["n"] += number
            return "all", self.sums

    assert [sums["n"] for _, sums in records_of(source([1, 2, 3, 4]).map(Total()))] == [1, 3, 6, 10]


def test_a_diverted_record_is_as_it_came():
    numbers = source([{"n": "two"}]).map(lambda row: int(row.pop("n")), on_error="divert")
    assert [bad["record"] for bad in records_of(numbers.errors)] == [{"n": "two"}]


def test_a_list_that_two_records_hold_in_a_slot_or_a_deque_is_copied():
    @dataclass(slots=True)
    class Slotted:
        numbers: list

    numbers = [0]
    first, second = without_repeats([Slotted(numbers), Slotted(numbers)])
    assert first == second and first.numbers is not second.numbers
    first, second = without_repeats([deque([numbers]), deque([numbers])])
    assert first == second and first[0] is not second[0]
