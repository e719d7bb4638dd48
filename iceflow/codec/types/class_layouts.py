"""Layouts, which take the instances of users' classes apart into encodable *parts*, and put them together again.

Putting an instance together runs no constructor and no validator, since it was checked when it was first made.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from enum import Enum, Flag, auto
from functools import cached_property
from typing import Any

from iceflow.codec.types.extensions import expect, library_name
from iceflow.model.errors import RecordError


class Equality(Enum):
    """What decides whether two instances of a class are equal."""

    BY_PARTS = auto()  # the parts that `ClassLayout.compared` returns
    CUSTOM = auto()  # an `__eq__` that IceFlow cannot see into
    IDENTITY = auto()  # an instance equals only itself


def equality_owner(cls: type) -> type:
    """Return the class whose `__eq__` the instances of `cls` use."""
    return next(base for base in cls.__mro__ if "__eq__" in vars(base))


class ClassLayout:
    """How one class is encoded. Its signature, such as `sensors.Reading(sensor,celsius)`, is sent with each record."""

    frozen = True  # its instances cannot be changed, so they may be keys
    how_to_freeze = ""  # the advice to give if they can

    def __init__(self, cls: type, name: str, shape: str) -> None:
        self.cls: Any = cls
        self.name = name
        self.signature = name + shape
        self.label = name  # tells its instances from those of other classes in `distinct`
        self.equality = Equality.IDENTITY if equality_owner(cls) is object else Equality.CUSTOM

    def parts(self, value: Any) -> Iterable[Any]:
        """Return the values that are encoded in place of `value`."""
        raise NotImplementedError

    def build(self, parts: list[Any]) -> Any:
        """Return the instance with these parts. They come from the network, and may be anything."""
        raise NotImplementedError

    def compared(self, value: Any) -> tuple[Any, ...]:
        """Return the parts that count when two values are compared."""
        return tuple(self.parts(value))


class DataclassLayout(ClassLayout):
    """A dataclass: its fields, and then, unless `only_fields`, a dict of any other attributes that an instance has."""

    how_to_freeze = "declare the class with @dataclass(frozen=True)"

    def __init__(self, cls: type, name: str, *, only_fields: bool) -> None:
        self._fields = tuple(field.name for field in dataclasses.fields(cls))
        super().__init__(cls, name, f"({','.join(self._fields)})")
        self._only_fields = only_fields
        self._field_set = frozenset(self._fields)
        self.frozen = self.cls.__dataclass_params__.frozen
        owner = equality_owner(cls)
        if _has_generated_equality(owner):
            self.equality = Equality.BY_PARTS
        deciding = owner if self.equality is Equality.BY_PARTS else cls
        self._compared = tuple(field.name for field in dataclasses.fields(deciding) if field.compare)

    def parts(self, value: Any) -> list[Any]:
        parts = [getattr(value, field) for field in self._fields]
        if not self._only_fields and not self._field_set.issuperset(attributes := getattr(value, "__dict__", ())):
            parts.append({name: getattr(value, name) for name in attributes if self._is_further_attribute(name)})
        return parts

    def _is_further_attribute(self, name: str) -> bool:
        is_cache = isinstance(getattr(self.cls, name, None), cached_property)
        return name not in self._field_set and not name.endswith("__") and not is_cache

    def build(self, parts: list[Any]) -> Any:
        instance = object.__new__(self.cls)
        if len(parts) == len(self._fields) + 1:
            further = expect(dict, parts.pop())
            vars(instance).update({name: part for name, part in further.items() if self._is_further_attribute(name)})
        for field, part in zip(self._fields, parts, strict=True):
            object.__setattr__(instance, field, part)
        return instance

    def compared(self, value: Any) -> tuple[Any, ...]:
        return tuple([getattr(value, field) for field in self._compared])


def _has_generated_equality(cls: type) -> bool:
    code = getattr(vars(cls)["__eq__"], "__code__", None)
    return dataclasses.is_dataclass(cls) and code is not None and code.co_qualname.startswith("__create_fn__")


class NamedTupleLayout(ClassLayout):
    """A named tuple: its items."""

    def __init__(self, cls: Any, name: str) -> None:
        super().__init__(cls, name, f"({','.join(cls._fields)})")
        self._length = len(cls._fields)

    def parts(self, value: Any) -> Iterable[Any]:
        return tuple.__iter__(value)

    def build(self, parts: list[Any]) -> Any:
        if len(parts) != self._length:
            raise ValueError(f"{len(parts)} items for {self.signature}")
        return tuple.__new__(self.cls, parts)


class EnumLayout(ClassLayout):
    """An enum member: its name, so that stored state stays valid when the members are reordered."""

    def __init__(self, cls: type, name: str) -> None:
        super().__init__(cls, name, "(enum member)")
        self._members = dict(self.cls.__members__)
        if self.equality is Equality.IDENTITY or _has_generated_equality(equality_owner(cls)):
            self.equality = Equality.BY_PARTS

    def parts(self, value: Any) -> Iterable[Any]:
        if value._name_ not in self._members:
            raise RecordError(
                f"{value!r} cannot be a record, since {self.cls.__qualname__} does not declare it; use its .value"
            )
        return (value._name_,)

    def build(self, parts: list[Any]) -> Any:
        (name,) = parts
        return self._member(name)

    def _member(self, name: Any) -> Any:
        if expect(str, name) not in self._members:
            raise RecordError(
                f"the member {name[:200]!r} of {self.name} arrived, which this process does not define; "
                f"run the same code on every node, and when a member goes, use a new state directory, or "
                f"`iceflow stop` and --upgrade --drop for the steps that store it"
            )
        return self._members[name]


class FlagLayout(EnumLayout):
    """A combination of flags: the bits that have no name, and then the names of the others."""

    def parts(self, value: Any) -> Iterable[Any]:
        members = [member for member in self.cls if member._value_ & value._value_]
        return value._value_ - sum(member._value_ for member in members), *sorted(m._name_ for m in members)

    def build(self, parts: list[Any]) -> Any:
        bits = expect(int, parts[0])
        for name in parts[1:]:
            bits |= self._member(name)._value_
        return self.cls(bits)


class ModelLayout(ClassLayout):
    """A pydantic model: its fields, then which of them were set, its extra fields and its private attributes."""

    how_to_freeze = "give the model `model_config = ConfigDict(frozen=True)`"

    def __init__(self, cls: Any, name: str) -> None:
        self._fields = tuple(cls.model_fields)
        super().__init__(cls, name, f"({','.join(self._fields)};model)")
        self.frozen = bool(cls.model_config.get("frozen"))
        if library_name(equality_owner(cls)) in ("pydantic.BaseModel", "pydantic.RootModel"):
            self.equality = Equality.BY_PARTS

    def parts(self, value: Any) -> Iterable[Any]:
        fields = [getattr(value, field) for field in self._fields]
        return *fields, sorted(value.model_fields_set), value.__pydantic_extra__, value.__pydantic_private__

    def build(self, parts: list[Any]) -> Any:
        *fields, fields_set, extra, private = parts
        instance = object.__new__(self.cls)
        object.__setattr__(instance, "__dict__", dict(zip(self._fields, fields, strict=True)))
        object.__setattr__(
            instance, "__pydantic_fields_set__", {expect(str, name) for name in expect(list, fields_set)}
        )
        for name, part in (("__pydantic_extra__", extra), ("__pydantic_private__", private)):
            if part is not None or not self.cls.__pydantic_root_model__:
                object.__setattr__(instance, name, None if part is None else expect(dict, part))
        return instance

    def compared(self, value: Any) -> tuple[Any, ...]:
        return tuple([getattr(value, field) for field in self._fields])


class UrlLayout(ClassLayout):
    """One of pydantic's URL types, which models have as fields."""

    def __init__(self, cls: type, name: str) -> None:
        super().__init__(cls, name, "(URL text)")
        self.equality = Equality.BY_PARTS

    def parts(self, value: Any) -> Iterable[Any]:
        return (str(value),)

    def build(self, parts: list[Any]) -> Any:
        (text,) = parts
        return self.cls(expect(str, text))


