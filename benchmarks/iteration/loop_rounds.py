"""What a round of a loop costs: its time, the bytes of its progress protocol, and memory over many rounds."""

import argparse
import json
import time

from benchmarks.harness import HERE, WORK, iceflow_run, measure, print_table, resident_mb, running

FLOW, OUTPUT, REPORT = HERE / "flows/rounds.py", WORK / "seconds", WORK / "report.json"


def one_loop(rounds: int, instances: int, exchange: bool) -> list[str]:
    flags = {"rounds": rounds, "instances": instances, "exchange": str(exchange).lower(), "output": OUTPUT}
    measure(iceflow_run(FLOW, "--report", REPORT, **flags, workers=instances))
    members = json.loads(REPORT.read_text())["actors"]["rounds"]["instances"]
    fetched = sum(member["bytes_fetched"] for member in members) / rounds
    return [
        f"{instances}, {'one record from each to all' if exchange else 'empty'}",
        f"{float(OUTPUT.read_text()) / rounds * 1000:.2f} ms",
        f"{fetched / instances:,.0f}",
        f"{fetched:,.0f}",
    ]


def memory_over(rounds: int) -> None:
    samples = []
    with running(iceflow_run(FLOW, rounds=rounds, instances=2, exchange="false", output=OUTPUT)) as process:
        while process.poll() is None:
            if len(sizes := resident_mb(process.pid)) == 3:
                samples.append(sizes)
            time.sleep(0.5)
    picks = {f"{tenth * 10}%": samples[(len(samples) - 2) * tenth // 10] for tenth in (1, 3, 5, 7, 10)}
    rows = [[when, *(f"{size:.0f} MB" for size in sizes)] for when, sizes in picks.items()]
    print_table([[f"Of {rounds:,} rounds", "Forwarder", "Node 1", "Node 2"], *rows])
    print(f"{float(OUTPUT.read_text()) / rounds * 1000:.2f} ms a round")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--instances", type=int, nargs="*", default=[2, 4, 8], help="each in a process of its own")
    parser.add_argument("--long", type=int, default=100_000, help="the rounds of the memory run; 0 leaves it out")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    cases = [(n, False) for n in options.instances] + [(n, True) for n in options.instances[:1]]
    rows = [one_loop(options.rounds, instances, exchange) for instances, exchange in cases]
    print_table([["Instances", "Time a round", "Bytes fetched a round, by each", "By all"], *rows])
    if options.long:
        print()
        memory_over(options.long)


if __name__ == "__main__":
    main()
