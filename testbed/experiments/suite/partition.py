"""Sends a steady stream to two consumers, cuts one of them off for a while, and measures how it catches up."""

import itertools
import time
from typing import Any

from iceflow.testbed.experiments.lab import Lab, Row
from iceflow.testbed.experiments.traffic.series import arrivals
from iceflow.testbed.experiments.traffic.transfer import Transfer
from iceflow.testbed.experiments.traffic.workload import Workload

RATE = 100
RECORD_BYTES = 6000
STEP_SECONDS = 0.1

_SIDES = {"near": "b", "far": "d"}
_UP_TO_DATE_SECONDS = 0.25


def measure(lab: Lab) -> dict[str, Any]:
    settings = {"rate": RATE, "record_bytes": RECORD_BYTES, "step_seconds": STEP_SECONDS}
    return {"settings": settings, "rows": [lab.trial(_once, cut_seconds=1 if lab.quick else 5)]}


def _once(lab: Lab, cut_seconds: int) -> Row:
    margin = 1 if lab.quick else 4
    with lab.bundled("chain") as network:
        transfer = Transfer(network, "a", Workload(RECORD_BYTES, steps=[(RATE, cut_seconds + 2 * margin)]))
        transfer.by_iceflow(list(_SIDES.values()))
        transfer.begin()
        transfer.wait(margin)
        network.cut("b:c")
        cut = time.monotonic()
        transfer.wait(margin + cut_seconds)
        network.heal("b:c")
        healed = time.monotonic()
        receipts = transfer.finish()
    far = receipts[_SIDES["far"]]
    resumed = min((receipt.arrived for receipt in far if receipt.arrived > healed), default=healed)
    behind = [receipt.arrived for receipt in far if receipt.arrived - receipt.due > _UP_TO_DATE_SECONDS]
    return {
        "records": len(far),
        "cut_at": round(cut - transfer.began, 2),
        "healed_at": round(healed - transfer.began, 2),
        "resumed_after_seconds": round(resumed - healed, 2),
        "caught_up_after_seconds": round(max([healed, *behind]) - healed, 2),
        "worst_latency_seconds": {
            side: round(max(receipt.arrived - receipt.due for receipt in receipts[host]), 2)
            for side, host in _SIDES.items()
        },
        "arrivals": {side: arrivals(receipts[host], transfer.began, STEP_SECONDS) for side, host in _SIDES.items()},
    }


def draw(result: dict[str, Any], figure: Any) -> None:
    (row,) = result["rows"]
    axes = figure.subplots()
    axes.axvspan(row["cut_at"], row["healed_at"], color="0.9", label="the link is cut")
    for side, counts in row["arrivals"].items():
        times = [STEP_SECONDS * n for n in range(len(counts) + 1)]
        axes.plot(times, [0, *itertools.accumulate(counts)], label=f"on the {side} side")
    axes.plot([0, row["records"] / RATE], [0, row["records"]], ":", color="black", label="offered")
    axes.set(xlabel="seconds", ylabel="records received")
    axes.legend()
