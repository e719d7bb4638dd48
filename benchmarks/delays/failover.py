"""How soon output resumes after the loss of a daemon that holds a million keys of state, and of its state directory.

Three daemons keep two copies of each instance. The time runs from the kill until the file holds a result of a record
that was made after it. Each loss is that of a new run.
"""

import argparse
import asyncio
import contextlib
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.delays.recovery import OUTPUT, STATE, await_output_after, check_output
from benchmarks.harness import HERE, clear, compile_checkout, own_forwarder, print_table, running
from iceflow.cluster.console import connect
from iceflow.net.packets.name import from_uri
from iceflow.net.security.keys import Anchor

APP = "/running-totals"
# What each node hosts. The node of the source is the coordinator.
LAYOUTS = {
    "The state": {"lost": "totals", "b": "updates", "c": "write"},
    "The state, the source, the sink and the coordinator": {"lost": "updates,totals,write", "b": "", "c": ""},
}
_PATIENCE_SECONDS = 120


def node(name: str, actors: str, forwarder: str, keys: int, failover: float) -> list[str | Path]:
    command: list[str | Path] = [sys.executable, "-m", "iceflow", "node", HERE / "flows/running_totals.py"]
    command += ["--app", APP, "--name", name, "--state", STATE / name, "--keys", STATE / f"keys-{name}"]
    command += ["--forwarder", forwarder, "--replicas=2", f"--failover={failover}"]
    command += [f"--actors={actors}" if actors else "--spare"]
    return [*command, f"--param=keys={keys}", "--param=rate=1000", f"--param=output={OUTPUT}"]


async def await_copies(forwarder: str, nodes: set[str]) -> dict[str, Any]:
    """Return the first report in which these nodes alone vote, and hold two copies of every instance."""
    deadline = time.time() + _PATIENCE_SECONDS
    while time.time() < deadline:
        async with connect(APP, STATE / "keys-viewer", False, forwarder) as console:
            report = await console.report()
        rows = [row for actor in report["actors"].values() for row in actor["instances"]]
        copies = [{row["node"], *(backup["node"] for backup in row["backups"] if backup["current"])} for row in rows]
        if set(report["voters"]) == nodes and all(len(holders & nodes) == 2 for holders in copies):
            return report
        await asyncio.sleep(0.1)
    sys.exit("the copies were not made")


def lose(layout: dict[str, str], keys: int, failover: float) -> tuple[float, float]:
    """Return the seconds from the loss until output resumes, and until two copies are then seen again."""
    clear(STATE, OUTPUT)
    STATE.mkdir()
    anchor = Anchor.create(from_uri(APP))
    for name in (*layout, "viewer"):
        anchor.issue(name).save(STATE / f"keys-{name}")
    with contextlib.ExitStack() as stack:
        forwarder = f"unix://{stack.enter_context(own_forwarder())}"
        commands = {name: node(name, actors, forwarder, keys, failover) for name, actors in layout.items()}
        nodes = {name: stack.enter_context(running(c, stderr=subprocess.DEVNULL)) for name, c in commands.items()}
        await_output_after(time.time())
        if asyncio.run(await_copies(forwarder, set(layout)))["takeovers"]:
            sys.exit("a node was taken over before it was lost; the machine is too busy for this --failover")
        await_output_after(time.time())
        nodes["lost"].kill()
        lost_at = time.time()
        shutil.rmtree(STATE / "lost")
        resumed = await_output_after(lost_at)
        asyncio.run(await_copies(forwarder, set(layout) - {"lost"}))
        copied = time.time() - lost_at
    check_output(keys)
    return resumed, copied


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--failover", type=float, default=3, help="in seconds")
    parser.add_argument("--losses", type=int, default=5, help="of each kind")
    options = parser.parse_args()
    compile_checkout()
    table = [["Lost with the node", "Output resumes after", "Two copies again within"]]
    for name, layout in LAYOUTS.items():
        times = [lose(layout, options.keys, options.failover) for _ in range(options.losses)]
        columns = zip(*times, strict=True)
        table.append([name, *(f"{statistics.median(seconds):.2f} s ({max(seconds):.2f})" for seconds in columns)])
    print(f"{options.keys:,} keys and --failover {options.failover:g}: the median, and in brackets the worst:")
    print_table(table)


if __name__ == "__main__":
    main()
