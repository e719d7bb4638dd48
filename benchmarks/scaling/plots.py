"""Plots over time. They need matplotlib, which the `plot` extra installs."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import WORK


def add_plot_option(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--plot", type=Path, default=WORK / f"{name}.png", help="where to write the plot")


@contextlib.contextmanager
def plotted(path: Path, title: str, *labels: str) -> Iterator[list[Axes]]:
    """Yield a panel for each label, over one time axis, and then save the plot. Labelled lines get a legend."""
    figure = Figure(figsize=(7.2, 1.6 + 1.5 * len(labels)), dpi=90, layout="constrained")
    panels = list(figure.subplots(len(labels), sharex=True, squeeze=False)[:, 0])
    yield panels
    for panel, label in zip(panels, labels, strict=True):
        panel.set_ylabel(label)
        panel.grid(alpha=0.25)
        panel.margins(x=0)
        panel.spines[["top", "right"]].set_visible(False)
        if panel.get_yscale() == "linear":
            panel.set_ylim(bottom=0)
    panels[0].set_title(title)
    panels[-1].set_xlabel("seconds")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"The plot is in {path}")
