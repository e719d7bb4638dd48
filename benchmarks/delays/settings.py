"""Measures how long a new value of a live setting takes to reach the steps on all nodes, and how long `get` takes.

The flow is either nearly idle, or saturated: its source reads as fast as it can, and each worker's step computes all
the time. The times count from before the console connects, and leave out only Python's start.
"""

import argparse
import asyncio
import math
import statistics
import sys
import time

from benchmarks.harness import HERE, WORK, clear, iceflow_run, print_table, running
from iceflow.cli.commands.operating.settings import change_settings
from iceflow.cli.commands.operating.state import find_state
from iceflow.cli.options import open_console

OUTPUT, STATE = WORK / "tunable", WORK / "tunable-state"
RATES = {"Idle": 200.0, "Saturated": math.inf}  # the idle flow needs some records, for its steps to read the setting
_PATIENCE_SECONDS = 60


async def seen_by_all(level: int, workers: int) -> float:
    """Wait until the step has seen this value on every worker, and return when the last one first did."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        rows = [line.split() for line in OUTPUT.read_text().split("\n")[:-1]] if OUTPUT.exists() else []
        if len(times := {pid: float(at) for value, pid, at in rows if int(value) == level}) == workers:
            return max(times.values())
        await asyncio.sleep(0.05)
    sys.exit(f"not all workers have seen the value {level}")


async def change_once(level: int, workers: int) -> tuple[float, float, float]:
    """Return the seconds until all steps have seen the value, until `set` has returned, and those of a `get`."""
    began = time.time()
    async with open_console("tunable", None, False, None, STATE) as console:
        changed = await change_settings(console, {"level": str(level)})
    returned, seen = time.time(), await seen_by_all(level, workers)
    asked = time.time()
    async with open_console("tunable", None, False, None, STATE) as console:
        found = await find_state(console, "work", b"key-0")
    if changed.unconfirmed or not found:
        sys.exit(f"set gave {changed}, and get gave {found}")
    return seen - began, returned - began, time.time() - asked


async def measure(rate: float, workers: int, changes: int) -> list[tuple[float, float, float]]:
    WORK.mkdir(exist_ok=True)
    clear(STATE, OUTPUT)
    params = {"output": OUTPUT, "rate": rate, "instances": workers}
    with running(iceflow_run(HERE / "flows/tunable.py", "--state", STATE, workers=workers, **params)):
        await seen_by_all(0, workers)
        await asyncio.sleep(2)  # for the queues to fill
        return [await change_once(level, workers) for level in range(1, changes + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--changes", type=int, default=20)
    options = parser.parse_args()
    table = [["Flow", "All steps see the value", "`set` returns", "`get` returns"]]
    for name, rate in RATES.items():
        columns = zip(*asyncio.run(measure(rate, options.workers, options.changes)), strict=True)
        table.append([name, *(f"{1000 * statistics.median(s):.0f} ms ({1000 * max(s):.0f})" for s in columns)])
    print(f"On {options.workers} workers. The median of {options.changes} changes, and in brackets the worst:")
    print_table(table)


if __name__ == "__main__":
    main()
