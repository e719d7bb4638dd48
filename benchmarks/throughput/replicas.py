"""What a second copy of each instance costs word count. The variants run in turns, and all outputs must agree."""

import argparse
from pathlib import Path

from benchmarks.harness import add_baseline_option, clear, iceflow_run, print_table, race
from benchmarks.inputs.corpora import corpus
from benchmarks.throughput.word_count import OUTPUT, STATE, fingerprint

_ONE_COPY = "One copy"


def variants(text: Path, is_durable: bool, baseline: str | None) -> dict[str, list[str | Path]]:
    state: list[str | Path] = ["--state", STATE] if is_durable else []
    commands = {
        _ONE_COPY: iceflow_run("word-count", *state, input=text, output=OUTPUT),
        "Two copies": iceflow_run("word-count", *state, "--replicas=2", input=text, output=OUTPUT),
    }
    if baseline:
        commands["Baseline"] = iceflow_run("word-count", *state, python=baseline, input=text, output=OUTPUT)
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", default=["kjv10", "gcide"], help="gcide, or kjvN for N copies")
    parser.add_argument("--runs", type=int, default=7)
    add_baseline_option(parser)
    options = parser.parse_args()
    table = [["Text", "Copies", "Time", "CPU time", "Speed against one copy"]]
    for name in options.corpora:
        for is_durable in (False, True):
            commands = variants(corpus(name), is_durable, options.baseline)
            results = race(commands, options.runs, lambda: clear(STATE, OUTPUT), lambda _: fingerprint("`word-count`"))
            text = f"`{name}`" + (" with `--state`" if is_durable else "")
            for variant, (seconds, _, cpu_seconds) in results.items():
                speed = results[_ONE_COPY].seconds / seconds
                table.append([text, variant, f"{seconds:.2f} s", f"{cpu_seconds:.2f} s", f"{speed:.0%}"])
    print_table(table)


if __name__ == "__main__":
    main()
