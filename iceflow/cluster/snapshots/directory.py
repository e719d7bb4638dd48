"""A snapshot on disk: a private directory with one file for each store, and a manifest that is written last.

A store's file holds its parts, each after its length in 8 bytes. The manifest has the format's number, and the SHA-256
digest of each of those files.
"""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.snapshots.description import DESCRIPTION, Description
from iceflow.cluster.transfer.parts import StorePart
from iceflow.codec.messages import decode
from iceflow.model.errors import ConfigError, Malformed
from iceflow.model.graph import InstanceId
from iceflow.store import disk
from iceflow.store.directory import close_to_others, try_lock
from iceflow.store.layout import file_name

FORMAT_VERSION = 1

_MANIFEST = "snapshot.json"
_SUFFIX = ".iceflow-store"
_LENGTH_BYTES = 8


class _ManifestFormat(msgspec.Struct):
    format: int


class _SnapshotManifest(_ManifestFormat):
    sha256: dict[str, str]  # by the name of each file


class SnapshotWriter:
    """Fills a directory that is new, is empty, or holds only what an interrupted snapshot has left.

    It locks the directory until it is closed. Closing it before `finish` removes all that it has made.
    """

    def __init__(self, path: Path) -> None:
        self.size_bytes = 0
        self._path = path
        self._digests: dict[str, hashlib._Hash] = {}
        self._is_finished = False
        with self._explaining_errors(), contextlib.ExitStack() as resources:
            self._has_made_directory = not path.exists()
            disk.make_directories(path, durable=True)
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            resources.callback(os.close, lock)
            if not try_lock(lock, fcntl.LOCK_EX):
                raise ConfigError(f"another snapshot is being written to {path}; give a new or empty directory")
            if others := [name for name in os.listdir(path) if not _is_left_over(name)]:
                what = "a snapshot" if _MANIFEST in others else repr(min(others))
                raise ConfigError(f"{path} already holds {what}; give a new or empty directory")
            close_to_others(path)
            self._remove_files()
            self._resources = resources.pop_all()

    def keep(self, instance: InstanceId, part: bytes) -> None:
        name, content = file_name(instance) + _SUFFIX, len(part).to_bytes(_LENGTH_BYTES) + part
        with self._explaining_errors(), open(self._path / name, "ab", opener=disk.private) as file:
            file.write(content)
            file.flush()
            disk.flush_data(file.fileno())  # one large flush at the end would hold up a node on the same disk
        self._digests.setdefault(name, hashlib.sha256()).update(content)
        self.size_bytes += len(content)

    def finish(self) -> None:
        manifest = _SnapshotManifest(FORMAT_VERSION, {name: sum_.hexdigest() for name, sum_ in self._digests.items()})
        with self._explaining_errors():
            disk.flush(self._path)
            content = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
            disk.replace_file(self._path / _MANIFEST, content, durable=True)
        self._is_finished = True

    def close(self) -> None:
        with self._resources, contextlib.suppress(OSError):
            if not self._is_finished:
                (self._path / _MANIFEST).unlink(missing_ok=True)
                self._remove_files()
                if self._has_made_directory:
                    self._path.rmdir()

    def _remove_files(self) -> None:
        for name in filter(_is_left_over, os.listdir(self._path)):
            (self._path / name).unlink()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write a snapshot to {self._path}: {error.strerror}") from None


class SnapshotDirectory:
    """A `WholeSnapshot`. Opening it reads all of it, and raises `ConfigError` unless it is whole."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with self._explaining_errors():
            if not path.is_dir():
                raise ConfigError(f"there is no directory {path}; --restore takes one that `iceflow snapshot` has made")
            if not (path / _MANIFEST).exists():
                raise ConfigError(f"{path} is not a snapshot, or only a part of one: it has no {_MANIFEST}")
            content = (path / _MANIFEST).read_bytes()
            if (found := msgspec.json.decode(content, type=_ManifestFormat).format) != FORMAT_VERSION:
                raise ConfigError(
                    f"the snapshot {path} has format {found}, and this IceFlow reads format {FORMAT_VERSION}; restore "
                    f"it with the release that made it, or a later one"
                )
            self._digests = msgspec.json.decode(content, type=_SnapshotManifest).sha256
            ((_, row),) = [row for part in self.parts(DESCRIPTION) for row in decode(part, StorePart).rows]
            self.description = decode(row, Description)
            for instance in Plan.decode(self.description.plan).owners:
                self._check(instance)

    def parts(self, instance: InstanceId) -> Iterator[bytes]:
        with self._explaining_errors(), self._check(instance).open("rb") as file:
            while length := file.read(_LENGTH_BYTES):
                yield file.read(int.from_bytes(length))

    def _check(self, instance: InstanceId) -> Path:
        path = self._path / (file_name(instance) + _SUFFIX)
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self._digests.get(path.name):
                raise Malformed(f"{path.name} does not have the digest that {_MANIFEST} gives")
        return path

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self._damaged(f"its file {Path(error.filename).name} is missing") from None
        except OSError as error:
            raise ConfigError(f"cannot read the snapshot {self._path}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._damaged(f"{_MANIFEST}: {error}") from None
        except Malformed as error:
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> ConfigError:
        return ConfigError(f"the snapshot {self._path} is damaged: {cause}; copy it again, or restore another one")


def open_snapshot(path: object) -> SnapshotDirectory | None:
    """Check the argument `restore` as a user gave it, and the snapshot that it names."""
    if path is not None and not isinstance(path, str | os.PathLike):
        raise ConfigError(f"restore is the path of a snapshot's directory, or None, not {path!r}")
    return None if path is None else SnapshotDirectory(Path(path))


def _is_left_over(name: str) -> bool:
    return name.endswith(_SUFFIX) or name == f"{_MANIFEST}.new"
