"""Compares `components -p edges=` and `pagerank` with NetworkX, as whole processes that read and write files.

Both stop PageRank at the same tolerance, and their rows must agree. A graph has five edges for each node.
"""

import argparse
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from random import Random

from benchmarks.harness import HERE, WORK, Command, add_peer_option, iceflow_run, print_table, race

EDGES, OUTPUT, EXPECTED = WORK / "edges.txt", WORK / "graph-rows.tsv", WORK / "graph-rows-expected.tsv"
TOLERANCE = 1e-6
JOBS = ("components", "pagerank")
POWERS = {"even": 1, "skewed": 4}  # a node is a uniform number to this power, so the low ones have most of the edges
FORMS = {"numbers": "{}", "text": "user_{}"}


def write_edges(count: int, degrees: str, ids: str, seed: int) -> None:
    random, line = Random(seed), f"{FORMS[ids]} {FORMS[ids]}\n"
    nodes = random.sample(range(count // 5), count // 5)
    ends = (nodes[int(len(nodes) * random.random() ** POWERS[degrees])] for _ in range(2 * count))
    with EDGES.open("w") as file:
        file.writelines(map(line.format, ends, ends))


def rows_in(path: Path) -> list[list[str]]:
    return sorted(line.split("\t") for line in path.read_text().splitlines())


def check_output(job: str, name: str) -> None:
    """Compare the output with that of the first run on this graph."""
    if not EXPECTED.exists():
        OUTPUT.rename(EXPECTED)
        return
    found, expected = rows_in(OUTPUT), rows_in(EXPECTED)
    if job == "pagerank" and len(found) == len(expected):
        pairs = zip(found, expected, strict=True)
        agrees = all(a[0] == b[0] and math.isclose(float(a[1]), float(b[1]), rel_tol=1e-9) for a, b in pairs)
    else:
        agrees = found == expected
    if not agrees:
        sys.exit(f"the rows of {name} differ from those of the first run")


def compare(job: str, options: argparse.Namespace, helper: ProcessPoolExecutor) -> list[str]:
    params = {"edges": EDGES, "output": OUTPUT, "instances": options.instances}
    stopping = {"tolerance": TOLERANCE} if job == "pagerank" else {}
    commands: dict[str, Command] = {
        "IceFlow": iceflow_run(job, workers=options.workers, **params, **stopping),
        "NetworkX": [options.peer_python, HERE / "peers/graphs_networkx.py", job, EDGES, OUTPUT, str(TOLERANCE)],
    }
    EXPECTED.unlink(missing_ok=True)
    ours, theirs = race(
        commands,
        options.runs,
        reset=lambda: OUTPUT.unlink(missing_ok=True),
        result=lambda name: helper.submit(check_output, job, name).result(),
    ).values()
    figures = [f"{each.seconds:.2f} s, {each.peak_mb:.0f} MB" for each in (ours, theirs)]
    return [*figures, f"{theirs.seconds / ours.seconds:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--edges", nargs="+", type=int, default=[200_000, 2_000_000])
    parser.add_argument("--degrees", nargs="+", choices=list(POWERS), default=list(POWERS))
    parser.add_argument("--ids", nargs="+", choices=list(FORMS), default=list(FORMS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--instances", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    add_peer_option(parser)
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    rows = []
    with ProcessPoolExecutor(1) as helper:  # it handles the graphs, because this process must stay small
        for count, degrees, ids in product(options.edges, options.degrees, options.ids):
            helper.submit(write_edges, count, degrees, ids, options.seed).result()
            rows += [[job, f"{count:,}", degrees, ids, *compare(job, options, helper)] for job in options.jobs]
    rows.sort(key=lambda row: row[0])
    print_table([["App", "Edges", "Degrees", "Ids", "IceFlow", "NetworkX", "IceFlow's speed"], *rows])
    print("\nThe memory is the peak of the largest process.")


if __name__ == "__main__":
    main()
