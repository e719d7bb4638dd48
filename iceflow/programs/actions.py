"""Turns the calls of `cache`, `collect` and `sink` in a worker program into actions for its worker to run."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import all_detached
from iceflow.compile.points import Cached, FlowPoint, GraphBuilder
from iceflow.compile.steps.stateless import one_copy
from iceflow.compile.wiring import Port, Wiring
from iceflow.migration import collectives_of_format_1
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.model.tags import Value
from iceflow.operators.basic import Forward
from iceflow.operators.connectors.spooling import Replay
from iceflow.programs import collectives
from iceflow.programs.worker import CACHED, COLLECTED, Action, Perform, ProgramWorker
from iceflow.runtime.actors.program import Program


class ActionBuilder(GraphBuilder):
    """The builder of one worker's flow. Each action compiles the steps that it needs, and waits until they have run.

    A program may loop for a long time. So each action also removes from the graph whatever no living point depends on,
    and tells the worker which cached results can still be read.
    """

    def __init__(self, name: str, dimensions: Mapping[str, Value], host: ProgramWorker, perform: Perform) -> None:
        super().__init__(name, dimensions, Wiring(nested=True))
        self._host, self._perform = host, perform
        self._worker, self._workers = host.context.instance, host.context.instances
        self._actions = 0  # how many the program has called
        self._points: list[weakref.ref[FlowPoint]] = []  # each action forgets those that have died
        self._replays: dict[str, int] = {}  # for each `Replay` actor, the number of the action whose result it sends
        self._all_reduce: Callable[..., FlowPoint] = partial(collectives.all_reduce, sender=host.running)
        self._all_gather: Callable[..., FlowPoint] = partial(collectives.all_gather, sender=host.running)
        if host.began_in_format == 1:
            self._all_reduce, self._all_gather = collectives_of_format_1()

    def on_point(self, point: FlowPoint) -> None:
        self._points.append(weakref.ref(point))

    def on_sink(self, name: str) -> None:
        self._act("sink", [name], together=True)

    def all_reduce(self, point: FlowPoint, fn: Callable[[Any, Any], Any], options: StepOptions) -> FlowPoint:
        return self._all_reduce(point, fn, options)

    def all_gather(self, point: FlowPoint, options: StepOptions) -> FlowPoint:
        return self._all_gather(point, options)

    def cache(self, point: FlowPoint, cached: Cached) -> FlowPoint:
        """Store the records on the workers that make them, and return the output of an actor that replays them."""
        replicated = point.replicated and point.link in (None, "direct")
        is_one_output = len(point.ports) == 1 and point.link is None
        program = self._store(point if is_one_output else _forwarded(point, point.instances), CACHED, "cache")
        stored = partial(self._host.stored, CACHED, self._actions)
        replay = Replay(lambda n: [batch.slice(0, len(batch)) for batch in stored(n)], program.actors)
        name = self.wiring.add(replay, "cache", {"instances": point.instances})
        self._replays[name] = self._actions
        return FlowPoint(self, (Port(name, "out"),), replicated=replicated, cached=cached)

    def collect(self, point: FlowPoint, workers: int, state: object, timeout: float | None) -> list[RecordBatch]:
        if (workers, state, timeout) != (1, None, None):
            raise GraphError("in a worker program collect takes no arguments; give them when the program is run")
        self._store(_forwarded(point.linked("broadcast"), self._workers), COLLECTED, "collect")
        batches = self._host.stored(COLLECTED, self._actions, self._worker)
        # The caller gets copies, so that it cannot change the stored state.
        return [RecordBatch.decode(batch.encode(), batch.tag) for batch in batches]

    def local_value(self, point: FlowPoint) -> Callable[[], Any] | None:
        """A cached side input is copied to every worker once, and from then on read from that worker's own state."""
        if (cached := point.cached) is None:
            return None
        is_everywhere = self._workers == 1 == point.instances or (point.replicated and point.instances >= self._workers)
        whole = point if is_everywhere else cached.on_every_worker
        if whole is None:
            copies = _forwarded(one_copy(point).linked("broadcast"), self._workers)
            whole = cached.on_every_worker = self.cache(copies, Cached(list))

        def value() -> Any:  # this closure keeps `whole` alive, and so its records stored
            batches = self._host.stored(CACHED, self._replays[whole.ports[0].actor], self._worker)
            return cached.as_(all_detached([record for batch in batches for record in batch.rows]))

        return value

    def _store(self, point: FlowPoint, table: str, kind: str) -> Program:
        """Run an action that puts the records of `point` into the workers' state, and return the flow that it ran."""
        host = self._host

        def store(batch: RecordBatch) -> RecordBatch:
            host.store(table, batch)
            return batch.with_rows([])

        stored = point.transform(kind, kind, store, batch=None, role="select", takes_columns=True)
        return self._act(kind, [], stored.ports)

    def _act(self, kind: str, actors: list[str], ports: tuple[Port, ...] = (), *, together: bool = False) -> Program:
        """Run the steps that `actors` and `ports` depend on, and return their flow when they have finished."""
        if self.open_loops:
            raise GraphError(
                f"{kind} runs at once in a worker program, so it cannot be called in the body of an iterate"
            )
        needed = self.wiring.upstream(ports, actors)
        program = needed.program(self.name, self.dimensions, {})
        self.kept_actors = [name for name in self.kept_actors if name not in needed.specs]
        living = [point for reference in self._points if (point := reference()) is not None]
        self._points = list(map(weakref.ref, living))
        in_use = [port for point in living for port in point.outputs]
        self.wiring.keep([*self.kept_actors, *actors], [*ports, *in_use])
        self._replays = {name: number for name, number in self._replays.items() if name in self.wiring.specs}
        self.loop_heads.clear()
        self.loops_used_as_input.clear()
        self._actions += 1
        with self.descriptors.watch(program.actors, None):
            self._perform(Action(kind, program, together, set(self._replays.values())))
        return program


def _forwarded(point: FlowPoint, instances: int) -> FlowPoint:
    return point.through(Forward(), "forward", {"instances": instances})
