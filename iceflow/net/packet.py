"""Interest and Data packets (NDN packet format 0.3).

python-ndn's general TLV models cost 20 to 100 microseconds a packet, so the two packets of the data path are
built from templates here. Property tests hold both directions equal to python-ndn.
"""

from collections.abc import Callable
from hashlib import sha256

from iceflow.model.errors import Malformed
from iceflow.net.name import PARAMETERS_DIGEST, Name
from iceflow.net.tlv import nni, read, read_nni, tlv, varnum

MAX_PACKET_BYTES = 8800  # on a link, with any link-layer header
INTEREST = 5
DATA = 6
NAME = 7
DEFAULT_LIFETIME_MS = 4000

DIGEST_SHA256 = 0
SHA256_WITH_ECDSA = 3

_NONCE = 10
_LIFETIME = 12
_MUST_BE_FRESH = 18
_META_INFO = 20
_CONTENT = 21
_SIGNATURE_INFO = 22
_SIGNATURE_VALUE = 23
_CONTENT_TYPE = 24
_FRESHNESS = 25
_FINAL_BLOCK = 26
_SIGNATURE_TYPE = 27
_KEY_LOCATOR = 28
_FORWARDING_HINT = 30
_CAN_BE_PREFIX = 33
_HOP_LIMIT = 34
_PARAMETERS = 36

_HINTS = 8  # further names in a forwarding hint are ignored


def _open(wire: bytes, expected: int) -> tuple[Name, int, int]:
    """The packet's name, where its first element starts and where the name ends."""
    kind, first, end = read(wire, 0, len(wire))
    if kind != expected or end != len(wire):
        raise Malformed("not exactly one packet of the expected type")
    kind, start, at = read(wire, first, end)
    if kind != NAME:
        raise Malformed("a packet that does not start with a name")
    return wire[start:at], first, at


def _skip(kind: int) -> None:
    if kind < 32 or kind & 1:
        raise Malformed(f"an unknown critical element of type {kind}")


class Interest:
    """A parsed Interest. The components inside `name` are checked only by whoever splits it."""

    __slots__ = (
        "can_be_prefix",
        "hints",
        "hop_limit_at",
        "lifetime_ms",
        "must_be_fresh",
        "name",
        "nonce",
        "parameters",
        "wire",
    )

    def __init__(self, wire: bytes) -> None:
        self.wire = wire
        self.name, _, at = _open(wire, INTEREST)
        self.can_be_prefix = self.must_be_fresh = False
        self.nonce: bytes | None = None
        self.lifetime_ms = DEFAULT_LIFETIME_MS
        self.hints: tuple[Name, ...] = ()
        self.hop_limit_at: int | None = None  # the offset of the HopLimit byte in `wire`
        self.parameters: bytes | None = None
        end = len(wire)
        while at < end:
            kind, start, at = read(wire, at, end)
            if kind == _NONCE and at - start == 4:
                self.nonce = wire[start:at]
            elif kind == _LIFETIME:
                self.lifetime_ms = read_nni(wire[start:at])
            elif kind == _FORWARDING_HINT:
                while start < at:
                    kind, value, start = read(wire, start, at)
                    if kind == NAME and len(self.hints) < _HINTS:
                        self.hints += (wire[value:start],)
            elif kind == _CAN_BE_PREFIX:
                self.can_be_prefix = True
            elif kind == _MUST_BE_FRESH:
                self.must_be_fresh = True
            elif kind == _HOP_LIMIT and at - start == 1:
                self.hop_limit_at = start
            elif kind == _PARAMETERS:
                self.parameters = wire[start:at]
            else:
                _skip(kind)


def make_interest(
    name: Name,
    nonce: bytes,
    lifetime_ms: int = DEFAULT_LIFETIME_MS,
    *,
    can_be_prefix: bool = False,
    must_be_fresh: bool = False,
    hint: Name | None = None,
    trailer: bytes = b"",
) -> bytes:
    """`trailer` is ApplicationParameters and what follows it, encoded; see `with_parameters`."""
    return tlv(
        INTEREST,
        b"".join(
            (
                tlv(NAME, name),
                b"\x21\x00" if can_be_prefix else b"",
                b"\x12\x00" if must_be_fresh else b"",
                tlv(_FORWARDING_HINT, tlv(NAME, hint)) if hint else b"",
                b"\x0a\x04",
                nonce,
                tlv(_LIFETIME, nni(lifetime_ms)),
                trailer,
            )
        ),
    )


