"""`Setting`: a value that steps read, and that an admin can change while the flow runs."""

from typing import Any, Generic, NoReturn, TypeVar

from iceflow.api.runner import building
from iceflow.model.errors import GraphError
from iceflow.model.parameters.settings import MAX_SETTINGS, check_declaration
from iceflow.runtime.actors import settings

T = TypeVar("T")


class Setting(Generic[T]):
    """A live setting, which `Flow.setting` declares and `iceflow set` changes.

    Read `value` inside a step's function, each time that it is needed.
    """

    __slots__ = ("_default", "_name")

    def __init__(self, name: str, default: T) -> None:
        self._name, self._default = name, default

    @property
    def name(self) -> str:
        """The name by which `iceflow set` changes it."""
        return self._name

    @property
    def default(self) -> T:
        """Its value until it has been set."""
        return self._default

    @property
    def value(self) -> T:
        """Its current value on this node. Outside a running flow, that is the default."""
        try:
            value = settings.in_force[self._name]
        except KeyError:
            if building.get():
                raise GraphError(
                    f"the value of setting {self._name!r} is read while the flow is built, so `iceflow set` could "
                    f"never change what is done with it; read `.value` inside a step's function, or use `.default`"
                ) from None
            value = self._default
        return value[:] if type(value) is list else value  # type: ignore[return-value]  # a step may change its copy

    def __bool__(self) -> NoReturn:
        raise TypeError(f"setting {self._name!r} is neither true nor false; test its `.value`")

    def __repr__(self) -> str:
        """It leaves out the default, which may be a secret, and is no part of a flow's fingerprint."""
        return f"Setting({self._name!r})"


def declare(defaults: dict[str, Any], name: str, default: T) -> Setting[T]:
    """Add a setting to the `defaults` of a flow."""
    check_declaration(name, default)
    if name not in defaults and len(defaults) == MAX_SETTINGS:
        raise GraphError(f"a flow has at most {MAX_SETTINGS} settings; use a table and `lookup` for more values")
    if repr(defaults.setdefault(name, default)) != repr(default):
        raise GraphError(f"setting {name!r} is declared twice, with different defaults; declare it once, and share it")
    return Setting(name, default)
