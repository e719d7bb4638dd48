"""How an ordinary flow is compiled and run, and what it remembers from one run to the next.

A script may call `run` and `collect` many times on one flow. Each call runs a copy of the graph that has only the steps
it needs. `collect` and `cache` get records out of the worker processes by adding a sink that spools them to files.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from iceflow.api.runner import StatePath, building, run_program
from iceflow.codec.batch import RecordBatch
from iceflow.codec.types.record_classes import forget_classes
from iceflow.compile.passes.cycles import reachable, successors
from iceflow.compile.passes.epochs import passes_epochs
from iceflow.compile.passes.lateness import Upstream
from iceflow.compile.points import Cached, FlowPoint, GraphBuilder
from iceflow.compile.steps import collectives
from iceflow.compile.wiring import Port, Wiring
from iceflow.model.errors import FlowError, GraphError
from iceflow.model.options import StepOptions
from iceflow.model.secrets.redaction import without_secrets
from iceflow.model.tags import Value
from iceflow.operators.basic import Forward
from iceflow.operators.calls import is_async
from iceflow.operators.connectors.reordering import Reorder
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.operators.connectors.spooling import Replay, ResultSpool, SpoolReplay, spooled
from iceflow.runtime.actors.connectors import SinkInput
from iceflow.runtime.actors.program import Program, ReducedCache


class DeferredBuilder(GraphBuilder):
    """The builder of an ordinary flow, in which nothing runs until `run` or `collect` is called."""

    def __init__(self, name: str, dimensions: Mapping[str, Value] | None) -> None:
        super().__init__(name, dimensions, Wiring())
        self.settings: dict[str, Any] = {}  # the default of each live setting
        self._empty_caches: list[str] = []  # the caches that no run has filled yet
        self._before_caches: set[str] = set()  # the actors before a filled cache, which run only if still needed
        self._written: dict[str, Path | None] = {}  # each sink that a run has completed, and that run's state directory
        self._reduced_caches: tuple[ReducedCache, ...] = ()

    def needed(self) -> Wiring:
        """Return a copy of the graph without the unnamed steps that lead to no sink and to no user's actor.

        A flow that has neither is left whole.
        """
        wiring = self.wiring.copy()
        ends = [*self.kept_actors, *(name for name, spec in wiring.specs.items() if not spec.observable)]
        if not self._before_caches.issuperset(ends):
            readable = [name for name, spec in wiring.specs.items() if spec.retain or spec.index]
            wanted = [*ends, *wiring.named.values(), *readable]
            inspected = [port for port in self.kept_ports if port.actor not in self._before_caches]
            wiring.keep([name for name in wanted if name not in self._before_caches], inspected)
        return wiring

    def compile(self, wiring: Wiring, params: Mapping[str, object] | None = None) -> Program:
        forget_classes()  # a notebook may have defined a record class again since the last run
        facts = {key: without_secrets(key, repr(value)) for key, value in (params or {}).items()}
        program = _with_sink_inputs(wiring.program(self.name, self.dimensions, facts))
        return replace(program, reduced_caches=self._reduced_caches, settings=dict(self.settings))

    def run(
        self, wiring: Wiring, workers: int, state: StatePath, timeout: float | None, **options: object
    ) -> dict[str, Any]:
        """Run `wiring`, a copy of the flow's graph, and fill the caches in it for later runs.

        A run with `state` fills none, because it must have the same graph when it resumes. Nor is a cache after
        `with_time` or before a `Reorder` filled, because a spool keeps neither event times nor places.
        """
        reorders = [name for name, actor in self.wiring.actors.items() if isinstance(actor, Reorder)]
        unfilled = self.wiring.upstream([], reorders).specs
        spools = {
            name: Path(tempfile.mkdtemp(prefix="iceflow-"))
            for name in self._empty_caches
            if name in wiring.specs
            and name not in unfilled
            and state is None
            and not wiring.upstream([Port(name, "out")]).has_stamps
        }
        for name, directory in spools.items():
            weakref.finalize(self, _remove, directory, os.getpid())
            _add_spool(wiring, f"keep-{name}", (Port(name, "out"),), directory, wiring.specs[name].instances)
        program = self.compile(wiring)
        with self.descriptors.watch(program.actors, _resolved(state)):
            report = run_program(program, workers, state, timeout, **options)
        for name, actor in self.wiring.actors.items():
            if isinstance(actor, SinkActor) and name in wiring.specs:
                self._written.setdefault(name, _resolved(state))
        for name, directory in spools.items():
            self._empty_caches.remove(name)
            before = self.wiring.upstream([Port(name, "out")]).actors
            origins = self.wiring.origins([Port(name, "out")])
            self._before_caches |= before.keys() - {name}
            in_order = Upstream(self.wiring.specs, self.wiring.actors, self.wiring.edges_into).is_in_order(name)
            self.wiring.substitute(name, SpoolReplay(partial(spooled, directory), origins, in_order=in_order))
        return report

    def cache(self, point: FlowPoint, cached: Cached) -> FlowPoint:
        """Add an actor that only forwards. Once a run has spooled its output, a `Replay` takes its place."""
        ports = point.through(Forward(), "cache", {"instances": point.instances, "replicas": cached.replicas}).ports
        self._empty_caches.append(ports[0].actor)
        return FlowPoint(self, ports, replicated=point.replicated, cached=cached)

    def all_reduce(self, point: FlowPoint, fn: Callable[[Any, Any], Any], options: StepOptions) -> FlowPoint:
        ports, known = point.ports, len(self.wiring.specs)
        result = collectives.all_reduce(point, fn, options)
        if len(ports) == 1 and isinstance(self.wiring.actors[ports[0].actor], Replay):
            root, *_, copies = list(self.wiring.specs.values())[known:]
            self._reduced_caches += (ReducedCache(root.name, copies.name, copies.named, point.instances, is_async(fn)),)
        return result

    def all_gather(self, point: FlowPoint, options: StepOptions) -> FlowPoint:
        return collectives.all_gather(point, options)

    def collect(self, point: FlowPoint, workers: int, state: StatePath, timeout: float | None) -> list[RecordBatch]:
        if building.get():
            raise GraphError(
                "collect would run the flow while `build` is making it; end it in a sink, or write an @ice.program"
            )
        with tempfile.TemporaryDirectory(prefix="iceflow-") as scratch:
            directory = Path(scratch if state is None else state, "collected").absolute()
            wiring = self.wiring.copy()
            _add_spool(wiring, "collect", point.ports, directory, 1)
            # A completed sink is left out, unless it is part of the stored run that this one resumes.
            done = {name for name, used in self._written.items() if used is None or used != _resolved(state)}
            wiring.keep([name for name, spec in wiring.specs.items() if not spec.observable and name not in done])
            if not self.run(wiring, workers, state, timeout)["done"]:
                raise FlowError("the run was stopped before it had all the records; the same call resumes it")
            return list(spooled(directory, 1))


def _with_sink_inputs(program: Program) -> Program:
    """Return the program with each sink told whether an endless source or a pipe is upstream of it."""
    actors = dict(program.actors)
    before = successors((e.target, e.source) for e in program.graph.edges if passes_epochs(actors, e))
    for name, actor in program.actors.items():
        if isinstance(actor, SinkActor):
            upstream = map(actors.get, reachable(before, name))
            sources = [other.source for other in upstream if isinstance(other, SourceActor)]
            endless, piped = any(source.endless for source in sources), any(source.is_pipe() for source in sources)
            actors[name] = SinkActor(actor.sink, SinkInput(endless=endless, piped=piped, schema=actor.input.schema))
    return replace(program, actors=actors)


def _resolved(state: StatePath) -> Path | None:
    return None if state is None else Path(state).resolve()


def _add_spool(wiring: Wiring, kind: str, ports: tuple[Port, ...], directory: Path, instances: int) -> None:
    name = wiring.add(SinkActor(ResultSpool(directory)), kind, {"instances": instances}, follows=ports[0].actor)
    for port in ports:
        wiring.connect(port, Port(name, "in"), None)


def _remove(directory: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker also runs this finalizer when it exits
        shutil.rmtree(directory, ignore_errors=True)
