"""Keeping track of a log and of the files that rotation makes of it."""

import logging
import os
import re
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeAlias, TypeVar

from iceflow.io.tail import SAMPLE_BYTES, Start, Tail, identity, sample

log = logging.getLogger(__name__)

T = TypeVar("T")
File: TypeAlias = tuple[str, os.stat_result]

QUIET_SECONDS = 5.0  # a file that has left the glob and not changed for so long is taken to be complete


class Look:
    """The files that are to be followed at one moment, and what else is in their directories."""

    def __init__(self, paths: list[str], now: float) -> None:
        self.now = now
        self.matched = {identity(status): (path, status) for path, status in _regular(paths[::-1])}
        self.tracked: set[tuple[int, int] | None] = set()
        self._names: dict[str, list[str]] = {}

    def beside(self, path: str, prefix: str = "") -> list[File]:
        """The regular files in the same directory whose names begin with `prefix`, the oldest first."""
        directory = os.path.dirname(path)
        if directory not in self._names:
            self._names[directory] = []
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                self._names[directory] = sorted(os.listdir(directory or "."))
        names = self._names[directory]
        first, last = (
            find(names, prefix, key=lambda name: name[: len(prefix)]) for find in (bisect_left, bisect_right)
        )
        paths = [os.path.join(directory, name) for name in names[first:last]]
        return sorted(_regular(paths), key=age)


def age(file: File) -> tuple[int, int, str]:
    """Of two files with one time, the longer name is the rotated one."""
    return file[1].st_mtime_ns, -len(file[0]), file[0]


