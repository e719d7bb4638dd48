"""The names under which actors, sources and sinks are known in stored state.

A state directory records what kind of step each actor is, and refuses to resume as another. IceFlow's own classes
declare that kind with `stored_as`, so they can be renamed and moved freely. A user's class is known by its name.
"""

from collections.abc import Callable
from typing import TypeVar

C = TypeVar("C", bound=type)

_DECLARED: dict[type, str] = {}


def stored_as(kind: str, *, version: int = 1) -> Callable[[C], C]:
    """Declare the kind of one class; subclasses do not inherit it. A kind that has been released must never change.

    Raise `version` when the class can no longer read the state that it has stored, and add a migration for that.
    """

    def declare(cls: C) -> C:
        _DECLARED[cls] = kind if version == 1 else f"{kind} (version {version})"
        return cls

    return declare


def kind_of(cls: type) -> str:
    return _DECLARED.get(cls) or cls.__qualname__


def declares_kind(cls: type) -> bool:
    return cls in _DECLARED
