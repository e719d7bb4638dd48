"""`Flow`: a graph of steps and actors."""

import pkgutil
from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, TypeVar, Unpack

from iceflow.api.endpoints import Epochs, SourceActor
from iceflow.api.loops import Loop
from iceflow.api.overwriting import refuse_overwriting
from iceflow.api.tset import TSet
from iceflow.api.wiring import Port, Wiring
from iceflow.engine.actor import Actor
from iceflow.engine.connectors import Readable
from iceflow.engine.program import Program, Runner
from iceflow.model.errors import GraphError, RecordError
from iceflow.model.graph import Link
from iceflow.model.options import StepOptions
from iceflow.model.tags import Value, check_value, first_tag, tag_words

T = TypeVar("T")

_RUNNER = "iceflow.node.local:run_locally"  # a higher layer fills in `Runner`; it is loaded on first use


class Flow:
    """A dataflow. Building it runs nothing. `name` is its NDN prefix, unless another is given when it is run."""

    def __init__(self, name: str, dimensions: Mapping[str, Value] | None = None) -> None:
        if not isinstance(name, str) or not name.strip("/"):
            raise GraphError(f"a flow needs a name, such as 'word-count', not {name!r}")
        self.name = name
        self.dimensions = dict(dimensions or {})
        self._wiring = Wiring()
        self._loops: dict[tuple[int, ...], Loop] = {}
        try:
            for dimension, default in self.dimensions.items():
                if not isinstance(dimension, str) or not dimension.isidentifier() or dimension in ("epoch", "loops"):
                    raise GraphError(f"a tag dimension needs an identifier other than epoch and loops: {dimension!r}")
                check_value(dimension, default)
            tag_words(first_tag(self.dimensions))
        except RecordError as error:
            raise GraphError(str(error)) from None

    def source(
        self,
        src: Readable[T],
        epoch: Epochs = None,
        when_full: Literal["wait", "drop"] = "wait",
        **options: Unpack[StepOptions],
    ) -> TSet[T]:
        """The records of `src`. `epoch` is seconds, or a function from a record to a number that never falls."""
        if not hasattr(src, "as_source") or isinstance(src, type):
            raise GraphError(
                f"flow.source takes a source, such as ice.io.Lines(path) or ice.io.Items(records), "
                f"not {type(src).__name__}"
            )
        source = src.as_source()
        name = self._wiring.add(SourceActor(source, epoch, when_full), "source", options)
        spec = self._wiring.specs[name]
        if spec.max_instances > 1 and not source.splits:
            raise GraphError(f"source {name!r} cannot be split between instances; give them to the next step", name)
        if spec.max_instances > spec.instances:
            raise GraphError(f"source {name!r} is split once and for all; give `instances` as one number", name)
        return TSet(self, (Port(name, "out"),))

    def actor(self, actor: Actor, **options: Unpack[StepOptions]) -> str:
        """Add an actor, of which each instance gets a copy, to the loop body being built if any. Returns its name."""
        return self._wiring.add(actor, type(actor).__name__.lower(), options, loops=self._wiring.open_loops)

    def connect(self, source: str | TSet[Any], target: str, link: Link | None = None, feedback: bool = False) -> None:
        """Wire an output to an input. Each is `actor.port`, or the name of an actor that has only one."""
        tset = source if isinstance(source, TSet) else self.output(source)
        tset._feed(self, self._wiring.find(target, "input"), link, feedback=feedback)

    def output(self, port: str) -> TSet[Any]:
        """What an actor sends on an output, for further steps."""
        found = self._wiring.find(port, "output")
        return TSet(self, (found,), loops=self._wiring.specs[found.actor].loops)

    def compile(self, params: Mapping[str, object] | None = None) -> Program:
        """Check the whole graph. `params` are whatever it was built from; nodes must agree on them."""
        facts = {key: repr(value) for key, value in (params or {}).items()}
        program = self._wiring.program(self.name, self.dimensions, facts)
        refuse_overwriting(program.actors)
        return program

    def run(
        self, workers: int = 1, state: str | PathLike[str] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run on `workers` processes until the flow is done, and return the report. Raises `FlowError`."""
        runner: Runner = pkgutil.resolve_name(_RUNNER)
        return runner(self.compile(), workers=workers, state=state, timeout=timeout)
