"""Compares the time that `components` takes for one changed edge with the time for the whole graph.

Both are timed in one run of the bundled app, from writing an epoch to its standard input until the epoch's last row has
been read, so neither includes start-up. The changed edges are at the fringe: each is the only edge of some node. Every
epoch's rows are checked against NetworkX.
"""

import argparse
import statistics
import subprocess
import sys
import time
from random import Random

import networkx as nx  # type: ignore[import-untyped]

from benchmarks.harness import iceflow_run, print_table


class ComponentsRun:
    """A running `components` app, and a copy of its graph by which its output is checked."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._input, self._output = process.stdin, process.stdout
        self.graph = nx.Graph()
        self._labels: set[tuple[int, int]] = set()
        self._epoch = 0

    def seconds_for(self, sign: str, edges: list[tuple[int, int]]) -> float:
        (self.graph.add_edges_from if sign == "+" else self.graph.remove_edges_from)(edges)
        self.graph.remove_nodes_from(list(nx.isolates(self.graph)))
        labels = {
            (node, least) for part in nx.connected_components(self.graph) for least in [min(part)] for node in part
        }
        epoch, differing = self._epoch, labels ^ self._labels
        expected = [f"{epoch}\t{'-+'[(node, label) in labels]}\t{node}\t{label}\n" for node, label in differing]
        text = "".join(f"{epoch} {sign} {a} {b}\n" for a, b in edges) + f"{epoch + 1}\n"
        self._labels, self._epoch = labels, epoch + 1
        started = time.perf_counter()
        self._input.write(text)
        self._input.flush()
        rows = [self._output.readline() for _ in expected]
        seconds = time.perf_counter() - started
        if sorted(rows) != sorted(expected):
            sys.exit(f"the rows of epoch {epoch} differ from NetworkX's")
        return seconds

    def finish(self) -> None:
        self._input.close()
        if self._output.read():
            sys.exit("there are rows after the last that was expected")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=100_000, help="at random, between half as many nodes")
    parser.add_argument("--changes", type=int, default=20, help="fringe edges, each removed and then added again")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--instances", type=int, default=1, help="of each step")
    options = parser.parse_args()
    edges = list(nx.gnm_random_graph(options.edges // 2, options.edges, seed=1).edges)
    command = iceflow_run("components", workers=options.workers, changes="-", instances=options.instances)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            app = ComponentsRun(process)
            for sign in "+-":  # until it has started
                app.seconds_for(sign, [(0, 1)])
            afresh = app.seconds_for("+", edges)
            fringe = [edge for edge in edges if min(app.graph.degree[node] for node in edge) == 1]
            updates: dict[str, list[float]] = {"-": [], "+": []}
            for edge in Random(1).sample(fringe, options.changes):
                for sign, times in updates.items():
                    times.append(app.seconds_for(sign, [edge]))
            app.finish()
            if process.wait():
                sys.exit(f"exit code {process.returncode}")
        finally:
            process.terminate()
    rows = [[f"All {options.edges:,} edges afresh", f"{afresh:.2f} s", "", ""]]
    for label, times in (("One fringe edge removed", updates["-"]), ("One fringe edge added", updates["+"])):
        median = statistics.median(times)
        rows.append([label, f"{median * 1000:.1f} ms", f"{max(times) * 1000:.1f} ms", f"{afresh / median:,.0f}x"])
    print_table([["Epoch", "Median", "Slowest", "Median, against afresh"], *rows])


if __name__ == "__main__":
    main()
