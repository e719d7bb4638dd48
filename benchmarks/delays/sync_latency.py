"""How long a PSync update takes from `publish` in one process to `on_update` in another.

Both use one forwarder, and every reply is signed and verified with ECDSA. An update that is coalesced with a later
one counts as arriving with that one.
"""

import argparse
import asyncio
import contextlib
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

from benchmarks.harness import own_forwarder
from iceflow.net.clock import LoopClock
from iceflow.net.packets.name import Name, generic, version
from iceflow.net.security.keys import init_keys, issue_keys, load_keys
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.connections import SocketFace
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar
from iceflow.sync import FullSync

APP = generic("sync-latency")
STREAM, READY = APP + generic("stream"), APP + generic("ready")
PATIENCE = 30.0


def join(uri: str, keys: Path, group: Name, on_update: Callable[[Name, int], None]) -> tuple[Endpoint, FullSync]:
    endpoint = Endpoint(SocketFace(uri), LoopClock(), Random())
    sync = FullSync(endpoint, KeyedTrust(load_keys(keys), endpoint), group, on_update)
    registrar = Registrar(endpoint)
    registrar.register(APP + generic("node") + generic(keys.name))
    registrar.multicast(group, lambda: registrar.register(group, sync.refresh))
    return endpoint, sync


async def listen(uri: str, keys: Path, group: Name, last: int) -> list[float]:
    """Return when each number from 1 to `last` became known. Number 1 only serves to fetch the certificate."""
    arrivals: list[float] = []
    done = asyncio.Event()

    def on_update(prefix: Name, seq: int) -> None:
        arrivals.extend([time.monotonic()] * (seq - len(arrivals)))
        sync.publish(READY, 1)
        if seq == last:
            done.set()

    endpoint, sync = join(uri, keys, group, on_update)
    await done.wait()
    endpoint.close()
    return arrivals


def listener(uri: str, keys: Path, group: Name, last: int, results: Connection) -> None:
    results.send(asyncio.run(listen(uri, keys, group, last)))


async def measure(uri: str, directory: Path, rate: float, updates: int) -> list[float]:
    """Return the latencies in seconds, ascending. All processes of a host share the monotonic clock."""
    group = APP + generic("sync") + generic("latency") + version(time.time_ns())
    results, sender = multiprocessing.Pipe(duplex=False)
    arguments = (uri, directory / "listener", group, updates + 1, sender)
    process = multiprocessing.get_context("spawn").Process(target=listener, args=arguments, daemon=True)
    process.start()
    ready = asyncio.Event()
    endpoint, sync = join(uri, directory / "publisher", group, lambda prefix, seq: ready.set())
    sync.publish(STREAM, 1)
    await asyncio.wait_for(ready.wait(), PATIENCE)
    sent, start = [], time.monotonic()
    for n in range(1, updates + 1):
        await asyncio.sleep(start + n / rate - time.monotonic())
        sent.append(time.monotonic())
        sync.publish(STREAM, n + 1)
    if not await asyncio.to_thread(results.poll, PATIENCE):
        raise SystemExit("the listener never learned of the last update")
    arrivals: list[float] = results.recv()
    endpoint.close()
    process.join()
    return sorted(arrived - left for left, arrived in zip(sent, arrivals[1:], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forwarder", metavar="URI", help="use this one instead of starting the embedded forwarder")
    parser.add_argument("--seconds", type=int, default=20, help="how long to publish at each rate (default: 20)")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        init_keys(directory / "anchor", APP)
        for node in ("publisher", "listener"):
            issue_keys(directory / "anchor", node, directory / node)
        uri = options.forwarder or f"unix://{stack.enter_context(own_forwarder())}"
        for rate in (1, 100):
            times = asyncio.run(measure(uri, directory, rate, rate * options.seconds))
            median, p99 = statistics.median(times), times[math.ceil(0.99 * len(times)) - 1]
            print(f"{rate:3} updates a second: median {median * 1e3:.2f} ms, p99 {p99 * 1e3:.2f} ms (of {len(times)})")


if __name__ == "__main__":
    main()
