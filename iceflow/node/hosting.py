"""Carrying out the plan on one node. For each instance the node has at most one duty at a time:

run      the instance is granted to this node, and its store is here
receive  the instance is granted to this node, and its store must first be fetched from the previous owner
send     the instance has been granted to another node, which has not yet received the store
erase    the instance has moved away, and its store here is no longer needed

Only the task that performs the current duty may open the instance's store. So a new task begins only when the previous
one has stopped. A node that lacks an instance's labels only keeps its store, until the coordinator moves that.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.moving import Move, StoreReceiver, StoreSender
from iceflow.cluster.transfer.parts import store_part
from iceflow.cluster.upgrading.stores import carry_store_over
from iceflow.migration import migrate_instance_store, migrate_moved_state
from iceflow.model.errors import ConfigError, StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.security.cipher import SECRET_BYTES
from iceflow.node.checks import check_input
from iceflow.runtime.actors.program import Program
from iceflow.runtime.instance import Instance, InstanceResources
from iceflow.runtime.rescale.state import RescaleCommand
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import Store
from iceflow.stream.envelopes.exchange import Exchange

log = logging.getLogger("iceflow")


class _Duty(NamedTuple):
    """What the node must do about an instance, and for which generation of its grant."""

    kind: Literal["run", "receive", "send", "erase"]
    generation: int


class Hosting:
    """Starts and stops the tasks for a node's duties.

    `commit` stores the node's identity, and returns whether the node is still running.
    """

    def __init__(
        self,
        membership: Membership,
        resources: Callable[[InstanceId, int], InstanceResources],
        commit: Callable[[], bool],
        on_failed: Callable[[InstanceId, BaseException], None],
    ) -> None:
        self.instances: dict[InstanceId, Instance] = {}
        self.on_failed = on_failed
        self._membership = membership
        self._identity = membership.identity
        self._exchange = Exchange(membership.network, membership.settings.name)
        self._resources = resources
        self._commit = commit
        self._checked = membership.settings.enrolled  # `iceflow run` has checked all actors and inputs on this host
        # Each task is known by its duty, and by the function that stops it and then calls its argument.
        self._tasks: dict[InstanceId, tuple[_Duty, Callable[[Callable[[], None]], None]]] = {}
        self._stopping: set[InstanceId] = set()
        self._closed = False
        self._on_stopped: Callable[[], None] | None = None

    @property
    def _program(self) -> Program:
        return self._membership.program

    def follow_plan(self) -> None:
        """Start and stop tasks as the plan and the flowgraph now demand, and pass on any rescale."""
        plan = self._membership.plan
        for instance in plan.owners:
            self._update_task(instance)
        for instance in self._membership.plans.participants:
            if plan.rescale is not None and instance in self.instances:
                self.instances[instance].follow_rescale(RescaleCommand(plan.rescale, plan.counts))
        for running in self.instances.values():
            running.follow_stop(is_stopping=plan.stop is not None)
        self._follow_readiness()

    def close(self) -> None:
        """Start no more tasks, and send nothing more to other nodes."""
        self._closed = True
        self._exchange.close()

    def stop(self, stopped: Callable[[], None]) -> None:
        """Stop all tasks, and then call `stopped`."""
        self._closed, self._on_stopped = True, stopped
        self._stopping |= self._tasks.keys()
        if not self._stopping:
            stopped()
        for instance in list(self._tasks):
            _, stop_task = self._tasks.pop(instance)
            stop_task(partial(self._on_task_stopped, instance))

    def on_committed(self, instance: InstanceId, checkpoint: Checkpoint) -> None:
        """Publish what an instance's checkpoint means for the run."""
        if instance not in self._identity.started:
            self._identity.started.append(instance)
            self._commit()
        if self._closed:
            return
        if checkpoint.input_digests:
            self._membership.note_inputs(instance, checkpoint.input_digests)
        if checkpoint.rescaling.settled:
            self._membership.endings.note_settled(instance, checkpoint.rescaling.settled)
        if checkpoint.finished:
            log.info("%s has finished", instance)
            count = self._program.graph.resized(checkpoint.rescaling.counts).actors[instance.actor].instances
            self._membership.endings.note_finished(instance, count)

    def on_readiness(self) -> None:
        if self._membership.readiness.is_awaited:
            self._membership.review_soon()

    def _follow_readiness(self) -> None:
        """Tell the other nodes how far the instances here have started, and the sources here whom they wait for."""
        readiness = self._membership.readiness
        if not self._closed:
            readiness.note({instance: running.start_gate.readiness for instance, running in self.instances.items()})
        unready = readiness.unready()
        for running in self.instances.values() if not self._closed else ():  # a commit may just have failed
            running.follow_readiness(unready)

    def _lacks_labels(self, instance: InstanceId) -> bool:
        return bool(self._membership.plans.lacks(instance, self._membership.settings.offer.labels))

    def _duty(self, instance: InstanceId) -> _Duty | None:
        me, plan = self._identity, self._membership.plan
        owner = plan.owners[instance]
        if owner.store_id == me.store_id:
            if me.received.get(instance, 1) < owner.generation:
                return _Duty("receive", owner.generation)
            return None if self._lacks_labels(instance) else _Duty("run", owner.generation)
        if owner.giver_store_id == me.store_id and not plan.has_arrived(instance, self._membership.flowgraph):
            return _Duty("send", owner.generation)
        return _Duty("erase", 0) if instance in me.started else None

    def _update_task(self, instance: InstanceId) -> None:
        if self._closed or instance in self._stopping or not self._membership.resumption.may_host:
            return
        duty, (current, stop_task) = self._duty(instance), self._tasks.get(instance, (None, None))
        if duty == current:
            return
        if stop_task is not None:
            del self._tasks[instance]
            if self.instances.pop(instance, None):
                network = self._membership.network
                network.registrar.unregister(network.names.instance(instance))
            self._stopping.add(instance)
            stop_task(partial(self._on_task_stopped, instance))
        elif duty is not None and (duty.kind != "send" or self._commit_move_key(instance, duty.generation)):
            self._tasks[instance] = (duty, self._start_task(instance, duty))

    def _commit_move_key(self, instance: InstanceId, generation: int) -> bool:
        """Make sure that the key of a move is stored, and return whether the node is still running.

        The key is drawn only when the move begins, so that an earlier copy of the state directory cannot decrypt it.
        """
        keys, name = self._identity.move_keys, str(instance)
        if name in keys and keys[name][0] == generation:
            return True
        keys[name] = (generation, self._membership.network.trust.entropy(SECRET_BYTES))
        return self._commit()

    def _on_task_stopped(self, instance: InstanceId) -> None:
        self._stopping.remove(instance)
        if self._on_stopped is None:
            self.follow_plan()
        elif not self._stopping:
            self._on_stopped()

    def _start_task(self, instance: InstanceId, duty: _Duty) -> Callable[[Callable[[], None]], None]:
        """Start a task, and return the function that stops it."""
        network, owner = self._membership.network, self._membership.plan.owners[instance]
        resources, on_error = self._resources(instance, self._identity.edition), partial(self.on_failed, instance)
        if duty.kind == "erase":
            worker = resources.worker
            worker.submit(resources.erase, lambda _: self._on_erased(instance), on_error)
            return lambda stopped: worker.submit(worker.close, lambda _: stopped(), lambda _: stopped())
        if duty.kind == "run":
            log.info("hosting %s", instance)
            network.registrar.register(network.names.instance(instance))
            settings = self._membership.settings
            host = resources.host._replace(labels=None if settings.enrolled else settings.offer.labels)
            resources = self._with_checks(instance, replace(resources, host=host))
            self.instances[instance] = Instance(self._program, instance, self._exchange, resources, self)
            return self.instances[instance].stop
        prefix = network.names.state(owner.giver_node, instance, owner.generation)
        if duty.kind == "send":
            log.info("giving %s to node %r", instance, owner.node)
            _, secret = self._identity.move_keys[str(instance)]
            move = Move(network, prefix, owner.node, self._with_checks(instance, resources), on_error)
            return StoreSender(move, secret).stop
        log.info("fetching %s from node %r", instance, owner.giver_node)
        network.endpoint.reserve(network.names.instance(instance))
        move = Move(network, prefix, owner.giver_node, resources, on_error)
        return StoreReceiver(move, partial(self._on_received, instance, duty.generation)).stop

    def _with_checks(self, instance: InstanceId, resources: InstanceResources) -> InstanceResources:
        """Return resources whose `open_store` also restores, migrates and checks. It runs on the instance's worker."""
        has_committed_here = instance in self._identity.started
        plan, program = self._membership.plan, self._program
        is_restored = plan.is_restored(instance) and not has_committed_here and instance not in self._identity.received
        is_new = not (has_committed_here or is_restored) and plan.owners[instance].generation == 1
        is_checked = self._checked and not is_restored

        def open_store() -> Store:
            if is_new and not self._checked:
                program.check(instance.actor)
            store = self._restore(instance, resources) if is_restored else resources.open_store()
            try:
                migrate_instance_store(store, program, instance, resources.host.directory)
                if plan.edition is not None:
                    carry_store_over(store, instance, plan.edition, program.graph.actors[instance.actor].traits)
                checkpoint = Checkpoint.load(store)
                if has_committed_here and checkpoint is None:
                    raise _emptied(instance)
                if checkpoint is not None and (has_committed_here or is_restored) and not is_checked:
                    self._check_inputs(instance, checkpoint)
            except BaseException:
                store.close()
                raise
            return store

        host = resources.host._replace(migrate_moved_state=partial(migrate_moved_state, self._program))
        return replace(resources, open_store=open_store, host=host)

    def _restore(self, instance: InstanceId, resources: InstanceResources) -> Store:
        """Fill an instance's store from the snapshot. After a kill, this begins again."""
        snapshot = self._membership.settings.restore
        if snapshot is None:
            raise ConfigError(
                f"this run begins from a snapshot, and {instance} has yet to be restored on this node; start it with "
                f"--restore and a copy of that snapshot"
            )
        resources.erase()
        store = resources.open_store()
        with ExitStack() as on_failure:
            on_failure.callback(store.close)
            for part in snapshot.parts(instance):
                store_part(part, store, resources.host)
            on_failure.pop_all()
        return store

    def _check_inputs(self, instance: InstanceId, checkpoint: Checkpoint) -> None:
        for digest in checkpoint.input_digests.values():
            if checkpoint.finished or digest.action:  # a source that is still reading checks for itself
                check_input(self._program, instance.actor, digest)

    def _on_received(self, instance: InstanceId, generation: int) -> None:
        self._identity.received[instance] = generation
        if self._commit():
            self._membership.endings.note_received()
            self.follow_plan()

    def _on_erased(self, instance: InstanceId) -> None:
        if instance in self._identity.started and not self._closed:
            self._identity.started.remove(instance)
            self._commit()
        self.follow_plan()


def _emptied(instance: InstanceId) -> StoreError:
    return StoreError(
        f"the store of {instance} is empty, though it has run on this node; it cannot go on without what it had "
        f"committed. Put its files back, or start afresh with new state directories"
    )
