"""`iceflow top`."""

import logging
from typing import TYPE_CHECKING, Any

import click

from iceflow.cli.options import access_options, open_console

if TYPE_CHECKING:
    from iceflow.cluster.console import Console


@click.command()
@access_options
@click.option("--once", is_flag=True, help="Print one plain frame, as when the output is no terminal.")
def top(once: bool, **access: Any) -> None:
    """Watch the rates and queues of a running application, and what limits it."""
    import asyncio

    from iceflow.monitor.analysis.history import measure
    from iceflow.monitor.terminal.frame import frame_of
    from iceflow.monitor.terminal.screen import is_screen

    async def watch() -> None:
        async with open_console(**access) as console:
            if is_screen() and not once:
                await _keep_showing(console)
                return
            head, body = frame_of(await measure(console.report))
        click.echo("\n".join(line.text for line in (*head, *body)))

    asyncio.run(watch())


async def _keep_showing(console: "Console") -> None:
    import asyncio

    from iceflow.monitor.analysis.history import SAMPLE_SECONDS, History, follow
    from iceflow.monitor.terminal.screen import Screen

    async def keep_current() -> None:
        nonlocal console
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            console = await console.reopened()

    logging.disable()  # a line would be written across the frame, which tells of the same trouble
    left = asyncio.Event()
    with Screen(left.set) as screen:
        jobs = (left.wait(), keep_current(), follow(lambda: console.report(), History(), screen.show))
        ended, others = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
        for job in others:
            job.cancel()
    for job in ended:
        job.result()
