"""Asking nodes for their status, which is their instances' counts and their problems, and making a report of those.

The report is what `--report` and `iceflow status --json` write.

A status is passed on as a plain dict, because reports copy its instances' rows as they are, including fields that this
version does not know. The structs here only check a status, so declare in them every field that this version reads.
"""

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec.structs import replace

from iceflow.cluster.access import RunAccess
from iceflow.cluster.flowgraph.document import Flowgraph, GraphOutline, LossRows
from iceflow.cluster.plan.owners import Owner
from iceflow.cluster.plan.plan import Plan
from iceflow.codec.messages import WIRE_FORMAT, Count, NodeMessage, decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.labels import Labels, all_of, missing
from iceflow.monitor.analysis.latencies import latencies_of
from iceflow.monitor.health import problems_of, unplaced_steps
from iceflow.monitor.report_rows import rows_of
from iceflow.net.clock import Alarm
from iceflow.net.fetching.documents import DocumentFetcher
from iceflow.net.packets.name import Name, generic, split, value_of

Statuses: TypeAlias = dict[str, dict[str, Any] | None]  # by node; None if the node did not answer

ANSWER_SECONDS = 2.0  # a node that takes longer to answer counts as down
# The counts that every instance's row has. They are 0 if its node has not answered, and are also the columns of
# `iceflow status`.
COUNTS = ("records_in", "records_out", "bytes_fetched", "bytes_served", "backlog_bytes")

_SHOWN_ELSEWHERE = (
    "actor",
    "process_cpu_seconds",
    "problems",
    "losses",
    "at_rest",
)  # left out of the report's instance rows
_MOST_BUCKETS = 256
_NONCE_BYTES, _CHECKSUM_BYTES = 8, 4  # a question is a nonce, followed by a checksum of each actor that it asks about


class _ProblemStatus(msgspec.Struct):
    """A problem of a node or of an instance."""

    kind: str
    step: str | None
    message: str


class _OfInstance(msgspec.Struct):
    """The instance that a status is about or, for a stream, the instance at its other end."""

    actor: str
    instance: Count


class _InputStatus(_OfInstance):
    """A stream that an instance consumes."""

    records: Count
    bytes: Count
    retries: Count
    receive_window: Count
    held_bytes: Count
    behind: Count
    round_trip: float
    trouble: str | None
    idle_seconds: float = 0.0
    ended: bool = False


class _OutputStatus(_OfInstance):
    """A stream that an instance produces."""

    records: Count
    backlog_records: Count
    backlog_bytes: Count
    limit_bytes: Count
    limit_records: Count | None
    full: bool
    unacknowledged_seconds: float = 0.0


class _TimeSpent(msgspec.Struct, forbid_unknown_fields=True):
    """How an instance has spent its time, in seconds. Unknown fields are refused, since readers take each as a time."""

    busy: float
    blocked: float
    starved: float


class _Histogram(msgspec.Struct):
    """See `LatencyHistogram.as_row`."""

    first: Annotated[int, msgspec.Meta(ge=-_MOST_BUCKETS, le=_MOST_BUCKETS)]
    counts: Annotated[list[Count], msgspec.Meta(max_length=_MOST_BUCKETS)]
    seconds: float


class _LatencyStatus(msgspec.Struct):
    """How long an instance's input has taken, up to the commit that consumed it."""

    edges: dict[str, _Histogram]  # since the commit of each producing actor
    from_source: _Histogram | None  # only for a sink


class _RestStatus(msgspec.Struct):
    """See `rest_status`."""

    entries: Count
    epoch: Count
    watermark: int
    key_types: dict[str, str]
    holds_records: bool
    first_epoch: Count


class _BackupStatus(msgspec.Struct):
    """How far a backup is behind its owner."""

    node: str
    lag_commits: Count
    lag_bytes: Count
    lag_seconds: float


class _InstanceStatus(_OfInstance):
    """An instance that the node hosts."""

    records_in: Count
    records_out: Count
    bytes_fetched: Count
    bytes_served: Count
    backlog_bytes: Count
    done: bool
    counters: dict[str, float]
    frontier: Count | None
    seconds: _TimeSpent
    cpu_seconds: float | None
    process_cpu_seconds: float | None
    inputs: list[_InputStatus]
    outputs: list[_OutputStatus]
    backups: tuple[_BackupStatus, ...] = ()
    latency: _LatencyStatus | None = None
    fixed: str | None = None  # why it cannot be rescaled
    at_rest: _RestStatus | None = None  # only while the run is being stopped
    awaits_start_of: tuple[str, ...] = ()  # the instances that a source with `start="ready"` is waiting for
    missing_labels: Labels = ()  # no node sends this; it is declared since readers of the report's rows rely on it
    problems: tuple[_ProblemStatus, ...] = ()
    losses: LossRows = msgspec.field(default_factory=list)


