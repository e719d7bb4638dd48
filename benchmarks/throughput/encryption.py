"""What encryption costs between daemons. Encrypted and `--public` runs take turns, and every output is checked.

It also counts the bytes on a link between two forwarders, with one consumer behind it and with eight.
"""

import argparse
import contextlib
import os
import resource
import socket
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ndn.app_support.nfd_mgmt import FaceStatusMsg
from ndn.appv2 import NDNApp, pass_all
from ndn.transport.stream_face import UnixFace

from benchmarks.harness import HERE, WORK, compile_checkout, own_forwarder, print_table, running
from benchmarks.inputs.corpora import corpus
from benchmarks.throughput.large_records import read_goodput
from iceflow.net.packets.name import from_uri
from iceflow.net.security.keys import Anchor

MODES = {"public": ["--public"], "encrypted": []}
FAN_OUT = HERE / "flows/throughput/fan_out.py"
_PREFIX = "/encryption"


class Cost(NamedTuple):
    """What one run took."""

    seconds: float  # from when every daemon hosts its instances until the flow is done
    cpu_seconds: float  # of the daemons, with their start-up and without the forwarder


class Host(NamedTuple):
    """The actors that one daemon runs, and the socket of its forwarder."""

    actors: str
    forwarder: Path


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_daemons(target: str | Path, hosts: Sequence[Host], options: Sequence[str], **params: object) -> Cost:
    """Run a new application to its end, with a daemon for each of `hosts`."""
    app = f"{_PREFIX}/{uuid.uuid4().hex[:8]}"
    anchor, commands = Anchor.create(from_uri(app)), []
    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        for number, host in enumerate(hosts):
            name = f"node-{number}"
            anchor.issue(name).save(keys := Path(directory, f"keys-{name}"))
            command = [sys.executable, "-m", "iceflow", "node", str(target), "--name", name, "--app", app, *options]
            command += ["--keys", str(keys), "--state", f"{directory}/state-{name}", "--actors", host.actors]
            command += ["--forwarder", f"unix://{host.forwarder}", "--until-done"]
            commands.append(command + [f"--param={key}={value}" for key, value in params.items()])
        before = _cpu_seconds_of_children()
        return Cost(_time_flow(commands), _cpu_seconds_of_children() - before)


def _time_flow(commands: Sequence[Sequence[str]]) -> float:
    """Time the flow by the daemons' logs, because their fixed waits at start and exit would hide part of the cost."""
    reading, writing = os.pipe()
    with open(reading) as log, contextlib.ExitStack() as stack:
        for command in commands:
            stack.enter_context(running(command, stderr=writing))
        os.close(writing)
        lines, started = [], time.perf_counter()
        for line in log:
            lines.append(line)
            if ": hosting " in line:
                started = time.perf_counter()
            elif ": the flow is done" in line:
                return time.perf_counter() - started
            elif line.startswith("iceflow: "):
                break
    sys.exit("".join(["the flow did not finish:\n", *lines]))


def count_words(forwarder: Path, text: Path, expected: Mapping[str, int], options: Sequence[str]) -> Cost:
    output = WORK / "encryption-counts"
    output.unlink(missing_ok=True)
    placed = ("text-to-lines,lines-to-words/1,collect-results", "lines-to-words/2,word-count")
    cost = run_daemons("word-count", [Host(actors, forwarder) for actors in placed], options, input=text, output=output)
    with output.open(encoding="utf-8") as rows:
        if {word: int(count) for word, count in map(str.split, rows)} != expected:
            sys.exit("the counts are not those of the text")
    return cost


def send_large_records(near: Path, far: Path, records: int, consumers: int, options: Sequence[str]) -> Cost:
    """Send the records. The time is what all of them would take at the slowest consumer's goodput."""
    hosts = [Host("noise", near), *(Host(f"receiver-{n},write-{n}", far) for n in range(consumers))]
    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        output = f"{directory}/received"
        cost = run_daemons(FAN_OUT, hosts, options, records=records, consumers=consumers, output=output)
        goodput = min(read_goodput(Path(f"{output}-{n}"), records) for n in range(consumers))
    return Cost(records * 1e6 / goodput, cost.cpu_seconds)


def compare(title: str, goal: str, runs: int, run: Callable[[Sequence[str]], Cost]) -> list[list[str]]:
    """Return two rows of medians. The modes swap their order in each round, so that neither always runs second."""
    costs: dict[str, list[Cost]] = {mode: [] for mode in MODES}
    for turn in range(runs):
        for mode in sorted(MODES, reverse=bool(turn % 2)):
            costs[mode].append(run(MODES[mode]))
    rows = []
    for index, label in enumerate((title, "the same, CPU time")):
        public, encrypted = (statistics.median(cost[index] for cost in costs[mode]) for mode in MODES)
        rows.append([label, f"{public:.2f} s", f"{encrypted:.2f} s", f"{encrypted / public - 1:+.1%}"])
    return [[*rows[0], goal], [*rows[1], ""]]


@contextlib.contextmanager
def linked_forwarders() -> Iterator[tuple[Path, Path]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        link = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    with (
        own_forwarder("--multicast", _PREFIX, "--listen", link) as near,
        own_forwarder("--multicast", _PREFIX, "--route", f"{_PREFIX}={link}") as far,
    ):
        yield near, far


def tcp_bytes(forwarder: Path) -> int:
    """What a forwarder has sent and received over TCP, by its own count."""
    client, answers = NDNApp(UnixFace(str(forwarder))), []

    async def ask() -> None:
        try:
            answers.append(await client.express("/localhost/nfd/faces/list", pass_all, can_be_prefix=True))
        finally:
            client.shutdown()

    client.run_forever(after_start=ask())
    faces = FaceStatusMsg.parse(answers[0][1]).face_status
    return sum(face.n_in_bytes + face.n_out_bytes for face in faces if face.uri.startswith("tcp"))


def bytes_on_a_link(records: int, consumers: int) -> int:
    with linked_forwarders() as (near, far):
        send_large_records(near, far, records, consumers, MODES["encrypted"])
        return tcp_bytes(far)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", default="kjv10", help="gcide, kjvN for N copies, or the absolute path of a text")
    parser.add_argument("--records", type=int, default=100, help="of 1 MB each, for the timed runs")
    parser.add_argument("--link-records", type=int, default=20, help="of 1 MB each, for the shared link")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    compile_checkout()
    os.environ["PYTHONPATH"] = str(HERE.parent)  # for the daemons, since one flow imports another
    text = corpus(options.corpus)
    with text.open(encoding="utf-8") as lines:
        expected = Counter(word for line in lines for word in line.split())
    with own_forwarder() as forwarder:
        rows = compare(
            f"Word count of {text.name}", "under 5%", options.runs, partial(count_words, forwarder, text, expected)
        )
        rows += compare(
            f"{options.records} records of 1 MB",
            "under 15%",
            options.runs,
            partial(send_large_records, forwarder, forwarder, options.records, 1),
        )
    print_table([["Between two daemons", "`--public`", "Encrypted", "Cost", "Goal"], *rows])
    print()
    one, eight = (bytes_on_a_link(options.link_records, consumers) for consumers in (1, 8))
    row = ["Encrypted", f"{one / 1e6:.2f} MB", f"{eight / 1e6:.2f} MB", f"{eight / one:.3f}x", "at most 1.15x"]
    print_table([[f"{options.link_records} MB over a shared link", "1 consumer", "8 consumers", "Ratio", "Goal"], row])


if __name__ == "__main__":
    main()
