"""Upgrades that change what a flow does: new branches and sources, options, counts, key types, and their remedies."""

import operator
import re

import pytest

import iceflow as ice
from iceflow.model.errors import ConfigError, IceFlowError
from tests.operators.upgrading.rig import Run


def running(total, value):
    return total + value, [total + value]


def same(record):
    return record


def ones(numbers):
    return numbers.map(lambda number: (0, 1))


def totals(pairs, name="totals", **options):
    return pairs.stateful(running, 0, name=name, **options)


def sums(timed, name="sums", **options):
    return ones(timed).window(ice.Fixed(10)).reduce(operator.add, name=name, **options)


def by_window(run, label="out"):
    return {start: total for (_, (start, _)), total in run.sinks[label].records}


def values(run, label="out"):
    return [value for _, value in run.sinks[label].records]


def drops_in(error):
    return sorted(set(re.findall(r"--drop (\S+)", str(error.value))))


# Names


def test_twins_keep_their_own_state_once_they_are_given_the_names_in_the_refusal():
    def version(*names, filtered=False):
        def build(ends):
            numbers = ends.source().filter(bool) if filtered else ends.source()
            ends.sink(totals(ones(numbers), names[0]), "counts")
            ends.sink(totals(numbers.map(lambda number: (0, number)), names[1]), "sums")

        return build

    run = Run(version(None, None))
    run.feed([10, 20])
    run.stop()
    with pytest.raises(ConfigError) as error:
        run.upgrade(version(None, None, filtered=True))
    run.upgrade(version(*re.findall(r'name="(.+?)"', str(error.value)), filtered=True))
    run.feed([0, 30])
    assert (values(run, "counts"), values(run, "sums")) == ([1, 2, 3], [10, 30, 60])


def test_two_unnamed_lambdas_keep_their_own_state_when_they_change_places():
    def version(order):
        def build(ends):
            pairs = ends.source().map(lambda number: (0, number))
            functions = {"counts": lambda n, _: (n + 1, [n + 1]), "sums": lambda n, value: (n + value, [n + value])}
            for label in order:
                ends.sink(pairs.stateful(functions[label], 0), label)

        return build

    run = Run(version(["counts", "sums"]))
    run.feed([10, 20])
    run.change(version(["sums", "counts"]))
    run.feed([30])
    assert (values(run, "counts"), values(run, "sums")) == ([1, 2, 3], [10, 30, 60])


# New branches and sources


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_new_source_begins_at_the_epoch_and_the_watermark_of_the_steps_that_it_feeds(is_bounded, parallel):
    def version(with_more):
        def build(ends):
            numbers = ends.source()
            if with_more:
                numbers = numbers.merge(ends.source("more", [3, 21, 35] if is_bounded else None))
            numbers = numbers.map(same, instances=2) if parallel else numbers
            ends.sink(sums(numbers.with_time(same, late="drop"), instances=2))

        return build

    run = Run(version(False))
    run.feed([1, 12, 20], seconds=3)
    run.change(version(True))
    run.feed([] if is_bounded else [3, 21, 35], "more")
    run.feed([22])
    run.finish()
    assert by_window(run) == {0: 1, 10: 1, 20: 3, 30: 1}


BEHIND_A_NEW_SOURCE = {
    "a step": lambda pairs, more: pairs.merge(more).keyed_reduce(operator.add, name="sums"),
    "a take": lambda pairs, more: pairs.merge(more.take(2)).keyed_reduce(operator.add, name="sums"),
    "a loop": lambda pairs, more: pairs.merge(more).iterate(
        lambda loop, inner: inner.keyed_reduce(operator.add, name="sums"), rounds=2
    ),
}


@pytest.mark.parametrize("way", BEHIND_A_NEW_SOURCE)
def test_a_new_source_adds_to_the_open_epoch_also_after_a_further_upgrade(way):
    def version(number):
        def build(ends):
            pairs = ones(ends.source(epoch=same))
            more = ones(ends.source("more", epoch=lambda _: 7)) if number else pairs.filter(lambda _: False)
            more = more.filter(bool) if number == 2 else more
            ends.sink(BEHIND_A_NEW_SOURCE[way](pairs, more) if number or way != "a take" else sums_only(pairs))

        return build

    def sums_only(pairs):
        return pairs.keyed_reduce(operator.add, name="sums")

    run = Run(version(0))
    run.feed([6, 7])
    run.change(version(1))
    run.change(version(2))
    run.feed([0, 0], "more")
    run.finish()
    assert [(tag.epoch, total) for tag, (_, total) in run.sinks["out"].rows] == [(6, 1), (7, 3)]


