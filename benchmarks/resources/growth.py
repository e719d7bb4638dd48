"""What ten times the input, the keys or the instances costs, in time and in memory, for sums by key on two workers."""

import argparse
import sys
from pathlib import Path

from benchmarks.harness import HERE, WORK, Measured, iceflow_run, measure, print_table

OUTPUT = WORK / "sums"
BASE = {"records": 4_000_000, "keys": 10_000, "instances": 2}
STEPS = {
    "records": (400_000, 4_000_000, 40_000_000),
    "keys": (10_000, 100_000, 1_000_000),
    "instances": (2, 20, 200),
}


def checked(records: int, keys: int, instances: int) -> Measured:
    measured = measure(
        iceflow_run(HERE / "flows/sums.py", records=records, keys=keys, instances=instances, output=OUTPUT)
    )
    seen, each = bytearray(keys), records // keys
    with OUTPUT.open() as file:
        for key, total in (map(int, line.split()) for line in file):
            seen[key] += 1 if total == each * key + keys * each * (each - 1) // 2 else 2
    if set(seen) != {1}:
        sys.exit(f"wrong sums for {records} records, {keys} keys and {instances} instances")
    return measured


def plot(path: Path, results: dict[str, list[Measured]]) -> None:
    from matplotlib.figure import Figure  # imported late, because a child's peak memory starts at this process's

    figure = Figure(figsize=(7.2, 4), dpi=90, layout="constrained")
    panels = figure.subplots(2, len(results), sharex="col", sharey="row")
    for column, (what, found) in enumerate(results.items()):
        for row, label in enumerate(("seconds", "largest process, MB")):
            panel = panels[row][column]
            panel.loglog(STEPS[what], [measured[row] for measured in found], marker="o")
            panel.loglog(STEPS[what], [found[0][row] * 10**n for n in range(len(found))], ":", color="0.5")
            panel.yaxis.set_major_formatter("{x:g}")
            panel.set(xlabel=what if row else None, ylabel=None if column else label)
            panel.grid(alpha=0.25)
    figure.legend(panel.lines, ["measured", "in proportion"], loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)
    print(f"The plot is in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=WORK / "growth.png", help="where to write the plot")
    path = parser.parse_args().plot
    results = {what: [checked(**BASE | {what: size}) for size in sizes] for what, sizes in STEPS.items()}
    rows = [
        [f"{what.capitalize()}: {STEPS[what][0]:,}", *(f"{m.seconds:.2f} s, {m.peak_mb:.0f} MB" for m in found)]
        for what, found in results.items()
    ]
    print_table([["From", "As is", "Ten times", "A hundred times"], *rows])
    plot(path, results)


if __name__ == "__main__":
    main()
