"""NDN names, and their text form as URIs.

A name is a sequence of typed components. It is represented as the bytes of those components' TLV elements, without the
outer Name element. So names are hashable, `+` appends, and `name.startswith(prefix)` is NDN's prefix relation.
"""

import re
from typing import TypeAlias
from urllib.parse import quote_from_bytes, unquote_to_bytes

from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.packets.tlv import elements, nni, read, read_nni, tlv

Name: TypeAlias = bytes

IMPLICIT_DIGEST = 1  # the TLV types of components follow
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

# Every packet's name is checked, and this pattern accepts the usual names much faster than a loop would. It matches
# short components that are not digests. Each alternative is a length byte and a value of that length.
_SHORT_VALUE = b"|".join(rb"\x%02x" % size + b"." * size for size in range(33))
is_plain = re.compile(rb"(?:[\x03-\xfc](?:%s))*" % _SHORT_VALUE, re.DOTALL).fullmatch


def generic(value: str | bytes) -> Name:
    """Return a component that holds exactly this text or these bytes. Nothing in it is read as URI syntax."""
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
    """Return the components of `name`, each as a name of its own."""
    parts = []
    at, limit = 0, len(name)
    while at < limit:
        end = read(name, at, limit)[2]
        parts.append(name[at:end])
        at = end
    return parts


def value_of(component: Name, kind: int = GENERIC) -> bytes:
    """Return the value of a single component, or raise `Malformed` unless it has the type `kind`."""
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
    """Raise `Malformed` unless all components are valid. Return the values of the parameters digests among them."""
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
    """Return the name that an NDN URI stands for. The scheme, an authority and a final slash make no difference."""
    path = re.sub(r"^(?i:ndn:)?(?://[^/]*)?/?", "", uri)
    try:
        name = b"".join(map(_parse_component, path.removesuffix("/").split("/"))) if path else b""
        check_name(name)
    except ValueError as error:
        raise ConfigError(f"{uri!r} is not an NDN name: {error}") from None
    return name


def to_uri(name: Name) -> str:
    """Return the URI of a name, which `from_uri` reads back. This never fails, even for a malformed name."""
    try:
        return "/" + "/".join(_format_component(kind, value) for kind, value in elements(name))
    except Malformed:
        return f"<bad name {name[:40].hex()}>"


def stored_uri(name: Name) -> str:
    """Return the spelling of a name that state directories record. It is only ever compared, never parsed.

    It is python-ndn's spelling, which differs from `to_uri` in rare cases: it adds no periods to a component that is
    empty or all periods, it reads a number of any length, and it adds a slash after an empty last component.
    """
    parts = []
    for kind, value in elements(name):
        if kind in _NUMBER_LABELS:
            parts.append(f"{_NUMBER_LABELS[kind]}={int.from_bytes(value)}")
        else:
            parts.append(_format_component(kind, value).removesuffix("" if value.strip(b".") else "..."))
    return "/" + "/".join(parts) + ("/" if parts[-1:] == [""] else "")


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
