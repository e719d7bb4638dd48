"""The reader behind `follow=True`, which reads files as they appear, grow and are rotated."""

import logging
import math
import os
from collections import defaultdict
from contextlib import closing
from typing import Any, Generic, TypeVar

import mmh3

from iceflow.codec.records import pack, unpack
from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.decoding.text import joined
from iceflow.io.files.following.log_names import stem_of, superseded
from iceflow.io.files.following.rotation import QUIET_SECONDS, STALLED_SECONDS, LogFamily, SavedFamily
from iceflow.io.files.following.scan import DirectoryScan, oldest_first, without_links
from iceflow.io.files.following.tail import OpenReader, Tail, file_id_of
from iceflow.io.files.paths import as_glob, matches, os_errors_explained, similar_name_hint
from iceflow.io.positions import decode_position, encode_position
from iceflow.model.errors import ACCEPT_LOSS, InputError
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import SplitReport
from iceflow.store import disk

log = logging.getLogger("iceflow")

T = TypeVar("T")

MOST_OPEN_FILES = 128  # any further file is opened for each read, so its rest is lost if it is deleted

_FIRST_SCAN = "first-scan"
_CHEAP_SCAN_SECONDS = 0.005
_PAUSE_PER_SCAN = 10  # after a scan that took longer than that, wait this many times its duration


