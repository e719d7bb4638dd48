"""One scan of the directories that hold followed files."""

import os
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeAlias

from iceflow.io.files.compression import MAGIC_BYTES
from iceflow.io.files.following.log_names import uncompressed_name
from iceflow.io.files.following.tail import decompressed_copy, file_id_of, is_compressed
from iceflow.io.files.paths import GlobMatch
from iceflow.model.errors import InputError

FoundFile: TypeAlias = tuple[str, os.stat_result]


class DirectoryScan:
    """The files that the source's path matches at one moment, under their real names.

    It also lists and decompresses the other files in their directories on request, and caches that until `close`.
    """

    def __init__(
        self, matches: Iterable[GlobMatch], now: float, *, is_glob: bool, continuous: bool, superseded: Collection[str]
    ) -> None:
        self.now = now
        self.is_glob = is_glob
        self.continuous = continuous  # the previous scan was moments ago, so little can have been missed
        self.superseded = superseded  # the splits that had a successor at the previous scan
        self.matched: dict[tuple[int, int], FoundFile] = {}  # by device and inode
        self.tracked: set[tuple[int, int] | None] = set()  # the files that a `Tail` is reading
        self._names: dict[str, list[str]] = {}
        self._decompressed: dict[str, int | None] = {}
        real_directory = cache(without_links)
        for path, status, is_link in matches:
            directory, name = os.path.split(path)
            real = os.path.realpath(path) if is_link else os.path.join(real_directory(directory), name)
            self.matched[file_id_of(status)] = (real, status)

    def siblings(self, path: str, prefix: str = "") -> list[FoundFile]:
        """Return the regular files in the directory of `path` whose names begin with `prefix`, oldest first."""
        directory = os.path.dirname(path)
        if directory not in self._names:
            self._names[directory] = []
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                self._names[directory] = sorted(os.listdir(directory or "."))
        names = self._names[directory]
        first, last = bisect_left(names, prefix), bisect_right(names, prefix, key=lambda name: name[: len(prefix)])
        paths = [os.path.join(directory, name) for name in names[first:last]]
        return sorted(regular_files(paths), key=oldest_first)

    @contextmanager
    def content(self, path: str) -> Iterator[int | None]:
        """Yield a descriptor of the file's decompressed content, or None if it is gone or is still being compressed."""
        with opened(path) as fd:
            if fd is None or not is_compressed(fd):
                too_short = fd is not None and uncompressed_name(path) != path and os.fstat(fd).st_size < MAGIC_BYTES
                yield None if too_short else fd
                return
            if path not in self._decompressed:
                try:
                    self._decompressed[path] = decompressed_copy(path, fd)
                except InputError:
                    self._decompressed[path] = None
        yield self._decompressed[path]

    def close(self) -> None:
        for fd in self._decompressed.values():
            if fd is not None:
                os.close(fd)


def without_links(path: str) -> str:
    """Return the real path, since that is where the file is rotated. A path without links keeps its spelling."""
    real = os.path.realpath(path)
    return path if real == os.path.abspath(path) else real


def oldest_first(file: FoundFile) -> tuple[int, int, str]:
    """The sort key for files. Of two with the same time, the one with the longer name is the rotated one."""
    return file[1].st_mtime_ns, -len(file[0]), file[0]


def regular_files(paths: list[str]) -> Iterator[FoundFile]:
    """Yield the regular files among `paths`. Links are left out, as their targets are found under their own names."""
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((status := os.lstat(path)).st_mode):
                yield path, status


def names_compressed_file(path: str) -> bool:
    with opened(path) as fd:
        return fd is not None and is_compressed(fd)


@contextmanager
def opened(path: str) -> Iterator[int | None]:
    """Yield a descriptor of the file, or None if the file is gone or may not be read."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        yield None
        return
    try:
        yield fd
    finally:
        os.close(fd)
