"""Columns need `pyarrow`, which is an extra. Flows that use no columns never import it."""

from iceflow.model.errors import ConfigError, IceFlowError


def require_arrow(what: str, error: type[IceFlowError] = ConfigError) -> None:
    """Import `pyarrow`, or raise `error` with a message that says that `what` needs it, and how to install it."""
    try:
        __import__("pyarrow")
    except ImportError:
        raise error(
            f"{what} needs pyarrow, which this Python cannot import; install IceFlow with the extra `iceflow[arrow]`, "
            f"or run `pip install pyarrow`"
        ) from None


def has_arrow_stream(value: object) -> bool:
    """Whether the value has the Arrow stream interface, as a table and a Polars or pandas frame do."""
    return hasattr(type(value), "__arrow_c_stream__")
