"""What the steps on columns give, refuse and divert. Each rule holds for dict rows and for columns alike."""

import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import iceflow as ice
from iceflow import agg
from tests.api.running import records_of, results_of
from tests.operators.columns.forms import EACH_ENGINE, EACH_FORM, assert_same, source

field = pc.field
EACH_BATCH = pytest.mark.parametrize("batch", [1, 2, 100])
WINDOW = {"start": 0, "end": 10}


def at_zero(*values):
    return [{"t": 0, "v": value} for value in values]


def windowed(rows, early, *keys):
    return rows.with_time("t").group_by(*keys).window(ice.Fixed(10), early)


def diverted(tset):
    """The results, and the records and the errors that were diverted."""
    good, bad, _ = results_of(tset, tset.errors)
    return good, [entry["record"] for entry in bad], [entry["error"] for entry in bad]


def all_six(groups):
    functions = (agg.count, agg.sum, agg.min, agg.max, agg.mean, agg.count_distinct)
    return groups.aggregate(rows=agg.count(), **{function.__name__: function("v") for function in functions})


@EACH_FORM
@EACH_ENGINE
@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([1, None, 4, 1], (4, 3, 6, 1, 4, 2.0, 2)),
        ([None, None], (2, 0, None, None, None, None, 0)),
        ([1.0, math.nan, -math.nan], (3, 3, math.nan, 1.0, math.nan, math.nan, 2)),
        ([math.nan, None], (2, 1, math.nan, math.nan, math.nan, math.nan, 1)),
        ([-math.inf], (1, 1, -math.inf, -math.inf, -math.inf, -math.inf, 1)),
        ([0.0, -0.0], (2, 2, 0.0, 0.0, 0.0, 0.0, 1)),
        ([True, False, True], (3, 3, 2, False, True, 2 / 3, 2)),
    ],
    ids=repr,
)
def test_aggregates_pass_over_none_and_take_nan_as_the_greatest(form, early, values, wanted):
    names = ("rows", "count", "sum", "min", "max", "mean", "count_distinct")
    results = records_of(all_six(windowed(source(form, at_zero(*values), batch=1), early)))
    assert_same(results, [WINDOW | dict(zip(names, wanted, strict=True))])


@EACH_FORM
@EACH_ENGINE
def test_all_nans_are_one_key_and_so_are_both_zeros(form, early):
    rows = source(form, at_zero(-0.0, math.nan, None, 0.0, -math.nan, None))
    results = records_of(windowed(rows, early, "v").aggregate(n=agg.count(), instances=3))
    assert sorted((repr(row["v"]), row["n"]) for row in results) == [("0.0", 2), ("None", 2), ("nan", 2)]


@EACH_FORM
@EACH_ENGINE
@pytest.mark.parametrize(
    ("low", "high"),
    [
        (time(1), time(2)),
        (timedelta(-1), timedelta(1)),
        (datetime(1900, 1, 1), datetime(2000, 1, 1)),
        (UUID(int=1), UUID(int=2**127)),
        ("z", "é"),
        (Decimal("1.50"), Decimal("10.00")),
    ],
    ids=repr,
)
def test_everyday_types_can_be_keys_and_be_compared(form, early, low, high):
    rows = source(form, at_zero(high, None, low, high) * 10, batch=39)
    by_value = windowed(rows, early, "v").aggregate(n=agg.count(), instances=2)
    whole = windowed(rows, early).aggregate(low=agg.min("v"), high=agg.max("v"), n=agg.count_distinct("v"))
    counts, extremes, _ = results_of(by_value, whole)
    assert {row["v"]: row["n"] for row in counts} == {low: 10, None: 10, high: 20}
    assert extremes == [WINDOW | {"low": low, "high": high, "n": 2}]


@pytest.mark.parametrize("kind", [pa.decimal32(5, 1), pa.duration("ms"), pa.uint8()], ids=str)
def test_keys_and_extremes_keep_their_types(kind):
    table = pa.table({"v": pa.array([1, 1, 1], kind)})
    results = ice.Flow("kept").source(ice.io.Items(table)).group_by("v").aggregate(low=agg.min("v"), instances=2)
    assert results.to_arrow() == pa.table({"v": table["v"][:1], "low": table["v"][:1]})


@EACH_FORM
def test_without_aggregates_the_results_are_the_distinct_keys_and_without_rows_there_are_none(form):
    rows = source(form, at_zero(1, 2, 1))
    keys, none, _ = results_of(
        rows.group_by("v").aggregate(), rows.filter(field("v") > 2).group_by().aggregate(n=agg.count())
    )
    assert_same(keys, [{"v": 1}, {"v": 2}])
    assert none == []


# Bad records

ROWS = [{"t": t, "v": v, "s": s} for t, v, s in [(0, 1, "1"), (None, 2**62, "two"), (1, None, None), (2, 3, "3")]]