class RegisteredLayout(ClassLayout):
    """A class that was given to `ice.register`: the one value that its `encode` function returns."""

    def __init__(self, cls: type, name: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        super().__init__(cls, name, "(registered value)")
        self._encode, self._decode = encode, decode
        if issubclass(cls, Enum):
            self.equality = Equality.CUSTOM  # its members keep their identity

    def encode(self, value: Any) -> Any:
        encoded = self._call("encode", self._encode, value)
        if type(encoded) is self.cls:
            raise RecordError(f"the encode function of {self.name} gave another {self.cls.__name__}; give plain data")
        return encoded

    def parts(self, value: Any) -> Iterable[Any]:
        return (self.encode(value),)

    def build(self, parts: list[Any]) -> Any:
        (encoded,) = parts
        return self._call("decode", self._decode, encoded)

    def _call(self, role: str, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raise RecordError(
                f"the {role} function that this process registered for {self.name} raised "
                f"{type(error).__name__}: {error}"
            ) from error


def natural_layout(cls: type, name: str, *, marked: bool = False) -> ClassLayout | None:
    """Return the layout of an enum, a named tuple, a pydantic model or a dataclass, and None for any other class.

    `marked` says that the class has the `@ice.record` decorator.
    """
    if issubclass(cls, Enum):
        return FlagLayout(cls, name) if issubclass(cls, Flag) else EnumLayout(cls, name)
    if hasattr(cls, "__del__") and not marked:
        return None  # merely decoding an instance would run its `__del__`
    if issubclass(cls, tuple):
        return NamedTupleLayout(cls, name) if type(getattr(cls, "_fields", None)) is tuple else None
    bases = set(map(library_name, cls.__mro__)) if "pydantic" in sys.modules else set()
    if "pydantic.BaseModel" in bases and hasattr(cls, "__pydantic_root_model__"):
        return ModelLayout(cls, name)
    if "pydantic.AnyUrl" in bases and cls.__module__ == "pydantic.networks":
        return UrlLayout(cls, name)
    if dataclasses.is_dataclass(cls) and holds_only_attributes(cls):
        return DataclassLayout(cls, name, only_fields=marked)
    return None


def holds_only_attributes(cls: type) -> bool:
    """Whether the class has no base such as `list` or `Exception`, whose contents are not in attributes."""
    return all(
        base is object or base.__module__ not in ("builtins", "collections", "datetime") for base in cls.__mro__[1:]
    )
