"""Compares a shuffle of small records between two processes, with nothing to combine, with the same on Bytewax."""

import argparse
import contextlib
import socket
import statistics
import sys

from benchmarks.harness import HERE, WORK, Command, add_peer_option, iceflow_run, measure, print_table

OUTPUT = WORK / "shuffled"


def bytewax(records: int, python: str) -> list[Command]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        ports = [str(listener.getsockname()[1]) for listener in listeners]
    return [[python, HERE / "peers/shuffle_bytewax.py", str(records), OUTPUT, str(n), *ports] for n in range(2)]


def checked(records: int, *commands: Command) -> float:
    OUTPUT.unlink(missing_ok=True)
    seconds = measure(*commands).seconds
    rows = [[int(field) for field in line.split()] for line in OUTPUT.read_text().splitlines()]
    if len(rows) != 2 or [sum(column) for column in zip(*rows, strict=True)] != [records, sum(range(records))]:
        sys.exit(f"the two sides of {commands[0]} did not get every record once: {rows}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=5_000_000)
    parser.add_argument("--runs", type=int, default=3)
    add_peer_option(parser)
    options = parser.parse_args()
    records, times = options.records, dict[str, list[float]](IceFlow=[], Bytewax=[])
    for _ in range(options.runs):
        times["IceFlow"].append(
            checked(records, iceflow_run(HERE / "flows/throughput/shuffle.py", records=records, output=OUTPUT))
        )
        times["Bytewax"].append(checked(records, *bytewax(records, options.peer_python)))
    medians = {name: statistics.median(found) for name, found in times.items()}
    rows = [
        [name, f"{s:.2f} s", f"{records / s:,.0f}", f"{medians['Bytewax'] / s:.1f}x"] for name, s in medians.items()
    ]
    print_table([[f"{records:,} pairs", "Time", "Records a second", "Speed against Bytewax"], *rows])


if __name__ == "__main__":
    main()