def parsed(table):
    return table.select(["t"]).append_column("v", table["s"].cast(pa.int64()))


# For each: the step, of which the second row is the one bad record, and a part of the error.
STEPS = {
    "filter": (lambda rows, **o: rows.filter(field("v").is_null() | (field("v") * 2 > 0), **o), "overflow"),
    "select": (lambda rows, **o: rows.select("t", v=field("v") + field("v"), **o), "overflow"),
    "cast": (lambda rows, **o: rows.select("t", v=field("s").cast(pa.int64()), **o), "'two'"),
    "map_arrow": (lambda rows, **o: rows.map_arrow(parsed, **o), "'two'"),
    "with_time": (lambda rows, **o: rows.with_time("t", **o), "not None"),
}


@EACH_FORM
@EACH_BATCH
@pytest.mark.parametrize("step", STEPS)
def test_only_the_bad_row_is_diverted_and_as_it_came(form, batch, step):
    wire, cause = STEPS[step]
    good, bad, (error,) = diverted(wire(source(form, ROWS, batch=batch), on_error="divert"))
    assert [row["t"] for row in good] == [0, 1, 2] and bad == [ROWS[1]] and cause in error


@EACH_FORM
@pytest.mark.parametrize("step", STEPS)
def test_a_bad_row_is_skipped_and_counted_or_fails_the_step_by_name(form, step):
    wire, cause = STEPS[step]
    good, report = results_of(wire(source(form, ROWS), on_error="skip"))
    assert len(good) == 3 and report["actors"]["read"]["instances"][0]["counters"] == {"skipped": 1}
    with pytest.raises(ice.FlowError, match=f"'mine'.*{cause}"):
        records_of(wire(source(form, ROWS), name="mine"))


ODD_ROWS = [*at_zero(1, "x", None, 2.5, [1], None, "y"), {"t": 0}, ("t", 0)]


@EACH_BATCH
def test_what_an_expression_makes_of_a_dict_row_does_not_depend_on_its_neighbours(batch):
    good, bad, errors = diverted(source("rows", ODD_ROWS, batch=batch).select(v=field("v") / 2, on_error="divert"))
    assert_same(good, [{"v": 0}, {"v": None}, {"v": 1.25}, {"v": None}])
    assert sorted(map(repr, bad)) == sorted(repr(ODD_ROWS[at]) for at in (1, 4, 6, 7, 8))
    assert sum("there is no column 'v'" in error for error in errors) == sum("dict rows" in e for e in errors) == 1


@EACH_BATCH
@EACH_ENGINE
@pytest.mark.parametrize(
    ("rows", "total", "bad"), [(ODD_ROWS[:-1], 3.5, (1, 4, 6, 7)), (at_zero(None, "x", None), None, (1,))]
)
def test_a_dict_row_that_cannot_be_added_is_diverted_whatever_its_neighbours(batch, early, rows, total, bad):
    groups = windowed(source("rows", rows, batch=batch), early)
    good, records, _ = diverted(groups.aggregate(n=agg.count(), total=agg.sum("v"), on_error="divert"))
    assert good == [WINDOW | {"n": len(rows) - len(bad), "total": total}]
    assert sorted(map(repr, records)) == sorted(repr(rows[at]) for at in bad)


@EACH_ENGINE
def test_a_bad_row_that_is_also_late_is_only_bad(early):
    rows = [{"t": 50, "v": 1}, {"t": 0, "v": "x"}, {"t": 0, "v": 2}]
    groups = source("rows", rows).with_time("t", 0).group_by().window(ice.Fixed(10), early)
    sums = groups.aggregate(total=agg.sum("v"), on_error="divert")
    bad, late, _ = results_of(sums.errors, sums.late)
    assert [entry["record"] for entry in bad] == [rows[1]] and late == [rows[2]]


# Overflow

NINES = Decimal("9" * 36 + ".99")
OVERFLOWS = {
    "int": (pa.int64(), [2**63 - 1, 1], 2**63),
    "negative": (pa.int64(), [-(2**63), -1], -(2**63) - 1),
    "unsigned": (pa.uint64(), [2**63 - 1, 2**63 - 1, 2], 2**64),
    "decimal": (pa.decimal128(38, 2), [NINES, Decimal("0.01")], Decimal(10**36)),
}


@EACH_FORM
@EACH_ENGINE
@pytest.mark.parametrize("kind", OVERFLOWS)
def test_a_sum_that_overflows_fails_by_name_or_is_diverted_with_its_exact_value(form, early, kind):
    value_type, values, total = OVERFLOWS[kind]
    rows = [{"t": 0, "k": "great", "v": value} for value in values] + [{"t": 0, "k": "fine", "v": values[0]}]

    def sums(**options):
        given = source(form, rows, {"t": pa.int64(), "k": pa.string(), "v": value_type})
        return windowed(given, early, "k").aggregate(total=agg.sum("v"), **options)

    good, bad, _ = diverted(sums(on_error="divert"))
    assert (good, bad) == ([{"k": "fine", **WINDOW, "total": values[0]}], [{"k": "great", **WINDOW, "total": total}])
    with pytest.raises(ice.FlowError, match=rf"'sums'.*total=sum\('v'\) overflows: {total}"):
        records_of(sums(name="sums"))


