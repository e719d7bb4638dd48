"""Finds what limits a flow, and says it in one sentence.

A busy instance need not be the bottleneck: under a light load, batches get smaller until the instance is busy anyway.
So the search starts from standing queues, which are backlogs that do not drain. The consumer of such a queue is in one
of three states:

- blocked: the cause lies further downstream;
- busy: the consumer itself is the cause;
- starved, although data is waiting for it: the network is the cause.

If no queue stands, the limit is an actor that is still working on a complete epoch, the rounds of a loop, or a source.

If the report lists problems, the sentence names the first. So a flow with a problem is never said simply to keep up.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from iceflow.model.labels import the_labels
from iceflow.model.tags import MAX_EPOCH
from iceflow.monitor.analysis.rates import InstanceRates, Rates, StreamRates
from iceflow.monitor.figures import listed, short_number, short_time, some
from iceflow.monitor.health import awaited_backups, awaited_instances, describe
from iceflow.monitor.report_rows import Report, rows_of

Cause: TypeAlias = Literal[
    "cpu", "waiting", "network", "down", "unplaced", "starting", "problem", "failed", "done", "none", "unknown"
]

# These five are shares: of an instance's time, or of the room in a queue.
_ALWAYS = 0.97
_SATURATED = 0.8
_MOSTLY = 0.5
_HELD_BACK = 0.25  # a producer that is blocked for this share of the time is slowed by its fullest queues
_AT_TIMES = 0.1
_STANDING_SECONDS = 1.5  # a queue stands if draining it would take longer than this, plus four round trips
_SKEWED = 1.4  # the load is called skewed if an instance gets this many times its even share


class Diagnosis(msgspec.Struct, frozen=True):
    """What limits a flow: a sentence for people, and the same facts as fields."""

    cause: Cause
    sentence: str
    actor: str | None = None  # the actor at fault; if the cause is the network, the actor that waits for it
    instance: int | None = None  # None if the actor's instances are all about equally busy
    nodes: tuple[str, ...] = ()
    edge: tuple[str, str] | None = None  # if the cause is the network: the source and target actors

    def as_json(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"nodes": list(self.nodes), "edge": self.edge and list(self.edge)}


class _Suspect(NamedTuple):
    """The consumer of a standing queue, if it is not itself blocked."""

    share: float  # of its time, that it is busy or starved
    instance: InstanceRates
    awaited: StreamRates | None = None  # if the instance is starved, the stream that it waits for


def diagnose(report: Report, rates: Rates) -> Diagnosis:
    """Find what limits the flow. `rates` must end at `report`, and should span a second or more."""
    if failures := report.get("failures"):
        return Diagnosis("failed", f"The flow has failed: {next(iter(failures[0].strip().splitlines()), '')}")
    problems = report.get("problems", ())
    if report["done"]:
        return Diagnosis("done", f"The flow is done, but {_trouble(problems)}" if problems else "The flow is done.")
    if missing := _missing(report, rates):
        return missing
    limit = _starting(report) or _limit(rates)
    if not problems:
        return limit
    stalls = [problem for problem in problems if problem["kind"] == "stalled"]
    has_bottleneck = limit.actor is not None and not _is_source(rates, limit.actor)
    if limit.cause in ("network", "starting") or (has_bottleneck and not stalls):
        return replace(limit, sentence=f"{limit.sentence} The flow also {_trouble(problems)}")
    problems = [*stalls, *(problem for problem in problems if problem["kind"] != "stalled")]
    step, node = problems[0]["step"], problems[0]["node"]
    actor = step if step in rates.actors else None
    return Diagnosis("problem", f"The flow {_trouble(problems)}", actor, None, (node,) if node else ())


def _trouble(problems: Sequence[Mapping[str, Any]]) -> str:
    lead = "a problem" if len(problems) == 1 else f"{some(len(problems), 'problem')}, the first"
    return f"has {lead} {'in' if problems[0]['step'] else 'on'} {describe(problems[0])}."


def _limit(rates: Rates) -> Diagnosis:
    if found := _behind_a_queue(rates):
        return found
    if not all(actor.measured for actor in rates.actors.values()):
        return Diagnosis("unknown", "It is too early to tell: some instances have only just started.")
    return _on_a_complete_epoch(rates) or _in_a_loop(rates) or _at_a_source(rates) or _keeps_up(rates)


def _missing(report: Report, rates: Rates) -> Diagnosis | None:
    """Blame a node that is down, or an instance that no node hosts, if there is one."""
    owners = awaited_instances(report)
    hosts = owners or awaited_backups(report)
    lost = list(hosts)
    if lost and not any(node["alive"] for node in report["nodes"].values()):
        sentence = "No node answers: the application has ended, or is out of reach."
        return Diagnosis("down", sentence, nodes=tuple(report["nodes"]))
    if lost:
        nodes = tuple(dict.fromkeys(hosts.values()))
        who = f"Node {nodes[0]} is" if len(nodes) == 1 else f"Nodes {listed(nodes)} are"
        sentence = (
            f"{who} down or out of reach, so the flow waits for {'' if owners else 'a backup of '}{listed(lost)}."
        )
        return Diagnosis("down", sentence, *lost[0], nodes)
    unplaced = [i.id for i in rates.instances.values() if i.state == "unplaced"]
    by_labels: dict[tuple[str, ...], list[object]] = {}
    for instance in sorted(unplaced, key=lambda instance: not _requires(report, instance.actor)):
        by_labels.setdefault(_requires(report, instance.actor), []).append(instance)
    waits = [
        f"a node {f'with {the_labels(labels)} ' if labels else ''}to host {listed(instances)}"
        for labels, instances in by_labels.items()
    ]
    return Diagnosis("unplaced", f"The flow waits for {', and for '.join(waits)}.", *unplaced[0]) if waits else None


def _requires(report: Report, actor: str) -> tuple[str, ...]:
    return tuple(report["actors"][actor].get("requires", ()))


def _starting(report: Report) -> Diagnosis | None:
    """Say what the sources with `start="ready"` are waiting for, if any is."""
    waiting = {source: awaited for source, row in rows_of(report).items() if (awaited := row.get("awaits_start_of"))}
    if not waiting:
        return None
    awaited = list(dict.fromkeys(instance for instances in waiting.values() for instance in instances))
    sentence = f"The flow waits for {listed(awaited)} to start, before it reads {listed(list(waiting))}."
    return Diagnosis("starting", sentence, *next(iter(waiting)))


def _behind_a_queue(rates: Rates) -> Diagnosis | None:
    """Blame the consumer of a standing queue, or the network on the way to it."""
    suspects = []
    for stream in (stream for edge in rates.edges for stream in edge.streams):
        consumer = rates.instances.get(stream.consumer)
        if consumer is None or consumer.state != "running" or not consumer.measured or not _stands(stream, rates):
            continue
        if consumer.starved >= _MOSTLY:
            suspects.append(_Suspect(consumer.starved, consumer, stream))
        elif consumer.busy > consumer.blocked:
            suspects.append(_Suspect(consumer.busy, consumer))
    if not suspects:
        return None
    # Of two saturated actors, blame the one downstream: it will block the other once the queue between them is full.
    saturated = [suspect for suspect in suspects if suspect.share >= _SATURATED]
    actors = {suspect.instance.id.actor for suspect in saturated}
    last = [s for s in saturated if not actors & _reachable(rates, s.instance.id.actor, feedback=False)]
    worst = max(last or suspects, key=lambda s: (round(s.share, 1), s.awaited.delay if s.awaited else math.inf))
    if worst.awaited is None:
        alike = [s.instance for s in suspects if s.instance.id.actor == worst.instance.id.actor and not s.awaited]
        return _own_work(rates, max(alike, key=lambda instance: instance.busy))
    waits = f"{worst.instance.id} waits {worst.share:.0%} of the time for data that {worst.awaited.producer} has ready"
    return _network(rates, worst.awaited, waits)


def _stands(stream: StreamRates, rates: Rates) -> bool:
    """Whether the stream's backlog is a standing queue, and not just a burst."""
    producer = rates.instances.get(stream.producer)
    if producer is None:
        return False
    busy = rates.instances[stream.consumer].busy
    least, most = sorted((stream.fill, stream.earlier_fill))
    drains_slowly = stream.delay > max(_STANDING_SECONDS + 4 * stream.round_trip, producer.seconds)
    blocks_at_times = most >= _MOSTLY and busy >= _SATURATED and producer.blocked >= _AT_TIMES
    stays_half_full = least >= _MOSTLY and (busy >= _ALWAYS or producer.blocked >= _HELD_BACK)
    return drains_slowly or blocks_at_times or stays_half_full or least >= 1