def test_a_source_is_replaced_after_its_state_is_dropped():
    def version(label):
        return lambda ends: ends.sink(totals(ones(ends.source(label))))

    run = Run(version("in"))
    run.feed([1, 2], seconds=3)
    run.stop()
    with pytest.raises(ConfigError) as error:
        run.upgrade(version("other"))
    run.upgrade(version("other"), drops_in(error))
    run.feed([3], "other")
    assert values(run) == [1, 2, 3]


def test_a_new_branch_beside_a_finished_source_gets_the_records_of_the_other():
    def version(with_branch):
        def build(ends):
            pairs = ones(ends.source("history", [1, 2]).merge(ends.source()))
            ends.sink(totals(pairs))
            if with_branch:
                ends.sink(totals(pairs, "recent"), "branch")

        return build

    run = Run(version(False))
    run.feed([3])
    run.change(version(True))
    run.feed([4])
    assert (values(run), values(run, "branch")) == ([1, 2, 3, 4], [1])


PASSES_TIMES_ON = {
    "stateful": lambda ends, pairs: pairs.stateful(lambda state, value: (state, [value]), 0),
    "lookup": lambda ends, pairs: pairs.lookup(ends.source("table", [(0, "a")])),
    "side input": lambda ends, pairs: pairs.map(lambda pair, _: pair, inputs={"_": ends.source("table", [1]).cache()}),
}


@pytest.mark.parametrize("step", PASSES_TIMES_ON)
def test_a_window_comes_and_goes_after_a_step_that_only_passes_event_times_on(step):
    def version(with_window):
        def build(ends):
            passed = PASSES_TIMES_ON[step](ends, ones(ends.source().with_time(same)))
            ends.sink(passed)
            if with_window:
                ends.sink(sums(passed), "branch")

        return build

    run = Run(version(False))
    run.feed([1, 2])
    run.change(version(True))
    run.feed([3, 4, 15])
    run.change(version(False), ["sums", "branch"])
    run.feed([16])
    assert (len(values(run)), by_window(run, "branch")) == (6, {0: 2})


def test_records_that_wait_without_event_times_keep_a_window_from_being_added_until_they_have_gone():
    def version(with_window):
        def build(ends):
            numbers = ends.source(epoch=same).merge(ends.source("slow", epoch=same))
            passed = totals(ones(numbers.with_time(same)))
            ends.sink(sums(passed) if with_window else passed)

        return build

    run = Run(version(False))
    run.feed([5])
    run.stop()
    with pytest.raises(ConfigError, match=r"'totals' has records waiting in it.*stop it again"):
        run.upgrade(version(True))
    run.upgrade(version(False))
    run.feed([5], "slow")
    run.change(version(True))
    run.feed([6])
    run.finish()
    assert values(run) == [1, 2, 1]


# Clocks


def test_a_clock_goes_on_when_another_with_time_comes_before_it():
    def version(with_other):
        def build(ends):
            numbers = ends.source()
            if with_other:
                ends.sink(sums(numbers.with_time(lambda t: 1000 - t, lateness=1000)), "other")
            ends.sink(numbers.with_time(same).late)

        return build

    run = Run(version(False))
    run.feed([10])
    run.change(version(True))
    run.feed([5, 11])
    assert run.results() == [5]


def test_a_new_with_time_does_not_get_the_clock_of_one_that_was_removed():
    def version(time_of):
        return lambda ends: ends.sink(sums(ends.source().with_time(time_of).filter(bool), f"by {time_of.__name__}"))

    def far_ahead(number):
        return number + 1000

    run = Run(version(far_ahead))
    run.feed([1])
    run.change(version(same), ["by far_ahead"])
    run.feed([2, 13])
    assert by_window(run) == {0: 1}


