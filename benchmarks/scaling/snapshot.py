"""Measures a snapshot, a stop, a change of the graph and a restore, with many keys and under a steady load.

A pause is the longest time between two arrivals at the sink, from the start of `iceflow snapshot` until half a second
after its end. Beside it stands the same figure for as long a time without a snapshot. Commands are timed as a whole,
and a start until its first output.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import (
    HERE,
    WORK,
    Command,
    clear,
    disk_mb,
    iceflow_run,
    last_line,
    measure,
    print_table,
    running,
)
from benchmarks.scaling.scheduled_run import OUTPUT, STATE

SNAPSHOT = WORK / "snapshot"
_AFTER_SECONDS = 0.5
_SETTLING_SECONDS = 8.0  # until the store has moved the last of the filling from its journals into its database


@contextlib.contextmanager
def started(options: argparse.Namespace, *flags: str | Path, filtered: bool = False) -> Iterator[float]:
    """Run the flow, and yield the seconds until its first output. The block is to stop it."""
    OUTPUT.unlink(missing_ok=True)
    params = {"schedule": f"{options.rate}x3600", "keys": options.keys, "filled": options.keys}
    params |= {"state_bytes": options.state_bytes, "filtered": filtered}
    target = HERE / "flows/scheduled.py"
    command = iceflow_run(target, "--state", STATE, *flags, workers=options.workers, output=OUTPUT, **params)
    began = time.time()
    with running(command, stderr=subprocess.PIPE) as run:
        while not last_line(OUTPUT):
            if run.poll() is not None:
                sys.exit(f"no output came: {run.communicate()[1].decode()}")
            time.sleep(0.005)
        yield time.time() - began
        if run.wait():
            sys.exit(f"the run failed: {run.communicate()[1].decode()}")


def timed(verb: str, *arguments: Path) -> float:
    command: Command = [sys.executable, "-m", "iceflow", verb, "scheduled", *arguments, "--state", STATE]
    return measure(command, stdout=subprocess.DEVNULL).seconds


def arrivals(keys: int) -> dict[int, float]:
    """Return when each record arrived. Exit unless they came once, in order and with their keys' right counts."""
    rows = [line.split() for line in OUTPUT.read_text().splitlines()]
    for wanted, (number, count, _, _) in enumerate(rows, int(rows[0][0])):
        if (int(number), int(count)) != (wanted, wanted // keys + 1):
            sys.exit(f"the output is wrong at record {wanted}")
    return {int(row[0]): float(row[3]) for row in rows}


def longest_gap(times: list[float], start: float, end: float) -> float:
    return max(later - earlier for earlier, later in pairwise(times) if later >= start and earlier <= end)


def one_round(options: argparse.Namespace) -> dict[str, float]:
    clear(STATE, OUTPUT)
    shutil.rmtree(SNAPSHOT, ignore_errors=True)
    with started(options):
        time.sleep(_SETTLING_SECONDS)
        began, taking = time.time(), timed("snapshot", SNAPSHOT)
        span = taking + _AFTER_SECONDS
        time.sleep(_AFTER_SECONDS + span)
        stopping = timed("stop")
    before = arrivals(options.keys)
    with started(options, "--upgrade", filtered=True) as upgrading:
        timed("stop")
    if min(arrivals(options.keys)) != max(before) + 1:
        sys.exit("the upgraded run did not go on where it had stopped")
    with started(options, filtered=True) as resuming:
        timed("stop")
    shutil.rmtree(STATE)
    with started(options, "--restore", SNAPSHOT) as restoring:
        timed("stop")
    if not began <= before[min(arrivals(options.keys))] <= began + span:
        sys.exit("the restored run did not go on from the snapshot")
    times = list(before.values())
    return {
        "Longest pause during a snapshot": longest_gap(times, began, began + span),
        "Longest pause without one": longest_gap(times, began + span, began + 2 * span),
        "`iceflow snapshot`": taking,
        "`iceflow stop`": stopping,
        "Start after a stop": resuming,
        "Start with `--upgrade` and another graph": upgrading,
        "Start with `--restore`": restoring,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--state-bytes", type=int, default=64, help="random bytes for each key")
    parser.add_argument("--rate", type=int, default=2000, help="records a second")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    options, measured = parser.parse_args(), defaultdict[str, list[float]](list)
    for _ in range(options.runs):
        for name, seconds in one_round(options).items():
            measured[name].append(seconds)
    print(f"{options.keys:,} keys, whose snapshot has {disk_mb(SNAPSHOT):.1f} MB. Of {options.runs} runs:")
    rows = [[name, *(f"{1000 * f(all_):,.0f} ms" for f in (statistics.median, max))] for name, all_ in measured.items()]
    print_table([["", "Median", "Worst"], *rows])


if __name__ == "__main__":
    main()
