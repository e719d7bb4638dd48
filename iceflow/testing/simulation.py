"""`Simulation`: a flow on one production node, with stores in memory, on virtual time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, Self

from iceflow.api.flow import Flow
from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.membership.membership import Settings
from iceflow.compile.passes.cycles import reachable, successors
from iceflow.compile.passes.epochs import passes_epochs
from iceflow.model.errors import ConfigError, FlowError
from iceflow.model.graph import InstanceId
from iceflow.model.parameters.settings import text_of_value
from iceflow.runtime.actors.program import Program
from iceflow.store import MemoryStore
from iceflow.stream.protocol.names import app_prefix, draw_run
from iceflow.testing.clock import VirtualClock
from iceflow.testing.lists import ListSink, ListSource, check_seconds
from iceflow.testing.process import SimulatedProcess

_NODE = "simulation"


class Simulation:
    """One run of a flow, in the caller's thread. Nothing happens except inside `advance` and `finish`.

    The same calls always give the same run. A `with` block closes the simulation when it is left.
    """

    def __init__(self, flow: Flow, clock: VirtualClock | None = None) -> None:
        if not isinstance(flow, Flow):
            raise ConfigError(f"Simulation takes an ice.Flow, not {type(flow).__name__}")
        self.clock = clock or VirtualClock()
        self._program = program = flow.compile()
        _refuse_shared_sinks(program)
        for actor in program.actors:
            program.check(actor)
        self._random = Random(0)
        self._stores: dict[InstanceId | None, MemoryStore] = defaultdict(MemoryStore)
        self._settings = Settings(app_prefix(flow.name), _NODE, Offer(tuple(program.graph.ids)), enrolled=True)
        identity = NodeIdentity.new(self._settings.app, _NODE, program.graph, self._random)
        identity.enter_run(draw_run(self.clock.wall(), self._random), _NODE)
        identity.commit(self._stores[None])
        self._process = self._start()
        self._report_at_restart: dict[str, Any] | None = None  # shown until the new process has read its stores

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def advance(self, seconds: float) -> None:
        """Let this much time pass. Raises `FlowError` if the flow fails."""
        end = self.clock.now() + check_seconds("the time to advance by", seconds)
        if self._run(seconds, lambda: False):
            self.clock.run(max(end - self.clock.now(), 0))

    def set(self, name: str, value: object) -> None:
        """Change a live setting at once, as `iceflow set` would. `value` has the setting's type, or is text for it."""
        if not self._is_running():
            raise ConfigError(f"the flow is done, so setting {name!r} would have no effect")
        defaults = self._program.settings
        text = text_of_value(name, value, defaults[name]) if name in defaults else ""
        self._process.node.live_settings.overrule({name: text}, self._stores[None])

    def restart(self, down: float = 0.0) -> None:
        """Kill the flow as `kill -9` would, and start it again `down` seconds later from what it had committed."""
        check_seconds("`down`", down)
        if self._is_running():
            self._report_at_restart = self.report()
            self._process.kill()
        self.clock.run(down)
        if not self._process.done:
            self._process = self._start()

    def finish(self, timeout: float = 3600.0, turns: int = 50_000) -> dict[str, Any]:
        """Run until the flow is done, and return the report.

        Raises `FlowError` if it fails, or needs more than `timeout` virtual seconds or this many `turns`.
        """
        process, start = self._process, self.clock.now()
        check_seconds("`timeout`", timeout)
        if self._is_running():
            for name, source in _connectors(self._program, "source", ListSource):
                if not source.ended and _is_read_to_its_end(self._program, name):
                    raise FlowError(f"the flow cannot finish while source {name!r} is endless; call its end() first")
        last_turn = process.turns + turns
        if self._run(timeout, lambda: process.turns > last_turn):
            return self.report()
        spent, limit = (f"{turns} turns", "turns") if process.turns > last_turn else (f"{timeout:g} s", "timeout")
        raise FlowError(
            f"the flow is not done after {spent}, at virtual second {self.clock.now() - start:.0f} of `finish`: "
            f"{'; '.join(self._unfinished())}. If it only needs longer, raise `{limit}`"
        )

    def report(self) -> dict[str, Any]:
        """Return the report on what has been committed so far, in the form that `flow.run` returns."""
        node = self._process.node
        loaded = bool(node.instances) and all(instance.loaded for instance in node.instances.values())
        return node.report() if loaded or self._report_at_restart is None else self._report_at_restart

    def close(self) -> None:
        """Run `on_stop`, and close sources and sinks. A flow that is done or has failed is closed already."""
        if self._process.clock.alive:
            self._process.stop()

    def _start(self) -> SimulatedProcess:
        return SimulatedProcess(self._program, self._settings, self._stores, self.clock, self._random)

    def _is_running(self) -> bool:
        """Return False once the flow is done. Raise if it has failed or was closed."""
        process = self._process
        if process.error is not None:
            self.close()
            raise process.error
        if process.done:
            self.close()
        elif not process.clock.alive:
            raise ConfigError("this Simulation has been closed; make a new one")
        return not process.done

    def _run(self, seconds: float, enough: Callable[[], bool]) -> bool:
        """Run for `seconds`, or until `enough()`. Return whether the flow is done."""
        process = self._process
        if self._is_running():
            process.span = (self.clock.now(), self.clock.now() + seconds)
            self.clock.run_until(lambda: process.done or process.error or enough(), seconds)
        return not self._is_running()

    def _unfinished(self) -> Iterator[str]:
        for instance in self._process.node.instances.values():
            if not instance.checkpoint.finished:
                awaited = " and ".join(f"{other} {why}" for other, why in instance.awaited().items())
                yield f"{instance.id} " + (f"waits for {awaited}" if awaited else "has not ended")


def _connectors(program: Program, role: str, kind: type) -> list[tuple[str, Any]]:
    found = ((name, getattr(actor, role, None)) for name, actor in program.actors.items())
    return [(name, connector) for name, connector in found if isinstance(connector, kind)]


def _is_read_to_its_end(program: Program, source: str) -> bool:
    """Whether some end of the flow needs all of a source, and not only what a `take` or a lookup's table needs."""
    graph = program.graph
    after = successors((edge.source, edge.target) for edge in graph.edges if passes_epochs(program.actors, edge))
    return any(not graph.edges_from(name) for name in (source, *reachable(after, source)))


def _refuse_shared_sinks(program: Program) -> None:
    """Two sinks cannot share a `ListSink`, since at a restart each would truncate the list to its own position."""
    writers: dict[int, str] = {}
    for name, sink in _connectors(program, "sink", ListSink):
        if (other := writers.setdefault(id(sink), name)) != name:
            raise ConfigError(f"sinks {other!r} and {name!r} share one ListSink; give each its own, or merge them")
