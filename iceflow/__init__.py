"""IceFlow: dataflow on Named Data Networking.

docs/api.md says what is public. Everything here is loaded on first use, so that the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from iceflow import io, testing
    from iceflow.api.collections import Collection, CollectionLoop
    from iceflow.api.flow import Flow
    from iceflow.api.loops import Loop
    from iceflow.api.programs import WorkerFlow, WorkerProgram, program
    from iceflow.api.tset import TSet
    from iceflow.api.window_shapes import Fixed, Sessions, Sliding
    from iceflow.api.windows import Windowed
    from iceflow.engine.actor import Actor, Context
    from iceflow.engine.state import State
    from iceflow.model.errors import (
        ConfigError,
        FlowError,
        GraphError,
        IceFlowError,
        InputError,
        RecordError,
        StoreError,
    )
    from iceflow.model.records import record, register
    from iceflow.model.tags import Tag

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
    "Actor": "engine.actor",
    "Collection": "api.collections",
    "CollectionLoop": "api.collections",
    "Context": "engine.actor",
    "Fixed": "api.window_shapes",
    "Flow": "api.flow",
    "Loop": "api.loops",
    "Sessions": "api.window_shapes",
    "Sliding": "api.window_shapes",
    "State": "engine.state",
    "TSet": "api.tset",
    "Tag": "model.tags",
    "Windowed": "api.windows",
    "WorkerFlow": "api.programs",
    "WorkerProgram": "api.programs",
    "program": "api.programs",
    "record": "model.records",
    "register": "model.records",
} | {name: "model.errors" for name in __all__ if name.endswith("Error")}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("io", "testing"):
            return import_module(f"iceflow.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'iceflow' has no attribute {name!r}")
        return getattr(import_module(f"iceflow.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
