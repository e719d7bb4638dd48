"""Parses YAML into `Value`s, which keep their line and their text.

PyYAML's composer does the parsing, and returns a tree of nodes. Its constructor is not used, because it would drop the
lines, accept duplicate keys, and read `no` as false and `010` as 8.
"""

import json
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from iceflow.model.errors import ConfigError, nearest
from iceflow.model.parameters.conversion import Value, literal

_MAX_VALUES = 100_000  # counting each use of an alias
_MAX_DEPTH = 50
_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = ("str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map")
_TAGGED = re.compile(r"(&\S+\s+)?!")  # a value that starts with a tag, as in `!!str 1.10`
_LINE_END = re.compile(r"\r\n?|\n")
# Web pages and word processors replace spaces and quotes by look-alikes, which YAML would silently keep as text.
_ODD_SPACE = r"[\xa0\u2007\u202f\u3000\u200b\ufeff]"
_PASTED = re.compile(rf"^[“”„‘’]|(^|(?<=:)){_ODD_SPACE}|{_ODD_SPACE}($|(?=#))")


def read_yaml(path: Path, name: str, if_empty: str) -> Value:
    """Parse the file at `path`. Messages call the file `name`, and `if_empty` is the remedy for an empty one."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))  # YAML and JSON tell their encodings apart in the same way
        root = yaml.compose(text if text.endswith(("\n", "\r")) else text + "\n", yaml.SafeLoader)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(error.encoding, "replace")))
        raise ConfigError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    except yaml.reader.ReaderError as error:
        line = len(_LINE_END.split(text[: error.position]))
        raise ConfigError(
            f"{name}:{line}: YAML does not allow the character {chr(error.character)!a}; remove it"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(name, text, error) from None
    except RecursionError:
        raise ConfigError(f"{name}:1: this is nested more than {_MAX_DEPTH} deep") from None
    if root is None:
        raise ConfigError(f"{name}:1: the file is empty; {if_empty}")
    return _TreeConverter(name, text).value(root, 0)


def entries(value: Value | None, what: str, allowed: Collection[str] | None = None) -> dict[str, Value]:
    """Return the entries of a mapping, which may be absent or null. With `allowed`, refuse any other key."""
    if value is None or value.data is None:
        return {}
    if not isinstance(value.data, dict):
        raise value.error(f"{what} must be a mapping of `key: value`, not {value.shown()}")
    for key in value.data:
        if allowed is not None and key not in allowed:
            raise value.keys[key].error(f"{what} has no key {key!r}; {nearest(key, allowed)}")
    return value.data


def one_or_many(value: Value | None) -> list[Value]:
    """Return the items of a list. A single value counts as a list of one, and null as an empty list."""
    if value is None or value.data is None:
        return []
    return value.data if isinstance(value.data, list) else [value]


class _TreeConverter:
    """Turns PyYAML's nodes into `Value`s. It limits their number and depth, which aliases could blow up."""

    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._text = text
        self._count = 0

    def value(self, node: Any, depth: int) -> Value:
        where = f"{self._name}:{node.start_mark.line + 1}"
        self._count += 1
        if depth > _MAX_DEPTH or self._count > _MAX_VALUES:
            raise ConfigError(f"{where}: a config holds at most {_MAX_VALUES} values, nested {_MAX_DEPTH} deep")
        tag = node.tag.removeprefix(_TAG)
        if tag not in _KNOWN_TAGS:
            raise ConfigError(f"{where}: a config holds only plain values; remove the tag, or put the text in quotes")
        if isinstance(node, yaml.SequenceNode):
            return Value([self.value(item, depth + 1) for item in node.value], where)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, where, depth + 1)
        if node.style is not None or (tag == "str" and _TAGGED.match(self._text, node.start_mark.index)):
            return Value(node.value, where, node.value, quoted=True)
        if pasted := _PASTED.search(node.value):
            raise ConfigError(f"{where}: {_retype(pasted[0])}, or put the text in plain quotes if it is meant")
        return Value(None if tag == "null" else literal(node.value), where, node.value)

    def _mapping(self, node: Any, where: str, depth: int) -> Value:
        data: dict[str, Value] = {}
        keys: dict[str, Value] = {}
        merged: list[Value] = []
        for key_node, value_node in node.value:
            key, value = self.value(key_node, depth), self.value(value_node, depth)
            if key.text is None:
                raise key.error(f"a key must be text, not {key.shown()}")
            if key_node.tag == _TAG + "merge":
                merged += one_or_many(value)
            elif key.text in data:
                line = keys[key.text].where.rpartition(":")[2]
                raise key.error(f"duplicate key {key.text!r}, first given on line {line}; remove or rename one")
            else:
                data[key.text], keys[key.text] = value, key
        for other in merged:
            for name, value in entries(other, "what `<<` merges").items():
                if name not in data:
                    data[name], keys[name] = value, other.keys[name]
        return Value(data, where, keys=keys)


def _syntax_error(name: str, text: str, error: yaml.MarkedYAMLError) -> ConfigError:
    """Return PyYAML's error as one line, with a hint for the commonest mistakes."""
    lines = text.splitlines()
    line = min(error.problem_mark.line if error.problem_mark else 0, max(len(lines) - 1, 0))
    message = f"{name}:{line + 1}: YAML syntax: {error.problem}"
    if error.context_mark is not None and error.context_mark.line != line:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    source = "".join(lines[line : line + 1])
    if "'\\t'" in str(error.problem):
        message += "; use spaces, not tabs"
    elif "${" in source and "'{'" in str(error.problem):
        message += '; inside { } or [ ], put a reference in quotes: "${name}"'
    elif source.startswith("```"):
        message += "; remove the lines of the code fence"
    elif "\xa0" in "".join(lines[max(line - 1, 0) : line + 1]):
        message += "; here or just above, " + _retype("\xa0")
    return ConfigError(message)


def _retype(character: str) -> str:
    return f"there is a {unicodedata.name(character).lower()}, which YAML takes for text; retype it as plain ASCII"
