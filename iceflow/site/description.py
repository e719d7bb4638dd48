"""Reads a site's YAML file. What needs the flow itself is checked later, in `flow`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from iceflow.config.failover import parse_failover
from iceflow.config.param_file import parameter_texts
from iceflow.config.yaml_actors import located
from iceflow.config.yaml_tree import entries, one_or_many, read_yaml
from iceflow.model.labels import Labels, all_of
from iceflow.model.options import check_label, check_replicas
from iceflow.model.parameters.conversion import Value, convert
from iceflow.net.security.keys import DAY, NODE_VALID_FOR, check_node
from iceflow.net.transport.address import DEFAULT_PORT
from iceflow.site.network import HostAddress, SiteNetwork, read_address, read_network
from iceflow.site.node_options import NodeOptions, read_options

ADMIN = "admin"  # the name that the admin key is issued to
_SETTINGS = ("port", "user", "program", "options")  # a host's own value overrides the site's
_OF_THE_RUN = ("target", "params", "app", "workers", "replicas", "failover")  # these are the same on all hosts
SITE_KEYS = (*_OF_THE_RUN, "files", "hosts", "links", "forwarder", "key_days", *_SETTINGS)
HOST_KEYS = ("address", "listen", "labels", "actors", "spare", *_SETTINGS)

_NEEDED = "a site has a `target`, such as word-count or job.py, and `hosts`"
_HOST_NAME = re.compile(r"\w[\w.-]*")  # it becomes the name of a directory
_USER_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,30}")  # what systemd accepts without a warning
_PROGRAM = re.compile(r"""/[^\x00-\x1f\x7f"'\\$]*[^\x00-\x1f\x7f"'\\$/]""")  # systemd runs no other path


class SiteHost(msgspec.Struct, frozen=True):
    """One entry of `hosts`, with the site's settings filled in."""

    name: str
    place: Value  # its name in the file
    labels: Labels
    actors: list[Value] | None  # None if the site gives it no list
    spare: bool
    user: str
    program: str
    options: NodeOptions


class Site(msgspec.Struct, frozen=True):
    """A site's file. `top` has its entries as they were written, for the line numbers of later messages."""

    path: Path
    top: Mapping[str, Value]
    target: str
    params: Mapping[str, str]
    app: str | None
    workers: int | None
    replicas: int | None
    failover_seconds: float | None
    hosts: Mapping[str, SiteHost]
    network: SiteNetwork
    key_seconds: float


def read_site(path: Path, node_command: click.Command) -> Site:
    """Read the file at `path`. `node_command` is the daemon's command, which says what `options` there are."""
    root = read_yaml(path, str(path), _NEEDED)
    top = _given(root, "a site", SITE_KEYS)
    params = parameter_texts(top.get("params"), "`params`")
    for key in ("target", "hosts"):
        if key not in top or not top[key].data:
            raise top.get(key, root).error(f"`{key}` is missing or empty; {_NEEDED}")
    uses_nfd = _get(top, "forwarder", Literal["embedded", "nfd"], "embedded") == "nfd"
    site_options = read_options(top.get("options"), node_command, uses_nfd=uses_nfd)
    hosts: dict[str, SiteHost] = {}
    addresses: dict[str, HostAddress] = {}
    for name, body in entries(top["hosts"], "`hosts`").items():
        place = top["hosts"].keys[name]
        _check_host_name(name, place, hosts)
        own = _given(body, f"host {name!r}", HOST_KEYS)
        options = {**site_options, **read_options(own.get("options"), node_command, uses_nfd=uses_nfd)}
        hosts[name] = _read_host(name, place, top | own, options)
        addresses[name] = _read_host_address(place, top | own)
    return Site(
        path,
        top,
        _get(top, "target", str, ""),
        params,
        _get(top, "app", str, None),
        _positive(top, "workers", int, None),
        _checked(top, "replicas", int, check_replicas),
        _checked(top, "failover", str, parse_failover),
        hosts,
        read_network(addresses, top.get("links"), uses_nfd=uses_nfd),
        _positive(top, "key_days", float, NODE_VALID_FOR / DAY) * DAY,
    )


def _check_host_name(name: str, place: Value, earlier: Mapping[str, SiteHost]) -> None:
    if not _HOST_NAME.fullmatch(name):
        raise place.error(
            f"{name!r} cannot be a host's name, which also names its directory; "
            f"use letters, digits and '_', and after the first of those also '-' and '.'"
        )
    with located(place):
        check_node(name)
    if name == ADMIN:
        raise place.error(f"{ADMIN!r} is the name of the site's admin key; give the host another name")
    for other in earlier:
        if other.casefold() == name.casefold():
            raise place.error(f"hosts {other!r} and {name!r} would share a directory on some systems; rename one")


def _read_host(name: str, place: Value, fields: Mapping[str, Value], options: NodeOptions) -> SiteHost:
    labels = []
    for item in one_or_many(fields.get("labels")):
        label = convert(item, str, "each of a host's `labels`")
        with located(item):
            labels.append(check_label(label))
    actors = one_or_many(fields["actors"]) if "actors" in fields else None
    if (spare := _get(fields, "spare", bool, False)) and actors is not None:
        raise fields["spare"].error(f"give host {name!r} either `actors` or `spare`: a spare has no list")
    if not _USER_NAME.fullmatch(user := _get(fields, "user", str, "iceflow")):
        raise fields["user"].error(
            f"`user` must be a name of up to 31 letters, digits, '_' and '-', such as iceflow, not {user!r}"
        )
    if not _PROGRAM.fullmatch(program := _get(fields, "program", str, "/opt/iceflow/bin/iceflow-node")):
        raise fields["program"].error(
            f"`program` must be the full path of iceflow-node on the host, with no quote, '\\' or '$', not {program!r}"
        )
    return SiteHost(name, place, all_of(labels), actors, spare, user, program, options)


def _read_host_address(place: Value, fields: Mapping[str, Value]) -> HostAddress:
    if not 1 <= (port := _get(fields, "port", int, DEFAULT_PORT)) <= 65535:
        raise fields["port"].error(f"`port` must be from 1 to 65535, not {port}")
    address = read_address(fields["address"]) if "address" in fields else None
    listen = [read_address(item, may_be_any=True) for item in one_or_many(fields.get("listen"))]
    return HostAddress(place, address, port, listen)


def _given(mapping: Value, what: str, allowed: tuple[str, ...]) -> dict[str, Value]:
    """Return the entries of a mapping. A key without a value counts as left out."""
    return {key: value for key, value in entries(mapping, what, allowed).items() if value.data is not None}


def _get(fields: Mapping[str, Value], key: str, annotation: Any, default: Any) -> Any:
    return convert(fields[key], annotation, f"`{key}`") if key in fields else default


def _checked(fields: Mapping[str, Value], key: str, annotation: type, check: Callable[[Any], Any]) -> Any:
    """Return what `check` makes of an entry, or None if it is left out."""
    if (value := _get(fields, key, annotation, None)) is None:
        return None
    with located(fields[key]):
        return check(value)


def _positive(fields: Mapping[str, Value], key: str, annotation: type, default: float | None) -> Any:
    number = _get(fields, key, annotation, default)
    if number is not None and not number > 0:
        raise fields[key].error(f"`{key}` must be above 0, not {fields[key].shown()}")
    return number
