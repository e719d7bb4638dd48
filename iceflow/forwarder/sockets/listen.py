"""Binds the forwarder's listening sockets, and explains a failure in terms that the operator can act on."""

import errno
import os
import socket
import stat
from contextlib import ExitStack, suppress

from iceflow.model.errors import ConfigError
from iceflow.net.transport.address import Address
from iceflow.net.transport.connections import explain, resolve

_BACKLOG = 1024
_REMEDIES = {
    errno.EADDRINUSE: "; stop what is using it, or choose another address",
    errno.EADDRNOTAVAIL: "; give an address of this host",
    errno.ENOENT: "; create its directory first",
    errno.EACCES: "; choose a path or port that this user may use",
}


async def bind(address: Address, cleanup: ExitStack) -> list[socket.socket]:
    """Return a socket for each address that `address` resolves to. `cleanup` closes them and removes socket files."""
    try:
        if address.protocol == "unix":
            return [_bind_unix(address, cleanup)]
        sockets, missing = [], None
        for family, where in await resolve(address):
            try:
                sockets.append(_bind_ip(family, address.socket_type, where, cleanup))
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                missing = error  # a name such as localhost may have an IPv6 address on a host without IPv6
        if missing is not None and not sockets:
            raise missing
        return sockets
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "")
        raise ConfigError(f"cannot listen on {address}: {explain(error)}{remedy}") from None


def _bind_ip(family: int, kind: int, where: tuple[str, int], cleanup: ExitStack) -> socket.socket:
    sock = cleanup.enter_context(socket.socket(family, kind))
    if family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    if kind == socket.SOCK_STREAM:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(where)
    if kind == socket.SOCK_STREAM:
        sock.listen(_BACKLOG)
    return sock


def _bind_unix(address: Address, cleanup: ExitStack) -> socket.socket:
    _clear_stale(address)
    sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind(address.host)
    cleanup.callback(_remove_own, address.host, os.lstat(address.host))
    sock.listen(_BACKLOG)
    return sock


def _clear_stale(address: Address) -> None:
    """Remove a socket file that a dead process left behind. Refuse to touch anything else at that path."""
    try:
        mode = os.lstat(address.host).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise ConfigError(f"cannot listen on {address}: it exists and is not a socket; move it, or choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(address.host) == errno.ECONNREFUSED:
            os.unlink(address.host)
            return
    raise ConfigError(f"cannot listen on {address}: another process listens there; stop it, or choose another path")


def _remove_own(path: str, own: os.stat_result) -> None:
    """Remove our socket file, unless another process has since replaced it."""
    with suppress(OSError):
        if os.path.samestat(os.lstat(path), own):
            os.unlink(path)
