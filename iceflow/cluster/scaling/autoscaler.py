"""The autoscaler: each second the coordinator asks all nodes for their status, and acts on each actor's policy.

The autoscaler stores nothing. After a restart or a handover it starts from the plan's counts, and measures afresh.
"""

import logging
from collections.abc import Callable
from functools import partial

from iceflow.cluster.coordination.coordinator import Coordinator
from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.scaling.load import Stalls, load_of
from iceflow.cluster.scaling.policy import Decision, Policy
from iceflow.cluster.status import Statuses, Survey, make_report
from iceflow.model.graph import Graph
from iceflow.monitor.analysis.rates import rates_between
from iceflow.monitor.figures import some
from iceflow.monitor.report_rows import Report
from iceflow.net.clock import Alarm
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")

_INTERVAL_SECONDS = 1.0
_FIRST_SECONDS = 2.0  # the first measurement comes later, so that a short run ends without one
_WHOLE_FLOW = ""  # the subject of a log line that is about no one actor


class Autoscaler:
    """Rescales the actors that have a range of instance counts, one at a time."""

    def __init__(
        self, network: RunNetwork, graph: Graph, coordinator: Coordinator, has_ended: Callable[[], bool]
    ) -> None:
        self._network = network
        self._outline = GraphOutline.of(graph)
        self._coordinator = coordinator
        self._has_ended = has_ended
        # If two actors are saturated, the downstream one would soon block the other, so it is considered first.
        self._policies = {spec.name: Policy(*spec.limits) for spec in reversed(graph.elastic)}
        self._stalls = Stalls()
        self._nodes: list[str] = []  # the members when they were last asked
        self._version = 0  # of the plan at that time
        self._report: Report | None = None
        self._survey: Survey | None = None
        self._logged: dict[str, str] = {}  # the last line about each subject
        self._alarm = Alarm(network.clock, self._measure)
        self._alarm.within(_FIRST_SECONDS)

    def close(self) -> None:
        self._alarm.cancel()
        if self._survey is not None:
            self._survey.cancel()

    def _measure(self) -> None:
        network, coordinator = self._network, self._coordinator
        self._alarm.within(_INTERVAL_SECONDS)
        if self._survey is not None:
            return
        if coordinator.busy or self._has_ended() or self._policies.keys() <= set(coordinator.plan.pinned):
            self._forget_measurements()
            return
        if coordinator.plan.version != self._version:
            self._forget_measurements()
        if (nodes := list(coordinator.members)) != self._nodes:
            for policy in self._policies.values():
                policy.try_again()
        self._nodes, self._version = nodes, coordinator.plan.version
        self._survey = Survey(network, nodes, self._on_statuses)

    def _on_statuses(self, statuses: Statuses) -> None:
        self._survey, coordinator = None, self._coordinator
        if coordinator.busy or coordinator.plan.version != self._version:
            self._forget_measurements()
        elif down := [node for node, status in statuses.items() if not status]:
            self._log_once(_WHOLE_FLOW, f"nothing is scaled automatically while node {down[0]!r} does not answer")
            self._forget_measurements()
        else:
            before, self._report = self._report, make_report("", self._outline, coordinator.plan, statuses)
            if before is not None:
                self._decide(before, self._report)

    def _decide(self, before: Report, after: Report) -> None:
        rates, plan, now = rates_between(before, after), self._coordinator.plan, self._network.clock.now()
        if stalled := self._stalls.find(rates):
            self._log_once(_WHOLE_FLOW, f"nothing is scaled automatically while {stalled} commits none of its input")
        else:
            self._logged.pop(_WHOLE_FLOW, None)
        reliable = not stalled and all(actor.measured for actor in rates.actors.values())
        for actor, policy in self._policies.items():
            load = load_of(actor, before, after, rates) if reliable and actor not in plan.pinned else None
            if load is None:
                policy.forget()
            elif (decision := policy.decide(now, load)) is None:
                continue
            elif decision.instances == (count := plan.counts[actor]):
                self._log_once(actor, f"{actor} stays at {some(count, 'instance')}: {decision.reason}")
            else:
                done = partial(self._on_reply, actor, count, decision)
                self._coordinator.scale(actor, decision.instances, done, pin=False)
                return

    def _on_reply(self, actor: str, count: int, decision: Decision, refused: str | None) -> None:
        if refused is None:
            self._logged.pop(actor, None)
            log.info("scaling %s from %d to %d: %s", actor, count, decision.instances, decision.reason)
        else:
            self._policies[actor].refused(self._network.clock.now())
            self._log_once(actor, f"{actor} cannot be scaled automatically: {refused}", logging.WARNING)

    def _forget_measurements(self) -> None:
        self._report = None
        for policy in self._policies.values():
            policy.forget()

    def _log_once(self, subject: str, text: str, level: int = logging.INFO) -> None:
        if self._logged.get(subject) != text:
            self._logged[subject] = text
            log.log(level, "%s", text)
