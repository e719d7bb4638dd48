"""`iceflow scale`, `drain`, `replace` and `revoke`: commands that change a running application, with an admin key."""

from typing import Any

import click

from iceflow.cli.options import access_options, with_console


@click.command()
@access_options
@click.argument("actor")
@click.argument("instances", metavar="N")
def scale(actor: str, instances: str, **access: Any) -> None:
    """Change an actor to N instances while it runs. Needs an admin key.

    Returns when that is done. An actor with a `min` and a `max` keeps the count until N is `auto`.
    """
    from iceflow.monitor.figures import some

    count = int(instances) if instances.isdecimal() and len(instances) < 10 else None
    if not count and instances != "auto":
        raise click.BadParameter(f"{instances!r} is neither a number from 1 nor `auto`", param_hint="N")
    with_console(access, lambda console: console.scale(actor, count))
    click.echo(f"{actor} has {some(count, 'instance')}" if count else f"{actor} is scaled automatically")


@click.command()
@access_options
@click.argument("node")
@click.option("--to", metavar="NODE", help="Move them all to this node, or refuse if it cannot take them all.")
def drain(node: str, to: str | None, **access: Any) -> None:
    """Move a node's instances and backups, and the coordinator's role, to other nodes. Needs an admin key.

    Returns when the node can be switched off. It takes no instances until it has been started again.
    """
    with_console(access, lambda console: console.drain(node, to))
    click.echo(f"node {node} is drained, and can be switched off")


@click.command()
@access_options
@click.argument("nodes", metavar="NODE...", nargs=-1, required=True)
@click.option("--accept-loss", is_flag=True, help="Go on even where state or records are lost with those nodes.")
def replace(nodes: tuple[str, ...], accept_loss: bool, **access: Any) -> None:
    """Give up a node that is lost, so that other nodes take over its instances. Needs an admin key.

    Backups take over, and an instance without one is rebuilt. If that would lose anything, the command says what, and
    refuses. It needs no majority, so make sure that the node is off, and not merely cut off.
    """
    with_console(access, lambda console: console.replace(nodes, accepts_loss=accept_loss))
    for node in nodes:
        click.echo(f"node {node} is replaced; if it comes back, it is a spare")


@click.command()
@access_options
@click.argument("node")
@click.option(
    "--drain-seconds",
    default=30.0,
    type=click.FloatRange(min=0),
    metavar="N",
    help="How long the node's instances may take to move away first; 0 revokes at once.  [default: 30]",
)
def revoke(node: str, drain_seconds: float, **access: Any) -> None:
    """Void all keys that have been issued to NODE so far. Needs an admin key.

    They open nothing that is made afterwards, and nobody accepts what they sign. The node is drained first.
    """
    with_console(access, lambda console: console.revoke(node, drain_seconds))
    click.echo(f"node {node} is revoked")
