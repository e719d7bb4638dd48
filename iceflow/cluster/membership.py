"""One node's part in a run: it makes its offer in the flowgraph, and acts on what it reads there."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from iceflow.cluster.endings import Endings
from iceflow.cluster.entrance import name_taken
from iceflow.cluster.flowgraph import Member, Offer
from iceflow.cluster.founder import Founder
from iceflow.cluster.grants import Grants, Owner
from iceflow.cluster.identity import Identity
from iceflow.cluster.replica import Replica
from iceflow.cluster.wishes import serve_wishes
from iceflow.model.errors import IceFlowError
from iceflow.model.graph import Graph, InstanceId
from iceflow.net.clock import Alarm
from iceflow.store import Store
from iceflow.stream.discovery import answer_questions
from iceflow.stream.site import Site

log = logging.getLogger("iceflow")


class Membership:
    """Calls `on_granted` for each instance that is to run here, and `on_change` after any news. Not before `start`."""

    def __init__(
        self,
        site: Site,
        graph: Graph,
        identity: Identity,
        store: Store,
        offer: Offer,
        reserved: Mapping[InstanceId, str],
        *,
        on_granted: Callable[[InstanceId], None],
        on_change: Callable[[], None],
        on_error: Callable[[IceFlowError], None],
    ) -> None:
        self.founder = identity.founder
        self._site = site
        self._graph = graph
        self._identity = identity
        self._offer = offer
        self._on_granted = on_granted
        self._on_change = on_change
        self._on_error = on_error
        self._certificates: set[bytes] = set()
        self._closed = False
        self._reviewing = Alarm(site.clock, self._review)
        self._replica = replica = Replica(site, identity, store, self._review, on_error)
        self.flowgraph = replica.flowgraph
        self.endings = Endings(graph, identity, replica, site.endpoint.random, partial(self._reviewing.within, 0))
        self._grants = Grants(site, graph, identity, self.flowgraph.grants, replica.commit, self._obey)
        self._founding: Founder | None = None
        if identity.founder == identity.node:
            self._founding = Founder(site, graph, identity, replica, self._grants, reserved)
            serve_wishes(site, graph, identity.node)

    def start(self) -> None:
        identity, site = self._identity, self._site
        me = Member(identity.node, identity.store, self._offer, site.trust.certificate)
        self._replica.write(f"member/{identity.store}", me.encode())
        answer_questions(site.endpoint, site.trust, identity.node, site.names.find, (str,), self._where_is)
        self._obey(dict(self._grants.owners))
        self._review()
        if not self._closed:
            self._replica.publish()

    @property
    def nodes(self) -> list[str]:
        return sorted({member.node for member in self.flowgraph.members.values()})

    @property
    def unplaced(self) -> list[InstanceId]:
        return self._grants.unplaced

    @property
    def unfinished(self) -> list[InstanceId]:
        return self.endings.unfinished

    def host(self, instance: InstanceId) -> str | None:
        return self._site.hosts.get(instance)

    def close(self) -> None:
        self._closed = True
        self._reviewing.cancel()
        self._grants.close()
        if self._founding is not None:
            self._founding.close()
        self._replica.close()

    def _review(self) -> None:
        for member in list(self.flowgraph.members.values()):  # a certificate may release states that awaited it
            if member.certificate not in self._certificates:
                self._certificates.add(member.certificate)
                self._site.trust.learn(member.certificate)
        if self._closed:
            return
        if self._founding is not None:
            self._founding.grant()
        else:
            self._grants.verify()
        if not self._closed:
            self._on_change()

    def _obey(self, owners: Mapping[InstanceId, Owner]) -> None:
        me = self._identity
        for instance, (node, store) in owners.items():
            if self._closed:
                return
            if node == me.node and store != me.store:
                self._on_error(name_taken(node))
                return
            self._site.place(instance, node)
            if store == me.store:
                self._on_granted(instance)
            elif instance in (self._offer.listed or ()):
                log.warning("%s is granted to node %r, so it does not run here", instance, node)
        self._reviewing.within(0)

    def _where_is(self, actor: str) -> dict[str, Any] | None:
        spec = self._graph.actors.get(actor)
        hosts = [self.host(instance) for instance in (spec.ids if spec else ())]
        if spec is None or None in hosts:
            return None
        return {"run": self._site.names.run, "hosts": hosts, "outputs": spec.public}
