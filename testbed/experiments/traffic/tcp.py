"""A script that sends or receives a workload over one TCP connection, for comparison with IceFlow.

Its arguments are `send` or `receive`, followed by the arguments of the function with that name.
"""

import contextlib
import json
import socket
import struct
import sys
from pathlib import Path

from iceflow.testbed.experiments.traffic.workload import Workload, receipt

_HEADER = struct.Struct("!IdI")


def send(address: str, control: str, load: str, gate: str) -> None:
    """Print the port, and send the workload to the first client, with the congestion control algorithm `control`."""
    with socket.create_server((address, 0)) as server:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, control.encode())
        print(server.getsockname()[1], flush=True)
        with server.accept()[0] as connection, contextlib.suppress(ConnectionError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for number, due, payload in Workload(*json.loads(load)).records(Path(gate)):
                connection.sendall(_HEADER.pack(number, due, len(payload)) + payload)


def receive(address: str, port: str) -> None:
    with socket.create_connection((address, int(port))) as connection, connection.makefile("rb") as stream:
        while len(header := stream.read(_HEADER.size)) == _HEADER.size:
            number, due, size = _HEADER.unpack(header)
            if len(payload := stream.read(size)) == size:
                print(receipt((number, due, payload)), flush=True)


def main(role: str, *arguments: str) -> None:
    (send if role == "send" else receive)(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
