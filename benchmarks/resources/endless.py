"""Memory and disk over a long endless run with `--state`."""

import argparse
import os
import shutil
import sys
import time

from benchmarks.harness import HERE, WORK, disk_mb, iceflow_run, print_table, resident_mb, running, status

STATE = WORK / "endless-state"
STRETCHES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--rate", type=int, default=5000, help="records a second")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    shutil.rmtree(STATE, ignore_errors=True)
    flow, rows = HERE / "flows/running_totals.py", []
    with running(iceflow_run(flow, "--state", STATE, keys=options.keys, rate=options.rate, output=os.devnull)) as run:
        started = time.monotonic()
        for stretch in range(1, STRETCHES + 1):
            until, samples = options.minutes * stretch / STRETCHES, []
            while time.monotonic() < started + 60 * until:
                time.sleep(2)
                if run.poll() is not None:
                    sys.exit("the run has stopped")
                samples.append([*resident_mb(run.pid), disk_mb(STATE)])
            written = status("running-totals", STATE)["actors"]["write"]["instances"][0]["records_in"]
            peaks = [f"{max(column):.0f} MB" for column in zip(*(s for s in samples if len(s) == 4), strict=True)]
            rows.append([f"{until:g}", f"{written:,}", *peaks])
    print_table([["Peak up to minute", "Records", "Forwarder", "Node 1", "Node 2", "State directory"], *rows])


if __name__ == "__main__":
    main()
