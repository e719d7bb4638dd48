"""The tables of instances, edges and nodes that both `iceflow top` and the live page show."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.analysis.rates import EdgeRates, InstanceRates, StreamRates
from iceflow.monitor.figures import short_number, short_size, short_time
from iceflow.monitor.report_rows import Row

NOTHING = "-"


class TableColumn(NamedTuple):
    """A column's heading, and how it is laid out. Numeric columns are aligned to the right."""

    title: str
    numeric: bool = True
    drop_order: int = 0  # on a narrow screen the column with the highest is dropped first; 0 is never dropped


class TableRow(NamedTuple):
    """The formatted cells of one instance, edge or node."""

    cells: Sequence[str]
    blamed: bool = False  # the diagnosis names this row as the cause


class TitledTable(NamedTuple):
    """A table whose cells are ready to show."""

    title: str
    columns: Sequence[TableColumn]
    rows: Sequence[TableRow]


_INSTANCES = (
    TableColumn("instance", numeric=False),
    TableColumn("node", numeric=False),
    TableColumn("in/s"),
    TableColumn("out/s"),
    TableColumn("busy"),
    TableColumn("starved"),
    TableColumn("blocked"),
    TableColumn("cpu", drop_order=3),
    TableColumn("frontier", drop_order=1),
    TableColumn("backlog", drop_order=2),
    TableColumn("window", drop_order=4),
    TableColumn("rtt", drop_order=5),
    TableColumn("retries/s", drop_order=6),
)
_EDGES = (
    TableColumn("edge", numeric=False),
    TableColumn("link", numeric=False, drop_order=6),
    TableColumn("records/s"),
    TableColumn("bytes/s", drop_order=3),
    TableColumn("backlog"),
    TableColumn("full", drop_order=2),
    TableColumn("delay", drop_order=4),
    TableColumn("behind", drop_order=5),
    TableColumn("window", drop_order=1),
    TableColumn("rtt"),
    TableColumn("retries/s"),
)
_NODES = (
    TableColumn("node", numeric=False),
    TableColumn("state", numeric=False),
    TableColumn("pid", drop_order=2),
    TableColumn("cpu"),
    TableColumn("instances"),
    TableColumn("dropped packets", numeric=False, drop_order=1),
)


def tables_of(snapshot: Snapshot) -> list[TitledTable]:
    rates, diagnosis = snapshot.rates, snapshot.diagnosis
    streams = [stream for edge in rates.edges for stream in edge.streams]
    instances = [
        TableRow(_instance(instance, [s for s in streams if s.consumer == instance.id]), is_blamed(snapshot, instance))
        for instance in rates.instances.values()
    ]
    edges = [TableRow(_edge(edge), diagnosis.edge == (edge.source, edge.target)) for edge in rates.edges]
    nodes = [
        TableRow(_node(snapshot, name), diagnosis.cause == "down" and name in diagnosis.nodes)
        for name in snapshot.report["nodes"]
    ]
    tables = [
        TitledTable("Instances", _INSTANCES, instances),
        TitledTable("Edges", _EDGES, edges),
        TitledTable("Nodes", _NODES, nodes),
    ]
    return [table for table in tables if table.rows]


def is_blamed(snapshot: Snapshot, instance: InstanceRates) -> bool:
    """Whether the diagnosis names this instance: as the bottleneck, or as down or unplaced."""
    diagnosis = snapshot.diagnosis
    if diagnosis.cause in ("cpu", "waiting"):
        return diagnosis.actor == instance.id.actor and diagnosis.instance in (None, instance.id.number)
    return diagnosis.cause in ("down", "unplaced") and instance.state == diagnosis.cause


def node_state(snapshot: Snapshot, name: str | None) -> str:
    node = snapshot.report["nodes"].get(name, {})
    return "drained" if node.get("drained") else "up" if node.get("alive") else "down"


def dropped_packets(node: Row) -> str:
    return ", ".join(f"{reason} {count}" for reason, count in sorted(node["drops"].items())) or NOTHING


def _instance(instance: InstanceRates, inputs: list[StreamRates]) -> list[str]:
    cells = {"instance": str(instance.id), "node": instance.node or NOTHING}
    if instance.state != "running":
        cells["busy"] = instance.state
    elif instance.measured:
        cells |= {"in/s": short_number(instance.records_in), "out/s": short_number(instance.records_out)}
        cells |= {title: _share(getattr(instance, title)) for title in ("busy", "starved", "blocked", "cpu")}
    if instance.state == "running" or instance.backlog_bytes:
        cells["frontier"] = NOTHING if instance.frontier is None else str(instance.frontier)
        cells["backlog"] = short_size(instance.backlog_bytes)
    if instance.state == "running" and inputs:
        cells["window"] = short_size(sum(stream.receive_window for stream in inputs))
        cells["rtt"] = _time(max(stream.round_trip for stream in inputs))
        cells["retries/s"] = short_number(sum(stream.retries for stream in inputs))
    return [cells.get(column.title, NOTHING) for column in _INSTANCES]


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
        dropped_packets(node),
    ]


def _share(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def _time(seconds: float) -> str:
    return "stuck" if seconds == math.inf else short_time(seconds) if seconds else NOTHING
