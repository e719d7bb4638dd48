"""The half of an instance that runs on its worker thread: it opens the store, takes turns, and writes their commits."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from iceflow.model.graph import InstanceId
from iceflow.net.fetching.content_keys import KeyMaker
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.callbacks.context import HostServices, WakeUp
from iceflow.runtime.committer import Copies, WrittenCommit
from iceflow.runtime.diagnostics.trace import Tracer
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.runtime.turn.runner import TurnInput, TurnRunner
from iceflow.store import Store
from iceflow.stream.index.instance_index import InstanceIndex
from iceflow.stream.producing.layout import PUBLIC
from iceflow.stream.protocol.run_network import RunNetwork


class TakenTurn(msgspec.Struct):
    """What the worker thread hands back to the event loop."""

    commit: WrittenCommit | None
    wake_up: WakeUp | None
    has_more: bool


class LoadedStore(NamedTuple):
    store: Store
    runner: TurnRunner
    key_index: InstanceIndex | None  # if its actor has the option `index`
    number: int  # see `Copies.last_written`


class TurnThread:
    """Call its methods only on the instance's worker."""

    def __init__(
        self, program: Program, instance: InstanceId, network: RunNetwork, tracer: Tracer | None, copies: Copies | None
    ) -> None:
        self._last_written = copies.last_written if copies else int
        self.final: Checkpoint | None = None  # what the store held when it was closed
        self._program, self._id, self._network, self._tracer = program, instance, network, tracer
        self._store: Store | None = None
        self._runner: TurnRunner | None = None
        self._index: InstanceIndex | None = None
        self._written: Checkpoint | None = None  # only this thread sees a turn that ends after a stop

    def load(self, open_store: Callable[[], Store], worker: Worker, host: HostServices) -> LoadedStore:
        network = self._network
        store = self._store = open_store()
        keys = KeyMaker(network.trust) if network.trust.encrypts else None
        runner = TurnRunner(self._program, self._id, network.names, store, network.clock, worker, host, keys=keys)
        self._runner = runner
        if (spec := self._program.graph.actors[self._id.actor]).index:
            self._index = InstanceIndex(store, self._id, spec)
            if runner.checkpoint.writer is not None:  # it has committed before
                self._update_index(self._index, runner)
                store.flush()
        else:
            InstanceIndex.remove(store)
        if number := self._last_written():
            store.flush()
        return LoadedStore(store, runner, self._index, number)

    def take_turn(self, given: TurnInput, *, can_run_ahead: bool, has_flusher: bool, has_input: bool) -> TakenTurn:
        """`has_input` says that more input is waiting. If there is nothing to do meanwhile, the turn flushes itself."""
        store, runner = self._store, self._runner
        assert store is not None and runner is not None
        result = runner.turn(given)
        commit, has_more = result.commit, result.has_more
        if commit is None:
            return TakenTurn(None, runner.next_wake_up, has_more)
        if self._tracer is not None and given.deliveries:
            self._tracer.write(given.deliveries, runner.timing)
        store.write(commit.writes)
        if self._index is not None:
            self._update_index(self._index, runner)
        runs_ahead, number = can_run_ahead and runner.may_run_ahead, self._last_written()
        flush_later = runs_ahead and has_flusher and (has_input or has_more or self._is_wake_up_due(runner))
        if not flush_later:
            store.flush()
            if not number:
                runner.after_commit()
        written = WrittenCommit(runner.checkpoint.snapshot(), commit.publication, given.deliveries, not flush_later)
        if number:
            written.number, written.owes_after_commit = number, not runs_ahead
        self._written = written.checkpoint
        return TakenTurn(written, runner.next_wake_up, has_more)

    def after_commit(self) -> WakeUp | None:
        """Tell the actor of a commit that has had to wait for backups."""
        assert self._runner is not None
        self._runner.after_commit()
        return self._runner.next_wake_up

    def unload(self) -> None:
        try:
            if self._runner is not None:
                self._runner.stop()
        finally:
            if self._store is not None:
                self._store.close()
        self.final = self._written

    def _update_index(self, index: InstanceIndex, runner: TurnRunner) -> None:
        index.follow(runner.writer.last_numbers.get(PUBLIC, 0), runner.checkpoint.rescaling.era(self._id))

    def _is_wake_up_due(self, runner: TurnRunner) -> bool:
        return (wake_up := runner.next_wake_up) is not None and wake_up.at <= self._network.clock.now()
