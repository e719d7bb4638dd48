"""One node's part in a run: its offer, the grants, and how the run ends."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from iceflow.cluster.flowgraph import Member, Offer, Outcome, Run
from iceflow.cluster.grants import make_grant, verify_grant
from iceflow.cluster.identity import Identity
from iceflow.cluster.placement import plan
from iceflow.cluster.replica import Replica
from iceflow.model.errors import IceFlowError, StoreError
from iceflow.model.graph import Graph, InstanceId
from iceflow.net.clock import Alarm
from iceflow.store import Store
from iceflow.stream.discovery import answer_questions
from iceflow.stream.site import Site

log = logging.getLogger("iceflow")

DONE = "done"
_SETTLE_SECONDS = 1.0  # instances that nobody lists are shared out when no node has joined for this long
_SPARE_SECONDS = 3.0  # and go to spares after this long


def name_taken(node: str) -> StoreError:
    return StoreError(
        f"this run already has a node {node!r}, with another state directory. If this is that node, it has returned "
        f"with an empty store, and cannot go on without what it had committed: put its directory back, or stop all "
        f"nodes and start afresh with new directories. If it is not, give it another --name"
    )


class Membership:
    """Keeps this node's entries in the flowgraph, and acts on everyone else's. The founder also grants instances."""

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
        self._site = site
        self._graph = graph
        self._identity = identity
        self._store = store
        self._offer = offer
        self._reserved = reserved
        self._on_granted = on_granted
        self._on_change = on_change
        self._on_error = on_error
        self._replica = Replica(site, identity, store, self._review, on_error)
        self.flowgraph = self._replica.flowgraph
        self._outcome = self.flowgraph.outcomes.get(identity.store) or Outcome()
        self._certificates: set[bytes] = set()
        self._verifying: set[InstanceId] = set()
        self._joined_at = site.clock.now()
        self._members = 0
        self._closed = False
        self._again = Alarm(site.clock, self._review)

    def start(self) -> None:
        identity, site = self._identity, self._site
        me = Member(identity.node, identity.store, self._offer, site.trust.certificate)
        before = self.flowgraph.members.get(identity.store)
        self._replica.write(f"member/{identity.store}", me.encode())
        self._outcome.dismissed += self.flowgraph.failures()  # being started again is the wish to try again
        self._outcome.failures.clear()
        self._write_outcome()
        if identity.founder == identity.node:
            actors = {name: spec.instances for name, spec in self._graph.actors.items()}
            self._replica.write("run", Run(identity.node, identity.facts, actors).encode())
            if before is not None and before.certificate != me.certificate:  # late joiners cannot check the old key
                for instance, owner in identity.grants.items():
                    self._write_grant(instance, *owner)
        answer_questions(site.endpoint, site.trust, identity.node, site.names.find, (str,), self._where_is)
        for instance, owner in list(identity.grants.items()):
            self._obey(instance, owner)
        self._review()
        if not self._closed:
            self._replica.publish()

    @property
    def founder(self) -> str | None:
        return self._identity.founder

    def host(self, instance: InstanceId) -> str | None:
        return self._site.hosts.get(instance)

    @property
    def unplaced(self) -> list[InstanceId]:
        return [instance for instance in self._graph.ids if instance not in self._identity.grants]

    @property
    def unfinished(self) -> list[InstanceId]:
        grants, outcomes = self._identity.grants, self.flowgraph.outcomes
        finished = {(i, store) for store, outcome in outcomes.items() for i in outcome.finished}
        return [i for i in self._graph.ids if i not in grants or (i, grants[i][1]) not in finished]

    def ending(self) -> tuple[str, str] | None:
        """How the run has ended, if it has: `DONE`, or a failure's id and message."""
        return next(iter(self.flowgraph.failures().items()), None) or (None if self.unfinished else (DONE, ""))

    def known_to_all(self, ending: str) -> bool:
        outcomes = self.flowgraph.outcomes
        return all(store in outcomes and ending in outcomes[store].seen for store in self.flowgraph.members)

    def finished(self, instance: InstanceId) -> None:
        if instance not in self._outcome.finished:
            self._outcome.finished.append(instance)
            self._write_outcome()
            self._again.within(0)

    def failed(self, message: str) -> None:
        self._outcome.failures[self._site.endpoint.random.randbytes(8).hex()] = message[:4000]
        self._write_outcome()
        self._again.within(0)

    def close(self) -> None:
        self._closed = True
        self._again.cancel()
        self._replica.close()

    def _write_outcome(self) -> None:
        self._replica.write(f"outcome/{self._identity.store}", self._outcome.encode())

    def _review(self) -> None:
        if self._closed:
            return
        identity = self._identity
        members = self.flowgraph.members.values()
        for member in members:
            if member.certificate not in self._certificates:
                self._certificates.add(member.certificate)
                self._site.trust.learn(member.certificate)
        twin = any(member.node == identity.node and member.store != identity.store for member in members)
        if twin and identity.founder != identity.node and all(s != identity.store for _, s in identity.grants.values()):
            self._on_error(name_taken(identity.node))
            return
        if identity.founder == identity.node:
            self._grant()
        else:
            self._verify_grants()
        ending = self.ending()
        if ending is not None and ending[0] not in self._outcome.seen:
            self._outcome.seen.append(ending[0])
            self._write_outcome()
        self._on_change()

    def _grant(self) -> None:
        identity, now = self._identity, self._site.clock.now()
        if not self.unplaced:
            return
        if len(self.flowgraph.members) != self._members:
            self._members, self._joined_at = len(self.flowgraph.members), now
        stores = dict(identity.grants.values()) | {identity.node: identity.store}
        members: dict[str, Member] = {}
        for member in sorted(self.flowgraph.members.values(), key=lambda m: (m.node != identity.node, m.node, m.store)):
            if stores.setdefault(member.node, member.store) == member.store:  # a name stays with one store
                members[member.node] = member
        offers = {node: member.offer for node, member in members.items()}
        is_open = any(offer.listed is None and not offer.spare for offer in offers.values())
        wait = self._joined_at + (_SETTLE_SECONDS if is_open else _SPARE_SECONDS) - now
        if wait > 0:
            self._again.within(wait + 0.001)
        granted = {instance: node for instance, (node, _) in identity.grants.items()}
        planned = plan(self._graph, offers, granted, self._reserved, settled=wait <= 0)
        self._accept({instance: (node, members[node].store) for instance, node in planned.items()})

    def _write_grant(self, instance: InstanceId, node: str, store: str) -> None:
        grant = make_grant(self._site.trust, self._site.names, self._identity.node, instance, node, store)
        self._replica.write(f"grant/{instance}", grant)

    def _verify_grants(self) -> None:
        site, verified = self._site, dict[InstanceId, tuple[str, str]]()

        def done(instance: InstanceId, owner: tuple[str, str] | None) -> None:
            self._verifying.discard(instance)
            if owner is None:
                self._again.within(1.0)
            elif at_once:
                verified[instance] = owner
            elif not self._closed:
                self._accept({instance: owner})
                self._again.within(0)

        at_once = True  # those whose certificate is known share one commit
        for instance in self.unplaced:
            if instance not in self._verifying and (grant := self.flowgraph.grants.get(str(instance))):
                self._verifying.add(instance)
                founder = self._identity.founder or ""
                verify_grant(
                    site.trust, site.endpoint.drops, site.names, founder, instance, grant, partial(done, instance)
                )
        at_once = False
        self._accept(verified)

    def _accept(self, grants: dict[InstanceId, tuple[str, str]]) -> None:
        """Commit these grants, and only then act on them."""
        if not grants:
            return
        self._identity.grants |= grants
        if self._identity.founder == self._identity.node:
            for instance, owner in grants.items():
                self._write_grant(instance, *owner)
            self._replica.publish()
        else:
            try:
                self._identity.commit(self._store)
            except StoreError as error:
                self._on_error(error)
        for instance, owner in grants.items():
            self._obey(instance, owner)

    def _obey(self, instance: InstanceId, owner: tuple[str, str]) -> None:
        if self._closed:
            return
        self._site.place(instance, owner[0])
        if owner[1] == self._identity.store:
            self._on_granted(instance)
        elif instance in (self._offer.listed or ()):
            log.warning("%s is granted to node %r, so it does not run here", instance, owner[0])

    def _where_is(self, actor: str) -> dict[str, Any] | None:
        spec = self._graph.actors.get(actor)
        owners = [self._identity.grants.get(instance) for instance in (spec.ids if spec else ())]
        if spec is None or None in owners:
            return None
        return {"run": self._site.names.run, "hosts": [owner[0] for owner in owners if owner], "outputs": spec.public}