def test_windows_go_on_closing_when_a_source_is_added_beside_one_that_has_finished():
    def version(*labels):
        def build(ends):
            numbers = ends.source("history", [1, 2]).merge(*map(ends.source, labels))
            ends.sink(sums(numbers.map(same, instances=2).with_time(same, lateness=0)))

        return build

    run = Run(version("in"))
    run.feed([3])
    run.change(version("in", "more"))
    run.feed([4, 25], "more")
    run.feed([15])
    assert by_window(run) == {0: 4}


def test_a_late_record_that_waits_through_an_upgrade_is_still_dropped():
    def version(filtered):
        def build(ends):
            numbers = ends.source(epoch=lambda _: 1)
            numbers = numbers.filter(bool) if filtered else numbers
            numbers = numbers.with_time(same, late="drop").merge(
                ends.source("slow", epoch=same).with_time(same, late="drop")
            )
            ends.sink(sums(totals(ones(numbers))))

        return build

    run = Run(version(False))
    run.feed([25, 1])
    run.change(version(True))
    run.finish()
    assert by_window(run) == {20: 1}


# Tables, side inputs and collections

NEEDS_ALL = {
    "lookup": lambda numbers, table, name: numbers.map(lambda n: (n, n)).lookup(table, name=name),
    "side input": lambda numbers, table, name: numbers.map(
        lambda n, names: (n, (n, names.get(n))), inputs={"names": table.cache(dict)}, name=name
    ),
}
TABLES = [("lookup", False), ("lookup", True), ("side input", True)]


@pytest.mark.parametrize(("step", "is_bounded"), TABLES)
def test_a_step_that_starts_afresh_reads_its_whole_table_again(step, is_bounded):
    def build(ends):
        table = ends.source("table", [(1, "a")] if is_bounded else None)
        ends.sink(NEEDS_ALL[step](ends.source(), table, "names"))

    run = Run(build)
    run.feed([] if is_bounded else [(1, "a")], "table", seconds=2)
    run.stop()
    with pytest.raises(ConfigError, match="'names' starts afresh, and needs its whole table") as error:
        run.upgrade(build, ["names"])
    run.upgrade(build, ["names", *drops_in(error)])
    run.feed([1])
    assert values(run) == [(1, "a")]


@pytest.mark.parametrize(("step", "is_bounded"), TABLES)
def test_a_table_is_replaced_together_with_the_step_that_has_stored_it(step, is_bounded):
    def version(label, rows):
        def build(ends):
            table = ends.source(label, rows if is_bounded else None)
            if not (is_bounded or ends.sources[label].records):
                ends.sources[label].append(*rows)
            ends.sink(NEEDS_ALL[step](ends.source(), table, "names"))

        return build

    run, new = Run(version("table", [(1, "a"), (2, "a")])), version("other", [(1, "b")])
    run.feed([1], seconds=3)
    run.stop()
    with pytest.raises(ConfigError, match="'names' has stored its table") as error:
        run.upgrade(new)
    run.upgrade(new, drops_in(error))
    run.feed([1, 2])
    assert values(run) == [(1, "a"), (1, "b"), (2, None)]


def test_a_step_gets_a_further_side_input():
    def version(*labels):
        def build(ends):
            numbers, inputs = ends.source(), {label: ends.source(label, [label]).cache() for label in labels}
            ends.sink(numbers.map(lambda n, **given: (n, sorted(given.values())), inputs=inputs, name="step"))

        return build

    run = Run(version("a"))
    run.feed([1], seconds=3)
    run.change(version("a", "b"))
    run.feed([2])
    assert values(run) == [[["a"]], [["a"], ["b"]]]


def test_a_new_step_on_a_collection_gets_all_its_changes():
    def version(counted):
        def build(ends):
            words = ice.Collection(ends.source(epoch="each"))
            ends.sink((words.count() if counted else words).changes(), "counts" if counted else "out")

        return build

    run = Run(version(False))
    run.feed([("a", 1), ("a", 1)])
    run.stop()
    with pytest.raises(ConfigError, match="needs all the changes of its collection") as error:
        run.upgrade(version(True), ["out"])
    run.upgrade(version(True), ["out", *drops_in(error)])
    run.feed([("a", -1)])
    assert run.sinks["counts"].records[-2:] in ([(("a", 2), -1), (("a", 1), 1)], [(("a", 1), 1), (("a", 2), -1)])


