"""The coordinator's automatic takeovers. It gives up nothing: an instance that cannot go on exactly waits."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from iceflow.cluster.coordination.coordinator import Coordinator
from iceflow.cluster.failover.liveness import Liveness
from iceflow.cluster.failover.takeover import Outage, exact_takeovers, with_new_owners, with_replaced, without_backups
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.status import Statuses, Survey
from iceflow.model.graph import InstanceId
from iceflow.monitor.figures import listed
from iceflow.net.clock import Alarm
from iceflow.runtime.actors.program import Program

log = logging.getLogger("iceflow")

_RETRY_SECONDS = 2.0  # before the backups of an instance that waits are asked again whether they could run it


class FailoverWatch:
    """`obstacles` says why each instance of a lost node has not been taken over."""

    def __init__(
        self, coordinator: Coordinator, liveness: Liveness, program: Program, has_ended: Callable[[], bool]
    ) -> None:
        self.obstacles: dict[InstanceId, str] = {}
        self._coordinator, self._liveness, self._program, self._has_ended = coordinator, liveness, program, has_ended
        self._replica = coordinator.plans.replica
        self._clock = self._replica.network.clock
        self._survey: Survey | None = None
        self._tried: tuple[int, set[str], float] | None = None  # the plan's version, the lost stores, and when
        self._later = Alarm(self._clock, self.review)

    def review(self) -> None:
        plan, lost = self._coordinator.plan, self._liveness.lost
        orphans = [instance for instance, owner in plan.owners.items() if owner.store_id in lost]
        self.obstacles = {instance: why for instance, why in self.obstacles.items() if instance in orphans}
        if self._coordinator.voting.is_proposing or self._survey is not None:
            return
        if orphans and self._may_act and self._is_time_to_try():
            backups = (backup for instance in orphans for backup in plan.owners[instance].backups)
            nodes = {backup.node for backup in backups if backup.store_id not in self._liveness.unresponsive}
            actors = sorted({instance.actor for instance in orphans})
            self._survey = Survey(self._replica.network, sorted(nodes), self._on_statuses, actors=actors)
        else:
            self._issue(plan)

    def close(self) -> None:
        self._later.cancel()
        if self._survey is not None:
            self._survey.cancel()

    @property
    def _may_act(self) -> bool:
        """Nodes that leave a run which has ended are not lost. And a node that hears no majority may itself be."""
        plan = self._coordinator.plan
        is_over = plan.is_stopped or self._replica.identity.proposal is not None or self._has_ended()
        return bool(plan.replicas) and not is_over and self._liveness.has_majority

    def _is_time_to_try(self) -> bool:
        situation, now = (self._coordinator.plan.version, set(self._liveness.lost)), self._clock.now()
        if self._tried is not None and self._tried[:2] == situation and now < self._tried[2] + _RETRY_SECONDS:
            self._later.within(self._tried[2] + _RETRY_SECONDS - now + 0.001)
            return False
        self._tried = (*situation, now)
        return True

    def _on_statuses(self, statuses: Statuses) -> None:
        coordinator, self._survey = self._coordinator, None
        self._later.within(0)
        if coordinator.voting.is_proposing or not self._may_act:
            self._tried = None
            return
        outage = Outage(self._liveness.lost, coordinator.view(statuses), self._replica.flowgraph, self._program)
        owners, obstacles = exact_takeovers(outage)
        for instance, why in obstacles.items():
            if why != self.obstacles.get(instance):
                log.warning("%s cannot be taken over: %s", instance, why)
        self.obstacles = obstacles
        if owners:
            silent = sorted({coordinator.plan.owners[instance].node for instance in owners})
            log.warning("backups take over %s, after the loss of %s", listed(list(owners)), listed(silent))
        self._issue(with_new_owners(outage, owners, self._clock.wall()))

    def _issue(self, plan: Plan) -> None:
        """Propose `plan` without the lost backups and nodes, and with those that are back, if that changes anything."""
        liveness, flowgraph = self._liveness, self._replica.flowgraph
        if self._may_act:
            for instance, owner in plan.owners.items():
                if owner.store_id not in liveness.unresponsive:  # or else a silent backup may be the last copy
                    unheard = plan.outcome_of(owner.store_id, flowgraph).unheard
                    plan = without_backups(plan, instance, {*liveness.lost, *unheard})
            plan = with_replaced(plan, liveness.lost)
        names = {member.node for member in self._coordinator.plans.members}
        returned = {
            store
            for store, member in flowgraph.members.items()
            if member.returned == plan.replaced.get(store) and member.node not in names
        }
        plan = replace(plan, replaced={store: at for store, at in plan.replaced.items() if store not in returned})
        if plan != self._coordinator.plan:
            self._coordinator.issue(plan)
