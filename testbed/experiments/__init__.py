"""Experiments that test IceFlow's claims on emulated networks. docs/experiments.md has their results.

`suite` has the experiments, `lab` makes their networks, and `traffic` sends their records.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from iceflow.testbed.experiments.lab import Lab

_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "font.size": 9,
    "grid.alpha": 0.3,
    "svg.fonttype": "none",
    "svg.hashsalt": "iceflow",
}


def run(name: str, lab: "Lab") -> dict[str, Any]:
    """Run an experiment and return its result, ready for JSON. Raise `FlowError` if any output was wrong."""
    measured = _module(name).measure(lab)
    return {"v": 1, "experiment": name} | lab.conditions() | dict(measured)


def plot(result: dict[str, Any], path: Path) -> None:
    """Draw the result of an experiment. This needs matplotlib."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        _module(result["experiment"]).draw(result, figure)
        figure.savefig(path, metadata={"Date": None})


def _module(name: str) -> Any:
    return import_module(f"{__name__}.suite.{name.replace('-', '_')}")
