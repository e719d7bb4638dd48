"""The coordinator's part in `iceflow stop`: it finds out when no record is on its way, and later lets the run go on.

While the plan has a stop, instances act only on input. The coordinator asks all nodes again and again. If every
instance was at rest in two surveys in a row, and had taken and sent nothing between them, then there was a moment at
which all were at rest with all their output acknowledged. Nothing can have happened since.

A stop lasts only while its admin keeps asking. So a command that is killed does not leave the sources paused.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from iceflow.cluster.coordination.changes import ClusterView, NotYet
from iceflow.cluster.plan.operations import StepAtRest, Stop
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.cluster.status import Statuses, Survey
from iceflow.cluster.upgrading.editions import next_edition
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.runtime.key_types import MIXED

log = logging.getLogger("iceflow")

_WANTED_SECONDS = 8.0  # longer than an admin waits for one reply
_SURVEY_PAUSE_SECONDS = 0.05


def require_all_running(view: ClusterView) -> None:
    view.require_up(view.plan.owners)
    if absent := sorted(view.plan.owners.keys() - view.instance_statuses().keys()):
        raise NotYet(
            f"{absent[0]} is not running on its node, {view.plan.owners[absent[0]].node!r}; see `iceflow status`"
        )


def plan_stop(view: ClusterView) -> Plan:
    require_all_running(view)
    return replace(view.plan, stop=Stop(view.plan.version + 1))


def dissenters(plans: PlanTracker) -> dict[str, bool]:
    """Return the nodes that a stopped run waits for, each with whether it is back, but with another graph than this."""
    plan, me, members = plans.current, plans.replica.identity, plans.replica.flowgraph.members
    own, needed = members[me.store_id].vote, {owner.store_id: owner.node for owner in plan.owners.values()}
    needed |= {b.store_id: b.node for owner in plan.owners.values() for b in owner.backups if b.is_current}
    needed |= {member.store_id: member.node for member in plans.members if member.node == me.coordinator}
    votes = {node: members[store].vote if store in members else None for store, node in needed.items()}
    return {
        node: bool(vote and own and vote.stop == own.stop) for node, vote in votes.items() if not own or vote != own
    }


class Stopper:
    """Carries out the stop that is in the plan. `issue` proposes the next plan."""

    def __init__(self, plans: PlanTracker, issue: Callable[[Plan], None]) -> None:
        self.unrested: list[InstanceId] = []  # in the last survey
        self._plans = plans
        self._issue = issue
        self._clock = plans.replica.network.clock
        self._wanted_until = -math.inf
        self._asking = Alarm(self._clock, self._ask)
        self._survey: Survey | None = None
        self._last_seen: tuple[int, dict[InstanceId, int]] | None = None  # the plan's version, and each one's entries

    def note_wanted(self) -> None:
        self._wanted_until = self._clock.now() + _WANTED_SECONDS

    def review(self) -> None:
        plan, identity = self._plans.current, self._plans.replica.identity
        if not plan.is_stopped:
            if self._survey is None:
                self._asking.within(_SURVEY_PAUSE_SECONDS)
        elif not dissenters(self._plans):
            log.info("all nodes are back, so the run goes on%s", " with its new graph" if identity.proposal else "")
            self._issue(next_edition(identity, plan) if identity.proposal else replace(plan, stop=None))

    def close(self) -> None:
        self._asking.cancel()
        if self._survey is not None:
            self._survey.cancel()

    def _ask(self) -> None:
        plan = self._plans.current
        if plan.stop is None or plan.is_stopped:
            return
        if self._clock.now() > self._wanted_until:
            log.warning("the stop is called off, since the command that asked for it has ended or lost touch")
            self._issue(replace(plan, stop=None))
            return
        nodes = sorted({owner.node for owner in plan.owners.values()})
        self._survey = Survey(self._plans.replica.network, nodes, self._on_statuses)

    def _on_statuses(self, statuses: Statuses) -> None:
        plan, self._survey = self._plans.current, None
        if plan.stop is None or plan.is_stopped:  # a proposal has won meanwhile
            return
        answers = [status for status in statuses.values() if status and status.get("plan_version") == plan.version]
        rows = {InstanceId(row["actor"], row["instance"]): row for status in answers for row in status["instances"]}
        self.unrested = [instance for instance in plan.owners if not rows.get(instance, {}).get("at_rest")]
        seen = None if self.unrested else (plan.version, {i: rows[i]["at_rest"]["entries"] for i in plan.owners})
        seen_before, self._last_seen = self._last_seen, seen
        if seen is not None and seen == seen_before:
            log.info("the run has stopped")
            self._issue(replace(plan, stop=replace(plan.stop, steps=_steps_at_rest(plan, rows))))
            return
        if any(status.get("awaits_next_plan") for status in answers):
            self._issue(plan)
        self._asking.within(0 if seen else _SURVEY_PAUSE_SECONDS)


def _steps_at_rest(plan: Plan, rows: dict[InstanceId, dict[str, Any]]) -> dict[str, StepAtRest]:
    steps = {}
    for actor in plan.counts:
        own = [rows[instance] for instance in plan.ids if instance.actor == actor]
        types = {row["at_rest"]["key_types"].get(actor) for row in rows.values()} - {None}
        steps[actor] = StepAtRest(
            max(row["at_rest"]["epoch"] for row in own),
            max(row["at_rest"]["watermark"] for row in own),
            any(row["done"] for row in own),
            MIXED if len(types) > 1 else next(iter(types), None),
            any(row["at_rest"]["holds_records"] for row in own),
            max(row["at_rest"]["first_epoch"] for row in own),
        )
    return steps
