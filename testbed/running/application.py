"""Runs an application on an emulated network, with one `iceflow-node` on each host that has instances."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import IO, Any

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.status import assumed_plan, make_report
from iceflow.compile.overwriting import refuse_overwriting
from iceflow.config.failover import backup_flags, parse_failover
from iceflow.config.target import load_target
from iceflow.model.errors import ConfigError, FlowError, nearest
from iceflow.model.limits import DEFAULT_FAILOVER_SECONDS
from iceflow.model.options import check_replicas, seconds_in
from iceflow.net.packets.name import to_uri
from iceflow.runtime.diagnostics.trace import TraceFile, check_trace_file
from iceflow.stream.protocol.names import app_prefix
from iceflow.testbed.network import Network
from iceflow.testbed.processes import Process, stop_all
from iceflow.testbed.running import placement
from iceflow.testbed.running.faults import Fault, FaultSchedule, parse_fault
from iceflow.testbed.running.latencies import reported_latencies, traced_latencies
from iceflow.testbed.running.nodes import NodeGroup
from iceflow.testbed.running.reports import merge_reports
from iceflow.testbed.running.sampling import SAMPLES_FILE, SHORTEST_INTERVAL, Sampler
from iceflow.testbed.topology import Topology

log = logging.getLogger("iceflow")

_POLL_SECONDS = 0.02
_EXIT_SECONDS = 1.0  # once one node has finished, the others get this long to exit by themselves


class Application:
    """One run of a target on an emulated network.

    The constructor checks the target, the placement and the faults. Nothing runs before `start`, which may be called
    only once.

    After `duration`, the run ends well even if the flow is not done. With `sample`, the counts of the links and the
    forwarders are written at that interval to `sample_file`, which by default is samples.csv in the network's `out` or
    else in the working directory. `trace` is a file for the nodes' traces, which make the report's latencies exact.
    Those leave out what the sources send for `warm_up` from their first record. `replicas` and `failover` are
    given to every node.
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
        duration: float | str | timedelta | None = None,
        sample: float | str | timedelta | None = None,
        sample_file: str | PathLike[str] | None = None,
        trace: str | PathLike[str] | None = None,
        warm_up: float | str | timedelta | None = None,
        replicas: int = 1,
        failover: float | str | timedelta = DEFAULT_FAILOVER_SECONDS,
    ) -> None:
        self.topology = topology if isinstance(topology, Topology) else Topology.load(topology)
        faults = list(faults) if isinstance(faults, Iterable) and not isinstance(faults, str) else [faults]
        _check_arguments(params, place, faults)
        self._duration = _parse_time("duration", duration, 0.001, "30s")
        self._interval = _parse_time("sample", sample, SHORTEST_INTERVAL, "250ms")
        if sample_file is not None and sample is None:
            raise ConfigError("`sample_file` needs the time between samples; add it, as in sample='250ms'")
        self._warm_up = _parse_time("warm_up", warm_up, 0, "1s")
        if warm_up is not None and trace is None:
            raise ConfigError("a warm-up can be left out only of the latencies in a trace; add --trace FILE")
        self._sample_file = None if sample_file is None else Path(sample_file).absolute()
        self._trace = None if trace is None else Path(trace)
        texts = {key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in (params or {}).items()}
        loaded = load_target(os.fspath(target), texts, workers)
        self.program = loaded.program
        refuse_overwriting(self.program.actors, trace=self._trace, samples=self._sample_file)
        self.app = to_uri(app_prefix(app or loaded.app))
        self.places = placement.place(loaded, self.topology, place or {})
        self._hosts = [host for host in self.topology.hosts if host in self.places.values()]
        parsed = [parse_fault(text, self.topology) for text in faults]
        for fault in parsed:
            if fault.kind == "kill-node":
                self._host(fault.target)
        self._schedule = FaultSchedule(parsed, self._act)
        self._arguments = [f"--app={self.app}", *(f"--param={key}={text}" for key, text in texts.items())]
        self._arguments += [] if self._trace is None else [f"--trace={self._trace.absolute()}"]
        self._arguments += backup_flags(check_replicas(replicas), parse_failover(failover))
        self._arguments += [*([f"--workers={workers}"] if workers else []), "--until-done", "--", os.fspath(target)]
        self._group: NodeGroup | None = None
        self._sampler: Sampler | None = None
        self._seconds: float | None = None  # is set when the run has come to a good end
        self._cut_short = False  # that end was the end of `duration`

    @property
    def nodes(self) -> dict[str, Process]:
        """The latest node process of each host."""
        return {} if self._group is None else self._group.processes

    def start(self, network: Network, output: Sequence[IO[bytes]] | None = ()) -> None:
        """Start the nodes, and the clock by which faults, samples and `duration` are timed.

        The nodes' standard output is copied to each file in `output`. If `output` is empty, it goes to
        `nodes[host].output`. If it is None, it goes straight to this process's standard output.
        """
        if network.topology != self.topology or self.app not in network.apps:
            raise ConfigError(f"this network is not made for {self.app}; make it as Network(app.topology, app.app)")
        self._network = network
        self._group = NodeGroup(network, self.app, self.program, self.places, self._arguments, output)
        if self._trace is not None:
            check_trace_file(self._trace)
            TraceFile(self._trace, "", afresh=True).close()
        if self._interval is not None:
            path = self._sample_file or (network.out or Path()) / SAMPLES_FILE
            self._sampler = Sampler(network, path, self._interval)
        self._began = time.monotonic()
        if self._sampler is not None:
            self._sampler.start(self._began)
        self._carried_before = self._carried()
        for host in self._hosts:
            self.start_node(host)

    def start_node(self, host: str) -> None:
        """Start the node on `host`, unless it is running. A node that was killed resumes from its state."""
        self._started.start(self._host(host))

    def kill_node(self, host: str) -> None:
        self._started.kill(self._host(host))

    def poll(self) -> bool:
        """Begin and end the faults that are due, and return whether the flow is done or its duration is over.

        Raise if anything failed.
        """
        if self._seconds is not None:
            return True
        group = self._started
        self._network.check()
        self._check_sampler()
        now = time.monotonic() - self._began
        if not group.done():
            self._cut_short = self._duration is not None and now >= self._duration
            if not self._cut_short:
                carried = self._carried() if self._schedule.watches_traffic else {}
                self._schedule.advance(now, {link: n - self._carried_before[link] for link, n in carried.items()})
                return False
        self._seconds = now
        return True

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Poll until the run is over, stop the nodes, and return the report. `timeout` counts from `start`."""
        group = self._started
        while not self.poll():
            if timeout is not None and time.monotonic() - self._began > timeout:
                raise FlowError(f"the flow is not done after {timeout:g} s{group.awaited()}")
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in () if self._cut_short else self.nodes.values():
            with contextlib.suppress(TimeoutError):
                process.wait(max(0.0, deadline - time.monotonic()))
        self.stop()
        if group.collector is not None:
            group.collector.join()
        group.check_output()
        self._check_sampler()
        if self._cut_short:
            group.check_stopped()
        return self.report()

    def stop(self) -> None:
        """Let each node commit its turn and exit, and take the last sample."""
        if (group := self._group) is None:
            return
        stop_all(self.nodes.values())
        if self._sampler is not None:
            self._sampler.stop()
        if group.collector is not None:
            group.collector.join(_EXIT_SECONDS)

    def report(self) -> dict[str, Any]:
        """Return a report like that of `--report`, with the testbed's figures added.

        A node's counts are in it only after the node has stopped.
        """
        graph, group = self.program.graph, self._started
        report = make_report(
            self.app, GraphOutline.of(graph), assumed_plan(graph, self.places), dict.fromkeys(self._hosts)
        )
        if written := {host: own for host in self._hosts if (own := group.report_of(host))}:
            merged = merge_reports(written)
            report = merged | {"nodes": report["nodes"] | merged["nodes"]}
        for host, node in report["nodes"].items():
            node["restarts"] = max(0, group.starts[host] - 1)
        seconds = time.monotonic() - self._began if self._seconds is None else self._seconds
        report |= {"seconds": round(seconds, 3), "duration": self._duration, "faults": self._schedule.report()}
        if self._trace is not None and self._trace.is_file():
            report["latency"] = traced_latencies(report, self._trace, self._warm_up)
        else:
            report["latency"] = reported_latencies(report)
        return report | self._network.report()

    @property
    def _started(self) -> NodeGroup:
        if self._group is None:
            raise ConfigError(f"{self.app} has not been started; call `start` first")
        return self._group

    def _check_sampler(self) -> None:
        if self._sampler is not None and self._sampler.error is not None:
            raise self._sampler.error

    def _host(self, name: str) -> str:
        host = self.topology.host(name)
        if host not in self._hosts:
            raise ConfigError(f"nothing is placed on {host!r}, so it has no node; {nearest(host, self._hosts)}")
        return host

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
        if fault.kind == "set":
            options = self._schedule.options_of(fault.target)
            network.set_link(fault.target, **options)
            words = f"set {' '.join(map('='.join, options.items()))} on the link" if options else "restored the link"
        else:
            words, action = actions[fault.kind][begins]
            action(fault.target)
        log.info("%.1f s: %s %s", time.monotonic() - self._began, words, fault.target)


def _parse_time(option: str, value: object, least: float, example: str) -> float | None:
    if value is None:
        return None
    seconds = seconds_in(value)
    if seconds is None or seconds < least:
        raise ConfigError(f"`{option}` must be a time of {least * 1000:g} ms or more, such as {example}, not {value!r}")
    return seconds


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
