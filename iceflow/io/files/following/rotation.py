"""Working out what rotation has done to the files of one log since the last scan.

A followed file may have been renamed, copied and truncated, compressed, replaced by a longer copy, or deleted. In each
case reading goes on in whichever file now holds the content, at the same offset. If no file does and unread lines may
be lost, that is reported as a bad record.
"""

import os
import re
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import msgspec

from iceflow.io.files.following.ignored_files import IgnoredFiles, KnownFile
from iceflow.io.files.following.log_names import (
    differ_only_in_date,
    is_backup,
    is_numbered_rotation_of,
    is_rotation_of,
    uncompressed_name,
)
from iceflow.io.files.following.scan import DirectoryScan, FoundFile, names_compressed_file, opened, regular_files
from iceflow.io.files.following.tail import SAMPLE_BYTES, OpenReader, SavedTail, Tail, file_id_of, is_compressed, sample

T = TypeVar("T")
Reject: TypeAlias = Callable[[str, str], None]  # reports lost lines as `on_error` says, given the path and the fault

QUIET_SECONDS = 5.0  # a rotated file that has not changed for so long is taken to be complete
STALLED_SECONDS = 60.0  # the same, for one that ends in mid-line and whose writer may not have moved on
KEEP_SECONDS = 24 * 3600.0  # how long a complete file outside the glob is still watched, in case it grows after all


class SavedFamily(NamedTuple):
    """The stored form of a `LogFamily`."""

    stem: str
    tails: list[SavedTail]
    ignored: list[tuple[int, KnownFile]]  # each with its inode


