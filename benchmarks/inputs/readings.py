"""Makes the sensor readings that the benchmarks of windows read, as CSV or Parquet. It needs pyarrow.

Each row is delayed by less than `LATENESS`. Values are sixteenths, so their sums are exact in any order.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import HERE, WORK

SENSORS, ROWS_A_SECOND, WINDOW, LATENESS = 100, 100, 60, 10

_ROWS_AT_ONCE = 2**17  # also the size of a row group in Parquet


def readings(rows: int, sensors: int = SENSORS, suffix: str = "csv") -> Path:
    """Return the file. If it is missing, another process writes it, so that the measuring one stays small."""
    path = WORK / f"readings-{rows}{'' if sensors == SENSORS else f'-of-{sensors}'}.{suffix}"
    if not path.exists():
        WORK.mkdir(exist_ok=True)
        unfinished = path.with_stem("unfinished")
        subprocess.run(
            [sys.executable, "-m", __name__, unfinished, str(rows), str(sensors)], check=True, cwd=HERE.parent
        )
        unfinished.rename(path)
    return path


def _tables(rows: int, sensors: int) -> Iterator[Any]:
    import numpy as np
    import pyarrow as pa

    random, names = np.random.default_rng(1), pa.array([f"sensor-{number}" for number in range(sensors)])
    for first in range(0, rows, _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, rows - first)
        times = 1_800_000_000 + np.arange(first, first + count) / ROWS_A_SECOND - random.uniform(0, LATENESS - 1, count)
        values = np.rint(random.normal(20, 5, count) * 16) / 16
        yield pa.table(
            {"sensor": names.take(random.integers(sensors, size=count)), "time": times.round(3), "value": values}
        )


def _write(path: Path, rows: int, sensors: int) -> None:
    from pyarrow import csv, parquet

    schema, unquoted = next(_tables(1, 1)).schema, csv.WriteOptions(quoting_style="none", quoting_header="none")
    is_csv = path.suffix == ".csv"
    with (
        csv.CSVWriter(path, schema, write_options=unquoted) if is_csv else parquet.ParquetWriter(path, schema) as writer
    ):
        for table in _tables(rows, sensors):
            writer.write_table(table)


if __name__ == "__main__":
    _write(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
