"""One look at the directories of followed files."""

import os
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeAlias

from iceflow.io.files.decoding.unpacking import MAGIC_BYTES
from iceflow.io.files.following.log_names import without_packing
from iceflow.io.files.following.tail import identity, is_packed, unpacked_copy
from iceflow.io.files.globbing import Match
from iceflow.model.errors import InputError

File: TypeAlias = tuple[str, os.stat_result]


class Look:
    """The files that are to be followed at one moment, under their real names, and what else is beside them."""

    def __init__(
        self, matches: Iterable[Match], now: float, *, is_glob: bool, continuous: bool, superseded: Collection[str]
    ) -> None:
        self.now = now
        self.is_glob = is_glob
        self.continuous = continuous  # the look before this one was a moment ago
        self.superseded = superseded  # the splits that had a successor then
        self.matched: dict[tuple[int, int], File] = {}
        self.tracked: set[tuple[int, int] | None] = set()
        self._names: dict[str, list[str]] = {}
        self._unpacked: dict[str, int | None] = {}
        real_directory = cache(without_links)
        for path, status, is_link in matches:
            directory, name = os.path.split(path)
            real = os.path.realpath(path) if is_link else os.path.join(real_directory(directory), name)
            self.matched[identity(status)] = (real, status)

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
        return sorted(regular(paths), key=age)

    @contextmanager
    def content(self, path: str) -> Iterator[int | None]:
        """A descriptor of what the file holds once it is unpacked. None if it is gone, or is still being packed."""
        with opened(path) as fd:
            if fd is None or not is_packed(fd):
                too_short = fd is not None and without_packing(path) != path and os.fstat(fd).st_size < MAGIC_BYTES
                yield None if too_short else fd
                return
            if path not in self._unpacked:
                try:
                    self._unpacked[path] = unpacked_copy(path, fd)
                except InputError:
                    self._unpacked[path] = None
        yield self._unpacked[path]

    def close(self) -> None:
        for fd in self._unpacked.values():
            if fd is not None:
                os.close(fd)


def without_links(path: str) -> str:
    """Where a path really leads, which is where its file is rotated. One without links stays as it is spelled."""
    real = os.path.realpath(path)
    return path if real == os.path.abspath(path) else real


def age(file: File) -> tuple[int, int, str]:
    """Of two files with one time, the longer name is the rotated one."""
    return file[1].st_mtime_ns, -len(file[0]), file[0]


def regular(paths: list[str]) -> Iterator[File]:
    """Without links, which only give a second name to what is found elsewhere."""
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((status := os.lstat(path)).st_mode):
                yield path, status


def names_packed_file(path: str) -> bool:
    with opened(path) as fd:
        return fd is not None and is_packed(fd)


@contextmanager
def opened(path: str) -> Iterator[int | None]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        yield None
        return
    try:
        yield fd
    finally:
        os.close(fd)
