"""`iceflow scale`."""

from typing import Any

import click

from iceflow.cli.options import access_options, open_console


@click.command()
@access_options
@click.argument("actor")
@click.argument("instances", metavar="N")
def scale(actor: str, instances: str, **access: Any) -> None:
    """Change an actor to N instances while it runs. Needs an admin key.

    Returns when that is done. An actor with a `min` and a `max` keeps the count until N is `auto`.
    """
    import asyncio

    from iceflow.monitor.figures import some

    count = int(instances) if instances.isdecimal() and len(instances) < 10 else None
    if not count and instances != "auto":
        raise click.BadParameter(f"{instances!r} is neither a number from 1 nor `auto`", param_hint="N")

    async def ask() -> None:
        async with open_console(**access) as console:
            await console.scale(actor, count)

    asyncio.run(ask())
    click.echo(f"{actor} has {some(count, 'instance')}" if count else f"{actor} is scaled automatically")
