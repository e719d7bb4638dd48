"""An application's trust anchor, which is its certificate authority, and the keys that the anchor issues to nodes.

An anchor's directory holds keys.json, anchor.cert and anchor.key. A node's directory holds keys.json, anchor.cert,
node.cert and node.key. Certificates are in base64, as `ndnsec` reads them, and secrets are in PKCS #8 PEM. A process
that learns of revocations adds the file `revocations` to its node's directory, with one base64 statement on each line.
"""

import base64
import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import TypeVar

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from iceflow.model.errors import ConfigError
from iceflow.net.packets.name import IMPLICIT_DIGEST, PARAMETERS_DIGEST, Name, generic, split, to_uri
from iceflow.net.security import cipher
from iceflow.net.security.certificate import (
    ADMIN,
    NODE,
    SELF,
    Certificate,
    app_of,
    certificate_name,
    holder_of,
    make_certificate,
    show_time,
    sign,
)
from iceflow.net.security.signing import MAX_APP_BYTES, MAX_NODE_BYTES

DAY = 86_400
NODE_VALID_FOR = 365 * DAY
ANCHOR_VALID_FOR = 20 * 365 * DAY
CLOCK_SKEW = 3600  # seconds by which a certificate's validity starts before its issue

FORMAT = 1
ISSUE_COMMAND = "`iceflow keys issue ANCHOR_DIR --node NODE --out DIR`"
RENEW_COMMAND = "`iceflow keys issue ANCHOR_DIR --node NODE --out DIR --renew`"

_REVOCATIONS = "revocations"
_INDEX = "keys.json"
_FILES = (_INDEX, "anchor.cert", "anchor.key", "node.cert", "node.key")
_REMEDY = {
    "anchor": "restore it from a backup, or make a new anchor with `iceflow keys init` and issue every key again",
    "node": f"copy the whole directory again, or issue a new one with {ISSUE_COMMAND}",
}

_T = TypeVar("_T")


class Keys:
    """A node's secret and certificate, and the certificate of the anchor that issued them."""

    def __init__(
        self, anchor: Certificate, own: Certificate, secret: ec.EllipticCurvePrivateKey, random: Random | None = None
    ) -> None:
        """`random` is for simulations only, as in `Anchor.create`."""
        self.anchor = anchor
        self.own = own
        self.certificate: bytes = own.wire
        self.app: Name = app_of(anchor.name)
        holder = holder_of(self.app, own.name)
        self.node: str = holder.node or ""
        self.admin: bool = holder.admin
        self.directory: Path | None = None  # where they were loaded from
        self._secret = secret
        self._random = random

    def sign(self, signed: bytes) -> bytes:
        return sign(self._secret, signed)

    def entropy(self, size: int) -> bytes:
        return os.urandom(size) if self._random is None else self._random.randbytes(size)

    def encrypt_for(self, reader: Certificate, content: bytes) -> bytes:
        return cipher.encrypt_for(reader.public_key, content, _new_secret(self._random), self.entropy)

    def decrypt(self, encrypted: bytes) -> bytes:
        return cipher.decrypt_as(self._secret, encrypted)

    def check(self, now: float) -> None:
        """Raise `ConfigError` if other nodes would refuse this key at Unix time `now`."""
        for certificate, what, remedy in (
            (self.anchor, "the trust anchor", "make a new one with `iceflow keys init` and issue every key again"),
            (self.own, "the certificate", f"issue a new one with {ISSUE_COMMAND}"),
        ):
            if lapse := certificate.lapse(now):
                if now < certificate.not_before:
                    remedy = f"this host's clock says {show_time(now)}: correct it, or that of the issuing host"
                raise ConfigError(f"{what} of node {self.node!r} in {to_uri(self.app)} {lapse}; {remedy}")

    def save(self, directory: Path, *, durable: bool = True) -> None:
        _write_keys(directory, "node", {"anchor.cert": self.anchor, "node.cert": self.own}, self._secret, durable)

    def replace(self, directory: Path) -> None:
        """Replace the key in a node's directory. The certificate is written last, because running processes watch it.

        A crash between the two writes leaves a directory that must be renewed again.
        """
        try:
            _replace(directory / "node.key", _pem(self._secret), 0o600)
            _replace(directory / "node.cert", base64.encodebytes(self.certificate), 0o644)
        except OSError as error:
            remedy = "mend that and renew again"
            raise ConfigError(f"cannot write keys to {directory}: {error.strerror}; {remedy}") from None

    def is_current_in(self, directory: Path) -> bool:
        """Return whether a node's directory still holds this key, and not a renewed one."""
        return _read_file(directory, "node", "node.cert", base64.b64decode) == self.certificate


