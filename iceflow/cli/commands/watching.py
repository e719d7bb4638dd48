"""`iceflow status`, `top`, `tap` and `fetch`: the commands that look at a running application and change nothing."""

import json
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from iceflow.cli.options import access_options, with_console
from iceflow.model.errors import IceFlowError
from iceflow.model.printable import harmless, harmless_message

if TYPE_CHECKING:
    from iceflow.cluster.console import Console
    from iceflow.monitor.analysis.history import Snapshot
    from iceflow.monitor.report_rows import Report


@click.command()
@access_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in the shape of --report.")
def status(as_json: bool, **access: Any) -> None:
    """Show the nodes and instances of a running application, its problems, and what limits it."""
    from iceflow.monitor.analysis.history import measure

    snapshot = with_console(access, lambda console: measure(console.report, with_rates=False))
    click.echo(json.dumps(snapshot.as_json(), indent=2) if as_json else _status_text(snapshot))


def _status_text(snapshot: "Snapshot") -> str:
    from iceflow.monitor.health import problem_line
    from iceflow.monitor.text import aligned

    report = snapshot.report
    heading = [f"{report['app']}: {snapshot.state}, coordinated by {report['founder']}", snapshot.diagnosis.sentence]
    problems = "\n".join(map(problem_line, snapshot.problems))
    grids = ([list(rows[0]), *(row.values() for row in rows)] for rows in _status_tables(report) if rows)
    tables = ("\n".join(aligned([[*map(harmless, row)] for row in grid])) for grid in grids)
    settings = "\n".join(f"{harmless(name)} = {format_record(value)}" for name, value in report["settings"].items())
    failures = map(harmless_message, report["failures"])
    return "\n\n".join(filter(None, ["\n".join(map(harmless, heading)), problems, *tables, settings, *failures]))


def _status_tables(report: "Report") -> list[list[dict[str, str]]]:
    """Return the rows of the nodes, the instances and the takeovers. Each row has its cells by their headings."""
    from iceflow.cluster.status import COUNTS
    from iceflow.monitor import tables
    from iceflow.monitor.report_rows import is_alive, rows_of, state_of

    def titled(cells: dict[tables.TableColumn, str]) -> dict[str, str]:
        return {column.title: text for column, text in cells.items()}

    nodes, instances, copies = [], [], tables.copy_cells(report)
    for name, node in report["nodes"].items():
        alive = ("yes" if node["alive"] else "no") + (", drained" if node.get("drained") else "")
        labels = {"labels": tables.labels_of(node)} if tables.has_labels(report) else {}
        process = {"pid": str(node["pid"] or "-"), "dropped packets": tables.dropped_packets(node)}
        nodes.append({"node": name, "alive": alive} | titled(tables.vote_cells(report, name)) | labels | process)
    for instance, row in rows_of(report).items():
        place = {"instance": str(instance), "node": row["node"] or "-", "state": state_of(report, row)}
        counts = {c.replace("_", " "): f"{row[c]:,}" if is_alive(report, row["node"]) else "-" for c in COUNTS}
        instances.append(place | counts | titled(copies[instance]))
    return [nodes, instances, [*map(titled, tables.takeover_cells(report))]]


@click.command()
@access_options
@click.option("--once", is_flag=True, help="Print one plain frame, as when the output is no terminal.")
def top(once: bool, **access: Any) -> None:
    """Watch the rates and queues of a running application, and what limits it."""
    from iceflow.monitor.analysis.history import measure
    from iceflow.monitor.terminal.frame import frame_of

    if os.isatty(1) and os.environ.get("TERM") != "dumb" and not once:
        with_console(access, _keep_showing)
    else:
        head, body = frame_of(with_console(access, lambda console: measure(console.report)))
        click.echo("\n".join(line.text for line in (*head, *body)))


