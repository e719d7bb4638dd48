"""`iceflow status`."""

import json
from typing import Any

import click

from iceflow.cli.options import access_options, open_console


@click.command()
@access_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in the shape of --report.")
def status(as_json: bool, **access: Any) -> None:
    """Show the nodes and instances of a running application, its problems, and what limits it."""
    import asyncio

    from iceflow.monitor.analysis.history import measure

    async def ask() -> dict[str, Any]:
        async with open_console(**access) as console:
            return (await measure(console.report, with_rates=False)).as_json()

    report = asyncio.run(ask())
    click.echo(json.dumps(report, indent=2) if as_json else _describe(report))


def _describe(report: dict[str, Any]) -> str:
    from iceflow.cluster.report import COUNTS
    from iceflow.model.printable import harmless, harmless_message
    from iceflow.monitor.health import describe
    from iceflow.monitor.report_rows import state_of
    from iceflow.monitor.text import aligned

    state = "failed" if report["failures"] else "done" if report["done"] else "running"
    problems = "\n".join(harmless(f"{problem['kind']}: {describe(problem)}") for problem in report["problems"])
    nodes = [["node", "alive", "pid", "dropped packets"]]
    for name, node in report["nodes"].items():
        drops = ", ".join(f"{reason} {count}" for reason, count in sorted(node["drops"].items()))
        alive = "yes" if node["alive"] else "no"
        nodes.append(
            [name, f"{alive}, drained" if node.get("drained") else alive, str(node["pid"] or "-"), drops or "-"]
        )
    instances = [["instance", "node", "state", *(count.replace("_", " ") for count in COUNTS)]]
    for actor, spec in report["actors"].items():
        for row in spec["instances"]:
            alive = report["nodes"].get(row["node"], {}).get("alive")
            counts = (f"{row[count]:,}" if alive else "-" for count in COUNTS)
            instances.append([f"{actor}/{row['instance']}", row["node"] or "-", state_of(report, row), *counts])
    heading = [f"{report['app']}: {state}, founded by {report['founder']}", report["diagnosis"]["sentence"]]
    tables = ("\n".join(aligned([[*map(harmless, row)] for row in rows])) for rows in (nodes, instances))
    failures = map(harmless_message, report["failures"])
    return "\n\n".join(filter(None, ["\n".join(map(harmless, heading)), problems, *tables, *failures]))