@EACH_FORM
@EACH_ENGINE
@pytest.mark.parametrize(("great", "less"), [(2**63 - 1, 1 - 2**63), (NINES, NINES.copy_negate())])
def test_only_the_whole_sum_must_fit(form, early, great, less):
    rows = source(form, at_zero(*[great] * 40, *[less] * 39), batch=35)
    (result,) = records_of(windowed(rows, early).aggregate(total=agg.sum("v"), mean=agg.mean("v")))
    assert result["total"] == great and result["mean"] == pytest.approx(float(great) / 79)


def test_a_decimal_of_too_many_digits_is_the_only_bad_row():
    rows = at_zero(Decimal(1), Decimal(10**70), Decimal(2))
    good, bad, (error,) = diverted(source("columns", rows).group_by().aggregate(total=agg.sum("v"), on_error="divert"))
    assert (good, bad) == ([{"total": 3}], [rows[1]]) and "more than 38 digits" in error


# Mixed types in a column of dict rows


@EACH_BATCH
@EACH_ENGINE
def test_decimals_of_any_scale_add_up_and_only_those_that_are_no_number_are_bad(batch, early):
    rows = source("rows", at_zero(Decimal(10**12), 2, Decimal(1) / 3, Decimal("NaN"), Decimal(-(10**12))), batch=batch)
    good, bad, _ = diverted(windowed(rows, early).aggregate(total=agg.sum("v"), high=agg.max("v"), on_error="divert"))
    assert good == [WINDOW | {"total": Decimal("2." + "3" * 28), "high": 10**12}] and len(bad) == 1


@EACH_BATCH
@EACH_ENGINE
@pytest.mark.parametrize(
    "values",
    [
        (1, 1.0, 2.5),
        (Decimal(1), 1, Decimal("2.5")),
        tuple(
            datetime(2027, 1, 1, hour, tzinfo=timezone(timedelta(hours=lead)))
            for hour, lead in [(1, 1), (2, 2), (3, 0)]
        ),
    ],
    ids=["floats", "decimals", "zones"],
)
def test_equal_values_of_related_types_are_one_value(batch, early, values):
    rows = source("rows", at_zero(*values), batch=batch)
    counts = windowed(rows, early, "v").aggregate(n=agg.count(), instances=3)
    whole = windowed(rows, early).aggregate(high=agg.max("v"), n=agg.count_distinct("v"))
    counts, whole, _ = results_of(counts, whole)
    assert {row["v"]: row["n"] for row in counts} == {values[0]: 2, values[2]: 1}
    assert whole == [WINDOW | {"high": values[2], "n": 2}]


@EACH_BATCH
@EACH_ENGINE
@pytest.mark.parametrize(
    "values",
    [
        (1, "1"),
        ("a", b"a"),
        (date(2027, 1, 1), datetime(2027, 1, 1)),
        (datetime(2027, 1, 1), datetime(2027, 1, 1, tzinfo=UTC)),
    ],
    ids=repr,
)
def test_values_that_cannot_be_compared_fail_by_the_columns_name(batch, early, values):
    with pytest.raises(ice.FlowError, match=r"the column '(min of )?v' has values of two types"):
        records_of(windowed(source("rows", at_zero(*values), batch=batch), early).aggregate(low=agg.min("v")))


@EACH_BATCH
def test_large_ints_among_floats_are_not_rounded_into_one_key(batch):
    with pytest.raises(ice.FlowError, match="two types"):
        records_of(source("rows", at_zero(2**53, 2**53 + 1, 0.5), batch=batch).group_by("v").aggregate())


# Names

ODD_NAMES = [
    "a.b",
    ".a",
    "a b",
    "",
    "name",
    "self",
    "last",
    "count",
    "value",
    "key k",
    "sum of v",
    "NaN in x",
    "ü'\"[0]",
]


@EACH_FORM
@EACH_ENGINE
@pytest.mark.parametrize("name", ODD_NAMES)
def test_any_text_is_only_a_name(form, early, name):
    rows = source(form, [{name: 2, "k": 0}, {name: 2, "k": 0}, {name: 0, "k": 0}], declared=True)
    timed = rows.filter(field(name) > 0).select(name, "k", twice=field(name) * 2).with_time(name)
    as_key = (
        timed.group_by(name).window(ice.Sliding(10, 10), early).aggregate(total=agg.sum(name), high=agg.max("twice"))
    )
    as_result = timed.group_by("k").window(ice.Fixed(10), early).aggregate(**{name: agg.count_distinct(name)})
    assert results_of(as_key, as_result)[:2] == (
        [{name: 2, **WINDOW, "total": 4, "high": 4}],
        [{"k": 0, **WINDOW, name: 1}],
    )


