"""`iceflow drain`."""

from typing import Any

import click

from iceflow.cli.options import access_options, open_console


@click.command()
@access_options
@click.argument("node")
def drain(node: str, **access: Any) -> None:
    """Move a node's instances, and the founder's role, to other nodes. Needs an admin key.

    Returns when the node can be switched off. It takes no instances until it has been started again.
    """
    import asyncio

    async def ask() -> None:
        async with open_console(**access) as console:
            await console.drain(node)

    asyncio.run(ask())
    click.echo(f"node {node} is drained, and can be switched off")
