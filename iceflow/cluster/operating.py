"""The console's side of `iceflow stop` and `iceflow snapshot`."""

import asyncio
from contextlib import closing
from functools import partial
from pathlib import Path

from iceflow.cluster.admin.asking import AdminRequest
from iceflow.cluster.console import Console
from iceflow.cluster.snapshots.directory import SnapshotWriter
from iceflow.cluster.snapshots.taking import SnapshotTaker
from iceflow.cluster.status import Statuses, Survey
from iceflow.model.errors import IceFlowError
from iceflow.stream.session import answer_of

_LEAVING_SECONDS = 15.0  # longer than a node waits for the others
_SILENCE_SECONDS = 0.3


async def stop(console: Console) -> None:
    await console.request(AdminRequest("stop", ""))


async def stop_daemons(console: Console) -> None:
    """Stop the run, and return when its nodes no longer answer, so that they can be started again."""
    await stop(console)
    nodes, clock = console.trusted_nodes(), console.session.endpoint.clock
    deadline = clock.now() + _LEAVING_SECONDS
    while nodes and console.session.endpoint.connected and clock.now() < deadline:
        statuses: Statuses = await answer_of(partial(Survey, console.access, nodes, seconds=_SILENCE_SECONDS))
        nodes = [node for node, status in statuses.items() if status]
        await asyncio.sleep(0.1 if nodes else 0)


async def take_snapshot(console: Console, directory: Path) -> int:
    """Write a snapshot of the run, and return its size in bytes. If that fails, nothing of it is left."""
    with closing(SnapshotWriter(directory)) as writer:
        sender = await console.request(AdminRequest("snapshot", ""))
        assert sender.granted is not None
        take = partial(SnapshotTaker, console.access, sender.coordinator, sender.granted, writer.keep)
        error: IceFlowError | None = await answer_of(take)
        if error is not None:
            raise error
        writer.finish()
    return writer.size_bytes
