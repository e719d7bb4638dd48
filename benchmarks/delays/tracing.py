"""Measures what `--trace` costs: on single records over three hops, and on word count at full speed.

With `--baseline`, an IceFlow that cannot trace shows what the feature costs while it is off.
"""

import argparse
import json
import resource
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import HERE, WORK, add_baseline_option, iceflow_run, measure, print_table
from benchmarks.inputs.corpora import corpus

OUTPUT, TRACE = WORK / "tracing-output", WORK / "tracing.jsonl"

Figures = dict[str, float]


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def check_trace(options: tuple[str | Path, ...], sink: str, records: int) -> None:
    if options:
        with TRACE.open() as file:
            traced = sum(line["records"] for line in map(json.loads, file) if line["actor"] == sink)
        if traced != records:
            sys.exit(f"the trace has {traced} of the {records} records that reached {sink}")


def three_hops(rate: int, seconds: int, python: str, *options: str | Path) -> Figures:
    flow, records, before = HERE / "flows/three_hops.py", rate * (seconds + 1), cpu_seconds()
    measure(iceflow_run(flow, *options, workers=3, python=python, rate=rate, records=records, output=OUTPUT))
    check_trace(options, "write", records)
    delays = [1000 * float(line.split()[1]) for line in OUTPUT.read_text().splitlines()[rate:]]
    return {"median latency (ms)": statistics.median(delays), "CPU time (s)": cpu_seconds() - before}


def word_count(text: Path, python: str, *options: str | Path) -> Figures:
    OUTPUT.unlink(missing_ok=True)
    before = cpu_seconds()
    measured = measure(iceflow_run("word-count", *options, python=python, input=text, output=OUTPUT))
    check_trace(options, "collect-results", OUTPUT.read_bytes().count(b"\n"))
    return {"whole process (s)": measured.seconds, "CPU time (s)": cpu_seconds() - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=500)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--corpus", default="kjv10")
    parser.add_argument("--runs", type=int, default=7)
    add_baseline_option(parser)
    options = parser.parse_args()
    ways: dict[str, tuple[str | Path, ...]] = {"Off": (sys.executable,), "On": (sys.executable, "--trace", TRACE)}
    ways |= {"Baseline": (options.baseline,)} if options.baseline else {}
    jobs: dict[str, Callable[..., Figures]] = {
        f"Three hops at {options.rate:,} records a second": partial(three_hops, options.rate, options.seconds),
        f"Word count of `{options.corpus}`": partial(word_count, corpus(options.corpus)),
    }
    rows = [["Job", *ways, "On against off", *(["Off against baseline"] if options.baseline else [])]]
    for name, job in jobs.items():
        rounds = [[job(*way) for way in ways.values()] for _ in range(options.runs)]  # in turns, in case speed drifts
        for figure in rounds[0][0]:
            off, on, *baseline = (statistics.median(run[figure] for run in runs) for runs in zip(*rounds, strict=True))
            ratios = [on / off, *(off / other for other in baseline)]
            figures = [f"{value:.2f}" for value in (off, on, *baseline)]
            rows.append([f"{name}: {figure}", *figures, *(f"{ratio - 1:+.1%}" for ratio in ratios)])
    print_table(rows)


if __name__ == "__main__":
    main()
