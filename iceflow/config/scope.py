"""A config's parameters, and the `${name}` references to them."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from iceflow.config.yaml_tree import entries
from iceflow.model.errors import nearest
from iceflow.model.parameters.conversion import Value, convert, from_flag

_REFERENCE = re.compile(r"\$\$\{|\$\{([^{}]*)\}|\$\{")
_NEAR_REFERENCE = re.compile(r"(?:\$\(?|\{\{ ?|%)(\w+)(?:\)| ?\}\}|%)?")  # a reference in another tool's syntax


class Unresolved(Exception):
    """A value refers to a required parameter that was not given."""


class ParameterScope:
    """The parameters that a config declares under `params`, with their values from `-p` or their defaults.

    References are replaced only once: the value of a parameter is never searched for further references.
    """

    def __init__(self, declared: Value | None, given: Mapping[str, str]) -> None:
        self.values: dict[str, Value] = {}
        self.needed: dict[str, str] = {}  # required parameters that were not given, each with its file and line
        self.used: set[str] = set()  # the parameters that some reference names
        for name, default in entries(declared, "`params`").items():
            assert declared is not None
            where = declared.keys[name].where
            if name in given:
                self.values[name] = from_flag(name, given[name], where, default.plain())
            elif default.data is None:
                self.needed[name] = where
            else:
                self.values[name] = replace(default, where=where)

    @property
    def names(self) -> list[str]:
        return [*self.values, *self.needed]

    def get(self, value: Value, annotation: Any, what: str) -> Any:
        """Replace the references in `value`, and convert it to the type `annotation`."""
        return convert(self.resolve(value), annotation, what)

    def resolve(self, value: Value) -> Value:
        """Replace the references in `value`. A value that is just one reference takes the parameter's type."""
        if isinstance(value.data, list):
            return replace(value, data=[self.resolve(item) for item in value.data])
        if isinstance(value.data, dict):
            return replace(value, data={key: self.resolve(item) for key, item in value.data.items()})
        if not isinstance(value.data, str) or "${" not in value.data:
            return value
        if (whole := _REFERENCE.fullmatch(value.data)) and whole[1] is not None:
            return replace(self._look_up(whole[1]), where=value.where)
        text = _REFERENCE.sub(lambda match: self._text(match, value), value.data)
        return Value(text, value.where, text)

    def check_references(self, value: Value) -> None:
        """Refuse malformed references and those to undeclared parameters, and note the ones that are used.

        This runs before `resolve`, which stops at the first missing parameter and so could hide a mistake.
        """
        for _, scalar in value.scalars():
            text = scalar.data if isinstance(scalar.data, str) else ""
            if (near := _NEAR_REFERENCE.fullmatch(text)) and near[1] in self.names:
                raise scalar.error(f'{text!r} is only text; to use the parameter, write "${{{near[1]}}}"')
            for match in _REFERENCE.finditer(text):
                if match[0] == "${":
                    raise scalar.error("a `${` is not closed; write $${ for the characters themselves")
                if (name := match[1]) is not None:
                    if name not in self.names:
                        raise scalar.error(f"`params` has no parameter {name!r}; {nearest(name, self.names)}")
                    self.used.add(name)

    def referred_to(self, value: Value) -> dict[str, Value]:
        """Return the parameters that `value` refers to."""
        names = [match[1] for match in _REFERENCE.finditer(repr(value.plain()))]
        return {name: self.values[name] for name in names if name in self.values}

    def _look_up(self, name: str) -> Value:
        if name in self.needed:
            raise Unresolved(name)
        return self.values[name]

    def _text(self, match: re.Match[str], value: Value) -> str:
        if match[1] is None:
            return "${"
        found = self._look_up(match[1])
        if found.text is None:
            raise value.error(f"the parameter {match[1]!r} is {found.shown()}, so it cannot be part of a text")
        return found.text
