"""How long the shortest commands take, from start to end."""

import argparse
import statistics
import subprocess
import sys
from collections import Counter

from benchmarks.harness import HERE, WORK, Command, iceflow_run, measure, print_table

TEXT, OUTPUT = HERE.parent / "apps/demo.txt", WORK / "tiny"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    runs = parser.parse_args().runs
    commands: dict[str, Command] = {
        "`python -c pass`": [sys.executable, "-c", "pass"],
        "`iceflow --help`": [sys.executable, "-m", "iceflow", "--help"],
        "A tiny word count on 2 workers": iceflow_run("word-count", input=TEXT, output=OUTPUT),
    }
    rows = [["Command", "Median", "Slowest"]]
    for name, command in commands.items():
        times = [measure(command, stdout=subprocess.DEVNULL).seconds for _ in range(runs)]
        rows.append([name, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s"])
    counts = {word: int(count) for word, count in map(str.split, OUTPUT.read_text().splitlines())}
    if counts != Counter(TEXT.read_text().split()):
        sys.exit("the word count is wrong")
    print_table(rows)


if __name__ == "__main__":
    main()
