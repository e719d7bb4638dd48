"""Users' classes as record types: the names under which they are sent, and finding a class by its name.

A name from the network only selects among the classes that this process has already defined. Nothing is imported. A
class's *natural name*, which it has unless it was declared with another, is its module's name and its own.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any, TypeVar, cast, is_typeddict, overload

from iceflow.codec.types.class_layouts import (
    ClassLayout,
    DataclassLayout,
    NamedTupleLayout,
    RegisteredLayout,
    holds_only_attributes,
    natural_layout,
)
from iceflow.model.errors import RecordError

T = TypeVar("T")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_BUILT_IN = (type(None), bool, int, float, str, bytes, bytearray, memoryview, tuple, list, dict, set, frozenset)

# The classes that were given to `record` or `register`.
_declared: dict[type, ClassLayout] = {}
_declared_by_signature: dict[str, ClassLayout] = {}
_caches: list[Any] = []


def per_class(function: _Function) -> _Function:
    """Cache the results of a function of a class, until `forget_classes` is called."""
    cached: Any = lru_cache(maxsize=1024)(function)
    _caches.append(cached)
    return cached  # type: ignore[no-any-return]


def forget_classes() -> None:
    """Clear all that is cached about classes, since some may have been defined again, as in a notebook."""
    for cached in _caches:
        cached.cache_clear()


@overload
def record(cls: type[T], /) -> type[T]: ...
@overload
def record(*, name: str | None = None) -> Callable[[type[T]], type[T]]: ...
def record(cls: type[T] | None = None, /, *, name: str | None = None) -> Any:
    """Declare a dataclass, an enum, a named tuple or a pydantic model as a record type, under a name of its own.

    Put it above `@dataclass`. A plain class with annotated fields is made a dataclass. The class is known by `name`,
    or else by its file's stem and its own name, however the file was loaded.
    """
    caller = cast(Any, inspect.currentframe()).f_back.f_globals

    def mark(cls: type[T]) -> type[T]:
        if is_typeddict(cls):
            return cls  # its values are plain dicts
        known_as = name or f"{_file_stem(cls, caller)}.{cls.__qualname__}"
        layout = natural_layout(cls, known_as, marked=True)
        if layout is None or (type(layout) is DataclassLayout and "__dataclass_fields__" not in vars(cls)):
            layout = DataclassLayout(_made_dataclass(cls), known_as, only_fields=True)
        declare(layout)
        return cls

    return mark if cls is None else mark(cls)


def _made_dataclass(cls: type) -> type:
    has_fields = any(vars(base).get("__annotations__") for base in cls.__mro__) or getattr(cls, "__annotations__", None)
    has_constructor = cls.__init__ is not object.__init__ and not dataclasses.is_dataclass(cls)  # type: ignore[misc]
    if not holds_only_attributes(cls) or (has_constructor and not has_fields):
        raise RecordError(
            f"@ice.record cannot tell what a {cls.__qualname__} holds, since that is not in annotated fields; "
            f"call ice.register({cls.__name__}, encode, decode) instead"
        )
    return dataclasses.dataclass(cls)


def register(cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], name: str | None = None) -> None:
    """Make any class a record type: `encode(value)` gives a record, and `decode(record)` gives the value again.

    Call it in a file that every node loads. It holds for this very class, and not for its subclasses.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise RecordError("ice.register takes a class and two functions, as in ice.register(Money, encode, decode)")
    if cls in _BUILT_IN:
        raise RecordError(f"{cls.__name__} is a record type already, and cannot be registered")
    declare(RegisteredLayout(cls, name or _natural_name(cls), encode, decode))


def encoder_of(cls: type) -> Callable[[Any], Any] | None:
    """Return the function that gives the plain value of an instance, if the class was given to `register`."""
    layout = _declared.get(cls)
    return layout.encode if isinstance(layout, RegisteredLayout) else None


def declarations() -> list[ClassLayout]:
    """Return what `record` and `register` have declared, for a new interpreter that is given this process's code."""
    return list(_declared.values())


