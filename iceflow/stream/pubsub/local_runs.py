"""How one local run finds another run of the same user on this machine, and the keys to read it with.

Each run leaves a *card* in its temporary directory: a locked subdirectory with its application, its forwarder and a set
of keys. A card is believed only in a directory that this user owns and nobody else can enter, and only while its lock
is held. So nothing that comes over the network has to be taken on trust.
"""

import contextlib
import os
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from iceflow.codec.messages import Message, decode, encode
from iceflow.model.errors import ConfigError, IceFlowError, Malformed
from iceflow.net.packets.name import Name, to_uri
from iceflow.net.security.keys import Keys, load_keys
from iceflow.net.transport.address import parse_uri
from iceflow.store import StateDirectory, disk
from iceflow.store.directory import is_in_use

SCRATCH_PREFIX = "iceflow-"

_CARD, _FACTS, _FINISHED = "card", "facts", "finished"


class _RunCard(Message):
    app: bytes
    forwarder: bytes  # as `os.fsencode` gives it, since a socket's path need not be UTF-8
    embedded: bool


class LocalRun(NamedTuple):
    """A run that `iceflow run` or `flow.run` has started on this machine."""

    scratch: Path  # its temporary directory
    forwarder: str
    embedded: bool  # the run has started that forwarder itself, so no other forwarder has a route to it

    @property
    def live(self) -> bool:
        return is_in_use(self.scratch / _CARD)


class FinishedFlag:
    """Tells a run that has finished from one that was stopped, and may resume.

    A run writes to a file when it finishes, and then removes its directory. So this object keeps the file open.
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


class _CardDirectory(StateDirectory):
    """Sets the `FinishedFlag` if its `with` block is left without an exception."""

    def __exit__(self, *exception: object) -> None:
        if exception[0] is None:
            with contextlib.suppress(OSError):
                (self.path / _FINISHED).write_text("yes")
        self.close()


def announce(run: LocalRun, keys: Keys) -> StateDirectory:
    """Let other runs find this one, and read it with `keys`, until the returned directory is closed.

    Leaving that directory as a context manager, without an exception, says that the run has finished.
    """
    with contextlib.ExitStack() as stack:
        card = stack.enter_context(_CardDirectory(run.scratch / _CARD, durable=False))
        facts = encode(_RunCard(keys.app, os.fsencode(run.forwarder), run.embedded))
        try:
            (card.path / _FINISHED).touch()
            keys.save(card.path / "keys", durable=False)
            disk.replace_file(card.path / _FACTS, facts, durable=False)  # last, so that the keys are whole by then
        except (ConfigError, OSError) as error:
            raise disk.unusable(card.path, error.__context__ or error) from None
        stack.pop_all()
    return card


def find_run(app: Name, asker: LocalRun, forwarder: str | None) -> tuple[LocalRun, Keys] | None:
    """Return the live run of `app` other than `asker`, with its keys. Of several, it is the one on `forwarder`."""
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
    """Check the directory again after reading, since its run may have ended and another user taken its name."""
    with contextlib.suppress(OSError, IceFlowError, Malformed):
        if _is_private(scratch) and is_in_use(scratch / _CARD):
            card = decode((scratch / _CARD / _FACTS).read_bytes(), _RunCard)
            if card.app == app:
                run = LocalRun(scratch, os.fsdecode(card.forwarder), card.embedded)
                keys = load_keys(scratch / _CARD / "keys")
                return (run, keys) if _is_private(scratch) else None
    return None


def _is_private(directory: Path) -> bool:
    found = directory.lstat()
    return found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700 and found.st_uid == os.geteuid()
