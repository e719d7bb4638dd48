"""Automatic scaling: the founder looks at all nodes each second, and carries out what each actor's policy decides.

It stores nothing. A new founder, or one that has restarted, starts from the plan's counts and measures afresh.
"""

import logging
from collections.abc import Callable
from functools import partial

from iceflow.cluster.coordination.coordinator import Coordinator
from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.report import Statuses, Survey, make_report
from iceflow.cluster.scaling.load import Stalls, load_of
from iceflow.cluster.scaling.policy import Decision, Policy
from iceflow.model.graph import Graph
from iceflow.monitor.analysis.rates import rates_between
from iceflow.monitor.figures import some
from iceflow.monitor.report_rows import Report
from iceflow.net.clock import Alarm
from iceflow.stream.protocol.run_network import RunNetwork

log = logging.getLogger("iceflow")

_LOOK_SECONDS = 1.0
_FIRST_SECONDS = 2.0  # a short run is over before it is looked at


class Autoscaler:
    def __init__(self, network: RunNetwork, graph: Graph, founder: Coordinator, has_ended: Callable[[], bool]) -> None:
        self._network = network
        self._run = GraphOutline.of(graph)
        self._founder = founder
        self._has_ended = has_ended
        # Of two that are saturated, the later one would soon block the earlier, so it comes first.
        self._policies = {spec.name: Policy(spec.instances, spec.max_instances) for spec in reversed(graph.elastic)}
        self._stalls = Stalls()
        self._nodes: list[str] = []
        self._version = 0  # of the plan when the nodes were last asked
        self._report: Report | None = None
        self._survey: Survey | None = None
        self._said: dict[str, str] = {}  # what was last logged about each subject
        self._alarm = Alarm(network.clock, self._look)
        self._alarm.within(_FIRST_SECONDS)

    def close(self) -> None:
        self._alarm.cancel()
        if self._survey is not None:
            self._survey.cancel()

    def _look(self) -> None:
        network, founder = self._network, self._founder
        self._alarm.within(_LOOK_SECONDS)
        if self._survey is not None:
            return
        if founder.busy or self._has_ended() or self._policies.keys() <= set(founder.plan.pinned):
            self._forget()
            return
        if founder.plan.version != self._version:
            self._forget()
        if (nodes := list(founder.members)) != self._nodes:
            for policy in self._policies.values():
                policy.try_again()
        self._nodes, self._version = nodes, founder.plan.version
        self._survey = Survey(network.endpoint, network.trust, network.names, nodes, self._on_statuses)

    def _on_statuses(self, statuses: Statuses) -> None:
        self._survey, founder = None, self._founder
        if founder.busy or founder.plan.version != self._version:
            self._forget()
        elif down := [node for node, status in statuses.items() if not status]:
            self._say("", f"nothing is scaled automatically while node {down[0]!r} does not answer")
            self._forget()
        else:
            before, self._report = self._report, make_report("", self._run, founder.plan, statuses)
            if before is not None:
                self._consider(before, self._report)

    def _consider(self, before: Report, after: Report) -> None:
        rates, plan, now = rates_between(before, after), self._founder.plan, self._network.clock.now()
        if stalled := self._stalls.find(rates):
            self._say("", f"nothing is scaled automatically while {stalled} commits none of its input")
        else:
            self._said.pop("", None)
        sound = not stalled and all(actor.measured for actor in rates.actors.values())
        for actor, policy in self._policies.items():
            load = load_of(actor, before, after, rates) if sound and actor not in plan.pinned else None
            if load is None:
                policy.forget()
            elif (decision := policy.decide(now, load)) is None:
                continue
            elif decision.instances == (count := plan.counts[actor]):
                self._say(actor, f"{actor} stays at {some(count, 'instance')}: {decision.reason}")
            else:
                done = partial(self._on_verdict, actor, count, decision)
                self._founder.scale(actor, decision.instances, done, pin=False)
                return

    def _on_verdict(self, actor: str, count: int, decision: Decision, refused: str | None) -> None:
        if refused is None:
            self._said.pop(actor, None)
            log.info("scaling %s from %d to %d: %s", actor, count, decision.instances, decision.reason)
        else:
            self._policies[actor].refused(self._network.clock.now())
            self._say(actor, f"{actor} cannot be scaled automatically: {refused}", logging.WARNING)

    def _forget(self) -> None:
        self._report = None
        for policy in self._policies.values():
            policy.forget()

    def _say(self, subject: str, text: str, level: int = logging.INFO) -> None:
        if self._said.get(subject) != text:
            self._said[subject] = text
            log.log(level, "%s", text)
