"""Columns need `pyarrow`, which is an extra. Flows that use no columns never import it."""

import os
import sys

from iceflow.model.errors import ConfigError, IceFlowError

_POOL_VARIABLE = "ARROW_DEFAULT_MEMORY_POOL"


def prefer_system_allocator() -> None:
    """Have Arrow allocate from the C library's heap, unless the user has chosen with Arrow's variable.

    Its own allocator keeps what each thread has freed, which adds 40 to 80 MB to a node and is no quicker. Once Arrow
    has been imported, its query engine stays with that one, so only about half of this is saved.
    """
    if _POOL_VARIABLE not in os.environ:
        os.environ[_POOL_VARIABLE] = "system"
        if (pa := sys.modules.get("pyarrow")) is not None:
            pa.set_memory_pool(pa.system_memory_pool())


def require_arrow(what: str, error: type[IceFlowError] = ConfigError) -> None:
    """Import `pyarrow`, or raise `error` with a message that says that `what` needs it, and how to install it."""
    prefer_system_allocator()
    try:
        __import__("pyarrow")
    except ImportError:
        raise error(
            f"{what} needs pyarrow, which this Python cannot import; install IceFlow with the extra `iceflow[arrow]`, "
            f"or run `pip install pyarrow`"
        ) from None


def has_arrow_stream(value: object) -> bool:
    """Whether the value has the Arrow stream interface, as tables and data frames do, or is a lazy frame of Polars."""
    return hasattr(type(value), "__arrow_c_stream__") or _is_a(value, "polars", "LazyFrame")


def is_series(value: object) -> bool:
    return _is_a(value, "pandas", "Series") or _is_a(value, "polars", "Series")


def _is_a(value: object, library: str, kind: str) -> bool:
    """`extensions.loaded` would do, but every command imports this module, and that one brings msgpack."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))
