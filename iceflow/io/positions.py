"""Converting a connector's typed position to and from the plain record that the engine stores.

A position is declared as a `NamedTuple` or an array-like `msgspec` struct. It is stored without the names of its
classes and fields, so those can be renamed. Reordering or removing fields needs a migration.
"""

from typing import Any, TypeVar

import msgspec

from iceflow.codec.messages import as_builtin
from iceflow.model.errors import StoreError

T = TypeVar("T")


def encode_position(position: object) -> Any:
    return msgspec.to_builtins(position, builtin_types=[bytes], enc_hook=as_builtin)


def decode_position(record: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(record, kind, builtin_types=[bytes])
    except msgspec.ValidationError as error:
        raise StoreError(f"a stored position cannot be read ({error}); use a new state directory") from None
