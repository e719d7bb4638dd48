"""Measures how long keys pause while their actor goes from 1 to 4 to 2 instances, under a steady load.

A pause is the longest time from source to sink of any record that was under way between the request and a second after
the rescale ended. It is given for the keys that move and for those that stay. The actor takes epochs in order, and no
epoch closes during a rescale. So it is measured both within one long epoch and with an epoch each second.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import print_table
from benchmarks.scaling.plots import add_plot_option, plotted
from benchmarks.scaling.scheduled_run import OutputRow, checked_output, scheduled
from iceflow.codec.keys.groups import group_owners, key_group

COUNTS = (1, 4, 2)
STEADY_SECONDS = 2.3  # not a whole number of epochs
EPOCHS = {"one": 3600, "1 s": 1}
_BIN_SECONDS = 0.05


class Rescale(NamedTuple):
    """One change of the number of instances, and when it happened."""

    old: int
    new: int
    began: float
    ended: float

    def moves(self, key: int) -> bool:
        group = key_group(f"key-{key}")
        return group_owners(self.old)[group] != group_owners(self.new)[group]


async def run(keys: int, rate: int, workers: int, epoch: float) -> tuple[list[Rescale], Sequence[OutputRow]]:
    changes = []
    async with scheduled(workers, schedule=f"0x2,{rate}x600", keys=keys, filled=keys, epoch=epoch) as console:
        for old, new in pairwise(COUNTS):
            await asyncio.sleep(STEADY_SECONDS)
            began = time.time()
            await console.scale("work", new)
            changes.append(Rescale(old, new, began, time.time()))
        await asyncio.sleep(STEADY_SECONDS)
    records = int(rate * (changes[-1].ended + 1 - changes[0].began + STEADY_SECONDS))
    return changes, checked_output(keys, keys, records=records)


def pause(change: Rescale, rows: Sequence[OutputRow], keys: int, *, moved: bool) -> float:
    during = (row for row in rows if row.arrived >= change.began and row.due <= change.ended + 1)
    return max(row.delay for row in during if change.moves(row.number % keys) == moved)


def before(change: Rescale, rows: Sequence[OutputRow]) -> float:
    """Return the longest delay of any record in the second before the rescale."""
    return max(row.delay for row in rows if change.began - 1 < row.arrived < change.began)


def spread(seconds: list[float]) -> str:
    return f"{1000 * statistics.median(seconds):.0f} ms ({1000 * max(seconds):.0f})"


def plot(path: Path, changes: list[Rescale], rows: Sequence[OutputRow], keys: int) -> None:
    longest: dict[bool, dict[int, float]] = {True: {}, False: {}}
    for row in rows:
        nearest = min(changes, key=lambda change: abs(change.began - row.due))
        bins, at = longest[nearest.moves(row.number % keys)], int((row.due - rows[0].due) / _BIN_SECONDS)
        bins[at] = max(bins.get(at, 0), row.delay)
    with plotted(path, f"Rescaling {keys:,} keys", "longest delay, ms") as (panel,):
        for moved, label in ((True, "keys that move"), (False, "keys that stay")):
            points = sorted(longest[moved].items())
            panel.plot([at * _BIN_SECONDS for at, _ in points], [1000 * delay for _, delay in points], label=label)
        for change in changes:
            began, ended = change.began - rows[0].due, change.ended - rows[0].due
            panel.axvspan(began, ended, color="0.9")
            panel.text(ended, 0.9, f" {change.old} → {change.new}", transform=panel.get_xaxis_transform())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--rate", type=int, default=2000, help="records a second")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    add_plot_option(parser, "rescale")
    options = parser.parse_args()
    keys, measured = options.keys, dict[str, list[tuple[list[Rescale], Sequence[OutputRow]]]]()
    for _ in range(options.runs):
        for name, epoch in EPOCHS.items():
            measured.setdefault(name, []).append(asyncio.run(run(keys, options.rate, options.workers, epoch)))
    table = [["Epochs", "Change", "Keys that move", "Their pause", "The others' pause", "Whole change"]]
    for name, runs in measured.items():
        for number, first in enumerate(runs[0][0]):
            steady = [before(changes[number], rows) for changes, rows in runs]
            table.append([name, f"none, at {first.old}", "", "", spread(steady), ""])
            pauses = [[pause(changes[number], rows, keys, moved=m) for changes, rows in runs] for m in (True, False)]
            took = [changes[number].ended - changes[number].began for changes, _ in runs]
            moved = sum(map(first.moves, range(keys)))
            table.append([name, f"{first.old} → {first.new}", f"{moved:,}", *map(spread, [*pauses, took])])
    print(f"The median of {options.runs} runs, and in brackets the worst:")
    print_table(table)
    plot(options.plot, *measured["one"][-1], keys)


if __name__ == "__main__":
    main()
