"""How `Flow.run` reaches the code that runs a program, and when a run is refused.

That code is in `iceflow.local`, a higher layer, so `iceflow/__init__.py` hands it in with `set_runner`.
Every `import iceflow` loads this module, which must therefore import almost nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from iceflow.runtime.actors.program import Program

StatePath: TypeAlias = str | PathLike[str] | None

_runner: Callable[..., dict[str, Any]]
building = ContextVar("building", default=False)  # true while a target's `build` function is being called
_importing: ContextVar[str | None] = ContextVar("importing", default=None)  # the script that is being imported


def set_runner(runner: Callable[..., dict[str, Any]]) -> None:
    global _runner
    _runner = runner


def run_program(
    program: "Program", workers: int, state: StatePath, timeout: float | None, **options: object
) -> dict[str, Any]:
    """Run `program` and return the report, unless the caller is a target that a command is loading.

    `options` are the further arguments of `Flow.run`.
    """
    from iceflow.model.errors import ConfigError

    if (script := _importing.get()) is not None:
        raise ConfigError(
            f"this file runs its flow when it is imported; start it with `python {script}`, or return the flow from "
            f"`def build()` and put the call under `if __name__ == '__main__':`"
        )
    if building.get():
        raise ConfigError("`build` runs a flow; it should only return one, which the command then runs")
    return _runner(program, workers=workers, state=state, timeout=timeout, **options)


def only_building() -> AbstractContextManager[None]:
    """Refuse runs while a target's `build` function is called. Every node calls it, so each would start a run."""
    return _setting(building, True)


def only_importing(script: str) -> AbstractContextManager[None]:
    """Refuse runs while a target's code is imported. The refusal suggests running `python <script>` instead."""
    return _setting(_importing, script)


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
