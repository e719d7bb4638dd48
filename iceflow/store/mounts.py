"""Refuses to keep state on a network file system.

SQLite's write-ahead log needs shared memory and locks that such file systems do not reliably give, and a store on one
can be damaged without any error.
"""

import os
from pathlib import Path

from iceflow.model.errors import StoreError

_NETWORK_TYPES = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "beegfs", "gpfs", "davfs"}
_NETWORK_TYPES |= {f"fuse.{name}" for name in ("sshfs", "glusterfs", "ceph-fuse", "rclone", "s3fs", "gcsfuse")}


def refuse_network_file_system(path: Path, mount_table: Path = Path("/proc/self/mountinfo")) -> None:
    """Raise `StoreError` if `path`, which need not exist yet, is on a network file system. This only works on Linux."""
    try:
        device = os.stat(next(place for place in (path, *path.absolute().parents) if place.exists())).st_dev
        mounts = mount_table.read_text(errors="replace").splitlines()
    except OSError:
        return
    for mount in mounts:
        place, _, kind = (part.split() for part in mount.partition(" - "))
        if kind and kind[0] in _NETWORK_TYPES and place[2] == f"{os.major(device)}:{os.minor(device)}":
            raise StoreError(
                f"{path} is on a network file system ({kind[0]}), where SQLite's write-ahead log is not safe; "
                f"keep the state on a local disk"
            )