class Anchor:
    """An application's trust anchor, with the secret that signs the nodes' certificates."""

    def __init__(self, own: Certificate, secret: ec.EllipticCurvePrivateKey, random: Random | None = None) -> None:
        self.own = own
        self.app: Name = app_of(own.name)
        self._secret = secret
        self._random = random

    @classmethod
    def create(
        cls, app: Name, now: float | None = None, *, valid_for: float = ANCHOR_VALID_FOR, random: Random | None = None
    ) -> "Anchor":
        """Create an anchor. `random` is only for simulations: its seed reveals this secret and every issued one."""
        check_app(app)
        now = time.time() if now is None else now
        secret = _new_secret(random)
        key = secret.public_key()
        name = certificate_name(app, key, SELF, now)
        return cls(make_certificate(name, key, now - CLOCK_SKEW, now + valid_for, name, secret), secret, random)

    def issue(
        self, node: str, *, admin: bool = False, valid_for: float = NODE_VALID_FOR, now: float | None = None
    ) -> Keys:
        """Return a new key for `node`. It is valid for `valid_for` seconds, but no longer than the anchor."""
        check_node(node)
        now = time.time() if now is None else now
        if not valid_for > 0:
            raise ConfigError(f"the key of node {node!r} would never be valid; give it a lifetime above 0")
        if now > self.own.not_after:
            raise ConfigError(
                f"the trust anchor of {to_uri(self.app)} {self.own.lapse(now)}; "
                f"make a new one with `iceflow keys init` and issue every key again"
            )
        secret = _new_secret(self._random)
        key = secret.public_key()
        name = certificate_name(self.app + NODE + generic(node), key, ADMIN if admin else NODE, now)
        end = min(now + valid_for, self.own.not_after)
        certificate = make_certificate(name, key, now - CLOCK_SKEW, end, self.own.name, self._secret)
        return Keys(self.own, certificate, secret, self._random)

    def save(self, directory: Path, *, durable: bool = True) -> None:
        _write_keys(directory, "anchor", {"anchor.cert": self.own}, self._secret, durable)


def init_keys(directory: Path, app: Name, *, now: float | None = None) -> Anchor:
    anchor = Anchor.create(app, now)
    anchor.save(directory)
    return anchor


def issue_keys(
    anchor_dir: Path,
    node: str,
    out: Path,
    *,
    admin: bool = False,
    valid_for: float = NODE_VALID_FOR,
    now: float | None = None,
) -> Keys:
    keys = load_anchor(anchor_dir).issue(node, admin=admin, valid_for=valid_for, now=now)
    keys.save(out)
    return keys


def renew_keys(
    anchor_dir: Path, node: str, out: Path, *, admin: bool = False, valid_for: float = NODE_VALID_FOR
) -> Keys:
    """Put a new secret and certificate into a node's key directory. An admin key stays an admin key."""
    anchor = load_anchor(anchor_dir)
    _expect_kind(out, "node")
    if _read_file(out, "node", "anchor.cert", _parse_anchor).wire != anchor.own.wire:
        raise ConfigError(f"{out} was issued by another anchor than {anchor_dir}; issue a key into a new directory")
    holder = holder_of(anchor.app, _read_file(out, "node", "node.cert", lambda t: _parse_issued(t, anchor.own)).name)
    if holder.node != node:
        raise ConfigError(f"{out} holds the key of node {holder.node!r}, not of {node!r}; give that node's directory")
    keys = anchor.issue(node, admin=admin or holder.admin, valid_for=valid_for)
    keys.replace(out)
    return keys


