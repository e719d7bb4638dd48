"""Converts values from a config or the command line to the types in the annotations of the code that receives them.

A value is converted from its text, as the user wrote it. So `007` is 7 for an `int` and stays "007" for a `str`.
`msgspec.convert` cannot do this job: it refuses `007` and `.5` as numbers, reads bytes as base64, does not support
unions such as `Path | int`, and does not say which key of a mapping is wrong, which the line number depends on.
"""

import enum
import inspect
import os
import re
import sys
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from itertools import repeat
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import replace

from iceflow.model.errors import ConfigError, nearest
from iceflow.model.secrets.redaction import redact_quoted

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,400})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_TRUTH = {"true": True, "false": False}
# For each type: what a message calls it, and how it is made from text.
_SCALARS: dict[Any, tuple[str, Callable[[str], Any]]] = {
    str: ("text", str),
    bytes: ("text", os.fsencode),
    int: ("a whole number", int),
    float: ("a number", float),
    bool: ("true or false", lambda text: _TRUTH[text.lower()]),
    Path: ("a path", Path),
    os.PathLike: ("a path", Path),
    date: ("a date such as 2030-01-31", date.fromisoformat),
    datetime: ("a time such as 2030-01-31T12:00:00Z", datetime.fromisoformat),
    time: ("a time of day such as 12:30", time.fromisoformat),
}
# These types take text in their constructors. They are listed by name, so that their modules need not be imported.
_MADE_FROM_TEXT = {"decimal.Decimal": "a number", "fractions.Fraction": "a fraction such as 1/3", "uuid.UUID": "a UUID"}
_LISTS = (list, tuple, abc.Sequence, abc.Iterable, abc.Collection, set, frozenset)
_MAPPINGS = (dict, abc.Mapping)


class Value(msgspec.Struct, frozen=True):
    """Something that a user wrote, with the place where they wrote it."""

    data: Any  # None, bool, int, float, str, a list of values, or a dict from text to values
    where: str  # file:line
    text: str | None = None  # a scalar or a `-p` value exactly as written; None for a list or mapping in YAML
    quoted: bool = False  # YAML marks it as a string, with quotes or a tag
    keys: Mapping[str, "Value"] = {}  # a mapping's keys, with their own lines
    flag: str | None = None  # if it came from `-p`, the name of that parameter
    default_type: type | None = None  # the type of that parameter's default, if it is a number or a boolean

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.where}: {message}")

    def shown(self) -> str:
        """Return the value as an error message quotes it, with secrets masked."""
        if self.text is None:
            return "a list" if isinstance(self.data, list) else "a mapping"
        origin = f" (from -p {self.flag})" if self.flag else ""
        return "null" if self.data is None else redact_quoted(repr(self.text)) + origin

    def scalars(self, key: str = "") -> Iterator[tuple[str, "Value"]]:
        """Yield every scalar in the value, at any depth, with the key of the nearest mapping around it."""
        if isinstance(self.data, list | dict):
            for name, item in self.data.items() if isinstance(self.data, dict) else zip(repeat(key), self.data):
                yield from item.scalars(name)
        else:
            yield key, self

    def plain(self) -> Any:
        """Return the value as ordinary Python data."""
        if isinstance(self.data, list):
            return [item.plain() for item in self.data]
        if isinstance(self.data, dict):
            return {self.keys[key].data: item.plain() for key, item in self.data.items()}
        return self.data


def literal(text: str) -> bool | int | float | str:
    """Return the default meaning of unquoted text: a boolean, a number in JSON's syntax, or else the text itself."""
    if match := _NUMBER.fullmatch(text):
        return float(text) if match[2] or match[3] else int(text)
    return _TRUTH.get(text.lower(), text)


def from_flag(name: str, text: str, where: str, default: Any = None) -> Value:
    """Return the value of `-p name=text`. It is text, unless the default is a number, a boolean or a list."""
    if isinstance(default, list | tuple):
        parts = [from_flag(name, part, where, default[0] if default else None) for part in split_list(text)]
        return Value(parts, where, text, flag=name)
    if type(default) not in (bool, int, float):
        return Value(text, where, text, flag=name)
    data = literal(text)
    if type(default) is float and type(data) is int:
        data = float(text)
    kind = float if type(data) is float and type(default) is int else type(default)
    return Value(data, where, text, flag=name, default_type=kind)


def convert(value: Value, annotation: Any, what: str) -> Any:
    """Convert `value` to the type `annotation`, or leave it as it is if that type is not supported.

    `what` names the value in the error message.
    """
    try:
        return _convert(value, annotation)
    except _Mismatch as mismatch:
        raise mismatch.value.error(f"{what} must be {mismatch.wanted}, not {mismatch.value.shown()}") from None


def _parameters(receiver: Callable[..., Any]) -> list[inspect.Parameter]:
    # For a class with no constructor, `inspect` would set up Python's tokenizer, which slows the start of a run.
    constructors = ("__init__", "__new__")
    if type(receiver) is type and all(getattr(receiver, name) is getattr(object, name) for name in constructors):
        return []
    return list(inspect.signature(receiver).parameters.values())


