"""Opens the socket of `--http`. That happens before the flow starts, so a bad address wastes no work."""

import logging
import os
import re
import socket

from iceflow.model.errors import ConfigError

log = logging.getLogger("iceflow")

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\[\]\s]+)\]|(?P<host>[^\[\]:/\s]+)):(?P<port>[0-9]{1,5})")


class Listener(socket.socket):
    """A listening socket that remembers the HOST that the user gave, because requests will use that name."""

    host_name = ""


def split_address(address: str) -> tuple[str, int]:
    parts = _ADDRESS.fullmatch(address)
    if parts is None or int(parts["port"]) > 65535:
        raise ConfigError(
            f"--http takes HOST:PORT, such as 127.0.0.1:8080 or [::1]:8080, with a port up to 65535, not {address!r}"
        )
    return parts["v6"] or parts["host"], int(parts["port"])


def listen_at(address: str) -> Listener:
    """Listen on HOST:PORT and nowhere else. If HOST has several addresses, use the first, preferring IPv4."""
    host_name, given_port = split_address(address)
    try:
        found = socket.getaddrinfo(host_name, given_port, type=socket.SOCK_STREAM)
        family, *_, where = min(found, key=lambda choice: choice[0] != socket.AF_INET)
        listener = Listener(fileno=socket.create_server(where, family=family).detach())
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        why = os.strerror(code) if code > 0 else getattr(error, "strerror", "that is no host name")
        raise ConfigError(
            f"--http cannot listen on {address}: {why}; give an address of this host and a free port, or port 0"
        ) from None
    listener.host_name = host_name
    host, port = listener.getsockname()[:2]
    level = logging.INFO if given_port else logging.WARNING
    log.log(level, "the live page is at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
    return listener
