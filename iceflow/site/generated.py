"""Writes generated files, and records their digests. A file is replaced or deleted only if it is still as written."""

import contextlib
import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from iceflow.model.errors import ConfigError
from iceflow.store.disk import replace_file

_RECORD = "written.json"


class GeneratedFile(NamedTuple):
    content: bytes
    executable: bool = False


class GeneratedFiles:
    """Works out what must change below `out`. Only `save` writes anything.

    `files` has their paths relative to `out`. Of the files written earlier, only those in `directories` are looked at.
    """

    def __init__(self, out: Path, files: Mapping[str, GeneratedFile], directories: Collection[str]) -> None:
        self._out = out
        self._files = files
        self._record = _read_record(out / _RECORD)
        self._digests = {name: hashlib.sha256(file.content).hexdigest() for name, file in files.items()}
        prefixes = tuple(f"{directory}/" for directory in directories)
        self._stale = [name for name in self._record if name not in files and name.startswith(prefixes)]
        self.changed: list[str] = []
        for name in [*files, *self._stale]:
            if (found := _digest(out / name)) != self._digests.get(name):
                if found is not None and found not in self._record.get(name, ()):
                    raise ConfigError(
                        f"{out / name} is not as `iceflow site` wrote it, so nothing was changed; "
                        f"make your change in the site's file or the flow's, and then delete this file"
                    )
                self.changed.append(name)

    def save(self) -> None:
        """While files are being written, the record has both digests of each, so that a run can follow a killed one."""
        coming = {name: [*self._record.get(name, ()), digest] for name, digest in self._digests.items()}
        if self.changed:
            self._write_record(self._record | coming)
        for name in sorted(self.changed, key=self._files.__contains__):  # a stale file may be in a new one's way
            path = self._out / name
            if name in self._files:
                make_private_directory(path.parent)
                replace_file(path, self._files[name].content, durable=True)
                path.chmod(0o700 if self._files[name].executable else 0o600)
            else:
                path.unlink()
                with contextlib.suppress(OSError):  # at the first directory that is not empty
                    for directory in Path(name).parents:
                        (self._out / directory).rmdir()
        kept = {name: digests for name, digests in self._record.items() if name not in self._stale}
        if (record := kept | {name: [digest] for name, digest in self._digests.items()}) != self._record:
            self._write_record(record)

    def _write_record(self, record: dict[str, list[str]]) -> None:
        make_private_directory(self._out)
        replace_file(self._out / _RECORD, msgspec.json.format(msgspec.json.encode(record)) + b"\n", durable=True)
        self._record = record


def make_private_directory(path: Path) -> None:
    """Create `path`, and the missing directories above it, all accessible only to their owner."""
    for directory in [*reversed(path.parents), path]:
        if not directory.is_dir():
            directory.mkdir(0o700)


def _read_record(path: Path) -> dict[str, list[str]]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, list[str]]) if path.exists() else {}
    except msgspec.DecodeError:
        raise ConfigError(f"{path} is not the record that `iceflow site` keeps there; move it away") from None


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
