"""Validating the arguments that several file connectors take."""

from collections.abc import Sequence

from iceflow.io.files.writing.output_file import Existing
from iceflow.model.errors import ConfigError


def checked_columns(columns: Sequence[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    listed = isinstance(columns, list | tuple) and all(isinstance(name, str) for name in columns)
    if not (listed and 0 < len(columns) == len(set(columns))):
        raise ConfigError(f"`columns` is a list of names that all differ, not {columns!r}")
    return tuple(columns)


def checked_existing(existing: Existing) -> Existing:
    if existing not in (None, "replace", "append"):
        raise ConfigError(f'`existing` is "replace" or "append", not {existing!r}')
    return existing


def refuse_existing(existing: Existing, path: str) -> None:
    """Raise if a source has been given this argument."""
    if existing is not None:
        raise ConfigError(f"`existing` is for writing; remove it from the source that reads {path}")
