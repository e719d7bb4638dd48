"""Keeping a state directory from other users, also if it existed already or an earlier release filled it."""

import contextlib
import os
import stat
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
# What release 0.1.0 left open to others at the top of a state directory. Anything else there may be the user's own.
_STATE_NAMES = ("iceflow-format", "iceflow-lock", "run.json", "node.db", "stream.db")
_STATE_ENDINGS = ("", ".new", "-wal", "-shm", "-commits")
_STATE_ENTRIES = {"anchor", "collected", "instances", "keys", "nodes"} | {
    name + ending for name in _STATE_NAMES for ending in _STATE_ENDINGS
}


def make_private(directory: Path) -> None:
    """Take away what other users may do with the state in `directory`.

    A directory that has other uses keeps its mode. The state in it is private all the same, because every file and
    directory at its top is.
    """
    status = directory.stat()
    if not _is_shared(status):
        _close_to_others(directory, status)
    for name in _STATE_ENTRIES.intersection(os.listdir(directory)):
        with contextlib.suppress(FileNotFoundError):
            _close_to_others(directory / name, (directory / name).lstat())


def _is_shared(directory: os.stat_result) -> bool:
    """Whether it is somebody else's, sticky like /tmp, or the working directory."""
    if directory.st_uid != os.geteuid() or directory.st_mode & stat.S_ISVTX:
        return True
    try:
        return os.path.samestat(directory, os.stat(os.curdir))
    except PermissionError:  # a service may be started in a directory that its user cannot enter
        return False


def _close_to_others(path: Path, status: os.stat_result) -> None:
    if status.st_mode & _OTHERS and not stat.S_ISLNK(status.st_mode):
        with contextlib.suppress(PermissionError):  # a file system such as FAT has one mode for all its files
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
