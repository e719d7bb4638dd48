"""What happens to a store when its owner opens it: it is restored or rebuilt if need be, converted, and checked."""

from contextlib import ExitStack

from iceflow.cluster.backups.log import CommitLog
from iceflow.cluster.failover.stores import is_rebuilt, rebuild_store, skip_lost_entries
from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.transfer.parts import store_part
from iceflow.cluster.upgrading.stores import carry_store_over
from iceflow.migration import migrate_instance_store
from iceflow.model.errors import ConfigError, StoreError
from iceflow.model.graph import InstanceId
from iceflow.node.checks import check_input
from iceflow.node.hosting.duties import Duty
from iceflow.runtime.instance import InstanceResources
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import Store


class StoreOpener:
    """Takes what it needs from the node when it is made. `open` then runs on the instance's worker."""

    def __init__(
        self,
        membership: Membership,
        instance: InstanceId,
        resources: InstanceResources,
        log: CommitLog,
        duty: Duty,
    ) -> None:
        self._id, self._resources, self._log, self._skips = instance, resources, log, duty.skips
        self._will_run = duty.kind == "run"  # a node that only keeps the store may lack what the checks need
        self._plan, self._program, self._network = membership.plan, membership.program, membership.network
        self._settings, self._owner = membership.settings, membership.plan.owners[instance]
        self._has_committed_here = instance in membership.identity.started
        has_been_copied = instance in membership.identity.copied  # so it must not be restored a second time
        self._is_first = self._owner.generation == 1 and not (self._has_committed_here or has_been_copied)

    def open(self) -> Store:
        instance, plan, program = self._id, self._plan, self._program
        is_restored = self._is_first and plan.is_restored(instance)
        is_checked = self._settings.enrolled and not is_restored  # `iceflow run` has checked all actors and inputs
        needs_checks = self._will_run and not is_checked
        if self._is_first and needs_checks and not is_restored:
            program.check(instance.actor)
        with ExitStack() as on_failure:
            store = self._log.open(self._restored(on_failure) if is_restored else self._own(on_failure))
            migrate_instance_store(store, program, instance, self._resources.host.directory)
            if plan.edition is not None:
                carry_store_over(store, instance, plan.edition, program.graph.actors[instance.actor].traits)
            skip_lost_entries(store, self._skips)
            checkpoint = Checkpoint.load(store)
            if self._has_committed_here and checkpoint is None:
                raise _emptied(instance)
            if checkpoint is not None and (self._has_committed_here or is_restored) and needs_checks:
                self._check_inputs(checkpoint)
            on_failure.pop_all()
        return store

    def _own(self, on_failure: ExitStack) -> Store:
        store, rebuild = self._resources.open_store(), self._owner.rebuild
        on_failure.callback(store.close)
        if rebuild is not None and not is_rebuilt(store, rebuild):
            store.close()
            store = self._empty(on_failure)
            rebuild_store(store, self._network, self._program.graph, self._id, rebuild)
        return store

    def _restored(self, on_failure: ExitStack) -> Store:
        """Fill the store from the snapshot. After a kill, this begins again."""
        if (snapshot := self._settings.restore) is None:
            raise ConfigError(
                f"this run begins from a snapshot, and {self._id} has yet to be restored on this node; start it with "
                f"--restore and a copy of that snapshot"
            )
        store = self._empty(on_failure)
        for part in snapshot.parts(self._id):
            store_part(part, store, self._resources.host)
        return store

    def _empty(self, on_failure: ExitStack) -> Store:
        self._resources.erase()
        store = self._resources.open_store()
        on_failure.callback(store.close)
        return store

    def _check_inputs(self, checkpoint: Checkpoint) -> None:
        for digest in checkpoint.input_digests.values():
            if checkpoint.finished or digest.action:  # a source that is still reading checks for itself
                check_input(self._program, self._id.actor, digest)


def _emptied(instance: InstanceId) -> StoreError:
    return StoreError(
        f"the store of {instance} is empty, though it has run on this node; it cannot go on without what it had "
        f"committed. Put its files back, or start afresh with new state directories"
    )
