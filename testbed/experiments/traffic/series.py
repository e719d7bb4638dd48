"""Statistics of receipts, and the plot lines that several experiments share."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from iceflow.testbed.experiments.lab import Row
from iceflow.testbed.experiments.traffic.workload import Receipt

STYLES = {
    "iceflow": {"label": "IceFlow", "color": "C0"},
    "cubic": {"label": "TCP CUBIC", "color": "C1"},
    "bbr": {"label": "TCP BBR", "color": "C2"},
}


def delays_ms(seconds: Iterable[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    shares = {"median": 0.5, "p95": 0.95}
    return {key: round(1000 * ordered[math.ceil(share * len(ordered)) - 1], 1) for key, share in shares.items()}


def latency_ms(receipts: Iterable[Receipt]) -> dict[str, float]:
    return delays_ms(receipt.arrived - receipt.due for receipt in receipts)


def arrivals(receipts: Sequence[Receipt], began: float, step: float) -> list[int]:
    """Return how many records arrived in each interval of `step` seconds."""
    counts = Counter(int((receipt.arrived - began) / step) for receipt in receipts)
    return [counts[n] for n in range(max(counts) + 1)]


def draw_transports(axes: Any, rows: Sequence[Row], x: str, y: str, scale: float = 1.0) -> None:
    """Draw a line for each transport that has a figure in `row[y]`."""
    for transport, style in STYLES.items():
        if points := sorted((row[x], row[y][transport] * scale) for row in rows if transport in row[y]):
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, **style)
