"""Remembering which files next to a followed log must not be read."""

import os
from typing import Any, NamedTuple

from iceflow.io.files.following.log_names import uncompressed_name
from iceflow.io.files.following.scan import DirectoryScan, FoundFile, opened
from iceflow.io.files.following.tail import Tail, file_id_of, sample


class KnownFile(NamedTuple):
    """What recognises an ignored file, besides its inode."""

    modified_ns: int
    size: int
    digest: tuple[int, int]  # see `sample`


class IgnoredFiles:
    """The files of one log that were there before the source started, or that have been read to their end.

    They are recognised even after they have been compressed. So any other file with a rotated name must have been
    written and rotated between two scans, and still has to be read.
    """

    def __init__(self, stem: str, known: list[tuple[int, KnownFile]]) -> None:
        self.known = dict(known)  # by inode
        self._stem = stem
        self._compressed_known: dict[tuple[int, int, int], bool] = {}  # a cache, by inode, time and size

    def unknown_files(self, scan: DirectoryScan, prefix: str = "") -> list[FoundFile]:
        """Return the files whose names begin with the stem, or with `prefix`, and are neither followed nor ignored.

        A compressed file is left out while the file that it is made from still exists.
        """
        return [
            (path, status)
            for path, status in scan.siblings(self._stem, prefix or os.path.basename(self._stem))
            if file_id_of(status) not in scan.tracked and not self._is_known(path, status)
            if (plain := uncompressed_name(path)) == path
            or not (os.path.exists(plain) or self._is_compressed_known_file(path, status, scan))
        ]

    def ignore_unmatched(self, scan: DirectoryScan) -> None:
        """Start afresh, and ignore all of the log's files that are neither followed nor matched now."""
        self.known, self._compressed_known = {}, {}
        for path, status in self.unknown_files(scan):
            if file_id_of(status) not in scan.matched:
                self._remember(path, status.st_ino)

    def add(self, tail: Tail[Any]) -> None:
        """Ignore a file that is no longer followed."""
        if tail.file_id is not None and not self._remember(tail.path, tail.file_id[1]):
            self.add_gone(tail)

    def add_gone(self, tail: Tail[Any]) -> None:
        """Remember what was read from a file that is gone, in order to recognise a compressed copy of it."""
        assert tail.file_id is not None
        self.known[tail.file_id[1]] = KnownFile(0, tail.seen, tail.digest)
        self._compressed_known = {}

    def _remember(self, path: str, inode: int) -> bool:
        with opened(path) as fd:
            if fd is None or (status := os.fstat(fd)).st_ino != inode:
                return False
            self.known[inode] = KnownFile(status.st_mtime_ns, status.st_size, sample(fd, status.st_size))
        return True

    def _is_known(self, path: str, status: os.stat_result) -> bool:
        if status.st_ino not in self.known:
            return False
        time, size, digest = self.known[status.st_ino]
        if status.st_mtime_ns == time and status.st_size == size:
            return True
        with opened(path) as fd:
            return fd is not None and size > 0 and sample(fd, size) == digest

    def _is_compressed_known_file(self, path: str, status: os.stat_result, scan: DirectoryScan) -> bool:
        """Return whether this compressed file holds a known file that is gone."""
        if (key := (status.st_ino, status.st_mtime_ns, status.st_size)) not in self._compressed_known:
            siblings = scan.siblings(self._stem, os.path.basename(self._stem))
            there = {status.st_ino for name, status in siblings if self._is_known(name, status)}
            self._compressed_known[key] = False
            gone = {(old.size, old.digest) for inode, old in self.known.items() if old.size and inode not in there}
            if gone:
                with scan.content(path) as fd:
                    if fd is not None:
                        self._compressed_known[key] = (size := os.fstat(fd).st_size, sample(fd, size)) in gone
        return self._compressed_known[key]
