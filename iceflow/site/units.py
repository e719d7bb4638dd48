"""The systemd unit that runs a host's daemon, and the names and places that it uses."""

import hashlib
import re

from iceflow.config.failover import backup_flags
from iceflow.net.packets.name import Name, to_uri
from iceflow.site.description import Site, SiteHost
from iceflow.site.flow import SiteFlow
from iceflow.site.node_options import argument_text

# In a host's directory, and in /etc/iceflow/NAME once it is installed.
KEYS = "keys"
FLOW = "flow"
PARAMS = "params.yaml"
ROUTES = "routes.nfdc"

HEADER = "# Written by `iceflow site`. Make changes in the site's file"

_NODE_UNIT = """\
{header}, or on the host with `systemctl edit`.
#
# To add arguments for one start, such as --upgrade or --restore DIR:
#   echo ICEFLOW_ONCE=--upgrade > /run/{unit}.once && systemctl restart {unit}

[Unit]
Description=IceFlow node {host} of {name}
Wants=network-online.target{routes}
After=network-online.target time-sync.target{nfd}
StartLimitIntervalSec=0

[Service]
Type=exec
User={user}
StateDirectory=iceflow/{name}
StateDirectoryMode=0750
RuntimeDirectory=iceflow/{name}
RuntimeDirectoryMode=0700
WorkingDirectory=%S/iceflow/{name}
EnvironmentFile=-%t/{unit}.once
ExecStart={command}
ExecStartPost=+rm -f %t/{unit}.once

# Exit code 0 follows `iceflow stop`, and 2 is a refusal that no restart mends. After any other, the node tries again.
Restart=on-failure
RestartPreventExitStatus=2
RestartSec=5
KillMode=mixed
TimeoutStopSec=30

# The node saves revocations beside its key.
ProtectSystem=full
ReadWritePaths=%E/iceflow/{name}/{keys}
NoNewPrivileges=yes

[Install]
WantedBy=multi-user.target
"""


def short_name(app: Name) -> str:
    """Return what an application is called in units and paths: `a.b` for /a/b. No two applications share one."""
    uri = to_uri(app)
    if re.fullmatch(r"(/[A-Za-z0-9_][A-Za-z0-9_-]*)+", uri) and len(uri) <= 50:  # a socket's path must hold it
        return uri[1:].replace("/", ".")
    return f"{'-'.join(re.findall('[A-Za-z0-9]+', uri))[:40]}_{hashlib.sha256(app).hexdigest()[:8]}"


def node_unit_name(app: Name) -> str:
    return f"iceflow-{short_name(app)}"


def routes_unit_name(app: Name) -> str:
    return f"nfd-routes-{short_name(app)}"


def node_unit(site: Site, flow: SiteFlow, host: SiteHost) -> str:
    """Return the unit. Every user of a host can read it, and the command line too, so the parameters are in neither."""
    uses_nfd = site.network.uses_nfd
    return _NODE_UNIT.format(
        header=HEADER,
        unit=node_unit_name(flow.app),
        name=short_name(flow.app),
        host=host.name,
        user=host.user,
        keys=KEYS,
        routes=f" {routes_unit_name(flow.app)}.service" if uses_nfd else "",
        nfd=" nfd.service" if uses_nfd else "",
        command=" \\\n    ".join([*_command(site, flow, host), "$ICEFLOW_ONCE"]),
    )


def _command(site: Site, flow: SiteFlow, host: SiteHost) -> list[str]:
    """Return the daemon's command, as words of a unit. To systemd, %E is /etc, %S is /var/lib, and %t is /run."""
    directory = f"iceflow/{short_name(flow.app)}"
    places = [f"--keys=%E/{directory}/{KEYS}", f"--param-file=%E/{directory}/{PARAMS}"]
    if "state" not in host.options:
        places.append(f"--state=%S/{directory}/state")
    arguments = [f"--name={host.name}", f"--app={to_uri(flow.app)}", *(f"--label={label}" for label in host.labels)]
    if host.actors is not None:
        arguments.append("--actors=" + ",".join(argument_text(item, "each of `actors`") for item in host.actors))
    if host.spare:
        arguments.append("--spare")
    if site.workers is not None:
        arguments.append(f"--workers={site.workers}")
    arguments += backup_flags(site.replicas, site.failover_seconds)
    if not site.network.uses_nfd:
        places.append(f"--listen=unix://%t/{directory}/node.sock")
        arguments += [f"--listen={address}" for address in site.network.listeners(host.name)]
        arguments += [f"--peer={address}" for address in site.network.peers(host.name)]
    arguments += [argument for given in host.options.values() for argument in given]
    target = _word(flow.target, f"%E/{directory}/{FLOW}/" if flow.files else "")
    return [_word(host.program), target, *places, *map(_word, arguments)]


def _word(text: str, prefix: str = "") -> str:
    """Return one word of a command, which systemd reads as `text`. Only in `prefix` does it expand anything."""
    escaped = prefix + "".join(map(_escape, text))
    return escaped if re.fullmatch(r"[\w/.,:=+-]+", text) else f'"{escaped}"'


def _escape(character: str) -> str:
    if character in "%$":
        return character * 2
    if character in '"\\' or not character.isprintable():
        return "".join(f"\\x{byte:02x}" for byte in character.encode())
    return character
