"""Telling whether input files are still what they were when a run began."""

import json
import os
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import mmh3

from iceflow.io.files.decoding.blocks import FileBlocks
from iceflow.io.files.paths import explained, input_name, open_input
from iceflow.model.errors import InputError
from iceflow.store import disk

_FILE_NAME = "inputs-v1.json"
_SETTLED_NS = 2 * 10**9  # a file changed more recently could change again without its times showing it


class Entry(NamedTuple):
    path: str
    size: int
    digest: str
    stamp: str  # while this stays the same, so does the content; empty if that is not certain


class Inventory:
    """The names and contents of a source's files, as one digest.

    The digest alone, which goes into the source's position, decides whether a run may resume. The entries are saved
    in the instance's directory only to say which file differs, and to save reading untouched files again.
    """

    def __init__(self, pattern: str, paths: list[str], directory: Path | None) -> None:
        self._pattern = input_name(pattern)
        self._file = directory / _FILE_NAME if directory else None
        self._before = self._load()
        self._seen = {path: _look_at(path, self._before.get(path)) for path in paths}
        self.entries = [entry for entry, _ in self._seen.values()]
        self.digest = mmh3.mmh3_x64_128_digest(json.dumps([entry[:3] for entry in self.entries]).encode())

    def content_digest(self) -> str:
        """Leaves out the paths, since each host may keep its copy somewhere else."""
        contents = [(entry.size, entry.digest) for entry in self.entries]
        return mmh3.mmh3_x64_128_digest(json.dumps(contents).encode()).hex()

    def save(self) -> None:
        if self._file is not None:
            with explained(f"write {self._file}"):
                disk.make_directories(self._file.parent, durable=False)
                with open(self._file, "w", opener=disk.private) as file:
                    file.write(json.dumps(self.entries))

    def require(self, digest: bytes) -> None:
        if digest != self.digest:
            raise changed_input(self._difference())

    def open(self, path: str) -> int:
        """A descriptor of one of the files, unless another has taken its name, as happens when logs are rotated."""
        fd, (entry, inode) = open_input(path), self._seen[path]
        if os.fstat(fd).st_ino != inode and _look_at(path, None)[0].digest != entry.digest:
            os.close(fd)
            raise InputError(
                f"{path} was replaced before it could be read; read copies that stay as they are, or pass follow=True"
            )
        return fd

    def _load(self) -> dict[str, Entry]:
        try:
            return {row[0]: Entry(*row) for row in json.loads(self._file.read_text())} if self._file else {}
        except (OSError, ValueError, TypeError):
            return {}

    def _difference(self) -> str:
        now = {entry.path: entry for entry in self.entries}
        for path, entry in self._before.items():
            if path not in now:
                return f"{input_name(path)} is gone"
            if now[path].digest != entry.digest:
                return f"{input_name(path)} has changed"
        added = [path for path in now if self._before and path not in self._before]
        return f"{added[0]} has been added to {self._pattern}" if added else f"{self._pattern} has changed"


def changed_input(what: str) -> InputError:
    return InputError(
        f"{what} since this run began, so the run cannot resume; put the input back as it was, "
        f"or start again with an empty state directory"
    )


def _look_at(path: str, before: Entry | None) -> tuple[Entry, int]:
    """Also gives the file's inode."""
    with explained(f"read {input_name(path)}"):
        fd = open_input(path)
        with closing(FileBlocks(path, fd)) as blocks:
            status, start = os.fstat(fd), os.lseek(fd, 0, os.SEEK_CUR)
            stamp = f"{status.st_ino} {start} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            if before is not None and before.stamp == stamp:
                return before, status.st_ino
            settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
            digest, size = mmh3.mmh3_x64_128(), 0
            while block := blocks.read():
                digest.update(block)
                size += len(block)
    return Entry(path, min(size, status.st_size), digest.digest().hex(), stamp if settled else ""), status.st_ino
