"""Compares word count with other engines and a plain loop. They run in turns, and all outputs must agree."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.harness import HERE, WORK, add_peer_option, clear, iceflow_run, print_table, race
from benchmarks.inputs.corpora import corpus

OUTPUT, STATE = WORK / "counts", WORK / "state"
PEERS = ("Bytewax", "Pathway", "PySpark")


def contenders(text: Path, peer_python: str) -> dict[str, list[str | Path]]:
    bytewax: list[str | Path] = [peer_python, HERE / "peers/wordcount_bytewax.py", text, OUTPUT]
    return {
        "Plain loop, no engine": [sys.executable, HERE / "peers/wordcount_loop.py", text, OUTPUT],
        "IceFlow `word-count`": iceflow_run("word-count", input=text, output=OUTPUT),
        "IceFlow `word-count --state`": iceflow_run("word-count", "--state", STATE, input=text, output=OUTPUT),
        "IceFlow, word by word": iceflow_run(HERE / "flows/throughput/word_by_word.py", input=text, output=OUTPUT),
        "Bytewax, counted per batch": [*bytewax, "1", "combined"],
        "Bytewax, counted per batch, 2 workers": [*bytewax, "2", "combined"],
        "Bytewax, word by word": [*bytewax, "1", "plain"],
        "Pathway, 2 threads": [
            "env",
            "PATHWAY_THREADS=2",
            peer_python,
            HERE / "peers/wordcount_pathway.py",
            text,
            OUTPUT,
        ],
        "PySpark, 2 cores": [peer_python, HERE / "peers/wordcount_spark.py", text, OUTPUT],
    }


def fingerprint(contender: str) -> tuple[int, int]:
    """Return a hash of the output's rows that ignores their order, without keeping them in memory."""
    rows, total, is_json = 0, 0, "`word-count" not in contender
    with OUTPUT.open(encoding="utf-8", newline="\n") as file:
        for line in file:
            row = json.loads(line) if is_json else line.split("\t")
            word, count = (row["w"], row["n"]) if isinstance(row, dict) else row
            rows, total = rows + 1, total + hash((word, int(count)))
    return rows, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", default=["kjv10", "gcide"], help="gcide, or kjvN for N copies")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    add_peer_option(parser)
    options = parser.parse_args()
    for name in options.corpora:
        commands = contenders(corpus(name), options.peer_python)
        absent = tuple(set(PEERS) - set(options.peers))
        chosen = {contender: command for contender, command in commands.items() if not contender.startswith(absent)}
        results = race(chosen, options.runs, lambda: clear(STATE, OUTPUT), fingerprint)
        best = min(
            (result.seconds for contender, result in results.items() if contender.startswith(PEERS)), default=None
        )
        rows = [
            [contender, f"{seconds:.2f} s", f"{best / seconds:.1f}x" if best else "", f"{peak_mb:.0f} MB"]
            for contender, (seconds, peak_mb, _) in results.items()
        ]
        print_table([[name, "Time", "Speed against the best peer", "Largest process"], *rows])
        print()


if __name__ == "__main__":
    main()
