"""The addresses of forwarders: parsing their URIs, and finding the local forwarder as other NDN clients do."""

import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from iceflow.model.errors import ConfigError

DEFAULT_PORT = 6363
NFD_MTU = 1452  # so that NFD fragments packets itself; lost IP fragments would fill the kernel's reassembly memory
DEFAULT_URI = "unix:///run/nfd/nfd.sock" if sys.platform == "linux" else "unix:///var/run/nfd/nfd.sock"
# ndn-cxx looks under the prefix that it was installed in, which by default is /usr/local, and then in /etc.
SYSTEM_CONFIGS = ("/usr/local/etc/ndn/client.conf", "/etc/ndn/client.conf")

_PATH_BYTES = 107 if sys.platform == "linux" else 103
_FAMILIES = {"": socket.AF_UNSPEC, "4": socket.AF_INET, "6": socket.AF_INET6}


class Address(NamedTuple):
    """A socket address. `protocol` is "unix", "tcp" or "udp". For "unix", `host` is the path."""

    protocol: str
    host: str
    port: int = 0
    family: int = socket.AF_UNSPEC

    def __str__(self) -> str:
        """Return the URI. It is in NFD's canonical form if the host is an IP address."""
        if self.protocol == "unix":
            return f"unix://{self.host}"
        if ":" in self.host:
            return f"{self.protocol}6://[{self.host}]:{self.port}"
        if self.family == socket.AF_INET or self.host.replace(".", "").isdigit():
            return f"{self.protocol}4://{self.host}:{self.port}"
        return f"{self.protocol}{'6' if self.family == socket.AF_INET6 else ''}://{self.host}:{self.port}"

    @property
    def socket_type(self) -> socket.SocketKind:
        return socket.SOCK_DGRAM if self.protocol == "udp" else socket.SOCK_STREAM


def parse_uri(uri: str, *, udp: bool = False) -> Address:
    """Parse a forwarder's URI. udp:// is accepted only with `udp`, since only forwarders use it among themselves."""
    scheme, _, rest = uri.partition("://")
    protocol, ip_version = scheme[:3], scheme[3:]
    if scheme == "unix":
        if not rest.startswith("/") or "\0" in rest:
            raise ConfigError(f"{uri!r} needs an absolute path, as in unix:///run/nfd/nfd.sock (three slashes)")
        if len(os.fsencode(rest)) > _PATH_BYTES:
            raise ConfigError(f"{uri!r}: a socket's path has at most {_PATH_BYTES} bytes; choose a shorter one")
        return Address("unix", rest)
    if protocol not in ("tcp", "udp") or ip_version not in _FAMILIES or not rest:
        forms = "unix:///path, tcp://host:port or udp://host:port" if udp else "unix:///path or tcp://host:port"
        raise ConfigError(f"{uri!r} is not a forwarder's URI; write {forms}")
    if protocol == "udp" and not udp:
        raise ConfigError(f"{uri!r}: UDP is only for links between forwarders; use unix:///path or tcp://host:port")
    try:
        parts = urlsplit(uri)
        host, port = parts.hostname, parts.port
        if not host or parts.path.strip("/") or parts.query or parts.fragment or "@" in rest or "\0" in rest:
            raise ValueError("it must hold a host, a port and nothing else")
        host.encode("idna")
    except ValueError as error:
        raise ConfigError(f"{uri!r} is not of the form {scheme}://host:port: {error}") from None
    return Address(protocol, host, DEFAULT_PORT if port is None else port, _FAMILIES[ip_version])


def find_forwarder(explicit: str | None = None) -> str:
    """Return `explicit` if it is given, or else the forwarder that a client built on the ndn-cxx library would use.

    NDN_CLIENT_TRANSPORT decides if it is set, and otherwise the first client.conf that exists. If that source names no
    transport, the result is NFD's default socket, and no later source is consulted.
    """
    if explicit:
        parse_uri(explicit)
        return explicit
    if (uri := os.environ.get("NDN_CLIENT_TRANSPORT")) is not None:
        return _checked(uri, "NDN_CLIENT_TRANSPORT")
    for path in (os.path.expanduser("~/.ndn/client.conf"), *SYSTEM_CONFIGS):
        if os.path.exists(path):
            return _configured_transport(path)
    return DEFAULT_URI


def _configured_transport(path: str) -> str:
    try:
        lines = os.fsdecode(Path(path).read_bytes()).split("\n")
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}, which says where the forwarder is: {error.strerror}; "
            f"make it readable, or set NDN_CLIENT_TRANSPORT"
        ) from None
    for number, line in enumerate(lines, 1):
        key, _, value = (part.strip() for part in line.partition("="))
        if key.startswith("["):  # what follows belongs to a section
            break
        if key == "transport":
            return _checked(value, f"{path}, line {number}")
    return DEFAULT_URI


def _checked(uri: str, place: str) -> str:
    if not uri:
        return DEFAULT_URI
    try:
        parse_uri(uri)
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
    return uri
