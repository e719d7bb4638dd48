"""The files beside a log that are not to be read."""

import os
from typing import Any

from iceflow.io.files.following.log_names import without_packing
from iceflow.io.files.following.scan import File, Look, opened
from iceflow.io.files.following.tail import Tail, identity, sample


class Leftovers:
    """Knows the files with one stem that were there before, or have been read, also once they have been packed.

    Any other that is named like a rotated file came between two looks.
    """

    def __init__(self, stem: str, saved: Any) -> None:
        self._stem = stem
        self._known: dict[int, tuple[int, int, tuple[int, int]]] = dict(saved)  # by inode: time, size and sample
        self._repacked: dict[tuple[int, int, int], bool] = {}  # by inode, time and size, as unpacking is slow

    def saved(self) -> Any:
        return list(self._known.items())

    def strangers(self, look: Look, prefix: str = "") -> list[File]:
        """The files with the stem, or that longer prefix, which are neither followed nor left over.

        A packed file is not one of them while the file that it is made from is still there.
        """
        return [
            (path, status)
            for path, status in look.beside(self._stem, prefix or os.path.basename(self._stem))
            if identity(status) not in look.tracked and not self._is_known(path, status)
            if (plain := without_packing(path)) == path
            or not (os.path.exists(plain) or self._is_repacked(path, status, look))
        ]

    def take_stock(self, look: Look) -> None:
        """All that is not to be followed now is left over."""
        self._known, self._repacked = {}, {}
        for path, status in self.strangers(look):
            if identity(status) not in look.matched:
                self._remember(path, status.st_ino)

    def add(self, tail: Tail[Any]) -> None:
        """A file that is followed no longer."""
        if tail.key is not None and not self._remember(tail.path, tail.key[1]):
            self.add_gone(tail)

    def add_gone(self, tail: Tail[Any]) -> None:
        """A packed copy of what was read from it may be there."""
        assert tail.key is not None
        self._known[tail.key[1]] = (0, tail.seen, tail.digest)
        self._repacked = {}

    def _remember(self, path: str, inode: int) -> bool:
        with opened(path) as fd:
            if fd is None or (status := os.fstat(fd)).st_ino != inode:
                return False
            self._known[inode] = (status.st_mtime_ns, status.st_size, sample(fd, status.st_size))
        return True

    def _is_known(self, path: str, status: os.stat_result) -> bool:
        if status.st_ino not in self._known:
            return False
        time, size, digest = self._known[status.st_ino]
        if status.st_mtime_ns == time and status.st_size == size:
            return True
        with opened(path) as fd:
            return fd is not None and size > 0 and sample(fd, size) == digest

    def _is_repacked(self, path: str, status: os.stat_result, look: Look) -> bool:
        """Whether it holds a known file that is gone."""
        if (key := (status.st_ino, status.st_mtime_ns, status.st_size)) not in self._repacked:
            beside = look.beside(self._stem, os.path.basename(self._stem))
            there = {status.st_ino for name, status in beside if self._is_known(name, status)}
            self._repacked[key] = False
            if gone := {
                (size, digest) for inode, (_, size, digest) in self._known.items() if size and inode not in there
            }:
                with look.content(path) as fd:
                    if fd is not None:
                        self._repacked[key] = (size := os.fstat(fd).st_size, sample(fd, size)) in gone
        return self._repacked[key]
