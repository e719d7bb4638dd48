"""`iceflow tap`."""

import json
import sys
from typing import Any

import click

from iceflow.cli.options import access_options, open_console
from iceflow.model.printable import harmless


@click.command()
@access_options
@click.argument("actor")
@click.option("--tags", is_flag=True, help="Put the instance, the output and the tag before each record.")
def tap(actor: str, tags: bool, **access: Any) -> None:
    """Print what an actor sends, one record a line, without holding it back.

    It starts at the oldest output that `retain` has kept, or else now. Records are JSON where they can be.
    If output was gone before it could be printed, it says so, goes on, and exits with 1.
    """
    import asyncio

    from iceflow.model.tags import tag_words

    async def watch() -> None:
        async with open_console(**access) as console:
            async for batch in console.tap(actor):
                tag = b" ".join(tag_words(batch.tag)).decode()
                lead = "".join(f"{harmless(str(part))}\t" for part in (batch.instance, batch.output, tag) if tags)
                sys.stdout.writelines(f"{lead}{format_record(record)}\n" for record in batch.records)
                sys.stdout.flush()

    asyncio.run(watch())


def format_record(record: Any) -> str:
    from iceflow.io.plain_values import UNWRITABLE, to_plain

    try:
        record = to_plain(record)  # also where JSON then fails, since Python shortens long arrays and tables
        text = json.dumps(record, ensure_ascii=False)
        return text if text.isprintable() else json.dumps(record)
    except UNWRITABLE:
        return harmless(ascii(record).replace("\n", " "))
