"""A site's addresses and links: who listens where, who connects to whom, and how far hosts are from each other."""

import ipaddress
import re
from collections import deque
from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

from iceflow.config.yaml_tree import one_or_many
from iceflow.model.errors import nearest
from iceflow.model.parameters.conversion import Value, convert
from iceflow.net.transport.address import Address

_ANY_IPV4, _ANY_IPV6 = "0.0.0.0", "::"
_DNS_NAME = re.compile(r"([\w-]{1,63}\.)*(?![0-9]+\.?$)[\w-]{1,63}\.?", re.ASCII)
_LINK_FORMS = "write each as [a, b], or as {a: 10.0.1.1, b: 10.0.1.2} with the hosts' addresses on that link"


class HostAddress(NamedTuple):
    """What a host's entry says about reaching it."""

    place: Value
    address: str | None
    port: int
    listen: list[str]  # empty if it listens at its addresses


class SiteNetwork:
    """The links between a site's hosts."""

    def __init__(self, hosts: Mapping[str, HostAddress], *, uses_nfd: bool) -> None:
        self.uses_nfd = uses_nfd
        self._hosts = hosts
        # For each host, its neighbours, each with the address that the neighbour has on their link, if any.
        self._neighbours: dict[str, dict[str, str | None]] = {name: {} for name in hosts}

    def add_link(self, ends: Mapping[str, str | None], place: Value) -> None:
        """Join two hosts. `ends` has each one's address on this link, or None for its usual one."""
        (a, at_a), (b, at_b) = [(name, address or self._hosts[name].address) for name, address in ends.items()]
        if b in self._neighbours[a]:
            raise place.error(f"hosts {a!r} and {b!r} are already linked, and a link works both ways; remove one")
        if self.uses_nfd and not (at_a and at_b):
            raise place.error(f"NFD needs both ends of a link; give host {b if at_a else a!r} an `address`")
        if not (at_a or at_b):
            raise place.error(f"neither {a!r} nor {b!r} can be connected to; give one of them an `address`")
        if (at_a, self._hosts[a].port) == (at_b, self._hosts[b].port):
            raise place.error(f"hosts {a!r} and {b!r} both have the address {at_a}; give one its own, or a `port`")
        self._neighbours[a][b], self._neighbours[b][a] = at_b, at_a

    def neighbours(self, host: str, protocol: str) -> dict[str, Address]:
        """Return those of a host's neighbours that have an address on their link."""
        return {
            name: Address(protocol, address, self._hosts[name].port)
            for name, address in sorted(self._neighbours[host].items())
            if address is not None
        }

    def peers(self, host: str) -> list[Address]:
        """Return where a daemon connects to.

        If both ends of a link have an address, the host that is listed later connects. So a host that is added at the
        end changes nothing on the others.
        """
        order = list(self._hosts)
        return [
            address
            for name, address in self.neighbours(host, "tcp").items()
            if order.index(name) < order.index(host) or self._neighbours[name][host] is None
        ]

    def listeners(self, host: str) -> list[Address]:
        """Return where a daemon listens: by default at its own IP addresses, and on no other network.

        A DNS name is of no use for that, since a host's own name often stands for a loopback address there.
        """
        entry = self._hosts[host]
        own = [entry.address, *(self._neighbours[name][host] for name in self._neighbours[host])]
        places = set(entry.listen or [address if _is_ip(address) else _ANY_IPV4 for address in own if address])
        covered = {place for place in places if (_ANY_IPV6 if ":" in place else _ANY_IPV4) in places - {place}}
        return [Address("tcp", place, entry.port) for place in sorted(places - covered)]

    def hops_from(self, start: str, avoiding: str | None = None) -> dict[str, int]:
        """Return the number of links to each host that `start` can reach without passing through `avoiding`."""
        hops, waiting = {start: 0}, deque([start])
        while waiting:
            host = waiting.popleft()
            for name in self._neighbours[host]:
                if name not in hops and name != avoiding:
                    hops[name] = hops[host] + 1
                    waiting.append(name)
        return hops


def read_network(hosts: Mapping[str, HostAddress], links: Value | None, *, uses_nfd: bool) -> SiteNetwork:
    """Read `links`. Without it, every two hosts are linked of which at least one has an address."""
    network = SiteNetwork(hosts, uses_nfd=uses_nfd)
    for link in one_or_many(links):
        network.add_link(_read_ends(link, hosts), link)
    for a, b in combinations(hosts, 2) if links is None else ():
        if hosts[a].address or hosts[b].address:
            network.add_link({a: None, b: None}, hosts[b if hosts[a].address else a].place)
    first = next(iter(hosts))
    reached = network.hops_from(first)
    for name, host in hosts.items():
        if name not in reached:
            remedy = "give at least one host an `address`" if links is None else f"add a link such as [{first}, {name}]"
            raise host.place.error(f"no links lead from host {first!r} to host {name!r}; {remedy}")
        if uses_nfd and host.listen:
            raise host.place.error(f"NFD's own nfd.conf says where it listens; remove `listen` from host {name!r}")
    return network


def read_address(value: Value, *, may_be_any: bool = False) -> str:
    text: str = convert(value, str, "an address")
    if _is_ip(text):
        address = ipaddress.ip_address(text)
        if address.is_unspecified and not may_be_any:
            raise value.error(f"other hosts cannot connect to {text}; put it under `listen`, and give an `address`")
        return str(address)
    if not _DNS_NAME.fullmatch(text):
        raise value.error(
            f"{value.shown()} is not an IP address or a DNS name; write only that, as in 192.0.2.1, 2001:db8::1 or "
            f"a.example.org, and give a port as the host's `port`"
        )
    return text.lower()


def _read_ends(link: Value, hosts: Mapping[str, HostAddress]) -> dict[str, str | None]:
    if not isinstance(link.data, list | dict) or len(link.data) != 2:
        raise link.error(f"`links` is a list of links between two hosts; {_LINK_FORMS}")
    if isinstance(link.data, list):
        ends = [(item, None) for item in link.data]
    else:
        ends = [(link.keys[name], item if item.data is not None else None) for name, item in link.data.items()]
    addresses: dict[str, str | None] = {}
    for end, address in ends:
        if (name := convert(end, str, "each end of a link")) not in hosts:
            raise end.error(f"`hosts` has no host {name!r}; {nearest(name, hosts)}")
        if name in addresses:
            raise end.error(f"this link joins host {name!r} to itself; name another host")
        addresses[name] = None if address is None else read_address(address)
    return addresses


def _is_ip(text: str) -> bool:
    """Whether `text` is an IP address that means the same on every host, unlike `fe80::1%eth0`."""
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text
