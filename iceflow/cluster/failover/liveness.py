"""Finding out which nodes answer.

In a run with backups, each voter asks every member, and each owner asks its backups. In any other run nobody asks,
unless there is a reason to doubt that the coordinator is up. Neither question nor answer is signed, since a forged one
could only put a takeover off.
"""

import math
from collections.abc import Callable
from functools import partial

from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import generic
from iceflow.net.packets.packet import Data, make_data

_QUESTIONS, _LONGEST_PERIOD = 8, 0.5  # a node is lost only after at least that many questions, at most this far apart
_LONGEST_SUSPICION = 2.0
_DOUBT_SECONDS = 20.0
_LIFETIME = 2.0


class Liveness:
    """Keeps two sets of stores up to date, and calls `on_change` when they have changed.

    A node is `unresponsive` after a short silence, and is then given nothing. It is `lost` after `failover_seconds`.
    """

    def __init__(self, plans: PlanTracker, failover_seconds: float, on_change: Callable[[], None]) -> None:
        self.unresponsive: set[str] = set()
        self.lost: set[str] = set()
        self._plans, self._on_change = plans, on_change
        self._network = network = plans.replica.network
        self._me = me = plans.replica.identity
        self._failover_seconds, self._period = failover_seconds, min(failover_seconds / _QUESTIONS, _LONGEST_PERIOD)
        self._watched: dict[str, str] = {}  # nodes by store
        self._backups: set[str] = set()  # those of its own instances, and former ones until they answer again
        # When each last answered, and how often it has been asked since. A node that was itself frozen has not asked.
        self._heard: dict[str, tuple[float, int]] = {}
        self._doubts_until = -math.inf
        self._asking = Alarm(network.clock, self._ask)
        alive = network.names.alive(me.node, me.store_id)
        network.endpoint.serve(alive, lambda request: request.reply(make_data(request.name, b"")))

    @property
    def has_majority(self) -> bool:
        return self._plans.current.is_majority(self._plans.current.voters.keys() - self.unresponsive)

    def doubt(self) -> None:
        """Ask the voters for a while, even in a run without backups."""
        self._doubts_until = self._network.clock.now() + _DOUBT_SECONDS
        self.review()

    def coordinator_is_in(self, stores: set[str]) -> bool:
        plan = self._plans.current
        return any(node == plan.coordinator and store in stores for store, node in plan.voters.items())

    def misses_coordinator(self) -> bool:
        self.doubt()
        return self.coordinator_is_in(self.unresponsive)

    def lost_backups(self) -> list[str]:
        return sorted(self._backups & self.lost)

    def review(self) -> None:
        """Follow the plan and the members."""
        plans, plan, me = self._plans, self._plans.current, self._me.store_id
        watched = dict(plan.voters) if self._network.clock.now() < self._doubts_until else {}
        if plan.replicas:
            own = [owner for owner in plan.owners.values() if owner.store_id == me]
            self._backups = {store for owner in own for store in owner.stores} | (self._backups & self.lost)
            for store, member in plans.replica.flowgraph.members.items():
                is_needed = not plan.has_drained(member) or plan.grants_to(store)
                if is_needed and store not in plan.replaced and (plans.is_voter or store in self._backups):
                    watched[store] = member.node
        watched.pop(me, None)
        self._watched, now = watched, self._network.clock.now()
        self._heard = {store: self._heard.get(store, (now, 0)) for store in watched}
        self.unresponsive.intersection_update(watched)
        self.lost.intersection_update(watched)
        if watched:
            self._asking.within(self._period)

    def close(self) -> None:
        self._asking.cancel()

    def _ask(self) -> None:
        self.review()
        endpoint, names, members = self._network.endpoint, self._network.names, self._plans.replica.flowgraph.members
        self._judge()
        for store, node in self._watched.items():
            heard_at, questions = self._heard[store]
            self._heard[store] = (heard_at, questions + 1)
            if store not in members or not self._network.trust.is_revoked(members[store].certificate):
                name, on_answer = names.alive(node, store) + generic(endpoint.random.randbytes(8)), self._on_answer
                endpoint.express(
                    name, partial(on_answer, store), lambda _: None, lifetime=_LIFETIME, hint=names.hint(node)
                )

    def _on_answer(self, store: str, answer: Data) -> None:
        if store in self._heard:
            self._heard[store] = (self._network.clock.now(), 0)
            if store in self.unresponsive:
                self._judge()

    def _judge(self) -> None:
        now, before = self._network.clock.now(), (set(self.unresponsive), set(self.lost))
        suspicion = min(self._failover_seconds / 2, _LONGEST_SUSPICION)
        for store, (heard_at, questions) in self._heard.items():
            silent = min(now - heard_at, questions * self._period + 1e-6)
            for stores, seconds in ((self.unresponsive, suspicion), (self.lost, self._failover_seconds)):
                (stores.add if silent >= seconds else stores.discard)(store)
        if before != (self.unresponsive, self.lost):
            self._on_change()
