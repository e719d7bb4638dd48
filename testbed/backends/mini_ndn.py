"""The back end on Mini-NDN, which makes the hosts, assigns their addresses, and runs NFD and NLSR.

Each face is a Mininet link of its own. So switches exist only in the emulator, and Open vSwitch is not needed.
"""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from iceflow.net.transport.address import NFD_MTU
from iceflow.testbed.backends import namespaces, nfd
from iceflow.testbed.backends.base import Backend, NetworkPlan
from iceflow.testbed.links.emulator import ANYWHERE, EmulatorPort
from iceflow.testbed.links.kinds import NDN_PORT
from iceflow.testbed.processes import SETUP_SECONDS, ControlledProcess, TestbedError

_DRIVER = Path(__file__).with_name("minindn_driver.py")
_PROGRAMS = ("nfd", "nfdc", "ndnsec-key-gen", "infoconv", "infoedit", "mnexec", "ifconfig", "ip")
_INHERITED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HOME")  # Mini-NDN garbles values with = or a newline
_NFD_CHANGES = [("face_system.udp.unicast_mtu", str(NFD_MTU)), ("face_system.udp.mcast", "no")]
_NLSR_CHANGES = [  # the quickest that NLSR allows
    ("neighbors.hello-interval", "30"),
    ("neighbors.adj-lsa-build-interval", "5"),
    ("fib.routing-calc-interval", "1"),
]


class MiniNdnBackend(Backend):
    """Controls Mini-NDN through `minindn_driver.py`, which runs in a process of its own."""

    name = "minindn"
    forwarder = "nfd"

    @staticmethod
    def obstacle(plan: NetworkPlan) -> str | None:
        if plan.embedded:
            return "it runs only NFD"
        if why := namespaces.obstacle():
            return why
        if find_python() is None:
            return "Mini-NDN is not installed"
        if why := nfd.missing(_PROGRAMS + (("nlsr", "nlsrc") if plan.nlsr else ())):
            return why
        return "NLSR's nlsr.conf.sample is not installed" if plan.nlsr and _nlsr_sample() is None else None

    def lay_out(self, cleanup: contextlib.ExitStack) -> list[EmulatorPort]:
        topology = self.plan.topology
        command = [find_python(), _DRIVER]
        self._driver = ControlledProcess(
            self.workspace, "minindn", "Mini-NDN", command, env=_environment(), cwd=self.workspace.scratch
        )
        cleanup.callback(self._driver.close)
        faces = [(face.a, face.b, max(1, round(face.cost))) for face in topology.faces]
        work = str(self.workspace.home(next(iter(topology.hosts))).parent)
        made = self._driver.ask(["lay_out", work, list(topology.hosts), faces, namespaces.TUN_QUEUE])
        self._namespaces = {}
        for host, pid in made["pids"].items():
            self._namespaces[host] = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            cleanup.callback(os.close, self._namespaces[host])
        self._addresses = {(host, neighbour): address for host, neighbour, _, address in made["ends"]}
        numbers = {pair: number for number, pair in enumerate(self._addresses)}
        ports = []
        for host, neighbour, device, _ in made["ends"]:
            with self.entered(host):
                fd = namespaces.open_tun(device)
                cleanup.callback(os.close, fd)
            ports.append(
                EmulatorPort(fd, False, {ANYWHERE: (numbers[neighbour, host], self.plan.paths[host, neighbour])})
            )
        self._converged = False
        return ports

    def entered(self, host: str) -> contextlib.AbstractContextManager[None]:
        return namespaces.entered(self._namespaces[host])

    def face_uri(self, host: str, neighbour: str) -> str:
        return f"udp4://{self._addresses[host, neighbour]}:{NDN_PORT}"

    def start_forwarders(self, hosts: Sequence[str]) -> None:
        for host in hosts:
            nfd.write_config(self, host)  # Mini-NDN overwrites this file if it finds the machine's own
            log, path = f"{self.workspace.stem(host, 'nfd')}.log", str(self.workspace.socket(host))
            changes = [*_NFD_CHANGES, ("tables.cs_max_packets", str(nfd.cache_packets(self, host)))]
            self._driver.ask(["start_nfd", host, log, nfd.log_level(self, host), path, changes])
        for host in hosts:
            self._until(self.accepts, host, "NFD does not answer")
            nfd.configure(self, host)
        if self.plan.nlsr:
            self._start_nlsr(hosts)

    def forwarder_pids(self, host: str) -> list[int]:
        return list(self._driver.ask(["pids", host]))

    def kill_forwarder(self, host: str) -> None:
        self._driver.ask(["kill", host])

    def check(self) -> None:
        for host, program, code, log in self._driver.ask(["ended"]):
            said = Path(log).read_text(errors="replace").strip()[-2000:]
            raise TestbedError(f"{program} on {host} ended with code {code}; its log ends:\n{said}")

    def _start_nlsr(self, hosts: Sequence[str]) -> None:
        """Start NLSR, and wait for its routes if this is the first start.

        After a restart, the time that NLSR takes to find routes is part of what the user is measuring.
        """
        keys = self.workspace.scratch / "operator"  # nlsrc refuses to run without an identity
        if not keys.exists():
            nfd.tool(self, hosts[0], "ndnsec-key-gen", "/localhost/operator", keys=keys)
        for host in hosts:
            shutil.copy(str(_nlsr_sample()), self.workspace.home(host) / "nlsr.conf")
            self._driver.ask(["start_nlsr", host, f"{self.workspace.stem(host, 'nlsr')}.log", _NLSR_CHANGES])
        for host in hosts:
            for prefix in self.plan.prefixes_of(host) + self.plan.multicast:
                nfd.tool(self, host, "nlsrc", "advertise", prefix, keys=keys)
        for host in () if self._converged else hosts:
            self._until(self._has_routes, host, "NLSR has not found all routes")
        self._converged = True

    def _has_routes(self, host: str) -> bool:
        return {prefix for prefix, _ in self.plan.routes(host)} <= set(nfd.tool(self, host, "nfdc", "fib").split())

    def _until(self, condition: Callable[[str], bool], host: str, otherwise: str) -> None:
        deadline = time.monotonic() + SETUP_SECONDS
        while not condition(host):
            self.check()
            if time.monotonic() > deadline:
                raise TestbedError(f"{otherwise} on {host} after {SETUP_SECONDS:g} s; see its logs, which --out keeps")
            time.sleep(0.2)


def _environment() -> dict[str, str]:
    environment = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return environment


@functools.cache
def find_python() -> str | None:
    """Return the first Python that has Mini-NDN and Mininet, which are seldom in IceFlow's environment."""
    probe = "import importlib.util as u, sys; sys.exit(not (u.find_spec('minindn') and u.find_spec('mininet')))"
    for python in dict.fromkeys(filter(None, map(shutil.which, (sys.executable, "python3", "/usr/bin/python3")))):
        if subprocess.run([python, "-c", probe], env=_environment(), cwd="/", capture_output=True).returncode == 0:
            return python
    return None


def _nlsr_sample() -> Path | None:
    places = (Path(shutil.which("nlsr") or "/").resolve().parent.parent, Path("/usr/local"), Path("/"))
    return next(filter(Path.is_file, (place / "etc/ndn/nlsr.conf.sample" for place in places)), None)
