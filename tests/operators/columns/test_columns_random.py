"""Random pipelines give the same results on dict rows and on columns, and equal DuckDB's, through kills and rescales.

ICEFLOW_TEST_SEEDS=500 runs more of them.
"""

import math
import os
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import iceflow as ice
from tests.operators.columns.forms import FORMS, assert_same, connector
from tests.operators.stream_rig import feed_to_the_end
from tests.sim.flows.columns import SMALL_CHUNKS
from tests.sim.world import Collect, World, run_through_faults

SEEDS = range(int(os.environ.get("ICEFLOW_TEST_SEEDS", "12")))
SECOND, ORIGIN, ZONE = 10**6, datetime(1970, 1, 1, tzinfo=UTC), "Europe/Berlin"

# Each column's type and values. Sums of these floats are exact, and so do not depend on their order.
COLUMNS = {
    "text": (pa.string(), ["", "a", "b", "Ä", "a\0"]),
    "coded": (pa.dictionary(pa.int8(), pa.string()), ["x", "y", "z"]),
    "raw": (pa.binary(), [b"", b"\xff", b"a"]),
    "many": (pa.int64(), range(-200, 200)),
    "small": (pa.int8(), [-128, -1, 0, 1, 127]),
    "great": (pa.uint64(), [0, 2**53 + 1, 2**53]),
    "flag": (pa.bool_(), [False, True]),
    "real": (pa.float64(), [-2.5, -0.0, 0.0, 0.25, 7.0, 1e6]),
    "odd": (pa.float32(), [math.nan, -math.nan, -0.0, 0.0, 1.5, math.inf, -math.inf]),
    "price": (pa.decimal128(12, 2), [Decimal("-1.10"), Decimal("0.00"), Decimal("999999999.99")]),
    "day": (pa.date32(), [date(1969, 12, 31), date(2027, 1, 4)]),
    "moment": (pa.timestamp("us", "UTC"), [ORIGIN - timedelta(microseconds=1), ORIGIN, ORIGIN + timedelta(days=9)]),
}
NUMBERS = ["many", "small", "great", "flag", "real", "odd", "price"]

