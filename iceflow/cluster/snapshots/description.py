"""What a snapshot says about the run that it was taken of, and how a node of a new run begins from that."""

from collections import Counter
from collections.abc import Iterator
from typing import Protocol, Self

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.flowgraph.identity import NodeIdentity, require_same_flow
from iceflow.cluster.plan.operations import Restored
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.settings.values import ExportedSettings, export_settings, seed_settings
from iceflow.cluster.upgrading.starting import UpgradeRequest, plan_upgrade_of, prepare_start, refusal_of
from iceflow.codec.messages import Message
from iceflow.model.errors import ConfigError
from iceflow.model.graph import InstanceId
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.net.packets.name import Name, to_uri

# The description travels and is stored like the store of this instance, which no flow can have. It is its one row.
DESCRIPTION = InstanceId("node", 1)


class Description(Message):
    """The names of the fields are stored."""

    id: str
    app: Name
    origin: float  # see `NodeIdentity.origin`
    fingerprint: Fingerprint
    outline: GraphOutline
    plan: bytes
    settings: ExportedSettings

    @classmethod
    def of(cls, identity: NodeIdentity, plan: Plan) -> Self:
        assert identity.origin is not None
        flow = (identity.fingerprint, identity.outline, plan.encode(), export_settings([identity]))
        return cls(f"{identity.run}-{plan.version}", identity.app, identity.origin, *flow)


class WholeSnapshot(Protocol):
    """A snapshot that has been found whole."""

    @property
    def description(self) -> Description: ...

    def parts(self, instance: InstanceId) -> Iterator[bytes]:
        """Yield the parts of an instance's store; see `cluster.transfer`."""


def begin_from(snapshot: WholeSnapshot, identity: NodeIdentity, upgrade: UpgradeRequest | None, now: float) -> None:
    """Make a new node's identity that of a run which begins from the snapshot. Refuse a flow that does not fit it."""
    taken, new = snapshot.description, identity.fingerprint
    ours, theirs = ({"the application": to_uri(app)} for app in (identity.app, taken.app))
    require_same_flow("the snapshot", ours, theirs, "Give --app as it was")
    plan = Plan.decode(taken.plan)
    restored = Restored(taken.id, Counter(instance.actor for instance in plan.owners))
    plan = replace(plan, owners={}, coordinator="", voters={}, replicas={}, drained={}, replaced={}, takeovers=())
    plan = replace(plan, snapshot=None, restored=restored)
    identity.fingerprint, identity.first_outline, identity.plan = taken.fingerprint, taken.outline, plan.encode()
    identity.origin, identity.edition, identity.restored_from = taken.origin, plan.edition_number, taken.id
    seed_settings(identity, taken.settings)
    if upgrade is not None and (planned := plan_upgrade_of(identity, new, upgrade.drop)).changes_graph:
        if planned.refusals:
            raise refusal_of(planned)
        raise ConfigError(
            "this upgrade changes the graph, and a snapshot holds records that are under way in the old one. Restore "
            "it with the flow as it was, stop that with `iceflow stop APP`, and then upgrade"
        )
    prepare_start(identity, new, upgrade, now, "the snapshot")


def require_begun_from(snapshot: WholeSnapshot, identity: NodeIdentity, place: object) -> None:
    """A restore that was interrupted goes on when its command is repeated. No other run is ever overwritten."""
    if identity.restored_from != snapshot.description.id:
        raise ConfigError(
            f"{place} holds a run that did not begin from this snapshot. To go back to the snapshot, move that state "
            f"away, or give a new directory; to resume that run, leave out --restore"
        )
