"""Logging what a node is waiting for, so that a user can tell why a flow makes no progress."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable

from iceflow.cluster.coordination.stopping import dissenters
from iceflow.cluster.membership.membership import Membership
from iceflow.cluster.plan.placement import first_source, may_create_run
from iceflow.model.graph import InstanceId
from iceflow.model.labels import Labels, the_labels
from iceflow.net.clock import Alarm
from iceflow.node.node import Node

log = logging.getLogger("iceflow")

_LOOK_SECONDS = 1.0
_MIN_REPEAT_SECONDS, _MAX_REPEAT_SECONDS = 10.0, 300.0  # the same wait is logged at doubling intervals
_BURST_LINES, _BURST_SECONDS = 6, 30.0  # at most this many lines in this time, however often the wait changes
_MAX_LISTED = 6


def awaited(node: Node) -> list[str]:
    """Describe each thing that the node is waiting for, in a phrase that can follow "awaiting"."""
    membership = node.membership
    if membership is None:
        return [_describe_search(node) if node.endpoint.connected else "the forwarder"]
    if node.ending() is not False or node.is_stopped:
        return []
    if membership.plan.stop is not None or not membership.resumption.may_host:
        return [_describe_stop(membership)]
    if outdated := membership.outdated:
        return [f"the upgrade of {_list_some(f'node {name!r}' for name in outdated)}"]
    if for_labels := _awaited_labels(node):
        return for_labels  # all other waits would follow from these, or would hide them
    waits, plans, hosts = [], membership.plans, membership.network.hosts
    if membership.flowgraph.outline is None:
        waits.append(f"the coordinator, node {membership.identity.coordinator!r}")
    elif unplaced := plans.unplaced:
        waits.append(_describe_grant(node, (), [_with_reservation(node, instance) for instance in unplaced]))

    def where(instance: InstanceId) -> str:
        return f"{instance} on node {hosts.get(instance)!r}"

    for instance in node.instances.values():
        if unready := instance.start_gate.awaited:
            starting = (where(i) if hosts.get(i) else str(i) for i in unready)
            waits.append(f'{_list_some(starting)} to start (for {instance.id}, which has start="ready")')
            continue
        others = {i: why for i, why in instance.awaited().items() if hosts.get(i) and i not in node.instances}
        if others:
            waits.append(f"{_list_some(f'{where(i)} {why}' for i, why in others.items())} (for {instance.id})")
    for copied, nodes in node.awaited_backups.items():
        waits.append(f"the backup of {copied} on {_list_some(f'node {name!r}' for name in nodes)}")
    if moving := plans.moving:
        waits.append(f"the move of {_list_some(map(where, moving))}, or of a backup")
    if membership.voting.is_proposing:
        waits.append(f"a majority of {_list_some(f'node {name!r}' for name in plans.current.voters.values())} to vote")
    if membership.plan.rescale is not None and (unsettled := plans.unsettled):
        waits.append(f"{_list_some(map(where, unsettled))} in the rescaling of {membership.plan.rescale.actor!r}")
    idle = all(instance.checkpoint.finished or not instance.active for instance in node.instances.values())
    if idle and not waits and not node.flow_is_endless:
        waits.append(f"{_list_some(map(where, plans.current.unfinished(membership.flowgraph)))} to finish")
    return waits


def _describe_stop(membership: Membership) -> str:
    if membership.plan.is_stopped and (nodes := dissenters(membership.plans)):
        others = (
            f"node {name!r}" + (", which has another graph," if is_back else "") for name, is_back in nodes.items()
        )
        return f"{_list_some(others)} to be started with this graph, since the run was stopped"
    if membership.coordinator is not None and (unrested := membership.coordinator.stopper.unrested):
        return f"{_list_some(map(str, unrested))} to come to rest, since the run is being stopped"
    return f"the coordinator, node {membership.identity.coordinator!r}, to complete a stop or to let the run go on"


def _awaited_labels(node: Node) -> list[str]:
    """Describe the instances that have no node to run on, provided that any of them requires labels."""
    membership = node.membership
    if membership is None or membership.flowgraph.outline is None or node.ending() is not False or membership.plan.stop:
        return []
    plans, by_labels = membership.plans, defaultdict(list)
    for instance in plans.unplaced:
        by_labels[node.graph.actors[instance.actor].requires].append(_with_reservation(node, instance))
    for instance, lacking in plans.misplaced.items():
        place = f"{instance} (its node {plans.current.owners[instance].node!r} lacks {the_labels(lacking)})"
        by_labels[node.graph.actors[instance.actor].requires].append(place)
    return [_describe_grant(node, *group) for group in by_labels.items()] if any(by_labels) else []


def _describe_grant(node: Node, labels: Labels, instances: list[str]) -> str:
    assert node.membership is not None
    coordinator = node.membership.identity.coordinator
    granting = "" if coordinator == node.settings.name else f" by the coordinator, node {coordinator!r}"
    return f"a node {f'with {the_labels(labels)} ' if labels else ''}to be granted {_list_some(instances)}{granting}"


def _describe_search(node: Node) -> str:
    if node.hello.awaits_replacement:
        return (
            f"the replacement of the node {node.settings.name!r} that the run has, with another state directory; a "
            f"majority does that by itself, and otherwise `iceflow replace` does"
        )
    if may_create_run(node.graph, node.settings.offer, node.settings.reserved) and node.hello.awaited_nodes:
        unheard = _list_some(f"node {name!r}" for name in node.hello.awaited_nodes)
        return f"a run to join, or most of the config's nodes to found one with; it does not hear {unheard}"
    if may_create_run(node.graph, node.settings.offer, node.settings.reserved):
        return "a run to join; if none answers, this node founds one"
    source = first_source(node.graph)
    labels = node.graph.actors[source.actor].requires
    needs = f", which requires {the_labels(labels)}" if labels else ""
    return f"a run to join; it is founded by the node that hosts {_with_reservation(node, source)}{needs}"


def _with_reservation(node: Node, instance: InstanceId) -> str:
    host = node.settings.reserved.get(instance)
    return str(instance) if host is None else f"{instance} (meant for node {host!r})"


def _list_some(items: Iterable[str]) -> str:
    listed = list(items)
    hidden = len(listed) - _MAX_LISTED
    return ", ".join(listed[:_MAX_LISTED]) + (f" and {hidden} more" if hidden > 0 else "")


class WaitingLog:
    """Logs a wait when the node has handled no record for a second, then less and less often, and when it ends.

    A wait for labels is logged even while records flow, since they only fill a buffer.

    So the last such line in a log describes the present. The testbed relies on that to explain a time-out.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._records = 0
        self._logged: list[str] = []
        self._repeat = self._again_at = 0.0
        self._lines: deque[float] = deque(maxlen=_BURST_LINES)  # when the latest lines were logged
        self._alarm = Alarm(node.endpoint.clock, self._look)
        self._alarm.within(_LOOK_SECONDS)

    def close(self) -> None:
        self._alarm.cancel()

    def _look(self) -> None:
        self._alarm.within(_LOOK_SECONDS)
        before = self._records
        self._records = sum(i.checkpoint.records_in + i.checkpoint.records_out for i in self._node.instances.values())
        waits = awaited(self._node) if self._records == before else _awaited_labels(self._node)
        now = self._node.endpoint.clock.now()
        may_log = len(self._lines) < _BURST_LINES or now >= self._lines[0] + _BURST_SECONDS
        if may_log and waits and (waits != self._logged or now >= self._again_at):
            self._lines.append(now)
            self._repeat = min(2 * self._repeat, _MAX_REPEAT_SECONDS) if waits == self._logged else _MIN_REPEAT_SECONDS
            self._logged, self._again_at = waits, now + self._repeat
            log.info("awaiting %s", "; ".join(waits))
        elif self._logged and waits != self._logged:
            self._logged = []
            log.info("that wait is over")
