"""Sends one workload from one host to others: by IceFlow, by TCP, or by both at once."""

import contextlib
import json
import os
import socket
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from iceflow.model.errors import FlowError
from iceflow.model.limits import DEFAULT_FAILOVER_SECONDS
from iceflow.testbed.experiments.lab import APP
from iceflow.testbed.experiments.traffic.workload import Receipt, Workload
from iceflow.testbed.network import Network
from iceflow.testbed.processes import ICEFLOW, PYTHON, Process
from iceflow.testbed.running.application import Application

_FLOW = str(Path(__file__).with_name("flow.py"))
_TCP = (*PYTHON, "-m", "iceflow.testbed.experiments.traffic.tcp")
_PATIENCE_SECONDS = 180.0
_POLL_SECONDS = 0.05


def tcp_controls() -> list[str]:
    """Return which of the congestion control algorithms CUBIC and BBR this kernel has."""
    found = []
    for control in ("cubic", "bbr"):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, control.encode())
            found.append(control)
    return found


class Transfer:
    """One sending of a workload. Add consumers with `by_iceflow` and `by_tcp`, and then call `begin`.

    `begin` waits until every consumer is connected, so start-up is not part of what is measured.
    """

    def __init__(self, network: Network, source: str, load: Workload) -> None:
        self.began = 0.0
        self._network = network
        self._source = source
        self._load = load
        self._gate = network.home(source) / f"gate-{time.monotonic_ns()}"
        self._application: Application | None = None
        self._params: dict[str, object] = {}
        self._consumers: dict[str, Process] = {}
        self._others: list[Process] = []

    def by_iceflow(
        self,
        hosts: list[str],
        *,
        work_on: str | None = None,
        replicas: int = 1,
        failover: float = DEFAULT_FAILOVER_SECONDS,
        **params: object,
    ) -> None:
        """Start a flow with a consumer on each of `hosts`. `params` go to the flow's `build`."""
        self._params = {"load": json.dumps(self._load), "gate": self._gate, "consumers": ",".join(hosts), **params}
        place = {"source": self._source} | {host: host for host in hosts} | ({"work": work_on} if work_on else {})
        self._application = Application(
            self._network.topology, _FLOW, self._params, place=place, app=APP, replicas=replicas, failover=failover
        )
        self._application.start(self._network)
        self._consumers |= {host: self._application.nodes[host] for host in hosts}

    def add_spare(self, host: str) -> None:
        network = self._network
        command = [*ICEFLOW, "node", f"--name={host}", "--spare", f"--app={APP}", f"--keys={network.keys(host)}"]
        command += [f"--state={network.home(host) / 'spare'}", *(f"--param={k}={v}" for k, v in self._params.items())]
        self._others.append(network.start(host, [*command, "--until-done", _FLOW], label="spare"))

    def by_tcp(self, host: str, control: str) -> None:
        network, address = self._network, self._network.address(self._source)
        command = [*_TCP, "send", address, control, json.dumps(self._load), self._gate]
        sender = network.start(self._source, command, label="tcp")
        sender.until(lambda: sender.output.endswith("\n"), f"the TCP sender on {self._source}")
        self._consumers[host] = network.start(host, [*_TCP, "receive", address, sender.output.strip()], label="tcp")
        self._others.append(sender)

    def begin(self) -> None:
        self.until(lambda: all(consumer.output for consumer in self._consumers.values()), "the first record")
        self.began = time.monotonic() + 0.2  # leaves time for the acknowledgements of record 0
        written = self._gate.with_suffix(".new")
        written.write_text(repr(self.began))
        os.replace(written, self._gate)

    def wait(self, seconds: float) -> None:
        """Wait until `seconds` after the beginning."""
        self.until(lambda: time.monotonic() >= self.began + seconds, "the clock")

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            self._network.check()
            if self._application is not None:
                self._application.poll()
            for process in (*self._others, *self._consumers.values()):
                if process.poll():
                    raise process.failure("a process of the experiment")
            if time.monotonic() > deadline:
                raise FlowError(f"the experiment has awaited {what} for {_PATIENCE_SECONDS:g} s; its logs may say why")
            time.sleep(_POLL_SECONDS)

    def finish(self, *, ordered: bool = True) -> dict[str, list[Receipt]]:
        """Wait for the end, check that each consumer got every record once and intact, and return the receipts."""
        consumers = self._consumers.values()
        self.until(lambda: all(consumer.poll() == 0 for consumer in consumers), "the end of the load")
        if self._application is not None:
            self._application.wait()
        total = self._load.total
        return {host: check(host, self.receipts(host), self._load, total, ordered=ordered) for host in self._consumers}

    def cut_short(self, seconds: float) -> dict[str, list[Receipt]]:
        """Wait until each consumer has received a record after `seconds`, and return the checked receipts so far."""
        self.wait(seconds)
        late = self.began + seconds
        self.until(lambda: all(self.receipts(host)[-1].arrived > late for host in self._consumers), "one more record")
        receipts = {host: self.receipts(host) for host in self._consumers}
        return {host: check(host, some, self._load, len(some) - 1) for host, some in receipts.items()}

    def receipts(self, host: str) -> list[Receipt]:
        return [Receipt.read(line) for line in self._consumers[host].output.split("\n")[:-1]]


def check(host: str, receipts: list[Receipt], load: Workload, total: int, *, ordered: bool = True) -> list[Receipt]:
    """Raise unless records 0 to `total` each came once and intact. Return the receipts without that of record 0."""
    numbers = [receipt.number for receipt in receipts]
    if (numbers if ordered else sorted(numbers)) != list(range(total + 1)):
        missing, repeated = len(set(range(total + 1)) - set(numbers)), len(numbers) - len(set(numbers))
        how = f"{missing} are missing and {repeated} came again" if missing or repeated else "they are out of order"
        raise FlowError(f"{host} should have got {total} records, but {how}")
    for receipt in receipts:
        if receipt.checksum != zlib.crc32(load.payload(receipt.number)):
            raise FlowError(f"record {receipt.number} reached {host} with other bytes than were sent")
    return [receipt for receipt in receipts if receipt.number]
