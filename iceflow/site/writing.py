"""Brings a site's directory up to date, and says what has changed."""

import os
import shlex
import time
from pathlib import Path

from iceflow.config.param_file import format_param_file
from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import to_uri
from iceflow.net.security.certificate import show_time
from iceflow.site.description import ADMIN, Site, SiteHost
from iceflow.site.flow import SiteFlow, load_flow
from iceflow.site.generated import GeneratedFile, GeneratedFiles
from iceflow.site.installer import INSTALLER, installer
from iceflow.site.keys import HOSTS, SiteKeys, admin_keys
from iceflow.site.nfd import nfdc_batch, routes_unit
from iceflow.site.units import FLOW, KEYS, PARAMS, ROUTES, node_unit, node_unit_name


def write_site(site: Site, out: Path, *, renew: bool = False) -> list[str]:
    """Write a directory for each host, and return the lines for the operator. A refusal leaves `out` as it was."""
    try:
        flow = load_flow(site, out)
        copies = {
            f"{FLOW}/{name}": GeneratedFile(path.read_bytes(), os.access(path, os.X_OK))
            for name, path in flow.files.items()
        }
        files = {
            f"{HOSTS}/{host.name}/{name}": file
            for host in site.hosts.values()
            for name, file in (copies | _host_files(site, flow, host)).items()
        }
        keys = SiteKeys(out, flow.app, site.hosts, site.key_seconds, renew=renew)
        generated = GeneratedFiles(out, files, [f"{HOSTS}/{host}" for host in site.hosts])
        new = {host for host in site.hosts if not (out / HOSTS / host).exists()}
        keys.save()
        generated.save()
        lines = [
            f"{out / HOSTS / host}: {'new' if host in new else _changes(host, keys, generated)}" for host in site.hosts
        ]
        if ADMIN in keys.issued:
            lines.append(f"{admin_keys(out)}: a new admin key; keep {out / ADMIN} off the hosts")
        return [*lines, _validity(keys), *_removed_hosts(site, flow, out)]
    except OSError as error:
        raise ConfigError(f"cannot use {error.filename or out}: {error.strerror}; mend that, and run again") from None


def _host_files(site: Site, flow: SiteFlow, host: SiteHost) -> dict[str, GeneratedFile]:
    uses_nfd = site.network.uses_nfd
    texts = {
        f"{node_unit_name(flow.app)}.service": node_unit(site, flow, host),
        PARAMS: format_param_file(site.params),
        INSTALLER: installer(flow.app, host, uses_nfd=uses_nfd),
    }
    if uses_nfd:
        texts |= dict([routes_unit(flow.app, host), (ROUTES, nfdc_batch(flow.app, site.network, host.name))])
    return {name: GeneratedFile(text.encode(), executable=name == INSTALLER) for name, text in texts.items()}


def _changes(host: str, keys: SiteKeys, generated: GeneratedFiles) -> str:
    paths = [Path(name).parts for name in generated.changed]
    changed = {parts[2] for parts in paths if parts[1] == host} | ({KEYS} if host in keys.issued else set())
    return f"changed {', '.join(sorted(changed))}" if changed else "unchanged"


def _validity(keys: SiteKeys) -> str:
    node, first = min(keys.certificates.items(), key=lambda entry: entry[1].not_after)
    if first.not_after < time.time():
        return f"the key of {node!r} expired on {show_time(first.not_after)}; run this again with --renew"
    return f"all keys are valid until {show_time(first.not_after)}; renew them before that with --renew"


def _removed_hosts(site: Site, flow: SiteFlow, out: Path) -> list[str]:
    lines = []
    for directory in sorted(keys.parent for keys in (out / HOSTS).glob(f"*/{KEYS}")):
        if directory.name not in site.hosts:
            revoke = shlex.join(["iceflow", "revoke", to_uri(flow.app), directory.name, "--keys", str(admin_keys(out))])
            lines.append(
                f"{directory}: no longer in {site.path}, but its key is trusted until you revoke it. "
                f"Run `{revoke} --forwarder URI`, and then delete the directory"
            )
    return lines
