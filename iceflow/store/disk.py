"""Helpers for all code that keeps state on disk: private files, durable writes, and the error messages."""

import contextlib
import errno
import fcntl
import os
import re
import resource
import sys
from pathlib import Path
from typing import NamedTuple

from iceflow.model.errors import StoreError

# With fewer descriptors free than this, assume that SQLite failed to open a file because none was left. It has closed
# its own again since.
_SPARE_FILES = 32
_MOUNT_TABLE = Path("/proc/self/mountinfo")
_NETWORK_TYPES = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "beegfs", "gpfs", "davfs"}
_NETWORK_TYPES |= {f"fuse.{name}" for name in ("sshfs", "glusterfs", "ceph-fuse", "rclone", "s3fs", "gcsfuse")}


class TooManyFiles(StoreError):
    """The process has reached its limit of open files. Nothing is wrong with the directory."""


def make_directories(path: Path, *, durable: bool) -> None:
    """Create `path` if it is missing, accessible only to its owner.

    A missing directory above it is as accessible as its own parent, because the user's files may go there too.
    """
    for directory in reversed([directory for directory in (path, *path.parents) if not directory.exists()]):
        mode = 0o700 if directory == path else 0o700 | (directory.parent.stat().st_mode & 0o055)
        directory.mkdir(mode, exist_ok=True)
        if durable:
            flush(directory.parent)


def private(path: str | Path, flags: int) -> int:
    """An `opener` for `open` that makes a new file accessible only to its owner."""
    return os.open(path, flags, 0o600)


def create_file(path: Path) -> None:
    """Create an empty private file. An existing file is not opened, since closing it would drop its POSIX locks."""
    with contextlib.suppress(FileExistsError):
        os.close(private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))


def flush(path: Path) -> None:
    """Force a file's contents, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_data(descriptor: int) -> None:
    """Force an open file's contents to disk, without waiting for its time stamps."""
    if sys.platform == "darwin":  # there only this call empties the drive's own cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def replace_file(path: Path, content: bytes, *, durable: bool) -> None:
    """Replace a file atomically. A crash may leave `<name>.new` beside it."""
    new = path.with_name(f"{path.name}.new")
    with open(new, "wb", opener=private) as file:
        file.write(content)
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
    return StoreError(
        f"{path} is damaged: {cause}; start the run again with new state directories on every node, "
        f"and with --restore if you have a snapshot"
    )


def closed(path: Path) -> StoreError:
    return StoreError(f"{path} was used after it was closed")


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
    """Return whether the process ran out of descriptors. SQLite's errors do not say, so then count the open files."""
    if isinstance(cause, OSError):
        return cause.errno == errno.EMFILE
    try:
        return len(os.listdir("/dev/fd")) + _SPARE_FILES > _file_limit() > 0
    except OSError as error:
        return error.errno == errno.EMFILE


class NetworkMount(NamedTuple):
    """One mount of a network file system."""

    kind: str
    export: str  # the server and the directory there, such as `files:/srv/data`
    point: str  # where this host has mounted it

    def remote_path(self, path: Path) -> str:
        """Return a name for `path`, which is under the mount point, that is the same wherever the export is mounted."""
        return os.path.normpath(f"{self.export}/{os.path.relpath(path, self.point)}")


def network_mount_of(path: Path, mount_table: Path | None = None) -> NetworkMount | None:
    """Return the network file system that `path` is on, if any. The path need not exist. This only works on Linux."""
    try:
        device = os.stat(next(place for place in (path, *path.absolute().parents) if place.exists())).st_dev
        lines = (mount_table or _MOUNT_TABLE).read_text(errors="replace").splitlines()
    except OSError:
        return None
    mounts = []
    for line in lines:
        place, _, kind = ([_unescaped(field) for field in part.split()] for part in line.partition(" - "))
        if kind and kind[0] in _NETWORK_TYPES and place[2] == f"{os.major(device)}:{os.minor(device)}":
            mounts.append(NetworkMount(kind[0], "".join(kind[1:2]).rstrip("/") + place[3], place[4]))
    real = Path(os.path.realpath(path))  # one file system may be mounted in several places
    return max(mounts, key=lambda mount: (real.is_relative_to(mount.point), len(mount.point)), default=None)


def _unescaped(field: str) -> str:
    """The mount table has an octal escape for each space, tab, line end and backslash in a name."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def refuse_network_file_system(path: Path, mount_table: Path | None = None) -> None:
    """Raise `StoreError` if `path`, which need not exist yet, is on a network file system.

    SQLite's write-ahead log needs shared memory and locks that such file systems do not reliably give, so a store on
    one can be damaged without any error.
    """
    if (mount := network_mount_of(path, mount_table)) is not None:
        raise StoreError(
            f"{path} is on a network file system ({mount.kind}), where SQLite's write-ahead log is not safe; "
            f"keep the state on a local disk"
        )
