"""The windows as a batch query in DuckDB, on two threads. Usage: INPUT OUTPUT WINDOW, with CSV or Parquet files."""

import sys

import duckdb

source, target, window = sys.argv[1], sys.argv[2], int(sys.argv[3])
is_csv = source.endswith(".csv")
db = duckdb.connect(config={"threads": 2})
db.execute("set enable_progress_bar = false")
types = {"sensor": "VARCHAR", "time": "DOUBLE", "value": "DOUBLE"}
readings = db.read_csv(source, header=True, columns=types) if is_csv else db.read_parquet(source)
results = db.sql(f"""
    select sensor, start, start + {window} as "end", count(*) n, min(value) low, avg(value) mean, max(value) high
    from (select *, cast(floor(time / {window}) * {window} as bigint) as start from readings)
    group by sensor, start""")
(results.write_csv if is_csv else results.write_parquet)(target)