def _on_a_complete_epoch(rates: Rates) -> Diagnosis | None:
    """Blame a saturated instance that is still working on an epoch whose input has all arrived."""
    working = [
        instance
        for instance in _running(rates, rates.actors)
        if instance.busy >= _SATURATED and not _is_source(rates, instance.id.actor)
        if _lags(rates, _loop_of(rates, instance.id.actor) or {instance.id.actor})
    ]
    return _own_work(rates, max(working, key=lambda instance: instance.busy)) if working else None


def _in_a_loop(rates: Rates) -> Diagnosis | None:
    """Blame a loop that lags behind its input: either its busiest member, or the network between its members.

    The members take turns, so none of them need be saturated. A round takes the sum of their work and of the network's
    delays.
    """
    for loop in dict.fromkeys(frozenset(_loop_of(rates, actor)) for actor in rates.actors):
        members = _running(rates, loop)
        if not members or not _lags(rates, loop):
            continue
        busiest = max(members, key=lambda instance: instance.busy)
        working = sum(max((i.busy for i in members if i.id.actor == actor), default=0.0) for actor in loop)
        streams = [s for edge in rates.edges if {edge.source, edge.target} <= loop for s in edge.streams]
        streams = [s for s in streams if s.producer in rates.instances and len(_nodes_of(rates, s)) == 2]
        if working >= _MOSTLY or not streams:
            return _own_work(rates, busiest, " of its loop")
        names = listed([actor for actor in rates.actors if actor in loop])
        slowest = max(streams, key=lambda stream: (stream.trouble is not None, stream.round_trip, stream.records))
        return _network(rates, slowest, f"the loop of {names} waits {1 - working:.0%} of the time between its steps")
    return None


