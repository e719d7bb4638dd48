"""Deciding whether a node may start with its flow, given the identity that it has stored."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.flowgraph.identity import OR_UPGRADE, NodeIdentity, ProposedGraph, require_same_flow
from iceflow.cluster.plan.plan import Plan
from iceflow.model.errors import ConfigError
from iceflow.model.resuming.fingerprint import Fingerprint, differences
from iceflow.model.resuming.matching import swapped_steps
from iceflow.model.resuming.objections import RunFacts
from iceflow.model.resuming.upgrade import UpgradePlan, plan_upgrade

log = logging.getLogger("iceflow")

NEEDS_STOP = (
    "the graph can change only after `iceflow stop APP`, which lets the records that are under way arrive. Run the "
    "flow as it was, stop it with that command, and then upgrade"
)
DROPPED_BEFORE = (
    "--drop is ignored, since the last upgrade has carried it out. To drop again, first start once without it"
)


class UpgradeRequest(NamedTuple):
    """`--upgrade`, with the steps of `--drop`."""

    drop: tuple[str, ...] = ()


def upgrade_request(upgrade: object, drop: object) -> UpgradeRequest | None:
    """Check the two arguments as a user gave them."""
    steps = [drop] if isinstance(drop, str) else drop or ()
    if type(upgrade) is not bool:
        raise ConfigError(f"upgrade is True or False, not {upgrade!r}")
    if not isinstance(steps, Collection) or not all(isinstance(step, str) for step in steps):
        raise ConfigError(f"drop is a list of the names of steps, not {drop!r}")
    if steps and not upgrade:
        raise ConfigError("--drop discards a step's state in an upgrade, and so needs --upgrade")
    return UpgradeRequest(tuple(sorted(set(map(str.__str__, steps))))) if upgrade else None


def stored_plan(identity: NodeIdentity) -> Plan:
    return Plan.decode(identity.plan) if identity.plan else Plan(identity.outline.actors)


def plan_upgrade_of(identity: NodeIdentity, new: Fingerprint, drop: Collection[str]) -> UpgradePlan:
    """Plan the upgrade of a run, by what one of its nodes knows."""
    plan = stored_plan(identity)
    if plan.stop is not None and plan.stop.steps is not None:
        finished = {name for name, step in plan.stop.steps.items() if step.finished}
        holding = {name for name, step in plan.stop.steps.items() if step.holds_records}
    else:
        flowgraph, holding = Flowgraph(), set()
        if identity.flowgraph is not None:
            flowgraph.merge(identity.flowgraph)
        finished = {instance.actor for instance in plan.owners if plan.has_finished(instance, flowgraph)}
    return plan_upgrade(identity.fingerprint, new, drop, RunFacts(plan.counts, finished, holding))


def is_repeated(identity: NodeIdentity, new: Fingerprint, drop: Collection[str]) -> bool:
    """Whether `--drop` is left over from the last upgrade, as when its command is given again to resume the run."""
    return bool(drop) and set(drop) == set(identity.dropped) and new.shape() == identity.fingerprint.shape()


def prepare_start(
    identity: NodeIdentity, new: Fingerprint, request: UpgradeRequest | None, now: float, place: object
) -> None:
    """Put the new flow into `identity`, as its fingerprint or as a proposal. Raise `ConfigError` if it is refused.

    `now` is Unix time, and `place` says in a refusal where the state is. The caller commits the identity.
    """
    proposal, identity.proposal = identity.proposal, None
    if request is None or request.drop != identity.dropped:
        identity.dropped = ()
    if request is None and proposal and _is_same(new, proposal.fingerprint) and not _is_same(new, identity.fingerprint):
        request = UpgradeRequest(proposal.drop)  # a kill has interrupted this very upgrade
    if request is None:
        require_same_flow(place, new.facts(), identity.fingerprint.facts())
        if swapped := swapped_steps(identity.fingerprint, new):
            raise ConfigError(
                f"{place} belongs to another flow: the unnamed step {swapped[0]!r} has changed places with another, "
                f"and would get its state. {OR_UPGRADE}"
            )
        identity.fingerprint = new
        return
    plan, drop = stored_plan(identity), request.drop
    if is_repeated(identity, new, drop):
        log.warning("%s", DROPPED_BEFORE)
        drop = ()
    upgrade = plan_upgrade_of(identity, new, drop)
    if upgrade.changes_graph:
        _check_graph_change(identity, new, plan, upgrade)
        identity.proposal = ProposedGraph(new, drop)
    else:
        identity.first_outline, identity.fingerprint = identity.outline, new
    identity.upgraded_at = now


def refusal_of(upgrade: UpgradePlan) -> ConfigError:
    reasons = "".join(f"\n  {refusal.reason}" for refusal in upgrade.refusals)
    return ConfigError(f"the upgrade is refused, and nothing has been changed:{reasons}")


def _check_graph_change(identity: NodeIdentity, new: Fingerprint, plan: Plan, upgrade: UpgradePlan) -> None:
    """A node without a part in the run may have been off for long, so only the plans that it hears can refuse it.

    Any other has taken part in the stop, though it may have been killed before it heard that the stop was complete.
    """
    is_coordinator = identity.coordinator == identity.node
    if not is_coordinator and not plan.grants_to(identity.store_id):
        return
    if upgrade.refusals:
        raise refusal_of(upgrade)
    if plan.stop is None or (is_coordinator and len(plan.voters) <= 1 and not plan.is_stopped):
        found = differences(new.shape(), identity.fingerprint.shape(), "in the stored state")
        if_replaced = (
            ". If this node was replaced before that stop, delete its state directory" if plan.replicas else ""
        )
        raise ConfigError(f"this upgrade changes the graph{f' ({found})' if found else ''}; {NEEDS_STOP}{if_replaced}")


def _is_same(one: Fingerprint, other: Fingerprint) -> bool:
    return not differences(one.facts(), other.facts(), "")
