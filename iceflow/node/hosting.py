"""What a node does about each instance under the plan: run it, fetch it, give it away, or forget it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, Protocol

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.moving import Giving, Taking
from iceflow.cluster.plan.tracker import has_arrived
from iceflow.migration import migrate_instance_store
from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.security.cipher import SECRET_BYTES
from iceflow.node.input_check import check_input
from iceflow.runtime.actors.program import Program
from iceflow.runtime.instance import Instance, InstanceResources
from iceflow.runtime.rescale.state import RescaleCommand
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import Store
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")


class _Role(NamedTuple):
    kind: Literal["run", "take", "give", "forget"]
    generation: int


class _Stoppable(Protocol):
    def stop(self, stopped: Callable[[], None]) -> None: ...


class _Forgetting:
    def __init__(
        self, resources: InstanceResources, done: Callable[[], None], on_error: Callable[[BaseException], None]
    ) -> None:
        self._worker = resources.worker
        resources.worker.submit(resources.erase, lambda _: done(), on_error)

    def stop(self, stopped: Callable[[], None]) -> None:
        self._worker.submit(self._worker.close, lambda _: stopped(), lambda _: stopped())


class Hosting:
    """One role at a time has an instance's store. `commit` saves the identity, and returns whether the node goes on."""

    def __init__(
        self,
        program: Program,
        network: RunNetwork,
        identity: NodeIdentity,
        membership: Membership,
        *,
        checked: bool,
        resources: Callable[[InstanceId], InstanceResources],
        commit: Callable[[], bool],
        on_failed: Callable[[InstanceId, BaseException], None],
    ) -> None:
        self.instances: dict[InstanceId, Instance] = {}
        self.on_failed = on_failed
        self._program = program
        self._network = network
        self._identity = identity
        self._membership = membership
        self._checked = checked  # every actor has been checked on this host already
        self._home = resources
        self._commit = commit
        self._roles: dict[InstanceId, tuple[_Role, _Stoppable]] = {}
        self._stopping: set[InstanceId] = set()
        self._closed = False
        self._on_stopped: Callable[[], None] | None = None

    @property
    def empty(self) -> bool:
        return not self._roles and not self._stopping

    def follow(self) -> None:
        """Do what the plan and the flowgraph now ask for."""
        plan, plans = self._membership.plan, self._membership.plans
        for instance in plan.owners:
            self._follow(instance)
        for instance in plans.participants(plan):
            if plan.rescale is not None and instance in self.instances:
                self.instances[instance].follow_rescale(RescaleCommand(plan.rescale, plan.counts))

    def leave(self) -> None:
        """Begin nothing more."""
        self._closed = True

    def stop(self, stopped: Callable[[], None]) -> None:
        self._closed, self._on_stopped = True, stopped
        if self.empty:
            stopped()
        self._stopping |= self._roles.keys()
        for instance in list(self._roles):
            self._roles.pop(instance)[1].stop(partial(self._role_ended, instance))

    def on_committed(self, instance: InstanceId, checkpoint: Checkpoint) -> None:
        if instance not in self._identity.started:
            self._identity.started.append(instance)
            self._commit()
        if self._closed:
            return
        if checkpoint.input_digests:
            self._membership.note_inputs(instance, checkpoint.input_digests)
        if checkpoint.rescaling.settled:
            self._membership.endings.settled(instance, checkpoint.rescaling.settled)
        if checkpoint.finished:
            log.info("%s has finished", instance)
            siblings = self._program.graph.resized(checkpoint.rescaling.counts).actors[instance.actor].instances
            self._membership.endings.finished(instance, siblings)

    def _wanted(self, instance: InstanceId) -> _Role | None:
        me, owner = self._identity, self._membership.plan.owners[instance]
        if owner.store == me.store:
            return _Role("run" if me.received.get(instance, 1) >= owner.generation else "take", owner.generation)
        if owner.giver_store == me.store and not has_arrived(self._membership.flowgraph, instance, owner):
            return _Role("give", owner.generation)
        return _Role("forget", 0) if instance in me.started else None

    def _follow(self, instance: InstanceId) -> None:
        if self._closed or instance in self._stopping:
            return
        wanted, (role, player) = self._wanted(instance), self._roles.get(instance, (None, None))
        if wanted == role:
            return
        if player is not None:
            del self._roles[instance]
            if self.instances.pop(instance, None):
                self._network.registrar.unregister(self._network.names.instance(instance))
            self._stopping.add(instance)
            player.stop(partial(self._role_ended, instance))
        elif wanted is not None and (wanted.kind != "give" or self._commit_move_key(instance, wanted.generation)):
            self._roles[instance] = (wanted, self._begin(instance, wanted))

    def _commit_move_key(self, instance: InstanceId, generation: int) -> bool:
        """It is drawn only now, so that an earlier copy of the state directory does not open the move."""
        keys, name = self._identity.move_keys, str(instance)
        if name in keys and keys[name][0] == generation:
            return True
        keys[name] = (generation, self._network.trust.entropy(SECRET_BYTES))
        return self._commit()

    def _role_ended(self, instance: InstanceId) -> None:
        self._stopping.remove(instance)
        if self._on_stopped is None:
            self.follow()
        elif not self._stopping:
            self._on_stopped()

    def _begin(self, instance: InstanceId, role: _Role) -> _Stoppable:
        network, resources, owner = self._network, self._home(instance), self._membership.plan.owners[instance]
        on_error = partial(self.on_failed, instance)
        if role.kind == "forget":
            return _Forgetting(resources, partial(self._forgotten, instance), on_error)
        if role.kind == "run":
            log.info("hosting %s", instance)
            network.registrar.register(network.names.instance(instance))
            self.instances[instance] = Instance(
                self._program, instance, network, self._guarded(instance, resources), self
            )
            return self.instances[instance]
        prefix = network.names.state(owner.giver_node, instance, owner.generation)
        if role.kind == "give":
            log.info("giving %s to node %r", instance, owner.node)
            _, secret = self._identity.move_keys[str(instance)]
            return Giving(network, prefix, self._guarded(instance, resources), on_error, owner.node, secret)
        log.info("fetching %s from node %r", instance, owner.giver_node)
        network.endpoint.reserve(network.names.instance(instance))
        return Taking(
            network, prefix, resources, on_error, owner.giver_node, partial(self._received, instance, role.generation)
        )

    def _guarded(self, instance: InstanceId, resources: InstanceResources) -> InstanceResources:
        me = self._identity
        started, new = instance in me.started, self._membership.plan.owners[instance].generation == 1

        def open_store() -> Store:
            if new and not started and not self._checked:
                self._program.check(instance.actor)
            store = resources.open_store()
            try:
                migrate_instance_store(store, self._program, instance, resources.host.directory)
                if started:
                    self._check_stored(instance, Checkpoint.load(store))
            except BaseException:
                store.close()
                raise
            return store

        return replace(resources, open_store=open_store)

    def _check_stored(self, instance: InstanceId, checkpoint: Checkpoint | None) -> None:
        if checkpoint is None:
            raise StoreError(
                f"the store of {instance} is empty, though it has run on this node; it cannot go on without what "
                f"it had committed. Put its files back, or start afresh with new state directories"
            )
        for read in checkpoint.input_digests.values():
            if not self._checked and (checkpoint.finished or read.action):
                check_input(self._program, instance.actor, read)

    def _received(self, instance: InstanceId, generation: int) -> None:
        self._identity.received[instance] = generation
        if self._commit():
            self._membership.endings.received()
            self.follow()

    def _forgotten(self, instance: InstanceId) -> None:
        if instance in self._identity.started and not self._closed:
            self._identity.started.remove(instance)
            self._commit()
        self.follow()
