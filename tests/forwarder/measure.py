"""What the forwarder process costs for each exchange. Run `python -m tests.forwarder.measure` on Linux."""

import os
import socket
from pathlib import Path
from statistics import median

from ndn.app_support import nfd_mgmt

from iceflow.net.packets.name import digits, from_uri, segment, version
from iceflow.net.packets.packet import make_data, make_interest
from tests.support.forwarders import ForwarderProcess

NODE = "/word-count/node/a/v=1234567890123"


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def carry(packets, sender, receiver):
    wire = b"".join(packets)
    sender.sendall(wire)
    assert receiver.recv(len(wire), socket.MSG_WAITALL) == wire


def measure(interests, data, in_flight):
    """Exchanges for each second of the forwarder's CPU time, and its peak memory."""
    with (
        ForwarderProcess() as forwarder,
        socket.socket(socket.AF_UNIX) as producer,
        socket.socket(socket.AF_UNIX) as consumer,
    ):
        producer.connect(str(forwarder.path))
        consumer.connect(str(forwarder.path))
        producer.sendall(make_interest(b"".join(nfd_mgmt.make_command_v2("rib", "register", name=NODE)), b"1234"))
        producer.recv(9000)
        start = cpu_seconds(forwarder.pid)
        for at in range(0, len(interests), in_flight):
            carry(interests[at : at + in_flight], consumer, producer)
            carry(data[at : at + in_flight], producer, consumer)
        return len(interests) / (cpu_seconds(forwarder.pid) - start), forwarder.peak_megabytes()


def main():
    partition, hint = from_uri("/word-count/lines-to-words/2/data/3"), from_uri(NODE)
    names = [
        partition + digits(n // 100) + version(1234567890123) + digits(0) + segment(n % 100) for n in range(30_000)
    ]
    interests = [make_interest(name, os.urandom(4), hint=hint) for name in names]
    data = [make_data(name, bytes(8000), freshness_ms=1000) for name in names]
    for in_flight in (64, 8, 1):
        rates, peaks = zip(*(measure(interests, data, in_flight) for _ in range(3)), strict=True)
        print(f"{in_flight:2} in flight: {median(rates):,.0f} exchanges a CPU second, {max(peaks):.0f} MB")


if __name__ == "__main__":
    main()
