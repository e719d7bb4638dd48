"""How soon output resumes after `kill -9` of the node that holds a million keys of state.

The time runs from the kill until the file holds a result of a record that was made after it.
"""

import argparse
import os
import signal
import statistics
import sys
import time

from benchmarks.harness import HERE, WORK, clear, iceflow_run, last_line, running, status

OUTPUT, STATE = WORK / "totals", WORK / "state"


def await_output_after(moment: float) -> float:
    while not (line := last_line(OUTPUT)) or float(line.split("\t")[2]) <= moment:
        if time.time() > moment + 60:
            sys.exit("no output came")
        time.sleep(0.005)
    return time.time() - moment


def check_output(keys: int) -> None:
    with OUTPUT.open() as file:
        for n, line in enumerate(file):
            if line.endswith("\n") and line.split("\t")[:2] != [f"key-{n % keys}", str(n // keys + 2)]:
                sys.exit(f"line {n + 1} of the output is wrong: {line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=5)
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    clear(STATE, OUTPUT)
    flow, pauses = HERE / "flows/running_totals.py", []
    with running(iceflow_run(flow, "--state", STATE, keys=options.keys, rate=1000, output=OUTPUT)):
        for _ in range(options.kills):
            await_output_after(time.time())
            report = status("running-totals", STATE)
            os.kill(report["nodes"][report["actors"]["totals"]["instances"][0]["node"]]["pid"], signal.SIGKILL)
            pauses.append(await_output_after(time.time()))
    check_output(options.keys)
    median = statistics.median(pauses)
    print(f"{options.keys:,} keys: output resumed after {median:.2f} s (median), {max(pauses):.2f} s at most")


if __name__ == "__main__":
    main()
