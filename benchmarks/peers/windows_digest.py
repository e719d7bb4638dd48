"""Prints the number of readings in an output of windows, and a hash that ignores its order and format. Usage: OUTPUT.

The output is Parquet, CSV with a header, lines of tab-separated fields, or Flink's directory of CSV files.
"""

import sys
from pathlib import Path

import duckdb

TYPES = {"sensor": "VARCHAR"} | dict.fromkeys(("start", "end", "n", "low", "mean", "high"), "DOUBLE")

path, db = Path(sys.argv[1]), duckdb.connect()
db.execute("set enable_progress_bar = false")
if path.suffix == ".parquet":
    windows = db.read_parquet(str(path))
else:
    files, delimiter = path / "part-*" if path.is_dir() else path, "\t" if path.suffix == ".tsv" else ","
    windows = db.read_csv(str(files), header=path.suffix == ".csv", delimiter=delimiter, columns=TYPES)
fields = ", ".join(f'"{name}"::{kind}' for name, kind in TYPES.items())
print(*windows.aggregate(f"sum(n)::bigint, sum(hash({fields}))").fetchall()[0])
