"""NDN names.

A name is the bytes of its components' TLVs without the outer Name element. So names are hashable, `+` appends,
and `name.startswith(prefix)` is NDN's prefix relation.
"""

import re
from typing import TypeAlias
from urllib.parse import quote_from_bytes, unquote_to_bytes

from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.packets.tlv import elements, nni, read, read_nni, tlv

Name: TypeAlias = bytes

IMPLICIT_DIGEST = 1
PARAMETERS_DIGEST = 2
GENERIC = 8
KEYWORD = 32
SEGMENT = 50
VERSION = 54

_DIGEST_BYTES = 32
IMPLICIT_DIGEST_HEADER = bytes((IMPLICIT_DIGEST, _DIGEST_BYTES))
_LAST_TYPE = 65535
_DIGEST_LABELS = {IMPLICIT_DIGEST: "sha256digest", PARAMETERS_DIGEST: "params-sha256"}
_NUMBER_LABELS = {SEGMENT: "seg", 52: "off", VERSION: "v", 56: "t", 58: "seq"}
_LABELLED_TYPES = {label: kind for kind, label in (_DIGEST_LABELS | _NUMBER_LABELS).items()}

# Every packet's name is checked. This matches the usual ones, whose components are short and not digests, in a
# fraction of the time that a loop takes. Each alternative is a length byte and a value of that length.
_SHORT_VALUE = b"|".join(rb"\x%02x" % size + b"." * size for size in range(33))
is_plain = re.compile(rb"(?:[\x03-\xfc](?:%s))*" % _SHORT_VALUE, re.DOTALL).fullmatch


def generic(value: str | bytes) -> Name:
    """One component that holds exactly this text or these bytes; nothing in it is read as URI syntax."""
    return tlv(GENERIC, value.encode() if isinstance(value, str) else value)


def digits(n: int) -> Name:
    return tlv(GENERIC, b"%d" % n)


def keyword(word: str) -> Name:
    return tlv(KEYWORD, word.encode())


def segment(n: int) -> Name:
    return tlv(SEGMENT, nni(n))


def version(n: int) -> Name:
    return tlv(VERSION, nni(n))


def split(name: Name) -> list[Name]:
    """The components of `name`, each a name of its own."""
    parts = []
    at, limit = 0, len(name)
    while at < limit:
        end = read(name, at, limit)[2]
        parts.append(name[at:end])
        at = end
    return parts


def value_of(component: Name, kind: int = GENERIC) -> bytes:
    """The value of a name of exactly one component, which must have the type `kind`."""
    found, start, end = read(component, 0, len(component))
    if found != kind or end != len(component):
        raise Malformed(f"not one name component of type {kind}")
    return component[start:]


def read_digits(component: Name) -> int:
    value = value_of(component)
    if not value.isdigit() or len(value) > 19 or (value[0] == 48 and len(value) > 1):
        raise Malformed("not a decimal number")
    return int(value)


def read_number(component: Name, kind: int) -> int:
    return read_nni(value_of(component, kind))


def check_name(name: Name) -> tuple[bytes, ...]:
    """Raise Malformed unless `name` is made of valid components. Returns the parameters digests among them."""
    if is_plain(name):
        return ()
    components = elements(name)
    for kind, value in components:
        if not 1 <= kind <= _LAST_TYPE:
            raise Malformed(f"a name component of type {kind}, where types run from 1 to {_LAST_TYPE}")
        if kind in _DIGEST_LABELS and len(value) != _DIGEST_BYTES:
            raise Malformed(f"a digest component of {len(value)} bytes, where it must have {_DIGEST_BYTES}")
    return tuple(value for kind, value in components if kind == PARAMETERS_DIGEST)


def is_uri(text: str) -> bool:
    """Whether `text` starts as an NDN URI does, with a slash or with `ndn:/`."""
    return text.lower().startswith(("/", "ndn:/"))


def from_uri(uri: str) -> Name:
    """The name that an NDN URI stands for. The scheme, an authority and a final slash make no difference."""
    path = re.sub(r"^(?i:ndn:)?(?://[^/]*)?/?", "", uri)
    try:
        name = b"".join(map(_parse_component, path.removesuffix("/").split("/"))) if path else b""
        check_name(name)
    except ValueError as error:
        raise ConfigError(f"{uri!r} is not an NDN name: {error}") from None
    return name


def to_uri(name: Name) -> str:
    """The URI that `from_uri` reads back. Never fails, so that it can describe what was dropped."""
    try:
        return "/" + "/".join(_format_component(kind, value) for kind, value in elements(name))
    except Malformed:
        return f"<bad name {name[:40].hex()}>"


def stored_uri(name: Name) -> str:
    """How state directories spell a name: as python-ndn does, which adds no periods. It is only ever compared."""
    if re.fullmatch(r"(/[A-Za-z0-9_-]+)+", uri := to_uri(name)):
        return uri  # both spell these alike, and python-ndn takes a while to import
    from ndn.encoding import Name as NdnName

    return str(NdnName.to_str(split(name)))


def _parse_component(text: str) -> Name:
    label, equals, value = text.partition("=")
    if not equals:
        return generic(_unescape(text))
    if _is_decimal(label):
        return tlv(int(label), _unescape(value))
    kind = _LABELLED_TYPES.get(label)
    if kind is None:
        raise ValueError(f"{label!r} is not a component type; write %3D for an equals sign")
    if kind in _DIGEST_LABELS:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", value):
            raise ValueError(f"{label}= must be followed by 64 hexadecimal digits")
        return tlv(kind, bytes.fromhex(value))
    if not _is_decimal(value):
        raise ValueError(f"{label}= must be followed by a decimal number below 2**64, without leading zeros")
    return tlv(kind, nni(int(value)))


def _is_decimal(text: str) -> bool:
    return re.fullmatch(r"0|[1-9][0-9]{0,19}", text) is not None and int(text) < 1 << 64


def _unescape(text: str) -> bytes:
    if re.search(r"%(?![0-9a-fA-F]{2})", text):
        raise ValueError("% must be followed by two hexadecimal digits; write %25 for a percent sign")
    value = unquote_to_bytes(text)
    if value.strip(b"."):
        return value
    if len(value) < 3:
        raise ValueError(
            f"a component that is empty or all periods is written with three more periods; "
            f"leave {text!r} out, or write {text + '...'!r}"
        )
    return value[3:]


def _format_component(kind: int, value: bytes) -> str:
    if kind in _DIGEST_LABELS:
        return f"{_DIGEST_LABELS[kind]}={value.hex()}"
    if kind in _NUMBER_LABELS and nni(number := int.from_bytes(value[:8])) == value:
        return f"{_NUMBER_LABELS[kind]}={number}"
    text = quote_from_bytes(value, safe="") + ("" if value.strip(b".") else "...")
    return text if kind == GENERIC else f"{kind}={text}"