class LogFamily(Generic[T]):
    """The followed files of one log, oldest first. They are the files whose paths have the same `stem_of`."""

    def __init__(self, saved: SavedFamily, open_reader: OpenReader[T], reject: Reject) -> None:
        self.stem = saved.stem
        self.tails = [Tail(*msgspec.structs.astuple(tail), open_reader=open_reader) for tail in saved.tails]
        self.was_rotated = False  # the last scan saw a rotation, which a restart might not be able to work out again
        self._ignored = IgnoredFiles(saved.stem, saved.ignored)
        self._open_reader = open_reader
        self._reject = reject
        # For each file that was truncated: the `carry` and the `format_state` with which its new content starts.
        self._inherited: dict[tuple[int, int] | None, tuple[bytes, Any]] = {}
        # For each new file that may be a copy in the making: its size, and since when it has had that size.
        self._possible_copies: dict[tuple[int, int], tuple[int, float]] = {}

    def saved(self) -> SavedFamily:
        return SavedFamily(self.stem, [tail.saved() for tail in self.tails], list(self._ignored.known.items()))

    def update(self, scan: DirectoryScan) -> None:
        """Find out what has become of each followed file, and add the files that were rotated between two scans."""
        self._inherited = {}
        paths = [tail.path for tail in self.tails]
        lost = [tail for tail in self.tails if tail.file_id is not None and not self._locate(tail, scan)]
        self.was_rotated = paths != [tail.path for tail in self.tails]
        scan.tracked -= {tail.file_id for tail in lost}
        truncated = []
        # Unread files come last, because any file would pass for a copy of one.
        for tail in sorted(self.tails, key=lambda tail: not tail.seen):
            if tail in lost:
                truncated += self._seek_copy(tail, scan)
            elif tail.is_deleted or is_backup(tail.path, tail.original_name):
                self._seek_replacement(tail, scan)
        outdated = [tail for tail in self.tails if tail not in lost and self._numbered_copies(tail, scan)]
        for tail in outdated:
            scan.tracked.discard(tail.file_id)
            truncated += self._seek_copy(tail, scan)
        for tail, key in truncated:
            carry = tail.end_at_last_line()
            for later in self._add_missed(tail, scan):
                later.carry, later.format_state = carry, tail.format_state
                carry = later.end_at_last_line() if later.open() else b""
            self._inherited[key] = (carry, tail.format_state)
        all_stopped = all(tail.stop is not None for tail in self.tails)
        for tail in list(self.tails):
            if tail.file_id is not None and tail.file_id not in scan.matched and (tail.stop is None or all_stopped):
                self._add_missed(tail, scan)
            if tail.file_id is not None and tail.stop is None and self._is_complete(tail, scan):
                tail.end_provisionally()
                self.was_rotated = True
        self._retire(scan)

    def start_following(self, files: list[FoundFile], scan: DirectoryScan, *, first: bool) -> None:
        """Start following these new files. One that may be a copy in the making is put off until it stops growing."""
        count, possible_copies = len(self.tails), self._possible_copies
        self._possible_copies = {}
        for path, status in files:
            key, compressed = file_id_of(status), uncompressed_name(path) != path
            if not first and key not in self._inherited:
                size, since = possible_copies.get(key, (-1, scan.now))
                if (compressed and key in possible_copies) or self._may_be_copy(path, scan):
                    since = since if size == status.st_size else scan.now
                    self._possible_copies[key] = (status.st_size, since)
                    if scan.now - since <= QUIET_SECONDS:
                        continue
                    if compressed and os.path.exists(uncompressed_name(path)) and not self._is_copy(path, scan):
                        with scan.content(path) as copy:
                            if copy is None:  # a slow compressor may write nothing for a long time
                                self._possible_copies[key] = (size, scan.now)
                                continue
            if compressed and self._is_copy(path, scan):
                self._add_as_read(path, status, scan)
            else:
                tail = self._add(path, status, scan)
                tail.carry, tail.format_state = self._inherited.get(key, (b"", None))
        if len(self.tails) > count:
            self._ignored.ignore_unmatched(scan)
            self.was_rotated |= count > 0

    def start_waiting(self, scan: DirectoryScan) -> None:
        """Note which rotated files the log has while it does not exist. `start_awaited` reads any that come later."""
        self._ignored.ignore_unmatched(scan)

    def start_awaited(self, name: str, scan: DirectoryScan) -> None:
        """Start following the awaited log `name` if it has appeared, even if it has been rotated already."""
        unknown = [file for file in self._ignored.unknown_files(scan) if file_id_of(file[1]) not in scan.matched]
        self.start_following(list(scan.matched.values()), scan, first=True)
        rotated = []
        for path, status in unknown:
            if is_numbered_rotation_of(os.path.basename(path), name):
                with scan.content(path) as fd:
                    if fd is not None and not (status.st_size and self._is_copy(path, scan)):
                        rotated.append((path, status))
        if rotated:
            rotated.sort(key=lambda file: (file[1].st_mtime_ns, -_number(file[0])))
            newest, self.tails = self.tails, []
            self._add_rotated(rotated, name, scan)
            self.tails += newest
            self._ignored.ignore_unmatched(scan)
            self.was_rotated = True

    def _add_rotated(self, files: list[FoundFile], original_name: str, scan: DirectoryScan) -> list[Tail[T]]:
        tails = [self._add(path, status, scan) for path, status in files]
        for tail in tails:
            tail.original_name, tail.is_compressed_copy = original_name, names_compressed_file(tail.path)
        return tails

    def _add(self, path: str, status: os.stat_result, scan: DirectoryScan) -> Tail[T]:
        tail = Tail(path, os.path.basename(path), file_id_of(status), open_reader=self._open_reader)
        tail.observe(status, scan.now)
        self.tails.append(tail)
        scan.tracked.add(tail.file_id)
        return tail

    def _add_as_read(self, path: str, status: os.stat_result, scan: DirectoryScan) -> None:
        """Track a copy whose content is read from another file, so that it is not taken for a new file."""
        with opened(path) as fd:
            if fd is not None:
                copy = self._add(path, status, scan)
                copy.seen, copy.digest, copy.stop = status.st_size, sample(fd, status.st_size), 0

    def _locate(self, tail: Tail[T], scan: DirectoryScan) -> bool:
        """Update the tail's path, and return whether its file is intact.

        It is intact if it still exists, under any name or as an open descriptor, and still begins with what was read.
        """
        assert tail.file_id is not None
        found, old_path = scan.matched.get(tail.file_id) or _find(tail, scan), tail.path
        if found is not None:
            path, status = found
        elif tail.fd is not None:
            path, status = tail.path, os.fstat(tail.fd)
        else:
            return False
        tail.is_named = found is not None
        if tail.is_compressed_copy:  # it never changes, so another size or time means that the inode was reused
            tail.path = path if tail.has_stamp(status) else tail.path
            return tail.has_stamp(status) or (found is None and tail.fd is not None)
        if tail.fd is None and not tail.has_stamp(status) and _is_reused(tail, path, status):
            return False
        is_unchanged = tail.is_checked and tail.has_stamp(status)
        if is_unchanged and tail.fd is None and (tail.ended or tail.file_id in scan.matched):
            tail.path = path
            return True
        tail.path, tail.file_id, was_open = path, file_id_of(status), tail.fd is not None
        if not tail.open():
            tail.is_checked = False
            return not _is_new_generation(tail, path)
        assert tail.fd is not None
        if whole := tail.is_prefix_of(tail.fd):
            scan.tracked.add(tail.file_id)
            tail.observe(status, scan.now)
            if tail.resume_if_grown():
                line = tail.position.handled
                self._reject(path, f"line {line} was passed on without an end, and more of it has come")
        else:
            tail.path = old_path
        if not was_open and (not whole or file_id_of(status) in scan.matched):
            tail.close()  # there may be more files than descriptors
        return whole

    def _numbered_copies(self, tail: Tail[T], scan: DirectoryScan, *, is_gone: bool = False) -> list[FoundFile]:
        """Return the copies of a barely read file that have rotated names, such as `app.log.1`.

        When little has been read, the content after a truncation may begin just like the old content. Only the copy
        then shows that there was a rotation.
        """
        if tail.seen >= SAMPLE_BYTES or tail.stop is not None or tail.file_id is None or tail.is_rotated:
            return []
        copies = []
        for path, status in self._ignored.unknown_files(scan, tail.original_name):
            suffix = os.path.basename(uncompressed_name(path)).removeprefix(tail.original_name)
            may_be_another_log = "." not in tail.original_name and file_id_of(status) in scan.matched  # `app`, `app-2`
            if re.fullmatch("[-._][-_0-9]+", suffix) and not may_be_another_log:
                with scan.content(path) as fd:
                    if fd is not None and tail.is_prefix_of(fd) and (is_gone or not self._is_copy(path, scan)):
                        copies.append((path, status))
        return copies

    def _seek_copy(self, tail: Tail[T], scan: DirectoryScan) -> list[tuple[Tail[T], tuple[int, int] | None]]:
        """Continue a tail in a copy of its file, or else report its loss.

        If the file was copied and truncated, return the tail with the id of the truncated file.
        """
        key = tail.file_id
        truncated = key in scan.matched and scan.matched[key][0] == tail.path and not tail.is_compressed_copy
        truncated = truncated and not _is_new_generation(tail, tail.path)
        if self._move_to_copy(tail, scan, truncated=truncated):
            return [(tail, key)] if truncated and tail.stop is None else []
        if truncated and self._is_being_rewritten(tail, scan):
            scan.tracked.add(key)
        elif truncated or tail.stop is not None or not self._move_to_replacement(tail, scan):
            self._report_lost(tail, scan, truncated=truncated)
        return []

    def _move_to_copy(self, tail: Tail[T], scan: DirectoryScan, *, truncated: bool) -> bool:
        """Continue the tail in a sibling that begins with what was read, and return whether there was one."""
        numbered = self._numbered_copies(tail, scan, is_gone=not truncated)
        for path, status in numbered or self._likely_copies(tail, scan, truncated=truncated):
            with scan.content(path) as fd:
                if fd is None:
                    continue
                if tail.is_prefix_of(fd):
                    tail.move_to(path, status, os.dup(fd), is_compressed_copy=names_compressed_file(path))
                    scan.tracked.add(tail.file_id)
                    self.was_rotated = True
                    return True
                if truncated and tail.is_shorter_copy(fd):
                    self._add_as_read(path, status, scan)
                    tail.stop = tail.seen  # what was written after the copy was made has either been read or is gone
        return False

    def _likely_copies(self, tail: Tail[T], scan: DirectoryScan, *, truncated: bool) -> list[FoundFile]:
        """Return the files that may be a copy of the tail's file.

        The copy of a finished file matters only if the glob matches it, since it would then be read again.
        """
        may_be_uncompressed = truncated and tail.stop is None
        return [
            (path, status)
            for path, status in self._ignored.unknown_files(scan)
            if tail.seen or _is_compressed_unread_file(tail, path, scan)
            if path != tail.path and (not tail.ended or file_id_of(status) in scan.matched)
            if may_be_uncompressed or uncompressed_name(path) != path
        ]

    def _seek_replacement(self, tail: Tail[T], scan: DirectoryScan) -> None:
        """Look for the successor of a file that is still open, but was deleted or became an editor's backup."""
        key = tail.file_id
        moved = tail.is_deleted and self._move_to_copy(tail, scan, truncated=False)
        if moved or (tail.stop is None and self._move_to_replacement(tail, scan)):
            scan.tracked.discard(key)
        elif tail.ended and tail.is_deleted:
            self._ignored.add_gone(tail)

    def _move_to_replacement(self, tail: Tail[T], scan: DirectoryScan) -> bool:
        """Continue in a longer copy that has taken the file's name, as rsync and editors leave one, if there is one."""
        may_be_replaced = not tail.is_rotated or is_backup(tail.path, tail.original_name)
        for path, status in regular_files([tail.split] if may_be_replaced else []):
            with opened(path) as fd:
                if fd is None or file_id_of(status) in scan.tracked or not tail.seen:
                    continue
                if tail.is_prefix_of(fd) and (tail.fd is None or _begins_with(fd, tail.fd)):
                    tail.move_to(path, status, os.dup(fd), is_compressed_copy=False)
                    scan.tracked.add(tail.file_id)
                    self.was_rotated = True
                    return True
                self._refuse_edit(tail, fd)
        return False

    def _is_being_rewritten(self, tail: Tail[T], scan: DirectoryScan) -> bool:
        """Return whether a longer copy may be being written over the file, which then looks truncated for a while."""
        with opened(tail.path) as fd:
            if fd is None or tail.stop is not None or tail.seen < SAMPLE_BYTES:
                return False
            status = os.fstat(fd)
            if scan.continuous and (not status.st_size or tail.is_shorter_copy(fd)):
                if tail.rewritten is None or tail.rewritten[0] != status.st_size:
                    tail.rewritten = (status.st_size, scan.now)
                if scan.now - tail.rewritten[1] <= QUIET_SECONDS:
                    return True
            self._refuse_edit(tail, fd)
        return False

    def _refuse_edit(self, tail: Tail[T], fd: int) -> None:
        """Reject a file that starts as before, though its later lines that were read have changed."""
        if tail.seen > SAMPLE_BYTES and sample(fd, tail.seen)[0] == tail.digest[0]:
            self._reject(tail.split, "lines that had been read were changed, so the file can only be read anew")

    def _report_lost(self, tail: Tail[T], scan: DirectoryScan, *, truncated: bool) -> None:
        """Abandon a file whose content is gone, and reject it if unread lines may have gone with it."""
        if not _is_harmless_to_lose(tail, scan):
            how = "it was truncated" if truncated else "it is gone"
            self._reject(
                tail.path,
                f"{how}, and no full copy is beside it, so what followed line {tail.position.lines} may be lost; "
                f"put it back",
            )
        if truncated:
            self._inherited[tail.file_id] = (b"", tail.format_state)
        else:
            self._ignored.add_gone(tail)
        tail.abandon()
        self.was_rotated = True

    def _add_missed(self, tail: Tail[T], scan: DirectoryScan) -> list[Tail[T]]:
        """Follow the files that were written and rotated after this one, between two scans.

        Their names differ from the tail's rotated name only in digits.
        """
        name = os.path.basename(uncompressed_name(tail.path))
        kept = os.path.commonprefix([name, tail.original_name])  # noqa: RUF071 (these are names, not paths)
        shape = re.escape(kept) + "[0-9]+".join(map(re.escape, re.split("[0-9]+", name[len(kept) :])))
        files = []
        for path, status in self._ignored.unknown_files(scan):
            other = os.path.basename(uncompressed_name(path))
            later_day = name < other and differ_only_in_date(name, other)
            rotated_alike = name != tail.original_name and re.fullmatch(shape, other)
            if rotated_alike or (later_day and _is_linked_past(path, scan)):
                files.append((path, status))
        files.sort(key=lambda file: (file[1].st_mtime_ns, abs(_number(file[0]) - _number(name))))
        return self._add_rotated(files, tail.original_name, scan)

    def _is_complete(self, tail: Tail[T], scan: DirectoryScan) -> bool:
        """Return whether the file's writer has moved on, so that a last line without a line end can be passed on."""
        if tail.is_compressed_copy:
            return True
        quiet_seconds = scan.now - tail.changed_at
        if quiet_seconds <= QUIET_SECONDS or not tail.is_checked:
            return False
        if tail.unended_line is None:
            return tail.file_id not in scan.matched
        if tail.file_id in scan.matched and not tail.is_rotated and tail.split not in scan.superseded:
            return False
        later_tails = self.tails[self.tails.index(tail) + 1 :]
        moved_on = any(later.seen for later in later_tails) and not tail.position.transcoded
        return tail.is_deleted or moved_on or quiet_seconds > STALLED_SECONDS

    def _retire(self, scan: DirectoryScan) -> None:
        """Drop the tails that have ended, except for those that may grow and those that the glob still matches.

        A file that matches and has no tail would be taken for a new file.
        """
        for tail in [tail for tail in self.tails if tail.ended]:
            is_writable = tail.file_id is not None and not tail.is_compressed_copy and not tail.is_deleted
            may_grow = tail.end_is_provisional and is_writable
            watched = tail.file_id in scan.matched or (may_grow and scan.now - tail.changed_at <= KEEP_SECONDS)
            if tail.is_named or not watched:
                tail.close()
            if not watched:
                self.tails.remove(tail)
                scan.tracked.discard(tail.file_id)
                self._ignored.add(tail)

    def _originals_of(self, path: str) -> list[Tail[T]]:
        """Return the followed files that a file of this name may have been copied or compressed from."""
        return [
            tail
            for tail in self.tails
            if tail.file_id and tail.path != path
            if tail.path == uncompressed_name(path) or is_rotation_of(os.path.basename(path), tail.original_name)
        ]

    def _may_be_copy(self, path: str, scan: DirectoryScan) -> bool:
        if not self._originals_of(path):
            return False
        with scan.content(path) as copy:
            return copy is None or self._is_copy(path, scan)

    def _is_copy(self, path: str, scan: DirectoryScan) -> bool:
        """Return whether a followed file begins with the whole content of the file at `path`."""
        for tail in self._originals_of(path):
            with opened(tail.path) as original:
                if original is not None and not is_compressed(original):
                    with scan.content(path) as copy:
                        if copy is not None and _begins_with(original, copy):
                            return True
        return False