def load_anchor(directory: Path) -> Anchor:
    _expect_kind(directory, "anchor")
    own = _read_file(directory, "anchor", "anchor.cert", _parse_anchor)
    return Anchor(own, _read_file(directory, "anchor", "anchor.key", lambda text: _parse_secret(text, own)))


def load_keys(directory: Path) -> Keys:
    """Load a node's key directory, and check that its files belong together. `Keys.check` checks the dates."""
    anchor, own = load_certificates(directory)
    keys = Keys(anchor, own, _read_file(directory, "node", "node.key", lambda text: _parse_secret(text, own)))
    keys.directory = directory.absolute()
    return keys


def load_certificates(directory: Path) -> tuple[Certificate, Certificate]:
    """Return the anchor's certificate and the node's, from a node's key directory."""
    _expect_kind(directory, "node")
    anchor = _read_file(directory, "node", "anchor.cert", _parse_anchor)
    return anchor, _read_file(directory, "node", "node.cert", lambda text: _parse_issued(text, anchor))


def check_app(app: Name) -> None:
    if not app:
        raise ConfigError("the application prefix is empty; give it at least one component, such as /word-count")
    if len(app) > MAX_APP_BYTES:
        raise ConfigError(
            f"the application prefix {to_uri(app)[:40]}... takes {len(app)} bytes, "
            f"and at most {MAX_APP_BYTES} fit in a signature; choose a shorter one"
        )
    if any(part[0] in (IMPLICIT_DIGEST, PARAMETERS_DIGEST) for part in split(app)):
        raise ConfigError(f"the application prefix {to_uri(app)} holds a digest component; choose one without")


def check_node(node: str) -> None:
    if not node:
        raise ConfigError("the node name is empty; give the node a name")
    try:
        size = len(node.encode())
    except UnicodeEncodeError:
        raise ConfigError(f"the node name {node!r} is not valid Unicode; choose another") from None
    if size > MAX_NODE_BYTES:
        raise ConfigError(
            f"the node name {node[:40]!r}... takes {size} bytes, "
            f"and at most {MAX_NODE_BYTES} fit in a signature; choose a shorter one"
        )


