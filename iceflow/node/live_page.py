"""Where the server of `--http` gets its reports: a daemon asks its peers, and a local run leaves them in a file."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from iceflow.cluster.report import Statuses, Survey
from iceflow.node.node import Node
from iceflow.store import disk
from iceflow.stream.session import Session, answer_of

_POST_SECONDS = 0.25


class NodeReports:
    """The whole application as one node knows it. `failure` gives what has stopped this node, if anything has."""

    def __init__(self, node: Node, session: Session, failure: Callable[[], Exception | None]) -> None:
        self._node = node
        self._session = session
        self._failure = failure

    async def serve(self, listener: socket.socket) -> None:
        from iceflow.monitor.http.server import MonitorServer

        await MonitorServer(self._report({})).serve(listener, self._ask)

    async def _ask(self) -> dict[str, Any]:
        """With a survey of its own: `Node.survey` would cancel, or stand in for, the one at the flow's end."""
        node, session = self._node, self._session
        if node.membership is None or node.names is None:
            return self._report({})
        others = [name for name in node.membership.nodes if name != node.settings.name]
        return self._report(await answer_of(partial(Survey, session.endpoint, session.trust, node.names, others)))

    def _report(self, statuses: Statuses) -> dict[str, Any]:
        node, membership = self._node, self._node.membership
        failures = [str(failure)] if (failure := self._failure()) else []
        if membership is None:
            return node.report() | {"founder": None, "failures": failures}
        nodes = sorted({node.settings.name, *membership.nodes, *statuses})
        report = node.report({name: statuses.get(name) for name in nodes})
        failures = list(dict.fromkeys([*membership.flowgraph.failures().values(), *failures]))
        return report | {"founder": membership.coordinator_node, "failures": failures}


class ReportFile:
    """The latest report of a local run. It is a file, so that the writer never waits for the reader."""

    def __init__(self, listener: socket.socket, path: Path) -> None:
        self.listener = listener
        self._path = path
        self._due = 0.0

    def post(self, report: Callable[[], Mapping[str, Any]]) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _POST_SECONDS
            with contextlib.suppress(OSError):
                disk.replace_file(self._path, json.dumps(report()).encode(), durable=False)

    async def serve(self, leash: object) -> None:
        from iceflow.monitor.http.server import MonitorServer

        await MonitorServer(await self._read()).serve(self.listener, self._read)

    async def _read(self) -> Any:
        while True:
            with contextlib.suppress(FileNotFoundError):
                return json.loads(self._path.read_text())
            await asyncio.sleep(_POST_SECONDS)
