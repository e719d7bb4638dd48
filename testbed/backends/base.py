"""What a back end does, and the routes that all of them set."""

import contextlib
import os
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

from iceflow.testbed.links.emulator import Port
from iceflow.testbed.links.paths import routes_to
from iceflow.testbed.processes import ICEFLOW, Process, Site
from iceflow.testbed.topology import Topology

from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import from_uri, generic, to_uri


@dataclass(frozen=True)
class Plan:
    topology: Topology
    apps: tuple[str, ...]
    nlsr: bool
    embedded: bool  # even where NFD is installed

    @property
    def multicast(self) -> list[str]:
        return [f"{app}/sync" for app in self.apps]

    def prefixes_of(self, host: str) -> list[str]:
        return [to_uri(from_uri(app) + generic("node") + generic(host)) for app in self.apps]

    def neighbours(self, host: str) -> list[str]:
        return [far for near, far in self.ways if near == host]

    @cached_property
    def ways(self) -> dict[tuple[str, str], tuple[str, ...]]:
        """By host and neighbour: both, and the switches between them."""
        ways = (face.way_from(host) for face in self.topology.faces for host in (face.a, face.b))
        return {(way[0], way[-1]): way for way in ways}

    @cached_property
    def next_hops(self) -> dict[str, dict[str, str]]:
        """By target, and then by host."""
        return {target: routes_to(target, self.topology.faces) for target in self.topology.hosts}

    def routes(self, host: str) -> Iterator[tuple[str, str]]:
        """Prefix and neighbour: each other host's prefixes on the shortest path, and sync to all."""
        for target, hops in self.next_hops.items():
            if target != host:
                yield from ((prefix, hops[host]) for prefix in self.prefixes_of(target))
        yield from ((prefix, neighbour) for prefix in self.multicast for neighbour in self.neighbours(host))


class Backend(ABC):
    """Unless it says otherwise, a back end runs the embedded forwarder on each host."""

    name: ClassVar[str]
    forwarder = "embedded"

    def __init__(self, plan: Plan, site: Site) -> None:
        self.plan = plan
        self.site = site
        self.forwarders: dict[str, Process] = {}

    @staticmethod
    @abstractmethod
    def obstacle(plan: Plan) -> str | None:
        """Why it cannot run here, if it cannot."""

    @abstractmethod
    def lay_out(self, cleanup: contextlib.ExitStack) -> list[Port]:
        """Make the hosts."""

    @abstractmethod
    def face_uri(self, host: str, neighbour: str) -> str: ...

    def entered(self, host: str) -> contextlib.AbstractContextManager[None]:
        """Sockets and processes that this thread makes in the block are on `host`."""
        return contextlib.nullcontext()

    def address(self, host: str) -> str:
        raise ConfigError(f"the back end {self.name} routes no IP between hosts; use netns")

    def environment(self, host: str) -> dict[str, str]:
        return os.environ | {"NDN_CLIENT_TRANSPORT": f"unix://{self.site.socket(host)}"}

    def start(self, host: str, label: str, command: Sequence[object], **options: Any) -> Process:
        options["env"] = self.environment(host) | options.get("env", {})
        with self.entered(host):
            return self.site.start(self.site.stem(host, label), command, **options)

    def start_forwarders(self, hosts: Sequence[str]) -> None:
        """Returns once they have their routes."""
        for host in hosts:
            command = [*ICEFLOW, "forwarder", *(f"--listen={uri}" for uri in self.listens_on(host))]
            command += [f"--multicast={prefix}" for prefix in self.plan.multicast]
            command += [f"--route={prefix}={self.face_uri(host, hop)}" for prefix, hop in self.plan.routes(host)]
            self.forwarders[host] = self.start(host, "forwarder", command, stdout=subprocess.DEVNULL)
        self.await_sockets(hosts)

    def listens_on(self, host: str) -> list[str]:
        return [f"unix://{self.site.socket(host)}"]

    def await_sockets(self, hosts: Sequence[str]) -> None:
        for host in hosts:
            self.forwarders[host].until(partial(self.accepts, host), f"the forwarder on {host}")

    def accepts(self, host: str) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.site.socket(host))) == 0

    def kill_forwarder(self, host: str) -> None:
        self.forwarders.pop(host).kill()

    def check(self) -> None:
        """Raises if a forwarder has ended by itself."""
        for host, process in self.forwarders.items():
            if process.poll() is not None:
                raise process.failure(f"the forwarder on {host}")
