"""A site's trust anchor and the keys that it has issued. A key that exists is kept, unless it is being renewed."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import Name, to_uri
from iceflow.net.security.certificate import Certificate, app_of, holder_of
from iceflow.net.security.keys import Anchor, Keys, load_anchor, load_certificates, load_keys
from iceflow.site.description import ADMIN
from iceflow.site.generated import make_private_directory
from iceflow.site.units import KEYS

HOSTS = "hosts"


def admin_keys(out: Path) -> Path:
    return out / ADMIN / KEYS


class SiteKeys:
    """Reads and checks a site's keys, and issues in memory those that are needed. Only `save` writes anything."""

    def __init__(self, out: Path, app: Name, hosts: Iterable[str], valid_for: float, *, renew: bool) -> None:
        self._anchor_directory = out / ADMIN / "anchor"
        self._directories = {host: out / HOSTS / host / KEYS for host in hosts} | {ADMIN: admin_keys(out)}
        anchor = self._find_anchor(out, app)
        self._new_anchor = None if self._anchor_directory.exists() else anchor
        self.certificates: dict[str, Certificate] = {}  # by node, as they will be after `save`
        self.issued: dict[str, Keys] = {}
        trusted = anchor.own if anchor else None
        for node, directory in self._directories.items():
            if directory.exists():
                its_anchor, self.certificates[node] = load_certificates(directory)
                trusted = trusted or its_anchor
                _check_belongs(directory, its_anchor, self.certificates[node], trusted, app, node)
                if not renew:
                    load_keys(directory)  # only a renewal can do without the old secret
                    continue
            if anchor is not None:
                self.issued[node] = anchor.issue(node, admin=node == ADMIN, valid_for=valid_for)
                self.certificates[node] = self.issued[node].own
            elif node != ADMIN:  # the admin key may be kept elsewhere, with the anchor
                raise ConfigError(
                    f"host {node!r} needs a new key, and the site's trust anchor is not in {self._anchor_directory}; "
                    f"put it back. If it is lost, use a new --out, and install all hosts again"
                )

    def save(self) -> None:
        if self._new_anchor is not None:
            _create(self._anchor_directory, self._new_anchor)
        for node, keys in self.issued.items():
            if (directory := self._directories[node]).exists():
                keys.replace(directory)
            else:
                _create(directory, keys)

    def _find_anchor(self, out: Path, app: Name) -> Anchor | None:
        """Return the anchor, or a new one for a new site. Return None if it has been taken away, as it may be."""
        if self._anchor_directory.exists():
            anchor = load_anchor(self._anchor_directory)
            _check_app(self._anchor_directory, anchor.app, app)
            return anchor
        has_issued = admin_keys(out).exists() or any((out / HOSTS).glob(f"*/{KEYS}"))
        return None if has_issued else Anchor.create(app)


def _check_app(directory: Path, found: Name, app: Name) -> None:
    if found != app:
        raise ConfigError(
            f"{directory} belongs to the application {to_uri(found)}, and this site runs {to_uri(app)}; "
            f"give each application its own --out, or put `app: {to_uri(found)}` into the site's file"
        )


def _check_belongs(
    directory: Path, its_anchor: Certificate, own: Certificate, trusted: Certificate, app: Name, node: str
) -> None:
    _check_app(directory, app_of(its_anchor.name), app)
    holder = holder_of(app, own.name)
    remedy = "move it away, and a new key is issued"
    if its_anchor.wire != trusted.wire:
        raise ConfigError(f"{directory} was issued by another trust anchor than this site's; {remedy}")
    if (holder.node, holder.admin) != (node, node == ADMIN):
        found = f"{'an admin key' if holder.admin else 'a key'} of {holder.node!r}"
        raise ConfigError(f"{directory} holds {found}, which is not the key that belongs there; {remedy}")


def _create(directory: Path, keys: Anchor | Keys) -> None:
    """Make a key directory appear whole or not at all."""
    make_private_directory(directory.parent)
    with tempfile.TemporaryDirectory(prefix=".new-", dir=directory.parent) as scratch:
        keys.save(Path(scratch, directory.name))
        Path(scratch, directory.name).rename(directory)
