"""Measures goodput at different delays and loss rates.

IceFlow and each variant of TCP run at the same time, each over a link of its own with the same qualities.
"""

from typing import Any

from iceflow.testbed.experiments.lab import Lab, Row
from iceflow.testbed.experiments.traffic.series import draw_transports
from iceflow.testbed.experiments.traffic.transfer import Transfer, tcp_controls
from iceflow.testbed.experiments.traffic.workload import Workload

MBITS = 20
RECORD_BYTES = 20_000
ROUND_TRIP_MS = 40  # while the loss varies

_CASES = [(ms, loss) for loss in (0, 1) for ms in (10, ROUND_TRIP_MS, 100, 200)]
_CASES += [(ROUND_TRIP_MS, loss) for loss in (2, 3, 5)]


def measure(lab: Lab) -> dict[str, Any]:
    cases = [(ROUND_TRIP_MS, 1)] if lab.quick else _CASES
    return {
        "settings": {"mbits": MBITS, "record_bytes": RECORD_BYTES, "seconds": _seconds(lab)},
        "rows": [lab.trial(_once, round_trip_ms=ms, loss_percent=loss) for ms, loss in cases],
    }


def _seconds(lab: Lab) -> int:
    return 1 if lab.quick else 8


def _once(lab: Lab, round_trip_ms: int, loss_percent: float) -> Row:
    controls = tcp_controls() if lab.has_ip else []
    link = f"delay={round_trip_ms / 2}ms bw={MBITS} loss={loss_percent}"
    with lab.network({f"a:{host}": link for host in ("iceflow", *controls)}) as network:
        transfer = Transfer(network, "a", Workload(RECORD_BYTES, burst=10**9))
        transfer.by_iceflow(["iceflow"])
        for control in controls:
            transfer.by_tcp(control, control)
        transfer.begin()
        receipts = transfer.cut_short(_seconds(lab))
    bits = {host: 8 * RECORD_BYTES * len(some) / (some[-1].arrived - transfer.began) for host, some in receipts.items()}
    return {"goodput_mbits": {host: round(rate / 1e6, 2) for host, rate in bits.items()}}


def draw(result: dict[str, Any], figure: Any) -> None:
    panels = [
        ("No loss", "loss_percent", 0, "round_trip_ms", "round trip, ms"),
        ("1% loss", "loss_percent", 1, "round_trip_ms", "round trip, ms"),
        (f"Round trip of {ROUND_TRIP_MS} ms", "round_trip_ms", ROUND_TRIP_MS, "loss_percent", "loss each way, %"),
    ]
    for axes, (title, fixed, value, varied, label) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        draw_transports(axes, [row for row in result["rows"] if row[fixed] == value], varied, "goodput_mbits")
        axes.set(title=title, xlabel=label, ylim=(0, MBITS))
    figure.axes[0].set_ylabel(f"goodput on a link of {MBITS}, Mbit/s")
    figure.legend(handles=figure.axes[2].lines, loc="outside lower center", ncols=3, frameon=False)
