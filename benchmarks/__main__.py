"""Run every benchmark and its peers (the other engines), one after another, and write all tables to one file."""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import HERE, WORK, add_peer_option

# The options are those that docs/benchmarks.md gives. Each benchmark checks its outputs, and fails if they are wrong.
BENCHMARKS = {
    "start_up": "",
    "word_count": "",
    "shuffle": "",
    "windows": "",
    "columns": "--on-rows",
    "nexmark": "",
    "large_records": "--runs 5",
    "encryption": "",
    "calls": "",
    "latency": "",
    "tracing": "",
    "settings": "",
    "video": "",
    "growth": "",
    "rescale": "",
    "snapshot": "",
    "autoscale": "",
    "debloat": "",
    "recovery": "--kills 3",
    "failover": "",
    "replicas": "",
    "loop_rounds": "--rounds 500",
    "k_means": "--runs 1",
    "fusion": "--runs 7",
    "keyed_gather": "",
    "graphs": "",
    "components": "--changes 5",
    "sync_latency": "--seconds 5",
    "idle_nodes": "--seconds 8",
    "endless": "",
    "timers": "",
    "expiry": "",
    "corners": "",
}
WITH_PEERS = ("word_count", "shuffle", "windows", "columns", "nexmark", "k_means", "graphs")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS), metavar="NAME")
    parser.add_argument("--out", type=Path, default=WORK / "results.md")
    add_peer_option(parser)
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    with options.out.open("w") as out:
        out.write(f"# Benchmarks\n\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
        for name in options.only:
            words = [f"benchmarks.{name}", *BENCHMARKS[name].split()]
            peers = ["--peer-python", options.peer_python] if name in WITH_PEERS else []
            print(heading := f"\n## `python -m {' '.join(words)}`\n", flush=True)
            run = subprocess.run(
                [sys.executable, "-m", *words, *peers], cwd=HERE.parent, stdout=subprocess.PIPE, text=True
            )
            failed += [name] if run.returncode else []
            print(table := "It failed.\n" if run.returncode else run.stdout, end="", flush=True)
            out.write(f"{heading}\n{table}")
            out.flush()
    print(f"\nThe tables are in {options.out}")
    sys.exit(f"these failed: {', '.join(failed)}" if failed else 0)


main()
