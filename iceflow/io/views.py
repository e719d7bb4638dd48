"""Which data outside the flow a process would use for an actor.

A path may lead to other data on another host. So an instance is taken over only by a node that has the same view of its
data as the old owner had.
"""

import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path

from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import files_of
from iceflow.store import disk

_MACHINE_IDS = (Path("/etc/machine-id"), Path("/var/lib/dbus/machine-id"))


def view_of(actor: Actor) -> str:
    """Return a digest of the outside data that this process would use for `actor`, or "" if any host would do.

    Bounded input is known by its content, which this reads in full. Other files are known by where their directory is
    stored, so a reboot or a rotation changes nothing. It never raises: data that cannot be examined gives a view that
    no other host has.
    """
    try:
        facts = _facts_of(actor)
    except Exception:  # a user's connector may raise anything
        facts = ["unknown", host_id()]
    return _digest(*facts) if facts else ""


def host_id() -> str:
    """Return a digest that is equal for the processes of one machine, and does not disclose the machine's own id."""
    for path in _MACHINE_IDS:
        with suppress(OSError, ValueError):
            if (machine := path.read_text().strip()) not in ("", "uninitialized"):
                return _digest("machine", machine)
    return _digest("name", socket.gethostname())


def _facts_of(actor: Actor) -> list[str]:
    if isinstance(actor, SinkActor):
        return [_storage_of(file) for file in files_of(actor.sink) if isinstance(file, str)]
    if not isinstance(actor, SourceActor):
        return []
    files = files_of(actor.source)
    paths = [file for file in files if isinstance(file, str)]
    if len(paths) < len(files):
        return ["descriptor", host_id()]
    # A source without files is not asked for its digest, since that may use up a generator.
    if paths and not actor.source.endless and (content := actor.source.input_digest()) is not None:
        return ["content", str(content)]
    return [_storage_of(path) for path in paths]


def _storage_of(path: str) -> str:
    directory = Path(os.path.realpath(path)).parent
    mount = disk.network_mount_of(directory)
    return f"{host_id()}:{directory}" if mount is None else mount.remote_path(directory)


def _digest(*facts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(["iceflow view", *facts]))).hexdigest()[:16]
