"""NDN certificates (format v2) for ECDSA P-256 keys. A certificate is a Data packet whose content is a public key.

IceFlow names them as follows, so the name alone says who holds a key and whether it is an admin key:

    /<app>/KEY/<key id>/self/<version>                       the trust anchor
    /<app>/node/<node>/KEY/<key id>/<node|admin>/<version>   a node
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from hashlib import sha256

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import VERSION, Name, generic, read_number, split, value_of, version
from iceflow.net.packets.packet import SHA256_WITH_ECDSA, VALIDITY_PERIOD, Data, known_fields, make_data, signature_info
from iceflow.net.packets.tlv import tlv
from iceflow.net.security.signing import Signer

KEY = generic("KEY")
NODE = generic("node")
ADMIN = generic("admin")
SELF = generic("self")

_KEY_CONTENT = 2
_NOT_BEFORE = 254
_NOT_AFTER = 255
_FRESHNESS_MS = 3_600_000
_TIME = re.compile(rb"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)")
_ECDSA = ec.ECDSA(SHA256())


class Certificate:
    """A parsed certificate, which is not yet verified. To verify it, call `issuer.signed(certificate.data)`."""

    __slots__ = ("data", "issuer", "name", "not_after", "not_before", "public_key", "wire")

    def __init__(self, wire: bytes) -> None:
        self.wire = wire
        self.data = data = Data(wire)
        self.name = data.name
        parts = split(data.name)
        if data.content_type != _KEY_CONTENT or len(parts) < 4 or parts[-4] != KEY:
            raise Malformed("not a certificate")
        if not data.freshness_ms:
            raise Malformed("a certificate without a FreshnessPeriod")
        signature_type, issuer = data.signer()
        if signature_type != SHA256_WITH_ECDSA or issuer is None:
            raise Malformed("a certificate that is not signed by a named ECDSA key")
        self.issuer: Name = issuer
        validity = known_fields(data.validity_period or b"", (_NOT_BEFORE, _NOT_AFTER))
        self.not_before = _read_time(validity.get(_NOT_BEFORE, b""))
        self.not_after = _read_time(validity.get(_NOT_AFTER, b""))
        try:
            key = serialization.load_der_public_key(data.content)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
            raise Malformed("a certificate without a P-256 public key")
        self.public_key: ec.EllipticCurvePublicKey = key

    def signed(self, data: Data) -> bool:
        """Return whether `data` was signed with this certificate's key."""
        try:
            self.public_key.verify(data.signature, data.signed, _ECDSA)
        except InvalidSignature:
            return False
        return True

    def lapse(self, now: float) -> str | None:
        """Return why it is invalid at Unix time `now`, as a phrase such as "expired on ...", or None if it is valid."""
        if now > self.not_after:
            return f"expired on {show_time(self.not_after)}"
        if now < self.not_before:
            return f"is not valid until {show_time(self.not_before)}"
        return None


def make_certificate(
    name: Name,
    key: ec.EllipticCurvePublicKey,
    not_before: float,
    not_after: float,
    issuer: Name,
    issuer_secret: ec.EllipticCurvePrivateKey,
) -> Certificate:
    """Issue a certificate for `key`. The times are Unix seconds, and are rounded down to whole seconds."""
    period = tlv(_NOT_BEFORE, _write_time(not_before)) + tlv(_NOT_AFTER, _write_time(not_after))
    info = signature_info(SHA256_WITH_ECDSA, issuer, tlv(VALIDITY_PERIOD, period))
    signer = partial(sign, issuer_secret)
    wire = make_data(name, _encode(key), freshness_ms=_FRESHNESS_MS, content_type=_KEY_CONTENT, info=info, sign=signer)
    return Certificate(wire)


def sign(secret: ec.EllipticCurvePrivateKey, signed: bytes) -> bytes:
    return secret.sign(signed, _signing_algorithm())


def certificate_name(identity: Name, key: ec.EllipticCurvePublicKey, issuer: Name, now: float) -> Name:
    return identity + KEY + generic(sha256(_encode(key)).digest()[:8]) + issuer + version(int(now * 1000))


def app_of(anchor: Name) -> Name:
    """Return the application's prefix, given the name of its trust anchor."""
    parts = split(anchor)
    if len(parts) < 5 or parts[-4] != KEY or parts[-2] != SELF:
        raise Malformed("not the name of a trust anchor")
    return b"".join(parts[:-4])


def holder_of(app: Name, certificate: Name) -> Signer:
    """Return the node and the role that a certificate's name claims. Nothing is verified."""
    parts = split(certificate[len(app) :]) if certificate.startswith(app) else []
    if len(parts) != 6 or parts[0] != NODE or parts[2] != KEY or parts[4] not in (NODE, ADMIN):
        raise Malformed("not the name of a node's certificate in this application")
    read_number(parts[5], VERSION)
    try:
        return Signer(value_of(parts[1]).decode(), admin=parts[4] == ADMIN)
    except UnicodeDecodeError:
        raise Malformed("a node name that is not UTF-8") from None


def issued_at(certificate: Name) -> int:
    """Return the time of issue in a certificate's name, in Unix milliseconds."""
    return read_number(split(certificate)[-1], VERSION)


def show_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


@cache
def _signing_algorithm() -> ec.ECDSA:
    """Prefer deterministic signatures (RFC 6979, from OpenSSL 3.2), with which a simulation repeats exactly."""
    with suppress(UnsupportedAlgorithm):
        return ec.ECDSA(SHA256(), deterministic_signing=True)
    return _ECDSA


def _encode(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)


def _write_time(seconds: float) -> bytes:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y%m%dT%H%M%S}".encode()


def _read_time(text: bytes) -> float:
    if match := _TIME.fullmatch(text):
        year, month, day, hour, minute, second = map(int, match.groups())
        with suppress(ValueError):
            return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    raise Malformed("a certificate without a readable validity period")
