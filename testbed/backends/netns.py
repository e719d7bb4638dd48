"""The back end with a network namespace for each host, whose one TUN device leads to the emulator.

A host has two addresses. Packets for the one in 10.0/16 take the shortest path, so any IP program feels the same
links as NDN does. Packets for the one in 10.1/16 take the face between two neighbours.
"""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from ipaddress import IPv4Address

from iceflow.testbed.backends import namespaces, nfd
from iceflow.testbed.backends.base import Backend, Plan
from iceflow.testbed.links.emulator import Port
from iceflow.testbed.processes import Site

_DEVICE = "net0"
_ROUTED, _ADJACENT = IPv4Address("10.0.0.1"), IPv4Address("10.1.0.1")


class Netns(Backend):
    name = "netns"

    def __init__(self, plan: Plan, site: Site) -> None:
        super().__init__(plan, site)
        self.forwarder = "embedded" if plan.embedded or nfd.missing() else "nfd"
        self._numbers = {host: number for number, host in enumerate(plan.topology.hosts)}
        self._namespaces: dict[str, int] = {}

    @staticmethod
    def obstacle(plan: Plan) -> str | None:
        return "it cannot run NLSR" if plan.nlsr else namespaces.obstacle()

    def lay_out(self, cleanup: contextlib.ExitStack) -> list[Port]:
        ports = []
        for host, number in self._numbers.items():
            self._namespaces[host] = namespaces.create()
            cleanup.callback(os.close, self._namespaces[host])
            batch = self.site.home(host) / "ip.batch"
            batch.write_text(
                f"link set lo up\nlink set {_DEVICE} txqueuelen {namespaces.TUN_QUEUE} up\n"
                + "".join(f"address add {first + number}/16 dev {_DEVICE}\n" for first in (_ROUTED, _ADJACENT))
            )
            with self.entered(host):
                device = namespaces.open_tun(_DEVICE)
                cleanup.callback(os.close, device)
                self.site.check([namespaces.find_ip(), "-batch", batch], f"ip on {host}")
            ports.append(Port(device, False, self._ways_from(host)))
        return ports

    def _ways_from(self, host: str) -> dict[str, tuple[int, tuple[str, ...]]]:
        ways = {}
        for target, number in self._numbers.items():
            way: tuple[str, ...] = (host,)
            while way[-1] != target:
                way += self.plan.ways[way[-1], self.plan.next_hops[target][way[-1]]][1:]
            if target != host:
                ways[self.address(target)] = number, way
            if (host, target) in self.plan.ways:
                ways[str(_ADJACENT + number)] = number, self.plan.ways[host, target]
        return ways

    def entered(self, host: str) -> contextlib.AbstractContextManager[None]:
        return namespaces.entered(self._namespaces[host])

    def address(self, host: str) -> str:
        return str(_ROUTED + self._numbers[host])

    def face_uri(self, host: str, neighbour: str) -> str:
        return f"udp4://{_ADJACENT + self._numbers[neighbour]}:{nfd.PORT}"

    def listens_on(self, host: str) -> list[str]:
        return [*super().listens_on(host), self.face_uri(host, host)]

    def start_forwarders(self, hosts: Sequence[str]) -> None:
        if self.forwarder == "embedded":
            super().start_forwarders(hosts)
            return
        for host in hosts:
            command = ["nfd", "--config", nfd.write_config(self, host)]
            with self.entered(host):
                self.forwarders[host] = self.site.start(
                    self.site.stem(host, "nfd"), command, env=nfd.environment(self, host), stdout=subprocess.DEVNULL
                )
        self.await_sockets(hosts)
        for host in hosts:
            nfd.configure(self, host)
