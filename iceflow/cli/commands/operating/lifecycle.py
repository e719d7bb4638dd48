"""`iceflow stop` and `iceflow snapshot`: the commands that go with an upgrade and a restore."""

import time
from pathlib import Path
from typing import Any

import click

from iceflow.cli.options import PATH, access_options, with_console
from iceflow.model.errors import IceFlowError

_UNLOCKING_SECONDS = 30.0  # a run's workers may still be running their exit handlers


@click.command()
@access_options
def stop(**access: Any) -> None:
    """Pause the sources, let the records that are under way arrive, and end every node. Needs an admin key.

    Windows stay open. The run goes on when its nodes are started again, as they were or with --upgrade. If this command
    is interrupted first, the sources go on by themselves.
    """
    from iceflow.cluster import operating

    if access["state"] is None:
        with_console(access, operating.stop_daemons)
    else:
        _stop_run(access, access["state"])
    click.echo(f"{access['app']} has stopped")


def _stop_run(access: dict[str, Any], state: Path) -> None:
    """Return when the run has let go of its state. It may have stopped already, or end before it replies."""
    from iceflow.cluster import operating
    from iceflow.local.stored_nodes import has_stopped
    from iceflow.store.directory import is_in_use

    try:
        with_console(access, operating.stop)
    except IceFlowError:
        if not has_stopped(state):
            raise
    deadline = time.monotonic() + _UNLOCKING_SECONDS
    while is_in_use(state) and time.monotonic() < deadline:
        time.sleep(0.02)


@click.command()
@access_options
@click.argument("directory", metavar="DIR", type=PATH)
def snapshot(directory: Path, **access: Any) -> None:
    """Copy the state of a running application into DIR, a new directory on this host. Needs an admin key.

    The flow goes on meanwhile. `--restore DIR` begins a new run from that copy.
    """
    from iceflow.cluster.operating import take_snapshot
    from iceflow.monitor.figures import short_size

    size_bytes = with_console(access, lambda console: take_snapshot(console, directory))
    click.echo(f"wrote a snapshot of {short_size(size_bytes)} to {directory}")