def _write_keys(
    directory: Path, kind: str, certificates: dict[str, Certificate], secret: ec.EllipticCurvePrivateKey, durable: bool
) -> None:
    """Write all the files or none. keys.json is written last, so a directory that a crash cut short never loads."""
    files = [
        (f"{kind}.key", _pem(secret), 0o600),
        *((file, base64.encodebytes(certificate.wire), 0o644) for file, certificate in certificates.items()),
        (_INDEX, json.dumps({"format": FORMAT, "kind": kind}).encode() + b"\n", 0o644),
    ]
    for file in _FILES:
        if os.path.lexists(directory / file):
            raise ConfigError(
                f"{directory} already holds {file}, and keys are never overwritten; "
                f"choose another directory, or remove this one if its keys are no longer needed"
            )
    made = []
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for file, content, mode in files:
            with open(os.open(directory / file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as out:
                made.append(directory / file)
                out.write(content)
                if durable:
                    out.flush()
                    os.fsync(out.fileno())
    except OSError as error:
        for path in made:
            with suppress(OSError):
                path.unlink()
        raise ConfigError(f"cannot write keys to {directory}: {error.strerror}; choose another directory") from None


def read_revocations(directory: Path) -> list[bytes]:
    if not (directory / _REVOCATIONS).exists():
        return []
    return _read_file(directory, "node", _REVOCATIONS, lambda text: [base64.b64decode(line) for line in text.split()])


def write_revocations(directory: Path, statements: list[bytes]) -> None:
    _replace(directory / _REVOCATIONS, b"".join(base64.b64encode(one) + b"\n" for one in statements), 0o644)


def _expect_kind(directory: Path, kind: str) -> None:
    """Raise `ConfigError` unless `directory` is a key directory of this kind, "anchor" or "node"."""
    try:
        (directory / _INDEX).stat()
    except (FileNotFoundError, NotADirectoryError):
        fault = f"holds no {_INDEX}" if directory.is_dir() else "is not a directory"
        command = ISSUE_COMMAND if kind == "node" else "`iceflow keys init DIR --app APP`"
        raise ConfigError(f"{directory} {fault}; give a directory made by {command}") from None
    except OSError:
        pass  # `_read_file` will report the cause
    found_format, found_kind = _read_file(directory, kind, _INDEX, _parse_index)
    if found_format > FORMAT:
        raise ConfigError(
            f"{directory} holds keys in format {found_format}, and this IceFlow reads format {FORMAT}; upgrade IceFlow"
        )
    if found_kind != kind:
        raise ConfigError(
            f"{directory} holds the trust anchor, which only issues keys; give a directory made by "
            f"`iceflow keys issue {directory} --node NODE --out DIR`"
            if kind == "node"
            else f"{directory} holds a node's key, which cannot issue others; "
            f"give the directory made by `iceflow keys init`"
        )


def _read_file(directory: Path, kind: str, file: str, parse: Callable[[bytes], _T]) -> _T:
    """Return the parsed file, or raise a `ConfigError` with the remedy for this `kind` of directory."""
    path = directory / file
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"{path} is missing; {_REMEDY[kind]}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check that it is a file of this user") from None
    except ValueError as error:
        raise ConfigError(f"{path} is damaged ({error}); {_REMEDY[kind]}") from None


def _pem(secret: ec.EllipticCurvePrivateKey) -> bytes:
    return secret.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _replace(path: Path, content: bytes, mode: int) -> None:
    """Replace a file atomically. The new file belongs to the directory's owner, even if root writes it."""
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as out:
            os.fchmod(descriptor, mode)
            with suppress(PermissionError):
                os.fchown(descriptor, path.parent.stat().st_uid, -1)
            out.write(content)
            out.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _parse_index(text: bytes) -> tuple[int, str]:
    match json.loads(text):
        case {"format": int(found)} if found > FORMAT:
            return found, ""
        case {"format": found, "kind": "anchor" | "node" as kind} if found == FORMAT:
            return FORMAT, kind
    raise ValueError("it names no known format and kind")


def _new_secret(random: Random | None) -> ec.EllipticCurvePrivateKey:
    if random is None:
        return ec.generate_private_key(ec.SECP256R1())
    return ec.derive_private_key(random.getrandbits(255) + 1, ec.SECP256R1())


def _parse_anchor(text: bytes) -> Certificate:
    anchor = Certificate(base64.b64decode(text))
    app_of(anchor.name)
    if not anchor.signed(anchor.data):
        raise ValueError("it is not signed by its own key")
    return anchor


def _parse_issued(text: bytes, anchor: Certificate) -> Certificate:
    own = Certificate(base64.b64decode(text))
    if own.issuer != anchor.name or not anchor.signed(own.data):
        raise ValueError("it was not issued by the anchor beside it")
    holder_of(app_of(anchor.name), own.name)
    return own


def _parse_secret(text: bytes, certificate: Certificate) -> ec.EllipticCurvePrivateKey:
    try:
        secret = serialization.load_pem_private_key(text, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("it is not an unencrypted PEM private key") from None
    if not isinstance(secret, ec.EllipticCurvePrivateKey) or secret.public_key() != certificate.public_key:
        raise ValueError("it is not the secret of the certificate beside it")
    return secret
