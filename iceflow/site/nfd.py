"""The faces and routes of a host's NFD, and the unit that sets them again whenever NFD starts."""

from itertools import combinations

from iceflow.net.packets.name import Name, to_uri
from iceflow.net.transport.address import NFD_MTU
from iceflow.site.description import SiteHost
from iceflow.site.network import SiteNetwork
from iceflow.site.units import HEADER, ROUTES, routes_unit_name, short_name
from iceflow.stream.protocol.names import AppNames

_ROUTES_UNIT = """\
{header}, or on the host with `systemctl edit`.

[Unit]
Description=NFD's routes for {name}
Wants=network-online.target
After=network-online.target nfd.service
PartOf=nfd.service
StartLimitIntervalSec=0

[Service]
Type=oneshot
RemainAfterExit=yes
User={user}
# With these, nfdc needs no key chain on disk.
Environment=NDN_CLIENT_PIB=pib-memory: NDN_CLIENT_TPM=tpm-memory:
ExecStart=nfdc --batch %E/iceflow/{name}/{routes}
# NFD is not ready at once.
Restart=on-failure
RestartSec=2

[Install]
WantedBy=nfd.service
"""


def routes_unit(app: Name, host: SiteHost) -> tuple[str, str]:
    """Return the unit's file name and its text."""
    text = _ROUTES_UNIT.format(header=HEADER, name=short_name(app), user=host.user, routes=ROUTES)
    return f"{routes_unit_name(app)}.service", text


def nfdc_batch(app: Name, network: SiteNetwork, host: str) -> str:
    """Return the commands for `nfdc --batch`.

    A node is routed over every neighbour from which a path leads to it, at the cost of that path's length. Where that
    leaves a choice, the strategy ASF makes it by measuring. Best-route would go on sending into a link that is down.
    """
    names, faces = AppNames(app), network.neighbours(host, "udp")
    behind = {neighbour: network.hops_from(neighbour, avoiding=host) for neighbour in faces}
    has_choice = any(not one.keys().isdisjoint(other) for one, other in combinations(behind.values(), 2))
    lines = [f"{HEADER}."]
    for prefix, strategy in ((app, "asf" if has_choice else "best-route"), (names.sync, "multicast")):
        lines.append(f"strategy set prefix {to_uri(prefix)} strategy /localhost/nfd/strategy/{strategy}")
    for neighbour, face in faces.items():
        lines.append(f"face create remote {face} persistency permanent mtu {NFD_MTU}")
        lines.append(f"route add prefix {to_uri(names.sync)} nexthop {face} cost 1")
        for node, hops in sorted(behind[neighbour].items()):
            lines.append(f"route add prefix {to_uri(names.node(node))} nexthop {face} cost {hops + 1}")
    return "".join(f"{line}\n" for line in lines)