def _at_a_source(rates: Rates) -> Diagnosis | None:
    """Blame a source that reads as fast as it can and is hardly ever blocked."""
    sources = _running(rates, [actor for actor in rates.actors if _is_source(rates, actor)])
    reading = [source for source in sources if source.busy >= _SATURATED and source.blocked < _AT_TIMES]
    reading = [source for source in reading if source.records_out or _cause_of_work(rates, source)[0] == "cpu"]
    if not reading:
        return None
    source = max(reading, key=lambda instance: (_cause_of_work(rates, instance)[0] == "cpu", instance.busy))
    cause, how = _cause_of_work(rates, source)
    sentence = (
        f"The source {source.id} on node {source.node} sets the pace, at {short_number(source.records_out)} records/s, "
        f"and the rest keeps up: it is busy {source.busy:.0%} of the time, {how}."
    )
    return Diagnosis(cause, sentence, *source.id, (str(source.node),))


def _keeps_up(rates: Rates) -> Diagnosis:
    if blocked := [i for i in _running(rates, rates.actors) if i.blocked >= _MOSTLY]:
        held = f"{blocked[-1].id} is blocked {blocked[-1].blocked:.0%} of the time"
        return Diagnosis("unknown", f"{held}, but no queue has stood long enough to show the cause.")
    rate = sum(actor.records_out for name, actor in rates.actors.items() if _is_source(rates, name))
    if not rate:
        return Diagnosis("none", "The flow keeps up; no input is arriving.")
    return Diagnosis("none", f"The flow keeps up with its input of {short_number(rate)} records/s.")


def _own_work(rates: Rates, instance: InstanceRates, of: str = "") -> Diagnosis:
    """Blame an instance, or its whole actor if the other instances are nearly as busy."""
    actor, (cause, how) = rates.actors[instance.id.actor], _cause_of_work(rates, instance)
    others = [i for i in _running(rates, [actor.name]) if i is not instance]
    rest = sum(i.busy for i in others) / (len(others) or 1)
    if others and min(i.busy for i in others) >= 0.75 * instance.busy:
        busy = f"its {len(others) + 1} instances are busy {actor.busy:.0%} of the time"
        nodes = tuple(dict.fromkeys(str(i.node) for i in (instance, *others)))
        return Diagnosis(cause, f"{actor.name} is the bottleneck{of}: {busy}, {how}.", actor.name, None, nodes)
    contrast = f" (the other {'instances' if len(others) > 1 else 'instance'} {rest:.0%})" if others else ""
    sentence = f"{instance.id} on node {instance.node} is the bottleneck{of}: "
    sentence += f"it is busy {instance.busy:.0%} of the time{contrast}, {how}"
    if (taken := instance.records_in / (actor.records_in or 1)) * (len(others) + 1) >= _SKEWED:
        sentence += f"; the load is skewed, and it gets {taken:.0%} of the records"
    return Diagnosis(cause, f"{sentence}.", *instance.id, (str(instance.node),))


