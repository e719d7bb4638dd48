"""The founder's part in a run: it writes the static graph, and gives each instance to one store."""

from collections.abc import Mapping

from iceflow.cluster.flowgraph import Member, Run
from iceflow.cluster.grants import Grants, Owner, make_grant
from iceflow.cluster.identity import Identity
from iceflow.cluster.placement import plan
from iceflow.cluster.replica import Replica
from iceflow.model.graph import Graph, InstanceId
from iceflow.net.clock import Alarm
from iceflow.stream.site import Site

_SETTLE_SECONDS = 1.0  # instances that nobody lists are shared out when no node has joined for this long
_SPARE_SECONDS = 3.0  # and go to spares after this long


class Founder:
    """A grant is committed before it is signed, so no crash can give an instance to a second store."""

    def __init__(
        self,
        site: Site,
        graph: Graph,
        identity: Identity,
        replica: Replica,
        grants: Grants,
        reserved: Mapping[InstanceId, str],
    ) -> None:
        self._site = site
        self._graph = graph
        self._identity = identity
        self._replica = replica
        self._grants = grants
        self._reserved = reserved
        self._members = 0
        self._joined_at = site.clock.now()
        self._settling = Alarm(site.clock, self.grant)
        actors = {name: spec.instances for name, spec in graph.actors.items()}
        replica.write("run", Run(identity.node, identity.facts, actors).encode())
        self._sign(grants.owners)  # again at each start, since the key may be a new one

    def grant(self) -> None:
        """Grant what the present offers allow."""
        if not self._grants.unplaced:
            return
        now, members = self._site.clock.now(), self._candidates()
        if len(members) != self._members:
            self._members, self._joined_at = len(members), now
        offers = {node: member.offer for node, member in members.items()}
        is_open = any(offer.listed is None and not offer.spare for offer in offers.values())
        wait = self._joined_at + (_SETTLE_SECONDS if is_open else _SPARE_SECONDS) - now
        if wait > 0:
            self._settling.within(wait + 0.001)
        granted = {instance: node for instance, (node, _) in self._grants.owners.items()}
        planned = plan(self._graph, offers, granted, self._reserved, settled=wait <= 0)
        owners = {instance: (node, members[node].store) for instance, node in planned.items()}
        if owners and self._grants.accept(owners):
            self._sign(owners)

    def close(self) -> None:
        self._settling.cancel()

    def _candidates(self) -> dict[str, Member]:
        """The members by name, the founder first. A name stays with the store that was first granted anything."""
        me = self._identity
        stores = dict(self._grants.owners.values()) | {me.node: me.store}
        members = sorted(self._replica.flowgraph.members.values(), key=lambda m: (m.node != me.node, m.node, m.store))
        return {
            member.node: member for member in members if stores.setdefault(member.node, member.store) == member.store
        }

    def _sign(self, owners: Mapping[InstanceId, Owner]) -> None:
        site = self._site
        for instance, owner in owners.items():
            grant = make_grant(site.trust, site.names, self._identity.node, instance, *owner)
            self._replica.write(f"grant/{instance}", grant)