@EACH_FORM
def test_without_a_window_start_and_end_are_names_like_any_other(form):
    results = source(form, [{"end": 1, "start": 5}] * 2).group_by("end").aggregate(start=agg.sum("start"))
    assert records_of(results) == [{"end": 1, "start": 10}]


# Refusals

TYPED = [{"n": 1, "text": "a", "naive": datetime(2027, 1, 1), "list": [1]}]
MISFITS = {
    r"no column 'txet'.*'text'": lambda rows: rows.select("txet"),
    "no column 'm'": lambda rows: rows.filter(field("m") > 0),
    "no column 'n.part'": lambda rows: rows.select(part=field("n", "part")),
    "no column 'time'": lambda rows: rows.with_time("time"),
    "no column 'key'": lambda rows: rows.group_by("key").aggregate(),
    "no column 'text'": lambda rows: rows.select("n").group_by("n").aggregate(low=agg.min("text")),
    "must give true or false": lambda rows: rows.filter(field("n") + 1),
    "cannot be computed": lambda rows: rows.select(more=field("text") + 1),
    "an event time is": lambda rows: rows.with_time("text"),
    "no time zone": lambda rows: rows.with_time("naive"),
    "add up numbers, and the column 'text'": lambda rows: rows.group_by().aggregate(mean=agg.mean("text")),
    "the column 'list' has list": lambda rows: rows.group_by("list").aggregate(),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_step_that_does_not_fit_a_known_schema_is_refused_when_it_is_added(message):
    with pytest.raises(ice.GraphError, match=message):
        MISFITS[message](source("columns", TYPED, declared=True))


@EACH_FORM
@pytest.mark.parametrize("message", MISFITS)
def test_otherwise_it_fails_at_the_first_row(form, message):
    with pytest.raises(ice.FlowError, match=message):
        records_of(MISFITS[message](source(form, TYPED)))


@pytest.mark.parametrize("column", ["text", "naive"])
def test_a_column_that_has_no_instants_is_refused_with_the_type_to_read_it_as(column):
    with pytest.raises(ice.GraphError, match=r"`types`, give it 'timestamp\[us, tz=UTC\]'"):
        source("columns", TYPED, declared=True).with_time(column)


def test_a_column_that_is_to_be_called_name_is_not_taken_for_the_name_of_the_step():
    with pytest.raises(ice.GraphError, match=r"write name=pc.field\('text'\)"):
        source("columns", TYPED, declared=True).select("n", name="text")


def counting(groups):
    return groups.aggregate(n=agg.count())


WRONG_CALLS = {
    "function, or a pyarrow.compute expression": lambda rows: rows.filter("n > 0"),
    "function or the name of a column": lambda rows: rows.with_time(field("n")),
    "at least one column": lambda rows: rows.select(),
    "two columns named 'n'": lambda rows: counting(rows.group_by("n")),
    "two columns named 'end'": lambda rows: counting(rows.with_time("n").group_by("end").window(ice.Fixed(1))),
    "select takes names": lambda rows: rows.select(field("n")),
    r"write pc.scalar": lambda rows: rows.select(one=1),
    "group_by takes names": lambda rows: rows.group_by(["n", "text"]),
    "`total` of aggregate": lambda rows: rows.group_by("n").aggregate(total=sum),
    "ice.agg.sum takes the name": lambda rows: agg.sum(field("n")),
    "window takes": lambda rows: rows.group_by("n").window(60),
    "windows already": lambda rows: rows.group_by("n").window(ice.Fixed(1)).window(ice.Fixed(2)),
    "not an expression": lambda rows: rows.filter(field("n") > 0, retries=2),
    "with_time": lambda rows: records_of(counting(rows.group_by().window(ice.Fixed(1)))),
    "map_arrow": lambda rows: records_of(
        counting(rows.with_time("n").map_arrow(pa.table).group_by().window(ice.Fixed(1)))
    ),
    "remove the broadcast": lambda rows: counting(rows.broadcast().group_by()),
}


@pytest.mark.parametrize("message", WRONG_CALLS)
def test_wrong_arguments_are_refused(message):
    with pytest.raises(ice.GraphError, match=message):
        WRONG_CALLS[message](source("rows", TYPED))


def test_the_function_of_map_arrow_must_return_a_table():
    with pytest.raises(ice.FlowError, match=r"must return a pyarrow.Table.*not dict"):
        records_of(source("rows", TYPED).map_arrow(pa.Table.to_pydict))
