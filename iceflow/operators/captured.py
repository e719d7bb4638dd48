"""Finding out whether a user's function can return something that it also keeps, such as a row of a lookup table."""

import functools
import sys
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from iceflow.codec.copying import IMMUTABLE

_CONTAINERS = (MutableMapping, MutableSequence, MutableSet)
_ENGINE = ("iceflow.api.", "iceflow.operators.", "iceflow.codec.")  # may wrap a user's function, but return no global


def keeps_mutable_objects(fn: object) -> bool:
    """Whether `fn`, or a function that it names, reaches a container, an array or an instance that outlives a call.

    The standard library's other objects, such as loggers, do not count.
    """
    todo: list[Any] = [fn]
    seen: dict[int, Any] = {}
    while todo:
        value = todo.pop()
        if id(value) in seen or type(value) in IMMUTABLE or isinstance(value, type | ModuleType):
            continue
        seen[id(value)] = value
        if isinstance(value, _CONTAINERS) or hasattr(type(value), "cache_info") or hasattr(type(value), "__array__"):
            return True
        if isinstance(value, tuple | frozenset):
            todo += value
        elif isinstance(value, functools.partial):
            todo += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            todo += [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, FunctionType):
            todo += _captured_by(value)
        elif hasattr(value, "__dict__") and not _is_standard(type(value).__module__):
            if not callable(value):
                return True
            todo += [type(value).__call__, *vars(value).values()]
    return False


def _captured_by(fn: FunctionType) -> Iterator[Any]:
    if _is_standard(fn.__module__):
        return
    yield fn.__defaults__
    yield from (fn.__kwdefaults__ or {}).values()
    if not (fn.__module__ or "").startswith(_ENGINE):
        yield from (fn.__globals__.get(name) for name in _names(fn.__code__))
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_standard(module: str | None) -> bool:
    return (module or "").partition(".")[0] in sys.stdlib_module_names