# Options and counts


def test_a_tree_of_reductions_comes_at_any_time_and_goes_when_its_epoch_is_complete():
    def version(instances):
        def build(ends):
            numbers = ends.source(epoch=lambda number: number // 10).map(same, instances=instances)
            ends.sink(numbers.filter(lambda number: number % 10).reduce(operator.add))

        return build

    run = Run(version(2))
    run.feed([1, 2])
    run.change(version(6))
    run.feed([3, 4])
    run.stop()
    with pytest.raises(ConfigError, match=r"'reduce-tree-\d+' .* has records waiting in it"):
        run.upgrade(version(2))
    run.upgrade(version(6))
    run.feed([10])
    run.change(version(2))
    run.feed([11])
    run.finish()
    assert run.sinks["out"].records == [10, 11]


POLICIES = [
    ({"when_full": "drop", "buffer_seconds": 30}, {}),
    ({}, {"max_age": 30}),
    ({}, {"on_error": "skip"}),
]


@pytest.mark.parametrize("is_added", [True, False])
@pytest.mark.parametrize("first", ["n1", "n2"])
@pytest.mark.parametrize(("of_source", "of_window"), POLICIES)
def test_a_policy_changes_one_node_at_a_time_with_records_under_way(of_source, of_window, first, is_added):
    def version(has_policy):
        def build(ends):
            pairs = ends.source(**of_source if has_policy else {}).with_time(same).map(lambda t: (t % 4, 1))
            options = of_window if has_policy else {}
            ends.sink(pairs.window(ice.Fixed(100)).fold(0, operator.add, operator.add, instances=2, **options))

        return build

    run, second = Run(version(not is_added), enrolled=False), {"n1": "n2", "n2": "n1"}[first]
    run.feed(range(20))
    run.world.crash(second)
    run.feed(range(20, 40))
    run.upgrade(version(is_added), nodes=[first])
    run.feed(range(40, 60))
    run.world.start(second)
    run.feed(range(60, 80), seconds=2)
    run.upgrade(version(is_added), nodes=[second])
    run.finish()
    assert values(run) == [20] * 4


def test_a_changed_length_of_distinct_applies_to_later_records():
    def version(within):
        return lambda ends: ends.sink(ends.source().with_time(same).distinct(key=lambda _: 0, within=within))

    run = Run(version(10))
    run.feed([0, 5])
    run.upgrade(version(3))
    run.feed([9, 10, 12, 13])
    run.finish()
    assert run.sinks["out"].records == [0, 10, 13]


# Types of keys

KEYED = {
    "rows": lambda keys: keys.map(lambda key: (key, 1)).keyed_reduce(operator.add, name="step").map(lambda p: p[1]),
    "through a named filter": lambda keys: (
        keys.map(lambda key: (key, 1))
        .filter(bool, name="on")
        .keyed_reduce(operator.add, name="step")
        .map(lambda p: p[1])
    ),
    "columns": lambda keys: (
        keys.map(lambda key: {"k": key}).group_by("k").aggregate(n=ice.agg.count(), name="step").map(lambda r: r["n"])
    ),
}


@pytest.mark.parametrize("needs_stop", [False, True])
@pytest.mark.parametrize("form", KEYED)
def test_another_type_of_key_is_refused_by_name_and_the_old_code_goes_on(form, needs_stop):
    def version(convert, filtered=False):
        def build(ends):
            keys = ends.source(epoch=lambda _: 0).map(convert)
            ends.sink(KEYED[form](keys.filter(bool) if filtered else keys))

        return build

    run = Run(version(int))
    run.feed([7, 7])
    (run.change if needs_stop else run.upgrade)(version(str, needs_stop))
    with pytest.raises(IceFlowError, match=r"'step'.*keys of the type .?number.*keys of the type .?text"):
        run.feed([7])
    run.upgrade(version(int, needs_stop))
    run.finish()
    assert run.results() == [3]
