"""Grants: the only thing that lets a node run an instance."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from iceflow.cluster.flowgraph import read_node
from iceflow.cluster.identity import Identity
from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.messages import read_message, write_message
from iceflow.net.clock import Alarm
from iceflow.net.drops import Drops
from iceflow.net.packet import Data
from iceflow.net.signing import Signer, Trust
from iceflow.stream.names import RunNames
from iceflow.stream.site import Site

Owner: TypeAlias = tuple[str, str]  # a node and its store

_GENERATION = 1  # an instance is granted once
_RETRY_SECONDS = 1.0


def make_grant(trust: Trust, names: RunNames, founder: str, instance: InstanceId, node: str, store: str) -> bytes:
    return trust.sign(names.grant(founder, instance, _GENERATION), write_message(node=node, store=store))


def verify_grant(
    trust: Trust,
    drops: Drops,
    names: RunNames,
    founder: str,
    instance: InstanceId,
    grant: bytes,
    done: Callable[[Owner | None], None],
) -> None:
    """Call `done` with the node and the store that the founder gave `instance` to, or with None."""
    name = names.grant(founder, instance, _GENERATION)
    try:
        data = Data(grant)
        fields = read_message(data.content, node=str, store=str)
        owner = (read_node(fields["node"]), fields["store"])
        if data.name != name:
            raise Malformed("a grant of another instance, run or founder")
    except Malformed as error:
        drops.count("malformed", name, str(error))
        done(None)
        return

    def verified(signer: Signer | None) -> None:
        done(None if signer is None else owner)  # the schema ties the name to the key

    trust.verify(data, verified)


class Grants:
    """The grants that this node knows. Each is committed before `on_owners` hears of it, and never changes."""

    def __init__(
        self,
        site: Site,
        graph: Graph,
        identity: Identity,
        written: Mapping[str, bytes],
        commit: Callable[[], bool],
        on_owners: Callable[[Mapping[InstanceId, Owner]], None],
    ) -> None:
        """`written` is the flowgraph's grants, as they are at any time."""
        self.owners = identity.grants
        self._site = site
        self._graph = graph
        self._founder = identity.founder or ""
        self._written = written
        self._commit = commit
        self._on_owners = on_owners
        self._verifying: set[InstanceId] = set()
        self._verified: dict[InstanceId, Owner] = {}
        self._accepting = Alarm(site.clock, self._accept_verified)  # those that come together share one commit
        self._retry = Alarm(site.clock, self.verify)
        self._closed = False

    @property
    def unplaced(self) -> list[InstanceId]:
        return [instance for instance in self._graph.ids if instance not in self.owners]

    def verify(self) -> None:
        """Accept those of the flowgraph's new grants that the founder signed."""
        site = self._site
        for instance in self.unplaced:
            if instance not in self._verifying and (grant := self._written.get(str(instance))):
                self._verifying.add(instance)
                done = partial(self._on_verdict, instance)
                verify_grant(site.trust, site.endpoint.drops, site.names, self._founder, instance, grant, done)

    def accept(self, owners: Mapping[InstanceId, Owner]) -> bool:
        """Returns whether they were committed."""
        self.owners.update(owners)
        if committed := self._commit():
            self._on_owners(owners)
        return committed

    def close(self) -> None:
        self._closed = True
        self._accepting.cancel()
        self._retry.cancel()

    def _on_verdict(self, instance: InstanceId, owner: Owner | None) -> None:
        if self._closed:
            return
        if owner is None:
            self._verifying.remove(instance)
            self._retry.within(_RETRY_SECONDS)
        else:
            self._verified[instance] = owner
            self._accepting.within(0)

    def _accept_verified(self) -> None:
        verified, self._verified = self._verified, {}
        self.accept(verified)
