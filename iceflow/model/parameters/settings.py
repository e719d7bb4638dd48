"""The values of live settings: their types, their conversion from text, and the forms that are stored and shown.

A value travels and is stored as the text that the admin wrote. Only a node has the flow's code, and with it the type.
"""

import ast
import enum
import re
from pathlib import Path
from typing import Any

import msgspec

from iceflow.model.errors import ConfigError, GraphError
from iceflow.model.parameters.conversion import Value, convert, scalar_type, split_list
from iceflow.model.secrets.redaction import remember_parameters, without_secrets

MAX_SETTINGS = 100  # in one flow; a revocation of an admin must have room to name the latest change of each

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")


class StoredSetting(msgspec.Struct, frozen=True, order=True):
    """A value that an admin has set. Of two for one setting, the greater is in force."""

    version: int  # 0 for a value that the run began with
    text: str
    type_name: str  # of the setting, when the value was set
    assignment: bytes = b""  # the admin's signed statement, with which other nodes can be convinced


def check_declaration(name: object, default: object) -> None:
    """Raise `GraphError` unless a setting can have this name and this default."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise GraphError(
            f"a setting's name has up to 64 letters, digits, `_`, `.` and `-`, and begins with a letter or `_`: "
            f"not {name!r}"
        )
    items: Any = default if type(default) in (list, tuple) else [default]
    kinds = set(map(_scalar_type_of, items))
    if len(kinds) > 1 or not all(scalar_type(kind) or issubclass(kind, enum.Enum) for kind in kinds):
        raise GraphError(
            f"the default of setting {name!r} gives it its type, so it must be something that can be written as "
            f"text: a number, a bool, a str, a path, a date, an enum, or a list of one of those; not "
            f"{' mixed with '.join(sorted(kind.__name__ for kind in kinds))}"
        )
    without_secrets(name, repr(default))  # from now on, messages hide a default that is a secret


def type_name(default: Any) -> str:
    """Name a setting's type. A stored value is used only while its setting's type keeps this name."""
    if isinstance(default, list | tuple):
        return f"list of {_item_type(default).__name__}"
    return _scalar_type_of(default).__name__


def value_from_text(name: str, text: str, default: Any) -> Any:
    """Convert text to the type of a setting's default, as `-p` does, or raise `ConfigError`."""
    remember_parameters({name: text})
    where = f"setting {name!r}"
    if not isinstance(default, list | tuple):
        return convert(Value(text, where, text), _scalar_type_of(default), "the value")
    items = (convert(Value(part, where, part), _item_type(default), "each item") for part in split_list(text))
    return type(default)(items)


def text_of_value(name: str, value: Any, default: Any) -> str:
    """Return the text that `value_from_text` turns into this value, or raise `ConfigError`. Text stays as it is."""
    if type(value) is str:
        return value
    items = value if isinstance(value, list | tuple) else [value]
    text = ",".join(item.name if isinstance(item, enum.Enum) else _as_text(item) for item in items)
    converted = value_from_text(name, text, default)
    if list(converted if isinstance(converted, list | tuple) else [converted]) != list(items):
        raise ConfigError(f"setting {name!r} has the type {type_name(default)}, which cannot hold this value")
    return text


def masked(name: str, json_value: Any) -> Any:
    """Return a setting's value, given as JSON data, with its secrets masked."""
    return ast.literal_eval(without_secrets(name, repr(json_value)))


def _as_text(item: object) -> str:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)


def _scalar_type_of(value: object) -> type:
    return Path if isinstance(value, Path) else type(value)


def _item_type(default: list[Any] | tuple[Any, ...]) -> type:
    return _scalar_type_of(default[0]) if default else str
