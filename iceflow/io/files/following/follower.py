"""`follow=True`: reading files as they grow, appear and are rotated."""

import logging
import math
import os
from collections import defaultdict
from contextlib import closing
from typing import Any, Generic, TypeVar

import mmh3

from iceflow.codec.records import pack, unpack
from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.following.log_names import stem_of, superseded
from iceflow.io.files.following.rotation import PATIENCE_SECONDS, QUIET_SECONDS, Family
from iceflow.io.files.following.scan import Look, age
from iceflow.io.files.following.tail import Start, Tail, identity
from iceflow.io.files.paths import as_glob, explained, matches, neighbour
from iceflow.model.errors import InputError
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import SplitReport
from iceflow.store import disk

log = logging.getLogger("iceflow")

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
        self.position_moved = False  # the last read learnt something that a restart could not find out again
        self._path = path
        self._start = start
        self._context = context
        self._is_glob = as_glob(path) is not None
        self._next_look = -math.inf
        self._has_looked = False  # in the last read
        self._runs: list[tuple[str, int]] = []
        self._splits: set[str] = set()
        self._superseded: set[str] = set()
        self._is_stalled = False
        self._note = context.directory / _FIRST_LOOK if context.directory and position is None else None
        if self._note is not None and self._note.exists():
            position, self._note = unpack(self._note.read_bytes()), None
        self._families: dict[str, Family[T]] = {}
        for stem, saved in position or ():
            family = Family(os.fsdecode(stem), start, self._reject, saved)
            if (same := self._families.setdefault(family.stem, family)) is not family:
                same.tails += family.tails
        self._note_splits()
        self._first = position is None
        if self._first and context.instance == 1 and not matches(path, awaited=True):
            log.warning("waiting for %s, which is not there yet%s", path, neighbour(path))

    def read(self) -> list[T] | None:
        self._runs, self.position_moved = [], False
        if self._context.instance > 1 and not self._is_glob:
            return None
        began = self._context.now()
        self._has_looked = began >= self._next_look
        if self._has_looked:
            with explained(f"follow {self._path}"):
                self._look()
            took = self._context.now() - began
            self._next_look = began + (took * _PAUSE_PER_LOOK if took > _CHEAP_LOOK_SECONDS else 0.0)
        records: list[T] = []
        size, open_files = 0, sum(tail.fd is not None for tail in self._tails())
        for stem, family in list(self._families.items()):
            for tail in family.tails:
                open_files -= tail.fd is not None
                while tail.due:
                    size += self._take(tail, records)
                    if size >= BLOCK_BYTES // 2:
                        self._families[stem] = self._families.pop(stem)
                        return records
                if open_files >= MOST_OPEN_FILES and tail.key in self._matched and tail.open_quote is None:
                    tail.close()
                open_files += tail.fd is not None
        return records

    def split_report(self) -> SplitReport:
        """Files that were written under one name are one split. It closes once it is read and has a successor."""
        tails = self._tails()
        unread = {tail.split for tail in tails if tail.due}
        growing = {tail.split for tail in tails if not tail.ended} - self._superseded
        silent = growing - unread - {split for split, _ in self._runs} if self._has_looked else set()
        return SplitReport(self._runs, unread | growing, silent)

    def position(self) -> Any:
        return [(os.fsencode(stem), family.saved()) for stem, family in self._families.items()]

    def close(self) -> None:
        for tail in self._tails():
            tail.close()

    def _tails(self) -> list[Tail[T]]:
        return [tail for family in self._families.values() for tail in family.tails]

    def _take(self, tail: Tail[T], records: list[T]) -> int:
        """Add its next records to `records`, and return about how many bytes they took."""
        was_read_out = tail.is_read_out
        with explained(f"read {tail.path}"):
            batch, taken = tail.take()
        if batch:
            records += batch
            self._runs.append((tail.split, len(batch)))
            tail.has_given = True
        self.position_moved |= tail.has_given and tail.is_read_out and not was_read_out
        return taken

    def _look(self) -> None:
        found = matches(self._path, awaited=True)
        mine = [match for match in found if self._is_mine(match.path)]
        now = self._context.now()
        continuous = now <= self._next_look + QUIET_SECONDS
        with closing(
            Look(mine, now, is_glob=self._is_glob, continuous=continuous, superseded=self._superseded)
        ) as look:
            self._review(look)
        for path, status, _ in found if len(mine) < len(found) else ():
            if identity(status) in look.tracked and identity(status) not in look.matched:
                raise InputError(
                    f"{path} is a rotated file that another instance would read again, since its name begins "
                    f"otherwise than before; use a glob that leaves out rotated files, or give the source one instance"
                )
        self._families = {stem: family for stem, family in self._families.items() if family.tails}
        self._matched, self._first = look.matched, False
        self._note_splits()
        self._report_held_lines(now)
        if self._note is not None and self._families:
            # No position is committed before the first record, but files may be rotated before that.
            note, self._note = self._note, None
            disk.make_directories(note.parent, durable=self._context.durable)
            disk.replace_file(note, pack(self.position()), durable=self._context.durable)

    def _review(self, look: Look) -> None:
        look.tracked = {tail.key for tail in self._tails()}
        for family in self._families.values():
            family.review(look)
        new = defaultdict(list)
        for file in sorted((file for key, file in look.matched.items() if key not in look.tracked), key=age):
            new[stem_of(file[0])].append(file)
        for stem, files in new.items():
            family = self._families.setdefault(stem, Family(stem, self._start, self._reject))
            family.adopt(files, look, first=self._first)
        self.position_moved |= any(family.was_rotated for family in self._families.values())

    def _note_splits(self) -> None:
        if self._is_glob and (splits := {tail.split for tail in self._tails()}) != self._splits:
            self._splits, self._superseded = splits, superseded(splits)

    def _report_held_lines(self, now: float) -> None:
        """A writer's buffer may end anywhere, so what is not complete is held. But it must not be held in silence."""
        held = (tail for tail in self._tails() if tail.unended_line or tail.open_quote)
        if tail := next((tail for tail in held if now - tail.changed_at > PATIENCE_SECONDS), None):
            number, lack = (tail.open_quote, "closing quote") if tail.open_quote else (tail.unended_line, "line end")
            self._context.report_problem("stalled", f"{tail.path}:{number} is held back until its {lack} is written")
        elif self._is_stalled:
            self._context.clear_problem("stalled")
        self._is_stalled = tail is not None

    def _reject(self, path: str, fault: str) -> None:
        remedy = 'give the step on_error="skip" to count that and go on, or start again with an empty state directory'
        self._context.reject(path, InputError(f"{path}: {fault}{',' if ';' in fault else ';'} {remedy}"))

    def _is_mine(self, path: str) -> bool:
        if not self._is_glob or self._context.instances == 1:
            return True
        owner = mmh3.hash(os.fsencode(stem_of(path)), signed=False) % self._context.instances
        return owner + 1 == self._context.instance
