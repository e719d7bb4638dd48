"""How one local run finds another of the same user, with a key to verify it by.

Each leaves a card in its temporary directory, and holds a lock on it. A card is believed only in a directory that
this user owns and nobody else can enter, and only while its lock is held. So nothing on the network is taken on trust.
"""

import contextlib
import os
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from iceflow.codec.messages import read_message, write_message
from iceflow.model.errors import ConfigError, IceFlowError, Malformed
from iceflow.net.packets.name import Name, to_uri
from iceflow.net.security.keys import Keys, load_keys
from iceflow.net.transport.address import parse_uri
from iceflow.store import StateDirectory, disk
from iceflow.store.directory import is_in_use

SCRATCH_PREFIX = "iceflow-"

_CARD, _FACTS, _FINISHED = "card", "facts", "finished"


class LocalRun(NamedTuple):
    scratch: Path  # its temporary directory
    forwarder: str
    embedded: bool  # that forwarder is its own, so no other has a route to it

    @property
    def live(self) -> bool:
        return is_in_use(self.scratch / _CARD)


class FinishedFlag:
    """Tells a run that has finished from one that was stopped, and may resume.

    The run writes to a file as it finishes, and then removes its directory. So a reader keeps that file open.
    """

    def __init__(self, run: LocalRun) -> None:
        self._file: BinaryIO | None = None
        with contextlib.suppress(OSError):  # the run has just ended
            self._file = (run.scratch / _CARD / _FINISHED).open("rb")

    @property
    def is_set(self) -> bool:
        return self._file is not None and os.fstat(self._file.fileno()).st_size > 0

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Card(StateDirectory):
    def __exit__(self, *exception: object) -> None:
        if exception[0] is None:
            with contextlib.suppress(OSError):
                (self.path / _FINISHED).write_text("yes")
        self.close()


def announce(run: LocalRun, keys: Keys) -> StateDirectory:
    """Let other runs find this one, and read it with `keys`, until what is returned is closed.

    Leaving it as a context manager, without an exception, says that the run has finished.
    """
    with contextlib.ExitStack() as stack:
        card = stack.enter_context(_Card(run.scratch / _CARD, durable=False))
        facts = write_message(app=keys.app, forwarder=os.fsencode(run.forwarder), embedded=run.embedded)
        try:
            (card.path / _FINISHED).touch()
            keys.save(card.path / "keys", durable=False)
            disk.replace_file(card.path / _FACTS, facts, durable=False)  # last, so that the keys are whole by then
        except (ConfigError, OSError) as error:
            raise disk.unusable(card.path, error.__context__ or error) from None
        stack.pop_all()
    return card


def find_run(app: Name, asker: LocalRun, forwarder: str | None) -> tuple[LocalRun, Keys] | None:
    """The live run of `app`, other than `asker`. If there are several, the one on `forwarder`."""
    places = (place for place in Path(tempfile.gettempdir()).glob(f"{SCRATCH_PREFIX}*") if place != asker.scratch)
    found = [card for place in places if (card := _read_card(place, app))]
    near = [card for card in found if forwarder and parse_uri(card[0].forwarder) == parse_uri(forwarder)]
    if len(near or found) > 1:
        raise ConfigError(
            f"{len(near or found)} runs of {to_uri(app)} are under way on this machine; give Ndn `keys=`, the --state "
            f"of the one to read, and start both with the same --forwarder"
        )
    return next(iter(near or found), None)


def _read_card(scratch: Path, app: Name) -> tuple[LocalRun, Keys] | None:
    """The directory is checked again afterwards: its run may have ended, and another user have taken the name."""
    with contextlib.suppress(OSError, IceFlowError, Malformed):
        if _is_private(scratch) and is_in_use(scratch / _CARD):
            facts = read_message((scratch / _CARD / _FACTS).read_bytes(), app=bytes, forwarder=bytes, embedded=bool)
            if facts["app"] == app:
                run = LocalRun(scratch, os.fsdecode(facts["forwarder"]), facts["embedded"])
                keys = load_keys(scratch / _CARD / "keys")
                return (run, keys) if _is_private(scratch) else None
    return None


def _is_private(directory: Path) -> bool:
    found = directory.lstat()
    return found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700 and found.st_uid == os.geteuid()