# A time column's type, its `unit`, and its value for some microseconds, which are always whole milliseconds.
TIMES = [
    (pa.float64(), "s", lambda micros: micros / SECOND),
    (pa.float64(), "ms", lambda micros: micros / 1000),
    (pa.int64(), "ms", lambda micros: micros // 1000),
    (pa.int64(), "us", lambda micros: micros),
    (pa.int64(), "ns", lambda micros: micros * 1000 + 999),
    (pa.decimal128(16, 3), "s", lambda micros: Decimal(micros // 1000).scaleb(-3)),
    *(
        (pa.timestamp(unit, zone), "s", lambda micros: ORIGIN + timedelta(microseconds=micros))
        for unit, zone in [("ms", "UTC"), ("us", ZONE), ("ns", "UTC")]
    ),
]

field = pc.field
FILTERS = [
    (field("many") > -150, "many > -150"),
    ((field("real") <= 7) | field("flag"), "real <= 7 or flag"),
    (field("text").is_valid(), "text is not null"),
    (~(field("odd") > 0), "isnan(odd) or not odd > 0"),  # in Arrow, NaN is neither greater nor less than a number
    (field("text") != "a", "text <> 'a'"),
]
COMPUTED = [
    ("many", field("many") * 3 - field("small"), "many * 3 - small"),
    ("real", field("real") / 4, "real / 4"),
    ("flag", field("many") > field("small"), "many > small"),
    ("text", pc.utf8_upper(field("text")), "upper(text)"),
]


def each_twice(table):
    return table.take([at for at in range(len(table)) for _ in "12"])


class Pipeline:
    """Draws rows and steps. `wire` adds the steps to a flow, and `sql` says the same in SQL."""

    def __init__(self, seed):
        self.random = random = Random(f"columns {seed}")
        self.kind = ["fixed", "sliding", "none", "fixed", "sessions", "sliding", "zoned", "count"][seed % 8]
        self.tick = 3600 * SECOND if self.kind == "zoned" else random.choice([1000, SECOND // 10, SECOND])
        self.time_type, self.unit, self.time_value = random.choice(TIMES)
        self.splits, self.is_endless = random.randint(1, 2), random.random() < 0.6
        can_be_late = self.kind in ("fixed", "sliding", "zoned")
        self.lateness = self.tick * random.choice([0, 3, 40] if can_be_late else [40])
        self.keys = random.sample(sorted(COLUMNS), random.randint(0, 3))
        self.aggregates = {f"r{n}": self._aggregate() for n in range(random.randint(0 if self.keys else 1, 6))}
        self.steps = [self._step() for _ in range(random.randint(0, 3))]
        self.window, self.windows_sql = self._window()
        self.rows = self._rows(random.choice([1, 30, 150, 150, 400]))
        types = {name: kind for name, (kind, _) in COLUMNS.items()}
        self.schema = pa.schema(types | {"id": pa.int64(), "micros": pa.int64(), "time": self.time_type})

    def __repr__(self):
        told = {name: value for name, value in vars(self).items() if name not in ("rows", "schema", "random")}
        return repr(told)

    def _rows(self, count):
        random, rows = self.random, []
        in_october = int(datetime(2026, 10, 22, tzinfo=UTC).timestamp()) * SECOND  # the clocks go back three days later
        now = in_october if self.kind == "zoned" else random.choice([-100 * self.tick, -(10**15), 18 * 10**14])
        for number in range(count):
            if number % 20 == 0:
                null_shares = {name: random.choice([0, 0, 0.2, 1]) for name in COLUMNS}
            row = {n: None if random.random() < null_shares[n] else random.choice(v) for n, (_, v) in COLUMNS.items()}
            now += self.tick * (1 if self.kind == "count" else random.choice([0, 0, 1, 1, 2, 9]))
            micros = now if self.kind == "count" else now - self.tick * random.choice([0, 0, 0, 1, 4, 30])
            rows.append(row | {"id": number, "micros": micros, "time": self.time_value(micros)})
        return rows

    def _aggregate(self):
        function = self.random.choice(["count", "sum", "min", "max", "mean", "count_distinct", "count rows"])
        if function == "count rows":
            return ice.agg.count(), "count(*)"
        column = self.random.choice(NUMBERS if function in ("sum", "mean") else sorted(COLUMNS))
        number = "flag::int" if column == "flag" else column
        sum_sql = f"sum({number})" + "::bigint" * (column not in ("real", "odd", "price"))
        sql = {
            "sum": sum_sql,
            "mean": f"sum({number})::double / count({column})",
            "count_distinct": f"count(distinct {column})",
        }
        return getattr(ice.agg, function)(column), sql.get(function, f"{function}({column})")

    def _step(self):
        """Return a function that adds it, and its SQL."""
        kind = self.random.choice(["filter", "filter", "select", "select", "map_arrow"])
        options = self.random.choice([{}, {}, {"on_error": "skip"}])
        if kind == "filter":
            condition, sql = self.random.choice(FILTERS)
            return lambda rows: rows.filter(condition, **options), f"from t where {sql}"
        if kind == "select":
            name, expression, sql = self.random.choice(COMPUTED)
            others = [other for other in (*COLUMNS, "id", "micros", "time") if other != name]
            computed = {name: expression} | options
            return lambda rows: rows.select(*others, **computed), f"select * replace ({sql} as {name}) from t"
        return lambda rows: rows.map_arrow(each_twice, **options), "from t union all from t"

    def _window(self):
        """Return it, and the SQL that gives each row once for each of its windows, with their bounds `s` and `e`."""
        choice, tick = self.random.choice, self.tick
        size, step = tick * choice([1, 2, 7, 20, 70]), tick * choice([1, 3, 7, 10])
        self.lengths = size, step
        by_key = f"partition by {', '.join(self.keys)}" if self.keys else ""
        if self.kind == "none":
            return None, "from t"
        if self.kind == "fixed":
            offset = tick * choice([0, 0, 1]) % size
            self.lengths = size, offset
            start = f"micros - ((micros - {offset}) % {size} + {size}) % {size}"
            return ice.Fixed(size / SECOND, offset / SECOND), f"select *, {start} as s, s + {size} as e from t"
        if self.kind == "zoned":
            midnight = f"date_trunc('day', timezone('{ZONE}', make_timestamptz(micros)))"
            start, end = (f"epoch_us(timezone('{ZONE}', {midnight} + interval {days} day))" for days in (0, 1))
            return ice.Fixed(86_400, tz=ZONE), f"select *, {start} as s, {end} as e from t"
        if self.kind == "sliding":
            start = f"micros - (micros % {step} + {step}) % {step} - range * {step}"
            sql = f"select t.*, {start} as s, s + {size} as e from t, range({size // step + 1}) where micros < e"
            return ice.Sliding(size / SECOND, step / SECOND), sql
        if self.kind == "sessions":
            gaps = f"select *, micros - lag(micros) over ({by_key} order by micros) >= {size} as is_first from t"
            numbered = (
                f"select *, count(case when is_first then 1 end) over ({by_key} order by micros) as n from ({gaps})"
            )
            session = f"over (partition by {', '.join([*self.keys, 'n'])})"
            sql = f"select *, min(micros) {session} as s, max(micros) {session} + {size} as e from ({numbered})"
            return ice.Sessions(size / SECOND), sql
        start = f"(row_number() over ({by_key} order by micros) - 1) // 3 * 3"
        return ice.Count(3), f"select *, {start} as s, least(s + 3, count(*) over ({by_key})) as e from t"

    def wire(self, rows, options):
        for add, _ in self.steps:
            rows = add(rows)
        if self.window is not None:
            rows = rows.with_time("time", self.lateness / SECOND, unit=self.unit, max_ahead=math.inf)
        groups = rows.group_by(*self.keys, **options)
        groups = groups if self.window is None else groups.window(self.window)
        return groups.aggregate(**{name: aggregate for name, (aggregate, _) in self.aggregates.items()})

    def expected(self):
        """Return the results, and the `id` of each record that no window takes."""
        database = duckdb.connect(config={"threads": 1})
        database.register("given", pa.Table.from_pylist(self.rows, self.schema).drop_columns("time"))
        earlier = f"partition by id % {self.splits} order by id range between unbounded preceding and 1 preceding"
        watermarks = (
            f"select *, row_number() over () as copy, max(micros) over ({earlier}) - {self.lateness} as wm from t"
        )
        for sql in ["from given", *(sql for _, sql in self.steps), watermarks, self.windows_sql]:
            database.execute(f"create or replace table t as {sql}")
        keys, results = self.keys, [f"{sql} as {name}" for name, (_, sql) in self.aggregates.items()]
        if self.window is None:
            sql = f"select {', '.join(keys + results)} from t group by {', '.join([*keys, 'id // 50'])}"
            return database.sql(sql).to_arrow_table().to_pylist(), []
        bounds = ['s as "start"', 'e as "end"']
        is_open = "true" if self.kind == "count" else "e > wm is not false"
        sql = (
            f"select {', '.join(keys + bounds + results)} from t where {is_open} group by {', '.join([*keys, 's, e'])}"
        )
        rows = database.sql(sql).to_arrow_table().to_pylist()
        late = database.sql(f"select id from t group by id, copy having not bool_or({is_open})").fetchall()
        return [row | self._in_seconds(row) for row in rows], sorted(number for (number,) in late)

    def _in_seconds(self, row):
        if self.kind == "count":
            return {}
        is_whole = self.kind == "zoned" or (self.kind != "sessions" and not any(n % SECOND for n in self.lengths))
        return {name: row[name] // SECOND if is_whole else row[name] / SECOND for name in ("start", "end")}

    def run(self, form, seed):
        """Return what `expected` does."""
        random, flow = Random(f"{form} {seed}"), ice.Flow("random")
        batch = random.choice([size for size in (1, 3, 20, 64, 1000) if len(self.rows) <= 60 * size])
        reading = {"endless": True} if self.is_endless else {"pause": random.choice([0, 0.01])}
        given, is_declared = [] if self.is_endless else self.rows, random.random() < 0.5
        source = connector(form, given, self.schema, declared=is_declared, batch=batch, **reading)
        epoch = (lambda row: row["id"] // 50) if self.window is None else None
        options = {"name": "step", "instances": random.choice([1, 3])}
        results, out, late = self.wire(flow.source(source, epoch, instances=self.splits), options), Collect(), Collect()
        results.sink(out, name="out", instances=1)
        if self.window is not None:
            results.late.sink(late, name="late", instances=1)
        world = World(flow, seed, nodes=2)
        if self.is_endless:
            feed_to_the_end(world, [source], [self.rows], "step", random)
        else:
            run_through_faults(world)
        return out.records, sorted(row["id"] for row in late.records)


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_and_columns_give_what_duckdb_gives(seed, monkeypatch):
    pipeline = Pipeline(seed)
    for limit, value in SMALL_CHUNKS.items():
        if pipeline.random.random() < 0.6:
            monkeypatch.setattr(limit, value)
    wanted, wanted_late = pipeline.expected()
    for form in FORMS:
        results, late = pipeline.run(form, seed)
        assert_same(results, wanted, f"{form}: {pipeline}")
        assert late == wanted_late, f"{form}: {pipeline}"
