"""Compares Nexmark's queries with Bytewax, PyFlink and a plain loop. All read the same events, and must agree.

Bytewax has two programs for each query: one of its own operators, and one that is written by hand for whole batches.
Each is tried once in several setups, and its fastest setup then runs in turns with the others.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

from iceflow.apps.nexmark.summarised import SUMMARISED

from benchmarks.harness import (
    HERE,
    ISOLATED,
    WORK,
    Command,
    add_peer_option,
    free_ports,
    iceflow_run,
    measure,
    print_table,
)

OUTPUT = WORK / "nexmark.jsonl"
QUERIES, FLINK_QUERIES = [f"q{number}" for number in range(9)], ("q3", "q5", "q8")
UNSUMMARISED = "IceFlow, record by record"
STYLES = {"operators": "Bytewax, its operators", "by-hand": "Bytewax, by hand"}

Way: TypeAlias = Callable[[], list[Command]]  # gives the commands that run together


class Setup(NamedTuple):
    workers: str
    batch: int


EVERY_SETUP = [Setup(*setup) for setup in product(("1 worker", "2 threads", "2 processes"), (1000, 5000, 20000))]
LIKELY_SETUPS = [Setup("1 worker", 5000), Setup("2 processes", 20000)]


class Trial:
    """Times the ways to run one query, and checks that all write the same lines."""

    def __init__(self, query: str, options: argparse.Namespace) -> None:
        self.query, self.options = query, options
        self._arguments = [query, str(options.events), str(options.seed), str(OUTPUT)]
        self._digest: int | None = None

    def seconds(self, way: Way) -> float:
        OUTPUT.unlink(missing_ok=True)
        seconds = measure(*(commands := way())).seconds
        with OUTPUT.open("rb") as lines:
            digest = sum(map(hash, lines))  # the same for any order
        if self._digest not in (None, digest):
            sys.exit(f"the output of {commands[0]} differs from that of the first run of {self.query}")
        self._digest = digest
        return seconds

    def iceflow(self, *, summarise: bool = True) -> list[Command]:
        events, seed = self.options.events, self.options.seed
        return [iceflow_run("nexmark", query=self.query, events=events, seed=seed, output=OUTPUT, summarise=summarise)]

    def loop(self) -> list[Command]:
        return [[sys.executable, HERE / "peers/nexmark_loop.py", *self._arguments]]

    def bytewax(self, style: str, setup: Setup) -> list[Command]:
        peer = [self.options.peer_python, HERE / "peers/nexmark_bytewax.py", *self._arguments, style, str(setup.batch)]
        if setup.workers == "2 processes":
            ports = free_ports(2)
            return [[*peer, "1", str(process), *ports] for process in range(2)]
        return [[*peer, "2" if setup.workers == "2 threads" else "1"]]

    def flink(self) -> list[Command]:
        return [[*ISOLATED, self.options.flink_python, HERE / "peers/nexmark_flink.py", *self._arguments]]


def table_row(query: str, options: argparse.Namespace) -> dict[str, str]:
    trial = Trial(query, options)
    ways: dict[str, Way] = {"Plain loop": trial.loop, "IceFlow": trial.iceflow}
    if query in SUMMARISED:
        ways[UNSUMMARISED] = partial(trial.iceflow, summarise=False)
    times = {name: [trial.seconds(way)] for name, way in ways.items()}
    for style, name in {} if options.no_bytewax else STYLES.items():
        setups = EVERY_SETUP if options.every_setup else LIKELY_SETUPS
        tried = {setup: trial.seconds(partial(trial.bytewax, style, setup)) for setup in setups}
        best = min(tried, key=tried.__getitem__)
        ways[name], times[name] = partial(trial.bytewax, style, best), [tried[best]]
        for (workers, batch), seconds in tried.items():
            print(f"{query}: {name}, {workers}, batches of {batch}: {seconds:.2f} s", file=sys.stderr)
    for _, name in product(range(options.runs - 1), ways):
        times[name].append(trial.seconds(ways[name]))
    median = {name: statistics.median(runs) for name, runs in times.items()}
    row = {f"{options.events:,} events": query, "Plain loop": "", "IceFlow": "", UNSUMMARISED: ""}
    row |= {name: f"{seconds:.2f} s" for name, seconds in median.items()}
    if not options.no_bytewax:
        peers = [median[name] for name in STYLES.values()]
        row["Speed against its operators"] = f"{peers[0] / median['IceFlow']:.1f}x"
        row["Speed against its best"] = f"{min(peers) / median['IceFlow']:.1f}x"
    if options.flink_python:
        row["PyFlink"] = f"{trial.seconds(trial.flink):.1f} s" if query in FLINK_QUERIES else ""
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--query", nargs="+", choices=QUERIES, default=QUERIES)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3)
    add_peer_option(parser)
    parser.add_argument("--no-bytewax", action="store_true")
    parser.add_argument("--every-setup", action="store_true", help="also try threads and other sizes of batches")
    parser.add_argument("--flink-python", metavar="PYTHON", help="a Python that has PyFlink, which then runs once")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    rows = [table_row(query, options) for query in options.query]
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])
    alone = Trial("generator", options)
    seconds = statistics.median(alone.seconds(alone.loop) for _ in range(options.runs))
    print(f"\nThe generator alone takes {seconds:.2f} s in one process.")


if __name__ == "__main__":
    main()
