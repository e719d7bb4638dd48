"""Runs an application on an emulated network, with one `iceflow-node` on each host that has instances."""

import contextlib
import json
import logging
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import IO, Any

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.status import assumed_plan, make_report
from iceflow.compile.overwriting import reads_standard_input
from iceflow.config.target import load_target
from iceflow.model.errors import ConfigError, FlowError, nearest
from iceflow.net.packets.name import to_uri
from iceflow.stream.protocol.names import app_prefix
from iceflow.testbed.network import Network
from iceflow.testbed.processes import ICEFLOW, Process, TestbedError, stop_all
from iceflow.testbed.running import placement
from iceflow.testbed.running.faults import Fault, FaultSchedule, parse_fault
from iceflow.testbed.running.output import OutputCollector
from iceflow.testbed.running.reports import merge_reports
from iceflow.testbed.topology import Topology

log = logging.getLogger("iceflow")

_WAITING_IN_LOG = r"(awaiting .*)|that wait is over"  # what a node logs when a wait begins, and when it ends
_POLL_SECONDS = 0.02
_EXIT_SECONDS = 1.0  # once one node has finished, the others get this long to exit by themselves


class Application:
    """One run of a target on an emulated network.

    The constructor checks the target, the placement and the faults. Nothing runs before `start`, which may be called
    only once.
    """

    def __init__(
        self,
        topology: Topology | str | PathLike[str],
        target: str | PathLike[str],
        params: Mapping[str, object] | None = None,
        *,
        place: Mapping[str, str] | None = None,
        faults: str | Iterable[str] = (),
        app: str | None = None,
        workers: int | None = None,
    ) -> None:
        self.topology = topology if isinstance(topology, Topology) else Topology.load(topology)
        faults = list(faults) if isinstance(faults, Iterable) and not isinstance(faults, str) else [faults]
        _check_arguments(params, place, faults)
        texts = {key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in (params or {}).items()}
        loaded = load_target(os.fspath(target), texts, workers)
        self.program = loaded.program
        self.app = to_uri(app_prefix(app or loaded.app))
        self.places = placement.place(loaded, self.topology, place or {})
        self.nodes: dict[str, Process] = {}  # the latest node process of each host
        self._hosts = [host for host in self.topology.hosts if host in self.places.values()]
        parsed = [parse_fault(text, self.topology) for text in faults]
        for fault in parsed:
            if fault.kind == "kill-node":
                self._host(fault.target)
        self._schedule = FaultSchedule(parsed, self._act)
        self._arguments = [f"--app={self.app}", *(f"--param={key}={text}" for key, text in texts.items())]
        self._arguments += [*([f"--workers={workers}"] if workers else []), "--until-done", "--", os.fspath(target)]
        self._killed: set[str] = set()
        self._starts: Counter[str] = Counter()
        self._collector: OutputCollector | None = None
        self._seconds: float | None = None

    def start(self, network: Network, output: Sequence[IO[bytes]] | None = ()) -> None:
        """Start the nodes, and the clock by which faults are timed.

        The nodes' standard output is copied to each file in `output`. If `output` is empty, it goes to
        `nodes[host].output`. If it is None, it goes straight to this process's standard output.
        """
        if network.topology != self.topology or self.app not in network.apps:
            raise ConfigError(f"this network is not made for {self.app}; make it as Network(app.topology, app.app)")
        self._network = network
        if any(os.path.exists(self._file(host, "state")) for host in self.topology.hosts):
            raise ConfigError(f"{self.app} has run on this network already; make a new one, or use another `app`")
        self._output = output
        self._collector = OutputCollector(output) if output else None
        self._began = time.monotonic()
        self._carried_before = self._carried()
        for host in self._hosts:
            self.start_node(host)

    def start_node(self, host: str) -> None:
        """Start the node on `host`, unless it is running. A node that was killed resumes from its state."""
        host, network = self._host(host), self._network
        if host in self.nodes and self.nodes[host].poll() is None:
            return
        instances = [instance for instance, place in self.places.items() if place == host]
        command = [*ICEFLOW, "node", f"--name={host}", f"--actors={','.join(map(str, instances))}"]
        command += [f"--keys={network.keys(host, self.app)}", f"--state={self._file(host, 'state')}"]
        command += [f"--report={self._file(host, 'report')}", *self._arguments]
        options: dict[str, Any] = {"stdout": None} if self._output is None else {}
        if self._collector is not None:
            options |= {"stdout": subprocess.PIPE, "bufsize": 0}
        actors = self.program.actors
        if reads_standard_input({i.actor: actors[i.actor] for i in instances if i.actor in actors}):
            options |= {"stdin": None, "start_new_session": os.isatty(0)}  # a background job may not read a terminal
        process = self.nodes[host] = network.start(host, command, label="node", **options)
        if self._collector is not None and process.popen.stdout is not None:
            self._collector.follow(process.popen.stdout)
        self._starts[host] += 1
        self._killed.discard(host)

    def kill_node(self, host: str) -> None:
        host = self._host(host)
        self._killed.add(host)
        self.nodes[host].kill()

    def poll(self) -> bool:
        """Begin and end the faults that are due, and return whether the flow is done. Raise if anything failed."""
        if self._seconds is not None:
            return True
        self._network.check()
        if self._collector is not None and self._collector.error is not None:
            raise self._collector.error
        now = time.monotonic() - self._began
        for host, process in self.nodes.items():
            if host not in self._killed and process.poll() is not None:
                if process.poll() != 0 or not self._report_of(host).get("done"):
                    raise _failure(host, process)
                self._seconds = now
                return True
        carried = self._carried() if self._schedule.watches_traffic else {}
        self._schedule.advance(now, {link: count - self._carried_before[link] for link, count in carried.items()})
        return False

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Poll until the flow is done, stop the nodes, and return the report. `timeout` counts from `start`."""
        while not self.poll():
            if timeout is not None and time.monotonic() - self._began > timeout:
                raise FlowError(f"the flow is not done after {timeout:g} s{self._awaited()}")
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self.nodes.values():
            with contextlib.suppress(TimeoutError):
                process.wait(max(0.0, deadline - time.monotonic()))
        self.stop()
        if self._collector is not None:
            self._collector.join()
            if self._collector.error is not None:
                raise self._collector.error
        return self.report()

    def stop(self) -> None:
        stop_all(self.nodes.values())
        if self._collector is not None:
            self._collector.join(_EXIT_SECONDS)

    def report(self) -> dict[str, Any]:
        """Return a report like that of `--report`, with the testbed's figures added.

        A node's counts are in it only after the node has stopped.
        """
        graph = self.program.graph
        report = make_report(
            self.app, GraphOutline.of(graph), assumed_plan(graph, self.places), dict.fromkeys(self._hosts)
        )
        if written := {host: own for host in self._hosts if (own := self._report_of(host))}:
            merged = merge_reports(written)
            report = merged | {"nodes": report["nodes"] | merged["nodes"]}
        for host, node in report["nodes"].items():
            node["restarts"] = max(0, self._starts[host] - 1)
        seconds = time.monotonic() - self._began if self._seconds is None else self._seconds
        return report | {"seconds": round(seconds, 3), "faults": self._schedule.report()} | self._network.report()

    def _host(self, name: str) -> str:
        host = self.topology.host(name)
        if host not in self._hosts:
            raise ConfigError(f"nothing is placed on {host!r}, so it has no node; {nearest(host, self._hosts)}")
        return host

    def _file(self, host: str, kind: str) -> str:
        return f"{self._network.home(host)}/{kind}-{self._network.apps.index(self.app) + 1}"

    def _report_of(self, host: str) -> dict[str, Any]:
        try:
            with open(self._file(host, "report")) as file:
                return dict(json.load(file))
        except (OSError, ValueError):
            return {}

    def _carried(self) -> dict[str, int]:
        return {link: counts["bytes"] for link, counts in self._network.traffic().items()}

    def _act(self, fault: Fault, begins: bool) -> None:
        network = self._network
        actions = {
            "cut": (("healed the link", network.heal), ("cut the link", network.cut)),
            "kill-node": (("started the node on", self.start_node), ("killed the node on", self.kill_node)),
            "kill-forwarder": (
                ("started the forwarder on", network.start_forwarder),
                ("killed the forwarder on", network.kill_forwarder),
            ),
        }
        words, action = actions[fault.kind][begins]
        action(fault.target)
        log.info("%.1f s: %s %s", time.monotonic() - self._began, words, fault.target)

    def _awaited(self) -> str:
        """Return a line for each node that is down, or whose log says that it is waiting for something."""
        lines = []
        for host, process in self.nodes.items():
            if host in self._killed:
                lines.append(f"\n  the node on {host} is down")
            elif (said := re.findall(_WAITING_IN_LOG, process.log)) and said[-1]:
                lines.append(f"\n  {host} is {said[-1]}")
        return "".join(lines)


def _check_arguments(params: object, place: object, faults: Sequence[object]) -> None:
    if not isinstance(params, Mapping | None):
        raise ConfigError(f"params must be a dict, such as {{'input': 'book.txt'}}, not {params!r}")
    if place is not None and not (
        isinstance(place, Mapping) and all(isinstance(text, str) for pair in place.items() for text in pair)
    ):
        raise ConfigError(
            f"place must be a dict from actors to hosts, such as {{'read': 'a', 'count': 'b,c'}}, not {place!r}"
        )
    if not all(isinstance(fault, str) for fault in faults):
        raise ConfigError(f"faults must be a list of texts, such as ['cut a:b at=2s for=1s'], not {faults!r}")


def _failure(host: str, process: Process) -> Exception:
    """Return the error for a node that has ended early, with the node's own message if it printed one."""
    _, found, said = f"\n{process.log}".rpartition("\niceflow: ")
    if not found or process.poll() not in (1, 2):
        return TestbedError(str(process.failure(f"the node on {host}")))
    return (FlowError if process.poll() == 1 else ConfigError)(said.strip())
