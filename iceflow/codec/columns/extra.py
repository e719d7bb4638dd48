"""Columns need `pyarrow`, which is an extra. Flows that use no columns never import it."""

import os

from iceflow.codec.types.extensions import loaded
from iceflow.model.errors import ConfigError, IceFlowError


def prefer_system_allocator() -> None:
    """Have Arrow allocate from the C library's heap, unless the user has chosen or it has been imported already.

    Its own allocator keeps what each thread has freed, which adds 40 to 80 MB to a node and is no quicker.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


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
    return hasattr(type(value), "__arrow_c_stream__") or isinstance(value, loaded("polars", "LazyFrame"))


def is_series(value: object) -> bool:
    return isinstance(value, loaded("pandas", "Series") + loaded("polars", "Series"))
