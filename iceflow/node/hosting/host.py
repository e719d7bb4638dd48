"""Starting and stopping the tasks for a node's duties.

Only the task that performs the current duty may open an instance's store. So a new task begins only when the previous
one has stopped. That is also what shuts an old owner out: its backup has stopped following it before it takes over.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from msgspec.structs import replace

from iceflow.cluster.backups.following import BackupFollower, FollowerListener
from iceflow.cluster.backups.log import CommitLog, LogHost
from iceflow.cluster.failover.evidence import Witness
from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.plan.owners import Backup, Owner
from iceflow.migration import migrate_moved_state
from iceflow.model.errors import OutdatedStore, StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.node.hosting.duties import Duty, duty_of, skips_by_consumer
from iceflow.node.hosting.opening import StoreOpener
from iceflow.runtime.actors.failure import explain
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.callbacks.context import HostServices
from iceflow.runtime.instance import Instance, InstanceResources
from iceflow.runtime.rescale.state import RescaleCommand
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.stream.envelopes.exchange import Exchange

log = logging.getLogger("iceflow")

_Stop: TypeAlias = Callable[[Callable[[], None]], None]  # stops a task, and then calls its argument

_RETRY_SECONDS = 1.0  # before an instance that has been taken over tries again to reach its data
_NEWS_SECONDS = 3.0  # an instance may fail because its node has been replaced, and has yet to hear of that


class InstanceSupplier(Protocol):
    """The part of a `Shell` that instances need."""

    def resources(self, instance: InstanceId, edition: int) -> InstanceResources: ...

    def new_worker(self, name: str) -> Worker: ...


class _Task(NamedTuple):
    duty: Duty
    stop: _Stop
    commits: CommitLog | None = None  # if this node is the owner


class Hosting:
    """`commit` stores the node's identity, and returns whether the node is still running."""

    def __init__(
        self,
        membership: Membership,
        supplier: InstanceSupplier,
        commit: Callable[[], bool],
        halt: Callable[[InstanceId, BaseException], None],
    ) -> None:
        self.instances: dict[InstanceId, Instance] = {}
        self.obstacles: dict[InstanceId, str] = {}  # why an instance that has been taken over cannot go on yet
        self._membership = membership
        self._identity = membership.identity
        self._exchange = Exchange(membership.network, membership.settings.name)
        self.witness = Witness(membership.plans, self._exchange, self.instances)
        self.on_records = self.witness.on_records
        self._supplier, self._commit, self._halt = supplier, commit, halt
        self._tasks: dict[InstanceId, _Task] = {}
        self._stopping: set[InstanceId] = set()
        self._reserved: set[InstanceId] = set()  # the instances that have been, or are being, handed over to here
        self._retrying = Alarm(membership.network.clock, self._retry)
        self._closed = False
        self._on_stopped: Callable[[], None] | None = None

    def follow_plan(self) -> None:
        """Start and stop tasks as the plan and the flowgraph now demand, and pass on any rescale."""
        plan, skips = self._membership.plan, skips_by_consumer(self._membership.plan)
        for instance in plan.owners:
            self._update_task(instance, skips.get(instance, {}))
        for instance in self._membership.plans.participants:
            if plan.rescale is not None and instance in self.instances:
                self.instances[instance].follow_rescale(RescaleCommand(plan.rescale, plan.counts))
        for running in self.instances.values():
            running.follow_stop(is_stopping=plan.stop is not None)
        self._follow_readiness()

    def backup_lags(self, instance: InstanceId) -> list[dict[str, Any]]:
        task = self._tasks.get(instance)
        return task.commits.status() if task and task.commits else []

    def awaited_backups(self) -> dict[InstanceId, list[str]]:
        """Return, for each instance that cannot release a commit, the nodes of the backups that lack it."""
        logs = ((instance, task.commits) for instance, task in self._tasks.items())
        return {instance: nodes for instance, commits in logs if commits and (nodes := commits.awaited())}

    def close(self) -> None:
        """Start no more tasks, and send nothing more to other nodes."""
        self._closed = True
        self._retrying.cancel()
        self.witness.close()
        self._exchange.close()

    def stop(self, stopped: Callable[[], None]) -> None:
        """Stop all tasks, and then call `stopped`."""
        self._closed, self._on_stopped = True, stopped
        self._stopping |= self._tasks.keys()
        if not self._stopping:
            stopped()
        for instance in list(self._tasks):
            self._stop_task(instance)

    # What instances report

    def on_committed(self, instance: InstanceId, checkpoint: Checkpoint) -> None:
        """Publish what an instance's checkpoint means for the run."""
        self._note_started(instance)
        if self._closed:
            return
        if checkpoint.input_digests:
            self._membership.note_inputs(instance, checkpoint.input_digests)
        if checkpoint.rescaling.settled:
            self._membership.endings.note_settled(instance, checkpoint.rescaling.settled)
        if checkpoint.finished:
            log.info("%s has finished", instance)
            graph = self._membership.program.graph.resized(checkpoint.rescaling.counts)
            self._membership.endings.note_finished(instance, graph.actors[instance.actor].instances)
            self.witness.on_records()

    def on_readiness(self, instance: InstanceId) -> None:
        if self._is_taken_over(instance) and self.instances[instance].start_gate.has_started:
            self._identity.taken_over[instance] = self._tasks[instance].duty.generation
            self.obstacles.pop(instance, None)
            self._publish_copies()
        if self._membership.readiness.is_awaited:
            self._membership.review_soon()

    def on_failed(self, instance: InstanceId, error: BaseException) -> None:
        """Like a commit, a failure counts only once the backups have shown that this node is still the owner."""
        task = self._tasks.get(instance)

        def halt() -> None:
            if self._tasks.get(instance) is task and not self._closed:
                self._halt(instance, error)

        if task is None or task.commits is None:
            self._halt(instance, error)
        elif self._is_taken_over(instance) and not isinstance(error, StoreError):
            self._wait_for_data(instance, str(explain(error, instance, self._identity.node)[0]))
        elif self._may_have_been_replaced(instance, error):
            self._membership.network.clock.call_later(_NEWS_SECONDS, partial(task.commits.confirm, halt))
        else:
            task.commits.confirm(halt)

    def _may_have_been_replaced(self, instance: InstanceId, error: BaseException) -> bool:
        """Whether an error could come from a successor's work, as when a sink that resumes finds its file locked."""
        running, membership = self.instances.get(instance), self._membership
        is_resuming = running is not None and instance in self._identity.started and not running.start_gate.has_started
        is_sink = not membership.program.graph.edges_from(instance.actor)
        is_suspect = isinstance(error, OutdatedStore) or (is_resuming and is_sink and not membership.settings.enrolled)
        return is_suspect and len(membership.nodes) > 1

    def _is_taken_over(self, instance: InstanceId) -> bool:
        """Whether an instance has come here without its files, and has yet to get through its first turn."""
        duty = self._tasks[instance].duty if instance in self._tasks else None
        return bool(duty and duty.origin and self._identity.taken_over.get(instance) != duty.generation)

    def _wait_for_data(self, instance: InstanceId, why: str) -> None:
        if why != self.obstacles.get(instance):
            log.warning("%s has been taken over, but cannot go on yet: %s", instance, why)
        self.obstacles[instance] = why
        self._retrying.within(_RETRY_SECONDS)

    def _retry(self) -> None:
        for instance in self.obstacles.keys() & self.instances.keys():
            if self.instances[instance].has_failed:
                self._stop_task(instance)

    def _follow_readiness(self) -> None:
        """Tell the other nodes how far the instances here have started, and the sources here whom they wait for."""
        readiness = self._membership.readiness
        if not self._closed:
            readiness.note({instance: running.start_gate.readiness for instance, running in self.instances.items()})
        unready = readiness.unready()
        for running in self.instances.values() if not self._closed else ():  # a commit may just have failed
            running.follow_readiness(unready)

    # Tasks

    def _update_task(self, instance: InstanceId, skips: dict[InstanceId, int]) -> None:
        membership, me = self._membership, self._identity
        if self._closed or instance in self._stopping or not membership.resumption.may_back_up:
            return
        lacks_labels = bool(membership.plans.lacks(instance, membership.settings.offer.labels))
        duty, task = duty_of(me, membership.plan, instance, skips, lacks_labels=lacks_labels), self._tasks.get(instance)
        owner = membership.plan.owners[instance]
        self._reserve_names(instance, owner)
        if owner.store_id == me.store_id and not membership.resumption.may_host:
            return
        if duty is None or duty.kind != "run":
            self.obstacles.pop(instance, None)
        if task is not None and task.duty != duty:
            self._stop_task(instance)
        elif task is not None and task.commits is not None:
            task.commits.follow(owner, me.copied.get(instance, 0))
            task.commits.give_up_on(membership.liveness.unresponsive)
        elif task is None and duty is not None and self._note_duty(instance, duty):
            self._tasks[instance] = self._start_task(instance, owner, duty)

    def _reserve_names(self, instance: InstanceId, owner: Owner) -> None:
        """Keep this node's own Interests for an instance here during its handover, but not if that is called off."""
        network, me = self._membership.network, self._identity.store_id
        is_arriving = owner.heir == me and owner.handover > 0
        if is_arriving and instance not in self._reserved:
            self._reserved.add(instance)
            network.endpoint.reserve(network.names.instance(instance))
        elif instance in self._reserved and not is_arriving and owner.store_id != me:
            self._reserved.remove(instance)
            network.endpoint.unserve(network.names.instance(instance))

    def _note_duty(self, instance: InstanceId, duty: Duty) -> bool:
        """Note that a store will be here, so that it is not left behind. Return whether the node is still running."""
        me = self._identity
        was_owner = duty.kind in ("back up", "erase") and instance in me.started
        if was_owner:
            me.started.remove(instance)
        if duty.kind == "run" or instance in me.started or (instance in me.copies and not was_owner):
            return True
        me.copies = sorted({*me.copies, instance})
        return self._commit()

    def _note_started(self, instance: InstanceId) -> None:
        if instance not in self._identity.started:
            self._identity.started.append(instance)
            self._commit()

    def _stop_task(self, instance: InstanceId) -> None:
        task = self._tasks.pop(instance)
        if self._on_stopped is None and instance in self.instances:
            del self.instances[instance]
            network = self._membership.network
            network.registrar.unregister(network.names.instance(instance))
        if task.commits is not None:
            task.commits.close()
        self._stopping.add(instance)
        task.stop(partial(self._on_task_stopped, instance))

    def _on_task_stopped(self, instance: InstanceId) -> None:
        self._stopping.remove(instance)
        if self._on_stopped is None:
            self.follow_plan()
        elif not self._stopping:
            self._on_stopped()

    def _start_task(self, instance: InstanceId, owner: Owner, duty: Duty) -> _Task:
        resources, on_error = (
            self._supplier.resources(instance, self._identity.edition),
            partial(self.on_failed, instance),
        )
        worker = resources.worker
        if duty.kind == "erase":
            log.info("%s is on node %r, so its state here is deleted", instance, owner.node)
            worker.submit(resources.erase, lambda _: self._on_erased(instance), on_error)
            return _Task(duty, partial(_stop_worker, worker, ExitStack()))
        if (backup := owner.backup_on(self._identity.store_id)) is not None:
            log.info("keeping a copy of %s, which is on node %r", instance, owner.node)
            listener = FollowerListener(partial(self._on_received, instance), on_error)
            return _Task(duty, BackupFollower(self._exchange, instance, owner, backup, resources, listener).stop)
        on_copied, new_worker = partial(self._on_copied, instance), self._supplier.new_worker
        host = LogHost(self._exchange, worker, new_worker, resources.host.directory, on_copied, on_error)
        commits = CommitLog(host, instance, owner, self._identity.copied.get(instance, 0))
        opener = StoreOpener(self._membership, instance, resources, commits, duty)
        start = self._run if duty.kind == "run" else self._keep
        return _Task(duty, start(instance, replace(resources, open_store=opener.open), commits), commits)

    def _run(self, instance: InstanceId, resources: InstanceResources, commits: CommitLog) -> _Stop:
        log.info("hosting %s", instance)
        network, owner = self._membership.network, self._membership.plan.owners[instance]
        network.registrar.register(network.names.instance(instance))
        resources = replace(resources, host=self._services(instance, owner, resources.host), copies=commits)
        program = _as_rebuilt(self._membership.program, instance, owner)
        self.instances[instance] = Instance(program, instance, self._exchange, resources, self)
        return self.instances[instance].stop

    def _keep(self, instance: InstanceId, resources: InstanceResources, commits: CommitLog) -> _Stop:
        def open_store() -> bool:
            store = opened.enter_context(closing(resources.open_store()))
            store.flush()
            return Checkpoint.load(store) is not None

        def on_opened(has_committed: bool) -> None:
            if instance in self._tasks and self._tasks[instance].commits is commits:
                if has_committed:
                    self._note_started(instance)
                commits.start(lambda: None, is_giving=True)

        opened = ExitStack()
        resources.worker.submit(open_store, on_opened, partial(self.on_failed, instance))
        return partial(_stop_worker, resources.worker, opened)

    def _services(self, instance: InstanceId, owner: Owner, host: HostServices) -> HostServices:
        program, settings = self._membership.program, self._membership.settings
        replicas = self._membership.plan.replicas.get(instance.actor) or program.graph.actors[instance.actor].replicas
        return host._replace(
            labels=None if settings.enrolled else settings.offer.labels,
            migrate_moved_state=partial(migrate_moved_state, program),
            generation=owner.generation,
            taken_over=bool(owner.origin) and self._identity.taken_over.get(instance) != owner.generation,
            loss_accepted=owner.origin == "forced",
            has_backups=(replicas or 1) > 1,
        )

    def _on_copied(self, instance: InstanceId, backup: Backup) -> None:
        self._identity.copied[instance] = backup.since
        self._publish_copies()

    def _on_received(self, instance: InstanceId, handover: int) -> None:
        self._identity.received[instance] = handover
        self._publish_copies()
        self.follow_plan()

    def _publish_copies(self) -> None:
        if self._commit():
            self._membership.endings.note_copies()

    def _on_erased(self, instance: InstanceId) -> None:
        if instance in self._identity.copies and instance not in self._stopping and not self._closed:
            self._identity.copies.remove(instance)
            self._commit()
        self.follow_plan()


def _stop_worker(worker: Worker, opened: ExitStack, stopped: Callable[[], None]) -> None:
    def finish(_: object) -> None:
        worker.close()
        stopped()

    worker.submit(opened.close, finish, finish)


def _as_rebuilt(program: Program, instance: InstanceId, owner: Owner) -> Program:
    """A rebuilt instance must not send what its consumers take to be complete, like a step that an upgrade adds."""
    if owner.rebuild is None:
        return program
    actors = program.graph.actors
    spec = replace(actors[instance.actor], first_epoch=max(actors[instance.actor].first_epoch, owner.rebuild.epoch))
    return replace(program, graph=replace(program.graph, actors={**actors, instance.actor: spec}))
