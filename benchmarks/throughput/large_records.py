"""Sends incompressible 1 MB records through a forwarder, and compares that with a plain `ndn.encoding` loop."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import zlib
from pathlib import Path
from random import Random

from benchmarks.flows.throughput.large_records import RECORD_BYTES, record
from benchmarks.harness import HERE, WORK, iceflow_run, measure, own_forwarder, print_table, running

OUTPUT, LOOP = WORK / "large-records", HERE / "peers/ndn_loop.py"
_PACKET_BYTES = 8000


def iceflow(socket: Path, records: int) -> float:
    measure(
        iceflow_run(
            HERE / "flows/throughput/large_records.py",
            "--forwarder",
            f"unix://{socket}",
            records=records,
            output=OUTPUT,
        )
    )
    return read_goodput(OUTPUT, records)


def read_goodput(output: Path, records: int) -> float:
    """Return the bytes a second that a `Receiver` measured, and exit if its checksum is wrong."""
    size, seconds, checksum = output.read_text().split()
    noise, expected = Random(1).randbytes(RECORD_BYTES + records), 0
    for number in range(records):
        expected = zlib.crc32(record(noise, number), expected)
    if int(checksum) != expected:
        sys.exit("the records that arrived are not those that were sent")
    return int(size) / float(seconds)


def plain_loop(socket: Path, records: int) -> float:
    packets = records * RECORD_BYTES // _PACKET_BYTES
    with running([sys.executable, LOOP, socket, "produce"], stdout=subprocess.PIPE) as producer:
        assert producer.stdout is not None
        producer.stdout.readline()
        size, seconds = subprocess.check_output([sys.executable, LOOP, socket, str(packets)]).split()
    if int(size) != packets * _PACKET_BYTES:
        sys.exit("the plain loop did not get all its packets")
    return int(size) / float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=300)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--socket", type=Path, help="of a forwarder that is running; else the embedded one is started")
    options = parser.parse_args()
    with contextlib.nullcontext(options.socket) if options.socket else own_forwarder() as socket:
        runs = [[way(socket, options.records) for way in (iceflow, plain_loop)] for _ in range(options.runs)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    rows = [
        [name, f"{r / 1e6:.0f} MB/s", f"{r / theirs:.1f}x"] for name, r in (("IceFlow", ours), ("Plain loop", theirs))
    ]
    print_table([[f"{options.records} MB", "Goodput", "Against the plain loop"], *rows])


if __name__ == "__main__":
    main()
