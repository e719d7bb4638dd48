"""Raises the load beyond what one instance can take, and compares scaling out to spare nodes with not scaling."""

from collections import defaultdict
from statistics import median
from typing import Any

from iceflow.testbed.experiments.lab import Lab, Row
from iceflow.testbed.experiments.traffic.series import arrivals, latency_ms
from iceflow.testbed.experiments.traffic.transfer import Transfer
from iceflow.testbed.experiments.traffic.workload import Receipt, Workload

WORK_SECONDS = 0.01  # each record sleeps this long, as if for a server, so instances do not compete for cores

_SPARES = ("s1", "s2", "s3")
_LAST_SECONDS = 5


def measure(lab: Lab) -> dict[str, Any]:
    rows = [lab.trial(_once, most_instances=most) for most in ([4] if lab.quick else [4, 1])]
    return {"settings": {"work_seconds": WORK_SECONDS, "steps": _load(lab).steps}, "rows": rows}


def _load(lab: Lab) -> Workload:
    return Workload(100, steps=[(50, 1), (200, 2)] if lab.quick else [(50, 6), (200, 20)])


def _once(lab: Lab, most_instances: int) -> Row:
    load = _load(lab)
    with lab.network({f"router:{host}": "delay=5ms bw=100" for host in ("a", "w", *_SPARES, "z")}) as network:
        transfer = Transfer(network, "a", load)
        transfer.by_iceflow(["z"], work_on="w", work_seconds=WORK_SECONDS, most_workers=most_instances)
        for host in _SPARES:
            transfer.add_spare(host)
        transfer.begin()
        receipts = transfer.finish(ordered=False)["z"]
    by_second: dict[int, list[Receipt]] = defaultdict(list)
    first_seen: dict[int, float] = {}
    for receipt in receipts:
        by_second[int(receipt.arrived - transfer.began)].append(receipt)
        first_seen.setdefault(receipt.worker, receipt.arrived - transfer.began)
    last_due = max(receipt.due for receipt in receipts)
    return {
        "records": len(receipts),
        "instances_began_at": [round(seconds, 1) for seconds in first_seen.values()],
        "worst_latency_seconds": round(max(receipt.arrived - receipt.due for receipt in receipts), 1),
        "final_latency_ms": latency_ms(receipt for receipt in receipts if receipt.due > last_due - _LAST_SECONDS),
        "arrivals": arrivals(receipts, transfer.began, 1),
        "latency_seconds": [
            round(median(receipt.arrived - receipt.due for receipt in by_second[n]), 3) if n in by_second else None
            for n in range(max(by_second) + 1)
        ],
    }


def draw(result: dict[str, Any], figure: Any) -> None:
    rate, latency = figure.subplots(1, 2)
    for row in result["rows"]:
        label = "one instance" if row["most_instances"] == 1 else f"1 to {row['most_instances']} instances"
        rate.stairs(row["arrivals"], baseline=None, label=label, linewidth=1.5)
        latency.plot([n + 0.5 for n in range(len(row["latency_seconds"]))], row["latency_seconds"], label=label)
    offered = [rate for rate, seconds in result["settings"]["steps"] for _ in range(seconds)]
    rate.stairs(offered, color="black", linestyle=":", label="offered")
    for number, began in enumerate(result["rows"][0]["instances_began_at"][1:]):
        latency.axvline(began, color="0.5", linestyle="--", label=None if number else "a new instance's first result")
    rate.set(xlabel="seconds", ylabel="results a second", ylim=(0, None))
    latency.set(xlabel="seconds", ylabel="median latency, seconds", ylim=(0, None))
    for axes in (rate, latency):
        axes.legend()
