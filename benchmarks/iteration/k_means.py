"""Compares a round of k-means with mpi4py and PySpark.

All have two workers, the same kernel and one BLAS thread a worker, and their results must agree.
"""

import argparse
import inspect
import json
import os
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
from iceflow.apps import k_means

from benchmarks.harness import HERE, WORK, add_peer_option, iceflow_run, measure, print_table

CASES = {"large": (2_000_000, 100, 20), "small": (200_000, 10, 200), "tiny": (2, 2, 200)}  # points, centres, rounds
KERNEL, CENTERS, OUTPUT = WORK / "kernel.py", WORK / "centers.csv", WORK / "k-means.json"

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1")
SHARED_MEMORY = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}  # whichever of the two libraries MPICH uses


def write_kernel() -> None:
    """Write the app's own functions to a file, for the peers, whose Python may not have IceFlow."""
    head = f"from __future__ import annotations\nimport numpy as np\nDISTANCES = {k_means.DISTANCES}\n"
    KERNEL.write_text(head + inspect.getsource(k_means.sums_by_center) + inspect.getsource(k_means.average))


def write_points(path: Path, count: int, seed: int) -> Path:
    np.savetxt(path, np.random.default_rng(seed).random((count, 2)), "%.9f", ",")
    return path


def contenders(points: Path, rounds: int, peer_python: str, peers: list[str]) -> dict[str, list[str | Path]]:
    flow = HERE / "flows/timed_k_means.py"
    commands = {"IceFlow": iceflow_run(flow, points=points, centers=CENTERS, rounds=rounds, output=OUTPUT)}
    script, arguments = HERE / "peers/kmeans.py", [*map(str, (KERNEL, points, CENTERS, rounds, OUTPUT))]
    if "mpi" in peers:
        # Unlike MPICH's usual launcher, this one listens on no network.
        launcher = Path(shutil.which(peer_python) or peer_python).with_name("mpiexec.gforker")
        if not launcher.exists():
            sys.exit(f"there is no {launcher}; pip install mpi4py mpich for --peer-python, or leave mpi out of --peers")
        commands["mpi4py"] = [launcher, "-n", "2", peer_python, script, "mpi", *arguments]
    if "spark" in peers:
        commands["PySpark"] = [peer_python, script, "spark", *arguments]
    return commands


def race(commands: dict[str, list[str | Path]], runs: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    expected = None
    for _ in range(runs):
        for name, command in commands.items():
            OUTPUT.unlink(missing_ok=True)
            measure(command)
            result = json.loads(OUTPUT.read_text())
            seconds[name].append(result["seconds"])
            expected = expected or result["centers"]
            if not np.allclose(result["centers"], expected, rtol=0, atol=1e-9):
                sys.exit(f"the centres of {name} differ from those of IceFlow's first run")
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=["large", "small"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rounds", type=int, help="in place of each case's own number")
    add_peer_option(parser)
    parser.add_argument("--peers", nargs="*", choices=["mpi", "spark"], default=["mpi", "spark"])
    options = parser.parse_args()
    os.environ.update(ONE_THREAD | SHARED_MEMORY)
    WORK.mkdir(exist_ok=True)
    write_kernel()
    for count, centers, rounds in map(CASES.__getitem__, options.cases):
        points = write_points(WORK / "points.csv", count, seed=1)
        write_points(CENTERS, centers, seed=2)
        results = race(contenders(points, options.rounds or rounds, options.peer_python, options.peers), options.runs)
        rows = [[name, f"{each * 1000:.2f} ms", f"{results['IceFlow'] / each:.2f}x"] for name, each in results.items()]
        print_table([[f"{count:,} points, {centers} centres", "Time a round", "IceFlow's time against it"], *rows])
        print()


if __name__ == "__main__":
    main()