def _find(tail: Tail[Any], scan: DirectoryScan) -> FoundFile | None:
    """Find the tail's file in its directory by its inode alone, since device numbers may change with a reboot."""
    assert tail.file_id is not None
    inode = tail.file_id[1]
    in_place = next((file for file in regular_files([tail.path]) if file[1].st_ino == inode), None)
    return in_place or next((file for file in scan.siblings(tail.path) if file[1].st_ino == inode), None)


def _is_reused(tail: Tail[Any], path: str, status: os.stat_result) -> bool:
    """Return whether the changed file that has the tail's inode is a new file."""
    if _is_new_generation(tail, path):
        return True
    if tail.stop is not None and not tail.end_is_provisional and tail.stamp and status.st_size != tail.stamp[0]:
        return True  # the tail's file was a copy, and copies do not grow
    compression_changed = (uncompressed_name(path) == path) != (uncompressed_name(tail.path) == tail.path)
    return path != tail.path and (compression_changed or path == tail.split)  # no rotation renames a file in these ways


def _is_new_generation(tail: Tail[Any], path: str) -> bool:
    with opened(path) as fd:
        return fd is not None and not tail.is_same_generation(fd)


def _is_compressed_unread_file(tail: Tail[Any], path: str, scan: DirectoryScan) -> bool:
    """Return whether `path` is the compressed form of a file that is still unread, and so is known only by its size."""
    if tail.stamp is None or not tail.stamp[0] or uncompressed_name(path) == path:
        return False
    with scan.content(path) as fd:
        return fd is not None and os.fstat(fd).st_size == tail.stamp[0]


def _is_harmless_to_lose(tail: Tail[Any], scan: DirectoryScan) -> bool:
    """Return whether all of the file had been read, and nothing is likely to have been added since the last scan."""
    if tail.ended or tail.stop == 0:
        return True
    cleared_away = scan.is_glob and not os.path.lexists(tail.path)
    finished = tail.stop is not None or tail.is_rotated or tail.split in scan.superseded
    return tail.is_caught_up and (scan.continuous or cleared_away or finished)


def _is_linked_past(path: str, scan: DirectoryScan) -> bool:
    """Return whether a file with a later date in its name is followed, as when a link points at each day's file."""
    return any(differ_only_in_date(path, later) and path < later for later, _ in scan.matched.values())


def _begins_with(fd: int, start: int) -> bool:
    """Return whether the file `fd` begins with the whole content of the file `start`."""
    size = os.fstat(start).st_size
    return sample(fd, size) == sample(start, size)


def _number(path: str) -> int:
    return int(re.sub("[^0-9]", "", os.path.basename(uncompressed_name(path))) or 0)
