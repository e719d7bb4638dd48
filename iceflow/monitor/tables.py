"""The tables that `iceflow top` and the page share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.analysis.rates import EdgeRates, InstanceRates, StreamRates
from iceflow.monitor.figures import short_number, short_size, short_time

NOTHING = "-"


class Column(NamedTuple):
    title: str
    numeric: bool = True
    spare: int = 0  # where room is short, the columns with the highest go first; those with 0 stay


class Row(NamedTuple):
    cells: Sequence[str]
    blamed: bool = False  # the diagnosis names it


class Table(NamedTuple):
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]


_INSTANCES = (
    Column("instance", numeric=False),
    Column("node", numeric=False),
    Column("in/s"),
    Column("out/s"),
    Column("busy"),
    Column("starved"),
    Column("blocked"),
    Column("cpu", spare=3),
    Column("frontier", spare=1),
    Column("backlog", spare=2),
    Column("window", spare=4),
    Column("rtt", spare=5),
    Column("retries/s", spare=6),
)
_EDGES = (
    Column("edge", numeric=False),
    Column("link", numeric=False, spare=6),
    Column("records/s"),
    Column("bytes/s", spare=3),
    Column("backlog"),
    Column("full", spare=2),
    Column("delay", spare=4),
    Column("behind", spare=5),
    Column("window", spare=1),
    Column("rtt"),
    Column("retries/s"),
)
_NODES = (
    Column("node", numeric=False),
    Column("state", numeric=False),
    Column("pid", spare=2),
    Column("cpu"),
    Column("instances"),
    Column("dropped packets", numeric=False, spare=1),
)


def tables_of(snapshot: Snapshot) -> list[Table]:
    rates, diagnosis = snapshot.rates, snapshot.diagnosis
    streams = [stream for edge in rates.edges for stream in edge.streams]
    instances = [
        Row(_instance(instance, [s for s in streams if s.consumer == instance.id]), is_blamed(snapshot, instance))
        for instance in rates.instances.values()
    ]
    edges = [Row(_edge(edge), diagnosis.edge == (edge.source, edge.target)) for edge in rates.edges]
    nodes = [
        Row(_node(snapshot, name), diagnosis.cause == "down" and name in diagnosis.nodes)
        for name in snapshot.report["nodes"]
    ]
    tables = [Table("Instances", _INSTANCES, instances), Table("Edges", _EDGES, edges), Table("Nodes", _NODES, nodes)]
    return [table for table in tables if table.rows]


def is_blamed(snapshot: Snapshot, instance: InstanceRates) -> bool:
    diagnosis = snapshot.diagnosis
    if diagnosis.cause in ("cpu", "waiting"):
        return diagnosis.actor == instance.id.actor and diagnosis.instance in (None, instance.id.number)
    return instance.state == diagnosis.cause != "done"


def node_state(snapshot: Snapshot, name: str | None) -> str:
    node = snapshot.report["nodes"].get(name, {})
    return "drained" if node.get("drained") else "up" if node.get("alive") else "down"


def _instance(instance: InstanceRates, inputs: list[StreamRates]) -> list[str]:
    cells = [str(instance.id), instance.node or NOTHING, *[NOTHING] * (len(_INSTANCES) - 2)]
    if instance.state != "running":
        cells[4] = instance.state
    elif instance.measured:
        cells[2:4] = map(short_number, (instance.records_in, instance.records_out))
        cells[4:8] = map(_share, (instance.busy, instance.starved, instance.blocked, instance.cpu))
    if instance.state == "running" or instance.backlog_bytes:
        cells[8:10] = (
            NOTHING if instance.frontier is None else str(instance.frontier),
            short_size(instance.backlog_bytes),
        )
    if instance.state == "running" and inputs:
        cells[10] = short_size(sum(stream.receive_window for stream in inputs))
        cells[11] = _time(max(stream.round_trip for stream in inputs))
        cells[12] = short_number(sum(stream.retries for stream in inputs))
    return cells


def _edge(edge: EdgeRates) -> list[str]:
    return [
        f"{edge.source} > {edge.target}",
        ", ".join(edge.links) + (", feedback" if edge.feedback else ""),
        short_number(edge.records),
        short_size(edge.bytes),
        short_size(edge.backlog_bytes),
        _share(edge.fill),
        _time(max((stream.delay for stream in edge.streams), default=0.0)),
        str(edge.behind),
        short_size(edge.receive_window),
        _time(edge.round_trip),
        short_number(edge.retries),
    ]


def _node(snapshot: Snapshot, name: str) -> list[str]:
    node, rates = snapshot.report["nodes"][name], snapshot.rates
    return [
        name,
        node_state(snapshot, name),
        str(node["pid"] or NOTHING),
        _share(rates.node_cpu.get(name)),
        str(sum(instance.node == name for instance in rates.instances.values())),
        ", ".join(f"{reason} {count}" for reason, count in sorted(node["drops"].items())) or NOTHING,
    ]


def _share(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def _time(seconds: float) -> str:
    return "stuck" if seconds == math.inf else short_time(seconds) if seconds else NOTHING
