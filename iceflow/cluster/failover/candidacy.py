"""A voter that asks to be the coordinator, because that node is silent."""

import logging
import math

from msgspec.structs import replace

from iceflow.cluster.failover.liveness import Liveness
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.cluster.plan.voting import Voting
from iceflow.net.clock import Alarm

log = logging.getLogger("iceflow")

_WANTED_SECONDS = 8.0  # after an admin's request
_TURN_SECONDS = 0.5  # each voter leaves this much time to the one before it


class Candidacy:
    """Stands when the coordinator is lost or, if an admin is waiting, as soon as that is unresponsive."""

    def __init__(self, plans: PlanTracker, voting: Voting, liveness: Liveness) -> None:
        self._plans, self._voting, self._liveness = plans, voting, liveness
        self._clock = plans.replica.network.clock
        self._wanted_until = -math.inf
        self._missing_since: float | None = None
        self._has_ended = False
        self._later = Alarm(self._clock, lambda: self.review(has_ended=self._has_ended))

    @property
    def contact(self) -> str:
        """The node that an admin should ask: the coordinator, or else the first voter that answers, or else this."""
        me, liveness = self._plans.replica.identity, self._liveness
        if not liveness.coordinator_is_in(liveness.unresponsive):
            return me.coordinator or ""
        return next(iter(self._responsive_voters()), me.node)

    def note_wanted(self) -> None:
        self._wanted_until = self._clock.now() + _WANTED_SECONDS
        self._liveness.doubt()
        self._later.within(0)

    def review(self, *, has_ended: bool) -> None:
        plans, liveness, now, self._has_ended = self._plans, self._liveness, self._clock.now(), has_ended
        if plans.is_coordinator:
            return
        is_lost = liveness.coordinator_is_in(liveness.lost) and not (has_ended or plans.current.is_stopped)
        is_missed = liveness.coordinator_is_in(liveness.unresponsive) and now < self._wanted_until
        if not (plans.is_voter and (is_lost or is_missed) and liveness.has_majority):
            self._missing_since = None
            self._voting.withdraw()
            return
        node = plans.replica.identity.node
        self._missing_since = now if self._missing_since is None else self._missing_since
        if (wait := self._missing_since + _TURN_SECONDS * self._responsive_voters().index(node) - now) > 0:
            self._later.within(wait + 0.001)
        elif not self._voting.is_proposing:
            log.info("the coordinator, node %r, is silent; asking for its role", plans.current.coordinator)
            self._voting.propose(replace(plans.current, coordinator=node))

    def close(self) -> None:
        self._later.cancel()

    def _responsive_voters(self) -> list[str]:
        voters = self._plans.current.voters
        return sorted(node for store, node in voters.items() if store not in self._liveness.unresponsive)
