"""IceFlow: dataflow on Named Data Networking.

Build a `Flow` from sources, steps and sinks, and run it on one machine or on many. docs/api.md lists what is public.

Each name here is imported on first use, so that the command line starts quickly. This module also puts the layers
together: it gives the API the function that runs a flow on this machine.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from iceflow.api.runner import set_runner

if TYPE_CHECKING:  # `X as X` tells type checkers that the name is public
    from iceflow import agg as agg
    from iceflow import io as io
    from iceflow import testing as testing
    from iceflow.api.collections import Collection as Collection
    from iceflow.api.collections import CollectionLoop as CollectionLoop
    from iceflow.api.flow import Flow as Flow
    from iceflow.api.flow import Grouped as Grouped
    from iceflow.api.flow import Loop as Loop
    from iceflow.api.flow import TSet as TSet
    from iceflow.api.flow import Windowed as Windowed
    from iceflow.api.settings import Setting as Setting
    from iceflow.codec.batch import RecordBatch as RecordBatch
    from iceflow.codec.types.record_classes import record as record
    from iceflow.codec.types.record_classes import register as register
    from iceflow.model.errors import ConfigError as ConfigError
    from iceflow.model.errors import FlowError as FlowError
    from iceflow.model.errors import GraphError as GraphError
    from iceflow.model.errors import IceFlowError as IceFlowError
    from iceflow.model.errors import InputError as InputError
    from iceflow.model.errors import RecordError as RecordError
    from iceflow.model.errors import StoreError as StoreError
    from iceflow.model.tags import Tag as Tag
    from iceflow.operators.per_key.process import KeyContext as KeyContext
    from iceflow.operators.per_key.states import DROP as DROP
    from iceflow.operators.windows.shapes import Count as Count
    from iceflow.operators.windows.shapes import Fixed as Fixed
    from iceflow.operators.windows.shapes import Sessions as Sessions
    from iceflow.operators.windows.shapes import Sliding as Sliding
    from iceflow.programs.program import WorkerFlow as WorkerFlow
    from iceflow.programs.program import WorkerProgram as WorkerProgram
    from iceflow.programs.program import program as program
    from iceflow.runtime.actors.actor import Actor as Actor
    from iceflow.runtime.actors.actor import BatchActor as BatchActor
    from iceflow.runtime.actors.actor import Context as Context
    from iceflow.runtime.timers.service import Timers as Timers
    from iceflow.state.actor_state import State as State

_SUBPACKAGES = ["agg", "io", "testing"]
_ERRORS = ["ConfigError", "FlowError", "GraphError", "IceFlowError", "InputError", "RecordError", "StoreError"]
_NAMES_BY_MODULE = {
    "api.collections": ["Collection", "CollectionLoop"],
    "api.flow": ["Flow", "Grouped", "Loop", "TSet", "Windowed"],
    "api.settings": ["Setting"],
    "codec.batch": ["RecordBatch"],
    "codec.types.record_classes": ["record", "register"],
    "model.errors": _ERRORS,
    "model.tags": ["Tag"],
    "operators.per_key.process": ["KeyContext"],
    "operators.per_key.states": ["DROP"],
    "operators.windows.shapes": ["Count", "Fixed", "Sessions", "Sliding"],
    "programs.program": ["WorkerFlow", "WorkerProgram", "program"],
    "runtime.actors.actor": ["Actor", "BatchActor", "Context"],
    "runtime.timers.service": ["Timers"],
    "state.actor_state": ["State"],
}


def _run_locally(program: Any, **arguments: Any) -> dict[str, Any]:
    from iceflow.local.run import run_locally
    from iceflow.migration import program_to_resume

    return run_locally(program_to_resume(arguments["state"], program), **arguments)


set_runner(_run_locally)

if not TYPE_CHECKING:
    __all__ = sorted(_SUBPACKAGES + [name for names in _NAMES_BY_MODULE.values() for name in names])

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return import_module(f"iceflow.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"iceflow.{module}"), name)
        raise AttributeError(f"module 'iceflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
