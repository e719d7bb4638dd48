"""`follow=True`: reading files as they grow, appear and are rotated."""

import logging
import os
import time
from collections import defaultdict
from typing import Any, Generic, TypeVar

import mmh3

from iceflow.engine.actor import Context
from iceflow.engine.connectors import SplitReport
from iceflow.io.blocks import BLOCK_BYTES
from iceflow.io.log_names import stem_of, superseded
from iceflow.io.paths import as_glob, explained, matches, neighbour
from iceflow.io.rotation import Family, Look, age
from iceflow.io.tail import Start, Tail
from iceflow.model.records import pack, unpack
from iceflow.store import disk

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_OPEN_FILES = 128  # full: further files are opened for each read, so one that is deleted cannot be finished

_FIRST_LOOK = "following-v1"
_CHEAP_LOOK_SECONDS = 0.005
_PAUSE_PER_LOOK = 10  # times as long as a dearer look took


class Follower(Generic[T]):
    """Reads the files that a path or glob stands for, for ever. Its position has an entry for each of them.

    A family of files belongs to one instance, which reads its older files first. Families take turns.
    """

    def __init__(self, path: str, start: Start[T], context: Context, position: Any = None) -> None:
        self._path = path
        self._start = start
        self._context = context
        self._is_glob = as_glob(path) is not None
        self._next_look = 0.0
        self._runs: list[tuple[str, int]] = []
        self._splits: set[str] = set()
        self._superseded: set[str] = set()
        self._note = context.directory / _FIRST_LOOK if context.directory and position is None else None
        if self._note is not None and self._note.exists():
            position, self._note = unpack(self._note.read_bytes()), None
        stems = ((os.fsdecode(stem), saved) for stem, saved in position or ())
        self._families = {stem: Family(stem, start, saved) for stem, saved in stems}
        self._first = position is None
        if self._first and context.instance == 1 and not matches(path):
            log.warning("waiting for %s, which is not there yet%s", path, neighbour(path))

    def read(self) -> list[T] | None:
        self._runs = []
        if self._context.instance > 1 and not self._is_glob:
            return None
        if (began := time.monotonic()) >= self._next_look:
            with explained(f"follow {self._path}"):
                self._look()
            if (took := time.monotonic() - began) > _CHEAP_LOOK_SECONDS:
                self._next_look = began + took * _PAUSE_PER_LOOK
        records: list[T] = []
        size, open_files = 0, sum(tail.fd is not None for tail in self._tails())
        for stem, family in list(self._families.items()):
            for tail in family.tails:
                open_files -= tail.fd is not None
                while tail.due:
                    with explained(f"read {tail.path}"):
                        batch, taken = tail.take()
                    records += batch
                    if batch:
                        self._runs.append((tail.split, len(batch)))
                    size += taken
                    if size >= BLOCK_BYTES // 2:
                        self._families[stem] = self._families.pop(stem)
                        return records
                if open_files >= MOST_OPEN_FILES and tail.key in self._matched:
                    tail.close()
                open_files += tail.fd is not None
        return records

    def split_report(self) -> SplitReport:
        """Files that were written under one name are one split. It closes once it is read and has a successor."""
        tails = self._tails()
        if (splits := {tail.split for tail in tails}) != self._splits:
            self._splits, self._superseded = splits, superseded(splits)
        unread = {tail.split for tail in tails if tail.due}
        growing = {tail.split for tail in tails if not tail.ended} - self._superseded
        return SplitReport(self._runs, unread | growing, growing - unread - {split for split, _ in self._runs})

    def position(self) -> Any:
        return [(os.fsencode(stem), family.saved()) for stem, family in self._families.items()]

    def close(self) -> None:
        for tail in self._tails():
            tail.close()

    def _tails(self) -> list[Tail[T]]:
        return [tail for family in self._families.values() for tail in family.tails]

    def _look(self) -> None:
        look = Look(list(filter(self._is_mine, matches(self._path))), self._context.now())
        look.tracked = {tail.key for tail in self._tails()}
        for family in self._families.values():
            family.review(look)
        new = defaultdict(list)
        for file in sorted((file for key, file in look.matched.items() if key not in look.tracked), key=age):
            new[stem_of(file[0])].append(file)
        for stem, files in new.items():
            self._families.setdefault(stem, Family(stem, self._start)).adopt(files, look, first=self._first)
        self._families = {stem: family for stem, family in self._families.items() if family.tails}
        self._matched, self._first = look.matched, False
        if self._note is not None and self._families:
            # No position is committed before the first record, but files may be rotated before that.
            note, self._note = self._note, None
            disk.make_directories(note.parent, durable=self._context.durable)
            disk.replace_file(note, pack(self.position()), durable=self._context.durable)

    def _is_mine(self, path: str) -> bool:
        if not self._is_glob or self._context.instances == 1:
            return True
        owner = mmh3.hash(os.fsencode(stem_of(path)), signed=False) % self._context.instances
        return owner + 1 == self._context.instance
