"""Fitting a node's identity to the flow that the node is started with: a resume, an upgrade or a restore."""

from iceflow.cluster.flowgraph.identity import NodeIdentity, require_same_flow
from iceflow.cluster.membership.membership import Settings
from iceflow.cluster.snapshots.description import begin_from, require_begun_from
from iceflow.cluster.upgrading.starting import prepare_start
from iceflow.model.resuming.fingerprint import Fingerprint

_PLACE = "the state directory"


def prepare_identity(
    identity: NodeIdentity, settings: Settings, flow: Fingerprint, now: float, *, is_new: bool
) -> None:
    """Raise `ConfigError` if the node may not start. `now` is Unix time."""
    identity.require_node(settings.app, settings.name)
    if settings.enrolled:  # `iceflow run` has prepared the identities of all its nodes, before it started any
        require_same_flow(_PLACE, flow.facts(), (identity.proposal or identity).fingerprint.facts())
    elif not is_new:
        if settings.restore is not None:
            require_begun_from(settings.restore, identity, _PLACE)
        prepare_start(identity, flow, settings.upgrade, now, _PLACE)
    elif settings.restore is not None:
        begin_from(settings.restore, identity, settings.upgrade, now)
