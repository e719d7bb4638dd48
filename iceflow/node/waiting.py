"""Saying in the log whom a node is waiting for."""

import logging
from collections import deque
from collections.abc import Iterable

from iceflow.cluster.plan.placement import first_source, may_found
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm, Clock
from iceflow.node.node import Node

log = logging.getLogger("iceflow")

_LOOK_SECONDS = 1.0
_LONGEST_SILENCE = 300.0
_BURST_LINES, _BURST_SECONDS = 6, 30.0  # the most, however often what it awaits changes


def awaited(node: Node) -> list[str]:
    membership = node.membership
    if membership is None:
        return [_a_run(node) if node.connected else "the forwarder"]
    if node.ending() is not False:
        return []
    waits = []
    if membership.flowgraph.run is None:
        waits.append(f"the founder, node {membership.coordinator_node!r}")
    elif unplaced := membership.unplaced:
        granting = (
            ""
            if membership.coordinator_node == node.settings.name
            else f" by the founder, node {membership.coordinator_node!r}"
        )
        waits.append(f"a node to be granted {_some(_meant(node, i) for i in unplaced)}{granting}")

    def where(instance: InstanceId) -> str:
        return f"{instance} on node {membership.host(instance)!r}"

    for instance in node.instances.values():
        others = {i: why for i, why in instance.awaited().items() if membership.host(i) and i not in node.instances}
        if others:
            waits.append(f"{_some(f'{where(i)} {why}' for i, why in others.items())} (for {instance.id})")
    if moving := membership.plans.moving:
        waits.append(f"{_some(map(where, moving))} to arrive there")
    if membership.plan.rescale is not None and (unsettled := membership.plans.unsettled):
        waits.append(f"{_some(map(where, unsettled))} in the rescaling of {membership.plan.rescale.actor!r}")
    if not waits and all(instance.checkpoint.finished or not instance.active for instance in node.instances.values()):
        waits.append(f"{_some(map(where, membership.unfinished))} to finish")
    return waits


def _a_run(node: Node) -> str:
    if may_found(node.graph, node.settings.offer, node.settings.reserved):
        return "a run to join; if none answers, this node founds one"
    return f"a run to join; it is founded by the node that hosts {_meant(node, first_source(node.graph))}"


def _meant(node: Node, instance: InstanceId) -> str:
    host = node.settings.reserved.get(instance)
    return str(instance) if host is None else f"{instance} (meant for node {host!r})"


def _some(items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed[:6]) + (f" and {len(listed) - 6} more" if len(listed) > 6 else "")


class WaitingLog:
    """Logs a wait once the node has got nowhere for a second, then less and less often, and once more when it ends.

    So the last of these lines always describes the present, which the testbed relies on to explain a time-out.
    """

    def __init__(self, node: Node, clock: Clock) -> None:
        self._node = node
        self._clock = clock
        self._records = 0
        self._said: list[str] = []
        self._silence = self._again_at = 0.0
        self._lines: deque[float] = deque(maxlen=_BURST_LINES)  # when the last ones were logged
        self._alarm = Alarm(clock, self._look)
        self._alarm.within(_LOOK_SECONDS)

    def close(self) -> None:
        self._alarm.cancel()

    def _look(self) -> None:
        self._alarm.within(_LOOK_SECONDS)
        before = self._records
        self._records = sum(i.checkpoint.records_in + i.checkpoint.records_out for i in self._node.instances.values())
        waits = awaited(self._node) if self._records == before else []
        now = self._clock.now()
        may_log = len(self._lines) < _BURST_LINES or now >= self._lines[0] + _BURST_SECONDS
        if may_log and waits and (waits != self._said or now >= self._again_at):
            self._lines.append(now)
            self._silence = min(2 * self._silence, _LONGEST_SILENCE) if waits == self._said else 10.0
            self._said, self._again_at = waits, now + self._silence
            log.info("awaiting %s", "; ".join(waits))
        elif self._said and waits != self._said:
            self._said = []
            log.info("that wait is over")
