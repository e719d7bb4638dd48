"""`iceflow check` and `iceflow graph`: the commands that load a target without running it."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from iceflow.cli.options import PATH, drop_option, target_options
from iceflow.model.errors import ConfigError

if TYPE_CHECKING:
    from iceflow.config.draft import Draft
    from iceflow.model.graph import Edge, Graph
    from iceflow.runtime.actors.program import Program

_workers_option = click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="How many workers a worker program has."
)


@click.command()
@target_options
@click.option("--state", metavar="DIR", type=PATH, help="Show what --upgrade would do with the state in DIR.")
@drop_option
@_workers_option
def check(target: str, params: dict[str, str], state: Path | None, drop: tuple[str, ...], workers: int | None) -> None:
    """Check TARGET and its files, and print its graph.

    TARGET is a bundled app's name, a YAML file or a Python file. Nothing is run. Required parameters that are not
    given are listed, and what depends on them is left unchecked.

    With --state, it also shows what an upgrade would keep, start and drop, and exits with 2 if that would be refused.
    The state is not changed, and may be in use.
    """
    from iceflow.config.target import load_draft
    from iceflow.io.host_flags import checking_only

    if drop and state is None:
        raise click.UsageError("--drop is about stored state; give --state too")
    if state is not None and workers is None:
        from iceflow.store.layout import RunSummary

        run = RunSummary.load(state) if state.is_dir() else None
        workers = None if run is None else len(run.nodes)
    draft = load_draft(target, params, workers)
    if state is not None and (draft.program is None or draft.needed):
        raise ConfigError(f"an upgrade depends on all the parameters; add {draft.needed_flags()}")
    if draft.program is None:
        click.echo(f"{draft.app}: no mistakes so far; its graph depends on parameters that were not given")
    else:
        with checking_only():
            for actor in draft.program.graph.actors:
                draft.program.check(actor)
        click.echo("\n".join([*_summary(draft.program.graph), *_columns(draft.program)]))
    for node in {**draft.nodes, **draft.labels}:
        click.echo(_node(draft, node))
    if draft.needed:
        click.echo(f"still needed: {draft.needed_flags()}")
    if state is not None and draft.program is not None:
        from iceflow.local.upgrade_preview import preview_upgrade

        lines, refusal = preview_upgrade(state, draft.program, drop)
        click.echo("\n".join(lines))
        if refusal is not None:
            raise refusal


def _node(draft: "Draft", node: str) -> str:
    """Describe an entry of `nodes:`. Labels that it lacks are no mistake, since the daemon may get them as flags."""
    from iceflow.model.labels import all_of, label_flags, missing

    assert draft.program is not None
    instances, labels = draft.nodes.get(node), draft.labels.get(node, ())
    parts = ["any actors" if instances is None else ", ".join(map(str, instances)) or "no actors listed"]
    if labels:
        parts.append(f"has {', '.join(labels)}")
    required = all_of(*(draft.program.graph.actors[instance.actor].requires for instance in instances or ()))
    if lacking := missing(required, labels):
        parts.append(f"needs {label_flags(lacking)}")
    return f"node {node}: {'; '.join(parts)}"


def _summary(graph: "Graph") -> list[str]:
    from iceflow.monitor.figures import some
    from iceflow.monitor.text import aligned

    rows = []
    for actor in graph.actors.values():
        span = f"..{actor.max_instances}" if actor.max_instances > actor.instances else ""
        edges = ", ".join(_edge(graph, edge) for edge in graph.edges_into(actor.name).values())
        notes = (
            f"from {edges}" if edges else "starts when all is ready" if actor.starts_when_ready else "",
            f"requires {', '.join(actor.requires)}" if actor.requires else "",
            some(actor.replicas, "replica") if actor.replicas else "",
        )
        rows.append((actor.name, f"x{actor.instances}{span}", actor.kind, "; ".join(filter(None, notes))))
    table = [f"  {line}" for line in aligned(rows)]
    return [f"{graph.name}: {some(len(rows), 'actor')}, {some(len(graph.ids), 'instance')}", *table]


def _columns(program: "Program") -> list[str]:
    from iceflow.compile.passes.columns import column_use

    steps, exits = column_use(program)
    lines = [f"on columns: {', '.join(steps)}"] if steps else []
    for step, makers in exits.items():
        cause = f"after {', '.join(makers)}" if makers else "because of its when_full"
        lines.append(f"leaves columns for rows at {step}, {cause}")
    return lines


def _edge(graph: "Graph", edge: "Edge") -> str:
    from iceflow.monitor.figures import notable_ports

    output, into = notable_ports(graph, edge)
    output, to = output and f".{output}", into and f" to {into}"
    return f"{edge.source}{output}{to} ({edge.link}{', feedback' if edge.feedback else ''})"


@click.command()
@target_options
@click.option("-o", "--output", metavar="FILE.svg", type=PATH, help="Write it here. Default: standard output.")
@_workers_option
def graph(target: str, params: dict[str, str], output: Path | None, workers: int | None) -> None:
    """Draw the flowgraph of TARGET, as SVG.

    Nothing is run, and no input is read. Required parameters may be left out unless the graph depends on them.
    """
    from iceflow.config.target import load_draft
    from iceflow.monitor.page.drawing import draw_graph

    output = None if str(output) == "-" else output
    if output is not None and output.suffix.lower() != ".svg":
        raise ConfigError(f"the drawing is SVG, so {output} is no name for it; give a file that ends in .svg")
    with contextlib.redirect_stdout(sys.stderr):  # keep whatever the target prints out of the drawing
        draft = load_draft(target, params, workers)
    if draft.program is None:
        raise ConfigError(f"the graph of {draft.app} depends on parameters; add {draft.needed_flags()}")
    drawing = draw_graph(draft.program.graph).encode()
    if output is None:
        click.echo(drawing, nl=False)
        return
    try:
        output.write_bytes(drawing)
    except OSError as error:
        raise ConfigError(f"the drawing cannot be written to {output}: {error.strerror}") from None
