"""Worker programs: plain Python that every worker runs, in which `cache`, `collect` and `sink` block."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, NoReturn, Unpack, overload

from iceflow.api.flow import Flow
from iceflow.api.runner import run_program
from iceflow.api.side_inputs import Cached, once
from iceflow.api.tset import TSet
from iceflow.api.wired import Wired
from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import all_detached
from iceflow.codec.digests import SCALARS, digest_of
from iceflow.codec.records import decode_records, encode_records
from iceflow.compile.overwriting import refuse_overwriting
from iceflow.compile.wiring import Port, Wiring
from iceflow.model.errors import GraphError
from iceflow.model.graph import ActorSpec, Edge, Graph, Link
from iceflow.model.options import StepOptions, parse_instances
from iceflow.model.secrets.facts import without_secrets
from iceflow.model.secrets.patterns import is_secret
from iceflow.model.tags import Tag, Value
from iceflow.operators.basic import Forward
from iceflow.operators.calls import fact, is_async
from iceflow.operators.connectors.spooling import Batches, Replay
from iceflow.programs.worker import Action, ProgramWorker
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Program, Transform
from iceflow.runtime.flow_control.stream_limit import why_too_wide


class WorkerFlow(Flow):
    """The `flow` of one worker. Steps are lazy; each action runs those that it needs, as a bounded flow of its own.

    Instance n of a step runs on worker (n - 1) modulo `workers`. What no TSet refers to any more is freed.
    """

    def __init__(
        self, name: str, dimensions: Mapping[str, Value], host: ProgramWorker, perform: Callable[[Action], None]
    ) -> None:
        super().__init__(name, dimensions)
        self.worker: int = host.context.instance - 1
        self.workers: int = host.context.instances
        self._wiring = Wiring(reuse_names=True)
        self._host = host
        self._perform = perform
        self._actions = 0
        self._tsets: weakref.WeakSet[Wired] = weakref.WeakSet()
        self._replays: dict[str, int] = {}  # the action whose result each of these actors sends

    def actor(self, actor: Actor, **options: Unpack[StepOptions]) -> str:
        if isinstance(actor, Actor) and not actor.outputs:
            raise GraphError(
                f"no action would ever run {type(actor).__name__}, which has no outputs; in a worker program, make "
                f"it an ice.io.Sink, or give it an output and collect that"
            )
        return super().actor(actor, **options)

    def compile(self, params: Mapping[str, object] | None = None) -> NoReturn:
        raise GraphError("a worker program is already running; its steps run when it calls cache, collect or sink")

    def run(self, workers: int = 1, state: object = None, timeout: float | None = None) -> NoReturn:
        self.compile()

    def _note(self, tset: Wired) -> None:
        self._tsets.add(tset)

    def _sunk(self, name: str) -> None:
        self._act("sink", [name], together=True)

    def _cache(self, tset: TSet[Any], cached: Cached) -> TSet[Any]:
        copies = tset._copies and tset._link in (None, "direct")
        number = self._keep(
            tset if len(tset._ports) == 1 and tset._link is None else _forwarded(tset), "cached", "cache"
        )
        replay = Replay(functools.partial(self._kept, "cached", number), self._wiring.upstream(tset._ports).actors)
        name = self._wiring.add(replay, "cache", {"instances": tset.instances})
        self._replays[name] = number
        return TSet(self, (Port(name, "out"),), copies=copies, cached=cached)

    def _collect(self, tset: TSet[Any], workers: int, state: object, timeout: float | None) -> list[Any]:
        if (workers, state, timeout) != (1, None, None):
            raise GraphError("in a worker program collect takes no arguments; give them when the program is run")
        number = self._keep(_forwarded(tset.broadcast(), self.workers), "collected", "collect")
        batches = self._kept("collected", number, self.worker + 1)
        return [
            record for _, records in batches for record in decode_records(encode_records(records))
        ]  # the caller's own

    def _value_of(self, tset: TSet[Any]) -> Callable[[], Any] | None:
        cached = tset._cached
        if cached is None:
            return None
        whole = (
            tset
            if self.workers == 1 == tset.instances or (tset._copies and tset.instances >= self.workers)
            else cached.whole
        )
        if whole is None:
            whole = cached.whole = self._cache(_forwarded(once(tset).broadcast(), self.workers), Cached(list))

        def value() -> Any:  # it refers to `whole`, whose records therefore stay
            batches = self._kept("cached", self._replays[whole._ports[0].actor], self.worker + 1)
            return cached.as_(all_detached([record for _, records in batches for record in records]))

        return value

    def _keep(self, tset: TSet[Any], table: str, kind: str) -> int:
        """Run `tset`'s steps, and commit what each of its instances here sends. Returns the action's number."""
        host, number = self._host, self._actions + 1

        def keep(batch: RecordBatch) -> RecordBatch:
            host.keep(table, (batch.tag.epoch, batch.tag.dimensions, batch.rows))
            return batch.with_rows([])

        self._act(
            kind,
            [],
            tset._fused(lambda source, to: Transform(kind, source, to, keep, None, role="select"), kind)._ports,
        )
        return number

    def _kept(self, table: str, number: int, instance: int) -> Batches:
        kept = self._host.kept(table, number, instance)
        return [(Tag(epoch, (), dimensions), records) for epoch, dimensions, records in kept]

    def _act(self, kind: str, actors: list[str], ports: tuple[Port, ...] = (), *, together: bool = False) -> None:
        if self._wiring.open_loops:
            raise GraphError(
                f"{kind} runs at once in a worker program, so it cannot be called in the body of an iterate"
            )
        needed = self._wiring.copy()
        needed.keep(actors, ports)
        program = needed.program(self.name, self.dimensions, {})
        refuse_overwriting(program.actors)
        self._own_actors = [name for name in self._own_actors if name not in needed.specs]
        self._wiring.keep([*self._own_actors, *actors], [*ports, *(p for t in self._tsets for p in t._outputs)])
        self._replays = {name: number for name, number in self._replays.items() if name in self._wiring.specs}
        self._loops.clear()
        self._actions += 1
        with self._draining(program, None):
            self._perform(Action(kind, program, together, set(self._replays.values())))


def _forwarded(tset: TSet[Any], instances: int | None = None) -> TSet[Any]:
    name = tset._add(Forward(), "forward", {"instances": instances or tset.instances})
    tset._feed(tset._flow, Port(name, "in"))
    return tset._out_of(name)


def _digestible(name: str, value: Any) -> Any:
    """`value` without its secrets, which could be guessed from a digest."""
    has_attributes = " at 0x" in repr(value) and hasattr(value, "__dict__")
    content = vars(value) if has_attributes else value
    hidden = without_secrets(name, written := repr(content))
    if hidden == written:
        return value
    if isinstance(content, dict) and not is_secret(name, written):
        return {key: _digestible(str(key), item) for key, item in content.items()}
    if isinstance(content, list | tuple):
        return [_digestible(name, item) for item in content]
    return without_secrets(name, repr(fact(content)))


class WorkerProgram:
    """A function that `@ice.program` has marked."""

    def __init__(self, main: Callable[..., object], name: str | None, dimensions: Mapping[str, Value] | None) -> None:
        if not callable(main) or is_async(main):
            raise GraphError("@ice.program marks a plain `def main(flow, ...)`; its steps may be `async def`")
        self.main = main
        described = Flow(name or getattr(main, "__name__", "program"), dimensions)
        self.name, self._dimensions = described.name, described.dimensions

    def compile(self, workers: int, params: Mapping[str, Any] | None = None, name: str | None = None) -> Program:
        """The graph that is deployed: one actor, `worker`, whose instances all reach each other."""
        main, name, dimensions, params = self.main, name or self.name, self._dimensions, params or {}
        try:
            call = inspect.signature(main).bind(None, **params)
        except TypeError as error:
            raise GraphError(f"the program {name!r} cannot be called as main(flow, ...) with these: {error}") from None
        call.apply_defaults()

        def run(host: ProgramWorker, perform: Callable[[Action], None]) -> None:
            main(WorkerFlow(name, dimensions, host, perform), **params)

        worker = ProgramWorker(run, getattr(main, "__name__", name))
        count = parse_instances("worker", workers)[0]
        spec = ActorSpec(
            "worker", worker.describe(), worker.inputs, worker.outputs, (), count, count, fixed="it is a worker program"
        )
        links: dict[str, Link] = {"one": "keyed_partition", "all": "broadcast"} if count > 1 else {}
        edges = tuple(Edge("worker", port, "worker", "in", link, True, peers=True) for port, link in links.items())
        arguments = list(call.arguments.items())[1:]
        facts = {key: without_secrets(key, repr(fact(value))) for key, value in arguments}
        # The `repr` of an array, a table or a plain object leaves out most of what it holds.
        digests = {
            key: f"a value with the digest {digest_of(_digestible(key, value)).hex()[:16]}"
            for key, value in arguments
            if type(value) not in SCALARS
        }
        graph = Graph(name, {"worker": replace(spec, stored_options=digests)}, edges, params=facts)
        if too_wide := why_too_wide(graph):
            raise GraphError(too_wide[1])
        return Program(graph, {"worker": worker})

    def run(
        self, workers: int = 1, state: str | PathLike[str] | None = None, timeout: float | None = None, **params: Any
    ) -> dict[str, Any]:
        """Run `main(flow, **params)` on each of `workers` processes, and return the report. Raises `FlowError`."""
        return run_program(self.compile(workers, params), workers, state, timeout)


@overload
def program(main: Callable[..., object], /) -> WorkerProgram: ...
@overload
def program(
    *, name: str | None = None, dimensions: Mapping[str, Value] | None = None
) -> Callable[[Callable[..., object]], WorkerProgram]: ...
def program(
    main: Callable[..., object] | None = None,
    /,
    *,
    name: str | None = None,
    dimensions: Mapping[str, Value] | None = None,
) -> Any:
    """Mark `main(flow, **params)` as a worker program. `name` is its NDN prefix; the default is the function's name."""
    mark = functools.partial(WorkerProgram, name=name, dimensions=dimensions)
    return mark if main is None else mark(main)
