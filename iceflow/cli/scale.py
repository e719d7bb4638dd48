"""`iceflow scale`."""

from typing import Any

import click

from iceflow.cli.options import access_options


@click.command()
@access_options
@click.argument("actor")
@click.argument("instances", metavar="N", type=click.IntRange(1, 2**16))
def scale(actor: str, instances: int, **access: Any) -> None:
    """Ask the founder for N instances of an actor. Needs an admin key.

    This version refuses any change to a running actor's count.
    """
    import asyncio

    from iceflow.node.console import open_console

    async def ask() -> None:
        async with open_console(**access) as console:
            await console.scale(actor, instances)

    asyncio.run(ask())
    click.echo(f"{actor} has {instances} instance{'s' * (instances != 1)}")
