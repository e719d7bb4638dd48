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
    from iceflow.api.flow import Flow
    from iceflow.api.loops import Loop
    from iceflow.api.tset import TSet
    from iceflow.api.windows import Windowed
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

_HOMES = {
    "Actor": "runtime.actors.actor",
    "Collection": "api.collections",
    "CollectionLoop": "api.collections",
    "Context": "runtime.actors.actor",
    "Fixed": "operators.windows.shapes",
    "Flow": "api.flow",
    "Loop": "api.loops",
    "Sessions": "operators.windows.shapes",
    "Sliding": "operators.windows.shapes",
    "State": "state.actor_state",
    "TSet": "api.tset",
    "Tag": "model.tags",
    "Windowed": "api.windows",
    "WorkerFlow": "programs.program",
    "WorkerProgram": "programs.program",
    "program": "programs.program",
    "record": "codec.types.record_classes",
    "register": "codec.types.record_classes",
} | {name: "model.errors" for name in __all__ if name.endswith("Error")}


def _run_locally(program: Any, **arguments: Any) -> dict[str, Any]:
    from iceflow.local.run import run_locally

    return run_locally(program, **arguments)


set_runner(_run_locally)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("io", "testing"):
            return import_module(f"iceflow.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'iceflow' has no attribute {name!r}")
        return getattr(import_module(f"iceflow.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