def with_parameters(name: Name, parameters: bytes) -> tuple[Name, bytes]:
    """The name and trailer of an Interest that carries `parameters`."""
    trailer = tlv(_PARAMETERS, parameters)
    return name + tlv(PARAMETERS_DIGEST, sha256(trailer).digest()), trailer


class Data:
    """A parsed Data packet. Nothing in it has been verified."""

    __slots__ = (
        "_content",
        "_info",
        "_signature",
        "_signed_from",
        "congested",
        "content_type",
        "final_block",
        "freshness_ms",
        "local",
        "name",
        "wire",
    )

    def __init__(self, wire: bytes) -> None:
        self.wire = wire
        self.name, self._signed_from, at = _open(wire, DATA)
        self.content_type = self.freshness_ms = 0
        self.final_block: Name | None = None
        self.congested = False  # it arrived with a congestion mark
        self.local = False  # it was made in this process and crossed no link
        self._content = (0, 0)
        end = len(wire)
        kind, start, at = read(wire, at, end)
        last = NAME
        while kind != _SIGNATURE_INFO:
            if kind == _META_INFO and last == NAME:
                self._read_meta_info(start, at)
                last = kind
            elif kind == _CONTENT and last != _CONTENT:
                self._content = (start, at)
                last = kind
            else:
                _skip(kind)
            kind, start, at = read(wire, at, end)
        self._info = (start, at)
        kind, start, at = read(wire, at, end)
        if kind != _SIGNATURE_VALUE:
            raise Malformed("Data without a signature")
        self._signature = (start, at)
        while at < end:
            kind, _, at = read(wire, at, end)
            _skip(kind)

    def _read_meta_info(self, at: int, end: int) -> None:
        wire = self.wire
        while at < end:
            kind, start, at = read(wire, at, end)
            if kind == _FRESHNESS:
                self.freshness_ms = read_nni(wire[start:at])
            elif kind == _FINAL_BLOCK:
                self.final_block = wire[start:at]
            elif kind == _CONTENT_TYPE:
                self.content_type = read_nni(wire[start:at])

    @property
    def content(self) -> bytes:
        return self.wire[self._content[0] : self._content[1]]

    @property
    def signed(self) -> bytes:
        """The bytes that the signature covers."""
        return self.wire[self._signed_from : self._info[1]]

    @property
    def signature(self) -> bytes:
        return self.wire[self._signature[0] : self._signature[1]]

    def signer(self) -> tuple[int, Name | None]:
        """The signature type, and the name in the KeyLocator if there is one."""
        wire = self.wire
        at, end = self._info
        kind, start, at = read(wire, at, end)
        if kind != _SIGNATURE_TYPE:
            raise Malformed("a signature without a type")
        signature_type = read_nni(wire[start:at])
        if at < end:
            kind, start, at = read(wire, at, end)
            if kind == _KEY_LOCATOR:
                kind, start, at = read(wire, start, at)
                if kind == NAME:
                    return signature_type, wire[start:at]
        return signature_type, None


def signature_info(signature_type: int, key_name: Name | None = None, extra: bytes = b"") -> bytes:
    locator = tlv(_KEY_LOCATOR, tlv(NAME, key_name)) if key_name else b""
    return tlv(_SIGNATURE_INFO, tlv(_SIGNATURE_TYPE, nni(signature_type)) + locator + extra)


def _digest(signed: bytes) -> bytes:
    return sha256(signed).digest()


_DIGEST_INFO = signature_info(DIGEST_SHA256)


def make_data(
    name: Name,
    content: bytes | memoryview,
    *,
    freshness_ms: int = 0,
    final_block: Name | None = None,
    content_type: int = 0,
    info: bytes = _DIGEST_INFO,
    sign: Callable[[bytes], bytes] = _digest,
) -> bytes:
    """A Data packet. Unless `info` and `sign` are given it carries a digest, which proves no origin."""
    meta = tlv(_CONTENT_TYPE, nni(content_type)) if content_type else b""
    if freshness_ms:
        meta += tlv(_FRESHNESS, nni(freshness_ms))
    if final_block:
        meta += tlv(_FINAL_BLOCK, final_block)
    signed = b"".join((tlv(NAME, name), tlv(_META_INFO, meta), b"\x15", varnum(len(content)), content, info))
    signature = tlv(_SIGNATURE_VALUE, sign(signed))
    return b"".join((b"\x06", varnum(len(signed) + len(signature)), signed, signature))
