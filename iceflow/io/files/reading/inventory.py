"""The list of a bounded source's files: whether they are unchanged on a resume, and which instance reads what."""

import json
import os
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import mmh3

from iceflow.io.files.compression import MAGIC_BYTES, compression_of
from iceflow.io.files.decoding.blocks import FileBlocks, encoding_from_bom, is_wide
from iceflow.io.files.paths import input_name, open_input, os_errors_explained
from iceflow.model.errors import THEN_DROP, InputError
from iceflow.runtime.actors.actor import Context
from iceflow.store import disk

_FILE_NAME = "inputs-v1.json"
_STABLE_AFTER_NS = 2 * 10**9  # a file that changed more recently could change again and keep its timestamps


class InputFile(NamedTuple):
    """One file of the input, with a digest of its content."""

    path: str
    size: int
    digest: str
    stamp: str  # inode, size and times, which change when the content does; empty for a fresh file


class Inventory:
    """The names and contents of a source's files, summed up in one digest.

    The digest is stored in the source's position, and it alone decides whether a run may resume. The entries are saved
    in the instance's directory too, but only to name the file that differs and to avoid hashing unchanged files again.
    """

    def __init__(self, pattern: str, paths: list[str], directory: Path | None) -> None:
        self._pattern = input_name(pattern)
        self._file = directory / _FILE_NAME if directory else None
        self._before = self._load()
        self._seen = {path: _digest_file(path, self._before.get(path)) for path in paths}
        self.entries = [entry for entry, _ in self._seen.values()]
        self.digest = mmh3.mmh3_x64_128_digest(json.dumps([entry[:3] for entry in self.entries]).encode())

    def content_digest(self) -> str:
        """Return a digest that leaves out the paths, because each host may keep its copy in another place."""
        contents = [(entry.size, entry.digest) for entry in self.entries]
        return mmh3.mmh3_x64_128_digest(json.dumps(contents).encode()).hex()

    def save(self) -> None:
        if self._file is not None:
            with os_errors_explained(f"write {self._file}"):
                disk.make_directories(self._file.parent, durable=False)
                with open(self._file, "w", opener=disk.private) as file:
                    file.write(json.dumps(self.entries))

    def require(self, digest: bytes) -> None:
        """Raise, and name the difference, unless the files still have this digest."""
        if digest != self.digest:
            raise changed_input(self._difference())

    def resume(self, digest: bytes, context: Context) -> None:
        """Do as `require` does, but let an instance that has changed its node find the same contents at other paths."""
        has_moved = context.generation > 1
        if not (has_moved and self.content_digest() in [read.digest for read in context.input_digests.values()]):
            self.require(digest)
        if context.taken_over:
            self.save()

    def open(self, path: str) -> int:
        """Open one of the files. Raise if a different file has taken its name, as happens when logs are rotated."""
        fd, (entry, inode) = open_input(path), self._seen[path]
        if os.fstat(fd).st_ino != inode and _digest_file(path, None)[0].digest != entry.digest:
            os.close(fd)
            raise InputError(
                f"{path} was replaced before it could be read; read copies that stay as they are, or pass follow=True"
            )
        return fd

    def _load(self) -> dict[str, InputFile]:
        try:
            return {row[0]: InputFile(*row) for row in json.loads(self._file.read_text())} if self._file else {}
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
        f"{what} since this run began, so the run cannot resume; put the input back as it was {THEN_DROP}, "
        f"or start again with an empty state directory"
    )


def _digest_file(path: str, before: InputFile | None) -> tuple[InputFile, int]:
    """Return the file's entry and its inode. The entry from `before` is reused if the file is unchanged."""
    with os_errors_explained(f"read {input_name(path)}"):
        fd = open_input(path)
        with closing(FileBlocks(path, fd)) as blocks:
            status, start = os.fstat(fd), os.lseek(fd, 0, os.SEEK_CUR)
            stamp = f"{status.st_ino} {start} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            if before is not None and before.stamp == stamp:
                return before, status.st_ino
            settled = time.time_ns() - status.st_ctime_ns > _STABLE_AFTER_NS
            digest, size = mmh3.mmh3_x64_128(), 0
            while block := blocks.read():
                digest.update(block)
                size += len(block)
    return InputFile(path, min(size, status.st_size), digest.digest().hex(), stamp if settled else ""), status.st_ino


class FileRange(NamedTuple):
    """The part of a file that one instance reads: the records that end after byte `start`, up to byte `stop`."""

    path: str
    size: int
    start: int = 0
    stop: int | None = None  # None means the end of the file, which also ends a last line that has no line end


def ranges_of(files: list[InputFile], instance: int, instances: int, encoding: str) -> list[FileRange]:
    """Return this instance's equal part of all files laid end to end.

    A file that can be read only from its start goes whole to the instance whose part includes its middle.
    """
    if instances == 1:
        return [FileRange(file.path, file.size) for file in files]
    total = sum(file.size for file in files)
    start, stop = total * (instance - 1) // instances, total * instance // instances
    shares = []
    for file in files:
        if max(start, 0) < min(stop, file.size):
            if (start <= 0 and file.size <= stop) or _can_be_split(file.path, encoding):
                shares.append(FileRange(file.path, file.size, max(start, 0), stop if stop < file.size else None))
            elif start <= file.size // 2 < stop:
                shares.append(FileRange(file.path, file.size))
        start, stop = start - file.size, stop - file.size
    return shares


def _can_be_split(path: str, encoding: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(MAGIC_BYTES)
    return compression_of(head) is None and not is_wide(encoding_from_bom(head) or encoding)
