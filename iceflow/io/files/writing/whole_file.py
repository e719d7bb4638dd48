"""An output that appears all at once: it is written as a hidden draft beside its path, and then renamed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from iceflow.io.files.paths import descriptor
from iceflow.io.files.writing.destination import require_no_writer, require_writable, require_writable_directory
from iceflow.io.files.writing.file_locks import LockedFile
from iceflow.io.host_flags import will_run
from iceflow.model.errors import ConfigError
from iceflow.store import disk


def check_whole_file(path: str) -> None:
    """Raise `ConfigError` unless a `WholeFile` can be written at this path."""
    is_inherited = descriptor(path, 1) is not None
    if not is_inherited:
        require_writable(path)
    if is_inherited or (os.path.exists(path) and not os.path.isfile(path)):
        raise ConfigError(f"this format is written to a file, and not to a stream such as {path!r}; name a file")
    draft = _draft_of(path)
    require_writable_directory(path, str(draft.parent))
    if will_run.get():
        require_no_writer(path, path)
        require_no_writer(str(draft), path)


class WholeFile:
    """Until it is closed, it holds the locks of the draft and of the file that it will replace, if there is one."""

    def __init__(self, path: str, *, durable: bool) -> None:
        self._path = Path(path).resolve()
        self._draft_path = _draft_of(path)
        self._durable = durable
        self._old: LockedFile | None = None
        self._draft = LockedFile(str(self._draft_path), os.O_RDWR | os.O_CREAT, path)
        while not self._has_draft():  # the writer before renamed or deleted it while this one waited for the lock
            self._draft.close()
            self._draft = LockedFile(str(self._draft_path), os.O_RDWR | os.O_CREAT, path)
        try:
            self._old = LockedFile(path, os.O_RDWR) if self._path.exists() else None
        except BaseException:
            self.close()
            raise

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """Yield the empty draft, and give it the file's name unless the `with` block raises."""
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(self._path, self._draft_path)
        with self._draft_path.open("wb") as file:
            yield file
        if self._durable:
            disk.flush(self._draft_path)
        self._draft_path.replace(self._path)
        if self._durable:
            disk.flush(self._path.parent)

    def close(self) -> None:
        with suppress(OSError):
            if self._has_draft():
                self._draft_path.unlink()
        self._draft.close()
        if self._old is not None:
            self._old.close()

    def _has_draft(self) -> bool:
        try:
            return os.path.samestat(self._draft_path.stat(), os.fstat(self._draft.fd))
        except FileNotFoundError:
            return False


def _draft_of(path: str) -> Path:
    target = Path(path).resolve()
    return target.with_name(f".{target.name}.draft")
