"""The windows with no engine: pyarrow on one core, a block at a time. Usage: INPUT OUTPUT WINDOW."""

import sys

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

source, target, window = sys.argv[1], sys.argv[2], int(sys.argv[3])
pa.set_cpu_count(1)
if is_csv := source.endswith(".csv"):
    blocks = csv.open_csv(source, read_options=csv.ReadOptions(use_threads=False, block_size=4 << 20))
else:
    blocks = parquet.ParquetFile(source).iter_batches(2**17, use_threads=False)

keys, parts = ["sensor", "start"], []
for block in blocks:
    starts = pc.multiply(pc.floor(pc.divide(block["time"], window)), window).cast(pa.int64())
    groups = pa.table(block).append_column("start", starts).group_by(keys, use_threads=False)
    parts.append(groups.aggregate([("value", function) for function in ("count", "min", "sum", "max")]))
merges = [("value_count", "sum"), ("value_min", "min"), ("value_sum", "sum"), ("value_max", "max")]
totals = pa.concat_tables(parts).group_by(keys, use_threads=False).aggregate(merges)
results = {
    "sensor": totals["sensor"],
    "start": totals["start"],
    "end": pc.add(totals["start"], window),
    "n": totals["value_count_sum"],
    "low": totals["value_min_min"],
    "mean": pc.divide(totals["value_sum_sum"], totals["value_count_sum"]),
    "high": totals["value_max_max"],
}
(csv.write_csv if is_csv else parquet.write_table)(pa.table(results), target)
