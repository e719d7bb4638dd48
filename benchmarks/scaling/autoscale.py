"""Automatic scaling of an actor that waits on I/O, when its load rises fourfold and later falls again."""

import argparse
import asyncio
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from benchmarks.harness import print_table
from benchmarks.scaling.plots import add_plot_option, plotted
from benchmarks.scaling.scheduled_run import OutputRow, checked_output, scheduled, watch

KEYS = 1000
STEP = 4
BEFORE, DURING, AFTER = 10, 45, 35  # seconds
CAUGHT_UP_SECONDS = 1.0  # the flow has caught up once no record takes longer than this


async def run(rate: int, wait: float, most: int) -> tuple[list[tuple[float, int]], Sequence[OutputRow]]:
    schedule = f"{rate}x{BEFORE},{STEP * rate}x{DURING},{rate}x{AFTER}"
    async with scheduled(2, schedule=schedule, keys=KEYS, wait=wait, most=most) as console:
        reports = await watch(console, BEFORE + DURING + AFTER + 1, every=0.25)
    counts = [(at, len(report["actors"]["read"]["instances"][0]["outputs"])) for at, report in reports]
    return counts, checked_output(KEYS, records=rate * (BEFORE + STEP * DURING + AFTER))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=120, help="records a second, before the step")
    parser.add_argument("--wait", type=float, default=0.005, help="seconds for each record")
    parser.add_argument("--most", type=int, default=16, help="instances")
    add_plot_option(parser, "autoscale")
    options = parser.parse_args()
    counts, rows = asyncio.run(run(options.rate, options.wait, options.most))
    start, end = rows[0].due, BEFORE + DURING + AFTER
    counts = [(at - start, count) for at, count in counts]
    changes = [next(group) for _, group in groupby(counts, lambda sample: sample[1])]
    written = Counter(int(row.arrived - start) for row in rows)
    level = next((second + 1 for second in range(BEFORE, end) if written[second] >= STEP * options.rate), None)
    if level is None:
        sys.exit("throughput never reached the load")
    late = max((row.arrived - start for row in rows if row.delay > CAUGHT_UP_SECONDS), default=BEFORE)
    print_table(
        [
            ["After the step", ""],
            ["Throughput has reached the load", f"{level - BEFORE} s"],
            [f"The backlog is gone: no record takes over {CAUGHT_UP_SECONDS:g} s", f"{late - BEFORE:.1f} s"],
            ["Longest delay of a record", f"{max(row.delay for row in rows):.1f} s"],
            [
                f"Instances; the load falls again at {DURING} s",
                ", ".join([str(changes[0][1]), *(f"{count} at {at - BEFORE:.0f} s" for at, count in changes[1:])]),
            ],
        ]
    )
    offered, longest = Counter(int(row.due - start) for row in rows), dict[int, float]()
    for row in rows:
        longest[int(row.arrived - start)] = max(longest.get(int(row.arrived - start), 0), row.delay)
    with plotted(options.plot, f"A {STEP}x step in load", "records/s", "instances", "longest delay, s") as panels:
        panels[0].stairs([offered[second] for second in range(end)], baseline=None, color="0.4", label="load")
        panels[0].stairs([written[second] for second in range(end)], baseline=None, color="C0", label="throughput")
        panels[1].step(*zip(*counts, strict=True), where="post", color="C2")
        panels[1].yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        panels[2].stairs([longest.get(second, 0) for second in range(end)], baseline=None, color="C1")


if __name__ == "__main__":
    main()
