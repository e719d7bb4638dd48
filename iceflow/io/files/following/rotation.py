"""Keeping track of a log and of the files that rotation makes of it."""

import os
import re
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from iceflow.io.files.following.leftovers import Leftovers
from iceflow.io.files.following.log_names import (
    differ_only_in_date,
    is_backup,
    is_rotation_of,
    stem_of,
    without_packing,
)
from iceflow.io.files.following.scan import File, Look, names_packed_file, opened, regular, without_links
from iceflow.io.files.following.tail import SAMPLE_BYTES, Start, Tail, identity, is_packed, sample

T = TypeVar("T")
Reject: TypeAlias = Callable[[str, str], None]  # treats lost lines by `on_error`, given their file and the fault

QUIET_SECONDS = 5.0  # a rotated file that has not changed for so long is taken to be complete
PATIENCE_SECONDS = 60.0  # or for so long, if it ends within a line and its writer may not have moved on
KEEP_SECONDS = 24 * 3600.0  # how long a complete file outside the glob is still watched, in case it grows after all


class Family(Generic[T]):
    """The followed files that have one stem, the oldest first."""

    def __init__(self, stem: str, start: Start[T], reject: Reject, saved: Any = ((), ())) -> None:
        self.tails = [Tail.restored(tail, start) for tail in saved[0]]
        for tail in self.tails:  # release 0.1.0 knew a file by the name of its link
            if (real := without_links(tail.path)) != tail.path:
                if os.path.basename(tail.path) == tail.origin:
                    tail.origin = os.path.basename(real)
                tail.path, stem = real, stem_of(real)
        self.stem = stem
        self.was_rotated = False  # the last look saw a rotation, which a restart might not be able to retrace
        self._leftovers = Leftovers(stem, saved[1])
        self._start = start
        self._reject = reject
        self._heritage: dict[tuple[int, int] | None, tuple[bytes, Any]] = {}  # for what a truncated file now holds
        self._suspects: dict[tuple[int, int], tuple[int, float]] = {}  # the size of a likely copy, and since when

    def saved(self) -> Any:
        return [tail.saved() for tail in self.tails], self._leftovers.saved()

    def review(self, look: Look) -> None:
        """Find out what has become of each file."""
        self._heritage = {}
        paths = [tail.path for tail in self.tails]
        lost = [tail for tail in self.tails if tail.key is not None and not self._is_whole(tail, look)]
        self.was_rotated = paths != [tail.path for tail in self.tails]
        look.tracked -= {tail.key for tail in lost}
        truncated = []
        for tail in sorted(self.tails, key=lambda tail: not tail.seen):  # any file could be the copy of an unread one
            if tail in lost:
                truncated += self._seek_copy(tail, look)
            elif tail.is_deleted or is_backup(tail.path, tail.origin):
                self._seek_replacement(tail, look)
        outdated = [tail for tail in self.tails if tail not in lost and self._numbered_copies(tail, look)]
        for tail in outdated:
            look.tracked.discard(tail.key)
            truncated += self._seek_copy(tail, look)
        for tail, key in truncated:
            carry = tail.freeze()
            for later in self._add_missed(tail, look):
                later.carry, later.notes = carry, tail.notes
                carry = later.freeze() if later.open() else b""
            self._heritage[key] = (carry, tail.notes)
        all_stopped = all(tail.stop is not None for tail in self.tails)
        for tail in list(self.tails):
            if tail.key is not None and tail.key not in look.matched and (tail.stop is None or all_stopped):
                self._add_missed(tail, look)
            if tail.key is not None and tail.stop is None and self._is_complete(tail, look):
                tail.rest()
                self.was_rotated = True
        self._retire(look)

    def adopt(self, files: list[File], look: Look, *, first: bool) -> None:
        """Begin to follow these files, except for those that may be copies which rotation is still making."""
        count, suspects = len(self.tails), self._suspects
        self._suspects = {}
        for path, status in files:
            key, packed = identity(status), without_packing(path) != path
            if not first and key not in self._heritage:
                size, since = suspects.get(key, (-1, look.now))
                if (packed and key in suspects) or self._may_be_copy(path, look):
                    self._suspects[key] = (status.st_size, since := since if size == status.st_size else look.now)
                    if look.now - since <= QUIET_SECONDS:
                        continue
                    if packed and os.path.exists(without_packing(path)) and not self._is_copy(path, look):
                        with look.content(path) as copy:
                            if copy is None:  # a slow packer may write nothing for a long time
                                self._suspects[key] = (size, look.now)
                                continue
            if packed and self._is_copy(path, look):
                self._add_as_read(path, status, look)
            else:
                self._add(path, status, look, *self._heritage.get(key, ()))
        if len(self.tails) > count:
            self._leftovers.take_stock(look)
            self.was_rotated |= count > 0

    def _add(self, path: str, status: os.stat_result, look: Look, carry: bytes = b"", notes: Any = None) -> Tail[T]:
        tail = Tail(path, self._start, carry=carry, notes=notes)
        tail.key = identity(status)
        tail.observe(status, look.now)
        self.tails.append(tail)
        look.tracked.add(tail.key)
        return tail

    def _add_as_read(self, path: str, status: os.stat_result, look: Look) -> None:
        with opened(path) as fd:
            if fd is not None:
                copy = self._add(path, status, look)
                copy.seen, copy.digest, copy.stop = status.st_size, sample(fd, status.st_size), 0

    def _is_whole(self, tail: Tail[T], look: Look) -> bool:
        """Whether it is still there, under any name or open, and begins as it did."""
        assert tail.key is not None
        found, before = look.matched.get(tail.key) or _find(tail, look), (tail.path, tail.key)
        if found is not None:
            path, status = found
        elif tail.fd is not None:
            path, status = tail.path, os.fstat(tail.fd)
        else:
            return False
        tail.is_named = found is not None
        if tail.unpacks:  # a packed copy never changes, so with another size or time the inode is a new file's
            tail.path = path if tail.has_stamp(status) else tail.path
            return tail.has_stamp(status) or (found is None and tail.fd is not None)
        if tail.fd is None and not tail.has_stamp(status) and _is_reused(tail, path, status):
            return False
        if tail.is_checked and tail.has_stamp(status) and tail.fd is None and (tail.ended or tail.key in look.matched):
            tail.path = path
            return True
        tail.path, tail.key, was_open = path, identity(status), tail.fd is not None
        if not tail.open():
            tail.is_checked = False
            return not _is_new_generation(tail, path)
        assert tail.fd is not None
        if whole := tail.is_in(tail.fd):
            look.tracked.add(tail.key)
            tail.observe(status, look.now)
            if tail.wake_if_grown():
                self._reject(path, f"line {tail.mark.passed} was passed on without an end, and more of it has come")
        else:
            tail.path = before[0]
        if not was_open and (not whole or identity(status) in look.matched):
            tail.close()  # there may be more files than descriptors
        return whole

    def _numbered_copies(self, tail: Tail[T], look: Look, *, is_gone: bool = False) -> list[File]:
        """When little has been read, a file may begin alike after a rotation. Then only its copy shows that."""
        if tail.seen >= SAMPLE_BYTES or tail.stop is not None or tail.key is None or tail.is_rotated:
            return []
        copies = []
        for path, status in self._leftovers.strangers(look, tail.origin):
            suffix = os.path.basename(without_packing(path)).removeprefix(tail.origin)
            if re.fullmatch("[-._][-_0-9]+", suffix) and ("." in tail.origin or identity(status) not in look.matched):
                with look.content(path) as fd:
                    if fd is not None and tail.is_in(fd) and (is_gone or not self._is_copy(path, look)):
                        copies.append((path, status))
        return copies

    def _seek_copy(self, tail: Tail[T], look: Look) -> list[tuple[Tail[T], tuple[int, int] | None]]:
        """Go on in a copy of this file. If it was copied and truncated, return it with its old inode."""
        key = tail.key
        truncated = key in look.matched and look.matched[key][0] == tail.path and not tail.unpacks
        truncated = truncated and not _is_new_generation(tail, tail.path)
        if self._move_to_copy(tail, look, truncated=truncated):
            return [(tail, key)] if truncated and tail.stop is None else []
        if truncated and self._is_being_rewritten(tail, look):
            look.tracked.add(key)
        elif truncated or tail.stop is not None or not self._move_to_replacement(tail, look):
            self._give_up(tail, look, truncated=truncated)
        return []

    def _move_to_copy(self, tail: Tail[T], look: Look, *, truncated: bool) -> bool:
        numbered = self._numbered_copies(tail, look, is_gone=not truncated)
        for path, status in numbered or self._likely_copies(tail, look, truncated=truncated):
            with look.content(path) as fd:
                if fd is None:
                    continue
                if tail.is_in(fd):
                    tail.move_to(path, status, os.dup(fd), unpacks=names_packed_file(path))
                    look.tracked.add(tail.key)
                    self.was_rotated = True
                    return True
                if truncated and tail.outran(fd):
                    self._add_as_read(path, status, look)
                    tail.stop = tail.seen  # all that the copy lacks and that ever existed has been seen
        return False

    def _likely_copies(self, tail: Tail[T], look: Look, *, truncated: bool) -> list[File]:
        """A finished file needs no copy, unless the glob matches that and would have it read again."""
        return [
            (path, status)
            for path, status in self._leftovers.strangers(look)
            if tail.seen or _is_packed_from_unread(tail, path, look)
            if path != tail.path and (not tail.ended or identity(status) in look.matched)
            if (truncated and tail.stop is None) or without_packing(path) != path
        ]

    def _seek_replacement(self, tail: Tail[T], look: Look) -> None:
        """For a file that is still open, but has been deleted or set aside by an editor."""
        key = tail.key
        moved = tail.is_deleted and self._move_to_copy(tail, look, truncated=False)
        if moved or (tail.stop is None and self._move_to_replacement(tail, look)):
            look.tracked.discard(key)
        elif tail.ended and tail.is_deleted:
            self._leftovers.add_gone(tail)

    def _move_to_replacement(self, tail: Tail[T], look: Look) -> bool:
        """Go on in a longer copy that has taken the file's name, as rsync and editors leave one."""
        for path, status in regular([tail.split] if not tail.is_rotated or is_backup(tail.path, tail.origin) else []):
            with opened(path) as fd:
                if fd is None or identity(status) in look.tracked or not tail.seen:
                    continue
                if tail.is_in(fd) and (tail.fd is None or _begins_with(fd, tail.fd)):
                    tail.move_to(path, status, os.dup(fd), unpacks=False)
                    look.tracked.add(tail.key)
                    self.was_rotated = True
                    return True
                self._refuse_edit(tail, fd)
        return False

    def _is_being_rewritten(self, tail: Tail[T], look: Look) -> bool:
        """A longer copy that is written over a file is at first shorter than what has been read."""
        with opened(tail.path) as fd:
            if fd is None or tail.stop is not None or tail.seen < SAMPLE_BYTES:
                return False
            status = os.fstat(fd)
            if look.continuous and (not status.st_size or tail.outran(fd)):
                if tail.rewritten is None or tail.rewritten[0] != status.st_size:
                    tail.rewritten = (status.st_size, look.now)
                if look.now - tail.rewritten[1] <= QUIET_SECONDS:
                    return True
            self._refuse_edit(tail, fd)
        return False

    def _refuse_edit(self, tail: Tail[T], fd: int) -> None:
        if tail.seen > SAMPLE_BYTES and sample(fd, tail.seen)[0] == tail.digest[0]:
            self._reject(tail.split, "lines that had been read were changed, so the file can only be read anew")

    def _give_up(self, tail: Tail[T], look: Look, *, truncated: bool) -> None:
        if not _is_harmless_to_lose(tail, look):
            how = "it was truncated" if truncated else "it is gone"
            self._reject(
                tail.path,
                f"{how}, and no full copy is beside it, so what followed line {tail.mark.lines} may be lost; "
                f"put it back",
            )
        if truncated:
            self._heritage[tail.key] = (b"", tail.notes)
        else:
            self._leftovers.add_gone(tail)
        tail.abandon()
        self.was_rotated = True

    def _add_missed(self, tail: Tail[T], look: Look) -> list[Tail[T]]:
        """Add the files that came after this one, and whose names differ from its new one only in digits."""
        name = os.path.basename(without_packing(tail.path))
        kept = os.path.commonprefix([name, tail.origin])  # noqa: RUF071 (these are names, not paths)
        shape = re.escape(kept) + "[0-9]+".join(map(re.escape, re.split("[0-9]+", name[len(kept) :])))
        files = []
        for path, status in self._leftovers.strangers(look):
            other = os.path.basename(without_packing(path))
            later_day = name < other and differ_only_in_date(name, other)
            if (name != tail.origin and re.fullmatch(shape, other)) or (later_day and _is_linked_past(path, look)):
                files.append((path, status))
        files.sort(key=lambda file: (file[1].st_mtime_ns, abs(_number(file[0]) - _number(name))))
        missed = [self._add(path, status, look) for path, status in files]
        for later in missed:
            later.origin, later.unpacks = tail.origin, names_packed_file(later.path)
        return missed

    def _is_complete(self, tail: Tail[T], look: Look) -> bool:
        """Whether its writer has moved on, so that a last line without an end can be passed on."""
        if tail.unpacks:
            return True
        quiet_seconds = look.now - tail.changed_at
        if quiet_seconds <= QUIET_SECONDS or not tail.is_checked:
            return False
        if tail.unended_line is None:
            return tail.key not in look.matched
        if tail.key in look.matched and not tail.is_rotated and tail.split not in look.superseded:
            return False
        moved_on = any(later.seen for later in self.tails[self.tails.index(tail) + 1 :]) and not tail.mark.packed
        return tail.is_deleted or moved_on or quiet_seconds > PATIENCE_SECONDS

    def _retire(self, look: Look) -> None:
        """One that still matches is remembered, so that it is not taken for a new file."""
        for tail in [tail for tail in self.tails if tail.ended]:
            may_grow = tail.resting and not tail.unpacks and not tail.is_deleted and tail.key is not None
            watched = tail.key in look.matched or (may_grow and look.now - tail.changed_at <= KEEP_SECONDS)
            if tail.is_named or not watched:
                tail.close()
            if not watched:
                self.tails.remove(tail)
                look.tracked.discard(tail.key)
                self._leftovers.add(tail)

    def _originals_of(self, path: str) -> list[Tail[T]]:
        """The followed files that one of this name may have been copied or packed from."""
        return [
            tail
            for tail in self.tails
            if tail.key and tail.path != path
            if tail.path == without_packing(path) or is_rotation_of(os.path.basename(path), tail.origin)
        ]

    def _may_be_copy(self, path: str, look: Look) -> bool:
        if not self._originals_of(path):
            return False
        with look.content(path) as copy:
            return copy is None or self._is_copy(path, look)

    def _is_copy(self, path: str, look: Look) -> bool:
        """Whether a followed file begins with all that this one holds."""
        for tail in self._originals_of(path):
            with opened(tail.path) as original:
                if original is not None and not is_packed(original):
                    with look.content(path) as copy:
                        if copy is not None and _begins_with(original, copy):
                            return True
        return False


