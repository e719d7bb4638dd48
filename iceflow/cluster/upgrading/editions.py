"""Making the plan with which a stopped run goes on with a changed graph, and entering that edition on a node."""

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.plan.operations import Edition, KeptStep, StepAtRest
from iceflow.cluster.plan.owners import Owner
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.upgrading.starting import plan_upgrade_of
from iceflow.model.graph import InstanceId
from iceflow.model.resuming.fingerprint import Fingerprint, StepDescriptor, digest_of_facts
from iceflow.model.resuming.matching import has_same_times, lasting_clocks
from iceflow.model.times import BEFORE_ALL


def next_edition(identity: NodeIdentity, plan: Plan) -> Plan:
    """Return the plan for the coordinator's proposal. Kept steps stay where they are, on as many instances as they had.

    The coordinator later rescales those for which the new flow asks for another number.
    """
    assert identity.proposal is not None and plan.stop is not None and plan.stop.steps is not None
    stored, new, drop = identity.fingerprint, identity.proposal.fingerprint, identity.proposal.drop
    names = plan_upgrade_of(identity, new, drop).kept
    kept = {name: _kept_step(stored, new.steps[name], old, names, plan.stop.steps[old]) for name, old in names.items()}
    counts = {name: plan.counts[names[name]] if name in names else step.instances for name, step in new.steps.items()}
    renamed = {old: name for name, old in names.items()}
    return replace(
        plan,
        counts=counts,
        owners={
            InstanceId(renamed[actor], number): _kept_owner(owner)
            for (actor, number), owner in plan.owners.items()
            if actor in renamed
        },
        replicas={renamed[actor]: count for actor, count in plan.replicas.items() if actor in renamed},
        pinned=tuple(renamed[actor] for actor in plan.pinned if actor in renamed),
        configured={name: plan.configured.get(old, identity.outline.actors[old]) for name, old in names.items()},
        edition=Edition(identity.edition + 1, digest_of_facts(new.shape()), _outline(new, counts), kept, drop),
        stop=None,
        snapshot=None,
        restored=None,
    )


def enter_edition(identity: NodeIdentity, edition: Edition) -> bool:
    """Change a node's identity for a later edition. Return False, and change nothing, if its flow has another graph."""
    fingerprint = identity.proposal.fingerprint if identity.proposal else identity.fingerprint
    if digest_of_facts(fingerprint.shape()) != edition.shape:
        return False
    renamed = {step.stored_name: name for name, step in edition.kept.items() if edition.number == identity.edition + 1}
    stored = (*identity.started, *identity.copies, *identity.taken_over)
    new = {old: InstanceId(renamed[old.actor], old.number) for old in stored if old.actor in renamed}
    identity.started, identity.copies = (
        [new[i] for i in ids if i in new] for ids in (identity.started, identity.copies)
    )
    identity.taken_over = {new[old]: generation for old, generation in identity.taken_over.items() if old in new}
    identity.fingerprint, identity.proposal, identity.received, identity.copied = fingerprint, None, {}, {}
    identity.edition, identity.first_outline, identity.dropped = edition.number, edition.outline, edition.dropped
    return True


def earlier_names(identity: NodeIdentity, edition: Edition) -> dict[InstanceId, InstanceId]:
    """Return what each instance whose store is on this node was called in the edition before."""
    kept, stored = edition.kept, (*identity.started, *identity.copies)
    return {i: InstanceId(kept[i.actor].stored_name, i.number) for i in stored if i.actor in kept}


def _kept_owner(owner: Owner) -> Owner:
    """The streams begin anew, so what a rebuild has said of them no longer holds."""
    return replace(owner, backups=tuple(backup for backup in owner.backups if backup.is_current), rebuild=None)


def _kept_step(
    stored: Fingerprint, step: StepDescriptor, old: str, names: dict[str, str], at_rest: StepAtRest
) -> KeptStep:
    if not has_same_times(stored.steps[old], step, names):
        at_rest = replace(at_rest, watermark=BEFORE_ALL)
    return KeptStep(old, at_rest, lasting_clocks(stored.steps[old], step, names))


def _outline(flow: Fingerprint, counts: dict[str, int]) -> GraphOutline:
    """A direct link that a rescale has turned into a partition stays one."""
    rescaled = {name for name, step in flow.steps.items() if counts[name] != step.instances}
    edges = [
        replace(edge, link="partition") if edge.link == "direct" and {edge.source, edge.target} & rescaled else edge
        for edge in flow.edges
    ]
    return replace(GraphOutline.of(replace(flow, edges=edges)), actors=counts)
