"""Measures how much data is in flight between a source that could give any amount and a slow actor.

That is all that the source has sent and the actor has not acknowledged, in seconds of the actor's work.
"""

import argparse
import asyncio
import math
import statistics
from collections.abc import Sequence

from benchmarks.harness import print_table
from benchmarks.scaling.plots import add_plot_option, plotted
from benchmarks.scaling.scheduled_run import OutputRow, checked_output, scheduled, watch

KEYS = 1000


async def run(target: float, wait: float, seconds: float) -> tuple[list[tuple[float, int]], Sequence[OutputRow]]:
    async with scheduled(2, schedule="infx1", keys=KEYS, wait=wait, buffer_seconds=target, record_bytes=200) as console:
        reports = await watch(console, seconds, every=0.1)
    sources = ((at, report["actors"]["read"]["instances"][0]) for at, report in reports)
    return [(at, source["outputs"][0]["backlog_records"]) for at, source in sources], checked_output(KEYS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=float, nargs="+", default=[0.25, 1, math.inf], help="`buffer_seconds`")
    parser.add_argument("--wait", type=float, default=0.001, help="seconds for each record")
    parser.add_argument("--seconds", type=float, default=20)
    add_plot_option(parser, "debloat")
    options = parser.parse_args()
    table = [["`buffer_seconds`", "Records/s", "In flight, median", "At most", "Against the target", "Longest delay"]]
    with plotted(options.plot, "Data in flight under backpressure", "seconds of work") as (panel,):
        for target in options.targets:
            backlogs, rows = asyncio.run(run(target, options.wait, options.seconds))
            rate = sum(row.arrived > rows[0].arrived for row in rows) / (rows[-1].arrived - rows[0].arrived)
            flight = [records / rate for _, records in backlogs]
            times = [f"{seconds:.2f} s" for seconds in (statistics.median(flight), max(flight))]
            ratio = f"{max(flight) / target:.2f}x" if target < math.inf else ""
            table.append([f"{target:g}", f"{rate:.0f}", *times, ratio, f"{max(row.delay for row in rows):.2f} s"])
            (line,) = panel.plot([at - rows[0].due for at, _ in backlogs], flight, label=f"target {target:g}")
            if target < math.inf:
                panel.axhline(2 * target, color=line.get_color(), linestyle=":")
        panel.plot([], [], color="0.4", linestyle=":", label="twice the target")
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        print_table(table)


if __name__ == "__main__":
    main()
