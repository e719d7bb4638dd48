"""What everything on disk shares: making directory entries durable, and the words for what can go wrong."""

import errno
import os
import resource
from pathlib import Path

from iceflow.model.errors import StoreError

_SPARE_FILES = 32  # so few descriptors are free only if a store has just failed to get its own, and has closed them


class TooManyFiles(StoreError):
    """This process may not open another file, which is no fault of the directory."""


def make_directories(path: Path, *, durable: bool) -> None:
    missing = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    if durable:
        for directory in missing:
            flush(directory.parent)


def flush(path: Path) -> None:
    """Put a file's contents, or a directory's entries, on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes, *, durable: bool) -> None:
    """A reader finds the old content or the new, whole. A crash may leave `<name>.new` beside it."""
    new = path.with_name(f"{path.name}.new")
    new.write_bytes(content)
    if durable:
        flush(new)
    new.replace(path)
    if durable:
        flush(path.parent)


def full(path: Path, cause: object) -> StoreError:
    return StoreError(
        f"cannot write {path}: the disk is full, or a quota or file size limit was reached ({cause}); "
        f"free some space and run again, and the run resumes from its last commit"
    )


def damaged(path: Path, cause: object) -> StoreError:
    return StoreError(f"{path} is damaged: {cause}; start the run again with new state directories on every node")


def too_new(path: Path, found: int, known: int) -> StoreError:
    return StoreError(
        f"{path} was written by a newer version of IceFlow (format {found}; this one reads format {known}); "
        f"upgrade IceFlow, or use a new state directory"
    )


def unusable(path: Path, cause: object) -> StoreError:
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return full(path, cause.strerror)
    if _is_out_of_files(cause):
        return TooManyFiles(
            f"cannot use {path}: this process has reached its limit of {_file_limit()} open files, and each instance "
            f"keeps several open; use fewer instances or more workers, or raise the hard limit (`ulimit -Hn`, or "
            f"LimitNOFILE= in a systemd unit)"
        )
    return StoreError(f"cannot use {path}: {cause}; check the path, its permissions and the disk, then run again")


def _file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _is_out_of_files(cause: object) -> bool:
    """SQLite says only that it could not open a file, so then the open ones are counted."""
    if isinstance(cause, OSError):
        return cause.errno == errno.EMFILE
    try:
        return len(os.listdir("/dev/fd")) + _SPARE_FILES > _file_limit() > 0
    except OSError as error:
        return error.errno == errno.EMFILE
