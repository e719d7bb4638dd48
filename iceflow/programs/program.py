"""`@ice.program`, the `WorkerProgram` that it returns, and the `WorkerFlow` that the marked function is given."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, NoReturn, Unpack, overload

from msgspec.structs import replace

from iceflow.api.flow import Flow
from iceflow.api.runner import run_program
from iceflow.codec.digests import SCALARS, digest_of
from iceflow.model.errors import GraphError
from iceflow.model.graph import ActorSpec, Edge, Graph, Link
from iceflow.model.options import StepOptions, parse_instances, parse_replicas, parse_requires
from iceflow.model.secrets.patterns import is_secret
from iceflow.model.secrets.redaction import without_secrets
from iceflow.model.tags import Value
from iceflow.operators.calls import fact, is_async
from iceflow.programs.actions import ActionBuilder
from iceflow.programs.worker import Perform, ProgramWorker
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Program
from iceflow.runtime.flow_control.stream_limit import why_too_wide


class WorkerFlow(Flow):
    """The flow that one worker of an `@ice.program` builds its steps in.

    Steps are lazy. `cache`, `collect` and `sink` are actions: each runs the steps that it needs, and blocks until they
    have finished. All workers must call the same actions, on the same steps and in the same order.

    `worker` is this worker's number, from 0, and `workers` is how many there are. Instance n of a step runs on worker
    (n - 1) modulo `workers`. Cached records are freed when no TSet refers to them any more.
    """

    def __init__(self, name: str, dimensions: Mapping[str, Value], host: ProgramWorker, perform: Perform) -> None:
        self._builder = ActionBuilder(name, dimensions, host, perform)
        self.worker: int = host.context.instance - 1
        self.workers: int = host.context.instances

    def actor(self, actor: Actor, **options: Unpack[StepOptions]) -> str:
        """Add an actor, as in any flow. It runs only as part of an action, so it must have an output."""
        if isinstance(actor, Actor) and not actor.outputs:
            raise GraphError(
                f"no action would ever run {type(actor).__name__}, which has no outputs; in a worker program, make "
                f"it an ice.io.Sink, or give it an output and collect that"
            )
        return super().actor(actor, **options)

    def setting(self, name: str, default: object) -> NoReturn:
        """Raise `GraphError`: a worker program has no live settings."""
        raise GraphError(
            f"a worker program cannot have the live setting {name!r}, because `main` must take the same course on "
            f"every worker and after every restart; make it a parameter of `main`, or use an ice.Flow"
        )

    def compile(self, params: Mapping[str, object] | None = None) -> NoReturn:
        raise GraphError("a worker program is already running; its steps run when it calls cache, collect or sink")

    def run(
        self,
        workers: int = 1,
        state: object = None,
        timeout: float | None = None,
        trace: object = None,
        **options: object,
    ) -> NoReturn:
        """Raise `GraphError`: a worker program is already running, and its actions run its steps."""
        self.compile()


def _digestible(name: str, value: Any) -> Any:
    """Return a parameter's value with its secrets masked, since a short secret could be guessed from its digest."""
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
    """A function that `@ice.program` has marked. Call `run`, or give its file to `iceflow run` or `iceflow-node`."""

    def __init__(
        self,
        main: Callable[..., object],
        name: str | None,
        dimensions: Mapping[str, Value] | None,
        requires: Sequence[str] | None = None,
        replicas: int | None = None,
    ) -> None:
        if not callable(main) or is_async(main):
            raise GraphError("@ice.program marks a plain `def main(flow, ...)`; its steps may be `async def`")
        self.main = main
        described = Flow(name or getattr(main, "__name__", "program"), dimensions)
        self.name, self._dimensions = described.name, described.dimensions
        self._requires = parse_requires(self.name, requires)
        self._replicas = parse_replicas(self.name, replicas)

    def compile(self, workers: int, params: Mapping[str, Any] | None = None, name: str | None = None) -> Program:
        """Return the graph to deploy: one actor, `worker`, whose instances all reach each other. This is not public."""
        main, name, dimensions, params = self.main, name or self.name, self._dimensions, params or {}
        try:
            call = inspect.signature(main).bind(None, **params)
        except TypeError as error:
            raise GraphError(f"the program {name!r} cannot be called as main(flow, ...) with these: {error}") from None
        call.apply_defaults()

        def run(host: ProgramWorker, perform: Perform) -> None:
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
        # The `repr` of an array, a table or a plain object leaves out most of its contents, so a digest is stored too.
        digests = {
            key: f"a value with the digest {digest_of(_digestible(key, value)).hex()[:16]}"
            for key, value in arguments
            if type(value) not in SCALARS
        }
        graph = Graph(
            name,
            {"worker": replace(spec, stored_options=digests, requires=self._requires, replicas=self._replicas)},
            edges,
            params=facts,
        )
        if too_wide := why_too_wide(graph):
            raise GraphError(too_wide[1])
        return Program(graph, {"worker": worker})

    def run(
        self, workers: int = 1, state: str | PathLike[str] | None = None, timeout: float | None = None, **params: Any
    ) -> dict[str, Any]:
        """Run `main(flow, **params)` on each of `workers` processes of this machine, and return the run's report.

        `state` and `timeout` are as in `Flow.run`. Raises `FlowError` if the program fails.
        """
        return run_program(self.compile(workers, params), workers, state, timeout)


@overload
def program(main: Callable[..., object], /) -> WorkerProgram: ...
@overload
def program(
    *,
    name: str | None = None,
    dimensions: Mapping[str, Value] | None = None,
    requires: Sequence[str] | None = None,
    replicas: int | None = None,
) -> Callable[[Callable[..., object]], WorkerProgram]: ...
def program(
    main: Callable[..., object] | None = None,
    /,
    *,
    name: str | None = None,
    dimensions: Mapping[str, Value] | None = None,
    requires: Sequence[str] | None = None,
    replicas: int | None = None,
) -> Any:
    """Mark `main(flow, **params)` as a worker program: every worker runs it, as in MPI, and there is no driver.

    After a crash a worker runs `main` again from the start, and the actions that had finished return at once. So which
    actions `main` calls may depend only on its parameters and on what earlier actions returned.

    `name` is the program's NDN prefix, by default the function's name. `dimensions` is as in `Flow`. Daemons host its
    workers only if they have the labels that it `requires`. `replicas` is how many nodes hold each worker's state,
    which includes that of all its steps.
    """
    mark = functools.partial(WorkerProgram, name=name, dimensions=dimensions, requires=requires, replicas=replicas)
    return mark if main is None else mark(main)