class Signature:
    """The keyword arguments that a class or function takes, apart from its first `skip` parameters."""

    def __init__(self, receiver: Callable[..., Any], skip: int = 0) -> None:
        parameters = _parameters(receiver)[skip:]
        function = receiver.__init__ if isinstance(receiver, type) else inspect.unwrap(receiver)  # type: ignore[misc]
        self._globals = {**vars(sys.modules.get(receiver.__module__, sys)), **getattr(function, "__globals__", {})}
        self._rest = next((p for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.required = [name for name, p in self._named.items() if p.default is p.empty]
        self.defaults = {name: p.default for name, p in self._named.items() if p.default is not p.empty}

    def takes(self, name: str) -> bool:
        return name in self._named or self._rest is not None

    def hint(self, unknown: str) -> str:
        return nearest(unknown, self._named)

    def annotation(self, name: str) -> Any:
        """Return the type of the argument `name`, or `Any` if that is not known."""
        parameter = self._named.get(name) or self._rest
        if parameter is None or parameter.annotation is parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            return typing.get_type_hints(holder, self._globals)[name]
        except Exception:  # the annotation names something that is imported only for type checkers
            return Any

    def convert(self, name: str, value: Value, what: str) -> Any:
        """Convert the value of the argument `name`. Without an annotation, the type of its default is used."""
        parameter = self._named.get(name) or self._rest
        assert parameter is not None
        if value.data is None and parameter.default is None:
            return None
        if (annotation := self.annotation(name)) is not Any:
            return convert(value, annotation, what)
        if value.flag and value.text is not None and value.default_type is None and isinstance(value.data, str):
            value = from_flag(value.flag, value.text, value.where, parameter.default)
        return convert(value, _type_like(parameter.default, value), what)


def _type_like(default: Any, value: Value) -> Any:
    """Return the type for an argument without an annotation, judging by its default.

    Left as text, `no` would count as true, and `010` would not be a number.
    """
    kind = type(default)
    if value.data is None or value.text is None or default is inspect.Parameter.empty:
        return Any
    if kind in (bool, int, float):
        return Any if type(value.data) in (int, float) and kind is not bool else {int: int | float}.get(kind, kind)
    if isinstance(default, Path):
        return Path
    return kind if scalar_type(kind) or isinstance(default, enum.Enum) else Any


def scalar_type(kind: Any) -> tuple[str, Callable[[str], Any]] | None:
    """Return what a message calls this type and how it is made from text, or None if it is not a scalar type."""
    if not isinstance(kind, type):
        return None
    wanted = _MADE_FROM_TEXT.get(f"{kind.__module__}.{kind.__name__}")
    return (wanted, kind) if wanted else _SCALARS.get(kind)


class _Mismatch(Exception):
    """A value cannot be converted. `wanted` says in words what it should have been."""

    def __init__(self, value: Value, wanted: str) -> None:
        self.value = value
        self.wanted = wanted


def _convert(value: Value, annotation: Any) -> Any:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (UnionType, typing.Union):
        return _convert_union(value, arguments)
    if kind is Literal:
        return _choose(value, {str(choice): choice for choice in arguments})
    if isinstance(kind, enum.EnumMeta):
        members: Mapping[str, enum.Enum] = kind.__members__
        return _choose(value, {str(member.value): member for member in members.values()} | dict(members))
    if kind in _LISTS:
        return _convert_list(value, kind, arguments)
    if kind in _MAPPINGS:
        if not isinstance(value.data, dict):
            raise _Mismatch(value, "a mapping")
        keys, values = arguments or (Any, Any)
        converted = {}
        for text, item in value.data.items():
            if (key := _convert(value.keys[text], keys)) in converted:
                raise value.keys[text].error(f"duplicate key: {text!r} means the same as an earlier one; remove one")
            converted[key] = _convert(item, values)
        return converted
    if scalar := scalar_type(kind):
        wanted, parse = scalar
        if value.text is not None and value.data is not None:
            with suppress(ValueError, KeyError, ArithmeticError):
                return parse(value.text)
        raise _Mismatch(value, wanted)
    if hasattr(kind, "__supertype__"):  # a NewType
        return _convert(value, kind.__supertype__)
    if type(kind).__name__ == "TypeAliasType":  # made by a `type` statement
        return _convert(value, kind.__value__)
    if isinstance(value.data, list | dict):
        return _convert(value, type(value.data))
    return _convert(value, value.default_type) if value.default_type else value.data


def _convert_union(value: Value, members: tuple[Any, ...]) -> Any:
    """Use the member of the union that the value already is, or else the first that it can be converted to."""
    if NoneType in members and (value.data is None or (value.text == "null" and str not in members)):
        return None
    if type(value.data) in members and (value.quoted or not isinstance(value.data, str)):
        return _convert(value, type(value.data))
    mismatches = []
    for member in members:
        if member is not NoneType:
            try:
                return _convert(value, member)
            except _Mismatch as mismatch:
                mismatches.append(mismatch)
    # A mismatch inside a list or mapping is the more useful one to report.
    deeper = [mismatch for mismatch in mismatches if mismatch.value is not value]
    raise deeper[0] if deeper else _Mismatch(value, " or ".join(dict.fromkeys(m.wanted for m in mismatches)))


def _convert_list(value: Value, kind: Any, arguments: tuple[Any, ...]) -> Any:
    if isinstance(value.data, list):
        items = value.data
    elif value.flag and value.text is not None:
        items = [replace(value, data=part, text=part, default_type=None) for part in split_list(value.text)]
    else:
        raise _Mismatch(value, "a list")
    if kind is tuple and arguments and arguments[-1] is not ...:
        if len(items) != len(arguments):
            raise _Mismatch(value, f"a list of {len(arguments)} items")
        return tuple(map(_convert, items, arguments))
    converted = [_convert(item, arguments[0] if arguments else Any) for item in items]
    return kind(converted) if kind in (tuple, set, frozenset) else converted


def _choose(value: Value, choices: Mapping[str, Any]) -> Any:
    for text in (value.text, str(value.data)):
        if text is not None and text in choices:
            return choices[text]
    raise _Mismatch(value, f"one of {', '.join(choices)}")


def split_list(text: str) -> list[str]:
    return text.split(",") if text else []
