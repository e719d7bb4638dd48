"""Compares a windowed aggregate over CSV rows with Bytewax. They run in turns, and all outputs must agree."""

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import HERE, WORK, add_peer_option, clear, iceflow_run, print_table, race
from benchmarks.inputs.readings import LATENESS, WINDOW, readings

OUTPUT, STATE = WORK / "windows", WORK / "windows-state"


def contenders(table: Path, peer_python: str) -> dict[str, list[str | Path]]:
    def iceflow(target: str | Path, *options: str | Path) -> list[str | Path]:
        return iceflow_run(target, *options, workers=2, input=table, output=OUTPUT, window=WINDOW, lateness=LATENESS)

    flow = HERE / "flows/throughput/windows.py"
    bytewax: list[str | Path] = [
        peer_python,
        HERE / "peers/windows_bytewax.py",
        table,
        OUTPUT,
        str(WINDOW),
        str(LATENESS),
    ]
    return {
        "IceFlow": iceflow(flow),
        "IceFlow with `--state`": iceflow(flow, "--state", STATE),
        "IceFlow `sensor-stats`": iceflow("sensor-stats"),
        "Bytewax": [*bytewax, "1", "plain"],
        "Bytewax, 2 workers": [*bytewax, "2", "plain"],
        "IceFlow, merged per batch by hand": iceflow(flow, "-p", "by_hand=true"),
        "Bytewax, merged per batch by hand": [*bytewax, "1", "combined"],
    }


def windows(rows: int, contender: str) -> list[str]:
    found = sorted(OUTPUT.read_text().splitlines())
    if sum(int(line.split("\t")[3]) for line in found) != rows:
        sys.exit(f"the windows of {contender} do not hold every row once")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    add_peer_option(parser)
    parser.add_argument("--no-bytewax", action="store_true")
    options = parser.parse_args()
    commands = contenders(readings(options.rows), options.peer_python)
    chosen = {name: command for name, command in commands.items() if not (options.no_bytewax and "Bytewax" in name)}
    results = race(chosen, options.runs, lambda: clear(STATE, OUTPUT), partial(windows, options.rows))
    peer = min((results[name].seconds for name in ("Bytewax", "Bytewax, 2 workers") if name in results), default=None)
    rows = [
        [contender, f"{seconds:.2f} s", f"{peer / seconds:.1f}x" if peer else "", f"{peak_mb:.0f} MB"]
        for contender, (seconds, peak_mb, _) in results.items()
    ]
    print_table([[f"{options.rows:,} rows", "Time", "Speed against Bytewax", "Largest process"], *rows])


if __name__ == "__main__":
    main()
