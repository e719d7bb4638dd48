"""Compares windows on Arrow columns with DuckDB, pyarrow and Flink SQL. They run in turns, and must all agree."""

import argparse
import shutil
import subprocess
import sys
from functools import partial
from typing import NamedTuple

from benchmarks.harness import HERE, ISOLATED, WORK, Command, add_peer_option, iceflow_run, print_table, race
from benchmarks.inputs.readings import LATENESS, SENSORS, WINDOW, readings

SCRATCH = WORK / "columns"  # has the output and the state of one run


class Case(NamedTuple):
    """An input. Its number of rows is `scale` times the option `--rows`."""

    suffix: str = "csv"
    sensors: int = SENSORS
    scale: int = 1


CASES = {"csv": Case(), "parquet": Case("parquet"), "keys": Case(sensors=1_000_000), "tenfold": Case(scale=10)}


def contenders(case: Case, options: argparse.Namespace) -> dict[str, Command]:
    table = readings(options.rows * case.scale, case.sensors, case.suffix)
    output, lines = SCRATCH / f"output{table.suffix}", SCRATCH / "output.tsv"
    iceflow = partial(iceflow_run, input=table, window=WINDOW, lateness=LATENESS)
    flows, peers = HERE / "flows/throughput", HERE / "peers"
    commands: dict[str, Command] = {
        "DuckDB": [options.peer_python, peers / "windows_duckdb.py", table, output, str(WINDOW)],
        "pyarrow by hand": [options.peer_python, peers / "windows_arrow.py", table, output, str(WINDOW)],
        "IceFlow": iceflow(flows / "columns.py", output=output),
        "IceFlow with `--state`": iceflow(flows / "columns.py", "--state", SCRATCH / "state", output=output),
    }
    if case == Case():  # on the other inputs these would take minutes, or fail
        commands["IceFlow `sensor-stats`"] = iceflow_run("sensor-stats", input=table, output=lines, window=WINDOW)
        if options.on_rows:
            commands["IceFlow on rows"] = iceflow(flows / "windows.py", output=lines)
        if options.flink_python:
            arguments: Command = [table, SCRATCH / "output", str(WINDOW), str(LATENESS)]
            commands["Flink SQL"] = [*ISOLATED, options.flink_python, peers / "windows_flink.py", *arguments]
    return commands


def reset() -> None:
    shutil.rmtree(SCRATCH, ignore_errors=True)
    SCRATCH.mkdir()


def digest(peer_python: str, rows: int, contender: str) -> str:
    """Another process reads the output, so that this one stays small."""
    (output,) = SCRATCH.glob("output*")
    count, digest = subprocess.check_output([peer_python, HERE / "peers/windows_digest.py", output], text=True).split()
    if int(count) != rows:
        sys.exit(f"the windows of {contender} do not hold every row once")
    return digest


def memory(contender: str, peak_mb: float) -> str:
    """PyFlink does not wait for its JVM, so that process is not measured."""
    return "" if contender == "Flink SQL" else f"{peak_mb:.0f} MB"


def compare(case: Case, options: argparse.Namespace) -> None:
    rows = options.rows * case.scale
    commands = contenders(case, options)
    results = race(commands, options.runs, reset, partial(digest, options.peer_python, rows))
    heading = [f"{rows:,} rows, {case.sensors:,} keys, `.{case.suffix}`", "Time", "Against DuckDB", "Largest process"]
    cells = [
        [contender, f"{seconds:.2f} s", f"{seconds / results['DuckDB'].seconds:.1f}x", memory(contender, peak_mb)]
        for contender, (seconds, peak_mb, _) in results.items()
    ]
    print_table([heading, *cells])
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--runs", type=int, default=3)
    add_peer_option(parser)
    parser.add_argument("--on-rows", action="store_true", help="also run IceFlow with a dict for each row")
    parser.add_argument("--flink-python", metavar="PYTHON", help="a Python that has PyFlink, which then runs too")
    options = parser.parse_args()
    for name in options.cases:
        compare(CASES[name], options)


if __name__ == "__main__":
    main()
