"""NDN names.

A name is the bytes of its components' TLVs without the outer Name element. So names are hashable, `+` appends,
and `name.startswith(prefix)` is NDN's prefix relation.
"""

import struct
from typing import TypeAlias

from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.tlv import nni, read, read_nni, tlv

Name: TypeAlias = bytes

IMPLICIT_DIGEST = 1
PARAMETERS_DIGEST = 2
GENERIC = 8
KEYWORD = 32
SEGMENT = 50
VERSION = 54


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


def from_uri(uri: str) -> Name:
    from ndn.encoding import Name as NdnName

    try:
        return b"".join(NdnName.from_str(uri))
    except (ValueError, IndexError, struct.error) as error:
        raise ConfigError(f"{uri!r} is not an NDN name: {error}") from None


def to_uri(name: Name) -> str:
    """For people. Never fails, so that it can describe what was dropped."""
    from ndn.encoding import Name as NdnName

    try:
        return str(NdnName.to_str(split(name)))
    except (ValueError, IndexError):
        return f"<bad name {name[:40].hex()}>"
