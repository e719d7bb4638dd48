"""`keyed_gather` on ten times more data than its budget: the peak memory of each process, with and without spilling."""

import argparse
import contextlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

from benchmarks.flows.groups import VALUES_PER_KEY
from benchmarks.harness import HERE, WORK, clear, disk_mb, iceflow_run, print_table, running

FLOW, OUTPUT, REPORT, STATE = HERE / "flows/groups.py", WORK / "totals", WORK / "report.json", WORK / "state"


def peaks_mb(parent: int) -> dict[int, float]:
    """Return the peak memory so far of a process and of each of its children."""
    peaks = {}
    with contextlib.suppress(OSError):
        for pid in [parent, *map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split())]:
            sizes = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            peaks[pid] = max(map(int, sizes), default=0) * 1024 / 1e6
    return peaks


def one_run(megabytes: int, budget_mb: int, value_bytes: int) -> list[str]:
    clear(STATE, OUTPUT)
    flags = {"megabytes": megabytes, "memory_bytes": budget_mb * 10**6, "value_bytes": value_bytes, "output": OUTPUT}
    peaks: dict[int, float] = {}
    disk, started = 0.0, time.perf_counter()
    with running(iceflow_run(FLOW, "--state", STATE, "--report", REPORT, **flags, workers=2)) as process:
        while process.poll() is None:
            peaks |= {pid: max(size, peaks.get(pid, 0)) for pid, size in peaks_mb(process.pid).items()}
            disk = max(disk, disk_mb(STATE))
            time.sleep(0.1)
    seconds = time.perf_counter() - started
    keys = megabytes * 10**6 // value_bytes // VALUES_PER_KEY
    values = keys * VALUES_PER_KEY
    if process.returncode or list(map(int, OUTPUT.read_text().split())) != [keys, values, sum(range(values)), 0]:
        sys.exit("the run failed, or its groups are wrong")
    report = json.loads(REPORT.read_text())
    (gather,) = report["actors"]["gather"]["instances"]
    nodes = {name: peaks.pop(node["pid"]) for name, node in report["nodes"].items()}
    sizes = [nodes.pop(gather["node"]), *nodes.values(), peaks.pop(process.pid), max(peaks.values())]
    spilled = gather["counters"].get("spilled_bytes", 0) / 1e6
    shutil.rmtree(STATE)
    return [f"{megabytes} MB", f"{budget_mb} MB", f"{seconds:.1f} s", *(f"{n:.0f} MB" for n in (spilled, disk, *sizes))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=64, help="in MB")
    parser.add_argument("--value-bytes", type=int, default=1000, help="at least 8")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    budget = options.budget
    rows = [one_run(*case, options.value_bytes) for case in [(1, budget), (10 * budget, budget), (10 * budget, 10**5)]]
    head = ["Data", "Budget", "Time", "Spilled", "Disk", "Gathering node", "Other node", "Supervisor", "Forwarder"]
    print_table([head, *rows])


if __name__ == "__main__":
    main()