def declare(layout: ClassLayout) -> None:
    """Make `layout` the one for its class and its signature. Raise `RecordError` if another class has its name."""
    cls = layout.cls
    others = [known for known in _declared.values() if known.cls is not cls]
    for known in others:
        if known.name == layout.name and not _is_same_definition(cls, known.cls):
            raise RecordError(
                f"{cls.__module__}.{cls.__qualname__} and {known.cls.__module__}.{known.cls.__qualname__} would both "
                f"travel as {layout.name!r}; give one of them another name with name=..."
            )
    if type(layout) is DataclassLayout:
        # The stored state of `distinct` holds the bare name, so that stays the label unless two classes share it.
        namesakes = [k for k in others if k.cls.__qualname__ == cls.__qualname__ and k.name != layout.name]
        layout.label = layout.name if namesakes else cls.__qualname__
        for known in namesakes:
            known.label = known.name
    # The latest definition wins, as when a notebook's cell runs again.
    _declared[cls] = _declared_by_signature[layout.signature] = layout
    forget_classes()


def _is_same_definition(one: type, other: type) -> bool:
    """Whether two classes of one name may be from one file, which was loaded under several module names."""
    in_packages = "." in one.__module__ and "." in other.__module__
    return one.__module__ == other.__module__ or not in_packages


@per_class
def layout_of(cls: type) -> ClassLayout | None:
    """Return the layout of exactly this class, or None if it was not declared and has no natural layout."""
    return _declared.get(cls) or natural_layout(cls, _natural_name(cls))


def check_findable(layout: ClassLayout) -> None:
    """Refuse to send instances of a class whose signature a receiver would take for another class."""
    if layout.cls in _declared:
        return
    find_layout.cache_clear()  # type: ignore[attr-defined]
    # Named tuples are often made anew for each use, and those with the same fields are equal whatever their class.
    if type(layout) is not NamedTupleLayout and find_layout(layout.signature).cls is not layout.cls:
        raise RecordError(
            f"a value of type {layout.cls.__qualname__} cannot be a record, since {layout.name} has been defined again "
            f"and it would arrive as the other class; define the class once, at the top level of a file, or give each "
            f"definition its own name with @ice.record(name=...)"
        )


@per_class
def find_layout(signature: str) -> ClassLayout:
    """Return the layout of the class that a signature from the network stands for."""
    if declared := _declared_by_signature.get(signature):
        return declared
    name = signature.rpartition("(")[0]
    namesakes = list(_natural_layouts(name))
    if matching := [layout for layout in namesakes if layout.signature == signature]:
        return next((layout for layout in reversed(matching) if _is_current(layout.cls)), matching[-1])
    for known in (*reversed(_declared.values()), *reversed(namesakes)):
        if known.name == name:
            raise RecordError(
                f"a record was written as {signature[:200]}, but this process defines {known.signature}; "
                f"run the same code on every node, and when fields change, use a new state directory, or "
                f"`iceflow stop` and --upgrade --drop for the steps that store such records"
            )
    raise RecordError(
        f"a record of class {signature[:200]!r} arrived, which this process does not know; define the class, with its "
        f"@ice.record or ice.register if it has one, at the top level of a file that every node loads"
    )


def _natural_layouts(name: str) -> Iterator[ClassLayout]:
    """Yield a layout for each class in this process that has this natural name, the earlier definitions first."""
    classes, seen = [object], set()
    for cls in classes:
        if name.endswith(cls.__qualname__) and _natural_name(cls) == name and (found := natural_layout(cls, name)):
            yield found
        for subclass in type.__subclasses__(cls):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)


def _is_current(cls: type) -> bool:
    """Whether the class's name still refers to it in its module, and not to a later definition."""
    found: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found is cls


def _natural_name(cls: type) -> str:
    """Return the name of a class's module and its own. A script has the name that it would be imported by."""
    module = str(getattr(cls, "__module__", ""))
    if module in ("__main__", "__mp_main__"):
        package = getattr(sys.modules.get(module), "__package__", None)
        module = f"{package}.{_file_stem(cls, {})}" if package else _file_stem(cls, {})
    elif module.endswith("_") and "." not in module:  # a flow's file whose own name was taken by another module
        module = _file_stem(cls, {})
    return f"{module}.{cls.__qualname__}"


def _file_stem(cls: type, caller: Mapping[str, Any]) -> str:
    if caller.get("__name__") == cls.__module__:
        file = caller.get("__file__")
    else:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not file:
        return cls.__module__
    path = PurePath(file)
    return path.parent.name if path.stem == "__init__" else path.stem
