"""Linux network namespaces and TUN devices.

They are held only by file descriptors and have no names, so they vanish when their last user exits.
"""

import contextlib
import ctypes
import fcntl
import os
import shutil
import struct
import sys
from collections.abc import Iterator

from iceflow.testbed.processes import uninterrupted

TUN_QUEUE = 10_000  # packets that the kernel keeps until the emulator reads them

_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_BARE_IP_PACKETS = 0x1001  # IFF_TUN | IFF_NO_PI
_OWN = "/proc/thread-self/ns/net"


def obstacle() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if os.geteuid() != 0:
        return "it needs root"
    if find_ip() is None:
        return "`ip`, of iproute2, is not installed"
    try:
        with _returning():
            _call("unshare", _CLONE_NEWNET)
            os.close(open_tun("probe"))
    except OSError as error:
        return f"no network namespace with a TUN device can be made: {error.strerror}"
    return None


def find_ip() -> str | None:
    return shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")


def create() -> int:
    with _returning():
        _call("unshare", _CLONE_NEWNET)
        return os.open(_OWN, os.O_RDONLY)


@contextlib.contextmanager
def entered(namespace: int) -> Iterator[None]:
    """Move the calling thread, and no other, into the namespace for the duration of the block."""
    with _returning():
        _call("setns", namespace, _CLONE_NEWNET)
        yield


def open_tun(name: str) -> int:
    """Open the TUN device of that name in this thread's namespace, and create it if there is none."""
    fd = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _BARE_IP_PACKETS))
    except OSError:
        os.close(fd)
        raise
    return fd


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    """Bring the calling thread back to its present namespace when the block ends."""
    home = os.open(_OWN, os.O_RDONLY)
    try:
        _call("setns", home, _CLONE_NEWNET)  # check that returning is allowed before leaving
        try:
            yield
        finally:
            with uninterrupted():
                _call("setns", home, _CLONE_NEWNET)
    finally:
        os.close(home)


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
