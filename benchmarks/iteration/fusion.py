"""Measures what a second map costs between a source and an all-reduce, on two workers.

The second function returns its argument. The comparison with one map includes the cost of calling that function. The
comparison with one map that calls both functions shows only the engine's overhead.
"""

import argparse
import json
import statistics

from benchmarks.harness import HERE, WORK, iceflow_run, measure, print_table

FLOW, OUTPUT = HERE / "flows/chains.py", WORK / "chains.json"
CASES = {"Arrays of 1,000 numbers": (200_000, 1000), "Single integers": (4_000_000, 0)}  # records, their width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of records")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    rows = []
    for case, (records, width) in CASES.items():
        count = int(records * options.scale)
        measure(iceflow_run(FLOW, records=count, width=width, runs=options.runs, output=OUTPUT))
        seconds = {name: statistics.median(times) for name, times in json.loads(OUTPUT.read_text()).items()}
        one, two, both = seconds["one map"], seconds["two maps"], seconds["both in one map"]
        rows.append(
            [case, f"{count:,}", f"{one:.3f} s", f"{two:.3f} s", f"{two / one - 1:+.1%}", f"{two / both - 1:+.1%}"]
        )
    print_table([["Records", "Count", "One map", "Two maps", "Against one map", "Against both in one map"], *rows])


if __name__ == "__main__":
    main()
