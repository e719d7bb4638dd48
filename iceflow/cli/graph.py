"""`iceflow graph`."""

import contextlib
import sys
from pathlib import Path

import click

from iceflow.cli.options import PATH, target_options
from iceflow.model.errors import ConfigError


@click.command()
@target_options
@click.option("-o", "--output", metavar="FILE.svg", type=PATH, help="Write it here. Default: standard output.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="How many workers a worker program has.")
def graph(target: str, params: dict[str, str], output: Path | None, workers: int | None) -> None:
    """Draw the flowgraph of TARGET, as SVG.

    Nothing is run, and no input is read. Required parameters may be left out unless the graph depends on them.
    """
    from iceflow.config.target import flags_for, load_draft
    from iceflow.monitor.page.drawing import draw_graph

    to_file = output is not None and str(output) != "-"
    if output is not None and to_file and output.suffix.lower() != ".svg":
        raise ConfigError(f"the drawing is SVG, so {output} is no name for it; give a file that ends in .svg")
    with contextlib.redirect_stdout(sys.stderr):  # what the target prints as it loads is no part of the drawing
        draft = load_draft(target, params, workers)
    if draft.program is None:
        raise ConfigError(f"the graph of {draft.app} depends on parameters; add {flags_for(draft.needed)}")
    drawing = draw_graph(draft.program.graph).encode()
    if output is None or not to_file:
        click.echo(drawing, nl=False)
        return
    try:
        output.write_bytes(drawing)
    except OSError as error:
        raise ConfigError(f"the drawing cannot be written to {output}: {error.strerror}") from None
