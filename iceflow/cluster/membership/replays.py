"""Telling packets of another run from those that merely came late."""

from iceflow.model.errors import Malformed
from iceflow.net.drops import DropCounter
from iceflow.net.packets.name import VERSION, Name, split, version
from iceflow.net.security.certificate import KEY
from iceflow.stream.protocol.names import RunNames


def count_unsolicited(drops: DropCounter, names: RunNames, name: Name) -> None:
    """No Interest of this run matches another run's packet, so it is harmless; but no forwarder sends one unasked."""
    if _is_of_another_run(names, name):
        drops.count("another run", name, "it was replayed, or sent to the wrong node")
    else:
        drops.count("unsolicited", name, routine=True)


def _is_of_another_run(names: RunNames, name: Name) -> bool:
    try:
        parts = split(name[len(names.app) :]) if name.startswith(names.app) else []
    except Malformed:
        return False
    run = next((part for part in parts if part[0] == VERSION), None)
    return run not in (None, version(names.run)) and parts[2:3] != [KEY]  # a certificate's version is no run