class Follower(Generic[T]):
    """Reads the files that a path or glob matches, without end. Its position has an entry for each file.

    The files are grouped into a `LogFamily` for each log. A family belongs to one instance, which reads its older files
    first. An instance's families take turns, so a busy log does not starve the others. While a log that is
    named without a glob does not exist, it has a family without tails, which knows its old rotated files.
    """

    def __init__(self, path: str, start: OpenReader[T], context: Context, position: Any) -> None:
        self.position_moved = False  # the last read found out something that a restart could not, so it needs a commit
        self._path = path
        self._open_reader = start
        self._context = context
        self._is_glob = as_glob(path) is not None
        self._next_scan = -math.inf
        self._has_scanned = False  # the last read scanned the directories
        self._runs: list[tuple[str, int]] = []
        self._splits: set[str] = set()
        self._superseded: set[str] = set()
        self._is_stalled = False
        self._has_news = False  # a scan has found out something that no read has yet reported in `position_moved`
        self._is_taking_over = context.taken_over
        directory = context.scratch_directory
        self._first_scan_file = directory / _FIRST_SCAN if directory and position is None else None
        self._commits_first_scan = context.has_backups and position is None
        if self._first_scan_file is not None and self._first_scan_file.exists():
            position = unpack(self._first_scan_file.read_bytes())
            self._first_scan_file = None
        families = decode_position(position or [], list[SavedFamily])
        self._families = {saved.stem: LogFamily(saved, start, self._reject) for saved in families}
        self._update_splits()
        self._first = position is None
        if self._first and context.instance == 1 and not matches(path, awaited=True):
            log.warning("waiting for %s, which is not there yet%s", path, similar_name_hint(path))
        if self._is_taking_over and position and (context.instance == 1 or self._is_glob):
            self._find_files_again()
        self._is_taking_over = False

    def read(self) -> Any:
        self._runs, self.position_moved, self._has_news = [], self._has_news, False
        if self._context.instance > 1 and not self._is_glob:
            return None
        began = self._context.now()
        self._has_scanned = began >= self._next_scan
        if self._has_scanned:
            with os_errors_explained(f"follow {self._path}"):
                self._scan()
            took = self._context.now() - began
            self._next_scan = began + (took * _PAUSE_PER_SCAN if took > _CHEAP_SCAN_SECONDS else 0.0)
        batches: list[list[T]] = []
        size, open_files = 0, sum(tail.fd is not None for tail in self._tails())
        for stem, family in list(self._families.items()):
            for tail in family.tails:
                open_files -= tail.fd is not None
                while tail.may_have_more:
                    size += self._take(tail, batches)
                    if size >= BLOCK_BYTES // 2:
                        self._families[stem] = self._families.pop(stem)  # the next read starts with the others
                        return joined(batches)
                if open_files >= MOST_OPEN_FILES and tail.file_id in self._matched and tail.open_quote is None:
                    tail.close()
                open_files += tail.fd is not None
        return joined(batches)

    def has_caught_up(self) -> bool:
        """Whether every file that has been found has been read to its present end."""
        return not any(tail.may_have_more for tail in self._tails())

    def split_report(self) -> SplitReport:
        """Report all files that were written under one name as one split.

        A split closes once it has been read and has a successor.
        """
        tails = self._tails()
        unread = {tail.split for tail in tails if tail.may_have_more}
        growing = {tail.split for tail in tails if not tail.ended} - self._superseded
        silent = growing - unread - {split for split, _ in self._runs} if self._has_scanned else set()
        return SplitReport(self._runs, unread | growing, silent)

    def position(self) -> list[SavedFamily]:
        return [family.saved() for family in self._families.values()]

    def close(self) -> None:
        for tail in self._tails():
            tail.close()

    def _tails(self) -> list[Tail[T]]:
        return [tail for family in self._families.values() for tail in family.tails]

    def _find_files_again(self) -> None:
        """Scan at once, so that a takeover waits for a file that is missing here, whatever `on_error` says."""
        try:
            with os_errors_explained(f"follow {self._path}"):
                self._scan()
        except BaseException:
            self.close()
            raise
        self._has_news = True

    def _take(self, tail: Tail[T], batches: list[list[T]]) -> int:
        """Add the tail's next records to `batches`, and return about how many bytes they took."""
        was_caught_up = tail.is_caught_up
        with os_errors_explained(f"read {tail.path}"):
            batch, taken = tail.take()
        if batch:
            batches.append(batch)
            self._runs.append((tail.split, len(batch)))
            tail.has_records = True
        self.position_moved |= tail.has_records and tail.is_caught_up and not was_caught_up
        return taken

    def _scan(self) -> None:
        found = matches(self._path, awaited=True)
        mine = [match for match in found if self._is_mine(match.path)]
        now = self._context.now()
        continuous = now <= self._next_scan + QUIET_SECONDS
        scan = DirectoryScan(mine, now, is_glob=self._is_glob, continuous=continuous, superseded=self._superseded)
        with closing(scan):
            self._update_families(scan)
        for path, status, _ in found if len(mine) < len(found) else ():
            if file_id_of(status) in scan.tracked and file_id_of(status) not in scan.matched:
                raise InputError(
                    f"{path} is a rotated file that another instance would read again, since its name begins "
                    f"otherwise than before; use a glob that leaves out rotated files, or give the source one instance"
                )
        self._matched, self._first = scan.matched, False
        self._update_splits()
        self._report_held_lines(now)
        if self._commits_first_scan and self._families:  # a takeover would not have the file that is written below
            self.position_moved, self._commits_first_scan = True, False
        if self._first_scan_file is not None and self._families:
            # No position is committed before the first record, but files may be rotated before that. So the result of
            # the first scan is saved in a file.
            note, self._first_scan_file = self._first_scan_file, None
            disk.make_directories(note.parent, durable=self._context.durable)
            disk.replace_file(note, pack(encode_position(self.position())), durable=self._context.durable)

    def _update_families(self, scan: DirectoryScan) -> None:
        """Update the files that are being followed, and start following the new ones."""
        scan.tracked = {tail.file_id for tail in self._tails()}
        awaited = "" if self._is_glob or scan.tracked else without_links(self._path)
        waiting = self._families.get(stem_of(awaited)) if awaited else None
        for family in self._families.values():
            family.update(scan)
        if waiting is not None:
            waiting.start_awaited(os.path.basename(awaited), scan)
        new = defaultdict(list)
        for file in sorted((file for key, file in scan.matched.items() if key not in scan.tracked), key=oldest_first):
            new[stem_of(file[0])].append(file)
        for stem, files in new.items():
            self._family(stem).start_following(files, scan, first=self._first)
        self.position_moved |= any(family.was_rotated for family in self._families.values())
        self._families = {stem: family for stem, family in self._families.items() if family.tails or family is waiting}
        if not self._families and not self._is_glob:
            self._family(stem_of(without_links(self._path))).start_waiting(scan)

    def _family(self, stem: str) -> LogFamily[T]:
        return self._families.setdefault(stem, LogFamily(SavedFamily(stem, [], []), self._open_reader, self._reject))

    def _update_splits(self) -> None:
        if self._is_glob and (splits := {tail.split for tail in self._tails()}) != self._splits:
            self._splits, self._superseded = splits, superseded(splits)

    def _report_held_lines(self, now: float) -> None:
        """Report a line that has long been incomplete. It is held back because a writer may flush in mid-line."""
        held = (tail for tail in self._tails() if tail.unended_line or tail.open_quote)
        if tail := next((tail for tail in held if now - tail.changed_at > STALLED_SECONDS), None):
            number, lack = (tail.open_quote, "closing quote") if tail.open_quote else (tail.unended_line, "line end")
            self._context.report_problem("stalled", f"{tail.path}:{number} is held back until its {lack} is written")
        elif self._is_stalled:
            self._context.clear_problem("stalled")
        self._is_stalled = tail is not None

    def _reject(self, path: str, fault: str) -> None:
        if self._is_taking_over:
            if not self._context.loss_accepted:
                raise InputError(f"{path}: {fault}{', or' if ';' in fault else ';'} {ACCEPT_LOSS}")
            self._context.report_problem("dropped", f"{path}: {fault.partition(';')[0]}")
            return
        remedy = 'give the step on_error="skip" to count that and go on, or start again with an empty state directory'
        if self._context.on_error == "fail":
            fault += f"{',' if ';' in fault else ';'} {remedy}"
        self._context.reject(path, InputError(f"{path}: {fault}"))

    def _is_mine(self, path: str) -> bool:
        """Return whether this instance reads the file. A hash of the stem decides, so a log keeps its instance."""
        if not self._is_glob or self._context.instances == 1:
            return True
        owner = mmh3.hash(os.fsencode(stem_of(path)), signed=False) % self._context.instances
        return owner + 1 == self._context.instance
