"""A node's side of a snapshot: it holds its releases, pins its stores, and serves those to the admin."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial

from iceflow.cluster.plan.operations import HOLD_SECONDS, SnapshotOrder
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.cluster.snapshots.description import DESCRIPTION, Description
from iceflow.cluster.transfer.serving import PartServer, Recipient
from iceflow.codec.messages import encode
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.security.cipher import SECRET_BYTES
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.instance import Instance
from iceflow.store.pinning import PinnedStore

log = logging.getLogger("iceflow")

_IDLE_SECONDS = 30.0  # the stores are let go when the admin has asked for nothing for this long
_LOADING_SECONDS = 0.01


class SnapshotServer:
    """Follows the plan's `SnapshotOrder`. `on_pinned` is called with its version, for the coordinator to hear.

    It serves only pins that it has held its releases for until the plan said that all nodes have theirs. Pins are never
    stored, so a restart makes the snapshot fail.
    """

    def __init__(
        self,
        plans: PlanTracker,
        instances: Mapping[InstanceId, Instance],
        new_worker: Callable[[str], Worker],
        on_pinned: Callable[[int], None],
    ) -> None:
        self._plans, self._instances, self._new_worker, self._on_pinned = plans, instances, new_worker, on_pinned
        self._network = plans.replica.network
        self._last_version = plans.current.version  # an earlier process may have pinned for an order up to this one
        self._order: SnapshotOrder | None = None  # the one that it is working on
        self._held: list[Instance] = []
        self._is_releasing = False  # all nodes have pinned their stores for that order
        self._worker: Worker | None = None
        self._opened = ExitStack()  # is used on the worker
        self._pins: dict[InstanceId, PinnedStore] = {}
        self._servers: list[PartServer] = []
        self._giving_up = Alarm(self._network.clock, self._give_up_if_idle)
        self._loading = Alarm(self._network.clock, self.follow_plan)

    @property
    def served_version(self) -> int:
        return self._order.version if self._order and self._is_releasing else 0

    def follow_plan(self) -> None:
        plan, store_id = self._plans.current, self._plans.replica.identity.store_id
        order = plan.snapshot
        if self._order is not None and (order is None or order.version != self._order.version):
            self.close()
        if order is None:
            return
        if order.is_pinned:
            if self._pins and not self._is_releasing:
                self._serve_when_released(order)
        elif order.version > self._last_version:
            own = [self._instances.get(i) for i, owner in plan.owners.items() if owner.store_id == store_id]
            if all(instance is not None and instance.has_committed for instance in own):
                self._pin(order, list(filter(None, own)))
            else:
                self._loading.within(_LOADING_SECONDS)

    def close(self) -> None:
        """Let go of the snapshot. A later order is still followed."""
        self._giving_up.cancel()
        self._loading.cancel()
        self._release()
        for server in self._servers:
            server.close()
        if (worker := self._worker) is not None:
            worker.submit(self._opened.close, lambda _: worker.close(), lambda _: worker.close())
        self._order, self._worker, self._pins, self._servers, self._is_releasing = None, None, {}, [], False

    def _pin(self, order: SnapshotOrder, instances: list[Instance]) -> None:
        self._order, self._last_version, self._held = order, order.version, instances
        for instance in instances:
            instance.hold_releases(holds=True)
        self._giving_up.within(HOLD_SECONDS)
        description = [(b"", encode(Description.of(self._plans.replica.identity, self._plans.current)))]
        self._worker, self._opened = self._new_worker("snapshot"), (opened := ExitStack())

        def pin_all() -> dict[InstanceId, PinnedStore]:
            pins = {instance.id: opened.enter_context(closing(instance.pin())) for instance in instances}
            return pins | {DESCRIPTION: PinnedStore(description.__iter__, None)}

        def on_pinned(pins: dict[InstanceId, PinnedStore]) -> None:
            if self._order is order:
                self._pins = pins
                self._on_pinned(order.version)

        self._worker.submit(pin_all, on_pinned, partial(self._on_error, order))

    def _serve_when_released(self, order: SnapshotOrder) -> None:
        """A power cut or a takeover could take back a pinned commit that is unreleased, and a sink would write anew."""
        working_on, unreleased = self._order, {instance.id for instance in self._held}

        def on_released(instance: InstanceId | None) -> None:
            unreleased.discard(instance or DESCRIPTION)
            if not unreleased and self._order is working_on and not self._servers:
                self._serve(order)

        self._is_releasing = True
        self._giving_up.cancel()
        self._giving_up.within(_IDLE_SECONDS)
        for held in self._held:
            held.when_released(partial(on_released, held.id))
        self._release()
        on_released(None)

    def _serve(self, order: SnapshotOrder) -> None:
        assert self._worker is not None and self._order is not None
        network, node, on_error = self._network, self._plans.replica.identity.node, partial(self._on_error, self._order)
        for instance, pinned in self._pins.items():
            prefix = network.names.snapshot(node, instance, order.version)
            admin = Recipient(order.admin, network.trust.entropy(SECRET_BYTES))
            self._servers.append(PartServer(network, prefix, admin, pinned, self._worker, on_error))

    def _release(self) -> None:
        held, self._held = self._held, []
        for instance in held:
            instance.hold_releases(holds=False)

    def _give_up_if_idle(self) -> None:
        now = self._network.clock.now()
        seconds_left = max((server.asked_at + _IDLE_SECONDS - now for server in self._servers), default=0.0)
        if seconds_left > 0:
            self._giving_up.within(seconds_left)
        else:
            self.close()

    def _on_error(self, order: SnapshotOrder, error: BaseException) -> None:
        """The flow goes on, since it does not need the snapshot."""
        if self._order is order:
            log.warning("this node gives up a snapshot: %s", error)
            self.close()
