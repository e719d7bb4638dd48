"""Reads and writes key directories, and explains what is wrong with one that does not load.

An anchor's directory holds keys.json, anchor.cert and anchor.key. A node's directory holds keys.json, anchor.cert,
node.cert and node.key. Certificates are in base64, as `ndnsec` reads them, and secrets are in PKCS #8 PEM. A process
that learns of revocations adds the file `revocations` to its node's directory, with one base64 statement on each line.
"""

import base64
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from iceflow.model.errors import ConfigError
from iceflow.net.security.certificate import Certificate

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


def write_keys(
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


def replace_key(directory: Path, certificate: Certificate, secret: ec.EllipticCurvePrivateKey) -> None:
    """Replace a node's key. The certificate is written last, because running processes watch that file.

    A crash between the two writes leaves a directory that must be renewed again.
    """
    try:
        _replace(directory / "node.key", _pem(secret), 0o600)
        _replace(directory / "node.cert", base64.encodebytes(certificate.wire), 0o644)
    except OSError as error:
        raise ConfigError(f"cannot write keys to {directory}: {error.strerror}; mend that and renew again") from None


def holds_certificate(directory: Path, certificate: Certificate) -> bool:
    return read_file(directory, "node", "node.cert", base64.b64decode) == certificate.wire


def read_revocations(directory: Path) -> list[bytes]:
    if not (directory / _REVOCATIONS).exists():
        return []
    return read_file(directory, "node", _REVOCATIONS, lambda text: [base64.b64decode(line) for line in text.split()])


def write_revocations(directory: Path, statements: list[bytes]) -> None:
    _replace(directory / _REVOCATIONS, b"".join(base64.b64encode(one) + b"\n" for one in statements), 0o644)


def expect_kind(directory: Path, kind: str) -> None:
    """Raise `ConfigError` unless `directory` is a key directory of this kind, "anchor" or "node"."""
    try:
        (directory / _INDEX).stat()
    except (FileNotFoundError, NotADirectoryError):
        fault = f"holds no {_INDEX}" if directory.is_dir() else "is not a directory"
        command = ISSUE_COMMAND if kind == "node" else "`iceflow keys init DIR --app APP`"
        raise ConfigError(f"{directory} {fault}; give a directory made by {command}") from None
    except OSError:
        pass  # `read_file` will report the cause
    found_format, found_kind = read_file(directory, kind, _INDEX, _parse_index)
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


def read_file(directory: Path, kind: str, file: str, parse: Callable[[bytes], _T]) -> _T:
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
