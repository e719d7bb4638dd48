"""`iceflow check`: find the mistakes in a target without running it."""

from typing import TYPE_CHECKING

import click

from iceflow.cli.options import target_options

if TYPE_CHECKING:
    from iceflow.model.graph import Edge, Graph


@click.command()
@target_options
def check(target: str, params: dict[str, str]) -> None:
    """Check TARGET and its files, and print its graph.

    TARGET is a bundled app's name, a YAML file or a Python file. Nothing is run. Required parameters that are not
    given are listed, and what depends on them is left unchecked.
    """
    from iceflow.config.target import flags_for, load_draft
    from iceflow.io.node_signals import checking_only

    draft = load_draft(target, params)
    if draft.program is None:
        click.echo(f"{draft.app}: no mistakes so far; its graph depends on parameters that were not given")
    else:
        with checking_only():
            for actor in draft.program.graph.actors:
                draft.program.check(actor)
        click.echo("\n".join(_summary(draft.program.graph)))
    for node, instances in draft.nodes.items():
        click.echo(f"node {node}: {', '.join(map(str, instances)) or 'no actors listed'}")
    if draft.needed:
        click.echo(f"still needed: {flags_for(draft.needed)}")


def _summary(graph: "Graph") -> list[str]:
    from iceflow.monitor.figures import some
    from iceflow.monitor.text import aligned

    rows = []
    for actor in graph.actors.values():
        span = f"..{actor.max_instances}" if actor.max_instances > actor.instances else ""
        edges = ", ".join(_edge(graph, edge) for edge in graph.edges_into(actor.name).values())
        rows.append((actor.name, f"x{actor.instances}{span}", actor.kind, f"from {edges}" if edges else ""))
    table = [f"  {line}" for line in aligned(rows)]
    return [f"{graph.name}: {some(len(rows), 'actor')}, {some(len(graph.ids), 'instance')}", *table]


def _edge(graph: "Graph", edge: "Edge") -> str:
    public = graph.actors[edge.source].public
    output = f".{edge.output}" if len(public) > 1 and edge.output in public else ""
    to = f" to {edge.input}" if len(graph.actors[edge.target].inputs) > 1 else ""
    return f"{edge.source}{output}{to} ({edge.link}{', feedback' if edge.feedback else ''})"