async def _keep_showing(console: "Console") -> None:
    """Redraw the screen every second, until the user quits."""
    import asyncio

    from iceflow.monitor.analysis.history import SAMPLE_SECONDS, History, follow
    from iceflow.monitor.terminal.screen import Screen

    async def keep_current() -> None:
        nonlocal console
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            console = await console.reopened()

    logging.disable()  # a log line would be written across the frame, and the frame shows the same trouble
    quitting = asyncio.Event()
    with Screen(quitting.set) as screen:
        jobs = (quitting.wait(), keep_current(), follow(lambda: console.report(), History(), screen.show))
        ended, others = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
        for job in others:
            job.cancel()
    for job in ended:
        job.result()


@click.command()
@access_options
@click.argument("actor")
@click.option("--tags", is_flag=True, help="Put the instance, the output and the tag before each record.")
@click.option("--since", metavar="WHEN", help="Begin at the start, now, or a length of time ago, such as 5min.")
def tap(actor: str, tags: bool, since: str | None, **access: Any) -> None:
    """Print what an actor sends, one record a line, without holding it back.

    It starts at the oldest output that `retain` has kept, or else now. Records are JSON where they can be.
    If output was gone before it could be printed, it says so, goes on, and exits with 1.
    With --since it stops there instead.
    """
    from iceflow.model.tags import tag_words
    from iceflow.stream.consuming.gaps import parse_since

    beginning = None if since is None else parse_since(since, "--since")

    async def print_records(console: "Console") -> None:
        async for batch in console.tap(actor, beginning):
            tag = b" ".join(tag_words(batch.tag)).decode()
            prefix = "".join(f"{harmless(str(part))}\t" for part in (batch.instance, batch.output, tag) if tags)
            sys.stdout.writelines(f"{prefix}{format_record(record)}\n" for record in batch.records)
            sys.stdout.flush()

    with_console(access, print_records)


@click.command(context_settings={"ignore_unknown_options": True})  # so that KEY can be a negative number
@access_options
@click.argument("actor")
@click.argument("key", required=False)
def fetch(actor: str, key: str | None, **access: Any) -> None:
    """Print the latest record of an actor that has `index`, or the latest pair with this KEY, as JSON.

    KEY is JSON, or else a string: 17 is a number, and '"17"' is a string. If there is no such record, it exits with 1.
    """
    from iceflow.codec.plain_values import as_json_value

    spelling = read_key_argument(key, access["app"], actor)
    records = with_console(access, lambda console: console.fetch(actor, spelling))
    if not records:
        raise IceFlowError(f"{actor!r} keeps no record{'' if key is None else missing_key(key)}")
    click.echo(format_record(as_json_value(records[0])))


def read_key_argument(key: str | None, *other_arguments: str) -> bytes:
    """Return the spelling of a KEY. Its command lets unknown options through as arguments, so this refuses those."""
    from iceflow.stream.index.keys import LATEST, read_key, spell_key

    value = None if key is None else read_key(os.fsencode(key))
    for word in (*other_arguments, key if value == key else None):
        if word and word.startswith("-") and word != "-":
            raise click.UsageError(f"No such option: {word}. To give a KEY like this, write it as a JSON string.")
    if (spelling := LATEST if key is None else spell_key(value)) is None:
        raise click.UsageError("KEY is nested too deeply to be a key.")
    return spelling


def missing_key(key: str) -> str:
    """Return the end of a message that says that nothing was found for a KEY."""
    from iceflow.stream.index.keys import read_key

    value = read_key(os.fsencode(key))
    hint = "" if isinstance(value, str) else f"; for the string, write '{json.dumps(key)}'"
    return f" with the key {format_record(value)}{hint}"


def format_record(record: Any) -> str:
    """Return the record as one line that is safe to print: JSON if possible, and otherwise its `repr`."""
    from iceflow.codec.plain_values import UNWRITABLE, to_plain

    try:
        record = to_plain(record)  # this helps the `repr` too, which would abbreviate long arrays and tables
        text = json.dumps(record, ensure_ascii=False)
        return text if text.isprintable() else json.dumps(record)
    except UNWRITABLE:
        return harmless(ascii(record).replace("\n", " "))
