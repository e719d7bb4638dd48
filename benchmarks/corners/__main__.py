"""Times every step, connector and app beside plain Python, and prints the worst ratios first.

Each job runs at a small size through Python, YAML and the command line. It then runs at a large size and at ten times
that, through one of the three, which changes with the seed. IceFlow has two workers, and all outputs are compared.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from random import Random
from typing import NamedTuple

from benchmarks.corners.child import GROUPS, jobs_of
from benchmarks.corners.data import Data
from benchmarks.corners.jobs import Job
from benchmarks.harness import HERE, Command, Measured, add_baseline_option, iceflow_run, measure, print_table

INTERFACES = ("python", "yaml", "command")
SMALL = 300  # times less than the large size


class Row(NamedTuple):
    """What was measured for one job and one kind of keys."""

    job: Job
    keys: str
    size: int
    small_seconds: float  # through the slowest interface
    cpu_seconds: float  # at ten times the large size, less that at the small size, which is mostly start-up
    plain_cpu_seconds: float  # the same
    large: Measured
    tenfold: Measured
    plain: Measured  # at that size
    baseline: list[Measured]  # of an earlier IceFlow, at both sizes, if it was asked for

    @property
    def ratio(self) -> float:
        return 0 if self.job.per_record else self.cpu_seconds / max(self.plain_cpu_seconds, 1e-3)

    def cells(self) -> list[str]:
        cost = f"{self.cpu_seconds / self.size * 1e6:.0f} µs each" if self.job.per_record else f"{self.ratio:.1f}x"
        return [
            self.job.name + (", skewed" if self.keys == "skewed" else ""),
            f"{self.size:,}",
            f"{self.tenfold.seconds:.1f} s",
            cost,
            f"{self.tenfold.seconds / self.large.seconds:.1f}x",
            f"{self.tenfold.peak_mb:.0f} ({self.plain.peak_mb:.0f}) MB",
            f"{self.small_seconds:.2f} s",
        ]

    def speed_up(self) -> str:
        """Compare the whole processes' times, at the large size and at ten times that."""
        pairs = zip(self.baseline, (self.large, self.tenfold), strict=False)
        return ", ".join(f"{old.seconds / new.seconds:.1f}x" for old, new in pairs)


class Contest:
    """Runs one job on one input."""

    def __init__(self, group: str, job: Job, size: int, seed: int, keys: str) -> None:
        self._job, self._data = job, Data(size, seed, skewed=keys == "skewed")
        self._params = {"job": f"{group}:{job.name}", "size": size, "seed": seed, "keys": keys}
        shutil.rmtree(self._data.directory, ignore_errors=True)
        self._data.directory.mkdir(parents=True)
        if job.prepare is not None:
            subprocess.run(self._script("prepare"), check=True)
        self.plain = measure(self._script("plain"))
        self._expected = job.digest(self._data.output)

    def through(self, interface: str) -> Measured:
        return self._checked(self._command(interface))

    def on_baseline(self, python: str) -> Measured:
        return self._checked(["env", "-u", "PYTHONPATH", *self._app(python)])  # or it would import this checkout

    def _checked(self, command: Command) -> Measured:
        self._data.output.unlink()
        measured = measure(command)
        if self._job.digest(self._data.output) != self._expected:
            sys.exit(f"the output of {self._job.name} differs from plain Python's, with {self._params}")
        return measured

    def _script(self, how: str) -> Command:
        return [sys.executable, "-m", "benchmarks.corners.child", how, *map(str, self._params.values())]

    def _app(self, python: str) -> Command:
        assert self._job.app is not None
        app, params = self._job.app(self._data)
        return iceflow_run(app, workers=2, python=python, output=self._data.output, **params)

    def _command(self, interface: str) -> Command:
        if self._job.app is not None:
            return self._app(sys.executable)
        if interface == "python":
            return self._script("python")
        if interface == "command":
            return iceflow_run(HERE / "corners/child.py", workers=2, **self._params)
        config = self._data.directory / "corner.yaml"
        config.write_text(json.dumps({"flow": "benchmarks.corners.child:build", "params": self._params}))
        return iceflow_run(config)


def run(group: str, job: Job, keys: str, options: argparse.Namespace) -> Row:
    interfaces = ["command"] if job.app else ["python"] if job.script else list(INTERFACES)
    size, seed = max(int(job.size * options.scale), 1), options.seed
    chosen = Random(f"{job.name} {seed}").choice(interfaces)
    small = Contest(group, job, max(size // SMALL, 1), seed, keys)
    small_runs = {interface: small.through(interface) for interface in (interfaces if keys == "even" else [chosen])}
    contest = Contest(group, job, size, seed, keys)
    large = contest.through(chosen)
    has_baseline = options.baseline and job.app and not job.is_new
    baseline = [contest.on_baseline(options.baseline)] if has_baseline else []
    tenfold = Contest(group, job, 10 * size, seed, keys)
    ours, plain = tenfold.through(chosen), tenfold.plain
    baseline += [tenfold.on_baseline(options.baseline)] if has_baseline else []
    cpu_seconds = ours.cpu_seconds - small_runs[chosen].cpu_seconds, plain.cpu_seconds - small.plain.cpu_seconds
    small_seconds = max(run.seconds for run in small_runs.values())
    return Row(job, keys, 10 * size, small_seconds, *cpu_seconds, large, ours, plain, baseline)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corners", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", metavar="NAME", help=f"jobs, or the groups {', '.join(GROUPS)}")
    parser.add_argument("--keys", nargs="+", choices=["even", "skewed"], default=["even", "skewed"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies all sizes")
    add_baseline_option(parser)
    options = parser.parse_args()
    os.environ |= {"PYTHONHASHSEED": str(options.seed), "PYTHONPATH": str(HERE.parent)}
    jobs = [(group, job) for group in GROUPS for job in jobs_of(group)]
    if unknown := set(options.only or ()) - {*GROUPS, *(job.name for _, job in jobs)}:
        parser.error(f"there is no job {unknown.pop()!r}; there are: {'; '.join(job.name for _, job in jobs)}")
    rows = []
    for group, job in jobs:
        if options.only is None or group in options.only or job.name in options.only:
            for keys in options.keys if job.has_keys else ["even"]:
                rows.append(run(group, job, keys, options))
                print(*rows[-1].cells(), rows[-1].speed_up(), sep=" | ", file=sys.stderr, flush=True)
    titles = ["Job", "Size", "Time", "CPU against plain Python", "Time against a tenth", "Memory (plain)", "Small job"]
    rows.sort(key=lambda row: -row.ratio)
    table = [[*titles, "Speed-up at a tenth, and at the size"], *([*row.cells(), row.speed_up()] for row in rows)]
    print_table(table if options.baseline else [cells[:-1] for cells in table])


main()
