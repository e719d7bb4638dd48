"""The shell script that an operator runs on a host, to put its directory's files in place."""

import shlex

from iceflow.net.packets.name import Name
from iceflow.site.description import SiteHost
from iceflow.site.units import FLOW, HEADER, KEYS, PARAMS, ROUTES, node_unit_name, routes_unit_name, short_name

INSTALLER = "install.sh"

_SCRIPT = """\
#!/bin/sh
{header}.
#
# Run this as root on the host. It puts the files beside it in place, and neither starts nor restarts the node.
# With the argument --keys, it installs only the keys. With DESTDIR set, it only copies files, to below that directory.
set -eu
host={host} user={user} name={name} unit={unit} routes_unit={routes_unit} uses_nfd={uses_nfd}

refuse() {{
    printf '%s\\n' "{installer}: $1" >&2
    exit 2
}}

from=$(dirname -- "$0")
to=${{DESTDIR-}}/etc/iceflow/$name
units=${{DESTDIR-}}/etc/systemd/system
case $* in
    "" | --keys) ;;
    *) refuse "give no argument, or --keys" ;;
esac
[ -n "${{DESTDIR-}}" ] || [ "$(id -u)" = 0 ] || refuse "run this as root"
if [ -e "$to/host" ] && [ "$(cat "$to/host")" != "$host" ]; then
    refuse "these files are for host $host, and this is $(cat "$to/host"); install its files, or else remove $to"
fi

if [ -z "${{DESTDIR-}}" ] && ! id "$user" >/dev/null 2>&1; then
    useradd --system --create-home --shell /usr/sbin/nologin "$user"
fi
umask 022
mkdir -p "$to" "$units"
printf '%s\\n' "$host" >"$to/host"

# The node's own file `revocations` stays. The certificate comes last, because a running node watches it.
install -d -m 700 -o "$user" "$to/{keys}"
for file in keys.json anchor.cert node.key node.cert; do
    install -T -m 600 -o "$user" "$from/{keys}/$file" "$to/$file.new"
    sync "$to/$file.new"
    mv -T "$to/$file.new" "$to/{keys}/$file"
done
if [ "$*" = --keys ]; then
    printf '%s\\n' "Installed the keys of $host. A running node takes them up by itself."
    exit
fi

install -T -m 600 -o "$user" "$from/{params}" "$to/{params}"
rm -rf "$to/{flow}.new"
install -d -m 700 "$to/{flow}.new"
[ ! -d "$from/{flow}" ] || cp -RL "$from/{flow}/." "$to/{flow}.new"
chown -R "$user" "$to/{flow}.new"
rm -rf "$to/{flow}"
mv -T "$to/{flow}.new" "$to/{flow}"
install -T -m 644 "$from/$unit" "$units/$unit"
if $uses_nfd; then
    install -T -m 644 "$from/{routes}" "$to/{routes}"
    install -T -m 644 "$from/$routes_unit" "$units/$routes_unit"
else
    rm -f "$to/{routes}" "$units/$routes_unit" "$units/nfd.service.wants/$routes_unit"
fi
sync -f "$to"

if [ -z "${{DESTDIR-}}" ]; then
    systemctl daemon-reload
    if $uses_nfd; then
        systemctl enable --quiet "$routes_unit"
        systemctl restart --no-block "$routes_unit"
    fi
fi
printf '%s\\n' "Installed the files of $host. To start the node, now and at each boot: systemctl enable --now $unit"
"""


def installer(app: Name, host: SiteHost, *, uses_nfd: bool) -> str:
    return _SCRIPT.format(
        header=HEADER,
        installer=INSTALLER,
        host=shlex.quote(host.name),
        user=shlex.quote(host.user),
        name=short_name(app),
        unit=f"{node_unit_name(app)}.service",
        routes_unit=f"{routes_unit_name(app)}.service",
        uses_nfd="true" if uses_nfd else "false",
        keys=KEYS,
        params=PARAMS,
        flow=FLOW,
        routes=ROUTES,
    )
