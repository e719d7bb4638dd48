"""Cuts off a host under a steady stream, and measures how soon results resume with two copies and with one."""

import asyncio
import itertools
import time
from typing import Any

from iceflow.cluster.console import connect
from iceflow.testbed.experiments.lab import APP, Lab, Row
from iceflow.testbed.experiments.traffic.series import arrivals, latency_ms
from iceflow.testbed.experiments.traffic.transfer import Transfer
from iceflow.testbed.experiments.traffic.workload import Workload
from iceflow.testbed.network import Network

RATE = 100
RECORD_BYTES = 1000
KEYS = 100
FAILOVER_SECONDS = 2
STEP_SECONDS = 0.1

_HOSTS = ("source", "state", "reader")
_CASES = ((2, "state"), (2, "source"), (1, "state"))  # the copies, and the host that is cut off
_UP_TO_DATE_SECONDS = 0.5


def measure(lab: Lab) -> dict[str, Any]:
    settings = {"rate": RATE, "record_bytes": RECORD_BYTES, "keys": KEYS, "failover_seconds": FAILOVER_SECONDS}
    rows = [lab.trial(_once, replicas=replicas, lost=lost) for replicas, lost in _CASES[: 1 if lab.quick else None]]
    return {"settings": settings | {"step_seconds": STEP_SECONDS}, "rows": rows}


def _once(lab: Lab, replicas: int, lost: str) -> Row:
    margin, cut_seconds = (1, FAILOVER_SECONDS) if lab.quick else (4, 8)
    with lab.network({f"router:{host}": "delay=5ms bw=100" for host in _HOSTS}) as network:
        transfer = Transfer(network, "source", Workload(RECORD_BYTES, steps=[(RATE, cut_seconds + 2 * margin)]))
        transfer.by_iceflow(["reader"], work_on="state", keys=KEYS, replicas=replicas, failover=FAILOVER_SECONDS)
        transfer.until(lambda: transfer.receipts("reader") and _has_copies(_report(network)), "the copies")
        transfer.begin()
        transfer.wait(margin)
        network.cut(f"router:{lost}")
        cut = time.monotonic()
        transfer.wait(margin + cut_seconds)
        if replicas > 1:
            transfer.until(lambda: transfer.receipts("reader")[-1].due > cut, "a takeover")
        network.heal(f"router:{lost}")
        healed = time.monotonic()
        receipts = transfer.finish(ordered=False)["reader"]
    resumed = min(receipt.arrived for receipt in receipts if receipt.due > cut)
    behind = [receipt.arrived for receipt in receipts if receipt.arrived - receipt.due > _UP_TO_DATE_SECONDS]
    return {
        "records": len(receipts),
        "cut_at": round(cut - transfer.began, 2),
        "healed_at": round(healed - transfer.began, 2),
        "resumed_after_seconds": round(resumed - cut, 2),
        "caught_up_after_seconds": round(max([resumed, *behind]) - cut, 2),
        "latency_before_ms": latency_ms(receipt for receipt in receipts if receipt.arrived < cut),
        "arrivals": arrivals(receipts, transfer.began, STEP_SECONDS),
    }


def _report(network: Network) -> dict[str, Any]:
    async def ask() -> dict[str, Any]:
        async with connect(APP, network.keys("router"), False, network.uri("router")) as console:
            return await console.report()

    return asyncio.run(ask())


def _has_copies(report: dict[str, Any]) -> bool:
    return len(report["voters"]) == len(_HOSTS) and not report["problems"]


def draw(result: dict[str, Any], figure: Any) -> None:
    axes, first = figure.subplots(), result["rows"][0]
    axes.axvspan(first["cut_at"], first["healed_at"], color="0.9", label="a host is cut off")
    for row, style in zip(result["rows"], ("-", "--", "-"), strict=False):
        times = [STEP_SECONDS * n for n in range(len(row["arrivals"]) + 1)]
        label = f"{'one copy' if row['replicas'] == 1 else 'two copies'}, without the host of the {row['lost']}"
        axes.plot(times, [0, *itertools.accumulate(row["arrivals"])], style, label=label)
    axes.plot([0, first["records"] / RATE], [0, first["records"]], ":", color="black", label="offered")
    axes.set(xlabel="seconds", ylabel="results received")
    axes.legend()
