"""A simulated process, from its start to its end: the production `Node` and forwarder, joined without a socket."""

import math
from collections.abc import Callable, Mapping
from random import Random
from typing import Any, TypeVar

from iceflow.cluster.membership.membership import Settings
from iceflow.forwarder.core import Forwarder
from iceflow.forwarder.inner_face import InnerFace
from iceflow.model.errors import IceFlowError
from iceflow.model.graph import InstanceId
from iceflow.net.security.signing import Insecure
from iceflow.net.transport.endpoint import Endpoint
from iceflow.node.node import Node
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.settings import using
from iceflow.runtime.instance import InstanceResources
from iceflow.store import Store
from iceflow.testing.clock import ProcessClock, VirtualClock
from iceflow.testing.worker import VirtualWorker

T = TypeVar("T")

_HALF_TURN_SECONDS = 0.00005  # before and after each turn. With 0, a busy source would keep time from moving
_LONGEST_POLL_SECONDS = 1.0


class SimulatedProcess:
    """Gives a node its workers and stores. The `stores` outlive the process; the one under None is the node's own."""

    def __init__(
        self,
        program: Program,
        settings: Settings,
        stores: Mapping[InstanceId | None, Store],
        clock: VirtualClock,
        random: Random,
    ) -> None:
        self.clock = ProcessClock(clock)
        self.done = False
        self.error: IceFlowError | None = None
        self.turns = 0
        self.span = (0.0, 0.0)  # the interval that is being run. The test can only act or look at its two ends
        self.setting_values: dict[str, Any] = {}
        self._program = program
        self._stores = stores
        endpoint = Endpoint(InnerFace(Forwarder(self.clock, random)), self.clock, random)
        self.node = Node(program, settings, endpoint, Insecure(endpoint.drops), stores[None], self)

    def new_worker(self, name: str) -> VirtualWorker:
        return VirtualWorker(self.clock, lambda: _HALF_TURN_SECONDS, self.setting_values)

    def carry_over(self, edition: int, kept: Mapping[InstanceId, InstanceId]) -> None:
        raise AssertionError("a simulation is never upgraded")

    def resources(self, instance: InstanceId, edition: int) -> InstanceResources:
        is_source = isinstance(self._program.actors[instance.actor], SourceActor)
        worker = _SourceWorker(self, instance) if is_source else _CountingWorker(self)
        return InstanceResources(lambda: self._stores[instance], worker, find_call=worker.find_call)

    def on_change(self) -> None:
        self.done = self.node.ending() is True

    def on_error(self, error: IceFlowError, *, shared: bool) -> None:
        self.error = self.error or error

    def stop(self) -> None:
        self.clock.alive = False
        self.node.stop(lambda: None)

    def kill(self) -> None:
        """Skip `on_stop`. Sources and sinks are still closed, since no kernel releases their files and locks."""
        self.clock.alive = False
        for instance in self.node.instances.values():
            if isinstance(self._program.actors[instance.id.actor], SourceActor | SinkActor):
                instance.stop(lambda: None)


class _CountingWorker(VirtualWorker):
    """Counts turns. After its process has ended no timer fires, so it runs the job that stops its instance at once."""

    def __init__(self, process: SimulatedProcess) -> None:
        super().__init__(process.clock, lambda: _HALF_TURN_SECONDS, process.setting_values)
        self._process = process

    def submit(self, job: Callable[[], T], done: Callable[[T], None], failed: Callable[[BaseException], None]) -> None:
        if self._process.clock.alive:
            self._process.turns += 1
            super().submit(job, done, failed)
            return
        try:
            with using(self._process.setting_values):
                result = job()
        except Exception as error:
            failed(error)
        else:
            done(result)


class _SourceWorker(_CountingWorker):
    """Polls an idle source less often, so that a test can skip a day in little CPU time.

    The pause grows with the time since the source's last record, and shrinks near both ends of the process's `span`.
    It ends at a multiple of a power of two, so that epochs of whole seconds still close on time.
    """

    def __init__(self, process: SimulatedProcess, instance: InstanceId) -> None:
        super().__init__(process)
        self._id = instance
        self._checkpoint: Any = None  # as it was before the previous turn
        self._sent_at = 0.0

    def _delay(self) -> float:
        instance, now = self._process.node.instances.get(self._id), self._clock.now()
        before, self._checkpoint = self._checkpoint, instance and instance.checkpoint
        if before is None or before.records_out != self._checkpoint.records_out:
            self._sent_at = now
        start, end = self._process.span
        slack = min((now - max(start, self._sent_at)) / 4, (end - now) / 4, _LONGEST_POLL_SECONDS)
        if before is not self._checkpoint or slack <= _HALF_TURN_SECONDS:
            return _HALF_TURN_SECONDS
        grid = 2.0 ** math.floor(math.log2(slack))
        return grid - now % grid + _HALF_TURN_SECONDS
