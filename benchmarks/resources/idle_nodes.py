"""Measures the CPU time that idle daemons use.

It starts keyed nodes of one endless flow on a private forwarder, each with one instance, and gives them no input.
Epochs still close every second. It prints each process's share of a core, and exits with 1 if a node's is 5% or more.
Linux only.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from iceflow.net.packets.name import from_uri
from iceflow.net.security.keys import Anchor

LIMIT = 0.05
ICEFLOW = [sys.executable, "-m", "iceflow"]
CONFIG = """
app: idle
actors:
  read:  {run: "silence.py:Silence"}
  split: {run: "iceflow.apps.word_count:LinesToWords", from: read, instances: %d}
  count: {run: "iceflow.apps.word_count:Count", from: {actor: split, link: keyed_partition}, instances: %d}
  write: {run: "iceflow.io:Lines", from: count, with: {path: output}}
"""
SOURCE = """
import iceflow as ice

class Silence(ice.io.Source):
    endless = True

    def read(self):
        return []
"""


@contextlib.contextmanager
def running(directory: Path, label: str, *arguments: str) -> Iterator[int]:
    with (directory / f"{label}.log").open("w") as log:
        process = subprocess.Popen([*ICEFLOW, *arguments], cwd=directory, stdin=subprocess.DEVNULL, stderr=log)
    try:
        yield process.pid
    finally:
        process.kill()
        process.wait()


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def await_all(directory: Path, access: list[str], nodes: int) -> None:
    """Wait until every node answers, and every instance has a node."""
    deadline, logs = time.monotonic() + 120, [log for log in directory.glob("*.log") if log.stem != "forwarder"]
    while time.monotonic() < deadline and not any("iceflow: " in log.read_text() for log in logs):
        status = subprocess.run([*ICEFLOW, "status", "idle", "--json", *access], cwd=directory, capture_output=True)
        report = json.loads(status.stdout or '{"nodes": {}, "actors": {}}')
        placed = all(instance["node"] for actor in report["actors"].values() for instance in actor["instances"])
        if placed and sum(node["alive"] for node in report["nodes"].values()) == nodes:
            return
    raise SystemExit("\n".join(["the nodes did not come up:", *(log.read_text() for log in logs)]))


def measure(directory: Path, nodes: int, seconds: float) -> dict[str, float]:
    splitters, counters = (nodes - 1) // 2, (nodes - 2) // 2
    (directory / "idle.yaml").write_text(CONFIG % (splitters, counters))
    (directory / "silence.py").write_text(SOURCE)
    instances = ["read", *(f"split/{n + 1}" for n in range(splitters)), *(f"count/{n + 1}" for n in range(counters))]
    anchor, uri = Anchor.create(from_uri("/idle")), f"unix://{directory}/nfd.sock"
    with contextlib.ExitStack() as stack:
        pids = {"forwarder": stack.enter_context(running(directory, "forwarder", "forwarder", "--listen", uri))}
        for instance in [*instances, "write"]:
            name = instance.replace("/", "-")
            anchor.issue(name).save(directory / f"{name}.keys")
            access = ["--keys", f"{name}.keys", "--forwarder", uri]
            node = ["node", "idle.yaml", "--name", name, "--state", f"{name}.state", "--actors", instance, *access]
            pids[name] = stack.enter_context(running(directory, name, *node))
        await_all(directory, access, nodes)
        time.sleep(3)
        started, before = time.monotonic(), {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(seconds)
        shares = {name: (cpu_seconds(pid) - before[name]) / (time.monotonic() - started) for name, pid in pids.items()}
        await_all(directory, access, nodes)  # a node that had died would seem to use no CPU
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=16, choices=range(4, 65), metavar="4..64")
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="idle-") as directory:
        shares = measure(Path(directory), options.nodes, options.seconds)
    for name, share in shares.items():
        print(f"{name:<10} {share:6.1%}")
    most = max(share for name, share in shares.items() if name != "forwarder")
    print(f"the busiest node uses {most:.1%} of a core; the limit is {LIMIT:.0%}")
    sys.exit(most >= LIMIT)


if __name__ == "__main__":
    main()
