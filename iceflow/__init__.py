"""IceFlow: dataflow on Named Data Networking.

Build a `Flow` from sources, steps and sinks, and run it on one machine or on many. docs/api.md lists what is public.

Each name here is imported on first use, so that the command line starts quickly. This module also puts the layers
together: it gives the API the function that runs a flow on this machine.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from iceflow.api.runner import set_runner

if TYPE_CHECKING:
    from iceflow import io, testing
    from iceflow.api.collections import Collection, CollectionLoop
    from iceflow.api.flow import Flow, Loop, TSet, Windowed
    from iceflow.codec.types.record_classes import record, register
    from iceflow.model.errors import (
        ConfigError,
        FlowError,
        GraphError,
        IceFlowError,
        InputError,
        RecordError,
        StoreError,
    )
    from iceflow.model.tags import Tag
    from iceflow.operators.windows.shapes import Fixed, Sessions, Sliding
    from iceflow.programs.program import WorkerFlow, WorkerProgram, program
    from iceflow.runtime.actors.actor import Actor, Context
    from iceflow.state.actor_state import State

__all__ = [
    "Actor",
    "Collection",
    "CollectionLoop",
    "ConfigError",
    "Context",
    "Fixed",
    "Flow",
    "FlowError",
    "GraphError",
    "IceFlowError",
    "InputError",
    "Loop",
    "RecordError",
    "Sessions",
    "Sliding",
    "State",
    "StoreError",
    "TSet",
    "Tag",
    "Windowed",
    "WorkerFlow",
    "WorkerProgram",
    "io",
    "program",
    "record",
    "register",
    "testing",
]

_NAMES_BY_MODULE = {
    "api.collections": ["Collection", "CollectionLoop"],
    "api.flow": ["Flow", "Loop", "TSet", "Windowed"],
    "codec.types.record_classes": ["record", "register"],
    "model.errors": [name for name in __all__ if name.endswith("Error")],
    "model.tags": ["Tag"],
    "operators.windows.shapes": ["Fixed", "Sessions", "Sliding"],
    "programs.program": ["WorkerFlow", "WorkerProgram", "program"],
    "runtime.actors.actor": ["Actor", "Context"],
    "state.actor_state": ["State"],
}


def _run_locally(program: Any, **arguments: Any) -> dict[str, Any]:
    from iceflow.local.run import run_locally

    return run_locally(program, **arguments)


set_runner(_run_locally)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("io", "testing"):
            return import_module(f"iceflow.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"iceflow.{module}"), name)
        raise AttributeError(f"module 'iceflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