def _find(tail: Tail[Any], look: Look) -> File | None:
    """By its inode alone, as devices may be numbered otherwise after a restart."""
    assert tail.key is not None
    inode = tail.key[1]
    return next((file for file in regular([tail.path]) if file[1].st_ino == inode), None) or next(
        (file for file in look.beside(tail.path) if file[1].st_ino == inode), None
    )


def _is_reused(tail: Tail[Any], path: str, status: os.stat_result) -> bool:
    """Whether the changed file that has its inode is a new one."""
    if _is_new_generation(tail, path):
        return True
    if tail.stop is not None and not tail.resting and tail.stamp and status.st_size != tail.stamp[0]:
        return True  # it was a copy, and those do not grow
    packed_since = (without_packing(path) == path) != (without_packing(tail.path) == tail.path)
    return path != tail.path and (packed_since or path == tail.split)  # no rotation renames a file in these ways


def _is_new_generation(tail: Tail[Any], path: str) -> bool:
    with opened(path) as fd:
        return fd is not None and not tail.is_same_generation(fd)


def _is_packed_from_unread(tail: Tail[Any], path: str, look: Look) -> bool:
    """Of a rotated file of which nothing has been read, only the size is known."""
    if tail.stamp is None or not tail.stamp[0] or without_packing(path) == path:
        return False
    with look.content(path) as fd:
        return fd is not None and os.fstat(fd).st_size == tail.stamp[0]


def _is_harmless_to_lose(tail: Tail[Any], look: Look) -> bool:
    """Whether all of it had been read, and nothing is likely to have been added while nobody looked."""
    if tail.ended or tail.stop == 0:
        return True
    cleared_away = look.is_glob and not os.path.lexists(tail.path)
    finished = tail.stop is not None or tail.is_rotated or tail.split in look.superseded
    return tail.is_read_out and (look.continuous or cleared_away or finished)


def _is_linked_past(path: str, look: Look) -> bool:
    """Whether a later file of this dated name is followed, as when a link is pointed at each day's file."""
    return any(differ_only_in_date(path, later) and path < later for later, _ in look.matched.values())


def _begins_with(fd: int, start: int) -> bool:
    size = os.fstat(start).st_size
    return sample(fd, size) == sample(start, size)


def _number(path: str) -> int:
    return int(re.sub("[^0-9]", "", os.path.basename(without_packing(path))) or 0)
