"""Measures the time from a source to a sink over three hops between processes, at a steady rate."""

import argparse
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.harness import HERE, WORK, iceflow_run, measure, print_table

OUTPUT, STATE = WORK / "delays", WORK / "delays-state"
_WARMING_SECONDS = 1


def delays(rate: int, seconds: int, *options: str | Path) -> list[float]:
    shutil.rmtree(STATE, ignore_errors=True)
    records = rate * (seconds + _WARMING_SECONDS)
    measure(iceflow_run(HERE / "flows/three_hops.py", *options, workers=3, rate=rate, records=records, output=OUTPUT))
    rows = [line.split() for line in OUTPUT.read_text().splitlines()]
    if [int(number) for number, _ in rows] != list(range(records)):
        sys.exit("the records did not all arrive once and in order")
    return [1000 * float(delay) for _, delay in rows[rate * _WARMING_SECONDS :]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=10)
    options = parser.parse_args()
    rows = [[f"{options.rate:,} records a second", "Median", "p99"]]
    for name, flags in (("IceFlow", ()), ("IceFlow with `--state`", ("--state", str(STATE)))):
        cuts = statistics.quantiles(delays(options.rate, options.seconds, *flags), n=100)
        rows.append([name, f"{cuts[49]:.1f} ms", f"{cuts[98]:.1f} ms"])
    print_table(rows)


if __name__ == "__main__":
    main()
