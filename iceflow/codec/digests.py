"""Digests of Python values that are the same in every process. They tell whether input or state has changed.

A value that can be a record is covered in full. Of any other object, only what is sure to repeat is used: its `repr`,
or if that holds an address, its class and its scalar attributes.
"""

from collections.abc import Sequence
from typing import Any

import mmh3
import msgpack

from iceflow.codec.types.registry import to_extension
from iceflow.model.errors import RecordError

SCALARS = (type(None), bool, int, float, str, bytes)

_VALUES_AT_ONCE = 1024
_BYTES_AT_ONCE = 2**20


class RunningDigest:
    """The digest of a sequence of values. It does not depend on how the sequence is cut into calls of `add`."""

    def __init__(self) -> None:
        self._hash = mmh3.mmh3_x64_128()

    def add(self, values: Sequence[Any]) -> None:
        start, count = 0, 1
        while start < len(values):
            encoded = _concatenated(list(values[start : start + count]))
            self._hash.update(encoded)
            start += count
            count = max(1, min(8 * count, _VALUES_AT_ONCE, count * _BYTES_AT_ONCE // len(encoded)))

    def hex(self) -> str:
        return self._hash.digest().hex()


def digest_of(value: Any) -> bytes:
    return mmh3.mmh3_x64_128_digest(_encoded(value))


def _concatenated(values: list[Any]) -> bytes:
    """Return the encodings of the values, joined. One call of msgpack does it, unless a value is unusual."""
    try:
        packed: bytes = msgpack.packb(values, default=_stand_in)
    except Exception:
        return b"".join(map(_encoded, values))
    return packed[1 if len(values) < 16 else 3 :]  # without the array's header


def _encoded(value: Any) -> bytes:
    try:
        packed: bytes = msgpack.packb(value, default=_stand_in, unicode_errors="surrogatepass")
    except Exception:  # it contains itself, or its `repr` fails
        packed = msgpack.packb(type(value).__qualname__)
    return packed


def _stand_in(value: Any) -> Any:
    """Return what to encode in place of a value that msgpack does not know."""
    if isinstance(value, set | frozenset):
        return sorted(map(_encoded, value))  # a set's own order differs from process to process
    try:
        return to_extension(value)
    except RecordError:
        pass
    if hasattr(value, "tolist"):  # an array of objects, whose `repr` leaves some out
        return value.tolist()
    if hasattr(type(value), "__dataclass_fields__"):
        return [type(value).__qualname__, *(getattr(value, name, None) for name in value.__dataclass_fields__)]
    if " at 0x" not in (text := repr(value)):
        return text
    attributes = {name: part for name, part in getattr(value, "__dict__", {}).items() if type(part) in SCALARS}
    return [getattr(value, "__qualname__", type(value).__qualname__), attributes]
