"""Decides whom the server of `--http` answers, and what it hides. There are no passwords, so it goes by addresses."""

import ipaddress
import re
import socket
from collections.abc import Collection

from iceflow.monitor.report_rows import Report

WITHHELD = "details are withheld from a page that other hosts can reach; see `iceflow status` or the node's log"

_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+?)\.?)(?::[0-9]*)?")
_FAILED_STEP = re.compile(r"(?:actor|step) .+?, on node .+?\) failed")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def names_this_host(host_header: str, more_names: Collection[str]) -> bool:
    """Whether a request's Host header is safe from DNS rebinding.

    It is safe if it is an IP address or one of this host's own names, since no web site controls those.
    """
    parts = _HOST.fullmatch(host_header.lower())
    if parts is None:
        return False
    host = parts["v6"] or parts["name"]
    try:
        ipaddress.ip_address(host)
    except ValueError:
        own = (name.lower().removesuffix(".") for name in ("localhost", socket.gethostname(), *more_names))
        return host in own or host.endswith(".localhost")
    return True


def without_details(report: Report) -> Report:
    """Return the report without the values of settings, and without the texts of failures, problems and losses.

    Those may quote records, keys, paths and source code.
    """
    places = (_FAILED_STEP.match(failure) for failure in report.get("failures", ()))
    return {
        **report,
        "failures": [f"{place[0]}: {WITHHELD}" if place else WITHHELD for place in places],
        "settings": dict.fromkeys(report.get("settings", ()), WITHHELD),
        "problems": [{**problem, "message": WITHHELD} for problem in report.get("problems", ())],
        "takeovers": [{**one, "losses": dict.fromkeys(one["losses"], WITHHELD)} for one in report.get("takeovers", ())],
    }
