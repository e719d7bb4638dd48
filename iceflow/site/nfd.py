"""The faces and routes of a host's NFD, and the unit that sets them again whenever NFD starts."""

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

    A node is routed over every neighbour from which a path leads to it, at the cost of that path's length. NFD tries
    the cheapest first, and another when an Interest is repeated, so a ring or a mesh outlasts a broken link.
    """
    names = AppNames(app)
    lines = [f"{HEADER}.", f"strategy set prefix {to_uri(names.sync)} strategy /localhost/nfd/strategy/multicast"]
    for neighbour, face in network.neighbours(host, "udp").items():
        lines.append(f"face create remote {face} persistency permanent mtu {NFD_MTU}")
        lines.append(f"route add prefix {to_uri(names.sync)} nexthop {face} cost 1")
        for node, hops in sorted(network.hops_from(neighbour, avoiding=host).items()):
            lines.append(f"route add prefix {to_uri(names.node(node))} nexthop {face} cost {hops + 1}")
    return "".join(f"{line}\n" for line in lines)
