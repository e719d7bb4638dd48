"""Where the server behind `--http` gets its reports.

A daemon serves the page itself, and asks the other nodes for their status. `iceflow run` serves it from a separate
process, which reads the reports from a file. The server is imported only when it is needed, since that is slow.
"""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from iceflow.cluster.status import Statuses, Survey
from iceflow.node.node import Node
from iceflow.store import disk
from iceflow.stream.session import answer_of

_POST_SECONDS = 0.25


async def serve_reports(listener: socket.socket, node: Node, failure: Callable[[], Exception | None]) -> None:
    """Serve reports on the whole run from one node. `failure()` returns the error that has stopped it, if any."""
    from iceflow.monitor.http.server import MonitorServer

    async def ask() -> dict[str, Any]:
        """This does not use `Node.survey`, which would cancel or replace the survey of the final counts."""
        statuses: Statuses = {}
        if (membership := node.membership) is not None:
            others = [name for name in membership.nodes if name != node.settings.name]
            statuses = await answer_of(partial(Survey, membership.network, others))
        return _report(node, statuses, failure())

    await MonitorServer(_report(node, {}, failure())).serve(listener, ask)


def _report(node: Node, statuses: Statuses, failure: Exception | None) -> dict[str, Any]:
    failures = [str(failure)] if failure else []
    if (membership := node.membership) is None:
        return node.report() | {"founder": None, "failures": failures}
    nodes = sorted({node.settings.name, *membership.nodes, *statuses})
    report = node.report({name: statuses.get(name) for name in nodes})
    failures = list(dict.fromkeys([*membership.flowgraph.failures(membership.plan.replaced).values(), *failures]))
    return report | {"founder": membership.identity.coordinator, "failures": failures}


class ReportFile:
    """Passes the latest report of an `iceflow run` to the server. It is a file, so the writer never waits."""

    def __init__(self, listener: socket.socket, path: Path) -> None:
        self.listener = listener
        self._path = path
        self._due = 0.0

    def post(self, report: Callable[[], Mapping[str, Any]]) -> None:
        """Write `report()` to the file, unless that was done a moment ago."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _POST_SECONDS
            with contextlib.suppress(OSError):
                disk.replace_file(self._path, json.dumps(report()).encode(), durable=False)

    async def serve(self) -> None:
        """Run the server. This is the main function of a child process."""
        from iceflow.monitor.http.server import MonitorServer

        await MonitorServer(await self._read()).serve(self.listener, self._read)

    async def _read(self) -> Any:
        while True:
            with contextlib.suppress(FileNotFoundError):
                return json.loads(self._path.read_text())
            await asyncio.sleep(_POST_SECONDS)
