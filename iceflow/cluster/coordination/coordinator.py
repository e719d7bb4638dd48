"""The founder's part in a run: it gives each instance to one store, and makes one change at a time."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from iceflow.cluster.coordination import changes
from iceflow.cluster.flowgraph.document import Member
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import Replica
from iceflow.cluster.plan.placement import plan as place
from iceflow.cluster.plan.plan import Owner, Plan
from iceflow.cluster.plan.tracker import Plans, is_drained
from iceflow.cluster.report import Statuses, Survey
from iceflow.model.graph import Graph, InstanceId
from iceflow.monitor.figures import some
from iceflow.net.clock import Alarm
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")

Done: TypeAlias = Callable[[str | None], None]  # gets the reason for a refusal, or None once the plan is issued

_SETTLE_SECONDS = 1.0  # instances that nobody lists are shared out when no node has joined for this long
_SPARE_SECONDS = 3.0  # and go to spares after this long
_SURVEY_SECONDS = 4.0  # a node that has not answered by then counts as down
_PATIENCE_SECONDS = 4.0  # for a change that is not possible just yet
_RETRY_SECONDS = 0.05


class Coordinator:
    """With `anywhere`, as under `iceflow run`, a node may be given instances that it does not list."""

    def __init__(
        self,
        network: RunNetwork,
        graph: Graph,
        identity: NodeIdentity,
        replica: Replica,
        plans: Plans,
        reserved: Mapping[InstanceId, str],
        *,
        anywhere: bool,
    ) -> None:
        self._network = network
        self._graph = graph
        self._identity = identity
        self._replica = replica
        self._plans = plans
        self._reserved = reserved
        self._anywhere = anywhere
        self._members = 0
        self._joined_at = network.clock.now()
        self._settling = Alarm(network.clock, self.review)
        self._survey: Survey | None = None
        self._retry: Alarm | None = None

    @property
    def plan(self) -> Plan:
        return self._plans.current

    @property
    def members(self) -> dict[str, Member]:
        """By name; those that are not drained."""
        return {node: member for node, member in self._candidates().items() if not is_drained(self.plan, member)}

    @property
    def busy(self) -> bool:
        """While it is, it begins no change."""
        return bool(self._survey or self._retry or self.plan.rescale or self._plans.unplaced or self._plans.moving)

    @property
    def settled(self) -> int:
        """The last version of the plan that has been carried out."""
        if self.plan.rescale is not None:
            return self.plan.rescale.version - 1
        return 0 if self._plans.moving else self.plan.version

    def start(self) -> None:
        """Sign the plan again, since the key may be a new one, or the role."""
        if self.plan.successor is not None:
            self._issue()
        elif self.plan.version:
            self._plans.issue(self.plan)

    def review(self) -> None:
        """Grant what the present offers allow, and end a change that all have settled."""
        change = self.plan.rescale
        if self._plans.unplaced:
            self._grant()
        elif change is not None and not self._plans.unsettled:
            log.info("%s now has %s", change.actor, some(change.new, "instance"))
            self._issue(rescale=None)

    def scale(self, actor: str, count: int | None, done: Done, *, pin: bool) -> None:
        """Only while it is not `busy`. A count that is pinned is not changed automatically, until None is asked for."""
        pinned = tuple(sorted({*self.plan.pinned, actor} if pin and count else set(self.plan.pinned) - {actor}))
        if refusal := changes.why_not_scale(self._graph, self.plan, actor, count):
            done(refusal)
        elif count is None or count == self.plan.counts[actor]:
            if pinned != self.plan.pinned:
                self._issue(pinned=pinned)
            done(None)
        else:
            self._consider([actor], partial(changes.scaled, actor, count), done, pinned=pinned)

    def drain(self, node: str, done: Done) -> None:
        """Only while it is not `busy`."""
        members = self._candidates()
        if refusal := changes.why_not_drain(members, node):
            done(refusal)
        elif is_drained(self.plan, members[node]):
            done(None)
        else:
            actors = sorted({instance.actor for instance, owner in self.plan.owners.items() if owner.node == node})
            self._consider(actors, partial(changes.drained, node), done)

    def close(self) -> None:
        self._settling.cancel()
        for waiting in (self._survey, self._retry):
            if waiting is not None:
                waiting.cancel()

    def _consider(
        self, actors: list[str], decide: Callable[[changes.Situation], dict[str, Any]], done: Done, **more: Any
    ) -> None:
        """Ask all nodes how they are, and whether they could run these actors."""
        network, members = self._network, self.members
        deadline = network.clock.now() + _PATIENCE_SECONDS

        def ask() -> None:
            nodes = list(members)
            self._survey = Survey(
                network.endpoint, network.trust, network.names, nodes, on_statuses, _SURVEY_SECONDS, actors
            )

        def on_statuses(statuses: Statuses) -> None:
            self._survey = self._retry = None
            situation = changes.Situation(
                self._graph, self.plan, self._identity.node, members, statuses, self._anywhere
            )
            try:
                decided = decide(situation)
            except changes.Refused as refusal:
                if isinstance(refusal, changes.NotYet) and network.clock.now() < deadline:
                    self._retry = Alarm(network.clock, ask)
                    self._retry.within(_RETRY_SECONDS)
                else:
                    done(str(refusal))
            else:
                self._issue(**decided, **more)
                done(None)

        ask()

    def _issue(self, **fields: Any) -> None:
        self._plans.issue(replace(self.plan, **{"version": self.plan.version + 1, "successor": None, **fields}))

    def _grant(self) -> None:
        now, members = self._network.clock.now(), self._candidates()
        if len(members) != self._members:
            self._members, self._joined_at = len(members), now
        offers = {node: member.offer for node, member in members.items()}
        is_open = any(offer.listed is None and not offer.spare for offer in offers.values())
        wait = self._joined_at + (_SETTLE_SECONDS if is_open else _SPARE_SECONDS) - now
        if wait > 0:
            self._settling.within(wait + 0.001)
        granted = {instance: owner.node for instance, owner in self.plan.owners.items()}
        if placed := place(self._graph, offers, granted, self._reserved, settled=wait <= 0):
            self._issue(owners={**self.plan.owners, **{i: Owner(n, members[n].store) for i, n in placed.items()}})

    def _candidates(self) -> dict[str, Member]:
        """The members by name, the founder first. A name stays with the store that was first granted anything."""
        me = self._identity
        stores = {owner.node: owner.store for owner in self.plan.owners.values()} | {me.node: me.store}
        members = sorted(self._replica.members, key=lambda m: (m.node != me.node, m.node, m.store))
        return {
            member.node: member for member in members if stores.setdefault(member.node, member.store) == member.store
        }
