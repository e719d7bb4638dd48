"""The factory of a `defaultdict`, as data.

Code does not travel. A factory that is one of a few standard types travels by name. A function such as
`lambda: [0, 0]`, which can be seen to give the same value every time, travels as that value.
"""

import builtins
import copy
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from types import CodeType, FunctionType
from typing import Any

from iceflow.model.errors import RecordError

_TYPES = (bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset)
_BY_NAME = {kind.__name__: kind for kind in (*_TYPES, Counter, OrderedDict, defaultdict, deque, Decimal, Fraction)}


class Constant:
    """A factory that gives a new copy of one value each time."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return copy.deepcopy(self.value)

    def __repr__(self) -> str:
        return f"lambda: {self.value!r}"


def write_factory(factory: Any) -> Any:
    """Return None, the name of a type, or a list that holds the factory's one value."""
    if factory is None:
        return None
    if factory in _BY_NAME.values():
        return factory.__name__
    if type(factory) is Constant:
        return [factory.value]
    if type(factory) is FunctionType and _is_constant(factory):
        return [factory()]
    raise RecordError(
        f"a defaultdict whose factory is {getattr(factory, '__qualname__', factory)!r} cannot be a record, since code "
        f"does not travel; use a builtin type or a constant such as `lambda: 0`, or convert it with dict(...)"
    )


def read_factory(written: Any) -> Any:
    if type(written) is list:
        (value,) = written
        return Constant(value)
    return None if written is None else _BY_NAME[written]


def _is_constant(function: FunctionType) -> bool:
    """Whether the function has no inputs, and names nothing but the standard types."""
    if function.__closure__ or function.__code__.co_argcount or function.__code__.co_kwonlyargcount:
        return False
    scope = function.__globals__
    for name in _names(function.__code__):
        found = scope.get(name, getattr(builtins, name, _BY_NAME.get(name)))
        if not any(found is kind for kind in _BY_NAME.values()) and getattr(found, "__name__", "") != "collections":
            return False
    return True


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if type(inner) is CodeType))
