"""The dataclasses that may travel as records, and the names that they travel under.

A name from the network only ever selects among classes that this process registered: nothing is imported, and no
constructor runs.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar, overload

from iceflow.model.errors import RecordError

T = TypeVar("T")

_ATTRIBUTE = "__iceflow_record__"
_by_signature: dict[str, "RecordClass"] = {}


class RecordClass:
    """A registered dataclass. Its signature, `name(field,field)`, changes when its fields do."""

    def __init__(self, cls: type, name: str, fields: tuple[str, ...]) -> None:
        self.cls, self.name, self.fields = cls, name, fields
        self.signature = f"{name}({','.join(fields)})"
        _by_signature[self.signature] = self  # the latest definition wins, as when a notebook cell runs again

    def __reduce__(self) -> tuple[Any, ...]:
        # A class that is copied to a worker process with the flow's code registers itself there.
        return RecordClass, (self.cls, self.name, self.fields)

    def build(self, values: Sequence[Any]) -> Any:
        instance: Any = object.__new__(self.cls)
        for field, value in zip(self.fields, values, strict=True):
            object.__setattr__(instance, field, value)
        return instance


@overload
def record(cls: type[T], /) -> type[T]: ...
@overload
def record(*, name: str | None = None) -> Callable[[type[T]], type[T]]: ...
def record(cls: type[T] | None = None, /, *, name: str | None = None) -> Any:
    """Let a dataclass be a record. Put it above `@dataclass`; a plain class is made a dataclass.

    Only fields travel. The class is known by its file's stem and its own name, however the file was loaded, or
    else by `name`.
    """
    caller = sys._getframe(1).f_globals

    def register(cls: type[T]) -> type[T]:
        if "__dataclass_fields__" not in vars(cls):
            cls = dataclasses.dataclass(cls)
        fields = tuple(field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]
        known_as = name or f"{_home(cls, caller)}.{cls.__qualname__}"
        _refuse_clash(cls, known_as)
        setattr(cls, _ATTRIBUTE, RecordClass(cls, known_as, fields))
        return cls

    return register if cls is None else register(cls)


def registration(cls: type) -> RecordClass | None:
    """How this very class was registered; a subclass does not inherit it."""
    found: RecordClass | None = vars(cls).get(_ATTRIBUTE)
    return found


def find_class(signature: str) -> RecordClass:
    if found := _by_signature.get(signature):
        return found
    for known in _by_signature.values():
        if known.name == signature.partition("(")[0]:
            raise RecordError(
                f"a record was written as {signature[:200]}, but this process defines {known.signature}; "
                f"run the same code on every node, and start from a new state directory when fields change"
            )
    raise RecordError(
        f"a record of class {signature[:200]!r} arrived, which this process does not know; "
        f"mark the class with @ice.record in a file that every node loads"
    )


def _home(cls: type, caller: Mapping[str, Any]) -> str:
    if caller.get("__name__") == cls.__module__:
        file = caller.get("__file__")
    else:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not file:
        return cls.__module__
    path = PurePath(file)
    return path.parent.name if path.stem == "__init__" else path.stem


def _refuse_clash(cls: type, name: str) -> None:
    """Files of one name in two packages would otherwise get each other's records."""
    for known in _by_signature.values():
        ours, theirs = cls.__module__, known.cls.__module__
        if known.name == name and ours != theirs and "." in ours and "." in theirs:
            raise RecordError(
                f"{ours}.{cls.__qualname__} and {theirs}.{known.cls.__qualname__} would both travel as {name!r}; "
                f"give one of them another name with @ice.record(name=...)"
            )