class Family(Generic[T]):
    """The followed files that have one stem, the oldest first.

    `old` holds, by inode, the time, size and sample of files beside them that are not to be read: those that were
    there before, and those that have been read. Any other that is named like a rotated file came between two looks.
    """

    def __init__(self, stem: str, start: Start[T], saved: Any = ((), ())) -> None:
        self.stem = stem
        self.tails = [Tail.restored(tail, start) for tail in saved[0]]
        self._old: dict[int, tuple[int, int, tuple[int, int]]] = dict(saved[1])
        self._start = start
        self._heritage: dict[tuple[int, int] | None, tuple[bytes, Any]] = {}  # for what a truncated file now holds
        self._suspects: dict[tuple[int, int], tuple[int, float]] = {}  # the size of a likely copy, and since when

    def saved(self) -> Any:
        return [tail.saved() for tail in self.tails], list(self._old.items())

    def review(self, look: Look) -> None:
        """Find out what has become of each file."""
        self._heritage = {}
        lost = [tail for tail in self.tails if tail.key is not None and not self._is_whole(tail, look)]
        lost += [tail for tail in self.tails if tail not in lost and self._numbered_copies(tail, look)]
        look.tracked -= {tail.key for tail in lost}
        for tail in lost:
            self._seek_copy(tail, look)
        for tail in [tail for tail in self.tails if tail.key is not None and tail.key not in look.matched]:
            self._add_missed(tail, look)
            if tail.stop is None and tail.fd is not None and look.now - tail.changed_at > QUIET_SECONDS:
                tail.stop, tail.due = os.fstat(tail.fd).st_size, True
        self._retire(look)

    def adopt(self, files: list[File], look: Look, *, first: bool) -> None:
        """Begin to follow these files, except for what looks like a copy that a truncation is about to follow."""
        count, suspects = len(self.tails), self._suspects
        self._suspects = {}
        for path, status in files:
            key = identity(status)
            if not first and key not in self._heritage and self._is_copy(path, status.st_size):
                size, since = suspects.get(key, (-1, look.now))
                self._suspects[key] = (status.st_size, since := since if size == status.st_size else look.now)
                if look.now - since <= QUIET_SECONDS:
                    continue
            packed_again = not first and path.endswith(".gz") and any(self._origins_of(path))
            carry, notes = self._heritage.get(key, (b"", None))
            tail = self._add(path, key, look, carry, notes)
            tail.stop = 0 if packed_again else None
        if len(self.tails) > count:
            self._old = {}
            for path, status in self._strangers(look):
                self._remember(path, status.st_ino)

    def _add(self, path: str, key: tuple[int, int], look: Look, carry: bytes = b"", notes: Any = None) -> Tail[T]:
        tail = Tail(path, self._start, carry=carry, notes=notes)
        tail.key, tail.changed_at = key, look.now
        self.tails.append(tail)
        look.tracked.add(key)
        return tail

    def _is_whole(self, tail: Tail[T], look: Look) -> bool:
        """Whether it is still there, under any name, and begins as it did."""
        assert tail.key is not None
        if (found := look.matched.get(tail.key) or self._find(tail, look)) is not None:
            if tail.stop == 0 and tail.path.endswith(".gz") and not found[0].endswith(".gz"):
                return False  # a new file has got its inode
            tail.path, status = found
            look.tracked.add(key := identity(status))
            tail.key = key
        elif tail.fd is not None:
            status = os.fstat(tail.fd)
        else:
            return False
        if (stamp := (status.st_size, status.st_mtime_ns)) != tail.stamp:
            tail.stamp, tail.changed_at = stamp, look.now
        elif tail.fd is None and tail.key in look.matched:
            return True
        tail.due = not tail.ended
        was_open = tail.fd is not None
        if not tail.open():
            tail.stamp = None
            return True
        assert tail.fd is not None
        whole = tail.is_in(tail.fd)
        if not was_open and tail.key in look.matched:
            tail.close()  # there may be more files than descriptors
        return whole

    def _find(self, tail: Tail[T], look: Look) -> File | None:
        """By its inode alone, as devices may be numbered otherwise after a restart."""
        assert tail.key is not None
        inode = tail.key[1]
        return next((file for file in _regular([tail.path]) if file[1].st_ino == inode), None) or next(
            (file for file in look.beside(tail.path) if file[1].st_ino == inode), None
        )

    def _numbered_copies(self, tail: Tail[T], look: Look) -> list[File]:
        """When little has been read, a file may begin alike after a truncation. Then only its copy shows that."""
        if tail.seen >= SAMPLE_BYTES or tail.key not in look.matched or os.path.basename(tail.path) != tail.origin:
            return []
        copies = []
        for path, status in self._strangers(look, tail.origin):
            numbered = re.fullmatch("[-._][-_0-9]+", os.path.basename(path).removeprefix(tail.origin))
            if numbered and ("." in tail.origin or identity(status) not in look.matched):
                with _opened(path) as fd:
                    if fd is not None and tail.is_in(fd) and not self._is_copy(path, status.st_size):
                        copies.append((path, status))
        return copies

    def _seek_copy(self, tail: Tail[T], look: Look) -> None:
        key, truncated = tail.key, tail.key in look.matched
        candidates = self._numbered_copies(tail, look) or (self._strangers(look) if tail.seen else [])
        for path, status in candidates if tail.stop is None else ():
            with _opened(path) as fd:
                if fd is None or identity(status) == key:
                    continue
                if tail.is_in(fd):
                    tail.move_to(path, os.dup(fd))
                    break
                if tail.outran(fd):
                    read = self._add(path, identity(status), look)
                    read.seen, read.digest, read.stop = status.st_size, sample(fd, status.st_size), 0
        else:
            if tail.stop is None and (truncated or tail.due):
                how = "was truncated, and no full copy is beside it" if truncated else "is gone"
                log.warning("%s %s; whatever followed line %d in it is lost", tail.path, how, tail.mark.lines)
            tail.move_to(tail.path, None)
            self._heritage[key] = (b"", tail.notes)
            return
        look.tracked.add(tail.key)
        if truncated:
            carry = tail.freeze()
            for later in self._add_missed(tail, look):
                later.carry, later.notes = carry, tail.notes
                carry = later.freeze() if later.open() else b""
            self._heritage[key] = (carry, tail.notes)

    def _add_missed(self, tail: Tail[T], look: Look) -> list[Tail[T]]:
        """Add the files that were rotated after this one, and whose names differ from its new one only in digits."""
        name = os.path.basename(tail.path)
        kept = os.path.commonprefix([name, tail.origin])  # noqa: RUF071 (these are names, not paths)
        shape = re.escape(kept) + "[0-9]+".join(map(re.escape, re.split("[0-9]+", name[len(kept) :])))
        strangers = self._strangers(look) if name != tail.origin else []
        files = [file for file in strangers if re.fullmatch(shape, os.path.basename(file[0]))]
        files.sort(key=lambda file: (file[1].st_mtime_ns, abs(_number(file[0]) - _number(name))))
        missed = [self._add(path, identity(status), look) for path, status in files]
        for later in missed:
            later.origin = tail.origin
        return missed

    def _retire(self, look: Look) -> None:
        """One that still matches is remembered, so that it is not taken for a new file."""
        for tail in [tail for tail in self.tails if tail.ended]:
            tail.close()
            if tail.key not in look.matched:
                self.tails.remove(tail)
                look.tracked.discard(tail.key)
                if tail.key is not None:
                    self._remember(tail.path, tail.key[1])

    def _remember(self, path: str, inode: int) -> None:
        with _opened(path) as fd:
            if fd is not None and (status := os.fstat(fd)).st_ino == inode:
                self._old[inode] = (status.st_mtime_ns, status.st_size, sample(fd, status.st_size))

    def _strangers(self, look: Look, prefix: str = "") -> list[File]:
        """The files with the family's stem, or that longer prefix, which are neither followed nor old."""
        files = look.beside(self.stem, prefix or os.path.basename(self.stem))
        return [file for file in files if identity(file[1]) not in look.tracked and not self._is_old(*file)]

    def _is_old(self, path: str, status: os.stat_result) -> bool:
        if status.st_ino not in self._old:
            return False
        time, size, digest = self._old[status.st_ino]
        if status.st_mtime_ns == time and status.st_size == size:
            return True
        with _opened(path) as fd:
            return fd is not None and size > 0 and sample(fd, size) == digest

    def _origins_of(self, path: str) -> Iterator[Tail[T]]:
        """The files whose names this one's extends, as `app.log.1` does that of `app.log`."""
        name = os.path.basename(path)
        return (tail for tail in self.tails if tail.key and name != tail.origin and name.startswith(tail.origin))

    def _is_copy(self, path: str, size: int) -> bool:
        for tail in self._origins_of(path):
            with _opened(path) as copy, _opened(tail.path) as original:
                if copy is not None and original is not None and sample(copy, size) == sample(original, size):
                    return True
        return False


def _number(path: str) -> int:
    return int(re.sub("[^0-9]", "", os.path.basename(path)) or 0)


def _regular(paths: list[str]) -> Iterator[File]:
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                yield path, status


@contextmanager
def _opened(path: str) -> Iterator[int | None]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        yield None
        return
    try:
        yield fd
    finally:
        os.close(fd)