def _cause_of_work(rates: Rates, instance: InstanceRates) -> tuple[Cause, str]:
    """Tell whether a busy instance is computing or waiting, and return words for that.

    The CPU time of the instance's own thread can mislead. The threads of a process take turns at the interpreter, and
    the user's code may compute in other threads. So the CPU time of the whole process counts too.
    """
    own = instance.cpu or 0.0
    if own >= _MOSTLY * instance.busy > 0:
        return "cpu", "limited by CPU"
    beside = sum(i.cpu or 0.0 for i in rates.instances.values() if i.node == instance.node and i is not instance)
    process = max(rates.node_cpu.get(str(instance.node), 0.0), own + beside)
    if process >= _SATURATED and (own >= 0.15 or beside < 0.3):
        return "cpu", "limited by a CPU that it shares with others"
    return "waiting", "mostly waiting inside its code or for its disk"


def _network(rates: Rates, stream: StreamRates, symptom: str) -> Diagnosis:
    nodes = _nodes_of(rates, stream)
    way = (
        f"from node {nodes[0]} to node {nodes[1]}" if len(nodes) == 2 else f"between node {nodes[0]} and its forwarder"
    )
    facts = [f"round trip {short_time(stream.round_trip)}"] if stream.round_trip else []
    facts.append(f"{short_number(stream.retries)} retries/s" if stream.retries else "no retries")
    if stream.trouble and not stream.bytes:
        facts.append(f"nothing arrives: {stream.trouble}")
    facts += [
        f"node {n} uses {rates.node_cpu[n]:.0%} of a core" for n in nodes if rates.node_cpu.get(n, 0) >= _SATURATED
    ]
    sentence = f"The network {way} is the bottleneck: {symptom} ({', '.join(facts)})."
    return Diagnosis("network", sentence, *stream.consumer, nodes, (stream.producer.actor, stream.consumer.actor))


def _nodes_of(rates: Rates, stream: StreamRates) -> tuple[str, ...]:
    ends = (rates.instances.get(stream.producer), rates.instances.get(stream.consumer))
    return tuple(dict.fromkeys(str(end.node) for end in ends if end is not None))


def _lags(rates: Rates, actors: Collection[str]) -> bool:
    """Whether `actors` are still at an epoch whose input was already complete in the earlier report."""
    feeders = {edge.source for edge in rates.edges if edge.target in actors and edge.source not in actors}
    offered = [
        math.inf if i.earlier_state == "done" else i.earlier_frontier or 0
        for feeder in feeders
        for i in rates.actors[feeder].instances
    ]
    reached = [i.frontier for i in _running(rates, actors) if i.frontier is not None]
    return min(offered, default=math.inf) > min(reached, default=MAX_EPOCH)


def _running(rates: Rates, actors: Collection[str]) -> list[InstanceRates]:
    return [i for i in rates.instances.values() if i.id.actor in actors and i.state == "running" and i.measured]


def _is_source(rates: Rates, actor: str) -> bool:
    return not rates.edges_into(actor)


def _reachable(rates: Rates, start: str, *, feedback: bool) -> set[str]:
    found: set[str] = set()
    unseen = [start]
    while unseen:
        targets = {edge.target for edge in rates.edges_from(unseen.pop()) if feedback or not edge.feedback}
        unseen += targets - found
        found |= targets
    return found


def _loop_of(rates: Rates, actor: str) -> set[str]:
    """Return the actors on a cycle with this one, itself included. The set is empty if it is on no cycle."""
    after = _reachable(rates, actor, feedback=True)
    return {other for other in after if actor in _reachable(rates, other, feedback=True)} if actor in after else set()
