"""Control messages and stored rows. Each is a `msgspec` struct, encoded as msgpack and checked when it is read."""

from typing import Annotated, Any, TypeAlias, TypeVar

import msgpack
import msgspec

from iceflow.model.errors import Malformed, StoreError

T = TypeVar("T")

WIRE_FORMAT = 1

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class Message(msgspec.Struct, tag_field="v", tag=WIRE_FORMAT):
    """A message between processes: a map whose field `v` is the wire format. A reader ignores fields that it lacks."""


class _Unversioned(msgspec.Struct, tag_field="v", tag=0):
    """msgspec insists on the field `v` only when it has to choose between two structs, so this is the second one."""


_decoders: dict[Any, "msgspec.msgpack.Decoder[Any]"] = {}


def _new_decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    is_message = isinstance(kind, type) and issubclass(kind, Message)
    return _decoders.setdefault(kind, msgspec.msgpack.Decoder(kind | _Unversioned if is_message else kind))


def encode(value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except UnicodeEncodeError:  # text with a lone surrogate, as in a file name that is not UTF-8
        plain = msgspec.to_builtins(value, builtin_types=[bytes])
        return bytes(msgpack.packb(plain, unicode_errors="backslashreplace"))


def decode(content: bytes, kind: type[T]) -> T:
    """Decode what came from the network, or raise `Malformed`."""
    try:
        value: T = (_decoders.get(kind) or _new_decoder(kind)).decode(content)
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        if str(error).endswith("at `$.v`"):
            raise Malformed(f"another wire format ({error}), while this IceFlow speaks {WIRE_FORMAT}") from None
        raise Malformed(f"a bad message: {str(error)[:200]}") from None
    if type(value) is _Unversioned:
        raise Malformed(f"wire format 0, while this IceFlow speaks {WIRE_FORMAT}")
    return value


def decode_row(row: bytes, kind: type[T]) -> T:
    """Decode a row of a store, or raise `StoreError`."""
    try:
        return decode(row, kind)
    except Malformed as error:
        raise StoreError(f"the stored state has a row that cannot be read ({error}); use a new directory") from None


def dump(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="backslashreplace")
    return packed


def load(content: bytes) -> Any:
    try:
        return msgpack.unpackb(content)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Malformed(f"not msgpack: {error}") from None


def write_message(**fields: Any) -> bytes:
    return dump({"v": WIRE_FORMAT, **fields})


def read_message(content: bytes, **shapes: Any) -> dict[str, Any]:
    """The fields of a message, of which those named must fit their shapes. Others are ignored, for later versions."""
    message = load(content)
    if type(message) is not dict:
        raise Malformed("a message that is not a map")
    if message.get("v") != WIRE_FORMAT:
        raise Malformed(f"wire format {str(message.get('v'))[:20]}, while this IceFlow speaks {WIRE_FORMAT}")
    for field, shape in shapes.items():
        if not fits(message.setdefault(field, None), shape):
            raise Malformed(f"a message with a bad {field!r}")
    return message


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type or a union of types, `[shape]` for a list, a tuple for a row, or `{str: shape}` for a map.

    A whole number is never negative.
    """
    if type(shape) is list:
        return type(value) is list and all(fits(item, shape[0]) for item in value)
    if type(shape) is tuple:
        return type(value) is list and len(value) == len(shape) and all(map(fits, value, shape))
    if type(shape) is dict:
        return type(value) is dict and all(type(k) is str and fits(v, shape[str]) for k, v in value.items())
    return type(value) in getattr(shape, "__args__", (shape,)) and not (type(value) is int and value < 0)
