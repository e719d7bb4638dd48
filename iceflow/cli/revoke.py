"""`iceflow revoke`."""

from typing import Any

import click

from iceflow.cli.options import access_options, open_console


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
    import asyncio

    async def ask() -> None:
        async with open_console(**access) as console:
            await console.revoke(node, drain_seconds)

    asyncio.run(ask())
    click.echo(f"node {node} is revoked")
