"""Configures NFD on a host, and sets its faces and routes."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from iceflow.net.packets.packet import MAX_PACKET_BYTES
from iceflow.net.transport.address import NFD_MTU
from iceflow.testbed.backends.base import Backend
from iceflow.testbed.links.kinds import NDN_PORT
from iceflow.testbed.processes import TestbedError
from iceflow.testbed.topology import host_spec

CONFIG = """\
log {{
  default_level {level}
}}
tables {{
  cs_max_packets {cache_packets}
}}
face_system {{
  unix {{
    path {socket}
  }}
  udp {{
    listen yes
    port {port}
    enable_v6 no
    unicast_mtu {mtu}
    mcast no
  }}
}}
authorizations {{
  authorize {{
    certfile any
    privileges {{
      faces ""
      fib ""
      cs ""
      strategy-choice ""
    }}
  }}
}}
rib {{
  localhost_security {{
    trust-anchor {{
      type any
    }}
  }}
}}
"""
_USUAL_CACHE_PACKETS = 65536
_READY_SECONDS = 20.0
_LEVELS = ("NONE", "ERROR", "WARN", "INFO", "DEBUG", "TRACE", "ALL")


def missing(programs: Sequence[str] = ("nfd", "nfdc")) -> str | None:
    absent = [program for program in programs if shutil.which(program) is None]
    return f"{', '.join(absent)} {'is' if len(absent) == 1 else 'are'} not installed" if absent else None


def log_level(backend: Backend, host: str) -> str:
    level = backend.plan.topology.hosts[host].get("nfd-log-level", "").upper()
    return level if level in _LEVELS else "WARN"


def cache_packets(backend: Backend, host: str) -> int:
    """NFD's cache has a number of packets, so return how many of the largest fit into the host's `cache=`."""
    size = host_spec(backend.plan.topology, host).cache_bytes
    return _USUAL_CACHE_PACKETS if size is None else size // MAX_PACKET_BYTES


def write_config(backend: Backend, host: str) -> Path:
    """Write the host's nfd.conf. It listens on every interface, so use it only inside the host's namespace."""
    path = backend.workspace.home(host) / "nfd.conf"
    own = {"level": log_level(backend, host), "cache_packets": cache_packets(backend, host)}
    path.write_text(CONFIG.format(**own, socket=backend.workspace.socket(host), port=NDN_PORT, mtu=NFD_MTU))
    return path


def environment(backend: Backend, host: str) -> dict[str, str]:
    """Return an environment in which key chains stay in memory.

    That leaves the user's key chain alone, and avoids that NFD aborts because a tool has locked its key chain.
    """
    return backend.environment(host) | {"NDN_CLIENT_PIB": "pib-memory:", "NDN_CLIENT_TPM": "tpm-memory:"}


def tool(backend: Backend, host: str, *command: object, keys: Path | None = None) -> str:
    """Run a command such as `nfdc` on a host, and return its output.

    A failing command is retried for a while, because NFD and NLSR accept connections before they are ready.
    """
    env = environment(backend, host)
    if keys is not None:
        env |= {"NDN_CLIENT_PIB": f"pib-sqlite3:{keys}", "NDN_CLIENT_TPM": f"tpm-file:{keys}"}
    deadline = time.monotonic() + _READY_SECONDS
    while True:
        try:
            with backend.entered(host):
                return backend.workspace.check(command, f"{command[0]} on {host}", env=env)
        except TestbedError:
            backend.check()
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def configure(backend: Backend, host: str) -> None:
    """Set the strategy and, unless NLSR is to do it, the faces and routes."""
    plan = backend.plan
    lines = [f"strategy set {prefix} /localhost/nfd/strategy/multicast" for prefix in plan.multicast]
    if not plan.nlsr:
        lines += [f"face create {backend.face_uri(host, hop)} persistency permanent" for hop in plan.neighbours(host)]
        lines += [f"route add {prefix} {backend.face_uri(host, hop)}" for prefix, hop in plan.routes(host)]
    batch = backend.workspace.home(host) / "nfdc.batch"
    batch.write_text("".join(f"{line}\n" for line in lines))
    tool(backend, host, "nfdc", "--batch", batch)