class _SettingStatus(msgspec.Struct):
    """A live setting, as a node uses it."""

    value: Any  # with secrets masked
    version: Count


class _NodeStatus(NodeMessage):
    """The answer of `Node.status`."""

    pid: Count
    clock: float
    instances: list[_InstanceStatus]
    drops: dict[str, Count]  # packets, by the reason that they were dropped for
    unable: dict[str, str]  # for each actor that was asked about and failed its check on this node, the reason
    labels: Labels = ()
    # By actor, in this node's code. Nodes may differ in this while they are restarted one after the other.
    requires: dict[str, Labels] = msgspec.field(default_factory=dict)
    plan_version: Count = 0
    awaits_next_plan: bool = False  # see `Resumption`
    obstacles: dict[str, str] = msgspec.field(default_factory=dict)  # see `Hosting`
    snapshot: Count = 0  # the `SnapshotOrder.version` that it serves
    problems: tuple[_ProblemStatus, ...] = ()
    losses: LossRows = msgspec.field(default_factory=list)
    settings: dict[str, _SettingStatus] = msgspec.field(default_factory=dict)


def encode_status(status: dict[str, Any]) -> bytes:
    return encode({"v": WIRE_FORMAT} | status)


def _decode_status(content: bytes) -> dict[str, Any]:
    decode(content, _NodeStatus)
    status = decode(content, dict[str, Any])
    try:
        json.dumps(status, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise Malformed("a status that JSON cannot hold") from None
    return status


def _checksum(actor: str) -> bytes:
    return zlib.crc32(actor.encode()).to_bytes(_CHECKSUM_BYTES)


def asked_about(name: Name, actors: Iterable[str]) -> list[str]:
    """Return those of `actors` that a `Survey` asks about, given the name of one of its Interests."""
    question = value_of(split(name)[-2])
    checksums = {question[at : at + _CHECKSUM_BYTES] for at in range(_NONCE_BYTES, len(question), _CHECKSUM_BYTES)}
    return [actor for actor in actors if _checksum(actor) in checksums]


class Survey:
    """Asks `nodes` for their status, and calls `done` when all have answered or `seconds` have passed.

    Each node also says which of `actors` it could not run, and why.
    """

    def __init__(
        self,
        access: RunAccess,
        nodes: Sequence[str],
        done: Callable[[Statuses], None],
        seconds: float = ANSWER_SECONDS,
        actors: Sequence[str] = (),
    ) -> None:
        endpoint, trust, names = access.endpoint, access.trust, access.names

        def ask(node: str) -> DocumentFetcher:
            question = endpoint.random.randbytes(_NONCE_BYTES) + b"".join(map(_checksum, actors))
            name, on_status = names.status(node) + generic(question), partial(self._on_status, node)
            return DocumentFetcher(endpoint, trust, name, on_status, hint=names.hint(node), signed_by=node)

        self.statuses: Statuses = dict.fromkeys(nodes)
        self._done = done
        self._deadline = Alarm(endpoint.clock, self._finish)
        self._deadline.within(seconds if nodes else 0)
        self._fetchers = [ask(node) for node in nodes]

    def cancel(self) -> None:
        self._deadline.cancel()
        for fetcher in self._fetchers:
            fetcher.cancel()

    def _finish(self) -> None:
        self.cancel()
        self._done(self.statuses)

    def _on_status(self, node: str, content: bytes) -> None:
        self.statuses[node] = _decode_status(content)
        if all(self.statuses.values()):
            self._deadline.within(0)


def assumed_plan(graph: Graph, hosts: Mapping[InstanceId, str]) -> Plan:
    """Return a stand-in for the plan, for a program that has started the nodes and has not heard from them yet."""
    return replace(Plan.first(graph), owners={instance: Owner(node, "") for instance, node in hosts.items()})


def _lost(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the field `lost`, with an instance's lost records by kind, if it has lost any."""
    lost: dict[str, int] = {}
    for kind, _, records, _ in row.get("losses", ()):
        lost[kind] = lost.get(kind, 0) + records
    return {"lost": lost} if lost else {}


def _backups(owner: Owner | None, reported: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return an instance's backups by the plan, with the lags that its owner has reported."""
    lags, unknown = {row["node"]: row for row in reported}, dict.fromkeys(_BackupStatus.__struct_fields__)
    backups = owner.backups if owner else ()
    return [{**lags.get(b.node, unknown), "node": b.node, "current": b.is_current} for b in backups]


def _latest_settings(statuses: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    found = [item for status in statuses if status for item in status.get("settings", {}).items()]
    latest = {name: setting["value"] for name, setting in sorted(found, key=lambda item: item[1]["version"])}
    return dict(sorted(latest.items()))


def make_report(
    app: str,
    outline: GraphOutline,
    plan: Plan,
    statuses: Mapping[str, Mapping[str, Any] | None],
    flowgraph: Flowgraph | None = None,
    drained: Collection[str] = (),
    *,
    self_placing: bool = False,
) -> dict[str, Any]:
    """Build the part of a report that comes from the nodes' statuses. Callers add the rest, such as `failures`.

    The instances of a node whose status is None have counts of zero.

    The `flowgraph` tells which of those instances have finished, and what they lost. A `self_placing` run starts all
    its nodes itself, so an instance without a node is about to get one, and is not reported as a problem.
    """
    active = dict.fromkeys(plan.ids)
    finished = active.keys() - plan.unfinished(flowgraph) if flowgraph else set()
    reported = {
        (node, row["actor"], row["instance"]): {k: v for k, v in row.items() if k not in _SHOWN_ELSEWHERE} | _lost(row)
        for node, status in statuses.items()
        for row in (status["instances"] if status else ())
    }
    answers = {node: status for node, status in statuses.items() if status and "labels" in status}
    labels = {member.node: member.labels for member in flowgraph.members.values()} if flowgraph else {}
    labels |= {node: status["labels"] for node, status in answers.items()}
    actors: dict[str, Any] = {name: {"instances": [], "retired": []} for name in outline.actors | dict(plan.counts)}
    for name, actor in actors.items():
        actor["requires"] = list(all_of(*(status.get("requires", {}).get(name, ()) for status in answers.values())))
        actor["replicas"] = plan.replicas.get(name, 1)
    for instance in {**active, **dict(sorted(plan.owners.items()))}:
        node = plan.owners[instance].node if instance in plan.owners else None
        row: dict[str, Any] = {"instance": instance.number, "node": node, **dict.fromkeys(COUNTS, 0)}
        row |= {"done": instance in finished, "counters": {}} | reported.get((node or "", *instance), {})
        row["backups"] = _backups(plan.owners.get(instance), row.get("backups", ()))
        is_idle = instance in active and not row["done"] and (node or "", *instance) not in reported
        lacking = missing(actors[instance.actor]["requires"], labels.get(node or "", ()))
        if lacking and is_idle and (node is None or node in answers):
            row["missing_labels"] = list(lacking)
        actors[instance.actor]["instances" if instance in active else "retired"].append(row)
    nodes = {
        node: {
            "pid": status and status["pid"],
            "alive": bool(status),
            "drained": node in drained,
            "labels": list(labels.get(node, ())),
            "clock": status and status["clock"],
            "cpu_seconds": status and next((row.get("process_cpu_seconds") for row in status["instances"]), None),
            "drops": status["drops"] if status else {},
        }
        for node, status in statuses.items()
    }
    done = all(row["done"] for actor in actors.values() for row in actor["instances"])
    rescale = plan.rescale and {"actor": plan.rescale.actor, "from": plan.rescale.old, "to": plan.rescale.new}
    report = {"app": app, "done": done, "nodes": nodes, "actors": actors, "edges": outline.edges, "rescaling": rescale}
    report |= {"voters": sorted(plan.voters.values()), "takeovers": msgspec.to_builtins(list(plan.takeovers))}
    report["latency"] = latencies_of(rows_of(report, retired=True)).as_json()
    report["settings"] = _latest_settings(statuses.values())
    unplaced = [] if self_placing else unplaced_steps(report)
    losses = plan.final_losses(flowgraph) if flowgraph else {}
    return report | {"problems": unplaced + problems_of(report, statuses, losses)}
